"""Tests HTTP and WebSocket requests to servers inside a sandbox."""

import hashlib
import os
import socket

import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect as connect_websocket

from tests.workloads import run_command
from tools.testbed import harness

pytestmark = pytest.mark.slow


def create_port_client(node, sandbox, port=8000, **headers):
    return httpx.Client(
        base_url=node.http.base_url,
        headers={"Host": sandbox.get_host(port), **headers},
        timeout=60,
    )


def connect_to_node(node):
    return socket.create_connection((node.http.base_url.host, node.http.base_url.port))


@pytest.fixture(params=["0.0.0.0", "127.0.0.1"])
def port_client(request, node, sandbox):
    """Start the guest's test server on each listen address, and yield a client for it."""
    harness.start_guest_server(sandbox, request.param)
    with create_port_client(node, sandbox) as client:
        yield client


@pytest.mark.portable
def test_proxy_streams_requests_and_responses_unchanged(node, sandbox, port_client):
    host = sandbox.get_host(8000)
    repeated_headers = [("X-Twice", "1"), ("X-Twice", "2")]
    echoed_head = port_client.get("/a%2Fb//c?d=%20", headers=repeated_headers).text
    assert echoed_head.startswith(f"GET /a%2Fb//c?d=%20 HTTP/1.1\r\nHost: {host}\r\n")
    assert "X-Twice: 1\r\nX-Twice: 2" in echoed_head

    data = os.urandom(3 << 20)
    assert port_client.post("/echo", content=data).content == data
    assert port_client.head("/").content == b""

    with pytest.raises(httpx.RemoteProtocolError):
        port_client.get("/reset")

    with port_client.stream("GET", "/unterminated") as response:
        assert next(response.iter_bytes()) == b"first"
    # The guest's server creates this file when its client disconnects.
    harness.wait_until(lambda: sandbox.files.exists("disconnected"))

    with connect_websocket(f"ws://{host}/", sock=connect_to_node(node)) as websocket:
        for message in "text", os.urandom(100):
            websocket.send(message)
            assert websocket.recv() == message

    with (
        pytest.raises(httpx.RemoteProtocolError),
        port_client.stream("GET", "/unterminated") as response,
    ):
        for _ in response.iter_bytes():
            sandbox.pause()
    assert port_client.get("/").json()["message"] == "The sandbox was not found"


def test_large_download_is_intact_for_slow_reader(port_client):
    with port_client.stream("GET", "/mebibytes/64") as response:
        received_hash = hashlib.md5()
        for chunk in response.iter_bytes():
            received_hash.update(chunk)
    assert received_hash.digest() == hashlib.md5(bytes(range(256)) * 4096 * 64).digest()


def test_truncated_response_resets_http_1_0_connection(node, sandbox):
    harness.start_guest_server(sandbox)
    with connect_to_node(node) as client:
        client.sendall(f"GET /reset HTTP/1.0\r\nHost: {sandbox.get_host(8000)}\r\n\r\n".encode())
        with pytest.raises(ConnectionResetError):
            client.makefile("rb").read()


def test_routing_headers_select_ipv6_loopback_server(node, sandbox):
    harness.start_guest_server(sandbox, "::1")
    routing_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    with httpx.Client(base_url=node.http.base_url) as client:
        assert client.get("/health", headers=routing_headers).text.startswith("GET /health")
        assert client.get("/health").json()["status"] == "ok"  # This reuses the connection.


def test_private_sandbox_requires_its_traffic_token_and_overrides_host_header(node):
    network = {"allow_public_traffic": False, "mask_request_host": "masked.test:${PORT}"}
    sandbox = Sandbox.create(network=network)
    harness.start_guest_server(sandbox)
    (child,) = sandbox.fork()
    token_headers = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    assert create_port_client(node, sandbox).post("/", content=bytes(5 << 20)).status_code == 403
    assert create_port_client(node, child, **token_headers).get("/").status_code == 403
    echoed_head = create_port_client(node, sandbox, **token_headers).get("/").text
    assert "Host: masked.test:8000\r\n" in echoed_head
    assert f"X-Forwarded-Host: {sandbox.get_host(8000)}" in echoed_head
    assert sandbox.traffic_access_token not in echoed_head
    assert run_command(sandbox, "echo ok") == "ok"  # envd does not require the traffic token.


def test_unexposed_loopback_port_is_reported_as_closed(node):
    sandbox = Sandbox.create(network={"expose_localhost_ports": False})
    harness.start_guest_server(sandbox, "127.0.0.1")
    assert create_port_client(node, sandbox).get("/").json() == {
        "code": 502,
        "message": "The sandbox is running but port is not open",
        "sandboxId": sandbox.sandbox_id,
        "port": 8000,
    }


def test_tls_port_is_proxied_and_non_http_port_is_reported(node):
    sandbox = Sandbox.create(network={"https_ports": [8443]})
    harness.start_guest_server(sandbox)
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out key.pem"
    run_command(sandbox, f"openssl req -x509 -subj /CN=any {key_options}")
    for listen_address, destination in (
        ("openssl-listen:8443,cert=key.pem,verify=0,bind=127.0.0.1", "tcp:localhost:8000"),
        ("tcp-listen:2222", "system:'echo SSH-2.0'"),
    ):
        sandbox.commands.run(f"socat {listen_address},fork {destination}", background=True)
    harness.wait_until(lambda: run_command(sandbox, "ss -Htl | wc -l") == "4")
    assert create_port_client(node, sandbox, 8443).get("/").text.startswith("GET /")
    assert "no HTTP response" in create_port_client(node, sandbox, 2222).get("/").json()["message"]


@pytest.mark.parametrize(
    ("headers", "expected_status", "expected_text"),
    [
        ({"Host": "80-nosuch.localhost"}, 502, "was not found"),
        ({"Host": "49983-nosuch.localhost:1"}, 502, "was not found"),
        ({"Host": f"80-i{'a' * 20}.behind.a.proxy"}, 502, "was not found"),
        ({"Host": "99999-nosuch.localhost"}, 400, "the host must be"),
        ({"E2b-Sandbox-Id": "x", "E2b-Sandbox-Port": "http"}, 400, "is malformed"),
        ({"Host": "10-node.example"}, 200, "ok"),
    ],
)
def test_unknown_or_malformed_target_fails_and_other_host_routes_to_control_plane(
    node, headers, expected_status, expected_text
):
    response = node.http.get("/health", headers=headers)
    assert (response.status_code, expected_text in response.text) == (expected_status, True)
