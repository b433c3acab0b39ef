"""The three-node cluster that the fleet tests share."""

import os

import pytest
from e2b import Sandbox

from tests.conftest import CheckedNode
from tools.testbed.cluster import open_cluster
from tools.testbed.harness import wait_until

FLEET_NODE_SETTINGS = {
    "pool_ready": 0,
    "pool_spares": 0,
    "fleet_lease_seconds": 3,
    "store_collect_seconds": 2,
    "sandbox_max_running": 3,
}


def get_node_statuses(node):
    """Return the status of every node by node ID, as `node` reports it."""
    return {member["id"]: member["status"] for member in node.http.get("/nodes").json()}


@pytest.fixture(scope="package")
def shared_cluster(prepared_state_path, s3_executable, backend_settings):
    """Start three nodes, and publish the snapshot `seed` from the first.

    The third node evicts every published layer that is not in use.
    """
    with open_cluster(prepared_state_path, s3_executable) as cluster:
        for overrides in {}, {}, {"store_cache_mb": 0}:
            cluster.add_node(CheckedNode, **FLEET_NODE_SETTINGS | backend_settings | overrides)
        first_node = cluster.nodes[0]
        with cluster.create_sandbox_on(first_node, "base") as sandbox:
            sandbox.commands.run("head -c 4M /dev/urandom > seed; md5sum seed > sums; sync")
            sandbox.create_snapshot(name="seed")
        response = first_node.http.post("/templates/seed/publish")
        assert response.is_success, response.text
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Point the SDK at the first node, and restore the cluster's initial state after the test."""
    nodes = shared_cluster.nodes
    first_node = nodes[0]
    os.environ.update(first_node.sdk_environment)
    yield shared_cluster
    for node in nodes:
        if node.process.poll() is not None:
            node.start()
        node.http.delete("/nodes/self/drain").raise_for_status()
    wait_until(lambda: set(get_node_statuses(first_node).values()) <= {"ready", "full", "stopped"})
    os.environ.update(first_node.sdk_environment)
    for sandbox_info in first_node.http.get("/v2/sandboxes").json():
        Sandbox.kill(sandbox_info["sandboxID"])
    for template in first_node.http.get("/templates").json():
        if template["aliases"] not in (["base"], ["seed"]):
            first_node.http.delete(f"/templates/{template['templateID']}").raise_for_status()
    for node in nodes:
        assert node.http.get("/v2/sandboxes").json() == []
        assert "Traceback" not in node.log_path.read_text()
