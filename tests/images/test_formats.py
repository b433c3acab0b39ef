"""Tests for overlaybd's blob formats, the chunk cache and image references."""

import io
import struct
import tarfile
import tracemalloc
from array import array
from compression import zstd
from contextlib import suppress

import lz4.block
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv.errors import ImageError, StorageError
from agentenv.images.reference import ImageReference
from agentenv.storage.formats import zfile
from agentenv.storage.formats.zfile import SeekableBlob
from agentenv.storage.layers.chunk_cache import CHUNK_BYTES, ChunkCache

UNCOMPRESSED_DATA = bytes(range(251)) * 300
ZFILE_MAGIC = bytes.fromhex("5a46696c65000100") + b"tuji.yyf@Alibaba"
ZFILE_CRC_SEED = 100007
ZFILE_BLOCK_BYTES = 4096


def make_blob(data):
    def read_range(offset, length):
        assert 0 <= offset <= offset + length <= len(data)
        return data[offset : offset + length]

    return SeekableBlob(len(data), read_range)


def encode_lz4_zfile(data):
    """Encode `data` from the ZFile specification, independently of the writer under test."""
    blocks = []
    for offset in range(0, len(data), ZFILE_BLOCK_BYTES):
        block = lz4.block.compress(data[offset : offset + ZFILE_BLOCK_BYTES], store_size=False)
        blocks.append(block + struct.pack("<I", zfile.compute_crc32c(block, ZFILE_CRC_SEED)))
    index_offset = 512 + sum(map(len, blocks))

    def encode_metadata(flags):
        metadata = bytearray(ZFILE_MAGIC).ljust(512, b"\0")
        struct.pack_into("<4Q", metadata, 32, flags, index_offset, len(blocks), len(data))
        struct.pack_into("<IB", metadata, 72, ZFILE_BLOCK_BYTES, 1)  # Algorithm 1 is LZ4.
        metadata[88] = 1  # Each block ends with a checksum.
        return bytes(metadata)

    header = encode_metadata(flags=3)
    index = array("I", map(len, blocks)).tobytes()
    trailer = encode_metadata(flags=6)
    return header + b"".join(blocks) + index + trailer


def wrap_in_tar(data, **pax_headers):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        member = tarfile.TarInfo("overlaybd.commit")
        member.size = len(data)
        member.pax_headers = pax_headers
        archive.addfile(member, io.BytesIO(data))
    return output.getvalue()


ZSTD_ZFILE = b"".join(zfile.compress_chunks([UNCOMPRESSED_DATA[:5], UNCOMPRESSED_DATA[5:]]))
ENCODED_DATA_BY_FORMAT = {
    "zstd": ZSTD_ZFILE,
    "lz4": encode_lz4_zfile(UNCOMPRESSED_DATA),
    "tar": wrap_in_tar(UNCOMPRESSED_DATA),
    "pax": wrap_in_tar(ZSTD_ZFILE, size=str(len(ZSTD_ZFILE))),
}


def test_crc32c_matches_overlaybd():
    assert zfile.compute_crc32c(b"123456789") == 0x58E3FA20
    assert zfile.compute_crc32c(b"123456789", ZFILE_CRC_SEED) == 0x3C9BD4E0


@given(
    st.sampled_from([*ENCODED_DATA_BY_FORMAT]),
    st.integers(0, len(UNCOMPRESSED_DATA) - 1),
    st.integers(0, len(UNCOMPRESSED_DATA)),
)
def test_unwrap_blob_decodes_every_format(format_name, offset, length):
    blob = zfile.unwrap_blob(make_blob(ENCODED_DATA_BY_FORMAT[format_name]))
    expected_data = UNCOMPRESSED_DATA[offset : offset + length]
    assert blob.size == len(UNCOMPRESSED_DATA)
    assert blob.read_range(offset, len(expected_data)) == expected_data


@given(st.sampled_from(["zstd", "lz4"]), st.data())
def test_corrupt_zfile_never_returns_incorrect_data(format_name, data_strategy):
    encoded_data = bytearray(ENCODED_DATA_BY_FORMAT[format_name])
    offset = data_strategy.draw(st.integers(len(ZFILE_MAGIC), len(encoded_data) - 1))
    encoded_data[offset] ^= data_strategy.draw(st.integers(1, 255))
    with suppress(StorageError):
        blob = zfile.unwrap_blob(make_blob(bytes(encoded_data)))
        assert blob.read_range(0, blob.size) == UNCOMPRESSED_DATA


def test_zstd_block_is_not_decompressed_beyond_block_size(monkeypatch):
    oversized_frame = zstd.compress(bytes(64 << 20), level=1)
    monkeypatch.setattr(zstd, "compress", lambda _: oversized_frame)
    blob = zfile.unwrap_blob(make_blob(b"".join(zfile.compress_chunks([bytes(4096)]))))
    tracemalloc.start()
    try:
        with pytest.raises(StorageError, match="does not decompress"):
            blob.read_range(0, 4096)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 1 << 20
    finally:
        tracemalloc.stop()


class FakeRemoteBlob:
    """A blob of about 20 chunks, which records the number of chunks in each request."""

    data = bytes(range(253)) * (20 * CHUNK_BYTES // 253)

    def __init__(self):
        self.request_chunk_counts = []

    def fetch_range(self, offset, length):
        self.request_chunk_counts.append(length // CHUNK_BYTES)
        return self.data[offset : offset + length]


def test_chunk_cache_reads_ahead_refetches_corrupt_chunks_and_evicts(tmp_path):
    remote_blob = FakeRemoteBlob()

    def assert_reads_whole_blob(max_cache_bytes):
        cache = ChunkCache(tmp_path, max_cache_bytes)
        blob = cache.open_blob("sha256:a", len(remote_blob.data), remote_blob.fetch_range)
        data = b"".join(
            blob.read_range(offset, min(100_000, blob.size - offset))
            for offset in range(0, blob.size, 100_000)
        )
        assert data == remote_blob.data

    assert_reads_whole_blob(max_cache_bytes=30 * CHUNK_BYTES)
    assert remote_blob.request_chunk_counts[:4] == [1, 2, 4, 8]

    # A crash can leave a chunk file empty, or with the contents of another chunk.
    (tmp_path / "sha256-a.3").write_bytes(b"")
    (tmp_path / "sha256-a.9").write_bytes((tmp_path / "sha256-a.8").read_bytes())
    remote_blob.request_chunk_counts.clear()
    assert_reads_whole_blob(max_cache_bytes=30 * CHUNK_BYTES)
    assert remote_blob.request_chunk_counts == [1, 1]

    (tmp_path / "sha256-a.0").unlink()
    assert_reads_whole_blob(max_cache_bytes=3 * CHUNK_BYTES)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3 * CHUNK_BYTES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/a/b:V1.0", "docker.io/a/b:V1.0"),
        ("localhost:5000/a__b", "localhost:5000/a__b:latest"),
        (f"Example.com/a:tag@sha256:{'0' * 64}", f"example.com/a@sha256:{'0' * 64}"),
    ],
)
def test_image_reference_is_normalized(text, expected):
    assert str(ImageReference.from_string(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "Upper", "a/../b", "a:b c", "a@sha256:1", "a.b/c?d", "a" * 999]
)
def test_malformed_image_reference_is_rejected(text):
    with pytest.raises(ImageError, match="is not of the form"):
        ImageReference.from_string(text)
