"""HTTP servers for registry tests: a proxy that injects faults, and a token service."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from agentenv.api.server import tls

_FORWARDED_HEADERS = "Accept", "Range", "Authorization"
_LAYER_SIZE_THRESHOLD_BYTES = 2000
"""Faults apply only to blobs above this size, which excludes image configurations."""


class _CallbackHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        status, headers, body = self.server.handle_request(self)
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        # A body that is shorter than its Content-Length simulates a dropped connection.
        self.close_connection = int(headers.get("content-length", 0)) > len(body)

    do_HEAD = do_POST = do_GET


class _CallbackServer(ThreadingHTTPServer):
    def __init__(self, handle_request):
        super().__init__(("127.0.0.1", 0), _CallbackHandler)
        self.handle_request = handle_request

    def handle_error(self, *_):
        """Print nothing, because clients in these tests disconnect during responses."""


@contextmanager
def open_http_server(handle_request):
    """Yield the address of a server. `handle_request` returns `(status, headers, body)`."""
    with _CallbackServer(handle_request) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class FaultInjectingProxy:
    """A request handler that forwards to a registry, and records the traffic.

    Each function in `faults` is used once, to modify the next response that contains a layer.
    """

    def __init__(self, upstream_address):
        self._client = httpx.Client(base_url=f"http://{upstream_address}")
        self.faults = []
        self.sent_bytes = 0
        self.request_headers = []

    def __call__(self, request):
        self.request_headers.append(request.headers)
        forwarded_headers = {
            name: value for name, value in request.headers.items() if name in _FORWARDED_HEADERS
        }
        response = self._client.request(request.command, request.path, headers=forwarded_headers)
        self.sent_bytes += len(response.content)
        is_layer = "/blobs/" in request.path and len(response.content) > _LAYER_SIZE_THRESHOLD_BYTES
        if self.faults and is_layer:
            inject_fault = self.faults.pop(0)
            return inject_fault(response.status_code, dict(response.headers), response.content)
        return response.status_code, dict(response.headers), response.content


def _encode_jwt_segment(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class TokenService:
    """A request handler that grants any requested scope to the credentials `user:secret`."""

    def __init__(self, directory):
        _, ca_certificate = tls.issue_certificate("tokens.test", directory)
        (directory / "root.pem").write_bytes(ca_certificate)
        ca_pem = (directory / "tokens.test.authority.pem").read_bytes()
        self._signing_key = serialization.load_pem_private_key(ca_pem, None)
        self._certificate_der = x509.load_pem_x509_certificate(ca_pem).public_bytes(
            serialization.Encoding.DER
        )
        self.registry_auth_settings = {
            "service": "s",
            "issuer": "i",
            "rootcertbundle": f"{directory}/root.pem",
        }

    def __call__(self, request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(b"user:secret").decode():
            return 401, {}, b""
        scope = parse_qs(urlsplit(request.path).query)["scope"][0]
        resource_type, resource_name, actions = scope.split(":")
        access = [{"type": resource_type, "name": resource_name, "actions": actions.split(",")}]
        header = {"alg": "ES256", "x5c": [base64.b64encode(self._certificate_der).decode()]}
        claims = {"iss": "i", "aud": "s", "exp": int(time.time()) + 60, "access": access}
        signing_input = _encode_jwt_segment(header) + b"." + _encode_jwt_segment(claims)
        der_signature = self._signing_key.sign(signing_input, ec.ECDSA(hashes.SHA256()))
        signature = b"".join(
            integer.to_bytes(32) for integer in utils.decode_dss_signature(der_signature)
        )
        token = signing_input + b"." + _encode_jwt_segment(signature)
        return 200, {}, json.dumps({"token": token.decode()}).encode()
