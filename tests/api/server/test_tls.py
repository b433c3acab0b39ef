"""Tests TLS with a generated certificate, and with the operator's certificate."""

import os
import socket
import ssl
import stat

import httpx
import pytest

from agentenv.api.server import tls
from agentenv.errors import InvalidArgumentError
from tools.testbed.internet import SANDBOX_DOMAIN


@pytest.mark.slow
def test_domain_setting_serves_api_and_envd_over_tls(internet, start_node):
    node = start_node(api_domain=SANDBOX_DOMAIN)
    assert set(node.sdk_environment) == {
        "E2B_API_KEY",
        "E2B_DOMAIN",
        "SSL_CERT_FILE",
        "NODE_EXTRA_CA_CERTS",
    }
    ca_bundle_path = node.sdk_environment["SSL_CERT_FILE"]
    assert os.stat(ca_bundle_path).st_mode & stat.S_IROTH
    assert "PRIVATE" not in node.state_directory.ca_bundle_path.read_text()
    ssl_context = ssl.create_default_context(cafile=ca_bundle_path)
    ssl_context.verify_flags |= ssl.VERIFY_X509_STRICT
    port = node.http.base_url.port
    client = httpx.Client(verify=ssl_context)

    sandbox_id = node.http.post("/v2/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
    assert client.get(f"https://49983-{sandbox_id}.{SANDBOX_DOMAIN}:{port}/health").is_success
    assert client.get(f"https://www.{SANDBOX_DOMAIN}:{port}/").status_code == 400
    plain_http_response = httpx.get(f"http://api.{SANDBOX_DOMAIN}:{port}/health")
    assert "this port requires https" in plain_http_response.text
    with socket.create_connection(("127.0.0.1", port)) as client_socket:
        client_socket.sendall(b"\x16" + bytes(100))  # A malformed TLS handshake.

    node.restart()
    assert client.get(f"https://api.{SANDBOX_DOMAIN}:{port}/health").is_success


def test_operator_certificate_is_validated_and_reloaded(tmp_path):
    def write_certificate_with_bom_and_crlf(domain):
        tls.issue_certificate(domain, tmp_path / "issuer")
        pem = (tmp_path / "issuer/server.pem").read_bytes()
        pem_path.write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))

    pem_path = tmp_path / "wildcard.pem"
    write_certificate_with_bom_and_crlf("a.test")
    with pytest.raises(InvalidArgumentError, match=r"not a certificate for \*\.b\.test"):
        tls.ServerCertificate("b.test", pem_path, pem_path)
    certificate = tls.ServerCertificate("a.test", pem_path, pem_path)
    original_context = certificate.get_ssl_context()
    pem_path.write_text("partially written")
    assert certificate.get_ssl_context() is original_context
    write_certificate_with_bom_and_crlf("a.test")
    assert certificate.get_ssl_context() is not original_context


@pytest.mark.slow
def test_node_serves_operator_certificate(internet, start_node, tmp_path):
    _, ca_pem = tls.issue_certificate(SANDBOX_DOMAIN, tmp_path)
    node = start_node(api_domain=SANDBOX_DOMAIN, api_certificate=tmp_path / "server.pem")
    assert "SSL_CERT_FILE" not in node.sdk_environment
    ssl_context = ssl.create_default_context(cadata=ca_pem.decode())
    assert httpx.get(f"{node.http.base_url}/health", verify=ssl_context).is_success
