"""Tests the server with oversized, slow and malformed requests."""

import json
import socket
from contextlib import suppress

import httpx
import pytest
import schemathesis
import trio
from e2b import Sandbox
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from agentenv.api.server.hypercorn_adapter import HEAD_TIMEOUT_SECONDS, IDLE_TIMEOUT_SECONDS
from tests.security.in_process_server import advance_clock, open_server, wait_for_call
from tests.workloads import run_command

pytestmark = pytest.mark.slow

PARTIAL_HEAD = b"GET /health HTTP/1.1\r\nHost: a\r\n"
ENVD_HEALTH_REQUEST = PARTIAL_HEAD + b"E2b-Sandbox-Id: a\r\n\r\n"
SHARED_NODE_SETTINGS = settings(suppress_health_check=list(HealthCheck), phases=[Phase.generate])


def connect_to_node(node):
    return socket.create_connection((node.http.base_url.host, node.http.base_url.port), timeout=5)


def send_raw_request(node, raw_request):
    """Return the status and the JSON `message` of the node's response."""
    with connect_to_node(node) as client_socket:
        client_socket.sendall(raw_request)
        response = b""
        while not response.endswith(b"}") and (chunk := client_socket.recv(65536)):
            response += chunk
    head, _, body = response.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body).get("message")


