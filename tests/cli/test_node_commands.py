"""The commands that act on this host's node: `setup`, `serve`, `env` and `doctor`."""

import os
import re
import signal
import subprocess
import sys

import pytest
from e2b import AuthenticationException, Sandbox

from agentenv.images import debian
from tests.workloads import run_command
from tools.testbed import harness, leaks, process_stats
from tools.testbed.harness import AGENTENV_COMMAND, build_environment, wait_until

MAX_TOOLS_LAYER_BYTES = 500 << 20


def run_agentenv(state_path, *arguments, **variables):
    environment = build_environment(state_path, harness.EMULATED_BACKENDS) | variables
    return subprocess.run(
        [*AGENTENV_COMMAND, *arguments], env=environment, capture_output=True, text=True
    )


def test_api_key_is_generated_and_state_is_private(node):
    assert re.fullmatch(r"e2b_[0-9a-f]{40}", node.sdk_environment["E2B_API_KEY"])
    for path in node.state_directory.path / "api-key", node.state_directory.database_path:
        assert path.stat().st_mode & 0o777 == 0o600
    assert node.state_directory.layers_directory.stat().st_mode & 0o777 == 0o700


def test_env_requires_running_node(state_path):
    result = run_agentenv(state_path, "env")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no node is running" in result.stderr


def test_doctor_reports_backends_and_missing_requirements(node, tmp_path):
    passing_result = run_agentenv(node.state_directory.path, "doctor")
    assert passing_result.returncode == 0
    assert "QEMU" in passing_result.stdout
    assert node.sdk_environment["E2B_API_URL"] in passing_result.stdout
    failing_result = run_agentenv(tmp_path, "doctor", PATH="/nonexistent", AGENTENV_NO_SUCH="1")
    assert failing_result.returncode == 1
    assert "apt-get install mmdebstrap" in failing_result.stdout
    assert "AGENTENV_NO_SUCH" in failing_result.stdout


@pytest.mark.slow
def test_serve_rejects_state_directory_or_port_in_use(node, state_path):
    assert "another agentenv is using" in run_agentenv(node.state_directory.path, "serve").stderr
    bound_address = node.sdk_environment["E2B_API_URL"].removeprefix("http://")
    result = run_agentenv(state_path, "serve", "--listen", bound_address)
    assert "Address already in use" in result.stderr
    assert "HOST:PORT" in run_agentenv(state_path, "serve", "--listen", "8000").stderr


def test_setup_is_idempotent(state_path):
    initial_layer_names = sorted(os.listdir(state_path / "layers"))
    result = run_agentenv(state_path, "setup")
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(os.listdir(state_path / "layers")) == initial_layer_names


@pytest.mark.slow
def test_two_nodes_on_one_host_are_independent(node, start_node):
    first_sandbox = Sandbox.create()
    second_node = start_node()
    second_sandbox = Sandbox.create()
    assert len(node.http.get("/v2/sandboxes").json()) == 1
    assert len(second_node.http.get("/v2/sandboxes").json()) == 1
    for sandbox in first_sandbox, second_sandbox:
        assert run_command(sandbox, "echo alive") == "alive"
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key=node.sdk_environment["E2B_API_KEY"])


def find_tools_layer(state_path):
    """Return the tools drive's layer, which is the largest one below the base disk's size."""
    size_by_path = {path: path.stat().st_size for path in state_path.glob("layers/*.lsmt")}
    small_paths = [path for path, size in size_by_path.items() if size < MAX_TOOLS_LAYER_BYTES]
    return max(small_paths, key=size_by_path.get)


def interrupt_setup(state_path, settings, signal_number, child_name):
    """Signal `setup` once it runs `child_name`, and assert that no descendant survives."""

    def has_started_child():
        descendant_pids = process_stats.list_descendants(setup_process.pid)
        return child_name in map(process_stats.read_process_name, descendant_pids)

    environment = build_environment(state_path, settings)
    with subprocess.Popen([*AGENTENV_COMMAND, "setup"], env=environment) as setup_process:
        wait_until(has_started_child, timeout_seconds=90)
        descendant_pids = process_stats.list_descendants(setup_process.pid)
        setup_process.send_signal(signal_number)
    assert setup_process.returncode != 0
    wait_until(lambda: not any(map(leaks.is_process_running, descendant_pids)), timeout_seconds=5)


@pytest.mark.slow
def test_interrupted_setup_and_new_base_template_preserve_sandboxes(state_path):
    with harness.NodeProcess(state_path, **harness.EMULATED_BACKENDS) as node:
        os.environ.update(node.sdk_environment)
        old_sandbox = Sandbox.create()
        old_sandbox.files.write("/dev/shm/in-memory", "kept")
    # Without the tools layer, setup runs a step that has child processes to interrupt.
    tools_layer_path = find_tools_layer(state_path)
    backup_path = tools_layer_path.rename(state_path / "tools")
    settings = {"base_memory_mb": 384, "base_cpus": 2, **harness.EMULATED_BACKENDS}
    interrupt_setup(state_path, settings, signal.SIGKILL, f"python{debian.PYTHON_VERSION}")
    interrupt_setup(state_path, settings, signal.SIGINT, "qemu-system-x86")
    backup_path.rename(tools_layer_path)

    with harness.NodeProcess(state_path, **settings) as node:
        os.environ.update(node.sdk_environment)
        new_sandbox = Sandbox.create()
        assert new_sandbox.get_info().memory_mb == 384
        assert run_command(new_sandbox.fork()[0], "nproc") == "2"
        assert Sandbox.connect(old_sandbox.sandbox_id).files.read("/dev/shm/in-memory") == "kept"
        assert not node.state_directory.scratch_directory.exists()


@pytest.mark.slow
def test_installed_wheel_serves_outside_checkout(wheel_directory, state_path, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    pip_command = [tmp_path / "bin/pip", "install", "-qq", "--no-index"]
    pip_command += ["--find-links", wheel_directory, *wheel_directory.glob("agentenv-*.whl")]
    subprocess.run(pip_command, check=True)
    node_command = [str(tmp_path / "bin/agentenv")]
    with harness.NodeProcess(state_path, node_command, **harness.EMULATED_BACKENDS) as node:
        os.environ.update(node.sdk_environment)
        assert run_command(Sandbox.create(), "echo alive") == "alive"
        # The wheel has the same guest agent, so the tools drive needs no rebuild.
        assert "Building" not in node.log_path.read_text()
