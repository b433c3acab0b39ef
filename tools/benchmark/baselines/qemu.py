"""The QEMU baseline, which runs without a node.

In `stock` mode, guest RAM is a private file mapping, as it is on a node. The `huge` mode differs
only in using anonymous RAM in huge pages, which cannot be shared but is faster to fill.
"""

import os
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from attrs import frozen

from agentenv.concurrency import open_background_group
from agentenv.linux import process
from agentenv.network.namespace import NetworkNamespace
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.storage.formats.manifest import MIB, Snapshot
from agentenv.vmm.qemu.jail import InheritedDescriptors
from agentenv.vmm.qemu.qmp import QmpClient
from agentenv.vmm.qemu.vmm import QemuVmm
from tools.benchmark.baselines.interface import BaselineGuest

_MEMORY_BACKEND_BY_MODE = {
    "stock": "file,share=off,mem-path=.",
    "huge": "ram",
    "floor": "file,share=off,mem-path=memory",
}


async def _wait_for_status(qmp_client: QmpClient, query_command: str, expected_status: str) -> None:
    with trio.fail_after(60):
        while True:
            response = await qmp_client.execute_command(query_command)
            if response.get("status") == expected_status:
                return
            await trio.sleep(0.002)


async def _save_snapshot(qmp_client: QmpClient, monitor_socket: socket.socket, path: Path) -> None:
    with open(path, "wb") as file:  # noqa: ASYNC230
        await qmp_client.execute_command("stop")
        socket.send_fds(monitor_socket, [b" "], [file.fileno()])
        await qmp_client.execute_command("getfd", fdname="save")
        await qmp_client.execute_command("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
        await qmp_client.execute_command("migrate", uri="fd:save")
        await _wait_for_status(qmp_client, "query-migrate", "completed")
        os.fsync(file)


@frozen
class BaselineQemu:
    """The `BaselineVmm` for QEMU, whose native snapshots are migrations to a file."""

    snapshot: Snapshot
    work_directory: Path
    qemu: QemuVmm
    native_modes: tuple[str, ...] = ("huge", "stock")

    @asynccontextmanager
    async def launch_guest(
        self, namespace: NetworkNamespace, mode: str, snapshot_path: Path | None = None
    ) -> AsyncIterator[BaselineGuest]:
        machine = self.snapshot.machine
        memory_bytes = machine.memory_mb * MIB
        with ExitStack() as parent_stack, InheritedDescriptors() as inherited:
            monitor_socket, child_monitor_fd = inherited.create_socket_pair(parent_stack)
            guest_socket, child_guest_fd = inherited.create_socket_pair(parent_stack)
            state_file = parent_stack.enter_context(
                (snapshot_path or self.work_directory / "devices").open("rb")
            )
            command = self.qemu.installation.unconfined_command
            command += self.qemu.build_machine_arguments(machine.cpus, machine.memory_mb)
            command += f"""
                -serial null
                -chardev socket,id=monitor,fd={child_monitor_fd} -mon monitor,mode=control
                -chardev socket,id=guest,fd={child_guest_fd}
                -netdev tap,id=net,fd={inherited.transfer_fd(namespace.open_tap())}
                -blockdev node-name=tools,driver=file,locking=off,filename=tools,read-only=on
                -blockdev node-name=disk,driver=file,locking=off,filename=disk,discard=unmap
                -object memory-backend-{_MEMORY_BACKEND_BY_MODE[mode]},id=ram,size={memory_bytes}
                -incoming fd:{inherited.duplicate_fd(state_file.fileno())}
            """.split()
            # The node sets this too: QEMU 10.0 aborts if it saves a VM description without a
            # configuration section.
            command += ["-machine", "suppress-vmdesc=on"]
            vmm_process = process.spawn_process(
                command,
                batch_scheduling=True,
                pass_fds=inherited.child_fds,
                cwd=self.work_directory,
                stderr=subprocess.DEVNULL,
            )

            async def get_guest_socket() -> socket.socket:
                return guest_socket

            async with vmm_process, open_background_group() as nursery:
                inherited.close()
                qmp_client = QmpClient(monitor_socket)
                await qmp_client.execute_command("qmp_capabilities")
                if snapshot_path:  # The VM was stopped when it was saved, so it loads as paused.
                    await _wait_for_status(qmp_client, "query-status", "paused")
                    await qmp_client.execute_command("cont")
                guest = BaselineGuest(
                    GuestChannel(get_guest_socket, nursery),
                    partial(_save_snapshot, qmp_client, monitor_socket),
                )
                await guest.prepare_and_thaw_guest()
                yield guest
