"""The interface of a baseline VMM, and the measurements that run on it.

A baseline runs the same guest without a node, with plain files as disks. The `stock` mode uses the
VMM's native snapshots: a full save with fsync, and a restore from that file. The `floor` mode is a
lower bound: it maps the template's memory and loads only the device state. A launch is complete
when the guest has acknowledged its clock, random seed and identity.
"""

import os
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Protocol

import trio
from attrs import frozen

from agentenv.concurrency import open_background_group, open_task_group
from agentenv.guest import protocol
from agentenv.network.namespace import NetworkNamespace, open_namespace
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.sandbox.vm.guest_commands import run_shell_script
from tools.benchmark.scenario import FORK_COUNT, MemoryScenario
from tools.benchmark.timing import IDLE_DELAY_SECONDS, Timings

HOST_CORE_COUNT = len(os.sched_getaffinity(0))
LAUNCH_RATE_METRIC = "floor: launches and kills a second"
LAUNCH_CPU_METRIC = "floor: CPU ms for a launch"


@frozen
class BaselineGuest:
    """A guest that runs on a baseline VMM."""

    channel: GuestChannel
    save_snapshot: Callable[[Path], Awaitable[None]]
    """Saves the VM to files whose names start with the given path, and leaves it stopped."""

    async def prepare_and_thaw_guest(self) -> None:
        """Set the guest's clock and random seed, and then thaw its workloads."""
        with trio.fail_after(600):
            payload = protocol.encode_prepare_payload(time.time_ns(), secrets.token_bytes(32), {})
            await self.channel.send_control_frame(protocol.FRAME_PREPARE, payload)
        self.channel.thaw_guest()


class BaselineVmm(Protocol):
    """A VMM that launches the base template without a node."""

    @property
    def work_directory(self) -> Path:
        """The directory with the template's `tools`, `disk`, `memory` and `devices` files."""

    @property
    def native_modes(self) -> tuple[str, ...]:
        """The modes that use the VMM's native snapshots. The targets refer to the last one."""

    def launch_guest(
        self, namespace: NetworkNamespace, mode: str, snapshot_path: Path | None = None
    ) -> AbstractAsyncContextManager[BaselineGuest]:
        """Restore `snapshot_path` in one of `native_modes`, or the template in `floor` mode."""


def _remove_snapshot_files(snapshot_path: Path) -> None:
    for path in snapshot_path.parent.glob(f"{snapshot_path.name}*"):
        path.unlink()


async def measure_launch(baseline: BaselineVmm, timings: Timings) -> None:
    """Time a restore of the template and its first command, in every mode."""
    template_path = baseline.work_directory / "template"
    async with open_namespace() as namespace:
        if not template_path.exists():
            async with baseline.launch_guest(namespace, "floor") as guest:
                await guest.save_snapshot(template_path)
        for mode in *baseline.native_modes, "floor":
            snapshot_path = None if mode == "floor" else template_path
            await trio.sleep(IDLE_DELAY_SECONDS)
            async with AsyncExitStack() as stack:
                with timings.time_operation(f"{mode}: restore"):
                    guest = await stack.enter_async_context(
                        baseline.launch_guest(namespace, mode, snapshot_path)
                    )
                with timings.time_operation(f"{mode}: first command"):
                    await run_shell_script(guest.channel, "echo ready")


async def measure_scenario(
    baseline: BaselineVmm, mode: str, scenario: MemoryScenario, timings: Timings
) -> None:
    """Time a save of a guest that runs `scenario`, one restore, and `FORK_COUNT` restores.

    It requires the template snapshot that `measure_launch` saves.
    """
    template_path = baseline.work_directory / "template"
    snapshot_path = baseline.work_directory / "saved"
    save_label = f"{mode}: save, {scenario.name}"
    restore_label = f"{mode}: restore, {scenario.name}"
    launch_semaphore = trio.Semaphore(HOST_CORE_COUNT)
    pending_count = FORK_COUNT
    all_started = trio.Event()

    async def run_child_guest(namespace: NetworkNamespace) -> None:
        nonlocal pending_count
        await launch_semaphore.acquire()
        async with baseline.launch_guest(namespace, mode, snapshot_path):
            launch_semaphore.release()
            pending_count -= 1
            if not pending_count:
                all_started.set()
            await trio.sleep_forever()

    async with AsyncExitStack() as stack:
        parent_namespace, *child_namespaces = [
            await stack.enter_async_context(open_namespace()) for _ in range(FORK_COUNT + 1)
        ]
        async with baseline.launch_guest(parent_namespace, mode, template_path) as guest:
            await run_shell_script(guest.channel, scenario.command)
            await trio.sleep(IDLE_DELAY_SECONDS)
            with timings.time_operation(save_label):
                await guest.save_snapshot(snapshot_path)
        await trio.sleep(IDLE_DELAY_SECONDS)
        with timings.time_operation(restore_label):
            guest = await stack.enter_async_context(
                baseline.launch_guest(parent_namespace, mode, snapshot_path)
            )
        total_ms = timings.samples_ms[save_label][-1] + timings.samples_ms[restore_label][-1]
        timings.samples_ms[f"{mode}: save and 1 restore, {scenario.name}"].append(total_ms)
        _remove_snapshot_files(snapshot_path)
        await trio.sleep(IDLE_DELAY_SECONDS)
        async with open_background_group() as nursery:
            with timings.time_operation(f"{mode}: save and {FORK_COUNT} restores, {scenario.name}"):
                await guest.save_snapshot(snapshot_path)
                for namespace in child_namespaces:
                    nursery.start_soon(run_child_guest, namespace)
                await all_started.wait()
    _remove_snapshot_files(snapshot_path)


def _read_children_cpu_seconds() -> float:
    process_times = os.times()
    return process_times.children_user + process_times.children_system


async def measure_throughput(baseline: BaselineVmm, launch_count: int) -> dict[str, float]:
    """Return the sustained rate of launches in `floor` mode, and the VMM's CPU time for each."""
    remaining_launches = iter(range(launch_count))

    async def run_launch_loop() -> None:
        async with open_namespace() as namespace:
            for _ in remaining_launches:
                async with baseline.launch_guest(namespace, "floor"):
                    pass

    start_time = time.perf_counter()
    start_cpu_seconds = _read_children_cpu_seconds()
    async with open_task_group() as nursery:
        for _ in range(2 * HOST_CORE_COUNT):
            nursery.start_soon(run_launch_loop)
    elapsed_seconds = time.perf_counter() - start_time
    cpu_seconds = _read_children_cpu_seconds() - start_cpu_seconds
    return {
        LAUNCH_RATE_METRIC: launch_count / elapsed_seconds,
        LAUNCH_CPU_METRIC: 1000 * cpu_seconds / launch_count,
    }
