"""The conditions under which `vmm.kind = "auto"` may fall back to emulation."""

import socket
import subprocess

import pytest

from agentenv.backends import BackendChoice, check_emulation_fallback
from agentenv.config import load_config
from agentenv.errors import HostError
from agentenv.state_directory import StateDirectory
from tools.testbed.harness import AGENTENV_COMMAND, build_environment

HIDE_KVM_PREFIX = "bwrap --dev-bind / / --dev /dev".split()
SOCKET_ACTIVATION_PREFIX = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0', "sh"]
"""A command prefix that passes standard input as the listening socket, as systemd would."""
QEMU_FALLBACK_CHOICE = BackendChoice("qemu", "there is no KVM")
EXPECTED_REMEDY = 'set vmm.kind = "qemu"'


def check_fallback(state_path, vmm_choice=QEMU_FALLBACK_CHOICE, **settings):
    config = load_config(state_path / "config.toml", build_environment(state_path, settings))
    check_emulation_fallback(StateDirectory(state_path), config, vmm_choice)


def run_without_kvm(state_path, subcommand, command_prefix=(), stdin=None, **settings):
    """Run `agentenv SUBCOMMAND`, assert that it fails, and return its output."""
    result = subprocess.run(
        [*HIDE_KVM_PREFIX, *command_prefix, *AGENTENV_COMMAND, subcommand],
        env=build_environment(state_path, settings),
        stdin=stdin,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    return result.stdout + result.stderr


@pytest.mark.parametrize("address", ["127.0.0.1:0", "127.8.0.1:80", "[::1]:80", "localhost:80"])
def test_fallback_is_allowed_on_loopback(tmp_path, address):
    check_fallback(tmp_path, api_listen=address)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:80", "192.0.2.1:80"])
def test_non_loopback_address_requires_firecracker_or_explicit_qemu(tmp_path, address):
    expected_message = f"there is no KVM.* not a loopback address.*{EXPECTED_REMEDY}"
    with pytest.raises(HostError, match=expected_message):
        check_fallback(tmp_path, api_listen=address)
    check_fallback(tmp_path, api_listen=address, vmm_kind="qemu")
    check_fallback(tmp_path, BackendChoice("firecracker", "KVM is usable"), api_listen=address)


def test_serve_rejects_fallback_on_wildcard_socket_from_systemd(tmp_path):
    with socket.create_server(("0.0.0.0", 0)) as listener:
        port = listener.getsockname()[1]

        def run_server(api_listen):
            return run_without_kvm(
                tmp_path, "serve", SOCKET_ACTIVATION_PREFIX, stdin=listener, api_listen=api_listen
            )

        assert EXPECTED_REMEDY in run_server(f"0.0.0.0:{port}")
        assert "systemd listens on 0.0.0.0" in run_server(f"127.0.0.1:{port}")


@pytest.mark.parametrize("subcommand", ["setup", "doctor"])
def test_fallback_is_rejected_if_jails_directory_exists(tmp_path, subcommand):
    (tmp_path / "jails").mkdir()  # This is the only Firecracker marker that every release creates.
    output = run_without_kvm(tmp_path, subcommand)
    assert "has run Firecracker" in output
    assert EXPECTED_REMEDY in output
    check_fallback(tmp_path, vmm_kind="qemu")


@pytest.mark.production
def test_running_firecracker_marks_state_directory(prepared_state_path):
    with pytest.raises(HostError, match="has run Firecracker"):
        check_fallback(prepared_state_path)
