"""Forwarding of a request to the node that owns its sandbox or build.

The request and response bodies are streamed without modification.
"""

import json
import re
from urllib.parse import parse_qsl, unquote

import h11
import trio
from attrs import Factory, frozen

from agentenv.api.control import idempotency
from agentenv.api.http import error_responses, port_proxy, request_parsing, responses, signed_urls
from agentenv.api.http.routing import SandboxTarget
from agentenv.concurrency import open_task_group
from agentenv.errors import AgentEnvError, DisconnectedError, NotFoundError, ServiceUnavailableError
from agentenv.fleet.cluster.peer_client import (
    HOP_COUNT_HEADER,
    OWNER_HEADER,
    PeerConnectError,
    PeerConnection,
)
from agentenv.fleet.service import FleetService
from agentenv.network.http_connection import HttpConnection
from agentenv.templates.models import BuildStatus, TemplateReference

_MAX_HOPS = 3
_MAX_CONCURRENT_SIGNER_SEARCHES = 4
_SIGNER_SEARCH_TIMEOUT_SECONDS = 10
_IDEMPOTENCY_KEY_HEADER = idempotency.IDEMPOTENCY_KEY_HEADER.lower().encode()
_SANDBOX_PATH_PATTERN = re.compile(
    r"/(?:v2/)?sandboxes/(?P<sandbox_id>[^/]+)(?P<resume_suffix>/connect$|/resume$)?"
)
_BUILD_PATH_PATTERN = re.compile(
    r"/(?:v2/)?templates/(?P<reference>[^/]+)/(?:builds/(?P<build_id>[^/]+)|files/)"
)
_DRAIN_PATH_PATTERN = re.compile(r"/nodes/(?P<node_id>[^/]+)/drain")


