"""Tests a command's output across disconnects, pauses and restarts, and reads by byte offset."""

import subprocess
import time
from contextlib import closing

import pytest
from e2b import PtySize, Sandbox, SandboxException, TimeoutException

from agentenv.cli.client.envd import EnvdClient
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.client.remote_process import RemoteProcess
from agentenv.guest.output_log import MAX_STREAM_BYTES, MAX_STREAM_MEMORY_BYTES
from tests.sandbox.test_lifecycle import freeze_guest_agent
from tests.workloads import run_command
from tools.testbed.harness import wait_until

LINE_COUNT = 100_000  # 10 MB, which exceeds the flow control window and the socket buffers.
LINE_SUFFIX = "☃" * 31  # Most byte offsets are then inside a multibyte character.
REMOUNT_READ_ONLY_COMMAND = (
    "echo u > /proc/sysrq-trigger; until grep -q ' / ext4 ro' /proc/mounts; do sleep 0.1; done"
)


def make_seq_command(line_count=LINE_COUNT):
    return f"seq -s '{LINE_SUFFIX}\n' 0 {line_count}"


def make_seq_output(line_count=LINE_COUNT):
    return f"{LINE_SUFFIX}\n".join(map(str, range(line_count + 1))) + "\n"


def get_output(node, sandbox, pid, **query):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}/commands/{pid}/output", params=query)


def start_stalled_command(node, sandbox):
    """Start a command whose client reads nothing, and wait until all buffers are full."""
    handle = sandbox.commands.run(make_seq_command(), background=True, timeout=0)
    output_lengths = [0]

    def is_stalled():
        time.sleep(0.2)
        response = get_output(node, sandbox, handle.pid, limit=0)
        output_lengths.append(int(response.headers["Output-Length"]))
        # TCP's buffers grow in steps, so one interval without progress is not yet a stall.
        return output_lengths[-1] > 1 << 20 and output_lengths[-6:] == output_lengths[-1:] * 6

    wait_until(is_stalled, 120)
    assert output_lengths[-1] < len(make_seq_output().encode())
    return handle


def read_max_send_queue_bytes():
    """Return the largest Send-Q, in bytes, of the TCP sockets in the test's network namespace."""
    rows = subprocess.check_output(["ss", "-Htn"], text=True).splitlines()
    return max(int(row.split()[2]) for row in rows)


def read_until_error(handle, error_pattern):
    """Return the stdout that `handle` receives before an error that matches `error_pattern`."""
    chunks = []
    with pytest.raises(SandboxException, match=error_pattern):
        handle.wait(on_stdout=chunks.append)
    return "".join(chunks)


def run_detached(sandbox, command):
    """Run `command` to completion with no client attached, and return its PID."""
    handle = sandbox.commands.run(f"read; {command}", background=True, stdin=True, timeout=0)
    handle.disconnect()
    sandbox.commands.send_stdin(handle.pid, "\n")
    wait_until(lambda: handle.pid not in [process.pid for process in sandbox.commands.list()], 120)
    return handle.pid


def assert_same_text(actual, expected):
    """Compare lengths and hashes, because pytest takes minutes to diff megabytes of text."""
    assert (len(actual), hash(actual)) == (len(expected), hash(expected))


@pytest.mark.slow
def test_stream_is_replayed_after_pause_of_unresponsive_guest(sandbox):
    handle = sandbox.commands.run("echo first; read; echo last", background=True, stdin=True)
    freeze_guest_agent(sandbox, 6)
    sandbox.pause()
    assert read_until_error(handle, "captured while it was unresponsive") == "first\n"
    sandbox.connect().commands.send_stdin(handle.pid, "\n")
    assert sandbox.commands.connect(handle.pid).wait().stdout == "first\nlast\n"


