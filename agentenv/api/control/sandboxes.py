"""The control plane's app, its API key check, and the routes for existing sandboxes."""

from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from functools import partial
from importlib.resources import files
from urllib.parse import unquote

from attrs import frozen
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv import telemetry
from agentenv.api.control import monitoring, request_models, response_models, sandbox_reports
from agentenv.api.control.builds import UPLOAD_PATH_PREFIX
from agentenv.api.control.idempotency import ControlApp, IdempotencyCoordinator, IdempotencyPolicy
from agentenv.api.control.peer_queries import PeerQueries
from agentenv.api.envd import command_output
from agentenv.api.http import pagination, request_parsing
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import ErrorCode, InvalidArgumentError, UnauthorizedError, UnsupportedError
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import ResumeOptions, Sandbox
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.sandbox.vm.pool_manager import VmPools
from agentenv.templates.catalog import TemplateCatalog

_PUBLIC_PATHS = ("/health", "/openapi.json", monitoring.DASHBOARD_PATH)


@frozen
class ControlPlane:
    """Authenticates control plane requests, and handles those for existing sandboxes."""

    sandbox_manager: SandboxManager
    catalog: TemplateCatalog
    pools: VmPools
    peer_queries: PeerQueries
    api_key: str
    timeout_policy: request_models.TimeoutPolicy

    def create_app(self) -> ControlApp:
        """Return an app with authentication and this class's routes. Callers add the rest."""
        app = ControlApp(IdempotencyCoordinator(self.sandbox_manager, self.peer_queries.fleet))
        app.before_request(self._authenticate_request)
        app.add_route("GET /health", self._get_health)
        app.add_route("GET /openapi.json", _get_openapi_document)
        app.add_route("GET /v2/sandboxes", self._list_sandboxes)
        # E2B has this route. If it were not registered, "metrics" would match as a sandbox ID.
        app.add_route("GET /sandboxes/metrics", _reject_unsupported_route)
        for route, handler in {
            "GET /sandboxes/<sandbox_id>": self._get_sandbox,
            "DELETE /sandboxes/<sandbox_id>": self._kill_sandbox,
            "POST /v2/sandboxes/<sandbox_id>/connect": self._connect_to_sandbox,
            "POST /sandboxes/<sandbox_id>/connect": self._connect_to_sandbox,
            "POST /sandboxes/<sandbox_id>/resume": self._resume_sandbox,
            "POST /sandboxes/<sandbox_id>/timeout": self._set_timeout,
            "POST /sandboxes/<sandbox_id>/pause": self._pause_sandbox,
            "PUT /sandboxes/<sandbox_id>/paused-retention": self._set_retention,
            "PUT /sandboxes/<sandbox_id>/network": self._set_network,
            "GET /sandboxes/<sandbox_id>/metrics": sandbox_reports.get_metrics,
            "GET /sandboxes/<sandbox_id>/logs": sandbox_reports.get_logs,
        }.items():
            app.add_route(
                route,
                partial(self._call_with_sandbox, handler),
                IdempotencyPolicy.REPLAY_UNLESS_INHERITED,
            )
        app.add_route(
            "GET /sandboxes/<sandbox_id>/commands/<pid>/output", self._read_command_output
        )
        return app

    async def _authenticate_request(self) -> None:
        provided_key = request.headers.get("X-API-Key")
        if request.path == "/metrics" and request.authorization:  # Prometheus sends a bearer token.
            provided_key = provided_key or request.authorization.token
        is_public = request.path in _PUBLIC_PATHS or request.path.startswith(UPLOAD_PATH_PREFIX)
        if not is_public and not request_parsing.is_matching_secret(self.api_key, provided_key):
            raise UnauthorizedError(
                "the API key is missing or wrong; `agentenv env` prints it",
                error_code=ErrorCode.INVALID_API_KEY,
            )
        # An unknown route must not return 404, which clients would report as a missing sandbox.
        if request.routing_exception:
            await _reject_unsupported_route()

    async def _call_with_sandbox(
        self, handler: Callable[[Sandbox], Awaitable[Response]], sandbox_id: str
    ) -> Response:
        sandbox = self.sandbox_manager.require_sandbox(sandbox_id)
        telemetry.current_sandbox_id.set(sandbox.record.id)
        return await handler(sandbox)

    async def _read_command_output(self, sandbox_id: str, pid: str) -> Response:
        handler = partial(command_output.read_output, pid=pid)
        return await self._call_with_sandbox(handler, sandbox_id)

    async def _get_health(self) -> Response:
        ready_vm_count, prespawned_vmm_count = self.pools.count_pinned_items()
        pool_counts = {"ready": ready_vm_count, "spares": prespawned_vmm_count}
        return make_json_response(200, {"status": "ok", "pool": pool_counts})

    async def _list_sandboxes(self) -> Response:
        reference = request.args.get("template")
        template = await self.catalog.get_template(reference) if reference else None
        filters = list(_parse_sandbox_filters(template.id if template else reference))

        sandboxes_before_query = list(self.sandbox_manager)
        peer_responses = await self.peer_queries.broadcast_request()
        if any(sandbox.has_migrated for sandbox in sandboxes_before_query):
            # A sandbox that migrated during the query may be missing from both nodes' lists.
            peer_responses += await self.peer_queries.broadcast_request()

        items_by_id: dict[str, Sandbox | response_models.JsonObject] = {}
        start_times_by_id: dict[str, datetime] = {}
        for sandbox in self.sandbox_manager:
            if all(matches(sandbox) for matches in filters):
                items_by_id[sandbox.record.id] = sandbox
                start_times_by_id[sandbox.record.id] = sandbox.record.started_at
        for response in peer_responses:
            if response.status_code == 400:  # The local validation reports an invalid query.
                continue
            for view in response.parse_json():
                items_by_id[view["sandboxID"]] = view
                start_times_by_id[view["sandboxID"]] = datetime.fromisoformat(view["startedAt"])

        def get_cursor(sandbox_id: str) -> str:
            return pagination.encode_cursor(start_times_by_id[sandbox_id], sandbox_id)

        def serialize_item(sandbox_id: str) -> response_models.JsonObject:
            item = items_by_id[sandbox_id]
            return response_models.serialize_list_item(item) if isinstance(item, Sandbox) else item

        peer_has_more = any("x-next-token" in response.headers for response in peer_responses)
        return pagination.make_page_response(
            items_by_id, get_cursor, serialize_item, has_more=peer_has_more
        )

    async def _get_sandbox(self, sandbox: Sandbox) -> Response:
        await sandbox.wait_for_recovery()
        details = response_models.serialize_details(sandbox)
        return make_json_response(200, details | self.peer_queries.get_fleet_fields(sandbox))

    async def _kill_sandbox(self, sandbox: Sandbox) -> Response:
        with telemetry.measure_operation("kill"):
            await sandbox.retract_offer()
            if deletion_commit := sandbox.kill():
                await deletion_commit.wait()
        return make_json_response(204)

    def _make_resume_options(
        self, body: request_models.ConnectRequest, *, is_legacy: bool
    ) -> ResumeOptions:
        return ResumeOptions(
            timeout_seconds=self.timeout_policy.resolve_timeout(
                body.timeout_seconds, use_legacy_default=is_legacy
            ),
            restore_memory=body.restore_memory,
            cpu_count=body.cpu_count,
            memory_mb=body.memory_mb,
        )

    async def _connect_to_sandbox(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.ConnectRequest)
        was_resumed = await sandbox.connect(self._make_resume_options(body, is_legacy=False))
        status_code = 201 if was_resumed else 200
        return make_json_response(status_code, response_models.serialize_with_tokens(sandbox))

    async def _resume_sandbox(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.ResumeRequest)
        options = self._make_resume_options(body, is_legacy=True)
        await sandbox.resume(options, pauses_on_timeout=body.auto_pause)
        return make_json_response(201, response_models.serialize_with_tokens(sandbox))

    async def _set_timeout(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.SetTimeoutRequest)
        if body.timeout_seconds < 0:
            raise InvalidArgumentError(
                f"timeout must not be negative, but is {body.timeout_seconds!r:.100}"
            )
        await sandbox.set_timeout(min(body.timeout_seconds, self.timeout_policy.max_seconds))
        return make_json_response(204)

    async def _set_retention(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.SetRetentionRequest)
        await sandbox.set_retention(body.paused_retention_seconds)
        return make_json_response(204)

    async def _set_network(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.SetNetworkRequest)
        await sandbox.set_network_policy(body.egress_policy, body.allow_internet_access)
        return make_json_response(204)

    async def _pause_sandbox(self, sandbox: Sandbox) -> Response:
        body = await request_models.read_model(request_models.PauseRequest)
        await sandbox.pause(
            include_memory=body.include_memory, require_healthy_guest=body.require_healthy_guest
        )
        return make_json_response(204)


