"""Each fault affects only one operation or one sandbox, with an error that names the cause."""

import os
import re
import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest
from e2b import Sandbox, SandboxException

from tests.conftest import CheckedNode
from tests.workloads import is_command_successful, run_command
from tools.soak_test.volume import StateVolume
from tools.testbed import leaks
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


def wait_for_new_layers(node):
    """Return the new layers' paths once they have checksums. All sandboxes must be paused."""

    def list_new_layers():
        names = set(leaks.collect_resources(node)["files"]) - set(node.baseline_resources["files"])
        return [node.state_directory.layers_directory / name for name in names]

    wait_until(
        lambda: leaks.collect_resources(node)["processes"] == node.baseline_resources["processes"]
    )
    wait_until(
        lambda: all(path.with_name(f"{path.name}.sums").exists() for path in list_new_layers())
    )
    return list_new_layers()


def flip_bit(path, offset=None):
    offset = offset or path.stat().st_size // 2
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.mark.parametrize(
    "corrupt_layer",
    [
        pytest.param(os.unlink, id="unlink"),
        pytest.param(lambda path: os.truncate(path, 9000), id="truncate"),
        pytest.param(flip_bit, id="flip_bit", marks=pytest.mark.portable),
    ],
)
def test_corrupt_snapshot_fails_resume_and_can_be_deleted(node, sandbox, corrupt_layer):
    sandbox.pause()
    for path in wait_for_new_layers(node):
        corrupt_layer(path)
    with pytest.raises(SandboxException, match=r"layer .* is (corrupt|missing)"):
        sandbox.connect()
    assert sandbox.get_info().state == "paused"
    assert sandbox.kill()


@pytest.mark.parametrize("directory", ["/home/user", "/dev/shm"])
def test_corrupt_block_in_disk_or_memory_layer_is_detected(node, sandbox, directory):
    other_sandbox = Sandbox.create()
    run_command(sandbox, f"yes needle | dd of={directory}/file bs=1M count=40 iflag=fullblock")
    sandbox.pause(keep_memory=directory == "/dev/shm")
    other_sandbox.pause()
    layer_path = max(wait_for_new_layers(node), key=lambda path: path.stat().st_size)
    flip_bit(layer_path, layer_path.read_bytes().index(b"needle\n" * 99, 20 << 20))
    with pytest.raises(SandboxException, match=r"Input/output error|is corrupt"):
        run_command(sandbox.connect(), f"md5sum {directory}/file")
    wait_until(lambda: f"{layer_path} is corrupt" in node.log_path.read_text())
    if directory == "/dev/shm":
        wait_until(lambda: "is corrupt" in node.http.get(f"/sandboxes/{sandbox.sandbox_id}").text)
    assert run_command(other_sandbox.connect(), "echo alive") == "alive"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_stopped_vmm_affects_only_its_sandbox(start_node, signal_number):
    node = start_node(pool_ready=0, pool_spares=0)
    failing_sandbox = Sandbox.create()
    (vmm_pid,) = leaks.list_vmm_pids(node)
    other_sandbox = Sandbox.create()
    os.kill(vmm_pid, signal_number)
    assert run_command(other_sandbox, "echo alive") == "alive"
    assert other_sandbox.pause()
    sandbox_path = f"/sandboxes/{failing_sandbox.sandbox_id}"
    if signal_number == signal.SIGSTOP:
        response = node.http.post(f"{sandbox_path}/pause", json={"requireHealthyGuest": True})
        assert "the guest did not respond" in response.text
        assert failing_sandbox.kill()
    else:
        wait_until(lambda: "its virtual machine has stopped" in node.http.get(sandbox_path).text)
        assert run_command(failing_sandbox.connect(), "echo alive") == "alive"


@contextmanager
def fail_record_writes(node):
    """Prevent the node's database from growing during the block."""
    wal_size_bytes = (node.state_directory.path / "records.db-wal").stat().st_size
    original_limits = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (wal_size_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, original_limits)


def test_launch_changes_nothing_if_record_write_fails(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    running_sandbox, paused_sandbox, killed_sandbox = (Sandbox.create() for _ in range(3))
    snapshot_id = running_sandbox.create_snapshot().snapshot_id
    running_sandbox.files.write("/dev/shm/later", "kept")
    paused_sandbox.pause()
    with fail_record_writes(node):
        for path, body in {
            "/v2/sandboxes": {"templateID": "base"},
            f"/sandboxes/{paused_sandbox.sandbox_id}/connect": {},
            f"/sandboxes/{running_sandbox.sandbox_id}/rollback": {"snapshotID": snapshot_id},
        }.items():
            assert "could not write the node's records" in node.http.post(path, json=body).text
        node.http.delete(f"/sandboxes/{killed_sandbox.sandbox_id}")
    assert running_sandbox.files.read("/dev/shm/later") == "kept"
    assert run_command(paused_sandbox.connect(), "echo alive") == "alive"
    node.restart(signal.SIGKILL)
    assert len(node.http.get("/v2/sandboxes").json()) == 2  # The deletion was retried.


@contextmanager
def open_node_on_tmpfs(state_path, size_mb, **settings):
    """Yield a node on a tmpfs of `size_mb`. Its initial layers are links, which use no space."""
    mount_path = state_path / "tmpfs"
    mount_path.mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size_mb}M", "tmpfs", mount_path], check=True
    )
    try:
        StateVolume(mount_path, mount_path).populate_state(state_path)
        with CheckedNode(mount_path, **settings) as node:
            os.environ.update(node.sdk_environment)
            yield node
    finally:
        subprocess.run(["umount", "--lazy", mount_path], check=True)