@pytest.mark.slow
def test_slow_reader_gets_each_byte_once_across_restart(start_node):
    node = start_node(pool_ready=0, pool_spares=0)
    sandbox = Sandbox.create()
    handle = start_stalled_command(node, sandbox)
    node.restart()
    first_part = read_until_error(handle, "the node is restarting")
    second_part = sandbox.commands.connect(handle.pid).wait().stdout
    assert_same_text(first_part + second_part, make_seq_output())


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.slow_in_production
def test_slow_reader_gets_each_byte_once_across_pause(node, sandbox):
    handle = start_stalled_command(node, sandbox)
    sandbox.pause()
    second_part = sandbox.connect().commands.connect(handle.pid).wait().stdout
    assert_same_text(read_until_error(handle, "paused") + second_part, make_seq_output())


@pytest.mark.slow
def test_disconnect_after_pause_reports_unread_output(node, sandbox):
    handle = start_stalled_command(node, sandbox)
    sandbox.pause()
    handle.disconnect()
    wait_until(lambda: read_max_send_queue_bytes() < 1 << 16)  # The SDK closes asynchronously.
    with pytest.raises(
        SandboxException, match=r"lost output: a client disconnected with at least \d+ bytes"
    ):
        sandbox.connect().commands.connect(handle.pid)
    assert sandbox.commands.connect(handle.pid).wait().stdout.endswith(f"\n{LINE_COUNT}\n")
    assert get_output(node, sandbox, handle.pid, limit=4).text == "0☃"


@pytest.mark.slow
def test_connect_replays_stream_after_client_disconnect(node, sandbox):
    handle = start_stalled_command(node, sandbox)
    assert next(iter(handle))[0].startswith("0☃")
    handle.disconnect()
    assert_same_text(sandbox.commands.connect(handle.pid).wait().stdout, make_seq_output())


def test_connect_replays_unread_result_in_order(sandbox):
    command = "for n in 1 2 3; do echo $n; sleep 0.05; echo e$n >&2; sleep 0.05; done"
    chunks = []
    handle = sandbox.commands.run(command, background=True)
    handle.wait(on_stdout=chunks.append, on_stderr=chunks.append)
    replayed_chunks = [
        stdout or stderr for stdout, stderr, _ in sandbox.commands.connect(handle.pid)
    ]
    assert "".join(replayed_chunks) == "".join(chunks)
    assert sorted("".join(replayed_chunks).split()) == ["1", "2", "3", "e1", "e2", "e3"]


