"""Returning the node's free heap memory to the kernel."""

import ctypes
import gc

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_single_arena() -> None:
    """Make all threads allocate from glibc's main arena.

    `malloc_trim` does not release the top of a per-thread arena. One arena adds no contention,
    because the GIL already serializes the threads.
    """
    _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Run the garbage collector, and return free heap pages to the kernel."""
    gc.collect()
    _libc.malloc_trim(0)
