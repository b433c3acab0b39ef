"""Creating and killing sandboxes, timeouts, and unresponsive guests."""

import os
import random
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    ServiceBusyException,
    TimeoutException,
)

from tests.workloads import run_command
from tools.testbed import leaks
from tools.testbed.harness import wait_until


@pytest.mark.portable
def test_kill_ends_sandbox_and_its_commands(sandbox):
    handle = sandbox.commands.run("sleep 100", background=True)
    assert sandbox.is_running()
    assert [sandbox.kill(), sandbox.kill(), sandbox.is_running()] == [True, False, False]
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        handle.wait()
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


def test_timeout_kills_or_pauses_sandbox(node):
    expiring_sandbox, extended_sandbox = Sandbox.create(timeout=1), Sandbox.create(timeout=1)
    extended_sandbox.set_timeout(60)
    pausing_sandbox = Sandbox.create(lifecycle={"on_timeout": "pause"})
    pausing_sandbox.files.write("unsynced", "kept")
    pausing_sandbox.set_timeout(0)
    wait_until(lambda: not expiring_sandbox.is_running() and not pausing_sandbox.is_running(), 5)
    with pytest.raises(SandboxNotFoundException):
        expiring_sandbox.get_info()
    assert pausing_sandbox.connect().files.read("unsynced") == "kept"
    assert extended_sandbox.is_running()


def test_connect_extends_deadline_and_never_shortens_it(sandbox):
    initial_end_at = sandbox.get_info().end_at
    assert sandbox.connect(timeout=10).get_info().end_at == initial_end_at
    assert sandbox.connect(timeout=1000).get_info().end_at > initial_end_at


def test_creates_beyond_pool_size_have_distinct_random_state(node):
    with ThreadPoolExecutor(6) as executor:
        sandboxes = list(executor.map(lambda _: Sandbox.create(), range(6)))
    assert len({sandbox.files.read("/proc/sys/kernel/random/uuid") for sandbox in sandboxes}) == 6


def test_guest_panic_affects_only_its_sandbox(node, sandbox):
    failing_sandbox = Sandbox.create()
    with pytest.raises(TimeoutException):
        failing_sandbox.commands.run("echo c > /proc/sysrq-trigger", user="root")
    wait_until(lambda: "Kernel panic" in node.log_path.read_text())
    wait_until(lambda: len(node.http.get("/v2/sandboxes?state=running").json()) == 1)
    response = node.http.get(f"/sandboxes/{failing_sandbox.sandbox_id}")
    assert "its guest's kernel panicked" in response.text
    assert run_command(sandbox, "echo alive") == "alive"


@pytest.mark.slow
def test_killed_pooled_vmms_are_replaced(node):
    node.wait_for_pools()
    vmm_pids = leaks.list_vmm_pids(node)
    for pid in vmm_pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(vmm_pids) & set(leaks.list_vmm_pids(node)))
    wait_until(lambda: len(leaks.list_vmm_pids(node)) == len(vmm_pids))
    assert run_command(Sandbox.create(), "echo alive") == "alive"


@pytest.mark.slow
def test_concurrent_and_cancelled_operations_cause_no_error_or_leak(node):
    def run_client(seed):
        rng = random.Random(seed)
        for _ in range(120):
            sandbox_ids = [info["sandboxID"] for info in node.http.get("/v2/sandboxes").json()]
            operation_name = rng.choice(
                ["pause", "connect", "connect", "fork", "snapshots", "kill"]
            )
            timeout = httpx.Timeout(60, read=rng.choice([0.003, 0.02, 60, 60]))
            method = "POST"
            body = None
            if len(sandbox_ids) <= 1:
                path = "/v2/sandboxes"
                body = {"templateID": "base"}
            elif operation_name == "kill":
                method = "DELETE"
                path = f"/sandboxes/{rng.choice(sandbox_ids)}"
            else:
                path = f"/sandboxes/{rng.choice(sandbox_ids)}/{operation_name}"
            with suppress(httpx.ReadTimeout):
                response = node.http.request(method, path, json=body, timeout=timeout)
                assert response.status_code in (200, 201, 204, 404, 409), response.text
                assert '"error"' not in response.text

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_client, range(4)))
    for info in node.http.get("/v2/sandboxes").json():
        assert Sandbox.connect(info["sandboxID"]).files.read("/etc/hostname")


@pytest.mark.slow
def test_repeated_create_run_kill_succeeds(node, select_size):
    def run_lifecycle(index):
        with Sandbox.create() as sandbox:
            assert run_command(sandbox, f"echo {index}") == str(index)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(run_lifecycle, range(select_size(60, 500))))


