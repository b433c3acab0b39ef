"""The object formats of the shared store. This module does no I/O.

A *publication* has a random ID that is never reused, and that is in the keys of all its objects. It
is either a snapshot's manifest or a layer. A layer has an index, the packs that contain its new
blocks, and a prefetch list of the blocks that a launch reads. Each block is identified by its
SHA-256 and compressed separately. An index refers to the packs of earlier publications for the
blocks that those already contain.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from compression import zstd
from typing import Annotated, NamedTuple

import cattrs
from attrs import frozen

from agentenv.errors import StorageError
from agentenv.sandbox.record import SandboxRecord
from agentenv.storage.database.records import converter
from agentenv.storage.formats.lsmt import ZERO_FILL, IndexEntry
from agentenv.storage.formats.manifest import Snapshot
from agentenv.validation import json_key

ByteSpan = tuple[int, int]
"""A start offset and an exclusive end offset, in bytes."""

FORMAT_VERSION = 1
BLOCK_ALIGNMENT_BYTES = 1 << 17
"""The size of a *window*: an aligned range of the device, at whose boundaries blocks end.

A block is at most twice this size.
"""
_MIN_BLOCK_BYTES = BLOCK_ALIGNMENT_BYTES // 4


class StoredBlock(NamedTuple):
    """The span `start` to `end` of a layer's file, and the location of its compressed data."""

    start: int
    end: int
    digest: str
    pack_index: int
    """The index of the block's pack in `BlockIndex.pack_keys`."""
    pack_offset: int
    compressed_bytes: int


@frozen
class BlockIndex:
    """The blocks of one published layer, and the packs that contain them."""

    pack_keys: Annotated[list[str], json_key("packs")]
    blocks: Annotated[list[StoredBlock], json_key("blocks")]
    """The blocks in offset order. Bytes that no block covers are zeros."""


@frozen
class LayerAddress:
    """A reference to a layer in the shared store."""

    id: Annotated[str, json_key("id")]
    """The ID of the layer's publication."""
    index_digest: Annotated[str, json_key("index_digest")]
    size_bytes: Annotated[int, json_key("size")]


@frozen
class PublicationManifest:
    """A published snapshot, the addresses of its layers by name, and its sandbox if it has one."""

    snapshot: Annotated[Snapshot, json_key("snapshot")]
    layers: Annotated[dict[str, LayerAddress], json_key("layers")]
    publisher_node_id: Annotated[str, json_key("node")]
    """The node that published the snapshot, and may still have its blocks."""
    sandbox_record: Annotated[SandboxRecord | None, json_key("sandbox")] = None


def generate_publication_id() -> str:
    """Return a random 128-bit ID in hexadecimal."""
    return secrets.token_hex(16)


def get_object_key(publication_id: str, suffix: str) -> str:
    """Return the key of a publication's object, in a directory named for the ID's first byte."""
    return f"{publication_id[:2]}/{publication_id}.{suffix}"


def parse_publication_id(object_key: str) -> str:
    """Return the publication ID in a key that `get_object_key` returned."""
    return object_key.rpartition("/")[2].partition(".")[0]


def compute_digest(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def encode_document(document: object, document_type: object = None) -> bytes:
    """Serialize `document` with `FORMAT_VERSION`, as JSON in a zstd frame with a checksum."""
    text = json.dumps(
        [FORMAT_VERSION, converter.unstructure(document, document_type)], separators=(",", ":")
    )
    return zstd.compress(text.encode(), options={zstd.CompressionParameter.checksum_flag: 1})


def decode_document[T](data: bytes | None, document_type: type[T], object_key: str) -> T:
    """Deserialize the output of `encode_document`. `object_key` is used in error messages.

    Raises:
        StorageError: `data` is None, is corrupt, or has a newer format version.
    """
    if data is None:
        raise StorageError(f"{object_key} is missing from the shared store")
    try:
        version, document = json.loads(zstd.decompress(data))
        if version > FORMAT_VERSION:
            raise StorageError(f"{object_key} in the shared store needs a newer agentenv")
        return converter.structure(document, document_type)
    except zstd.ZstdError, ValueError, TypeError, cattrs.BaseValidationError:
        raise StorageError(f"{object_key} in the shared store is corrupt") from None


def split_flat_layer(data_ranges: Iterable[ByteSpan]) -> list[ByteSpan]:
    """Return the blocks of a sparse file: in each window, from the first data byte to the last."""
    spans_by_window: dict[int, ByteSpan] = {}
    for start, end in data_ranges:
        for window_index in range(start // BLOCK_ALIGNMENT_BYTES, -(-end // BLOCK_ALIGNMENT_BYTES)):
            window_start = window_index * BLOCK_ALIGNMENT_BYTES
            if window_index in spans_by_window:
                block_start, _ = spans_by_window[window_index]
            else:
                block_start = max(start, window_start)
            spans_by_window[window_index] = (
                block_start,
                min(end, window_start + BLOCK_ALIGNMENT_BYTES),
            )
    return list(spans_by_window.values())


def split_lsmt_layer(entries: Iterable[IndexEntry], file_size_bytes: int) -> Iterator[ByteSpan]:
    """Yield the blocks of an LSMT file, which end at the window boundaries of the *device*.

    So data that two layers have at the same device offset is split into the same blocks, whatever
    its offsets in their files.
    """
    start = 0
    for boundary in *_iterate_block_boundaries(entries), file_size_bytes:
        while boundary - start > 2 * BLOCK_ALIGNMENT_BYTES:
            yield start, start + BLOCK_ALIGNMENT_BYTES
            start += BLOCK_ALIGNMENT_BYTES
        if boundary - start >= _MIN_BLOCK_BYTES or start < boundary == file_size_bytes:
            yield start, boundary
            start = boundary


def _iterate_block_boundaries(entries: Iterable[IndexEntry]) -> Iterator[int]:
    """Yield each file offset at which the data enters another device window, and the data's end."""
    window_index = -1
    file_end = -1
    for device_start, device_end, file_start in sorted(
        entries, key=lambda entry: entry.layer_offset
    ):
        if file_start == ZERO_FILL:
            continue
        if device_start // BLOCK_ALIGNMENT_BYTES != window_index:
            yield file_start
        file_end = file_start + device_end - device_start
        first_boundary = file_start + BLOCK_ALIGNMENT_BYTES - device_start % BLOCK_ALIGNMENT_BYTES
        yield from range(first_boundary, file_end, BLOCK_ALIGNMENT_BYTES)
        window_index = (device_end - 1) // BLOCK_ALIGNMENT_BYTES
    yield file_end
