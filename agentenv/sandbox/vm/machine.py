"""One running virtual machine: preparing its guest, and capturing it into snapshots."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial

import trio
from attrs import evolve, frozen

from agentenv import telemetry
from agentenv.concurrency import ActivityCounter
from agentenv.errors import (
    DisconnectedError,
    GuestTimeoutError,
    StorageError,
    UnresumableSnapshotError,
    VmmError,
)
from agentenv.guest import protocol
from agentenv.network.gateway import Gateway, TcpConnectionKey
from agentenv.sandbox.vm.capture import MemoryCapturer, translate_save_errors
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.sandbox.vm.failure import (
    FailureReason,
    SandboxFailure,
    find_corruption,
    find_exit_cause,
)
from agentenv.sandbox.vm.guest_channel import GuestChannel, GuestError
from agentenv.sandbox.vm.memory_plan import MemoryLoadPlan
from agentenv.storage.block.disk import WritableDisk
from agentenv.storage.block.export import DeviceExport
from agentenv.storage.formats.manifest import MIB, HardwareProfile, SavedMemory, Snapshot, VmSize
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory.snapshotter import MemorySnapshotter
from agentenv.vmm.interface import VmmInstance

log = logging.getLogger(__name__)

BOOT_TIMEOUT_SECONDS = 120
REPLY_TIMEOUT_SECONDS = 30
FREEZE_TIMEOUT_SECONDS = 3
_SYNC_START_TIMEOUT_SECONDS = 1
_CLOCK_TOLERANCE_SECONDS = 0.25
_MAX_PREPARE_ATTEMPTS = 4
_WARM_UP_ITERATION_COUNT = 30

_AsyncCallback = Callable[[], Awaitable[None]]


@frozen
class PrespawnedVmm:
    """A VMM process that has not loaded a snapshot yet. Its disk is a placeholder device."""

    instance: VmmInstance
    hardware: HardwareProfile
    disk_export: DeviceExport
    gateway: Gateway

    async def wait_for_exit(self) -> None:
        """Wait until the VMM process has exited."""
        await self.instance.console.closed.wait()


class Vm:
    """A running VM, with its disk, its network gateway and its guest channel. See `load_vm`."""

    def __init__(
        self,
        origin_snapshot: Snapshot,
        memory_plan: MemoryLoadPlan,
        prespawned_vmm: PrespawnedVmm,
        disk: WritableDisk,
        channel: GuestChannel,
        store: LayerStore,
        references: LayerReferences,
        wait_for_remote_reads: _AsyncCallback,
        nursery: trio.Nursery,
    ) -> None:
        """`wait_for_remote_reads` awaits pending reads, and raises if an outage blocks them."""
        self.origin_snapshot = origin_snapshot
        self.disk = disk
        self.channel = channel
        self.instance = prespawned_vmm.instance
        self.disk_export = prespawned_vmm.disk_export
        self.gateway = prespawned_vmm.gateway
        self.size = (
            origin_snapshot.vm_size if origin_snapshot.memory else origin_snapshot.machine.max_size
        )
        self._hardware = prespawned_vmm.hardware
        self._store = store
        self._mapped_stack = memory_plan.mapped_stack
        self._wait_for_remote_reads = wait_for_remote_reads
        self._nursery = nursery
        self._pending_resumes = ActivityCounter()
        """The resumes that are waiting in the background for blocked disk I/O."""
        snapshotter = MemorySnapshotter(
            self.instance.ram, memory_plan.mapped_stack, memory_plan.parent_stack
        )
        self._memory_capturer = MemoryCapturer(snapshotter, store, references)
        self._environment: dict[str, str] = {}
        self._tcp_connections: tuple[TcpConnectionKey, ...] = ()
        """The guest's outbound TCP connections at the last stop."""
        self._was_frozen = True
        """Whether the guest confirmed the freeze before the last stop."""
        self._is_prebooted = (
            origin_snapshot.memory.is_prebooted
            if origin_snapshot.memory
            else origin_snapshot.machine.boot.protocol_version > 1
        )
        """Whether the guest has yet to mount its disk."""

    # Exit and failure.

    @property
    def is_alive(self) -> bool:
        """Whether the guest channel is still open."""
        return not self.channel.closed.is_set()

    async def wait_for_exit(self) -> None:
        """Wait until the guest channel is closed, after which the VM is unusable."""
        await self.channel.closed.wait()

    def kill(self, reason: DisconnectReason, message: str | None = None) -> None:
        """Kill the VMM. Calls to the guest fail with the error for `reason` and `message`."""
        self.channel.close(reason, message)
        self.instance.kill()

    async def read_console_tail(self) -> str:
        """Return the end of the console output, or the error of a corrupt memory layer."""
        corruption = find_corruption(self._mapped_stack)
        return corruption or await self.instance.console.read_tail()

    async def diagnose_failure(self) -> SandboxFailure:
        """Return why the channel has closed. Call it before `kill`, which ends a live VMM."""
        if failure := await find_exit_cause(self.instance, self._mapped_stack):
            return failure
        has_exited = self.instance.console.closed.is_set()
        reason = FailureReason.VMM_CRASHED if has_exited else FailureReason.GUEST_PROTOCOL_ERROR
        return SandboxFailure(reason, self.channel.close_message)

    # Preparing the guest.

    async def prepare_guest(self, environment: Mapping[str, str]) -> None:
        """Have the guest set its clock, random seed and `environment`. Workloads stay frozen.

        Raises:
            UnresumableSnapshotError: A guest that was restored from memory does not respond.
            VmmError: The VM exited, or a guest that is booting does not respond.
        """
        self._environment = dict(environment)
        has_memory = self.origin_snapshot.memory is not None
        timeout_seconds = REPLY_TIMEOUT_SECONDS if has_memory else BOOT_TIMEOUT_SECONDS
        try:
            with trio.fail_after(timeout_seconds), telemetry.measure_phase("first_answer"):
                # Retry after a slow reply, because the timestamp was stale when it arrived.
                for _ in range(_MAX_PREPARE_ATTEMPTS):
                    sent_at = trio.current_time()
                    await self.channel.send_control_frame(
                        protocol.FRAME_PREPARE, self._build_prepare_payload()
                    )
                    if trio.current_time() - sent_at < _CLOCK_TOLERANCE_SECONDS:
                        break
        except DisconnectedError:
            console_tail = await self.read_console_tail()
            raise VmmError(f"the VM exited during startup: {console_tail}") from None
        except trio.TooSlowError:
            message = f"the guest did not respond within {timeout_seconds} s"
            console_tail = await self.read_console_tail()
            if has_memory:
                log.warning("%s; its console output ends with:\n%s", message, console_tail)
                raise UnresumableSnapshotError(f"{message}; resume it without its memory") from None
            raise VmmError(f"{message}: {console_tail}") from None

    def _build_prepare_payload(self) -> bytes:
        return protocol.encode_prepare_payload(
            time.time_ns(), secrets.token_bytes(32), self._environment
        )

    async def warm_up_guest_agent(self) -> None:
        """Repeat the guest's capture and launch steps, so that Python specializes their bytecode.

        Every VM that is launched from a later snapshot inherits the specialized bytecode.
        """
        for _ in range(_WARM_UP_ITERATION_COUNT):
            await self.sync_running_guest()  # A prebooted guest syncs its read-only tools drive.
            await self.channel.freeze_guest(sync=False)
            self.channel.thaw_guest()
            await self.prepare_guest(self._environment)

    async def mount_and_resize(self, size: VmSize) -> None:
        """Have the thawed guest mount its volumes if it is prebooted, and resize to `size`."""
        with trio.move_on_after(BOOT_TIMEOUT_SECONDS) as timeout_scope:
            if self._is_prebooted:
                mounts = [
                    protocol.VolumeMount(
                        offset,
                        drive.size_mb * MIB,
                        drive.mount_path,
                        drive.read_only,
                        drive.sub_path,
                    )
                    for offset, drive in self.origin_snapshot.machine.volumes
                ]
                await self.channel.send_request(protocol.MountVolumes(mounts), protocol.Done)
            if size != self.size:
                request = protocol.SetResourceLimits(size.cpus, size.memory_mb)
                await self.channel.send_request(request, protocol.Done)
        if timeout_scope.cancelled_caught:
            raise GuestTimeoutError(
                f"the guest did not mount its disk and resize within {BOOT_TIMEOUT_SECONDS} s"
            )
        self._is_prebooted = False
        self.size = size

    # Syncing the guest's file systems.

    async def sync_running_guest(self) -> bool:
        """Have the guest write its dirty file data to disk, while its workloads keep running.

        A crash recovers only the disk, so data that a capture kept only in memory would be lost
        once the VM has run again. Returns False if the guest times out, fails, or is too old to
        support the request.
        """
        mount_paths = [
            drive.mount_path
            for _, drive in self.origin_snapshot.machine.volumes
            if not drive.read_only
        ]
        with self.disk_export.fail_if_blocked(), telemetry.measure_phase("sync_guest"):
            await self._pending_resumes.wait_until_idle()
            with (
                trio.move_on_after(_SYNC_START_TIMEOUT_SECONDS) as timeout_scope,
                suppress(GuestError),
                self.channel.open_call(protocol.SyncFileSystems(mount_paths)) as call,
            ):
                await call.receive_frame(is_rate_limited=False)  # The sync has started.
                timeout_scope.relative_deadline = REPLY_TIMEOUT_SECONDS
                await call.receive_reply(protocol.Done)
                return True
        return False

    async def sync_frozen_guest(self) -> None:
        """Freeze the guest's workloads and sync. The caller must thaw them, even on failure."""
        with self.disk_export.fail_if_blocked(), trio.move_on_after(REPLY_TIMEOUT_SECONDS):
            await self._pending_resumes.wait_until_idle()
            await self.channel.freeze_guest(sync=True)
            return
        raise GuestTimeoutError(f"the guest did not sync its disk within {REPLY_TIMEOUT_SECONDS} s")

    async def _sync_after_capture(self) -> None:
        """Sync a guest whose sync before the capture failed."""
        if not self._was_frozen:
            # The guest is unresponsive, so do not wait. It syncs when it reads the notification.
            self.channel.send_notification(protocol.FRAME_FREEZE, protocol.FREEZE_SYNC_PAYLOAD)
            self.channel.thaw_guest()
            return
        try:
            await self.sync_frozen_guest()
        finally:
            self.channel.thaw_guest()

    # Capturing snapshots.

    async def capture_snapshot(
        self, references: LayerReferences, *, include_memory: bool, durable: bool
    ) -> Snapshot:
        """Return a snapshot, and add its layers to `references`. The VM continues to run.

        The VM is stopped only while a small number of dirty pages is copied. A large number is
        first written by pre-copy, while the VM runs. Without write tracking, the VM is stopped for
        the whole copy. With `durable`, the layers are synced before this returns.
        """
        is_synced = await self.sync_running_guest()
        if include_memory and (pages := await self._memory_capturer.find_precopy_pages()):
            # Write tracking misses DMA transfers in flight, so stop the VM to complete them.
            async with AsyncExitStack() as resume_stack:
                await self._freeze_guest_and_stop_vm(resume_stack, sync=False)
            await self._memory_capturer.write_precopy_layer(pages)
        # The caller may be cancelled and close `references` while the capture is in progress.
        with self._store.reference_layers() as capture_references:
            async with AsyncExitStack() as resume_stack:
                snapshot = await self._save_snapshot(
                    capture_references,
                    stop_vm=partial(
                        self._freeze_guest_and_stop_vm, resume_stack, sync=not include_memory
                    ),
                    on_state_read=resume_stack.aclose,
                    include_memory=include_memory,
                    durable=durable,
                )
            references.add(snapshot.layers)
        if include_memory and not is_synced:
            await self._sync_after_capture()
        return _copy_with_sync_flag(snapshot, is_synced=is_synced)

    @asynccontextmanager
    async def stop_and_capture(
        self,
        references: LayerReferences,
        *,
        include_memory: bool,
        sync: bool,
        require_healthy_guest: bool,
    ) -> AsyncIterator[Snapshot]:
        """Yield a durable snapshot, and add its layers to `references`.

        The VM stays stopped during the block, and resumes afterward unless it has been killed.
        With `sync`, the guest syncs its file systems after its workloads are frozen. With `sync`
        or `require_healthy_guest`, an unresponsive guest causes `GuestTimeoutError`.
        """
        is_synced = sync or self._is_prebooted or await self.sync_running_guest()
        async with AsyncExitStack() as resume_stack:
            stop_vm = partial(
                self._freeze_guest_and_stop_vm,
                resume_stack,
                sync=sync,
                require_healthy_guest=require_healthy_guest,
            )
            snapshot = await self._save_snapshot(
                references,
                stop_vm=stop_vm,
                on_state_read=trio.lowlevel.checkpoint,
                include_memory=include_memory,
                durable=True,
            )
            yield _copy_with_sync_flag(snapshot, is_synced=is_synced)

    async def save_disk_after_failure(self, references: LayerReferences) -> Snapshot:
        """Return a durable, disk-only snapshot of a VM that has been killed."""
        snapshot = await self._seal_disk(references)
        await self._store.sync_layers(snapshot.layers)
        return snapshot

    async def _save_snapshot(
        self,
        references: LayerReferences,
        *,
        stop_vm: _AsyncCallback,
        on_state_read: _AsyncCallback,
        include_memory: bool,
        durable: bool,
    ) -> Snapshot:
        """Stop the VM and save it. `on_state_read` is called as soon as the VM may run again."""
        if include_memory:
            async with self._memory_capturer.open_capture(references, durable=durable) as capture:
                await stop_vm()
                capture.vm_stopped.put(True)
                snapshot = await self._save_disk(references)
                tcp_connections = self._tcp_connections
                is_prebooted = self._is_prebooted
                with telemetry.measure_phase("save_devices"):
                    device_state = await self.instance.read_device_state()
                await capture.memory_read.wait()
                await on_state_read()
                # Sync the disk layers while the capture's thread writes the memory layer.
                await self._store.sync_layers(snapshot.layers if durable else ())
            memory = SavedMemory(
                hardware=self._hardware,
                device_state=device_state,
                layers=capture.stack_future.result().layer_names,
                tcp_connections=tcp_connections,
                is_prebooted=is_prebooted,
                was_frozen=self._was_frozen,
            )
            snapshot = evolve(snapshot, memory=memory)
        else:
            await stop_vm()
            snapshot = await self._save_disk(references)
            await on_state_read()
        await self._store.sync_layers(snapshot.layers if durable else ())
        return snapshot

    async def _save_disk(self, references: LayerReferences) -> Snapshot:
        if self.disk_export.has_lost_writes:
            cause = self.disk_export.last_error_message
            raise StorageError(f"could not save the sandbox: a write to its disk failed: {cause}")
        return await self._seal_disk(references)

    async def _seal_disk(self, references: LayerReferences) -> Snapshot:
        with translate_save_errors():
            disk_layers = await self.disk.seal()
        snapshot = evolve(self.origin_snapshot, disk_layers=disk_layers, memory=None)
        snapshot = snapshot.with_size(self.size)
        references.add(snapshot.layers)
        return snapshot

    # Stopping and resuming the CPUs.

    async def _freeze_guest_and_stop_vm(
        self, resume_stack: AsyncExitStack, *, sync: bool, require_healthy_guest: bool = False
    ) -> None:
        """Freeze the guest's workloads, and stop the VM's CPUs.

        Unless the VM is killed, closing `resume_stack` resumes it, even if this call failed.
        With `sync`, the guest first writes its caches to disk.

        Raises:
            GuestTimeoutError: The guest does not respond, and `sync` or `require_healthy_guest`
                is set. Without either, an unresponsive guest is stopped anyway.
            StorageError: The disk's I/O is blocked, which prevents the VMM from stopping.
        """
        is_frozen = False
        is_stopped = False

        async def resume_vm() -> None:
            if is_stopped and self.is_alive:
                await self._resume_instance(was_frozen=is_frozen)
            # The guest's clock stopped with its CPUs, so send the time. An unresponsive guest gets
            # none, because the timestamp would be stale by the time that the guest read it.
            prepare_payload = self._build_prepare_payload() if is_frozen else None
            self.channel.thaw_guest(prepare_payload, was_frozen=is_frozen)

        async def resume_when_unblocked(pending_resume: ExitStack) -> None:
            # `_resume_instance` kills the VM before it raises `VmmError`.
            with pending_resume, suppress(VmmError):
                while True:
                    await self.disk_export.wait_until_unblocked()
                    with suppress(StorageError):
                        await resume_vm()
                        return

        async def resume_or_defer() -> None:
            try:
                await resume_vm()
            except StorageError:  # The VMM is blocked on its disk, and the caller must not wait.
                pending_resume = ExitStack()
                pending_resume.enter_context(self._pending_resumes.track_activity())
                self._nursery.start_soon(resume_when_unblocked, pending_resume)

        freeze_timeout_seconds = REPLY_TIMEOUT_SECONDS if sync else FREEZE_TIMEOUT_SECONDS
        with self.disk_export.fail_if_blocked():
            await self._pending_resumes.wait_until_idle()
            # Flush before the freeze, so that the frozen guest does not wait for these writes.
            if self.disk.has_unflushed_writes:
                await self._wait_for_remote_reads()
                with translate_save_errors():
                    await self.disk.run_deferred_flush()
            resume_stack.push_async_callback(resume_or_defer)
            with trio.move_on_after(freeze_timeout_seconds), telemetry.measure_phase("freeze"):
                await self.channel.freeze_guest(sync=sync)
                is_frozen = True
            await self._wait_for_remote_reads()
            if not is_frozen and (sync or require_healthy_guest):
                raise GuestTimeoutError(
                    f"the guest did not respond within {freeze_timeout_seconds} s, "
                    "so it was left running"
                )
            with telemetry.measure_phase("stop"):
                is_stopped = True
                self._was_frozen = is_frozen
                self._tcp_connections = self.gateway.tcp_connections
                is_quiescent = await self.instance.quiesce()
                with self.disk.defer_flushes() if is_quiescent else nullcontext():
                    await self.instance.stop()

    async def _resume_instance(self, *, was_frozen: bool) -> None:
        try:
            with self.disk_export.fail_if_blocked():
                connect = await self.instance.resume()
            if connect:
                self.channel.reconnect(connect, was_frozen=was_frozen)
        except VmmError, trio.Cancelled:
            self.kill(DisconnectReason.VM_FAILED, "its virtual machine could not be resumed")
            raise


def _copy_with_sync_flag(snapshot: Snapshot, *, is_synced: bool) -> Snapshot:
    """Return `snapshot` with `memory.is_synced` set, if it has memory."""
    return evolve(snapshot, memory=snapshot.memory and evolve(snapshot.memory, is_synced=is_synced))
