"""The file of one layer. All functions block, and may be called from any thread.

A layer is written as `NAME.partial` and renamed once it is durable, so a file with its final name
is complete. A `.lsmt` layer is in overlaybd's format. A `.flat` layer is a sparse file of raw
bytes, for data that a VMM must map or load directly.

A layer with a `remote_copy` has no local file. It is read from the shared store until a caller
needs its descriptor, which downloads the file.
"""

import errno
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from agentenv.atomic_files import wrap_sync_error
from agentenv.errors import ServiceUnavailableError, StorageError
from agentenv.linux.files import iterate_data_ranges, throttle_writeback
from agentenv.storage.formats import lsmt
from agentenv.storage.formats.checksums import ChecksumMismatchError, LayerChecksums
from agentenv.storage.formats.lsmt import HEADER_BYTES, IndexEntry

_MAX_DIRTY_BYTES = 32 << 20


class RemoteCopy(Protocol):
    """A layer's file in the shared store."""

    size: int
    outage_reason: str | None
    """The error message of the last read, if it failed and a later read may succeed."""

    def list_data_ranges(self) -> list[tuple[int, int]]:
        """Return the start and end offsets of each range of the file that has data."""

    def read_range(self, offset: int, length: int) -> bytes:
        """Return `length` bytes of the file, starting at `offset`."""

    def iterate_chunks(self) -> Iterable[tuple[int, bytes]]:
        """Yield all data of the file as pairs of an offset and bytes."""

    def prefetch(self) -> None:
        """Fetch the blocks that a launch is known to read."""


