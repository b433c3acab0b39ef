"""Joining a fleet with existing data, and removal from the fleet."""

import signal

import pytest
from e2b import Sandbox

from tests.conftest import CheckedNode
from tests.fleet.conftest import FLEET_NODE_SETTINGS, get_node_statuses
from tools.testbed.cluster import connect_via_node
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


def test_standalone_node_joins_with_its_data_and_can_be_removed(cluster, backend_settings):
    peer = cluster.nodes[0]
    # The value None removes a setting.
    standalone_settings = dict.fromkeys(
        [*cluster.node_settings, "fleet_lease_seconds", "store_collect_seconds"]
    )
    with cluster.open_node_scope():
        node = cluster.add_node(
            CheckedNode, **FLEET_NODE_SETTINGS | backend_settings | standalone_settings
        )
        assert node.http.post("/nodes/self/drain").status_code == 400
        create_response = node.http.post("/v2/sandboxes", json={"templateID": "base"})
        sandbox_id = create_response.json()["sandboxID"]
        sandbox = connect_via_node(node, sandbox_id)
        sandbox.files.write("/dev/shm/marker", "old")
        sandbox.create_snapshot(name="seed")  # The fleet already has a template with this name.
        sandbox.create_snapshot(name="unique")

        node.update_settings(**cluster.node_settings | FLEET_NODE_SETTINGS)
        node.restart()
        wait_until(lambda: peer.http.get(f"/sandboxes/{sandbox_id}").is_success)
        assert connect_via_node(peer, sandbox_id).files.read("/dev/shm/marker") == "old"
        assert Sandbox.create("unique").files.read("/dev/shm/marker") == "old"
        assert "the fleet has a template 'seed'" in node.log_path.read_text()
        assert len(peer.http.get("/snapshots").json()) == 3

        node_id = cluster.get_node_id(node)
        assert "is not down" in peer.run_cli("nodes", "--remove", node_id).stderr
        with cluster.block_store():  # Otherwise the snapshot could be published before the kill.
            connect_via_node(peer, sandbox_id).create_snapshot(name="unpublished")
            node.stop(signal.SIGKILL)
        wait_until(lambda: get_node_statuses(peer)[node_id] == "down")
        create_response = peer.http.post("/v2/sandboxes", json={"templateID": "unpublished"})
        assert "is lost" in create_response.text
        assert peer.run_cli("nodes", "--remove", node_id).returncode == 0
        assert node_id not in get_node_statuses(peer)

        for settings, expected_message in (
            ({}, "is not a member of the fleet in fleet.etcd; use a new state directory"),
            (standalone_settings, "has joined a fleet"),
        ):
            node.update_settings(**settings)
            with pytest.raises(RuntimeError, match=expected_message):
                node.start()
        assert "Traceback" not in node.log_path.read_text()
