"""Delivery of command output across a migration."""

import pytest

from tests.api.envd.test_command_output import (
    assert_same_text,
    get_output,
    make_seq_output,
    read_until_error,
    start_stalled_command,
)
from tests.fleet.conftest import get_node_statuses
from tools.testbed.cluster import connect_via_node
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


def test_slow_reader_receives_each_byte_once_across_migration_and_node_stop(cluster):
    owner_node, entry_node, _ = cluster.nodes
    owner_id = cluster.get_node_id(owner_node)
    sandbox_id = cluster.create_sandbox_on(owner_node, "seed").sandbox_id
    sandbox = connect_via_node(entry_node, sandbox_id)
    handle = start_stalled_command(entry_node, sandbox)
    assert entry_node.run_cli("drain", owner_id).returncode == 0
    owner_node.stop()
    wait_until(lambda: get_node_statuses(entry_node)[owner_id] == "stopped")
    remaining_output = sandbox.commands.connect(handle.pid).wait().stdout
    assert_same_text(get_output(entry_node, sandbox, handle.pid).text, make_seq_output())
    assert_same_text(read_until_error(handle, "moving") + remaining_output, make_seq_output())