class Layer:
    """A layer file that is written once, and is immutable afterwards."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.is_flat = path.suffix == ".flat"
        self.remote_copy: RemoteCopy | None = None
        self._path = path
        self._download_lock = threading.Lock()
        self._partial_path = f"{path}.partial"
        self._checksums = LayerChecksums(path)
        self._file_paths = self._checksums.path, self._partial_path, self._path
        self._fd: int | None = None
        self._lock = threading.RLock()
        self._dirty_bytes = 0
        self._writeback_error: OSError | None = None

    @property
    def fd(self) -> int:
        """The file's descriptor, opened on first use. The caller must have a `keep_open` reference.

        A remote layer is downloaded first. Raises `StorageError` if the file is missing.
        """
        if self._fd is not None:
            return self._fd
        self._download_file()
        with self._lock:
            try:
                return self._open_file(
                    self._path if self.is_durable else self._partial_path, os.O_RDONLY
                )
            except FileNotFoundError:
                raise StorageError(f"layer {self._path} is missing") from None

    def _download_file(self) -> None:
        with self._download_lock:
            if remote_copy := self.remote_copy:
                fd = os.open(self._partial_path, os.O_WRONLY | os.O_CREAT, 0o600)
                with open(fd, "wb") as file:
                    file.truncate(remote_copy.size)
                    for offset, data in remote_copy.iterate_chunks():
                        file.seek(offset)
                        file.write(data)
                    file.flush()
                    os.fdatasync(file)
                os.rename(self._partial_path, self._path)
                self.remote_copy = None

    def evict_file(self, remote_copy: RemoteCopy, destination: Layer) -> None:
        """Move the file to `destination`, and switch to `remote_copy`. The layer must be unused."""
        self.close()
        self._path.rename(destination._path)
        self.remote_copy = remote_copy

    def _open_file(self, path: Path | str, flags: int) -> int:
        if self._fd is None:
            self._fd = os.open(path, flags, 0o600)
            self._fd_finalizer = weakref.finalize(self, os.close, self._fd)
        return self._fd

    @property
    def is_durable(self) -> bool:
        """Whether the layer has its final name, or is read from the shared store."""
        return bool(self.remote_copy) or self._path.exists()

    @property
    def exists(self) -> bool:
        """Whether the layer has any local file: final, partial or checksums."""
        return any(os.access(path, os.F_OK) for path in self._file_paths)

    @property
    def file_size(self) -> int:
        """The size in bytes of the local file, or of `remote_copy` if the layer has one."""
        remote_copy = self.remote_copy
        return remote_copy.size if remote_copy else os.fstat(self.fd).st_size

    @cached_property
    def entries(self) -> list[IndexEntry]:
        """The layer's index, sorted by device offset. Raises `StorageError` if it is corrupt."""
        remote_copy = self.remote_copy
        if not remote_copy:
            self._checksums.verify_size(self.fd)
        if self.is_flat:
            data_ranges = (
                remote_copy.list_data_ranges() if remote_copy else iterate_data_ranges(self.fd)
            )
            return [IndexEntry(start, end, start) for start, end in data_ranges]
        try:
            return lsmt.decode_layer(self.file_size, self.read_file_range, self.file_size)[1]
        except ServiceUnavailableError, ChecksumMismatchError:
            raise
        except StorageError as error:
            raise StorageError(f"layer {self._path} is corrupt: {error}") from None

    def read_file_range(self, layer_offset: int, length: int) -> bytes:
        """Return up to `length` verified bytes of the file, starting at `layer_offset`."""
        if remote_copy := self.remote_copy:
            return remote_copy.read_range(layer_offset, length)
        self._checksums.verify_range(self.fd, layer_offset, layer_offset + length)
        return os.pread(self.fd, length, layer_offset)

    def read_into(self, layer_offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with verified data from `layer_offset`. A short read raises `OSError`."""
        if remote_copy := self.remote_copy:
            buffer[:] = remote_copy.read_range(layer_offset, len(buffer))
            return
        self._checksums.verify_range(self.fd, layer_offset, layer_offset + len(buffer))
        if os.preadv(self.fd, [buffer], layer_offset) != len(buffer):
            raise OSError(
                errno.EIO, f"layer {self._path} is truncated: short read at offset={layer_offset}"
            )

    def verify_checksums(self) -> None:
        """Verify the whole file, for a caller that will access it without `read_into`."""
        self._checksums.verify_file(self.fd)

    @property
    def corruption_message(self) -> str | None:
        """The error message of the last failed checksum verification, if any."""
        return self._checksums.corruption_message

    def ensure_checksums(self) -> bool:
        """Write the checksum file if it is missing. Returns False if there is no final file yet."""
        if is_durable := self._path.exists():
            self._checksums.create_if_missing(self.fd)
        return is_durable

    def open_for_writing(self) -> None:
        """Open or create the partial file, without truncating data written before a crash."""
        self._open_file(self._partial_path, os.O_RDWR | os.O_CREAT)

    def initialize_file(self, device_size: int) -> None:
        """Open the partial file, and write the LSMT header or set the size of a flat layer."""
        self.open_for_writing()
        if self.is_flat:
            os.ftruncate(self.fd, device_size)
        else:
            self.write(0, memoryview(lsmt.encode_header(device_size)))

    def write(self, layer_offset: int, data: memoryview) -> None:
        """Write all of `data`. Write-back starts after every `_MAX_DIRTY_BYTES`."""
        self._dirty_bytes += len(data)
        while data:
            written_bytes = os.pwrite(self.fd, data, layer_offset)
            layer_offset += written_bytes
            data = data[written_bytes:]
        if self._dirty_bytes > _MAX_DIRTY_BYTES:
            self._dirty_bytes = 0
            self.flush(wait=False)

    def seal(self, entries: Iterable[IndexEntry], data_end_offset: int, device_size: int) -> None:
        """Write the LSMT index and trailer at `data_end_offset`, and end the file after them."""
        index_and_trailer = lsmt.encode_index_and_trailer(entries, data_end_offset, device_size)
        self.write(data_end_offset, memoryview(index_and_trailer))
        os.ftruncate(self.fd, data_end_offset + len(index_and_trailer))

    def flush(self, *, wait: bool = True) -> None:
        """Sync the file. If `wait` is false, only throttle its write-back.

        After one failure every later call raises too, because Linux reports a write-back error
        only once and discards the data.
        """
        fd = self.fd  # A failure to open the file loses no data, and can be retried.
        with self._lock:  # Of two concurrent syncs, only one would get the error.
            if self._writeback_error is None:
                try:
                    (os.fdatasync if wait else throttle_writeback)(fd)
                except OSError as error:
                    self._writeback_error = error
            if self._writeback_error is not None:
                raise wrap_sync_error(self._writeback_error)

    def drop_page_cache(self) -> None:
        """Sync the local file, if there is one, and evict it from the host's page cache."""
        if not self.remote_copy:
            self.flush()
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def make_durable(self) -> None:
        """Sync a finished layer, and give it its final name. The caller must sync the directory."""
        with self._lock:
            if not self.is_durable:
                self.flush()
                os.rename(self._partial_path, self._path)

    def delete(self) -> None:
        """Delete all local files of the layer."""
        for path in self._file_paths:
            with suppress(FileNotFoundError):
                os.unlink(path)

    def close(self) -> None:
        """Close the descriptor. The next use of `fd` reopens the file read-only."""
        if self._fd is not None:
            self._fd = None
            self._fd_finalizer()


class WriteBatch(NamedTuple):
    """Ranges of a device, and their concatenated data."""

    ranges: Sequence[tuple[int, int]]
    data: memoryview

    @classmethod
    def from_bytes(cls, offset: int, data: bytes) -> WriteBatch:
        """Return a batch that writes `data` at the device offset `offset`."""
        return cls([(offset, offset + len(data))], memoryview(data))


def write_layer(layer: Layer, device_size: int, batches: Iterable[WriteBatch]) -> None:
    """Write a complete layer from `batches`, which must not overlap. The file is not synced."""
    layer.initialize_file(device_size)
    entries: list[IndexEntry] = []
    layer_offset = HEADER_BYTES
    for ranges, data in batches:
        if not layer.is_flat:
            layer.write(layer_offset, data)
        for start, end in ranges:
            if layer.is_flat:
                layer.write(start, data[: end - start])
                data = data[end - start :]
            elif entries and entries[-1].end == start:
                entries[-1] = entries[-1]._replace(end=end)
            else:
                entries.append(IndexEntry(start, end, layer_offset))
            layer_offset += end - start
    if not layer.is_flat:
        layer.seal(sorted(entries), layer_offset, device_size)
