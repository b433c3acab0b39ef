"""A size-limited, thread-safe disk cache for chunks of remote blobs.

Each chunk is a file that begins with a checksum of its name and data. Files are not synced, and
there is no index: a partially written file fails its checksum when read, and is fetched again.
"""

import os
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from agentenv import telemetry
from agentenv.storage.formats.zfile import SeekableBlob, compute_crc32c

CHUNK_BYTES = 1 << 18
_CHECKSUM_BYTES = 4
_MAX_READAHEAD_CHUNKS = 16

RangeFetcher = Callable[[int, int], bytes]
"""Returns exactly the bytes at an offset and length, or raises an exception."""


def _compute_checksum(name: str, data: bytes) -> bytes:
    return compute_crc32c(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _get_chunk_indexes(offset: int, length: int) -> range:
    return range(offset // CHUNK_BYTES, -(-(offset + length) // CHUNK_BYTES))


class ChunkCache:
    """Stores up to `max_bytes` of chunks in `directory`, and evicts the least recently used."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._total_bytes = 0
        self._fetch_events_by_name: dict[str, threading.Event] = {}

    @cached_property
    def _sizes_by_name(self) -> OrderedDict[str, int]:
        """The size of each chunk file, least recently used first. Access it only under `_lock`."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        files = sorted(os.scandir(self._directory), key=lambda file: file.stat().st_mtime)
        sizes = OrderedDict((file.name, file.stat().st_size) for file in files)
        self._total_bytes = sum(sizes.values())
        return sizes

    def open_blob(self, digest: str, size_bytes: int, fetch_range: RangeFetcher) -> SeekableBlob:
        """Return a blob that reads through the cache, and calls `fetch_range` on a miss."""

        def fetch_chunks(indexes: range) -> list[bytes]:
            start = indexes.start * CHUNK_BYTES
            data = fetch_range(start, min(len(indexes) * CHUNK_BYTES, size_bytes - start))
            return [
                data[offset : offset + CHUNK_BYTES] for offset in range(0, len(data), CHUNK_BYTES)
            ]

        def read_range(offset: int, length: int) -> bytes:
            data = b"".join(reader.read_chunks(_get_chunk_indexes(offset, length)))
            return data[offset % CHUNK_BYTES : offset % CHUNK_BYTES + length]

        def invalidate_range(offset: int, length: int) -> None:
            reader.invalidate_chunks(_get_chunk_indexes(offset, length))

        name_prefix = digest.replace(":", "-")
        chunk_count = -(-size_bytes // CHUNK_BYTES)
        reader = ChunkReader(
            self, chunk_count, lambda index: f"{name_prefix}.{index}", fetch_chunks
        )
        return SeekableBlob(size_bytes, read_range, invalidate_range)

    def get(self, name: str) -> bytes | None:
        """Return the chunk `name`, or None if it is missing or corrupt."""
        with self._lock:
            is_hit = name in self._sizes_by_name
            telemetry.CACHE_LOOKUPS.labels("lazy", "hit" if is_hit else "miss").inc()
            if not is_hit:
                return None
            self._sizes_by_name.move_to_end(name)
        with suppress(OSError), open(self._directory / name, "rb", buffering=0) as file:
            stored_checksum = file.read(_CHECKSUM_BYTES)
            data = file.readall()
            if stored_checksum == _compute_checksum(name, data):
                return data
        with self._lock:
            self._remove_chunk(name)
        return None

    def put(self, name: str, data: bytes) -> None:
        """Store a chunk. A write error such as ENOSPC is ignored, and only causes a later miss."""
        file_size = _CHECKSUM_BYTES + len(data)
        with self._lock, suppress(OSError):
            while self._sizes_by_name and self._total_bytes + file_size > self._max_bytes:
                self._remove_chunk(next(iter(self._sizes_by_name)))
            self._remove_chunk(name)
            self._sizes_by_name[name] = file_size
            self._total_bytes += file_size
            (self._directory / name).write_bytes(_compute_checksum(name, data) + data)

    def _remove_chunk(self, name: str) -> None:
        self._total_bytes -= self._sizes_by_name.pop(name, 0)
        (self._directory / name).unlink(missing_ok=True)

    def _claim_missing_chunks(self, names: list[str]) -> tuple[list[str], threading.Event]:
        """Return the leading `names` that are neither cached nor being fetched, and an event.

        If any name is returned, the caller must fetch those chunks and set the event. Otherwise
        it must wait for the event, and look up the first chunk again.
        """
        claimed_names: list[str] = []
        fetch_finished = threading.Event()
        with self._lock:
            for name in names:
                if name in self._sizes_by_name or name in self._fetch_events_by_name:
                    break
                claimed_names.append(name)
                self._fetch_events_by_name[name] = fetch_finished
            if names[0] not in self._fetch_events_by_name:
                fetch_finished.set()
            return claimed_names, self._fetch_events_by_name.get(names[0], fetch_finished)


class ChunkReader:
    """Reads a sequence of chunks through a `ChunkCache`, and calls `fetch_chunks` on a miss."""

    def __init__(
        self,
        chunk_cache: ChunkCache,
        chunk_count: int,
        get_chunk_name: Callable[[int], str],
        fetch_chunks: Callable[[range], list[bytes]],
    ) -> None:
        self._chunk_cache = chunk_cache
        self._chunk_count = chunk_count
        self._get_chunk_name = get_chunk_name
        self._fetch_chunks = fetch_chunks
        self._next_sequential_index = -1
        self._readahead_count = 0

    def _list_chunk_names(self, start_index: int, end_index: int) -> list[str]:
        return [*map(self._get_chunk_name, range(start_index, min(end_index, self._chunk_count)))]

    def read_chunks(self, indexes: range, *, readahead: bool = True) -> list[bytes]:
        """Return the chunks at `indexes`.

        With `readahead`, each sequential miss doubles the number of extra chunks that are fetched.
        """
        return [self._read_chunk(index, indexes.stop, readahead=readahead) for index in indexes]

    def invalidate_chunks(self, indexes: range) -> None:
        """Remove the chunks at `indexes` from the cache."""
        with self._chunk_cache._lock:
            for name in self._list_chunk_names(indexes.start, indexes.stop):
                self._chunk_cache._remove_chunk(name)

    def _read_chunk(self, index: int, request_end_index: int, *, readahead: bool) -> bytes:
        while (data := self._chunk_cache.get(self._get_chunk_name(index))) is None:
            if readahead and index == self._next_sequential_index:
                self._readahead_count = min(2 * self._readahead_count + 1, _MAX_READAHEAD_CHUNKS)
            else:
                self._readahead_count = 0
            end_index = min(
                request_end_index + self._readahead_count, index + 2 * _MAX_READAHEAD_CHUNKS
            )
            claimed_names, fetch_finished = self._chunk_cache._claim_missing_chunks(
                self._list_chunk_names(index, end_index)
            )
            if not claimed_names:
                fetch_finished.wait()
                continue
            try:
                self._next_sequential_index = index + len(claimed_names)
                chunks = self._fetch_chunks(range(index, index + len(claimed_names)))
                for name, chunk in zip(claimed_names, chunks, strict=True):
                    self._chunk_cache.put(name, chunk)
                return chunks[0]
            finally:
                with self._chunk_cache._lock:
                    for name in claimed_names:
                        del self._chunk_cache._fetch_events_by_name[name]
                fetch_finished.set()
        return data
