"""Pausing, resuming and snapshotting a sandbox."""

import resource
import time

import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    TimeoutException,
)

from tests.workloads import run_command, run_in_repl, start_repl
from tools.testbed import leaks
from tools.testbed.harness import wait_until

BOOT_ID_COMMAND = "cat /proc/sys/kernel/random/boot_id"
INCREMENT_PAGES_CODE = """
def increment_pages():
    while not stop:
        for offset in range(0, len(data), 4096):
            data[offset] = (data[offset] + 1) % 256
(thread := threading.Thread(target=increment_pages)).start()
"""


def get_layer_storage_mb(node):
    return (
        sum(path.stat().st_blocks for path in node.state_directory.layers_directory.iterdir())
        / 2048
    )


@pytest.mark.portable
def test_pause_releases_vmm_and_resume_restores_state(node, sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "value = 42")
    sandbox.files.write("unsynced", "still here")
    assert sandbox.pause()
    assert not sandbox.pause()
    assert (sandbox.get_info().state, sandbox.is_running()) == ("paused", False)
    wait_until(
        lambda: leaks.collect_resources(node)["processes"] == node.baseline_resources["processes"]
    )
    with pytest.raises(TimeoutException, match="was not found"):
        sandbox.files.read("unsynced")
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(10)

    Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.files.read("unsynced") == "still here"  # The old token is still valid.
    assert run_in_repl(sandbox, "result = value") == "42"


@pytest.mark.portable
@pytest.mark.slow
def test_guest_clock_is_correct_after_resume_and_create(node):
    paused_sandbox = Sandbox.create()
    paused_sandbox.pause()
    time.sleep(2)  # This exceeds the tolerance of 0.5 s.
    for sandbox in paused_sandbox.connect(), Sandbox.create():
        start_time = time.time()
        guest_time = float(run_command(sandbox, "echo $EPOCHREALTIME"))
        assert start_time - 0.5 < guest_time < time.time() + 0.5


def test_command_interrupted_by_pause_reports_pause_and_keeps_output(sandbox):
    handle = sandbox.commands.run("echo one; read; echo two; exit 3", background=True, stdin=True)
    assert next(iter(handle))[0] == "one\n"
    sandbox.pause()
    with pytest.raises(TimeoutException, match="paused"):
        handle.wait()
    sandbox.connect().commands.send_stdin(handle.pid, "\n")
    wait_until(lambda: not sandbox.commands.list())
    with pytest.raises(SandboxException) as raised:
        sandbox.commands.connect(handle.pid).wait()
    assert (raised.value.stdout, raised.value.exit_code) == ("two\n", 3)


@pytest.mark.portable
def test_snapshot_is_small_immutable_and_outlives_source(node, sandbox):
    initial_mb = get_layer_storage_mb(node)
    sandbox.files.write("file", "at the snapshot")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    assert get_layer_storage_mb(node) - initial_mb < 16
    sandbox.files.write("file", "later")
    assert [info.snapshot_id for info in sandbox.list_snapshots().next_items()] == [snapshot_id]
    sandbox.kill()
    for _ in range(2):
        with Sandbox.create(snapshot_id) as restored_sandbox:
            assert restored_sandbox.files.read("file") == "at the snapshot"
            restored_sandbox.files.write("file", "changed")
            with pytest.raises(SandboxException, match="in use"):
                Sandbox.delete_snapshot(snapshot_id)
    assert [Sandbox.delete_snapshot(snapshot_id) for _ in range(2)] == [True, False]


def test_failed_pause_reports_cause_and_leaves_sandbox_running(node, sandbox):
    original_limits = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1 << 18, original_limits[1]))
    try:
        with pytest.raises(SandboxException, match="could not save the sandbox: File too large"):
            sandbox.pause()
    finally:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, original_limits)
    assert run_command(sandbox, "echo alive") == "alive"
    assert sandbox.pause()


@pytest.mark.slow
def test_repeated_pauses_keep_state_and_use_bounded_storage(node, sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "count = 0")
    initial_mb = get_layer_storage_mb(node)
    for index in range(50):
        sandbox.files.write(f"files/{index}", str(index))
        run_in_repl(sandbox, "count += 1")
        sandbox.pause()
        sandbox.connect()
    assert run_in_repl(sandbox, "result = count") == "50"
    assert run_command(sandbox, "cat files/{0..49}") == "".join(map(str, range(50)))
    assert get_layer_storage_mb(node) - initial_mb < 64


@pytest.mark.slow
def test_unchanged_memory_is_stored_once_across_snapshots(node, sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "data = bytearray(os.urandom(1 << 20)) * 100")
    sandbox.create_snapshot()
    initial_mb = get_layer_storage_mb(node)
    digest = run_in_repl(sandbox, "data[12345] ^= 1; result = hashlib.md5(data).hexdigest()")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    assert get_layer_storage_mb(node) - initial_mb < 16
    assert (
        run_in_repl(Sandbox.create(snapshot_id), "result = hashlib.md5(data).hexdigest()") == digest
    )


@pytest.mark.slow
def test_repeatedly_rewritten_memory_uses_bounded_storage(node, sandbox):
    initial_mb = get_layer_storage_mb(node)
    for index in range(12):
        run_command(
            sandbox,
            f"yes {index:0999} | dd of=/dev/shm/a bs=1M count=36 iflag=fullblock conv=notrunc",
        )
        Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
    assert run_command(sandbox.fork()[0], "uniq /dev/shm/a | head -n 1") == f"{11:0999}"
    wait_until(lambda: get_layer_storage_mb(node) - initial_mb < 8 * 45)


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_memory_written_during_precopy_is_captured_consistently(sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "import threading; data = bytearray(b'\\1') * (100 << 20); stop = []")
    run_in_repl(sandbox, INCREMENT_PAGES_CODE)
    for child in sandbox.fork()[0], sandbox.fork()[0]:
        # Each pass increments every page's counter, so a stale page would have a different value.
        code = "stop.append(1); thread.join(); result = len({*data[::4096]})"
        assert run_in_repl(child, code) == "1"


@pytest.mark.slow
def test_disk_only_pause_completes_write_in_progress(sandbox):
    block_bytes = 4 << 20
    write_command = f"dd if=/dev/zero of=file bs={block_bytes} count=500 iflag=fullblock"
    for _ in range(2):
        run_command(sandbox, "rm -f file")
        sandbox.commands.run(write_command, background=True).disconnect()
        run_command(sandbox, "until [ -s file ]; do :; done")
        sandbox.pause(keep_memory=False)
        sandbox.connect()
        file_bytes = sandbox.files.get_info("file").size
        assert file_bytes and not file_bytes % block_bytes


def test_disk_only_pause_keeps_files_and_reboots_guest(sandbox):
    first_boot_id = run_command(sandbox, BOOT_ID_COMMAND)
    sandbox.files.write("unsynced", "kept")
    sandbox.pause(keep_memory=False)
    sandbox.connect()
    second_boot_id = run_command(sandbox, BOOT_ID_COMMAND)
    assert second_boot_id != first_boot_id
    sandbox.pause()
    sandbox.connect()
    assert sandbox.files.read("unsynced") == "kept"
    assert run_command(sandbox, BOOT_ID_COMMAND) == second_boot_id
