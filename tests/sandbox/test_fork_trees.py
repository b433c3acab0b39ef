"""Rollback, batch creation, fork trees, snapshot chains and on-demand pools."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import pytest
from e2b import Sandbox, TimeoutException

from tests.workloads import read_from_disk, run_command, run_in_repl, start_repl
from tools.testbed import harness, leaks


def send_validated_request(node, method, route, sandbox=None, **body):
    """Send a request, and validate the response against the node's OpenAPI document."""
    response = node.http.request(
        method, route.format(sandboxID=sandbox and sandbox.sandbox_id), json=body
    )
    openapi_document = node.http.get("/openapi.json").json()
    response_specs = openapi_document["paths"][route][method.lower()]["responses"]
    if response.is_success and "$ref" not in response_specs[str(response.status_code)]:
        response_spec = response_specs[str(response.status_code)]
    else:
        response_spec = openapi_document["components"]["responses"]["Error"]
    if response.content:
        schema = response_spec["content"]["application/json"]["schema"]
        jsonschema.validate(
            response.json(), schema | {"components": openapi_document["components"]}
        )
    return response


def roll_back(node, sandbox, snapshot_id):
    return send_validated_request(
        node, "POST", "/sandboxes/{sandboxID}/rollback", sandbox, snapshotID=snapshot_id
    )


def get_fork_tree(node, sandbox):
    """Return the parent ID and the ancestor IDs of each sandbox in the tree, by sandbox ID."""
    tree = send_validated_request(node, "GET", "/sandboxes/{sandboxID}/tree", sandbox).json()
    return {member["sandboxID"]: (member.get("parentID"), member["ancestors"]) for member in tree}


@pytest.mark.portable
def test_rollback_restores_memory_and_disk_and_keeps_identity(node, sandbox):
    start_repl(sandbox)
    run_in_repl(sandbox, "x = 'original'")
    sandbox.files.write("file", "original")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    initial_info = sandbox.get_info()
    for is_paused in False, True:
        run_in_repl(sandbox, "x = 'modified'")
        command = sandbox.commands.run("echo modified > file; sync; sleep 60", background=True)
        if is_paused:
            sandbox.pause()
        assert roll_back(node, sandbox, snapshot_id).status_code == 204
        if is_paused:
            assert not sandbox.is_running()
            sandbox.connect()
        else:
            assert sandbox.get_info() == initial_info
            with pytest.raises(TimeoutException, match="rolled back"):
                command.wait()
        assert run_in_repl(sandbox, "result = x") == "original"
        assert read_from_disk(sandbox, "file") == "original"
        assert run_command(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
    assert roll_back(node, sandbox, "nonexistent").status_code == 404
    assert Sandbox.delete_snapshot(snapshot_id)
    assert run_command(sandbox.fork()[0], "cat file") == "original"


def test_batch_create_returns_sandboxes_and_is_idempotent(node):
    create_batch = partial(send_validated_request, node, "POST", "/sandboxes-batch")
    response = create_batch(templateID="base", count=3, envVars={"A": "a"})
    sandbox_ids = {result["sandbox"]["sandboxID"] for result in response.json()}
    outputs = [run_command(Sandbox.connect(sandbox_id), "echo $A") for sandbox_id in sandbox_ids]
    assert outputs == ["a"] * 3
    assert create_batch(templateID="nonexistent", count=3).status_code == 404
    assert create_batch(templateID="base", count=101).status_code == 400
    request_options = {
        "json": {"templateID": "base", "count": 2},
        "headers": {"Idempotency-Key": "k"},
    }
    first_result, repeated_result = (
        node.http.post("/sandboxes-batch", **request_options).json() for _ in range(2)
    )
    assert first_result == repeated_result


def test_tree_survives_kill_of_intermediate_ancestor_and_is_killed_atomically(node, sandbox):
    left, right = sandbox.fork(count=2)
    (leaf,) = left.fork()
    leaf.pause()
    left.kill()
    root_id = sandbox.sandbox_id
    assert get_fork_tree(node, sandbox) == {
        root_id: (None, []),
        right.sandbox_id: (root_id, [root_id]),
        leaf.sandbox_id: (left.sandbox_id, [root_id]),
    }
    assert get_fork_tree(node, right) == {right.sandbox_id: (root_id, [])}
    unrelated_sandbox = Sandbox.create()
    with ThreadPoolExecutor() as executor:
        fork_future = executor.submit(
            node.http.post, f"/sandboxes/{right.sandbox_id}/fork", json={"count": 30}
        )
        harness.wait_until(lambda: len(get_fork_tree(node, right)) > 1)
        response = send_validated_request(node, "DELETE", "/sandboxes/{sandboxID}/tree", sandbox)
        assert leaf.sandbox_id in response.json()
    assert fork_future.result().status_code == 404
    remaining_ids = [info.sandbox_id for info in Sandbox.list().next_items()]
    assert remaining_ids == [unrelated_sandbox.sandbox_id]


@pytest.mark.slow
def test_documented_search_example_succeeds(node):
    command = [sys.executable, harness.REPOSITORY_ROOT / "docs/search.py"]
    assert "passes all 4 tests" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_snapshot_chain_is_compacted_without_data_loss(node, sandbox):
    snapshot_ids = {}
    for index in range(40):
        run_command(
            sandbox, f"yes {index} | head -c 1M > overwritten; echo {index} > part{index}; sync"
        )
        snapshot_ids[index] = sandbox.create_snapshot().snapshot_id
        if index % 13 == 5:
            sandbox.pause()
            sandbox.connect()
    for index in 9, 39:
        with Sandbox.create(snapshot_ids[index]) as restored_sandbox:
            assert read_from_disk(restored_sandbox, "overwritten").split()[-2] == str(index)
            expected_contents = [str(file_index) for file_index in range(index + 1)]
            command = "echo 3 | sudo tee /proc/sys/vm/drop_caches >&2; cat $(ls -v part*)"
            assert run_command(restored_sandbox, command).split() == expected_contents
    sandbox.pause()
    for snapshot_id in snapshot_ids.values():
        Sandbox.delete_snapshot(snapshot_id)
    max_file_count = len(node.baseline_resources["files"]) + 20
    harness.wait_until(lambda: len(leaks.collect_resources(node)["files"]) < max_file_count)


@pytest.mark.slow
def test_template_pool_is_created_on_demand_and_closed_when_idle(start_node):
    node = start_node(leaks.CACHED_RESOURCE_TYPES, pool_follow_seconds=10, pool_spares=0)
    for _ in range(2):
        node.create_cold_sandbox("e2bdev/base").kill()
    harness.wait_until(lambda: 'agentenv_pooled{pool="ready"} 2' in node.http.get("/metrics").text)
    harness.wait_until(lambda: len(leaks.list_vmm_pids(node)) == 2)  # The killed VMMs have exited.
    pooled_pids = set(leaks.list_vmm_pids(node))
    assert len(pooled_pids) == 2
    sandbox = node.create_cold_sandbox("e2bdev/base", envVars={"A": "value"})
    assert run_command(sandbox, "echo $A") == "value"
    harness.wait_until(lambda: len(leaks.list_vmm_pids(node)) == 3)
    harness.wait_until(lambda: set(leaks.list_vmm_pids(node)) == pooled_pids)
    assert run_command(sandbox, "echo alive")
