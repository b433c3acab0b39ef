"""Extracts Debian's QEMU, for hosts on which QEMU is missing or too old."""

import shutil
import subprocess
from pathlib import Path

import trio

from agentenv.atomic_files import sync_directory
from agentenv.images import debian
from agentenv.images.host_commands import ProgressCallback

QEMU_PACKAGES = "qemu-system-x86 util-linux"
_REQUIRED_PATH_GLOBS = """
    bin/qemu-system-x86_64 bin/setpriv lib/x86_64-linux-gnu/*.so* lib64 share/qemu share/seabios
"""


def extract_qemu(usr_directory: Path, mirror: str, report_progress: ProgressCallback) -> None:
    """Create or replace `usr_directory`, a /usr tree with QEMU, `setpriv` and their libraries.

    No package is installed on the host. After an interruption, `usr_directory` is complete or
    absent.
    """
    staging_directory = usr_directory.with_name(f"{usr_directory.name}.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        root_directory = staging_directory / "root"
        trio.run(debian.extract_packages, root_directory, QEMU_PACKAGES, mirror, report_progress)
        _move_required_files(root_directory / "usr", staging_directory / "usr")
        subprocess.run(["sync", "--file-system", staging_directory], check=True)
        if usr_directory.exists():
            usr_directory.rename(staging_directory / "previous")
        (staging_directory / "usr").rename(usr_directory)
        sync_directory(usr_directory.parent)
    finally:
        shutil.rmtree(staging_directory)


def _move_required_files(source: Path, target: Path) -> None:
    """Move the paths that match `_REQUIRED_PATH_GLOBS` from `source` to `target`."""
    for path in [path for pattern in _REQUIRED_PATH_GLOBS.split() for path in source.glob(pattern)]:
        relative_path = path.relative_to(source)
        (target / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target / relative_path)
        # QEMU runs unprivileged, and needs access regardless of the node's umask.
        for parent in relative_path.parents:
            (target / parent).chmod(0o755)
