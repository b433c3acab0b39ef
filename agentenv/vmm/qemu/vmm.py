"""QEMU's `microvm` machine with an emulated CPU, which runs on any x86-64 Linux host."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from attrs import frozen

from agentenv.concurrency import run_in_thread
from agentenv.errors import VmmError
from agentenv.guest import protocol
from agentenv.linux.files import get_descriptor_path, read_file_bytes
from agentenv.linux.libc import memfd_create
from agentenv.linux.write_tracking import open_write_tracker
from agentenv.storage.formats.manifest import MIB, HardwareProfile
from agentenv.storage.memory.guest_ram import GuestRam, RamRegion
from agentenv.vmm.host_cpu import read_host_cpu
from agentenv.vmm.interface import (
    GUEST_MAC,
    KERNEL_ARGUMENTS,
    MAX_DEVICE_STATE_BYTES,
    GuestConnector,
    KernelFiles,
    LaunchSource,
    VmmSpec,
)
from agentenv.vmm.qemu import jail
from agentenv.vmm.qemu.installation import QemuInstallation
from agentenv.vmm.qemu.qmp import QmpClient

_MACHINE_TYPE = "microvm,acpi=on,rtc=off,pit=on,pic=on,usb=off,pcie=off,auto-kernel-cmdline=off"
# The x86-64-v2 level. Without `arat` the guest cannot stop its tick, and idles at 10x the CPU time.
_CPU_MODEL = "qemu64,-svm,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat"
_VIRTIO_DEVICES = (
    "virtio-blk-device,drive=tools",
    "virtio-blk-device,drive=disk,werror=report,rerror=report",
    f"virtio-net-device,netdev=net,mac={GUEST_MAC},guest_announce=off",
    "virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on",
    "virtio-serial-device,max_ports=2",
    f"virtserialport,chardev=guest,name={protocol.SERIAL_PORT_NAME}",
)
# QEMU's default for a large disk. Setting it stops QEMU from reading the disk's partition table.
_DISK_GEOMETRY_ARGUMENTS = [
    argument
    for setting in ("cyls=16383", "heads=16", "secs=63")
    for argument in ("-global", f"virtio-blk-device.{setting}")
]
# QEMU caches translated code by address. With address randomization it would translate a program
# again on every run, and a short command would take more than three times as long.
_QEMU_KERNEL_ARGUMENTS = f"{KERNEL_ARGUMENTS} norandmaps no_timer_check tsc=reliable"
# The guest uses neither the PIC nor the PIT, and so initializes neither.
_BOOT_PORT_WRITES = (
    # Mask the PIC. Its vector base is 0, so the kernel would handle IRQ 0 as a divide error.
    (0x21, 0xFF),
    # Put the PIT in one-shot mode. In its periodic mode it wakes QEMU 36 times a second.
    (0x43, 0x30),
    (0x40, 0),
    (0x40, 0),
)


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def can_load_device_state(saved_version: str, current_version: str) -> bool:
    """Return whether QEMU `current_version` loads the device state that `saved_version` wrote.

    QEMU reads the migration streams of its earlier releases, but not those of later ones.
    """
    return _parse_version(saved_version) <= _parse_version(current_version)


class QemuVmm:
    """Spawns jailed processes of the QEMU in `installation`, marked with `owner_id`."""

    maps_memory_at_spawn = True

    def __init__(self, installation: QemuInstallation, owner_id: int = 0) -> None:
        self.installation = installation
        self._owner_id = owner_id
        self._tsc_khz = read_host_cpu().tsc_khz  # An emulated guest reads the host's counter.
        version = "{}.{}".format(*installation.version)
        self.hardware = HardwareProfile(
            "qemu", version, _MACHINE_TYPE, _CPU_MODEL, round(self._tsc_khz / 1000), _VIRTIO_DEVICES
        )

    def build_machine_arguments(self, cpu_count: int, memory_mb: int) -> list[str]:
        """Return the arguments that define the machine and its devices.

        The caller must add the backends with the IDs `ram`, `tools`, `disk`, `net` and `guest`.
        """
        return [
            *f"""-nodefaults -no-user-config -display none -no-reboot
                -machine {_MACHINE_TYPE},memory-backend=ram -accel tcg,tb-size=64,thread=multi
                -cpu {_CPU_MODEL} -smp {cpu_count} -m {memory_mb}M
                -global migration.send-configuration=off -global migration.announce-rounds=0
            """.split(),
            *(argument for device in _VIRTIO_DEVICES for argument in ("-device", device)),
            *_DISK_GEOMETRY_ARGUMENTS,
        ]

    def build_boot_arguments(self, kernel_path: str, initrd_path: str) -> list[str]:
        """Return the arguments that boot `kernel_path` with `initrd_path`."""
        command_line = f"{_QEMU_KERNEL_ARGUMENTS} tsc_early_khz={self._tsc_khz}"
        return ["-kernel", kernel_path, "-initrd", initrd_path, "-append", command_line]

    @asynccontextmanager
    async def spawn(self, spec: VmmSpec) -> AsyncIterator[QemuInstance]:
        memory_bytes = spec.machine.memory_mb * MIB
        with ExitStack() as resources, jail.InheritedDescriptors() as descriptors:
            monitor_socket, child_monitor_fd = descriptors.create_socket_pair(resources)
            guest_socket, child_guest_fd = descriptors.create_socket_pair(resources)
            console_socket_pair = descriptors.create_socket_pair(resources)
            _, child_console_fd = console_socket_pair
            incoming_state_fd = _create_state_memfd(resources, os.O_RDWR)
            outgoing_state_fd = _create_state_memfd(resources, os.O_WRONLY)
            endpoints = _QemuEndpoints(
                monitor_socket=monitor_socket,
                guest_socket=guest_socket,
                incoming_state_fd=incoming_state_fd,
                incoming_uri=f"fd:{descriptors.duplicate_fd(incoming_state_fd)}",
                outgoing_state_fd=outgoing_state_fd,
            )
            is_block_device = isinstance(spec.disk_file.device_or_mount_factory, int)
            disk_driver = "host_device" if is_block_device else "file"
            fdset_options = "locking=off,auto-read-only=off,filename=/dev/fdset"
            command = [str(self.installation.executable_path)]
            command += self.build_machine_arguments(spec.machine.cpus, spec.machine.memory_mb)
            command += f"""
                -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
                -chardev socket,id=monitor,fd={child_monitor_fd} -mon monitor,mode=control
                -chardev socket,id=guest,fd={child_guest_fd}
                -chardev socket,id=console,fd={child_console_fd} -serial chardev:console
                -netdev tap,id=net,fd={descriptors.transfer_fd(spec.namespace.open_tap())}
                -add-fd fd={jail.TOOLS_FD},set=1 -add-fd fd={jail.DISK_FD},set=2
                -blockdev node-name=tools,driver=file,{fdset_options}/1,read-only=on
                -blockdev node-name=disk,driver={disk_driver},{fdset_options}/2,discard=unmap
                -add-fd fd={descriptors.duplicate_fd(outgoing_state_fd)},set=3
            """.split()
            if isinstance(spec.source, KernelFiles):
                command += ["-object", f"memory-backend-ram,id=ram,size={memory_bytes}", "-S"]
                command += self.build_boot_arguments(jail.KERNEL_PATH, jail.INITRD_PATH)
            else:
                backend = (
                    f"memory-backend-file,id=ram,size={memory_bytes},share=off,mem-path=/stdin"
                )
                command += ["-object", backend, "-incoming", "defer"]
                # Without this, QEMU warns that the device state has no VM description.
                command += ["-machine", "suppress-vmdesc=on"]
            usr_directory = self.installation.usr_directory
            async with jail.spawn_in_jail(
                command, usr_directory, spec, descriptors, console_socket_pair, self._owner_id
            ) as jailed_process:
                instance = QemuInstance(jailed_process, endpoints)
                await instance.connect_and_locate_ram(memory_bytes, resources)
                yield instance


@frozen
class _QemuEndpoints:
    """The node's ends of the sockets and files that QEMU inherits."""

    monitor_socket: socket.socket
    guest_socket: socket.socket
    incoming_state_fd: int
    incoming_uri: str
    outgoing_state_fd: int


