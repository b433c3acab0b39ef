"""Process isolation that all VMM jails share: environment, UIDs, priority and orphan cleanup."""

import secrets
from contextlib import suppress
from pathlib import Path

from agentenv.linux import process

VMM_NICENESS = 5
"""The nice value of a VMM. Every guest depends on the node's event loop and disk threads, so the
node must have priority over busy guests."""
LOWER_PRIORITY_SCRIPT = (
    f"echo 500 > /proc/self/oom_score_adj; echo {VMM_NICENESS} 2>&- > /proc/self/autogroup"
)
"""Shell commands that precede a VMM. They make the OOM killer select a VMM before the node, and
apply `VMM_NICENESS` to the scheduler autogroup."""
_OWNER_VARIABLE = "VMM_OWNER"
_JAIL_WRAPPER_PROCESS_NAMES = {"sh", "bwrap", "setpriv", "unshare"}


def build_vmm_environment(owner_id: int) -> dict[str, str]:
    """Return the environment of a jail, which marks its processes as belonging to `owner_id`."""
    return {"PATH": "/usr/local/bin:/usr/bin:/bin", _OWNER_VARIABLE: f"{owner_id:016x}"}


def kill_orphan_jails(owner_id: int) -> None:
    """Kill the jail processes of `owner_id` that outlived their node.

    A jail can survive if the node is killed before the jail has set its parent-death signal.
    """
    owner_entry = f"{_OWNER_VARIABLE}={build_vmm_environment(owner_id)[_OWNER_VARIABLE]}".encode()
    for proc_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            process_name = (proc_directory / "comm").read_text(errors="replace").strip()
            if process_name in _JAIL_WRAPPER_PROCESS_NAMES:
                with process.open_kill_callback(int(proc_directory.name)) as kill:
                    if owner_entry in (proc_directory / "environ").read_bytes().split(b"\0"):
                        kill()


def generate_jail_uid() -> int:
    """Return a random UID from a range of 2**30 values that no account uses.

    Collisions are so unlikely that the nodes on one host need not coordinate.
    """
    return (1 << 30) + secrets.randbelow(1 << 30)
