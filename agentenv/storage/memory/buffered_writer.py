"""The fast path of a capture, which assembles a small layer in a buffer. All functions block.

A second thread writes the first pages to disk while the remaining pages are copied from the VMM,
and the VM never waits for the disk.
"""

import mmap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby
from queue import SimpleQueue

from agentenv.concurrency import run_in_parallel_thread
from agentenv.linux.files import enable_direct_io
from agentenv.linux.process_memory import ByteRange
from agentenv.storage.formats.lsmt import HEADER_BYTES, encode_header, encode_index_and_trailer
from agentenv.storage.layers.layer import Layer
from agentenv.storage.memory import guest_ram
from agentenv.storage.memory.guest_ram import GuestRam, pack_ranges, sum_range_lengths

_INDEX_RESERVED_BYTES = 1 << 20
_WRITE_CHUNK_BYTES = 1 << 20

_buffer_pool = deque[mmap.mmap](maxlen=1)
"""A buffer for the next capture. Its resident pages are many times faster to fill."""


@contextmanager
def acquire_buffer() -> Iterator[mmap.mmap]:
    """Yield a buffer that fits a small layer and its index, and then return it to the pool."""
    try:
        buffer = _buffer_pool.pop()
    except IndexError:
        buffer = mmap.mmap(
            -1, guest_ram.MAX_SMALL_LAYER_BYTES + _INDEX_RESERVED_BYTES, mmap.MAP_PRIVATE
        )
        with suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
    yield buffer
    _buffer_pool.append(buffer)


def clear_buffer_pool() -> None:
    """Free the pooled buffer's memory."""
    _buffer_pool.clear()


def write_memory_layer(
    layer: Layer,
    device_size: int,
    ram: GuestRam,
    ranges: Sequence[ByteRange],
    *,
    on_memory_read: Callable[[], None],
    will_sync: bool,
) -> None:
    """Write `ranges` of `ram` to `layer`, and call `on_memory_read` once they are all copied.

    Pass `will_sync` if the layer will be synced. It is then written with direct I/O, because
    allocating page cache costs more than the write.
    """

    def write_filled_data() -> None:
        written_length = 0
        while has_more_data.get():
            start = written_length
            written_length = filled_length
            layer.write(start, memoryview(buffer)[start:written_length])

    segments = pack_ranges(ranges, HEADER_BYTES)
    index_offset = HEADER_BYTES + sum_range_lengths(ranges)
    has_more_data = SimpleQueue[bool]()
    filled_length = 0
    layer.open_for_writing()
    direct_io = enable_direct_io(layer.fd, index_offset) if will_sync else nullcontext()
    with acquire_buffer() as buffer, direct_io, run_in_parallel_thread(write_filled_data):
        try:
            buffer[:HEADER_BYTES] = encode_header(device_size)
            for _, group in groupby(segments, lambda segment: segment[2] // _WRITE_CHUNK_BYTES):
                chunk_segments = list(group)
                ram.read_into(buffer, chunk_segments)
                start, end, buffer_offset = chunk_segments[-1]
                filled_length = buffer_offset + end - start
                has_more_data.put(True)
            on_memory_read()
            index_and_trailer = encode_index_and_trailer(segments, index_offset, device_size)
            file_size = index_offset + len(index_and_trailer)
            buffer[index_offset:file_size] = index_and_trailer
            filled_length = file_size
            has_more_data.put(True)
        finally:
            has_more_data.put(False)
