"""The commands that create, list, change and run programs in sandboxes."""

import json
import os
import signal
import time

import pytest
from e2b import Sandbox

from agentenv.cli.client import name_resolution
from agentenv.cli.client.credentials import NodeCredentials
from agentenv.cli.client.http_client import NodeClient
from agentenv.errors import InvalidArgumentError, NotFoundError
from tests.workloads import is_command_successful, run_command

pytestmark = pytest.mark.slow

ESCAPE_SEQUENCES = "\x1b]0;injected\x07\x9b2J"
MALICIOUS_TEXT = f"{ESCAPE_SEQUENCES}\nforged"


def test_sandbox_lifecycle_from_start_to_rm(cli, node):
    root_id = cli("start", "-d", "--timeout", "10m", "-e", "A=b=c", "-m", f"note={MALICIOUS_TEXT}")
    root_prefix = root_id[:8]
    sandbox = Sandbox.connect(root_id, timeout=1)
    assert run_command(sandbox, "echo $A | tee saved") == "b=c"
    snapshot_id = cli("snap", "create", root_prefix, "--name", "checkpoint")
    assert json.loads(cli("snapshot", "list"))[0]["snapshotID"] == snapshot_id
    run_command(sandbox, f"rm saved # {ESCAPE_SEQUENCES}")
    cli("rollback", root_prefix, "checkpoint")
    assert run_command(sandbox, "cat saved") == "b=c"

    first_fork_id, second_fork_id = cli("fork", root_prefix, "-n", "2").split()
    assert cli("pause", second_fork_id) == second_fork_id
    assert "agentenv resume" in cli.expect_failure("exec", second_fork_id, "true")
    assert cli("ls", "-q", "--state", "paused") == second_fork_id
    tree_rows = cli("tree", "-o", "table").split("\n")
    assert [row[:2] for row in tree_rows] == ["ID", root_id[:2], "├─", "└─"]
    log_text = cli("logs", root_prefix, "-o", "table")
    assert "rm saved" in log_text and "injected" in tree_rows[1]
    assert all(line.isprintable() for line in [*tree_rows, *log_text.split("\n")])
    assert "2 running, 1 paused" in cli("top", "-o", "table")

    cli("resume", second_fork_id, "--timeout", "1h")
    _, _, stderr = cli.run("timeout", first_fork_id, "9d")
    assert "the maximum that the node allows" in stderr
    list_rows = cli("list", "-o", "table").split("\n")
    remaining_time_by_id = {row[:21]: row.split()[7] for row in list_rows}
    assert remaining_time_by_id[first_fork_id] == "24h"
    assert remaining_time_by_id[second_fork_id] == "60m"
    # One unknown prefix fails the whole command, so the first fork is not killed here.
    assert "not found" in cli.expect_failure("rm", first_fork_id, "inone")
    with cli.spawn("logs", "-f", first_fork_id) as logs_process:
        assert json.loads(logs_process.stdout.readline())["message"]
        deleted_ids = cli("delete", "--tree", root_id, first_fork_id).split()
        assert set(deleted_ids) == {root_id, first_fork_id, second_fork_id}
        assert logs_process.wait() == 0
    cli("templates", "delete", "checkpoint")
    assert [template["templateID"] for template in node.http.get("/templates").json()] == ["base"]


def test_exec_preserves_arguments_binary_streams_and_exit_code(cli, sandbox):
    sandbox_id = sandbox.sandbox_id
    data = bytes(range(256)) * 2000
    script = 'cat; printf "%s|" "$@" $PWD $USER $A >&2; exit 7'
    argv = "sh", "-c", script, "sh", "$(id)", "a b", "", "--help", "*"
    exec_options = "-u", "root", "-w", "/tmp", "-e", "A=é"
    result = cli.run("exec", *exec_options, sandbox_id, "--", *argv, input=data)
    assert result == (7, data, "$(id)|a b||--help|*|/tmp|root|é|")
    assert cli.run("exec", sandbox_id, "sh", "-c", "kill -9 $$", input=data)[0] == 137
    assert cli.run("exec", "--timeout", "1", sandbox_id, "sleep", "100")[0] == 124
    exit_code, _, stderr = cli.run("exec", "-w", MALICIOUS_TEXT, sandbox_id, "true")
    assert exit_code == 125
    assert "does not exist" in stderr and "\x1b" not in stderr


def test_exec_terminates_command_on_sigint_or_broken_pipe(cli, sandbox):
    with cli.spawn("exec", sandbox.sandbox_id, "sh", "-c", "echo; exec sleep 100") as process:
        process.stdout.readline()
        assert is_command_successful(sandbox, "pgrep -x sleep")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    with cli.spawn("exec", sandbox.sandbox_id, "yes") as process:
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")
    assert not is_command_successful(sandbox, "pgrep -x 'sleep|yes'")


def test_exec_extends_sandbox_timeout(cli, sandbox):
    sandbox.set_timeout(6)
    initial_end_time = sandbox.get_info().end_at
    cli("exec", sandbox.sandbox_id, "sleep", "2")
    assert (sandbox.get_info().end_at - initial_end_time).total_seconds() > 50


def test_exec_accepts_unreadable_stdin(cli, sandbox):
    """`nohup` opens stdin for writing only."""
    with open(os.devnull, "wb") as write_only_file:
        assert cli("exec", sandbox.sandbox_id, "cat", stdin=write_only_file, input=None) == ""


def test_exec_maps_uncommon_signal_to_exit_code(cli, sandbox):
    assert cli.run("exec", sandbox.sandbox_id, "sh", "-c", "kill -XFSZ $$")[0] == 153


def test_exec_ignores_second_sigint_during_grace_period(cli, sandbox):
    script = (
        "trap '' PIPE; trap 'sleep 0.5; echo done > cleanup; exit' TERM; "
        "echo; while :; do sleep 0.1; done"
    )
    with cli.spawn("exec", sandbox.sandbox_id, "sh", "-c", script) as process:
        process.stdout.readline()
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.1)
    assert sandbox.files.read("cleanup") == "done\n"


def test_pagination_prefix_resolution_and_completion(node, cli):
    sandbox_ids = sorted(Sandbox.create().sandbox_id for _ in range(2))
    url = node.state_directory.read_running_node_url()
    api_key = node.state_directory.ensure_api_key()
    client = NodeClient(NodeCredentials(url, api_key, ca_file=None, source="the test"))
    sandboxes = client.get_all_pages("v2", "sandboxes", limit=1)
    assert sorted(sandbox["sandboxID"] for sandbox in sandboxes) == sandbox_ids

    with pytest.raises(InvalidArgumentError, match="2 IDs begin with 'i'"):
        name_resolution.resolve_sandbox_id(client, "i")
    for id_prefix in "", "../templates":
        with pytest.raises(NotFoundError, match="agentenv ls"):
            name_resolution.resolve_sandbox_id(client, id_prefix)

    assert cli.get_completions("agentenv cn i") == sandbox_ids
    assert cli.get_completions("agentenv resume ") == []
    assert cli.get_completions("agentenv start b") == ["base"]


def test_snapshot_rm_rejects_template(cli):
    assert "is not a snapshot" in cli.expect_failure("snapshot", "rm", "base")
