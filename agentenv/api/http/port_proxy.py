"""Proxies HTTP and WebSocket requests to a sandbox's ports, without buffering or retries.

Each request gets a new connection to the guest. A persistent connection would block a server that
handles one client at a time, and would be saved in the sandbox's snapshots.
"""

import json
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress

import h11
import trio

from agentenv.api.http import error_responses, quart_adapter, request_parsing
from agentenv.api.http.routing import SandboxTarget
from agentenv.concurrency import open_background_group, open_task_group
from agentenv.errors import AgentEnvError, ClosedPortError, ForbiddenError
from agentenv.fleet.cluster.peer_client import HOP_COUNT_HEADER, OWNER_HEADER
from agentenv.network.http_connection import CONNECTION_ERRORS, MAX_HEADER_BYTES, HttpConnection
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.vm import guest_ports

Headers = list[tuple[bytes, bytes]]
HeaderRewriter = Callable[[Headers], Headers]

TRAFFIC_TOKEN_HEADER = b"e2b-traffic-access-token"
ACCESS_LEVEL_HEADER = b"agentenv-access"
"""The header that requests the `AccessLevel` from the owner node, and returns it in a 102."""
_NODE_ONLY_REQUEST_HEADERS = TRAFFIC_TOKEN_HEADER, HOP_COUNT_HEADER, ACCESS_LEVEL_HEADER
_HOP_BY_HOP_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"expect"}

_UNVERIFIED_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_UNVERIFIED_SSL_CONTEXT.check_hostname = False
_UNVERIFIED_SSL_CONTEXT.verify_mode = ssl.CERT_NONE


async def proxy_request(
    client: HttpConnection,
    request: h11.Request,
    target: SandboxTarget,
    sandbox_manager: SandboxManager,
) -> None:
    """Proxy `request` to the port `target`, or send `client` an error response.

    If the response is truncated, the connection `client` cannot be reused.
    """
    try:
        await _proxy_to_guest(client, request, target, sandbox_manager)
        await discard_body(client)
    except (AgentEnvError, OSError) as error:
        status, body = error_responses.make_gateway_error_body(error, target)
        retry_headers = [("Retry-After", "1")] if error_responses.is_retryable(error) else []
        await reject_request(
            client, request, status, json.dumps(body), "application/json", retry_headers
        )
    except CONNECTION_ERRORS:
        pass


async def reject_request(
    client: HttpConnection,
    request: h11.Request,
    status: int,
    body_text: str,
    content_type: str,
    extra_headers: Iterable[tuple[str, str]] = (),
) -> None:
    """Send an error response and discard the request body, unless a response has begun."""
    if client.protocol.our_state is not h11.SEND_RESPONSE:
        return
    body = body_text.encode()
    headers = [("Content-Type", content_type), ("Content-Length", str(len(body))), *extra_headers]
    with suppress(*CONNECTION_ERRORS):
        is_waiting_for_continue = client.protocol.they_are_waiting_for_100_continue
        await client.send_events(
            h11.Response(status_code=status, headers=headers),
            h11.Data(b"" if request.method == b"HEAD" else body),
            h11.EndOfMessage(),
        )
        if not is_waiting_for_continue:
            await discard_body(client)


async def discard_body(client: HttpConnection) -> None:
    """Read and discard the remaining request body, for at most `BODY_DISCARD_TIMEOUT_SECONDS`."""
    with (
        trio.move_on_after(quart_adapter.BODY_DISCARD_TIMEOUT_SECONDS),
        suppress(*CONNECTION_ERRORS),
    ):
        while client.protocol.their_state is h11.SEND_BODY:
            await client.receive_event()


async def _proxy_to_guest(
    client: HttpConnection,
    request: h11.Request,
    target: SandboxTarget,
    sandbox_manager: SandboxManager,
) -> None:
    sandbox = sandbox_manager.require_sandbox_for_traffic(target.sandbox_id)
    expected_token = sandbox.record.traffic_token
    provided_token = dict(request.headers).get(TRAFFIC_TOKEN_HEADER, b"").decode("latin-1")
    if expected_token and not request_parsing.is_matching_secret(expected_token, provided_token):
        raise ForbiddenError(f"the header {TRAFFIC_TOKEN_HEADER.decode()} is missing or invalid")
    ingress = sandbox.record.settings.ingress
    host_template = ingress.host_header_override
    host_override = host_template and host_template.replace("${PORT}", str(target.port))
    guest_request = h11.Request(
        method=request.method,
        target=request.target,
        headers=_make_guest_headers(request, host_override),
    )
    vm = await sandbox.ensure_running_vm()
    async with guest_ports.connect_to_guest_port(
        vm, target.port, allow_loopback=ingress.allows_loopback is not False
    ) as stream:
        if target.port in ingress.tls_ports:
            stream = trio.SSLStream(stream, _UNVERIFIED_SSL_CONTEXT, https_compatible=True)
        guest = HttpConnection(h11.Connection(h11.CLIENT, MAX_HEADER_BYTES), stream)
        try:
            await relay_request(client, guest, guest_request, _drop_fleet_headers)
        except CONNECTION_ERRORS:
            vm.channel.raise_if_closed()
            raise ClosedPortError(
                f"the server on port {target.port} of the sandbox sent no HTTP response"
            ) from None