@pytest.mark.slow
def test_terminal_does_not_replay_output_before_idle_period(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    terminal_output = bytearray()
    chunks = iter(terminal)
    for keystrokes, expected_line, idle_seconds in (
        (b"echo $((6*7))\n", b"42", 1.5),
        (b"id -un\n", b"user", 0),
    ):
        sandbox.pty.send_stdin(terminal.pid, keystrokes)
        while expected_line + b"\r\n" not in terminal_output:
            terminal_output.extend(next(chunks)[2])
        time.sleep(idle_seconds)
    terminal.disconnect()
    sandbox.pty.send_stdin(terminal.pid, b"exit\n")
    terminal_output.clear()
    sandbox.pty.connect(terminal.pid).wait(on_pty=terminal_output.extend)
    assert b"exit" in terminal_output
    assert b"42" not in terminal_output


@pytest.mark.portable
def test_output_route_reads_by_offset(node, sandbox):
    command = "printf 0123456789; printf '\\377' >&2; read; exit 3"
    pid = sandbox.commands.run(command, background=True, stdin=True).pid
    wait_until(lambda: get_output(node, sandbox, pid, stream="stderr").content == b"\xff")
    response = get_output(node, sandbox, pid, offset=2, limit=3)
    assert (response.text, response.headers["Output-Length"]) == ("234", "10")
    assert response.headers["Output-Complete"] == "false"
    sandbox.commands.close_stdin(pid)
    wait_until(lambda: not sandbox.commands.list())
    response = get_output(node, sandbox, pid, offset=10)
    assert (response.status_code, response.text, response.headers["Exit-Code"]) == (200, "", "3")
    assert response.headers["Output-Complete"] == "true"
    for requested_pid, query, expected_status, expected_message in [
        (pid, {"offset": 11}, 416, "beyond the 10 bytes"),
        (pid, {"offset": -1}, 400, "offset must be"),
        (pid, {"stream": "stdin"}, 400, "stream must be"),
        (pid, {"stream": "pty"}, 400, "has no pty"),
        ("x", {}, 400, "pid must be"),
        (99999, {}, 404, "pid 99999 not found"),
    ]:
        response = get_output(node, sandbox, requested_pid, **query)
        assert response.status_code == expected_status
        assert expected_message in response.json()["message"]
    path = f"/sandboxes/{sandbox.sandbox_id}/commands/{pid}/output"
    assert node.http.get(path, headers={"X-API-Key": "wrong"}).status_code == 401


@pytest.mark.slow
def test_output_beyond_stream_limit_is_reported(node, sandbox):
    pid = run_detached(sandbox, f"echo lost; echo first; head -c {MAX_STREAM_BYTES - 6} /dev/zero")
    with pytest.raises(SandboxException, match="lost output: 5 bytes of stdout before offset 5"):
        sandbox.commands.connect(pid)
    response = get_output(node, sandbox, pid, offset=4)
    assert (response.status_code, response.headers["Output-Start"]) == (410, "5")
    assert response.headers["Output-Length"] == str(MAX_STREAM_BYTES + 5)
    assert get_output(node, sandbox, pid, offset=5, limit=7).content == b"first\n\0"
    assert get_output(node, sandbox, pid, offset=MAX_STREAM_BYTES - 2).content == bytes(7)
    assert next(iter(sandbox.commands.connect(pid)))[0].startswith("first\n\0")
    assert int(run_command(sandbox, "grep RssAnon /proc/1/status").split()[1]) < 24 << 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault_command",
    [
        "fallocate -l $(($(df -B1 --output=avail / | tail -1) - (8 << 20))) /filler",
        REMOUNT_READ_ONLY_COMMAND,
    ],
    ids=["full", "read-only"],
)
def test_unwritable_disk_retains_tail_and_reports_loss(sandbox, fault_command):
    run_command(sandbox, fault_command, user="root")
    expected = "".join(f"{number}\n" for number in range(1, 400_001))
    assert_same_text(sandbox.commands.run("seq 400000").stdout, expected)
    pid = run_detached(sandbox, "seq 400000")
    dropped_bytes = len(expected) - MAX_STREAM_MEMORY_BYTES
    with pytest.raises(SandboxException, match=f" {dropped_bytes} bytes of"):
        sandbox.commands.connect(pid)
    assert_same_text(
        sandbox.commands.connect(pid).wait().stdout, expected[-MAX_STREAM_MEMORY_BYTES:]
    )


@pytest.mark.slow
def test_cli_attach_reports_dropped_output_and_continues(node, sandbox, capfd):
    run_command(sandbox, REMOUNT_READ_ONLY_COMMAND, user="root")
    pid = run_detached(sandbox, f"head -c {MAX_STREAM_MEMORY_BYTES + 9} /dev/zero; exit 4")
    envd_client = EnvdClient(NodeClient(), sandbox.sandbox_id)
    with closing(RemoteProcess.attach(envd_client, pid)) as process:
        received_bytes = sum(len(data) for _, data in process.iterate_output())
    assert (received_bytes, process.exit_code) == (MAX_STREAM_MEMORY_BYTES, 4)
    assert "lost output: 9 bytes of stdout" in capfd.readouterr().err


@pytest.mark.slow
def test_timeout_after_shell_exit_leaves_children_running(node, sandbox):
    child_command = (
        f"until [ -e go ]; do sleep 0.1; done; {make_seq_command(5000)} && touch written; sleep 300"
    )
    handle = sandbox.commands.run(f"({child_command}) & echo hi", background=True, timeout=1)
    with pytest.raises(TimeoutException):
        handle.wait()
    time.sleep(0.5)  # The guest's timer starts later than the client's.
    sandbox.files.write("go", "")
    wait_until(lambda: sandbox.files.exists("written"), 10)
    wait_until(lambda: get_output(node, sandbox, handle.pid).text == "hi\n" + make_seq_output(5000))
    assert sandbox.commands.kill(handle.pid)
    wait_until(lambda: run_command(sandbox, "pgrep -c sleep; true") == "0", 10)
