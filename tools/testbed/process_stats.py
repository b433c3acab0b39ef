"""Process trees, and CPU, memory and page cache usage on the host."""

import math
import mmap
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from agentenv.linux.libc import get_buffer_address, syscall
from agentenv.linux.process import get_cpu_seconds

_SYS_MINCORE = 27
_PAGE_BYTES = 4096
_VMM_PROCESS_NAMES = "qemu-system-x86", "firecracker"


def list_descendants(pid: int, excluded_children: Container[int] = ()) -> list[int]:
    """Return the descendants of `pid`, except `excluded_children` and their descendants."""
    descendant_pids = []
    for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child_pid in map(int, children_path.read_text().split()):
                if child_pid not in excluded_children:
                    descendant_pids += [child_pid, *list_descendants(child_pid)]
    return descendant_pids


def read_process_name(pid: int) -> str | None:
    """Return the command name of process `pid`, or None if it has exited."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
    return None


def list_vmm_pids(pid: int) -> list[int]:
    """Return the QEMU and Firecracker processes among the descendants of `pid`."""
    return [
        descendant_pid
        for descendant_pid in list_descendants(pid)
        if read_process_name(descendant_pid) in _VMM_PROCESS_NAMES
    ]


def read_cpu_ms(pid: int) -> float:
    """Return the CPU time that process `pid` has used, in milliseconds."""
    return 1000 * get_cpu_seconds(pid)


def read_steal_ticks() -> int:
    """Return the steal time in clock ticks: how long a hypervisor has descheduled this host."""
    return int(Path("/proc/stat").read_text().split(maxsplit=9)[8])


def measure_page_cache_mb(path: Path) -> float:
    """Return how many MiB of the file `path` are in the host's page cache."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        residency_flags = bytearray(math.ceil(len(data) / _PAGE_BYTES))
        syscall(_SYS_MINCORE, get_buffer_address(data), len(data), residency_flags)
    resident_page_count = len(residency_flags) - residency_flags.count(0)
    return resident_page_count * _PAGE_BYTES / (1 << 20)


def read_memory_mb(path: str, *fields: str) -> float:
    """Return the sum of `fields` in MiB, from a file in the format of /proc/meminfo."""
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in fields) / 1024
