"""Serves one HTTP/1 connection with Hypercorn.

All use of Hypercorn's private API is in this module, and tests/api/server/test_hypercorn_adapter.py
checks it against the installed version. `ServerContext` extends `WorkerContext`, and
`ClientConnection` overrides these methods of `TCPServer`:

- `run` ignores Hypercorn's attempt to send a second response head after an abort.
- `_read_data` applies the timeouts for request heads and bodies, and ends the connection when the
  client disconnects. Hypercorn would keep the socket open until its idle timeout.
- `protocol_send` makes writes cancellable, and ends the connection when one fails. Hypercorn
  shields its writes, so a client that does not read would block an abort or an eviction.
- `_idle_timeout` runs once per connection, with a deadline that `protocol_send` resets. Hypercorn
  would start a task after every request.
- `_close` leaves the stream open for the error response of an abort, and resets the connection
  after a truncated HTTP/1.0 response.

It also replaces these methods on the connection's `H11Protocol` instance:

- `_check_protocol` does nothing. Hypercorn's HTTP/2 has no backpressure, and no setting disables
  the upgrade to it.
- `_create_stream` validates and admits each request. It bypasses ASGI for the port proxy and for
  forwarding, because ASGI cannot carry a request unchanged.
- `_send_error_response` sends a JSON body with an error message. Hypercorn's body is empty.

It calls `TCPServer._initiate_server_close`, `H11Protocol._send_h11_event` and
`H11Protocol._maybe_recycle`. It uses the attributes `context`, `protocol`, `send_lock` and `stream`
of `TCPServer`, and `connection` and `connection_state` of `H11Protocol`.
"""

import json
import logging
import math
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn, cast
from urllib.parse import unquote, urlsplit

import h11
import trio
from attrs import frozen
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from agentenv.api.http import port_proxy, routing
from agentenv.api.server.connection_table import AccessLevel, ConnectionEntry, ConnectionTable
from agentenv.api.server.dispatcher import RequestDispatcher
from agentenv.errors import CapacityError, InvalidArgumentError
from agentenv.network.http_connection import READ_SIZE_BYTES, HttpConnection
from agentenv.network.relay import set_reset_on_close

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 1 << 16
MAX_HEADER_COUNT = 1000
HEAD_TIMEOUT_SECONDS = 60
BODY_READ_TIMEOUT_SECONDS = 60
"""The timeout of each read of a request body. It does not run while backpressure blocks reads."""
IDLE_TIMEOUT_SECONDS = 620
"""The timeout between requests. It exceeds the time for which clients pool idle connections."""
LINGER_SECONDS = 1
"""The maximum time to send an error response and to discard the client's remaining bytes."""
_ASGI_READ_SIZE_BYTES = 1 << 16
_HEAD_TOO_LARGE_MESSAGE = f"the request's head is over the limit of {MAX_HEAD_BYTES} bytes"
_STDIN_STREAM_PATH = b"/process.Process/StreamInput"
_STATES_BEFORE_RESPONSE = h11.IDLE, h11.SEND_RESPONSE


class ErrorResponse(NamedTuple):
    """A JSON error response, after which the connection is closed."""

    status: int
    message: str
    is_retryable: bool = False


async def send_error_response(stream: trio.abc.Stream, error_response: ErrorResponse) -> None:
    """Send `error_response`, and then discard incoming bytes for up to `LINGER_SECONDS`.

    Closing a socket that has unread bytes would reset the connection, and lose the response.
    """
    body = json.dumps({"code": error_response.status, "message": error_response.message})
    lines = [
        f"HTTP/1.1 {error_response.status} ",
        "Content-Type: application/json",
        "Connection: close",
    ]
    if error_response.is_retryable:
        lines.append("Retry-After: 1")
    lines += [f"Content-Length: {len(body)}", "", body]
    with (
        trio.move_on_after(LINGER_SECONDS),
        suppress(trio.BrokenResourceError, trio.ClosedResourceError),
    ):
        await stream.send_all("\r\n".join(lines).encode())
        if isinstance(stream, trio.SocketStream):
            await stream.send_eof()
        async for _ in stream:
            pass


def _find_request_head_error(request: h11.Request) -> ErrorResponse | None:
    if request.http_version not in (b"1.0", b"1.1"):
        return ErrorResponse(505, "the node supports only HTTP/1.1 and 1.0")
    if len(request.headers) > MAX_HEADER_COUNT:
        return ErrorResponse(431, f"the request is over the limit of {MAX_HEADER_COUNT} headers")
    # h11 applies its size limit only to a head that is still incomplete.
    if len(request.target) + sum(map(len, chain(*request.headers.raw_items()))) > MAX_HEAD_BYTES:
        return ErrorResponse(431, _HEAD_TOO_LARGE_MESSAGE)
    return None


