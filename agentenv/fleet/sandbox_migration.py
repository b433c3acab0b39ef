"""Lookup of a sandbox's owner, and migration on a resume, in a drain or after a node failure."""

import logging
import re
from contextlib import suppress

import trio
from attrs import Factory, frozen
from cachetools import LRUCache

from agentenv.concurrency import open_task_group
from agentenv.errors import AgentEnvError, CapacityError, ServiceUnavailableError
from agentenv.fleet.adoption import SandboxAdopter
from agentenv.fleet.cluster.etcd_schema import NodeStatus, get_origin_node_id
from agentenv.fleet.cluster.membership import Membership
from agentenv.fleet.cluster.peer_client import PeerClient, PeerConnectError, PeerConnection
from agentenv.fleet.ownership import FleetOwnership
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.storage.formats.manifest import HardwareProfile
from agentenv.storage.layers.store import LayerStore
from agentenv.vmm.compatibility import find_hardware_mismatch

log = logging.getLogger(__name__)

_SANDBOX_ID_PATTERN = re.compile(r"i[a-z0-9]{20}")
_MAX_CACHED_OWNERS = 100_000
_MAX_OWNER_LOOKUPS = 4
_MAX_REASSIGN_ATTEMPTS = 4
_MAX_CONCURRENT_MIGRATIONS = 4


