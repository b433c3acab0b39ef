"""Fleet-wide maintenance: failover of failed nodes, and garbage collection of the shared store.

Only the leader runs the periodic tasks. They are safe even if two nodes act as the leader at once.
"""

import logging
from contextlib import suppress
from functools import partial

from attrs import Factory, define

from agentenv.errors import ConflictError, ServiceUnavailableError
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.etcd_schema import NodeStatus
from agentenv.fleet.cluster.membership import Membership
from agentenv.fleet.cluster.peer_client import PeerClient
from agentenv.fleet.sandbox_migration import SandboxMigrator
from agentenv.fleet.store import garbage_collection
from agentenv.fleet.store.bucket import Bucket
from agentenv.fleet.template_repository import FleetTemplateRepository
from agentenv.templates.models import TemplateBuild

log = logging.getLogger(__name__)


@define
class FleetMaintenance:
    """Runs the maintenance tasks. The leader is the live node with the lowest ID."""

    etcd: EtcdClient
    bucket: Bucket
    membership: Membership
    peer_client: PeerClient
    migrator: SandboxMigrator
    template_repository: FleetTemplateRepository
    _suspected_node_ids: set[str] = Factory(set)

    @property
    def _is_leader(self) -> bool:
        return self.membership.node_id == min(
            node_id
            for node_id, report in self.membership.live_reports.items()
            if report.status is not NodeStatus.RESTARTING
        )

    async def collect_garbage(self) -> None:
        """Delete unreachable objects from the shared store, if this node is the leader."""
        if self._is_leader:
            with suppress(ConflictError):
                deleted_count = await garbage_collection.collect_garbage(
                    self.etcd, self.bucket, self.membership.node_id
                )
                if deleted_count:
                    log.info("deleted %d objects from the shared store", deleted_count)

    async def fail_over_down_nodes(self) -> None:
        """If this node is the leader, fail over the nodes with no lease in two successive calls.

        One call is not enough: an etcd outage expires every lease, and the nodes then rejoin.
        """
        if self._is_leader:
            previous_node_ids = self._suspected_node_ids
            self._suspected_node_ids = await self._find_nodes_needing_failover()
            await self._fail_over_nodes(previous_node_ids & self._suspected_node_ids)

    async def _find_nodes_needing_failover(self) -> set[str]:
        members = await self.membership.list_members()
        return {
            node_id
            for node_id in members.keys() - self.membership.live_reports.keys()
            if not members[node_id].are_sandboxes_adopted
        }

    async def fail_over_down_nodes_now(self) -> None:
        """Fail over down nodes without delay, for a request that must find every sandbox."""
        node_ids = set[str]()
        with suppress(ServiceUnavailableError):  # Without etcd, no node can adopt a sandbox.
            await self.membership.refresh_reports()
            node_ids = await self._find_nodes_needing_failover()
        await self._fail_over_nodes(node_ids)

    async def _fail_over_nodes(self, node_ids: set[str]) -> None:
        """Fail the builds, and reassign the offered sandboxes, of each unreachable node."""
        errors = []
        for node_id in node_ids:
            if await self.peer_client.probe_node(node_id):
                continue
            await self.template_repository.fail_interrupted_builds(
                partial(_is_built_by_node, node_id)
            )
            if node_errors := await self.migrator.reassign_offered_sandboxes(node_id):
                errors += node_errors
            else:
                await self.membership.mark_sandboxes_adopted(node_id)
        if errors:
            raise errors[0]

    async def remove_node(self, node_id: str) -> None:
        """Remove a node from the fleet permanently, and delete its claims that have no offer.

        Raises:
            ConflictError: The node is reachable, or still has a lease.
        """
        if await self.peer_client.probe_node(node_id):
            raise ConflictError(f"node {node_id} is not down; drain it and stop it first")
        await self._fail_over_nodes({node_id})
        if not await self.membership.remove_member(node_id):
            raise ConflictError(f"node {node_id} cannot be removed until its lease has expired")
        claims = await self.migrator.ownership.list_node_claims(node_id)
        for key, claim, revision in claims.values():
            if not claim.manifest_id:
                await self.etcd.commit_changes({key: None}, {key: revision})


def _is_built_by_node(node_id: str, build: TemplateBuild) -> bool:
    return build.node_id == node_id
