"""Tests of backend selection, and of the production backends in the emulated KVM host."""

import errno
import os
import signal
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import trio
from e2b import Sandbox

from agentenv.backends import open_backends
from agentenv.cli.ui import console
from agentenv.config import load_config
from agentenv.linux import kvm_probe
from agentenv.network.namespace import open_namespace
from agentenv.state_directory import StateDirectory
from agentenv.storage.block import ublk
from agentenv.storage.block.export import PlaceholderDevice
from tests.conftest import CheckedNode
from tests.workloads import read_from_disk, run_command
from tools.benchmark.__main__ import create_baseline_vmm
from tools.benchmark.baselines import interface
from tools.benchmark.timing import Timings
from tools.testbed import harness, leaks
from tools.testbed.harness import AGENTENV_COMMAND, build_environment


@pytest.mark.portable
@pytest.mark.parametrize(
    ("machine_code_hex", "expected_reason"),
    [
        pytest.param("eb fe", "did not finish within 1.5 s", id="infinite loop"),
        pytest.param("e6 80", "exit reason 2", id="port write"),
        # `fld dword [0]`: the address is not RAM, so even with VMX or SVM, KVM must emulate it.
        pytest.param("d9 06 00 00", "interprets guest code", id="emulation failure"),
    ],
)
def test_probe_rejects_kvm_if_probe_guest_does_not_finish(
    monkeypatch, machine_code_hex, expected_reason
):
    machine_code = bytes.fromhex(machine_code_hex)
    patched_code = machine_code + kvm_probe._PROBE_MACHINE_CODE[len(machine_code) :]
    monkeypatch.setattr(kvm_probe, "_PROBE_MACHINE_CODE", patched_code)
    if not os.path.exists("/dev/kvm"):
        expected_reason = "cannot be used"
    assert expected_reason in kvm_probe.get_unusable_reason()


@pytest.mark.portable
def test_probe_accepts_kvm_if_and_only_if_it_has_hardware_support():
    has_hardware_support = bool({"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()))
    reason = kvm_probe.get_unusable_reason()
    assert (reason is None) == (has_hardware_support and os.path.exists("/dev/kvm")), reason


def test_doctor_reports_kvm_probe_result(tmp_path):
    report = subprocess.check_output(
        [*AGENTENV_COMMAND, "doctor"], env=build_environment(tmp_path), text=True
    )
    if reason := kvm_probe.get_unusable_reason():
        assert f"with an emulated CPU, as {reason}" in report
    else:
        assert "Firecracker" in report or "cgroup v2" in report


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"vmm_kind": "firecracker"}, 'vmm.kind is "firecracker", but /dev/kvm cannot be used'),
        ({"disks_front_end": "ublk"}, 'disks.front_end is "ublk", but there is no /dev/ublk'),
    ],
)
def test_serve_fails_if_configured_backend_is_unavailable(tmp_path, settings, expected_error):
    minimal_dev_prefix = "bwrap --dev-bind / / --dev /dev".split()
    environment = build_environment(tmp_path, {"api_listen": "127.0.0.1:0", **settings})
    result = subprocess.run(
        [*minimal_dev_prefix, *AGENTENV_COMMAND, "serve"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert expected_error in result.stderr


@pytest.mark.slow
def test_emulated_host_relays_output_and_exit_code_and_discards_changes(
    require_thorough_option, firecracker_binaries
):
    script = 'tools/run doctor; printf %s "$0" >&2; touch changed; exit 3'
    special_characters = "it's $HOME\n☃"
    result = subprocess.run(
        [harness.REPOSITORY_ROOT / "tools/kvm-host", "sh", "-c", script, special_characters],
        cwd=harness.REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.endswith(special_characters)) == (3, True), (
        result.stderr
    )
    assert "VMM:    Firecracker 1.12" in result.stdout
    assert "through ublk" in result.stdout
    assert not (harness.REPOSITORY_ROOT / "changed").exists()


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_production_suite_passes_in_emulated_host(production_run):
    process, log_path = production_run
    assert process.wait() == 0, log_path.read_text()
    print(log_path.read_text())


@pytest.mark.production
async def test_setup_removes_only_own_kernel_objects_after_node_is_killed(start_node):
    node = start_node()
    sandbox = Sandbox.create()
    run_command(sandbox, "echo flushed > file; sync")
    node.wait_for_pools()
    async with ublk.serve_device(0x7E57, PlaceholderDevice(1 << 20)) as foreign_export:
        kernel_objects = leaks.count_kernel_objects(node.state_directory)
        node.stop(signal.SIGKILL)
        assert leaks.count_kernel_objects(node.state_directory) == kernel_objects != {}
        subprocess.run(  # noqa: ASYNC221
            [*AGENTENV_COMMAND, "setup"],
            env=build_environment(node.state_directory.path),
            check=True,
        )
        assert leaks.count_kernel_objects(node.state_directory) == {}
        assert os.path.lexists(foreign_export.shared_file.path)  # noqa: ASYNC240
    node.start()
    assert sandbox.connect().files.read("file") == "flushed\n"


def assert_fork_preserves_disk(node, front_end):
    os.environ.update(node.sdk_environment)
    assert f"disks use {front_end}" in node.log_path.read_text()
    parent = Sandbox.create()
    run_command(parent, "echo parent > file; sync")
    (child,) = parent.fork()
    assert read_from_disk(child, "file") == "parent"


@pytest.mark.production
@pytest.mark.slow_in_production
def test_firecracker_works_on_fuse(start_node):
    assert_fork_preserves_disk(
        start_node(disks_front_end="fuse", pool_ready=0, pool_spares=0), "fuse"
    )


@pytest.mark.production
@pytest.mark.slow_in_production
def test_qemu_works_on_ublk():
    settings = {"vmm_kind": "qemu", "pool_ready": 0, "pool_spares": 0}
    with (
        harness.open_state_copy(harness.CACHE_DIRECTORY / "home") as state_path,
        CheckedNode(state_path, **settings) as node,
    ):
        assert_fork_preserves_disk(node, "ublk")


@pytest.mark.production
async def test_disks_fall_back_to_fuse_at_ublk_device_limit(monkeypatch):
    device_limit_error = PermissionError(errno.EACCES, "injected device limit error")
    monkeypatch.setattr(ublk, "_send_control_command", Mock(side_effect=device_limit_error))
    async with ublk.serve_with_fuse_fallback(1, PlaceholderDevice(1 << 20)) as export:
        assert callable(export.shared_file.device_or_mount_factory)
    with pytest.raises(OSError, match="ublks_max"):
        async with ublk.serve_device(1, PlaceholderDevice(1 << 20)):
            pass


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_benchmark_baselines_run(state_path, backend_settings):
    config = load_config(
        state_path / "config.toml", build_environment(state_path, backend_settings)
    )
    with open_backends(StateDirectory(state_path), config, console.track_step) as backends:
        baseline_vmm = create_baseline_vmm(StateDirectory(state_path), backends)
    timings = Timings()
    trio.run(interface.measure_launch, baseline_vmm, timings)
    assert {"stock: restore", "floor: first command"} <= set(timings.samples_ms)

    async def save_restored_guest():
        async with (
            open_namespace() as namespace,
            baseline_vmm.launch_guest(
                namespace, "stock", baseline_vmm.work_directory / "template"
            ) as guest,
        ):
            await guest.save_snapshot(baseline_vmm.work_directory / "saved")

    trio.run(save_restored_guest)
