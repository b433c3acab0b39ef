"""A writable disk: shared read-only layers under a private upper layer.

The upper layer is an LSMT file without an index. The first write to a block is appended, and later
writes overwrite that copy, so the file is never larger than the disk. Sealing appends the index, in
a time that is independent of the data size. Until then, crash recovery reads the index from the
journal.
"""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from agentenv.atomic_files import sync_directory, write_atomically
from agentenv.concurrency import log_and_suppress, run_in_thread
from agentenv.errors import StorageError
from agentenv.linux.files import punch_hole
from agentenv.linux.scheduling import set_io_flusher
from agentenv.storage.block.export import NO_DISK_ERRNO
from agentenv.storage.formats import journal
from agentenv.storage.formats.lsmt import HEADER_BYTES, SECTOR_BYTES, ZERO_FILL, IndexEntry
from agentenv.storage.layers.compaction import LayerCompactor
from agentenv.storage.layers.extents import ExtentMap
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.stack import LayerStack, read_extents
from agentenv.storage.layers.store import LayerStore

MAX_EXTENTS = 2_000_000
"""The extent limit per upper layer, which bounds memory use. It allows 8 GiB of scattered pages."""
_COMPACTION_DELAY_SECONDS = 0.05
"""Delays a merge, to avoid contention with a client's first request after a capture."""
_SPACE_CHECK_MIN_UPPER_BYTES = 64 << 20
_SPACE_CHECK_INTERVAL_BYTES = 8 << 20
_JOURNAL_COMPACTION_MIN_ENTRIES = 4096


