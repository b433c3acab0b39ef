"""An HTTP client for a node. It uses only the standard library, so that commands start quickly."""

import base64
import json
import os
import select
import ssl
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit
lazy from urllib.request import getproxies, proxy_bypass

from agentenv.addresses import is_loopback_host
from agentenv.cli.client.credentials import NodeCredentials
from agentenv.cli.client.node_discovery import find_node_credentials
from agentenv.errors import AgentEnvError, ErrorCode
from agentenv.mappings import drop_none_values

_CONNECT_TIMEOUT_SECONDS = 10
_SEND_BLOCK_BYTES = 1 << 18
_MAX_ERROR_BODY_BYTES = 1 << 16
_HINT_BY_ERROR_CODE: dict[str | None, str] = {
    ErrorCode.SANDBOX_PAUSED: "resume it with `agentenv resume`",
    ErrorCode.SANDBOX_LIMIT_REACHED: "free capacity with `agentenv pause` or `agentenv rm`",
    ErrorCode.TEMPLATE_IN_USE: "list the sandboxes with `agentenv ls`",
}


class ApiResponseError(AgentEnvError):
    """The node or a guest responded with an error."""

    def __init__(self, status: int | str, message: str, error_code: str | None = None) -> None:
        hint = _HINT_BY_ERROR_CODE.get(error_code)
        super().__init__(f"{message}; {hint}" if hint else message)
        self.status = status
        """The HTTP status code, or the Connect error code if a stream failed."""


def build_url_path(*segments: str, **query: object) -> str:
    """Return a percent-encoded path and query string. Parameters that are None are omitted."""
    path = "".join(f"/{quote(os.fsencode(segment), safe='')}" for segment in segments)
    query_string = urlencode(drop_none_values(query), errors="surrogateescape")
    return f"{path}?{query_string}" if query_string else path


def encode_basic_auth(username: str, password: str = "") -> str:
    """Return the value of an `Authorization` header for HTTP Basic authentication."""
    return f"Basic {base64.b64encode(os.fsencode(f'{username}:{password}')).decode()}"


def _find_proxy(node_url: SplitResult) -> SplitResult | None:
    has_proxy_variable = any(name.lower().endswith("_proxy") for name in os.environ)
    if is_loopback_host(node_url.hostname) or not has_proxy_variable:
        return None
    proxy_url = getproxies().get(node_url.scheme)
    if not proxy_url or proxy_bypass(node_url.netloc):
        return None
    return urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")


