"""The control plane's authentication, request validation, error responses and sandbox lists."""

import socket
import subprocess
import sys

import httpx
import pytest
from e2b import AuthenticationException, Sandbox, SandboxException, SandboxQuery, SandboxState

from agentenv.errors import ErrorCode
from tests import asyncio_guard
from tools.testbed import harness


def test_requests_without_valid_credentials_are_rejected(node, sandbox):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with httpx.Client(base_url=node.http.base_url) as client:
        assert client.get("/health").status_code == 200
        assert client.get("/v2/sandboxes").json()["code"] == 401
        assert client.get("/v2/sandboxes", headers={b"X-API-Key": b"\xff"}).status_code == 401
        sandbox_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}
        assert client.get("/health", headers=sandbox_headers).status_code == 204
        assert client.get("/files?path=/etc/hosts", headers=sandbox_headers).status_code == 401
        assert client.get("/v2/sandboxes", headers=sandbox_headers).status_code == 401


def assert_error_response(response, expected_status, expected_error_code):
    assert response.status_code == expected_status
    assert response.json()["error_code"] == expected_error_code


def test_wrong_api_key_returns_invalid_api_key_code(node):
    response = node.http.get("/v2/sandboxes", headers={"X-API-Key": "wrong"})
    assert_error_response(response, 401, "invalid_api_key")


def test_fork_of_paused_sandbox_returns_sandbox_paused_code(node, sandbox):
    sandbox.pause()
    response = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork")
    assert_error_response(response, 409, "sandbox_paused")


def test_deletion_of_used_template_returns_template_in_use_code(node, sandbox):
    sandbox.create_snapshot(name="in-use")
    with Sandbox.create("in-use"):
        assert_error_response(node.http.delete("/templates/in-use"), 400, "template_in_use")
    assert node.http.delete("/templates/in-use").status_code == 204


def test_openapi_document_describes_every_error_code(node):
    schemas = node.http.get("/openapi.json").json()["components"]["schemas"]
    description = schemas["Error"]["properties"]["error_code"]["description"]
    assert [code for code in ErrorCode if f"`{code}`" not in description] == []


def test_legacy_routes_create_connect_and_resume_sandbox(node):
    response = node.http.post("/sandboxes", json={"templateID": "base"})
    assert response.status_code == 201
    assert "envdAccessToken" not in response.json()
    path = f"/sandboxes/{response.json()['sandboxID']}-{response.json()['clientID']}"
    assert node.http.post(f"{path}/connect", json={"timeout": 60}).status_code == 200
    assert node.http.post(f"{path}/pause").status_code == 204
    assert node.http.post(f"{path}/connect", json={"timeout": 60}).status_code == 201
    assert node.http.post(f"{path}/resume").status_code == 409
    node.http.post(f"{path}/pause")
    assert node.http.post(f"{path}/resume", json={"autoPause": True}).status_code == 201
    assert node.http.get(path).json()["lifecycle"]["onTimeout"] == "pause"
    secure_response = node.http.post("/sandboxes", json={"templateID": "base", "secure": True})
    assert secure_response.json()["envdAccessToken"]


def list_sandbox_ids(**options):
    paginator = Sandbox.list(limit=1, **options)
    sandbox_ids = []
    while paginator.has_next:
        sandbox_ids += [info.sandbox_id for info in paginator.next_items()]
    return sandbox_ids


def test_sandbox_list_is_filtered_and_paginated(node):
    metadata = {"k&=%41": "v ☃%20+&="}  # These characters exercise the percent-encoding.
    first_id = Sandbox.create(metadata={}).sandbox_id
    second_id = Sandbox.create(metadata=metadata).sandbox_id
    third_id = Sandbox.create(metadata=metadata | {"x": "y"}).sandbox_id
    Sandbox.pause(second_id)

    assert list_sandbox_ids() == [third_id, second_id, first_id]
    assert list_sandbox_ids(query=SandboxQuery(metadata=metadata)) == [third_id, second_id]
    assert list_sandbox_ids(query=SandboxQuery(state=[SandboxState.PAUSED])) == [second_id]
    info = Sandbox.get_info(third_id)
    assert (info.name, info.cpu_count, info.memory_mb) == ("base", 1, 512)


def test_fork_count_above_limit_is_rejected(node, sandbox):
    response = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"count": 101})
    assert response.status_code == 400
    assert "from 1 to 100" in response.text


def test_create_from_unknown_template_returns_404(node):
    with pytest.raises(SandboxException, match="404: template 'absent' not found"):
        Sandbox.create("absent")


