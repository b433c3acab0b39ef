"""Launching a snapshot from the fastest source: a ready VM, a prespawned VMM, or a new VMM."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial

import trio

from agentenv.errors import (
    InvalidArgumentError,
    ServiceUnavailableError,
    StorageError,
    UnresumableSnapshotError,
    VmmError,
)
from agentenv.guest import protocol
from agentenv.network.policy import DENY_ALL_POLICY, EgressPolicy
from agentenv.sandbox.hooks import LifecycleHooks
from agentenv.sandbox.record import SandboxRecord
from agentenv.sandbox.vm.factory import VmFactory
from agentenv.sandbox.vm.guest_commands import warm_up_shell
from agentenv.sandbox.vm.launch_limiter import LaunchLimiter
from agentenv.sandbox.vm.machine import REPLY_TIMEOUT_SECONDS, Vm
from agentenv.sandbox.vm.pool import ForegroundActivity, ResourcePool
from agentenv.sandbox.vm.pool_manager import PoolManager
from agentenv.storage.formats.manifest import MachineSpec, Snapshot, VmSize
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore
from agentenv.vmm.compatibility import find_hardware_mismatch


async def _warm_up_vm(vm: Vm) -> None:
    """Run a command, a sync and a freeze, each of which is many times slower the first time.

    This thaws the guest before it has a sandbox's identity, so the template must have no processes.
    """

    async def sync_and_freeze_guest(_pid: int) -> None:
        await vm.sync_running_guest()
        try:
            await vm.channel.freeze_guest(sync=False)
        finally:
            vm.channel.thaw_guest()

    vm.channel.thaw_guest()
    with trio.fail_after(REPLY_TIMEOUT_SECONDS):
        await warm_up_shell(vm.channel, vm.origin_snapshot.defaults.user, sync_and_freeze_guest)
        await vm.channel.send_control_frame(protocol.FRAME_FREEZE, b"")


class Launcher:
    """Turns snapshots into running VMs, for sandboxes and for template builds."""

    def __init__(
        self,
        vm_factory: VmFactory,
        ready_pools: PoolManager[Vm],
        foreground_activity: ForegroundActivity,
        hooks: LifecycleHooks,
        store: LayerStore,
    ) -> None:
        self.hardware = vm_factory.hardware
        self._vm_factory = vm_factory
        self._ready_pools = ready_pools
        self._foreground_activity = foreground_activity
        self._hooks = hooks
        self._store = store
        # Launches are CPU-bound, so more concurrency would only make each of them slower.
        self._launch_limiter = LaunchLimiter(2 * len(os.sched_getaffinity(0)))

    def pin_pools(self, snapshot: Snapshot) -> None:
        """Permanently pool ready VMs of `snapshot`, and VMMs for it and its descendants."""
        self._vm_factory.pin_vmm_pool(snapshot)
        self._ready_pools.pin_pool(snapshot, self._create_ready_pool(snapshot))

    @asynccontextmanager
    async def launch_vm(
        self,
        snapshot: Snapshot,
        environment: Mapping[str, str],
        egress_policy: EgressPolicy = DENY_ALL_POLICY,
        size: VmSize | None = None,
        sandbox_record: SandboxRecord | None = None,
    ) -> AsyncIterator[Vm]:
        """Yield a running VM of `snapshot`, and kill it on exit.

        The guest has set its clock, reseeded its random number generator and applied `environment`.
        `size` defaults to that of the snapshot. `sandbox_record` is None for a build's VM, which
        triggers no lifecycle hooks.
        """
        self.check_compatibility(snapshot)
        memory = snapshot.memory
        async with AsyncExitStack() as exit_stack:
            exit_stack.enter_context(self._store.reference_layers(snapshot.layers))
            await self._store.remote_sources.prefetch_layers(snapshot.layers)
            await self._vm_factory.wait_for_remote_reads(snapshot)
            with (
                self._foreground_activity.track_activity(),
                self._translate_outage_errors(snapshot),
            ):
                pool = self._find_ready_pool(snapshot)
                has_ready_vm = pool is not None and len(pool) > 0
                needs_permit = memory is not None and not has_ready_vm
                async with self._launch_limiter.acquire_permit() if needs_permit else nullcontext():
                    start_vm = partial(self._vm_factory.start_vm, snapshot)
                    vm_context = start_vm() if pool is None else pool.acquire_item(start_vm)
                    vm = await exit_stack.enter_async_context(vm_context)
                    await vm.prepare_guest(environment)
            # A build has no deadline, so a blocked build would occupy its disk space indefinitely.
            vm.disk_export.retries_resource_errors = sandbox_record is not None
            if sandbox_record:
                vm.disk_export.sandbox_id = sandbox_record.id
                await exit_stack.enter_async_context(
                    self._hooks.notify_start_and_stop(sandbox_record, vm)
                )
            vm.gateway.apply_policy(egress_policy)
            await vm.gateway.reset_connections(memory.tcp_connections if memory else ())
            if sandbox_record and memory and memory.may_have_unsynced_writes:
                # Crash recovery restores only the disk, so the writes must not stay in memory.
                await vm.sync_frozen_guest()
            vm.channel.thaw_guest(was_frozen=not memory or memory.was_frozen)
            await vm.mount_and_resize(size or snapshot.vm_size)
            yield vm

    async def create_prebooted_snapshot(
        self, machine_spec: MachineSpec, references: LayerReferences
    ) -> Snapshot:
        """Boot a kernel and capture its memory, with which any disk can launch without a boot.

        The snapshot's layers are added to `references`.
        """
        async with self._vm_factory.start_vm(Snapshot(machine_spec, ())) as vm:
            await vm.prepare_guest({})
            await vm.warm_up_guest_agent()
            async with vm.stop_and_capture(
                references, include_memory=True, sync=False, require_healthy_guest=True
            ) as snapshot:
                return snapshot

    def check_compatibility(self, snapshot: Snapshot) -> None:
        """Raise `InvalidArgumentError` if this node cannot launch `snapshot`."""
        protocol_version = snapshot.machine.boot.protocol_version
        if protocol_version > protocol.VERSION:
            raise InvalidArgumentError(
                f"the snapshot's guest protocol version {protocol_version} needs a newer agentenv; "
                "upgrade this node"
            )
        if snapshot.memory and (
            mismatch := find_hardware_mismatch(snapshot.memory.hardware, self.hardware)
        ):
            raise InvalidArgumentError(
                f"the snapshot's memory is incompatible with this host: {mismatch}"
            )

    def _find_ready_pool(self, snapshot: Snapshot) -> ResourcePool[Vm] | None:
        # Only built templates are pooled: the timers in a user's snapshot would run in the pool.
        if snapshot.memory and snapshot.memory.is_template:
            return self._ready_pools.find_or_create_pool(
                snapshot, partial(self._create_ready_pool, snapshot), snapshot.layers
            )
        return None

    def _create_ready_pool(self, snapshot: Snapshot) -> ResourcePool[Vm]:
        warm_up_vm = None if snapshot.defaults.start_command else _warm_up_vm
        return ResourcePool(
            partial(self._start_ready_vm, snapshot), self._foreground_activity, warm_up_vm
        )

    @asynccontextmanager
    async def _start_ready_vm(self, snapshot: Snapshot) -> AsyncIterator[Vm]:
        async with self._vm_factory.start_vm(snapshot) as vm:
            await vm.prepare_guest({})  # The first call is slow, so make it before the launch.
            yield vm

    @contextmanager
    def _translate_outage_errors(self, snapshot: Snapshot) -> Iterator[None]:
        """Report a failure during a shared store outage as `ServiceUnavailableError`.

        A guest that is blocked on the shared store is indistinguishable from one that has failed.
        """
        try:
            yield
        except VmmError, UnresumableSnapshotError, StorageError:
            if outage_reason := self._store.remote_sources.get_outage_reason(snapshot.layers):
                raise ServiceUnavailableError(
                    outage_reason, public_message="the snapshot's layers are unavailable"
                ) from None
            raise
