"""Launches VMs for disks that have no saved memory, for build steps and cold starts.

Such a VM starts from a prebooted snapshot, which is the memory of a kernel that has booted but has
not mounted a root disk.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from attrs import evolve, frozen

from agentenv.guest import protocol
from agentenv.network.policy import ALLOW_ALL_POLICY, EgressPolicy
from agentenv.sandbox.launcher import Launcher
from agentenv.sandbox.vm.machine import Vm
from agentenv.storage.database.build_cache import BuildCache, compute_cache_key
from agentenv.storage.formats.manifest import (
    MIB,
    AttachedDrive,
    BootSpec,
    MachineSpec,
    Snapshot,
    TemplateDefaults,
    VmSize,
)
from agentenv.storage.layers.references import LayerReferences
from agentenv.templates.build_spec import ResourceSpec
from agentenv.validation import json_key
from agentenv.vmm.compatibility import find_hardware_mismatch


@frozen
class BootArtifacts:
    """The results of node setup that all templates share."""

    boot_spec: BootSpec
    empty_disk_layer: str
    """The name of a layer that contains an empty ext4 file system."""


@frozen
class BuildStage:
    """The state of a build between two steps: its disk and its accumulated settings."""

    disk_layers: Annotated[tuple[str, ...], json_key("disk")]
    disk_mb: Annotated[int, json_key("disk_mb")]
    defaults: Annotated[TemplateDefaults, json_key("defaults")]
    drives: Annotated[tuple[AttachedDrive, ...], json_key("drives")] = ()
    build_arguments: Annotated[tuple[tuple[str, str], ...], json_key("arguments")] = ()
    free_disk_mb: Annotated[int | None, json_key("free_mb")] = None
    """The free space in the root file system, or None if it has not been measured."""

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers of the root disk and of all attached drives."""
        return *self.disk_layers, *(layer for drive in self.drives for layer in drive.layers)


def compute_prebooted_cache_key(size: VmSize) -> str:
    """Return the build cache key of the prebooted snapshot for `size`."""
    return compute_cache_key("blank", size.cpus, size.memory_mb)


@frozen
class BuildVmFactory:
    """Creates and caches prebooted snapshots, and launches VMs from them.

    Each method adds the layers that it uses to its `references` argument.
    """

    boot_artifacts: BootArtifacts
    launcher: Launcher
    cache: BuildCache

    def find_prebooted_snapshot(self, size: VmSize, references: LayerReferences) -> Snapshot | None:
        """Return the cached prebooted snapshot for `size`, or None if it is missing or outdated."""
        snapshot = self.cache.get(compute_prebooted_cache_key(size), Snapshot, references)
        if (
            snapshot
            and snapshot.memory
            and snapshot.machine.boot == self.boot_artifacts.boot_spec
            and not find_hardware_mismatch(snapshot.memory.hardware, self.launcher.hardware)
        ):
            return snapshot
        return None

    async def ensure_prebooted_snapshot(
        self, size: VmSize, references: LayerReferences
    ) -> Snapshot:
        """Return the prebooted snapshot for `size`, and boot a kernel to create it if necessary."""
        cache_key = compute_prebooted_cache_key(size)
        async with self.cache.get_key_lock(cache_key):
            if snapshot := self.find_prebooted_snapshot(size, references):
                return snapshot
            machine = MachineSpec(
                size.cpus, size.memory_mb, disk_mb=0, boot=self.boot_artifacts.boot_spec
            )
            snapshot = await self.launcher.create_prebooted_snapshot(machine, references)
            return await self.cache.put(cache_key, snapshot)

    def attach_prebooted_memory(
        self, disk_snapshot: Snapshot, references: LayerReferences
    ) -> Snapshot:
        """Return `disk_snapshot` with prebooted memory, so that its launch skips the kernel boot.

        The snapshot is returned unchanged if no compatible prebooted snapshot is cached.
        """
        prebooted = self.find_prebooted_snapshot(disk_snapshot.machine.max_size, references)
        if prebooted and prebooted.machine.boot == disk_snapshot.machine.boot:
            return evolve(disk_snapshot, memory=prebooted.memory, size_limit=None)
        return disk_snapshot

    @asynccontextmanager
    async def launch_vm(
        self,
        stage: BuildStage,
        resource_spec: ResourceSpec,
        references: LayerReferences,
        egress_policy: EgressPolicy = ALLOW_ALL_POLICY,
    ) -> AsyncIterator[Vm]:
        """Run a VM with the disk and drives of `stage` until the context exits."""
        prebooted = await self.ensure_prebooted_snapshot(resource_spec.max_size, references)
        default_size = resource_spec.size if resource_spec.size != resource_spec.max_size else None
        machine = evolve(
            prebooted.machine, disk_mb=stage.disk_mb, default_size=default_size, drives=stage.drives
        )
        snapshot = evolve(
            prebooted, machine=machine, disk_layers=stage.disk_layers, defaults=stage.defaults
        )
        async with self.launcher.launch_vm(snapshot, {}, egress_policy, resource_spec.size) as vm:
            yield vm

    async def create_stage_from_snapshot(
        self, snapshot: Snapshot, references: LayerReferences
    ) -> BuildStage:
        """Return a stage with the disk of `snapshot`.

        A snapshot of a sandbox may have writes that are only in the guest's page cache, so it is
        first launched and synced.
        """

        async def capture_synced_disk() -> Snapshot:
            async with self.launcher.launch_vm(snapshot, {}) as vm:
                return await capture_template_snapshot(vm, references, include_memory=False)

        references.add(snapshot.layers)
        if snapshot.memory and not snapshot.memory.is_template:
            cache_key = compute_cache_key("sync", snapshot.layers)
            snapshot = await self.cache.get_or_create(
                cache_key, Snapshot, references, capture_synced_disk
            )
        machine = snapshot.machine
        return BuildStage(snapshot.disk_layers, machine.disk_mb, snapshot.defaults, machine.drives)


async def capture_template_snapshot(
    vm: Vm, references: LayerReferences, *, include_memory: bool
) -> Snapshot:
    """Sync the guest's disk and capture `vm`. Any captured memory is marked as a template's."""
    async with vm.stop_and_capture(
        references, include_memory=include_memory, sync=True, require_healthy_guest=True
    ) as snapshot:
        memory = evolve(snapshot.memory, is_template=True) if snapshot.memory else None
        return evolve(snapshot, memory=memory)


async def measure_free_disk_mb(vm: Vm) -> int:
    """Return the free space in the guest's root file system, in MiB."""
    usage = await vm.channel.send_request(protocol.GetResourceUsage(), protocol.GuestResourceUsage)
    return max(usage.disk_total_bytes - usage.disk_used_bytes, 0) // MIB