class NodeClient:
    """A thread-safe client of one node's HTTP API.

    Each thread reuses one connection for its requests, and each stream opens a separate one.
    Methods raise `ApiResponseError` for an error response, and `AgentEnvError` if the node is
    unreachable.
    """

    def __init__(
        self, credentials: NodeCredentials | None = None, timeout_seconds: float | None = None
    ) -> None:
        self.credentials = credentials or find_node_credentials()
        self._base_url = urlsplit(self.credentials.url)
        self._timeout_seconds = timeout_seconds
        self._thread_local = threading.local()

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.credentials.ca_file)
        except OSError as error:
            raise AgentEnvError(
                f"cannot read a CA certificate from {self.credentials.ca_file}: {error}"
            ) from None

    def open_connection(self, read_timeout_seconds: float | None = None) -> HTTPConnection:
        """Connect to the node, through a CONNECT tunnel if the environment specifies a proxy."""
        proxy = _find_proxy(self._base_url)
        address = f"{proxy.hostname}:{proxy.port or 80}" if proxy else self._base_url.netloc
        timeout_seconds = self._timeout_seconds or _CONNECT_TIMEOUT_SECONDS
        connection = (
            HTTPSConnection(address, timeout=timeout_seconds, context=self._tls_context)
            if self._base_url.scheme == "https"
            else HTTPConnection(address, timeout=timeout_seconds)
        )
        if proxy:
            proxy_headers = {}
            if proxy.username:
                proxy_headers["Proxy-Authorization"] = encode_basic_auth(
                    unquote(proxy.username), unquote(proxy.password or "")
                )
            connection.set_tunnel(self._base_url.netloc, headers=proxy_headers)
        connection.blocksize = _SEND_BLOCK_BYTES
        with self.translate_network_errors():
            connection.connect()
        connection.sock.settimeout(read_timeout_seconds or self._timeout_seconds)
        return connection

    @contextmanager
    def translate_network_errors(self) -> Iterator[None]:
        """Convert socket, TLS and HTTP protocol errors in the block to `AgentEnvError`."""
        url = self.credentials.url
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise AgentEnvError(
                f"the certificate of {url} is not trusted: {error.verify_message}; specify the "
                "node's CA certificate with `agentenv auth --ca FILE` or SSL_CERT_FILE"
            ) from None
        except (OSError, HTTPException) as error:
            raise AgentEnvError(
                f"the node at {url} cannot be reached: {error}; check that it is running "
                f"(the address is from {self.credentials.source})"
            ) from None

    def _get_thread_connection(self) -> HTTPConnection:
        connection: HTTPConnection | None = getattr(self._thread_local, "connection", None)
        # An idle socket is readable only if the node has closed it.
        if not (connection and connection.sock) or select.select([connection.sock], [], [], 0)[0]:
            connection = self._thread_local.connection = self.open_connection()
        return connection

    def send_request(
        self,
        connection: HTTPConnection,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] = {},
    ) -> HTTPResponse:
        """Send a request on `connection`, and return a successful response with its body unread."""
        all_headers = {
            "X-API-Key": self.credentials.api_key,
            "Content-Type": "application/json",
            **headers,
        }
        with self.translate_network_errors():
            # If the node rejects a request before reading its body, the response has the reason.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, self._base_url.path + path, body, all_headers)
            response = connection.getresponse()
            if response.status < 300:
                return response
            response_body = response.read(_MAX_ERROR_BODY_BYTES)
        connection.close()
        error = self._parse_json(response_body, response.status)
        if not (isinstance(error, dict) and "message" in error):
            raise self._make_unexpected_response_error(response.status)
        message = str(error.get("reason") or error["message"])
        error_code = error.get("error_code")
        if error_code == ErrorCode.INVALID_API_KEY:
            message = (
                f"{self.credentials.url} rejected the API key from {self.credentials.source}; "
                "run `agentenv env` on the node's host to print the correct key"
            )
        raise ApiResponseError(response.status, message, error_code)

    def _make_unexpected_response_error(self, status: int) -> AgentEnvError:
        return AgentEnvError(
            f"{self.credentials.url} responded with status {status} and a body that is not from "
            "an AgentENV node; check the URL"
        )

    def _parse_json(self, response_body: bytes, status: int) -> Any:
        try:
            return json.loads(response_body or b"null")
        except ValueError:
            raise self._make_unexpected_response_error(status) from None

    def _fetch_response(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> tuple[bytes, HTTPResponse]:
        encoded_body = None if body is None else json.dumps(body).encode()
        connection = self._get_thread_connection()
        try:
            response = self.send_request(connection, method, path, encoded_body, headers)
            with self.translate_network_errors():
                return response.read(), response
        except BaseException:
            connection.close()
            raise

    def request_json(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> Any:
        """Send `body` as JSON, and return the decoded response, or None if it is empty."""
        response_body, response = self._fetch_response(method, path, body, headers)
        return self._parse_json(response_body, response.status)

    def get(self, *segments: str, **query: object) -> Any:
        """Send a GET request to the path `segments`, and return the decoded response."""
        return self.request_json("GET", build_url_path(*segments, **query))

    def post(self, *segments: str, **fields: object) -> Any:
        """POST the `fields` that are not None as JSON, and return the decoded response."""
        return self.request_json("POST", build_url_path(*segments), drop_none_values(fields))

    def delete(self, *segments: str) -> Any:
        """Send a DELETE request to the path `segments`, and return the decoded response."""
        return self.request_json("DELETE", build_url_path(*segments))

    def get_text(self, *segments: str) -> str:
        """Send a GET request, and return the response body as text."""
        response_body, _ = self._fetch_response("GET", build_url_path(*segments))
        return response_body.decode(errors="replace")

    def get_with_date_header(self, *segments: str) -> tuple[Any, str | None]:
        """Send a GET request, and return the decoded response and its `Date` header."""
        response_body, response = self._fetch_response("GET", build_url_path(*segments))
        return self._parse_json(response_body, response.status), response.getheader("Date")

    def get_all_pages(self, *segments: str, **query: object) -> list[Any]:
        """Return the items of every page of a paginated list."""
        items = []
        next_token = None
        while True:
            path = build_url_path(*segments, **query, nextToken=next_token)
            response_body, response = self._fetch_response("GET", path)
            items += self._parse_json(response_body, response.status)
            next_token = response.getheader("X-Next-Token")
            if not next_token:
                return items

    @contextmanager
    def open_stream(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] = {},
    ) -> Iterator[HTTPResponse]:
        """Send a request on a new connection, and yield the response with its body unread."""
        with closing(self.open_connection()) as connection:
            yield self.send_request(connection, method, path, body, headers)
