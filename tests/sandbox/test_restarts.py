"""The state of sandboxes after a graceful restart or a crash of the node."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from e2b import Sandbox, SandboxException

from agentenv.vmm.isolation import build_vmm_environment
from tests.workloads import is_command_successful, run_command, run_in_repl, start_repl
from tools.testbed import harness, leaks

pytestmark = pytest.mark.slow


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_restart_resumes_running_sandboxes_and_keeps_paused_ones(internet, start_node):
    node = start_node(sandbox_max_running=2)
    paused_sandbox = Sandbox.create()
    running_sandbox = Sandbox.create(timeout=1000, allow_internet_access=False)
    for sandbox in paused_sandbox, running_sandbox:
        start_repl(sandbox)
        run_in_repl(sandbox, f"value = '{sandbox.sandbox_id}'")
    snapshot_id = paused_sandbox.create_snapshot().snapshot_id
    paused_sandbox.pause()
    info_before = running_sandbox.get_info()
    command = running_sandbox.commands.run("cat; echo done", background=True, stdin=True, timeout=0)
    node.restart()

    with pytest.raises(SandboxException, match="the node is restarting"):
        command.wait()
    # The old token is still valid, and no connect is needed.
    assert run_in_repl(running_sandbox, "result = value") == running_sandbox.sandbox_id
    running_sandbox.commands.close_stdin(command.pid)
    assert running_sandbox.commands.connect(command.pid).wait().stdout == "done\n"
    assert not is_command_successful(running_sandbox, "getent hosts web.test")
    info_after = running_sandbox.get_info()
    assert (info_after.state, info_after.started_at) == ("running", info_before.started_at)
    assert 0 < (info_after.end_at - info_before.end_at).total_seconds() < 200
    assert paused_sandbox.get_info().state == "paused"
    assert run_in_repl(paused_sandbox.connect(), "result = value") == paused_sandbox.sandbox_id
    paused_sandbox.kill()
    assert run_in_repl(Sandbox.create(snapshot_id), "result = value") == paused_sandbox.sandbox_id


def test_retrying_clients_lose_no_writes_across_restarts(start_node):
    def run_client(client_index):
        sandbox = Sandbox.create()
        write_count = 0
        token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        headers["Content-Type"] = "application/octet-stream"
        with httpx.Client(base_url=node.http.base_url, headers=headers, timeout=60) as envd_client:
            start_barrier.wait()
            while not stop_event.is_set():
                url = f"/files?path=/dev/shm/{write_count}"
                try:
                    status_code = envd_client.post(url, content=b"x").status_code
                except httpx.TransportError:
                    status_code = 503
                assert status_code in (200, 503)
                write_count += status_code == 200
                time.sleep(0.02 * client_index)
        assert int(run_command(sandbox, "ls /dev/shm | wc -l")) >= write_count > 0

    node = start_node()
    start_barrier = threading.Barrier(4)
    stop_event = threading.Event()
    with ThreadPoolExecutor() as executor:
        client_results = executor.map(run_client, range(3))
        try:
            start_barrier.wait(60)
            for _ in range(2):
                time.sleep(0.3)
                node.restart()
            time.sleep(0.5)
        finally:
            stop_event.set()
        list(client_results)


def test_crash_keeps_acknowledged_operations_and_flushed_writes(start_node):
    node = start_node()
    paused_sandbox, running_sandbox, killed_sandbox = (Sandbox.create() for _ in range(3))
    start_repl(paused_sandbox)
    run_in_repl(paused_sandbox, "value = 42")
    run_command(running_sandbox, "echo before > a")
    (child,) = running_sandbox.fork()
    digest = run_command(running_sandbox, "head -c 5M /dev/urandom > b; sync; cat a b | md5sum")
    run_command(child, "echo child >> a; sync")
    snapshot_id = paused_sandbox.create_snapshot().snapshot_id
    killed_sandbox.kill()
    paused_sandbox.pause()
    run_command(child, "dd if=/dev/zero of=unflushed bs=1M count=30 oflag=direct")
    (grandchild,) = child.fork()
    node.restart(signal.SIGKILL)

    assert len(node.http.get("/v2/sandboxes?state=paused").json()) == 4
    for sandbox in paused_sandbox.connect(), Sandbox.create(snapshot_id):
        assert run_in_repl(sandbox, "result = value") == "42"
    assert (
        node.http.get(f"/sandboxes/{running_sandbox.sandbox_id}").json()["pauseMode"]
        == "filesystem"
    )
    assert run_command(running_sandbox.connect(), "cat a b | md5sum") == digest
    for descendant in child, grandchild:
        assert descendant.connect().files.read("a") == "before\nchild\n"


def test_crash_keeps_unsynced_writes_if_sync_before_capture_failed(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    sandbox = Sandbox.create()
    # Without the tools drive, PID 1 cannot start the process that syncs a large write.
    run_command(sandbox, "sudo umount /dev/.agentenv; yes | head -c 20M > large")
    (child,) = sandbox.fork()
    node.restart(signal.SIGKILL)
    for member in sandbox, child:
        assert run_command(member.connect(), "grep -c y large") == str(10 << 20)


def test_crash_keeps_network_policy_and_corrupt_journal_affects_one_sandbox(internet, start_node):
    node = start_node()
    corrupt_sandbox = Sandbox.create()
    run_command(corrupt_sandbox, "echo > a; sync")
    (journal_path,) = node.state_directory.layers_directory.glob("*.journal")
    offline_sandbox = Sandbox.create(allow_internet_access=False)
    online_sandbox = Sandbox.create()
    node.stop(signal.SIGKILL)
    journal_path.write_bytes(journal_path.read_bytes().replace(b"changes", b"chances"))
    node.start()
    with pytest.raises(SandboxException, match="disk journal is corrupt"):
        corrupt_sandbox.connect()
    assert not is_command_successful(offline_sandbox.connect(), "getent hosts web.test")
    assert is_command_successful(online_sandbox.connect(), "getent hosts web.test")


def test_vmms_exit_with_node_and_orphaned_jail_is_killed_at_next_start(start_node):
    node = start_node()
    with ExitStack() as exit_stack:
        orphaned_process, foreign_process = (
            exit_stack.enter_context(
                subprocess.Popen(
                    ["sh"], stdin=subprocess.PIPE, env=build_vmm_environment(instance_id)
                )
            )
            for instance_id in (
                node.state_directory.instance_id,
                node.state_directory.instance_id ^ 1,
            )
        )
        node.stop(signal.SIGKILL)
        leaks.wait_for_processes_to_exit(node.descendant_pids)
        node.start()
        assert (orphaned_process.wait(10), foreign_process.poll()) == (-signal.SIGKILL, None)


def test_short_soak_test_passes():
    arguments = "--operations 40 --stops 1 --kills 2 --cuts 2".split()
    command = [sys.executable, "-m", "tools.soak_test", *arguments]
    result = subprocess.run(command, cwd=harness.REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "with no mismatch" in result.stdout


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_crash_keeps_unsynced_writes_from_before_pause_snapshot_or_fork(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    sandbox = Sandbox.create()

    def crash_node_and_run_command(sandboxes, command):
        node.restart(signal.SIGKILL)
        detail = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()
        assert detail["lastFailure"]["reason"] == "node_crashed"
        return [run_command(member.connect(), command) for member in sandboxes]

    sandbox.files.write("paused", "1")
    sandbox.pause()
    run_command(sandbox.connect(), "printf 2 > later; sync later")
    assert crash_node_and_run_command([sandbox], "cat paused later") == ["12"]

    sandbox.files.write("forked", "3")
    assert crash_node_and_run_command([sandbox, *sandbox.fork()], "cat forked") == ["3", "3"]

    run_command(sandbox, "yes | head -c 20M > large")  # PID 1 syncs this in a subprocess.
    restored_sandbox = Sandbox.create(sandbox.create_snapshot().snapshot_id)
    assert (
        crash_node_and_run_command([sandbox, restored_sandbox], "grep -c y large")
        == [str(10 << 20)] * 2
    )
