"""Classifies requests for the connection limit. Each route still does its own authorization."""

from urllib.parse import parse_qsl

import h11
from attrs import frozen

from agentenv.api.control.builds import UPLOAD_PATH_PREFIX
from agentenv.api.http import port_proxy, request_parsing, signed_urls
from agentenv.api.http.routing import ENVD_PORT, SandboxTarget
from agentenv.api.server.connection_table import AccessLevel
from agentenv.errors import DisconnectedError
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import Sandbox


@frozen
class RequestClassifier:
    """Determines a request's `AccessLevel` from its API key, token or signature."""

    api_key: str
    sandbox_manager: SandboxManager

    def classify_request(
        self, request: h11.Request, headers: dict[bytes, bytes], target: SandboxTarget | None
    ) -> AccessLevel:
        """Return the access level of `request`, whose `headers` have lowercase names.

        A token for another node's sandbox cannot be checked, so its request is anonymous.
        """

        def has_matching_header(header_name: bytes, secret: str | None) -> bool:
            header_value = headers.get(header_name)
            return bool(
                secret
                and header_value
                and request_parsing.is_matching_secret(secret, header_value.decode("latin-1"))
            )

        if has_matching_header(b"x-api-key", self.api_key):
            return AccessLevel.AUTHENTICATED
        if not target:
            is_signed = self._has_valid_signature(request, sandbox=None)
            return AccessLevel.AUTHENTICATED if is_signed else AccessLevel.ANONYMOUS
        try:
            sandbox = self.sandbox_manager.require_sandbox_for_traffic(target.sandbox_id)
        except DisconnectedError:
            return AccessLevel.ANONYMOUS
        if has_matching_header(b"x-access-token", sandbox.record.access_token):
            return AccessLevel.AUTHENTICATED
        if target.port == ENVD_PORT:
            required_token = sandbox.record.access_token
            is_authenticated = self._has_valid_signature(request, sandbox)
        else:
            required_token = sandbox.record.traffic_token
            is_authenticated = has_matching_header(port_proxy.TRAFFIC_TOKEN_HEADER, required_token)
        if is_authenticated:
            return AccessLevel.AUTHENTICATED
        return AccessLevel.ANONYMOUS if required_token else AccessLevel.PUBLIC

    def _has_valid_signature(self, request: h11.Request, sandbox: Sandbox | None) -> bool:
        """Return whether the URL is signed for an upload, or for `sandbox` (if None, for any)."""
        path, _, query_string = request.target.decode("latin-1").partition("?")
        if "signature=" not in query_string:
            return False
        # As in Quart, a repeated parameter has its first value.
        query = dict(reversed(parse_qsl(query_string)))
        if path.startswith(UPLOAD_PATH_PREFIX):
            return signed_urls.is_valid_upload_signature(
                self.api_key, path.removeprefix(UPLOAD_PATH_PREFIX), query
            )
        candidate_sandboxes = [sandbox] if sandbox else self.sandbox_manager
        return (
            path == "/files"
            and not signed_urls.is_signature_expired(query)
            and signed_urls.find_signing_sandbox(
                candidate_sandboxes, request.method.decode(), query
            )
            is not None
        )
