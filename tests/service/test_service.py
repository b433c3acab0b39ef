"""The single binary as a systemd service, in a container without Python."""

import os
import re
import signal
import ssl
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from tests.service.systemd_container import SERVICE_STATE_PATH, open_systemd_container
from tests.workloads import is_command_successful, run_command
from tools.testbed import harness, images, leaks, process_stats
from tools.testbed.internet import SANDBOX_DOMAIN, WEB_ADDRESS

pytestmark = pytest.mark.slow

CONFIG_PATH = f"{SERVICE_STATE_PATH}/config.toml"
CONFIG_TEMPLATE = '[pool]\nready = 0\nspares = 0\n[api]\nlisten = "localhost:{port}"\n'
QEMU_PROCESS_NAME = "qemu-system-x86"


@pytest.fixture(scope="module")
def binary_directory(tmp_path_factory):
    """A directory that contains a newly built single binary."""
    work_directory = tmp_path_factory.mktemp("package")
    command = [
        sys.executable,
        "-m",
        "PyInstaller",
        "--log-level=ERROR",
        "tools/packaging/agentenv.spec",
        f"--workpath={work_directory}/build",
        f"--distpath={work_directory}/dist",
    ]
    subprocess.run(command, cwd=harness.REPOSITORY_ROOT, check=True)
    return work_directory / "dist"


def configure_sdk(container, monkeypatch):
    """Point the SDK at the container's node, and return the variables that were set."""
    variables = container.get_sdk_environment()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture(scope="module")
def shared_container(container_rootfs, binary_directory, prepared_state_path):
    """A container with the service installed, which the tests of this module share."""
    with (
        harness.open_state_copy(prepared_state_path) as state_path,
        open_systemd_container(
            container_rootfs, {binary_directory: "/srv", state_path: SERVICE_STATE_PATH}
        ) as container,
    ):
        container.remove_python()
        container.write_file("/etc/resolv.conf", f"nameserver {harness.RESOLVER_ADDRESS}")
        container.write_file(CONFIG_PATH, CONFIG_TEMPLATE.format(port=8100))
        container.run_script("/srv/agentenv install")
        yield container


@pytest.fixture
def container(shared_container):
    """The shared container. Service overrides are removed after the test."""
    yield shared_container
    shared_container.override_service()


@pytest.fixture
def http_client(container, monkeypatch):
    """A client of the service's API. It also configures the SDK, and kills sandboxes afterward."""
    variables = configure_sdk(container, monkeypatch)
    headers = {"X-API-Key": variables["E2B_API_KEY"], "Connection": "close"}
    with httpx.Client(base_url=variables["E2B_API_URL"], headers=headers, timeout=120) as client:
        yield client
        for sandbox in client.get("/v2/sandboxes").json():
            client.delete(f"/sandboxes/{sandbox['sandboxID']}")


def test_service_is_enabled_and_hardened(container, http_client):
    unit_states = container.run_script("systemctl is-enabled agentenv agentenv.socket").split()
    assert unit_states == ["enabled"] * 2
    status_text = container.get_service_property("StatusText")
    assert status_text == "Serving at http://127.0.0.1:8100; 0 running"
    # The binary has the same guest agent, so the tools drive needs no rebuild.
    assert "Building the tools drive" not in container.read_journal()
    assert container.run_script("systemd-analyze verify /etc/systemd/system/agentenv.*") == ""
    print(container.run_script("systemd-analyze security --threshold=55 agentenv"))
    assert http_client.get("/openapi.json").json()["paths"]


def test_service_converts_image_and_builds_template(
    container, http_client, registry, busybox_layer
):
    device_member = {"type": tarfile.CHRTYPE, "devmajor": 4, "devminor": 70}
    device_layer = images.build_tar({"device": device_member})
    image = registry.push_image("service", [busybox_layer, device_layer])
    container.write_file("/root/project/Dockerfile", f"FROM {image}\nCOPY Dockerfile /copied")
    container.run_script("agentenv build /root/project")
    output = run_command(Sandbox.create("project"), "stat -c %t:%T /device; cat /copied")
    assert output.startswith("4:46\nFROM")
    exit_code, output = container.run_script_unchecked("agentenv build code-interpreter-v1")
    assert exit_code == 1 and "apt-get install python3-pip" in output


