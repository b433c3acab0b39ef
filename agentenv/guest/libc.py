"""The C library of the tools drive, for system calls that Python does not expose."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def check_result(result: int) -> int:
    """Return the `result` of a libc call, or raise `OSError` from errno if it is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