class _UpperLayer:
    """An unsealed layer and its in-memory index."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.index = ExtentMap[None]()
        self.unjournaled_entries: list[IndexEntry] = []
        self.data_end_offset = HEADER_BYTES
        self.is_initialized = False
        self.is_dirty = False

    @property
    def entries(self) -> list[IndexEntry]:
        return [IndexEntry(start, end, layer_offset) for start, end, layer_offset, _ in self.index]

    def seal(self, device_size: int) -> None:
        self.layer.seal(self.entries, self.data_end_offset, device_size)


class WritableDisk:
    """A `BlockDevice` that writes to a private upper layer above `lower_stack`.

    The `BlockDevice` methods block, and run in the front end's thread. The disk's journal is added
    to `references`, and references the disk's layers in turn.
    """

    def __init__(
        self, store: LayerStore, lower_stack: LayerStack, references: LayerReferences
    ) -> None:
        self.size = lower_stack.size
        self.journal_name = references.create_layer(".journal").name
        """The journal's file name. A reference to it retains the layers that recovery needs."""
        self._store = store
        self._references = store.reference_counter.get_dependent_references(self.journal_name)
        self._references.add(lower_stack.layer_names)
        self._lower_stack = lower_stack
        self._sealed_layers = list(lower_stack.layers)
        self._compacted_layers = list(lower_stack.layers)
        """Layers with the same contents as `_sealed_layers`, after merges."""
        self._layer_sealed = trio.Event()
        self._upper = _UpperLayer(self._references.create_layer(".lsmt"))
        self._merged_extents: ExtentMap[Layer] | None = None
        self._journaled_layer_count = 0
        self._journal_size_bytes = 0
        self._journaled_change_count = 0
        self.has_unflushed_writes = False
        """Whether the disk was changed after its last completed flush."""
        self._journaled_upper: Layer | None = None
        self._defers_flushes = False
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def _extents(self) -> ExtentMap[Layer]:
        if self._merged_extents is None:
            self._merged_extents = self._lower_stack.extents.copy()
        return self._merged_extents

    @contextmanager
    def _acquire_io_lock(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise OSError(NO_DISK_ERRNO, "the disk is closed")
            yield

    async def aclose(self) -> None:
        """Wait for the request in progress, and reject later ones from a VMM that is exiting.

        The disk's layers can be released afterwards.
        """
        self._is_closed = True
        if self._lock.locked():
            await run_in_thread(self._lock.acquire)
            self._lock.release()

    def read(self, offset: int, buffer: memoryview) -> None:
        with self._acquire_io_lock():
            read_extents(self._extents, offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        with self._acquire_upper_for_write(offset, len(data)) as upper:
            extents = list(upper.index.find_extents(offset, offset + len(data)))
            for start, end, layer_offset, _ in extents:
                segment = data[start - offset : end - offset]
                if layer_offset != ZERO_FILL:
                    upper.layer.write(layer_offset, segment)
                else:
                    self._check_free_space(upper.data_end_offset, len(segment))
                    upper.layer.write(upper.data_end_offset, segment)
                    self._remap_extent(IndexEntry(start, end, upper.data_end_offset))
                    upper.data_end_offset += len(segment)

    def _check_free_space(self, upper_size: int, append_length: int) -> None:
        """Raise ENOSPC if a large upper layer would use the volume's reserved space.

        That space is reserved for small disks, pauses and records.
        """
        should_check = (
            upper_size > _SPACE_CHECK_MIN_UPPER_BYTES
            and upper_size // _SPACE_CHECK_INTERVAL_BYTES
            != (upper_size + append_length) // _SPACE_CHECK_INTERVAL_BYTES
        )
        if (
            should_check
            and shutil.disk_usage(self._store.directory).free < self._store.reserved_bytes
        ):
            raise OSError(errno.ENOSPC, "the volume's free space is below sandbox.reserved_disk_mb")

    def zero_range(self, offset: int, length: int) -> None:
        with self._acquire_upper_for_write(offset, length) as upper:
            for start, end, layer_offset, _ in upper.index.find_extents(offset, offset + length):
                if layer_offset != ZERO_FILL:
                    punch_hole(upper.layer.fd, layer_offset, end - start)
            self._remap_extent(IndexEntry(offset, offset + length, ZERO_FILL))

    @contextmanager
    def _acquire_upper_for_write(self, offset: int, length: int) -> Iterator[_UpperLayer]:
        is_inside_volume = any(
            volume_offset <= offset <= volume_offset + volume_size - length
            for volume_offset, volume_size, _ in self._lower_stack.volumes
        )
        if offset % SECTOR_BYTES or length % SECTOR_BYTES or not is_inside_volume:
            raise OSError(
                errno.EINVAL,
                f"write at offset={offset}, length={length} must be {SECTOR_BYTES}-byte aligned "
                "and inside one volume",
            )
        with self._acquire_io_lock():
            if self._upper.index.extent_count > MAX_EXTENTS:
                # Not ENOSPC: free space on the host would not help, so the guest must not wait.
                raise OSError(errno.EFBIG, f"the disk has more than {MAX_EXTENTS} extents")
            if not self._upper.is_initialized:
                self._upper.layer.initialize_file(self.size)
                self._upper.is_initialized = True
            self._upper.is_dirty = self.has_unflushed_writes = True
            yield self._upper

    def _remap_extent(self, change: IndexEntry) -> None:
        upper = self._upper
        start, end, layer_offset = change
        self._extents.put(start, end, layer_offset, upper.layer)
        upper.index.put(start, end, layer_offset, None)
        upper.unjournaled_entries.append(change)
        if (
            len(upper.unjournaled_entries)
            > 2 * upper.index.extent_count + _JOURNAL_COMPACTION_MIN_ENTRIES
        ):
            upper.unjournaled_entries = upper.entries  # The whole index is equivalent, and shorter.

    @property
    def _is_modified(self) -> bool:
        has_new_sealed_layers = len(self._sealed_layers) > len(self._lower_stack.layers)
        return self._upper.is_initialized or has_new_sealed_layers

    def flush(self) -> None:
        """Make all writes and the lower layers durable, except during `defer_flushes`."""
        needs_sync = self._is_modified or not all(
            layer.is_durable for layer in self._lower_stack.layers
        )
        if needs_sync and not self._defers_flushes:
            self._flush_data_and_journal()

    def _flush_data_and_journal(self) -> None:
        with self._acquire_io_lock():
            upper = self._upper
            unjournaled_layers = self._sealed_layers[self._journaled_layer_count :]
            if upper.is_dirty:
                upper.layer.flush()
                upper.is_dirty = False
            if unjournaled_layers or upper.unjournaled_entries:
                self._update_journal(upper, unjournaled_layers)
            self.has_unflushed_writes = False

    def _update_journal(self, upper: _UpperLayer, unjournaled_layers: list[Layer]) -> None:
        """Record `unjournaled_layers` and the index of `upper`. A failed call can be retried."""
        for layer in unjournaled_layers:
            layer.make_durable()
        if unjournaled_layers or self._journaled_upper is not upper.layer:
            sync_directory(self._store.directory)
        self._journaled_change_count += len(upper.unjournaled_entries)
        if (
            self._journaled_change_count
            > 4 * upper.index.extent_count + _JOURNAL_COMPACTION_MIN_ENTRIES
        ):
            self._rewrite_journal()
        else:
            layer_names = [layer.name for layer in unjournaled_layers]
            self._append_to_journal(
                journal.JournalState(layer_names, upper.layer.name, upper.unjournaled_entries)
            )
        self._journaled_layer_count += len(unjournaled_layers)
        self._journaled_upper = upper.layer if upper.is_initialized else None
        upper.unjournaled_entries = []

    def _append_to_journal(self, delta: journal.JournalState) -> None:
        if not self._journal_size_bytes:
            return self._rewrite_journal()
        line = journal.encode_line(delta)
        with open(self._store.directory / self.journal_name, "r+b") as file:
            offset = self._journal_size_bytes
            # A failed sync may drop the file's pages, so a retry must write a new file.
            self._journal_size_bytes = 0
            file.seek(offset)
            file.write(line)
            file.truncate()
            os.fdatasync(file)
        self._journal_size_bytes = offset + len(line)

    def _rewrite_journal(self) -> None:
        """Replace the journal with one line, whose size is proportional to the index."""
        self._journal_size_bytes = 0
        layer_names = [layer.name for layer in self._sealed_layers]
        state = journal.JournalState(layer_names, self._upper.layer.name, self._upper.entries)
        line = journal.encode_line(state)
        write_atomically(self._store.directory / self.journal_name, line)
        self._journal_size_bytes = len(line)
        self._journaled_change_count = len(state.index_changes)

    @contextmanager
    def defer_flushes(self) -> Iterator[None]:
        """Acknowledge flushes without a sync. No guest's flush may arrive during the block."""
        self._defers_flushes = True
        try:
            yield
        finally:
            self._defers_flushes = False

    async def run_deferred_flush(self) -> None:
        """Make all writes so far durable. Sealed layers are synced without blocking guest I/O."""
        if not self._is_modified:
            return
        await self._store.sync_layers(
            layer.name for layer in self._sealed_layers[self._journaled_layer_count :]
        )
        # The block server waits for the I/O lock, so this thread needs its IO_FLUSHER state too.
        await run_in_thread(set_io_flusher()(self._flush_data_and_journal))

    async def seal(self) -> tuple[str, ...]:
        """Make the upper layer immutable, start a new one, and return the sealed layers' names."""
        if self._upper.is_initialized:
            await run_in_thread(
                self._seal_upper, _UpperLayer(self._references.create_layer(".lsmt"))
            )
            self._compacted_layers.append(self._sealed_layers[-1])
            self._layer_sealed.set()
        return tuple(layer.name for layer in self._compacted_layers)

    async def run_compaction(self, compactor: LayerCompactor) -> None:
        """Merge layers as captures add them, until cancelled."""
        while True:
            await trio.sleep(_COMPACTION_DELAY_SECONDS)
            self._layer_sealed = trio.Event()
            layers = self._compacted_layers.copy()
            with (
                self._store.reference_layers(layer.name for layer in layers) as references,
                log_and_suppress("could not merge a disk's layers"),
                suppress(OSError, StorageError),
            ):
                should_cache_result = layers == list(self._lower_stack.layers)
                compacted_layers = await compactor.compact_layers(
                    layers, self.size, references, should_cache_result=should_cache_result
                )
                self._compacted_layers[: len(layers)] = compacted_layers
                self._references.add(layer.name for layer in compacted_layers)
                # Release the results of earlier merges that this merge has replaced.
                for layer in set(layers).difference(compacted_layers, self._sealed_layers):
                    self._references.remove(layer.name)
            await self._layer_sealed.wait()

    @set_io_flusher()
    def _seal_upper(self, next_upper: _UpperLayer) -> None:
        with self._acquire_io_lock():
            self._upper.seal(self.size)
            self._sealed_layers.append(self._upper.layer)
            self._upper = next_upper


def read_journal(store: LayerStore, journal_name: str) -> bytes:
    """Return the contents of a journal, which are empty if its file was never written."""
    path = store.directory / journal_name
    return path.read_bytes() if path.exists() else b""


def recover_disk_layers(
    store: LayerStore, journal_name: str, lower_stack: LayerStack
) -> tuple[str, ...]:
    """Return the layer names of a disk as of its last flush, and seal its upper layer if needed.

    `lower_stack` is the stack that the disk was created with. This call blocks, and raises
    `StorageError` if the journal is corrupt, or a layer is truncated or not durable.
    """
    state = journal.replay_journal(read_journal(store, journal_name))
    layers = [store.get_layer(name) for name in state.sealed_layer_names or lower_stack.layer_names]
    if state.upper_layer_name and state.index_changes:
        upper = _UpperLayer(store.get_layer(state.upper_layer_name))
        layers.append(upper.layer)
        if not upper.layer.is_durable:
            for start, end, layer_offset in state.index_changes:
                upper.index.put(start, end, layer_offset, None)
                if layer_offset != ZERO_FILL:
                    upper.data_end_offset = max(upper.data_end_offset, layer_offset + end - start)
            upper.layer.initialize_file(lower_stack.size)
            if upper.layer.file_size < upper.data_end_offset:
                raise StorageError(
                    f"layer {state.upper_layer_name} is truncated: size={upper.layer.file_size}, "
                    f"expected at least {upper.data_end_offset}"
                )
            upper.seal(lower_stack.size)
            upper.layer.make_durable()
            sync_directory(store.directory)
    for layer in layers:
        if not layer.is_durable:
            raise StorageError(f"layer {layer.name} was never synced to stable storage")
    return tuple(layer.name for layer in layers)
