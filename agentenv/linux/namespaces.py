"""Changing the namespaces of the calling thread only."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from agentenv.linux.libc import syscall

_SYS_UNSHARE = 272
_SYS_SETNS = 308
_CLONE_FS = 0x200
_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000
_THREAD_NETNS_PATH = "/proc/thread-self/ns/net"


@contextmanager
def enter_network_namespace(namespace_fd: int | None) -> Iterator[None]:
    """Run the block in the network namespace `namespace_fd`, or in a new one if that is None."""
    with open(_THREAD_NETNS_PATH, "rb", buffering=0) as original_namespace:
        if namespace_fd is None:
            syscall(_SYS_UNSHARE, _CLONE_NEWNET)
        else:
            syscall(_SYS_SETNS, namespace_fd, _CLONE_NEWNET)
        try:
            yield
        finally:
            syscall(_SYS_SETNS, original_namespace.fileno(), _CLONE_NEWNET)


def open_current_network_namespace() -> int:
    """Return a new descriptor of the calling thread's network namespace."""
    return os.open(_THREAD_NETNS_PATH, os.O_RDONLY)


def run_in_mount_namespace(pid: int, function: Callable[[], None]) -> None:
    """Call `function` in the mount namespace of `pid`, on a new thread that then exits."""

    def enter_namespace_and_call() -> None:
        with open(f"/proc/{pid}/ns/mnt", "rb") as namespace:
            syscall(_SYS_UNSHARE, _CLONE_FS)
            syscall(_SYS_SETNS, namespace.fileno(), _CLONE_NEWNS)
        function()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(enter_namespace_and_call).result()
