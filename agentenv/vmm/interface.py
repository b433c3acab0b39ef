"""The interface that the node requires from a virtual machine monitor (VMM).

A VMM is spawned in advance, for one machine specification and its drives. It then either boots a
kernel or loads saved device state. It never saves RAM: the node reads that from the VMM's process.
"""

import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from attrs import frozen

from agentenv.linux.files import SharedFile
from agentenv.network.namespace import NetworkNamespace
from agentenv.storage.formats.manifest import MIB, HardwareProfile, MachineSpec
from agentenv.storage.memory.guest_ram import GuestRam
from agentenv.vmm.console import VmConsole

KERNEL_ARGUMENTS = " ".join(
    [
        # `earlyprintk` shows a panic that precedes the console driver. `quiet` must come first.
        "console=ttyS0 quiet earlyprintk=ttyS0",
        "panic=-1 reboot=t pci=off i8042.noaux i8042.nokbd cryptomgr.notests",
        # The clock jumps at every launch, which the lockup detectors must not report as a hang.
        "nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
        # The VM is the security boundary. Its user is root, so kernel hardening protects nothing.
        "mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off",
        "audit=0 lsm=landlock",
        # Background work dirties shared pages, and delays the first response after a launch.
        "psi=0 noautogroup preempt=none transparent_hugepage=madvise",
        "sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=60",
        # By default the balloon reports only free 2 MiB blocks, and so misses a third of free RAM.
        "page_reporting.page_reporting_order=3",
        # It also misses the per-CPU free lists, which by default grow to an eighth of the RAM.
        "sysctl.vm.percpu_pagelist_high_fraction=1024",
        "sysctl.net.ipv6.conf.default.disable_ipv6=1",
    ]
)
GUEST_MAC = "02:fc:00:00:00:05"
MAX_DEVICE_STATE_BYTES = 16 * MIB


@frozen
class KernelFiles:
    """The kernel image and the initial RAM disk that a VM boots."""

    image: SharedFile
    initrd: SharedFile


LaunchSource = KernelFiles | SharedFile
"""A kernel to boot, or a memory file to map privately. The VMM must be unable to write the file."""

GuestConnector = Callable[[], Awaitable[socket.socket]]
"""A function that waits for the guest agent's socket. The `VmmInstance` closes the socket."""


@frozen
class VmmSpec:
    """The parameters of `Vmm.spawn`."""

    machine: MachineSpec
    source: LaunchSource | None
    """The source that `VmmInstance.start` will receive. Required if `Vmm.maps_memory_at_spawn`."""
    tools_file: SharedFile
    """The guest's first drive, which is read-only."""
    disk_file: SharedFile
    """The guest's second drive. The VMM must forward the guest's flushes to it."""
    namespace: NetworkNamespace


class VmmInstance(Protocol):
    """One VMM process. Its methods raise `VmmError` on failure."""

    console: VmConsole
    kill: Callable[[], None]
    ram: GuestRam
    """The guest's RAM. It is set at spawn if `Vmm.maps_memory_at_spawn`, otherwise by `start`."""

    async def start(self, source: LaunchSource, device_state: bytes | None) -> GuestConnector:
        """Boot the kernel in `source`, or resume from its memory file and `device_state`."""

    async def quiesce(self) -> bool:
        """Begin a `stop`, if this VMM can complete the guest's requests without flushing the disk.

        If it returns True, every flush until `resume` comes from the VMM, and not from the guest.
        """

    async def stop(self) -> None:
        """Stop the vCPUs, and complete and flush all I/O. The RAM does not change afterward."""

    async def read_device_state(self) -> bytes:
        """Return the serialized device state. The VM must be stopped."""

    async def resume(self) -> GuestConnector | None:
        """Undo `quiesce` or `stop`, even if that or an earlier `resume` failed or was canceled.

        Return a new connector if the guest's stream was reset, and otherwise None.
        """


class Vmm(Protocol):
    """A backend that spawns VMM processes."""

    hardware: HardwareProfile
    maps_memory_at_spawn: bool
    """Whether a prespawned VMM is bound to one memory file, and its RAM can be patched before
    `VmmInstance.start`."""

    def spawn(self, spec: VmmSpec) -> AbstractAsyncContextManager[VmmInstance]:
        """Spawn a jailed VMM. It is killed and reaped on exit, and killed if the node crashes."""
