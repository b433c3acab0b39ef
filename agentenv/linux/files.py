"""Sparse files, write-back and mounts."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from agentenv.linux.libc import syscall

_SYS_SYNC_FILE_RANGE = 277
_SYS_FALLOCATE = 285
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432

_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_SYNC_FILE_RANGE_WRITE = 2
_FSOPEN_CLOEXEC = 1
_FSMOUNT_CLOEXEC = 1
_FSCONFIG_SET_FLAG = 0
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_MOVE_MOUNT_F_EMPTY_PATH = 4
_OPEN_TREE_CLONE = 1
_AT_EMPTY_PATH = 0x1000


def read_file_bytes(path: str) -> bytes:
    """Read a whole file without the overhead of `Path` and buffering, for use in hot paths."""
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Deallocate a byte range, which then reads as zeros. The file size does not change."""
    syscall(_SYS_FALLOCATE, fd, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, offset, length)


def preallocate_blocks(fd: int, size_bytes: int) -> None:
    """Allocate blocks for the first `size_bytes` of a file, without changing its size."""
    syscall(_SYS_FALLOCATE, fd, _FALLOC_FL_KEEP_SIZE, 0, size_bytes)


def throttle_writeback(fd: int) -> None:
    """Wait for the write-back that the previous call started, then start it for the dirty pages."""
    syscall(_SYS_SYNC_FILE_RANGE, fd, 0, 0, _SYNC_FILE_RANGE_WAIT_BEFORE | _SYNC_FILE_RANGE_WRITE)


@contextmanager
def enable_direct_io(fd: int, size_bytes: int) -> Iterator[None]:
    """Set `O_DIRECT` during the block, if the file system supports it. Writes must be page-aligned.

    The file is first extended to `size_bytes`, because writes that extend a file are slower.
    """
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    with suppress(OSError):
        syscall(_SYS_FALLOCATE, fd, 0, 0, size_bytes)
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
    try:
        yield
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def iterate_data_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each range of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def create_detached_mount(
    filesystem_type: str, options: Mapping[str, str | None], *, read_only: bool
) -> int:
    """Create a mount that has no mount point, and return its descriptor.

    The mount exists until that descriptor and all of its open files are closed. An option without
    a value is passed as a flag.
    """
    context_fd = syscall(_SYS_FSOPEN, filesystem_type.encode(), _FSOPEN_CLOEXEC)
    try:
        for key, value in options.items():
            command = _FSCONFIG_SET_STRING if value else _FSCONFIG_SET_FLAG
            encoded_value = value.encode() if value else None
            syscall(_SYS_FSCONFIG, context_fd, command, key.encode(), encoded_value, 0)
        syscall(_SYS_FSCONFIG, context_fd, _FSCONFIG_CMD_CREATE, None, None, 0)
        return syscall(_SYS_FSMOUNT, context_fd, _FSMOUNT_CLOEXEC, int(read_only))
    finally:
        os.close(context_fd)


def get_descriptor_path(fd: int) -> str:
    """Return a path through which other root processes can open the file of `fd`."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def attach_mount(mount_fd: int, directory_fd: int, name: str) -> None:
    """Attach the detached mount `mount_fd` at the entry `name` of the directory `directory_fd`."""
    syscall(_SYS_MOVE_MOUNT, mount_fd, b"", directory_fd, name.encode(), _MOVE_MOUNT_F_EMPTY_PATH)


class SharedFile(NamedTuple):
    """A reference to a file, which can be added to a VMM's jail without the node opening it."""

    path: str
    device_or_mount_factory: int | Callable[[], int]
    """A block device's number, or a function that creates a detached mount of the file."""


def share_file_read_only(fd: int) -> SharedFile:
    """Return a `SharedFile` for the open file `fd`.

    Mounting it makes the file world-readable, so its directory must be private.
    """

    def create_mount() -> int:
        os.fchmod(fd, 0o644)
        return syscall(_SYS_OPEN_TREE, fd, b"", _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC)

    return SharedFile(get_descriptor_path(fd), create_mount)
