"""The routes for tree search, which extend E2B's API: rollback, and fork tree queries and kills."""

from typing import Annotated, Any

from attrs import frozen
from quart import Response

from agentenv.api.control import request_models, response_models
from agentenv.api.control.peer_queries import PeerQueries
from agentenv.api.http import quart_adapter
from agentenv.api.http.responses import make_json_response
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import Sandbox
from agentenv.templates.catalog import TemplateCatalog
from agentenv.validation import json_key


@frozen
class _RollbackRequest:
    snapshot_id: Annotated[str, json_key("snapshotID")]


@frozen
class ForkTreeRoutes:
    """Handles rollbacks, and requests for a sandbox together with its descendants."""

    sandbox_manager: SandboxManager
    catalog: TemplateCatalog
    peer_queries: PeerQueries

    def register_routes(self, app: quart_adapter.StreamingApp) -> None:
        """Add the rollback and tree routes to `app`."""
        app.add_route("POST /sandboxes/<sandbox_id>/rollback", self._roll_back_sandbox)
        app.add_route("GET /sandboxes/<sandbox_id>/tree", self._list_tree)
        app.add_route("DELETE /sandboxes/<sandbox_id>/tree", self._kill_tree)

    async def _roll_back_sandbox(self, sandbox_id: str) -> Response:
        body = await request_models.read_model(_RollbackRequest)
        sandbox = self.sandbox_manager.require_sandbox(sandbox_id)
        await sandbox.roll_back(await self.catalog.resolve_snapshot(body.snapshot_id))
        return make_json_response(204)

    async def _list_tree(self, sandbox_id: str) -> Response:
        root_id = self.sandbox_manager.require_sandbox(sandbox_id).record.id
        local_sandboxes = self.sandbox_manager.list_fork_tree(root_id)
        views = [serialize_with_ancestors(sandbox) for sandbox in local_sandboxes]
        views += await self.peer_queries.gather_items(f"GET /fleet/trees/{root_id}")
        views_by_depth = sorted(
            normalize_tree_views(views), key=lambda view: len(view["ancestors"])
        )
        return make_json_response(200, views_by_depth)

    async def _kill_tree(self, sandbox_id: str) -> Response:
        root_id = self.sandbox_manager.require_sandbox(sandbox_id).record.id
        local_sandboxes = self.sandbox_manager.list_fork_tree(root_id)
        # The root is killed last, so that the client can retry if a peer fails.
        remote_killed_ids = await self.peer_queries.kill_tree(root_id)
        local_killed_ids = await self.sandbox_manager.kill_fork_tree(root_id)
        if any(sandbox.has_migrated for sandbox in local_sandboxes):
            remote_killed_ids += await self.peer_queries.kill_tree(root_id)
        return make_json_response(200, local_killed_ids + remote_killed_ids)


def serialize_with_ancestors(sandbox: Sandbox) -> response_models.JsonObject:
    """Serialize `sandbox` as a list item, with the IDs of its fork ancestors."""
    return response_models.serialize_list_item(sandbox) | {"ancestors": sandbox.record.ancestor_ids}


def normalize_tree_views(sandbox_views: list[Any]) -> list[Any]:
    """Deduplicate `sandbox_views` by ID, and remove the ancestors that are not among them."""
    views_by_id = {view["sandboxID"]: view for view in sandbox_views}
    pruned_views = []
    for view in views_by_id.values():
        ancestor_ids = [
            ancestor_id for ancestor_id in view["ancestors"] if ancestor_id in views_by_id
        ]
        pruned_views.append(view | {"ancestors": ancestor_ids})
    return pruned_views
