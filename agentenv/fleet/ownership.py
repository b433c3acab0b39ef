"""The ownership protocol, which ensures that a sandbox never runs on two nodes.

A sandbox belongs to the node in its ID, unless a claim in etcd names another node. The owner
*offers* a sandbox that is paused and published, by writing its manifest's ID to the claim. Any node
may then acquire the claim. The owner retracts the offer before it changes or resumes the sandbox.
Each of these steps is a transaction on the claim's revision, so only one of two concurrent steps
succeeds. Ownership depends on no lease or clock, and a running sandbox is never adopted.

The owner sets `is_offered` in its record after the claim exists, and before it writes the offer to
etcd. So if a rejoining node finds `is_offered` and no claim, another node has adopted the sandbox
and terminated it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

import trio

from agentenv.concurrency import KeyedLock
from agentenv.errors import (
    ConflictError,
    NotFoundError,
    RestartingError,
    ServiceUnavailableError,
    StorageError,
)
from agentenv.fleet.cluster.etcd import EtcdClient, EtcdItem
from agentenv.fleet.cluster.etcd_schema import (
    NODE_ID_LENGTH,
    EtcdKey,
    SandboxClaim,
    get_origin_node_id,
)
from agentenv.fleet.retry_queue import RetryQueue
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.sandbox.index import SandboxIndex
from agentenv.sandbox.record import SandboxRecord, generate_id
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.state_machine import SandboxStatus, create_not_found_error
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore

_PUBLISH_DELAY_SECONDS = 0.5
"""The delay before a paused sandbox is published, so that a short pause causes no upload."""


def _get_claim_key(sandbox_id: str) -> str:
    return f"{EtcdKey.CLAIM}{sandbox_id}"


class FleetOwnership:
    """Implements `SandboxOwnership` with claims in etcd, and publishes paused sandboxes."""

    def __init__(
        self,
        node_id: str,
        etcd: EtcdClient,
        replicator: LayerReplicator,
        sandbox_index: SandboxIndex,
        store: LayerStore,
        retry_queue: RetryQueue,
    ) -> None:
        self._sandbox_index = sandbox_index
        self._node_id = node_id
        self._etcd = etcd
        self._replicator = replicator
        self._store = store
        self._retry_queue = retry_queue
        self._claimed_sandbox_ids: set[str] = set()
        self._published_layer_references: dict[str, LayerReferences] = {}
        """Each sandbox's last published layers, whose blocks its next upload mostly reuses."""
        self._transfer_locks = KeyedLock()

    def generate_sandbox_id(self) -> str:
        """Return a new sandbox ID that contains this node's ID."""
        return f"i{self._node_id}{generate_id()[NODE_ID_LENGTH:]}"

    def get_transfer_lock(self, sandbox_id: str) -> trio.Lock:
        """Return the lock that is held while the sandbox migrates to or from this node."""
        return self._transfer_locks.get_lock(sandbox_id)

    def is_transfer_in_progress(self, sandbox_id: str) -> bool:
        """Return whether a task holds the sandbox's transfer lock."""
        return self._transfer_locks.is_locked(sandbox_id)

    async def get_claim(self, sandbox_id: str) -> EtcdItem[SandboxClaim] | None:
        """Read the sandbox's claim from etcd, or return None if it has no claim."""
        return await self._etcd.get_item(_get_claim_key(sandbox_id), SandboxClaim)

    async def list_node_claims(self, node_id: str) -> dict[str, EtcdItem[SandboxClaim]]:
        """Return the claims that name `node_id`, by sandbox ID. This scans all claims."""
        claims = await self._etcd.scan_prefix(EtcdKey.CLAIM, SandboxClaim)
        return {
            claim.key.removeprefix(EtcdKey.CLAIM): claim
            for claim in claims
            if claim.value.node_id == node_id
        }

    async def may_exist_elsewhere(self, sandbox_id: str) -> bool:
        """Return whether another node may have the sandbox. Assume so if etcd is unavailable."""
        if get_origin_node_id(sandbox_id) == self._node_id:
            with suppress(ServiceUnavailableError):
                return bool(await self.get_claim(sandbox_id))
        return True

    def notify_state_change(self, sandbox: Sandbox) -> None:
        """Schedule the publication of a paused `sandbox`, or the cleanup of a terminated one."""
        sandbox_id = sandbox.record.id
        if sandbox.status is SandboxStatus.PAUSED and not sandbox.is_published:
            self._retry_queue.submit(
                f"publish {sandbox_id}",
                partial(self._publish_sandbox, sandbox),
                _PUBLISH_DELAY_SECONDS,
            )
        elif sandbox.status is SandboxStatus.ENDED and not self._sandbox_index.get(sandbox_id):
            if references := self._published_layer_references.pop(sandbox_id, None):
                references.close()
            if sandbox_id in self._claimed_sandbox_ids and not sandbox.has_migrated:
                self._retry_queue.submit(
                    f"delete the claim of {sandbox_id}", partial(self._delete_claim, sandbox_id)
                )
            if idempotency_key := sandbox.record.idempotency_key:
                self.release_idempotency_key(idempotency_key.value)
            self._claimed_sandbox_ids.discard(sandbox_id)

    async def verify_claim(self, sandbox: Sandbox) -> EtcdItem[SandboxClaim]:
        """Return this node's claim on `sandbox`, and create the claim if there has been none.

        Raises:
            RestartingError: Another node has adopted `sandbox`, so the local copy was discarded.
            NotFoundError: `sandbox` has terminated.
        """
        sandbox_id = sandbox.record.id
        claim_key = _get_claim_key(sandbox_id)
        while True:
            was_offered = sandbox.record.is_offered
            claim = await self.get_claim(sandbox_id)
            if claim and claim.value.node_id == self._node_id:
                self._claimed_sandbox_ids.add(sandbox_id)
                return claim
            if claim or was_offered:
                sandbox.mark_migrated()
            if sandbox.status is SandboxStatus.ENDED:
                if sandbox.has_migrated:
                    raise DisconnectReason.MIGRATED.create_error()
                raise create_not_found_error(sandbox_id)
            self._claimed_sandbox_ids.add(sandbox_id)
            await self._etcd.commit_changes(
                {claim_key: SandboxClaim(self._node_id)}, {claim_key: 0}
            )

    async def retract_offer(self, sandbox: Sandbox) -> None:
        """Remove the offer from the claim on `sandbox`, or raise as `verify_claim` does.

        A claim without an offer is rewritten too, to invalidate an offer that is still in flight.
        """
        while True:
            key, _, revision = await self.verify_claim(sandbox)
            if await self._etcd.commit_changes({key: SandboxClaim(self._node_id)}, {key: revision}):
                return

    def record_claim(self, sandbox_id: str) -> None:
        """Record that this node has a claim in etcd to delete when the sandbox terminates."""
        self._claimed_sandbox_ids.add(sandbox_id)

    def get_published_layers(self, sandbox_id: str | None) -> list[str]:
        """Return the names of the layers that were last published for the sandbox."""
        references = self._published_layer_references.get(sandbox_id or "")
        return list(references.layer_names) if references else []

    def record_published_layers(self, sandbox_id: str | None, layers: tuple[str, ...]) -> None:
        """Reference `layers` until the sandbox is published again or terminates."""
        if sandbox_id and self._sandbox_index.get(sandbox_id):
            # The previous references are closed last, so layers in both sets are not deleted.
            with self._published_layer_references.pop(sandbox_id, None) or nullcontext():
                self._published_layer_references[sandbox_id] = self._store.reference_layers(
                    layers, keep_open=False
                )

    async def wait_until_published(self, sandbox: Sandbox) -> None:
        """Publish `sandbox` without delay, and raise the error of a failed attempt.

        Raises:
            ConflictError: `sandbox` is not paused.
        """
        while not sandbox.is_published:
            if sandbox.status is not SandboxStatus.PAUSED:
                raise ConflictError(f"sandbox '{sandbox.record.id}' is not paused")
            await self._retry_queue.submit_and_wait(
                f"publish {sandbox.record.id}", partial(self._publish_sandbox, sandbox)
            )

    async def _publish_sandbox(self, sandbox: Sandbox) -> None:
        """Upload and offer `sandbox`. Only the offer, not the upload, blocks other operations."""
        if sandbox.status is not SandboxStatus.PAUSED or sandbox.is_published:
            return
        uploaded_record = sandbox.record

        async def offer_if_unchanged(manifest_id: str) -> None:
            if sandbox.record is uploaded_record:
                await self._commit_offer(sandbox, manifest_id)

        with suppress(NotFoundError, RestartingError):
            async with self._open_publication(uploaded_record) as manifest_id:
                await sandbox.run_offer(partial(offer_if_unchanged, manifest_id))

    async def publish_for_migration(self, sandbox: Sandbox) -> None:
        """Upload and offer `sandbox` from within its migration operation."""
        if not sandbox.is_published:
            async with self._open_publication(sandbox.record) as manifest_id:
                await self._commit_offer(sandbox, manifest_id)

    @asynccontextmanager
    async def _open_publication(self, record: SandboxRecord) -> AsyncIterator[str]:
        if record.journal_name:
            raise StorageError(
                f"the disk of sandbox '{record.id}' has not been recovered; resume it first"
            )
        previous_layers = self.get_published_layers(record.id)
        async with self._replicator.open_publication(
            record.snapshot, record, previous_layers
        ) as manifest_id:
            self.record_published_layers(record.id, record.layers)
            yield manifest_id

    async def _commit_offer(self, sandbox: Sandbox, manifest_id: str) -> None:
        claim = SandboxClaim(self._node_id, manifest_id, sandbox.record.snapshot.hardware)
        while not sandbox.is_published:
            key, _, revision = await self.verify_claim(sandbox)
            await sandbox.mark_offered()
            sandbox.is_published = bool(
                await self._etcd.commit_changes({key: claim}, {key: revision})
            )

    async def _delete_claim(self, sandbox_id: str) -> None:
        async with self.get_transfer_lock(sandbox_id):
            claim = await self.get_claim(sandbox_id)
            if (
                claim
                and claim.value.node_id == self._node_id
                and not self._sandbox_index.get(sandbox_id)
            ):
                await self._etcd.commit_changes({claim.key: None}, {claim.key: claim.revision})

    def release_idempotency_key(self, key: str) -> None:
        """Schedule the deletion of `key` and its response from etcd, unless `key` is in use."""
        self._retry_queue.submit(
            f"release idempotency key {key}", partial(self._delete_idempotency_key, key)
        )

    async def _delete_idempotency_key(self, key: str) -> None:
        owner_item = await self._etcd.get_item(f"{EtcdKey.IDEMPOTENCY_OWNER}{key}", str)
        if (
            owner_item
            and owner_item.value == self._node_id
            and not self._sandbox_index.has_idempotency_key(key)
        ):
            deletions = dict.fromkeys([owner_item.key, f"{EtcdKey.IDEMPOTENCY_RESPONSE}{key}"])
            await self._etcd.commit_changes(deletions, {owner_item.key: owner_item.revision})
