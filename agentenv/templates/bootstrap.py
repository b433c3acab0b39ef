"""Node setup, which builds the boot artifacts and the `base` template.

Each step stores its result as a durable record with a fingerprint of its inputs. A step whose
record matches is skipped, so setup is idempotent and can be interrupted at any point.
"""

import shutil
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import trio
from attrs import frozen

from agentenv import config
from agentenv.concurrency import run_in_thread
from agentenv.guest import protocol
from agentenv.images import boot_artifacts, debian, ext4
from agentenv.images.convert import EMPTY_DISK_MB, EMPTY_DISK_MKE2FS_OPTIONS
from agentenv.images.host_commands import ProgressCallback
from agentenv.sandbox.launcher import Launcher
from agentenv.sandbox.vm.guest_commands import run_shell_script
from agentenv.storage.database.build_cache import BuildCache, compute_cache_key
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.storage.formats.manifest import MIB, BootSpec, MachineSpec, Snapshot, VmSize
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore
from agentenv.templates import scripts
from agentenv.templates.build_spec import DEFAULT_VM_SIZE
from agentenv.templates.build_vms import (
    BootArtifacts,
    BuildVmFactory,
    capture_template_snapshot,
    compute_prebooted_cache_key,
)
from agentenv.templates.models import BASE_TEMPLATE_ID, Template, TemplateBuild, get_template_table
from agentenv.validation import json_key
from agentenv.vmm.compatibility import find_hardware_mismatch
from agentenv.vmm.interface import KERNEL_ARGUMENTS

ProgressFactory = Callable[[str], AbstractContextManager[ProgressCallback]]
"""A context manager factory that displays a step's title, and yields a callback for its output."""

# The files that these commands read stay in the template's page cache, which its sandboxes share.
_WARM_UP_SCRIPT = (
    "ls -l / | cat; sudo true; git --version; python3 -c 'import json, os, re, subprocess'"
)
_WARM_UP_TIMEOUT_MS = 120_000
# The guest kernel finishes its deferred work in this time, so that no sandbox repeats that work.
_DEFERRED_WORK_DELAY_SECONDS = 3


@frozen
class SetupArtifact:
    """The stored result of one setup step, with a fingerprint of the step's inputs."""

    id: Annotated[str, json_key("id")]
    fingerprint: Annotated[str, json_key("fingerprint")]
    layers: Annotated[tuple[str, ...], json_key("layers")]


