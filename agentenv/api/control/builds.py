"""The routes of E2B's build protocol: create a build, upload its files, start it, and poll it."""

import re
import time
from functools import partial
from typing import Annotated, Any

from attrs import field, frozen
from quart import Response

from agentenv.api.control import request_models, response_models
from agentenv.api.control.idempotency import (
    ControlApp,
    IdempotencyCoordinator,
    IdempotencyPolicy,
    derive_idempotency_key,
    parse_idempotency_key,
)
from agentenv.api.control.request_placer import RequestPlacer
from agentenv.api.http import request_parsing, signed_urls
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.concurrency import run_in_thread
from agentenv.errors import InvalidArgumentError, NotFoundError, UnauthorizedError
from agentenv.images.credentials import RegistryCredentials
from agentenv.images.resolver import UploadedArchive, compute_upload_key
from agentenv.storage.database.build_cache import BuildCache
from agentenv.storage.formats.manifest import MIB
from agentenv.templates.build_queue import BuildLogEntry, BuildQueue
from agentenv.templates.build_spec import BuildSpec, BuildStep, ResourceSpec
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import TemplateReference
from agentenv.validation import json_key

UPLOAD_PATH_PREFIX = "/uploads/"
_UPLOAD_TTL_SECONDS = 3600
_MAX_BUILD_SPEC_BYTES = 4 << 20
_LOG_LEVELS = ("debug", "info", "warn", "error")
_DEFAULT_LOG_PAGE_SIZE = 100
_MAX_LOG_PAGE_SIZE = 1000
_MAX_FAILURE_LOG_ENTRIES = 20


@frozen
class _CreateBuildRequest(ResourceSpec):
    name: Annotated[str | None, json_key("name")] = None
    alias: Annotated[str | None, json_key("alias")] = None
    tags: Annotated[tuple[str, ...], json_key("tags")] = ()
    team_id: Annotated[str | None, json_key("teamID")] = None
    """The E2B team, which is ignored because a node has only one team."""


@frozen
class RegistryAuthOptions:
    """The registry credentials in a build or push request."""

    registry_type: Annotated[str, json_key("type")] = "registry"
    username: Annotated[str, json_key("username")] = ""
    password: Annotated[str, json_key("password")] = field(default="", repr=False)
    service_account_json: Annotated[str, json_key("serviceAccountJson")] = field(
        default="", repr=False
    )

    @property
    def credentials(self) -> RegistryCredentials:
        """The username and password. An unsupported type raises `InvalidArgumentError`."""
        if self.registry_type == "gcp":
            return RegistryCredentials("_json_key", self.service_account_json)
        if self.registry_type != "registry":
            raise InvalidArgumentError(
                f"a registry of type {self.registry_type!r:.100} is not supported"
            )
        return RegistryCredentials(self.username, self.password)


@frozen
class _StartBuildRequest:
    from_image: Annotated[str | None, json_key("fromImage")] = None
    from_template: Annotated[str | None, json_key("fromTemplate")] = None
    from_image_registry: Annotated[RegistryAuthOptions | None, json_key("fromImageRegistry")] = None
    ignore_cache: Annotated[bool, json_key("force")] = False
    steps: Annotated[list[BuildStep], json_key("steps")] = field(factory=list)
    start_cmd: Annotated[str | None, json_key("startCmd")] = None
    ready_cmd: Annotated[str | None, json_key("readyCmd")] = None


def _serialize_log_entry(entry: BuildLogEntry) -> response_models.JsonObject:
    return {
        "timestamp": response_models.format_timestamp(entry.timestamp),
        "level": entry.level,
        "message": entry.message,
        "step": entry.step,
    }


