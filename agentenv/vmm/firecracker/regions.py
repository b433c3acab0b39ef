"""Locates guest RAM in a Firecracker process from /proc/PID/maps, as the API does not expose it.

Call these functions before the guest runs workloads, because the balloon later splits the mappings.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import VmmError
from agentenv.linux import process_memory
from agentenv.storage.formats.manifest import MIB
from agentenv.storage.memory.guest_ram import RamRegion

# RAM that does not fit below the MMIO address range forms a second region. That range starts at
# 3.25 GiB up to Firecracker 1.12, and at 3 GiB in later versions.
_LOW_REGION_LIMITS_BYTES = 3328 * MIB, 3072 * MIB
_ACPI_SIGNATURE = b"RSD PTR "
_ACPI_OFFSET = 0xE0000


class _MemoryMapping(NamedTuple):
    address: int
    size_bytes: int
    file_offset: int
    pathname: str


def _iterate_writable_mappings(pid: int) -> Iterator[_MemoryMapping]:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        address_range, permissions, file_offset, _, _, *pathname_parts = line.split()
        if permissions == "rw-p":
            start, end = (int(address, 16) for address in address_range.split("-"))
            yield _MemoryMapping(start, end - start, int(file_offset, 16), " ".join(pathname_parts))


def find_file_backed_regions(pid: int, file_name: str, memory_bytes: int) -> list[RamRegion]:
    """Return the RAM regions of a VM that was loaded from the memory file `file_name`.

    Raises:
        VmmError: The sizes of the file's mappings do not add up to `memory_bytes`.
    """
    regions = sorted(
        RamRegion(mapping.file_offset, mapping.size_bytes, mapping.address)
        for mapping in _iterate_writable_mappings(pid)
        if mapping.pathname.endswith(file_name)
    )
    mapped_bytes = sum(region.size for region in regions)
    if mapped_bytes != memory_bytes:
        raise VmmError(
            f"Firecracker mapped {mapped_bytes} bytes of the memory file, expected {memory_bytes}"
        )
    return regions


def find_anonymous_regions(pid: int, memory_bytes: int) -> list[RamRegion]:
    """Return the RAM regions of a VM that was booted.

    Its RAM is anonymous memory, which is identified by its size and the ACPI root pointer in it.

    Raises:
        VmmError: No mappings match `memory_bytes` and contain the ACPI signature.
    """
    mappings = [mapping for mapping in _iterate_writable_mappings(pid) if not mapping.pathname]
    for low_size_bytes in {min(memory_bytes, limit) for limit in _LOW_REGION_LIMITS_BYTES}:
        high_size_bytes = memory_bytes - low_size_bytes
        for low_address, high_address in _iterate_candidate_layouts(
            mappings, low_size_bytes, high_size_bytes
        ):
            if _has_acpi_signature(pid, low_address):
                regions = [RamRegion(0, low_size_bytes, low_address)]
                if high_size_bytes:
                    regions.append(RamRegion(low_size_bytes, high_size_bytes, high_address))
                return regions
    raise VmmError(f"cannot find {memory_bytes} bytes of guest RAM among Firecracker's mappings")


def _iterate_candidate_layouts(
    mappings: list[_MemoryMapping], low_size_bytes: int, high_size_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield each possible pair of addresses of the low and the high region.

    The regions are two mappings, or one if the kernel has merged them, in either order. If their
    sizes are equal, both orders are yielded, and only the ACPI signature distinguishes them.
    """
    for mapping in mappings:
        if mapping.size_bytes == low_size_bytes + high_size_bytes:
            yield mapping.address, mapping.address + low_size_bytes
            yield mapping.address + high_size_bytes, mapping.address
        elif mapping.size_bytes == low_size_bytes:
            high_addresses = [
                candidate.address
                for candidate in mappings
                if candidate.size_bytes == high_size_bytes and candidate.address != mapping.address
            ]
            if len(high_addresses) == 1:
                yield mapping.address, high_addresses[0]


def _has_acpi_signature(pid: int, region_address: int) -> bool:
    signature = bytearray(len(_ACPI_SIGNATURE))
    process_memory.read_memory(pid, signature, [(0, region_address + _ACPI_OFFSET, len(signature))])
    return signature == _ACPI_SIGNATURE
