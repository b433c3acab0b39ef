"""Whether latency is independent of bytes written, guest size, snapshot count and host load."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.synchronize import Event, Semaphore

from e2b import Sandbox, Template

from tools.benchmark.sdk_operations import wait_for_idle
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import process_stats
from tools.testbed.harness import NodeProcess, wait_until

_MEMORY_MB_BY_TEMPLATE = {"memory-512m": 512, "memory-4g": 4096}
_WRITE_1_GIB_COMMAND = "dd if=/dev/zero of=file bs=1M count=1024 conv=fsync status=none"
# Each case has a template, and a script that runs before the measured capture.
_FREEZE_CASES = {
    "idle": ("memory-512m", "true"),
    "1 GiB written directly": ("memory-512m", f"{_WRITE_1_GIB_COMMAND} oflag=direct"),
    "1 GiB written through its cache": ("memory-512m", _WRITE_1_GIB_COMMAND),
    "32 MiB not yet synced": ("memory-512m", "dd if=/dev/zero of=file bs=1M count=32 status=none"),
    "4 GiB untouched": ("memory-4g", "true"),
}
# The guest steps its clock before it thaws workloads, so the longest gap between two iterations is
# the freeze time. The probe prints it in ms when its stdin is closed.
_FREEZE_PROBE_SCRIPT = """exec python3 -Sc '
import select, time
print(flush=True); previous = time.time(); max_gap = 0
while not select.select([0], [], [], 0.001)[0]:
    now = time.time(); max_gap = max(max_gap, now - previous); previous = now
print(1000 * max(max_gap, time.time() - previous))'"""
_SCRIPT_BY_LOAD_TYPE = {
    "CPU": "while :; do :; done",
    "I/O": "while :; do dd if=/dev/zero of=f bs=1M count=64 oflag=direct conv=fsync,notrunc; done",
}
_NO_STEAL_TIME_SUFFIX = ", no time stolen"


def _measure_freeze_time(node: NodeProcess, timings: Timings) -> None:
    for template, memory_mb in _MEMORY_MB_BY_TEMPLATE.items():
        Template.build(Template().from_template("base"), template, cpu_count=1, memory_mb=memory_mb)
    for _ in range(5):
        for case_label, (template, script) in _FREEZE_CASES.items():
            with Sandbox.create(template) as sandbox:
                # Warm up the freeze path. Ready VMs are already warm, but not every case uses one.
                sandbox.commands.run("sleep 9999", background=True, timeout=0).disconnect()
                Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
                sandbox.commands.run(script, timeout=600)
                wait_until(sandbox.get_metrics)  # The first usage samples would delay the probe.
                probe = sandbox.commands.run(_FREEZE_PROBE_SCRIPT, background=True, stdin=True)
                next(iter(probe))
                wait_for_idle(node)
                snapshot = sandbox.create_snapshot()
                sandbox.commands.close_stdin(probe.pid)
                timings.samples_ms[f"frozen, {case_label}"].append(float(probe.wait().stdout))
            Sandbox.delete_snapshot(snapshot.snapshot_id)


def _measure_long_snapshot_chain(node: NodeProcess, timings: Timings) -> None:
    snapshot_ids = []
    with Sandbox.create() as sandbox:
        sandbox.commands.run("head -c 4M /dev/urandom > source")
        for index in range(200):
            sandbox.commands.run("dd if=source of=file bs=1M conv=notrunc,fsync status=none")
            if 10 <= index < 190:
                snapshot_ids.append(sandbox.create_snapshot().snapshot_id)
                continue
            wait_for_idle(node)
            label = "snapshot, 1st to 10th" if index < 10 else "snapshot, 191st to 200th"
            with timings.time_operation(label):
                snapshot_ids.append(sandbox.create_snapshot().snapshot_id)
    for _ in range(10):
        for ordinal, snapshot_id in ("1st", snapshot_ids[0]), ("200th", snapshot_ids[-1]):
            wait_for_idle(node)
            with timings.time_operation(f"create from the {ordinal} snapshot"):
                sandbox = Sandbox.create(snapshot_id)
            sandbox.kill()
    for snapshot_id in snapshot_ids:
        Sandbox.delete_snapshot(snapshot_id)


