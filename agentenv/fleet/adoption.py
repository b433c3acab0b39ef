"""Adoption of offered sandboxes, and reconciliation of this node's claims with etcd."""

from collections.abc import Container
from contextlib import suppress
from functools import partial

import trio
from attrs import evolve, frozen

from agentenv.errors import NotFoundError, RestartingError
from agentenv.fleet.cluster.etcd import EtcdClient, EtcdItem
from agentenv.fleet.cluster.etcd_schema import EtcdKey, SandboxClaim, get_origin_node_id
from agentenv.fleet.ownership import FleetOwnership
from agentenv.fleet.retry_queue import RetryQueue
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.record import SandboxRecord
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.storage.database.records import RecordDatabase
from agentenv.storage.layers.store import LayerStore


@frozen
class SandboxAdopter:
    """Makes this node the owner of sandboxes whose claims contain an offer."""

    _node_id: str
    _etcd: EtcdClient
    _replicator: LayerReplicator
    _ownership: FleetOwnership
    _sandbox_manager: SandboxManager
    _store: LayerStore
    _database: RecordDatabase
    _retry_queue: RetryQueue

    async def adopt_sandbox(self, sandbox_id: str, owner_id: str) -> None:
        """Adopt a sandbox that node `owner_id` or this node has offered.

        Do nothing if this node already has the sandbox, or if the offer no longer exists.
        """
        async with self._ownership.get_transfer_lock(sandbox_id):
            if local_sandbox := self._sandbox_manager.get_sandbox(sandbox_id):
                # If `local_sandbox` is stale, `verify_claim` discards it and raises.
                with suppress(NotFoundError, RestartingError):
                    await self._ownership.verify_claim(local_sandbox)
                    return
            claim = await self._ownership.get_claim(sandbox_id)
            if not (
                claim
                and claim.value.manifest_id
                and claim.value.node_id in (owner_id, self._node_id)
            ):
                return
            with self._store.reference_layers() as references:
                manifest = await self._replicator.import_publication(
                    claim.value.manifest_id, claim, references
                )
                if manifest:
                    assert manifest.sandbox_record
                    record = evolve(manifest.sandbox_record, is_offered=True)
                    with trio.CancelScope(shield=True):
                        await self._acquire_claim(record, claim)

    async def _acquire_claim(self, record: SandboxRecord, claim: EtcdItem[SandboxClaim]) -> None:
        """Transfer `claim` to this node, and store `record` if the transaction succeeds.

        The claim keeps its offer, so a crash before `record` is stored causes no data loss.
        """
        # After a crash, an older local record of this sandbox would be mistaken for `record`.
        await self._database.flush()
        changes: dict[str, object] = {claim.key: evolve(claim.value, node_id=self._node_id)}
        if record.idempotency_key:
            changes[f"{EtcdKey.IDEMPOTENCY_OWNER}{record.idempotency_key.value}"] = self._node_id
        if not await self._etcd.commit_changes(changes, {claim.key: claim.revision}):
            return
        sandbox = await self._sandbox_manager.adopt_sandbox(record)
        sandbox.is_published = True
        self._ownership.record_claim(record.id)
        self._ownership.record_published_layers(record.id, record.layers)
        if sandbox.status is SandboxStatus.RUNNING:
            with suppress(NotFoundError, RestartingError):
                await sandbox.retract_offer()  # This operation is queued behind the VM's launch.

    async def reconcile_claims(self) -> None:
        """Make etcd and this node's records consistent after a period without a lease."""
        claims = await self._ownership.list_node_claims(self._node_id)
        await self._verify_local_sandboxes(claims)
        await self._resolve_orphaned_claims(claims)
        await self._release_unused_idempotency_keys()

    async def _verify_local_sandboxes(self, claimed_ids: Container[str]) -> None:
        """Create missing claims, and discard the sandboxes that other nodes have adopted."""
        for sandbox in self._sandbox_manager:
            record = sandbox.record
            if record.id in claimed_ids:
                self._ownership.record_claim(record.id)
            elif record.is_offered or get_origin_node_id(record.id) != self._node_id:
                with suppress(NotFoundError, RestartingError):
                    await self._ownership.verify_claim(sandbox)
                    # etcd lacks the idempotency key of a sandbox that predates this node's join.
                    if record.idempotency_key:
                        key = f"{EtcdKey.IDEMPOTENCY_OWNER}{record.idempotency_key.value}"
                        await self._etcd.commit_changes({key: self._node_id}, {key: 0})

    async def _resolve_orphaned_claims(self, claims: dict[str, EtcdItem[SandboxClaim]]) -> None:
        """Adopt the sandbox of each claim with no local record, or delete it if it has no offer."""
        for sandbox_id, claim in claims.items():
            if self._sandbox_manager.get_sandbox(sandbox_id):
                continue
            if claim.value.manifest_id:
                self._retry_queue.submit(
                    f"adopt {sandbox_id}", partial(self.adopt_sandbox, sandbox_id, self._node_id)
                )
            else:
                await self._etcd.commit_changes({claim.key: None}, {claim.key: claim.revision})

    async def _release_unused_idempotency_keys(self) -> None:
        for etcd_key, owner_id, _ in await self._etcd.scan_prefix(EtcdKey.IDEMPOTENCY_OWNER, str):
            key = etcd_key.removeprefix(EtcdKey.IDEMPOTENCY_OWNER)
            if owner_id == self._node_id and not self._sandbox_manager.has_idempotency_key(key):
                self._ownership.release_idempotency_key(key)
