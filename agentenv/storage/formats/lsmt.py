"""LSMT, overlaybd's format for one layer. This module does no I/O.

A layer is a header, data, a sorted index and a trailer. The index is in 512-byte sectors;
all arguments and results of this module are in bytes.
"""

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from agentenv.errors import StorageError

SECTOR_BYTES = 512
HEADER_BYTES = 4096
"""The size of the header and of the trailer."""
ZERO_FILL = -1
"""The `layer_offset` of a range that reads as zeros and has no data in the file."""

_MAGIC = bytes.fromhex("4c534d5400010200 657e63d29444084ca2d2c8ec4fcfae8a")
_HEADER_STRUCT = struct.Struct("<24sIIQQQ76xBB")
_INDEX_ENTRY_STRUCT = struct.Struct("<QQ")
_FLAG_HEADER = 1
_FLAG_DATA_FILE = 2
_FLAG_SEALED = 4
_PADDING_SECTOR = (1 << 50) - 1
_ZERO_FILL_BIT = 1 << 55
_MAX_ENTRY_BYTES = 16383 * SECTOR_BYTES


class IndexEntry(NamedTuple):
    """Maps the device range from `start` to `end` to `layer_offset` in the layer's file."""

    start: int
    end: int
    layer_offset: int


class LsmtTrailer(NamedTuple):
    """The location of a layer's index and the size of its device, in bytes."""

    index_offset: int
    index_size: int
    device_size: int


def _encode_header_or_trailer(
    flags: int, index_offset: int, entry_count: int, device_size: int
) -> bytes:
    record = _HEADER_STRUCT.pack(_MAGIC, 390, flags, index_offset, entry_count, device_size, 1, 1)
    return record.ljust(HEADER_BYTES, b"\0")


def encode_header(device_size: int) -> bytes:
    """Return the header of a sealed layer for a device of `device_size` bytes."""
    return _encode_header_or_trailer(
        _FLAG_HEADER | _FLAG_DATA_FILE | _FLAG_SEALED, 0, 0, device_size
    )


def encode_index_and_trailer(
    entries: Iterable[tuple[int, int, int]], index_offset: int, device_size: int
) -> bytes:
    """Encode the index and the trailer for sorted `entries` whose data ends at `index_offset`."""
    index = []
    for start, end, layer_offset in entries:
        for entry_start in range(start, end, _MAX_ENTRY_BYTES):
            sector_count = min(end - entry_start, _MAX_ENTRY_BYTES) // SECTOR_BYTES
            range_field = entry_start // SECTOR_BYTES | sector_count << 50
            if layer_offset == ZERO_FILL:
                offset_field = index_offset // SECTOR_BYTES | _ZERO_FILL_BIT
            else:
                offset_field = (layer_offset + entry_start - start) // SECTOR_BYTES
            index.append(_INDEX_ENTRY_STRUCT.pack(range_field, offset_field))
    index += [_INDEX_ENTRY_STRUCT.pack(_PADDING_SECTOR, 0)] * (-len(index) % 256)
    return b"".join(index) + _encode_header_or_trailer(
        _FLAG_DATA_FILE | _FLAG_SEALED, index_offset, len(index), device_size
    )


def decode_layer(
    layer_size: int, read_range: Callable[[int, int], bytes], max_index_bytes: int
) -> tuple[int, list[IndexEntry]]:
    """Return a layer's device size and index entries. `read_range` takes an offset and a length.

    Raises `StorageError` if the layer is malformed, or its index exceeds `max_index_bytes`.
    """
    length = min(layer_size, HEADER_BYTES)
    trailer = decode_trailer(
        read_range(0, length), read_range(layer_size - length, length), layer_size
    )
    if trailer.index_size > max_index_bytes:
        max_entry_count = max_index_bytes // _INDEX_ENTRY_STRUCT.size
        raise StorageError(f"the LSMT index is over the limit of {max_entry_count} entries")
    index_data = read_range(trailer.index_offset, trailer.index_size)
    return trailer.device_size, decode_index(index_data, trailer)


def decode_trailer(header: bytes, trailer: bytes, layer_size: int) -> LsmtTrailer:
    """Decode `trailer`. Raises `StorageError` if it or `header` is invalid."""
    if layer_size < 2 * HEADER_BYTES or min(len(header), len(trailer)) < HEADER_BYTES:
        raise StorageError(f"layer_size={layer_size} is too small for an LSMT header and trailer")
    magic, _, flags, *_ = _HEADER_STRUCT.unpack_from(header)
    if magic != _MAGIC or ~flags & (_FLAG_HEADER | _FLAG_DATA_FILE):
        raise StorageError("the file has no LSMT header")
    magic, _, flags, index_offset, entry_count, device_size, *_ = _HEADER_STRUCT.unpack_from(
        trailer
    )
    if magic != _MAGIC or flags & 7 != _FLAG_DATA_FILE | _FLAG_SEALED:
        raise StorageError("the file has no LSMT trailer")
    index_size = entry_count * _INDEX_ENTRY_STRUCT.size
    if not HEADER_BYTES <= index_offset <= layer_size - HEADER_BYTES - index_size:
        raise StorageError(
            f"the LSMT index at offset={index_offset}, length={index_size} is out of bounds"
        )
    return LsmtTrailer(index_offset, index_size, device_size)


def decode_index(index_data: bytes, trailer: LsmtTrailer) -> list[IndexEntry]:
    """Decode an index. Raises `StorageError` if an entry is unsorted or out of bounds."""
    entries = []
    end = 0
    for range_field, offset_field in _INDEX_ENTRY_STRUCT.iter_unpack(index_data):
        start_sector = range_field & _PADDING_SECTOR
        length = (range_field >> 50) * SECTOR_BYTES
        if start_sector == _PADDING_SECTOR or not length:
            continue
        start = start_sector * SECTOR_BYTES
        if start < end:
            raise StorageError(f"the LSMT index entry with start={start} is out of order")
        end = start + length
        if offset_field & _ZERO_FILL_BIT:
            layer_offset = ZERO_FILL
        else:
            layer_offset = (offset_field & _ZERO_FILL_BIT - 1) * SECTOR_BYTES
            if not HEADER_BYTES <= layer_offset <= trailer.index_offset - length:
                raise StorageError(
                    f"the LSMT index entry with layer_offset={layer_offset}, length={length} "
                    "is outside the data section"
                )
        entries.append(IndexEntry(start, end, layer_offset))
    return entries
