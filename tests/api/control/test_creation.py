"""Create options (auto-resume, idempotency, retention, size), and a sandbox's metrics and logs."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from tests.conftest import CheckedNode
from tests.workloads import run_command
from tools.testbed import harness

pytestmark = pytest.mark.slow

AUTO_RESUME_LIFECYCLE = {"on_timeout": "pause", "auto_resume": True}


def test_only_authenticated_traffic_auto_resumes_sandbox(node):
    sandbox = Sandbox.create(
        lifecycle=AUTO_RESUME_LIFECYCLE, timeout=60, network={"allow_public_traffic": False}
    )
    harness.start_guest_server(sandbox)
    sandbox.pause()
    with httpx.Client(base_url=node.http.base_url) as client:
        envd_headers = {"Host": sandbox.get_host(49983)}
        port_headers = {"Host": sandbox.get_host(8000)}
        assert client.get("/health", headers=envd_headers).status_code == 401
        assert client.get("/", headers=port_headers).status_code == 403
        assert sandbox.get_info().state.value == "paused"
        port_headers["e2b-traffic-access-token"] = sandbox.traffic_access_token
        assert client.get("/", headers=port_headers).status_code == 200
    info = sandbox.get_info()
    assert info.lifecycle["auto_resume"]
    assert 299 < (info.end_at - info.started_at).total_seconds() < 301

    sandbox.pause()
    with ThreadPoolExecutor(4) as executor:
        outputs = list(executor.map(lambda letter: run_command(sandbox, f"echo {letter}"), "abcd"))
    assert outputs == list("abcd")
    sandbox.pause(keep_memory=False)
    assert not sandbox.is_running()


def test_concurrent_creates_with_same_idempotency_key_create_one_sandbox(node):
    def create_sandbox(_=None):
        return Sandbox.create(idempotency_key="k-1").sandbox_id

    with ThreadPoolExecutor(20) as executor:
        (sandbox_id,) = set(executor.map(create_sandbox, range(20)))
    assert [item["sandboxID"] for item in node.http.get("/v2/sandboxes").json()] == [sandbox_id]
    different_body = {"templateID": "base", "timeout": 9}
    response = node.http.post(
        "/v2/sandboxes", json=different_body, headers={"Idempotency-Key": "k-1"}
    )
    assert response.json()["error_code"] == "idempotency_request_mismatch"
    Sandbox.kill(sandbox_id)
    assert create_sandbox() != sandbox_id


def test_retention_period_starts_at_pause_and_at_each_change(node):
    def get_remaining_hours():
        return (sandbox.get_info().paused_expires_at - datetime.now(UTC)) / timedelta(hours=1)

    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    assert sandbox.get_info().paused_expires_at is None
    sandbox.pause()
    assert 0.99 < get_remaining_hours() <= 1
    sandbox.set_paused_retention(7200)
    assert 1.99 < get_remaining_hours() <= 2
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None


def test_retention_and_idempotency_key_persist_across_restart(start_node):
    node = start_node()
    lifecycle = AUTO_RESUME_LIFECYCLE | {"paused_retention": 3600}
    expiring_sandbox = Sandbox.create(lifecycle=lifecycle)
    retained_sandbox = Sandbox.create(lifecycle=lifecycle, idempotency_key="retained")
    assert expiring_sandbox.pause() and retained_sandbox.pause()
    node.stop()
    backdated_pause_time = (datetime.now(UTC) - timedelta(seconds=3597)).isoformat()
    with closing(sqlite3.connect(node.state_directory.database_path)) as database, database:
        statement = "UPDATE records SET document = json_set(document, '$.end_at', ?) WHERE id = ?"
        database.execute(statement, [backdated_pause_time, expiring_sandbox.sandbox_id])
    node.start()
    expiring_path = f"/sandboxes/{expiring_sandbox.sandbox_id}"
    harness.wait_until(lambda: node.http.get(expiring_path).status_code == 404)
    replayed_sandbox = Sandbox.create(lifecycle=lifecycle, idempotency_key="retained")
    assert replayed_sandbox.sandbox_id == retained_sandbox.sandbox_id
    assert run_command(retained_sandbox, "echo resumed") == "resumed"


def test_requested_size_persists_across_pause_fork_and_reboot(state_path):
    def get_verified_size(sandbox):
        info = sandbox.get_info()
        assert int(run_command(sandbox, "nproc")) == info.cpu_count
        return info.cpu_count, info.memory_mb

    allocate_600_mib_command = "python3 -S -c 'len(b\"x\" * (600 << 20))'"
    with CheckedNode(
        state_path, base_max_cpus=2, base_max_memory_mb=1024, **harness.EMULATED_BACKENDS
    ) as node:
        connection_options = {
            "api_url": str(node.http.base_url),
            "sandbox_url": str(node.http.base_url),
            "api_key": node.sdk_environment["E2B_API_KEY"],
        }
        small_sandbox = Sandbox.create(**connection_options)
        large_sandbox = Sandbox.create(cpu_count=2, memory_mb=896, **connection_options)
        assert get_verified_size(small_sandbox) == (1, 512)
        assert get_verified_size(large_sandbox) == (2, 896)
        assert get_verified_size(large_sandbox.fork()[0]) == (2, 896)
        run_command(large_sandbox, allocate_600_mib_command)
        with pytest.raises(CommandExitException):
            run_command(small_sandbox, allocate_600_mib_command)

        small_sandbox.pause()
        connect_path = f"/v2/sandboxes/{small_sandbox.sandbox_id}/connect"
        assert node.http.post(connect_path, json={"cpuCount": 3}).status_code == 400
        max_size = {"cpuCount": 2, "memoryMB": 1024}
        assert node.http.post(connect_path, json=max_size).status_code == 201
        assert get_verified_size(small_sandbox) == (2, 1024)

        large_sandbox.pause(keep_memory=False)
        assert get_verified_size(large_sandbox.connect()) == (2, 896)
        for memory_mb in 384, 600, 1152:
            with pytest.raises(SandboxException, match="from 512 to 1024, in steps of 128"):
                Sandbox.create(memory_mb=memory_mb, **connection_options)


def test_metrics_report_guest_cpu_memory_and_disk_usage(sandbox):
    assert sandbox.get_metrics() == []
    harness.wait_until(sandbox.get_metrics)
    (idle_sample,) = sandbox.get_metrics()
    run_command(sandbox, "fallocate -l 200M file")
    sandbox.commands.run("python3 -Sc 'x = b\"x\" * (150 << 20)\nwhile 1: 0'", background=True)
    harness.wait_until(lambda: sandbox.get_metrics()[1:])
    sandbox.pause()
    busy_sample = sandbox.get_metrics()[1]
    assert idle_sample.cpu_used_pct < 30
    assert 70 < busy_sample.cpu_used_pct <= 100
    assert 140 << 20 < busy_sample.mem_used - idle_sample.mem_used < 200 << 20
    assert 200 << 20 < busy_sample.mem_total <= 512 << 20
    assert 200 << 20 <= busy_sample.disk_used - idle_sample.disk_used < 210 << 20
    assert sandbox.get_metrics(start=busy_sample.timestamp) == [busy_sample]
    assert sandbox.get_metrics(end=idle_sample.timestamp - timedelta(seconds=1)) == []


def test_logs_record_lifecycle_and_process_events(node, sandbox):
    run_command(sandbox, "echo '\"\n'")
    sandbox.pause()
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    entries = node.http.get(path).json()["logs"]
    messages = [json.loads(entry["line"])["message"] for entry in entries]
    assert [message.split()[0] for message in messages] == "created process process paused".split()
    assert messages[2].endswith("ended: exit status 0")
    assert node.http.get(path, params={"start": 10**14}).json()["logs"] == []
