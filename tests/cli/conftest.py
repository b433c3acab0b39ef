"""Fixtures that run the command line as a subprocess, with pipes or in a terminal."""

import os
import shlex
import subprocess

import pytest

from tools.testbed import harness


@pytest.fixture(autouse=True)
def isolated_config_directory(tmp_path, monkeypatch):
    """Prevent tests from reading or replacing the developer's stored credentials."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


class CliProcessRunner:
    """Runs `agentenv` with a fixed environment and working directory."""

    def __init__(self, environment, working_directory):
        self.environment = environment
        self._working_directory = working_directory

    def spawn(self, *arguments, env=None, **popen_options):
        """Start the command with piped streams, and with the additional variables `env`."""
        environment = self.environment | {"PYTHONPATH": str(harness.REPOSITORY_ROOT)} | (env or {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*harness.AGENTENV_COMMAND, *arguments],
            env=environment,
            cwd=self._working_directory,
            **pipes | popen_options,
        )

    def run(self, *arguments, input=b"", **popen_options):
        """Return the exit code, stdout as bytes, and stderr as text."""
        with self.spawn(*arguments, **popen_options) as process:
            stdout, stderr = process.communicate(input)
        return process.returncode, stdout, stderr.decode()

    def __call__(self, *arguments, **popen_options):
        """Assert that the command succeeds, and return its stdout as stripped text."""
        exit_code, stdout, stderr = self.run(*arguments, **popen_options)
        assert exit_code == 0, stderr
        return stdout.decode().strip()

    def expect_failure(self, *arguments, **popen_options):
        """Assert that the command fails without a traceback, and return its stderr."""
        exit_code, _, stderr = self.run(*arguments, **popen_options)
        assert exit_code and "Traceback" not in stderr, stderr
        return stderr

    def get_completions(self, command_line):
        """Return the sorted values that bash completion offers at the end of `command_line`."""
        variables = {
            "_AGENTENV_COMPLETE": "bash_complete",
            "COMP_WORDS": command_line,
            "COMP_CWORD": str(command_line.count(" ")),
        }
        return sorted(line.removeprefix("plain,") for line in self(env=variables).split())


def _build_cli_environment(state_path):
    return {
        name: value
        for name, value in harness.build_environment(state_path).items()
        if not name.startswith(("E2B_", "SSL_CERT_FILE"))
    }


@pytest.fixture
def cli(node, isolated_config_directory, tmp_path):
    """The command line on the node's host, without stored credentials or E2B variables."""
    return CliProcessRunner(_build_cli_environment(node.state_directory.path), tmp_path)


@pytest.fixture
def remote_cli(isolated_config_directory, tmp_path):
    """The command line on a host that has no node."""
    return CliProcessRunner(_build_cli_environment(tmp_path / "missing-state"), tmp_path)


class TmuxTerminal:
    """A terminal emulated by a private tmux server."""

    def __init__(self, socket_path, environment):
        self._socket_path = socket_path
        self._environment = environment

    def run_tmux(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self._socket_path, *arguments]
        return subprocess.check_output(command, env=self._environment, text=True).strip()

    def type_line(self, line):
        self.run_tmux("send-keys", "-l", line, ";", "send-keys", "Enter")

    def read_screen(self):
        return self.run_tmux("capture-pane", "-pJ")

    def wait_for_text(self, text):
        try:
            harness.wait_until(lambda: text in self.read_screen())
        except TimeoutError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.read_screen()}")

    def get_modes(self):
        """Return the termios settings, and the alternate-screen, cursor, mouse and wrap flags."""
        output_format = "#{pane_tty} #{alternate_on} #{cursor_flag} #{mouse_any_flag} #{wrap_flag}"
        device_path, flags = self.run_tmux("display", "-p", output_format).split(" ", 1)
        return subprocess.check_output(["stty", "-gF", device_path]), flags


@pytest.fixture
def terminal(cli, tmp_path):
    """A terminal with a shell on the node's host. Its prompt shows the last exit code."""
    wrapper_path = tmp_path / "agentenv"
    wrapper_path.write_text(f'#!/bin/sh\nexec {shlex.join(harness.AGENTENV_COMMAND)} "$@"\n')
    wrapper_path.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PS1": "host $?> "}
    terminal = TmuxTerminal(tmp_path / "tmux", cli.environment | variables)
    terminal.run_tmux(
        "new-session", "-d", "-x", "120", "-y", "50", "-c", harness.REPOSITORY_ROOT, "dash", "-i"
    )
    try:
        terminal.wait_for_text("host 0>")
        yield terminal
    finally:
        terminal.run_tmux("kill-server")
