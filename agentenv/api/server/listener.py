"""Opens the node's listening socket and loads its certificate.

The node does this first, so that a configuration error is reported before the slow setup steps.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import frozen

from agentenv.api.server import tls
from agentenv.config import ApiConfig, split_address
from agentenv.errors import HostError, InvalidArgumentError
from agentenv.state_directory import StateDirectory

_LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@frozen
class Listener:
    """The node's bound socket, with its URL and TLS configuration."""

    socket: socket.socket
    url: str
    """The base URL of the control plane."""
    certificate: tls.ServerCertificate | None = None
    ca_certificate_pem: bytes | None = None
    """The certificate of the node's own CA, if that CA issued `certificate`."""


@contextmanager
def open_listener(
    state_directory: StateDirectory, api_config: ApiConfig, systemd_socket: socket.socket | None
) -> Iterator[Listener]:
    """Bind `api_config.listen`, or use `systemd_socket` if the node was socket-activated.

    Raises:
        HostError: The address cannot be resolved or bound.
        InvalidArgumentError: The TLS settings are invalid, or `systemd_socket` has another address.
    """
    if (api_config.certificate or api_config.private_key) and not (
        api_config.certificate and api_config.domain
    ):
        raise InvalidArgumentError(
            "api.certificate requires api.domain, and api.private_key requires api.certificate"
        )
    if systemd_socket:
        _validate_systemd_socket(systemd_socket, api_config.listen)
    with systemd_socket or _bind_socket(api_config.listen) as bound_socket:
        host, port, *_ = bound_socket.getsockname()
        https_url = f"https://api.{api_config.domain}:{port}".removesuffix(":443")
        if api_config.certificate:
            certificate = tls.ServerCertificate(
                api_config.domain,
                chain_path=state_directory.path / api_config.certificate,
                key_path=state_directory.path / (api_config.private_key or api_config.certificate),
            )
            yield Listener(bound_socket, https_url, certificate)
        elif api_config.domain:
            certificate, ca_certificate_pem = tls.issue_certificate(
                api_config.domain, state_directory.tls_directory
            )
            yield Listener(bound_socket, https_url, certificate, ca_certificate_pem)
        else:
            host = _LOOPBACK_BY_WILDCARD_ADDRESS.get(host, host)
            yield Listener(bound_socket, f"http://{join_address(host, port)}")


def join_address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _translate_listen_errors(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot listen on {address}: {error.strerror}") from None


def resolve_listen_address(address: str) -> tuple[socket.AddressFamily, Any]:
    """Return the address family and socket address of `host:port`, or raise `HostError`."""
    with _translate_listen_errors(address):
        host, port = split_address(address)
        family, *_, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return family, socket_address


def _bind_socket(address: str) -> socket.socket:
    family, socket_address = resolve_listen_address(address)
    with _translate_listen_errors(address):
        bound_socket = socket.socket(family)
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound_socket.bind(socket_address)
    return bound_socket


def _validate_systemd_socket(systemd_socket: socket.socket, configured_address: str) -> None:
    _, expected_address = resolve_listen_address(configured_address)
    actual_address = systemd_socket.getsockname()
    if actual_address != expected_address:
        if isinstance(actual_address, tuple):  # The address of a Unix socket is a path.
            actual_address = join_address(actual_address[0], actual_address[1])
        raise InvalidArgumentError(
            f"api.listen is {configured_address}, but systemd listens on {actual_address}; "
            "run `agentenv install` to move the socket"
        )
