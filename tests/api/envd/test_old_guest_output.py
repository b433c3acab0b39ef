"""Tests command output in a sandbox that runs the previous release's guest agent."""

import os
import time

import pytest
from e2b import Sandbox, SandboxException

from agentenv.state_directory import StateDirectory
from tests.api.envd.test_command_output import (
    assert_same_text,
    get_output,
    make_seq_command,
    make_seq_output,
    read_until_error,
)
from tests.conftest import CheckedNode
from tests.test_upgrade import copy_setup_artifacts
from tools.testbed import harness

BUFFER_FILL_WAIT_SECONDS = 5  # The old guest cannot report how much its command has written.


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_old_guest_preserves_output_across_restart_and_rejects_offset_reads(
    released_checkout, prepared_state_path
):
    settings = {**harness.EMULATED_BACKENDS, "pool_ready": 0, "pool_spares": 0}
    released_command = ["env", "-u", "PYTHONPATH", str(released_checkout / ".venv/bin/agentenv")]
    command = f"{make_seq_command()} | tr -c '0-9\\n' x"
    expected_output = make_seq_output().replace("☃", "xxx")
    with harness.open_state_copy(released_checkout / ".cache/home") as state_path:
        with harness.NodeProcess(state_path, released_command, **settings) as node:
            os.environ.update(node.sdk_environment)
            sandbox_id = Sandbox.create(timeout=3600).sandbox_id
        copy_setup_artifacts(StateDirectory(prepared_state_path), StateDirectory(state_path))
        with CheckedNode(state_path, **settings) as node:
            os.environ.update(node.sdk_environment)
            sandbox = Sandbox.connect(sandbox_id)
            handle = sandbox.commands.run(command, background=True, timeout=0)
            response = get_output(node, sandbox, handle.pid)
            assert (response.status_code, "too old" in response.text) == (501, True)
            time.sleep(BUFFER_FILL_WAIT_SECONDS)
            handle.disconnect()
            sandbox.commands.run("true")
            with pytest.raises(SandboxException, match="lost output: a client disconnected"):
                sandbox.commands.connect(handle.pid)
            assert expected_output.endswith(sandbox.commands.connect(handle.pid).wait().stdout)

            # Without a client, the old guest retains only 1 MiB, so stop the command first.
            handle = sandbox.commands.run(command, background=True, timeout=0)
            time.sleep(BUFFER_FILL_WAIT_SECONDS)
            sandbox.commands.run("pkill -STOP -x tr")
            node.restart()
            first_part = read_until_error(handle, "the node is restarting")
            handle = sandbox.commands.connect(handle.pid)
            sandbox.commands.run("pkill -CONT -x tr")
            assert_same_text(first_part + handle.wait().stdout, expected_output)
