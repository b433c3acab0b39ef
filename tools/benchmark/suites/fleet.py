"""A three-node fleet: request forwarding, a template's first start, pause uploads and drains."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from e2b import Template

from tools.benchmark.scenario import SMALL_SCENARIO
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness
from tools.testbed.cluster import LocalCluster, connect_via_node, open_cluster, read_counter
from tools.testbed.harness import NodeProcess

_MIB = 1 << 20
_ALLOCATED_SIZES_MB = 16, 200
_DIRECT_ROUTE_LABEL = "directly"
_FORWARDED_ROUTE_LABEL = "through another node"
_PEER_SOURCE_LABEL = "from a peer"
_STORE_SOURCE_LABEL = "from the store"
_STORE_SIZE_METRIC = "template: MiB in the store"
_LOCAL_SIZE_METRIC = "template: MiB on its builder"


def _create_node(state_path: Path, command_prefix: list[str], **settings: object) -> NodeProcess:
    return NodeProcess(state_path, [*command_prefix, *harness.AGENTENV_COMMAND], **settings)


@contextmanager
def _track_counter_delta(
    timings: Timings, metric_name: str, read_value: Callable[[], float]
) -> Iterator[None]:
    initial_value = read_value()
    yield
    timings.metrics[metric_name] = read_value() - initial_value


def _make_transfer_mb_reader(node: NodeProcess, *directions: str) -> Callable[[], float]:
    def read_transferred_mb() -> float:
        return sum(read_counter(node, "shared_bytes", direction) for direction in directions) / _MIB

    return read_transferred_mb


def _measure_forwarding(cluster: LocalCluster, timings: Timings) -> None:
    owner_node, other_node = cluster.nodes[:2]
    sandbox_id = cluster.create_sandbox_on(owner_node, "base").sandbox_id
    sandbox_by_route = {
        _DIRECT_ROUTE_LABEL: connect_via_node(owner_node, sandbox_id),
        _FORWARDED_ROUTE_LABEL: connect_via_node(other_node, sandbox_id),
    }
    data = os.urandom(64 * _MIB)
    for round_index in range(200):
        for route, sandbox in sandbox_by_route.items():
            with timings.time_operation(f"a request, {route}"):
                sandbox.get_info()
            with timings.time_operation(f"a command, {route}"):
                sandbox.commands.run("echo ready")
            if round_index < 3:
                with timings.time_operation(f"write 64 MiB, {route}"):
                    sandbox.files.write("/dev/shm/data", data)
                with timings.time_operation(f"read 64 MiB, {route}"):
                    sandbox.files.read("/dev/shm/data", format="bytes")
                sandbox.files.remove("/dev/shm/data")
    sandbox_by_route[_DIRECT_ROUTE_LABEL].kill()


def _measure_template_publication(node: NodeProcess, timings: Timings) -> None:
    """Build and publish the template `shared`. `node` must be the fleet's only node."""
    os.environ.update(node.sdk_environment)
    template = Template().from_template("base").run_cmd("head -c 64M /dev/urandom > data")
    read_uploaded_mb = _make_transfer_mb_reader(node, "uploaded")
    with _track_counter_delta(timings, _STORE_SIZE_METRIC, read_uploaded_mb):
        Template.build(template, "shared", cpu_count=1, memory_mb=512)
        with timings.time_operation("publish a template, with its base"):
            node.http.post("/templates/shared/publish").raise_for_status()
    with closing(sqlite3.connect(node.state_directory.database_path)) as database:
        cursor = database.execute("SELECT layers FROM records WHERE kind = 'holding'")
        (layer_names,) = cursor.fetchone()
    block_count = sum(
        (node.state_directory.layers_directory / name).stat().st_blocks
        for name in layer_names.split()
    )
    timings.metrics[_LOCAL_SIZE_METRIC] = block_count * 512 / _MIB


def _measure_first_start(
    cluster: LocalCluster, node: NodeProcess, source_label: str, timings: Timings
) -> None:
    read_downloaded_mb = _make_transfer_mb_reader(node, "from_peers", "from_store")
    with _track_counter_delta(timings, f"first start {source_label}: MiB", read_downloaded_mb):
        with timings.time_operation(f"first start and command {source_label}"):
            sandbox = cluster.create_sandbox_on(node, "shared")
            sandbox.commands.run("echo ready")
        time.sleep(8)  # Count background reads too, and let the node upload its prefetch list.
    sandbox.kill()
    with timings.time_operation("a later start and command"):
        sandbox = cluster.create_sandbox_on(node, "shared")
        sandbox.commands.run("echo ready")
    sandbox.kill()


