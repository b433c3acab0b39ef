"""Checks of the node's requirements on its host, each with a remedy."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from agentenv.errors import HostError
from agentenv.images import debian

_PACKAGES_BY_PROGRAM = {
    "setpriv": "util-linux",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
}
_QEMU_PACKAGES_BY_PROGRAM = {"bwrap": "bubblewrap"}
REQUIRED_PACKAGES = (*_PACKAGES_BY_PROGRAM.values(), *_QEMU_PACKAGES_BY_PROGRAM.values())
_KERNEL_MODULES_BY_DEVICE = {"/dev/fuse": "fuse", "/dev/net/tun": "tun"}
_MIN_KERNEL_VERSION = (5, 15)


@frozen
class HostCheck:
    """The result of checking one requirement."""

    requirement: str
    is_satisfied: bool
    remedy: str
    """What the operator should do if the requirement is not satisfied."""


def _can_open_device(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError:
        return False
    return True


def _can_create_namespaces() -> bool:
    if not shutil.which("unshare"):
        return False
    argv = "unshare --mount --net --pid --fork true".split()
    return subprocess.run(argv, capture_output=True).returncode == 0


def _is_platform_supported() -> bool:
    kernel_version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return platform.machine() == "x86_64" and kernel_version >= _MIN_KERNEL_VERSION


def run_host_checks(vmm_name: str) -> Iterator[HostCheck]:
    """Yield a result for each requirement of a node that uses the VMM `vmm_name`."""
    yield HostCheck(
        "Linux 5.15 or later on x86-64",
        _is_platform_supported(),
        "use a host or VM with a supported kernel and architecture",
    )
    yield HostCheck("root", os.geteuid() == 0, "run agentenv with sudo")
    vmm_packages = _QEMU_PACKAGES_BY_PROGRAM if vmm_name == "qemu" else {}
    for program, package in (_PACKAGES_BY_PROGRAM | vmm_packages).items():
        yield HostCheck(program, bool(shutil.which(program)), f"apt-get install {package}")
    has_keyring = debian.KEYRING_PATH.exists()
    yield HostCheck("Debian's archive keys", has_keyring, "apt-get install debian-archive-keyring")
    for device, module in _KERNEL_MODULES_BY_DEVICE.items():
        remedy = f"modprobe {module}; in a container, pass the device through"
        yield HostCheck(device, _can_open_device(device), remedy)
    yield HostCheck(
        "namespaces", _can_create_namespaces(), "run as root; a container must be privileged"
    )


def verify_host_requirements(vmm_name: str) -> None:
    """Raise a `HostError` that lists every unsatisfied requirement, if there is any."""
    failure_lines = [
        f"  {check.requirement}: {check.remedy}"
        for check in run_host_checks(vmm_name)
        if not check.is_satisfied
    ]
    if failure_lines:
        raise HostError("this host does not meet these requirements:\n" + "\n".join(failure_lines))


def get_free_disk_bytes(path: Path) -> int:
    """Return the free space on the file system of `path`, or of its nearest existing ancestor."""
    existing_path = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    return shutil.disk_usage(existing_path).free
