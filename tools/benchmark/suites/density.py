"""Host memory usage of idle sandboxes and of forks, and reclamation of unused guest memory."""

import time
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox, Template

from tools.benchmark.scenario import FORK_COUNT
from tools.benchmark.sdk_operations import wait_for_idle
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import process_stats
from tools.testbed.harness import NodeProcess

IDLE_MEMORY_METRIC = "128 idle: MiB each"
OVERCOMMIT_METRIC = "128 idle: times overcommitted"
IDLE_CPU_METRIC = "128 idle: percent of a core"
FORK_MEMORY_METRIC = "16 forks: copies of the parent's 500 MiB"
FREED_MEMORY_METRIC = "percent of freed memory back"
RECLAIMED_CACHE_METRIC = "percent of an idle cache back"

_GUEST_MEMORY_MB = 1024
_IDLE_SANDBOX_COUNT = 128
_IDLE_CPU_WINDOW_SECONDS = 15
_SMALL_PARENT_MB = 40
_LARGE_PARENT_MB = 500
_RECLAIMABLE_MB = 600
_RECLAIM_DELAY_SECONDS = 30
_KERNEL_MEMINFO_FIELDS = "SUnreclaim", "PageTables", "KernelStack", "Percpu"
# The process allocates `size_mb` MiB, and reads all of it when it receives SIGUSR1.
_ALLOCATE_MEMORY_SCRIPT = """read < <(exec python3 -Sc '
import os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: open("/tmp/read", "w").write(str(data.count(0))))
data = os.urandom(1 << 20) * {size_mb}; print(flush=True)
while True: signal.pause()' 2> /dev/null)"""
_READ_MEMORY_SCRIPT = "pkill -USR1 python3; until [ -s /tmp/read ]; do sleep 0.1; done"
_RECLAIM_SCRIPT_BY_METRIC = {
    FREED_MEMORY_METRIC: "python3 -Sc 'b\"x\" * ({size_mb} << 20)'",
    RECLAIMED_CACHE_METRIC: "head -c {size_mb}M /dev/zero > file",
}


def _list_node_pids(node: NodeProcess) -> list[int]:
    return [node.process.pid, *process_stats.list_descendants(node.process.pid)]


def _read_total_pss_mb(node: NodeProcess) -> float:
    return sum(
        process_stats.read_memory_mb(f"/proc/{pid}/smaps_rollup", "Pss")
        for pid in _list_node_pids(node)
    )


def _read_anonymous_rss_mb(pid: int) -> float:
    return process_stats.read_memory_mb(f"/proc/{pid}/status", "RssAnon")


def _measure_idle_sandboxes(node: NodeProcess, timings: Timings) -> None:
    def start_sandbox(_: int) -> Sandbox:
        sandbox = Sandbox.create("large", timeout=900)
        sandbox.commands.run("echo ready")
        return sandbox

    def read_host_usage_mb() -> float:
        pss_mb = _read_total_pss_mb(node)
        return pss_mb + process_stats.read_memory_mb("/proc/meminfo", *_KERNEL_MEMINFO_FIELDS)

    wait_for_idle(node)
    initial_usage_mb = read_host_usage_mb()
    with ThreadPoolExecutor(2) as executor:
        sandboxes = list(executor.map(start_sandbox, range(_IDLE_SANDBOX_COUNT)))
    time.sleep(5)
    pids = _list_node_pids(node)
    start_cpu_ms = sum(map(process_stats.read_cpu_ms, pids))
    time.sleep(_IDLE_CPU_WINDOW_SECONDS)
    cpu_ms = sum(map(process_stats.read_cpu_ms, pids)) - start_cpu_ms
    timings.metrics[IDLE_CPU_METRIC] = 100 * cpu_ms / (1000 * _IDLE_CPU_WINDOW_SECONDS)
    mb_per_sandbox = (read_host_usage_mb() - initial_usage_mb) / _IDLE_SANDBOX_COUNT
    timings.metrics[IDLE_MEMORY_METRIC] = mb_per_sandbox
    timings.metrics[OVERCOMMIT_METRIC] = _GUEST_MEMORY_MB / mb_per_sandbox
    for sandbox in sandboxes:
        sandbox.kill()


