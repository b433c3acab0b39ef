"""Replication of layers through the shared store: publication, import and local eviction.

A node *pins* a publication in etcd before it uploads or reads any of its objects, and keeps the pin
for as long as it references the layer. So the node's local file is only a cache.
"""

import math
import shutil
from collections.abc import AsyncIterator, Container, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import batched
from typing import Annotated, Any, NamedTuple

import trio
from attrs import frozen

from agentenv.concurrency import KeyedLock, open_task_group, run_in_thread
from agentenv.errors import ServiceUnavailableError
from agentenv.fleet.cluster.etcd import MAX_TRANSACTION_OPERATIONS, EtcdClient, EtcdItem
from agentenv.fleet.cluster.etcd_schema import EtcdKey
from agentenv.fleet.store import formats, upload
from agentenv.fleet.store.download import BlockSources, StoredLayer
from agentenv.fleet.store.formats import BlockIndex, ByteSpan, LayerAddress, PublicationManifest
from agentenv.sandbox.record import SandboxRecord
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.storage.formats.manifest import Snapshot
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore
from agentenv.validation import json_key

_MAX_CONCURRENT_UPLOADS = 4
_MAX_PEERS_PER_LAYER = 3
_MAX_COMMIT_DELAY_SECONDS = 600
"""The assumed maximum delay between a failed request and the commit of its transaction."""


@frozen
class _ReplicaRecord:
    """The address and pin of a local layer's replica in the shared store."""

    id: Annotated[str, json_key("id")]
    """The layer's name."""
    address: Annotated[LayerAddress, json_key("address")]
    pin_key: Annotated[str, json_key("pin")]
    layers: Annotated[tuple[str, ...], json_key("layers")] = ()
    """The layers that the record references. Always empty, so it does not prevent deletion."""


class _Replica(NamedTuple):
    record: _ReplicaRecord
    stored_layer: StoredLayer


