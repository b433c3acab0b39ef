"""Detects leaked processes, descriptors, mounts, files and kernel objects from outside a node."""

import os
import re
import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentenv.linux import cgroups
from agentenv.state_directory import StateDirectory
from agentenv.storage.block import ublk
from agentenv.storage.formats import checksums
from tools.testbed import process_stats
from tools.testbed.harness import NodeProcess, wait_until
from tools.testbed.process_stats import list_descendants, read_process_name

CACHED_RESOURCE_TYPES = ("files",)
"""The keys of `collect_resources` to ignore for a node that keeps its caches between tests."""

# Connection states in /proc/net/tcp.
_TCP_ESTABLISHED = "01"
_TCP_CLOSE_WAIT = "08"
_TCP_LISTEN = "0A"


def list_vmm_pids(node: NodeProcess) -> list[int]:
    """Return the PIDs of the VMMs that `node` runs."""
    return process_stats.list_vmm_pids(node.process.pid)


def is_process_running(pid: int) -> bool:
    """Return whether process `pid` exists and is not a zombie."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_for_processes_to_exit(pids: Sequence[int]) -> None:
    """Wait until none of `pids` is running, or raise `TimeoutError`."""
    wait_until(lambda: not any(map(is_process_running, pids)))


def _iterate_descriptor_targets(pid: int) -> Iterator[str]:
    """Yield the target of each descriptor of `pid`, without inode and ublk device numbers.

    Connections that clients or the registry connection pool keep open are excluded.
    """
    lines = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
    sockets = [(row[1], row[3], row[9]) for row in map(str.split, lines)]
    listening_addresses = {address for address, state, _ in sockets if state == _TCP_LISTEN}
    excluded_targets = {
        f"socket:[{inode}]"
        for address, state, inode in sockets
        if state == _TCP_ESTABLISHED
        or (state == _TCP_CLOSE_WAIT and address not in listening_addresses)
    }
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            target = os.readlink(link)
            if target not in excluded_targets:
                yield re.sub(r":\[\d+\]|(?<=ublkc)\d+", "", target)


class ProcessLeakTracker:
    """Tracks the child processes and descriptors that this process creates after construction.

    Existing ones are ignored, because they change independently: an SDK closes idle connections,
    and a node that an earlier test started fills its pools.
    """

    def __init__(self) -> None:
        self._baseline_pids = list_descendants(os.getpid())
        self._baseline_descriptors = self._list_open_descriptors()

    @staticmethod
    def _list_open_descriptors() -> set[tuple[str, str]]:
        links = list(Path("/proc/self/fd").iterdir())
        return {(link.name, os.path.realpath(link)) for link in links if link.exists()}

    def list_new_pids(self) -> list[int]:
        """Return the PIDs of the new child processes and their descendants."""
        return list_descendants(os.getpid(), excluded_children=self._baseline_pids)

    def count_new_descriptors(self) -> Counter[str]:
        """Count the new descriptors by target."""
        return Counter(
            target for _, target in self._list_open_descriptors() - self._baseline_descriptors
        )


def count_kernel_objects(state_directory: StateDirectory) -> Counter[str]:
    """Count the "ublk" devices and "cgroup" directories of the node of `state_directory`."""
    parent_cgroup = cgroups.CGROUP_ROOT / state_directory.cgroup_name
    object_counts = Counter("ublk" for _ in ublk.iterate_device_ids(state_directory.instance_id))
    object_counts.update("cgroup" for _ in parent_cgroup.glob("*/"))
    return object_counts


def collect_resources(node: NodeProcess) -> dict[str, object]:
    """Return a comparable summary of the host resources that `node` holds, by resource type."""
    pid = node.process.pid
    layer_paths = list(node.state_directory.layers_directory.iterdir())
    # A layer is opened on its first read, so one descriptor per layer file is not a leak.
    allowed_descriptors = Counter(str(path.resolve()) for path in layer_paths)
    return {
        "processes": Counter(map(read_process_name, list_descendants(pid))),
        "descriptors": Counter(_iterate_descriptor_targets(pid)) - allowed_descriptors,
        "kernel objects": count_kernel_objects(node.state_directory),
        "mounts": sorted(
            line.split()[1] for line in Path(f"/proc/{pid}/mounts").read_text().splitlines()
        ),
        "files": sorted({path.name.removesuffix(checksums.FILE_SUFFIX) for path in layer_paths}),
    }


def assert_resources_released(
    node: NodeProcess, baseline: dict[str, object], ignored_resources: Container[str] = ()
) -> None:
    """Assert that `collect_resources(node)` equals `baseline` within 30 s.

    The resource types in `ignored_resources` are not compared.
    """

    def find_differences() -> dict[str, object]:
        return {
            resource_type: (baseline[resource_type], value)
            for resource_type, value in collect_resources(node).items()
            if value != baseline[resource_type] and resource_type not in ignored_resources
        }

    deadline = time.monotonic() + 30
    while find_differences() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not find_differences(), find_differences()
