"""Tests the node's isolation from a real guest in which a malicious program runs as root."""

import socket
import time

import httpx
import pytest
from e2b import Sandbox

from agentenv.addresses import GATEWAY_ADDRESS
from agentenv.guest import protocol
from agentenv.linux.namespaces import enter_network_namespace
from tests.workloads import run_command
from tools.testbed.harness import wait_until
from tools.testbed.internet import OTHER_WEB_ADDRESS, WEB_ADDRESS
from tools.testbed.process_stats import read_cpu_ms, read_memory_mb

# Duplicates the guest agent's channel descriptor, and writes the expression `%s` to it for 20 s.
CHANNEL_WRITER_TEMPLATE = """
import ctypes, os, random, select, time
targets_by_fd = {int(fd): os.readlink(f"/proc/1/fd/{fd}") for fd in os.listdir("/proc/1/fd")}
agent_fd = next(fd for fd, target in targets_by_fd.items() if "vport" in target)
channel_fd = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), agent_fd, 0)  # pidfd_getfd
def write_to_channel(data):
    select.select([], [channel_fd], [])
    try: os.write(channel_fd, data)
    except BlockingIOError: pass
print("ready", flush=True)
time.sleep(0.1)  # Let the guest agent relay that line before the channel is corrupted.
deadline = time.monotonic() + 20
while time.monotonic() < deadline:
    write_to_channel(%s)
"""
UNKNOWN_CALL_FRAMES = (
    protocol.encode_frame(protocol.FRAME_DATA, 1 << 30)
    + protocol.encode_frame(protocol.FRAME_CREDIT, 1 << 30, b"1")
) * 200


def start_root_program(sandbox, source_code):
    """Run the Python `source_code` as root, and return its handle once it prints `ready`."""
    handle = sandbox.commands.run(
        'exec python3 -S -c "$CODE"', envs={"CODE": source_code}, user="root", background=True
    )
    assert next(iter(handle))[0].startswith("ready")
    return handle


def read_anonymous_memory_mb(node):
    return read_memory_mb(f"/proc/{node.process.pid}/status", "RssAnon")


def measure_cpu_utilization(node, duration_seconds):
    initial_cpu_ms = read_cpu_ms(node.process.pid)
    time.sleep(duration_seconds)
    return (read_cpu_ms(node.process.pid) - initial_cpu_ms) / duration_seconds / 1000


@pytest.mark.slow
def test_hijacked_channel_affects_only_its_sandbox(node):
    flooding_sandbox, corrupting_sandbox, healthy_sandbox = (Sandbox.create() for _ in range(3))
    node.wait_for_pools()
    initial_memory_mb = read_anonymous_memory_mb(node)
    log_offset = node.log_path.stat().st_size
    for sandbox, data_expression in (
        (flooding_sandbox, repr(UNKNOWN_CALL_FRAMES)),
        (corrupting_sandbox, "random.Random(0).randbytes(4000)"),
    ):
        start_root_program(sandbox, CHANNEL_WRITER_TEMPLATE % data_expression).disconnect()
    assert run_command(healthy_sandbox, "echo healthy") == "healthy"
    assert 0.01 < measure_cpu_utilization(node, duration_seconds=1.5) < 0.4
    assert read_anonymous_memory_mb(node) - initial_memory_mb < 30
    wait_until(lambda: not corrupting_sandbox.is_running())
    assert run_command(healthy_sandbox, "echo healthy") == "healthy"
    wait_until(lambda: b"violated the protocol" in node.log_path.read_bytes()[log_offset:])
    assert node.log_path.stat().st_size - log_offset < 10_000


@pytest.mark.slow
def test_guest_cannot_spoof_source_address(internet, sandbox):
    source_code = f"""if True:
        import socket
        def send_datagram(source_address, destination_address):
            udp_socket = socket.socket(type=socket.SOCK_DGRAM)
            udp_socket.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            udp_socket.bind((source_address, 0))
            udp_socket.sendto(b"x", (destination_address, 7))
            return udp_socket
        for source_address in "169.254.0.99", "{WEB_ADDRESS}", "{GATEWAY_ADDRESS}":
            send_datagram(source_address, "{OTHER_WEB_ADDRESS}")
        send_datagram("", "{WEB_ADDRESS}").recv(1)
        print("ready")
    """
    start_root_program(sandbox, source_code).wait()
    assert internet.contacted_addresses == [(WEB_ADDRESS, 7)]


@pytest.mark.slow
def test_inbound_datagrams_are_rate_limited(internet, node, sandbox):
    with enter_network_namespace(internet.namespace_fd):
        peer_socket = socket.socket(type=socket.SOCK_DGRAM)
    with peer_socket:
        peer_socket.bind((WEB_ADDRESS, 9))
        peer_socket.settimeout(10)
        run_command(sandbox, f"echo > /dev/udp/{WEB_ADDRESS}/9")
        _, flow_address = peer_socket.recvfrom(9)
        started_at = time.monotonic()
        while time.monotonic() < started_at + 1:
            peer_socket.sendto(bytes(14_000), flow_address)
            time.sleep(0.0001)
    packet_count = int(run_command(sandbox, "cat /sys/class/net/eth0/statistics/rx_packets"))
    assert 1000 < packet_count < 5000 * (time.monotonic() - started_at + 1)


@pytest.mark.slow
def test_malformed_guest_response_causes_502(node, sandbox):
    source_code = r"""if True:
        import socket
        server = socket.create_server(("", 8000))
        print("ready", flush=True)
        status_line = b"HTTP/1.1 200 OK\r\n"
        for response in (
            status_line + b"A: a\r\n" * 100_000,
            status_line + b"A: a\rB: \0\r\n\r\n",
            b"HTTP/1.1 099 \r\n\r\n",
            status_line + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
            b"HTTP/1.1 101 \r\n\r\n",
        ):
            client = server.accept()[0]
            try: client.sendall(response); client.recv(9999); client.recv(1)
            except OSError: pass
    """
    start_root_program(sandbox, source_code).disconnect()
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    for _ in range(5):
        response = httpx.get(node.http.base_url, headers=headers)
        assert (response.status_code, "no HTTP response" in response.text) == (502, True)
