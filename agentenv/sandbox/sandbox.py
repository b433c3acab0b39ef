"""One sandbox: its record, its VM, and the supervisor task that runs its operations in order."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import trio
from attrs import evolve, frozen

from agentenv import telemetry
from agentenv.concurrency import (
    ResourceTask,
    open_background_group,
    open_task_group,
    restart_on_failure,
)
from agentenv.errors import (
    AgentEnvError,
    ConflictError,
    DisconnectedError,
    ErrorCode,
    NotFoundError,
    RestartingError,
    VmmError,
)
from agentenv.network.policy import EgressPolicy
from agentenv.sandbox import resource_limits
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.event_log import EventLog
from agentenv.sandbox.launcher import Launcher
from agentenv.sandbox.operation_queue import OperationQueue, SandboxOperation
from agentenv.sandbox.ownership import SandboxOwnership
from agentenv.sandbox.record import SandboxRecord
from agentenv.sandbox.recovery import recover_snapshot
from agentenv.sandbox.state_machine import (
    OperationType,
    SandboxEvent,
    SandboxState,
    SandboxStatus,
    create_not_found_error,
    get_next_state,
)
from agentenv.sandbox.usage_sampler import UsageSampler
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.sandbox.vm.failure import FailureReason, SandboxFailure
from agentenv.sandbox.vm.machine import Vm
from agentenv.sandbox.vm.pool import ForegroundActivity
from agentenv.storage.database.records import PendingCommit, RecordTable
from agentenv.storage.formats.manifest import Snapshot, VmSize
from agentenv.storage.layers.compaction import LayerCompactor
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 10
_OFFER_PRESERVING_OPERATIONS = OperationType.OFFER, OperationType.MIGRATE, OperationType.SUSPEND
"""The operations that may run while the sandbox is offered. All others retract the offer first."""


@frozen
class SandboxServices:
    """The dependencies that all sandboxes of a node share."""

    launcher: Launcher
    admission: AdmissionController
    foreground_activity: ForegroundActivity
    store: LayerStore
    compactor: LayerCompactor
    sandbox_table: RecordTable[SandboxRecord]
    attach_prebooted_memory: Callable[[Snapshot, LayerReferences], Snapshot]
    """A function that adds compatible prebooted memory, if any exists, to a disk-only snapshot."""
    ownership: SandboxOwnership[Sandbox]


@frozen
class ResumeOptions:
    """The parameters of a resume. A size that is None keeps the snapshot's value."""

    timeout_seconds: float | None
    """The sandbox's timeout, counted from the resume. None keeps the current deadline."""
    restore_memory: bool = True
    cpu_count: int | None = None
    memory_mb: int | None = None


def _convert_to_client_pause(record: SandboxRecord) -> SandboxRecord:
    """Return `record` as if a client had paused it, so that its former deadline does not apply."""
    if not record.is_paused_by_failure:
        return record
    return evolve(record, is_paused_by_failure=False, end_at=datetime.now(UTC))


