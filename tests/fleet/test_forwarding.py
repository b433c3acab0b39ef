"""Every node accepts every request, and forwards it if another node must handle it."""

import json
import os
import socket
import ssl
from collections import Counter
from contextlib import suppress

import httpx
import pytest
from e2b import RateLimitException, Sandbox, SandboxQuery, Template
from websockets.sync.client import connect

from agentenv.fleet.cluster import peer_tls
from tests.conftest import CheckedNode
from tests.fleet.conftest import FLEET_NODE_SETTINGS
from tests.workloads import run_command
from tools.testbed import harness
from tools.testbed.cluster import connect_via_node, read_counter

pytestmark = pytest.mark.slow

MIB = 1 << 20


def get_owner_id(node, sandbox_id):
    return node.http.get(f"/sandboxes/{sandbox_id}").json()["nodeID"]


def test_new_node_launches_snapshot_with_partial_fetch_from_peer(cluster, backend_settings):
    publisher_node = cluster.nodes[0]
    layer_paths = publisher_node.state_directory.layers_directory.iterdir()
    total_bytes = sum(path.stat().st_blocks * 512 for path in layer_paths)
    with cluster.open_node_scope():  # The shared nodes may have cached blocks in earlier tests.
        new_node = cluster.add_node(CheckedNode, **FLEET_NODE_SETTINGS | backend_settings)
        new_node_id = cluster.get_node_id(new_node)
        with cluster.create_sandbox_on(new_node, "seed") as sandbox:
            assert run_command(sandbox, "md5sum -c sums") == "seed: OK"
        peer_bytes = read_counter(new_node, "shared_bytes", "from_peers")
        store_bytes = read_counter(new_node, "shared_bytes", "from_store")
    publisher_node.http.delete(f"/nodes/{new_node_id}").raise_for_status()
    assert store_bytes < 2 * MIB
    assert 4 * MIB < peer_bytes < total_bytes / 5


def test_requests_and_streams_are_forwarded_to_owner(cluster):
    owner_node, entry_node, _ = cluster.nodes
    network = {"allowPublicTraffic": False}
    sandbox_id = cluster.create_sandbox_on(owner_node, "seed", network=network).sandbox_id
    sandbox = connect_via_node(entry_node, sandbox_id)
    entry_url = entry_node.http.base_url
    assert get_owner_id(entry_node, sandbox_id) == cluster.get_node_id(owner_node)

    data = os.urandom(3 * MIB)
    sandbox.files.write("data", data)
    assert sandbox.files.read("data", format="bytes") == data
    handle = sandbox.commands.run("read line; echo $line; exit 0", background=True, stdin=True)
    sandbox.commands.send_stdin(handle.pid, "hello\n")
    assert handle.wait().stdout == "hello\n"
    signed_url = httpx.URL(sandbox.download_url("data", use_signature_expiration=60))
    assert httpx.get(entry_url.join(signed_url.raw_path.decode())).content == data

    harness.start_guest_server(sandbox)
    host = sandbox.get_host(8000)
    token_headers = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    assert entry_node.http.get("/", headers={"Host": host}).status_code == 403
    with httpx.Client(base_url=entry_url, headers={"Host": host, **token_headers}) as client:
        assert "agentenv" not in client.get("/").raise_for_status().text
        assert client.post("/echo", content=data).content == data
        with pytest.raises(httpx.RemoteProtocolError):
            client.get("/reset")
    tcp_socket = socket.create_connection((entry_url.host, 8000))
    with connect(f"ws://{host}/", sock=tcp_socket, additional_headers=token_headers) as websocket:
        websocket.send("text")
        assert websocket.recv() == "text"

    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()


def test_creates_fill_every_node_and_lists_include_all_nodes(cluster):
    first_node, _, third_node = cluster.nodes
    sandbox_ids = [
        Sandbox.create(metadata={"parity": str(index % 2)}).sandbox_id for index in range(9)
    ]
    counts_by_owner = Counter(get_owner_id(third_node, sandbox_id) for sandbox_id in sandbox_ids)
    assert set(counts_by_owner.values()) == {3}
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Sandbox.create(retries=0)

    os.environ.update(third_node.sdk_environment)
    paginator = Sandbox.list(limit=2)
    listed_ids = []
    while paginator.has_next:
        listed_ids += (info.sandbox_id for info in paginator.next_items())
    assert listed_ids == sandbox_ids[::-1]
    odd_sandboxes = Sandbox.list(SandboxQuery(metadata={"parity": "1"})).next_items()
    assert {info.sandbox_id for info in odd_sandboxes} == set(sandbox_ids[1::2])
    members = json.loads(third_node.run_cli("nodes").stdout)
    assert [member["sandboxCount"] for member in members] == [3, 3, 3]
    assert len(first_node.http.get("/overview").json()["sandboxes"]) == 9