def _measure_pause_uploads(cluster: LocalCluster, node: NodeProcess, timings: Timings) -> None:
    read_uploaded_mb = _make_transfer_mb_reader(node, "uploaded")
    for allocated_mb in _ALLOCATED_SIZES_MB:
        sandbox = cluster.create_sandbox_on(node, "shared")
        sandbox.commands.run(f"head -c {allocated_mb}M /dev/urandom > /dev/shm/initial")
        for ordinal in "first", "second":
            label = f"{ordinal} pause with {allocated_mb} MiB held"
            with (
                _track_counter_delta(timings, f"{label}: MiB uploaded", read_uploaded_mb),
                timings.time_operation(f"{label}, published"),
            ):
                sandbox.pause()
                node.http.post(f"/sandboxes/{sandbox.sandbox_id}/publish").raise_for_status()
            sandbox.connect().commands.run("head -c 1M /dev/urandom > /dev/shm/added")
        sandbox.kill()


def _measure_drain(cluster: LocalCluster, timings: Timings) -> None:
    for round_index in range(5):
        node = cluster.nodes[round_index % 2]
        sandbox = cluster.create_sandbox_on(node, "shared")
        sandbox.commands.run(SMALL_SCENARIO.command)
        with timings.time_operation("drain of one running sandbox"):
            assert node.http.post("/nodes/self/drain").json()["left"] == []
        node.http.delete("/nodes/self/drain").raise_for_status()
        sandbox.kill()
        time.sleep(1.5)


def run_measurements(
    prepared_state_path: Path,
    settings: Mapping[str, object],
    s3_server: Path | None,
    timings: Timings,
) -> None:
    """Start a fleet one node at a time, so that each new node starts with an empty cache."""
    settings = {"pool_ready": 0, "pool_spares": 1, **settings}
    with open_cluster(prepared_state_path, s3_server) as cluster:
        first_node = cluster.add_node(_create_node, **settings)
        _measure_template_publication(first_node, timings)
        second_node = cluster.add_node(_create_node, **settings)
        _measure_first_start(cluster, second_node, _PEER_SOURCE_LABEL, timings)
        _measure_forwarding(cluster, timings)
        _measure_pause_uploads(cluster, first_node, timings)
        for node in first_node, second_node:
            node.stop()
        third_node = cluster.add_node(_create_node, **settings)
        _measure_first_start(cluster, third_node, _STORE_SOURCE_LABEL, timings)
        for node in first_node, second_node:
            node.start()
        _measure_drain(cluster, timings)


def evaluate_targets(timings: Timings) -> Iterator[PerformanceTarget]:
    """Check the latency that forwarding adds, and the bytes that starts and pauses transfer."""
    metrics = timings.metrics
    direct_request_ms = timings.get_median(f"a request, {_DIRECT_ROUTE_LABEL}")
    for operation in "a request", "a command":
        direct_ms = timings.get_median(f"{operation}, {_DIRECT_ROUTE_LABEL}")
        forwarded_ms = timings.get_median(f"{operation}, {_FORWARDED_ROUTE_LABEL}")
        yield PerformanceTarget(
            f"what forwarding adds to {operation} / a request",
            (forwarded_ms - direct_ms) / direct_request_ms,
            maximum=1,
        )
    for source_label, size_metric in (
        (_PEER_SOURCE_LABEL, _LOCAL_SIZE_METRIC),
        (_STORE_SOURCE_LABEL, _STORE_SIZE_METRIC),
    ):
        yield PerformanceTarget(
            f"first start {source_label} / the template's bytes",
            metrics[f"first start {source_label}: MiB"] / metrics[size_metric],
            maximum=0.15,
        )
    max_uploaded_mb = max(
        metrics[f"second pause with {allocated_mb} MiB held: MiB uploaded"]
        for allocated_mb in _ALLOCATED_SIZES_MB
    )
    yield PerformanceTarget(
        "MiB that a second pause uploads, after 1 MiB and a command", max_uploaded_mb, maximum=8
    )
