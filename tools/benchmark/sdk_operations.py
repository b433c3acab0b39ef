"""Measurements of the node's lifecycle operations through the E2B SDK."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from e2b import Sandbox

from tools.benchmark.baselines.interface import HOST_CORE_COUNT
from tools.benchmark.scenario import FORK_COUNT, MemoryScenario
from tools.benchmark.timing import IDLE_DELAY_SECONDS, Timings
from tools.testbed import process_stats
from tools.testbed.harness import NodeProcess

CREATE_RATE_METRIC = "creates and kills a second"
CREATE_CPU_METRIC = "node's CPU ms for a create and kill"
_WARM_UP_CREATE_COUNT = 40  # This exceeds the size of the pools, so it exhausts them.


def wait_for_idle(node: NodeProcess) -> None:
    """Wait for the pools to refill, and for killed sandboxes to be torn down."""
    node.wait_for_pools()
    time.sleep(IDLE_DELAY_SECONDS)


def measure_launch(node: NodeProcess, timings: Timings) -> None:
    """Time a create, the first command, a later command and a kill."""
    wait_for_idle(node)
    with timings.time_operation("create"):
        sandbox = Sandbox.create()
    with timings.time_operation("first command after a create"):
        sandbox.commands.run("echo ready")
    wait_for_idle(node)
    with timings.time_operation("a later command"):
        sandbox.commands.run("echo ready")
    with timings.time_operation("kill"):
        sandbox.kill()
    wait_for_idle(node)


def measure_scenario(node: NodeProcess, scenario: MemoryScenario, timings: Timings) -> None:
    """Time pause, resume, snapshot, rollback and fork on sandboxes that run `scenario`."""

    def time_operation(name: str) -> AbstractContextManager[None]:
        return timings.time_operation(f"{name}, {scenario.name}")

    sandboxes = [Sandbox.create() for _ in range(4)]
    for sandbox in sandboxes:
        sandbox.commands.run(scenario.command)
    pause_source, batch_fork_source, single_fork_source, snapshot_source = sandboxes
    wait_for_idle(node)
    with time_operation("pause"):
        pause_source.pause()
    wait_for_idle(node)
    with time_operation("resume"):
        pause_source.connect()
    with time_operation("first command after a resume"):
        pause_source.commands.run("echo ready")
    wait_for_idle(node)
    pause_source.files.write("file", "unsynced")
    wait_for_idle(node)
    with time_operation("pause after a write"):
        pause_source.pause()
    wait_for_idle(node)
    with time_operation("snapshot"):
        snapshot = snapshot_source.create_snapshot()
    wait_for_idle(node)
    with time_operation("rollback"):
        path = f"/sandboxes/{snapshot_source.sandbox_id}/rollback"
        node.http.post(path, json={"snapshotID": snapshot.snapshot_id}).raise_for_status()
    wait_for_idle(node)
    with time_operation("fork of 1"):
        children = single_fork_source.fork()
    wait_for_idle(node)
    with time_operation(f"fork of {FORK_COUNT}"):
        children += batch_fork_source.fork(count=FORK_COUNT)
    for sandbox_or_error in *children, *sandboxes:
        assert isinstance(sandbox_or_error, Sandbox), sandbox_or_error
        sandbox_or_error.kill()
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    wait_for_idle(node)


def measure_create_without_ready_vm(node: NodeProcess, timings: Timings) -> None:
    """Time a create on `node`, which must have prespawned VMMs but no ready VMs."""
    wait_for_idle(node)
    with timings.time_operation("create, no VM ready"):
        sandbox = Sandbox.create()
    sandbox.kill()


def measure_throughput(node: NodeProcess, create_count: int, timings: Timings) -> dict[str, float]:
    """Return the sustained rate of creates and kills, and the node's CPU time for each pair."""

    def create_and_kill_sandbox(timings: Timings) -> None:
        with timings.time_operation("create, pools exhausted"):
            sandbox = Sandbox.create()
        sandbox.kill()

    with ThreadPoolExecutor(2 * HOST_CORE_COUNT) as executor:
        list(executor.map(create_and_kill_sandbox, [Timings()] * _WARM_UP_CREATE_COUNT))
        start_time = time.perf_counter()
        start_cpu_ms = process_stats.read_cpu_ms(node.process.pid)
        list(executor.map(create_and_kill_sandbox, [timings] * create_count))
    elapsed_seconds = time.perf_counter() - start_time
    cpu_ms = process_stats.read_cpu_ms(node.process.pid) - start_cpu_ms
    wait_for_idle(node)
    return {
        CREATE_RATE_METRIC: create_count / elapsed_seconds,
        CREATE_CPU_METRIC: cpu_ms / create_count,
    }