def _find_quart_incompatibility(
    request_target: bytes, headers: port_proxy.Headers
) -> ErrorResponse | None:
    """Return an error for a request on which Quart would fail before calling an error handler."""
    if b"websocket" in [value.lower() for name, value in headers if name == b"upgrade"]:
        return ErrorResponse(400, "only a sandbox's proxied ports accept WebSockets")
    path = unquote(request_target.partition(b"?")[0])
    with suppress(ValueError):  # Both `encode` and `urlsplit` can raise it.
        dict(headers).get(b"host", b"").decode("latin-1").partition(":")[0].encode("idna")
        if path.startswith("/") or urlsplit(path).netloc:
            return None
    return ErrorResponse(400, "the request's host or target is malformed")


async def _skip_http2_upgrade(_request: h11.Request) -> None:
    """Replace `H11Protocol._check_protocol`, so that the connection stays on HTTP/1."""


class ServerContext(WorkerContext):
    """The state that all connections of one server share."""

    def __init__(self) -> None:
        super().__init__(max_requests=None)

    async def disable_keep_alive(self) -> None:
        """Close idle connections now, and every other connection after its current request."""
        await self.terminated.set()


@frozen
class _ProxyClientConnection(HttpConnection):
    """The view of a `ClientConnection` that the port proxy and the request forwarder use."""

    connection: ClientConnection

    async def read(self) -> bytes:
        return await self.connection.receive_with_timeout(READ_SIZE_BYTES)

    async def send_events(self, *events: h11.Event) -> None:
        """Send `events`, unless they are an access level report, which only this node needs."""
        first_event = events[0]
        if isinstance(first_event, h11.InformationalResponse) and (
            access_level := dict(first_event.headers).get(port_proxy.ACCESS_LEVEL_HEADER)
        ):
            await self.connection.admit_request(AccessLevel(access_level), is_forwarded=True)
        else:
            await super().send_events(*events)