def count_blocked_disks(node):
    return float(
        re.search(r"^agentenv_blocked_disks (.*)", node.http.get("/metrics").text, re.M)[1]
    )


def wait_until_blocked(node, sandbox, cause):
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    wait_until(lambda: f"I/O is blocked on the host: {cause}" in node.http.get(path).text, 120)


def fill_volume(node):
    """Create a file that uses all the free space, and return its path."""
    path = node.state_directory.path / "filler"
    with path.open("wb", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(node.state_directory.path).free))
    return path


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_guest_blocks_on_full_volume_and_continues_without_data_loss(state_path, backend_settings):
    with open_node_on_tmpfs(
        state_path, 100, sandbox_reserved_disk_mb=0, **backend_settings
    ) as node:
        sandbox, idle_sandbox = Sandbox.create(), Sandbox.create()
        run_command(sandbox, "head -c 4M /dev/urandom > /dev/shm/data")
        filler_path = fill_volume(node)
        command = "dd if=/dev/shm/data of=file bs=1M conv=fsync status=none"
        writer = sandbox.commands.run(command, background=True, timeout=0)
        wait_until_blocked(node, sandbox, "No space left")
        assert count_blocked_disks(node) >= 1
        for capture in sandbox.pause, sandbox.create_snapshot:
            with pytest.raises(SandboxException, match="blocked on the host: No space left"):
                capture()
        with pytest.raises(SandboxException, match="No space left"):
            idle_sandbox.pause()
        filler_path.unlink()
        assert writer.wait().exit_code == 0
        assert "no longer blocked" in node.http.get(f"/sandboxes/{sandbox.sandbox_id}/logs").text
        wait_until(lambda: count_blocked_disks(node) == 0)
        assert run_command(idle_sandbox, "echo alive") == "alive"
        idle_sandbox.kill()
        sandbox.pause()
        assert is_command_successful(
            sandbox.connect(), "dd if=file iflag=direct bs=1M | cmp - /dev/shm/data"
        )
        sandbox.kill()


@pytest.mark.portable
@pytest.mark.slow_in_production
def test_blocked_guests_can_be_killed_and_do_not_prevent_shutdown(state_path, backend_settings):
    with open_node_on_tmpfs(state_path, 60, sandbox_reserved_disk_mb=0, **backend_settings) as node:
        killed_sandbox, surviving_sandbox = Sandbox.create(), Sandbox.create()
        run_command(surviving_sandbox, "echo synced > first; sync")
        filler_path = fill_volume(node)
        for sandbox in killed_sandbox, surviving_sandbox:
            sandbox.commands.run(
                "dd if=/dev/zero of=file bs=1M count=4 conv=fsync", background=True
            )
        for sandbox in killed_sandbox, surviving_sandbox:
            wait_until_blocked(node, sandbox, "No space left")
        assert killed_sandbox.kill()
        wait_until(lambda: count_blocked_disks(node) == 1)
        node.stop()
        filler_path.unlink()
        node.start()
        assert surviving_sandbox.connect().files.read("first") == "synced\n"
        surviving_sandbox.kill()


def test_unbounded_guest_writes_leave_reserved_space_for_other_sandboxes(
    state_path, backend_settings
):
    with open_node_on_tmpfs(
        state_path, 200, sandbox_reserved_disk_mb=100, **backend_settings
    ) as node:
        writing_sandbox, other_sandbox = Sandbox.create(), Sandbox.create()
        writing_sandbox.commands.run(
            "dd if=/dev/zero of=file bs=1M count=200 conv=fsync", background=True
        )
        cause = "the volume's free space is below sandbox.reserved_disk_mb"
        wait_until_blocked(node, writing_sandbox, cause)
        run_command(other_sandbox, "dd if=/dev/zero of=file bs=1M count=10 conv=fsync")
        assert other_sandbox.pause()
        assert writing_sandbox.kill()
        wait_until(lambda: shutil.disk_usage(node.state_directory.path).free > 150 << 20)


def test_shutdown_without_space_for_memory_keeps_disk(state_path, backend_settings):
    with open_node_on_tmpfs(state_path, 40, sandbox_reserved_disk_mb=0, **backend_settings) as node:
        sandbox = Sandbox.create()
        run_command(sandbox, "head -c 40M /dev/urandom > /dev/shm/a; echo kept > file")
        node.restart()
        assert node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
        assert sandbox.connect().files.read("file") == "kept\n"
        sandbox.kill()
