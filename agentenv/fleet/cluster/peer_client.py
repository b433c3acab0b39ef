"""Pooled HTTP connections to other nodes, which are aborted if their node becomes unreachable."""

import json
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import h11
import trio
from attrs import frozen

from agentenv import telemetry
from agentenv.errors import ServiceUnavailableError, describe_connection_error
from agentenv.fleet.cluster import peer_tls
from agentenv.linux import descriptors
from agentenv.network.http_connection import CONNECTION_ERRORS, MAX_HEADER_BYTES, HttpConnection

HOP_COUNT_HEADER = b"agentenv-hops"
"""The number of nodes that have forwarded a request. It is trusted only from peers."""
OWNER_HEADER = b"agentenv-owner"
"""The response header in which a peer that forwarded a request names the sandbox's owner."""
_CONNECT_TIMEOUT_SECONDS = 3
_IDLE_TIMEOUT_SECONDS = 300
_MAX_IDLE_CONNECTIONS_PER_NODE = 64
_BLOCK_FETCH_TIMEOUT_SECONDS = 2
_BLOCK_FETCH_BACKOFF_SECONDS = 30
_HOST_PROBE_TIMEOUT_SECONDS = 10
_KEEPALIVE_OPTIONS = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


class PeerConnectError(ServiceUnavailableError):
    """The connection to a peer failed, so the request was not sent."""


class _PeerRefusedError(PeerConnectError):
    """The peer's host is up, and nothing listens on the node's port."""


@frozen
class PeerConnection(HttpConnection):
    """An HTTP connection over mutual TLS to the node `node_id`."""

    node_id: str
    socket: trio.socket.SocketType


class PeerResponse(NamedTuple):
    """A peer's complete HTTP response."""

    status_code: int
    headers: dict[str, str]
    body: bytes

    def raise_for_status(self) -> None:
        """Raise `ServiceUnavailableError` with the peer's message unless the status is 2xx."""
        if self.status_code >= 300:
            # The request had the API key, so the peer's message may contain internal addresses.
            summary = f"another node responded with status {self.status_code}"
            raise ServiceUnavailableError(
                f"{summary}: {json.loads(self.body)['message']}", public_message=summary
            )

    def parse_json(self) -> Any:
        """Return the decoded body, or None if it is empty. Raise as `raise_for_status` does."""
        self.raise_for_status()
        return json.loads(self.body or b"null")


def _is_connection_refused(error: Exception) -> bool:
    # Trio reports the failures of its connection attempts as a group, even if there is only one.
    cause = error.__cause__
    return isinstance(cause, ExceptionGroup) and bool(cause.subgroup(ConnectionRefusedError))


