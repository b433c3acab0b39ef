"""The benchmark's command line: it runs the selected suites and prints results and targets."""

import os
import sys
from pathlib import Path

import click
import trio

from agentenv.backends import Backends, open_backends
from agentenv.cli.ui import console
from agentenv.state_directory import StateDirectory
from agentenv.vmm.firecracker.vmm import FirecrackerVmm
from agentenv.vmm.qemu.vmm import QemuVmm
from tools.benchmark import sdk_operations
from tools.benchmark.baselines.firecracker import BaselineFirecracker
from tools.benchmark.baselines.interface import HOST_CORE_COUNT, BaselineVmm
from tools.benchmark.baselines.qemu import BaselineQemu
from tools.benchmark.suites import (
    cli,
    density,
    fleet,
    images,
    lifecycle,
    overheads,
    placement,
    scaling,
    traffic,
)
from tools.benchmark.timing import PerformanceTarget, Timings
from tools.testbed import harness
from tools.testbed.cluster import find_s3_server
from tools.testbed.images import build_debian_rootfs_tar
from tools.testbed.internet import open_simulated_internet

_SINGLE_NODE_SUITES = {
    "traffic": (traffic.run_measurements, traffic.evaluate_targets),
    "overheads": (overheads.run_measurements, overheads.evaluate_targets),
    "scaling": (scaling.run_measurements, scaling.evaluate_targets),
    "density": (density.run_measurements, density.evaluate_targets),
    "cli": (cli.run_measurements, cli.evaluate_targets),
}
SUITE_NAMES = "lifecycle", *_SINGLE_NODE_SUITES, "images", "fleet", "placement"


def _print_results(timings: Timings) -> None:
    print(f"{'Milliseconds':44}{'median':>9}{'p99':>9}{'samples':>9}")
    # The names of baseline rows contain a colon, so this key sorts them last.
    for name in sorted(timings.samples_ms, key=lambda name: ":" in name):
        sample_count = len(timings.samples_ms[name])
        print(
            f"{name:44}{timings.get_median(name):9.1f}{timings.get_p99(name):9.1f}{sample_count:9}"
        )
    print()
    for name, value in timings.metrics.items():
        print(f"{name:60}{value:11.2f}")


def create_baseline_vmm(state_directory: StateDirectory, backends: Backends) -> BaselineVmm:
    """Extract the base template to plain files, and return a baseline VMM that launches them."""
    work_directory = state_directory.path / "bare"
    work_directory.mkdir()
    snapshot = trio.run(
        harness.extract_base_template, state_directory, work_directory, ("tools", "disk", "memory")
    )
    assert snapshot.memory
    (work_directory / "devices").write_bytes(snapshot.memory.device_state)
    if isinstance(backends.vmm, FirecrackerVmm):
        return BaselineFirecracker(backends.vmm.binaries, work_directory)
    assert isinstance(backends.vmm, QemuVmm)
    return BaselineQemu(snapshot, work_directory, backends.vmm)


@click.command()
@click.argument("suite_names", nargs=-1, type=click.Choice(SUITE_NAMES))
@click.option(
    "--rounds",
    "round_count",
    type=click.IntRange(1, 1000),
    default=20,
    show_default=True,
    help="The number of rounds of the lifecycle suite.",
)
@click.option(
    "--chart",
    "chart_path",
    type=click.Path(path_type=Path),
    help="Write an SVG chart of the lifecycle suite to this path.",
)
def main(suite_names: tuple[str, ...], round_count: int, chart_path: Path | None) -> None:
    """Measure the node and its baselines. The exit code is 1 if a target is missed."""
    suite_names = suite_names or SUITE_NAMES
    if chart_path and "lifecycle" not in suite_names:
        raise click.UsageError("--chart requires the suite 'lifecycle'")
    settings = {
        name.removeprefix("AGENTENV_").lower(): value
        for name, value in os.environ.items()
        if name.startswith("AGENTENV_") and name != "AGENTENV_HOME"
    }
    prepared_state_path = harness.prepare_state_directory(settings)
    if "images" in suite_names:
        build_debian_rootfs_tar()
    s3_server = find_s3_server() if "fleet" in suite_names else None
    harness.isolate_network()

    timings = Timings()
    targets: list[PerformanceTarget] = []
    with (
        open_simulated_internet() as internet,
        harness.open_state_copy(prepared_state_path) as state_path,
    ):
        state_directory = StateDirectory(state_path)
        config = state_directory.load_config()
        with open_backends(state_directory, config, console.track_step) as backends:
            baseline = create_baseline_vmm(state_directory, backends)
        is_emulated = backends.vmm.hardware.vmm == "qemu"
        if "lifecycle" in suite_names:
            with harness.open_node_process(
                prepared_state_path, settings | {"pool_ready": 0}
            ) as node:
                for _ in range(round_count):
                    sdk_operations.measure_create_without_ready_vm(node, timings)
            with harness.open_node_process(prepared_state_path, settings) as node:
                lifecycle.run_measurements(node, baseline, round_count, timings)
            # The limits apply only to QEMU. Firecracker's native restore maps its memory, so it
            # is already close to the `floor` baseline.
            targets += (
                target if is_emulated else PerformanceTarget(target.name, target.value)
                for target in lifecycle.evaluate_targets(timings, baseline.native_modes)
            )
        for suite_name, (run_measurements, evaluate_targets) in _SINGLE_NODE_SUITES.items():
            if suite_name in suite_names:
                with harness.open_node_process(prepared_state_path, settings) as node:
                    run_measurements(node, timings)
                targets += evaluate_targets(timings)
        if "images" in suite_names:
            images.run_measurements(prepared_state_path, settings, internet, timings)
            targets += images.evaluate_targets(timings)
        if "fleet" in suite_names:
            # Fleet nodes listen on non-loopback addresses, where "auto" never falls back to QEMU.
            vmm_setting = {"vmm_kind": backends.vmm.hardware.vmm}
            fleet.run_measurements(prepared_state_path, settings | vmm_setting, s3_server, timings)
            targets += fleet.evaluate_targets(timings)
        if "placement" in suite_names:
            timings.metrics |= placement.simulate_placement(
                node_count=200, sandbox_count=100_000, duration_seconds=1800
            )

    cpu_label = "emulated" if is_emulated else "KVM"
    print(f"{backends.description}\n{cpu_label} guest CPUs, {HOST_CORE_COUNT} host cores\n")
    _print_results(timings)
    print("", *targets, sep="\n")
    if chart_path:
        chart_path.write_text(lifecycle.render_chart(timings, baseline.native_modes, cpu_label))
    sys.exit(0 if all(target.is_met for target in targets) else 1)


if __name__ == "__main__":
    main()
