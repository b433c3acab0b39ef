"""Runs QEMU with a separate user and namespaces, and no files but /usr and inherited descriptors.

A shell opens the guest's files, because the node must not open the files that it serves. Bubblewrap
creates the namespaces, and setpriv drops root privileges.

Bubblewrap keeps two small processes: the jail parent outside the jail, and PID 1 inside. Each is
killed when its parent exits, and the exit of PID 1 kills QEMU. QEMU cannot be PID 1 itself, because
the jail parent may not signal another user's process, even with a parent-death signal.
"""

import fcntl
import json
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from agentenv.concurrency import open_background_group
from agentenv.errors import VmmError
from agentenv.linux import process
from agentenv.linux.files import read_file_bytes
from agentenv.linux.libc import memfd_create
from agentenv.vmm.console import VmConsole
from agentenv.vmm.interface import KernelFiles, VmmSpec
from agentenv.vmm.isolation import (
    LOWER_PRIORITY_SCRIPT,
    VMM_NICENESS,
    build_vmm_environment,
    generate_jail_uid,
)

TOOLS_FD = 3
DISK_FD = 4
KERNEL_PATH = "/kernel"
INITRD_PATH = "/initrd"

_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 0x06
_SECCOMP_SYSCALL_NUMBER_OFFSET = 0
_SECCOMP_ARGUMENTS_OFFSET = 16
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_ERRNO_0 = 0x00050000
"""The filter result that skips the system call and makes it return 0."""
_SYS_OPENAT = 257
_SYS_FALLOCATE = 285


def _build_seccomp_filter() -> bytes:
    """Return a seccomp program that lets QEMU map its memory file but not modify it.

    QEMU always opens that file for writing, and its balloon punches holes in it, which would
    corrupt every other VM that maps it. The file is therefore QEMU's read-only standard input. The
    filter skips QEMU's only `openat` without O_CLOEXEC and returns 0, which is that descriptor. It
    also skips `fallocate` on descriptor 0 and returns 0, so the balloon still frees private pages.
    """
    # Each instruction is: opcode, jump offset if true, jump offset if false, operand.
    instructions = [
        (_BPF_LOAD_WORD, 0, 0, _SECCOMP_SYSCALL_NUMBER_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0, 2, _SYS_OPENAT),
        (_BPF_LOAD_WORD, 0, 0, _SECCOMP_ARGUMENTS_OFFSET + 2 * 8),  # The flags of `openat`.
        (_BPF_JUMP_IF_EQUAL, 3, 4, os.O_RDWR),
        (_BPF_JUMP_IF_EQUAL, 0, 3, _SYS_FALLOCATE),
        (_BPF_LOAD_WORD, 0, 0, _SECCOMP_ARGUMENTS_OFFSET),  # The descriptor of `fallocate`.
        (_BPF_JUMP_IF_EQUAL, 0, 1, 0),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO_0),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)


class InheritedDescriptors(ExitStack):
    """Collects the descriptors that a child inherits, and closes the parent's copies on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.child_fds: list[int] = []

    def duplicate_fd(self, fd: int) -> int:
        """Pass a duplicate of `fd` to the child, and return the duplicate's number."""
        # Reserve descriptors 0 to 9, because the shell can redirect only those.
        child_fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10)
        self.child_fds.append(child_fd)
        self.callback(os.close, child_fd)
        return child_fd

    def create_socket_pair(self, resources: ExitStack) -> tuple[socket.socket, int]:
        """Return the parent's socket, which `resources` closes, and the child's descriptor."""
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            return resources.enter_context(parent_socket), self.duplicate_fd(child_socket.fileno())

    def transfer_fd(self, fd: int) -> int:
        """Pass `fd` to the child as `duplicate_fd` does, and also close the original on exit."""
        self.callback(os.close, fd)
        return self.duplicate_fd(fd)

    def create_memfd(self, data: bytes) -> int:
        """Pass an in-memory file that contains `data` to the child, and return its descriptor."""
        with open(memfd_create("data"), "wb", buffering=0) as file:
            file.write(data)
            file.seek(0)
            return self.duplicate_fd(file.fileno())