class LayerReplicator:
    """Publishes this node's layers, imports those of other nodes, and maintains their pins."""

    def __init__(
        self,
        node_id: str,
        etcd: EtcdClient,
        block_sources: BlockSources,
        store: LayerStore,
        database: RecordDatabase,
    ) -> None:
        self._node_id = node_id
        self._etcd = etcd
        self._block_sources = block_sources
        self._store = store
        self._database = database
        self._pin_prefix = f"{EtcdKey.PIN}{node_id}/"
        self._replica_table = RecordTable(database, "copy", _ReplicaRecord)
        self._replicas: dict[str, _Replica] = {}
        self._temporary_pin_deadlines: dict[str, float] = {}
        """By pin key, the time until which the pin is kept even if no replica uses it."""
        self._layer_locks = KeyedLock()
        self._upload_semaphore = trio.Semaphore(_MAX_CONCURRENT_UPLOADS)
        for record in self._replica_table.load_records():
            if store.reference_counter.get_reference_count(record.id):
                self._register_replica(record)
            else:
                self._replica_table.delete(record.id, retry_on_failure=True)

    def _register_replica(self, record: _ReplicaRecord) -> None:
        stored_layer = StoredLayer(record.id, record.address, self._block_sources)
        self._replicas[record.id] = _Replica(record, stored_layer)
        self._store.remote_sources.add_copy(record.id, stored_layer, self._remove_replica)

    def _remove_replica(self, layer_name: str) -> None:
        del self._replicas[layer_name]
        # The database is closed if the node is stopping. The next start deletes the record.
        with suppress(trio.ClosedResourceError):
            self._replica_table.delete(layer_name, retry_on_failure=True)

    def _save_replica(self, record: _ReplicaRecord) -> None:
        if record.id not in self._replicas:
            self._replica_table.put(record, retry_on_failure=True)
            self._register_replica(record)

    @asynccontextmanager
    async def _pin_publications(
        self, publication_ids: Sequence[str], expected_revisions: Mapping[str, int] = {}
    ) -> AsyncIterator[list[str] | None]:
        """Yield a new pin's key for each publication, or None if `expected_revisions` are stale.

        After the block, `delete_unused_pins` deletes each pin that no replica uses.
        """
        pins = {
            f"{self._pin_prefix}{formats.generate_publication_id()}": publication_id
            for publication_id in publication_ids
        }
        member_key = f"{EtcdKey.MEMBER}{self._node_id}"
        self._temporary_pin_deadlines |= dict.fromkeys(pins, math.inf)
        retention_seconds = 0
        is_pinned = True
        try:
            for batch in batched(pins.items(), MAX_TRANSACTION_OPERATIONS, strict=False):
                if not await self._etcd.commit_changes(
                    dict(batch), expected_revisions, required_keys=[member_key]
                ):
                    is_pinned = False
            if not is_pinned and not await self._etcd.get_item(member_key, dict):
                raise ServiceUnavailableError(
                    f"node {self._node_id} has been removed from its fleet"
                )
            yield list(pins) if is_pinned else None
        except BaseException:
            retention_seconds = _MAX_COMMIT_DELAY_SECONDS
            raise
        finally:
            deadline = trio.current_time() + retention_seconds
            self._temporary_pin_deadlines |= dict.fromkeys(pins, deadline)

    async def upload_layers(
        self, layer_names: Sequence[str], previous_layers: Iterable[str] = ()
    ) -> None:
        """Upload the layers that have no replica yet, reusing the blocks of `previous_layers`.

        The caller must hold references to the layers in both arguments.
        """
        missing_names = [name for name in dict.fromkeys(layer_names) if name not in self._replicas]
        if not missing_names:
            return
        await self._store.sync_layers(missing_names)
        replaced_layers = [
            self._replicas[name].stored_layer
            for name in set(previous_layers) - set(layer_names)
            if name in self._replicas
        ]
        async with self._upload_semaphore:
            previous_indexes = [await run_in_thread(layer.read_index) for layer in replaced_layers]
            layer_semaphore = trio.Semaphore(_MAX_CONCURRENT_UPLOADS)
            async with open_task_group() as nursery:
                for name in missing_names:
                    nursery.start_soon(self._upload_layer, name, previous_indexes, layer_semaphore)

    async def _upload_layer(
        self, layer_name: str, previous_indexes: list[BlockIndex], semaphore: trio.Semaphore
    ) -> None:
        async with self._layer_locks.get_lock(layer_name), semaphore:
            if layer_name in self._replicas:
                return
            publication_id = formats.generate_publication_id()
            async with self._pin_publications([publication_id]) as pin_keys:
                assert pin_keys
                address = await run_in_thread(
                    upload.upload_layer,
                    self._store.get_layer(layer_name),
                    self._block_sources.bucket,
                    publication_id,
                    previous_indexes,
                )
                self._save_replica(_ReplicaRecord(layer_name, address, pin_keys[0]))

    @asynccontextmanager
    async def open_publication(
        self,
        snapshot: Snapshot,
        sandbox_record: SandboxRecord | None,
        previous_layers: Iterable[str],
    ) -> AsyncIterator[str]:
        """Upload `snapshot` with its layers, and yield the publication ID of its manifest.

        The manifest is garbage-collected unless the block stores that ID in a claim or a template.
        """
        with self._store.reference_layers([*snapshot.layers, *previous_layers]):
            await self.upload_layers(snapshot.layers, previous_layers)
            addresses = {name: self._replicas[name].record.address for name in snapshot.layers}
            data = formats.encode_document(
                PublicationManifest(snapshot, addresses, self._node_id, sandbox_record)
            )
            publication_id = formats.generate_publication_id()
            async with self._pin_publications([publication_id]):
                key = formats.get_object_key(publication_id, "manifest")
                await run_in_thread(upload.upload_object, self._block_sources.bucket, key, data)
                yield publication_id

    async def import_publication(
        self,
        publication_id: str,
        root_item: EtcdItem[Any],
        references: LayerReferences,
        peer_ids: Iterable[str] = (),
    ) -> PublicationManifest | None:
        """Read a manifest, pin its layers, and make them readable on this node.

        Args:
            root_item: The claim or template that contains `publication_id`.
            references: The references to which the layers are added.
            peer_ids: The nodes other than the publisher that probably have the layers.

        Returns:
            The manifest, or None if `root_item` has changed in etcd.
        """
        key = formats.get_object_key(publication_id, "manifest")
        data = await run_in_thread(self._block_sources.bucket.get_object, key)
        if data is None:
            current_item = await self._etcd.get_item(root_item.key, dict)
            if not current_item or current_item.revision != root_item.revision:
                return None
        manifest = formats.decode_document(data, PublicationManifest, key)
        references.add(manifest.layers)
        await self._store.wait_for_deletion()
        new_addresses = {
            name: address for name, address in manifest.layers.items() if name not in self._replicas
        }
        async with self._pin_publications(
            [address.id for address in new_addresses.values()], {root_item.key: root_item.revision}
        ) as pin_keys:
            if pin_keys is None:
                return None
            for (name, address), pin_key in zip(new_addresses.items(), pin_keys, strict=True):
                self._save_replica(_ReplicaRecord(name, address, pin_key))
        source_node_ids = [
            node_id
            for node_id in dict.fromkeys([manifest.publisher_node_id, *peer_ids])
            if node_id != self._node_id
        ]
        for name in manifest.layers:
            self._replicas[name].stored_layer.set_peers(source_node_ids[:_MAX_PEERS_PER_LAYER])
        return manifest

    async def read_spans_for_peer(self, layer_name: str, spans: Sequence[ByteSpan]) -> bytes | None:
        """Return the concatenated `spans` of a published layer, or None unless all are local."""
        if layer_name not in self._replicas:
            return None
        stored_layer = self._replicas[layer_name].stored_layer
        layer = self._store.get_layer(layer_name)

        def read_spans() -> bytes | None:
            read_range = (
                stored_layer.read_cached_range if layer.remote_copy else layer.read_file_range
            )
            chunks = [read_range(start, end - start) for start, end in spans]
            return b"".join(filter(None, chunks)) if all(chunks) else None

        with self._store.reference_layers([layer_name]):
            if max(end for _, end in spans) > stored_layer.size:
                return None
            return await run_in_thread(read_spans)

    async def maintain_replicas(self) -> None:
        """Unload idle indexes, and upload the prefetch lists that launches have recorded."""
        for name in self._store.remote_sources.list_evictable_layers():
            self._replicas[name].stored_layer.unload_idle_index()
        names_with_prefetch_list = [
            name
            for name, replica in self._replicas.items()
            if replica.stored_layer.has_new_prefetch_list
        ]
        for name in names_with_prefetch_list:
            if name in self._replicas:
                with self._store.reference_layers([name]):
                    await run_in_thread(self._replicas[name].stored_layer.upload_prefetch_list)

    async def delete_unused_pins(self) -> None:
        """Delete this node's unused pins, including those from before a crash."""
        pins = await self._etcd.scan_prefix(self._pin_prefix, str)
        now = trio.current_time()
        self._temporary_pin_deadlines = {
            key: deadline
            for key, deadline in self._temporary_pin_deadlines.items()
            if deadline > now
        }
        used_keys = {replica.record.pin_key for replica in self._replicas.values()}
        used_keys.update(self._temporary_pin_deadlines)
        if unused_keys := [pin.key for pin in pins if pin.key not in used_keys]:
            # Without the flush, a crash could restore a replica record whose pin is deleted.
            await self._database.flush()
            for batch in batched(unused_keys, MAX_TRANSACTION_OPERATIONS, strict=False):
                await self._etcd.commit_changes(dict.fromkeys(batch))

    async def evict_layers(self, max_cache_bytes: int, required_layers: Container[str]) -> None:
        """Delete the local files of unused published layers, except `required_layers`.

        Eviction stops when those files occupy at most `max_cache_bytes`, and the free space is at
        least four times the layer store's reserve.
        """
        evictable_names = [
            name
            for name in self._store.remote_sources.list_evictable_layers()
            if name not in required_layers
        ]
        sizes_by_name = await run_in_thread(self._store.get_allocated_sizes, evictable_names)
        free_bytes = shutil.disk_usage(self._store.directory).free
        excess_bytes = max(
            sum(sizes_by_name.values()) - max_cache_bytes,
            4 * self._store.reserved_bytes - free_bytes,
        )
        if excess_bytes > 0 and sizes_by_name:
            await self._database.flush()  # Make the replica records durable before any deletion.
            for name, size_bytes in sizes_by_name.items():
                if excess_bytes > 0:
                    self._store.remote_sources.evict_layer(name)
                    excess_bytes -= size_bytes