class ClientConnection(TCPServer):
    """Serves the requests of one client connection.

    `stream` is `socket`, possibly wrapped in TLS. Call `run` inside `cancel_scope`, whose deadline
    applies to the first request's head, and then call `send_abort_response` outside it.
    """

    def __init__(
        self,
        stream: trio.abc.Stream,
        socket: trio.socket.SocketType,
        *,
        dispatcher: RequestDispatcher,
        server_context: ServerContext,
        cancel_scope: trio.CancelScope,
        connection_table: ConnectionTable,
        entry: ConnectionEntry,
        is_peer: bool,
    ) -> None:
        super().__init__(
            app=ASGIWrapper(dispatcher),
            config=_HYPERCORN_CONFIG,
            context=server_context,
            state={},
            stream=cast(Any, stream),
        )
        self._socket = socket
        self._dispatcher = dispatcher
        self._cancel_scope = cancel_scope
        self._connection_table = connection_table
        self._entry = entry
        self._is_peer = is_peer
        self._h11_protocol: Any = None
        """Hypercorn's `H11Protocol`, which exists only after the TLS handshake."""
        self._head_deadline = cancel_scope.deadline
        self._idle_scope = trio.move_on_after(IDLE_TIMEOUT_SECONDS)
        self._abort_response: ErrorResponse | None = None
        self._is_asgi_response_pending = False
        """Whether an ASGI request is in progress, and no byte of its response has been written."""
        self._is_stdin_stream = False
        self._should_report_access_level = False

    async def run(self) -> None:
        """Serve requests until the connection closes or is aborted."""
        try:
            await super().run()
        except* h11.LocalProtocolError:
            # If an abort cancels the write of a response head, Hypercorn tries to send a 500,
            # and h11 refuses a second head.
            if not self._abort_response:
                raise

    def abort(self, error_response: ErrorResponse) -> None:
        """Cancel the connection. The client gets `error_response` unless a response has begun."""
        is_serving = self._h11_protocol and not self._cancel_scope.cancel_called
        if is_serving and not self._has_response_begun:
            self._abort_response = error_response
        self._cancel_scope.cancel()

    async def send_abort_response(self) -> None:
        """Send the response that `abort` recorded, if any. Call this after `run` has ended."""
        if self._abort_response:
            await send_error_response(self.stream, self._abort_response)

    @property
    def _has_response_begun(self) -> bool:
        # h11 changes its state when it serializes a head, which may still wait for `send_lock`.
        return not (
            self._is_asgi_response_pending
            or self._h11_protocol.connection.our_state in _STATES_BEFORE_RESPONSE
        )

    async def _idle_timeout(self) -> None:
        with self._idle_scope:
            await self.context.terminated.wait()
            if self._idle_scope.deadline == math.inf:
                return  # Hypercorn closes the connection after the request in progress.
        with trio.CancelScope(shield=True):
            await self._initiate_server_close()

    def _patch_h11_protocol(self) -> None:
        h11_protocol: Any = self.protocol.protocol
        h11_protocol._check_protocol = _skip_http2_upgrade
        h11_protocol._create_stream = partial(self._dispatch_request, h11_protocol._create_stream)
        h11_protocol._send_error_response = self._reject_malformed_request
        self._h11_protocol = h11_protocol

    async def _read_data(self) -> None:
        self._patch_h11_protocol()
        self._cancel_scope.deadline = math.inf  # `_head_deadline` replaces it, and causes a 408.
        while (data := await self._receive_data()) is not None:
            await self.protocol.handle(RawData(data))
            if not data:
                break
            h11_connection = self._h11_protocol.connection
            if h11_connection.their_state is h11.IDLE and h11_connection.trailing_data[0]:
                # The first bytes of a request's head start its timeout.
                self._head_deadline = min(
                    self._head_deadline, trio.current_time() + HEAD_TIMEOUT_SECONDS
                )
        await self.protocol.handle(Closed())
        self._cancel_scope.cancel()

    async def _receive_data(self) -> bytes | None:
        """Return the next bytes from the client, or None if the stream is closed or broken."""
        with suppress(trio.ClosedResourceError, trio.BrokenResourceError):
            return await self.receive_with_timeout(_ASGI_READ_SIZE_BYTES)
        return None

    @property
    def _has_body_timeout(self) -> bool:
        """Whether `BODY_READ_TIMEOUT_SECONDS` applies to the next read.

        A stdin stream may be idle indefinitely, and so may a request whose response has begun.
        """
        h11_connection = self._h11_protocol.connection
        return (
            h11_connection.their_state is h11.SEND_BODY
            and h11_connection.our_state is h11.SEND_RESPONSE
            and not self._is_stdin_stream
        )

    async def receive_with_timeout(self, max_bytes: int) -> bytes:
        """Receive up to `max_bytes`. Abort with a 408 if the request's head or body times out."""
        while self._has_body_timeout:
            with trio.move_on_after(BODY_READ_TIMEOUT_SECONDS):
                return bytes(await self.stream.receive_some(max_bytes))
            if self._has_body_timeout:
                message = f"the request body stalled for {BODY_READ_TIMEOUT_SECONDS} s"
                await self._reject_request(ErrorResponse(408, message))
        with trio.move_on_at(self._head_deadline):
            return bytes(await self.stream.receive_some(max_bytes))
        message = f"the request's head exceeded the timeout of {HEAD_TIMEOUT_SECONDS} s"
        await self._reject_request(ErrorResponse(408, message))

    async def _reject_malformed_request(self, status: int) -> None:
        message = _HEAD_TOO_LARGE_MESSAGE if status == 431 else "the HTTP request is malformed"
        await self._reject_request(ErrorResponse(status, message))

    async def _reject_request(self, error_response: ErrorResponse) -> NoReturn:
        """Abort the connection from one of its own tasks, and raise `trio.Cancelled` in it."""
        self.abort(error_response)
        await trio.sleep_forever()

    async def admit_request(self, access_level: AccessLevel, *, is_forwarded: bool = False) -> None:
        """Apply the connection limit, and abort with a 503 if the request exceeds it.

        If `is_forwarded`, another node already has the request, so the 503 is not retryable.
        """
        try:
            self._connection_table.admit_request(self._entry, access_level)
        except CapacityError as error:
            await self._reject_request(
                ErrorResponse(503, str(error), is_retryable=not is_forwarded)
            )
        if self._should_report_access_level and access_level is not AccessLevel.ANONYMOUS:
            headers = [(port_proxy.ACCESS_LEVEL_HEADER, access_level.value)]
            await self._h11_protocol._send_h11_event(
                h11.InformationalResponse(status_code=102, headers=headers)
            )

    async def _classify_and_admit_request(
        self,
        request: h11.Request,
        headers: dict[bytes, bytes],
        target: routing.SandboxTarget | None,
    ) -> h11.Request:
        """Admit `request`, and return the request to forward if another node must serve it.

        Only the node that owns a sandbox can check its tokens, so the returned request may ask
        that node to report the access level.
        """
        access_level = self._dispatcher.classifier.classify_request(request, headers, target)
        has_access_level_header = port_proxy.ACCESS_LEVEL_HEADER in headers
        self._should_report_access_level = self._is_peer and has_access_level_header
        if access_level is AccessLevel.ANONYMOUS and self._dispatcher.forwarder:
            if self._connection_table.is_authenticated(self._entry) and not self._is_peer:
                # A connection that an earlier request authenticated needs no further report.
                access_level = AccessLevel.AUTHENTICATED
            elif not has_access_level_header:
                request = h11.Request(
                    method=request.method,
                    target=request.target,
                    headers=[*request.headers.raw_items(), (port_proxy.ACCESS_LEVEL_HEADER, b"?")],
                    http_version=request.http_version,
                )
        await self.admit_request(access_level)
        return request

    async def _dispatch_request(
        self, start_asgi_request: Callable[[h11.Request], Awaitable[None]], request: h11.Request
    ) -> None:
        """Pass `request` to another node, to the port proxy or to the ASGI application."""
        self._head_deadline = math.inf
        if error_response := _find_request_head_error(request):
            await self._reject_request(error_response)
        client = _ProxyClientConnection(self._h11_protocol.connection, self.stream, self)
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        try:
            target = routing.find_target(headers, self._dispatcher.domain)
        except InvalidArgumentError as error:
            await port_proxy.reject_request(client, request, 400, str(error), "text/plain")
            await self._finish_non_asgi_request()
            return
        is_for_envd = target is not None and target.port == routing.ENVD_PORT
        self._is_stdin_stream = is_for_envd and request.target == _STDIN_STREAM_PATH
        request_to_forward = await self._classify_and_admit_request(request, dict(headers), target)
        forwarder = self._dispatcher.forwarder
        if forwarder and await forwarder.forward_if_remote(
            client, request_to_forward, target, is_peer=self._is_peer
        ):
            await self._finish_non_asgi_request()
        elif target and not is_for_envd:
            sandbox_manager = self._dispatcher.sandbox_manager
            await port_proxy.proxy_request(client, request, target, sandbox_manager)
            await self._finish_non_asgi_request()
        elif error_response := _find_quart_incompatibility(request.target, headers):
            await self._reject_request(error_response)
        else:
            # Hypercorn copies this to the ASGI scope's `state`.
            self._h11_protocol.connection_state = {
                "target": target,
                "is_peer": self._is_peer,
                "socket": self._socket,
            }
            self._is_asgi_response_pending = True
            await start_asgi_request(request)

    async def _finish_non_asgi_request(self) -> None:
        """Prepare for the next request, or cancel the connection if a message is incomplete."""
        if self._h11_protocol.connection.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._reset_if_truncated()
            self._cancel_scope.cancel()
            await trio.lowlevel.checkpoint()
        await self._h11_protocol._maybe_recycle()

    def _reset_if_truncated(self) -> None:
        """Reset the connection if an HTTP/1.0 response is incomplete.

        An HTTP/1.0 client would interpret an orderly close as the end of the response.
        """
        h11_connection = self._h11_protocol.connection
        is_truncated = h11_connection.our_state is h11.SEND_BODY
        is_open = self._socket.fileno() >= 0
        if is_truncated and is_open and h11_connection.their_http_version == b"1.0":
            set_reset_on_close(self._socket)
            self._socket.close()

    async def _close(self) -> None:
        if self._abort_response:
            return
        if self._h11_protocol:
            self._reset_if_truncated()
        await super()._close()

    async def protocol_send(self, event: Event) -> None:
        """Handle an event from `H11Protocol`: bytes to write, an idle state change or a close."""
        if isinstance(event, Updated):
            self._idle_scope.relative_deadline = IDLE_TIMEOUT_SECONDS if event.idle else math.inf
            if event.idle:
                self._connection_table.finish_request(self._entry)
        elif isinstance(event, Closed):
            # Quart's task sends this event, and that task may just have been cancelled.
            with trio.CancelScope(shield=True):
                await self._close()
            await self.protocol.handle(event)
        else:
            assert isinstance(event, RawData)
            await self._write_data(event.data)

    async def _write_data(self, data: bytes) -> None:
        # Hypercorn responds to a cancelled request with an empty 500, which must not be written.
        await trio.lowlevel.checkpoint_if_cancelled()
        if not data:
            return
        is_informational = self._h11_protocol.connection.our_state in _STATES_BEFORE_RESPONSE
        if not (self.send_lock.locked() or isinstance(self.stream, trio.SSLStream)):
            # A direct write avoids the checkpoints of the lock and of `send_all`, which cost 7%
            # of the node's CPU time for a command. `send_all` handles the remainder and errors.
            with suppress(OSError):
                data = data[os.write(self._socket.fileno(), data) :]
                if not is_informational:
                    self._is_asgi_response_pending = False
            if not data:
                return
        try:
            async with self.send_lock:
                if not is_informational:
                    self._is_asgi_response_pending = False
                await self.stream.send_all(data)
        except trio.BrokenResourceError, trio.ClosedResourceError:
            self._cancel_scope.cancel()


def _create_hypercorn_config() -> Config:
    config = Config()
    config.keep_alive_max_requests = sys.maxsize
    config.h11_max_incomplete_size = MAX_HEAD_BYTES
    config.include_server_header = False
    config.errorlog = log
    return config


_HYPERCORN_CONFIG = _create_hypercorn_config()
