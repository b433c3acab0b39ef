"""Requests that route handlers send to the fleet's other nodes."""

from contextlib import suppress
from typing import Any

from attrs import frozen

from agentenv.api.http.quart_adapter import request
from agentenv.concurrency import open_task_group
from agentenv.errors import ServiceUnavailableError
from agentenv.fleet.cluster.etcd_schema import NodeStatus
from agentenv.fleet.cluster.peer_client import PeerConnectError, PeerResponse
from agentenv.fleet.service import FleetService
from agentenv.sandbox.sandbox import Sandbox
from agentenv.templates.models import BuildStatus, Template

_NODE_QUERY_TIMEOUT_SECONDS = 3
_BROADCAST_TIMEOUT_SECONDS = 20


async def query_all_peers(fleet: FleetService, route: str) -> list[PeerResponse]:
    """Send the request `route` to all peers concurrently, and return their responses.

    Raises:
        ServiceUnavailableError: A live peer did not respond. A client could not distinguish a
            partial result from a complete one.
    """
    membership = fleet.membership
    responses = list[PeerResponse]()

    async def query_peer(node_id: str) -> None:
        is_live = node_id in membership.live_reports
        try:
            async with fleet.peer_client.fan_out_permits:
                response = await fleet.peer_client.send_request(
                    node_id, route, timeout_seconds=_BROADCAST_TIMEOUT_SECONDS
                )
                responses.append(response)
        except PeerConnectError:
            if is_live:
                raise

    has_cached_reports = membership.has_loaded_reports
    try:
        await membership.refresh_reports()
    except ServiceUnavailableError:
        if not has_cached_reports:
            raise
    async with open_task_group() as nursery:
        for node_id in membership.peer_ids:
            nursery.start_soon(query_peer, node_id)
    return responses


@frozen
class PeerQueries:
    """Queries the node's peers. On a standalone node, `fleet` is None and there are no peers."""

    fleet: FleetService | None

    async def gather_items(self, route: str) -> list[Any]:
        """Send the request `route` to all peers, and concatenate the JSON arrays they return."""
        responses = await query_all_peers(self.fleet, route) if self.fleet else []
        return [item for response in responses for item in response.parse_json()]

    async def kill_tree(self, root_id: str) -> list[str]:
        """Kill the peers' sandboxes in the fork tree of `root_id`, and return their IDs."""
        if self.fleet:
            await self.fleet.maintenance.fail_over_down_nodes_now()
        return await self.gather_items(f"DELETE /fleet/trees/{root_id}")

    async def broadcast_request(self) -> list[PeerResponse]:
        """Return all peers' responses to the current GET request, or none if a peer sent it."""
        if not self.fleet or request.is_from_peer:
            return []
        return await query_all_peers(
            self.fleet, f"GET {request.path}?{request.query_string.decode()}"
        )

    async def list_nodes(self, local_node_view: dict[str, object]) -> list[dict[str, object]]:
        """Return a view of each member of the fleet, or only `local_node_view` to a peer.

        The view of a member that does not respond has only the fields that are stored in etcd.
        """
        fleet = self.fleet
        if not fleet:
            return [local_node_view]
        membership = fleet.membership
        local_node_view |= {"id": membership.node_id, "status": membership.status}
        if request.is_from_peer:
            return [local_node_view]
        views_by_node_id: dict[str, dict[str, object]] = {}

        async def update_view_from_peer(node_id: str) -> None:
            with suppress(ServiceUnavailableError):
                async with fleet.peer_client.fan_out_permits:
                    response = await fleet.peer_client.send_request(
                        node_id, "GET /nodes", timeout_seconds=_NODE_QUERY_TIMEOUT_SECONDS
                    )
                views_by_node_id[node_id] |= response.parse_json()[0]

        await membership.refresh_reports()
        async with open_task_group() as nursery:
            for node_id, member in (await membership.list_members()).items():
                report = membership.live_reports.get(node_id)
                if not report:
                    status = "stopped" if member.is_stopped_empty else "down"
                elif report.status is NodeStatus.RESTARTING:
                    status = report.status
                else:
                    status = "unreachable"  # The node's own view replaces this if it responds.
                views_by_node_id[node_id] = {
                    "id": node_id,
                    "name": member.hostname,
                    "url": member.url,
                    "status": status,
                }
                if node_id == membership.node_id:
                    views_by_node_id[node_id] |= local_node_view
                elif report:
                    nursery.start_soon(update_view_from_peer, node_id)
        return list(views_by_node_id.values())

    def get_fleet_fields(self, sandbox: Sandbox) -> dict[str, object]:
        """Return the response fields that `sandbox` has only in a fleet."""
        if not self.fleet:
            return {}
        return {"nodeID": self.fleet.membership.node_id, "published": sandbox.is_published}

    async def cancel_builds(self, template: Template) -> None:
        """Cancel the peers' unfinished builds of the deleted `template`.

        An unavailable peer is skipped: its build continues, and fails when it stores its result.
        """
        if not self.fleet:
            return
        membership = self.fleet.membership
        build_node_ids = {
            build.node_id for build in template.builds if build.status is BuildStatus.WAITING
        }
        for node_id in membership.live_reports.keys() & (build_node_ids - {membership.node_id}):
            with suppress(ServiceUnavailableError):
                await self.fleet.peer_client.send_request(
                    node_id, f"DELETE /fleet/templates/{template.id}/builds"
                )
