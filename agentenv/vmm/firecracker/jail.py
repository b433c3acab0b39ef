"""Runs Firecracker under its jailer, with a separate user, root directory, network and cgroup.

The jail is a tmpfs in a private mount namespace, so it is freed when its process exits. The
jailer's change of user clears the parent-death signal, so a shell remains as PID 1 of an enclosing
PID namespace, which is killed if the node process exits.

Firecracker owns its root directory. Once a guest has run, no path in that directory can be trusted,
so the node creates the files that it will read beforehand, and keeps them open.
"""

import os
import secrets
import socket
import stat
import struct
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import trio
from attrs import frozen

from agentenv.concurrency import open_background_group, run_in_thread
from agentenv.errors import VmmError
from agentenv.linux import cgroups, process
from agentenv.linux.files import SharedFile, attach_mount, get_descriptor_path
from agentenv.linux.namespaces import run_in_mount_namespace
from agentenv.vmm.console import VmConsole
from agentenv.vmm.firecracker.api import FirecrackerApiClient
from agentenv.vmm.firecracker.release import FirecrackerBinaries
from agentenv.vmm.interface import VmmSpec
from agentenv.vmm.isolation import (
    LOWER_PRIORITY_SCRIPT,
    VMM_NICENESS,
    build_vmm_environment,
    generate_jail_uid,
)

_API_SOCKET_NAME = "api.sock"
_START_TIMEOUT_SECONDS = 60
_VMM_OVERHEAD_MB = 256
_SO_SNDBUFFORCE = 32


class FirecrackerJail:
    """One jailed Firecracker process. `connect_to_api` sets `api`, `pid` and `kill`."""

    api: FirecrackerApiClient
    pid: int
    kill: Callable[[], None]
    _root_fd: int

    def __init__(self, console: VmConsole, resources: ExitStack) -> None:
        self.console = console
        self.uid = generate_jail_uid()
        self.resources = resources
        """The exit stack that is closed after the process has exited."""

    def create_file(self, name: str) -> int:
        """Create an empty file that Firecracker owns in the jail, and return a read-write fd."""
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._root_fd)
        self.resources.callback(os.close, fd)
        os.fchown(fd, self.uid, self.uid)
        return fd

    def create_listener(self, name: str) -> socket.socket:
        """Create a nonblocking Unix listener at `name` in the jail, replacing any existing file.

        No operation follows a symbolic link, because Firecracker could have created one at `name`.
        """
        with ExitStack() as cleanup_on_error:
            listener = cleanup_on_error.enter_context(socket.socket(socket.AF_UNIX))
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._root_fd)
            listener.bind(f"{get_descriptor_path(self._root_fd)}/{name}")
            os.chown(name, self.uid, self.uid, dir_fd=self._root_fd, follow_symlinks=False)
            listener.listen()
            listener.setblocking(False)
            cleanup_on_error.pop_all()
        return listener

    def share_files(self, files_by_name: Mapping[str, SharedFile]) -> None:
        """Create a device node or a mount in the jail for each file. This method blocks."""
        mount_fds_by_name: dict[str, int] = {}
        with ExitStack() as exit_stack:
            for name, shared_file in files_by_name.items():
                if isinstance(shared_file.device_or_mount_factory, int):
                    device_number = shared_file.device_or_mount_factory
                    os.mknod(name, stat.S_IFBLK | 0o600, device_number, dir_fd=self._root_fd)
                    os.chown(name, self.uid, self.uid, dir_fd=self._root_fd)
                else:
                    os.mknod(name, stat.S_IFREG, dir_fd=self._root_fd)
                    mount_fds_by_name[name] = shared_file.device_or_mount_factory()
                    exit_stack.callback(os.close, mount_fds_by_name[name])

            def attach_mounts() -> None:
                for name, mount_fd in mount_fds_by_name.items():
                    attach_mount(mount_fd, self._root_fd, name)

            run_in_mount_namespace(self.pid, attach_mounts)

    async def connect_to_api(self, jail_parent: process.ChildProcess, chroot_path: Path) -> None:
        """Connect to the API socket, polling because Firecracker does not signal its readiness.

        `chroot_path` is the jail's root directory in the mount namespace of `jail_parent`.

        Raises:
            VmmError: `jail_parent` exited, or `_START_TIMEOUT_SECONDS` elapsed.
        """
        connection = self.resources.enter_context(trio.socket.socket(socket.AF_UNIX))
        path = Path(f"/proc/{jail_parent.pid}/root{chroot_path}")
        deadline = trio.current_time() + _START_TIMEOUT_SECONDS
        while jail_parent.poll() is None and trio.current_time() < deadline:
            with (
                suppress(FileNotFoundError, ConnectionRefusedError),
                _open_directory(path) as directory_fd,
            ):
                await connection.connect(f"{get_descriptor_path(directory_fd)}/{_API_SOCKET_NAME}")
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                self.pid = struct.unpack("iii", credentials)[0]
                self.kill = self.resources.enter_context(process.open_kill_callback(self.pid))
                self._root_fd = self.resources.enter_context(
                    _open_directory(Path(f"/proc/{self.pid}/root"))
                )
                self.api = FirecrackerApiClient(trio.SocketStream(connection))
                return
            await trio.sleep(0.002)
        raise VmmError(f"Firecracker did not start: {await self.console.read_tail()}")


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


