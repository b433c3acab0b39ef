"""Installing and running the CLI on platforms that cannot run a node."""

import os
import subprocess
import sys

import pytest
from e2b import Sandbox
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from agentenv.cli.client import template_builds
from agentenv.cli.commands.platform_check import require_node_platform
from agentenv.errors import HostError
from agentenv.images import debian

NODE_ONLY_PACKAGES = {"cattrs", "cryptography", "lz4", "obstore", "pyroute2", "quart", "trio"}


def parse_package_names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements.splitlines()}


@pytest.fixture(scope="module")
def client_executable(wheel_directory, client_requirements, tmp_path_factory):
    """The CLI, in a virtual environment with only the dependencies for macOS."""
    directory = tmp_path_factory.mktemp("client")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    pip_command = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        directory,
        "install",
        "-qq",
        "--no-deps",
    ]
    packages = [
        *wheel_directory.glob("agentenv-*.whl"),
        *client_requirements["aarch64-apple-darwin"].split(),
    ]
    pip_options = "--no-index", "--no-compile", f"--find-links={wheel_directory}"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*pip_command, *pip_options, *packages], env=environment, check=True)
    return directory / "bin/agentenv"


@pytest.fixture
def run_client(client_executable, tmp_path):
    def run_client(*arguments, command_prefix=(), **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": tmp_path, "AGENTENV_HOME": tmp_path}
        command = [*command_prefix, client_executable, *arguments]
        return subprocess.run(
            command,
            env=environment | variables,
            cwd=tmp_path,
            input="",
            capture_output=True,
            text=True,
        )

    return run_client


@pytest.mark.slow
def test_client_platforms_resolve_to_wheels_without_node_packages(client_requirements):
    assert len(client_requirements) == 2
    for requirements in client_requirements.values():
        package_names = parse_package_names(requirements)
        assert {"click", "e2b"} <= package_names and not package_names & NODE_ONLY_PACKAGES


@pytest.mark.slow
def test_client_commands_work_without_node_packages(
    builder_node, registry, busybox_layer, run_client, tmp_path
):
    def get_stdout(*arguments):
        result = run_client(*arguments, **builder_node.sdk_environment)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    (tmp_path / "context").mkdir()
    (tmp_path / "context/file").write_text("content")
    sandbox_id = get_stdout("start", "-d")
    assert sandbox_id in get_stdout("ls")
    get_stdout("upload", sandbox_id, "context")
    assert get_stdout("exec", sandbox_id, "cat", "context/file") == "content"
    get_stdout("download", sandbox_id, "context", "copy")
    assert (tmp_path / "copy/file").read_text() == "content"
    get_stdout("snapshot", "create", sandbox_id, "--name", "saved")
    get_stdout("rm", sandbox_id)
    assert Sandbox.create("saved").files.read("context/file") == "content"

    image = registry.push_image("client", [busybox_layer])
    (tmp_path / "context/Dockerfile").write_text(f"FROM {image}\nCOPY file /file")
    get_stdout("build", "context")
    assert Sandbox.create("context").files.read("/file") == "content"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "setup", "doctor", "install", "uninstall"])
def test_node_command_is_refused_on_unsupported_architecture(run_client, command):
    result = run_client(command, command_prefix=["setarch", "i686"])
    assert result.returncode == 1
    assert result.stderr.startswith("agentenv: a node requires Linux on x86_64, but this host is")


def test_macos_on_x86_64_is_refused(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Darwin", "", "", "", "x86_64")))
    with pytest.raises(HostError, match="Darwin on x86_64"):
        require_node_platform()


def test_interpreter_packages_target_python_version_of_base_template():
    assert template_builds.GUEST_PYTHON_VERSION == debian.PYTHON_VERSION