def test_create_idempotency_key_applies_across_nodes(cluster):
    def create_sandbox(node, **fields):
        body = {"templateID": "base", **fields}
        return node.http.post("/v2/sandboxes", json=body, headers={"Idempotency-Key": "single"})

    (sandbox_id,) = {create_sandbox(node).json()["sandboxID"] for node in cluster.nodes * 2}
    assert {create_sandbox(node, timeout=9).status_code for node in cluster.nodes} == {409}
    batch_responses = [
        node.http.post(
            "/sandboxes-batch",
            json={"templateID": "base", "count": count},
            headers={"Idempotency-Key": "batch"},
        )
        for count, node in enumerate(cluster.nodes, 1)
    ]
    assert [response.status_code for response in batch_responses] == [201, 409, 409]
    Sandbox.kill(sandbox_id)
    assert create_sandbox(cluster.nodes[1]).json()["sandboxID"] != sandbox_id


def test_template_changes_are_immediately_visible_on_all_nodes(cluster):
    first_node, second_node, third_node = cluster.nodes
    source_sandbox = cluster.create_sandbox_on(first_node, "seed")
    target_sandbox = cluster.create_sandbox_on(second_node, "seed")
    for version in "one", "two":
        source_sandbox.files.write("/dev/shm/version", version)
        source_sandbox.create_snapshot(name="versioned")
        response = third_node.http.post(
            f"/sandboxes/{target_sandbox.sandbox_id}/rollback", json={"snapshotID": "versioned"}
        )
        assert response.status_code == 204
        assert target_sandbox.files.read("/dev/shm/version") == version
    snapshots = third_node.http.get("/snapshots?name=versioned").json()
    assert [snapshot["published"] for snapshot in snapshots] == [True]

    dependent_sandbox = cluster.create_sandbox_on(second_node, "versioned")
    assert "is in use" in third_node.http.delete("/templates/versioned").text
    dependent_sandbox.kill()
    third_node.http.delete("/templates/versioned").raise_for_status()
    assert {node.http.get("/v2/templates/versioned").status_code for node in cluster.nodes} == {404}


def test_build_requests_are_accepted_by_any_node(cluster, tmp_path):
    (tmp_path / "note").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("seed").copy("note", "/tmp/note")
    builds = []
    for node in cluster.nodes[:2]:  # At least one of the two nodes is not the builder.
        os.environ.update(node.sdk_environment)
        builds.append(Template.build(template, "built", memory_mb=512, cpu_count=1))
    status_path = f"/templates/{builds[1].template_id}/builds/{builds[1].build_id}/status"
    statuses = [node.http.get(status_path).json() for node in cluster.nodes]
    assert statuses[0] == statuses[1] == statuses[2]
    assert "CACHED" in [entry["message"] for entry in statuses[0]["logEntries"]]
    assert Sandbox.create("built").files.read("/tmp/note") == "copied"


def test_uploaded_image_is_forwarded_to_build_node(cluster, tmp_path):
    (tmp_path / "image.tar").write_bytes(bytes(10240))
    for node in cluster.nodes[:2]:
        stderr = node.run_cli("pull", tmp_path / "image.tar", "--name", "up").stderr
        assert "not been uploaded" not in stderr
        assert "image 'upload:" in stderr


def test_peer_connection_requires_api_key_and_node_id(cluster):
    node = cluster.nodes[0]
    node_id = cluster.get_node_id(node)

    def read_health_status_line(tls_context, target_node_id):
        with socket.create_connection((node.http.base_url.host, 8000)) as tcp_socket:
            tcp_socket.sendall(peer_tls.PEER_PREAMBLE + target_node_id.encode())
            with tls_context.wrap_socket(tcp_socket) as tls_socket:
                tls_socket.sendall(b"GET /health HTTP/1.1\r\nHost: node\r\n\r\n")
                return tls_socket.read(12)

    _, valid_context = peer_tls.create_tls_contexts(node.sdk_environment["E2B_API_KEY"])
    _, invalid_context = peer_tls.create_tls_contexts("another")
    assert read_health_status_line(valid_context, node_id) == b"HTTP/1.1 200"
    with pytest.raises(ssl.SSLCertVerificationError):
        read_health_status_line(invalid_context, node_id)
    invalid_context.verify_mode = ssl.CERT_NONE
    for tls_context, target_node_id in (invalid_context, node_id), (valid_context, "00000"):
        with suppress(OSError):
            assert read_health_status_line(tls_context, target_node_id) == b""
    assert node.http.get("/fleet/trees/x", headers={"agentenv-hops": "1"}).status_code == 403
