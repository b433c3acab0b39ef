"""Finds Firecracker and its jailer, or downloads the official release."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

from attrs import frozen

from agentenv.atomic_files import write_atomically
from agentenv.errors import HostError

FirecrackerVersion = tuple[int, int, int]

MIN_VERSION = (1, 12)
_KNOWN_BUGS_BY_VERSION: dict[FirecrackerVersion, str] = {
    (1, 16, 0): "guest-to-host vsock connections can time out after a snapshot is loaded",
    (1, 16, 1): "vsock can hang when a paused VM is resumed",
}
_MAX_ARCHIVE_BYTES = 256 << 20


@frozen
class FirecrackerRelease:
    """A release archive, with the SHA-256 digest that its download must have."""

    url: str
    sha256: str
    version: str


PINNED_RELEASE = FirecrackerRelease(
    "https://github.com/firecracker-microvm/firecracker/releases/download"
    "/v1.15.1/firecracker-v1.15.1-x86_64.tgz",
    "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a",
    "1.15.1",
)


@frozen
class FirecrackerBinaries:
    """A Firecracker executable and the jailer of the same version."""

    firecracker_path: Path
    jailer_path: Path
    version: FirecrackerVersion


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _read_version(executable: Path) -> FirecrackerVersion:
    try:
        output = subprocess.run([executable, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise HostError(f"cannot run {executable}: {error.strerror}") from None
    if not (match := re.search(r" v(\d+)\.(\d+)\.(\d+)", output)):
        raise HostError(f"{executable} --version does not print a version")
    return int(match[1]), int(match[2]), int(match[3])


def _inspect_binaries(firecracker_path: Path) -> FirecrackerBinaries:
    jailer_path = firecracker_path.with_name(firecracker_path.name.replace("firecracker", "jailer"))
    version = _read_version(firecracker_path)
    description = f"{firecracker_path} is version {_format_version(version)}"
    if version < MIN_VERSION:
        raise HostError(f"{description}, which is older than {_format_version(MIN_VERSION)}")
    if known_bug := _KNOWN_BUGS_BY_VERSION.get(version):
        raise HostError(
            f"{description}, in which {known_bug}; "
            f"install {PINNED_RELEASE.version}, or 1.16.2 or later"
        )
    if jailer_path == firecracker_path or _read_version(jailer_path) != version:
        raise HostError(f"{description}, and needs a jailer of the same version in its directory")
    return FirecrackerBinaries(firecracker_path.resolve(), jailer_path, version)


def find_binaries(configured_path: str, download_directory: Path) -> FirecrackerBinaries | None:
    """Return the Firecracker at `configured_path`, in `download_directory` or on PATH, or None.

    Saved memory requires the version that saved it, so a downloaded Firecracker takes precedence
    over one that is installed later.

    Raises:
        HostError: The Firecracker cannot run, is unsupported, or has no matching jailer.
    """
    if configured_path:
        return _inspect_binaries(Path(configured_path).absolute())
    search_path = f"{download_directory}:{os.environ.get('PATH', '')}"
    executable = shutil.which("firecracker", path=search_path)
    return _inspect_binaries(Path(executable)) if executable else None


def download_release(release: FirecrackerRelease, download_directory: Path) -> FirecrackerBinaries:
    """Download and verify `release`, and extract its executables into `download_directory`.

    Raises:
        HostError: The download failed, or its digest differs from `release.sha256`.
    """
    try:
        with urllib.request.urlopen(release.url, timeout=60) as response:
            data = response.read(_MAX_ARCHIVE_BYTES)
    except (OSError, HTTPException) as error:
        raise HostError(
            f"cannot download {release.url}: {error}. Install Firecracker and its jailer, "
            'or set vmm.kind = "qemu"'
        ) from None
    digest = hashlib.sha256(data).hexdigest()
    if digest != release.sha256:
        raise HostError(f"{release.url} has the SHA-256 {digest}, expected {release.sha256}")
    download_directory.mkdir(exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members_by_name = {Path(member.name).name: member for member in archive}
        # Write `firecracker` last, because `find_binaries` treats it as a complete download.
        for name in "jailer", "firecracker":
            member_file = archive.extractfile(members_by_name[f"{name}-v{release.version}-x86_64"])
            assert member_file
            write_atomically(download_directory / name, member_file.read(), 0o755)
    return _inspect_binaries(download_directory / "firecracker")
