"""Finds a QEMU that emulates x86-64 correctly: the host's, or the one that setup extracted."""

import re
import subprocess
from pathlib import Path

from attrs import frozen

from agentenv.errors import HostError

EXECUTABLE_NAME = "qemu-system-x86_64"
MIN_VERSION = (10, 0)
"""The oldest release that is tested. Before 8.0, `cmpxchg16b` can copy an earlier operand into
EFLAGS, and before 8.1 a vCPU can execute code that another has replaced. Both panic guests."""

_HOST_USR_DIRECTORY = Path("/usr")


@frozen
class QemuInstallation:
    """The location and version of one QEMU."""

    usr_directory: Path
    """The tree with QEMU, its firmware, its libraries and `setpriv`. The jail mounts it at /usr."""
    executable_path: Path
    """The path of QEMU inside the jail."""
    version: tuple[int, int]

    @property
    def unconfined_command(self) -> list[str]:
        """The command that runs this QEMU outside the jail."""
        return _build_command(self.usr_directory, self.executable_path)


def build_loader_command(usr_directory: Path, relative_path: str | Path) -> list[str]:
    """Return the command that runs a program of an extracted tree with that tree's libraries."""
    library_directory = usr_directory / "lib/x86_64-linux-gnu"
    loader_path = library_directory / "ld-linux-x86-64.so.2"
    executable_path = usr_directory / relative_path
    return [str(loader_path), "--library-path", str(library_directory), str(executable_path)]


def _build_command(usr_directory: Path, executable_path: Path) -> list[str]:
    if usr_directory == _HOST_USR_DIRECTORY:
        return [str(executable_path)]
    return [
        *build_loader_command(usr_directory, executable_path.relative_to(_HOST_USR_DIRECTORY)),
        *("-L", str(usr_directory / "share/qemu"), "-L", str(usr_directory / "share/seabios")),
    ]


def inspect_installation(usr_directory: Path) -> QemuInstallation | None:
    """Return the QEMU under `usr_directory`, of any version, or None if there is none.

    Raises:
        HostError: The executable exists but does not print its version.
    """
    for relative_path in f"local/bin/{EXECUTABLE_NAME}", f"bin/{EXECUTABLE_NAME}":
        if (usr_directory / relative_path).exists():
            executable_path = _HOST_USR_DIRECTORY / relative_path
            command = [*_build_command(usr_directory, executable_path), "-version"]
            result = subprocess.run(command, capture_output=True, text=True)
            if not (match := re.search(r"version (\d+)\.(\d+)", result.stdout)):
                raise HostError(
                    f"{usr_directory / relative_path} -version failed: {result.stderr.strip()}"
                )
            return QemuInstallation(usr_directory, executable_path, (int(match[1]), int(match[2])))
    return None


def find_installation(extracted_directory: Path) -> QemuInstallation | None:
    """Return the first QEMU of at least `MIN_VERSION`, or None.

    The host's is preferred to `extracted_directory`, because the package manager updates it.
    """
    for usr_directory in _HOST_USR_DIRECTORY, extracted_directory:
        installation = inspect_installation(usr_directory)
        if installation and installation.version >= MIN_VERSION:
            return installation
    return None
