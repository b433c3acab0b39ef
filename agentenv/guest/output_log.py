"""A process's retained output: one log for each stream, addressed by byte offset.

A log is in PID 1's memory while it is small, and then in an unlinked file on the root file system,
which is used as a ring buffer. Dropping output advances `start_offset`, so readers detect it.
"""

import os
from array import array
from bisect import bisect_right
from contextlib import suppress

from agentenv.guest import protocol
from agentenv.guest.calls import CallError

MAX_STREAM_BYTES = 64 << 20
"""The amount of most recent output that is retained for each stream."""
MAX_STREAM_MEMORY_BYTES = 1 << 20
"""The size above which a log moves to disk. If the move fails, only this much is retained."""
MAX_TOTAL_MEMORY_BYTES = 8 << 20
MAX_TOTAL_DISK_BYTES = 256 << 20
MIN_FREE_DISK_BYTES = 64 << 20
"""The free space that logs leave on the file system for workloads."""
OUTPUT_CHUNK_BYTES = 1 << 16
_MIN_FILE_QUOTA_BYTES = 1 << 16
"""The minimum disk quota that a log file uses. It limits the number of open files to 4,096."""
_MAX_STREAM_SWITCHES_PER_PROCESS = 4096
"""The maximum number of switches between stdout and stderr that are recorded for one process."""
_MAX_TOTAL_STREAM_SWITCHES = 1 << 16
_LOG_DIRECTORY = "/"


def split_incomplete_character(data: bytes) -> tuple[bytes, bytes]:
    """Split an incomplete UTF-8 sequence off the end of `data`.

    The SDKs decode each response stream separately, so one that ends inside a UTF-8 sequence
    corrupts that character.
    """
    for size, byte in enumerate(data[:-4:-1], 1):
        if byte >= (0xC0, 0xE0, 0xF0)[size - 1]:
            return data[:-size], data[-size:]
        if not 0x80 <= byte < 0xC0:
            break
    return data, b""


