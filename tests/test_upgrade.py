"""Upgrade test: the current code must open a state directory that the last release wrote.

The release runs with its own code, guest agent and QEMU.
"""

import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from e2b import Sandbox, Template

from agentenv.state_directory import StateDirectory
from tests.conftest import POOL_SETTINGS, CheckedNode
from tests.workloads import run_command, run_in_repl, start_repl
from tools.testbed import harness


def copy_setup_artifacts(source, target):
    """Copy into `target` the artifacts that setup would download from Debian after an upgrade."""
    shutil.copytree(
        source.layers_directory, target.layers_directory, copy_function=os.link, dirs_exist_ok=True
    )
    target.bin_directory.symlink_to(source.bin_directory)
    with closing(sqlite3.connect(target.database_path)) as database, database:
        database.execute("ATTACH ? AS source", [str(source.database_path)])
        database.execute(
            "REPLACE INTO records SELECT * FROM source.records WHERE kind = 'artifact'"
        )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_upgrade_preserves_sandboxes_snapshots_and_templates(
    released_checkout, prepared_state_path, monkeypatch
):
    settings = harness.EMULATED_BACKENDS
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would shadow the released package.
    with harness.open_state_copy(released_checkout / ".cache/home") as state_path:
        released_command = [str(released_checkout / ".venv/bin/agentenv")]
        with harness.NodeProcess(state_path, released_command, **settings, **POOL_SETTINGS) as node:
            os.environ.update(node.sdk_environment)
            template = Template().from_template("base").run_cmd("echo built > /home/user/file")
            Template.build(template, "released", cpu_count=1, memory_mb=512)
            paused_sandbox, running_sandbox = (
                Sandbox.create("released", timeout=3600) for _ in range(2)
            )
            for sandbox in paused_sandbox, running_sandbox:
                start_repl(sandbox)
                run_in_repl(sandbox, "value = 42")
            paused_sandbox.files.write("unsynced", "kept")
            snapshot_id = paused_sandbox.create_snapshot().snapshot_id
            paused_sandbox.pause()
        monkeypatch.undo()

        copy_setup_artifacts(StateDirectory(prepared_state_path), StateDirectory(state_path))
        with CheckedNode(
            state_path, api_listen=node.http.base_url.netloc.decode(), **settings
        ) as node:
            os.environ.update(node.sdk_environment)
            snapshot_sandbox = Sandbox.create(snapshot_id)
            for sandbox in running_sandbox, paused_sandbox.connect(), snapshot_sandbox:
                assert run_in_repl(sandbox, "result = value") == "42"
            running_sandbox.files.write("unsynced", "kept")
            (forked_sandbox,) = running_sandbox.fork()
            forked_sandbox.pause()
            assert run_in_repl(forked_sandbox.connect(), "result = value") == "42"
            assert Sandbox.create("released").files.read("file") == "built\n"
            assert run_command(Sandbox.create(), "cut -d. -f1 /etc/debian_version") == "13"
            template = Template().from_template("released").run_cmd("echo again >> /home/user/file")
            Template.build(template, "derived", cpu_count=1, memory_mb=512)
            assert Sandbox.create("derived").files.read("file") == "built\nagain\n"

            node.restart(signal.SIGKILL)
            for sandbox in paused_sandbox, snapshot_sandbox, running_sandbox, forked_sandbox:
                assert run_command(sandbox.connect(), "cat file unsynced") == "built\nkept"
