"""Runs E2B's SDKs and CLI in subprocesses that have only the variables of `agentenv env`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import open_checked_node
from tools.testbed import harness
from tools.testbed.internet import SANDBOX_DOMAIN

EXAMPLES_DIRECTORY = Path(__file__).parent
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tls_node(prepared_state_path, shared_internet):
    with open_checked_node(prepared_state_path, api_domain=SANDBOX_DOMAIN) as node:
        yield node


@pytest.fixture(params=["node", "tls_node"])
def target_node(request, internet):
    """Yield a node without TLS, and then one with TLS."""
    node = request.getfixturevalue(request.param)
    yield node
    node.assert_no_leak()


@pytest.fixture
def run_client(target_node, tmp_path):
    """Return a function that runs a command against `target_node`, and returns its stdout."""

    def run_client_command(*argv):
        environment = target_node.sdk_environment | {
            "PATH": os.environ["PATH"],
            "HOME": tmp_path,
            "NO_COLOR": "1",
        }
        result = subprocess.run(
            argv, env=environment, input="", capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_client_command


def test_python_sdk_runs_example(run_client):
    run_client(sys.executable, EXAMPLES_DIRECTORY / "sdk_example.py")


def test_older_python_sdk_runs_example(run_client, older_sdk_python):
    assert "2.45.1" in run_client(older_sdk_python, "-m", "pip", "show", "e2b")
    run_client(older_sdk_python, EXAMPLES_DIRECTORY / "sdk_example.py")


def test_javascript_sdk_runs_example(run_client, npm_directory):
    run_client("node", shutil.copy(EXAMPLES_DIRECTORY / "sdk_example.mjs", npm_directory))


def test_e2b_cli_manages_sandboxes_and_templates(target_node, run_client, npm_directory):
    def run_e2b(*arguments):
        return run_client(npm_directory / "node_modules/.bin/e2b", *arguments)

    run_e2b("sandbox", "create", "base", "--detach")
    (sandbox_info,) = json.loads(run_e2b("sandbox", "list", "--format", "json"))
    sandbox_id = sandbox_info["sandboxId"]
    assert run_e2b("sandbox", "exec", sandbox_id, "echo", "hello") == "hello\n"
    assert "echo hello" in run_e2b("sandbox", "logs", sandbox_id)
    harness.wait_until(lambda: "CPU" in run_e2b("sandbox", "metrics", sandbox_id))
    target_node.http.post(f"/sandboxes/{sandbox_id}/snapshots", json={"name": "saved"})
    for subcommand, expected_state in ("pause", "paused"), ("resume", "running"):
        run_e2b("sandbox", subcommand, sandbox_id)
        assert expected_state in run_e2b("sandbox", "info", sandbox_id)
    run_e2b("sandbox", "kill", sandbox_id)
    run_e2b("template", "publish", "saved", "--yes")
    templates = json.loads(run_e2b("template", "list", "--format", "json"))
    assert {(*template["aliases"], template["public"]) for template in templates} == {
        ("base", False),
        ("saved", True),
    }
    run_e2b("template", "delete", "saved", "--yes")
    assert target_node.http.get("/snapshots").json() == []