@frozen
class FirecrackerJailer:
    """Starts Firecracker processes, each in a new jail and a new child of `parent_cgroup`."""

    binaries: FirecrackerBinaries
    chroot_base_directory: Path
    """An empty directory, over which each jail is mounted."""
    parent_cgroup: str
    owner_id: int

    def _build_command(self, jail_id: str, uid: int, spec: VmmSpec) -> list[str]:
        memory_mb = spec.machine.memory_mb
        cpu_count = spec.machine.cpus
        # During a capture, Firecracker writes the dirty pages to a scratch file in the jail.
        scratch_mb = memory_mb + 64
        cgroup_limits = {
            "memory.max": f"{memory_mb + scratch_mb + _VMM_OVERHEAD_MB}M",
            "cpu.max": f"{(cpu_count + 1) * 100000} 100000",  # One extra CPU for the device thread.
            "pids.max": cpu_count + 16,
        }
        cgroup_arguments = []
        for key, value in cgroup_limits.items():
            cgroup_arguments += ["--cgroup", f"{key}={value}"]
        mount_command = f'mount -t tmpfs -o size={scratch_mb}M,mode=700 jail "$0"'
        script = f'{LOWER_PRIORITY_SCRIPT}; {mount_command} && "$@"; exit'
        return [
            *"setpriv --pdeathsig KILL unshare --mount --pid --ipc --kill-child".split(),
            *("/bin/sh", "-c", script, str(self.chroot_base_directory)),
            *(str(self.binaries.jailer_path), "--exec-file", str(self.binaries.firecracker_path)),
            *("--chroot-base-dir", str(self.chroot_base_directory)),
            *f"--id {jail_id} --uid {uid} --gid {uid}".split(),
            *("--cgroup-version", "2", "--parent-cgroup", self.parent_cgroup),
            *cgroup_arguments,
            *("--", "--api-sock", f"/{_API_SOCKET_NAME}", "--level", "Error"),
        ]

    @asynccontextmanager
    async def open_jail(self, spec: VmmSpec) -> AsyncIterator[FirecrackerJail]:
        """Start Firecracker and connect to its API. On exit, kill it and remove its cgroup."""
        jail_id = secrets.token_hex(8)
        executable_name = self.binaries.firecracker_path.name
        chroot_path = self.chroot_base_directory / executable_name / jail_id / "root"
        with ExitStack() as resources:
            console_socket, child_console_socket = map(resources.enter_context, socket.socketpair())
            # Firecracker writes one byte per packet, and drops output when the buffer is full.
            child_console_socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 4 << 20)
            jail = FirecrackerJail(VmConsole(console_socket), resources)
            command = self._build_command(jail_id, jail.uid, spec)
            try:
                async with (
                    open_background_group() as nursery,
                    process.spawn_process(
                        command,
                        spec.namespace.fd,
                        stdout=child_console_socket,
                        stderr=child_console_socket,
                        env=build_vmm_environment(self.owner_id),
                    ) as jail_parent,
                ):
                    os.setpriority(os.PRIO_PGRP, jail_parent.pid, VMM_NICENESS)
                    child_console_socket.close()
                    nursery.start_soon(jail.console.collect_output)
                    with trio.CancelScope(shield=True):
                        await jail.connect_to_api(jail_parent, chroot_path)
                    try:
                        yield jail
                    finally:
                        # Kill only Firecracker: `jail_parent` exits after all jailed processes.
                        jail.kill()
                        with trio.CancelScope(shield=True):
                            await jail_parent.reap()
            finally:
                with trio.CancelScope(shield=True):
                    await run_in_thread(cgroups.remove_cgroup, f"{self.parent_cgroup}/{jail_id}")