class _LogQuota:
    """Tracks how much memory or disk space each log uses, in eviction order."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._used_bytes = 0
        self._sent_log_sizes: dict[StreamLog, int] = {}
        self._unsent_log_sizes: dict[StreamLog, int] = {}

    def set_usage(self, log: "StreamLog", size_bytes: int) -> None:
        """Record that `log` uses `size_bytes`, and mark it as the most recently written."""
        previous_size_bytes = self._sent_log_sizes.pop(log, 0) + self._unsent_log_sizes.pop(log, 0)
        self._used_bytes += size_bytes - previous_size_bytes
        if size_bytes:
            log_sizes = self._sent_log_sizes if log.is_sent else self._unsent_log_sizes
            log_sizes[log] = size_bytes

    def find_eviction_candidate(self) -> "StreamLog | None":
        """Return the least recently written log, preferring logs with `is_sent` set.

        Return None if the usage is within the limit.
        """
        if self._used_bytes <= self._limit_bytes:
            return None
        return next(iter(self._sent_log_sizes or self._unsent_log_sizes))


class OutputQuotas:
    """The limits that all logs share."""

    def __init__(self) -> None:
        self.memory = _LogQuota(MAX_TOTAL_MEMORY_BYTES)
        self.disk = _LogQuota(MAX_TOTAL_DISK_BYTES)
        self.stream_switch_count = 0

    def enforce_limits(self) -> None:
        """Move logs to disk or discard them until both quotas are within their limits."""
        while log := self.memory.find_eviction_candidate():
            if not log.move_to_disk():
                log.discard()
        while log := self.disk.find_eviction_candidate():
            log.discard()


class StreamLog:
    """The retained bytes of one stream, from `start_offset` to `end_offset`."""

    def __init__(self, quotas: OutputQuotas, *, can_use_disk: bool) -> None:
        self.start_offset = self.end_offset = 0
        self.is_sent = False
        """Whether the most recently appended data was also sent to an attached client."""
        self._quotas = quotas
        self._can_use_disk = can_use_disk
        self._buffer = bytearray()
        self._fd: int | None = None
        self._file_base_offset = 0
        """The stream offset that was first written to the start of the file."""

    def append(self, data: bytes, *, is_sent: bool) -> None:
        """Append `data`. On a disk error, keep only the last `MAX_STREAM_MEMORY_BYTES` bytes."""
        self.is_sent = is_sent
        if self._fd is not None:
            try:
                self._write_file(self._fd, self.end_offset, data)
            except OSError:
                self._move_tail_to_memory()
        self.end_offset += len(data)
        if self._fd is None:
            self._buffer += data
            if len(self._buffer) > MAX_STREAM_MEMORY_BYTES and not self.move_to_disk():
                del self._buffer[:-MAX_STREAM_MEMORY_BYTES]
                self.start_offset = self.end_offset - MAX_STREAM_MEMORY_BYTES
        elif self.end_offset - self.start_offset > MAX_STREAM_BYTES:
            self.start_offset = self.end_offset - MAX_STREAM_BYTES
        self._record_usage()
        self._quotas.enforce_limits()

    def read(self, offset: int, size: int) -> bytes:
        """Return 1 to `size` bytes at `offset`, where `start_offset <= offset < end_offset`.

        Raises:
            CallError: The log file was truncated (`data_loss`).
        """
        size = min(size, self.end_offset - offset)
        if self._fd is None:
            buffer_offset = offset - self.start_offset
            return bytes(self._buffer[buffer_offset : buffer_offset + size])
        file_offset = (offset - self._file_base_offset) % MAX_STREAM_BYTES
        data = os.pread(self._fd, size, file_offset)
        if file_offset + size > MAX_STREAM_BYTES:
            data += os.pread(self._fd, file_offset + size - MAX_STREAM_BYTES, 0)
        if len(data) != size:
            raise CallError("data_loss", f"the output file was truncated near offset={offset}")
        return data

    def move_to_disk(self) -> bool:
        """Move the buffer to a new file. Return False if the disk is full or read-only."""
        if not self._can_use_disk:
            return False
        try:
            fd = os.open(_LOG_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:
            return False
        try:
            self._file_base_offset = self.start_offset
            self._write_file(fd, self.start_offset, self._buffer)
        except OSError:
            os.close(fd)
            return False
        self._fd = fd
        self._buffer = bytearray()
        self._record_usage()
        return True

    def _move_tail_to_memory(self) -> None:
        tail = b""
        size = min(self.end_offset - self.start_offset, MAX_STREAM_MEMORY_BYTES)
        with suppress(OSError, CallError):
            tail = self.read(self.end_offset - size, size)
        self.discard()
        self._buffer += tail
        self.start_offset -= len(tail)

    def discard(self) -> None:
        """Drop all retained output. Closing the file frees its dirty pages without writing them."""
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)
        self._fd = None
        self._buffer = bytearray()
        self.start_offset = self.end_offset
        self._record_usage()

    def _write_file(self, fd: int, offset: int, data: bytes | bytearray) -> None:
        file_offset = offset - self._file_base_offset
        if file_offset < MAX_STREAM_BYTES:  # The file is still growing.
            disk_stats = os.fstatvfs(fd)
            if disk_stats.f_bavail * disk_stats.f_frsize < MIN_FREE_DISK_BYTES + len(data):
                raise OSError(f"the write would leave less than {MIN_FREE_DISK_BYTES} bytes free")
        while data:
            file_offset %= MAX_STREAM_BYTES
            written_bytes = os.pwrite(fd, data[: MAX_STREAM_BYTES - file_offset], file_offset)
            data = data[written_bytes:]
            file_offset += written_bytes

    def _record_usage(self) -> None:
        disk_bytes = 0
        if self._fd is not None:
            disk_bytes = max(self.end_offset - self.start_offset, _MIN_FILE_QUOTA_BYTES)
        self._quotas.memory.set_usage(self, len(self._buffer))
        self._quotas.disk.set_usage(self, disk_bytes)


class ProcessOutput:
    """The logs of one process by frame kind, and the order in which they were written."""

    def __init__(self, quotas: OutputQuotas, frame_kinds: list[int], *, can_use_disk: bool) -> None:
        self.logs_by_kind = {
            frame_kind: StreamLog(quotas, can_use_disk=can_use_disk) for frame_kind in frame_kinds
        }
        self._quotas = quotas
        self._last_frame_kind = frame_kinds[0]
        self._switch_offsets = array("Q")
        """Pairs of stdout and stderr offsets, at the latest switches between the two streams."""

    def append(self, frame_kind: int, data: bytes, *, is_sent: bool) -> None:
        """Append `data` to the log of `frame_kind`, and record a switch between streams."""
        if frame_kind != self._last_frame_kind:
            self._last_frame_kind = frame_kind
            if len(self._switch_offsets) >= 2 * _MAX_STREAM_SWITCHES_PER_PROCESS:
                self._drop_oldest_stream_switches(_MAX_STREAM_SWITCHES_PER_PROCESS // 2)
            if self._quotas.stream_switch_count < _MAX_TOTAL_STREAM_SWITCHES:
                self._quotas.stream_switch_count += 1
                self._switch_offsets.extend(log.end_offset for log in self.logs_by_kind.values())
        self.logs_by_kind[frame_kind].append(data, is_sent=is_sent)

    def read_next_chunk(self, offsets: dict[int, int]) -> tuple[int, bytes] | None:
        """Return the frame kind and data that follow `offsets`, or None at the end of all logs.

        Where the switches between streams were not recorded, stdout precedes stderr.
        """
        end_offsets = {frame_kind: log.end_offset for frame_kind, log in self.logs_by_kind.items()}
        if switch_offsets := self._switch_offsets:
            # Find the first switch at which either stream is beyond its offset.
            switch_index = min(
                bisect_right(switch_offsets[column::2], offsets[frame_kind])
                for column, frame_kind in enumerate(self.logs_by_kind)
            )
            offsets_at_switch = switch_offsets[2 * switch_index : 2 * switch_index + 2]
            end_offsets.update(zip(self.logs_by_kind, offsets_at_switch, strict=False))
        for frame_kind, end_offset in end_offsets.items():
            offset = offsets[frame_kind]
            if offset < end_offset:
                size = min(end_offset - offset, OUTPUT_CHUNK_BYTES)
                data = self.logs_by_kind[frame_kind].read(offset, size)
                if offset + len(data) < end_offset:
                    data, _ = split_incomplete_character(data)
                return frame_kind, data
        return None

    def describe_gaps(self, offsets: dict[int, int]) -> str:
        """Describe the dropped output after `offsets`. Return "" if none was dropped."""
        return " and ".join(
            f"{log.start_offset - offsets[frame_kind]} bytes of "
            f"{protocol.STREAM_NAMES_BY_KIND[frame_kind]} before offset {log.start_offset}"
            for frame_kind, log in self.logs_by_kind.items()
            if offsets[frame_kind] < log.start_offset
        )

    def discard(self) -> None:
        """Drop the retained output of all streams, and release its quota."""
        self._drop_oldest_stream_switches(len(self._switch_offsets) // 2)
        for log in self.logs_by_kind.values():
            log.discard()

    def _drop_oldest_stream_switches(self, count: int) -> None:
        del self._switch_offsets[: 2 * count]
        self._quotas.stream_switch_count -= count
