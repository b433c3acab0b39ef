"""ZFile, overlaybd's seekable compression format, and the tar header that may precede it.

A blob is nested as [tar [ZFile [LSMT]]]. Each decoder maps a `SeekableBlob` to the one it contains.
"""

import struct
import tarfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from itertools import accumulate
from typing import NamedTuple

import google_crc32c
import lz4.block

from agentenv.errors import StorageError

_MAGIC = bytes.fromhex("5a46696c65000100 74756a692e79796640416c6962616261")
_HEADER_STRUCT = struct.Struct("<24sIIQQQQI4xIBxB5xIB")
_HEADER_BYTES = 512
_FLAG_HEADER = 1
_FLAG_DATA_FILE = 2
_FLAG_SEALED = 4
_FLAG_HEADER_OVERWRITTEN = 8
_FLAG_CHECKSUMMED = 16
_CODEC_LZ4 = 1
_CODEC_ZSTD = 2
_BLOCK_CRC_SEED = 100007
_BLOCK_BYTES = 32768  # The largest block size that all ZFile readers support.
_MAX_BLOCKS = 1 << 24


class SeekableBlob(NamedTuple):
    """Random access to `size` bytes."""

    size: int
    read_range: Callable[[int, int], bytes]
    """Returns the bytes at an offset and length, which must be within the blob."""
    invalidate_range: Callable[[int, int], None] = lambda _, __: None
    """Marks the bytes at an offset and length as corrupt, so that a cache fetches them again."""


class _ZFileHeader(NamedTuple):
    magic: bytes = _MAGIC
    header_size: int = 96
    header_crc: int = 0
    flags: int = _FLAG_DATA_FILE | _FLAG_CHECKSUMMED
    table_offset: int = 0
    block_count: int = 0
    uncompressed_size: int = 0
    table_crc: int = 0
    block_size: int = _BLOCK_BYTES
    codec: int = _CODEC_ZSTD
    uses_dictionary: int = 0
    dictionary_size: int = 0
    has_block_crcs: int = 1

    def encode(self) -> bytes:
        without_crc = _HEADER_STRUCT.pack(*self._replace(header_crc=0)).ljust(_HEADER_BYTES, b"\0")
        return without_crc[:28] + struct.pack("<I", compute_crc32c(without_crc)) + without_crc[32:]


