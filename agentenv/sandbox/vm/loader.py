"""Loading a snapshot into a prespawned VMM, which produces a running `Vm`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from agentenv import telemetry
from agentenv.concurrency import open_background_group, run_concurrently, run_in_thread
from agentenv.errors import StorageError
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.sandbox.vm.failure import find_exit_cause
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.sandbox.vm.machine import PrespawnedVmm, Vm
from agentenv.sandbox.vm.memory_plan import MemoryLoadPlan
from agentenv.storage.block.disk import WritableDisk
from agentenv.storage.formats.manifest import Snapshot
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory import guest_ram
from agentenv.vmm.interface import GuestConnector, LaunchSource, VmmInstance


@asynccontextmanager
async def load_vm(
    snapshot: Snapshot,
    memory_plan: MemoryLoadPlan,
    source: LaunchSource,
    prespawned_vmm: PrespawnedVmm,
    store: LayerStore,
    wait_for_remote_reads: Callable[[], Awaitable[None]],
) -> AsyncIterator[Vm]:
    """Yield a VM that runs `snapshot` in `prespawned_vmm`. On exit, kill it and close its disk.

    The caller must still call `Vm.prepare_guest` and thaw the guest.
    """
    instance = prespawned_vmm.instance
    device_state = snapshot.memory.device_state if snapshot.memory else None
    disk_stack = store.get_disk_stack(snapshot)

    async def describe_exit() -> str:
        failure = await find_exit_cause(instance, memory_plan.mapped_stack)
        return failure.message if failure else DisconnectReason.VM_FAILED.value

    async def close_channel_on_exit(channel: GuestChannel) -> None:
        await prespawned_vmm.wait_for_exit()
        channel.close(DisconnectReason.VM_FAILED, await describe_exit())

    with store.reference_layers(snapshot.layers) as references:
        disk = WritableDisk(store, disk_stack, references)
        prespawned_vmm.disk_export.device = disk
        try:
            await _load_layers(instance, disk_stack, memory_plan)
            connect = await _start_instance(instance, source, device_state, memory_plan)
            async with open_background_group() as nursery:
                channel = GuestChannel(connect, nursery, describe_exit)
                vm = Vm(
                    snapshot,
                    memory_plan,
                    prespawned_vmm,
                    disk,
                    channel,
                    store,
                    references,
                    wait_for_remote_reads,
                    nursery,
                )
                nursery.start_soon(close_channel_on_exit, channel)
                try:
                    yield vm
                finally:
                    vm.kill(DisconnectReason.KILLED)
        finally:
            with trio.CancelScope(shield=True):
                instance.kill()
                await disk.aclose()


async def _load_layers(
    instance: VmmInstance, disk_stack: LayerStack, memory_plan: MemoryLoadPlan
) -> None:
    """Build the index of `disk_stack`, and copy the plan's patch layers into guest RAM."""
    try:
        with telemetry.measure_phase("load_memory"):
            # A corrupt index must fail the launch, instead of causing I/O errors in the guest.
            if not disk_stack.is_indexed:
                await run_in_thread(lambda: disk_stack.extents)
            if memory_plan.patch_layers:
                await run_in_thread(
                    guest_ram.copy_layers_into_ram, instance.ram, memory_plan.patch_layers
                )
    except OSError as error:
        raise StorageError(f"could not load the snapshot: {error.strerror}") from None


async def _start_instance(
    instance: VmmInstance,
    source: LaunchSource,
    device_state: bytes | None,
    memory_plan: MemoryLoadPlan,
) -> GuestConnector:
    """Start the VMM, and concurrently verify the checksums of the small top memory layers.

    The guest may run before the verification ends, because its workloads are still frozen.
    """
    unverified_layers = memory_plan.patch_layers or (
        set(memory_plan.mapped_stack.layers) - set(memory_plan.parent_stack.layers)
    )
    async with run_concurrently(
        partial(run_in_thread, layer.verify_checksums) for layer in unverified_layers
    ):
        with telemetry.measure_phase("load_devices"):
            return await instance.start(source, device_state)
