"""The `pull` command, and the derivation of template names from images."""

import json

import pytest
from e2b import Sandbox

from agentenv.cli.commands import builds


@pytest.mark.slow
def test_detached_pull_can_be_watched(builder_node, remote_cli, registry, busybox_layer):
    remote_cli.environment |= builder_node.sdk_environment
    image = registry.push_image("web.v2", [busybox_layer])
    size_options = "--cpu", "1", "--mem", "512"
    start_options = "--start-cmd", "echo up > /tmp/state", "--ready-cmd", "test -s /tmp/state"
    stderr = remote_cli.expect_failure("pull", image, *start_options, "--probe", "80")
    assert "cannot be used together" in stderr
    _, _, stderr = remote_cli.run("pull", "-d", image, *size_options, *start_options)
    assert "agentenv template watch web-v2" in stderr
    remote_cli("template", "watch", "web-v2")
    template = json.loads(remote_cli("template", "list"))[0]
    assert (template["aliases"], template["cpuCount"], template["memoryMB"]) == (["web-v2"], 1, 512)
    sandbox_id = remote_cli("start", "-d", template["templateID"][:6])
    assert Sandbox.connect(sandbox_id).files.read("/tmp/state") == "up\n"


@pytest.mark.parametrize(
    ("image", "expected_name"),
    [
        ("ubuntu:24.04", "ubuntu"),
        ("host:5000/team/Task.v2@sha256:00", "task-v2"),
        ("oci:images/layout/:v1", "layout"),
        ("saved/app.tar", "app"),
    ],
)
def test_template_name_is_derived_from_image(image, expected_name):
    assert builds.derive_template_name(image) == expected_name