def compute_crc32c(data: bytes, seed: int = 0) -> int:
    """Return the CRC-32C of `data` without the initial and final inversions, as ZFile stores it."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def unwrap_blob(blob: SeekableBlob) -> SeekableBlob:
    """Return the contents of `blob` without its tar header and compression, if it has them.

    Raises `StorageError` if either is malformed.
    """
    blob = _strip_tar_header(blob)
    is_zfile = blob.size >= 2 * _HEADER_BYTES and blob.read_range(0, len(_MAGIC)) == _MAGIC
    return _ZFileReader(blob).uncompressed_blob if is_zfile else blob


def _strip_tar_header(blob: SeekableBlob) -> SeekableBlob:
    header_data = blob.read_range(0, min(blob.size, 1536))
    if header_data[257:262] != b"ustar":
        return blob
    try:
        member = tarfile.TarInfo.frombuf(header_data[:512], "utf-8", "replace")
        data_offset = 512
        size = member.size
        if member.type == tarfile.XHDTYPE:
            data_offset = 1536
            size = tarfile.TarInfo.frombuf(header_data[1024:], "utf-8", "replace").size
            for line in header_data[512:1024].splitlines():
                key, _, value = line.partition(b" ")[2].partition(b"=")
                size = int(value) if key == b"size" else size
    except (tarfile.HeaderError, ValueError) as error:
        raise StorageError(f"the tar header is corrupt: {error}") from None
    if not 0 <= size <= blob.size - data_offset:
        raise StorageError(f"the tar header's size={size} does not fit a blob of {blob.size} bytes")
    return SeekableBlob(
        size,
        lambda offset, length: blob.read_range(data_offset + offset, length),
        lambda offset, length: blob.invalidate_range(data_offset + offset, length),
    )


def _decode_header(blob: SeekableBlob, offset: int) -> _ZFileHeader:
    return _ZFileHeader(*_HEADER_STRUCT.unpack_from(blob.read_range(offset, _HEADER_BYTES)))


def _read_effective_header(blob: SeekableBlob) -> _ZFileHeader:
    """Return the validated trailer, or the header if the writer copied the trailer over it."""
    header = _decode_header(blob, 0)
    if not header.flags & _FLAG_HEADER_OVERWRITTEN:
        header = _decode_header(blob, blob.size - _HEADER_BYTES)
        if header.magic != _MAGIC or header.flags & 7 != _FLAG_DATA_FILE | _FLAG_SEALED:
            raise StorageError("the blob has no ZFile trailer")
    if header.codec not in (_CODEC_LZ4, _CODEC_ZSTD) or header.uses_dictionary:
        raise StorageError(
            f"ZFile codec={header.codec}, uses_dictionary={header.uses_dictionary} "
            "must be LZ4 or zstd without a dictionary"
        )
    if not 512 <= header.block_size <= 65536 or header.block_count > _MAX_BLOCKS:
        raise StorageError(
            f"ZFile block_size={header.block_size} must be from 512 to 65536, "
            f"and block_count={header.block_count} at most {_MAX_BLOCKS}"
        )
    if header.block_count != -(-header.uncompressed_size // header.block_size):
        raise StorageError(
            f"ZFile block_count={header.block_count} does not match "
            f"uncompressed_size={header.uncompressed_size}"
        )
    if header.table_offset + 4 * header.block_count > blob.size - _HEADER_BYTES:
        raise StorageError(
            f"the ZFile block table at offset={header.table_offset} is out of bounds"
        )
    return header


class _ZFileReader:
    """Provides random access to the uncompressed contents of a ZFile as `uncompressed_blob`."""

    def __init__(self, compressed_blob: SeekableBlob) -> None:
        self._compressed_blob = compressed_blob
        header = _read_effective_header(compressed_blob)
        table = compressed_blob.read_range(header.table_offset, 4 * header.block_count)
        block_lengths = array("I", table)
        data_offset = _HEADER_BYTES + header.dictionary_size
        self._block_offsets = array("Q", accumulate(block_lengths, initial=data_offset))
        # Old writers left `flags` uninitialized. With unknown bits set, `table_crc` is invalid.
        has_table_crc = header.flags & _FLAG_CHECKSUMMED and header.flags < 64
        if (
            (has_table_crc and compute_crc32c(table) != header.table_crc)
            or self._block_offsets[-1] > header.table_offset
            or max(block_lengths, default=0) > 2 * 65536
        ):
            raise StorageError("the ZFile block table is corrupt")
        self._header = header
        self.uncompressed_blob = SeekableBlob(header.uncompressed_size, self._read_range)

    def _read_range(self, offset: int, length: int) -> bytes:
        block_size = self._header.block_size
        block_indexes = range(offset // block_size, -(-(offset + length) // block_size))
        try:
            data = self._read_blocks(block_indexes)
        except StorageError:  # The cached range is now invalidated, so the retry fetches it again.
            data = self._read_blocks(block_indexes)
        return data[offset % block_size : offset % block_size + length]

    def _read_blocks(self, block_indexes: range) -> bytes:
        offset = self._block_offsets[block_indexes.start]
        length = self._block_offsets[block_indexes.stop] - offset
        try:
            compressed_data = self._compressed_blob.read_range(offset, length)
            return self._decompress_blocks(block_indexes, compressed_data)
        except StorageError:
            self._compressed_blob.invalidate_range(offset, length)
            raise

    def _decompress_blocks(self, block_indexes: range, compressed_data: bytes) -> bytes:
        header = self._header
        offsets = self._block_offsets
        base_offset = offsets[block_indexes.start]
        blocks = []
        for index in block_indexes:
            size = min(header.block_size, header.uncompressed_size - index * header.block_size)
            compressed_block = compressed_data[
                offsets[index] - base_offset : offsets[index + 1] - base_offset
            ]
            if header.has_block_crcs:
                compressed_block, stored_crc = compressed_block[:-4], compressed_block[-4:]
                if _encode_block_crc(compressed_block) != stored_crc:
                    raise StorageError(f"block {index} fails its checksum")
            try:
                block = (
                    # The limit applies regardless of the size in the frame header.
                    zstd.ZstdDecompressor().decompress(compressed_block, max_length=size + 1)
                    if header.codec == _CODEC_ZSTD
                    else lz4.block.decompress(compressed_block, uncompressed_size=size)
                )
            except zstd.ZstdError, lz4.block.LZ4BlockError:
                block = b""
            if len(block) != size:
                raise StorageError(f"block {index} does not decompress to {size} bytes")
            blocks.append(block)
        return b"".join(blocks)


def _encode_block_crc(compressed_block: bytes) -> bytes:
    return struct.pack("<I", compute_crc32c(compressed_block, _BLOCK_CRC_SEED))


def compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of a zstd-compressed ZFile that contains the concatenation of `chunks`."""
    block_lengths = array("I")
    uncompressed_size = 0
    yield _ZFileHeader(flags=_FLAG_HEADER | _FLAG_DATA_FILE | _FLAG_CHECKSUMMED).encode()
    for block in _split_into_blocks(chunks):
        compressed_block = zstd.compress(block)
        yield compressed_block + _encode_block_crc(compressed_block)
        block_lengths.append(len(compressed_block) + 4)
        uncompressed_size += len(block)
    table = block_lengths.tobytes()
    yield table
    yield _ZFileHeader(
        flags=_FLAG_DATA_FILE | _FLAG_SEALED | _FLAG_CHECKSUMMED,
        table_offset=_HEADER_BYTES + sum(block_lengths),
        block_count=len(block_lengths),
        uncompressed_size=uncompressed_size,
        table_crc=compute_crc32c(table),
    ).encode()


def _split_into_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    remainder = b""
    for chunk in chunks:
        data = remainder + chunk
        aligned_length = len(data) - len(data) % _BLOCK_BYTES
        for offset in range(0, aligned_length, _BLOCK_BYTES):
            yield data[offset : offset + _BLOCK_BYTES]
        remainder = data[aligned_length:]
    if remainder:
        yield remainder
