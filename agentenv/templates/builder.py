"""Builds the snapshot that sandboxes start from, based on an image or on another template.

A step's cache key covers the step and the disk and settings before it. A changed or forced step
therefore causes all later steps to run again.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio
from attrs import define, evolve, frozen

from agentenv.concurrency import ResourceTask, open_background_group
from agentenv.errors import ImageError, InvalidArgumentError
from agentenv.guest import protocol
from agentenv.images.credentials import RegistryCredentials
from agentenv.images.resolver import (
    ImageResolver,
    ResolvedImage,
    TagRecheckPolicy,
    UploadedArchive,
    compute_upload_key,
)
from agentenv.network.policy import ALLOW_ALL_POLICY, DENY_ALL_POLICY, EgressPolicy
from agentenv.sandbox.vm.guest_channel import GuestError
from agentenv.sandbox.vm.guest_commands import warm_up_shell
from agentenv.sandbox.vm.machine import Vm
from agentenv.storage.database.build_cache import BuildCache, compute_cache_key
from agentenv.storage.formats.manifest import MAX_DISK_MB, AttachedDrive, Snapshot, TemplateDefaults
from agentenv.storage.layers.references import LayerReferences
from agentenv.templates import scripts
from agentenv.templates.build_spec import BuildSpec, BuildStep, ResourceSpec
from agentenv.templates.build_vms import (
    BuildStage,
    BuildVmFactory,
    capture_template_snapshot,
    measure_free_disk_mb,
)
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.steps import BuildShell, LogCallback, discard_log_message

_DISK_GROWTH_UNIT_MB = 128


@define
class BuildReporter:
    """The destination of a build's log messages, and the step that the build is executing."""

    log: LogCallback
    current_step: str = "base"
    """E2B's identifier for the step: `base`, the step's number, or `finalize`."""


@frozen
class ImageMount:
    """A request to attach `image` as a drive, and to mount its `sub_path` at `path`."""

    image: str
    size_mb: int | None
    path: str
    read_only: bool
    sub_path: str


def _compute_grown_disk_mb(size_mb: int, additional_free_mb: int) -> int:
    # The file system's metadata uses less than 1/30 of the added space.
    growth_mb = additional_free_mb + additional_free_mb // 30
    rounded_growth_mb = math.ceil(growth_mb / _DISK_GROWTH_UNIT_MB) * _DISK_GROWTH_UNIT_MB
    return min(size_mb + rounded_growth_mb, MAX_DISK_MB)


def _validate_disk_size(image_name: str, image: ResolvedImage, size_mb: int | None) -> None:
    if size_mb is not None and size_mb < image.size_mb:
        raise InvalidArgumentError(
            f"diskSizeMB must be at least {image.size_mb} for the image '{image_name}', "
            f"not {size_mb}"
        )


