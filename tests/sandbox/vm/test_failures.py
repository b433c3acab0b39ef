"""A VM that stops without a client's request keeps its disk and reports the cause."""

import os
import signal
import time
from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException
from e2b.exceptions import SandboxNotRunningException

from agentenv.sandbox.vm.failure import parse_guest_exit
from tests.workloads import run_command
from tools.testbed import leaks
from tools.testbed.harness import wait_until

PANIC_COMMAND = "echo c > /proc/sysrq-trigger"
AUTO_RESUME_LIFECYCLE = {"on_timeout": "pause", "auto_resume": True}


def get_sandbox_detail(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()


def stop_guest(sandbox, command, expected_cause):
    with pytest.raises(SandboxNotRunningException, match=expected_cause):
        run_command(sandbox, f"{command}; sleep 60", user="root")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_reason", "expected_cause"),
    [
        pytest.param(
            PANIC_COMMAND, "guest_panic", "sysrq triggered crash", marks=pytest.mark.portable
        ),
        pytest.param("poweroff", "guest_poweroff", "powered off", marks=pytest.mark.portable),
        ("halt", "guest_poweroff", "powered off"),
    ],
)
def test_guest_exit_pauses_sandbox_and_keeps_disk(node, command, expected_reason, expected_cause):
    sandbox = Sandbox.create(timeout=1000, lifecycle=AUTO_RESUME_LIFECYCLE)
    run_command(sandbox, "echo kept > file; sync")
    initial_detail = get_sandbox_detail(node, sandbox)
    stop_guest(sandbox, command, expected_cause)

    detail = get_sandbox_detail(node, sandbox)
    assert (detail["state"], detail["pauseMode"]) == ("paused", "filesystem")
    assert (detail["endAt"], detail["expiresAt"]) == (initial_detail["endAt"], None)
    assert "lastFailure" not in initial_detail
    failure = detail["lastFailure"]
    assert failure["reason"] == expected_reason and expected_cause in failure["message"]
    assert initial_detail["startedAt"] < failure["time"] < datetime.now(UTC).isoformat()
    with pytest.raises(SandboxNotRunningException, match=f"is paused.*{expected_cause}"):
        sandbox.files.read("file")  # Auto-resume must not boot it.
    assert sandbox.connect(timeout=10).files.read("file") == "kept\n"
    assert get_sandbox_detail(node, sandbox)["lastFailure"] == failure
    assert get_sandbox_detail(node, sandbox)["endAt"] >= initial_detail["endAt"]


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_killed_vmm_fails_calls_with_cause_and_keeps_disk(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    sandbox = Sandbox.create()
    run_command(sandbox, "echo kept > file; sync")
    command = sandbox.commands.run("sleep 300", background=True, timeout=0)
    (vmm_pid,) = leaks.list_vmm_pids(node)
    os.kill(vmm_pid, signal.SIGKILL)
    with pytest.raises(SandboxException, match="its virtual machine has stopped"):
        command.wait()
    detail = get_sandbox_detail(node, sandbox)
    assert detail["lastFailure"]["reason"] == "vmm_crashed"
    assert detail["expiresAt"] == detail["endAt"]
    node.restart(signal.SIGKILL)
    assert get_sandbox_detail(node, sandbox) == detail
    assert sandbox.connect().files.read("file") == "kept\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [pytest.param("reboot", marks=pytest.mark.portable), "sync; echo b > /proc/sysrq-trigger"],
)
def test_reboot_restarts_sandbox_from_disk(node, sandbox, command):
    run_command(sandbox, "echo kept > file; echo lost > /dev/shm/file")
    initial_detail = get_sandbox_detail(node, sandbox)
    stop_guest(sandbox, command, "its guest rebooted")

    output = run_command(sandbox, "cat file; ls /dev/shm; echo $E2B_SANDBOX_ID")
    assert output.split() == ["kept", sandbox.sandbox_id]
    detail = get_sandbox_detail(node, sandbox)
    assert detail.pop("lastFailure")["reason"] == "guest_reboot"
    assert detail == initial_detail


@pytest.mark.slow
def test_failed_sandbox_is_deleted_at_deadline_unless_client_pauses_it(node):
    paused_sandbox, expiring_sandbox = Sandbox.create(), Sandbox.create()
    for sandbox in paused_sandbox, expiring_sandbox:
        sandbox.set_timeout(4)
        stop_guest(sandbox, PANIC_COMMAND, "panicked")
        if sandbox is paused_sandbox:
            assert not sandbox.pause()
    assert get_sandbox_detail(node, expiring_sandbox)["state"] == "paused"
    wait_until(lambda: get_sandbox_detail(node, expiring_sandbox).get("code") == 404)
    assert get_sandbox_detail(node, paused_sandbox)["expiresAt"] is None


def test_signals_to_pid_1_do_not_stop_sandbox(node, sandbox):
    run_command(sandbox, "kill -TERM 1; kill -USR1 1; kill -USR2 1; kill -INT 1", user="root")
    time.sleep(0.1)
    assert run_command(sandbox, "echo alive") == "alive"
    assert "lastFailure" not in get_sandbox_detail(node, sandbox)


def test_calls_to_paused_sandbox_report_pause(sandbox):
    sandbox.pause()
    for send_request in (
        lambda: run_command(sandbox, "true"),
        lambda: sandbox.files.read("/etc/hostname"),
    ):
        with pytest.raises(SandboxNotRunningException, match="it is paused; connect resumes it"):
            send_request()
    assert not sandbox.is_running()


def test_parse_guest_exit_uses_last_kernel_message():
    panic_line = "[    9.1] Kernel panic - not syncing: Attempted to kill init!"
    assert parse_guest_exit("a program prints Kernel panic") is None
    assert parse_guest_exit(f"[    1.0] reboot: Power down\n{panic_line}\n").reason == "guest_panic"
    assert (
        parse_guest_exit(f"{panic_line}\n[ 10.0] reboot: Restarting system").reason
        == "guest_reboot"
    )
