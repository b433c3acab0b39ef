"""Fleet membership: this node's lease and report, and its cache of the other nodes' reports."""

import logging
import os
import random
import socket
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import trio
from attrs import evolve

from agentenv.errors import (
    AgentEnvError,
    DataLostError,
    HostError,
    NotFoundError,
    ServiceUnavailableError,
)
from agentenv.fleet.cluster import placement
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.etcd_schema import EtcdKey, FleetMember, NodeReport, NodeStatus
from agentenv.fleet.cluster.peer_client import PeerClient
from agentenv.sandbox.admission import AdmissionController
from agentenv.storage.formats.manifest import HardwareProfile

log = logging.getLogger(__name__)

_RESTART_LEASE_SECONDS = 120
_PROBE_INTERVAL_SECONDS = 1


class NodeIdentity(NamedTuple):
    """A node's ID, and the URL at which its peers connect to it."""

    node_id: str
    url: str


class Membership:
    """Maintains this node's lease and report in etcd, and tracks which other nodes are live."""

    def __init__(
        self,
        identity: NodeIdentity,
        etcd: EtcdClient,
        peer_client: PeerClient,
        admission: AdmissionController,
        hardware: HardwareProfile,
        lease_seconds: int,
    ) -> None:
        self.node_id = identity.node_id
        self.node_selector = placement.NodeSelector(random.Random())
        self.is_draining = False
        self.expired_node_ids: set[str] = set()
        """The nodes whose leases have expired, but that may only be disconnected from etcd."""
        self.has_loaded_reports = False
        self.join_count = 0
        """The number of leases acquired. Between leases, peers may adopt this node's sandboxes."""
        self._local_member = FleetMember(socket.gethostname(), identity.url)
        self._member_key = f"{EtcdKey.MEMBER}{self.node_id}"
        self._report_key = f"{EtcdKey.REPORT}{self.node_id}"
        self._etcd = etcd
        self._peer_client = peer_client
        self._admission = admission
        self._hardware = hardware
        self._lease_seconds = lease_seconds
        self._lease_id: str | None = None
        self._published_report: NodeReport | None = None
        self._report_lock = trio.Lock()
        self._affinity_keys = deque[str](maxlen=placement.MAX_AFFINITY_KEYS)
        self._apply_reports({})

    @property
    def live_reports(self) -> dict[str, NodeReport]:
        """The last known reports by node ID. They are retained while etcd is unavailable."""
        return self.node_selector.reports

    @property
    def peer_ids(self) -> set[str]:
        """The IDs of all other nodes that may be responding to requests."""
        return (self.live_reports.keys() - {self.node_id}) | self.expired_node_ids

    @property
    def status(self) -> NodeStatus:
        """This node's current status."""
        if self.is_draining:
            return NodeStatus.DRAINING
        return NodeStatus.FULL if self._admission.find_rejection_reason() else NodeStatus.READY

    async def set_draining(self, is_draining: bool) -> None:
        """Change this node's status, publish it immediately, and refresh `live_reports`."""
        self.is_draining = is_draining
        await self.publish_report()
        await self.refresh_reports()

    def _build_report(self) -> NodeReport:
        cpu_capacity = len(os.sched_getaffinity(0)) * placement.FULL_LOAD_SANDBOXES_PER_CPU
        return NodeReport(
            url=self._local_member.url,
            status=self.status,
            hardware=self._hardware,
            running_count=self._admission.running_count,
            max_running_count=min(self._admission.estimate_capacity(), cpu_capacity),
            affinity_keys=tuple(sorted(self._affinity_keys)),
        )

    def record_affinity(self, affinity_key: str) -> None:
        """Record a use of the build or image with `affinity_key`, for this node's next report."""
        with suppress(ValueError):
            self._affinity_keys.remove(affinity_key)
        self._affinity_keys.append(affinity_key)

    def _apply_reports(self, reports: dict[str, NodeReport]) -> None:
        self._peer_client.update_urls({node_id: report.url for node_id, report in reports.items()})
        self.expired_node_ids = (
            (self.expired_node_ids | self.live_reports.keys()) - reports.keys() - {self.node_id}
        )
        self.node_selector.update_reports(reports | {self.node_id: self._build_report()})

    async def refresh_reports(self) -> None:
        """Read all nodes' reports from etcd into `live_reports`."""
        items = await self._etcd.scan_prefix(EtcdKey.REPORT, NodeReport)
        self._apply_reports({item.key.removeprefix(EtcdKey.REPORT): item.value for item in items})
        self.has_loaded_reports = True

    async def list_members(self) -> dict[str, FleetMember]:
        """Return all registered nodes by ID, and pass their URLs to the peer client."""
        items = await self._etcd.scan_prefix(EtcdKey.MEMBER, FleetMember)
        members = {item.key.removeprefix(EtcdKey.MEMBER): item.value for item in items}
        self._peer_client.update_urls({node_id: member.url for node_id, member in members.items()})
        return members

    async def get_member(self, node_id: str) -> FleetMember | None:
        """Return the registered node, or None, and pass its URL to the peer client.

        Call this before connecting to a node that is not in `live_reports`.
        """
        item = await self._etcd.get_item(f"{EtcdKey.MEMBER}{node_id}", FleetMember)
        if not item:
            return None
        self._peer_client.update_urls({node_id: item.value.url})
        return item.value

    async def diagnose_unreachable_node(
        self, node_id: str, connect_error: ServiceUnavailableError, resource_description: str
    ) -> AgentEnvError:
        """Return the error for a resource that exists only on the unreachable node `node_id`.

        Returns:
            `ServiceUnavailableError` while the node has a lease, `NotFoundError` if it was removed
            or has stopped empty, and `DataLostError` otherwise.
        """
        if report := await self._etcd.get_item(f"{EtcdKey.REPORT}{node_id}", NodeReport):
            prefix = f"{resource_description} is unavailable"
            if report.value.status is NodeStatus.RESTARTING:
                return ServiceUnavailableError(f"{prefix}: node {node_id} is restarting; try again")
            return ServiceUnavailableError(
                f"{prefix}: {connect_error}",
                public_message=f"{prefix}: {connect_error.public_message}",
            )
        member = await self.get_member(node_id)
        if not member or member.is_stopped_empty:
            return NotFoundError(f"{resource_description} not found")
        # Clients without the API key receive this message, so it omits `member.hostname`.
        return DataLostError(
            f"{resource_description} is lost: its node {node_id} is down, and had not published it"
        )

    async def join_fleet(self) -> None:
        """Acquire a new lease, publish this node's report, and read the other nodes' reports.

        Raises:
            HostError: This node's ID is live at another URL, or has been removed from the fleet.
        """
        report = await self._etcd.get_item(self._report_key, NodeReport)
        if (
            report
            and report.value.url != self._local_member.url
            and report.value.status is not NodeStatus.RESTARTING
        ):
            raise HostError(
                f"node {self.node_id} is already live at {report.value.url}; a state directory "
                "that has joined a fleet must not be copied, and after an address change the "
                "previous lease must expire first"
            )
        if not await self._etcd.commit_changes(
            {self._member_key: self._local_member}, required_keys=[self._member_key]
        ):
            raise HostError(
                f"node {self.node_id} is not a member of the fleet in fleet.etcd; "
                "use a new state directory"
            )
        self._lease_id = await self._etcd.grant_lease(self._lease_seconds)
        self._published_report = None
        self.join_count += 1
        await self.publish_report()
        await self.refresh_reports()
        log.info("joined the fleet as node %s, one of %d", self.node_id, len(self.live_reports))

    async def publish_report(self) -> None:
        """Write this node's report to etcd, if the node has a lease and the report has changed."""
        async with self._report_lock:
            if not self._lease_id:
                return
            report = self._build_report()
            if report != self._published_report:
                await self._etcd.commit_changes({self._report_key: report}, lease_id=self._lease_id)
                self._published_report = report

    async def run_lease_loop(self) -> None:
        """Renew the lease four times per TTL, and rejoin the fleet whenever it has expired."""
        logged_message = ""
        while True:
            try:
                if not (self._lease_id and await self._etcd.renew_lease(self._lease_id)):
                    self._lease_id = None
                    await self.join_fleet()
                logged_message = ""
            except Exception as error:  # No exception here may terminate the node.
                if str(error) != logged_message:
                    logged_message = str(error)
                    log.warning("failed to renew the lease or rejoin the fleet: %s", error)
            await trio.sleep(self._lease_seconds / 4)

    async def run_report_loop(self) -> None:
        """Periodically publish this node's report and refresh `live_reports`."""
        while True:
            await trio.sleep(placement.get_report_interval_seconds(len(self.live_reports)))
            try:
                await self.publish_report()
                await self.refresh_reports()
            except Exception as error:
                if not isinstance(error, ServiceUnavailableError):
                    log.warning("failed to publish or refresh node reports: %s", error)
                self._apply_reports(self.live_reports)  # This still updates the local report.
            self.node_selector.reset_placement_counts()

    async def run_probe_loop(self) -> None:
        """Periodically probe peers that have no lease or are slow, to abort dead connections."""
        while True:
            await trio.sleep(_PROBE_INTERVAL_SECONDS)
            suspected_node_ids = self.expired_node_ids | (
                self._peer_client.connected_node_ids - self.live_reports.keys()
            )
            async with trio.open_nursery() as nursery:
                for node_id in suspected_node_ids:
                    nursery.start_soon(self._probe_node, node_id)
                for node_id in self._peer_client.slow_node_ids - suspected_node_ids:
                    nursery.start_soon(self._peer_client.probe_host, node_id)

    async def _probe_node(self, node_id: str) -> None:
        if not await self._peer_client.probe_node(node_id):
            self.expired_node_ids.discard(node_id)

    async def leave_fleet(self, *, is_empty: bool) -> None:
        """Record in etcd that this node is stopping.

        Unless `is_empty`, the node is reported as restarting for `_RESTART_LEASE_SECONDS`.
        """
        if is_empty:
            stopped_member = evolve(self._local_member, is_stopped_empty=True)
            await self._etcd.commit_changes(
                {self._report_key: None, self._member_key: stopped_member},
                required_keys=[self._member_key],
            )
        else:
            report = evolve(self._build_report(), status=NodeStatus.RESTARTING)
            lease_id = await self._etcd.grant_lease(_RESTART_LEASE_SECONDS)
            await self._etcd.commit_changes(
                {self._report_key: report}, required_keys=[self._member_key], lease_id=lease_id
            )

    async def remove_member(self, node_id: str) -> bool:
        """Delete a node's registration and its pins. Return False if it still has a lease."""
        deletions = dict.fromkeys([f"{EtcdKey.MEMBER}{node_id}", f"{EtcdKey.PIN}{node_id}/"])
        return bool(await self._etcd.commit_changes(deletions, {f"{EtcdKey.REPORT}{node_id}": 0}))

    async def mark_sandboxes_adopted(self, node_id: str) -> None:
        """Set the node's `are_sandboxes_adopted` flag, unless the node has rejoined."""
        if item := await self._etcd.get_item(f"{EtcdKey.MEMBER}{node_id}", FleetMember):
            await self._etcd.commit_changes(
                {item.key: evolve(item.value, are_sandboxes_adopted=True)},
                {item.key: item.revision, f"{EtcdKey.REPORT}{node_id}": 0},
            )
