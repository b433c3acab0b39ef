"""The routes that create sandboxes: from a template, from an image, in a batch, or by a fork."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from attrs import frozen
from quart import Response

from agentenv import telemetry
from agentenv.api.control import request_models, response_models
from agentenv.api.control.idempotency import (
    ControlApp,
    IdempotencyCoordinator,
    IdempotencyPolicy,
    derive_idempotency_key,
    parse_idempotency_key,
)
from agentenv.api.control.request_models import TimeoutPolicy
from agentenv.api.control.request_placer import LocalHandler, RequestPlacer
from agentenv.api.http import error_responses, request_parsing
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError, NotFoundError
from agentenv.sandbox import resource_limits
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.record import IdempotencyKey, SandboxSettings
from agentenv.sandbox.sandbox import Sandbox
from agentenv.templates.builder import TemplateBuilder
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import TemplateBuild

_SandboxFactory = Callable[[IdempotencyKey | None], Awaitable[Sandbox]]
_CreationResult = Sandbox | response_models.JsonObject
"""A new sandbox or, for a request with an idempotency key, the serialized sandbox."""


@frozen
class CreationRoutes:
    """Handles the requests that create sandboxes and, in a fleet, places them on a node."""

    sandbox_manager: SandboxManager
    catalog: TemplateCatalog
    builder: TemplateBuilder
    admission: AdmissionController
    request_placer: RequestPlacer | None
    timeout_policy: TimeoutPolicy

    def register_routes(self, app: ControlApp) -> None:
        """Add the create and fork routes to `app`."""
        for route, handler in {
            "POST /v2/sandboxes": partial(self._create_sandbox, app.idempotency, is_legacy=False),
            "POST /sandboxes": partial(self._create_sandbox, app.idempotency, is_legacy=True),
            "POST /sandboxes-batch": partial(self._create_batch, app.idempotency),
            "POST /sandboxes-cold": partial(self._create_cold_sandbox, app.idempotency),
        }.items():
            app.add_route(route, handler, IdempotencyPolicy.IN_HANDLER)
        app.add_route("POST /sandboxes/<sandbox_id>/fork", self._fork_sandbox)

    async def _create_sandbox(
        self, idempotency: IdempotencyCoordinator, *, is_legacy: bool
    ) -> Response:
        request_json = await request_models.read_json()
        idempotency_key = parse_idempotency_key(request_json)
        body = request_parsing.structure_body(request_json, request_models.CreateRequest)
        launch_sandbox = partial(self._launch_from_template, body, is_legacy=is_legacy)
        local_handler = partial(
            _create_single_sandbox, idempotency, launch_sandbox, idempotency_key
        )
        return await self._place_request(request_json, body, idempotency_key, local_handler)

    async def _create_batch(self, idempotency: IdempotencyCoordinator) -> Response:
        request_json = await request_models.read_json()
        batch_key = parse_idempotency_key(request_json)
        body = request_parsing.structure_body(request_json, request_models.BatchCreateRequest)
        launch_sandbox = partial(self._launch_from_template, body, is_legacy=False)

        def create_sandbox(index: int) -> Awaitable[_CreationResult]:
            return idempotency.create_once(derive_idempotency_key(batch_key, index), launch_sandbox)

        async def create_locally() -> Response:
            if batch_key:
                await idempotency.check_batch_key(batch_key)
            results = await self.sandbox_manager.create_batch(body.sandbox_count, create_sandbox)
            return make_json_response(201, [_serialize_batch_result(result) for result in results])

        first_sandbox_key = derive_idempotency_key(batch_key, 0)
        return await self._place_request(request_json, body, first_sandbox_key, create_locally)

    async def _place_request(
        self,
        request_json: Any,
        body: request_models.CreateRequest | request_models.ColdCreateRequest,
        idempotency_key: IdempotencyKey | None,
        local_handler: LocalHandler,
    ) -> Response:
        """Call `local_handler`, or forward the request if placement selects another node."""
        if not self.request_placer or (
            idempotency_key and self.sandbox_manager.has_idempotency_key(idempotency_key.value)
        ):
            return await local_handler()
        build_or_image: TemplateBuild | str | None = None
        if isinstance(body, request_models.ColdCreateRequest):
            build_or_image = None if body.image.startswith("upload:") else body.image
        elif not request.is_from_peer:
            try:
                _, build_or_image = await self.catalog.resolve_build(body.template_id)
            except NotFoundError:
                # A retry with a key must get its result even if the template's tag was removed.
                if not idempotency_key:
                    raise
        sandbox_count = 1
        if isinstance(body, request_models.BatchCreateRequest):
            sandbox_count = body.sandbox_count
        return await self.request_placer.place_sandboxes(
            request_json, sandbox_count, build_or_image, local_handler
        )

    async def _launch_from_template(
        self,
        body: request_models.CreateRequest,
        idempotency_key: IdempotencyKey | None,
        *,
        is_legacy: bool,
    ) -> Sandbox:
        if body.secure is False and not is_legacy:
            raise InvalidArgumentError("secure must not be false on this route")
        timeout_seconds = self.timeout_policy.resolve_timeout(
            body.timeout_seconds, use_legacy_default=is_legacy
        )
        template, build = await self.catalog.resolve_build(body.template_id)
        settings = self._make_settings(
            body,
            timeout_seconds,
            template_id=template.id,
            alias=template.name,
            is_secure=body.secure or not is_legacy,
        )
        snapshot = await self.catalog.template_repository.open_snapshot(template, build)
        vm_size = resource_limits.resolve_vm_size(snapshot, body.cpu_count, body.memory_mb)
        sandbox = await self.sandbox_manager.create_sandbox(
            snapshot, settings, timeout_seconds, vm_size, idempotency_key
        )
        self.catalog.record_spawn(template)
        return sandbox

    async def _create_cold_sandbox(self, idempotency: IdempotencyCoordinator) -> Response:
        request_json = await request_models.read_json()
        idempotency_key = parse_idempotency_key(request_json)
        # This route also accepts `allow_internet_access`, the spelling of the other create routes.
        normalized_json = {
            key.replace("allow_internet_access", "allowInternetAccess"): value
            for key, value in request_json.items()
        }
        body = request_parsing.structure_body(normalized_json, request_models.ColdCreateRequest)
        launch_sandbox = partial(self._launch_from_image, body)
        local_handler = partial(
            _create_single_sandbox, idempotency, launch_sandbox, idempotency_key
        )
        return await self._place_request(request_json, body, idempotency_key, local_handler)

    async def _launch_from_image(
        self, body: request_models.ColdCreateRequest, idempotency_key: IdempotencyKey | None
    ) -> Sandbox:
        timeout_seconds = self.timeout_policy.resolve_timeout(
            body.timeout_seconds, use_legacy_default=True
        )
        settings = self._make_settings(
            body,
            timeout_seconds,
            template_id=body.image,
            alias=None,
            is_secure=body.secure is not False,
        )
        self.admission.check_capacity()  # Fail before the image consumes disk space.
        with self.builder.cache.store.reference_layers() as references:
            snapshot = await self.builder.build_image_snapshot(
                body.image,
                body.disk_size_mb,
                body.mounts,
                body.resource_spec,
                settings.effective_egress_policy,
                references,
            )
            return await self.sandbox_manager.create_sandbox(
                snapshot, settings, timeout_seconds, snapshot.vm_size, idempotency_key
            )

    def _make_settings(
        self,
        body: request_models.CreateOptions,
        timeout_seconds: int,
        *,
        template_id: str,
        alias: str | None,
        is_secure: bool,
    ) -> SandboxSettings:
        auto_resume_timeout_seconds = None
        if body.auto_resume.enabled:
            default_timeout_seconds = self.timeout_policy.resolve_timeout(None)
            auto_resume_timeout_seconds = max(timeout_seconds, default_timeout_seconds)
        settings = SandboxSettings(
            template_id=template_id,
            metadata=body.metadata,
            environment=body.env_vars,
            is_secure=is_secure,
            pauses_on_timeout=body.auto_pause,
            saves_memory_on_timeout=body.auto_pause_memory,
            allows_internet=body.allow_internet_access,
            egress=body.network.egress_policy,
            ingress=body.network.ingress_settings,
            alias=alias,
            auto_resume_timeout_seconds=auto_resume_timeout_seconds,
            retention_seconds=body.paused_retention_seconds,
        )
        settings.validate()
        return settings

    async def _fork_sandbox(self, sandbox_id: str) -> Response:
        parent = self.sandbox_manager.require_sandbox(sandbox_id)
        telemetry.current_sandbox_id.set(parent.record.id)
        request_json = await request_models.read_json()
        body = request_parsing.structure_body(request_json, request_models.ForkRequest)
        timeout_seconds = self.timeout_policy.resolve_timeout(body.timeout_seconds)
        child_key = derive_idempotency_key(parse_idempotency_key(request_json), "child")
        with self.sandbox_manager.pending_creations.track_activity():
            results = await self.sandbox_manager.fork_sandbox(
                parent, body.child_count, timeout_seconds, child_key
            )
        return make_json_response(201, [_serialize_batch_result(result) for result in results])


async def _create_single_sandbox(
    idempotency: IdempotencyCoordinator,
    launch_sandbox: _SandboxFactory,
    idempotency_key: IdempotencyKey | None,
) -> Response:
    result = await idempotency.create_once(idempotency_key, launch_sandbox)
    return make_json_response(201, _serialize_created_sandbox(result))


def _serialize_created_sandbox(result: _CreationResult) -> response_models.JsonObject:
    return response_models.serialize_with_tokens(result) if isinstance(result, Sandbox) else result


def _serialize_batch_result(result: _CreationResult | Exception) -> response_models.JsonObject:
    if isinstance(result, Exception):
        _, error_body = error_responses.make_control_error_body(result)
        return {"error": error_body}
    return {"sandbox": _serialize_created_sandbox(result)}
