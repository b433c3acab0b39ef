"""Interactive use of the command line, in a terminal that tmux emulates."""

import os
import signal

import pytest
from e2b import Sandbox

from tools.testbed import process_stats

pytestmark = pytest.mark.slow


def test_shell_supports_resize_interrupt_detach_and_reattach(terminal, node):
    initial_modes = terminal.get_modes()
    terminal.type_line("agentenv start")
    terminal.wait_for_text("~ $")
    sandbox_id = node.http.get("/v2/sandboxes").json()[0]["sandboxID"]
    terminal.run_tmux("resize-window", "-x", "110", "-y", "45")
    terminal.type_line("exit_code=$((6 * 7)); until stty size | grep 110; do :; done")
    terminal.wait_for_text("45 110")
    terminal.type_line("sh -c 'echo sleeping $((1 + 1)); exec sleep 100'")
    terminal.wait_for_text("sleeping 2")
    terminal.run_tmux("send-keys", "C-c")
    terminal.wait_for_text("^C\n~ $")
    terminal.type_line(r"printf '\e[?1049h\e[?25l\e[?1000hfull %s\n' screen")
    terminal.wait_for_text("full screen")
    assert terminal.get_modes()[1] == "1 0 1 1"
    terminal.run_tmux("send-keys", "exit $exit_code", "C-]")
    terminal.wait_for_text(f"Reattach with `agentenv connect {sandbox_id}`.\nhost 0>")
    assert terminal.get_modes() == initial_modes

    Sandbox.pause(sandbox_id)
    terminal.type_line(f"clear; agentenv connect {sandbox_id[:4]}")
    terminal.wait_for_text("Reattached to the shell")
    terminal.type_line("")
    terminal.wait_for_text("host 42>")

    terminal.type_line(f"clear; agentenv connect -u root {sandbox_id}")
    terminal.wait_for_text("~ #")
    assert terminal.get_modes() != initial_modes
    host_shell_pid = int(terminal.run_tmux("display", "-p", "#{pane_pid}"))
    (client_pid,) = process_stats.list_descendants(host_shell_pid)
    os.kill(client_pid, signal.SIGTERM)
    terminal.wait_for_text("host 143>")
    assert terminal.get_modes() == initial_modes

    terminal.type_line("clear; agentenv top")
    terminal.wait_for_text("Press q to quit")
    terminal.wait_for_text(sandbox_id)
    terminal.type_line("q")
    terminal.wait_for_text("host 0>")
    terminal.type_line(f"agentenv ls; agentenv connect {sandbox_id}")
    terminal.wait_for_text("TEMPLATE  STATE")
    terminal.wait_for_text("Reattached to the shell")
    Sandbox.kill(sandbox_id)
    terminal.wait_for_text("host 1>")
    assert terminal.get_modes() == initial_modes


def test_start_without_terminal_creates_no_sandbox(cli, node):
    assert "--detach" in cli.expect_failure("start")
    assert node.http.get("/v2/sandboxes").json() == []
