"""The connection limit of a node that forwards requests, whose tokens it cannot verify."""

import time
from contextlib import ExitStack

import pytest

from agentenv.linux import descriptors
from tests.security.test_connections import (
    BINARY_HEADERS,
    CHUNKED_HEADERS,
    UPLOAD_ROUTE,
    encode_chunk,
    encode_request_head,
)
from tests.security.test_descriptors import open_connection

pytestmark = pytest.mark.slow


def test_forwarded_upload_with_valid_token_is_not_evicted_at_connection_limit(cluster):
    owner_node, entry_node, _ = cluster.nodes
    sandbox = cluster.create_sandbox_on(owner_node, "base")
    token = owner_node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    headers = (
        {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        | BINARY_HEADERS
        | CHUNKED_HEADERS
    )
    descriptors.raise_soft_limit()
    with ExitStack() as stack:
        request_head = encode_request_head(UPLOAD_ROUTE, headers)
        upload_socket = open_connection(entry_node, stack, request_head)
        time.sleep(0.5)  # Wait for `owner_node` to report that the token is valid.
        connection_count = descriptors.get_max_connections() * 5 // 4 + 10
        idle_sockets = [open_connection(entry_node, stack) for _ in range(connection_count)]
        # The node evicts this connection, although `upload_socket` is older.
        assert idle_sockets[0].recv(1) == b""
        upload_socket.sendall(encode_chunk(b"intact") + encode_chunk(b""))
        assert upload_socket.recv(4096).startswith(b"HTTP/1.1 200 ")
    assert sandbox.files.read("upload") == "intact"
