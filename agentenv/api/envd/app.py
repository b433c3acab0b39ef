"""E2B's data plane. The node implements envd's API: it checks tokens, and calls the guest."""

from collections.abc import Awaitable, Callable
from functools import partial

from quart import Response

from agentenv import telemetry
from agentenv.api.envd import downloads, filesystem, processes, uploads
from agentenv.api.http import error_responses, quart_adapter, request_parsing, signed_urls
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import UnauthorizedError, UnsupportedError
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.vm.guest_channel import GuestChannel

type _EnvdHandler = Callable[[GuestChannel], Awaitable[Response]]


async def _get_health(_: GuestChannel) -> Response:
    return make_json_response(204)


_HANDLERS_BY_ROUTE: dict[str, _EnvdHandler] = {
    "GET /health": _get_health,
    "GET /files": downloads.download_file,
    "POST /files": uploads.upload_files,
    "POST /process.Process/Start": processes.start_process,
    "POST /process.Process/Connect": processes.attach_to_process,
    "POST /process.Process/List": processes.list_processes,
    "POST /process.Process/SendSignal": processes.send_signal,
    "POST /process.Process/SendInput": processes.send_input,
    "POST /process.Process/CloseStdin": processes.close_stdin,
    "POST /process.Process/StreamInput": processes.stream_input,
    "POST /process.Process/Update": processes.resize_pty,
    "POST /filesystem.Filesystem/Stat": filesystem.stat_path,
    "POST /filesystem.Filesystem/MakeDir": filesystem.make_directory,
    "POST /filesystem.Filesystem/Move": filesystem.move_path,
    "POST /filesystem.Filesystem/Remove": filesystem.remove_path,
    "POST /filesystem.Filesystem/ListDir": filesystem.list_directory,
    "POST /filesystem.Filesystem/WatchDir": filesystem.watch_directory,
    "POST /filesystem.Filesystem/CreateWatcher": filesystem.create_watcher,
    "POST /filesystem.Filesystem/GetWatcherEvents": filesystem.poll_watcher,
    "POST /filesystem.Filesystem/RemoveWatcher": filesystem.remove_watcher,
}


def _require_target_sandbox(sandbox_manager: SandboxManager) -> Sandbox:
    """Return the sandbox that the request's headers or URL signature identify."""
    if request.target:
        return sandbox_manager.require_sandbox_for_traffic(request.target.sandbox_id)
    if sandbox := signed_urls.find_signing_sandbox(sandbox_manager, request.method, request.args):
        return sandbox
    raise UnauthorizedError("the URL is not signed for any sandbox")


async def _authorize_request(sandbox_manager: SandboxManager) -> Sandbox:
    """Check the request's token or signature, and return its sandbox once that is running."""
    sandbox = _require_target_sandbox(sandbox_manager)
    telemetry.current_sandbox_id.set(sandbox.record.id)
    if expected_token := sandbox.record.access_token:
        provided_token = request.headers.get("X-Access-Token")
        is_public = request.path == "/health" and not sandbox.needs_auto_resume
        if provided_token is None and signed_urls.is_request_signed_with(expected_token):
            signed_urls.require_unexpired_signature()
        elif not (is_public or request_parsing.is_matching_secret(expected_token, provided_token)):
            raise UnauthorizedError("the sandbox's access token is missing or invalid")
    await sandbox.ensure_running_vm()
    return sandbox


def create_envd_app(sandbox_manager: SandboxManager) -> quart_adapter.StreamingApp:
    """Return the application that serves envd's routes for all sandboxes of `sandbox_manager`."""

    async def dispatch_authorized_request(handler: _EnvdHandler) -> Response:
        sandbox = await _authorize_request(sandbox_manager)
        request.sandbox = sandbox
        return await handler(sandbox.vm.channel)

    async def get_environment() -> Response:
        sandbox = await _authorize_request(sandbox_manager)
        return make_json_response(200, sandbox.record.environment)

    async def reject_unknown_route() -> None:
        if request.routing_exception:
            await _authorize_request(sandbox_manager)
            raise UnsupportedError(f"{request.method:.100} {request.path:.200} is not supported")

    app = quart_adapter.StreamingApp(error_responses.make_data_plane_response)
    app.before_request(reject_unknown_route)
    app.add_route("GET /envs", get_environment)
    for route, handler in _HANDLERS_BY_ROUTE.items():
        app.add_route(route, partial(dispatch_authorized_request, handler))
    return app
