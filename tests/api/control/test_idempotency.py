"""The `Idempotency-Key` header on a standalone node."""

import json
import os
import re
import signal
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from attrs import evolve
from e2b import Sandbox, Template

from agentenv.errors import StorageError
from agentenv.sandbox.idempotency import IdempotencyStore, StoredResponse
from agentenv.storage.database.records import converter, open_record_database
from agentenv.storage.layers.store import open_layer_store
from tests.clients.request_types import read_python_routes
from tools.testbed import process_stats
from tools.testbed.harness import wait_until


@pytest.fixture
def idempotency_key():
    """Return a unique key, because a shared node retains stored responses between tests."""
    return os.urandom(8).hex()


def send_request(node, idempotency_key, route, **body):
    method, path = route.split()
    return node.http.request(method, path, json=body, headers={"Idempotency-Key": idempotency_key})


def send_concurrent_requests(node, idempotency_key, route, **body):
    """Send four identical requests, assert that their responses are equal, and return the JSON."""
    with ThreadPoolExecutor(4) as executor:
        responses = list(
            executor.map(lambda _: send_request(node, idempotency_key, route, **body), range(4))
        )
    distinct_responses = {
        (response.raise_for_status().status_code, response.content) for response in responses
    }
    assert len(distinct_responses) == 1
    return responses[0].json()


def assert_request_mismatch(node, idempotency_key, route, **body):
    """Assert that the request is rejected because a different request has used the key."""
    response = send_request(node, idempotency_key, route, **body)
    assert response.status_code == 409
    assert response.json()["error_code"] == "idempotency_request_mismatch"


def list_sandbox_ids(node):
    return {item["sandboxID"] for item in node.http.get("/v2/sandboxes").json()}


def query_database(node, query):
    uri = f"file:{node.state_directory.database_path}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        return database.execute(query).fetchall()


def read_stored_status_codes(node):
    """Return the status code of each stored response by key. A pending response has None."""
    query = "SELECT id, document ->> 'status' FROM records WHERE kind = 'response'"
    return dict(query_database(node, query))


def test_concurrent_forks_with_same_key_fork_once(node, sandbox, idempotency_key):
    fork_route = f"POST /sandboxes/{sandbox.sandbox_id}/fork"
    children = send_concurrent_requests(node, idempotency_key, fork_route, count=2)
    child_ids = {child["sandbox"]["sandboxID"] for child in children}
    assert list_sandbox_ids(node) == {sandbox.sandbox_id, *child_ids}
    for route, body in [
        (fork_route, {"count": 1}),
        (f"POST /sandboxes/{min(child_ids)}/fork", {"count": 2}),
        (f"DELETE /sandboxes/{sandbox.sandbox_id}", {}),
        ("POST /v2/sandboxes", {"templateID": "base"}),
        ("POST /sandboxes-batch", {"templateID": "base", "count": 1}),
    ]:
        assert_request_mismatch(node, idempotency_key, route, **body)
    sandbox.kill()
    assert send_request(node, idempotency_key, fork_route, count=2).json() == children


def test_snapshot_rollback_and_tag_assignment_are_applied_once(node, sandbox, idempotency_key):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    snapshot = send_concurrent_requests(node, idempotency_key, f"POST {path}/snapshots")
    assert node.http.get("/snapshots").json() == [snapshot]

    send_rollback = partial(
        send_request,
        node,
        f"{idempotency_key}-rollback",
        f"POST {path}/rollback",
        snapshotID=snapshot["snapshotID"],
    )
    send_rollback().raise_for_status()
    sandbox.files.write("after-rollback", "content")
    assert send_rollback().status_code == 204
    assert sandbox.files.read("after-rollback") == "content"

    for tag in "one", "two":
        sandbox.create_snapshot(name=f"saved:{tag}")
    tag_key = f"{idempotency_key}-tag"
    tag_route = "POST /templates/tags"
    first_result = send_concurrent_requests(
        node, tag_key, tag_route, target="saved:one", tags=["best"]
    )
    second_result = Template.assign_tags("saved:two", "best")
    retry_response = send_request(node, tag_key, tag_route, target="saved:one", tags=["best"])
    assert retry_response.json() == first_result
    tags = node.http.get("/templates/saved/tags").json()
    tagged_build_id = next(item["buildID"] for item in tags if item["tag"] == "best")
    assert tagged_build_id == second_result.build_id != first_result["buildID"]
    assert_request_mismatch(node, tag_key, tag_route, target="saved:two", tags=["best"])


def test_build_is_created_and_started_once(builder_node, idempotency_key):
    """The SDK's `Template.build` sends the same key on both routes."""
    create_route = "POST /v3/templates"
    build = send_concurrent_requests(builder_node, idempotency_key, create_route, name="once")
    start_route = f"POST /v2/templates/{build['templateID']}/builds/{build['buildID']}"
    send_concurrent_requests(builder_node, idempotency_key, start_route, fromTemplate="absent")
    assert len(builder_node.http.get("/templates/once/builds").json()) == 1
    assert_request_mismatch(builder_node, idempotency_key, create_route, name="other")
    assert_request_mismatch(builder_node, idempotency_key, start_route, fromTemplate="base")


def assert_can_pause_resume_and_kill(sandbox):
    for _ in range(2):
        assert sandbox.pause() and not sandbox.is_running()
        assert sandbox.connect().is_running()
    assert [sandbox.kill(), sandbox.kill()] == [True, False]