@frozen
class RequestForwarder:
    """Proxies the requests that another node must handle, before they reach the local apps."""

    fleet: FleetService
    api_key: str
    _signer_search_semaphore: trio.Semaphore = Factory(
        lambda: trio.Semaphore(_MAX_CONCURRENT_SIGNER_SEARCHES)
    )

    async def forward_if_remote(
        self,
        client: HttpConnection,
        request: h11.Request,
        target: SandboxTarget | None,
        *,
        is_peer: bool,
    ) -> bool:
        """Forward `request` if another node must handle it, and return whether it was handled.

        A routing or forwarding error is sent to `client`, and also counts as handled. If this
        returns False, nothing has been read from or written to `client`. `target` is None for a
        control plane request.
        """
        headers = dict(request.headers)
        hop_count = int(headers.get(HOP_COUNT_HEADER, b"1")) if is_peer else 0
        connection = None
        try:
            sandbox_id, connection = await self._resolve_destination(
                request, headers, target, hop_count
            )
            if connection is None:
                return False
            async with self.fleet.peer_client.track_request(connection):
                if hop_count >= _MAX_HOPS:
                    raise ServiceUnavailableError(
                        f"the request was forwarded {hop_count} times because the sandbox is "
                        "migrating; try again"
                    )
                await self._relay_request(
                    client, request, connection, sandbox_id, hop_count, target
                )
            await port_proxy.discard_body(client)
        except AgentEnvError as error:
            await self._reject_request(
                client, request, target, error, is_safe_to_retry=connection is None
            )
        return True

    async def _reject_request(
        self,
        client: HttpConnection,
        request: h11.Request,
        target: SandboxTarget | None,
        error: AgentEnvError,
        *,
        is_safe_to_retry: bool,
    ) -> None:
        request_headers = dict(request.headers)
        if isinstance(error, ServiceUnavailableError) and not self._has_valid_api_key(
            request_headers
        ):
            # Internal addresses must not be disclosed to an unauthenticated client.
            error = ServiceUnavailableError(error.public_message)
        if target:
            if isinstance(error, NotFoundError):
                error = DisconnectedError(str(error))
            status_code, body = error_responses.make_gateway_error_body(error, target)
        else:
            status_code, body = error_responses.make_control_error_body(error)
        should_retry = is_safe_to_retry and status_code == 503
        response_headers = [("Retry-After", "1") if should_retry else ("Should-Retry", "false")]
        if b"origin" in request_headers:
            response_headers += responses.CORS_HEADERS.items()
        await port_proxy.reject_request(
            client, request, status_code, json.dumps(body), "application/json", response_headers
        )

    def _has_valid_api_key(self, headers: dict[bytes, bytes]) -> bool:
        provided_key = headers.get(b"x-api-key", b"").decode("latin-1")
        return request_parsing.is_matching_secret(self.api_key, provided_key)

    async def _relay_request(
        self,
        client: HttpConnection,
        request: h11.Request,
        connection: PeerConnection,
        sandbox_id: str | None,
        hop_count: int,
        target: SandboxTarget | None,
    ) -> None:
        def rewrite_response_headers(headers: port_proxy.Headers) -> port_proxy.Headers:
            """Cache the sandbox's owner, and forward its ID to a peer but not to a client."""
            owner_id = dict(headers).get(OWNER_HEADER, connection.node_id.encode())
            if sandbox_id:
                self.fleet.migrator.cache_owner(sandbox_id, owner_id.decode("latin-1"))
            rewritten_headers = [(name, value) for name, value in headers if name != OWNER_HEADER]
            if hop_count > 0:
                rewritten_headers.append((OWNER_HEADER, owner_id))
            return rewritten_headers

        upstream_headers = [
            *port_proxy.make_upstream_headers(request, HOP_COUNT_HEADER),
            (HOP_COUNT_HEADER, b"%d" % (hop_count + 1)),
        ]
        if isinstance(client.stream, trio.SSLStream) and not (hop_count or target):
            upstream_headers.append((b"X-Forwarded-Proto", b"https"))
        upstream_request = h11.Request(
            method=request.method, target=request.target, headers=upstream_headers
        )
        await port_proxy.relay_request(
            client, connection, upstream_request, rewrite_response_headers
        )

    async def _resolve_destination(
        self,
        request: h11.Request,
        headers: dict[bytes, bytes],
        target: SandboxTarget | None,
        hop_count: int,
    ) -> tuple[str | None, PeerConnection | None]:
        """Return the request's sandbox ID, if any, and a connection to the node that handles it.

        The connection is None if this node handles the request.
        """
        path, _, query = request.target.decode("latin-1").partition("?")
        sandbox_id = None
        will_resume = False
        if target:
            sandbox_id = target.sandbox_id
        elif path == "/files" and not hop_count:
            sandbox_id = await self._find_signing_sandbox_id(request.method.decode(), query)
        elif path.startswith("/uploads/"):
            return None, await self._connect_to_node(dict(parse_qsl(query)).get("node"))
        elif not self._has_valid_api_key(headers):
            return None, None
        elif match := _SANDBOX_PATH_PATTERN.match(path):
            # Older clients append "-" and the client ID to the sandbox ID.
            sandbox_id = unquote(match["sandbox_id"]).partition("-")[0]
            will_resume = bool(match["resume_suffix"])
        elif match := _DRAIN_PATH_PATTERN.fullmatch(path):
            return None, await self._connect_to_node(match["node_id"])
        elif (match := _BUILD_PATH_PATTERN.match(path)) and not hop_count:
            build_id = match["build_id"]
            if not build_id and (reference := dict(parse_qsl(query)).get("template")):
                template_name = TemplateReference.parse(reference).name
                node_ids = await self.fleet.rank_build_nodes(template_name)
                return None, await self._connect_to_node(next(iter(node_ids), None))
            return None, await self._connect_to_build_node(unquote(match["reference"]), build_id)
        if not sandbox_id:
            return None, None
        try:
            return sandbox_id, await self.fleet.migrator.connect_to_owner(
                sandbox_id, use_cached_owner=not hop_count, will_resume=will_resume
            )
        except NotFoundError:
            # A stored response outlives its sandbox and its node, so this node can replay it.
            idempotency_key = None if target else headers.get(_IDEMPOTENCY_KEY_HEADER)
            if idempotency_key and await idempotency.find_replicated_response(
                self.fleet, idempotency_key.decode("latin-1")
            ):
                return sandbox_id, None
            raise

    async def _find_signing_sandbox_id(self, method: str, query: str) -> str | None:
        """Return the ID of the sandbox whose token signed a file URL, or None if there is none.

        A signed URL contains no sandbox ID, so this queries all peers if no local sandbox matches.
        """
        query_parameters = dict(parse_qsl(query))
        if "signature" not in query_parameters:
            return None
        if sandbox := signed_urls.find_signing_sandbox(
            self.fleet.sandbox_manager, method, query_parameters
        ):
            return sandbox.record.id
        body = json.dumps([method, query_parameters]).encode()
        matching_ids = list[str]()
        peer_errors = list[AgentEnvError]()

        async def query_peer(node_id: str, search_scope: trio.CancelScope) -> None:
            try:
                response = await self.fleet.peer_client.send_request(
                    node_id,
                    "POST /fleet/signer",
                    body,
                    timeout_seconds=_SIGNER_SEARCH_TIMEOUT_SECONDS,
                )
                if sandbox_id := response.parse_json():
                    matching_ids.append(sandbox_id)
                    search_scope.cancel()
            except ServiceUnavailableError as error:
                peer_errors.append(error)

        async with self._signer_search_semaphore, open_task_group() as nursery:
            for node_id in self.fleet.membership.peer_ids:
                nursery.start_soon(query_peer, node_id, nursery.cancel_scope)
        if matching_ids:
            return matching_ids[0]
        if peer_errors:
            raise peer_errors[0]
        return None

    async def _connect_to_node(self, node_id: str | None) -> PeerConnection | None:
        """Return a connection to `node_id`, or None if it is this node or is not a member."""
        membership = self.fleet.membership
        if not (node_id and node_id.isalnum()) or node_id == membership.node_id:
            return None
        is_member = node_id in membership.live_reports or await membership.get_member(node_id)
        return await self.fleet.peer_client.acquire_connection(node_id) if is_member else None

    async def _connect_to_build_node(
        self, reference: str, build_id: str | None
    ) -> PeerConnection | None:
        """Return a connection to the peer that has the build, or None to handle it locally.

        A request for an upload URL has no `build_id`. It uses the template's latest unfinished
        build, because all builds of a template run on one node.
        """
        template_name = TemplateReference.parse(reference).name
        template = await self.fleet.template_repository.get_template(template_name)
        for build in reversed(template.builds if template else ()):
            is_unfinished = build.status is BuildStatus.WAITING
            if build.id == build_id or (is_unfinished and not build_id):
                try:
                    return await self._connect_to_node(build.node_id)
                except PeerConnectError:
                    # Any node can report a finished build's status, though without its log.
                    if is_unfinished:
                        raise
        return None
