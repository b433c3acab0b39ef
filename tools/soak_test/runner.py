"""Runs concurrent soak clients against one node, in rounds that each end with a fault."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from agentenv.vmm.isolation import kill_orphan_jails
from tools.soak_test.client import SoakClient
from tools.soak_test.model import Fault, InvariantViolationError
from tools.soak_test.volume import StateVolume
from tools.testbed import leaks, process_stats
from tools.testbed.harness import NodeProcess

NODE_SETTINGS = {"pool_ready": 1, "pool_spares": 2, "pool_follow_seconds": 2, "builds_cache_mb": 0}
CLIENT_COUNT = 3

_VMM_CRASH_DETECTION_SECONDS = 1
_NODE_EXIT_TIMEOUT_SECONDS = 300


class SoakState:
    """The clients and statistics of a soak test. It can be pickled to survive a host reboot."""

    def __init__(self, seed: int) -> None:
        self.clients = [SoakClient(f"client{index}", seed) for index in range(CLIENT_COUNT)]
        self.fault_counts = Counter[str]()
        self.random = random.Random(seed)

    @property
    def operation_counts(self) -> Counter[str]:
        """The number of successful operations of all clients, by operation name."""
        return sum((client.operation_counts for client in self.clients), Counter[str]())

    @property
    def verified_bytes(self) -> int:
        """The total size of the files that all clients have verified."""
        return sum(client.verified_bytes for client in self.clients)


class SoakRunner:
    """Runs the clients in `state` against `node`, whose state directory is on `volume`."""

    def __init__(self, state: SoakState, node: NodeProcess, volume: StateVolume) -> None:
        self.state = state
        self.node = node
        self._volume = volume
        self._instance_id = 0
        self._log_before_fault = ""
        self._pids_before_fault: list[int] = []

    def start_node(self) -> None:
        """Start the node, and configure the SDK and the clients to use it."""
        self.node.start()
        self._instance_id = self.node.state_directory.instance_id
        os.environ.update(self.node.sdk_environment)
        for client in self.state.clients:
            client.attach_to_node(self.node.http)

    def run_workload(self, step_count: int, fault: Fault) -> None:
        """Run `step_count` operations on the first client while the other clients also run.

        `fault` is injected 0.5 to 100 ms after the first client starts its last operation. Requests
        may fail from then on, but an `InvariantViolationError` always propagates.
        """
        fault_injected = threading.Event()
        client_finished = threading.Event()
        request_errors: list[Exception] = []
        fault_delay_seconds = 10 ** self.state.random.uniform(-3.3, -1)
        fault_timer = threading.Timer(
            fault_delay_seconds, self._inject_fault, [fault, fault_injected]
        )

        def run_client(client: SoakClient) -> None:
            try:
                if client is self.state.clients[0]:
                    for _ in range(step_count - 1):
                        client.run_random_operation()
                    client.run_random_operation(on_start=fault_timer.start)
                else:
                    while not (client_finished.is_set() or fault_injected.is_set()):
                        client.run_random_operation()
            except Exception as error:
                if isinstance(error, InvariantViolationError) or not fault_injected.is_set():
                    raise
                request_errors.append(error)
            finally:
                client_finished.set()

        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            list(executor.map(run_client, self.state.clients))
        if fault is Fault.VMM_KILL and len(request_errors) > 1:
            raise InvariantViolationError(
                f"killing one VMM made more than one request fail: {request_errors}"
            )
        fault_timer.join()
        self.state.fault_counts[fault.value] += 1

    def _inject_fault(self, fault: Fault, fault_injected: threading.Event) -> None:
        fault_injected.set()
        node = self.node
        if fault is Fault.VMM_KILL:
            with suppress(ProcessLookupError):
                os.kill(self.state.random.choice(leaks.list_vmm_pids(node)), signal.SIGKILL)
            time.sleep(_VMM_CRASH_DETECTION_SECONDS)
            return
        if fault is not Fault.SIGTERM:
            # SIGSTOP makes the crash take effect now, before the slower steps below.
            node.process.send_signal(signal.SIGSTOP)
        self._pids_before_fault = process_stats.list_descendants(node.process.pid)
        self._log_before_fault = node.log_path.read_text()
        if fault is Fault.POWER_LOSS:
            self._volume.simulate_power_loss()
        node.process.send_signal(signal.SIGTERM if fault is Fault.SIGTERM else signal.SIGKILL)

    def wait_for_node_exit(self, fault: Fault) -> None:
        """Wait for the node to exit after `fault`, and verify its exit status and its log."""
        exit_status = self.node.process.wait(_NODE_EXIT_TIMEOUT_SECONDS)
        self.node.http.close()
        if fault is Fault.POWER_LOSS:
            log_text = self._log_before_fault  # The volume is unreadable until it is remounted.
        else:
            log_text = self.node.log_path.read_text()
        expected_status = 0 if fault is Fault.SIGTERM else -signal.SIGKILL
        if "Traceback" in log_text or exit_status != expected_status:
            raise InvariantViolationError(
                f"expected exit status {expected_status} and no traceback, but the node exited "
                f"with status {exit_status} and logged:\n{log_text}"
            )

    def reconcile_models(self, fault: Fault) -> None:
        """Call `SoakClient.reconcile_model` for all clients concurrently."""
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            crash_count = sum(
                executor.map(lambda client: client.reconcile_model(fault), self.state.clients)
            )
        if crash_count > 1:
            raise InvariantViolationError(f"killing one VMM stopped {crash_count} sandboxes")

    def run_round(self, step_count: int, fault: Fault) -> None:
        """Run a workload that ends with `fault`, restart the node if needed, and verify it."""
        self.run_workload(step_count, fault)
        if fault is not Fault.VMM_KILL:
            self.wait_for_node_exit(fault)
            if fault is Fault.POWER_LOSS:
                # The node kills orphans when it starts, but they would block the unmount.
                kill_orphan_jails(self._instance_id)
                self._volume.unmount()
                self._volume.mount()
            self.start_node()
            leaks.wait_for_processes_to_exit(self._pids_before_fault)
        self.reconcile_models(fault)

    def verify_and_delete_resources(self) -> None:
        """Verify and delete all sandboxes and snapshots, and wait for the pools to refill."""
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            list(executor.map(SoakClient.verify_and_delete_resources, self.state.clients))
        self.node.wait_for_pools()
