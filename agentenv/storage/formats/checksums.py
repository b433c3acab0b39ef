"""Block checksums of a finished layer, stored in a sidecar file. All functions block.

The file has a header, a CRC-32C for each block of the layer, and a CRC-32C of the file itself. It
is not synced, because it can be recomputed: a torn file is treated as missing.
"""

import os
import struct
import time
from array import array
from pathlib import Path
from typing import NamedTuple

from google_crc32c import value as crc32c

from agentenv.errors import StorageError
from agentenv.linux.files import iterate_data_ranges, read_file_bytes
from agentenv.linux.scheduling import lower_thread_priority

FILE_SUFFIX = ".sums"
FORMAT_VERSION = 1
BLOCK_BYTES = 1 << 16
_HEADER_STRUCT = struct.Struct("<IQ")
_ZERO_BLOCK_CRC = crc32c(bytes(BLOCK_BYTES))
_VERIFICATION_TTL_SECONDS = 60
"""How long a verified block is assumed to stay in the page cache, and is not verified again."""


class ChecksumMismatchError(StorageError):
    """A layer's file does not match its checksums."""


class _StoredChecksums(NamedTuple):
    layer_size: int
    block_crcs: array[int]


def _compute_block_checksums(fd: int) -> array[int]:
    size = os.fstat(fd).st_size
    block_crcs = array("I", [_ZERO_BLOCK_CRC]) * -(-size // BLOCK_BYTES)
    # The last block is read even if it is a hole, because it may be shorter than `BLOCK_BYTES`.
    for start, end in *iterate_data_ranges(fd), (max(size - 1, 0), size):
        for block_index in range(start // BLOCK_BYTES, -(-end // BLOCK_BYTES)):
            block_crcs[block_index] = crc32c(os.pread(fd, BLOCK_BYTES, block_index * BLOCK_BYTES))
    return block_crcs


class LayerChecksums:
    """The checksum file of one layer. Each method takes the descriptor of the layer's file.

    A failed verification raises `ChecksumMismatchError`. Without a checksum file, it passes.
    """

    def __init__(self, layer_path: Path) -> None:
        self.corruption_message: str | None = None
        """The error message of the last failed verification."""
        self._layer_path = layer_path
        self.path = f"{layer_path}{FILE_SUFFIX}"
        self._stored: _StoredChecksums | None = None
        self._verification_cache: tuple[float, bytearray] = 0, bytearray()
        """An expiry time and a verified flag for each block, which threads replace atomically."""

    def _load_checksums(self) -> _StoredChecksums | None:
        """Return the contents of the checksum file, or None if it is missing or invalid."""
        if self._stored is None and os.path.exists(self.path):
            data = read_file_bytes(self.path)
            if len(data) >= _HEADER_STRUCT.size + 4 and crc32c(data[:-4]).to_bytes(4) == data[-4:]:
                version, layer_size = _HEADER_STRUCT.unpack_from(data)
                if version == FORMAT_VERSION:
                    block_crcs = array("I", data[_HEADER_STRUCT.size : -4])
                    self._stored = _StoredChecksums(layer_size, block_crcs)
        return self._stored

    @lower_thread_priority()
    def create_if_missing(self, fd: int) -> None:
        """Compute and write the checksum file, unless a valid one exists."""
        if self._load_checksums():
            return
        header = _HEADER_STRUCT.pack(FORMAT_VERSION, os.fstat(fd).st_size)
        data = header + _compute_block_checksums(fd).tobytes()
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data + crc32c(data).to_bytes(4))
        self._verification_cache = 0, bytearray()

    def verify_range(self, fd: int, start: int, end: int) -> None:
        """Verify the blocks that overlap a byte range, except those that were verified recently."""
        expires_at, verified_flags = self._verification_cache
        if (now := time.monotonic()) > expires_at:
            stored = self._load_checksums()
            verified_flags = bytearray(len(stored.block_crcs) if stored else 0)
            self._verification_cache = now + _VERIFICATION_TTL_SECONDS, verified_flags
        block_index = start // BLOCK_BYTES
        end_index = -(-end // BLOCK_BYTES)
        while (block_index := verified_flags.find(0, block_index, end_index)) >= 0:
            assert self._stored
            offset = block_index * BLOCK_BYTES
            if crc32c(os.pread(fd, BLOCK_BYTES, offset)) != self._stored.block_crcs[block_index]:
                raise self._record_corruption(f"checksum mismatch in the block at offset={offset}")
            verified_flags[block_index] = True

    def verify_size(self, fd: int) -> None:
        """Verify that the layer's size is the recorded one."""
        if stored := self._load_checksums():
            size = os.fstat(fd).st_size
            if size != stored.layer_size:
                raise self._record_corruption(f"size={size}, expected {stored.layer_size}")

    def verify_file(self, fd: int) -> None:
        """Verify the layer's size and all of its blocks."""
        self.verify_size(fd)
        if (stored := self._load_checksums()) and _compute_block_checksums(fd) != stored.block_crcs:
            raise self._record_corruption("checksum mismatch")

    def _record_corruption(self, reason: str) -> ChecksumMismatchError:
        self.corruption_message = f"layer {self._layer_path} is corrupt: {reason}"
        return ChecksumMismatchError(self.corruption_message)
