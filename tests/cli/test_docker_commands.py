"""The commands that follow Docker's conventions: `ps`, `run`, `cp`, `inspect` and `kill`."""

import json
import os
import re
import signal
import subprocess

import pytest
from e2b import Sandbox

from agentenv.cli.commands.transfers import parse_copy_operand
from tests.workloads import is_command_successful, run_command
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow

DOCKER_COMMANDS = {"ps", "run", "cp", "inspect", "kill"}


def list_sandbox_ids(node):
    return [sandbox["sandboxID"] for sandbox in node.http.get("/v2/sandboxes").json()]


def test_commands_appear_in_help_and_completion(cli, sandbox):
    assert set(re.findall(r"^  (\w+) ", cli("--help"), re.MULTILINE)) >= DOCKER_COMMANDS
    assert set(cli.get_completions("agentenv ")) >= DOCKER_COMMANDS
    assert cli.get_completions("agentenv run --rm b") == ["base"]
    for command in "inspect", "kill":
        assert cli.get_completions(f"agentenv {command} ") == [sandbox.sandbox_id]
    assert cli.get_completions("agentenv cp file i") == [f"{sandbox.sandbox_id}:"]
    assert cli.get_completions("agentenv cp ./") == ["file,./"]


def test_ps_lists_paused_sandboxes_only_with_all(cli):
    paused_sandbox = Sandbox.create()
    paused_sandbox.pause()
    assert "ps -a" in cli.run("ps", "-o", "table")[2]
    running_id = Sandbox.create(metadata={"role": "worker"}).sandbox_id
    assert cli("ps", "-q") == running_id
    assert cli("ps", "-aq").split() == [running_id, paused_sandbox.sandbox_id]
    assert cli("ps", "--all", "-q", "-m", "role=worker") == running_id
    assert json.loads(cli("ps", "-a")) == json.loads(cli("ls"))


def test_run_returns_output_and_exit_code_and_keeps_sandbox(cli, node):
    run_options = "-u", "root", "-w", "/tmp", "-m", "role=worker", "--timeout", "10m"
    env_options = "-e", "A=b=c", "-e", "INHERITED", "-e", "UNSET_VARIABLE"
    script = 'cat; printf "%s|" "$@" $PWD $USER $A $INHERITED ${UNSET_VARIABLE-unset}; '
    script += "echo error >&2; exit 7"
    argv = "sh", "-c", script, "sh", "--rm", "-d", "--help"
    result = cli.run(
        "run", *run_options, *env_options, "base", *argv, input=b"unread", env={"INHERITED": "x"}
    )
    assert result == (7, b"--rm|-d|--help|/tmp|root|b=c|x|unset|", "error\n")
    (sandbox_id,) = list_sandbox_ids(node)
    details = Sandbox.get_info(sandbox_id)
    assert details.metadata == {"role": "worker"}
    assert (details.end_at - details.started_at).total_seconds() >= 599


def test_run_rm_deletes_sandbox_after_exit_failure_or_interrupt(cli, node):
    data = bytes(range(256)) * 100
    assert cli.run("run", "--rm", "-i", "base", "cat", input=data) == (0, data, "")
    assert cli.run("run", "--rm", "base", "nonexistent-program")[0] == 127
    assert cli.run("run", "--rm", "-w", "/nonexistent", "base", "true")[0] == 125
    assert cli.run("run", "--rm", "nonexistent-template", "true")[0] == 125
    with cli.spawn("run", "--rm", "base", "sh", "-c", "echo; exec sleep 100") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert list_sandbox_ids(node) == []


def test_run_tty_and_interactive_work_separately_without_terminal(cli):
    assert cli("run", "--rm", "-t", "base", "stty", "size") == "24 80"
    assert cli.run("run", "--rm", "-i", "base", input=b"echo $((6 * 7)); exit 3")[:2] == (
        3,
        b"42\n",
    )


def test_run_detach_leaves_command_running(cli):
    script = "head -c 2M /dev/zero; pwd > ~/started; exec sleep 100"
    sandbox = Sandbox.connect(cli("run", "-d", "-w", "/tmp", "base", "sh", "-c", script))
    wait_until(lambda: is_command_successful(sandbox, "pgrep -x sleep"))
    assert sandbox.files.read("started") == "/tmp\n"
    assert Sandbox.connect(cli("run", "-d", "base")).commands.list() == []