@frozen
class BuildRoutes:
    """Handles template builds and the uploads of their files."""

    catalog: TemplateCatalog
    build_queue: BuildQueue
    request_placer: RequestPlacer | None
    cache: BuildCache
    signing_secret: str
    """The secret that signs upload URLs."""
    max_upload_bytes: int

    def register_routes(self, app: ControlApp) -> None:
        """Add the build routes to `app`."""
        app.add_route(
            "POST /v3/templates",
            partial(self._create_build, app.idempotency),
            IdempotencyPolicy.IN_HANDLER,
        )
        app.add_route(
            "POST /v2/templates/<reference>/builds/<build_id>",
            partial(self._start_build, app.idempotency),
            IdempotencyPolicy.IN_HANDLER,
        )
        app.add_route("GET /templates/<reference>/files/<files_hash>", self._get_upload_url)
        app.add_route(
            f"PUT {UPLOAD_PATH_PREFIX}<files_hash>", self._receive_upload, IdempotencyPolicy.REJECT
        )
        app.add_route("GET /templates/<reference>/builds/<build_id>/status", self._get_build_status)

    async def _create_build(self, idempotency: IdempotencyCoordinator) -> Response:
        request_json = await request_models.read_json()
        body = request_parsing.structure_body(request_json, _CreateBuildRequest)
        reference = TemplateReference.parse(body.name or body.alias or "")
        local_handler = partial(
            idempotency.respond_once,
            parse_idempotency_key(request_json),
            partial(self._create_build_locally, body, reference),
        )
        if not self.request_placer:
            return await local_handler()
        return await self.request_placer.place_build(request_json, reference.name, local_handler)

    async def _create_build_locally(
        self, body: _CreateBuildRequest, reference: TemplateReference
    ) -> Response:
        resource_spec = ResourceSpec(
            cpu_count=body.cpu_count,
            memory_mb=body.memory_mb,
            max_cpu_count=body.max_cpu_count,
            max_memory_mb=body.max_memory_mb,
            min_free_disk_mb=body.min_free_disk_mb,
        )
        tags = reference.get_new_build_tags(body.tags)
        template, job = await self.build_queue.create_job(reference.name, tags, resource_spec)
        identity = response_models.serialize_template_identity(template)
        return make_json_response(202, identity | {"buildID": job.build.id, "tags": job.tags})

    async def _get_upload_url(self, reference: str, files_hash: str) -> Response:
        await self.catalog.require_template(reference)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", files_hash):
            raise InvalidArgumentError(
                "the files hash must have 1 to 128 letters, digits, hyphens or underscores, "
                f"not {files_hash!r:.100}"
            )
        # Peers always use TLS, so a forwarded request's scheme may differ from the client's.
        client_uses_tls = request.scheme == "https" and not request.is_from_peer
        client_uses_tls |= "https" in request.headers.getlist("X-Forwarded-Proto")
        origin = f"{'https' if client_uses_tls else 'http'}://{request.headers['Host']}"
        expiry = str(int(time.time()) + _UPLOAD_TTL_SECONDS)
        signature = signed_urls.sign_upload(self.signing_secret, files_hash, expiry)
        url = f"{origin}{UPLOAD_PATH_PREFIX}{files_hash}?expiry={expiry}&signature={signature}"
        if self.request_placer:
            url += f"&node={self.request_placer.fleet.membership.node_id}"
        is_present = self.cache.defer_eviction(compute_upload_key(files_hash), _UPLOAD_TTL_SECONDS)
        return make_json_response(201, {"present": is_present, "url": url})

    async def _receive_upload(self, files_hash: str) -> Response:
        if not signed_urls.is_valid_upload_signature(self.signing_secret, files_hash, request.args):
            raise UnauthorizedError("the upload URL's signature is missing, invalid or expired")
        cache_key = compute_upload_key(files_hash)
        with self.cache.store.reference_layers() as references:
            layer = references.create_layer(".flat")
            await run_in_thread(layer.initialize_file, 0)
            offset = 0
            buffer = bytearray()
            async for chunk in request_parsing.iterate_body(
                self.max_upload_bytes, "the images.max_size_mb limit"
            ):
                buffer += chunk
                if len(buffer) >= MIB:
                    await run_in_thread(layer.write, offset, memoryview(buffer))
                    offset += len(buffer)
                    buffer = bytearray()
            await run_in_thread(layer.write, offset, memoryview(buffer))
            await self.cache.put(cache_key, UploadedArchive((layer.name,)))
        self.cache.defer_eviction(cache_key, _UPLOAD_TTL_SECONDS)
        return make_json_response(200, {})

    async def _start_build(
        self, idempotency: IdempotencyCoordinator, reference: str, build_id: str
    ) -> Response:
        request_json = await request_models.read_json(_MAX_BUILD_SPEC_BYTES)
        # The SDK's `Template.build` sends the same key to create a build and to start it.
        idempotency_key = derive_idempotency_key(parse_idempotency_key(request_json), "start")
        return await idempotency.respond_once(
            idempotency_key, partial(self._start_job, reference, build_id, request_json)
        )

    async def _start_job(self, reference: str, build_id: str, request_json: Any) -> Response:
        registry_json = request_json.get("fromImageRegistry")
        if isinstance(registry_json, dict) and registry_json.get("type") == "aws":
            raise InvalidArgumentError(
                "AWS keys are not supported; in fromImageRegistry, use the username AWS "
                "and the password from `aws ecr get-login-password`"
            )
        body = request_parsing.structure_body(request_json, _StartBuildRequest)
        build_spec = BuildSpec(
            base_image=body.from_image,
            base_template=body.from_template,
            credentials=body.from_image_registry.credentials if body.from_image_registry else None,
            steps=tuple(body.steps),
            start_command=body.start_cmd,
            ready_command=body.ready_cmd,
            ignore_cache=body.ignore_cache,
        )
        template = await self.catalog.require_template(reference)
        self.build_queue.start_job(template.id, build_id, build_spec)
        return make_json_response(202, {})

    async def _get_build_status(self, reference: str, build_id: str) -> Response:
        template = await self.catalog.require_template(reference)
        job = self.build_queue.get_job(build_id)
        if job and job.template_id != template.id:
            job = None
        stored_builds = (build for build in template.builds if build.id == build_id)
        build = job.build if job else next(stored_builds, None)
        if build is None:
            raise NotFoundError(f"build '{build_id}' not found")

        min_level = request.args.get("level", "debug")
        if min_level not in _LOG_LEVELS:
            raise InvalidArgumentError(
                f"level must be one of {', '.join(_LOG_LEVELS)}, not {min_level!r:.100}"
            )
        entries = job.log_entries if job else []
        if min_level in ("warn", "error"):
            entries = [entry for entry in entries if entry.level == "error"]
        offset = int(request_parsing.get_query_number("logsOffset", 0))
        requested_limit = int(request_parsing.get_query_number("limit", _DEFAULT_LOG_PAGE_SIZE))
        page = entries[offset : offset + min(requested_limit, _MAX_LOG_PAGE_SIZE)]
        response_body: response_models.JsonObject = {
            "templateID": template.id,
            "buildID": build_id,
            "logs": [],
            "status": build.effective_status,
            "logEntries": [_serialize_log_entry(entry) for entry in page],
        }
        if failure := build.failure:
            response_body["reason"] = {
                "message": failure.message,
                "step": failure.step,
                "logEntries": [
                    _serialize_log_entry(entry)
                    for entry in entries[-_MAX_FAILURE_LOG_ENTRIES:]
                    if entry.step == failure.step
                ],
            }
        return make_json_response(200, response_body)
