"""The Firecracker implementation of `Vmm` and `VmmInstance`."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from agentenv.concurrency import run_in_thread
from agentenv.errors import VmmError
from agentenv.guest import protocol
from agentenv.linux import kvm_probe
from agentenv.linux.write_tracking import open_write_tracker
from agentenv.network.namespace import TAP_NAME
from agentenv.storage.formats.manifest import MIB, HardwareProfile, MachineSpec
from agentenv.storage.memory.guest_ram import GuestRam
from agentenv.vmm.firecracker import regions
from agentenv.vmm.firecracker.api import FirecrackerApiClient
from agentenv.vmm.firecracker.jail import FirecrackerJail, FirecrackerJailer
from agentenv.vmm.firecracker.release import FirecrackerVersion
from agentenv.vmm.host_cpu import format_cpu_identity, read_host_cpu
from agentenv.vmm.interface import (
    GUEST_MAC,
    KERNEL_ARGUMENTS,
    MAX_DEVICE_STATE_BYTES,
    GuestConnector,
    KernelFiles,
    LaunchSource,
    VmmSpec,
)

# Snapshots store these paths, so they are relative and identical in every jail.
VSOCK_SOCKET_NAME = "vsock"
MEMORY_FILE_NAME = "memory"
STATE_FILE_NAME = "state"
SCRATCH_FILE_NAME = "scratch"
LISTENER_SOCKET_NAME = f"{VSOCK_SOCKET_NAME}_{protocol.VSOCK_PORT}"


def _build_balloon_config(version: FirecrackerVersion) -> dict[str, object]:
    reporting_options = {"free_page_reporting": True} if version >= (1, 14) else {}
    return {"amount_mib": 0, "deflate_on_oom": True, **reporting_options}


async def load_snapshot(
    api: FirecrackerApiClient, version: FirecrackerVersion, state_path: str, memory_path: str
) -> None:
    """Load the device state at `state_path` and map `memory_path`. The VM remains paused."""
    # Without dirty page tracking, a Diff snapshot is rejected or includes every cached page.
    tracking_field = "track_dirty_pages" if version >= (1, 13) else "enable_diff_snapshots"
    backend = {"backend_type": "File", "backend_path": memory_path}
    await api.put(
        "/snapshot/load", snapshot_path=state_path, mem_backend=backend, **{tracking_field: True}
    )


async def accept_connection(listener: socket.socket) -> socket.socket:
    """Wait for a connection on the nonblocking `listener`, and return its socket."""
    while True:
        await trio.lowlevel.wait_readable(listener)
        with suppress(BlockingIOError):
            return listener.accept()[0]


class FirecrackerVmm:
    """Spawns Firecracker processes through `jailer`."""

    maps_memory_at_spawn = False

    def __init__(self, jailer: FirecrackerJailer) -> None:
        self.binaries = jailer.binaries
        self._jailer = jailer
        cpu = read_host_cpu()
        major, minor, _ = jailer.binaries.version
        cpu_identity = format_cpu_identity(cpu, kvm_probe.read_supported_features())
        devices = "tools", "disk", "net", "balloon", "vsock"
        self.hardware = HardwareProfile(
            "firecracker", f"{major}.{minor}", "mmio", cpu_identity, cpu.tsc_khz // 1000, devices
        )

    @asynccontextmanager
    async def spawn(self, spec: VmmSpec) -> AsyncIterator[FirecrackerInstance]:
        async with self._jailer.open_jail(spec) as jail:
            await run_in_thread(spec.namespace.set_tap_owner, jail.uid)
            await run_in_thread(
                jail.share_files, {"tools": spec.tools_file, "disk": spec.disk_file}
            )
            # Open the tracker before the VM starts, when Firecracker installs its seccomp filter.
            write_tracker_fd = await run_in_thread(open_write_tracker, jail.pid, jail.resources)
            instance = FirecrackerInstance(
                jail, spec.machine, self.binaries.version, write_tracker_fd
            )
            try:
                yield instance
            finally:
                instance.close_sockets()


class FirecrackerInstance:
    """One Firecracker process.

    A capture resets the guest's vsock connections. The guest then reconnects, both in the captured
    VM and in every VM launched from the snapshot.
    """

    ram: GuestRam

    def __init__(
        self,
        jail: FirecrackerJail,
        machine: MachineSpec,
        version: FirecrackerVersion,
        write_tracker_fd: int | None,
    ) -> None:
        self.jail = jail
        self._write_tracker_fd = write_tracker_fd
        self.console = jail.console
        self.kill = jail.kill
        self._machine = machine
        self._version = version
        self._state_fd = jail.create_file(STATE_FILE_NAME)
        self._scratch_fd = jail.create_file(SCRATCH_FILE_NAME)
        self._sockets: list[socket.socket] = []
        self._is_quiescent = False

    def _listen_for_guest(self) -> GuestConnector:
        """Listen for one connection only, as Firecracker blocks if a listener's backlog is full."""
        self.close_sockets()
        try:
            listener = self.jail.create_listener(LISTENER_SOCKET_NAME)
        except OSError as error:
            raise VmmError(f"cannot listen for the guest: {error.strerror}") from None
        self._sockets.append(listener)

        async def accept_guest() -> socket.socket:
            stream = await accept_connection(listener)
            self._sockets.append(stream)
            self._sockets.remove(listener)
            listener.close()
            return stream

        return accept_guest

    def close_sockets(self) -> None:
        """Close the vsock listener and the guest's stream, and wake the tasks that wait on them."""
        while self._sockets:
            trio.lowlevel.notify_closing(self._sockets[-1])
            self._sockets.pop().close()

    async def start(self, source: LaunchSource, device_state: bytes | None) -> GuestConnector:
        jail = self.jail
        memory_bytes = self._machine.memory_mb * MIB
        connector = self._listen_for_guest()
        if isinstance(source, KernelFiles):
            await run_in_thread(jail.share_files, {"kernel": source.image, "initrd": source.initrd})
            await self._boot_kernel()
            ram_regions = await run_in_thread(
                regions.find_anonymous_regions, jail.pid, memory_bytes
            )
        else:
            await run_in_thread(jail.share_files, {MEMORY_FILE_NAME: source})
            os.pwrite(self._state_fd, device_state or b"", 0)
            await load_snapshot(jail.api, self._version, STATE_FILE_NAME, MEMORY_FILE_NAME)
            ram_regions = await run_in_thread(
                regions.find_file_backed_regions, jail.pid, f"/{MEMORY_FILE_NAME}", memory_bytes
            )
            await jail.api.set_vm_state("Resumed")
        self.ram = GuestRam(jail.pid, ram_regions, self._write_tracker_fd)
        return connector

    async def _boot_kernel(self) -> None:
        api = self.jail.api
        machine = self._machine
        await api.put(
            "/machine-config",
            vcpu_count=machine.cpus,
            mem_size_mib=machine.memory_mb,
            track_dirty_pages=True,
        )
        kernel_arguments = f"{KERNEL_ARGUMENTS} {protocol.VSOCK_ENV_VAR}=1"
        await api.put(
            "/boot-source",
            kernel_image_path="kernel",
            initrd_path="initrd",
            boot_args=kernel_arguments,
        )
        for name in "tools", "disk":
            await api.put(
                f"/drives/{name}",
                drive_id=name,
                path_on_host=name,
                is_root_device=False,
                is_read_only=name == "tools",
                # "Unsafe", the default, ignores the guest's flushes.
                cache_type="Writeback" if name == "disk" else "Unsafe",
            )
        await api.put(
            "/network-interfaces/net", iface_id="net", host_dev_name=TAP_NAME, guest_mac=GUEST_MAC
        )
        await api.put("/balloon", **_build_balloon_config(self._version))
        await api.put("/vsock", guest_cid=3, uds_path=VSOCK_SOCKET_NAME)
        await api.put("/actions", action_type="InstanceStart")

    async def quiesce(self) -> bool:
        """Pause the VM, after which no block request is in progress.

        One thread handles both block requests and API calls, and emulates no device while paused.
        """
        if not self._is_quiescent:
            await self.jail.api.set_vm_state("Paused")
            self._is_quiescent = True
        return True

    async def stop(self) -> None:
        api = self.jail.api
        await self.quiesce()
        # Firecracker cannot save devices without memory, and a Diff snapshot is the smallest. Its
        # memory file is discarded, because it can miss pages that devices wrote. This request also
        # writes to guest RAM, so the caller must scan for dirty pages after it.
        try:
            await api.put(
                "/snapshot/create",
                snapshot_type="Diff",
                snapshot_path=STATE_FILE_NAME,
                mem_file_path=SCRATCH_FILE_NAME,
            )
        finally:
            await run_in_thread(os.ftruncate, self._scratch_fd, 0)

    async def read_device_state(self) -> bytes:
        size_bytes = os.fstat(self._state_fd).st_size
        if size_bytes > MAX_DEVICE_STATE_BYTES:
            raise VmmError(
                f"Firecracker's device state of {size_bytes} bytes "
                f"exceeds the limit of {MAX_DEVICE_STATE_BYTES} bytes"
            )
        return os.pread(self._state_fd, size_bytes, 0)

    async def resume(self) -> GuestConnector:
        connector = self._listen_for_guest()
        self._is_quiescent = False
        await self.jail.api.set_vm_state("Resumed")
        if os.fstat(self._scratch_fd).st_blocks:  # A canceled `stop` left data in the file.
            await run_in_thread(os.ftruncate, self._scratch_fd, 0)
        return connector