def test_base_template_exists_and_cannot_be_deleted(node):
    assert node.http.get("/templates/aliases/base").json()["templateID"] == "base"
    assert node.http.delete("/templates/base").status_code == 400


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"timeout": 0}, "timeout must be from 1"),
        ({"timeout": 10**30}, "timeout must be from 1"),
        ({"timeout": "5"}, "expected an integer at timeout"),
        ({"templateID": None}, "required field missing at templateID"),
        ({"metadata": {"a": 1}}, "expected a string at metadata"),
        ({"metadata": []}, "metadata"),
        ({"envVars": {"A=B": "c"}}, "'A=B' cannot be set"),
        ({"color": "red"}, "unknown key 'color'"),
        ({"cpuCount": 64}, "cpuCount must be the template's"),
        ({"memoryMB": 1024}, "memoryMB must be the template's"),
        ({"network": {"denyOut": ["x.com"]}}, "denyOut accepts only addresses"),
        ({"network": {"denyOut": "0.0.0.0/0"}}, "expected a list"),
        ({"network": {"allowOut": ["x.com"]}}, "needs 0.0.0.0/0"),
        ({"network": {"allowOut": ["1.2.3.400"]}}, "is not an address, CIDR range or domain"),
        ({"network": {"allowOut": ["1.2.3.4"] * 1001}}, "1000 entries at most"),
        ({"network": {"dnsServers": ["::1"]}}, "dnsServers accepts only IPv4"),
        ({"network": {"maskRequestHost": "a\r\nB: c"}}, "maskRequestHost must be"),
        ({"network": {"httpsPorts": [49983]}}, "httpsPorts must be"),
        ({"network": {"rules": {"x.com": []}}}, "rules is not supported"),
        ({"network": {"egressProxy": {"address": "a:1"}}}, "egressProxy is not supported"),
        ({"iam": {"tokens": {"a": {}}}}, "iam is not supported"),
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "volumeMounts is not supported"),
        ({"pausedRetentionSeconds": 60}, "must be from 3600"),
        (
            {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}},
            "autoResume is disabled",
        ),
    ],
)
def test_invalid_create_request_is_rejected_with_cause(node, fields, expected_message):
    response = node.http.post("/v2/sandboxes", json={"templateID": "base", **fields})
    assert response.status_code == response.json()["code"] == 400
    assert expected_message in response.json()["message"]
    assert node.http.get("/v2/sandboxes").json() == []


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_status"),
    [
        ("POST", "/v2/sandboxes", b"{", 400),
        ("POST", "/v2/sandboxes", b"\xff", 400),
        ("POST", "/v2/sandboxes", b"[" * 100_000, 400),
        ("POST", "/v2/sandboxes", b" " * 5_000_000, 413),
        ("POST", "/sandboxes/x/fork", b"", 404),
        ("GET", "/v2/sandboxes?limit=0", b"", 400),
        ("GET", "/v2/sandboxes?state=invalid", b"", 400),
        ("GET", "/v2/sandboxes?startedAfter=invalid", b"", 400),
        ("GET", "/volumes", b"", 501),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_error_response_has_e2b_json_format(node, method, path, body, expected_status):
    response = node.http.request(method, path, content=body)
    assert response.status_code == response.json()["code"] == expected_status
    assert response.json()["message"]


def test_cors_allows_any_origin_on_control_and_data_planes(node, envd_client):
    origin_headers = {"Origin": "https://app.example"}
    preflight_headers = origin_headers | {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-a, x-b",
    }
    for path in "/v2/sandboxes", "/files", "/process.Process/Start":
        response = httpx.options(node.http.base_url.join(path), headers=preflight_headers)
        assert response.headers["Access-Control-Allow-Headers"] == "x-a, x-b"
    response = envd_client.get("/envs", headers=origin_headers)
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert response.json()["E2B_SANDBOX_ID"] == envd_client.headers["E2b-Sandbox-Id"]


def test_server_does_not_upgrade_to_http2(node):
    with socket.create_connection((node.http.base_url.host, node.http.base_url.port)) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 200")


def test_asyncio_guard_exits_when_event_loop_is_created():
    """Every test node runs under this guard."""
    code = "from tests.asyncio_guard import *; install_guard(); asyncio.new_event_loop()"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=harness.REPOSITORY_ROOT, capture_output=True
    )
    assert result.returncode == asyncio_guard.EXIT_STATUS
