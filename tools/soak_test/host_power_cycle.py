"""Runs during one boot of the emulated host, which loses power when this program exits.

    python -m tools.soak_test.host_power_cycle SEED CYCLE_INDEX LAST_CYCLE_INDEX

The state directory is on the host's third disk. The pickled `SoakState` is on the fourth, because
syncing it on the same disk would also sync the node's data and hide durability bugs.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

from tools.soak_test.model import Fault
from tools.soak_test.runner import NODE_SETTINGS, SoakRunner, SoakState
from tools.soak_test.volume import StateVolume
from tools.testbed import harness

_STEPS_PER_CYCLE = 10


def run_power_cycle(seed: int, *, is_first: bool, is_last: bool) -> None:
    """Verify the state that the previous boot left, and run a workload that ends with SIGKILL.

    The last cycle verifies and deletes all resources instead of running a workload.
    """
    volume = StateVolume(Path("/dev/vdc"), Path(tempfile.mkdtemp()))
    volume.mount()
    with open("/dev/vdd", "r+b", buffering=0) as model_disk:
        state: SoakState = SoakState(seed) if is_first else pickle.load(model_disk)
        if is_first:
            volume.populate_state(harness.CACHE_DIRECTORY / "home")
        node = harness.NodeProcess(
            volume.mount_point,
            harness.AGENTENV_COMMAND,
            **NODE_SETTINGS,
            **harness.PRODUCTION_BACKENDS,
        )
        runner = SoakRunner(state, node, volume)
        runner.start_node()
        runner.reconcile_models(Fault.SIGKILL)
        if is_last:
            runner.verify_and_delete_resources()
            print(
                f"{state.operation_counts.total()} operations, "
                f"{state.verified_bytes:,} bytes verified: {dict(state.operation_counts)}"
            )
            return
        runner.run_workload(_STEPS_PER_CYCLE, Fault.SIGKILL)
        runner.wait_for_node_exit(Fault.SIGKILL)
        os.pwrite(model_disk.fileno(), pickle.dumps(state), 0)
        os.fsync(model_disk)


if __name__ == "__main__":
    seed, cycle_index, last_cycle_index = map(int, sys.argv[1:])
    run_power_cycle(seed, is_first=cycle_index == 0, is_last=cycle_index == last_cycle_index)
