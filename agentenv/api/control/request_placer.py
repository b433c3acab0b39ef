"""Placement of create and build requests on the nodes of a fleet."""

import json
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice

from attrs import frozen
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv.api.control.idempotency import IDEMPOTENCY_KEY_HEADER
from agentenv.api.http.quart_adapter import request
from agentenv.errors import CapacityError, ErrorCode
from agentenv.fleet.cluster.peer_client import PeerConnectError
from agentenv.fleet.cluster.placement import MAX_PLACEMENT_ATTEMPTS, compute_affinity_key
from agentenv.fleet.service import FleetService
from agentenv.templates.models import TemplateBuild

LocalHandler = Callable[[], Awaitable[Response]]
"""A function that handles the current request on this node."""

_FORWARDED_REQUEST_TIMEOUT_SECONDS = 3600
_RETRY_HEADER_NAMES = ("retry-after", "should-retry")


@frozen
class RequestPlacer:
    """Runs the current request on the highest-ranked node that has capacity for it."""

    fleet: FleetService

    async def place_sandboxes(
        self,
        request_json: object,
        sandbox_count: int,
        build_or_image: TemplateBuild | str | None,
        local_handler: LocalHandler,
    ) -> Response:
        """Create `sandbox_count` sandboxes on a node that is ranked for `build_or_image`.

        If `build_or_image` is None or a peer sent the request, only this node is tried.
        """
        membership = self.fleet.membership

        async def create_locally() -> Response:
            if isinstance(build_or_image, str):
                membership.record_affinity(compute_affinity_key(build_or_image))
            return await local_handler()

        node_ids: Iterable[str] = [membership.node_id]
        if build_or_image and not request.is_from_peer:
            node_ids = membership.node_selector.rank_nodes_for_build_or_image(
                build_or_image, sandbox_count
            )
        return await self._dispatch_with_failover(
            node_ids,
            request_json,
            create_locally,
            resource_name="sandboxes",
            sandbox_count=sandbox_count,
        )

    async def place_build(
        self, request_json: object, template_name: str, local_handler: LocalHandler
    ) -> Response:
        """Create a build on a node that is ranked for `template_name`.

        If a peer sent the request, only this node is tried.
        """
        if request.is_from_peer:
            node_ids = [self.fleet.membership.node_id]
        else:
            node_ids = await self.fleet.rank_build_nodes(template_name)
        return await self._dispatch_with_failover(
            node_ids, request_json, local_handler, resource_name="template builds", sandbox_count=0
        )

    async def _dispatch_with_failover(
        self,
        node_ids: Iterable[str],
        request_json: object,
        local_handler: LocalHandler,
        *,
        resource_name: str,
        sandbox_count: int,
    ) -> Response:
        """Try `node_ids` in order, and skip each node that is at capacity or unreachable.

        If no node accepts the request, return or raise the last rejection.
        """
        membership = self.fleet.membership
        body = json.dumps(request_json, ensure_ascii=False).encode()
        last_rejection: Response | Exception = CapacityError(
            f"the fleet has the maximum number of concurrent {resource_name}: "
            "no compatible node has capacity",
            error_code=ErrorCode.SANDBOX_LIMIT_REACHED if sandbox_count else None,
        )
        for node_id in islice(node_ids, MAX_PLACEMENT_ATTEMPTS):
            membership.node_selector.record_placement(node_id, sandbox_count)
            try:
                if node_id != membership.node_id:
                    response = await self._forward_request(node_id, body)
                    if response.status_code != 429:
                        return response
                    last_rejection = response
                elif not membership.is_draining:
                    with self.fleet.sandbox_manager.pending_creations.track_activity():
                        return await local_handler()
            except (CapacityError, PeerConnectError) as error:
                last_rejection = error
        if isinstance(last_rejection, Exception):
            raise last_rejection
        return last_rejection

    async def _forward_request(self, node_id: str, body: bytes) -> Response:
        idempotency_key = request.headers.get(IDEMPOTENCY_KEY_HEADER)
        headers = [] if idempotency_key is None else [(IDEMPOTENCY_KEY_HEADER, idempotency_key)]
        response = await self.fleet.peer_client.send_request(
            node_id,
            f"POST {request.path}",
            body,
            headers,
            timeout_seconds=_FORWARDED_REQUEST_TIMEOUT_SECONDS,
        )
        retry_headers = {
            name: value for name, value in response.headers.items() if name in _RETRY_HEADER_NAMES
        }
        return TrioResponse(
            response.body, response.status_code, retry_headers, content_type="application/json"
        )
