"""The manifest of a snapshot. It is stored inside records, and versioned with them."""

from typing import Annotated, NamedTuple, Self

from attrs import evolve, frozen

from agentenv.validation import json_key

MIB = 1 << 20
MAX_DISK_MB = 1 << 20
MAX_DRIVES = 7


@frozen
class HardwareProfile:
    """The virtual hardware that a VMM provides. Saved memory loads only on matching hardware."""

    vmm: Annotated[str, json_key("vmm")]
    version: Annotated[str, json_key("version")]
    board: Annotated[str, json_key("board")]
    cpu: Annotated[str, json_key("cpu")]
    tsc_mhz: Annotated[int, json_key("tsc_mhz")]
    devices: Annotated[tuple[str, ...], json_key("devices")]


@frozen
class BootSpec:
    """The layers that a guest boots from, and the protocol version of its guest agent."""

    kernel_layer: Annotated[str, json_key("kernel")]
    initrd_layer: Annotated[str, json_key("initrd")]
    tools_layer: Annotated[str, json_key("tools")]
    tools_size_mb: Annotated[int, json_key("tools_mb")]
    protocol_version: Annotated[int, json_key("protocol")]

    @property
    def layers(self) -> tuple[str, ...]:
        return self.kernel_layer, self.initrd_layer, self.tools_layer


class VmSize(NamedTuple):
    """A VM's CPU count and memory size in MiB."""

    cpus: int
    memory_mb: int


@frozen
class AttachedDrive:
    """An additional image mounted in a guest. Writes to it go to the VM's `disk_layers`."""

    layers: Annotated[tuple[str, ...], json_key("layers")]
    size_mb: Annotated[int, json_key("size_mb")]
    mount_path: Annotated[str, json_key("path")]
    read_only: Annotated[bool, json_key("read_only")]
    sub_path: Annotated[str, json_key("sub_path")]


@frozen(cache_hash=True)
class MachineSpec:
    """The resources, boot layers and drives that a VM is created with."""

    cpus: Annotated[int, json_key("cpus")]
    memory_mb: Annotated[int, json_key("memory_mb")]
    disk_mb: Annotated[int, json_key("disk_mb")]
    boot: Annotated[BootSpec, json_key("boot")]
    default_size: Annotated[VmSize | None, json_key("usual")] = None
    """The default size, set if guests can use less than `max_size`. No VMM supports hot-plug."""
    drives: Annotated[tuple[AttachedDrive, ...], json_key("drives")] = ()

    @property
    def device_size(self) -> int:
        """The size of the block device in bytes.

        After guest protocol 1 it is constant, so a booted kernel can be used with any image.
        """
        return MIB * (
            self.disk_mb if self.boot.protocol_version == 1 else MAX_DISK_MB * (1 + MAX_DRIVES)
        )

    @property
    def volumes(self) -> list[tuple[int, AttachedDrive]]:
        """The root volume and the attached drives, each with its byte offset on the device."""
        root = AttachedDrive(
            layers=(), size_mb=self.disk_mb, mount_path="/", read_only=False, sub_path=""
        )
        return [
            (index * MAX_DISK_MB * MIB, drive) for index, drive in enumerate((root, *self.drives))
        ]

    @property
    def max_size(self) -> VmSize:
        """The CPU count and memory size that the VMM is configured with."""
        return VmSize(self.cpus, self.memory_mb)


@frozen
class SavedMemory:
    """The memory layers and the VMM device state of a snapshot."""

    hardware: Annotated[HardwareProfile, json_key("hardware")]
    device_state: Annotated[bytes, json_key("device_state")]
    layers: Annotated[tuple[str, ...], json_key("layers")]
    tcp_connections: Annotated[tuple[tuple[int, str, int], ...], json_key("connections")] = ()
    """The guest's external TCP connections at capture time, which a launch must reset."""
    is_prebooted: Annotated[bool, json_key("is_blank")] = False
    """Whether the guest had booted, but had not yet read its disk."""
    is_template: Annotated[bool, json_key("is_template")] = False
    """Whether this is a build's memory: no unsynced writes, and only the start command runs."""
    is_synced: Annotated[bool, json_key("is_synced")] = False
    """Whether the disk has every write that the guest completed before the capture request."""
    was_frozen: Annotated[bool, json_key("was_frozen")] = True
    """Whether the guest confirmed the freeze. If not, output in transit may have been lost."""

    @property
    def may_have_unsynced_writes(self) -> bool:
        """Whether completed writes may exist only in this memory, and not on the disk."""
        return not (self.is_synced or self.is_template or self.is_prebooted)


@frozen
class TemplateDefaults:
    """A template's defaults for commands in its sandboxes. Derived templates inherit them."""

    user: Annotated[str, json_key("user")] = "user"
    workdir: Annotated[str, json_key("workdir")] = ""
    environment: Annotated[tuple[tuple[str, str], ...], json_key("environment")] = ()
    start_command: Annotated[str | None, json_key("start")] = None
    ready_command: Annotated[str | None, json_key("ready")] = None


@frozen(cache_hash=True)
class Snapshot:
    """The immutable state that a VM is launched from: a machine, a disk and optionally memory."""

    machine: Annotated[MachineSpec, json_key("machine")]
    disk_layers: Annotated[tuple[str, ...], json_key("disk")]
    memory: Annotated[SavedMemory | None, json_key("memory")] = None
    """The saved memory. If it is None, a launch is a cold boot."""
    size_limit: Annotated[VmSize | None, json_key("limit")] = None
    defaults: Annotated[TemplateDefaults, json_key("defaults")] = TemplateDefaults()

    @property
    def vm_size(self) -> VmSize:
        """The CPU count and memory size that the guest is limited to."""
        return self.size_limit or self.machine.max_size

    @property
    def hardware(self) -> HardwareProfile | None:
        """The hardware that the saved memory requires, or None for a disk-only snapshot."""
        return self.memory.hardware if self.memory else None

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of all layers that the snapshot references."""
        drive_layers = (layer for drive in self.machine.drives for layer in drive.layers)
        memory_layers = self.memory.layers if self.memory else ()
        return *self.machine.boot.layers, *drive_layers, *self.disk_layers, *memory_layers

    def with_size(self, size: VmSize) -> Self:
        """Return a copy whose guest is limited to `size`."""
        return evolve(self, size_limit=None if size == self.machine.max_size else size)

    def without_memory(self) -> Self:
        """Return a disk-only copy."""
        return evolve(self, memory=None)
