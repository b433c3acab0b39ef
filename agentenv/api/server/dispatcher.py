"""The ASGI application, which passes each request to the control plane or to envd."""

import logging
import os
import re
from typing import Any

from attrs import frozen

from agentenv import telemetry
from agentenv.api.fleet.forwarding import RequestForwarder
from agentenv.api.http import quart_adapter, request_parsing
from agentenv.api.server.request_classifier import RequestClassifier
from agentenv.api.server.tls import ServerCertificate
from agentenv.errors import AgentEnvError
from agentenv.sandbox.manager import SandboxManager

log = logging.getLogger(__name__)

_REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID_PATTERN = re.compile(rb"[\w.-]{1,64}")


@frozen
class RequestDispatcher:
    """The root ASGI application, with the dependencies that a connection needs for routing."""

    control_app: quart_adapter.StreamingApp
    envd_app: quart_adapter.StreamingApp
    sandbox_manager: SandboxManager
    classifier: RequestClassifier
    domain: str
    """The value of `api.domain`, which may be empty."""
    certificate: ServerCertificate | None
    """The TLS certificate, or None if the node serves plain HTTP."""
    forwarder: RequestForwarder | None
    """The forwarder to other nodes, or None if the node is not in a fleet."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Assign a request ID, and pass the request to `envd_app` or `control_app`."""
        is_for_envd = scope["state"]["target"] or scope["path"] == "/files"
        app = self.envd_app if is_for_envd else self.control_app
        if scope["path"].startswith(("/templates/", "/v2/templates/")):
            scope["path"] = request_parsing.unquote_except_slashes(scope["raw_path"])
        request_id = dict(scope["headers"]).get(_REQUEST_ID_HEADER, b"")
        if not _REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = os.urandom(6).hex().encode()
        telemetry.current_request_id.set(request_id.decode())

        async def send_with_request_id(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"].append((_REQUEST_ID_HEADER, request_id))
            await send(message)

        try:
            await app(scope, receive, send_with_request_id)
        except* AgentEnvError as error_group:
            # The status has already been sent, so only closing the connection signals the error.
            log.info("a response was truncated: %.300r", error_group.exceptions[0])
