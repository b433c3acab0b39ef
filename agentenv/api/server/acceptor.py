"""Accepts connections for the control plane and the data plane on one port.

The failure of one connection does not affect any other.
"""

import logging
import socket
import ssl
from contextlib import ExitStack, suppress
from typing import NamedTuple

import trio

from agentenv.api.server.connection_table import ConnectionEntry, ConnectionTable
from agentenv.api.server.dispatcher import RequestDispatcher
from agentenv.api.server.hypercorn_adapter import (
    HEAD_TIMEOUT_SECONDS,
    LINGER_SECONDS,
    ClientConnection,
    ErrorResponse,
    ServerContext,
    send_error_response,
)
from agentenv.fleet.cluster.peer_tls import PEER_PREAMBLE
from agentenv.linux import descriptors
from agentenv.sandbox.vm.disconnect import DisconnectReason

log = logging.getLogger(__name__)

_LISTEN_BACKLOG = 4096
_TCP_KEEPALIVE_OPTIONS = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 20, socket.TCP_KEEPCNT: 9}
_ACCEPT_RETRY_DELAY_SECONDS = 0.5
_TLS_HANDSHAKE_RECORD_TYPE = b"\x16"


class _Transport(NamedTuple):
    stream: trio.abc.Stream
    """The stream that carries HTTP."""
    is_peer: bool = False
    """Whether the client claims to be a node of the fleet. The TLS handshake verifies the claim."""


async def _negotiate_transport(
    tcp_stream: trio.SocketStream, dispatcher: RequestDispatcher
) -> _Transport | None:
    """Select plain HTTP, TLS or peer TLS by the first byte. Return None to close the connection."""
    if not (dispatcher.certificate or dispatcher.forwarder):
        return _Transport(tcp_stream)
    with suppress(OSError, trio.BrokenResourceError):
        first_byte = await tcp_stream.socket.recv(1, socket.MSG_PEEK)
        if first_byte == PEER_PREAMBLE and dispatcher.forwarder:
            fleet = dispatcher.forwarder.fleet
            preamble = PEER_PREAMBLE + fleet.membership.node_id.encode()
            if not await _receive_expected_bytes(tcp_stream, preamble):
                return None
            tls_stream = _wrap_in_tls(tcp_stream, fleet.peer_client.server_context)
            return _Transport(tls_stream, is_peer=True)
        if not dispatcher.certificate:
            return _Transport(tcp_stream)
        if first_byte == _TLS_HANDSHAKE_RECORD_TYPE:
            return _Transport(_wrap_in_tls(tcp_stream, dispatcher.certificate.get_ssl_context()))
        await send_error_response(tcp_stream, ErrorResponse(400, "this port requires https"))
    return None


async def _receive_expected_bytes(stream: trio.SocketStream, expected: bytes) -> bool:
    """Consume `expected` from `stream`. Return False at the first mismatch, or at EOF."""
    while expected:
        chunk = await stream.receive_some(len(expected))
        if not (chunk and expected.startswith(chunk)):
            return False
        expected = expected[len(chunk) :]
    return True


def _wrap_in_tls(tcp_stream: trio.SocketStream, context: ssl.SSLContext) -> trio.abc.Stream:
    return trio.SSLStream(tcp_stream, context, server_side=True, https_compatible=True)


class HttpServer:
    """Serves HTTP on `bound_socket`, and passes each request to `dispatcher`."""

    def __init__(self, bound_socket: socket.socket, dispatcher: RequestDispatcher) -> None:
        self._bound_socket = bound_socket
        self._dispatcher = dispatcher
        self._server_context = ServerContext()
        self._accept_scope = trio.CancelScope()
        self._connection_table = ConnectionTable(descriptors.get_max_connections())
        self._connections = set[ClientConnection]()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Accept connections until `drain` is called, and return when all of them have closed."""
        # Accepted sockets inherit keepalive, which detects a dead client on a stream that has no
        # timeout.
        self._bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_KEEPALIVE_OPTIONS.items():
            self._bound_socket.setsockopt(socket.IPPROTO_TCP, option, value)
        self._bound_socket.listen(_LISTEN_BACKLOG)
        listening_socket = trio.socket.from_stdlib_socket(self._bound_socket)
        async with trio.open_nursery() as nursery:
            task_status.started()
            with self._bound_socket, listening_socket, self._accept_scope:
                while True:
                    await self._accept_connection(listening_socket, nursery)

    async def _accept_connection(
        self, listening_socket: trio.socket.SocketType, nursery: trio.Nursery
    ) -> None:
        try:
            client_socket, (client_address, *_) = await listening_socket.accept()
        except OSError as error:
            log.warning("could not accept a connection: %s", error)
            await trio.sleep(_ACCEPT_RETRY_DELAY_SECONDS)
            return
        with ExitStack() as close_on_cancel:
            close_on_cancel.enter_context(client_socket)
            await self._connection_table.wait_for_capacity()
            close_on_cancel.pop_all()
        eviction_scope = trio.CancelScope()
        entry = ConnectionEntry(client_address, close=eviction_scope.cancel)
        self._connection_table.add(entry)
        nursery.start_soon(self._handle_connection, client_socket, entry, eviction_scope)

    async def drain(self, timeout_seconds: float) -> None:
        """Stop accepting requests, and wait up to `timeout_seconds` for those in progress."""
        self._accept_scope.cancel()
        await self._server_context.disable_keep_alive()
        with trio.move_on_after(timeout_seconds):
            await self._connection_table.wait_until_empty()

    async def abort_requests(self) -> None:
        """Close all connections. A request whose response has not begun gets a retryable 503."""
        for connection in self._connections:
            connection.abort(
                ErrorResponse(503, DisconnectReason.NODE_RESTARTING.value, is_retryable=True)
            )
        await self.drain(LINGER_SECONDS)

    async def _handle_connection(
        self,
        client_socket: trio.socket.SocketType,
        entry: ConnectionEntry,
        eviction_scope: trio.CancelScope,
    ) -> None:
        try:
            with client_socket, eviction_scope:
                await self._serve_connection(trio.SocketStream(client_socket), entry)
        except Exception:
            log.exception("the connection from %s failed", entry.client_address)
        finally:
            self._connection_table.remove(entry)

    async def _serve_connection(
        self, tcp_stream: trio.SocketStream, entry: ConnectionEntry
    ) -> None:
        connection = None
        # The TLS handshake and the first request's head share this timeout.
        with trio.move_on_after(HEAD_TIMEOUT_SECONDS) as connection_scope:
            transport = await _negotiate_transport(tcp_stream, self._dispatcher)
            if transport is None:
                return
            connection = ClientConnection(
                transport.stream,
                tcp_stream.socket,
                dispatcher=self._dispatcher,
                server_context=self._server_context,
                cancel_scope=connection_scope,
                connection_table=self._connection_table,
                entry=entry,
                is_peer=transport.is_peer,
            )
            self._connections.add(connection)
            try:
                await connection.run()
            finally:
                self._connections.remove(connection)
        if connection:
            await connection.send_abort_response()
