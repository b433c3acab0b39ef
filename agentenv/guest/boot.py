"""System initialization on the tools drive.

Nothing here accesses the sandbox's disk, so memory saved after this stage works with any image.
"""

import fcntl
import os
import resource
import signal
import struct

from agentenv.guest.libc import check_result, libc

HOSTNAME = "e2b.local"
MS_NOSUID = 2
MS_NODEV = 4
_CLONE_NEWNS = 0x20000
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_SEED_HEADER = struct.pack("ii", 256, 32)  # `rand_pool_info`: entropy in bits, seed size in bytes.


def mount_file_system(
    source: str, target: str, fs_type: str, flags: int, options: str = ""
) -> None:
    """Create the directory `target` if it is missing, and call mount(2)."""
    os.makedirs(target, exist_ok=True)
    check_result(
        libc.mount(
            os.fsencode(source), os.fsencode(target), fs_type.encode(), flags, options.encode()
        )
    )


def mount_pseudo_file_systems() -> None:
    """Mount /proc, /sys and the cgroup v2 hierarchy under the current root."""
    mount_file_system("proc", "/proc", "proc", MS_NOSUID | MS_NODEV)
    mount_file_system("sysfs", "/sys", "sysfs", MS_NOSUID | MS_NODEV)
    mount_file_system("cgroup2", "/sys/fs/cgroup", "cgroup2", MS_NOSUID | MS_NODEV, "favordynmods")


def initialize_system() -> None:
    """Set up mounts, /dev, the hostname and resource limits, and raise PID 1's priority."""
    check_result(libc.unshare(_CLONE_NEWNS))
    mount_pseudo_file_systems()
    for link_name, suffix in ("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2"):
        os.symlink(f"/proc/self/fd{suffix}", f"/dev/{link_name}")
    os.chmod("/dev/fuse", 0o666)
    check_result(libc.sethostname(HOSTNAME.encode(), len(HOSTNAME)))
    for limit_name, value in ("instances", 1024), ("watches", 65536):
        with open(f"/proc/sys/fs/inotify/max_user_{limit_name}", "w") as sysctl_file:
            sysctl_file.write(str(value))
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 1 << 20))
    # Remove Python's handler: the kernel delivers to PID 1 only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.nice(-20)


class EntropyPool:
    """The input pool of the kernel's random number generator."""

    def __init__(self) -> None:
        self._fd = os.open("/dev/urandom", os.O_WRONLY)

    def reseed(self, seed: bytes) -> None:
        """Add the 32 bytes of `seed` to the pool, and reseed the generator immediately."""
        fcntl.ioctl(self._fd, _RNDADDENTROPY, _SEED_HEADER + seed)
        fcntl.ioctl(self._fd, _RNDRESEEDCRNG)
