"""Selection and setup of the VMM and the block front end for this host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address

from attrs import frozen

from agentenv import host_checks
from agentenv.api.server.listener import resolve_listen_address
from agentenv.atomic_files import sync_directory
from agentenv.config import Config
from agentenv.errors import HostError
from agentenv.images.qemu import extract_qemu
from agentenv.linux import cgroups, kvm_probe
from agentenv.state_directory import StateDirectory
from agentenv.storage.block import fuse, ublk
from agentenv.storage.block.export import BlockFrontEnd
from agentenv.templates.bootstrap import ProgressFactory
from agentenv.vmm.firecracker import release
from agentenv.vmm.firecracker.jail import FirecrackerJailer
from agentenv.vmm.firecracker.vmm import FirecrackerVmm
from agentenv.vmm.interface import Vmm
from agentenv.vmm.isolation import kill_orphan_jails
from agentenv.vmm.qemu.installation import QemuInstallation, find_installation
from agentenv.vmm.qemu.vmm import QemuVmm


@frozen
class BackendChoice:
    """The selected VMM or block front end."""

    name: str
    reason: str
    """Why this backend was selected, as a clause that can follow "because"."""


@frozen
class Backends:
    """The VMM and the block front end that a node uses."""

    vmm: Vmm
    front_end: BlockFrontEnd
    description: str
    """A log message that names both backends and the reasons for their selection."""


def _choose_backend(
    config_key: str,
    requested: str,
    *,
    preferred: str,
    fallback: str,
    get_unusable_reason: Callable[[], str | None],
) -> BackendChoice:
    """Return the `requested` backend. For "auto", return `preferred` if it is usable."""
    if requested == fallback:
        return BackendChoice(fallback, f"{config_key} selects it")
    unusable_reason = get_unusable_reason()
    if not unusable_reason:
        return BackendChoice(preferred, "this host supports it")
    if requested == preferred:
        raise HostError(f'{config_key} is "{preferred}", but {unusable_reason}')
    return BackendChoice(fallback, unusable_reason)


def _get_firecracker_unusable_reason() -> str | None:
    return kvm_probe.get_unusable_reason() or cgroups.get_unusable_reason()


def choose_vmm(config: Config) -> BackendChoice:
    """Select the VMM. Raise `HostError` if `vmm.kind` requires one that this host cannot run."""
    return _choose_backend(
        "vmm.kind",
        config.vmm.kind,
        preferred="firecracker",
        fallback="qemu",
        get_unusable_reason=_get_firecracker_unusable_reason,
    )


def check_emulation_fallback(
    state_directory: StateDirectory, config: Config, vmm_choice: BackendChoice
) -> None:
    """Reject an implicit fallback to emulation where hostile guests must be assumed.

    Checking `api.listen` also covers a socket from systemd, because `open_listener` requires that
    socket's address to match.

    Raises:
        HostError: `vmm.kind` is "auto", `vmm_choice` is QEMU, and either `state_directory` has
            been used with Firecracker or `api.listen` is not a loopback address.
    """
    if config.vmm.kind != "auto" or vmm_choice.name != "qemu":
        return
    if state_directory.has_run_firecracker:
        rejection_reason = f"{state_directory.path} has run Firecracker"
    elif not ip_address(resolve_listen_address(config.api.listen)[1][0]).is_loopback:
        rejection_reason = f"api.listen is {config.api.listen}, which is not a loopback address"
    else:
        return
    raise HostError(
        f'Firecracker cannot run, as {vmm_choice.reason}; vmm.kind = "auto" does not fall back to '
        f"emulation, which does not isolate hostile guests, because {rejection_reason}. "
        'Make KVM and cgroup v2 usable, or set vmm.kind = "qemu" to accept emulation'
    )


def choose_front_end(config: Config) -> BackendChoice:
    """Select the block front end. Raise `HostError` if the configured one is unusable."""
    return _choose_backend(
        "disks.front_end",
        config.disks.front_end,
        preferred="ublk",
        fallback="fuse",
        get_unusable_reason=ublk.get_unusable_reason,
    )


def ensure_qemu(
    state_directory: StateDirectory,
    config: Config,
    progress: ProgressFactory,
    *,
    refresh: bool = False,
) -> QemuInstallation:
    """Return a supported QEMU installation, and extract Debian's packages if there is none.

    With `refresh`, a previously extracted installation is extracted again.
    """
    qemu_directory = state_directory.qemu_directory
    installation = find_installation(qemu_directory)
    if installation is None or (refresh and installation.usr_directory == qemu_directory):
        with progress("Fetching QEMU") as report_progress:
            extract_qemu(qemu_directory, config.base.mirror, report_progress)
        installation = find_installation(qemu_directory)
    if installation is None:
        raise HostError(
            f"the QEMU that was extracted to {qemu_directory} is too old; check base.mirror"
        )
    return installation


@contextmanager
def open_backends(
    state_directory: StateDirectory,
    config: Config,
    progress: ProgressFactory,
    *,
    is_systemd_service: bool = False,
    refresh: bool = False,
) -> Iterator[Backends]:
    """Select and set up the backends. The caller must hold the lock on `state_directory`.

    This first removes the jails, devices and cgroup that a killed node left on the host. With
    `is_systemd_service`, Firecracker's jails use the cgroup that systemd has delegated, if any.

    Raises:
        HostError: The host does not meet the requirements of the configured backends.
    """
    vmm_choice = choose_vmm(config)
    front_end_choice = choose_front_end(config)
    check_emulation_fallback(state_directory, config, vmm_choice)
    host_checks.verify_host_requirements(vmm_choice.name)

    instance_id = state_directory.instance_id
    cgroup_name = state_directory.cgroup_name
    kill_orphan_jails(instance_id)
    ublk.remove_orphan_devices(instance_id)
    cgroups.remove_cgroup(cgroup_name)

    vmm: Vmm
    if vmm_choice.name == "qemu":
        vmm = QemuVmm(ensure_qemu(state_directory, config, progress, refresh=refresh), instance_id)
    else:
        binaries = release.find_binaries(config.vmm.firecracker, state_directory.bin_directory)
        if binaries is None:
            with progress(f"Downloading Firecracker {release.PINNED_RELEASE.version}"):
                binaries = release.download_release(
                    release.PINNED_RELEASE, state_directory.bin_directory
                )
        state_directory.jails_directory.mkdir(exist_ok=True)
        sync_directory(state_directory.path)  # `has_run_firecracker` must survive a power loss.
        if is_systemd_service and (delegated_cgroup := cgroups.prepare_delegated_cgroup()):
            cgroup_name = str(delegated_cgroup / "sandboxes")
        jails_directory = state_directory.jails_directory.resolve()
        vmm = FirecrackerVmm(FirecrackerJailer(binaries, jails_directory, cgroup_name, instance_id))

    front_end: BlockFrontEnd = fuse.serve_device
    if front_end_choice.name == "ublk":
        allows_fallback = config.disks.front_end == "auto"
        serve_device = ublk.serve_with_fuse_fallback if allows_fallback else ublk.serve_device
        front_end = partial(serve_device, instance_id)

    description = (
        f"sandboxes run on {vmm_choice.name} {vmm.hardware.version}, because {vmm_choice.reason}; "
        f"disks use {front_end_choice.name}, because {front_end_choice.reason}"
    )
    try:
        yield Backends(vmm, front_end, description)
    finally:
        cgroups.remove_cgroup(cgroup_name)