@frozen
class SandboxMigrator:
    """Finds the node that owns a sandbox, and transfers sandboxes between nodes."""

    membership: Membership
    peer_client: PeerClient
    ownership: FleetOwnership
    adopter: SandboxAdopter
    sandbox_manager: SandboxManager
    replicator: LayerReplicator
    store: LayerStore
    hardware: HardwareProfile
    _owner_cache: LRUCache[str, str] = Factory(lambda: LRUCache(_MAX_CACHED_OWNERS))
    """The last known node ID of each migrated sandbox, by sandbox ID."""

    def cache_owner(self, sandbox_id: str, node_id: str) -> None:
        """Record `node_id` as the first node to try for later requests to the sandbox."""
        self._owner_cache.pop(sandbox_id, None)
        if node_id != get_origin_node_id(sandbox_id):
            self._owner_cache[sandbox_id] = node_id

    async def connect_to_owner(
        self, sandbox_id: str, *, use_cached_owner: bool, will_resume: bool
    ) -> PeerConnection | None:
        """Return a connection to the sandbox's owner, or None if this node should respond.

        An offered sandbox whose owner is unreachable is reassigned first.

        Args:
            use_cached_owner: Try the cached owner or the origin node without reading etcd. That
                node forwards the request if it is not the owner.
            will_resume: The request resumes the sandbox, so a paused one may have to migrate.

        Raises:
            AgentEnvError: The owner is unreachable. See `Membership.diagnose_unreachable_node`.
        """
        if not _SANDBOX_ID_PATTERN.fullmatch(sandbox_id):
            return None
        if await self._confirm_local_ownership(sandbox_id, will_resume=will_resume):
            return None
        local_node_id = self.membership.node_id
        errors_by_node_id: dict[str, PeerConnectError] = {}
        cached_owner_id = self._owner_cache.get(sandbox_id) or get_origin_node_id(sandbox_id)
        if (
            use_cached_owner
            and cached_owner_id != local_node_id
            and cached_owner_id in self.membership.live_reports
        ):
            try:
                return await self.peer_client.acquire_connection(cached_owner_id)
            except PeerConnectError as error:
                errors_by_node_id[cached_owner_id] = error
        for _ in range(_MAX_OWNER_LOOKUPS):
            claim = await self.ownership.get_claim(sandbox_id)
            owner_id = claim.value.node_id if claim else get_origin_node_id(sandbox_id)
            offer = claim.value if claim and claim.value.manifest_id else None
            if owner_id == local_node_id:
                if offer:
                    await self.adopter.adopt_sandbox(sandbox_id, local_node_id)
                if not offer or await self._confirm_local_ownership(sandbox_id, will_resume=False):
                    return None
                continue
            is_member = owner_id in self.membership.live_reports or bool(
                await self.membership.get_member(owner_id)
            )
            if is_member and owner_id not in errors_by_node_id:
                try:
                    self.cache_owner(sandbox_id, owner_id)
                    return await self.peer_client.acquire_connection(owner_id)
                except PeerConnectError as error:
                    errors_by_node_id[owner_id] = error
            if offer:
                await self.reassign_sandbox(
                    sandbox_id, owner_id, offer.hardware, requires_ready_node=False
                )
            elif is_member:
                raise await self.membership.diagnose_unreachable_node(
                    owner_id, errors_by_node_id[owner_id], f"sandbox '{sandbox_id}'"
                )
            else:
                return None
        raise ServiceUnavailableError(
            f"sandbox '{sandbox_id}' changed owner during each of {_MAX_OWNER_LOOKUPS} lookups; "
            "try again"
        )

    async def _confirm_local_ownership(self, sandbox_id: str, *, will_resume: bool) -> bool:
        """Return whether the sandbox is on this node, after any migration that its resume needs."""
        if self.ownership.is_transfer_in_progress(sandbox_id):
            async with self.ownership.get_transfer_lock(sandbox_id):
                pass  # Wait for the transfer to finish.
        if not (sandbox := self.sandbox_manager.get_sandbox(sandbox_id)):
            return False
        # After an error this node may handle the request itself. That is safe, because an
        # operation that changes the sandbox retracts its offer first.
        with suppress(AgentEnvError):
            if sandbox.record.is_offered:
                await self.ownership.verify_claim(sandbox)
            if (will_resume or sandbox.needs_auto_resume) and self._should_resume_on_peer(sandbox):
                await self.migrate_sandbox(sandbox, for_resume=True)
        return not sandbox.has_migrated

    def _should_resume_on_peer(self, sandbox: Sandbox) -> bool:
        if sandbox.status is not SandboxStatus.PAUSED:
            return False
        hardware = sandbox.record.snapshot.hardware
        is_compatible = not (hardware and find_hardware_mismatch(hardware, self.hardware))
        if self.membership.status is NodeStatus.READY and is_compatible:
            return False
        return bool(
            self._rank_target_nodes(self.membership.node_id, hardware, requires_ready_node=True)
        )

    def _rank_target_nodes(
        self, owner_id: str, hardware: HardwareProfile | None, *, requires_ready_node: bool
    ) -> list[str]:
        """Return the IDs of the nodes that can adopt a sandbox from `owner_id`, best first.

        Unless `requires_ready_node`, full and incompatible nodes qualify, as a resume can migrate
        the sandbox.
        """
        selector = self.membership.node_selector
        if requires_ready_node:
            reports = self.membership.live_reports
            node_ids = [
                node_id
                for node_id in selector.rank_nodes(hardware)
                if reports[node_id].status is NodeStatus.READY
            ]
        else:
            node_ids = [*selector.rank_nodes(hardware), *selector.rank_nodes(hardware=None)]
        return [node_id for node_id in dict.fromkeys(node_ids) if node_id != owner_id]

    async def reassign_sandbox(
        self,
        sandbox_id: str,
        owner_id: str,
        hardware: HardwareProfile | None,
        *,
        requires_ready_node: bool,
    ) -> None:
        """Request that another node adopt the sandbox that `owner_id` has offered.

        Only the claim shows whether the adoption succeeded. With `requires_ready_node`, the new
        owner needs free capacity and compatible `hardware`.

        Raises:
            CapacityError: No node qualifies.
            ServiceUnavailableError: Every request failed.
        """
        last_error: AgentEnvError = CapacityError(f"no other node can adopt sandbox '{sandbox_id}'")
        target_node_ids = self._rank_target_nodes(
            owner_id, hardware, requires_ready_node=requires_ready_node
        )
        for node_id in target_node_ids[:_MAX_REASSIGN_ATTEMPTS]:
            try:
                if node_id == self.membership.node_id:
                    await self.adopter.adopt_sandbox(sandbox_id, owner_id)
                else:
                    self.membership.node_selector.record_placement(
                        node_id, int(requires_ready_node)
                    )
                    query = f"owner={owner_id}&run={requires_ready_node:d}"
                    route = f"PUT /fleet/sandboxes/{sandbox_id}?{query}"
                    response = await self.peer_client.send_request(node_id, route)
                    response.raise_for_status()
                return
            except ServiceUnavailableError as error:
                last_error = error
        raise last_error

    async def migrate_sandbox(self, sandbox: Sandbox, *, for_resume: bool = False) -> None:
        """Migrate `sandbox` to another node. Its requests wait, and are then forwarded there.

        With `for_resume`, the new owner must be able to run `sandbox`, and nothing is migrated if
        it is already running.
        """
        sandbox_id = sandbox.record.id
        local_node_id = self.membership.node_id

        async def transfer_ownership() -> None:
            requires_ready_node = for_resume or sandbox.status is SandboxStatus.RUNNING
            await self.ownership.publish_for_migration(sandbox)
            await self.reassign_sandbox(
                sandbox_id,
                local_node_id,
                sandbox.record.snapshot.hardware,
                requires_ready_node=requires_ready_node,
            )
            # This call raises `RestartingError` if the transfer succeeded.
            await self.ownership.verify_claim(sandbox)
            raise ServiceUnavailableError(f"the target node did not adopt sandbox '{sandbox_id}'")

        await sandbox.wait_for_recovery()
        if sandbox.status is SandboxStatus.RUNNING:
            if not self._rank_target_nodes(local_node_id, self.hardware, requires_ready_node=True):
                raise CapacityError("no other node has free capacity and compatible hardware")
            # These layers contain most of the data, and are uploaded before the VM is stopped.
            layers = sandbox.vm.origin_snapshot.layers
            with self.store.reference_layers(layers):
                await self.replicator.upload_layers(layers)
        async with self.ownership.get_transfer_lock(sandbox_id):
            if not (for_resume and sandbox.status is SandboxStatus.RUNNING):
                await sandbox.migrate(transfer_ownership)

    async def migrate_all_sandboxes(self) -> dict[str, str]:
        """Migrate every sandbox, and return the error message of each failure by sandbox ID."""
        failures: dict[str, str] = {}
        semaphore = trio.Semaphore(_MAX_CONCURRENT_MIGRATIONS)

        async def migrate_or_record_failure(sandbox: Sandbox) -> None:
            async with semaphore:
                try:
                    await self.migrate_sandbox(sandbox)
                except (AgentEnvError, OSError) as error:
                    if sandbox.status is not SandboxStatus.ENDED:
                        failures[sandbox.record.id] = str(error)

        while pending_sandboxes := [
            sandbox for sandbox in self.sandbox_manager if sandbox.record.id not in failures
        ]:
            async with open_task_group() as nursery:
                for sandbox in pending_sandboxes:
                    nursery.start_soon(migrate_or_record_failure, sandbox)
            # Forks that were in progress add sandboxes for the next iteration.
            await self.sandbox_manager.pending_creations.wait_until_idle()
        return failures

    async def reassign_offered_sandboxes(self, failed_node_id: str) -> list[AgentEnvError]:
        """Reassign a failed node's offered sandboxes so that lists include them. Return errors."""
        errors = []
        claims = await self.ownership.list_node_claims(failed_node_id)
        for sandbox_id, (_, claim, _) in claims.items():
            if not claim.manifest_id:
                continue
            log_fields = {"sandbox_id": sandbox_id}
            log.info("reassigning the sandbox: node %s is down", failed_node_id, extra=log_fields)
            try:
                await self.reassign_sandbox(
                    sandbox_id, failed_node_id, claim.hardware, requires_ready_node=False
                )
            except AgentEnvError as error:
                log.warning("failed to reassign the sandbox: %s", error, extra=log_fields)
                errors.append(error)
        return errors
