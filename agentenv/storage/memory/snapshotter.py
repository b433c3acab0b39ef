"""Finding the pages that a VM has changed, and saving them as a layer. All functions block.

The kernel tracks which pages of a private mapping have been written. A capture replaces the stack's
top layers if they are small, so stack depth increases only after large changes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from attrs import frozen

from agentenv.concurrency import map_in_threads
from agentenv.linux import write_tracking
from agentenv.linux.process_memory import (
    PAGE_BYTES,
    ByteRange,
    find_private_ranges,
    get_private_bytes,
)
from agentenv.storage.layers.layer import Layer, WriteBatch, write_layer
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.memory import buffered_writer, guest_ram
from agentenv.storage.memory.guest_ram import (
    GuestRam,
    RamRegion,
    pack_ranges,
    split_ranges,
    subtract_ranges,
    sum_range_lengths,
)

_BATCH_BYTES = 1 << 19
"""Small enough that a batch stays in the CPU cache between its read and its write."""
_MAX_STACK_DEPTH = 8
_PRIVATE_MEMORY_THRESHOLD_BYTES = 80 << 20  # Includes the VMM's own memory.


@frozen
class PrivatePages:
    """The pages that a VM has written, and the stack that their layer will be added to."""

    dirty_ranges: list[ByteRange]
    clean_ranges: list[ByteRange]
    """The private pages that are known to be identical in `parent_stack`."""
    parent_stack: LayerStack

    @property
    def fits_small_layer(self) -> bool:
        """Whether `dirty_ranges` total at most `MAX_SMALL_LAYER_BYTES`."""
        return sum_range_lengths(self.dirty_ranges) <= guest_ram.MAX_SMALL_LAYER_BYTES


class MemorySnapshotter:
    """Captures the memory of one VM, whose VMM maps `mapped_stack`.

    The next capture adds its layer on top of `parent_stack`.
    """

    def __init__(self, ram: GuestRam, mapped_stack: LayerStack, parent_stack: LayerStack) -> None:
        self.parent_stack = parent_stack
        self._ram = ram
        self._mapped_stack = mapped_stack
        self._parent_has_all_clean_pages = False
        """Whether `parent_stack` has all pages that the write tracker reports as clean."""

    @property
    def may_have_many_dirty_pages(self) -> bool:
        """Whether the VMM's private memory is large. This estimate needs no page scan."""
        return get_private_bytes(self._ram.pid) > _PRIVATE_MEMORY_THRESHOLD_BYTES

    def capture_memory(
        self, layer: Layer, on_memory_read: Callable[[], None], *, will_sync: bool
    ) -> LayerStack:
        """Write the changed pages to `layer`, and return a stack with the VM's whole memory.

        The VM must stay stopped until `on_memory_read` is called. Pass `will_sync` if the layer
        will be synced.
        """
        parent_stack = self.parent_stack
        ram = self._ram
        pages = self._scan_private_pages(
            ram.stripes if self.may_have_many_dirty_pages else ram.regions
        )
        if not pages.fits_small_layer:
            pages = self._rebase_if_needed(pages)
            stack = self._write_layer(pages, self._iterate_ram_batches(pages.dirty_ranges), layer)
            on_memory_read()
        elif self._needs_page_comparison(parent_stack):
            with buffered_writer.acquire_buffer() as buffer:
                segments = pack_ranges(pages.dirty_ranges)
                map_in_threads(partial(ram.read_into, buffer), [segments[::2], segments[1::2]])
                on_memory_read()
                batches = _split_into_batches(pages.dirty_ranges, memoryview(buffer))
                stack = self._write_layer(pages, batches, layer)
        else:
            buffered_writer.write_memory_layer(
                layer,
                parent_stack.size,
                ram,
                pages.dirty_ranges,
                on_memory_read=on_memory_read,
                will_sync=will_sync,
            )
            stack = LayerStack([*parent_stack.layers, layer], parent_stack.size)
        if not guest_ram.is_small_layer(layer):  # It is too large to rewrite in every capture.
            self.parent_stack = stack
            self._parent_has_all_clean_pages = True
        return stack

    def find_precopy_pages(self) -> PrivatePages | None:
        """Return the private pages of a running VM, and start tracking writes to them.

        Returns None if they fit a small layer, or write tracking is unavailable. The VM must be
        stopped once before the pages are read, because an I/O transfer that is in flight now can
        still write a page without being tracked.
        """
        ram = self._ram
        if ram.write_tracker_fd is None or self._scan_private_pages(ram.stripes).fits_small_layer:
            return None
        try:
            # Register on every call, because the balloon device may have replaced a mapping.
            for _, size, address in ram.regions:
                write_tracking.register_range(ram.write_tracker_fd, address, size)
        except OSError:
            return None
        try:
            return self._rebase_if_needed(self._scan_private_pages(ram.stripes, write_protect=True))
        finally:
            self._parent_has_all_clean_pages = False

    def write_precopy_layer(self, pages: PrivatePages, layer: Layer) -> LayerStack:
        """Write `pages` to `layer` while the VM runs, and return the new `parent_stack`.

        That stack is inconsistent until `capture_memory` adds the pages that were written since.
        """
        self.parent_stack = self._write_layer(
            pages, self._iterate_ram_batches(pages.dirty_ranges), layer
        )
        self._parent_has_all_clean_pages = True
        return self.parent_stack

    def _rebase_if_needed(self, pages: PrivatePages) -> PrivatePages:
        """Use only the bottom layer as the parent, if the stack is deep or has much stale data."""
        layers = self.parent_stack.layers
        memory_size = self.parent_stack.size
        if (
            len(layers) >= _MAX_STACK_DEPTH
            or sum(layer.file_size for layer in layers[1:]) > memory_size
        ):
            all_ranges = pages.dirty_ranges + pages.clean_ranges
            return PrivatePages(all_ranges, [], LayerStack(layers[:1], memory_size))
        return pages

    def _scan_private_pages(
        self, regions: Sequence[RamRegion], *, write_protect: bool = False
    ) -> PrivatePages:
        def scan_region(region: RamRegion) -> list[tuple[int, int, bool]]:
            return find_private_ranges(
                self._ram.pid, region.address, region.size, write_protect=write_protect
            )

        dirty_ranges: list[ByteRange] = []
        clean_ranges: list[ByteRange] = []
        ranges_by_region = map_in_threads(scan_region, regions)
        for (offset, _, _), private_ranges in zip(regions, ranges_by_region, strict=True):
            for start, end, is_clean in private_ranges:
                if is_clean and self._parent_has_all_clean_pages:
                    clean_ranges.append((offset + start, offset + end))
                else:
                    dirty_ranges.append((offset + start, offset + end))
        return PrivatePages(dirty_ranges, clean_ranges, self.parent_stack)

    def _iterate_ram_batches(self, ranges: Sequence[ByteRange]) -> Iterator[WriteBatch]:
        buffer = bytearray(_BATCH_BYTES)
        return (
            WriteBatch(batch_ranges, self._ram.read_ranges(batch_ranges, buffer))
            for batch_ranges in split_ranges(ranges, _BATCH_BYTES)
        )

    def _needs_page_comparison(self, parent_stack: LayerStack) -> bool:
        return parent_stack.layers != self._mapped_stack.layers or not parent_stack.layers

    def _write_layer(
        self, pages: PrivatePages, batches: Iterable[WriteBatch], layer: Layer
    ) -> LayerStack:
        parent_stack = pages.parent_stack
        if self._needs_page_comparison(parent_stack):
            batches = (
                _filter_changed_pages(batch, parent_stack)
                for batch in chain(batches, self._iterate_shared_page_batches(pages))
            )
        write_layer(layer, parent_stack.size, batches)
        return LayerStack([*parent_stack.layers, layer], parent_stack.size)

    def _iterate_shared_page_batches(self, pages: PrivatePages) -> Iterator[WriteBatch]:
        """Yield the non-private pages of layers that are in only the parent or the mapped stack.

        Such a page can differ from the parent's: the VMM may never have copied it, or the balloon
        device may have discarded the private copy.
        """
        differing_layers = set(pages.parent_stack.layers) ^ set(self._mapped_stack.layers)
        layer_ranges = sorted(
            (start, end) for layer in differing_layers for start, end, _ in layer.entries
        )
        private_ranges = sorted(pages.dirty_ranges + pages.clean_ranges)
        shared_ranges = subtract_ranges(layer_ranges, private_ranges)
        for batch_ranges in split_ranges(shared_ranges, _BATCH_BYTES):
            data = _read_stack_ranges(self._mapped_stack, batch_ranges)
            yield WriteBatch(batch_ranges, memoryview(data))