def freeze_guest_agent(sandbox, duration_seconds):
    """Make the guest agent unresponsive for `duration_seconds`, by freezing its cgroup."""
    script = f"""
        sleep 0.3; cd /sys/fs/cgroup; mkdir frozen; echo 1 > frozen/cgroup.procs
        echo 1 > frozen/cgroup.freeze; sleep {duration_seconds}; echo 1 > cgroup.procs
        for _ in {{1..100}}; do kill -CHLD 1; sleep 0.01; done  # Simulate exiting commands.
    """
    sandbox.commands.run(script, user="root", background=True)
    wait_until(lambda: not is_guest_responsive(sandbox))


def is_guest_responsive(sandbox):
    try:
        return sandbox.commands.list(request_timeout=1) is not None
    except TimeoutException:
        return False


@pytest.mark.slow
def test_timeout_extension_queued_before_deadline_applies(sandbox):
    freeze_guest_agent(sandbox, 6)
    sandbox.set_timeout(2)
    with ThreadPoolExecutor() as executor:
        snapshot_future = executor.submit(sandbox.create_snapshot)  # Blocks the queue for 4 s.
        time.sleep(0.5)
        sandbox.set_timeout(300)
        snapshot_future.result()
    assert run_command(sandbox, "echo alive") == "alive"


@pytest.mark.slow
def test_launches_of_unresponsive_guest_do_not_block_other_launches(node, sandbox):
    other_sandbox = Sandbox.create()
    other_sandbox.pause()
    freeze_guest_agent(sandbox, 1000)
    with ThreadPoolExecutor() as executor:
        fork_future = executor.submit(sandbox.fork, count=2 * os.cpu_count(), request_timeout=11)
        time.sleep(5)
        assert run_command(other_sandbox.connect(), "echo alive") == "alive"
        assert not fork_future.done()


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_unresponsive_guest_is_captured_unless_healthy_guest_is_required(sandbox, backend_settings):
    run_command(sandbox, "echo kept > file; sync")
    command = sandbox.commands.run("sleep 5; echo complete", background=True)
    freeze_guest_agent(sandbox, 15)
    with pytest.raises(ServiceBusyException, match="did not respond"):
        sandbox.pause(strict=True)
    snapshot_id = sandbox.create_snapshot().snapshot_id
    for target_sandbox in sandbox, Sandbox.create(snapshot_id):
        assert run_command(target_sandbox, "cat file") == "kept"
    if backend_settings["vmm_kind"] == "qemu":
        assert command.wait().stdout == "complete\n"
    else:
        with pytest.raises(SandboxException, match="captured while it was unresponsive"):
            command.wait()


def test_kill_succeeds_when_node_has_no_free_descriptors(node, sandbox):
    node.wait_for_pools()
    original_limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (3, original_limits[1]))
    try:
        assert node.http.delete(f"/sandboxes/{sandbox.sandbox_id}").status_code == 204
        wait_until(
            lambda: (
                leaks.collect_resources(node)["processes"] == node.baseline_resources["processes"]
            )
        )
    finally:
        resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, original_limits)


@pytest.mark.slow
def test_burst_of_100_creates_succeeds(node):
    with ThreadPoolExecutor(100) as executor:
        sandbox_ids = {
            sandbox.sandbox_id for sandbox in executor.map(lambda _: Sandbox.create(), range(100))
        }
    assert len(sandbox_ids) == 100


@pytest.mark.slow
def test_concurrent_sandboxes_of_two_snapshots_see_only_their_own_data(node):
    def create_sandboxes_and_overwrite_data(snapshot_id):
        for _ in range(8):
            with Sandbox.create(snapshot_id) as sandbox:
                assert run_command(sandbox, digest_command) == digests_by_snapshot_id[snapshot_id]
                run_command(
                    sandbox, "dd if=/dev/urandom of=a bs=1M count=1 oflag=direct; echo > /dev/shm/a"
                )

    digest_command = "dd if=a iflag=direct bs=1M status=none | md5sum - /dev/shm/a"
    digests_by_snapshot_id = {}
    for _ in range(2):
        source_sandbox = Sandbox.create()
        run_command(source_sandbox, "head -c 1M /dev/urandom | tee a > /dev/shm/a; sync")
        digest = run_command(source_sandbox, digest_command)
        digests_by_snapshot_id[source_sandbox.create_snapshot().snapshot_id] = digest
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(create_sandboxes_and_overwrite_data, digests_by_snapshot_id))
