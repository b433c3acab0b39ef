"""Creation, lookup, forking and shutdown of the sandboxes of a node."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime

import trio

from agentenv import telemetry
from agentenv.concurrency import ActivityCounter, open_task_group
from agentenv.errors import AgentEnvError, NotFoundError
from agentenv.sandbox.index import SandboxIndex
from agentenv.sandbox.record import IdempotencyKey, SandboxRecord, SandboxSettings
from agentenv.sandbox.sandbox import Sandbox, SandboxServices
from agentenv.sandbox.state_machine import SandboxStatus, create_not_found_error
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.storage.formats.manifest import Snapshot, VmSize

log = logging.getLogger(__name__)

MAX_FORK_COUNT = 100
_MAX_CONCURRENT_SUSPENDS = 8


class SandboxManager:
    """Owns the node's sandboxes, including the stored ones, and runs their supervisor tasks."""

    def __init__(
        self, services: SandboxServices, index: SandboxIndex, nursery: trio.Nursery
    ) -> None:
        self.pending_creations = ActivityCounter()
        """The requests in progress that may still add a sandbox or a build."""
        self.idempotency_store = index.idempotency_store
        self.nursery = nursery
        """The nursery for tasks that outlive a request."""
        self._services = services
        self._index = index
        self._fork_ancestors_by_scope: dict[trio.CancelScope, tuple[str, ...]] = {}
        """For each fork in progress, its cancel scope and the ancestor IDs of its children."""
        for record in services.sandbox_table.load_records():
            self._register_sandbox(record)

    def _register_sandbox(self, record: SandboxRecord) -> Sandbox:
        sandbox = Sandbox(record, self._services, self._index.remove)
        self._index.add(sandbox)
        if record.idempotency_key:
            self.idempotency_store.add_sandbox(record.idempotency_key.value, sandbox)
        self.nursery.start_soon(sandbox.run_supervisor)
        return sandbox

    async def adopt_sandbox(self, record: SandboxRecord) -> Sandbox:
        """Store and register a sandbox from another node. If it was running there, it resumes."""
        with trio.CancelScope(shield=True):
            await self._services.sandbox_table.put(record).wait()
        return self._register_sandbox(record)

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(self._index)

    def get_sandbox(self, sandbox_id: str) -> Sandbox | None:
        """Return the sandbox with `sandbox_id`, or None if it is not on this node."""
        return self._index.get(sandbox_id)

    def has_idempotency_key(self, key: str) -> bool:
        """Return whether a request with the idempotency key `key` is in progress or completed."""
        return self._index.has_idempotency_key(key)

    def require_sandbox(self, sandbox_id: str) -> Sandbox:
        """Return the sandbox with `sandbox_id`, or raise `NotFoundError`."""
        # Older E2B clients append a hyphen and a client ID.
        if sandbox := self._index.get(sandbox_id.partition("-")[0]):
            return sandbox
        raise create_not_found_error(sandbox_id)

    def require_sandbox_for_traffic(self, sandbox_id: str) -> Sandbox:
        """Return the sandbox for envd or port traffic, or raise `DisconnectedError`."""
        if sandbox := self._index.get(sandbox_id):
            return sandbox
        raise DisconnectReason.KILLED.create_error()

    async def create_sandbox(
        self,
        snapshot: Snapshot,
        settings: SandboxSettings,
        timeout_seconds: int,
        size: VmSize,
        idempotency_key: IdempotencyKey | None = None,
        ancestor_ids: tuple[str, ...] = (),
    ) -> Sandbox:
        """Launch `snapshot` as a new sandbox. On failure or cancellation, no sandbox remains.

        Raises:
            CapacityError: The node cannot admit another sandbox.
            RestartingError: The node is stopping.
        """
        now = datetime.now(UTC)
        access_token = secrets.token_hex(32) if settings.is_secure else None
        traffic_token = secrets.token_hex(32) if settings.ingress.is_public is False else None
        record = SandboxRecord(
            id=self._services.ownership.generate_sandbox_id(),
            access_token=access_token,
            settings=settings,
            started_at=now,
            end_at=now,
            snapshot=snapshot,
            traffic_token=traffic_token,
            idempotency_key=idempotency_key,
            ancestor_ids=ancestor_ids,
        )
        sandbox = Sandbox(record, self._services, self._index.remove, is_new=True)

        async def launch_and_index_sandbox() -> None:
            await sandbox.launch_first_vm(timeout_seconds, size)
            self._index.add(sandbox)

        try:
            with (
                # The template may be deleted during the launch.
                self._services.store.reference_layers(snapshot.layers),
                nullcontext() if ancestor_ids else telemetry.measure_operation("create"),
            ):
                await self.nursery.start(sandbox.run_supervisor, launch_and_index_sandbox)
            if self._services.admission.is_closed:  # `suspend_all` ran during the launch.
                raise DisconnectReason.NODE_RESTARTING.create_error()
        except BaseException:
            sandbox.kill()
            raise
        return sandbox

    async def create_batch[T](
        self, count: int, create_one: Callable[[int], Awaitable[T]]
    ) -> list[T | Exception]:
        """Call `create_one` concurrently for each index below `count`, and return the results.

        A call that fails contributes its exception to the list. If all fail, the first exception
        is raised. If the caller is cancelled, the created sandboxes are killed, except those with
        an idempotency key, which a retry of the request will return.
        """
        results: dict[int, T | Exception] = {}

        async def create_and_collect_result(index: int) -> None:
            try:
                results[index] = await create_one(index)
            except (AgentEnvError, OSError) as error:
                results[index] = error

        try:
            with self._services.foreground_activity.track_activity():
                async with open_task_group() as nursery:
                    for index in range(count):
                        nursery.start_soon(create_and_collect_result, index)
        except BaseException:
            for result in results.values():
                if isinstance(result, Sandbox) and not result.record.idempotency_key:
                    result.kill()
            raise
        errors = [result for result in results.values() if isinstance(result, Exception)]
        if len(errors) == count:
            raise errors[0]
        return [results[index] for index in range(count)]

    async def fork_sandbox(
        self,
        parent: Sandbox,
        count: int,
        timeout_seconds: int,
        idempotency_key: IdempotencyKey | None = None,
    ) -> list[Sandbox | Exception]:
        """Start `count` copies of `parent`, and return a sandbox or an exception for each.

        The record of each child has `idempotency_key`. Raises `NotFoundError` if `kill_fork_tree`
        kills `parent` or one of its ancestors during the fork.
        """

        def create_child(_index: int) -> Awaitable[Sandbox]:
            return self.create_sandbox(
                snapshot, settings, timeout_seconds, snapshot.vm_size, idempotency_key, ancestor_ids
            )

        # Check the capacity first, because the capture uses memory and disk space.
        self._services.admission.check_capacity()
        existing_ancestor_ids = [
            ancestor_id
            for ancestor_id in parent.record.ancestor_ids
            if self._index.get(ancestor_id)
            or await self._services.ownership.may_exist_elsewhere(ancestor_id)
        ]
        ancestor_ids = *existing_ancestor_ids, parent.record.id
        with (
            self._services.store.reference_layers() as references,
            telemetry.measure_operation("fork"),
            trio.CancelScope() as scope,
        ):
            self._fork_ancestors_by_scope[scope] = ancestor_ids
            try:
                snapshot = await parent.capture_snapshot(
                    references, include_memory=True, durable=False
                )
                settings = parent.record.settings
                children = await self.create_batch(count, create_child)
            finally:
                del self._fork_ancestors_by_scope[scope]
            if not scope.cancel_called:
                return children
        raise NotFoundError(f"sandbox '{parent.record.id}' was killed with its descendants")

    def list_fork_tree(self, root_id: str) -> list[Sandbox]:
        """Return this node's sandboxes in the fork tree of `root_id`, with the root first."""
        members = (
            sandbox
            for sandbox in self
            if root_id in (sandbox.record.id, *sandbox.record.ancestor_ids)
        )
        return sorted(members, key=lambda sandbox: sandbox.record.id != root_id)

    async def kill_fork_tree(self, root_id: str) -> list[str]:
        """Kill `root_id` and its descendants atomically, and cancel their forks in progress.

        Returns the IDs of the killed sandboxes once the deletions are durable.
        """
        while offered_sandboxes := [
            sandbox for sandbox in self.list_fork_tree(root_id) if sandbox.record.is_offered
        ]:
            for sandbox in offered_sandboxes:
                with suppress(NotFoundError):
                    await sandbox.retract_offer()
        for scope, ancestor_ids in self._fork_ancestors_by_scope.items():
            if root_id in ancestor_ids:
                scope.cancel()
        commits_by_id = {
            sandbox.record.id: sandbox.kill() for sandbox in self.list_fork_tree(root_id)
        }
        for commit in filter(None, commits_by_id.values()):
            await commit.wait()
        return list(commits_by_id)

    async def suspend_all(self) -> None:
        """Save all running sandboxes for the node's shutdown. No sandbox can start afterward."""
        semaphore = trio.Semaphore(_MAX_CONCURRENT_SUSPENDS)

        async def suspend_sandbox(sandbox: Sandbox) -> None:
            try:
                async with semaphore:
                    await sandbox.suspend()
            except (AgentEnvError, OSError) as error:
                if sandbox.status is SandboxStatus.RUNNING:
                    log.error(
                        "could not save the sandbox; its disk reverts to the last flush: %s",
                        error,
                        extra={"sandbox_id": sandbox.record.id},
                    )

        self._services.admission.close()
        async with open_task_group() as nursery:
            for sandbox in self:  # Include paused sandboxes, because they may be resuming.
                nursery.start_soon(suspend_sandbox, sandbox)
