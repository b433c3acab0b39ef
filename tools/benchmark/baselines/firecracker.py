"""The Firecracker baseline, which runs without a node or the jailer."""

import os
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio
from attrs import frozen

from agentenv.concurrency import open_background_group
from agentenv.linux import process
from agentenv.linux.namespaces import enter_network_namespace
from agentenv.network.namespace import NetworkNamespace
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.vmm.firecracker import vmm
from agentenv.vmm.firecracker.api import FirecrackerApiClient
from agentenv.vmm.firecracker.release import FirecrackerBinaries
from tools.benchmark.baselines.interface import BaselineGuest


async def _connect_api_socket(path: Path) -> trio.SocketStream:
    with trio.fail_after(60):
        while True:
            with suppress(OSError):
                return await trio.open_unix_socket(path)
            await trio.sleep(0.001)


@frozen
class BaselineFirecracker:
    """The `BaselineVmm` for Firecracker, which maps guest memory from a file in every mode."""

    binaries: FirecrackerBinaries
    work_directory: Path
    native_modes: tuple[str, ...] = ("stock",)

    @asynccontextmanager
    async def launch_guest(
        self, namespace: NetworkNamespace, mode: str, snapshot_path: Path | None = None
    ) -> AsyncIterator[BaselineGuest]:
        if snapshot_path:
            device_state_path = snapshot_path
            memory_path = snapshot_path.with_suffix(".memory")
        else:
            device_state_path = self.work_directory / "devices"
            memory_path = self.work_directory / "memory"
        async with AsyncExitStack() as stack:
            vm_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for drive_name in "tools", "disk":
                (vm_directory / drive_name).symlink_to(self.work_directory / drive_name)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(vm_directory / vmm.LISTENER_SOCKET_NAME))
            listener.listen()
            command = [str(self.binaries.firecracker_path), "--api-sock", "api"]
            namespace.set_tap_owner(os.getuid())
            # Firecracker opens the tap device by name, so it must run in the tap's namespace.
            with enter_network_namespace(namespace.fd):
                await stack.enter_async_context(
                    process.spawn_process(command, cwd=vm_directory, stdout=subprocess.DEVNULL)
                )
            api_stream = await _connect_api_socket(vm_directory / "api")
            api_client = FirecrackerApiClient(await stack.enter_async_context(api_stream))
            await api_client.put(
                "/snapshot/load",
                snapshot_path=str(device_state_path),
                mem_backend={"backend_type": "File", "backend_path": str(memory_path)},
                resume_vm=True,
            )
            guest_sockets = stack.enter_context(ExitStack())

            async def accept_guest_connection() -> socket.socket:
                return guest_sockets.enter_context(await vmm.accept_connection(listener))

            async def save_snapshot(path: Path) -> None:
                await api_client.set_vm_state("Paused")
                await api_client.put(
                    "/snapshot/create",
                    snapshot_path=str(path),
                    mem_file_path=str(path.with_suffix(".memory")),
                )

            nursery = await stack.enter_async_context(open_background_group())
            guest = BaselineGuest(GuestChannel(accept_guest_connection, nursery), save_snapshot)
            await guest.prepare_and_thaw_guest()
            yield guest
