"""Copying extents of layers into the contiguous data section of a new LSMT file."""

from collections.abc import Callable, Iterable, Iterator

from agentenv.storage.formats.lsmt import HEADER_BYTES, ZERO_FILL, IndexEntry
from agentenv.storage.layers.layer import Layer

_CHUNK_BYTES = 1 << 20

type LayerExtent = tuple[int, int, int, Layer]
"""A device range's start and end, its offset in a layer's file or `ZERO_FILL`, and that layer."""


def iterate_extent_data(
    extents: Iterable[LayerExtent], check_cancelled: Callable[[], None]
) -> Iterator[memoryview]:
    """Yield the data of `extents` in order. Each chunk is valid only until the next is read."""
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for start, end, layer_offset, layer in extents:
        if layer_offset == ZERO_FILL:
            continue
        for offset in range(0, end - start, _CHUNK_BYTES):
            check_cancelled()
            chunk = buffer[: min(_CHUNK_BYTES, end - start - offset)]
            layer.read_into(layer_offset + offset, chunk)
            yield chunk


def pack_entries(extents: Iterable[LayerExtent]) -> list[IndexEntry]:
    """Return the index of a layer whose data section is the output of `iterate_extent_data`."""
    entries = []
    packed_offset = HEADER_BYTES
    for start, end, layer_offset, _ in extents:
        if layer_offset == ZERO_FILL:
            entries.append(IndexEntry(start, end, ZERO_FILL))
        else:
            entries.append(IndexEntry(start, end, packed_offset))
            packed_offset += end - start
    return entries