def test_hardening_permits_gateway_and_write_tracking(internet, container, http_client):
    sandbox = Sandbox.create()
    assert run_command(sandbox, "curl -s web.test") == WEB_ADDRESS
    assert is_command_successful(sandbox, f"sudo ping -c 1 -W 9 {WEB_ADDRESS}")
    _, node_pid = container.find_pids("agentenv")
    assert "userfaultfd" in subprocess.getoutput(f"ls -l /proc/{node_pid}/fd")


def test_sandboxes_and_requests_survive_slow_upgrade(container, http_client):
    sandbox = Sandbox.create()
    command = sandbox.commands.run("cat; echo done", background=True, stdin=True, timeout=0)
    command.disconnect()
    container.override_service("TimeoutStopSec=2")
    (vmm_pid,) = container.find_pids(QEMU_PROCESS_NAME)
    old_binary_path = container.run_script("readlink /usr/local/bin/agentenv")
    os.kill(vmm_pid, signal.SIGSTOP)  # Saving the sandbox now takes longer than TimeoutStopSec.
    upgrade_script = "cp /srv/agentenv /root; echo >> /root/agentenv; /root/agentenv install"
    with container.spawn_script(upgrade_script) as installer, ThreadPoolExecutor() as executor:
        harness.wait_until(
            lambda: container.get_service_property("StatusText") == "Saving sandboxes; 1 running"
        )
        response_future = executor.submit(http_client.get, f"/sandboxes/{sandbox.sandbox_id}")
        ls_future = executor.submit(container.run_script, "agentenv ls -q")
        time.sleep(3)
        assert not (response_future.done() or ls_future.done())
        os.kill(vmm_pid, signal.SIGCONT)
        assert response_future.result().json()["state"] == "running"
        assert sandbox.sandbox_id in ls_future.result()
    assert installer.returncode == 0
    sandbox.commands.close_stdin(command.pid)
    assert sandbox.commands.connect(command.pid).wait().stdout == "done\n"
    assert container.run_script("readlink /usr/local/bin/agentenv") != old_binary_path
    assert len(container.run_script("ls /usr/local/lib/agentenv").split()) == 1


def test_watchdog_restarts_only_unresponsive_node(container, http_client):
    container.override_service("WatchdogSec=4")
    container.run_script("systemctl restart agentenv")
    _, node_pid = container.find_pids("agentenv")
    time.sleep(5)
    assert leaks.is_process_running(node_pid)
    os.kill(node_pid, signal.SIGSTOP)
    harness.wait_until(lambda: not leaks.is_process_running(node_pid))
    assert http_client.get("/health").is_success
    assert container.get_service_property("NRestarts") == "1"
    journal = container.read_journal()
    assert re.search("Watchdog timeout.*most recent call first", journal, re.DOTALL)
    assert len(container.run_script("find /tmp -name '_MEI*'").split()) == 1


def test_install_rejects_environment_that_service_cannot_use(container):
    for assignment, expected_message in {
        "AGENTENV_POOL_READY=1": f"use {CONFIG_PATH}",
        "AGENTENV_HOME=/tmp/home": "outside /tmp",
        "AGENTENV_HOME=/srv/other": f"the installed service uses {SERVICE_STATE_PATH}",
    }.items():
        exit_code, output = container.run_script_unchecked(f"{assignment} agentenv install")
        assert exit_code == 1 and expected_message in output


def test_address_change_requires_reinstall_and_uninstall_keeps_data(internet, container):
    api_url = f"https://api.{SANDBOX_DOMAIN}:8101"
    container.write_file(
        CONFIG_PATH, CONFIG_TEMPLATE.format(port=8101) + f'domain = "{SANDBOX_DOMAIN}"'
    )
    exit_code, _ = container.run_script_unchecked("systemctl restart agentenv")
    assert exit_code != 0
    harness.wait_until(
        lambda: "run `agentenv install` to move the socket" in container.read_journal()
    )
    assert f"Serving at {api_url}" in container.run_script("agentenv install")
    ca_file = container.get_sdk_environment()["SSL_CERT_FILE"]
    ca_certificates = container.run_script(f"setpriv --reuid=65534 cat {ca_file}")
    tls_context = ssl.create_default_context(cadata=ca_certificates)
    assert httpx.get(f"{api_url}/health", verify=tls_context).is_success

    # The binary trusts the container's CA certificates, not those of the Python that built it.
    remote_ls_script = (
        f"AGENTENV_HOME=/none E2B_DOMAIN={SANDBOX_DOMAIN}:8101 "
        f"E2B_API_KEY=$(cat {SERVICE_STATE_PATH}/api-key) agentenv ls"
    )
    _, output = container.run_script_unchecked(remote_ls_script)
    assert "--ca" in output
    container.run_script(f"cp {ca_file} /etc/ssl/certs/ca-certificates.crt")
    container.run_script(remote_ls_script)

    container.run_script("agentenv uninstall")
    assert not container.find_pids("agentenv")
    find_script = "find /etc /usr/local /tmp /var/tmp -name '*agentenv*' ! -name '*.d'"
    assert container.run_script(find_script) == ""
    state_file_names = set(container.run_script(f"ls {SERVICE_STATE_PATH}").split())
    assert {"records.db", "api-key", "config.toml"} <= state_file_names
    for port in 8100, 8101:
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"http://127.0.0.1:{port}/health")


