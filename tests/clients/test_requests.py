"""Checks that every field of the SDKs' request types is either parsed or rejected by name."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.clients.request_types import read_javascript_routes, read_python_routes

UNSUPPORTED_FIELDS = {"rules", "egressProxy", "iam", "volumeMounts"}
IGNORED_FIELDS = {"mcp", "teamID"}
"""Fields without effect: the client starts the MCP gateway itself, and a node has one team."""
WRONG_TYPE_VALUE = 0.5


@pytest.fixture(params=["python", "javascript"])
def routes(request, node, npm_directory):
    """Return the SDK's routes that the node serves. Check that each 501 includes the path."""
    if request.param == "python":
        declared_routes = read_python_routes()
    else:
        declarations = npm_directory / "node_modules/e2b/dist/index.d.ts"
        declared_routes = read_javascript_routes(declarations.read_text())
    served_routes = []
    for route in declared_routes:
        response = node.http.request(route.method, format_path(route.path, "absent", "absent"))
        if response.status_code == 501:
            assert f"{response.request.url.path} is not supported" in response.json()["message"]
        else:
            served_routes.append(route)
    assert sum(bool(route.sample_bodies) for route in served_routes) >= 16
    return served_routes


def format_path(path, sandbox_id, template_name="base", build_id="absent"):
    path = re.sub(r"\{sandbox\w*\}", sandbox_id, path)
    return re.sub(r"\{\w+\}", template_name, re.sub(r"\{build\w*\}", build_id, path))


def list_sample_bodies(routes):
    return [(route, body) for route in routes for body in route.sample_bodies]


def corrupt_each_field(value):
    """For each scalar in `value`, yield its key path and a copy in which it has the wrong type."""
    if isinstance(value, dict):
        for name, item in value.items():
            for key_path, corrupted in corrupt_each_field(item):
                yield [name, *key_path], value | {name: corrupted}
    elif isinstance(value, list):
        for key_path, corrupted in corrupt_each_field(value[0]):
            yield key_path, [corrupted]
    else:
        yield [], WRONG_TYPE_VALUE


def test_every_body_field_is_parsed_or_rejected_by_name(node, sandbox, routes):
    def get_error_message(route, body):
        """Send `body` with the unknown key `probe`, so that the node rejects the request."""
        path = format_path(route.path, sandbox.sandbox_id)
        response = node.http.request(route.method, path, json=body | {"probe": 1})
        assert response.status_code == 400, (route, response.text)
        return response.json()["message"]

    for route, body in list_sample_bodies(routes):
        message = get_error_message(route, body)
        if body.get("fromImageRegistry", {}).get("type") == "aws":
            assert "AWS keys are not supported" in message
            continue
        assert re.findall(r"unknown key [^;]*", message) == ["unknown key 'probe'"], route.path
        assert "expected " not in message, route.path
        for key_path, corrupted in corrupt_each_field(body):
            if not set(key_path) & (UNSUPPORTED_FIELDS | IGNORED_FIELDS):
                # The comparison ignores the difference between snake case and camel case.
                pattern = rf"expected [^;]* at {key_path[0]}".replace("_", "")
                message = get_error_message(route, corrupted).replace("_", "")
                assert re.search(pattern, message, re.IGNORECASE), (route.path, key_path)


def test_unsupported_fields_are_rejected_by_name(node, sandbox, routes):
    rejected_fields = set()
    for route, body in list_sample_bodies(routes):
        network = body.get("network", {})
        bodies_by_field = {name: {name: body[name]} for name in UNSUPPORTED_FIELDS & body.keys()}
        bodies_by_field |= {
            name: {"network": {name: network[name]}} for name in UNSUPPORTED_FIELDS & network.keys()
        }
        for name, fields in bodies_by_field.items():
            fields |= {"templateID": "base"} if "templateID" in body else {}
            path = format_path(route.path, sandbox.sandbox_id)
            response = node.http.request(route.method, path, json=fields)
            assert f"{name} is not supported" in response.json()["message"]
            rejected_fields.add(name)
    assert rejected_fields == UNSUPPORTED_FIELDS


def test_every_query_parameter_affects_the_response(node, sandbox, routes):
    sandbox.create_snapshot(name="saved")
    (build,) = node.http.get("/templates/saved/builds").json()
    checked_count = 0
    for route in routes:
        path = format_path(route.path, sandbox.sandbox_id, "saved", build["buildID"])
        for name in set(route.query_names) - IGNORED_FIELDS:
            baseline_response = node.http.get(path).raise_for_status()
            response = node.http.get(path, params={name: "invalid"})
            # A parameter is either validated, or is a filter that excludes every item.
            if response.status_code != 400:
                assert response.json() == [] and baseline_response.json() != [], name
            checked_count += 1
    assert checked_count >= 20


@pytest.mark.slow
def test_javascript_sdk_builds_with_copy_and_sends_every_option(
    builder_node, npm_directory, tmp_path
):
    (tmp_path / "target").write_text("contents")
    for name in "resolved", "link":
        (tmp_path / name).symlink_to("target")
    script = shutil.copy(Path(__file__).with_name("options.mjs"), npm_directory)
    environment = builder_node.sdk_environment | {"PATH": os.environ["PATH"], "HOME": tmp_path}
    command = ["node", script, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    listing_command = "cd /app; stat -c '%n %F %U' *; stat -c %a target; cat resolved link"
    assert Sandbox.create("copied:stable").commands.run(listing_command).stdout.splitlines() == [
        "link symbolic link user",
        "resolved regular file user",
        "target regular file root",
        "644",
        "contentscontents",
    ]