def _drop_fleet_headers(headers: Headers) -> Headers:
    """Remove the response headers that a guest must not set, because other nodes trust them."""
    return [
        header for header in headers if header[0].lower() not in (OWNER_HEADER, ACCESS_LEVEL_HEADER)
    ]


async def relay_request(
    client: HttpConnection,
    server: HttpConnection,
    request_head: h11.Request,
    rewrite_headers: HeaderRewriter,
) -> None:
    """Relay one request to `server` and its response to `client`.

    `rewrite_headers` is applied to the response's headers. After a protocol upgrade, raw bytes are
    relayed in both directions until the connections close.
    """
    await _relay_http_exchange(client, server, request_head, rewrite_headers)
    if client.protocol.our_state is h11.SWITCHED_PROTOCOL:
        async with open_task_group() as nursery:
            nursery.start_soon(_relay_bytes, client, server, nursery.cancel_scope)
            nursery.start_soon(_relay_bytes, server, client, nursery.cancel_scope)


def _drop_hop_by_hop_headers(
    headers: Iterable[tuple[bytes, bytes]], *additional_names: bytes
) -> Headers:
    values_by_name = {name.lower(): value for name, value in headers}
    connection_options = {
        option.strip() for option in values_by_name.get(b"connection", b"").lower().split(b",")
    }
    is_upgrade = b"upgrade" in connection_options and b"upgrade" in values_by_name
    dropped_names = {*_HOP_BY_HOP_HEADERS, *additional_names}
    if not is_upgrade:
        dropped_names.add(b"upgrade")
    if b"transfer-encoding" in values_by_name:
        # Transfer-Encoding overrides Content-Length, but the next hop might use the length.
        dropped_names.add(b"content-length")
    end_to_end_headers = [
        (name, value) for name, value in headers if name.lower() not in dropped_names
    ]
    return [*end_to_end_headers, (b"Connection", b"Upgrade")] if is_upgrade else end_to_end_headers


def make_upstream_headers(request: h11.Request, *excluded_names: bytes) -> Headers:
    """Return the headers for the next hop, with Host first. `excluded_names` are lowercase."""
    host = dict(request.headers).get(b"host", b"")
    return [
        (b"Host", host),
        *_drop_hop_by_hop_headers(request.headers.raw_items(), b"host", *excluded_names),
    ]


def _make_guest_headers(request: h11.Request, host_override: str | None) -> Headers:
    if not host_override:
        return make_upstream_headers(request, *_NODE_ONLY_REQUEST_HEADERS)
    (_, original_host), *other_headers = make_upstream_headers(
        request, *_NODE_ONLY_REQUEST_HEADERS, b"x-forwarded-host"
    )
    return [(b"Host", host_override.encode()), *other_headers, (b"X-Forwarded-Host", original_host)]


async def _relay_http_exchange(
    client: HttpConnection,
    server: HttpConnection,
    request_head: h11.Request,
    rewrite_headers: HeaderRewriter,
) -> None:
    """Relay both bodies concurrently.

    Return early if `client` disconnects, so that the caller closes the connection to `server`.
    """

    async def relay_request_body() -> None:
        while client.protocol.their_state is h11.SEND_BODY:
            event = await client.receive_event()
            assert isinstance(event, h11.Data | h11.EndOfMessage)
            # The server may have responded without reading the entire body.
            with suppress(*CONNECTION_ERRORS):
                await server.send_events(event)
        await client.wait_for_disconnect()
        nursery.cancel_scope.cancel()

    if client.protocol.they_are_waiting_for_100_continue:
        await client.send_events(h11.InformationalResponse(status_code=100, headers=[]))
    await server.send_events(request_head)
    async with open_background_group() as nursery:
        nursery.start_soon(relay_request_body)
        while client.protocol.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            response_event = await server.receive_event()
            await client.send_events(_rewrite_response_event(response_event, rewrite_headers))


def _rewrite_response_event(event: object, rewrite_headers: HeaderRewriter) -> h11.Event:
    if isinstance(event, h11.Response | h11.InformationalResponse):
        headers = rewrite_headers(
            _drop_hop_by_hop_headers(event.headers.raw_items(), b"transfer-encoding")
        )
        return type(event)(status_code=event.status_code, headers=headers, reason=event.reason)
    if isinstance(event, h11.Data | h11.EndOfMessage):
        return event
    raise trio.BrokenResourceError


async def _relay_bytes(
    source: HttpConnection, destination: HttpConnection, relay_scope: trio.CancelScope
) -> None:
    """Copy bytes from `source` until EOF, and then half-close `destination`.

    If `destination` does not support a half-close, cancel `relay_scope` to end both directions.
    """
    data = source.protocol.trailing_data[0] or await source.read()
    while data:
        await destination.stream.send_all(data)
        data = await source.read()
    if isinstance(destination.stream, trio.abc.HalfCloseableStream):
        await destination.stream.send_eof()
    else:
        relay_scope.cancel()
