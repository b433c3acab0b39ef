"""Tests the connection limit, the timeouts for stalled clients, and shutdown during a request."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import urlencode

import attrs
import h11
import httpx
import pytest
import trio
import trio.testing
from e2b import Sandbox

from agentenv import connect_framing
from agentenv.api.http import signed_urls
from agentenv.api.http.routing import ENVD_PORT, SandboxTarget
from agentenv.api.server import tls
from agentenv.api.server.connection_table import (
    EVICTION_GRACE_SECONDS,
    AccessLevel,
    ConnectionEntry,
    ConnectionTable,
)
from agentenv.api.server.hypercorn_adapter import BODY_READ_TIMEOUT_SECONDS, HEAD_TIMEOUT_SECONDS
from agentenv.api.server.request_classifier import RequestClassifier
from agentenv.errors import CapacityError
from agentenv.guest import protocol
from agentenv.sandbox.manager import SandboxManager
from tests.security.in_process_server import DISPATCHER, advance_clock, open_server, wait_for_call

UPLOAD_ROUTE = "POST /files?path=upload"
BINARY_HEADERS = {"Content-Type": "application/octet-stream"}
CHUNKED_HEADERS = {"Transfer-Encoding": "chunked"}


def encode_request_head(route, headers):
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{route} HTTP/1.1\r\nHost: a\r\n{header_lines}\r\n".encode()


def encode_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def start_unresponsive_server(sandbox):
    """Listen on port 8001 in `sandbox`, and never accept a connection."""
    script = "import socket, time; s = socket.create_server(('', 8001)); print(); time.sleep(600)"
    handle = sandbox.commands.run(f'python3 -uSc "{script}"', background=True, timeout=0)
    next(iter(handle))
    handle.disconnect()


class FakeConnection:
    """A connection that adds itself to `table`, and starts a request with `access_level`."""

    def __init__(self, table, access_level=AccessLevel.ANONYMOUS, client_address="a"):
        self._table = table
        self.entry = ConnectionEntry(client_address, self._close)
        self.is_evicted = False
        table.add(self.entry)
        table.admit_request(self.entry, access_level)

    def _close(self):
        self.is_evicted = True
        self._table.remove(self.entry)


def list_evicted_indexes(connections):
    return [index for index, connection in enumerate(connections) if connection.is_evicted]


async def test_address_with_most_connections_has_oldest_evicted_after_grace_period(autojump_clock):
    table = ConnectionTable(max_connections=8)
    connections = [
        FakeConnection(table, AccessLevel.AUTHENTICATED, client_address="flood"),
        FakeConnection(table, client_address="client"),
        *(FakeConnection(table, client_address="flood") for _ in range(8)),
    ]
    with trio.move_on_after(EVICTION_GRACE_SECONDS * 0.9):
        await table.wait_for_capacity()
    assert list_evicted_indexes(connections) == []
    await table.wait_for_capacity()
    assert list_evicted_indexes(connections) == [2]


async def test_repeated_anonymous_requests_do_not_renew_grace_period(mock_clock):
    table = ConnectionTable(max_connections=4)
    connections = [FakeConnection(table) for _ in range(5)]
    mock_clock.jump(EVICTION_GRACE_SECONDS)
    for connection in connections:
        table.admit_request(connection.entry, AccessLevel.PUBLIC)
        table.finish_request(connection.entry)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(table.wait_for_capacity)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert connections[0].is_evicted


async def test_only_idle_connections_are_evicted_at_limit():
    table = ConnectionTable(max_connections=4)
    connections = [FakeConnection(table, AccessLevel.PUBLIC) for _ in range(2)]
    with pytest.raises(CapacityError, match="limit of 2 connections without a key"):
        FakeConnection(table, AccessLevel.PUBLIC)
    connections += [FakeConnection(table, AccessLevel.AUTHENTICATED) for _ in range(2)]
    with pytest.raises(CapacityError, match=r"limit of 4 connections$"):
        FakeConnection(table, AccessLevel.AUTHENTICATED)
    table.finish_request(connections[3].entry)
    FakeConnection(table, AccessLevel.AUTHENTICATED)
    assert list_evicted_indexes(connections) == [3]


class SignedUpload(NamedTuple):
    """A build upload URL that is signed with `secret`, and expires after `lifetime_seconds`."""

    secret: str
    lifetime_seconds: int

    def build_path(self):
        expiry = str(int(time.time()) + self.lifetime_seconds)
        query = {"expiry": expiry, "signature": signed_urls.sign_upload(self.secret, "a", expiry)}
        return f"/uploads/a?{urlencode(query)}"


@pytest.mark.parametrize(
    ("path", "headers", "target", "expected_level"),
    [
        ("/health", {}, None, AccessLevel.ANONYMOUS),
        ("/sandboxes", {b"x-api-key": b"wrong"}, None, AccessLevel.ANONYMOUS),
        ("/sandboxes", {b"x-api-key": b"key"}, None, AccessLevel.AUTHENTICATED),
        ("/health", {}, ("private", ENVD_PORT), AccessLevel.ANONYMOUS),
        ("/", {b"x-access-token": b"envd"}, ("private", ENVD_PORT), AccessLevel.AUTHENTICATED),
        ("/", {b"x-access-token": b"envd"}, ("missing", ENVD_PORT), AccessLevel.ANONYMOUS),
        ("/", {b"e2b-traffic-access-token": b"port"}, ("private", 80), AccessLevel.AUTHENTICATED),
        ("/", {b"e2b-traffic-access-token": b"wrong"}, ("private", 80), AccessLevel.ANONYMOUS),
        ("/", {b"x-access-token": b""}, ("public", 80), AccessLevel.PUBLIC),
        ("/files?signature=wrong", {}, ("private", ENVD_PORT), AccessLevel.ANONYMOUS),
        (SignedUpload("key", lifetime_seconds=10**6), {}, None, AccessLevel.AUTHENTICATED),
        (SignedUpload("key", lifetime_seconds=-1), {}, None, AccessLevel.ANONYMOUS),
        (SignedUpload("wrong", lifetime_seconds=10**6), {}, None, AccessLevel.ANONYMOUS),
    ],
)
def test_only_valid_credentials_authenticate(path, headers, target, expected_level):
    records_by_id = {
        "private": SimpleNamespace(access_token="envd", traffic_token="port"),
        "public": SimpleNamespace(access_token=None, traffic_token=None),
    }
    sandboxes_by_id = {
        sandbox_id: SimpleNamespace(record=record) for sandbox_id, record in records_by_id.items()
    }
    fake_manager = SimpleNamespace(
        require_sandbox_for_traffic=partial(
            SandboxManager.require_sandbox_for_traffic, SimpleNamespace(_index=sandboxes_by_id)
        )
    )
    request_target = path.build_path() if isinstance(path, SignedUpload) else path
    request = h11.Request(method="GET", target=request_target, headers=[("Host", "a")])
    classifier = RequestClassifier("key", fake_manager)
    access_level = classifier.classify_request(request, headers, target and SandboxTarget(*target))
    assert access_level is expected_level


@asynccontextmanager
async def start_request(route, headers):
    """Yield a stream that has sent the request's head, and the guest's end of the channel."""
    async with (
        open_server() as (client, guest_stream),
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream,
    ):
        await stream.send_all(encode_request_head(route, {"E2b-Sandbox-Id": "a", **headers}))
        yield stream, guest_stream


@pytest.mark.parametrize(
    ("route", "content_type"),
    [
        (UPLOAD_ROUTE, "application/octet-stream"),
        ("POST /process.Process/Start", connect_framing.STREAM_CONTENT_TYPE),
    ],
)
async def test_stalled_body_times_out_and_slow_body_does_not(mock_clock, route, content_type):
    headers = {"Content-Type": content_type} | CHUNKED_HEADERS
    async with start_request(route, headers) as (stream, _):
        for _ in range(3):
            await stream.send_all(encode_chunk(b"\0"))
            await advance_clock(mock_clock, BODY_READ_TIMEOUT_SECONDS - 1)
        assert not stream.socket.is_readable()
        await advance_clock(mock_clock, 2)
        assert stream.socket.is_readable()
        response = await stream.receive_some()
        assert b" 408 " in response and b"body stalled for 60 s" in response


async def test_idle_stdin_stream_does_not_time_out(mock_clock):
    headers = {"Content-Type": connect_framing.STREAM_CONTENT_TYPE} | CHUNKED_HEADERS
    async with start_request("POST /process.Process/StreamInput", headers) as (stream, _):
        await advance_clock(mock_clock, 100 * BODY_READ_TIMEOUT_SECONDS)
        await stream.send_all(encode_chunk(b""))
        assert b" 200 " in await stream.receive_some()


async def test_upload_under_backpressure_is_not_buffered_and_does_not_time_out(mock_clock):
    async def send_body():
        nonlocal sent_bytes
        while sent_bytes < body_bytes:
            await stream.send_all(bytes(1 << 20))
            sent_bytes += 1 << 20

    body_bytes = 64 << 20
    sent_bytes = 0
    headers = BINARY_HEADERS | {"Content-Length": body_bytes}
    async with (
        start_request(UPLOAD_ROUTE, headers) as (stream, guest_stream),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(send_body)
        await trio.testing.wait_all_tasks_blocked(0.2)
        await advance_clock(mock_clock, 100 * BODY_READ_TIMEOUT_SECONDS)
        assert sent_bytes < body_bytes // 2 and not stream.socket.is_readable()
        decoder = protocol.FrameDecoder()
        received_bytes = 0
        while received_bytes < body_bytes:
            frames = decoder.feed(await guest_stream.receive_some(1 << 20))
            received_bytes += sum(
                len(payload)
                for frame_kind, _, payload in frames
                if frame_kind == protocol.FRAME_DATA
            )


async def test_client_disconnect_cancels_guest_call():
    headers = BINARY_HEADERS | CHUNKED_HEADERS
    async with start_request(UPLOAD_ROUTE, headers) as (stream, guest_stream):
        await wait_for_call(guest_stream)
        await stream.aclose()
        with trio.fail_after(5):
            received = await guest_stream.receive_some()
        assert received == protocol.encode_frame(protocol.FRAME_CANCEL, 0)


async def test_stalled_tls_handshake_shares_head_timeout(mock_clock, tmp_path):
    certificate, _ = tls.issue_certificate("a.test", tmp_path)
    async with (
        open_server(attrs.evolve(DISPATCHER, certificate=certificate)) as (client, _),
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream,
    ):
        await advance_clock(mock_clock, HEAD_TIMEOUT_SECONDS - 1)
        await stream.send_all(b"\x16\3\1")
        await advance_clock(mock_clock, 0)
        assert not stream.socket.is_readable()
        await advance_clock(mock_clock, 2)
        assert stream.socket.is_readable() and await stream.receive_some() == b""


async def test_error_response_is_delivered_over_tls(mock_clock, tmp_path):
    certificate, ca_pem = tls.issue_certificate("a.test", tmp_path)
    ssl_context = ssl.create_default_context(cadata=ca_pem.decode())
    headers = {"E2b-Sandbox-Id": "a"} | BINARY_HEADERS | CHUNKED_HEADERS
    async with (
        open_server(attrs.evolve(DISPATCHER, certificate=certificate)) as (client, _),
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as tcp_stream,
    ):
        stream = trio.SSLStream(tcp_stream, ssl_context, server_hostname="api.a.test")
        await stream.send_all(encode_request_head(UPLOAD_ROUTE, headers))
        await advance_clock(mock_clock, BODY_READ_TIMEOUT_SECONDS)
        assert b" 408 " in await stream.receive_some()


@pytest.mark.slow
def test_sigterm_gives_requests_in_progress_retryable_503(start_node):
    def generate_chunks():
        for _ in range(6000):
            yield bytes(4096)
            time.sleep(0.01)

    def upload_continuously():
        url = node.http.base_url.join("/files?path=continuous")
        headers = envd_headers | BINARY_HEADERS
        return httpx.post(url, headers=headers, content=generate_chunks(), timeout=60)

    node = start_node(pool_ready=0, pool_spares=0)
    sandbox = Sandbox.create()
    token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    envd_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
    api_key_headers = {"X-API-Key": node.http.headers["X-API-Key"]}
    request_heads = [
        encode_request_head(UPLOAD_ROUTE, envd_headers | BINARY_HEADERS | CHUNKED_HEADERS),
        encode_request_head("POST /sandboxes", api_key_headers | CHUNKED_HEADERS),
        encode_request_head("POST /", envd_headers | {"E2b-Sandbox-Port": 8001} | CHUNKED_HEADERS),
    ]
    start_unresponsive_server(sandbox)
    with ExitStack() as exit_stack:
        upload_future = exit_stack.enter_context(ThreadPoolExecutor()).submit(upload_continuously)
        address = node.http.base_url.host, node.http.base_url.port
        client_sockets = [
            exit_stack.enter_context(socket.create_connection(address, timeout=30))
            for _ in request_heads
        ]
        for client_socket, request_head in zip(client_sockets, request_heads, strict=True):
            client_socket.sendall(request_head + encode_chunk(b"{"))
        time.sleep(0.5)
        node.restart()
        for client_socket in client_sockets:
            head, _, body = client_socket.recv(4096).partition(b"\r\n\r\n")
            assert b" 503 " in head and b"retry-after: 1" in head.lower(), head
            assert "restarting" in json.loads(body)["message"]
        response = upload_future.result()
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert not sandbox.files.exists("upload")