def test_run_opens_shell_in_terminal(cli, terminal, node):
    initial_modes = terminal.get_modes()
    terminal.type_line("agentenv run --rm base")
    terminal.wait_for_text("~ $")
    terminal.type_line("exit 42")
    terminal.wait_for_text("host 42>")
    assert list_sandbox_ids(node) == []

    terminal.type_line("clear; agentenv run -it --rm base sh -c 'stty size; read x; exit $x'")
    terminal.wait_for_text("50 120")
    terminal.run_tmux("send-keys", "C-]")
    terminal.wait_for_text("--rm now takes effect when the sandbox times out.\nhost 0>")
    (sandbox_id,) = list_sandbox_ids(node)
    terminal.type_line(f"clear; agentenv connect {sandbox_id}")
    terminal.wait_for_text("Reattached to the shell")
    terminal.type_line("43")
    terminal.wait_for_text("host 43>")

    sandbox_id = cli("run", "-dit", "-u", "root", "base")
    terminal.type_line(f"clear; agentenv connect {sandbox_id}")
    terminal.wait_for_text("Reattached to the shell")
    terminal.type_line("exit $((44 + $(id -u)))")
    terminal.wait_for_text("host 44>")
    assert terminal.get_modes() == initial_modes


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("-d --rm base true", "--rm and --detach cannot be used together"),
        ("--rm --on-timeout pause base true", "cannot be used together"),
        ("-d -u root base", "require COMMAND"),
        ("--disk-mb 4096 base true", "requires --cold"),
        ("-it base true", "must be a terminal"),
        ("base", "must be a terminal"),
        ("base --rm", "must come before TEMPLATE"),
        ("-m 512m base true", "is not NAME=VALUE"),
        ("-p 80:80 base true", "No such option"),
    ],
)
def test_run_rejects_unsupported_options_before_creating(cli, node, arguments, expected_message):
    assert expected_message in cli.expect_failure("run", *arguments.split())
    assert list_sandbox_ids(node) == []


@pytest.mark.parametrize(
    ("text", "expected_operand"),
    [
        ("abc:/etc/hosts", ("abc", "/etc/hosts")),
        ("abc:etc/a:b", ("abc", "/etc/a:b")),
        ("abc:.", ("abc", "/.")),
        ("file", (None, "file")),
        ("./a:b", (None, "./a:b")),
        (".a:b", (None, ".a:b")),
        ("/a:b", (None, "/a:b")),
        ("directory/a:b", (None, "directory/a:b")),
    ],
)
def test_cp_operand_with_colon_is_local_only_if_explicit(text, expected_operand):
    assert parse_copy_operand(text) == expected_operand


# This script creates the same files in the sandbox and on the client.
CREATE_FILES_SCRIPT = """
    mkdir -p source/tree/nested source/~ output/directory/tree output/conflict/tree
    cd source; echo new | tee file a:b ./~/file tree/nested/file > /dev/null
    ln -s file link; ln -s tree tree-link
    cd ../output; echo old | tee file directory/tree/kept conflict/tree/nested > /dev/null
"""
# Each case is a source, a destination, and a path that must then have the source's contents.
SUCCESSFUL_COPIES = [
    ("file", "created", "created"),
    ("file", "file", "file"),
    ("file", "~", "./~"),
    ("~", "directory", "directory/~/file"),
    ("a:b", "directory", "directory/a:b"),
    ("tree", "created-tree", "created-tree/nested/file"),
    ("tree", "created-with-slash/", "created-with-slash/nested/file"),
    ("tree", "directory", "directory/tree/nested/file"),
    ("tree/.", "directory", "directory/nested/file"),
    ("tree-link/", "resolved-tree", "resolved-tree/nested/file"),
]
REJECTED_COPIES = [
    ("file", "missing/", "does not exist"),
    ("file", "missing/file", "does not exist"),
    ("tree", "missing/tree", "does not exist"),
    ("tree", "file", "is not a directory"),
    ("tree", "conflict", "directory"),
]