class JailedProcess:
    """A command that runs in a Bubblewrap jail. `info_socket` receives the `--info-fd` output."""

    def __init__(
        self,
        console: VmConsole,
        jail_parent: process.ChildProcess,
        info_socket: socket.socket,
        resources: ExitStack,
    ) -> None:
        self.console = console
        self._info_socket = info_socket
        self._resources = resources
        self._info_json = b""
        self._init_pid = 0
        self._kill_callback: Callable[[], None] = jail_parent.kill

    async def discover_init_pid(self) -> None:
        """Read the host PID of the jail's PID 1, which Bubblewrap reports unless it failed."""
        while self._info_socket.fileno() >= 0:
            try:
                data = self._info_socket.recv(4096, socket.MSG_DONTWAIT)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._info_socket)
                continue
            self._info_json += data
            if not data:
                self._info_socket.close()
                with suppress(ValueError, ProcessLookupError):
                    self._init_pid = json.loads(self._info_json)["child-pid"]
                    self._kill_callback = self._resources.enter_context(
                        process.open_kill_callback(self._init_pid)
                    )

    async def find_pid(self) -> int:
        """Return the PID of the command, which must have started. Raise `VmmError` if it exited."""
        await self.discover_init_pid()
        try:
            return int(read_file_bytes(f"/proc/{self._init_pid}/task/{self._init_pid}/children"))
        except OSError, ValueError:
            raise VmmError("QEMU has exited") from None

    def kill(self) -> None:
        """Kill the jail's PID 1, or the jail parent if `discover_init_pid` has not found PID 1.

        PID 1 is preferred, because the jail parent then exits only after all jailed processes.
        """
        self._kill_callback()


def _build_jail_command(
    command: Sequence[str],
    usr_directory: Path,
    spec: VmmSpec,
    descriptors: InheritedDescriptors,
    info_fd: int,
) -> list[str]:
    setup_script = f'{LOWER_PRIORITY_SCRIPT}; exec {TOOLS_FD}<"$1" {DISK_FD}<>"$2" 0<"$3"'
    drive_paths = spec.tools_file.path, spec.disk_file.path
    if isinstance(spec.source, KernelFiles):
        file_paths = [*drive_paths, os.devnull, spec.source.image.path, spec.source.initrd.path]
        setup_script += ' 5<"$4" 6<"$5"'
        bwrap_options = f"--perms 0444 --file 5 {KERNEL_PATH} --perms 0444 --file 6 {INITRD_PATH}"
    else:
        assert spec.source
        file_paths = [*drive_paths, spec.source.path]
        bwrap_options = f"--seccomp {descriptors.create_memfd(_build_seccomp_filter())}"
    uid = generate_jail_uid()
    return [
        *("/bin/sh", "-c", f'{setup_script}; shift {len(file_paths)}; exec "$@"', "sh"),
        *file_paths,
        *("bwrap", "--ro-bind", str(usr_directory), "/usr"),
        *f"""--die-with-parent --info-fd {info_fd} --unshare-pid --unshare-ipc --unshare-uts
            --symlink usr/lib /lib --symlink usr/lib64 /lib64 {bwrap_options}
            --chdir / setpriv --reuid {uid} --regid {uid} --clear-groups
            --inh-caps -all --bounding-set -all
        """.split(),
        *command,
    ]


@asynccontextmanager
async def spawn_in_jail(
    command: Sequence[str],
    usr_directory: Path,
    spec: VmmSpec,
    descriptors: InheritedDescriptors,
    console_socket_pair: tuple[socket.socket, int],
    owner_id: int,
) -> AsyncIterator[JailedProcess]:
    """Run `command` in a jail with `usr_directory` as /usr. Kill and reap it on exit.

    The command inherits `descriptors`, and writes its stdout and stderr to `console_socket_pair`.
    """
    console_socket, child_console_fd = console_socket_pair
    console = VmConsole(console_socket)
    with ExitStack() as resources:
        info_socket, child_info_fd = descriptors.create_socket_pair(resources)
        async with (
            open_background_group() as nursery,
            process.spawn_process(
                _build_jail_command(command, usr_directory, spec, descriptors, child_info_fd),
                spec.namespace.fd,
                # QEMU's threads wake often, and would preempt the node thread that holds the GIL.
                batch_scheduling=True,
                stdout=child_console_fd,
                stderr=child_console_fd,
                pass_fds=descriptors.child_fds,
                env=build_vmm_environment(owner_id),
            ) as jail_parent,
        ):
            os.setpriority(os.PRIO_PGRP, jail_parent.pid, VMM_NICENESS)
            descriptors.close()
            nursery.start_soon(console.collect_output)
            jailed_process = JailedProcess(console, jail_parent, info_socket, resources)
            try:
                yield jailed_process
            finally:
                with trio.CancelScope(shield=True):
                    await jailed_process.discover_init_pid()
                    jailed_process.kill()
                    await jail_parent.reap()
