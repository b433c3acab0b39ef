"""Tests envd's process service: commands, standard input and terminals."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from agentenv import connect_framing
from tests.workloads import run_command
from tools.testbed.harness import wait_until


def send_start_request(envd_client, message):
    headers = {"Content-Type": connect_framing.STREAM_CONTENT_TYPE}
    return envd_client.post(
        "/process.Process/Start", content=connect_framing.encode_frame(message), headers=headers
    )


@pytest.mark.portable
def test_command_reports_output_and_exit_code(sandbox):
    with pytest.raises(CommandExitException) as exc_info:
        sandbox.commands.run("echo 'öut ☃'; echo err > /dev/stderr; exit 7")
    result = exc_info.value
    assert (result.stdout, result.stderr, result.exit_code) == ("öut ☃\n", "err\n", 7)


def test_command_uses_requested_user_directory_and_environment(node):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox", "PATH": "/opt:/usr/bin"})
    assert run_command(sandbox, "echo $(id -nG) $PWD $(umask)") == "user sudo /home/user 0022"
    assert (
        run_command(sandbox, "echo $(id -u) $PWD $HOME", user="root", cwd="/tmp") == "0 /tmp /root"
    )
    special_characters = "$(false) 'x' \"y\"\n☃"
    assert (
        run_command(sandbox, 'echo "$A $B $PATH"', envs={"B": special_characters})
        == f"sandbox {special_characters} /opt:/usr/bin"
    )
    assert run_command(sandbox, "grep CapEff /proc/self/status; trap -p") == "CapEff:\t" + "0" * 16
    assert run_command(sandbox, "nice") == "0"


def test_invalid_command_is_rejected_with_cause(sandbox):
    with pytest.raises(AuthenticationException, match="invalid username: 'nemo'"):
        run_command(sandbox, "true", user="nemo")
    with pytest.raises(InvalidArgumentException, match="'/nowhere' does not exist"):
        run_command(sandbox, "true", cwd="/nowhere")
    with pytest.raises(InvalidArgumentException, match="null byte"):
        run_command(sandbox, "echo \0")
    with pytest.raises(InvalidArgumentException, match="Argument list too long"):
        run_command(sandbox, "#" * 200_000)
    assert run_command(sandbox, "id -un") == "user"


def test_missing_program_exits_with_127(envd_client):
    body = send_start_request(envd_client, b'{"process": {"cmd": "no-such-shell"}}').content
    assert b'"exitCode": 127' in body
    assert body.endswith(connect_framing.encode_end_frame())


@pytest.mark.parametrize("message", [b"", b"[]", b'{"process": {"cmd": 1}}', b'{"process": 1}'])
def test_malformed_start_request_is_invalid_argument(envd_client, message):
    assert send_start_request(envd_client, message).json()["code"] == "invalid_argument"


def test_unknown_request_fields_are_ignored(envd_client):
    message = b'{"process": {"cmd": "echo", "args": ["hi"], "future": [1]}, "future": {"a": 1}}'
    assert b'"stdout":"aGkK"' in send_start_request(envd_client, message).content
    response = envd_client.post(
        "/filesystem.Filesystem/CreateWatcher", json={"path": "/", "future": 1}
    )
    # A field's snake case name is valid in Protobuf's JSON, so it must not be ignored.
    body = {"watcher_id": response.json()["watcherId"]}
    assert envd_client.post("/filesystem.Filesystem/RemoveWatcher", json=body).status_code == 200


def test_kill_terminates_only_descendants_in_same_session(sandbox):
    command = "sleep 1001 & setsid sleep 1002 & set -m; sleep 1003 & sleep 0.3; echo; wait"
    handle = sandbox.commands.run(command, background=True)
    next(iter(handle))
    assert handle.kill()
    with pytest.raises(CommandExitException) as exc_info:
        handle.wait()
    assert (exc_info.value.exit_code, exc_info.value.error) == (-1, "signal: killed")
    assert run_command(sandbox, "ps -C sleep -o args=") == "sleep 1002"
    assert not handle.kill()


@pytest.mark.slow
def test_timeout_kills_command_after_client_disconnect(sandbox):
    sandbox.commands.run("sleep 1001 & wait", background=True, timeout=1).disconnect()
    sandbox.commands.run("sleep 1002", background=True, timeout=0).disconnect()
    with pytest.raises(TimeoutException):
        run_command(sandbox, "sleep 1003 & wait", timeout=1)
    wait_until(lambda: run_command(sandbox, "ps -C sleep -o args=") == "sleep 1002", 5)


def test_end_event_waits_for_output_of_background_children(sandbox):
    assert run_command(sandbox, "(sleep 0.3; echo late) & echo early") == "early\nlate"


def test_stdin_is_delivered_and_closed(sandbox):
    text = "x" * 300_000
    handle = sandbox.commands.run("md5sum", background=True, stdin=True)
    sandbox.commands.send_stdin(handle.pid, text)
    sandbox.commands.close_stdin(handle.pid)
    assert handle.wait().stdout.split()[0] == hashlib.md5(text.encode()).hexdigest()
    assert run_command(sandbox, "cat") == ""


def test_streamed_input_is_delivered_incrementally(sandbox):
    handle = sandbox.commands.run(
        "read a; touch seen; read b; echo $a $b", background=True, stdin=True
    )

    def generate_lines():
        yield b"one\n"
        wait_until(lambda: sandbox.files.exists("seen"), 10)
        yield b"two\n"

    sandbox.commands.stream_input(handle.pid, generate_lines())
    assert handle.wait().stdout == "one two\n"


def test_terminal_supports_resize_job_control_and_exit_code(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    terminal_output = bytearray()

    def send_keys_and_expect_output(keystrokes, expected_output):
        sandbox.pty.send_stdin(terminal.pid, keystrokes)
        for _, _, chunk in terminal:
            terminal_output.extend(chunk)
            if expected_output in terminal_output:
                return
        raise AssertionError(terminal_output)

    send_keys_and_expect_output(b"stty size; stat -c %U $(tty)\n", b"24 80\r\nuser")
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=120))
    send_keys_and_expect_output(b"stty size\n", b"50 120")
    send_keys_and_expect_output(b"sh -c 'echo $((6 * 7)); exec sleep 100'\n", b"42")
    send_keys_and_expect_output(b"\x03", b"^C")
    with pytest.raises(SandboxException, match="has a terminal"):
        sandbox.commands.send_stdin(terminal.pid, "x")
    sandbox.pty.send_stdin(terminal.pid, b"sleep 100 & exit 5\n")
    with pytest.raises(CommandExitException) as exc_info:
        terminal.wait()
    assert exc_info.value.exit_code == 5


def test_fork_inherits_terminal(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    terminal_output = bytearray()
    sandbox.pty.send_stdin(terminal.pid, b"value=inherited; touch set\n")
    wait_until(lambda: sandbox.files.exists("set"))
    (child,) = sandbox.fork()
    child.pty.send_stdin(terminal.pid, b"echo ${value^^}; exit\n")
    child.pty.connect(terminal.pid).wait(on_pty=terminal_output.extend)
    assert b"INHERITED" in terminal_output
    assert sandbox.pty.kill(terminal.pid)


@pytest.mark.slow
def test_stalled_reader_loses_no_output_and_blocks_no_other_command(sandbox):
    stalled_handle = sandbox.commands.run("head -c 30M /dev/zero", background=True)
    time.sleep(1)  # Let all buffers between the command and the client fill.
    assert run_command(sandbox, "ps -C head -o comm=") == "head"
    assert len(stalled_handle.wait().stdout) == 30 << 20


@pytest.mark.slow
def test_base_template_has_expected_programs(sandbox):
    script = """set -e
        for program in python python3 pip node npm gcc curl git tput ss pgrep; do
            type $program > /dev/null
        done
        ! type mcp-gateway 2> /dev/null
        [ -x /usr/lib/git-core/git-daemon ] && [ -w /usr/local/lib ] && [ -e /dev/pts/ptmx ]
        sudo -n id -u; tput -T xterm-256color colors; getent hosts $(hostname) | cut -c-9
        node -p 6*7
    """
    result = sandbox.commands.run(script)
    assert (result.stdout.split(), result.stderr) == (["0", "256", "127.0.0.1", "42"], "")


@pytest.mark.slow
def test_100_mb_on_stdout_and_stderr_is_delivered_intact(sandbox):
    md5sum_output = run_command(
        sandbox, "seq 200000 > a; for i in {1..80}; do cat a; done > b; md5sum < b"
    )
    result = sandbox.commands.run("cat b & cat b >&2; wait", timeout=200)
    for output in result.stdout, result.stderr:
        assert len(output) > 100_000_000
        assert hashlib.md5(output.encode()).hexdigest() == md5sum_output.split()[0]


@pytest.mark.slow
def test_concurrent_short_commands_lose_no_output(sandbox, select_size):
    numbers = range(select_size(250, 1000))
    with ThreadPoolExecutor(8) as executor:
        outputs = list(
            executor.map(lambda number: run_command(sandbox, f"printf {number}"), numbers)
        )
    assert outputs == [str(number) for number in numbers]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("exec python3 -c 'x = [bytearray(1 << 20) for _ in range(999)]'", CommandExitException),
        ("f() { f & f & wait; }; f 2> /dev/null", (CommandExitException, TimeoutException)),
        ("while :; do :; done & while :; do :; done", TimeoutException),
    ],
    ids=["memory", "processes", "cpu"],
)
def test_guest_recovers_from_resource_exhaustion(sandbox, command, expected_error):
    with pytest.raises(expected_error):
        run_command(sandbox, command, timeout=30 if expected_error is CommandExitException else 5)
    wait_until(lambda: not sandbox.commands.list(), 60)
    assert run_command(sandbox, "echo alive") == "alive"


@pytest.mark.slow
def test_unread_output_uses_bounded_memory(sandbox):
    def read_agent_memory_mb():
        return int(run_command(sandbox, "grep RssAnon /proc/1/status").split()[1]) / 1024

    initial_memory_mb = read_agent_memory_mb()
    for _ in range(30):
        handle = sandbox.commands.run("read; head -c 1000K /dev/zero", background=True, stdin=True)
        handle.disconnect()
        run_command(sandbox, "true")
        sandbox.commands.send_stdin(handle.pid, "\n")
    wait_until(lambda: not sandbox.commands.list())
    assert read_agent_memory_mb() - initial_memory_mb < 20
    assert len(sandbox.commands.connect(handle.pid).wait().stdout) == 1000 << 10
