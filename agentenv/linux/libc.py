"""Raw system calls through libc. They release the GIL, and raise `OSError` on failure."""

import ctypes
import mmap
import os

_SYS_MEMFD_CREATE = 319
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def get_buffer_address(buffer: bytearray | mmap.mmap) -> int:
    """Return the address of the first byte of a writable `buffer`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def syscall(syscall_number: int, *arguments: int | bytes | bytearray | None) -> int:
    """Invoke an x86-64 system call. Buffers are passed as pointers, and None as NULL."""
    values = (
        get_buffer_address(argument) if isinstance(argument, bytearray) else argument
        for argument in (syscall_number, *arguments)
    )
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in values]
    result: int = _libc.syscall(*c_arguments)
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


# A Python that was built against an old libc, such as conda's, lacks the following functions.


def pidfd_open(pid: int) -> int:
    """Return a descriptor that refers to the process `pid`. See pidfd_open(2)."""
    return syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, signal_number: int) -> None:
    """Send a signal to the process of `pidfd`. See pidfd_send_signal(2)."""
    syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, None, 0)


def memfd_create(name: str) -> int:
    """Return a close-on-exec descriptor of a new anonymous file. See memfd_create(2)."""
    return syscall(_SYS_MEMFD_CREATE, name.encode(), _MFD_CLOEXEC)