def test_key_inherited_from_fork_does_not_block_pause_or_kill(sandbox, idempotency_key):
    (child,) = sandbox.fork(api_headers={"Idempotency-Key": idempotency_key})
    assert_can_pause_resume_and_kill(child)


def test_key_inherited_from_connect_does_not_block_pause_or_kill(sandbox, idempotency_key):
    headers = {"Idempotency-Key": idempotency_key}
    assert_can_pause_resume_and_kill(Sandbox.connect(sandbox.sandbox_id, api_headers=headers))


def test_failed_request_releases_key_and_batch_reserves_it(node, idempotency_key):
    assert send_request(node, idempotency_key, "POST /sandboxes/absent/fork").status_code == 404
    assert idempotency_key not in read_stored_status_codes(node)
    send_request(
        node, idempotency_key, "POST /sandboxes-batch", templateID="base", count=1
    ).raise_for_status()
    assert_request_mismatch(node, idempotency_key, "POST /v3/templates", name="other")


def test_create_stores_request_digest_of_records_format_3(node, idempotency_key):
    """With a different digest, the retry of a create from before an upgrade would be rejected."""
    expected_digest = "93cb00b617b8d49ee109eaa29960566b29bf5a5e3003b9b58b566293d31fd5e1"
    send_request(node, idempotency_key, "POST /v2/sandboxes", templateID="base").raise_for_status()
    rows = query_database(node, "SELECT document -> 'receipt' FROM records WHERE kind = 'sandbox'")
    stored_keys = [json.loads(text) for (text,) in rows]
    assert {"key": idempotency_key, "digest": expected_digest} in stored_keys


def test_every_mutating_route_rejects_malformed_key(node, sandbox):
    routes = {(route.method, route.path) for route in read_python_routes()}
    for path, operations in node.http.get("/openapi.json").json()["paths"].items():
        routes |= {(method.upper(), path) for method in operations if method != "parameters"}
    routes |= {("POST", "/sandboxes-cold"), ("POST", "/templates/a/push"), ("PUT", "/uploads/a")}
    routes |= {("POST", "/nodes/self/drain"), ("POST", "/sandboxes/{id}/publish")}
    rejection_count = 0
    for method, path in routes:
        if method != "GET":
            route = f"{method} {re.sub(r'{\w+}', sandbox.sandbox_id, path)}"
            body = {"name": "a"} if path == "/v3/templates" else {}
            response = send_request(node, "Invalid Key", route, **body)
            if response.status_code != 501:
                assert "Idempotency-Key" in response.json()["message"], route
                rejection_count += 1
    assert rejection_count >= 25


@pytest.mark.slow
def test_keys_persist_across_client_disconnect_and_node_crash(start_node, idempotency_key):
    node = start_node(pool_ready=0, pool_spares=0)
    parent = Sandbox.create()
    route = f"POST /sandboxes/{parent.sandbox_id}/fork"
    vmm_pids = list(process_stats.list_descendants(node.process.pid))

    def start_fork(key):
        """Send a fork request, and return its connection once it is stored as pending."""
        connection = socket.create_connection((node.http.base_url.host, node.http.base_url.port))
        headers = f"X-API-Key: {node.sdk_environment['E2B_API_KEY']}\r\nIdempotency-Key: {key}"
        connection.sendall(f"{route} HTTP/1.1\r\nHost: node\r\n{headers}\r\n\r\n".encode())
        wait_until(lambda: key in read_stored_status_codes(node))
        return connection

    def signal_vmms(signal_number):
        for pid in vmm_pids:
            os.kill(pid, signal_number)

    signal_vmms(signal.SIGSTOP)  # This keeps the fork from finishing before the disconnect.
    start_fork(idempotency_key).close()
    signal_vmms(signal.SIGCONT)
    wait_until(lambda: read_stored_status_codes(node)[idempotency_key] == 201)
    sandbox_ids = list_sandbox_ids(node)

    signal_vmms(signal.SIGSTOP)
    with start_fork("interrupted"):
        node.restart(signal.SIGKILL)
    (child,) = send_request(node, idempotency_key, route).json()
    assert {parent.sandbox_id, child["sandbox"]["sandboxID"]} == sandbox_ids
    retry_response = send_request(node, "interrupted", route)
    assert retry_response.status_code == 409
    assert "was interrupted" in retry_response.json()["message"]
    assert list_sandbox_ids(node) == sandbox_ids


async def test_stored_responses_are_bounded_in_size_and_age(tmp_path):
    response = StoredResponse("", "digest", time.time() + 60, 201, "x" * 1000)
    async with (
        open_layer_store(tmp_path) as layer_store,
        open_record_database(tmp_path / "db", layer_store) as database,
    ):
        store = IdempotencyStore(database, max_bytes=3 * response.size_bytes)
        store.put_response(evolve(response, id="expired", expires_at=time.time() - 1))
        assert "expired" not in store
        for key in "abcde":
            store.put_response(evolve(response, id=key))
        assert store.evict_responses() == ["a", "b"]
        await database.flush()
        assert [key for key in "abcde" if key in IdempotencyStore(database)] == list("cde")


def test_response_format_1_is_read_and_newer_format_is_rejected():
    document = {"id": "k", "digest": "d", "expires_at": 1.5, "status": 201, "body": "{}"}
    response = converter.loads(json.dumps(document | {"version": 1}), StoredResponse)
    assert response == StoredResponse("k", "d", 1.5, 201, "{}", 1)
    with pytest.raises(StorageError, match="needs a newer agentenv"):
        evolve(response, version=2)
