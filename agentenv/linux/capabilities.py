"""Reading and dropping the capabilities of the calling thread."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv.linux.libc import syscall

_SYS_CAPGET = 125
_SYS_CAPSET = 126
_CAP_HEADER = struct.pack("<Ii", 0x20080522, 0)  # Version 3, for the calling thread.
_CAP_SYS_ADMIN = 21


def get_capabilities() -> tuple[int, bytearray]:
    """Return the mask of the first 32 effective capabilities, and the raw data of all sets."""
    capability_sets = bytearray(24)
    syscall(_SYS_CAPGET, _CAP_HEADER, capability_sets)
    return int.from_bytes(capability_sets[:4], "little"), capability_sets


@contextmanager
def drop_cap_sys_admin() -> Iterator[None]:
    """Remove CAP_SYS_ADMIN from the thread's effective capabilities during the block."""
    effective_mask, capability_sets = get_capabilities()
    reduced_mask = effective_mask & ~(1 << _CAP_SYS_ADMIN)
    syscall(_SYS_CAPSET, _CAP_HEADER, struct.pack("<I", reduced_mask) + capability_sets[4:])
    try:
        yield
    finally:
        syscall(_SYS_CAPSET, _CAP_HEADER, capability_sets)
