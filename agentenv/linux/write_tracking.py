"""Tracking the pages that another process writes. It needs Linux 6.7.

Tracking uses a userfaultfd, which only the target process can create, so the system call is
injected with ptrace. The kernel records writes and resolves the faults without notifying the node.
"""

import fcntl
import os
import signal
import struct
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from agentenv.linux.libc import pidfd_open, syscall

_SYS_CLOSE = 3
_SYS_PTRACE = 101
_SYS_USERFAULTFD = 323
_SYS_PIDFD_GETFD = 438

_PTRACE_GETREGS = 12
_PTRACE_SETREGS = 13
_PTRACE_DETACH = 17
_PTRACE_SYSCALL = 24
_PTRACE_SEIZE = 0x4206
_PTRACE_INTERRUPT = 0x4207
_PTRACE_O_TRACESYSGOOD = 1
_WALL = 0x40000000
_SYSCALL_STOP_SIGNAL = signal.SIGTRAP | 0x80
_SYSCALL_INSTRUCTION_BYTES = 2

# Indexes into struct user_regs_struct.
_RAX = 10
_RDI = 14
_ORIG_RAX = 15
_RIP = 16
_REGISTER_COUNT = 27

_UFFD_USER_MODE_ONLY = 1
_UFFDIO_API = 0xC018AA3F
_UFFDIO_REGISTER = 0xC020AA00
_UFFD_API = 0xAA
_UFFD_FEATURE_WP_ASYNC = 1 << 15
_UFFDIO_REGISTER_MODE_WP = 2


def _wait_for_stop(pid: int) -> int:
    """Wait until the tracee stops. Returns a signal number if below 0x80, or else a ptrace stop."""
    _, status = os.waitpid(pid, _WALL)
    if not os.WIFSTOPPED(status):
        raise ProcessLookupError(f"process {pid} has exited")
    return status >> 8


def _run_to_syscall_stop(pid: int) -> bytearray:
    """Resume the tracee until it enters or exits a system call, and return its registers."""
    stop_code = 0
    while stop_code != _SYSCALL_STOP_SIGNAL:
        forwarded_signal = stop_code if stop_code < 0x80 else 0
        syscall(_SYS_PTRACE, _PTRACE_SYSCALL, pid, 0, forwarded_signal)
        stop_code = _wait_for_stop(pid)
    registers = bytearray(8 * _REGISTER_COUNT)
    syscall(_SYS_PTRACE, _PTRACE_GETREGS, pid, 0, registers)
    return registers


def _inject_syscall(pid: int, syscall_number: int, argument: int) -> int:
    """Replace the stopped tracee's next system call, and make it repeat the original afterwards."""
    saved_registers = array("q", _run_to_syscall_stop(pid))
    injected_registers = saved_registers[:]
    injected_registers[_ORIG_RAX] = syscall_number
    injected_registers[_RDI] = argument
    syscall(_SYS_PTRACE, _PTRACE_SETREGS, pid, 0, injected_registers.tobytes())
    result = array("q", _run_to_syscall_stop(pid))[_RAX]
    saved_registers[_RAX] = saved_registers[_ORIG_RAX]
    saved_registers[_RIP] -= _SYSCALL_INSTRUCTION_BYTES
    syscall(_SYS_PTRACE, _PTRACE_SETREGS, pid, 0, saved_registers.tobytes())
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


@contextmanager
def _trace_process(pid: int) -> Iterator[None]:
    syscall(_SYS_PTRACE, _PTRACE_SEIZE, pid, 0, _PTRACE_O_TRACESYSGOOD)
    syscall(_SYS_PTRACE, _PTRACE_INTERRUPT, pid, 0, 0)
    stop_code = _wait_for_stop(pid)
    try:
        yield
    finally:
        try:
            syscall(_SYS_PTRACE, _PTRACE_DETACH, pid, 0, 0)
        except ProcessLookupError:
            # The tracee was killed. Its parent is notified only after the tracer has waited for it.
            with suppress(OSError):
                _wait_for_stop(pid)
    if stop_code < 0x80:  # The first stop intercepted a signal.
        os.kill(pid, stop_code)


def open_write_tracker(pid: int, resources: ExitStack) -> int | None:
    """Return a userfaultfd for the memory of `pid`, or None if the host does not allow one.

    `resources` closes the descriptor. This call blocks, and must precede any untrusted code in the
    process.
    """
    with suppress(OSError), ExitStack() as cleanup:
        pidfd = pidfd_open(pid)
        cleanup.callback(os.close, pidfd)
        with _trace_process(pid):
            tracee_fd = _inject_syscall(pid, _SYS_USERFAULTFD, os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)
            tracker_fd = syscall(_SYS_PIDFD_GETFD, pidfd, tracee_fd, 0)
            resources.callback(os.close, tracker_fd)
            _inject_syscall(pid, _SYS_CLOSE, tracee_fd)
        fcntl.ioctl(tracker_fd, _UFFDIO_API, struct.pack("QQ8x", _UFFD_API, _UFFD_FEATURE_WP_ASYNC))
        return tracker_fd
    return None


def register_range(write_tracker_fd: int, address: int, size_bytes: int) -> None:
    """Enable write tracking for `size_bytes` at `address` in the tracked process."""
    fcntl.ioctl(
        write_tracker_fd,
        _UFFDIO_REGISTER,
        struct.pack("QQQ8x", address, size_bytes, _UFFDIO_REGISTER_MODE_WP),
    )
