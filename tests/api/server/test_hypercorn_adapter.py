"""Checks the adapter's use of Hypercorn's private API against the installed version.

The request timeouts are tested in tests/security, and the HTTP/1.0 reset in test_port_proxy.py.
"""

import inspect
import json
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import pytest
import trio
import trio.testing
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import TCPServer
from quart_trio.wrappers import TrioResponse

import agentenv
from agentenv.api.http import error_responses
from agentenv.api.http.quart_adapter import StreamingApp, request
from agentenv.api.http.responses import make_json_response
from agentenv.api.server import hypercorn_adapter
from agentenv.api.server.acceptor import HttpServer
from agentenv.api.server.hypercorn_adapter import ClientConnection
from agentenv.concurrency import open_background_group
from tests.security.in_process_server import DISPATCHER

OVERRIDDEN_METHODS = {"run", "_read_data", "protocol_send", "_idle_timeout", "_close"}


async def get_scope_state():
    state = {
        "target": request.target,
        "is_peer": request.is_from_peer,
        "client_port": request.client_socket.getpeername()[1],
    }
    return make_json_response(200, state)


async def stream_forever():
    async def generate_chunks():
        while True:
            yield bytes(1 << 20)

    return TrioResponse(generate_chunks())


@asynccontextmanager
async def connect_to_server():
    """Yield a running `HttpServer` and a client's stream to it."""
    app = StreamingApp(error_responses.make_control_plane_response)
    app.add_route("GET /state", get_scope_state)
    app.add_route("GET /endless", stream_forever)
    app.add_route("GET /blocked", trio.sleep_forever)
    with socket.socket() as bound_socket, trio.fail_after(20):
        bound_socket.bind(("127.0.0.1", 0))
        server = HttpServer(bound_socket, attrs.evolve(DISPATCHER, control_app=app))
        async with open_background_group() as nursery:
            await nursery.start(server.run)
            async with await trio.open_tcp_stream(*bound_socket.getsockname()) as stream:
                yield server, stream


async def send_request(stream, path, *header_lines):
    """Send a GET request, and wait until the server can make no more progress."""
    lines = [f"GET {path} HTTP/1.1", "Host: a", *header_lines, "", ""]
    await stream.send_all("\r\n".join(lines).encode())
    await trio.testing.wait_all_tasks_blocked(0.02)


async def receive_until_eof(stream):
    return b"".join([chunk async for chunk in stream])


@pytest.mark.parametrize(
    ("hypercorn_class", "method_name", "expected_parameters"),
    [
        (TCPServer, "run", []),
        (TCPServer, "_read_data", []),
        (TCPServer, "protocol_send", ["event"]),
        (TCPServer, "_idle_timeout", []),
        (TCPServer, "_close", []),
        (TCPServer, "_initiate_server_close", []),
        (H11Protocol, "_check_protocol", ["event"]),
        (H11Protocol, "_create_stream", ["request"]),
        (H11Protocol, "_send_error_response", ["status_code"]),
        (H11Protocol, "_send_h11_event", ["event"]),
        (H11Protocol, "_maybe_recycle", []),
    ],
)
def test_private_method_keeps_its_signature(hypercorn_class, method_name, expected_parameters):
    method = getattr(hypercorn_class, method_name)
    assert inspect.iscoroutinefunction(method)
    assert list(inspect.signature(method).parameters) == ["self", *expected_parameters]
    assert f"{method_name}`" in hypercorn_adapter.__doc__


def test_connection_overrides_only_listed_methods():
    shared_names = vars(ClientConnection).keys() & vars(TCPServer).keys()
    assert {name for name in shared_names if not name.startswith("__")} == OVERRIDDEN_METHODS


def test_only_adapter_imports_hypercorn():
    importers = [
        path
        for path in Path(agentenv.__file__).parent.rglob("*.py")
        if re.search(r"\b(from|import) hypercorn\b", path.read_text())
    ]
    assert importers == [Path(hypercorn_adapter.__file__)]


async def test_hypercorn_calls_every_override(monkeypatch):
    def record_calls(owner, name):
        original_function = getattr(owner, name)

        async def record_call(*args):
            uncalled_names.discard(name)
            await original_function(*args)

        uncalled_names.add(name)
        monkeypatch.setattr(owner, name, record_call)

    uncalled_names = set()
    for name in *OVERRIDDEN_METHODS, "_dispatch_request", "_reject_malformed_request":
        record_calls(ClientConnection, name)
    record_calls(hypercorn_adapter, "_skip_http2_upgrade")
    async with connect_to_server() as (_, stream):
        await send_request(stream, "/state")
        await send_request(stream, "/state", "malformed header")
        assert (await receive_until_eof(stream)).endswith(b'the HTTP request is malformed"}')
    assert uncalled_names == set()


async def test_request_exposes_connection_state():
    async with connect_to_server() as (_, stream):
        await send_request(stream, "/state", "Connection: close")
        _, _, body = (await receive_until_eof(stream)).partition(b"\r\n\r\n")
        client_port = stream.socket.getsockname()[1]
    assert json.loads(body) == {"target": None, "is_peer": False, "client_port": client_port}


async def test_http2_upgrade_is_ignored():
    async with connect_to_server() as (_, stream):
        await send_request(stream, "/state", "Connection: Upgrade", "Upgrade: h2c")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200 ")


async def test_connection_is_reused_after_non_asgi_response():
    async with connect_to_server() as (_, stream):
        await send_request(stream, "/state", "E2b-Sandbox-Id: ?")
        await send_request(stream, "/state", "Connection: close")
        assert re.findall(rb"HTTP/1.1 (\d+)", await receive_until_eof(stream)) == [b"400", b"200"]


async def test_client_disconnect_releases_connection():
    async with connect_to_server() as (server, stream):
        await send_request(stream, "/state")
        assert len(server._connections) == 1
        await stream.aclose()
        await trio.testing.wait_all_tasks_blocked(0.02)
        assert not server._connections


async def test_drain_closes_idle_connection():
    async with connect_to_server() as (server, stream):
        await send_request(stream, "/state")
        await server.drain(timeout_seconds=5)
        assert not server._connections


async def test_abort_responds_to_request_in_handler():
    async with connect_to_server() as (server, stream), trio.open_nursery() as nursery:
        await send_request(stream, "/blocked")
        nursery.start_soon(server.abort_requests)
        assert re.findall(rb"HTTP/1.1 (\d+)", await receive_until_eof(stream)) == [b"503"]
        await stream.aclose()


async def test_abort_replaces_response_whose_head_is_unwritten(caplog):
    async with connect_to_server() as (server, stream), trio.open_nursery() as nursery:
        await trio.testing.wait_all_tasks_blocked(0.02)
        (connection,) = server._connections
        async with connection.send_lock:
            await send_request(stream, "/state")
            nursery.start_soon(server.abort_requests)
            assert re.findall(rb"HTTP/1.1 (\d+)", await receive_until_eof(stream)) == [b"503"]
        await stream.aclose()
    assert not caplog.records


async def test_abort_cancels_blocked_write_without_second_response():
    async with connect_to_server() as (server, stream):
        await send_request(stream, "/endless")
        await server.abort_requests()
        assert not server._connections
        assert re.findall(rb"HTTP/1.1 (\d+)", await receive_until_eof(stream)) == [b"200"]