@pytest.mark.parametrize(
    ("raw_request", "expected_status", "expected_message"),
    [
        (PARTIAL_HEAD + b"A: " + b"a" * 200_000, 431, "65536 bytes"),
        (PARTIAL_HEAD + b"A: " + b"a" * 66_000 + b"\r\n\r\n", 431, "65536 bytes"),
        (PARTIAL_HEAD + b"A: a\r\n" * 1000 + b"\r\n", 431, "1000 headers"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", 505, "HTTP/1.1"),
        (PARTIAL_HEAD + b"Connection: upgrade\r\nUpgrade: WebSocket\r\n\r\n", 400, "WebSockets"),
        (b"GET http://[ HTTP/1.1\r\nHost: a\r\n\r\n", 400, "target is malformed"),
        (b"GET / HTTP/1.1\r\nHost: a..b\r\n\r\n", 400, "host or target"),
        (b"\x16\3\1\r\n\r\n", 400, "malformed"),
    ],
    ids=["unterminated", "oversized", "header count", "h2", "websocket", "target", "host", "tls"],
)
def test_invalid_head_is_rejected_with_cause(node, raw_request, expected_status, expected_message):
    status, message = send_raw_request(node, raw_request)
    assert status == expected_status and expected_message in message


def test_content_length_over_limit_is_rejected_before_body(node, envd_client):
    for client, path, max_bytes in (
        (node.http, "/v2/sandboxes", 1 << 19),
        (envd_client, "/process.Process/SendInput", 16 << 20),
    ):
        headers = {
            **client.headers,
            "Content-Length": max_bytes + 1,
            "Content-Type": "application/json",
        }
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        raw_request = f"POST {path} HTTP/1.1\r\nHost: a\r\n{header_lines}\r\n".encode()
        expected_message = f"the request body is over the limit of {max_bytes} bytes"
        assert send_raw_request(node, raw_request) == (413, expected_message)
    assert node.http.post("/v2/sandboxes", content=iter([bytes(1 << 18)] * 3)).status_code == 413


def test_metadata_and_environment_may_reach_size_limits(node):
    metadata = {"a": "m" * 380_000}
    environment = {"A": "v" * ((1 << 17) - 3)}
    sandbox = Sandbox.create(metadata=metadata, envs=environment)
    assert sandbox.get_info().metadata == metadata
    assert run_command(sandbox, "echo ${#A}") == str(len(environment["A"]))
    body = {"templateID": "base", "envVars": {"AB": environment["A"]}}
    assert "limit of 131072 bytes" in node.http.post("/v2/sandboxes", json=body).text


@pytest.mark.parametrize("is_reused_connection", [False, True])
async def test_slow_head_times_out(mock_clock, is_reused_connection):
    async with (
        open_server() as (client, _),
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream,
    ):
        if is_reused_connection:
            await stream.send_all(ENVD_HEALTH_REQUEST)
            assert b" 204 " in await stream.receive_some()
            # The head timeout does not apply to an idle connection.
            await advance_clock(mock_clock, 5 * HEAD_TIMEOUT_SECONDS)
        for chunk in PARTIAL_HEAD, b"A: ":
            await stream.send_all(chunk)
            await advance_clock(mock_clock, HEAD_TIMEOUT_SECONDS / 2)
        assert b"exceeded the timeout of 60 s" in await stream.receive_some()


async def test_idle_timeout_applies_only_between_requests(mock_clock):
    async with (
        open_server() as (client, guest_stream),
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as idle_stream,
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as busy_stream,
    ):
        await busy_stream.send_all(
            b"GET /files?path=a HTTP/1.1\r\nHost: a\r\nE2b-Sandbox-Id: a\r\n\r\n"
        )
        await wait_for_call(guest_stream)
        for _ in range(3):
            await idle_stream.send_all(ENVD_HEALTH_REQUEST)
            assert b" 204 " in await idle_stream.receive_some()
            await advance_clock(mock_clock, IDLE_TIMEOUT_SECONDS - 1)
        await advance_clock(mock_clock, 2)
        assert await idle_stream.receive_some() == b""
        await guest_stream.aclose()
        assert (await busy_stream.receive_some()).startswith(b"HTTP/1.1 5")


@pytest.mark.parametrize("http_version", [b"1.0", b"1.1"])
@pytest.mark.parametrize(
    ("path", "expected_status"), [(b"/health", b" 200 "), (b"/sandboxes", b" 401 ")]
)
def test_connection_closes_after_last_response(node, http_version, path, expected_status):
    with connect_to_node(node) as client_socket:
        client_socket.sendall(
            b"GET %s HTTP/%s\r\nHost: a\r\nConnection: close\r\n\r\n" % (path, http_version)
        )
        with client_socket.makefile("rb") as response_file:
            assert expected_status in response_file.read()


EDGE_CASE_VALUES = [
    *(b"", b"*", b"-1", b"9" * 5000, b"\xff", b"%ff", b"%00", b"\xc2\xb2", b"[", b'"', b"a:b:c"),
    *(b"bytes=0-", b"bytes=" + b"9" * 5000 + b"-", b"Basic /w==", b"chunked", b"100-continue"),
    *(b"0001-01-01T00:00:00", b"Mon, 01 Jan 99999999999 00:00:00 GMT", b"a; b*=x''%ff", b"xn--"),
]
HEADER_NAMES = b"""
    Host Content-Length Content-Type Content-Encoding Transfer-Encoding Expect Range If-Range Origin
    If-Match If-None-Match If-Modified-Since If-Unmodified-Since Authorization Connect-Timeout-Ms
    Idempotency-Key Cookie Upgrade X-Metadata- E2b-Sandbox-Port Access-Control-Request-Method
""".split()
TARGET_TEMPLATES = b"""
    ? /? //? http://[? /health? /templates/? /sandboxes/? /uploads/a?expiry=? /files?path=?
    /files?path=/etc/hosts&username=? /files?signature=? /v2/sandboxes?startedAfter=?
    /v2/sandboxes?nextToken=? /v2/sandboxes?template=? /snapshots?name=? /process.Process/Start?
    /filesystem.Filesystem/Stat? /files?path=/etc/hosts&?
""".split()
"""Request targets whose final `?` is a placeholder for one of `EDGE_CASE_VALUES`."""


def test_malformed_request_never_causes_500(node, envd_client):
    credential_header_sets = [
        {name.title(): value for name, value in client.headers.raw}
        for client in (node.http, envd_client)
    ]

    @settings(SHARED_NODE_SETTINGS, max_examples=400)
    @given(
        method=st.sampled_from([b"GET", b"POST", b"HEAD", b"OPTIONS", b"CONNECT", b"put"]),
        target=st.builds(
            lambda template, value: template.removesuffix(b"?") + value,
            st.sampled_from(TARGET_TEMPLATES),
            st.sampled_from(EDGE_CASE_VALUES),
        ),
        http_version=st.sampled_from([b"1.1", b"1.0"]),
        credential_headers=st.sampled_from([*credential_header_sets, {}]),
        fuzzed_headers=st.dictionaries(
            st.sampled_from(HEADER_NAMES), st.sampled_from(EDGE_CASE_VALUES), max_size=3
        ),
        body=st.just(b"") | st.binary(max_size=20),
    )
    def check_request(method, target, http_version, credential_headers, fuzzed_headers, body):
        headers = {b"Host": b"a"} | credential_headers | fuzzed_headers
        header_lines = b"".join(b"%s: %s\r\n" % header for header in headers.items())
        with connect_to_node(node) as client_socket, suppress(ConnectionError):
            client_socket.sendall(
                b"%s %s HTTP/%s\r\n%s\r\n%s" % (method, target, http_version, header_lines, body)
            )
            if fuzzed_headers.keys() & {b"Content-Length", b"Transfer-Encoding"}:
                client_socket.shutdown(socket.SHUT_WR)  # The node may be waiting for more body.
            response = client_socket.recv(100)
            assert not response.startswith(b"HTTP/1.1 500"), node.log_path.read_text()[-2000:]

    check_request()


def test_responses_conform_to_openapi_document(node):
    schema = schemathesis.openapi.from_dict(node.http.get("/openapi.json").json())
    response_checks = [
        not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    sandbox = Sandbox.create()
    existing_ids = {
        "sandboxID": sandbox.sandbox_id,
        "snapshotID": sandbox.create_snapshot().snapshot_id,
        "template": "base",
        "templateID": "base",
    }
    observed_statuses = set()

    @settings(SHARED_NODE_SETTINGS, max_examples=12)
    @given(st.data(), st.booleans())
    def check_operation(operation, data, uses_existing_ids):
        mode = data.draw(st.sampled_from(schemathesis.GenerationMode))
        has_input = operation.body or operation.path_parameters
        case = data.draw(operation.as_strategy(**{"generation_mode": mode} if has_input else {}))
        for fields in case.path_parameters, case.body:
            if not isinstance(fields, dict):
                continue
            if uses_existing_ids:
                fields.update({name: existing_ids[name] for name in existing_ids if name in fields})
            if type(fields.get("count")) is int and 1 < fields["count"] <= 100:
                fields["count"] = 1
            if "image" in fields:  # An invalid image reference prevents any pull or push.
                fields["image"] = f"?{fields['image']}"
        headers = {"X-API-Key": node.http.headers["X-API-Key"]}
        response = case.call(base_url=str(node.http.base_url), headers=headers, timeout=30)
        case.validate_response(response, checks=response_checks)
        observed_statuses.add(response.status_code)

    operations = [result.ok() for result in schema.get_all_operations()]
    operations.sort(key=lambda operation: operation.method == "delete")  # Deletions run last.
    for operation in operations:
        check_operation(operation)
    assert observed_statuses >= {200, 204, 400, 404}


def test_secrets_are_not_logged(node):
    sandbox = Sandbox.create(network={"allow_public_traffic": False})
    api_key = node.http.headers["X-API-Key"]
    access_token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    traffic_token = sandbox.traffic_access_token
    run_command(sandbox, "truncate -s 1G big")
    url = sandbox.download_url("big")
    signature_prefix = url.partition("signature=")[2][:20]
    headers = {
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "X-Access-Token": access_token,
        "E2b-Traffic-Access-Token": traffic_token,
    }
    for path, extra_headers in (
        ("/files?path=/no", {}),
        ("/", {"E2b-Sandbox-Port": "x"}),
        ("/no", {}),
    ):
        assert node.http.get(path, headers=headers | extra_headers).is_error
    assert node.http.post(url).is_error
    assert node.http.post("/v2/sandboxes", content=b"{").is_error
    malformed_request = f"GET {url} HTTP/1.1\r\nX-API-Key : {api_key}\r\n\r\n".encode()
    assert send_raw_request(node, malformed_request)[0] == 400
    log_offset = len(node.log_path.read_text())
    with node.http.stream("GET", url, headers=headers) as response, pytest.raises(httpx.HTTPError):
        sandbox.kill()
        response.read()
    log_text = node.log_path.read_text()
    assert "a response was truncated" in log_text[log_offset:]
    secrets = api_key, access_token, traffic_token, signature_prefix
    assert [secret for secret in secrets if secret in log_text] == []
