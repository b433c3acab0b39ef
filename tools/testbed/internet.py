"""A simulated internet for tests and benchmarks: one namespace with a few hosts and a resolver.

Every host serves HTTP on 80 and 8080, HTTPS on 443, and an echo service on TCP and UDP port 7.
"""

import os
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from agentenv.api.server import tls
from agentenv.linux.namespaces import enter_network_namespace, open_current_network_namespace
from tools.testbed.harness import RESOLVER_ADDRESS

NODE_ADDRESS = "198.51.100.1"
WEB_ADDRESS = "198.51.100.10"
OTHER_WEB_ADDRESS = "203.0.113.10"
PRIVATE_ADDRESSES = "10.9.0.5", "172.16.0.5", "192.168.9.5", "100.64.0.5", "169.254.7.5"
SANDBOX_DOMAIN = "sandboxes.test"
"""A domain whose names resolve to 127.0.0.1, where the node listens."""

_ADDRESSES_BY_ZONE = {
    "private.web.test.": PRIVATE_ADDRESSES[0],
    "web.test.": WEB_ADDRESS,
    "other.test.": OTHER_WEB_ADDRESS,
    f"{SANDBOX_DOMAIN}.": "127.0.0.1",
}
_ONE_MIB_PAYLOAD = bytes(range(256)) * 4096


class SimulatedInternet:
    """The state that the simulated servers share, and a record of the traffic that they receive."""

    def __init__(self, document_root: Path, namespace_fd: int) -> None:
        self.document_root = document_root
        """The files that the web servers serve, besides `/`, `/mebibytes/COUNT` and `/reset`."""
        self.namespace_fd = namespace_fd
        self.dns_queries: list[str] = []
        self.contacted_addresses: list[tuple[str, int]] = []
        certificate, self.ca_certificate_pem = tls.issue_certificate(
            "web.test", document_root / ".tls"
        )
        self.ssl_context = certificate.get_ssl_context()

    def answer_dns_query(self, query_bytes: bytes, max_response_bytes: int) -> bytes:
        """Record a query and return its response. Names starting with "many." have 101 records."""
        query = dns.message.from_wire(query_bytes)
        response = dns.message.make_response(query)
        (question,) = query.question
        name = question.name.to_text()
        self.dns_queries.append(name)
        zone = next((zone for zone in _ADDRESSES_BY_ZONE if name.endswith(zone)), None)
        if zone is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            addresses = [_ADDRESSES_BY_ZONE[zone]]
            if name.startswith("many."):
                addresses += [f"198.51.100.{octet}" for octet in range(100, 200)]
            response.answer.append(dns.rrset.from_text(name, 1, "IN", "A", *addresses))
        return response.to_wire(max_size=max_response_bytes, prefer_truncation=True)


class _RecordingTcpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, handler_class: Any, internet: SimulatedInternet) -> None:
        super().__init__(("", port), handler_class)
        self.internet = internet

    def finish_request(self, request: Any, client_address: Any) -> None:
        local_address, port = request.getsockname()
        self.internet.contacted_addresses.append((local_address, port))
        with suppress(OSError):
            if port == 443:
                request = self.internet.ssl_context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)


class _RecordingUdpServer(socketserver.UDPServer):
    """Responds to DNS queries on port 53, and echoes datagrams on any other port."""

    max_packet_size = 1 << 16

    def __init__(self, address: str, port: int, internet: SimulatedInternet) -> None:
        super().__init__((address, port), socketserver.BaseRequestHandler)
        self._internet = internet

    def finish_request(self, request: Any, client_address: Any) -> None:
        data, server_socket = request
        local_address, port = server_socket.getsockname()
        self._internet.contacted_addresses.append((local_address, port))
        if port == 53:
            data = self._internet.answer_dns_query(data, max_response_bytes=512)
        server_socket.sendto(data, client_address)


class _WebHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request: Any, client_address: Any, server: _RecordingTcpServer) -> None:
        super().__init__(
            request, client_address, server, directory=str(server.internet.document_root)
        )

    def log_message(self, *_: Any) -> None:
        pass

    def _send_body(self, chunks: list[bytes]) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, chunks))))
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(chunk)

    def do_GET(self) -> None:
        if self.path == "/":
            self._send_body([self.connection.getsockname()[0].encode()])
        elif self.path.startswith("/mebibytes/"):
            self._send_body([_ONE_MIB_PAYLOAD] * int(self.path.rpartition("/")[2]))
        elif self.path == "/reset":  # Only the TCP reset shows that this response is incomplete.
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nthe beginning")
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        else:
            super().do_GET()


class _EchoHandler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        while data := self.request.recv(1 << 20):
            self.request.sendall(data)


class _DnsTcpHandler(socketserver.StreamRequestHandler):
    server: _RecordingTcpServer

    def handle(self) -> None:
        query = self.rfile.read(int.from_bytes(self.rfile.read(2)))
        response = self.server.internet.answer_dns_query(query, max_response_bytes=0xFFFF)
        self.wfile.write(len(response).to_bytes(2) + response)


def create_network_namespace() -> int:
    """Create a network namespace, and return a descriptor that the caller must close."""
    with enter_network_namespace(None):
        return open_current_network_namespace()


def run_ip_batch(commands: str) -> None:
    """Run `commands`, one `ip` command per line, in the current network namespace."""
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)


@contextmanager
def open_simulated_internet() -> Iterator[SimulatedInternet]:
    """Start the servers, and set the default route to them. Call `isolate_network` first."""
    with ExitStack() as exit_stack:
        document_root = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        namespace_fd = create_network_namespace()
        exit_stack.callback(os.close, namespace_fd)
        internet = SimulatedInternet(document_root, namespace_fd)
        run_ip_batch(f"""
            link add uplink type veth peer name internet netns /proc/{os.getpid()}/fd/{namespace_fd}
            address add {NODE_ADDRESS}/24 dev uplink
            link set uplink up
            route add default via {RESOLVER_ADDRESS}
        """)
        exit_stack.callback(run_ip_batch, "link delete uplink")
        with enter_network_namespace(namespace_fd):
            host_addresses = (
                f"{RESOLVER_ADDRESS}/24",
                WEB_ADDRESS,
                OTHER_WEB_ADDRESS,
                *PRIVATE_ADDRESSES,
            )
            run_ip_batch(
                "".join(f"address add {address} dev internet\n" for address in host_addresses)
            )
            run_ip_batch("link set internet up\nlink set lo up")
            servers: list[socketserver.BaseServer] = [
                _RecordingTcpServer(80, _WebHandler, internet),
                _RecordingTcpServer(8080, _WebHandler, internet),
                _RecordingTcpServer(443, _WebHandler, internet),
                _RecordingTcpServer(7, _EchoHandler, internet),
                _RecordingTcpServer(53, _DnsTcpHandler, internet),
                _RecordingUdpServer(RESOLVER_ADDRESS, 53, internet),
                _RecordingUdpServer(WEB_ADDRESS, 7, internet),
                _RecordingUdpServer(OTHER_WEB_ADDRESS, 7, internet),
                _RecordingUdpServer(PRIVATE_ADDRESSES[0], 7, internet),
            ]
        for server in servers:
            exit_stack.enter_context(server)
            threading.Thread(
                target=server.serve_forever, kwargs={"poll_interval": 0.2}, daemon=True
            ).start()
            exit_stack.callback(server.shutdown)
        yield internet
