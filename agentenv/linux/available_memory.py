"""The memory that this process and its children can still allocate before an OOM kill."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from agentenv.linux.cgroups import CGROUP_ROOT
from agentenv.linux.files import read_file_bytes

_UNLIMITED_BYTES = 1 << 60


class _MemoryController(NamedTuple):
    """The paths and names that differ between cgroup v1 and cgroup v2."""

    root: Path
    limit_file: str
    usage_file: str
    statistic_prefix: str


_CGROUP_V1 = _MemoryController(
    CGROUP_ROOT / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
)
_CGROUP_V2 = _MemoryController(CGROUP_ROOT, "memory.max", "memory.current", "")


def _parse_int_field(text: str, name: str) -> int:
    return int(text[text.index(name) + len(name) :].split(None, 1)[0])


@cache
def _list_limited_cgroups() -> list[tuple[Path, _MemoryController]]:
    """Return those of this process's cgroup and ancestors that had a limit at the first call."""
    limited_cgroups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller_names, cgroup_path = line.split(":", 2)
        if controller_names not in ("memory", ""):
            continue
        controller = _CGROUP_V1 if controller_names == "memory" else _CGROUP_V2
        for path in Path(cgroup_path), *Path(cgroup_path).parents:
            with suppress(OSError, ValueError):
                directory = controller.root / path.relative_to("/")
                if int((directory / controller.limit_file).read_text()) < _UNLIMITED_BYTES:
                    limited_cgroups.append((directory, controller))
    return limited_cgroups


def _iterate_available_bytes() -> Iterator[int]:
    yield _parse_int_field(read_file_bytes("/proc/meminfo").decode(), "MemAvailable:") << 10
    for directory, controller in _list_limited_cgroups():
        with suppress(OSError, ValueError):
            statistics = (directory / "memory.stat").read_text()
            page_cache_bytes = sum(
                _parse_int_field(statistics, f"\n{controller.statistic_prefix}{name} ")
                for name in ("active_file", "inactive_file")
            )
            limit_bytes = int((directory / controller.limit_file).read_text())
            usage_bytes = int((directory / controller.usage_file).read_text())
            yield limit_bytes - usage_bytes + page_cache_bytes


def get_available_bytes() -> int:
    """Return the minimum over the host and every cgroup limit. Page cache counts as available."""
    return min(_iterate_available_bytes())