class Sandbox:
    """A sandbox and its lifecycle, whose transitions are listed in `state_machine`.

    The public coroutines submit operations to the task that runs `run_supervisor`, which executes
    them one at a time. They raise `NotFoundError` if the sandbox has been killed, `ConflictError`
    if its state does not allow the operation, and `RestartingError` if the node is stopping or the
    sandbox has migrated.
    """

    _nursery: trio.Nursery

    def __init__(
        self,
        record: SandboxRecord,
        services: SandboxServices,
        on_ended: Callable[[Sandbox], None],
        *,
        is_new: bool = False,
    ) -> None:
        """Unless `is_new` is set, `record` is the stored record of a paused or suspended sandbox.

        `on_ended` is called once, when the sandbox is killed or migrates to another node.
        """
        self.record = record
        self.event_log = EventLog()
        self.usage_sampler = UsageSampler(self.event_log)
        self.is_published = False
        """Whether the shared store has the sandbox's state, so that any node can resume it."""
        if is_new:
            self._state = SandboxState.CREATING
        elif record.suspended_timeout_seconds is None:
            self._state = SandboxState.PAUSED
        else:
            self._state = SandboxState.SUSPENDED
        self._services = services
        self._on_ended = on_ended
        self._operation_queue = OperationQueue()
        self._vm_task: ResourceTask[Vm] | None = None
        self._deadline = math.inf
        """The Trio time at which the timeout (if running) or the retention (if paused) expires."""
        self._supervisor_scope = trio.CancelScope()

    # State queries.

    @property
    def status(self) -> SandboxStatus:
        """The status that clients see."""
        return self._state.status

    @property
    def has_migrated(self) -> bool:
        """Whether another node has adopted the sandbox."""
        return self._state is SandboxState.MIGRATED

    @property
    def vm(self) -> Vm:
        """The current VM. Raises `DisconnectedError` if there is none or the node is stopping."""
        if self._state in (SandboxState.RUNNING_AT_SHUTDOWN, SandboxState.PAUSED_AT_SHUTDOWN):
            raise DisconnectReason.NODE_RESTARTING.create_error()
        if self._vm_task is None:
            raise self._create_paused_error()
        return self._vm_task.value

    @property
    def needs_auto_resume(self) -> bool:
        """Whether incoming traffic would trigger an auto-resume."""
        has_saved_memory = not self._vm_task and bool(self.record.snapshot.memory)
        is_resumable = self._state is SandboxState.PAUSING or has_saved_memory
        return is_resumable and self.record.settings.auto_resume_timeout_seconds is not None

    @property
    def _has_failed_vm(self) -> bool:
        return (
            self.status is SandboxStatus.RUNNING
            and self._vm_task is not None
            and not self._vm_task.value.is_alive
        )

    def _create_paused_error(self) -> DisconnectedError:
        failure = self.record.last_failure if self.record.is_paused_by_failure else None
        cause = f", because {failure.message}" if failure else ""
        if self.record.snapshot.memory:
            message = f"it is paused{cause}; connect resumes it"
        else:
            message = f"it is paused without its memory{cause}; connect boots it from its disk"
        return DisconnectedError(message, error_code=ErrorCode.SANDBOX_PAUSED)

    # Operations that clients request.

    async def connect(self, options: ResumeOptions) -> bool:
        """Resume the sandbox if it is paused, and return whether it was.

        `options.timeout_seconds` can extend the deadline, but never shortens it.
        """

        async def resume_or_extend() -> bool:
            timeout_seconds = options.timeout_seconds or 0
            if self.status is SandboxStatus.PAUSED:
                timeout_seconds = max(timeout_seconds, self._get_remaining_seconds_if_failed())
                await self._resume_vm(evolve(options, timeout_seconds=timeout_seconds))
                return True
            if timeout_seconds and trio.current_time() + timeout_seconds > self._deadline:
                self._reset_deadline(timeout_seconds)
            return False

        return await self._submit_operation(OperationType.CONNECT, resume_or_extend)

    async def resume(self, options: ResumeOptions, *, pauses_on_timeout: bool | None) -> None:
        """Resume a paused sandbox. If `pauses_on_timeout` is not None, it replaces that setting."""

        async def resume_with_settings() -> None:
            settings = self.record.settings
            if pauses_on_timeout is not None:
                settings = evolve(settings, pauses_on_timeout=pauses_on_timeout)
            await self._resume_vm(options, evolve(self.record, settings=settings))

        await self._submit_operation(OperationType.RESUME, resume_with_settings)

    async def ensure_running_vm(self) -> Vm:
        """Return the VM for authenticated traffic, after any auto-resume or recovery.

        Raises:
            DisconnectedError: The sandbox has ended, or is paused and cannot auto-resume.
        """

        async def auto_resume() -> None:
            timeout_seconds = self.record.settings.auto_resume_timeout_seconds
            if self.status is SandboxStatus.PAUSED:
                if not (timeout_seconds and self.record.snapshot.memory):
                    raise self._create_paused_error()
                await self._resume_vm(ResumeOptions(timeout_seconds))

        is_launching = self._state in (SandboxState.SUSPENDED, SandboxState.RECOVERING)
        if self.needs_auto_resume or is_launching or self._has_failed_vm:
            with suppress(NotFoundError):
                await self._submit_operation(OperationType.AUTO_RESUME, auto_resume)
        if self.status is SandboxStatus.ENDED:
            reason = DisconnectReason.MIGRATED if self.has_migrated else DisconnectReason.KILLED
            raise reason.create_error()
        self.vm.channel.raise_if_closed()
        return self.vm

    async def wait_for_recovery(self) -> None:
        """If the VM has just failed, wait until `status` and `record` reflect the outcome."""
        if self._has_failed_vm or self._state is SandboxState.RECOVERING:
            with suppress(RestartingError):
                await self._submit_operation(OperationType.INSPECT, trio.lowlevel.checkpoint)

    async def pause(self, *, include_memory: bool, require_healthy_guest: bool = False) -> None:
        """Save the sandbox durably and stop its VM. On failure, the sandbox continues to run.

        Raises:
            ConflictError: The sandbox is already paused. If a VM failure paused it, the call still
                removes the deadline that the sandbox had while running.
        """

        async def remove_deadline() -> None:
            if self.status is SandboxStatus.PAUSED:
                await self._commit_record(_convert_to_client_pause(self.record))
                self._set_retention_deadline()

        pause_vm = partial(
            self._pause_vm,
            include_memory=include_memory,
            require_healthy_guest=require_healthy_guest,
        )
        try:
            with telemetry.measure_operation("pause"):
                await self._submit_operation(OperationType.PAUSE, pause_vm)
        except ConflictError:
            if self.record.is_paused_by_failure:
                await self._submit_operation(OperationType.SET_RETENTION, remove_deadline)
            raise

    async def capture_snapshot(
        self, references: LayerReferences, *, include_memory: bool, durable: bool
    ) -> Snapshot:
        """Return a snapshot, and add its layers to `references`. The sandbox continues to run."""

        async def capture_vm() -> Snapshot:
            vm = self.vm
            try:
                return await vm.capture_snapshot(
                    references, include_memory=include_memory, durable=durable
                )
            finally:
                self._nursery.start_soon(self._flush_disk, vm)

        return await self._submit_operation(OperationType.CAPTURE, capture_vm)

    async def roll_back(self, snapshot: Snapshot) -> None:
        """Replace the sandbox's state with `snapshot`. If the launch fails, nothing changes."""

        async def restore_snapshot() -> None:
            if self.status is SandboxStatus.RUNNING:
                await self._launch_vm(self.record, snapshot, snapshot.vm_size, timeout_seconds=None)
            else:
                self._services.launcher.check_compatibility(snapshot)
                await self._commit_record(evolve(self.record, snapshot=snapshot, journal_name=None))
            self._log_event("rolled back")

        with telemetry.measure_operation("rollback"):
            # The operation may outlive its caller, and the snapshot may be deleted in that time.
            references = self._services.store.reference_layers(snapshot.layers)
            await self._submit_operation(OperationType.ROLL_BACK, restore_snapshot, references)

    async def set_network_policy(self, egress: EgressPolicy, allows_internet: bool | None) -> None:
        """Store a new egress policy, and apply it to the running VM."""

        async def update_policy() -> None:
            settings = evolve(self.record.settings, egress=egress, allows_internet=allows_internet)
            settings.validate()
            await self._commit_record(evolve(self.record, settings=settings))
            self.vm.gateway.apply_policy(self.record.settings.effective_egress_policy)
            self._log_event("the network policy was replaced")

        await self._submit_operation(OperationType.SET_NETWORK, update_policy)

    async def set_retention(self, retention_seconds: int | None) -> None:
        """Set how long the sandbox may stay paused before it is deleted. None means no limit."""

        async def update_retention() -> None:
            settings = evolve(self.record.settings, retention_seconds=retention_seconds)
            record = evolve(self.record, settings=settings, retention_changed_at=datetime.now(UTC))
            await self._commit_record(_convert_to_client_pause(record))
            if self.status is SandboxStatus.PAUSED:
                self._set_retention_deadline()

        await self._submit_operation(OperationType.SET_RETENTION, update_retention)

    async def set_timeout(self, timeout_seconds: int) -> None:
        """Set the deadline to `timeout_seconds` from now. Raises `NotFoundError` if paused."""

        async def update_deadline() -> None:
            self._reset_deadline(timeout_seconds)

        await self._submit_operation(OperationType.SET_TIMEOUT, update_deadline)

    def kill(self) -> PendingCommit | None:
        """End the sandbox immediately, and cancel the operation in progress.

        Returns the commit that deletes the record, or None if the sandbox had already ended.
        """
        return self._terminate(SandboxEvent.KILLED)

    # Operations that the node and the fleet request.

    async def suspend(self) -> None:
        """Save the sandbox for the node's shutdown. It resumes when the node starts again.

        If the memory cannot be saved, the sandbox is paused with only its disk. Later operations
        raise `RestartingError`.
        """

        async def save_for_shutdown() -> None:
            try:
                if self.status is SandboxStatus.RUNNING:
                    await self._suspend_vm(DisconnectReason.NODE_RESTARTING)
            except (AgentEnvError, OSError) as error:
                self._log_event(f"could not suspend, so only the disk is saved: {error}", "warn")
                if self._has_failed_vm:
                    await self._recover_from_vm_failure()
                if self.status is SandboxStatus.RUNNING:
                    await self._pause_vm(include_memory=False)
            finally:
                self._apply_event(SandboxEvent.NODE_STOPPING)

        await self._submit_operation(OperationType.SUSPEND, save_for_shutdown)

    async def run_offer(self, publish_offer: Callable[[], Awaitable[None]]) -> None:
        """Run `publish_offer` as an operation, so that no other operation changes the sandbox."""
        await self._submit_operation(OperationType.OFFER, publish_offer)

    async def mark_offered(self) -> None:
        """Durably set `record.is_offered`, from a callback of `run_offer` or `migrate`."""
        await self._commit_record(evolve(self.record, is_offered=True))

    async def retract_offer(self) -> None:
        """Ensure that no other node can adopt the sandbox, so that a following kill is final."""
        while self.record.is_offered:
            await self._submit_operation(OperationType.RETRACT, trio.lowlevel.checkpoint)

    async def migrate(self, transfer_ownership: Callable[[], Awaitable[None]]) -> None:
        """Suspend the sandbox if it is running, and then call `transfer_ownership`.

        If that raises and no other node has adopted the sandbox, the sandbox continues on this
        node and the exception propagates.
        """

        async def suspend_and_transfer_sandbox() -> None:
            was_running = self.status is SandboxStatus.RUNNING
            if was_running:
                await self._suspend_vm(DisconnectReason.MIGRATED)
            try:
                await transfer_ownership()
            except Exception:
                if was_running and self.status is not SandboxStatus.ENDED:
                    await self._resume_suspended()
                if not self.has_migrated:
                    raise
            self.mark_migrated()

        try:
            await self._submit_operation(OperationType.MIGRATE, suspend_and_transfer_sandbox)
        except RestartingError:
            if not self.has_migrated:
                raise

    def mark_migrated(self) -> None:
        """End the sandbox on this node, because another node has adopted it."""
        self._terminate(SandboxEvent.MIGRATED)

    # The supervisor task.

    async def run_supervisor(
        self,
        launch_first_vm: Callable[[], Awaitable[None]] | None = None,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Execute the sandbox's operations until it ends.

        A new sandbox exists once `launch_first_vm` returns. If that raises, the sandbox is killed
        and the exception propagates. A later exception is logged, and pauses the sandbox.
        Cancellation by the node keeps the record, from which the next start recovers the disk.
        """
        is_started = launch_first_vm is None

        async def start_sandbox() -> None:
            nonlocal is_started
            if launch_first_vm:
                await launch_first_vm()
            elif self._state is SandboxState.SUSPENDED:
                await self._resume_suspended()
            else:
                self._set_retention_deadline()
            is_started = True
            task_status.started()

        telemetry.current_sandbox_id.set(self.record.id)
        initialize = start_sandbox
        try:
            with self._supervisor_scope:
                while True:
                    try:
                        async with open_task_group() as self._nursery:
                            await initialize()
                            await self._run_operations()
                    except Exception:
                        if not is_started:
                            raise
                        log.exception("the sandbox's supervisor failed")
                        initialize = self._recover_from_internal_error
                        is_running = self.status is SandboxStatus.RUNNING
                        await trio.sleep(0 if is_running else _RETRY_DELAY_SECONDS)
        finally:
            if not is_started:
                self.kill()  # The record may already be stored.
            self._services.ownership.notify_state_change(self)
            self._operation_queue.close()

    async def launch_first_vm(self, timeout_seconds: int, size: VmSize) -> None:
        """Launch a new sandbox's VM. Only the callback of `run_supervisor` may call it."""
        record = self.record
        await self._launch_vm(record, record.snapshot, size, timeout_seconds=timeout_seconds)
        source_id = record.ancestor_ids[-1] if record.ancestor_ids else record.settings.template_id
        self._log_event(f"created from {source_id}")
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _submit_operation[T](
        self,
        operation_type: OperationType,
        run: Callable[[], Awaitable[T]],
        references: LayerReferences | None = None,
    ) -> T:
        """Have the supervisor call `run`, and return its result or raise its exception."""
        operation = SandboxOperation(operation_type, run, references)
        await self._operation_queue.submit(operation)
        if not operation.has_succeeded:
            if self.has_migrated:
                raise DisconnectReason.MIGRATED.create_error()
            if operation.error or self.status is SandboxStatus.ENDED:
                raise operation.error or create_not_found_error(self.record.id)
            raise VmmError(f"{operation.type} was interrupted; the node's log has the cause")
        result: T = operation.result
        return result

    async def _run_operations(self) -> None:
        telemetry.current_request_id.set("")
        while True:
            self._services.ownership.notify_state_change(self)
            deadline = -math.inf if self._has_failed_vm else self._effective_deadline
            if operation := await self._operation_queue.receive(deadline):
                await self._execute_operation(operation)
            elif self._has_failed_vm:
                await self._recover_from_vm_failure()
            else:
                await self._handle_expiry()
            await trio.lowlevel.checkpoint()

    async def _execute_operation(self, operation: SandboxOperation) -> None:
        telemetry.current_request_id.set(operation.request_id)
        try:
            if self._has_failed_vm:
                await self._recover_from_vm_failure()
            # An operation that was submitted before the deadline runs even if it starts after it.
            if operation.submitted_at > self._effective_deadline:
                await self._handle_expiry()
            self._state = get_next_state(self._state, operation.type, self.record.id)
            if operation.type not in _OFFER_PRESERVING_OPERATIONS:
                await self._retract_if_offered()
            with self._services.foreground_activity.track_activity():
                result = await operation.run()
            if self.status is not SandboxStatus.ENDED:
                operation.result = result
                operation.has_succeeded = True
        except Exception as error:  # A failed operation leaves the state unchanged, even on a bug.
            if self.status is not SandboxStatus.ENDED:
                operation.error = error
                is_disconnection = isinstance(error, DisconnectedError | VmmError)
                if is_disconnection and self._vm_task and self._has_failed_vm:
                    # A `DisconnectedError` would tell the client that the sandbox does not exist.
                    operation.error = VmmError(self._vm_task.value.channel.close_message)
                self._log_event(f"could not {operation.type}: {error}", "warn")
        finally:
            telemetry.current_request_id.set("")
            operation.finish()

    async def _retract_if_offered(self) -> None:
        if self.record.is_offered:
            self.is_published = False
            await self._services.ownership.retract_offer(self)
            self.record = evolve(self.record, is_offered=False)

    # Deadlines.

    @property
    def _effective_deadline(self) -> float:
        """The deadline, or infinity while the sandbox cannot expire, as during a shutdown."""
        can_expire = self._state in (SandboxState.RUNNING, SandboxState.PAUSED)
        return self._deadline if can_expire else math.inf

    def _get_remaining_seconds_if_failed(self) -> float:
        """Return the remaining timeout of a sandbox that a failure paused, and otherwise 0."""
        remaining_seconds = (self.record.end_at - datetime.now(UTC)).total_seconds()
        return remaining_seconds if self.record.is_paused_by_failure else 0

    def _reset_deadline(self, timeout_seconds: float) -> None:
        self._deadline = trio.current_time() + timeout_seconds
        end_at = datetime.now(UTC) + timedelta(seconds=timeout_seconds)
        self.record = evolve(self.record, end_at=end_at)

    def _set_retention_deadline(self) -> None:
        if expires_at := self.record.expires_at:
            self._deadline = trio.current_time() + (expires_at - datetime.now(UTC)).total_seconds()
        else:
            self._deadline = math.inf

    async def _handle_expiry(self) -> None:
        if self.record.settings.pauses_on_timeout and self.status is SandboxStatus.RUNNING:
            await self._execute_operation(
                SandboxOperation(
                    OperationType.PAUSE, self._pause_on_timeout, submitted_at=-math.inf
                )
            )
        else:
            self._log_event("the sandbox has expired")
            self.kill()

    async def _pause_on_timeout(self) -> None:
        try:
            await self._pause_vm(include_memory=self.record.settings.saves_memory_on_timeout)
        except AgentEnvError, OSError:
            self._reset_deadline(_RETRY_DELAY_SECONDS)
            raise

    # Starting a VM.

    async def _launch_vm(
        self,
        record: SandboxRecord,
        snapshot: Snapshot,
        size: VmSize,
        *,
        timeout_seconds: float | None,
    ) -> None:
        """Launch `snapshot`. The new VM replaces the old once a record with its journal is durable.

        A `timeout_seconds` of None keeps the current deadline.
        """
        admission = self._services.admission
        old_vm_task = self._vm_task
        was_suspended = record.suspended_timeout_seconds is not None
        admission.admit_sandbox(self, was_running=was_suspended)
        record = evolve(
            record,
            snapshot=snapshot.without_memory().with_size(size),
            suspended_timeout_seconds=None,
            is_paused_by_failure=False,
        )
        vm_context = self._services.launcher.launch_vm(
            snapshot, record.environment, record.settings.effective_egress_policy, size, record
        )
        with ExitStack() as failure_cleanup:
            failure_cleanup.callback(
                admission.mark_started if old_vm_task else admission.release_sandbox, self
            )
            async with self._services.store.sync_layers_concurrently(record.snapshot.layers):
                vm_task = await ResourceTask.enter_context(self._nursery, vm_context)
                failure_cleanup.callback(vm_task.release)
            if timeout_seconds is not None:
                now = datetime.now(UTC)
                record = evolve(
                    record,
                    started_at=record.started_at if was_suspended else now,
                    end_at=now + timedelta(seconds=timeout_seconds),
                )
            await self._commit_record(evolve(record, journal_name=vm_task.value.disk.journal_name))
            failure_cleanup.pop_all()
        admission.mark_started(self)
        self._vm_task = vm_task
        self._apply_event(SandboxEvent.VM_STARTED)
        self._nursery.start_soon(self._monitor_vm, vm_task.value)
        if timeout_seconds is not None:
            self._deadline = trio.current_time() + timeout_seconds
        if old_vm_task:
            old_vm_task.value.kill(DisconnectReason.ROLLED_BACK)
            old_vm_task.release()

    async def _resume_vm(self, options: ResumeOptions, record: SandboxRecord | None = None) -> None:
        """Launch the saved state. If `record` is given, it replaces `self.record` on success."""
        size = resource_limits.resolve_vm_size(
            self.record.snapshot, options.cpu_count, options.memory_mb
        )
        snapshot = await recover_snapshot(self.record, self._services.store)
        restores_memory = options.restore_memory and snapshot.memory is not None
        with (
            self._services.store.reference_layers() as references,
            telemetry.measure_operation("resume" if restores_memory else "reboot"),
        ):
            if not restores_memory:
                snapshot = self._services.attach_prebooted_memory(
                    snapshot.without_memory(), references
                )
            await self._launch_vm(
                record or self.record, snapshot, size, timeout_seconds=options.timeout_seconds
            )
        self._log_event("resumed" if restores_memory else "booted from its disk")

    async def _resume_suspended(self) -> None:
        """Resume a suspended sandbox with its remaining timeout, or pause it if that fails."""
        try:
            await self._retract_if_offered()
            await self._resume_vm(ResumeOptions(self.record.suspended_timeout_seconds or 0))
        except Exception as error:  # The saved state must survive any error, even a bug.
            await trio.lowlevel.checkpoint_if_cancelled()  # The sandbox may have ended.
            self._log_event(f"paused, because resuming after a suspend failed: {error}", "warn")
            self._apply_event(SandboxEvent.VM_UNAVAILABLE)
            self.record = evolve(self.record, suspended_timeout_seconds=None)
            await self._put_record(self.record, retry_on_failure=True)
            self._set_retention_deadline()

    async def _monitor_vm(self, vm: Vm) -> None:
        """Run the background tasks of `vm` until it exits, and wake the supervisor if it failed."""
        telemetry.current_request_id.set("")
        async with open_background_group() as nursery:
            nursery.start_soon(restart_on_failure, self.usage_sampler.monitor_vm, vm)
            nursery.start_soon(self.event_log.monitor_blocked_io, vm.disk_export)
            nursery.start_soon(vm.disk.run_compaction, self._services.compactor)
            await vm.wait_for_exit()
        if self._has_failed_vm:
            self._operation_queue.interrupt()

    # Stopping a VM.

    async def _pause_vm(
        self,
        *,
        include_memory: bool,
        require_healthy_guest: bool = False,
        suspended_timeout_seconds: float | None = None,
        reason: DisconnectReason = DisconnectReason.PAUSED,
    ) -> None:
        """Capture the VM, and release it once the record is durable.

        On a failure before that commit, the VM resumes. If `suspended_timeout_seconds` is given,
        the sandbox becomes suspended instead of paused.
        """
        vm = self.vm
        vm_task = self._vm_task
        assert vm_task
        self._apply_event(SandboxEvent.PAUSE_STARTED)
        try:
            with self._services.store.reference_layers() as references:
                async with vm.stop_and_capture(
                    references,
                    include_memory=include_memory,
                    sync=not include_memory,
                    require_healthy_guest=require_healthy_guest,
                ) as snapshot:
                    paused_record = evolve(
                        self.record,
                        end_at=datetime.now(UTC),
                        snapshot=snapshot,
                        journal_name=None,
                        suspended_timeout_seconds=suspended_timeout_seconds,
                    )
                    await self._commit_record(paused_record)
                    self._apply_event(
                        SandboxEvent.PAUSE_COMMITTED
                        if suspended_timeout_seconds is None
                        else SandboxEvent.SUSPEND_COMMITTED
                    )
                    self._clear_vm()
                    if snapshot.memory and not snapshot.memory.was_frozen:
                        vm.channel.fail_pending_calls()
                    vm.channel.close(reason)
        except AgentEnvError, OSError:
            self._nursery.start_soon(self._flush_disk, vm)
            raise
        finally:
            if self._state is SandboxState.PAUSING:
                self._apply_event(SandboxEvent.PAUSE_FAILED)
        vm_task.release()
        self._log_event("paused" if include_memory else "paused without its memory")

    async def _suspend_vm(self, reason: DisconnectReason) -> None:
        remaining_seconds = max(self._deadline - trio.current_time(), 0)
        await self._pause_vm(
            include_memory=True, suspended_timeout_seconds=remaining_seconds, reason=reason
        )

    def _clear_vm(self) -> None:
        """Drop the reference to the VM, release its admission, and start the retention period."""
        self._vm_task = None
        self._services.admission.release_sandbox(self)
        self._set_retention_deadline()

    async def _flush_disk(self, vm: Vm) -> None:
        """Add the layer that a capture has sealed to the disk's journal."""
        try:
            await vm.disk.run_deferred_flush()
        except Exception as error:  # The guest's next flush repeats the work.
            if vm.is_alive:
                log.warning("could not flush the sandbox's disk: %s", error)

    def _terminate(self, event: SandboxEvent) -> PendingCommit | None:
        if self.status is SandboxStatus.ENDED:
            return None
        if self._state is not SandboxState.CREATING:
            self._log_event("moved to another node" if event is SandboxEvent.MIGRATED else "killed")
        self._apply_event(event)
        self._on_ended(self)
        self._services.admission.release_sandbox(self)
        if self._vm_task:
            self._vm_task.value.kill(DisconnectReason.KILLED)
            self._vm_task.release()
        self._supervisor_scope.cancel()
        return self._services.sandbox_table.delete(self.record.id, retry_on_failure=True)

    # Recovering from failures.

    async def _recover_from_vm_failure(self) -> None:
        """Save the disk of a failed VM and pause. If the guest rebooted, boot the disk again."""
        vm_task = self._vm_task
        assert vm_task
        vm = vm_task.value
        self._apply_event(SandboxEvent.VM_FAILED)
        failure = await vm.diagnose_failure()
        vm.kill(DisconnectReason.VM_FAILED, failure.message)
        log.warning(
            "the VM stopped; its console output ends with:\n%s", await vm.read_console_tail()
        )
        self.record = evolve(self.record, last_failure=failure, is_paused_by_failure=True)
        try:
            with self._services.store.reference_layers() as references:
                snapshot = await vm.save_disk_after_failure(references)
                await self._commit_record(evolve(self.record, snapshot=snapshot, journal_name=None))
        except (AgentEnvError, OSError) as error:
            # The record still references the journal, which a resume replays as after a crash.
            self._log_event(f"the disk reverts to the last completed flush: {error}", "warn")
            await self._put_record(self.record, retry_on_failure=True)
        self._vm_task = None
        await vm_task.aclose()
        if failure.reason is FailureReason.GUEST_REBOOT:
            try:
                await self._resume_vm(ResumeOptions(timeout_seconds=None, restore_memory=False))
                return
            except Exception as error:
                self._log_event(f"could not reboot: {error}", "warn")
        await trio.lowlevel.checkpoint_if_cancelled()  # The sandbox may have been killed.
        self._mark_paused_by_failure(failure)

    async def _recover_from_internal_error(self) -> None:
        """Pause after a supervisor error, which has closed the VM. A resume replays the journal."""
        if self.status is SandboxStatus.RUNNING:
            message = "an internal error stopped it; the node's log has the details"
            failure = SandboxFailure(FailureReason.INTERNAL_ERROR, message)
            self.record = evolve(
                self.record,
                last_failure=failure,
                is_paused_by_failure=self.record.is_paused_by_failure
                or self.record.journal_name is not None,
                suspended_timeout_seconds=None,
            )
            self._mark_paused_by_failure(failure)
            await self._put_record(self.record, retry_on_failure=True)

    def _mark_paused_by_failure(self, failure: SandboxFailure) -> None:
        self._apply_event(SandboxEvent.VM_UNAVAILABLE)
        self._clear_vm()
        self._log_event(f"paused without its memory, because {failure.message}", "warn")

    # Updating the state, the record and the event log.

    def _apply_event(self, event: SandboxEvent) -> None:
        self._state = get_next_state(self._state, event, self.record.id)

    async def _put_record(
        self, record: SandboxRecord, *, retry_on_failure: bool = False
    ) -> PendingCommit:
        # A kill cancels the supervisor. A write after that would undo the record's deletion.
        await trio.lowlevel.checkpoint_if_cancelled()
        return self._services.sandbox_table.put(record, retry_on_failure=retry_on_failure)

    async def _commit_record(self, record: SandboxRecord) -> None:
        """Store `record`, and assign it to `self.record` once it is durable."""
        commit = await self._put_record(record)
        # Cancellation would not stop the write, and `self.record` must match the stored record.
        with trio.CancelScope(shield=True):
            await commit.wait()
        self.record = record

    def _log_event(self, message: str, level: str = "info") -> None:
        """Write `message` to both the sandbox's event log and the node's log."""
        self.event_log.add_entry(message, level)
        log_level = logging.INFO if level == "info" else logging.WARNING
        log.log(log_level, "%s", message, extra={"sandbox_id": self.record.id})
