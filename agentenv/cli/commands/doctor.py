"""The `doctor` command, which checks whether this host can run a node."""

import sys

import click

from agentenv.cli.commands.platform_check import require_node_platform
from agentenv.errors import AgentEnvError
from agentenv.state_directory import StateDirectory
lazy from agentenv import host_checks
lazy from agentenv.backends import check_emulation_fallback, choose_front_end, choose_vmm
lazy from agentenv.config import Config
lazy from agentenv.host_checks import HostCheck
lazy from agentenv.vmm.firecracker import release
lazy from agentenv.vmm.qemu.installation import find_installation

_GIB = 1 << 30
_MIN_FREE_DISK_BYTES = 4 * _GIB


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _describe_vmm(vmm_name: str, state_directory: StateDirectory, config: Config) -> str:
    if vmm_name == "qemu":
        if qemu := find_installation(state_directory.qemu_directory):
            version = _format_version(qemu.version)
            return f"QEMU {version} ({qemu.usr_directory}) with an emulated CPU"
        return "Debian's QEMU, which `agentenv setup` will download, with an emulated CPU"
    if binaries := release.find_binaries(config.vmm.firecracker, state_directory.bin_directory):
        version = _format_version(binaries.version)
        return f"Firecracker {version} ({binaries.firecracker_path}) under its jailer"
    return f"Firecracker {release.PINNED_RELEASE.version}, which `agentenv setup` will download"


def _check_free_space(state_directory: StateDirectory) -> HostCheck:
    free_bytes = host_checks.get_free_disk_bytes(state_directory.path)
    return HostCheck(
        f"{free_bytes // _GIB} GiB free for {state_directory.path}",
        is_satisfied=free_bytes >= _MIN_FREE_DISK_BYTES,
        remedy=f"free at least {_MIN_FREE_DISK_BYTES // _GIB} GiB, or set AGENTENV_HOME",
    )


def _print_check(check: HostCheck) -> None:
    if check.is_satisfied:
        click.echo(f"{click.style('ok     ', fg='green')} {check.requirement}")
    else:
        click.echo(f"{click.style('MISSING', fg='red')} {check.requirement}: {check.remedy}")


@click.command("doctor")
def diagnose_host() -> None:
    """Check the host's requirements, and show how to fix them."""
    require_node_platform()
    state_directory = StateDirectory.from_environment()
    try:
        config = state_directory.load_config()
        vmm, front_end = choose_vmm(config), choose_front_end(config)
        check_emulation_fallback(state_directory, config, vmm)
        config_check = HostCheck("settings", is_satisfied=True, remedy="")
    except AgentEnvError as error:
        config_check = HostCheck("settings", is_satisfied=False, remedy=str(error))
        config = Config()
        vmm, front_end = choose_vmm(config), choose_front_end(config)
    checks = [
        *host_checks.run_host_checks(vmm.name),
        _check_free_space(state_directory),
        config_check,
    ]
    for check in checks:
        _print_check(check)
    if not all(check.is_satisfied for check in checks):
        sys.exit(1)
    click.echo(f"\nVMM:    {_describe_vmm(vmm.name, state_directory, config)}, as {vmm.reason}")
    click.echo(f"Disks:  overlaybd layers through {front_end.name}, as {front_end.reason}")
    url = state_directory.read_running_node_url()
    click.echo(f"Node:   serving at {url}" if url else "Node:   not running; run `agentenv serve`")
