"""Tests a node under `ulimit -n 1024`, whose clients and guests try to exhaust its descriptors."""

import os
import socket
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from e2b import Sandbox

from agentenv.linux import descriptors
from tests.security.test_connections import (
    BINARY_HEADERS,
    CHUNKED_HEADERS,
    encode_chunk,
    encode_request_head,
    start_unresponsive_server,
)
from tests.workloads import run_command
from tools.testbed import harness, leaks
from tools.testbed.harness import wait_until
from tools.testbed.internet import WEB_ADDRESS

NOFILE_LIMIT = 1024
SHARED_FLOW_DESCRIPTORS = 245
"""The number of descriptors that all guests' network flows share under `NOFILE_LIMIT`."""

# Opens TCP connections until one is refused, sends 200 UDP datagrams, and prints the TCP count.
EXHAUST_FLOWS_COMMAND = f"""python3 -uSc 'if True:
    import socket, time
    sockets = []
    try:
        while len(sockets) < 600: sockets.append(socket.create_connection(("{WEB_ADDRESS}", 7)))
    except ConnectionRefusedError: pass
    for address in [("{WEB_ADDRESS}", 7), ("169.254.0.22", 53)] * 100:
        with socket.socket(type=socket.SOCK_DGRAM) as udp_socket: udp_socket.sendto(b"a", address)
    print(len(sockets))
    time.sleep(600)'
"""
FSYNC_LOOP_COMMAND = "while [ ! -e stop ]; do echo a >> log && sync log || exit 1; sleep 0.02; done"


def make_prlimit_prefix(nofile_limit):
    return ["prlimit", f"--nofile={nofile_limit}"]


def count_descriptors(node):
    return len(os.listdir(f"/proc/{node.process.pid}/fd"))


def open_connection(node, exit_stack, initial_bytes=b""):
    """Return a socket to `node` that has sent `initial_bytes`, and that `exit_stack` closes."""
    address = node.http.base_url.host, node.http.base_url.port
    client_socket = exit_stack.enter_context(socket.create_connection(address, timeout=20))
    client_socket.sendall(initial_bytes)
    return client_socket


def exhaust_flow_quota(sandbox):
    """Keep as many TCP connections open from `sandbox` as possible, and return their count."""
    handle = sandbox.commands.run(EXHAUST_FLOWS_COMMAND, background=True, timeout=0)
    flow_count = int(next(iter(handle))[0])
    handle.disconnect()
    return flow_count


@pytest.mark.slow
def test_connection_flood_does_not_affect_storage_or_authenticated_clients(internet, start_node):
    node = start_node(command_prefix=make_prlimit_prefix(NOFILE_LIMIT), pool_ready=0, pool_spares=0)
    writing_sandbox = Sandbox.create()
    flooding_sandbox = Sandbox.create()
    fsync_loop = writing_sandbox.commands.run(FSYNC_LOOP_COMMAND, background=True, timeout=0)
    flow_count = exhaust_flow_quota(flooding_sandbox)
    assert SHARED_FLOW_DESCRIPTORS // 8 < flow_count <= SHARED_FLOW_DESCRIPTORS // 4 + 2
    assert run_command(writing_sandbox, "curl -sS --max-time 20 web.test") == WEB_ADDRESS
    start_unresponsive_server(writing_sandbox)

    token = node.http.get(f"/sandboxes/{writing_sandbox.sandbox_id}").json()["envdAccessToken"]
    sandbox_headers = {"E2b-Sandbox-Id": writing_sandbox.sandbox_id}
    port_headers = sandbox_headers | {"E2b-Sandbox-Port": "8001"}
    signed_route = f"POST /files?{httpx.URL(writing_sandbox.upload_url('signed')).query.decode()}"
    anonymous_requests = [
        b"",
        b"GET /health HTTP/1.1\r\n",
        b"malformed\r\n\r\n",
        encode_request_head("GET /health", {}),
        encode_request_head("POST /sandboxes", {"X-API-Key": "wrong"} | CHUNKED_HEADERS),
        encode_request_head("POST /", port_headers | CHUNKED_HEADERS),
    ]
    with ExitStack() as exit_stack:
        upload_socket = open_connection(
            node, exit_stack, encode_request_head(signed_route, BINARY_HEADERS | CHUNKED_HEADERS)
        )
        for index in range(900):
            open_connection(node, exit_stack, anonymous_requests[index % len(anonymous_requests)])
        # Each request opens a new connection, which is queued after the 900 anonymous ones.
        for path, headers in (
            ("/v2/sandboxes", {"X-API-Key": node.http.headers["X-API-Key"]}),
            ("/envs", sandbox_headers | {"X-Access-Token": token}),
        ):
            response = httpx.get(node.http.base_url.join(path), headers=headers, timeout=20)
            assert response.status_code == 200
        public_response = httpx.get(node.http.base_url, headers=port_headers)
        assert (public_response.status_code, public_response.headers["Retry-After"]) == (503, "1")
        assert "limit of 42 connections without a key" in public_response.text
        assert count_descriptors(node) < NOFILE_LIMIT // 2
        upload_socket.sendall(encode_chunk(b"intact") + encode_chunk(b""))
        assert b" 200 " in upload_socket.recv(4096)
        writing_sandbox.files.write("stop", "")
        assert fsync_loop.wait().exit_code == 0
        assert writing_sandbox.pause()
        assert run_command(writing_sandbox.connect(), "sync && cat signed") == "intact"
    assert "Too many open files" not in node.log_path.read_text()


