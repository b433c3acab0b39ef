"""The routes of a fleet: publishing and draining for clients, and `/fleet/` for peers only."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from attrs import frozen
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv import validation
from agentenv.api.control import fork_trees, idempotency, request_models
from agentenv.api.http import quart_adapter, request_parsing, signed_urls
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import CapacityError, ForbiddenError, InvalidArgumentError, NotFoundError
from agentenv.fleet.cluster.etcd_schema import NodeStatus
from agentenv.fleet.service import FleetService
from agentenv.fleet.store.download import MAX_BLOCKS_PER_REQUEST
from agentenv.fleet.store.formats import BLOCK_ALIGNMENT_BYTES
from agentenv.sandbox.manager import SandboxManager
from agentenv.templates.build_queue import BuildQueue
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import BASE_TEMPLATE_ID

_FleetRouteHandler = Callable[..., Awaitable[Response]]

_MAX_SPAN_BYTES = 2 * BLOCK_ALIGNMENT_BYTES


@frozen
class FleetRoutes:
    """Handles the fleet's routes. On a standalone node, `fleet` is None and they return 400."""

    fleet: FleetService | None
    sandbox_manager: SandboxManager
    catalog: TemplateCatalog
    build_queue: BuildQueue

    def register_routes(self, app: quart_adapter.StreamingApp) -> None:
        """Add the fleet's routes to `app`."""
        handlers_by_route: dict[str, _FleetRouteHandler] = {
            "POST /sandboxes/<sandbox_id>/publish": self._publish_sandbox,
            "POST /templates/<reference>/publish": self._publish_template,
            "POST /nodes/<node_id>/drain": self._drain_node,
            "DELETE /nodes/<node_id>/drain": self._cancel_drain,
            "DELETE /nodes/<node_id>": self._remove_node,
            "GET /fleet/layers/<layer_name>": self._read_layer,
            "PUT /fleet/sandboxes/<sandbox_id>": self._adopt_sandbox,
            "POST /fleet/builds/<build_id>": self._publish_build,
            "DELETE /fleet/templates/<template_id>/builds": self._cancel_builds,
            "GET /fleet/receipts/<path:idempotency_key>": self._get_idempotency_result,
            "POST /fleet/signer": self._find_signing_sandbox,
            "GET /fleet/trees/<root_id>": self._list_tree,
            "DELETE /fleet/trees/<root_id>": self._kill_tree,
        }
        for route, handler in handlers_by_route.items():
            app.add_route(route, partial(self._dispatch_authorized_request, handler))

    async def _dispatch_authorized_request(
        self, handler: _FleetRouteHandler, **path_parameters: str
    ) -> Response:
        if not self.fleet:
            raise InvalidArgumentError(
                "this node is standalone; a fleet needs store.url and fleet.etcd"
            )
        if request.path.startswith("/fleet/") and not request.is_from_peer:
            raise ForbiddenError("only the fleet's nodes may call this route")
        return await handler(self.fleet, **path_parameters)

    async def _publish_sandbox(self, fleet: FleetService, sandbox_id: str) -> Response:
        await fleet.ownership.wait_until_published(self.sandbox_manager.require_sandbox(sandbox_id))
        return make_json_response(204)

    async def _publish_template(self, fleet: FleetService, reference: str) -> Response:
        template, build = await self.catalog.resolve_build(reference)
        if template.id == BASE_TEMPLATE_ID:
            raise InvalidArgumentError(
                "the base template cannot be published, because each node builds its own"
            )
        await fleet.template_repository.wait_until_published(template, build)
        return make_json_response(204)

    async def _drain_node(self, fleet: FleetService, node_id: str) -> Response:
        _require_local_node(fleet, node_id)
        failure_reasons_by_id = await fleet.drain_node(self.build_queue)
        failures = [
            {"id": item_id, "reason": reason} for item_id, reason in failure_reasons_by_id.items()
        ]
        return make_json_response(200, {"nodeID": fleet.membership.node_id, "left": failures})

    async def _cancel_drain(self, fleet: FleetService, node_id: str) -> Response:
        _require_local_node(fleet, node_id)
        await fleet.set_draining(is_draining=False)
        return make_json_response(204)

    async def _remove_node(self, fleet: FleetService, node_id: str) -> Response:
        if not (node_id.isalnum() and await fleet.membership.get_member(node_id)):
            raise NotFoundError(f"node '{node_id}' not found")
        await fleet.maintenance.remove_node(node_id)
        return make_json_response(204)

    async def _read_layer(self, fleet: FleetService, layer_name: str) -> Response:
        matches = re.findall(r"([0-9]{1,18})-([0-9]{1,18})", request.args.get("spans", ""))
        spans = [(int(start), int(end)) for start, end in matches]
        if not (
            0 < len(spans) <= MAX_BLOCKS_PER_REQUEST
            and all(0 < end - start <= _MAX_SPAN_BYTES for start, end in spans)
        ):
            raise InvalidArgumentError(
                f"spans must have 1 to {MAX_BLOCKS_PER_REQUEST} START-END ranges, "
                f"each of 1 to {_MAX_SPAN_BYTES} bytes"
            )
        data = await fleet.replicator.read_spans_for_peer(layer_name, spans)
        if data is None:
            return make_json_response(404)
        return TrioResponse(data, content_type="application/octet-stream")

    async def _adopt_sandbox(self, fleet: FleetService, sandbox_id: str) -> Response:
        will_resume = request_parsing.get_query_number("run", 0)
        status = fleet.membership.status
        if status is NodeStatus.DRAINING or (will_resume and status is not NodeStatus.READY):
            raise CapacityError(f"node {fleet.membership.node_id} is {status}")
        with self.sandbox_manager.pending_creations.track_activity():
            await fleet.adopter.adopt_sandbox(sandbox_id, request.args["owner"])
        return make_json_response(204)

    async def _publish_build(self, fleet: FleetService, build_id: str) -> Response:
        has_build = await fleet.template_repository.publish_local_build(build_id)
        return make_json_response(200, has_build)

    async def _cancel_builds(self, _: FleetService, template_id: str) -> Response:
        self.build_queue.cancel_template_jobs(template_id)
        return make_json_response(204)

    async def _get_idempotency_result(self, _: FleetService, idempotency_key: str) -> Response:
        idempotency_store = self.sandbox_manager.idempotency_store
        await idempotency_store.wait_until_unlocked(idempotency_key)
        if result := idempotency_store.get_result(idempotency_key):
            return make_json_response(200, idempotency.encode_for_peer(result))
        return make_json_response(204)

    async def _find_signing_sandbox(self, _: FleetService) -> Response:
        body = await request_parsing.read_body(request_models.MAX_BODY_BYTES)
        method, query_parameters = validation.parse_json(body)
        sandbox = signed_urls.find_signing_sandbox(self.sandbox_manager, method, query_parameters)
        return make_json_response(200, sandbox and sandbox.record.id)

    async def _list_tree(self, _: FleetService, root_id: str) -> Response:
        sandboxes = self.sandbox_manager.list_fork_tree(root_id)
        views = [fork_trees.serialize_with_ancestors(sandbox) for sandbox in sandboxes]
        return make_json_response(200, views)

    async def _kill_tree(self, _: FleetService, root_id: str) -> Response:
        return make_json_response(200, await self.sandbox_manager.kill_fork_tree(root_id))


def _require_local_node(fleet: FleetService, node_id: str) -> None:
    """Raise `NotFoundError` unless `node_id` names this node.

    `RequestForwarder` has already forwarded a request that names another member.
    """
    if node_id not in ("self", fleet.membership.node_id):
        raise NotFoundError(f"node '{node_id}' not found")