async def _get_openapi_document() -> Response:
    document = (files("agentenv.api.control") / "openapi.json").read_bytes()
    return TrioResponse(document, content_type="application/json")


async def _reject_unsupported_route() -> Response:
    raise UnsupportedError(f"{request.method} {request.path} is not supported")


def _parse_sandbox_filters(template_id: str | None) -> Iterator[Callable[[Sandbox], bool]]:
    """Yield a predicate for `template_id` and for each filter in the request's query."""
    query = request.args
    if states := {state for value in query.getlist("state") for state in value.split(",")}:
        if not states <= {SandboxStatus.RUNNING, SandboxStatus.PAUSED}:
            raise InvalidArgumentError("state must be running, paused or both")
        yield lambda sandbox: sandbox.status in states
    if template_id:
        yield lambda sandbox: sandbox.record.settings.template_id == template_id
    if started_after := query.get("startedAfter"):
        try:
            min_start_time = datetime.fromisoformat(started_after).timestamp()
        except ValueError:
            raise InvalidArgumentError(
                f"startedAfter must be an RFC 3339 time, not {started_after!r:.100}"
            ) from None
        yield lambda sandbox: sandbox.record.started_at.timestamp() >= min_start_time
    if encoded_metadata := query.get("metadata"):
        # Clients percent-encode each key and value twice, and then the whole parameter once more.
        pairs = (pair.partition("=") for pair in encoded_metadata.split("&"))
        required_items = {
            (unquote(unquote(key)), unquote(unquote(value))) for key, _, value in pairs
        }
        yield lambda sandbox: sandbox.record.settings.metadata.items() >= required_items