def test_binary_preserves_library_path_and_cleans_up_after_sigkill(
    binary_directory, state_path, tmp_path
):
    settings = {"pool_ready": 1, "pool_spares": 0, **harness.EMULATED_BACKENDS}
    command = [
        "env",
        f"TMPDIR={tmp_path}",
        "LD_LIBRARY_PATH=/custom",
        binary_directory / "agentenv",
    ]
    with harness.NodeProcess(state_path, command, **settings) as node:
        node.wait_for_pools()
        descendant_pids = process_stats.list_descendants(node.process.pid)
        assert QEMU_PROCESS_NAME in map(process_stats.read_process_name, descendant_pids)
        assert any(tmp_path.iterdir())
        node_child_pid = descendant_pids[1]  # The launcher's first descendant is the node itself.
        child_environment = Path(f"/proc/{node_child_pid}/environ").read_text().split("\0")
        assert "LD_LIBRARY_PATH=/custom" in child_environment
        node.stop(signal.SIGKILL)
        harness.wait_until(lambda: not any(map(leaks.is_process_running, descendant_pids)))
    assert not any(tmp_path.iterdir())


def test_binary_ignores_python_variables_and_working_directory(binary_directory, tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit('imported from outside the binary')")
    variables = {"PYTHONPATH": tmp_path, "PYTHONHOME": tmp_path}
    output = subprocess.check_output(
        [binary_directory / "agentenv", "--version"], env=variables, cwd=tmp_path
    )
    assert output.startswith(b"agentenv, version")


def test_install_from_pip_package_explains_how_to_build_binary(tmp_path):
    script = 'mount -t tmpfs run /run; mkdir -p /run/systemd/system; exec "$@"'
    fake_systemd_prefix = ["unshare", "--mount", "sh", "-ec", script, "sh"]
    result = subprocess.run(
        [*fake_systemd_prefix, *harness.AGENTENV_COMMAND, "install"],
        env=harness.build_environment(tmp_path),
        capture_output=True,
    )
    assert result.returncode == 1 and b"tools/package" in result.stderr


@pytest.mark.timeout(1800)
def test_service_sets_up_empty_state_directory(
    debian_mirror, container_rootfs, binary_directory, monkeypatch
):
    bind_mounts = {binary_directory: "/srv", debian_mirror: "/mnt"}
    with open_systemd_container(container_rootfs, bind_mounts) as container:
        container.remove_python()
        mirror_setting = "AGENTENV_BASE_MIRROR=deb [trusted=yes] copy:///mnt ./"
        container.override_service("TimeoutStartSec=20", f'Environment="{mirror_setting}"')
        step_titles = set()
        with container.spawn_script("/srv/agentenv install") as installer:
            while installer.poll() is None:
                step_titles.add(container.get_service_property("StatusText").partition(":")[0])
                time.sleep(1)
        assert installer.returncode == 0
        assert "Installing the base system" in step_titles
        assert '# listen = "127.0.0.1:8000"' in container.run_script(f"cat {CONFIG_PATH}")
        configure_sdk(container, monkeypatch)
        assert run_command(Sandbox.create(), "sudo python3 -c 'print(6 * 7)'") == "42"


@pytest.mark.timeout(1800)
def test_firecracker_cgroups_are_inside_service_cgroup(
    require_thorough_option, container_rootfs, binary_directory, firecracker_binaries
):
    check_command = [sys.executable, "-m", "tests.service.check_cgroup_delegation"]
    check_command += [container_rootfs, binary_directory]
    subprocess.run(
        [sys.executable, "-m", "tools.testbed.kvm_host", *check_command],
        cwd=harness.REPOSITORY_ROOT,
        check=True,
    )