@frozen
class BaseTemplateBuilder:
    """Builds the boot artifacts, the `base` template and the prebooted snapshots."""

    settings: config.BaseTemplateConfig
    scratch_directory: Path
    store: LayerStore
    database: RecordDatabase
    launcher: Launcher
    progress: ProgressFactory
    refresh: bool
    """Whether to rebuild all artifacts from Debian's current packages."""

    async def ensure_artifacts(self, cache: BuildCache) -> BuildVmFactory:
        """Build everything that is missing or outdated, and return a factory that uses it."""
        await run_in_thread(self._remove_scratch_directory)
        boot_spec = await self._ensure_boot_layers()
        size = VmSize(self.settings.cpus, self.settings.memory_mb)
        max_size = VmSize(
            max(self.settings.max_cpus, size.cpus), max(self.settings.max_memory_mb, size.memory_mb)
        )
        await self._ensure_base_template(boot_spec, size, max_size)
        (empty_layer_name,) = await self._ensure_artifact(
            "empty",
            "Formatting an empty disk",
            self._format_empty_disk,
            inputs=(EMPTY_DISK_MKE2FS_OPTIONS,),
        )
        factory = BuildVmFactory(BootArtifacts(boot_spec, empty_layer_name), self.launcher, cache)
        # Images start with `DEFAULT_VM_SIZE`, and `base` sandboxes reboot with `max_size`.
        for vm_size in dict.fromkeys([DEFAULT_VM_SIZE, max_size]):
            cache.pinned_keys.add(compute_prebooted_cache_key(vm_size))
            with self.store.reference_layers() as references:
                if not factory.find_prebooted_snapshot(vm_size, references):
                    with self.progress(f"Prebooting a kernel with {vm_size.memory_mb} MiB"):
                        await factory.ensure_prebooted_snapshot(vm_size, references)
        return factory

    async def _ensure_boot_layers(self) -> BootSpec:
        (packages_layer_name,) = await self._ensure_artifact(
            "packages",
            "Fetching the guest kernel",
            self._fetch_boot_packages,
            inputs=(debian.BOOT_PACKAGES,),
        )
        kernel_layer_name, initrd_layer_name, tools_layer_name = await self._ensure_artifact(
            "boot",
            "Building the tools drive",
            lambda references, _: boot_artifacts.build_boot_layers(
                self.store.directory / packages_layer_name, self.scratch_directory, references
            ),
            inputs=(
                packages_layer_name,
                boot_artifacts.INIT_SCRIPT,
                boot_artifacts.TOOLS_DRIVE_MB,
                boot_artifacts.FALLBACK_COMMANDS,
                boot_artifacts.FALLBACK_SCRIPT_TEMPLATE,
                boot_artifacts.POWER_COMMANDS,
                boot_artifacts.POWER_COMMAND_SCRIPT,
                boot_artifacts.read_guest_sources(),
                KERNEL_ARGUMENTS,
            ),
        )
        return BootSpec(
            kernel_layer_name,
            initrd_layer_name,
            tools_layer_name,
            boot_artifacts.TOOLS_DRIVE_MB,
            protocol.VERSION,
        )

    async def _ensure_base_template(
        self, boot_spec: BootSpec, size: VmSize, max_size: VmSize
    ) -> None:
        disk_layers = await self._ensure_artifact(
            "root",
            "Installing the base system",
            self._install_base_system,
            inputs=(debian.BASE_PACKAGES, debian.BASE_SETUP_SCRIPT, self.settings.disk_mb),
        )
        machine = MachineSpec(
            max_size.cpus,
            max_size.memory_mb,
            self.settings.disk_mb,
            boot_spec,
            default_size=size if size != max_size else None,
        )
        table = get_template_table(self.database)
        for template in table.load_records(BASE_TEMPLATE_ID):
            if self._is_up_to_date(template, machine, disk_layers):
                return
        with (
            self.progress("Booting the base template"),
            self.store.reference_layers() as references,
        ):
            disk_snapshot = Snapshot(machine, disk_layers).with_size(size)
            build = TemplateBuild(await self._boot_base_template(disk_snapshot, references), size)
            await table.put(Template(BASE_TEMPLATE_ID, BASE_TEMPLATE_ID, (build,))).wait()

    def _is_up_to_date(
        self, template: Template, machine: MachineSpec, disk_layers: tuple[str, ...]
    ) -> bool:
        snapshot = template.builds[-1].snapshot
        return (
            snapshot is not None
            and snapshot.machine == machine
            and snapshot.disk_layers[: len(disk_layers)] == disk_layers
            and snapshot.memory is not None
            and snapshot.memory.is_template
            and not find_hardware_mismatch(snapshot.memory.hardware, self.launcher.hardware)
            and self._has_durable_layers(snapshot.layers)
        )

    def _has_durable_layers(self, layers: tuple[str, ...]) -> bool:
        return all(self.store.get_layer(name).is_durable for name in layers)

    async def _ensure_artifact(
        self,
        artifact_id: str,
        title: str,
        build_layers: Callable[[LayerReferences, ProgressCallback], Awaitable[tuple[str, ...]]],
        *,
        inputs: tuple[object, ...],
    ) -> tuple[str, ...]:
        """Return an artifact's layers. Call `build_layers` unless they were built from `inputs`."""
        table = RecordTable(self.database, "artifact", SetupArtifact)
        fingerprint = compute_cache_key(debian.SUITE, inputs)
        for artifact in table.load_records(artifact_id):
            if (
                artifact.fingerprint == fingerprint
                and self._has_durable_layers(artifact.layers)
                and not self.refresh
            ):
                return artifact.layers
        with self.progress(title) as report_progress, self.store.reference_layers() as references:
            await run_in_thread(self.scratch_directory.mkdir, 0o700)
            try:
                layers = await build_layers(references, report_progress)
            finally:
                with trio.CancelScope(shield=True):
                    await run_in_thread(self._remove_scratch_directory)
            await self.store.sync_layers(layers)
            await table.put(SetupArtifact(artifact_id, fingerprint, layers)).wait()
        return layers

    def _remove_scratch_directory(self) -> None:
        if self.scratch_directory.exists():
            shutil.rmtree(self.scratch_directory)

    async def _fetch_boot_packages(
        self, references: LayerReferences, report_progress: ProgressCallback
    ) -> tuple[str, ...]:
        archive_path = self.scratch_directory / "packages.tar"
        layer = references.create_layer(".flat")
        await debian.extract_packages(
            archive_path, debian.BOOT_PACKAGES, self.settings.mirror, report_progress
        )
        await run_in_thread(ext4.import_file, archive_path, layer)
        return (layer.name,)

    async def _install_base_system(
        self, references: LayerReferences, report_progress: ProgressCallback
    ) -> tuple[str, ...]:
        root_directory = self.scratch_directory / "root"
        layer = references.create_layer(".lsmt")
        await debian.install_base_system(root_directory, self.settings.mirror, report_progress)
        report_progress("Creating the ext4 file system")
        await ext4.build_ext4_layer(root_directory, layer, self.settings.disk_mb * MIB)
        return (layer.name,)

    async def _format_empty_disk(
        self, references: LayerReferences, _report_progress: ProgressCallback
    ) -> tuple[str, ...]:
        empty_directory = self.scratch_directory / "empty"
        await run_in_thread(empty_directory.mkdir)
        layer = references.create_layer(".lsmt")
        await ext4.build_ext4_layer(
            empty_directory, layer, EMPTY_DISK_MB * MIB, *EMPTY_DISK_MKE2FS_OPTIONS
        )
        return (layer.name,)

    async def _boot_base_template(
        self, disk_snapshot: Snapshot, references: LayerReferences
    ) -> Snapshot:
        async with self.launcher.launch_vm(disk_snapshot, {}) as vm:
            await scripts.run_busybox_script(vm.channel, scripts.LINK_POWER_COMMANDS_SCRIPT)
            await run_shell_script(vm.channel, _WARM_UP_SCRIPT, timeout_ms=_WARM_UP_TIMEOUT_MS)
            await vm.warm_up_guest_agent()
            await vm.channel.send_control_frame(protocol.FRAME_FREEZE, protocol.FREEZE_SYNC_PAYLOAD)
            await trio.sleep(_DEFERRED_WORK_DELAY_SECONDS)
            return await capture_template_snapshot(vm, references, include_memory=True)
