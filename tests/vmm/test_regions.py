"""Tests of locating guest RAM. They reproduce each Firecracker layout in the test process."""

import ctypes
import mmap
import os

import pytest

from agentenv.linux.libc import get_buffer_address, syscall
from agentenv.storage.formats.manifest import MIB
from agentenv.storage.memory.guest_ram import RamRegion
from agentenv.vmm.firecracker import regions

SYS_MPROTECT = 10
PROT_NONE = 0
MAP_NORESERVE = 0x4000


def translate_offset(ram_regions, offset):
    """Return the host address of the guest RAM offset `offset`."""
    (region,) = (region for region in ram_regions if 0 <= offset - region.offset < region.size)
    return region.address + offset - region.offset


@pytest.mark.parametrize("is_low_first", [True, False])
@pytest.mark.parametrize("gap_bytes", [0, MIB], ids=["merged", "separate"])
@pytest.mark.parametrize(
    ("low_mb", "high_mb"), [(3072, 1024), (3072, 3072), (3072, 3328), (3328, 3072), (3328, 3328)]
)
def test_find_anonymous_regions_maps_guest_offsets_to_host_addresses(
    low_mb, high_mb, gap_bytes, is_low_first
):
    low_size_bytes = low_mb * MIB
    high_size_bytes = high_mb * MIB
    memory_bytes = low_size_bytes + high_size_bytes
    with mmap.mmap(
        -1, memory_bytes + gap_bytes + 2 * MIB, mmap.MAP_PRIVATE | MAP_NORESERVE
    ) as reservation:
        start_address = get_buffer_address(reservation) + MIB
        low_address = start_address if is_low_first else start_address + high_size_bytes + gap_bytes
        high_address = start_address + low_size_bytes + gap_bytes if is_low_first else start_address
        expected_regions = [
            RamRegion(0, low_size_bytes, low_address),
            RamRegion(low_size_bytes, high_size_bytes, high_address),
        ]
        syscall(SYS_MPROTECT, start_address - MIB, len(reservation), PROT_NONE)
        for region in expected_regions:
            syscall(SYS_MPROTECT, region.address, region.size, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memmove(low_address + 0xE0000, b"RSD PTR ", 8)
        actual_regions = regions.find_anonymous_regions(os.getpid(), memory_bytes)
    for offset in 0, low_size_bytes - 1, low_size_bytes, memory_bytes - 1:
        assert translate_offset(actual_regions, offset) == translate_offset(
            expected_regions, offset
        )