@pytest.mark.slow
def test_admission_reports_descriptor_limit_and_reclaims_pooled_vms(start_node):
    command_prefix = make_prlimit_prefix(descriptors.MIN_NOFILE_LIMIT)
    node = start_node(command_prefix=command_prefix, pool_ready=0, pool_spares=6)
    sandboxes = []
    while (response := node.http.post("/v2/sandboxes", json={"templateID": "base"})).is_success:
        sandboxes.append(Sandbox.connect(response.json()["sandboxID"]))
        assert len(sandboxes) <= 8
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert "limit of 512 open files" in response.json()["message"]
    assert len(sandboxes) >= 6
    wait_until(lambda: node.http.get("/health").json()["pool"]["spares"] == 0)
    assert count_descriptors(node) < descriptors.MIN_NOFILE_LIMIT * 0.45
    assert sandboxes[0].pause()
    assert run_command(Sandbox.create(), "echo admitted") == "admitted"


@pytest.mark.slow
@pytest.mark.portable
def test_vm_descriptor_count_is_within_budget(node):
    def count_non_layer_descriptors():
        node.wait_for_pools()
        counts_by_target = leaks.collect_resources(node)["descriptors"]
        layers_directory = str(node.state_directory.layers_directory)
        return sum(
            count for target, count in counts_by_target.items() if layers_directory not in target
        )

    baseline_count = count_non_layer_descriptors()
    run_command(Sandbox.create(), "echo a > a; sync")
    assert 0 < count_non_layer_descriptors() - baseline_count <= descriptors.VMM_DESCRIPTORS


def test_every_guest_can_connect_while_others_exhaust_flow_budget(monkeypatch):
    monkeypatch.setattr(descriptors, "get_nofile_limit", lambda: NOFILE_LIMIT)
    monkeypatch.setattr(descriptors, "usage", descriptors.DescriptorUsage())
    quotas = [descriptors.FlowDescriptorQuota() for _ in range(20)]
    acquired_counts = [sum(quota.try_acquire(1) for _ in range(NOFILE_LIMIT)) for quota in quotas]
    guaranteed_count = descriptors.GUARANTEED_FLOW_DESCRIPTORS
    assert acquired_counts[0] == guaranteed_count + SHARED_FLOW_DESCRIPTORS // 2
    assert acquired_counts[1] == guaranteed_count + SHARED_FLOW_DESCRIPTORS // 4
    assert acquired_counts[-1] == guaranteed_count
    assert sum(acquired_counts) <= SHARED_FLOW_DESCRIPTORS + len(quotas) * guaranteed_count
    for quota, acquired_count in zip(quotas, acquired_counts, strict=True):
        quota.release(acquired_count)
    assert descriptors.usage.shared_flow_descriptors == 0


def test_node_refuses_to_start_below_minimum_limit(state_path, backend_settings):
    command = [*make_prlimit_prefix(256), *harness.AGENTENV_COMMAND, "setup"]
    environment = harness.build_environment(state_path, backend_settings)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode and "needs at least 512" in result.stderr