def _split_into_batches(ranges: Sequence[ByteRange], data: memoryview) -> Iterator[WriteBatch]:
    for index, batch_ranges in enumerate(split_ranges(ranges, _BATCH_BYTES)):
        batch_data = data[index * _BATCH_BYTES :][: sum_range_lengths(batch_ranges)]
        yield WriteBatch(batch_ranges, batch_data)


def _read_stack_ranges(stack: LayerStack, ranges: Sequence[ByteRange]) -> bytearray:
    data = bytearray(sum_range_lengths(ranges))
    buffer_offset = 0
    for start, end in ranges:
        stack.read(start, memoryview(data)[buffer_offset : buffer_offset + end - start])
        buffer_offset += end - start
    return data


def _filter_changed_pages(batch: WriteBatch, parent_stack: LayerStack) -> WriteBatch:
    """Return the pages of `batch` that differ from those in `parent_stack`."""
    parent_data = _read_stack_ranges(parent_stack, batch.ranges)
    changed_ranges = []
    changed_data = bytearray()
    ram_offsets = (
        offset for start, end in batch.ranges for offset in range(start, end, PAGE_BYTES)
    )
    buffer_offsets = range(0, len(parent_data), PAGE_BYTES)
    for buffer_offset, ram_offset in zip(buffer_offsets, ram_offsets, strict=True):
        page = batch.data[buffer_offset : buffer_offset + PAGE_BYTES]
        if not parent_data.startswith(page, buffer_offset):
            changed_ranges.append((ram_offset, ram_offset + PAGE_BYTES))
            changed_data += page
    return WriteBatch(changed_ranges, memoryview(changed_data))
