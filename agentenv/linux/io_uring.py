"""A minimal io_uring binding for passing commands to a driver (`IORING_OP_URING_CMD`)."""

import mmap
import os
import struct
from array import array
from collections.abc import Iterator
from typing import Self

from agentenv.linux.libc import syscall

_SYS_IO_URING_SETUP = 425
_SYS_IO_URING_ENTER = 426
_IORING_SETUP_SQE128 = 1 << 10
_IORING_ENTER_GETEVENTS = 1
_IORING_OP_URING_CMD = 46
_IORING_OFF_SQES = 0x10000000
_SQE_STRUCT = struct.Struct("<B3xiI20xQ8x80s")
_CQE_STRUCT = struct.Struct("<Qi4x")


class IoUring:
    """A submission queue and a completion queue, for use by a single thread.

    The kernel accesses the queues only in `io_uring_enter`, so they need no memory barriers.
    """

    def __init__(self, entry_count: int) -> None:
        """`entry_count` must be a power of two, and at least the number of commands in flight."""
        parameters = bytearray(struct.pack("<8xI108x", _IORING_SETUP_SQE128))
        self._fd = syscall(_SYS_IO_URING_SETUP, entry_count, parameters)
        fields = struct.unpack("<30I", parameters)  # struct io_uring_params
        self._sq_entry_count = fields[0]
        self._cq_entry_count = fields[1]
        # The kernel reports byte offsets. These are indexes into `_ring_words`.
        self._sq_tail_index = fields[11] // 4
        sq_array_index = fields[16] // 4
        self._cq_head_index = fields[20] // 4
        self._cq_tail_index = fields[21] // 4
        self._cqes_offset = fields[25]
        self._ring_mapping = mmap.mmap(self._fd, (sq_array_index + entry_count) * 4, trackfd=False)
        self._sqe_mapping = mmap.mmap(
            self._fd, entry_count * _SQE_STRUCT.size, offset=_IORING_OFF_SQES, trackfd=False
        )
        self._ring_words = memoryview(self._ring_mapping).cast("I")
        self._ring_words[sq_array_index : sq_array_index + entry_count] = memoryview(
            array("I", range(entry_count))
        )
        self._unsubmitted_count = 0

    def enqueue_command(self, fd: int, operation: int, command: bytes, tag: int) -> None:
        """Queue `command` for the driver of `fd`. Its completion will have the same `tag`."""
        tail = self._ring_words[self._sq_tail_index]
        offset = tail % self._sq_entry_count * _SQE_STRUCT.size
        _SQE_STRUCT.pack_into(
            self._sqe_mapping, offset, _IORING_OP_URING_CMD, fd, operation, tag, command
        )
        self._ring_words[self._sq_tail_index] = (tail + 1) % (1 << 32)
        self._unsubmitted_count += 1

    def submit_commands(self, *, wait: bool) -> None:
        """Submit the queued commands. With `wait`, block until a completion or a signal arrives."""
        try:
            flags = _IORING_ENTER_GETEVENTS if wait else 0
            self._unsubmitted_count -= syscall(
                _SYS_IO_URING_ENTER, self._fd, self._unsubmitted_count, int(wait), flags, 0, 0
            )
        except InterruptedError:
            pass

    def iterate_completions(self) -> Iterator[tuple[int, int]]:
        """Yield the tag and result of each command that completed before the iteration began."""
        ring_words = self._ring_words
        tail = ring_words[self._cq_tail_index]
        while (head := ring_words[self._cq_head_index]) != tail:
            offset = self._cqes_offset + head % self._cq_entry_count * _CQE_STRUCT.size
            tag, result = _CQE_STRUCT.unpack_from(self._ring_mapping, offset)
            ring_words[self._cq_head_index] = (head + 1) % (1 << 32)
            yield tag, result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ring_words.release()
        self._ring_mapping.close()
        self._sqe_mapping.close()
        os.close(self._fd)
