"""The fleet service of one node, which constructs the components and runs their periodic tasks."""

import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from functools import partial

import trio

from agentenv.concurrency import log_and_suppress, restart_on_failure
from agentenv.config import Config
from agentenv.errors import AgentEnvError, ServiceUnavailableError
from agentenv.fleet.adoption import SandboxAdopter
from agentenv.fleet.clients import FleetClients
from agentenv.fleet.cluster.membership import Membership
from agentenv.fleet.cluster.placement import compute_affinity_key
from agentenv.fleet.maintenance import FleetMaintenance
from agentenv.fleet.ownership import FleetOwnership
from agentenv.fleet.retry_queue import RetryQueue
from agentenv.fleet.sandbox_migration import SandboxMigrator
from agentenv.fleet.template_repository import FleetTemplateRepository
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.manager import SandboxManager
from agentenv.storage.database.records import RecordDatabase
from agentenv.storage.formats.manifest import MIB, HardwareProfile
from agentenv.storage.layers.store import LayerStore
from agentenv.templates.build_queue import BuildQueue
from agentenv.vmm.compatibility import find_hardware_mismatch

log = logging.getLogger(__name__)

_RECONCILE_INTERVAL_SECONDS = 0.5
_REPLICA_MAINTENANCE_INTERVAL_SECONDS = 2
_MAX_CLEANUP_INTERVAL_SECONDS = 60
_LEAVE_TIMEOUT_SECONDS = 3


