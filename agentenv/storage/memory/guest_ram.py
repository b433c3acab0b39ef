"""Copying to and from guest RAM, which is a VMM's private mapping of a stack of layers.

If the VMM allows it, a stack's small top layers are copied into RAM instead of mapped, so that a
VMM that was prespawned for the template can be used. Every access to a VMM's memory blocks, and can
cause page faults that the node's own FUSE threads serve.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from agentenv.concurrency import map_in_threads
from agentenv.linux import process_memory
from agentenv.linux.process_memory import PAGE_BYTES, ByteRange, MemoryTransfer
from agentenv.storage.layers.layer import Layer

MAX_SMALL_LAYER_BYTES = 32 << 20
_STRIPES_PER_REGION = 8
_PAGE_TABLE_SPAN_BYTES = 2 << 20

BufferSegment = tuple[int, int, int]
"""The start and end of a range of the memory file, and the offset of its data in a buffer."""


class RamRegion(NamedTuple):
    """Maps `size` bytes at `offset` in the memory file to `address` in the VMM process."""

    offset: int
    size: int
    address: int


class GuestRam(NamedTuple):
    """The guest RAM in the VMM process `pid`, addressed by offsets in the memory file."""

    pid: int
    regions: Sequence[RamRegion]
    write_tracker_fd: int | None = None

    def _build_transfers(self, segments: Sequence[BufferSegment]) -> list[MemoryTransfer]:
        transfers = []
        for region_offset, region_size, address in self.regions:
            for start, end, buffer_offset in segments:
                overlap_start = max(start, region_offset)
                length = min(end, region_offset + region_size) - overlap_start
                if length > 0:
                    transfers.append(
                        (
                            buffer_offset + overlap_start - start,
                            address + overlap_start - region_offset,
                            length,
                        )
                    )
        return transfers

    def read_into(self, buffer: bytearray | mmap.mmap, segments: Sequence[BufferSegment]) -> None:
        """Copy `segments` from guest RAM to `buffer`."""
        process_memory.read_memory(self.pid, buffer, self._build_transfers(segments))

    def write_from(self, buffer: mmap.mmap, segments: Sequence[BufferSegment]) -> None:
        """Copy `segments` from `buffer` to guest RAM."""
        process_memory.write_memory(self.pid, buffer, self._build_transfers(segments))

    def read_ranges(self, ranges: Sequence[ByteRange], buffer: bytearray) -> memoryview:
        """Copy `ranges` contiguously to `buffer`, and return a view of the copied bytes."""
        self.read_into(buffer, pack_ranges(ranges))
        return memoryview(buffer)[: sum_range_lengths(ranges)]

    @property
    def stripes(self) -> list[RamRegion]:
        """The `regions`, split into page-aligned parts that can be scanned in parallel."""
        stripes = []
        for offset, size, address in self.regions:
            stripe_size = -(-size // (_STRIPES_PER_REGION * PAGE_BYTES)) * PAGE_BYTES
            for start in range(0, size, stripe_size):
                stripes.append(
                    RamRegion(offset + start, min(stripe_size, size - start), address + start)
                )
        return stripes


def pack_ranges(ranges: Sequence[ByteRange], buffer_offset: int = 0) -> list[BufferSegment]:
    """Assign contiguous buffer offsets to `ranges`, starting at `buffer_offset`."""
    offsets = accumulate((end - start for start, end in ranges), initial=buffer_offset)
    return [(start, end, offset) for (start, end), offset in zip(ranges, offsets, strict=False)]


def sum_range_lengths(ranges: Iterable[ByteRange]) -> int:
    """Return the total length of `ranges` in bytes."""
    return sum(end - start for start, end in ranges)


def subtract_ranges(
    ranges: Iterable[ByteRange], excluded_ranges: Sequence[ByteRange]
) -> Iterator[ByteRange]:
    """Yield the union of `ranges` without `excluded_ranges`. Both must be sorted."""
    processed_offset = 0
    excluded_index = 0
    for start, end in ranges:
        while (start := max(start, processed_offset)) < end:
            excluded_start, excluded_end = (
                excluded_ranges[excluded_index]
                if excluded_index < len(excluded_ranges)
                else (end, end)
            )
            if excluded_start > start:
                processed_offset = min(excluded_start, end)
                yield start, processed_offset
            else:
                processed_offset = max(processed_offset, excluded_end)
                excluded_index += 1


def split_ranges(ranges: Iterable[ByteRange], batch_bytes: int) -> Iterator[list[ByteRange]]:
    """Split `ranges` into batches of `batch_bytes`. The last batch is shorter, and may be empty."""
    batch: list[ByteRange] = []
    used_bytes = 0
    for start, end in ranges:
        while start < end:
            segment_end = min(end, start + batch_bytes - used_bytes)
            if batch and batch[-1][1] == start:
                # Merge adjacent ranges, because a layer's index splits a long range inside a page.
                batch[-1] = batch[-1][0], segment_end
            else:
                batch.append((start, segment_end))
            used_bytes += segment_end - start
            start = segment_end
            if used_bytes == batch_bytes:
                yield batch
                batch = []
                used_bytes = 0
    yield batch


def is_small_layer(layer: Layer) -> bool:
    """Return whether `layer` is an LSMT layer of at most `MAX_SMALL_LAYER_BYTES`."""
    return not layer.is_flat and layer.file_size <= MAX_SMALL_LAYER_BYTES


def copy_layers_into_ram(ram: GuestRam, layers: Iterable[Layer]) -> None:
    """Write the data of `layers` to `ram`, in order.

    Page faults in the VMM take most of the time, so two threads copy alternating page tables.
    """
    for layer in layers:
        segments_by_thread: tuple[list[BufferSegment], list[BufferSegment]] = [], []
        for start, end, layer_offset in layer.entries:
            for table_index in range(
                start // _PAGE_TABLE_SPAN_BYTES, -(-end // _PAGE_TABLE_SPAN_BYTES)
            ):
                segment_start = max(start, table_index * _PAGE_TABLE_SPAN_BYTES)
                segment_end = min(end, (table_index + 1) * _PAGE_TABLE_SPAN_BYTES)
                segments_by_thread[table_index % 2].append(
                    (segment_start, segment_end, layer_offset + segment_start - start)
                )
        with mmap.mmap(layer.fd, 0, access=mmap.ACCESS_COPY) as layer_data:
            map_in_threads(partial(ram.write_from, layer_data), segments_by_thread)
