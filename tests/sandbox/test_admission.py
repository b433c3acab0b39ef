"""Admission control on a node that is short of memory or disk space."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import RateLimitException, Sandbox

from tests.workloads import run_command
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def memory_cgroup():
    """Yield the path of a cgroup with a 640 MiB limit, and the file that counts its OOM kills."""
    cgroup_root = Path("/sys/fs/cgroup")
    cgroup_name = f"agentenv-test-{os.getpid()}"
    cgroups_by_controller = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split()
    )
    if "memory" in cgroups_by_controller:  # cgroup v1
        cgroup_path = cgroup_root / f"memory{cgroups_by_controller['memory']}" / cgroup_name
        limit_path = cgroup_path / "memory.limit_in_bytes"
        events_path = cgroup_path / "memory.oom_control"
    else:
        cgroup_path = cgroup_root / cgroup_name
        limit_path = cgroup_path / "memory.max"
        events_path = cgroup_path / "memory.events"
    cgroup_path.mkdir()
    limit_path.write_text(str(640 << 20))
    yield cgroup_path, events_path
    wait_until(lambda: not (cgroup_path / "cgroup.procs").read_text())
    cgroup_path.rmdir()


@pytest.mark.parametrize("resource", ["memory", "disk"])
def test_resource_shortage_rejects_create_with_retryable_error(start_node, resource):
    node = start_node(pool_ready=0, pool_spares=0, **{f"sandbox_reserved_{resource}_mb": 1 << 30})
    response = node.http.post("/v2/sandboxes", json={"templateID": "base"})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    with pytest.raises(RateLimitException, match=f"maximum number of concurrent .* of {resource}"):
        Sandbox.create()


def test_create_burst_is_rejected_before_oom_kill(memory_cgroup, start_node):
    def try_create_sandbox():
        response = node.http.post("/v2/sandboxes", json={"templateID": "base"})
        if response.status_code == 429:
            return None
        sandbox = Sandbox.connect(response.json()["sandboxID"])
        assert run_command(sandbox, "echo alive") == "alive"
        return sandbox

    cgroup_path, events_path = memory_cgroup
    command_prefix = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup_path)]
    node = start_node(command_prefix=command_prefix, pool_ready=0, pool_spares=0)
    sandboxes = []
    with ThreadPoolExecutor(20) as executor:
        for _ in range(3):  # All 60 sandboxes would use three times the cgroup's limit.
            sandboxes += filter(None, executor.map(lambda _: try_create_sandbox(), range(20)))
    assert 2 < len(sandboxes) < 20
    assert "oom_kill 0" in events_path.read_text().splitlines()
    for sandbox in sandboxes:
        assert run_command(sandbox, "echo alive") == "alive"
        sandbox.kill()
    wait_until(try_create_sandbox)
