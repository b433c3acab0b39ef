"""Finding the pages that another process has written, and reading and writing its memory."""

import errno
import fcntl
import mmap
import os
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

from agentenv.linux.files import read_file_bytes
from agentenv.linux.libc import get_buffer_address, syscall

PAGE_BYTES = 4096
_SYS_PROCESS_VM_READV = 310
_SYS_PROCESS_VM_WRITEV = 311
_IOV_MAX = 1024

_PAGEMAP_SCAN = 0xC0606610
_PM_SCAN_ARG_STRUCT = struct.Struct("12Q")
_PAGE_REGION_STRUCT = struct.Struct("3Q")
_PAGE_IS_WPALLOWED = 1
_PAGE_IS_WRITTEN = 2
_PAGE_IS_FILE = 4
_PAGE_IS_PRESENT = 8
_PAGE_IS_SWAPPED = 16
_PM_SCAN_WP_MATCHING = 1
_REGIONS_PER_SCAN = 512
_PAGEMAP_ENTRIES_PER_READ = 1 << 17

# The top byte of a pagemap entry has bits for present (0x80), swapped (0x40) and file (0x20).
_IS_PRIVATE_BY_TOP_BYTE = bytes(
    bool(top_byte & 0xC0) and not top_byte & 0x20 for top_byte in range(256)
)
_PRIVATE_RUN_PATTERN = re.compile(b"\x01+")

MemoryTransfer = tuple[int, int, int]
"""An offset in a local buffer, an address in the other process, and a length."""
ByteRange = tuple[int, int]
"""A start offset and an exclusive end offset."""


def find_private_ranges(
    pid: int, address: int, size_bytes: int, *, write_protect: bool = False
) -> list[tuple[int, int, bool]]:
    """Return the ranges of a private mapping that `pid` has written, relative to `address`.

    Each is `(start, end, is_clean)`. A range is clean if it has not been written since the last
    call with `write_protect`, which requires `write_tracking.register_range`. Raises
    `ProcessLookupError` if the process has exited.
    """
    end_address = address + size_bytes
    scan_flags = _PM_SCAN_WP_MATCHING if write_protect else 0
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        try:
            regions = list(_scan_pagemap(pagemap.fileno(), address, end_address, scan_flags))
        except OSError as error:
            if error.errno != errno.ENOTTY:
                raise
            regions = list(_read_pagemap_entries(pagemap.fileno(), address, end_address))
        if not pagemap.read(8):  # The scan of an exited process succeeds with no regions.
            raise ProcessLookupError(errno.ESRCH, f"process {pid} has exited")
    return [
        (start - address, end - address, categories == _PAGE_IS_WPALLOWED | _PAGE_IS_PRESENT)
        for start, end, categories in regions
    ]


def get_private_bytes(pid: int) -> int:
    """Return the private resident size of all mappings of `pid`, without scanning page tables."""
    _, resident_pages, shared_pages, *_ = read_file_bytes(f"/proc/{pid}/statm").split()
    return (int(resident_pages) - int(shared_pages)) * PAGE_BYTES


def get_file_pss_bytes(pid: int) -> int:
    """Return the proportional set size of the file pages that `pid` maps. This call blocks."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(int(size_kib) << 10 for size_kib in re.findall(r"Pss_File: +(\d+)", text))


def _scan_pagemap(
    pagemap_fd: int, start: int, end: int, flags: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and categories of each private region, using PAGEMAP_SCAN.

    It needs Linux 6.7. The scan skips memory that was never accessed.
    """
    region_buffer = bytearray(_REGIONS_PER_SCAN * _PAGE_REGION_STRUCT.size)
    while start < end:
        request = bytearray(
            _PM_SCAN_ARG_STRUCT.pack(
                _PM_SCAN_ARG_STRUCT.size,
                flags,
                start,
                end,
                0,  # walk_end
                get_buffer_address(region_buffer),
                _REGIONS_PER_SCAN,
                0,  # max_pages
                _PAGE_IS_FILE,  # category_inverted
                _PAGE_IS_FILE,  # category_mask
                _PAGE_IS_PRESENT | _PAGE_IS_SWAPPED,  # category_anyof_mask
                _PAGE_IS_WPALLOWED | _PAGE_IS_WRITTEN | _PAGE_IS_PRESENT,  # return_mask
            )
        )
        region_count = fcntl.ioctl(pagemap_fd, _PAGEMAP_SCAN, request)
        yield from _PAGE_REGION_STRUCT.iter_unpack(
            region_buffer[: region_count * _PAGE_REGION_STRUCT.size]
        )
        if region_count < _REGIONS_PER_SCAN:
            return
        start = _PM_SCAN_ARG_STRUCT.unpack(request)[4]  # walk_end


def _read_pagemap_entries(pagemap_fd: int, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Emulate `_scan_pagemap` on older kernels. Every private region is reported as written."""
    end_page = end // PAGE_BYTES
    for first_page in range(start // PAGE_BYTES, end_page, _PAGEMAP_ENTRIES_PER_READ):
        page_count = min(_PAGEMAP_ENTRIES_PER_READ, end_page - first_page)
        entries = os.pread(pagemap_fd, page_count * 8, first_page * 8)
        private_flags = entries[7::8].translate(_IS_PRIVATE_BY_TOP_BYTE)
        for match in _PRIVATE_RUN_PATTERN.finditer(private_flags):
            yield (
                (first_page + match.start()) * PAGE_BYTES,
                (first_page + match.end()) * PAGE_BYTES,
                _PAGE_IS_WRITTEN,
            )


def read_memory(
    pid: int, buffer: bytearray | mmap.mmap, transfers: Sequence[MemoryTransfer]
) -> None:
    """Copy from the memory of `pid` to `buffer`. Raises `OSError` if a transfer is incomplete."""
    _transfer_memory(_SYS_PROCESS_VM_READV, pid, buffer, transfers)


def write_memory(pid: int, buffer: mmap.mmap, transfers: Sequence[MemoryTransfer]) -> None:
    """Copy from `buffer` to the memory of `pid`. Raises `OSError` if a transfer is incomplete."""
    _transfer_memory(_SYS_PROCESS_VM_WRITEV, pid, buffer, transfers)


def _transfer_memory(
    syscall_number: int,
    pid: int,
    buffer: bytearray | mmap.mmap,
    transfers: Sequence[MemoryTransfer],
) -> None:
    buffer_address = get_buffer_address(buffer)
    for batch in batched(transfers, _IOV_MAX, strict=False):
        local_iovecs = array("Q")
        remote_iovecs = array("Q")
        for offset, address, length in batch:
            local_iovecs.extend((buffer_address + offset, length))
            remote_iovecs.extend((address, length))
        copied_bytes = syscall(
            syscall_number,
            pid,
            local_iovecs.tobytes(),
            len(batch),
            remote_iovecs.tobytes(),
            len(batch),
            0,
        )
        expected_bytes = sum(local_iovecs[1::2])
        if copied_bytes != expected_bytes:
            raise OSError(
                errno.EFAULT,
                f"only {copied_bytes} of {expected_bytes} bytes of process {pid} are accessible",
            )
