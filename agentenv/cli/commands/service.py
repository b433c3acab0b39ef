"""The `install` and `uninstall` commands, which manage the single binary as a systemd service."""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click

from agentenv import HOME_ENVIRONMENT_VARIABLE
from agentenv.atomic_files import write_atomically
from agentenv.cli.commands.platform_check import require_node_platform
from agentenv.cli.ui import console
from agentenv.errors import ConflictError, HostError, InvalidArgumentError
from agentenv.state_directory import StateDirectory
lazy from agentenv import backends, host_checks
lazy from agentenv.api.server.listener import join_address, resolve_listen_address
lazy from agentenv.config import ENVIRONMENT_PREFIX
lazy from agentenv.linux.pyinstaller import BUNDLE_DIRECTORY

_COMMAND_SYMLINK = Path("/usr/local/bin/agentenv")
_VERSIONS_DIRECTORY = Path("/usr/local/lib/agentenv")
_SERVICE_UNIT = Path("/etc/systemd/system/agentenv.service")
_SOCKET_UNIT = _SERVICE_UNIT.with_suffix(".socket")
_STATUS_POLL_INTERVAL_SECONDS = 0.5
# The bundled unit files contain these two values, which `install` replaces.
_DEFAULT_STATE_DIRECTORY = "/var/lib/agentenv"
_DEFAULT_LISTEN_ADDRESS = "127.0.0.1:8000"


@click.command("install")
def install_service() -> None:
    """Install or upgrade the systemd service, and start it."""
    require_node_platform()
    _require_systemd_and_root()
    if not BUNDLE_DIRECTORY:
        raise HostError(
            "only the single binary can be installed as a service; "
            "build it with `tools/package` in a checkout, and run `dist/agentenv install`"
        )
    state_directory = StateDirectory.from_environment()
    _validate_service_settings(state_directory)
    address = _resolve_numeric_listen_address(state_directory)
    config = state_directory.load_config()
    vmm = backends.choose_vmm(config)
    backends.check_emulation_fallback(state_directory, config, vmm)
    host_checks.verify_host_requirements(vmm.name)

    state_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    config_path = state_directory.path / "config.toml"
    if not config_path.exists():
        # Comment out every setting, so that the defaults of later versions apply.
        lines = (BUNDLE_DIRECTORY / config_path.name).read_text().splitlines(keepends=True)
        config_path.write_text(
            "".join(f"# {line}" if line[0].isalpha() else line for line in lines)
        )
    if _SOCKET_UNIT.exists() and f"ListenStream={address}\n" not in _SOCKET_UNIT.read_text():
        _run_systemctl("stop", _SOCKET_UNIT.name, _SERVICE_UNIT.name)
    binary_path = _install_binary()
    for unit_path, default_value, actual_value in (
        (_SERVICE_UNIT, _DEFAULT_STATE_DIRECTORY, str(state_directory.path)),
        (_SOCKET_UNIT, _DEFAULT_LISTEN_ADDRESS, address),
    ):
        unit_text = (BUNDLE_DIRECTORY / "systemd" / unit_path.name).read_text()
        _write_file(unit_path, unit_text.replace(default_value, actual_value).encode(), mode=0o644)
    _run_systemctl("daemon-reload")
    _run_systemctl("enable", _SERVICE_UNIT.name)
    _reset_failed_units()
    _restart_service()
    for old_binary_path in set(_VERSIONS_DIRECTORY.iterdir()) - {binary_path}:
        old_binary_path.unlink()
    url = state_directory.read_running_node_url()
    click.echo(f"Serving at {url}, with the settings in {config_path}.")
    click.echo("Run `agentenv env` for the client settings, or `journalctl -u agentenv` for logs.")


@click.command("uninstall")
def uninstall_service() -> None:
    """Remove the systemd service and its binary, but keep the data."""
    require_node_platform()
    _require_systemd_and_root()
    unit_paths = [path for path in (_SOCKET_UNIT, _SERVICE_UNIT) if path.exists()]
    if not unit_paths:
        raise HostError(f"there is nothing to uninstall: {_SERVICE_UNIT} does not exist")
    state_path = _read_installed_state_path()
    _run_systemctl("disable", "--now", *(path.name for path in unit_paths))
    _reset_failed_units()
    for path in unit_paths:
        path.unlink()
    _run_systemctl("daemon-reload")
    if state_path:
        StateDirectory(Path(state_path)).activation_url_path.unlink(missing_ok=True)
    if _COMMAND_SYMLINK.resolve().parent == _VERSIONS_DIRECTORY.resolve():
        _COMMAND_SYMLINK.unlink()
    data_location = state_path or "the state directory"
    click.echo(f"Uninstalled. Sandboxes, templates and settings are kept in {data_location}.")
    with suppress(FileNotFoundError):
        # Delete the binaries last, because this process may still load modules from one of them.
        shutil.rmtree(_VERSIONS_DIRECTORY)


