"""Layers that are read lazily from a registry. A `.remote` file contains the blob's address."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import AgentEnvError, ServiceUnavailableError, StorageError
from agentenv.storage.formats import lsmt, zfile
from agentenv.storage.formats.manifest import MAX_DISK_MB, MIB
from agentenv.storage.formats.zfile import SeekableBlob
from agentenv.storage.layers.layer import Layer
from agentenv.storage.retry import retry_transient_errors

BlobOpener = Callable[[bytes], SeekableBlob]
"""Opens the blob whose address is given as the contents of a `.remote` file."""

_MAX_INDEX_BYTES = 16 * 1_000_000
_MAX_INDEX_RETRY_WAIT_SECONDS = 30
"""The limit on `Retry-After` waits for an index, because resumes read it and delay shutdown."""


class _IndexedBlob(NamedTuple):
    blob: SeekableBlob
    device_size: int
    entries: list[lsmt.IndexEntry]


class RegistryLayer(Layer):
    """A layer whose index and data are read from an overlaybd blob in a registry."""

    outage_reason: str | None = None
    """The message of the `ServiceUnavailableError` that the last data read raised, if any."""

    def __init__(self, path: Path, open_blob: BlobOpener) -> None:
        super().__init__(path)
        self.is_flat = True  # The local `.remote` file is written as raw bytes.
        self._open_blob = open_blob
        self._index_lock = threading.Lock()
        self._cached_indexed_blob: _IndexedBlob | None = None

    @property
    def blob_address(self) -> bytes:
        """The verified contents of the `.remote` file."""
        self.verify_checksums()
        return self.read_file_range(0, self.file_size)

    @property
    def _indexed_blob(self) -> _IndexedBlob:
        with self._index_lock:  # `cached_property` has no lock, so threads would each fetch it.
            if not self._cached_indexed_blob:
                try:
                    self._cached_indexed_blob = retry_transient_errors(
                        self._read_index, _MAX_INDEX_RETRY_WAIT_SECONDS
                    )
                except ServiceUnavailableError:
                    raise
                except StorageError:  # Retry once, as the data may have been corrupted in transit.
                    self._cached_indexed_blob = retry_transient_errors(
                        self._read_index, _MAX_INDEX_RETRY_WAIT_SECONDS
                    )
            return self._cached_indexed_blob

    def _read_index(self) -> _IndexedBlob:
        raw_blob = self._open_blob(self.blob_address)
        try:
            blob = zfile.unwrap_blob(raw_blob)
            device_size, entries = lsmt.decode_layer(blob.size, blob.read_range, _MAX_INDEX_BYTES)
            end_offset = max(device_size, entries[-1].end if entries else 0)
            if end_offset > MAX_DISK_MB * MIB:
                raise StorageError(
                    f"the disk size of {end_offset} bytes is over the limit of 1 TiB"
                )
        except ServiceUnavailableError:
            raise
        except StorageError as error:
            raw_blob.invalidate_range(0, raw_blob.size)
            raise StorageError(f"a layer of the image is corrupt: {error}") from None
        return _IndexedBlob(blob, device_size, entries)

    @property
    def device_size(self) -> int:
        return self._indexed_blob.device_size

    @property
    def entries(self) -> list[lsmt.IndexEntry]:
        return self._indexed_blob.entries

    def read_into(self, layer_offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from the uncompressed blob, and update `outage_reason`."""
        try:
            buffer[:] = self._indexed_blob.blob.read_range(layer_offset, len(buffer))
            self.outage_reason = None
        except ServiceUnavailableError as error:
            self.outage_reason = str(error)
            raise
        except AgentEnvError as error:
            raise StorageError(f"a layer of the image cannot be read: {error}") from None
