"""Idempotency keys whose responses are replicated through etcd."""

import base64
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import CheckedNode
from tests.fleet.conftest import FLEET_NODE_SETTINGS
from tools.testbed.cluster import ETCD_PORT, SERVICES_ADDRESS
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


def post_with_idempotency_key(node, key, path, **body):
    return node.http.post(path, json=body, headers={"Idempotency-Key": key})


def post_to_all_nodes(nodes, key, path, **body):
    """Send one request to all `nodes` concurrently, and return the JSON of the common response."""
    with ThreadPoolExecutor(len(nodes)) as executor:
        responses = list(
            executor.map(lambda node: post_with_idempotency_key(node, key, path, **body), nodes)
        )
    assert len({response.raise_for_status().content for response in responses}) == 1
    return responses[0].json()


def has_etcd_key(key):
    body = {"key": base64.b64encode(f"agentenv/{key}".encode()).decode()}
    response = httpx.post(f"http://{SERVICES_ADDRESS}:{ETCD_PORT}/v3/kv/range", json=body)
    return bool(response.json().get("kvs"))


def test_idempotency_keys_apply_on_every_node_and_after_owner_stops(cluster, backend_settings):
    nodes = list(cluster.nodes)
    first_node, second_node, _ = nodes
    build = post_to_all_nodes(nodes, "request", "/v3/templates", name="once")
    start_path = f"/v2/templates/{build['templateID']}/builds/{build['buildID']}"
    post_to_all_nodes(nodes, "request", start_path, fromTemplate="missing")
    assert len(first_node.http.get("/templates/once/builds").json()) == 1
    post_to_all_nodes(nodes, "tag", "/templates/tags", target="seed", tags=["keyed"])
    mismatched_responses = [
        post_with_idempotency_key(node, "tag", "/v3/templates", name="a") for node in nodes
    ]
    assert {response.status_code for response in mismatched_responses} == {409}
    first_node.http.request("DELETE", "/templates/tags", json={"name": "seed", "tags": ["keyed"]})

    response = post_with_idempotency_key(
        first_node, "failed", "/templates/tags", target="missing", tags=["a"]
    )
    assert response.status_code == 404
    wait_until(lambda: not (has_etcd_key("receipts/failed") or has_etcd_key("responses/failed")))

    with cluster.open_node_scope():
        owner_node = cluster.add_node(CheckedNode, **FLEET_NODE_SETTINGS | backend_settings)
        sandbox_path = f"/sandboxes/{cluster.create_sandbox_on(owner_node, 'base').sandbox_id}"
        fork_path = f"{sandbox_path}/fork"
        children = post_to_all_nodes([*nodes, owner_node], "fork", fork_path)
        assert len(first_node.http.delete(f"{sandbox_path}/tree").json()) == 2
    assert post_with_idempotency_key(first_node, "fork", fork_path).json() == children
    assert post_with_idempotency_key(second_node, "fork", fork_path, count=2).status_code == 409
    assert post_with_idempotency_key(second_node, "unused", fork_path).status_code == 404