def _run_capture_loop(sandbox_id: str, stop_event: Event, capture_counter: Semaphore) -> None:
    sandbox = Sandbox.connect(sandbox_id)
    while not stop_event.wait(0.2):
        Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
        capture_counter.release()


@contextmanager
def _run_background_captures(sandbox: Sandbox) -> Iterator[None]:
    """Snapshot `sandbox` repeatedly in a subprocess, as a thread would delay the timed calls."""
    spawn_context = multiprocessing.get_context("spawn")
    stop_event = spawn_context.Event()
    capture_counter = spawn_context.Semaphore(0)
    process = spawn_context.Process(
        target=_run_capture_loop, args=(sandbox.sandbox_id, stop_event, capture_counter)
    )
    process.start()
    try:
        assert capture_counter.acquire(timeout=120), "no capture finished within 120 s"
        yield
    finally:
        stop_event.set()
        process.join()
    assert process.exitcode == 0, f"the capture process exited with code {process.exitcode}"
    assert capture_counter.get_value() > 1, "fewer than 2 captures ran during the measurement"


def _format_api_call_label(load_type: str) -> str:
    return f"an API call, under {load_type} load"


def _measure_latency_under_load(node: NodeProcess, timings: Timings) -> None:
    for load_type, script in _SCRIPT_BY_LOAD_TYPE.items():
        label = _format_api_call_label(load_type)
        sandboxes = [Sandbox.create() for _ in range(8)]
        wait_for_idle(node)
        for sandbox in sandboxes:
            sandbox.commands.run(f"exec 2>&-; {script}", background=True).disconnect()
        time.sleep(2)
        with _run_background_captures(sandboxes[0]) if load_type == "I/O" else nullcontext():
            for _ in range(1000):
                initial_steal_ticks = process_stats.read_steal_ticks()
                with timings.time_operation(label):
                    node.http.get(f"/sandboxes/{sandboxes[1].sandbox_id}").raise_for_status()
                time.sleep(0.01)
                if process_stats.read_steal_ticks() == initial_steal_ticks:
                    duration_ms = timings.samples_ms[label][-1]
                    timings.samples_ms[label + _NO_STEAL_TIME_SUFFIX].append(duration_ms)
        for sandbox in sandboxes:
            sandbox.kill()


def run_measurements(node: NodeProcess, timings: Timings) -> None:
    """Measure freeze times, a chain of 200 snapshots, and API latency under guest load."""
    _measure_freeze_time(node, timings)
    _measure_long_snapshot_chain(node, timings)
    _measure_latency_under_load(node, timings)


def evaluate_targets(timings: Timings) -> list[PerformanceTarget]:
    """Check the ratio of each stress case's latency to that of its baseline case."""

    def get_p99_ratio(label_suffix: str = "") -> float:
        io_load_ms = timings.get_p99(_format_api_call_label("I/O") + label_suffix)
        return io_load_ms / timings.get_p99(_format_api_call_label("CPU") + label_suffix)

    targets = [
        timings.evaluate_ratio(f"frozen, {case_label}", "frozen, idle", max_ratio=1.5)
        for case_label in _FREEZE_CASES
        if case_label != "idle"
    ]
    targets += [
        timings.evaluate_ratio("snapshot, 191st to 200th", "snapshot, 1st to 10th", max_ratio=1.25),
        timings.evaluate_ratio(
            "create from the 200th snapshot", "create from the 1st snapshot", max_ratio=1.25
        ),
        PerformanceTarget("p99 of an API call, I/O load / CPU load", get_p99_ratio(), maximum=2),
    ]
    has_samples_without_steal_time = all(
        _format_api_call_label(load_type) + _NO_STEAL_TIME_SUFFIX in timings.samples_ms
        for load_type in _SCRIPT_BY_LOAD_TYPE
    )
    if has_samples_without_steal_time:
        ratio = get_p99_ratio(_NO_STEAL_TIME_SUFFIX)
        targets.append(PerformanceTarget(f"the same{_NO_STEAL_TIME_SUFFIX}", ratio))
    return targets
