"""Reads of a published layer: from the chunk cache, else a peer, else the shared store.

All calls block, and any thread may make them. Every block is verified against its digest.
"""

import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate, batched, chain, groupby, pairwise

from attrs import frozen

from agentenv import telemetry
from agentenv.errors import ServiceUnavailableError, StorageError
from agentenv.fleet.store import formats, upload
from agentenv.fleet.store.bucket import Bucket
from agentenv.fleet.store.formats import BlockIndex, ByteSpan, LayerAddress, StoredBlock
from agentenv.storage.layers.chunk_cache import ChunkCache, ChunkReader

MAX_BLOCKS_PER_REQUEST = 32
_FETCH_THREAD_COUNT = 8
_MAX_PREFETCH_BLOCKS = 512
_READ_RECORDING_SECONDS = 5
_INDEX_IDLE_TIMEOUT_SECONDS = 300


@frozen
class BlockSources:
    """The sources from which a `StoredLayer` reads blocks."""

    bucket: Bucket
    chunk_cache: ChunkCache
    fetch_from_peer: Callable[[str, str, Sequence[ByteSpan]], bytes | None]
    """A function from a node ID, a layer name and spans of its file to their bytes, or None."""


class StoredLayer:
    """Implements `RemoteCopy` for a layer in the shared store.

    Reads raise `ServiceUnavailableError` if the store is unavailable, and `StorageError` if an
    object is missing or corrupt.
    """

    def __init__(self, layer_name: str, address: LayerAddress, block_sources: BlockSources) -> None:
        self.size = address.size_bytes
        self.outage_reason: str | None = None
        self._peer_ids: Sequence[str] = ()
        self._layer_name = layer_name
        self._address = address
        self._index_key = formats.get_object_key(address.id, "index")
        self._prefetch_list_key = formats.get_object_key(address.id, "hot")
        self._block_sources = block_sources
        self._load_lock = threading.Lock()
        self._index_and_reader: tuple[BlockIndex, ChunkReader] | None = None
        self._is_prefetched = False
        self._recorded_block_numbers: dict[int, None] = {}
        """The set of block numbers that were read before `_recording_deadline`."""
        self._recording_deadline = 0.0
        self._last_used_at = 0.0

    def set_peers(self, peer_ids: Sequence[str]) -> None:
        """Set the nodes that probably have the layer. They are tried in order before the store."""
        self._peer_ids = peer_ids

    def _download_object(self, key: str, span: ByteSpan | None = None) -> bytes | None:
        try:
            data = self._block_sources.bucket.get_object(key, span)
        except ServiceUnavailableError as error:
            self.outage_reason = str(error)
            raise
        self.outage_reason = None
        telemetry.LAYER_TRANSFER_BYTES.labels("from_store").inc(len(data or b""))
        return data

    def read_index(self) -> BlockIndex:
        """Return the layer's block index, from the chunk cache or else from the shared store."""
        digest = self._address.index_digest
        chunk_cache = self._block_sources.chunk_cache
        data = chunk_cache.get(digest)
        if not data:
            data = self._download_object(self._index_key)
            if data and formats.compute_digest(data) != digest:
                raise StorageError(f"{self._index_key} in the shared store is corrupt")
            chunk_cache.put(digest, data or b"")
        return formats.decode_document(data, BlockIndex, self._index_key)

    def _load_index_and_reader(self) -> tuple[BlockIndex, ChunkReader]:
        self._last_used_at = time.monotonic()
        with self._load_lock:
            # `unload_idle_index` may clear the attribute concurrently, so it is read only once.
            if index_and_reader := self._index_and_reader:
                return index_and_reader
            index = self.read_index()
            reader = ChunkReader(
                self._block_sources.chunk_cache,
                len(index.blocks),
                lambda block_number: index.blocks[block_number].digest,
                self._fetch_blocks,
            )
            self._index_and_reader = index, reader
            return index, reader

    def _load_block_metadata(self) -> list[StoredBlock]:
        return self._load_index_and_reader()[0].blocks

    def unload_idle_index(self) -> None:
        """Free the index if it has not been used for `_INDEX_IDLE_TIMEOUT_SECONDS`."""
        if time.monotonic() > self._last_used_at + _INDEX_IDLE_TIMEOUT_SECONDS:
            self._index_and_reader = None
            self._is_prefetched = False

    def list_data_ranges(self) -> list[ByteSpan]:
        return [(block.start, block.end) for block in self._load_block_metadata()]

    def _find_overlapping_blocks(self, offset: int, length: int) -> range:
        blocks = self._load_block_metadata()
        return range(
            bisect_right(blocks, offset, key=lambda block: block.end),
            bisect_left(blocks, offset + length, key=lambda block: block.start),
        )

    def _assemble_range(
        self, offset: int, length: int, block_numbers: range, chunks: list[bytes]
    ) -> bytes:
        """Return `length` bytes at `offset`. `chunks` contains the data of `block_numbers`."""
        data = bytearray(length)
        blocks = self._load_block_metadata()
        for block_number, chunk in zip(block_numbers, chunks, strict=True):
            block = blocks[block_number]
            start = max(block.start, offset)
            end = min(block.end, offset + length)
            overlap = memoryview(chunk)[start - block.start : end - block.start]
            data[start - offset : end - offset] = overlap
        return bytes(data)

    def read_range(self, offset: int, length: int) -> bytes:
        block_numbers = self._find_overlapping_blocks(offset, length)
        if (
            len(self._recorded_block_numbers) < _MAX_PREFETCH_BLOCKS
            and time.monotonic() < self._recording_deadline
        ):
            self._recorded_block_numbers |= dict.fromkeys(block_numbers)
        _, reader = self._load_index_and_reader()
        chunks = reader.read_chunks(block_numbers)
        return self._assemble_range(offset, length, block_numbers, chunks)

    def read_cached_range(self, offset: int, length: int) -> bytes | None:
        """Return the range if all its blocks are cached, and otherwise None.

        A peer's request never causes a download, because the peer reads the store faster directly.
        """
        if not self._index_and_reader:
            return None
        block_numbers = self._find_overlapping_blocks(offset, length)
        blocks = self._load_block_metadata()
        chunks = []
        for block_number in block_numbers:
            chunk = self._block_sources.chunk_cache.get(blocks[block_number].digest)
            if not chunk:
                return None
            chunks.append(chunk)
        return self._assemble_range(offset, length, block_numbers, chunks)

    def iterate_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and data of every block, bypassing the chunk cache."""
        blocks = self._load_block_metadata()
        batch_size = _FETCH_THREAD_COUNT * MAX_BLOCKS_PER_REQUEST
        with ThreadPoolExecutor(_FETCH_THREAD_COUNT) as executor:
            for batch in batched(range(len(blocks)), batch_size, strict=False):
                block_ranges = list(_group_consecutive_numbers(batch))
                chunks = chain.from_iterable(executor.map(self._fetch_blocks, block_ranges))
                offsets = (blocks[block_number].start for block_number in batch)
                yield from zip(offsets, chunks, strict=True)

    def prefetch(self) -> None:
        """Fetch the blocks in the layer's prefetch list into the chunk cache.

        If the store has no list yet, record this launch's reads for `upload_prefetch_list`.
        """
        index, reader = self._load_index_and_reader()
        if self._is_prefetched:
            return
        with suppress(StorageError):  # Prefetching is only an optimization.
            data = self._download_object(self._prefetch_list_key)
            self._is_prefetched = True
            if data is None:
                self._recording_deadline = time.monotonic() + _READ_RECORDING_SECONDS
                return
            prefetch_list = formats.decode_document(data, list[int], self._prefetch_list_key)
            block_ranges = _group_consecutive_numbers(
                number for number in prefetch_list if 0 <= number < len(index.blocks)
            )
            with ThreadPoolExecutor(_FETCH_THREAD_COUNT) as executor:
                list(executor.map(partial(reader.read_chunks, readahead=False), block_ranges))

    @property
    def has_new_prefetch_list(self) -> bool:
        """Whether a recording of reads has finished, and has not been uploaded yet."""
        return bool(self._recorded_block_numbers) and time.monotonic() > self._recording_deadline

    def upload_prefetch_list(self) -> None:
        """Upload the recorded block numbers, so that later launches on any node prefetch them."""
        block_numbers = sorted(self._recorded_block_numbers)
        self._recorded_block_numbers = {}
        data = formats.encode_document(block_numbers)
        upload.upload_object(self._block_sources.bucket, self._prefetch_list_key, data)

    def _fetch_blocks(self, block_numbers: range) -> list[bytes]:
        index, _ = self._load_index_and_reader()
        blocks = index.blocks[block_numbers.start : block_numbers.stop]
        for peer_id in self._peer_ids:
            if chunks := self._fetch_peer_blocks(peer_id, blocks):
                return chunks
        return [
            chunk
            for group in _group_contiguous_blocks(blocks)
            for chunk in self._download_pack_blocks(index.pack_keys[group[0].pack_index], group)
        ]

    def _fetch_peer_blocks(self, peer_id: str, blocks: list[StoredBlock]) -> list[bytes] | None:
        """Return the data of each block, or None if the peer lacks any or sends corrupt data."""
        spans = [(block.start, block.end) for block in blocks]
        data = self._block_sources.fetch_from_peer(peer_id, self._layer_name, spans)
        if not data:
            return None
        boundaries = accumulate((end - start for start, end in spans), initial=0)
        chunks = [data[start:end] for start, end in pairwise(boundaries)]
        if list(map(formats.compute_digest, chunks)) != [block.digest for block in blocks]:
            return None
        telemetry.LAYER_TRANSFER_BYTES.labels("from_peers").inc(len(data))
        return chunks

    def _download_pack_blocks(self, pack_key: str, blocks: list[StoredBlock]) -> Iterator[bytes]:
        """Download `blocks`, which are contiguous in the pack, and yield the data of each."""
        span_start = blocks[0].pack_offset
        span_end = blocks[-1].pack_offset + blocks[-1].compressed_bytes
        pack_data = self._download_object(pack_key, (span_start, span_end))
        if pack_data is None:
            raise StorageError(f"{pack_key} is missing from the shared store")
        for block in blocks:
            frame_start = block.pack_offset - span_start
            frame = pack_data[frame_start : frame_start + block.compressed_bytes]
            data = b""
            with suppress(zstd.ZstdError):
                data = zstd.ZstdDecompressor().decompress(frame, max_length=block.end - block.start)
            if formats.compute_digest(data) != block.digest:
                raise StorageError(
                    f"{pack_key} in the shared store is corrupt at byte {block.pack_offset}"
                )
            yield data


def _group_consecutive_numbers(block_numbers: Iterable[int]) -> Iterator[range]:
    """Yield ranges of consecutive numbers, split at multiples of `MAX_BLOCKS_PER_REQUEST`."""

    def compute_group_key(entry: tuple[int, int]) -> tuple[int, int]:
        position, block_number = entry
        return block_number - position, block_number // MAX_BLOCKS_PER_REQUEST

    for _, entries in groupby(enumerate(block_numbers), compute_group_key):
        group = [block_number for _, block_number in entries]
        yield range(group[0], group[-1] + 1)


def _group_contiguous_blocks(blocks: list[StoredBlock]) -> list[list[StoredBlock]]:
    """Split `blocks` into groups that are each contiguous in one pack."""
    groups = [blocks[:1]]
    for previous, block in pairwise(blocks):
        previous_end = previous.pack_offset + previous.compressed_bytes
        if block.pack_index != previous.pack_index or block.pack_offset != previous_end:
            groups.append([])
        groups[-1].append(block)
    return groups