@frozen
class TemplateBuilder:
    """Builds snapshots for templates, and for sandboxes that start directly from an image."""

    build_vm_factory: BuildVmFactory
    image_resolver: ImageResolver
    catalog: TemplateCatalog
    cache: BuildCache
    free_disk_mb: int
    """The free space that is added to an image's disk by default."""

    async def _resolve_image(
        self,
        name: str,
        credentials: RegistryCredentials | None,
        references: LayerReferences,
        log: LogCallback,
        *,
        recheck_policy: TagRecheckPolicy,
    ) -> ResolvedImage:
        transport, _, template_reference = self.image_resolver.resolve_alias(name).partition(":")
        if transport == "template":
            stage = await self._create_stage_from_template(template_reference, references)
            return ResolvedImage(stage.disk_layers, stage.disk_mb, stage.defaults, is_template=True)
        empty_layer_name = self.build_vm_factory.boot_artifacts.empty_disk_layer
        return await self.image_resolver.pull_image(
            name, credentials, empty_layer_name, references, log, recheck_policy=recheck_policy
        )

    async def _create_stage_from_template(
        self, template_reference: str, references: LayerReferences
    ) -> BuildStage:
        snapshot = await self.catalog.resolve_snapshot(template_reference)
        return await self.build_vm_factory.create_stage_from_snapshot(snapshot, references)

    def _get_default_disk_mb(self, image: ResolvedImage) -> int:
        if image.is_template:
            return image.size_mb
        return _compute_grown_disk_mb(image.size_mb, self.free_disk_mb)

    async def build_template(
        self,
        build_spec: BuildSpec,
        resource_spec: ResourceSpec,
        build_info: str,
        references: LayerReferences,
        reporter: BuildReporter,
    ) -> Snapshot:
        """Run the steps and the start command of `build_spec`, and return a snapshot with memory.

        `build_info` is written to the file `/.e2b` in the guest. The snapshot's layers are added
        to `references`.
        """
        reporter.log(f"FROM {build_spec.base_image or build_spec.base_template}")
        stage, needs_provisioning = await self._create_base_stage(
            build_spec, references, reporter.log
        )
        ignore_cache = build_spec.ignore_cache
        async with open_background_group() as nursery:
            runner = _StepRunner(self, resource_spec, stage, references, reporter.log, nursery)
            try:
                if needs_provisioning:
                    await runner.run_step(
                        scripts.TEMPLATE_SETUP_SCRIPT, _provision_image, ignore_cache=False
                    )
                await runner.ensure_free_disk_space()
                for number, step in enumerate(build_spec.steps, 1):
                    reporter.current_step = str(number)
                    ignore_cache = ignore_cache or step.ignore_cache
                    reporter.log(f"[{number}/{len(build_spec.steps)}] {step}")
                    apply_step = partial(
                        BuildShell.apply_step,
                        step=step,
                        upload_path=self._find_upload_path(step, references),
                    )
                    cache_inputs = step.type, step.args, step.files_hash
                    was_executed = await runner.run_step(
                        cache_inputs, apply_step, ignore_cache=ignore_cache
                    )
                    if not was_executed:
                        reporter.log("CACHED")
                reporter.current_step = "finalize"
                await runner.ensure_free_disk_space()
            finally:
                await runner.close_vm()
        stage = runner.stage
        if build_spec.start_command or build_spec.ready_command:
            defaults = evolve(
                stage.defaults,
                start_command=build_spec.start_command or stage.defaults.start_command,
                ready_command=build_spec.ready_command,
            )
            stage = evolve(stage, defaults=defaults)
        return await self._finalize_template(
            stage, resource_spec, build_info, references, reporter.log, ignore_cache=ignore_cache
        )

    async def _create_base_stage(
        self, build_spec: BuildSpec, references: LayerReferences, log: LogCallback
    ) -> tuple[BuildStage, bool]:
        """Return the build's first stage, and whether it needs `TEMPLATE_SETUP_SCRIPT`."""
        if not build_spec.base_image:
            assert build_spec.base_template
            stage = await self._create_stage_from_template(build_spec.base_template, references)
            return stage, False
        recheck_policy = (
            TagRecheckPolicy.ALWAYS if build_spec.ignore_cache else TagRecheckPolicy.NEVER
        )
        image = await self._resolve_image(
            build_spec.base_image,
            build_spec.credentials,
            references,
            log,
            recheck_policy=recheck_policy,
        )
        if image.is_template:
            defaults = image.defaults
        else:
            defaults = TemplateDefaults(environment=image.defaults.environment)
        stage = BuildStage(image.layers, self._get_default_disk_mb(image), defaults)
        return stage, not image.is_template

    def _find_upload_path(self, step: BuildStep, references: LayerReferences) -> Path | None:
        if not step.files_hash:
            return None
        upload = self.cache.get(compute_upload_key(step.files_hash), UploadedArchive, references)
        return self.cache.store.directory / upload.layers[0] if upload else None

    async def _finalize_template(
        self,
        stage: BuildStage,
        resource_spec: ResourceSpec,
        build_info: str,
        references: LayerReferences,
        log: LogCallback,
        *,
        ignore_cache: bool,
    ) -> Snapshot:
        """Return a snapshot of `stage` with `build_info` written and the start command running."""
        cache_key = self._compute_snapshot_cache_key(stage, resource_spec)
        async with self.cache.get_key_lock(cache_key):
            cached_snapshot = (
                None if ignore_cache else self.cache.get(cache_key, Snapshot, references)
            )
            if cached_snapshot:
                log("The memory snapshot is CACHED")
                launcher = self.build_vm_factory.launcher
                async with launcher.launch_vm(cached_snapshot, {}, ALLOW_ALL_POLICY) as vm:
                    await _write_build_info(vm, build_info)
                    return await capture_template_snapshot(vm, references, include_memory=True)
            async with self.build_vm_factory.launch_vm(stage, resource_spec, references) as vm:
                await _write_build_info(vm, build_info)
                snapshot = await _run_start_command_and_capture(vm, stage, references, log)
                return await self.cache.put(cache_key, snapshot)

    def _compute_snapshot_cache_key(
        self, stage: BuildStage, resource_spec: ResourceSpec, *extra_inputs: object
    ) -> str:
        host_inputs = (
            self.build_vm_factory.boot_artifacts.boot_spec,
            self.build_vm_factory.launcher.hardware,
        )
        return compute_cache_key(
            "started", stage, resource_spec.size, resource_spec.max_size, host_inputs, *extra_inputs
        )

    async def build_image_snapshot(
        self,
        image_name: str,
        disk_mb: int | None,
        mounts: list[ImageMount],
        resource_spec: ResourceSpec,
        egress_policy: EgressPolicy,
        references: LayerReferences,
    ) -> Snapshot:
        """Return a snapshot with memory for a cold start of `image_name`, with `mounts` attached.

        Unlike a template build, this keeps the image's user and working directory, and applies
        only `RUNTIME_SETUP_SCRIPT`. If `disk_mb` is None, the disk has the default size.
        """
        resolve_image = partial(
            self._resolve_image,
            credentials=None,
            references=references,
            log=discard_log_message,
            recheck_policy=TagRecheckPolicy.BEST_EFFORT,
        )
        image = await resolve_image(image_name)
        drives = [self._create_drive(mount, await resolve_image(mount.image)) for mount in mounts]
        _validate_disk_size(image_name, image, disk_mb)
        stage = BuildStage(
            image.layers, disk_mb or self._get_default_disk_mb(image), image.defaults, tuple(drives)
        )

        # The VM executes code from the image, and only a start command needs network access.
        if not stage.defaults.start_command:
            egress_policy = DENY_ALL_POLICY

        async def create_snapshot() -> Snapshot:
            async with self.build_vm_factory.launch_vm(
                stage, resource_spec, references, egress_policy
            ) as vm:
                try:
                    if not image.is_template:
                        await scripts.run_busybox_script(
                            vm.channel, scripts.RUNTIME_SETUP_SCRIPT, stage.defaults.workdir
                        )
                except GuestError as error:
                    raise ImageError(f"image '{image_name}' cannot be set up: {error}") from None
                return await _run_start_command_and_capture(
                    vm, stage, references, discard_log_message
                )

        cache_key = self._compute_snapshot_cache_key(
            stage, resource_spec, scripts.RUNTIME_SETUP_SCRIPT, egress_policy
        )
        return await self.cache.get_or_create(cache_key, Snapshot, references, create_snapshot)

    def _create_drive(self, mount: ImageMount, image: ResolvedImage) -> AttachedDrive:
        _validate_disk_size(mount.image, image, mount.size_mb)
        default_size_mb = image.size_mb if mount.read_only else self._get_default_disk_mb(image)
        return AttachedDrive(
            image.layers,
            size_mb=mount.size_mb or default_size_mb,
            mount_path=mount.path,
            read_only=mount.read_only,
            sub_path=mount.sub_path,
        )


