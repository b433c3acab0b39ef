"""Tests for pushing overlaybd images, and for loading their layers on demand."""

import base64
import hashlib
import os
import signal
import threading

import pytest
from e2b import CommandExitException, Sandbox, ServiceBusyException, Template

from tests.images.registry_proxies import FaultInjectingProxy, open_http_server
from tests.workloads import run_command
from tools.testbed import leaks
from tools.testbed.harness import wait_until
from tools.testbed.images import build_tar

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lazy_image")]

FILE_DATA = os.urandom(60 << 20)
FILE_MD5 = hashlib.md5(FILE_DATA).hexdigest()
EXPECTED_MD5SUM_OUTPUT = f"{FILE_MD5}  /data"


@pytest.fixture(scope="module")
def lazy_image(shared_builder_node, registry, busybox_layer):
    """Push the tar image `plain` and the overlaybd image `lazy`. Both contain `/data`."""
    image = registry.push_image(
        "plain", [busybox_layer, build_tar({"data": FILE_DATA})], Env=["FROM_IMAGE=yes"]
    )
    Template.build(
        Template().from_image(image).set_workdir("/app"),
        "lazy",
        api_key=shared_builder_node.sdk_environment["E2B_API_KEY"],
        api_url=str(shared_builder_node.http.base_url),
    )
    assert shared_builder_node.run_cli("push", "lazy", f"{registry.address}/lazy").returncode == 0
    shared_builder_node.http.delete("/templates/lazy")


def zero_response_body(status, headers, body):
    return status, headers, bytes(len(body))


def test_lazy_image_starts_without_download_and_recovers_from_corrupt_chunks(start_node, registry):
    node = start_node(leaks.CACHED_RESOURCE_TYPES, images_lazy_cache_mb=16)
    chunks_directory = node.state_directory.chunks_directory
    proxy = FaultInjectingProxy(registry.address)
    with open_http_server(proxy) as proxy_address:
        sandbox = node.create_cold_sandbox(f"{proxy_address}/lazy")
        output = run_command(sandbox, "id -un; pwd; echo $FROM_IMAGE")
        assert output.split() == ["user", "/app", "yes"]
        assert proxy.sent_bytes < len(FILE_DATA) // 10

        sandbox.commands.run(
            "sync; while :; do busybox dd if=/data iflag=direct bs=1M of=/dev/null; done",
            background=True,
        )
        # Half of the file exceeds the cache size, so the node is killed while it evicts chunks.
        while proxy.sent_bytes < len(FILE_DATA) // 2:
            assert sandbox.is_running()
        node.restart(signal.SIGKILL)
        for chunk_path in list(chunks_directory.iterdir())[::2]:
            chunk_path.write_bytes(chunk_path.read_bytes()[:-1] + b"?")
        # Without each blob's first chunk, the first fault affects the loading of a layer's index.
        for chunk_path in chunks_directory.glob("*.0"):
            chunk_path.unlink()
        proxy.faults = [zero_response_body]
        sandbox.connect()
        assert not proxy.faults

        proxy.faults = [zero_response_body]
        assert run_command(sandbox, "md5sum /data") == EXPECTED_MD5SUM_OUTPUT
        assert sum(path.stat().st_size for path in chunks_directory.iterdir()) <= 16 << 20


def test_corrupt_registry_blob_causes_guest_io_error(start_node, registry):
    node = start_node(leaks.CACHED_RESOURCE_TYPES)
    sandbox = node.create_cold_sandbox(f"{registry.address}/lazy")
    largest_layer = max(registry.fetch_layer_descriptors("lazy"), key=lambda layer: layer["size"])
    blob_path = registry.get_blob_path(largest_layer["digest"])
    original_data = blob_path.read_bytes()
    offset = 30 << 20
    blob_path.write_bytes(original_data[:offset] + bytes(9) + original_data[offset + 9 :])
    try:
        with pytest.raises(CommandExitException, match="Input/output error"):
            run_command(sandbox, "md5sum /data")
    finally:
        blob_path.write_bytes(original_data)
    assert "fails its checksum" in node.log_path.read_text()
    assert run_command(sandbox, "md5sum /data") == EXPECTED_MD5SUM_OUTPUT


def test_push_skips_existing_blobs_and_includes_unflushed_writes(builder_node, registry):
    sandbox = builder_node.create_cold_sandbox(f"{registry.address}/lazy")
    sandbox.files.write("/app/unflushed", "in memory only")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    existing_digests = {layer["digest"] for layer in registry.fetch_layer_descriptors("lazy")}
    first_push = builder_node.run_cli("push", snapshot_id, f"{registry.address}/lazy:v2")
    assert first_push.stderr.count("already exists") >= len(existing_digests), first_push.stderr

    other_image = f"{registry.address}/other-repository"
    assert builder_node.run_cli("push", snapshot_id, other_image).stdout == first_push.stdout
    assert builder_node.run_cli("pull", other_image, "--name", "pulled").returncode == 0
    pulled_sandbox = Sandbox.create("pulled")
    assert run_command(pulled_sandbox, "cat unflushed") == "in memory only"
    assert run_command(pulled_sandbox, "md5sum /data") == EXPECTED_MD5SUM_OUTPUT

    failed_push = builder_node.run_cli("push", "absent", f"{registry.address}/x")
    assert failed_push.returncode == 1
    assert "'absent' not found" in failed_push.stderr