class FleetService:
    """Owns a node's fleet components, and joins, drains and leaves on behalf of the node."""

    def __init__(
        self,
        fleet_clients: FleetClients,
        config: Config,
        ownership: FleetOwnership,
        sandbox_manager: SandboxManager,
        admission: AdmissionController,
        hardware: HardwareProfile,
        store: LayerStore,
        database: RecordDatabase,
        retry_queue: RetryQueue,
    ) -> None:
        identity, etcd, bucket, peer_client, replicator = fleet_clients
        self.etcd = etcd
        self.peer_client = peer_client
        self.replicator = replicator
        self.ownership = ownership
        self.sandbox_manager = sandbox_manager
        self.membership = Membership(
            identity, etcd, peer_client, admission, hardware, config.fleet.lease_seconds
        )
        self.adopter = SandboxAdopter(
            identity.node_id,
            etcd,
            replicator,
            ownership,
            sandbox_manager,
            store,
            database,
            retry_queue,
        )
        self.migrator = SandboxMigrator(
            self.membership,
            peer_client,
            ownership,
            self.adopter,
            sandbox_manager,
            replicator,
            store,
            hardware,
        )
        self.template_repository = FleetTemplateRepository(
            etcd, self.membership, peer_client, replicator, ownership, retry_queue, store, database
        )
        self.maintenance = FleetMaintenance(
            etcd, bucket, self.membership, peer_client, self.migrator, self.template_repository
        )
        self._config = config
        self._background_scope = trio.CancelScope()
        self._reconciled_join_count = 0

    async def run(
        self,
        build_queue: BuildQueue,
        required_layers: Container[str],
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Join the fleet, and run the background tasks until `leave_fleet` is called.

        `required_layers` are never evicted, because the node needs them to start.
        """
        # Without etcd the node's sandboxes continue to run, and the lease loop joins later.
        with suppress(ServiceUnavailableError):
            await self.membership.join_fleet()
            await self.template_repository.migrate_local_templates()
        store_config = self._config.store
        cleanup_interval_seconds = min(_MAX_CLEANUP_INTERVAL_SECONDS, store_config.collect_seconds)
        evict_layers = partial(
            self.replicator.evict_layers, store_config.cache_mb * MIB, required_layers
        )
        async with trio.open_nursery() as nursery:
            self._background_scope = nursery.cancel_scope
            for run_loop in (
                self.membership.run_lease_loop,
                self.membership.run_report_loop,
                self.membership.run_probe_loop,
            ):
                nursery.start_soon(restart_on_failure, run_loop)
            for interval_seconds, task in (
                (_RECONCILE_INTERVAL_SECONDS, partial(self._reconcile_after_join, build_queue)),
                (_REPLICA_MAINTENANCE_INTERVAL_SECONDS, self.replicator.maintain_replicas),
                (_REPLICA_MAINTENANCE_INTERVAL_SECONDS, evict_layers),
                (cleanup_interval_seconds, self._release_unused_references),
                (self._config.fleet.lease_seconds / 2, self.maintenance.fail_over_down_nodes),
                (store_config.collect_seconds, self.maintenance.collect_garbage),
            ):
                nursery.start_soon(_run_periodically, interval_seconds, task)
            task_status.started()

    async def _reconcile_after_join(self, build_queue: BuildQueue) -> None:
        """Reconcile claims, templates and builds with etcd, once for each new lease."""
        join_count = self.membership.join_count
        if join_count == self._reconciled_join_count:
            return
        await self.adopter.reconcile_claims()
        await self.template_repository.migrate_local_templates()
        node_id = self.membership.node_id
        await self.template_repository.fail_interrupted_builds(
            lambda build: build.node_id == node_id and not build_queue.get_job(build.id)
        )
        self._reconciled_join_count = join_count

    async def _release_unused_references(self) -> None:
        await self.template_repository.prune_local_builds()
        await self.replicator.delete_unused_pins()

    async def rank_build_nodes(self, template_name: str) -> list[str]:
        """Return the IDs of the nodes that can build the template, best first.

        The node of its last build is first, because that node has its uploads and cached steps.
        """
        template = await self.template_repository.get_template(template_name)
        last_builder_id = template.builds[-1].node_id if template and template.builds else None
        reports = self.membership.live_reports
        local_hardware = reports[self.membership.node_id].hardware
        node_ids = (
            node_id
            for node_id, report in reports.items()
            if report.status.is_schedulable
            and (
                node_id == last_builder_id
                or not find_hardware_mismatch(report.hardware, local_hardware)
            )
        )

        def compute_rank(node_id: str) -> tuple[bool, str]:
            return node_id != last_builder_id, compute_affinity_key(f"{node_id} {template_name}")

        return sorted(node_ids, key=compute_rank)

    async def set_draining(self, is_draining: bool) -> None:
        """Stop or resume the placement of work on this node."""
        await self.membership.set_draining(is_draining)

    async def drain_node(self, build_queue: BuildQueue) -> dict[str, str]:
        """Migrate all sandboxes, wait for the started builds, and publish all local builds.

        Returns:
            The reason for which each sandbox or build remains only on this node, by its ID.
        """
        await self.set_draining(is_draining=True)
        await self.sandbox_manager.pending_creations.wait_until_idle()
        failures = await self.migrator.migrate_all_sandboxes()
        unstarted_build_ids = await build_queue.wait_for_started_jobs()
        failures |= dict.fromkeys(unstarted_build_ids, "the build has not been started yet")
        for build_id in self.template_repository.unpublished_build_ids:
            try:
                await self.template_repository.publish_local_build(build_id)
            except AgentEnvError as error:
                failures[build_id] = str(error)
        return failures

    async def leave_fleet(self) -> None:
        """Cancel the background tasks, and record in etcd that this node is stopping.

        Errors are suppressed, because the caller still has to save the node's sandboxes.
        """
        self._background_scope.cancel()
        with (
            trio.move_on_after(_LEAVE_TIMEOUT_SECONDS),
            log_and_suppress("could not leave the fleet"),
            suppress(AgentEnvError),
        ):
            has_local_data = (
                any(self.sandbox_manager) or self.template_repository.unpublished_build_ids
            )
            await self.membership.leave_fleet(is_empty=not has_local_data)


async def _run_periodically(interval_seconds: float, task: Callable[[], Awaitable[None]]) -> None:
    while True:
        await trio.sleep(interval_seconds)
        try:
            await task()
        except ServiceUnavailableError:
            pass  # The API requests that depend on the unavailable service report the outage.
        except Exception as error:
            is_bug = not isinstance(error, AgentEnvError | OSError)
            log.warning("a periodic fleet task failed: %s", error, exc_info=is_bug)