def _create_state_memfd(resources: ExitStack, flags: int) -> int:
    """Create an in-memory file for device state, with the access mode `flags` that QEMU checks."""
    with open(memfd_create("device-state"), "rb") as file:
        fd = os.open(get_descriptor_path(file.fileno()), flags)
    resources.callback(os.close, fd)
    return fd


def _read_state_file(fd: int) -> bytes:
    size_bytes = os.fstat(fd).st_size
    if size_bytes > MAX_DEVICE_STATE_BYTES:
        raise VmmError(
            f"QEMU's device state of {size_bytes} bytes "
            f"exceeds the limit of {MAX_DEVICE_STATE_BYTES} bytes"
        )
    return read_file_bytes(get_descriptor_path(fd))


def _build_hmp_command(command_line: str) -> tuple[str, dict[str, str]]:
    """Wrap a Human Monitor Protocol (HMP) command in a QMP command."""
    return "human-monitor-command", {"command-line": command_line}


class QemuInstance:
    """One QEMU process, controlled through QMP."""

    ram: GuestRam

    def __init__(self, jailed_process: jail.JailedProcess, endpoints: _QemuEndpoints) -> None:
        self._jailed_process = jailed_process
        self._endpoints = endpoints
        self._monitor = QmpClient(endpoints.monitor_socket)
        self.kill = jailed_process.kill
        self.console = jailed_process.console

    async def connect_and_locate_ram(self, memory_bytes: int, resources: ExitStack) -> None:
        """Complete the QMP handshake, and set `ram`. `resources` closes its write tracker."""
        # Translate the guest address 1 MiB, because ROMs overlay the RAM below it.
        translate_command = _build_hmp_command(f"gpa2hva {MIB}")
        try:
            reply = await self._monitor.execute_commands(
                ("qmp_capabilities", {}), translate_command
            )
        except VmmError as error:
            raise VmmError(f"{error}: {await self.console.read_tail()}") from None
        ram_address = int(str(reply).split()[-1], 16) - MIB
        pid = await self._jailed_process.find_pid()
        write_tracker_fd = await run_in_thread(open_write_tracker, pid, resources)
        self.ram = GuestRam(pid, [RamRegion(0, memory_bytes, ram_address)], write_tracker_fd)

    async def start(self, source: LaunchSource, device_state: bytes | None) -> GuestConnector:
        if device_state is None:
            for port, value in _BOOT_PORT_WRITES:
                await self._monitor.execute_commands(_build_hmp_command(f"o /b {port} {value}"))
            await self.resume()
        else:
            os.pwrite(self._endpoints.incoming_state_fd, device_state, 0)
            await self._monitor.execute_command(
                "migrate-incoming", uri=self._endpoints.incoming_uri
            )
        return self._get_guest_socket

    async def _get_guest_socket(self) -> socket.socket:
        return self._endpoints.guest_socket

    async def quiesce(self) -> bool:
        # QEMU's flush is indistinguishable from a guest's. QEMU also acknowledges the guest's next
        # flush without forwarding it if nothing was written in between, so every flush must sync.
        return False

    async def stop(self) -> None:
        await self._monitor.execute_command("stop")

    async def read_device_state(self) -> bytes:
        os.ftruncate(self._endpoints.outgoing_state_fd, 0)
        os.lseek(self._endpoints.outgoing_state_fd, 0, os.SEEK_SET)
        # Despite its name, this is the one command that saves devices without RAM.
        await self._monitor.execute_command(
            "xen-save-devices-state", filename="/dev/fdset/3", live=False
        )
        return _read_state_file(self._endpoints.outgoing_state_fd)

    async def resume(self) -> None:
        await self._monitor.execute_command("cont")