@pytest.mark.parametrize("direction", ["to-sandbox", "from-sandbox"])
def test_cp_follows_docker_rules(cli, sandbox, tmp_path, direction):
    def run_locally(script):
        return subprocess.check_output(script, shell=True, cwd=tmp_path, text=True).strip()

    def run_in_output_directory(script):
        script = f"cd output && {script}"
        return run_command(sandbox, script) if direction == "to-sandbox" else run_locally(script)

    def build_operands(source, destination):
        roots = ".", f"{sandbox.sandbox_id[:8]}:home/user"
        source_root, destination_root = roots if direction == "to-sandbox" else reversed(roots)
        return f"{source_root}/source/{source}", f"{destination_root}/output/{destination}"

    run_command(sandbox, CREATE_FILES_SCRIPT)
    run_locally(CREATE_FILES_SCRIPT)
    for source, destination, expected_message in REJECTED_COPIES:
        assert expected_message in cli.expect_failure("cp", *build_operands(source, destination))
    assert (
        run_in_output_directory("test ! -e missing && cat file conflict/tree/nested") == "old\nold"
    )

    for source, destination, expected_path in SUCCESSFUL_COPIES:
        assert cli("cp", *build_operands(source, destination)) == ""
        assert run_in_output_directory(f"cat {expected_path}") == "new"
    assert run_in_output_directory("cat directory/tree/kept") == "old"

    for name, target in ("link", "file"), ("tree-link", "tree"):
        cli("cp", *build_operands(name, "directory"))
        assert run_in_output_directory(f"readlink directory/{name}") == target
    cli("cp", "-L", *build_operands("link", "resolved"))
    assert run_in_output_directory("test ! -L resolved && cat resolved") == "new"


def test_cp_sets_owner_and_rejects_unsupported_operands(cli, sandbox, tmp_path):
    remote_path = f"{sandbox.sandbox_id}:/etc/hosts"
    (tmp_path / "file").write_text("content")
    cli("cp", "file", f"{sandbox.sandbox_id}:/tmp/default")
    cli("cp", "-u", "root", "file", f"{sandbox.sandbox_id}:/tmp/root")
    assert run_command(sandbox, "stat -c %U /tmp/default /tmp/root").split() == ["user", "root"]
    for arguments, expected_message in [
        (("file", "copy"), "must be SANDBOX:PATH"),
        (("a:b", remote_path), "between sandboxes is not supported"),
        ((remote_path, "-"), "tar stream is not supported"),
        (("-u", "root", remote_path, "copy"), "--user applies only"),
        ((f"{sandbox.sandbox_id}:", "copy"), "path is empty"),
        ((f"{sandbox.sandbox_id}:nonexistent", "copy"), "'/nonexistent' does not exist"),
    ]:
        assert expected_message in cli.expect_failure("cp", *arguments)
    assert os.listdir(tmp_path) == ["file"]


def test_inspect_prints_array_and_hides_tokens_by_default(cli, node):
    running_id = Sandbox.create(network={"allow_public_traffic": False}).sandbox_id
    paused_id = Sandbox.create().sandbox_id
    Sandbox.pause(paused_id)
    expected_details = node.http.get(f"/sandboxes/{running_id}").json()
    assert json.loads(cli("inspect", "--show-tokens", running_id)) == [expected_details]

    del expected_details["envdAccessToken"], expected_details["trafficAccessToken"]
    running_details, paused_details = json.loads(cli("inspect", running_id[:12], paused_id))
    assert running_details == expected_details
    assert (paused_details["sandboxID"], paused_details["state"]) == (paused_id, "paused")

    exit_code, stdout, stderr = cli.run("inspect", "unknown", running_id)
    assert (exit_code, json.loads(stdout)) == (1, [expected_details])
    assert "sandbox 'unknown' not found" in stderr


def test_kill_deletes_sandboxes_and_rejects_other_signals(cli, node):
    parent = Sandbox.create()
    fork_id = parent.fork()[0].sandbox_id
    other_id = Sandbox.create().sandbox_id
    assert "--signal TERM is not supported" in cli.expect_failure("kill", "-s", "TERM", other_id)
    assert cli("kill", "-s", "9", other_id) == other_id
    assert set(cli("kill", "--tree", parent.sandbox_id).split()) == {parent.sandbox_id, fork_id}
    assert list_sandbox_ids(node) == []
    cli.expect_failure("kill", other_id)
