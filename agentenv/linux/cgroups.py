"""A node's subtree of the unified cgroup hierarchy."""

import errno
import os
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
REQUIRED_CONTROLLERS = {"cpu", "memory", "pids"}


def get_unusable_reason() -> str | None:
    """Return why this host's cgroups cannot limit VMs, or None if they can."""
    with suppress(FileNotFoundError):
        if set((CGROUP_ROOT / "cgroup.controllers").read_text().split()) >= REQUIRED_CONTROLLERS:
            return None
    controller_names = ", ".join(sorted(REQUIRED_CONTROLLERS))
    return f"{CGROUP_ROOT} is not cgroup v2 with the controllers {controller_names}"


def prepare_delegated_cgroup() -> Path | None:
    """Return the cgroup that systemd delegated to this service, relative to `CGROUP_ROOT`.

    Its processes are moved to a leaf cgroup, because a cgroup that contains processes cannot enable
    controllers for its children. Returns None if no cgroup was delegated.
    """
    relative_path = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
    directory = CGROUP_ROOT / relative_path
    try:
        os.getxattr(directory, "trusted.delegate")
    except OSError:
        return None
    leaf_directory = directory / "node"
    leaf_directory.mkdir(exist_ok=True)
    for pid in (directory / "cgroup.procs").read_text().split():
        with suppress(ProcessLookupError):
            (leaf_directory / "cgroup.procs").write_text(pid)
    return relative_path


def remove_cgroup(relative_path: str) -> None:
    """Remove a cgroup and its direct children, except those that still contain processes."""
    for path in [*(CGROUP_ROOT / relative_path).glob("*/"), CGROUP_ROOT / relative_path]:
        try:
            path.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EBUSY):
                raise
