"""Commands, file transfers, proxied ports and egress, each relative to a lower bound.

The lower bound, labeled `floor`, is the same work without the node: inside the guest, or directly
across the guest's tap device.
"""

import os
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import BinaryIO

from e2b import Sandbox

from agentenv.addresses import GUEST_ADDRESS
from agentenv.linux.namespaces import enter_network_namespace
from tools.benchmark.sdk_operations import wait_for_idle
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness
from tools.testbed.harness import NodeProcess
from tools.testbed.internet import WEB_ADDRESS

PAYLOAD_BYTES_BY_LABEL = {"1 KiB": 1 << 10, "64 MiB": 64 << 20}
_COMMAND_SAMPLE_COUNT = 20
_GUEST_SERVER_PORT = 8000
# Each request is a label prefix and a URL path.
_SMALL_REQUEST = "a request to", "/"
_LARGE_REQUEST = "64 MiB from", "/mebibytes/64"
_INGRESS_REQUESTS = [_SMALL_REQUEST] * 50 + [_LARGE_REQUEST]
_EGRESS_REQUESTS = [_SMALL_REQUEST] * 20 + [_LARGE_REQUEST]
_COMPARED_OPERATIONS = [
    "a command",
    *(
        f"{operation} of {size_label}"
        for operation in ("output", "a write", "a read")
        for size_label in PAYLOAD_BYTES_BY_LABEL
    ),
    *(
        f"{label_prefix} {endpoint}"
        for endpoint in ("a port", "a loopback port", "the internet")
        for label_prefix, _ in (_SMALL_REQUEST, _LARGE_REQUEST)
    ),
]


def _time_script_in_guest(sandbox: Sandbox, script: str, repeat_count: int = 1) -> list[float]:
    """Return the duration in ms of each run of `script`, by the guest's clock."""
    loop_body = f"start_time=$EPOCHREALTIME; {script}; echo $start_time $EPOCHREALTIME"
    result = sandbox.commands.run(f"set -e; for _ in {{1..{repeat_count}}}; do {loop_body}; done")
    return [
        1000 * (float(end_time) - float(start_time))
        for start_time, end_time in map(str.split, result.stdout.splitlines())
    ]


def _measure_commands_and_files(node: NodeProcess, timings: Timings) -> None:
    with Sandbox.create() as sandbox:
        sandbox.files.write("warm-up", "")
        wait_for_idle(node)
        for _ in range(_COMMAND_SAMPLE_COUNT):
            with timings.time_operation("a command"):
                sandbox.commands.run("echo ready")
        timings.samples_ms["floor: a command"] += _time_script_in_guest(
            sandbox, ": $(bash -l -c 'echo ready')", _COMMAND_SAMPLE_COUNT
        )
        for size_label, size_bytes in PAYLOAD_BYTES_BY_LABEL.items():
            text = os.urandom(size_bytes // 2).hex()
            with timings.time_operation(f"a write of {size_label}"):
                data = text.encode()
                sandbox.files.write("file", data)
            with timings.time_operation(f"a read of {size_label}"):
                downloaded_data = sandbox.files.read("file", format="bytes")
            with timings.time_operation(f"output of {size_label}"):
                output = sandbox.commands.run("cat file").stdout
            assert (downloaded_data, output) == (data, text)
            for operation, script in (
                ("output", "bash -l -c 'cat file' | cat > /dev/null"),
                ("a read", "cat file > /dev/null"),
                ("a write", "cat < file | cat > copy"),
            ):
                durations_ms = _time_script_in_guest(sandbox, script)
                timings.samples_ms[f"floor: {operation} of {size_label}"] += durations_ms
            sandbox.commands.run("rm file copy")


def _open_guest_namespace(node: NodeProcess) -> BinaryIO:
    """Open the network namespace of the only guest that runs the test HTTP server."""
    for fd_path in Path(f"/proc/{node.process.pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(fd_path).startswith("net:"):
                with fd_path.open("rb") as namespace, enter_network_namespace(namespace.fileno()):
                    connection = HTTPConnection(GUEST_ADDRESS, _GUEST_SERVER_PORT, timeout=0.2)
                    _send_get_request(connection, GUEST_ADDRESS, "/")
                return fd_path.open("rb")
    raise ConnectionError(f"no guest responds on port {_GUEST_SERVER_PORT}")


def _send_get_request(connection: HTTPConnection, host: str, path: str) -> None:
    connection.request("GET", path, headers={"Host": host})
    response = connection.getresponse()
    while response.read(1 << 20):
        pass
    assert response.status == 200


def _measure_network(node: NodeProcess, timings: Timings) -> None:
    node_url = node.http.base_url
    for bind_address, endpoint in ("127.0.0.1", "a loopback port"), ("0.0.0.0", "a port"):
        with (
            Sandbox.create() as sandbox,
            closing(HTTPConnection(node_url.host, node_url.port)) as connection,
        ):
            harness.start_guest_server(sandbox, bind_address)
            wait_for_idle(node)
            for label_prefix, path in _INGRESS_REQUESTS:
                with timings.time_operation(f"{label_prefix} {endpoint}"):
                    _send_get_request(connection, sandbox.get_host(_GUEST_SERVER_PORT), path)
            if bind_address == "0.0.0.0":
                with (
                    _open_guest_namespace(node) as namespace,
                    enter_network_namespace(namespace.fileno()),
                ):
                    _measure_tap_baseline(timings)
                _measure_egress(sandbox, timings)


def _measure_tap_baseline(timings: Timings) -> None:
    for label_prefix, path in _INGRESS_REQUESTS:
        with (
            timings.time_operation(f"floor: {label_prefix} a port"),
            timings.time_operation(f"floor: {label_prefix} a loopback port"),
            closing(HTTPConnection(GUEST_ADDRESS, _GUEST_SERVER_PORT)) as connection,
        ):
            _send_get_request(connection, GUEST_ADDRESS, path)
    with (
        timings.time_operation("floor: 64 MiB from the internet"),
        closing(HTTPConnection(GUEST_ADDRESS, _GUEST_SERVER_PORT)) as connection,
    ):
        connection.request("POST", "/discard", bytes(64 << 20))
        assert connection.getresponse().status == 200


def _time_curl_in_guest(sandbox: Sandbox, url: str) -> float:
    """Return the duration in ms that curl reports for a request to `url`."""
    result = sandbox.commands.run(f"curl -sSf -o /dev/null -w %{{time_total}} {url}")
    return 1000 * float(result.stdout)


def _measure_egress(sandbox: Sandbox, timings: Timings) -> None:
    for label_prefix, path in _EGRESS_REQUESTS:
        duration_ms = _time_curl_in_guest(sandbox, f"{WEB_ADDRESS}{path}")
        timings.samples_ms[f"{label_prefix} the internet"].append(duration_ms)
        if path == "/":
            duration_ms = _time_curl_in_guest(sandbox, f"127.0.0.1:{_GUEST_SERVER_PORT}{path}")
            timings.samples_ms[f"floor: {label_prefix} the internet"].append(duration_ms)


def run_measurements(node: NodeProcess, timings: Timings) -> None:
    """Time every operation and its lower bound, in five rounds."""
    for _ in range(5):
        _measure_commands_and_files(node, timings)
        _measure_network(node, timings)


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Report the ratio of each operation to its lower bound. None of them has a limit."""
    return [timings.evaluate_ratio(name, f"floor: {name}") for name in _COMPARED_OPERATIONS]
