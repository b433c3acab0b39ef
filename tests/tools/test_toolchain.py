"""Tests of `tools/toolchain.sh`, run with the PATH that sudo gives root."""

import subprocess
import sys

import pytest

from tools.testbed import harness

PYTHON_VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def user_bin_directory(tmp_path):
    (directory := tmp_path / "user-bin").mkdir()
    return directory


@pytest.fixture
def run_script(tmp_path, user_bin_directory):
    """A function that runs `commands` in an empty checkout that requires `python_version`."""

    def run_in_checkout(commands, python_version=PYTHON_VERSION):
        (tmp_path / ".python-version").write_text(python_version)
        script = f'set -euo pipefail; source "$0"; {commands}'
        variables = {
            "root": tmp_path,
            "venv": tmp_path / ".venv",
            "INVOKING_USER_PATH": user_bin_directory,
        }
        return subprocess.run(
            ["/bin/bash", "-c", script, harness.REPOSITORY_ROOT / "tools/toolchain.sh"],
            env=variables | {"PATH": tmp_path / "root-bin"},
            capture_output=True,
            text=True,
        )

    (tmp_path / "root-bin").mkdir()
    for program in "getent", "cut":
        (tmp_path / "root-bin" / program).symlink_to(f"/usr/bin/{program}")
    return run_in_checkout


def write_failing_program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\nexit 1\n")
    path.chmod(0o755)


@pytest.mark.slow
def test_unsupported_venv_is_replaced_using_invoking_users_python(
    run_script, user_bin_directory, tmp_path
):
    (python := user_bin_directory / f"python{PYTHON_VERSION}").symlink_to(sys.executable)
    write_failing_program(tmp_path / "root-bin" / python.name)  # Like an inactive pyenv shim.
    write_failing_program(tmp_path / ".venv/bin/python")
    (stamp_path := tmp_path / ".venv/installed-node").touch()
    result = run_script('ensure_venv; echo "$python"; "$venv/bin/python" -V')
    assert result.stdout.split() == [str(python), "Python", sys.version.split()[0]], result.stderr
    assert not stamp_path.exists()

    stamp_path.touch()
    assert run_script("ensure_venv").returncode == 0 and stamp_path.exists()


def test_unavailable_python_is_reported_in_one_line(run_script, user_bin_directory):
    # This executable has the required name, but reports another version.
    (user_bin_directory / "python3.99").symlink_to(sys.executable)
    write_failing_program(user_bin_directory / "uv")
    result = run_script("ensure_python", "3.99")
    expected_message = "AgentENV needs python3.99 in PATH: `uv python install 3.99` installs it.\n"
    assert (result.returncode, result.stderr) == (1, expected_message)


def test_unavailable_nodejs_is_reported_in_one_line(run_script, user_bin_directory):
    write_failing_program(user_bin_directory / "node")
    result = run_script("ensure_node 26")
    expected_message = "The tests need Node.js 26 in PATH: `nvm install 26` installs it.\n"
    assert (result.returncode, result.stderr) == (1, expected_message)
