"""Using the command line from another host: imports, TLS, proxies and stored credentials."""

import json
import re
import socket
import threading

import pytest

from agentenv.cli.client import credentials
from agentenv.errors import InvalidArgumentError
from tools.testbed.internet import SANDBOX_DOMAIN

pytestmark = pytest.mark.slow

PORTABLE_MODULES = set(
    "addresses archives atomic_files cli connect_framing errors guest guest.protocol mappings "
    "state_directory".split()
)
SLOW_OR_LINUX_ONLY_PACKAGES = set(
    "asyncio cattrs cryptography ctypes e2b httpx pyroute2 quart rich trio".split()
)


def test_client_commands_import_no_slow_or_linux_only_modules(cli, sandbox):
    exit_code, _, import_report = cli.run(
        "download", sandbox.sandbox_id, "/etc/apt", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    modules = set(re.findall(r"\| +([\w.]+)$", import_report, re.MULTILINE))
    assert exit_code == 0 and "agentenv.cli.client.tar_extraction" in modules
    project_modules = {
        name.removeprefix("agentenv.") for name in modules if name.startswith("agentenv.")
    }
    assert {name for name in project_modules if not name.startswith("cli.")} <= PORTABLE_MODULES
    assert not modules & SLOW_OR_LINUX_ONLY_PACKAGES


def test_remote_client_connects_over_tls(internet, start_node, remote_cli):
    node = start_node(api_domain=SANDBOX_DOMAIN, pool_ready=0, pool_spares=0)
    url = node.state_directory.read_running_node_url()
    api_key = node.state_directory.ensure_api_key()
    ca_file = node.sdk_environment["SSL_CERT_FILE"]
    credentials_path = credentials.get_credentials_path()
    assert "agentenv auth" in remote_cli.expect_failure("ls")
    sandbox_id = remote_cli("start", "-d", env=node.sdk_environment)

    windows_input = f"\ufeff{url}/\r\n{api_key}\r\n".encode()
    assert "--ca" in remote_cli.expect_failure("auth", input=windows_input)
    stderr = remote_cli.expect_failure("auth", "--url", url, "--ca", ca_file, input=b"wrong-key")
    assert "rejected the API key" in stderr
    assert not credentials_path.exists()
    remote_cli("auth", "--ca", ca_file, input=windows_input)
    assert credentials_path.stat().st_mode & 0o777 == 0o600
    credentials_path.write_text(credentials_path.read_text(), "utf-8-sig", newline="\r\n")
    assert remote_cli("exec", sandbox_id[:3], "cat", input=b"through TLS") == "through TLS"
    remote_cli("auth", "--forget")
    assert not list(credentials_path.parent.iterdir())


def test_client_sends_connect_request_to_proxy(remote_cli):
    request_lines = []

    def reject_request():
        connection, _ = proxy_listener.accept()
        with connection, connection.makefile("rb") as request:
            request_lines.extend(iter(request.readline, b"\r\n"))
            connection.sendall(b"HTTP/1.1 403 Denied by proxy\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as proxy_listener:
        proxy_url = f"http://a:b@127.0.0.1:{proxy_listener.getsockname()[1]}"
        threading.Thread(target=reject_request, daemon=True).start()
        variables = {"E2B_DOMAIN": SANDBOX_DOMAIN, "E2B_API_KEY": "key", "https_proxy": proxy_url}
        assert "Denied by proxy" in remote_cli.expect_failure("ls", env=variables)
    assert request_lines[0].startswith(f"CONNECT api.{SANDBOX_DOMAIN}:443 ".encode())
    assert b"Proxy-Authorization: Basic YTpi\r\n" in request_lines


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        ({"version": 2}, "from a newer agentenv"),
        ([], "is corrupt"),
        ({"version": 1, "url": "host:80", "key": "k", "trust": None}, "is not a URL"),
        ({"version": 1, "url": "http://host", "key": "a\nb", "trust": None}, "printable ASCII"),
    ],
)
def test_invalid_credentials_file_is_rejected(document, expected_message):
    credentials.get_credentials_path().parent.mkdir(parents=True)
    credentials.get_credentials_path().write_text(json.dumps(document))
    with pytest.raises(InvalidArgumentError, match=expected_message):
        credentials.load_credentials()
