"""Sandboxes migrate between nodes, and never run on two nodes at once."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b import Sandbox

from tests.fleet.conftest import get_node_statuses
from tests.workloads import run_command
from tools.testbed import leaks
from tools.testbed.cluster import connect_via_node, read_counter
from tools.testbed.harness import wait_until

pytestmark = pytest.mark.slow


def request_sandbox_info(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}")


def get_owner_id(node, sandbox):
    return request_sandbox_info(node, sandbox).json()["nodeID"]


def create_stateful_sandbox(cluster, node, template="seed", **fields):
    """Create a sandbox with a background process, a file in memory and a file on its disk."""
    sandbox = cluster.create_sandbox_on(node, template, **fields)
    script = "echo memory > /dev/shm/marker; echo disk > marker; setsid sleep 999 &>/dev/null &"
    run_command(sandbox, script)
    return sandbox


def assert_state_preserved(sandbox):
    """Check the state from `create_stateful_sandbox`, and the checksum of the file `seed`."""
    output = run_command(sandbox, "cat /dev/shm/marker marker; pgrep -c sleep; md5sum -c sums")
    assert output == "memory\ndisk\n1\nseed: OK"


def pause_and_publish(node, sandbox):
    sandbox.pause()
    node.http.post(f"/sandboxes/{sandbox.sandbox_id}/publish").raise_for_status()


def test_drain_migrates_running_and_paused_sandboxes_and_preserves_fork_tree(cluster):
    drained_node, second_node, third_node = cluster.nodes
    drained_node_id = cluster.get_node_id(drained_node)
    parent = create_stateful_sandbox(cluster, drained_node, timeout=600)
    paused_child, running_child = parent.fork(count=2)
    paused_child.pause()
    handle = running_child.commands.run(
        "until [ -e go ]; do sleep 0.2; done; echo done", background=True
    )
    handle.disconnect()
    original_end_at = datetime.fromisoformat(
        request_sandbox_info(drained_node, parent).json()["endAt"]
    )

    result = second_node.run_cli("drain", drained_node_id)
    assert result.returncode == 0, result.stderr
    assert "is empty" in result.stderr
    assert get_node_statuses(third_node)[drained_node_id] == "draining"
    wait_until(lambda: not leaks.list_vmm_pids(drained_node))
    sandbox_infos = [
        request_sandbox_info(drained_node, sandbox).json()
        for sandbox in (parent, paused_child, running_child)
    ]
    assert [info["state"] for info in sandbox_infos] == ["running", "paused", "running"]
    assert drained_node_id not in [info["nodeID"] for info in sandbox_infos]
    deadline_extension = datetime.fromisoformat(sandbox_infos[0]["endAt"]) - original_end_at
    assert 0 <= deadline_extension.total_seconds() < 60

    running_child.files.write("go", "")  # This client still uses `drained_node` and its old token.
    assert running_child.commands.connect(handle.pid).wait().stdout == "done\n"
    assert_state_preserved(parent)
    assert get_owner_id(drained_node, Sandbox.create()) != drained_node_id

    drained_node.stop()
    assert get_node_statuses(third_node)[drained_node_id] == "stopped"
    assert_state_preserved(connect_via_node(third_node, paused_child.sandbox_id))
    tree_path = f"/sandboxes/{parent.sandbox_id}/tree"
    assert [len(info["ancestors"]) for info in second_node.http.get(tree_path).json()] == [0, 1, 1]
    assert len(second_node.http.delete(tree_path).json()) == 3
    assert "lost" not in request_sandbox_info(third_node, running_child).json()["message"]


def test_drain_waits_for_creates_in_progress(cluster):
    node = cluster.nodes[1]
    with ThreadPoolExecutor() as executor:
        create_future = executor.submit(cluster.create_sandbox_on, node, "seed")
        wait_until(lambda: leaks.list_vmm_pids(node))
        assert node.http.post("/nodes/self/drain").json()["left"] == []
    assert get_owner_id(node, create_future.result()) != cluster.get_node_id(node)


def test_paused_sandbox_resumes_on_peer_if_owner_is_full(cluster):
    owner_node, entry_node, _ = cluster.nodes
    sandbox = create_stateful_sandbox(cluster, owner_node)
    sandbox.pause()
    for _ in range(3):
        cluster.create_sandbox_on(owner_node, "base")
    assert_state_preserved(connect_via_node(entry_node, sandbox.sandbox_id))
    assert get_owner_id(owner_node, sandbox) != cluster.get_node_id(owner_node)


def test_node_crash_reassigns_published_sandboxes_and_reports_others_lost(cluster):
    first_node, crashed_node, third_node = cluster.nodes
    crashed_node_id = cluster.get_node_id(crashed_node)
    # A request reassigns `requested_sandbox`, and periodic recovery reassigns `idle_sandbox`.
    requested_sandbox = create_stateful_sandbox(cluster, crashed_node)
    idle_sandbox = create_stateful_sandbox(cluster, crashed_node)
    running_sandbox = create_stateful_sandbox(cluster, crashed_node)
    for sandbox in requested_sandbox, idle_sandbox, running_sandbox:
        pause_and_publish(first_node, sandbox)
    assert request_sandbox_info(third_node, idle_sandbox).json()["published"]
    run_command(running_sandbox.connect(), "echo newer > marker; sync")

    crashed_node.stop(signal.SIGKILL)
    assert_state_preserved(connect_via_node(first_node, requested_sandbox.sandbox_id))
    wait_until(lambda: get_node_statuses(first_node)[crashed_node_id] == "down")
    wait_until(lambda: len(third_node.http.get("/v2/sandboxes").json()) == 2)
    response = request_sandbox_info(third_node, running_sandbox)
    assert (response.status_code, response.json()["error_code"]) == (404, "lost")
    assert f"is lost: its node {crashed_node_id} is down" in response.json()["message"]
    assert Sandbox.kill(idle_sandbox.sandbox_id)

    crashed_node.start()  # The node still has its old records of all three sandboxes.
    assert request_sandbox_info(crashed_node, idle_sandbox).status_code == 404
    assert request_sandbox_info(crashed_node, requested_sandbox).json()["state"] == "running"
    recovered_sandbox = connect_via_node(third_node, running_sandbox.sandbox_id)
    assert run_command(recovered_sandbox, "cat marker") == "newer"
    assert len(crashed_node.http.get("/v2/sandboxes").json()) == 2


def test_network_partition_never_runs_sandbox_on_two_nodes(cluster):
    first_node, isolated_node, third_node = cluster.nodes
    offered_sandbox = create_stateful_sandbox(cluster, isolated_node)
    # A lazily loaded sandbox would block on the store during the partition, so this uses `base`.
    running_sandbox = create_stateful_sandbox(cluster, isolated_node, "base")
    pause_and_publish(isolated_node, offered_sandbox)
    offered_id = offered_sandbox.sandbox_id
    forwarded_sandbox = connect_via_node(first_node, running_sandbox.sandbox_id)
    handle = forwarded_sandbox.commands.run("sleep 999", background=True, timeout=0)
    with cluster.partition_node(isolated_node), ThreadPoolExecutor() as executor:
        resume_future = executor.submit(
            isolated_node.http.post, f"/v2/sandboxes/{offered_id}/connect", json={}
        )
        assert run_command(running_sandbox, "cat marker") == "disk"
        with pytest.raises(Exception, match=r"(?i)body|closed|connection"):
            handle.wait()
        migrated_sandbox = connect_via_node(third_node, offered_id)
        assert_state_preserved(migrated_sandbox)
        migrated_sandbox.files.write("marker", "migrated")
        assert request_sandbox_info(first_node, running_sandbox).json()["error_code"] == "lost"
        resume_response = resume_future.result()
        assert resume_response.status_code == 503
        assert len(leaks.list_vmm_pids(isolated_node)) == 1
        assert "etcd cannot be reached" in resume_response.json()["message"]
    wait_until(lambda: get_node_statuses(first_node)[cluster.get_node_id(isolated_node)] == "ready")
    assert connect_via_node(isolated_node, offered_id).files.read("marker") == "migrated"
    assert run_command(forwarded_sandbox, "cat marker") == "disk"
    assert sum(len(leaks.list_vmm_pids(node)) for node in cluster.nodes) == 2


def test_etcd_outage_keeps_running_sandboxes_available_and_fails_other_requests(cluster):
    owner_node, entry_node, _ = cluster.nodes
    running_id = create_stateful_sandbox(cluster, owner_node).sandbox_id
    offered_sandbox = create_stateful_sandbox(cluster, owner_node)
    offered_id = offered_sandbox.sandbox_id
    pause_and_publish(owner_node, offered_sandbox)
    with cluster.block_etcd():
        owner_node.restart()
        assert_state_preserved(connect_via_node(owner_node, running_id))
        assert Sandbox.create().kill()
        for response in (
            entry_node.http.post("/v2/sandboxes", json={"templateID": "seed"}),
            owner_node.http.post(f"/sandboxes/{running_id}/snapshots", json={}),
            owner_node.http.post(f"/v2/sandboxes/{offered_id}/connect", json={}),
            owner_node.http.delete(f"/sandboxes/{offered_id}"),
            owner_node.http.get("/v2/sandboxes"),  # The restarted node has no list of its peers.
        ):
            assert response.status_code == 503
            assert "etcd" in response.json()["message"]
        assert_state_preserved(connect_via_node(entry_node, running_id))
    assert_state_preserved(connect_via_node(entry_node, offered_id))


def test_store_outage_causes_no_data_loss_or_eviction(cluster):
    publisher_node, _, node = cluster.nodes
    uncached_read_command = "cat /usr/share/perl/*/unicore/*.pl | md5sum"

    def list_layer_files():
        return set(node.state_directory.layers_directory.glob("*.lsmt"))

    # A lazily loaded sandbox may need the store at any time, so `paused_sandbox` uses `base`.
    lazy_sandbox = create_stateful_sandbox(cluster, node)
    paused_sandbox = create_stateful_sandbox(cluster, node, "base")
    publish_path = f"/sandboxes/{paused_sandbox.sandbox_id}/publish"
    run_command(paused_sandbox, "head -c 4M /dev/urandom > seed; md5sum seed > sums; sync")
    publisher_node.stop()  # Otherwise it would serve the blocks of `lazy_sandbox`.
    with ThreadPoolExecutor() as executor:
        with cluster.block_store():
            assert run_command(paused_sandbox, "cat marker") == "disk"
            read_future = executor.submit(run_command, lazy_sandbox, uncached_read_command)
            paused_sandbox.pause()
            response = node.http.post(publish_path)
            assert response.status_code == 503
            assert "shared store" in response.text
            wait_until(lambda: "guest I/O is blocked" in node.log_path.read_text())
            # The periodic eviction also runs while this request waits.
            response = node.http.post(f"/sandboxes/{lazy_sandbox.sandbox_id}/pause")
            assert response.status_code == 503
            assert "shared store" in response.text
            assert not read_future.done()
            assert not request_sandbox_info(node, paused_sandbox).json()["published"]
        assert read_future.result() == run_command(lazy_sandbox, uncached_read_command)
    lazy_sandbox.kill()
    files_before_publication = list_layer_files()
    node.http.post(publish_path).raise_for_status()
    wait_until(lambda: files_before_publication - list_layer_files())
    node.restart()
    assert_state_preserved(connect_via_node(node, paused_sandbox.sandbox_id))


def test_second_pause_uploads_only_changed_blocks(cluster):
    node = cluster.nodes[0]
    sandbox = cluster.create_sandbox_on(node, "seed")

    def measure_pause_upload_mib():
        initial_bytes = read_counter(node, "shared_bytes", "uploaded")
        pause_and_publish(node, sandbox)
        return (read_counter(node, "shared_bytes", "uploaded") - initial_bytes) / (1 << 20)

    run_command(sandbox, "head -c 16M /dev/urandom > /dev/shm/data")
    assert measure_pause_upload_mib() > 16
    run_command(sandbox.connect(), "head -c 1M /dev/urandom > /dev/shm/more")
    assert 1 < measure_pause_upload_mib() < 8
