"""Create, pause, resume, snapshot and fork, interleaved with their equivalents on a bare VMM."""

import statistics
import sys
from collections.abc import Iterator

import click
import trio

from tools.benchmark import chart, sdk_operations
from tools.benchmark.baselines import interface
from tools.benchmark.baselines.interface import BaselineVmm
from tools.benchmark.scenario import FORK_COUNT, LARGE_SCENARIO, SMALL_SCENARIO
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed.harness import NodeProcess

# Each entry is a node operation, the equivalent baseline operation, and the minimum speedup.
_BASELINE_COMPARISONS = [
    ("create", "restore", 15),
    ("create, no VM ready", "restore", 4.5),
    ("resume, small", "restore, small", 4.5),
    ("rollback, small", "restore, small", 4.5),
    ("pause, small", "save, small", 6),
    ("snapshot, small", "save, small", 8),
    ("fork of 1, small", "save and 1 restore, small", 6),
    (f"fork of {FORK_COUNT}, small", f"save and {FORK_COUNT} restores, small", 4),
    ("pause after a write, small", "save, small", None),
    ("resume, large", "restore, large", None),
    ("pause, large", "save, large", None),
    (f"fork of {FORK_COUNT}, large", f"save and {FORK_COUNT} restores, large", None),
]


def run_measurements(
    node: NodeProcess, baseline: BaselineVmm, round_count: int, timings: Timings
) -> None:
    """Measure latencies in `round_count` rounds, and then sustained throughput."""
    # Discard one run, because the SDK's first calls import modules and open connections.
    sdk_operations.measure_launch(node, Timings())
    with click.progressbar(range(round_count), file=sys.stderr) as round_indexes:
        for round_index in round_indexes:
            for _ in range(5):
                sdk_operations.measure_launch(node, timings)
            trio.run(interface.measure_launch, baseline, timings)
            scenarios = [SMALL_SCENARIO]
            if round_index % 4 == 0:
                scenarios.append(LARGE_SCENARIO)
            for scenario in scenarios:
                sdk_operations.measure_scenario(node, scenario, timings)
                for mode in baseline.native_modes:
                    trio.run(interface.measure_scenario, baseline, mode, scenario, timings)
    launch_count = 10 * round_count
    throughput_results = [
        sdk_operations.measure_throughput(node, launch_count, timings)
        | trio.run(interface.measure_throughput, baseline, launch_count)
        for _ in range(5)
    ]
    for name in throughput_results[0]:
        timings.metrics[name] = statistics.median(result[name] for result in throughput_results)


def evaluate_targets(
    timings: Timings, native_modes: tuple[str, ...]
) -> Iterator[PerformanceTarget]:
    """Compare the node with each baseline mode. Speedup limits apply to the last native mode."""
    for name, baseline_name, min_speedup in _BASELINE_COMPARISONS:
        for mode in reversed(native_modes):
            limit = min_speedup if mode == native_modes[-1] else None
            yield timings.evaluate_speedup(name, f"{mode}: {baseline_name}", min_speedup=limit)
    yield timings.evaluate_ratio("first command after a create", "a later command", max_ratio=1.2)
    yield timings.evaluate_ratio(
        "first command after a resume, small", "floor: first command", max_ratio=1.2
    )
    metrics = timings.metrics
    yield PerformanceTarget(
        "sustained creates and kills / the floor's",
        metrics[sdk_operations.CREATE_RATE_METRIC] / metrics[interface.LAUNCH_RATE_METRIC],
        minimum=0.7,
    )
    yield PerformanceTarget(
        "node's CPU for them / the floor's",
        metrics[sdk_operations.CREATE_CPU_METRIC] / metrics[interface.LAUNCH_CPU_METRIC],
        maximum=0.2,
    )


def render_chart(timings: Timings, native_modes: tuple[str, ...], cpu_label: str) -> str:
    """Return an SVG chart of the median durations of the operations that have a speedup limit."""
    modes = native_modes[::-1]
    rows = {
        name.removesuffix(", small"): [
            timings.get_median(name),
            *(timings.get_median(f"{mode}: {baseline_name}") for mode in modes),
        ]
        for name, baseline_name, min_speedup in _BASELINE_COMPARISONS
        if min_speedup
    }
    title = f"Medians with {cpu_label} guest CPUs. Each operation has its own scale."
    return chart.render_bar_chart(title, ["AgentENV", *modes], rows)
