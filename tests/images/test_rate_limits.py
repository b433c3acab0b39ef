"""Tests for the registry client's handling of rate limits and credential helper failures."""

import json
import os
import time
from email.utils import formatdate
from functools import partial

import httpx
import pytest
import trio

from agentenv import config
from agentenv.concurrency import run_in_thread
from agentenv.errors import ImageError, UpstreamUnreachableError
from agentenv.images import credentials
from agentenv.images.reference import ImageReference
from agentenv.images.registry import RegistryClient, parse_retry_after
from agentenv.storage import retry
from tests.images.registry_proxies import FaultInjectingProxy, open_http_server
from tools.testbed.images import build_tar


@pytest.fixture(scope="module")
def image_digest(registry):
    """The digest of the image `limited`, which this fixture pushes."""
    registry.push_image("limited", [build_tar({"file": b"data"})])
    return create_registry_client(registry.address).resolve_digest()


class FakeClock:
    """A replacement for the `time` module, whose `sleep` only advances its monotonic time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 0.001)


@pytest.fixture
def fake_clock(monkeypatch):
    """A `FakeClock` that only the registry client and its retry loop use."""
    clock = FakeClock()
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr("agentenv.images.registry.time", clock)
    return clock


def create_registry_client(address, **settings):
    reference = ImageReference.from_string(f"{address}/limited")
    credential_provider = partial(credentials.iterate_node_credentials, address)
    images_config = config.ImagesConfig(insecure=(address,), **settings)
    return RegistryClient(reference, credential_provider, images_config)


def require_token(next_handler, token_address):
    """Return a request handler that calls `next_handler` only for the bearer token `granted`."""

    def handle_request(request):
        if request.headers["Authorization"] == "Bearer granted":
            return next_handler(request)
        return 401, {"www-authenticate": f'Bearer realm="http://{token_address}/token"'}, b""

    return handle_request


def build_token_response(token):
    return 200, {}, json.dumps({"token": token}).encode()


@pytest.mark.parametrize(
    ("value", "expected_seconds"),
    [
        ("10", 10),
        ("0", 1),
        ("9" * 5000, 3600),
        ("Sun, 06 Nov 1994 08:50:00 GMT", 23),
        ("Sunday, 06-Nov-94 08:50:00 GMT", 23),
        ("Sun Nov  6 08:50:00 1994", 23),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 1),
        *[(invalid_value, None) for invalid_value in ("", "-1", "soon", "nan")],
    ],
    ids=lambda value: str(value)[:30],
)
def test_parse_retry_after_clamps_delay_and_ignores_invalid_values(value, expected_seconds):
    headers = httpx.Headers({"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:37 GMT"})
    assert parse_retry_after(headers) == expected_seconds


@pytest.mark.parametrize("is_token_service_limited", [False, True])
@pytest.mark.parametrize(("status", "uses_date"), [(429, False), (429, True), (503, False)])
def test_request_is_retried_after_requested_delay(
    registry, image_digest, fake_clock, status, uses_date, is_token_service_limited
):
    proxy = FaultInjectingProxy(registry.address)
    request_times = []

    def reject_first_requests(next_handler, request):
        request_times.append(fake_clock.now)
        if len(request_times) > 7:
            return next_handler(request)
        retry_after = formatdate(time.time() + 20, usegmt=True) if uses_date else 20
        return status, {"retry-after": retry_after}, b""

    token_handler = partial(reject_first_requests, lambda _: build_token_response("granted"))
    with open_http_server(token_handler) as token_address:
        if is_token_service_limited:
            registry_handler = require_token(proxy, token_address)
        else:
            registry_handler = partial(reject_first_requests, proxy)
        with open_http_server(registry_handler) as address:
            assert create_registry_client(address).resolve_digest() == image_digest
    assert request_times == pytest.approx(range(0, 141, 20), abs=2 if uses_date else 0.1)


@pytest.mark.parametrize(
    ("headers", "expected_request_count", "expected_wait_seconds"),
    [({"retry-after": 100}, 4, 300), ({"retry-after": 301}, 1, 0), ({}, 14, 271)],
)
def test_rate_limit_wait_is_bounded_and_reported(
    fake_clock, headers, expected_request_count, expected_wait_seconds
):
    requests = []

    def reject_request(request):
        requests.append(request)
        return 429, headers, b""

    with open_http_server(reject_request) as address:
        client = create_registry_client(address)
        with pytest.raises(UpstreamUnreachableError, match=r"rate limiting.*the limit of 300 s"):
            client.resolve_digest()
        # The last delay has not elapsed, so this call sends no request.
        with pytest.raises(UpstreamUnreachableError, match="rate limiting"):
            client.resolve_digest(max_wait_seconds=0)
    assert len(requests) == expected_request_count
    assert fake_clock.now == pytest.approx(expected_wait_seconds, abs=0.1)


def test_rate_limited_mirror_does_not_delay_registry(registry, image_digest, fake_clock):
    with open_http_server(lambda _: (429, {"retry-after": 100}, b"")) as mirror_address:
        mirrors = {registry.address: f"http://{mirror_address}"}
        assert (
            create_registry_client(registry.address, mirrors=mirrors).resolve_digest()
            == image_digest
        )
        assert fake_clock.now == 0


async def test_rate_limit_wait_is_cancellable():
    with open_http_server(lambda _: (429, {"retry-after": 100}, b"")) as address:
        started_at = trio.current_time()
        with trio.move_on_after(0.3) as cancel_scope:
            await run_in_thread(create_registry_client(address).resolve_digest)
        assert cancel_scope.cancelled_caught
        assert trio.current_time() - started_at < 10


@pytest.mark.parametrize(
    ("helper_script", "expected_message"),
    [
        ("echo token expired; echo run login >&2; exit 3", "status 3: token expired; run login"),
        ("echo credentials not found in native keychain; exit 1", "requires other credentials$"),
    ],
    ids=["helper-error", "no-credentials"],
)
def test_credential_helper_failure_is_reported_if_anonymous_access_is_denied(
    registry, image_digest, tmp_path, monkeypatch, helper_script, expected_message
):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "test"}))
    helper_path = tmp_path / "docker-credential-test"
    helper_path.write_text(f"#!/bin/sh\n{helper_script}\n")
    helper_path.chmod(0o755)
    proxy = FaultInjectingProxy(registry.address)
    anonymous_token = "granted"
    with (
        open_http_server(lambda _: build_token_response(anonymous_token)) as token_address,
        open_http_server(require_token(proxy, token_address)) as address,
    ):
        assert create_registry_client(address).resolve_digest() == image_digest
        anonymous_token = "insufficient"
        with pytest.raises(ImageError, match=expected_message):
            create_registry_client(address).resolve_digest()