class PeerClient:
    """Sends requests to other nodes, and probes whether they are reachable."""

    def __init__(self, api_key: str) -> None:
        self.urls_by_node_id: dict[str, str] = {}
        self.server_context, self._client_context = peer_tls.create_tls_contexts(api_key)
        self.fan_out_permits = trio.Semaphore(descriptors.get_max_peer_connections())
        """Limits the concurrent peer requests of fan-out queries. Each request holds one permit."""
        self._api_key = api_key
        self._idle_connections = defaultdict[str, deque[tuple[PeerConnection, float]]](deque)
        """By node ID, the pooled connections and the time at which each became idle."""
        self._active_connections = defaultdict[
            str, dict[trio.CancelScope, tuple[PeerConnection, float]]
        ](dict)
        """By node ID and cancel scope, each request's connection and start time."""
        self._blocking_connections = defaultdict[str, deque[HTTPConnection]](deque)
        self._block_fetch_backoff_deadlines: dict[str, float] = {}

    def update_urls(self, urls_by_node_id: dict[str, str]) -> None:
        """Add or replace the URLs of nodes. A node's URL must be known before connecting to it."""
        self.urls_by_node_id |= urls_by_node_id

    def _get_host_and_port(self, node_id: str) -> tuple[str, int]:
        url = urlsplit(self.urls_by_node_id[node_id])
        return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)

    async def acquire_connection(self, node_id: str) -> PeerConnection:
        """Return a pooled or new connection, which the caller must pass to `track_request`.

        Raises:
            PeerConnectError: The node is unreachable, or has a different API key.
        """
        while self._idle_connections[node_id]:
            connection, idle_since = self._idle_connections[node_id].pop()
            if (
                trio.current_time() < idle_since + _IDLE_TIMEOUT_SECONDS
                and not connection.socket.is_readable()
            ):
                return connection
            connection.socket.close()
        return await self._open_connection(node_id)

    async def _open_connection(self, node_id: str) -> PeerConnection:
        try:
            with trio.fail_after(_CONNECT_TIMEOUT_SECONDS):
                tcp_stream = await trio.open_tcp_stream(*self._get_host_and_port(node_id))
                try:
                    tcp_stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    for option, value in _KEEPALIVE_OPTIONS.items():
                        tcp_stream.setsockopt(socket.IPPROTO_TCP, option, value)
                    await tcp_stream.send_all(peer_tls.PEER_PREAMBLE + node_id.encode())
                    tls_stream = trio.SSLStream(tcp_stream, self._client_context)
                    await tls_stream.do_handshake()
                except BaseException:
                    tcp_stream.socket.close()
                    raise
        except (OSError, trio.TooSlowError, trio.BrokenResourceError) as error:
            if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                reason = "it has a different api.key"
            else:
                reason = describe_connection_error(error)
            error_type = _PeerRefusedError if _is_connection_refused(error) else PeerConnectError
            raise error_type(
                f"node {node_id} cannot be reached at {self.urls_by_node_id[node_id]}: {reason}",
                public_message=f"node {node_id} cannot be reached",
            ) from None
        protocol = h11.Connection(h11.CLIENT, MAX_HEADER_BYTES)
        return PeerConnection(protocol, tls_stream, node_id, tcp_stream.socket)

    @asynccontextmanager
    async def track_request(self, connection: PeerConnection) -> AsyncIterator[None]:
        """Use `connection` for one request and its response, and then pool or close it.

        Raises:
            ServiceUnavailableError: The connection failed or was aborted by a probe. The peer may
                have processed the request.
        """
        node_id = connection.node_id
        cancel_scope = trio.CancelScope()
        self._active_connections[node_id][cancel_scope] = connection, trio.current_time()
        has_succeeded = False
        try:
            with cancel_scope, suppress(*CONNECTION_ERRORS):
                yield
                has_succeeded = True
        finally:
            del self._active_connections[node_id][cancel_scope]
            is_reusable = connection.protocol.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
            if has_succeeded and is_reusable and self._has_pool_capacity(node_id):
                connection.protocol.start_next_cycle()
                self._idle_connections[node_id].append((connection, trio.current_time()))
            else:
                connection.socket.close()
        if not has_succeeded:
            raise ServiceUnavailableError(
                f"node {node_id} stopped responding, and may have processed the request"
            )

    def _has_pool_capacity(self, node_id: str) -> bool:
        idle_count = sum(map(len, self._idle_connections.values()))
        return (
            len(self._idle_connections[node_id]) < _MAX_IDLE_CONNECTIONS_PER_NODE
            and idle_count < descriptors.get_max_peer_connections()
        )

    async def send_request(
        self,
        node_id: str,
        route: str,
        body: bytes = b"",
        headers: Iterable[tuple[str, str]] = (),
        timeout_seconds: float = 60,
    ) -> PeerResponse:
        """Send a request with the API key. `route` is a method and a path, as in "GET /health".

        Raises:
            PeerConnectError: The request was not sent.
            ServiceUnavailableError: The request timed out or failed after it may have been sent.
        """
        method, target = route.split()
        request_headers = {
            "Host": "node",
            "X-API-Key": self._api_key,
            HOP_COUNT_HEADER.decode(): "1",
            **dict(headers),
            "Content-Length": str(len(body)),
            "X-Request-ID": telemetry.current_request_id.get(),
        }
        request = h11.Request(method=method, target=target, headers=list(request_headers.items()))
        connection = await self.acquire_connection(node_id)
        with trio.move_on_after(timeout_seconds):
            async with self.track_request(connection):
                await connection.send_events(request, h11.Data(body), h11.EndOfMessage())
                response, response_body = await connection.receive_response()
                assert response
            response_headers = {
                name.decode(): value.decode("latin-1") for name, value in response.headers
            }
            return PeerResponse(response.status_code, response_headers, response_body)
        raise ServiceUnavailableError(f"node {node_id} did not respond within {timeout_seconds} s")

    @property
    def connected_node_ids(self) -> set[str]:
        """The nodes with an active or pooled connection."""
        return {
            node_id
            for node_id in self.urls_by_node_id
            if self._active_connections[node_id] or self._idle_connections[node_id]
        }

    @property
    def slow_node_ids(self) -> set[str]:
        """The nodes that have not started a response within `_CONNECT_TIMEOUT_SECONDS`."""
        cutoff_time = trio.current_time() - _CONNECT_TIMEOUT_SECONDS
        return {
            connection.node_id
            for requests in self._active_connections.values()
            for connection, started_at in requests.values()
            if started_at < cutoff_time and connection.protocol.their_state is h11.SEND_RESPONSE
        }

    async def probe_node(self, node_id: str) -> bool:
        """Return whether the node accepts a new connection.

        If it does not, its existing connections are closed, as they could block for many minutes.
        """
        try:
            connection = await self._open_connection(node_id)
            connection.socket.close()
            return True
        except _PeerRefusedError:
            # The peer's kernel still delivers each active stream's data, and then closes it.
            self._close_idle_connections(node_id)
        except PeerConnectError:
            self._abort_connections(node_id)
        return False

    async def probe_host(self, node_id: str) -> None:
        """Abort the node's connections if its host does not respond to a TCP handshake.

        The host's kernel completes the handshake, so an overloaded node keeps its connections.
        """
        with trio.move_on_after(_HOST_PROBE_TIMEOUT_SECONDS):
            try:
                tcp_stream = await trio.open_tcp_stream(*self._get_host_and_port(node_id))
                tcp_stream.socket.close()
                return
            except OSError as error:
                if _is_connection_refused(error):  # The host is up, and the node is stopping.
                    return
        self._abort_connections(node_id)

    def _abort_connections(self, node_id: str) -> None:
        for cancel_scope in self._active_connections[node_id]:
            cancel_scope.cancel()
        self._close_idle_connections(node_id)

    def _close_idle_connections(self, node_id: str) -> None:
        while self._idle_connections[node_id]:
            connection, _ = self._idle_connections[node_id].pop()
            connection.socket.close()

    def close(self) -> None:
        """Close the pooled connections of `acquire_connection`."""
        for node_id in self.urls_by_node_id:
            self._close_idle_connections(node_id)

    def fetch_blocks(
        self, node_id: str, layer_name: str, spans: Sequence[tuple[int, int]]
    ) -> bytes | None:
        """Return the concatenated `spans` of a layer from a peer, or None if it cannot serve them.

        This method blocks, and does not depend on the Trio thread. After a connection failure, the
        peer is skipped for `_BLOCK_FETCH_BACKOFF_SECONDS`.
        """
        if node_id not in self.urls_by_node_id:
            return None
        if time.monotonic() < self._block_fetch_backoff_deadlines.get(node_id, 0):
            return None
        encoded_spans = ",".join(f"{start}-{end}" for start, end in spans)
        target = f"/fleet/layers/{layer_name}?spans={encoded_spans}"
        for use_pool in True, False:  # The peer may have closed a pooled connection.
            with suppress(OSError, HTTPException, IndexError):
                connection = (
                    self._blocking_connections[node_id].pop()
                    if use_pool
                    else self._open_blocking_connection(node_id)
                )
                try:
                    connection.request("GET", target, headers={"X-API-Key": self._api_key})
                    response = connection.getresponse()
                    data = response.read()
                except BaseException:
                    connection.close()
                    raise
                self._blocking_connections[node_id].append(connection)
                return data if response.status == 200 else None
        self._block_fetch_backoff_deadlines[node_id] = (
            time.monotonic() + _BLOCK_FETCH_BACKOFF_SECONDS
        )
        return None

    def _open_blocking_connection(self, node_id: str) -> HTTPConnection:
        connection = HTTPConnection("node")
        connection.auto_open = False
        address = self._get_host_and_port(node_id)
        with closing(socket.create_connection(address, _BLOCK_FETCH_TIMEOUT_SECONDS)) as tcp_socket:
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tcp_socket.sendall(peer_tls.PEER_PREAMBLE + node_id.encode())
            connection.sock = self._client_context.wrap_socket(tcp_socket)
        return connection