def test_lazy_image_remains_usable_after_password_change_and_registry_outage(start_node, registry):
    node = start_node(leaks.CACHED_RESOURCE_TYPES)
    proxy = FaultInjectingProxy(registry.address)
    password = "old"
    is_available = True

    def require_password(request):
        authorization = request.headers["Authorization"]
        if authorization is None:
            return 401, {"www-authenticate": 'Basic realm="r"'}, b""
        is_valid = base64.b64decode(authorization.split()[1]) == f"user:{password}".encode()
        return proxy(request) if is_valid else (403, {}, b"")

    def forward_if_available(request):
        return proxy(request) if is_available else (503, {}, b"")

    with open_http_server(require_password) as address:
        Template.build(Template().from_image(f"{address}/lazy", "user", password), "old")
        sandbox = Sandbox.create("old")
        password = "new"
        Template.build(Template().from_image(f"{address}/lazy", "user", password), "new")
        assert run_command(sandbox, "md5sum /data") == EXPECTED_MD5SUM_OUTPUT

    with open_http_server(forward_if_available) as address:
        node.create_cold_sandbox(f"{address}/lazy")
        is_available = False
        assert run_command(node.create_cold_sandbox(f"{address}/lazy"), "pwd") == "/app"


def test_stalled_registry_blocks_only_reading_sandbox(start_node, registry):
    proxy = FaultInjectingProxy(registry.address)
    responses_enabled = threading.Event()
    request_blocked = threading.Event()

    def forward_when_enabled(request):
        if not responses_enabled.is_set():
            request_blocked.set()
        responses_enabled.wait(60)
        return proxy(request)

    with open_http_server(forward_when_enabled) as address:
        responses_enabled.set()
        lazy_sandbox = start_node(leaks.CACHED_RESOURCE_TYPES).create_cold_sandbox(
            f"{address}/lazy"
        )
        other_sandbox = Sandbox.create()
        responses_enabled.clear()
        try:
            command = lazy_sandbox.commands.run("md5sum /data", background=True)
            assert request_blocked.wait(30)
            assert other_sandbox.pause()
            assert run_command(other_sandbox.connect(), "echo resumed") == "resumed"
        finally:
            responses_enabled.set()
        assert command.wait().stdout.strip() == EXPECTED_MD5SUM_OUTPUT


class RateLimitingProxy:
    """A request handler that responds with 429 while a limit is set, and otherwise forwards."""

    def __init__(self, upstream_address):
        self._proxy = FaultInjectingProxy(upstream_address)
        self._retry_after_seconds = None
        self.rejection_count = 0

    def __call__(self, request):
        retry_after_seconds = self._retry_after_seconds
        if retry_after_seconds is None:
            return self._proxy(request)
        self.rejection_count += 1
        return 429, {"retry-after": retry_after_seconds}, b""

    def start_blocked_read(self, sandbox, retry_after_seconds):
        """Set the limit, and return a command in `sandbox` whose read has been rejected."""
        self._retry_after_seconds = retry_after_seconds
        self.rejection_count = 0
        script = "busybox dd if=/data iflag=direct bs=1M 2> /dev/null | md5sum"
        command = sandbox.commands.run(script, background=True)
        wait_until(lambda: self.rejection_count)
        return command

    def remove_limit(self):
        self._retry_after_seconds = None


def test_lazy_read_waits_for_rate_limit_until_sandbox_is_killed(start_node, registry):
    node = start_node(
        leaks.CACHED_RESOURCE_TYPES, pool_ready=0, pool_spares=0, images_lazy_cache_mb=16
    )
    proxy = RateLimitingProxy(registry.address)
    with open_http_server(proxy) as address:
        sandbox = node.create_cold_sandbox(f"{address}/lazy")
        run_command(sandbox, "md5sum /etc/passwd")
        command = proxy.start_blocked_read(sandbox, retry_after_seconds=1)
        # Any other transient error fails a request after five attempts.
        wait_until(lambda: proxy.rejection_count > 5)
        proxy.remove_limit()
        assert command.wait().stdout.split()[0] == FILE_MD5

        proxy.start_blocked_read(sandbox, retry_after_seconds=3000)
        sandbox.kill()
        node.assert_no_leak()
        assert proxy.rejection_count == 1
    assert "rate limiting" in node.log_path.read_text()


def test_node_stops_while_read_and_pull_wait_for_rate_limit(
    start_node, registry, require_thorough_option
):
    node = start_node(leaks.CACHED_RESOURCE_TYPES, pool_ready=0, pool_spares=0)
    proxy = RateLimitingProxy(registry.address)
    with open_http_server(proxy) as address:
        sandbox = node.create_cold_sandbox(f"{address}/lazy")
        run_command(sandbox, "echo synced > /app/file && busybox sync && md5sum /etc/passwd")
        proxy.start_blocked_read(sandbox, retry_after_seconds=250)
        Template.build_in_background(Template().from_image(f"{address}/plain"), "waiting")
        wait_until(lambda: proxy.rejection_count == 2)
        with pytest.raises(ServiceBusyException, match="a registry, which is unavailable"):
            sandbox.pause()
        node.stop()
        proxy.remove_limit()
        node.start()
        output = run_command(sandbox.connect(), "cat /app/file; md5sum /data")
        assert output.splitlines() == ["synced", EXPECTED_MD5SUM_OUTPUT]
