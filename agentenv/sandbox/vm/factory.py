"""Starting a VM from a snapshot, in a prespawned VMM if a pool has one."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import trio

from agentenv.linux.files import share_file_read_only
from agentenv.network.gateway import open_gateway
from agentenv.network.policy import HostEgressFilter
from agentenv.sandbox.vm.loader import load_vm
from agentenv.sandbox.vm.machine import PrespawnedVmm, Vm
from agentenv.sandbox.vm.memory_plan import MemoryLoadPlan
from agentenv.sandbox.vm.pool import ForegroundActivity, ResourcePool
from agentenv.sandbox.vm.pool_manager import PoolManager
from agentenv.storage.block.export import (
    BlockFrontEnd,
    DeviceExport,
    PlaceholderDevice,
    wait_for_reads,
)
from agentenv.storage.block.shared_exports import SharedExports
from agentenv.storage.formats.manifest import MIB, MachineSpec, Snapshot
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore
from agentenv.vmm.interface import KernelFiles, LaunchSource, Vmm, VmmSpec

_MEMORY_SHARING_VM_THRESHOLD = 8
"""The number of VMs of a template above which new VMs map all its memory layers, to share them."""


class VmmPoolKey(NamedTuple):
    """The parameters that are fixed when a VMM is spawned. VMMs with equal keys are equivalent."""

    machine_spec: MachineSpec
    mapped_stack: LayerStack | None
    """The memory that the VMM maps at spawn, or None if it maps memory when it loads a snapshot."""


class VmFactory:
    """Spawns VMMs with their disks and networks, and loads snapshots into them."""

    def __init__(
        self,
        vmm: Vmm,
        front_end: BlockFrontEnd,
        egress_filter: HostEgressFilter,
        store: LayerStore,
        vmm_pools: PoolManager[PrespawnedVmm],
        foreground_activity: ForegroundActivity,
        nursery: trio.Nursery,
    ) -> None:
        self.hardware = vmm.hardware
        self._vmm = vmm
        self._front_end = front_end
        self._egress_filter = egress_filter
        self._store = store
        self._vmm_pools = vmm_pools
        self._foreground_activity = foreground_activity
        self._vm_counts_by_snapshot = Counter[Snapshot]()
        self._shared_exports = SharedExports(store, nursery)

    def pin_vmm_pool(self, snapshot: Snapshot) -> None:
        """Permanently pool prespawned VMMs for `snapshot` and its descendants."""
        pool_key = self._build_pool_key(snapshot, self._plan_memory_load(snapshot))
        self._vmm_pools.pin_pool(pool_key, self._create_vmm_pool(pool_key))

    async def wait_for_remote_reads(self, snapshot: Snapshot, *disk_exports: DeviceExport) -> None:
        """If `snapshot` has remote layers, wait for the pending reads of their exports.

        It also waits for `disk_exports`. Raises `ServiceUnavailableError` if an outage of the
        shared store blocks a read.
        """
        layer_names = set(snapshot.layers)
        if self._store.remote_sources.find_remote_sources(layer_names):
            await wait_for_reads([*disk_exports, *self._shared_exports.find_exports(layer_names)])

    @asynccontextmanager
    async def start_vm(self, snapshot: Snapshot) -> AsyncIterator[Vm]:
        """Yield a VM of `snapshot` whose guest is not yet prepared or thawed. Kill it on exit."""
        memory_plan = self._plan_memory_load(snapshot)
        pool_key = self._build_pool_key(snapshot, memory_plan)
        pool = self._find_vmm_pool(snapshot, pool_key)
        spawn_vmm = partial(self._spawn_vmm, pool_key)
        async with (
            self._open_launch_source(snapshot.machine, memory_plan.mapped_stack) as source,
            spawn_vmm() if pool is None else pool.acquire_item(spawn_vmm) as prespawned_vmm,
            load_vm(
                snapshot,
                memory_plan,
                source,
                prespawned_vmm,
                self._store,
                partial(self.wait_for_remote_reads, snapshot, prespawned_vmm.disk_export),
            ) as vm,
        ):
            self._vm_counts_by_snapshot[snapshot] += 1
            try:
                yield vm
            finally:
                self._vm_counts_by_snapshot[snapshot] -= 1
                if not self._vm_counts_by_snapshot[snapshot]:
                    del self._vm_counts_by_snapshot[snapshot]

    def _plan_memory_load(self, snapshot: Snapshot) -> MemoryLoadPlan:
        should_map_small_layers = (
            bool(snapshot.memory and snapshot.memory.is_template)
            and self._vm_counts_by_snapshot[snapshot] > _MEMORY_SHARING_VM_THRESHOLD
        )
        return MemoryLoadPlan.from_snapshot(
            snapshot,
            self._store,
            can_patch=self._vmm.maps_memory_at_spawn,
            should_map_small_layers=should_map_small_layers,
        )

    def _build_pool_key(self, snapshot: Snapshot, memory_plan: MemoryLoadPlan) -> VmmPoolKey:
        machine_spec = snapshot.machine
        if machine_spec.boot.protocol_version > 1:  # The VMM does not depend on the disk's layout.
            machine_spec = MachineSpec(
                machine_spec.cpus, machine_spec.memory_mb, disk_mb=0, boot=machine_spec.boot
            )
        mapped_stack = memory_plan.mapped_stack if self._vmm.maps_memory_at_spawn else None
        return VmmPoolKey(machine_spec, mapped_stack)

    def _find_vmm_pool(
        self, snapshot: Snapshot, pool_key: VmmPoolKey
    ) -> ResourcePool[PrespawnedVmm] | None:
        machine_spec, mapped_stack = pool_key
        # A pooled VMM that maps a user's large snapshot would keep all of it in memory.
        is_poolable = (
            mapped_stack is None
            or len(mapped_stack.layers) == 1
            or (snapshot.memory and snapshot.memory.is_template)
        )
        if not is_poolable:
            return None
        layer_names = *machine_spec.boot.layers, *(mapped_stack.layer_names if mapped_stack else ())
        return self._vmm_pools.find_or_create_pool(
            pool_key, partial(self._create_vmm_pool, pool_key), layer_names
        )

    def _create_vmm_pool(self, pool_key: VmmPoolKey) -> ResourcePool[PrespawnedVmm]:
        return ResourcePool(partial(self._spawn_vmm, pool_key), self._foreground_activity)

    @asynccontextmanager
    async def _open_launch_source(
        self, machine_spec: MachineSpec, mapped_stack: LayerStack
    ) -> AsyncIterator[LaunchSource]:
        """Yield the memory file of `mapped_stack`, or the kernel files if it has no layers."""
        if mapped_stack.layers:
            async with self._shared_exports.open_shared_file(mapped_stack) as memory_file:
                yield memory_file
        else:
            layer_names = machine_spec.boot.kernel_layer, machine_spec.boot.initrd_layer
            with self._store.reference_layers(layer_names):
                for name in layer_names:
                    await self._store.checksum_worker.verify_layer(self._store.get_layer(name))
                kernel_file, initrd_file = (
                    share_file_read_only(self._store.get_layer(name).fd) for name in layer_names
                )
                yield KernelFiles(kernel_file, initrd_file)

    @asynccontextmanager
    async def _spawn_vmm(self, pool_key: VmmPoolKey) -> AsyncIterator[PrespawnedVmm]:
        machine_spec, mapped_stack = pool_key
        boot_spec = machine_spec.boot
        tools_stack = self._store.get_stack([boot_spec.tools_layer], boot_spec.tools_size_mb * MIB)
        # The VMM's dependencies are entered before it, so that they outlive it.
        async with (
            open_gateway(self._egress_filter) as gateway,
            self._shared_exports.open_shared_file(tools_stack) as tools_file,
            self._front_end(PlaceholderDevice(machine_spec.device_size)) as disk_export,
            self._open_launch_source(machine_spec, mapped_stack)
            if mapped_stack
            else nullcontext() as source,
            self._vmm.spawn(
                VmmSpec(
                    machine_spec, source, tools_file, disk_export.shared_file, gateway.namespace
                )
            ) as instance,
        ):
            yield PrespawnedVmm(instance, self.hardware, disk_export, gateway)