@define
class _StepRunner:
    """Advances `stage` step by step. Consecutive cache misses share a VM; a cache hit closes it."""

    builder: TemplateBuilder
    resource_spec: ResourceSpec
    stage: BuildStage
    references: LayerReferences
    log: LogCallback
    nursery: trio.Nursery
    _vm_task: ResourceTask[Vm] | None = None

    async def run_step(
        self,
        cache_inputs: object,
        apply_step: Callable[[BuildShell], Awaitable[BuildShell]],
        *,
        ignore_cache: bool,
    ) -> bool:
        """Advance `stage` by one step. Return True if it was executed, and False if cached."""
        input_stage = self.stage
        was_executed = False

        async def execute_step() -> BuildStage:
            nonlocal was_executed
            was_executed = True
            vm = await self._ensure_vm()
            shell = await apply_step(
                BuildShell(vm, input_stage.defaults, input_stage.build_arguments, self.log)
            )
            snapshot = await capture_template_snapshot(vm, self.references, include_memory=False)
            return evolve(
                input_stage,
                disk_layers=snapshot.disk_layers,
                defaults=shell.defaults,
                build_arguments=shell.build_arguments,
                free_disk_mb=await measure_free_disk_mb(vm),
            )

        cache_key = compute_cache_key("step", input_stage, cache_inputs)
        self.stage = await self.builder.cache.get_or_create(
            cache_key, BuildStage, self.references, execute_step, force_rebuild=ignore_cache
        )
        if not was_executed:
            await self.close_vm()  # The VM's disk lacks the cached step's changes.
        return was_executed

    async def ensure_free_disk_space(self) -> None:
        """Enlarge the disk if it has less free space than `resource_spec.min_free_disk_mb`."""
        required_mb = self.resource_spec.min_free_disk_mb
        if not required_mb:
            return
        if self.stage.free_disk_mb is None:
            await self.run_step("measure", _apply_noop_step, ignore_cache=False)
        missing_mb = required_mb - (self.stage.free_disk_mb or 0)
        if missing_mb > 0:
            await self.close_vm()  # The next VM grows the file system when it mounts the disk.
            disk_mb = _compute_grown_disk_mb(self.stage.disk_mb, missing_mb)
            self.stage = evolve(self.stage, disk_mb=disk_mb, free_disk_mb=None)

    async def _ensure_vm(self) -> Vm:
        if self._vm_task is None:
            vm_context = self.builder.build_vm_factory.launch_vm(
                self.stage, self.resource_spec, self.references
            )
            self._vm_task = await ResourceTask[Vm].enter_context(self.nursery, vm_context)
        return self._vm_task.value

    async def close_vm(self) -> None:
        """Stop the VM, if one is running."""
        if vm_task := self._vm_task:
            self._vm_task = None
            await vm_task.aclose()


async def _apply_noop_step(shell: BuildShell) -> BuildShell:
    return shell


async def _provision_image(shell: BuildShell) -> BuildShell:
    await scripts.run_busybox_script(shell.vm.channel, scripts.TEMPLATE_SETUP_SCRIPT, "")
    return shell


async def _write_build_info(vm: Vm, build_info: str) -> None:
    with vm.channel.open_call(protocol.WriteFile("/.e2b", "root", {})) as call:
        await call.send_data(build_info.encode())
        call.send_eof()
        await call.receive_reply(protocol.FileWritten)


async def _run_start_command_and_capture(
    vm: Vm, stage: BuildStage, references: LayerReferences, log: LogCallback
) -> Snapshot:
    """Run the start command of `stage`, wait until it is ready, and capture `vm` with memory."""
    await BuildShell(vm, stage.defaults, build_arguments=(), log=log).run_start_command()
    await warm_up_shell(vm.channel, stage.defaults.user)
    return await capture_template_snapshot(vm, references, include_memory=True)