def _require_systemd_and_root() -> None:
    if not Path("/run/systemd/system").is_dir():
        raise HostError("this host does not run systemd; run `agentenv serve` instead")
    if os.geteuid():
        raise HostError("only root can change services; run the command with sudo")


def _read_installed_state_path() -> str | None:
    with suppress(FileNotFoundError):
        return _SERVICE_UNIT.read_text().partition("AGENTENV_HOME=")[2].partition("\n")[0]
    return None


def _validate_service_settings(state_directory: StateDirectory) -> None:
    """Reject variables that the service would not inherit, and a directory that it cannot use."""
    state_path = state_directory.path
    for name in os.environ:
        if name.startswith(ENVIRONMENT_PREFIX) and name != HOME_ENVIRONMENT_VARIABLE:
            raise InvalidArgumentError(
                f"the service would not inherit {name}; unset it, and use {state_path}/config.toml"
            )
    has_safe_characters = all(char.isalnum() or char in "/._-+" for char in str(state_path))
    is_temporary = any(map(state_path.resolve().is_relative_to, ("/tmp", "/var/tmp")))
    if not has_safe_characters or is_temporary:
        raise InvalidArgumentError(
            f"a service cannot use {state_path}; set {HOME_ENVIRONMENT_VARIABLE} to a path "
            "of letters, digits and ._-+ outside /tmp and /var/tmp"
        )
    installed_state_path = _read_installed_state_path()
    if installed_state_path not in (None, str(state_path)):
        raise ConflictError(
            f"the installed service uses {installed_state_path}; "
            f"set {HOME_ENVIRONMENT_VARIABLE} to that path, or run `agentenv uninstall` first"
        )
    if state_directory.read_running_node_url() and _get_service_property("MainPID") == "0":
        raise ConflictError(f"a node is running in {state_path} outside systemd; stop it first")


def _resolve_numeric_listen_address(state_directory: StateDirectory) -> str:
    """Return `api.listen` as an IP address and a port, because socket units reject hostnames."""
    listen_address = state_directory.load_config().api.listen
    _, socket_address = resolve_listen_address(listen_address)
    host, port = socket_address[:2]
    if not port:
        raise InvalidArgumentError(
            f"a service needs a fixed port, but api.listen is {listen_address!r}; "
            f"change it in {state_directory.path}/config.toml"
        )
    return join_address(host, port)


def _write_file(path: Path, data: bytes, mode: int) -> None:
    write_atomically(path, data)
    path.chmod(mode)


def _install_binary() -> Path:
    """Copy this executable, point the `agentenv` symlink at the copy, and return the copy's path.

    Each version has a distinct file name, because a running node continues to read its own file.
    """
    data = Path(sys.executable).read_bytes()
    binary_path = _VERSIONS_DIRECTORY / f"agentenv-{hashlib.sha256(data).hexdigest()[:12]}"
    if not binary_path.exists():
        _VERSIONS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        _VERSIONS_DIRECTORY.chmod(0o755)
        _write_file(binary_path, data, mode=0o755)
    temporary_symlink = _COMMAND_SYMLINK.with_suffix(".partial")
    temporary_symlink.unlink(missing_ok=True)
    temporary_symlink.symlink_to(binary_path)
    temporary_symlink.rename(_COMMAND_SYMLINK)
    return binary_path


def _run_systemctl(*arguments: str) -> str:
    result = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise HostError(f"`systemctl {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout.strip()


def _get_service_property(name: str) -> str:
    return _run_systemctl("show", "--value", f"--property={name}", _SERVICE_UNIT.name)


def _reset_failed_units() -> None:
    with suppress(HostError):  # The units may not be loaded.
        _run_systemctl("reset-failed", _SOCKET_UNIT.name, _SERVICE_UNIT.name)


def _restart_service() -> None:
    """Restart the service, and show its status until it is ready."""
    restart_command = ["systemctl", "restart", _SERVICE_UNIT.name]
    with (
        console.track_step("Starting the service, including setup if necessary") as report_progress,
        subprocess.Popen(restart_command, stderr=subprocess.DEVNULL) as process,
    ):
        while process.poll() is None:
            report_progress(_get_service_property("StatusText"))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STATUS_POLL_INTERVAL_SECONDS)
        if process.returncode:
            journal_command = ["journalctl", "--unit=agentenv.*", "--lines=20", "--output=cat"]
            log_tail = subprocess.run(journal_command, capture_output=True, text=True).stdout
            raise HostError(
                f"the service did not start. The end of its log is:\n{log_tail.strip()}\n"
                "systemd is retrying; fix the cause and run `agentenv install` again"
            )
