"""Upload of one layer to the shared store. All calls block, and run in Trio's worker threads."""

from collections import deque
from collections.abc import Iterable
from compression import zstd
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import trio

from agentenv import telemetry
from agentenv.fleet.store import formats
from agentenv.fleet.store.bucket import Bucket
from agentenv.fleet.store.formats import BlockIndex, LayerAddress, StoredBlock
from agentenv.linux.files import iterate_data_ranges
from agentenv.linux.scheduling import lower_thread_priority
from agentenv.storage.layers.layer import Layer

_PACK_SIZE_BYTES = 8 << 20
_MAX_PACKS_IN_FLIGHT = 3


def upload_object(bucket: Bucket, key: str, data: bytes) -> None:
    """Write an object to `bucket`, and add its size to the upload metric."""
    bucket.put_object(key, data)
    telemetry.LAYER_TRANSFER_BYTES.labels("uploaded").inc(len(data))


class _PackLocation(NamedTuple):
    pack_index: int
    pack_offset: int
    compressed_bytes: int


class _PackWriter:
    """Buffers blocks into packs, uploads them, and lists every pack that the index refers to."""

    def __init__(self, bucket: Bucket, publication_id: str, executor: ThreadPoolExecutor) -> None:
        self.pack_keys: list[str] = []
        self._bucket = bucket
        self._publication_id = publication_id
        self._executor = executor
        self._pending_uploads = deque[Future[None]]()
        self._reused_index_by_key: dict[str, int] = {}
        self._current_pack_index = -1
        self._buffer = bytearray()

    def reuse_pack(self, pack_key: str) -> int:
        """Add an earlier publication's pack to `pack_keys` once, and return its index."""
        if pack_key not in self._reused_index_by_key:
            self._reused_index_by_key[pack_key] = len(self.pack_keys)
            self.pack_keys.append(pack_key)
        return self._reused_index_by_key[pack_key]

    def append_block(self, compressed_block: bytes) -> _PackLocation:
        """Append a block to the current pack, or to a new pack if the current one is full."""
        if len(self._buffer) >= _PACK_SIZE_BYTES:
            self.flush_pack(_MAX_PACKS_IN_FLIGHT)
        if not self._buffer:
            self._current_pack_index = len(self.pack_keys)
            self.pack_keys.append("")  # The key contains the pack's digest, so it is set later.
        location = _PackLocation(self._current_pack_index, len(self._buffer), len(compressed_block))
        self._buffer += compressed_block
        return location

    def flush_pack(self, max_in_flight: int) -> None:
        """Start the current pack's upload, and wait until at most `max_in_flight` are pending."""
        if self._buffer:
            data = bytes(self._buffer)
            self._buffer = bytearray()
            key = formats.get_object_key(
                self._publication_id, f"{formats.compute_digest(data)}.pack"
            )
            self.pack_keys[self._current_pack_index] = key
            self._pending_uploads.append(
                self._executor.submit(upload_object, self._bucket, key, data)
            )
        while len(self._pending_uploads) > max_in_flight:
            self._pending_uploads.popleft().result()


@lower_thread_priority()
def upload_layer(
    layer: Layer, bucket: Bucket, publication_id: str, previous_indexes: Iterable[BlockIndex]
) -> LayerAddress:
    """Upload the packs and the index of `layer`, and return its address.

    Blocks in `previous_indexes` are not uploaded again, so the caller must keep those pinned.
    """
    previous_blocks_by_digest = {
        block.digest: (index.pack_keys[block.pack_index], block)
        for index in previous_indexes
        for block in index.blocks
    }
    spans = (
        formats.split_flat_layer(iterate_data_ranges(layer.fd))
        if layer.is_flat
        else formats.split_lsmt_layer(layer.entries, layer.file_size)
    )
    blocks: list[StoredBlock] = []
    locations_by_digest: dict[str, _PackLocation] = {}
    with ThreadPoolExecutor(_MAX_PACKS_IN_FLIGHT) as executor:
        pack_writer = _PackWriter(bucket, publication_id, executor)
        for start, end in spans:
            trio.from_thread.check_cancelled()
            data = layer.read_file_range(start, end - start)
            if data == bytes(len(data)):
                continue
            digest = formats.compute_digest(data)
            if digest in previous_blocks_by_digest:
                pack_key, block = previous_blocks_by_digest[digest]
                locations_by_digest[digest] = _PackLocation(
                    pack_writer.reuse_pack(pack_key), block.pack_offset, block.compressed_bytes
                )
            elif digest not in locations_by_digest:
                locations_by_digest[digest] = pack_writer.append_block(zstd.compress(data, level=1))
            blocks.append(StoredBlock(start, end, digest, *locations_by_digest[digest]))
        pack_writer.flush_pack(max_in_flight=0)
    index_data = formats.encode_document(BlockIndex(pack_writer.pack_keys, blocks))
    upload_object(bucket, formats.get_object_key(publication_id, "index"), index_data)
    return LayerAddress(publication_id, formats.compute_digest(index_data), layer.file_size)