def _measure_fork_tree_mb(node: NodeProcess, allocated_mb: int) -> float:
    """Return the host memory of a parent with `allocated_mb` of data, and of forks that read it."""
    layer_directory = node.state_directory.layers_directory
    wait_for_idle(node)
    initial_layer_paths = set(layer_directory.iterdir())
    initial_pss_mb = _read_total_pss_mb(node)
    parent = Sandbox.create("large")
    parent.commands.run(_ALLOCATE_MEMORY_SCRIPT.format(size_mb=allocated_mb))
    for child in parent.fork(count=FORK_COUNT):
        assert isinstance(child, Sandbox), child
        child.commands.run(_READ_MEMORY_SCRIPT)
    time.sleep(5)
    new_layer_paths = set(layer_directory.glob("*.lsmt*")) - initial_layer_paths
    page_cache_mb = sum(map(process_stats.measure_page_cache_mb, new_layer_paths))
    usage_mb = _read_total_pss_mb(node) - initial_pss_mb + page_cache_mb
    node.http.delete(f"/sandboxes/{parent.sandbox_id}/tree")
    time.sleep(2)
    return usage_mb


def _measure_fork_memory(node: NodeProcess, timings: Timings) -> None:
    _measure_fork_tree_mb(node, _SMALL_PARENT_MB)  # This warm-up run fills the template's pools.
    small_tree_mb = _measure_fork_tree_mb(node, _SMALL_PARENT_MB)
    large_tree_mb = _measure_fork_tree_mb(node, _LARGE_PARENT_MB)
    added_data_mb = _LARGE_PARENT_MB - _SMALL_PARENT_MB
    timings.metrics[FORK_MEMORY_METRIC] = (large_tree_mb - small_tree_mb) / added_data_mb


def _measure_memory_reclaim(node: NodeProcess, timings: Timings) -> None:
    pending_measurements = []
    for metric_name, script in _RECLAIM_SCRIPT_BY_METRIC.items():
        sandbox = Sandbox.create("large")
        sandbox.commands.run(script.format(size_mb=1))
        initial_mb_by_pid = {
            pid: _read_anonymous_rss_mb(pid)
            for pid in process_stats.list_vmm_pids(node.process.pid)
        }
        sandbox.commands.run(script.format(size_mb=_RECLAIMABLE_MB))
        # The sandbox's VMM is the one whose memory grew the most.
        vmm_pid = max(
            initial_mb_by_pid, key=lambda pid: _read_anonymous_rss_mb(pid) - initial_mb_by_pid[pid]
        )
        deadline = time.monotonic() + _RECLAIM_DELAY_SECONDS
        pending_measurements.append(
            (metric_name, sandbox, vmm_pid, initial_mb_by_pid[vmm_pid], deadline)
        )
    for metric_name, sandbox, vmm_pid, initial_mb, deadline in pending_measurements:
        time.sleep(max(deadline - time.monotonic(), 0))
        retained_mb = _read_anonymous_rss_mb(vmm_pid) - initial_mb
        timings.metrics[metric_name] = 100 * (1 - retained_mb / _RECLAIMABLE_MB)
        sandbox.kill()


def run_measurements(node: NodeProcess, timings: Timings) -> None:
    """Build a template with 1 GiB of memory, and measure the host memory of its sandboxes."""
    template = Template().from_template("base")
    Template.build(template, "large", cpu_count=1, memory_mb=_GUEST_MEMORY_MB)
    _measure_idle_sandboxes(node, timings)
    _measure_fork_memory(node, timings)
    _measure_memory_reclaim(node, timings)


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Check the overcommit ratio, reclamation, idle CPU usage and sharing among forks."""
    metrics = timings.metrics
    return [
        PerformanceTarget(OVERCOMMIT_METRIC, metrics[OVERCOMMIT_METRIC], minimum=20),
        PerformanceTarget(FREED_MEMORY_METRIC, metrics[FREED_MEMORY_METRIC], minimum=90),
        PerformanceTarget(RECLAIMED_CACHE_METRIC, metrics[RECLAIMED_CACHE_METRIC], minimum=90),
        PerformanceTarget(IDLE_CPU_METRIC, metrics[IDLE_CPU_METRIC], maximum=25),
        # The limit is two copies, plus a margin for noise in the host's memory counters.
        PerformanceTarget(FORK_MEMORY_METRIC, metrics[FORK_MEMORY_METRIC], maximum=2.1),
    ]
