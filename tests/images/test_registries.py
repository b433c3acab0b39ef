"""Tests for pulls from a real registry: credentials, platforms, retries, digests and mirrors."""

import base64
import json
import os
import socket
import subprocess

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template

from tests.images.registry_proxies import FaultInjectingProxy, TokenService, open_http_server
from tools.testbed import leaks
from tools.testbed.images import build_tar, open_registry

pytestmark = pytest.mark.slow


def build_uncached_layer():
    """Return a random layer, which no node has cached, and the contents of its file `/marker`."""
    marker_text = os.urandom(4000).hex()
    return build_tar({"marker": marker_text.encode()}), marker_text


@pytest.fixture(params=["basic", "token"])
def private_registry_address(request, registry, tmp_path):
    """The address of a registry that serves the images of `registry`, but requires credentials."""
    htpasswd_data = subprocess.check_output(["htpasswd", "-Bbn", "user", "secret"])
    (tmp_path / "users").write_bytes(htpasswd_data)
    token_service = TokenService(tmp_path)
    with open_http_server(token_service) as token_address:
        if request.param == "token":
            realm = f"http://{token_address}/token"
            auth = {"token": token_service.registry_auth_settings | {"realm": realm}}
        else:
            auth = {"htpasswd": {"realm": "r", "path": f"{tmp_path}/users"}}
        with open_registry(
            storage_directory=registry.storage_directory, auth=auth
        ) as private_registry:
            yield private_registry.address


@pytest.fixture
def closed_port_address():
    """The address of a socket that is bound but not listening, and so refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def test_credentials_are_read_from_request_docker_config_or_credential_helper(
    start_node, registry, private_registry_address, busybox_layer, tmp_path, monkeypatch
):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    config_path = tmp_path / "config.json"
    node = start_node(leaks.CACHED_RESOURCE_TYPES)
    image = f"{private_registry_address}/private"
    registry.push_image("private", [busybox_layer])
    with pytest.raises(BuildException, match="access is denied"):
        Template.build(Template().from_image(image, "user", "wrong"), "private")
    config_path.write_text('{"auths": null}')
    with pytest.raises(SandboxException, match="access is denied"):
        node.create_cold_sandbox(image)
    Template.build(Template().from_image(image, "user", "secret"), "private")
    with pytest.raises(BuildException, match="access is denied"):
        Template.build(Template().from_image(image, "user", "wrong"), "private")

    auths = {
        f"https://{private_registry_address}/v1/": {
            "auth": base64.b64encode(b"user:secret").decode()
        }
    }
    config_path.write_text(json.dumps({"auths": auths}), "utf-8-sig")
    assert node.run_cli("push", "private", f"{private_registry_address}/pushed").returncode == 0

    config_path.write_text(json.dumps({"credHelpers": {private_registry_address: "test"}}))
    helper_path = tmp_path / "docker-credential-test"
    helper_path.write_text("""#!/bin/sh\necho '{"Username": "user", "Secret": "secret"}'""")
    helper_path.chmod(0o755)
    sandbox = node.create_cold_sandbox(f"{private_registry_address}/pushed")
    assert sandbox.commands.run("id -un").stdout == "user\n"
    assert "secret" not in node.log_path.read_text()


def test_amd64_manifest_is_selected_from_index(builder_node, registry, busybox_layer):
    layout = registry.layout

    def add_platform_image(architecture):
        layers = [busybox_layer, build_tar({"marker": architecture.encode()})]
        return layout.add_image(architecture, layers, architecture=architecture)

    arm64_manifest = add_platform_image("arm64")
    amd64_manifest = add_platform_image("amd64")
    for name, manifests in ("both", [arm64_manifest, amd64_manifest]), ("arm", [arm64_manifest]):
        layout.add_manifest(name, "index", manifests=manifests)
        layout.copy_image(name, f"docker://{registry.address}/{name}", "--all", "--format=v2s2")
    sandbox = builder_node.create_cold_sandbox(f"{registry.address}/both")
    assert sandbox.files.read("/marker") == "amd64"
    with pytest.raises(SandboxException, match="only for linux/arm64"):
        builder_node.create_cold_sandbox(f"{registry.address}/arm")


def test_download_resumes_after_error_truncation_and_redirect(builder_node, registry):
    layer, marker_text = build_uncached_layer()
    registry.push_image("flaky", [layer])
    (blob,) = registry.fetch_layer_descriptors("flaky")
    proxy = FaultInjectingProxy(registry.address)
    redirect_target = FaultInjectingProxy(registry.address)
    with (
        open_http_server(proxy) as proxy_address,
        open_http_server(redirect_target) as redirect_address,
    ):
        location = f"http://{redirect_address}/v2/flaky/blobs/{blob['digest']}"
        proxy.faults = [
            lambda *_: (503, {}, b""),
            lambda status, headers, body: (status, headers, body[:1000]),
            lambda *_: (307, {"location": location}, b""),
        ]
        sandbox = builder_node.create_cold_sandbox(f"{proxy_address}/flaky")
        assert sandbox.files.read("/marker") == marker_text
    assert [headers["Range"] for headers in redirect_target.request_headers] == ["bytes=1000-"]


def test_digest_mismatch_and_missing_image_are_rejected(builder_node, registry):
    image = registry.push_image("tampered", [build_uncached_layer()[0]])
    blob_path = registry.get_blob_path(registry.fetch_layer_descriptors("tampered")[0]["digest"])
    blob_path.write_bytes(blob_path.read_bytes()[:-1] + b"!")
    with pytest.raises(SandboxException, match="a layer does not match its digest"):
        builder_node.create_cold_sandbox(image)

    # This image's layer matches the manifest's digest, but not the configuration's diff ID.
    layout = registry.layout
    descriptor = layout.add_image("wrong-diff-id", [build_uncached_layer()[0]])
    manifest_path = layout.path / "blobs" / descriptor["digest"].replace(":", "/")
    config = json.loads(manifest_path.read_text())["config"]
    other_layer = layout.write_blob("layer.v1.tar", build_uncached_layer()[0])
    layout.add_manifest("wrong-diff-id", "manifest", config=config, layers=[other_layer])
    layout.copy_image("wrong-diff-id", f"docker://{registry.address}/wrong-diff-id")
    with pytest.raises(SandboxException, match="a layer does not match its digest"):
        builder_node.create_cold_sandbox(f"{registry.address}/wrong-diff-id")

    not_found_pattern = r"400: image '.*/absent': the manifest or blob was not found"
    with pytest.raises(SandboxException, match=not_found_pattern):
        builder_node.create_cold_sandbox(f"{registry.address}/absent")


def test_pull_prefers_reachable_mirror_and_detects_updated_tag(
    start_node, registry, busybox_layer, closed_port_address
):
    mirrors = f"docker.io=http://{closed_port_address} http://{registry.address}"
    node = start_node(leaks.CACHED_RESOURCE_TYPES, images_mirrors=mirrors)
    for version in "first", "updated":
        layers = [busybox_layer, build_tar({"marker": version.encode()})]
        registry.push_image("library/mirrored", layers)
        assert node.create_cold_sandbox("mirrored").files.read("/marker") == version
    assert node.run_cli("pull", "mirrored", "--name", "mirrored").returncode == 0
    assert Sandbox.create("mirrored").files.read("/marker") == "updated"
