"""The soak test's command line. It runs random operations with faults, and checks for leaks."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from agentenv.node import IDLE_TRIM_DELAY_SECONDS
from agentenv.storage.formats.manifest import MIB
from tools.soak_test.model import Fault, InvariantViolationError
from tools.soak_test.runner import CLIENT_COUNT, NODE_SETTINGS, SoakRunner, SoakState
from tools.soak_test.volume import create_ext4_image, open_volume
from tools.testbed import harness, kvm_host, leaks, process_stats

_MAX_STEPS_PER_ROUND = 30
_MIN_OPERATIONS_FOR_MEMORY_CHECK = 1000
_MAX_MEMORY_GROWTH_MB = 16
"""The allowance for fragmentation of Python's heap, which cannot be returned to the kernel."""
_MAX_DISK_GROWTH_MB = 16
"""The allowance for the database's free pages and for the node's log."""
_LOG_TAIL_LENGTH = 4000


def _read_node_memory_mb(node: harness.NodeProcess) -> float:
    return process_stats.read_memory_mb(f"/proc/{node.process.pid}/status", "RssAnon")


def _read_used_disk_mb(node: harness.NodeProcess) -> float:
    return shutil.disk_usage(node.state_directory.path).used / MIB


def _run_rounds(runner: SoakRunner, operation_count: int, node_faults: list[Fault]) -> None:
    """Run `operation_count` operations with VMM kills, and then a round for each node fault."""
    node = runner.node
    state = runner.state
    node.wait_for_pools()
    initial_resources = leaks.collect_resources(node)
    initial_disk_mb = _read_used_disk_mb(node)
    initial_memory_mb = _read_node_memory_mb(node)

    while (remaining_count := operation_count - state.operation_counts.total()) > 0:
        step_count = min(_MAX_STEPS_PER_ROUND, remaining_count // CLIENT_COUNT + 1)
        runner.run_round(step_count, Fault.VMM_KILL)
    runner.verify_and_delete_resources()
    leaks.assert_resources_released(node, initial_resources)

    final_memory_mb = _read_node_memory_mb(node)
    should_check_memory = operation_count >= _MIN_OPERATIONS_FOR_MEMORY_CHECK
    if should_check_memory:
        time.sleep(IDLE_TRIM_DELAY_SECONDS + 3)
    idle_memory_mb = _read_node_memory_mb(node)
    click.echo(
        f"node memory: {initial_memory_mb:.0f} MiB at the start, {final_memory_mb:.0f} MiB after "
        f"the operations, {idle_memory_mb:.0f} MiB when idle"
    )
    if should_check_memory and idle_memory_mb > initial_memory_mb + _MAX_MEMORY_GROWTH_MB:
        raise InvariantViolationError(
            f"the idle node's memory grew by more than {_MAX_MEMORY_GROWTH_MB} MiB"
        )

    state.random.shuffle(node_faults)
    for fault in node_faults:
        runner.run_round(state.random.randint(2, 6), fault)
    runner.verify_and_delete_resources()
    leaks.assert_resources_released(node, initial_resources)
    disk_growth_mb = _read_used_disk_mb(node) - initial_disk_mb
    click.echo(
        f"no process, descriptor, mount or layer leaked; disk usage {disk_growth_mb:+.1f} MiB"
    )
    if disk_growth_mb > _MAX_DISK_GROWTH_MB:
        raise InvariantViolationError(f"disk usage grew by more than {_MAX_DISK_GROWTH_MB} MiB")


def _run_soak_test(
    work_directory: Path,
    prepared_state_path: Path,
    state: SoakState,
    operation_count: int,
    node_faults: list[Fault],
) -> None:
    """Call `_run_rounds` with a new node on a new volume, and check the node's log."""
    with open_volume(work_directory, prepared_state_path) as volume:
        settings = NODE_SETTINGS | harness.EMULATED_BACKENDS
        node = harness.NodeProcess(volume.mount_point, harness.AGENTENV_COMMAND, **settings)
        runner = SoakRunner(state, node, volume)
        runner.start_node()
        try:
            _run_rounds(runner, operation_count, node_faults)
        except BaseException:
            click.echo(node.log_path.read_text()[-_LOG_TAIL_LENGTH:], err=True)
            raise
        finally:
            node.stop()
        log_text = node.log_path.read_text()
        if "Traceback" in log_text:
            raise InvariantViolationError(f"the node logged a traceback:\n{log_text}")


def _run_host_power_cycles(work_directory: Path, seed: int, power_loss_count: int) -> None:
    """Boot the emulated host once for each power loss, and once more to verify the last one."""
    state_disk = create_ext4_image(work_directory / "host")
    model_disk = work_directory / "model"
    model_disk.write_bytes(bytes(MIB))
    for cycle_index in range(power_loss_count + 1):
        argv = ["python", "-m", "tools.soak_test.host_power_cycle"]
        argv += [str(seed), str(cycle_index), str(power_loss_count)]
        if exit_status := kvm_host.run_in_emulated_host(argv, (state_disk, model_disk)):
            sys.exit(exit_status)
    click.echo(f"the emulated host lost power {power_loss_count} times, and no data was lost")


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=0, help="Seed for the operations and for the faults' delays.")
@click.option(
    "--operations",
    "operation_count",
    default=5000,
    help="Number of operations in the first phase, which kills VMMs but never restarts the node.",
)
@click.option(
    "--stops", "sigterm_count", default=20, help="Number of SIGTERMs sent to the node afterwards."
)
@click.option(
    "--kills", "sigkill_count", default=180, help="Number of SIGKILLs sent to the node afterwards."
)
@click.option(
    "--cuts",
    "power_loss_count",
    default=30,
    help="Number of additional SIGKILLs in which the volume loses its unsynced data.",
)
@click.option(
    "--host-cuts",
    "host_power_loss_count",
    default=0,
    help="Number of power losses of an emulated host with Firecracker, in the last phase.",
)
def main(
    seed: int,
    operation_count: int,
    sigterm_count: int,
    sigkill_count: int,
    power_loss_count: int,
    host_power_loss_count: int,
) -> None:
    """Run random operations against a node while injecting faults.

    The exit status is 1 after corrupt data, a lost sandbox, an unexpected error or a resource leak.
    """
    prepared_state_path = harness.prepare_state_directory()
    started_at = time.monotonic()
    if host_power_loss_count:
        kvm_host.fetch_firecracker()
    harness.isolate_network()
    node_faults = (
        [Fault.SIGTERM] * sigterm_count
        + [Fault.SIGKILL] * sigkill_count
        + [Fault.POWER_LOSS] * power_loss_count
    )
    with tempfile.TemporaryDirectory(dir=harness.CACHE_DIRECTORY) as directory_name:
        work_directory = Path(directory_name)
        if operation_count or node_faults:
            state = SoakState(seed)
            _run_soak_test(work_directory, prepared_state_path, state, operation_count, node_faults)
            operation_counts = state.operation_counts
            elapsed_seconds = time.monotonic() - started_at
            click.echo(
                f"{operation_counts.total()} operations: {dict(operation_counts.most_common())}"
            )
            click.echo(f"faults: {dict(state.fault_counts)}")
            click.echo(
                f"{state.verified_bytes:,} bytes verified with no mismatch, "
                f"in {elapsed_seconds:.0f} s"
            )
        if host_power_loss_count:
            _run_host_power_cycles(work_directory, seed, host_power_loss_count)


if __name__ == "__main__":
    main()
