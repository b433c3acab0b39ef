"""The user-space gateway for all of a guest's outbound flows and inbound connections.

The host forwards no packets for a guest, and sees only the node's sockets. So its routes, firewall
and container runtime need no changes, and their forwarding rules do not affect guests.
"""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from socket import IPPROTO_TCP

import trio

from agentenv.addresses import GATEWAY_ADDRESS, GUEST_ADDRESS
from agentenv.concurrency import open_background_group
from agentenv.linux import descriptors
from agentenv.network import packets
from agentenv.network.flows import DatagramFlow, Flow, FlowContext, TcpFlow, TrioSocket
from agentenv.network.namespace import NetworkNamespace, open_namespace
from agentenv.network.packets import FlowKey
from agentenv.network.policy import EgressPolicy, HostEgressFilter
from agentenv.network.relay import set_reset_on_close

log = logging.getLogger(__name__)

MAX_FLOWS = 2048
_ACCEPT_RETRY_DELAY_SECONDS = 0.1

TcpConnectionKey = tuple[int, str, int]
"""The guest's port, the remote address and the remote port."""


class Gateway:
    """Dispatches one guest's packets to flows, and enforces its egress policy."""

    def __init__(
        self, namespace: NetworkNamespace, egress_filter: HostEgressFilter, nursery: trio.Nursery
    ) -> None:
        self.namespace = namespace
        self._flow_context = FlowContext(namespace, egress_filter)
        self._nursery = nursery
        self._flows: dict[FlowKey, Flow] = {}
        self._inbound_connections: list[TcpConnectionKey] = []
        self._descriptor_quota = descriptors.FlowDescriptorQuota()
        self._is_accepting = False
        self._has_logged_quota_warning = False
        nursery.start_soon(self._dispatch_packets)

    def apply_policy(self, policy: EgressPolicy) -> None:
        """Replace the egress policy, and close the open flows that `policy` does not allow."""
        self._flow_context.policy = policy
        for flow in self._flows.values():
            if not flow.is_allowed:
                flow.cancel_scope.cancel()

    @property
    def tcp_connections(self) -> tuple[TcpConnectionKey, ...]:
        """The guest's open TCP connections, whose remote endpoints a snapshot cannot include."""
        outbound_connections = (
            (flow_key.guest_port, flow_key.remote_address, flow_key.remote_port)
            for flow_key in self._flows
            if flow_key.protocol == IPPROTO_TCP
        )
        return *outbound_connections, *self._inbound_connections

    async def reset_connections(self, connections: Iterable[TcpConnectionKey]) -> None:
        """Reset the stale `connections` of a guest that was launched from a snapshot.

        The guest acknowledges a probe on each, and the namespace's kernel responds with a reset.
        """
        for connection in connections:
            await self.namespace.send_packet(
                packets.build_probe_packet(FlowKey(IPPROTO_TCP, *connection))
            )

    @asynccontextmanager
    async def connect_to_guest(self, port: int) -> AsyncIterator[TrioSocket]:
        """Yield a TCP socket that is connected to `port` of the guest, or raise `OSError`."""
        with self.namespace.create_socket() as tcp_socket:
            await tcp_socket.connect((GUEST_ADDRESS, port))
            _, local_port = tcp_socket.getsockname()
            connection = port, GATEWAY_ADDRESS, local_port
            self._inbound_connections.append(connection)
            try:
                yield tcp_socket
            finally:
                self._inbound_connections.remove(connection)

    async def _dispatch_packets(self) -> None:
        while True:
            parsed_packet = packets.parse_packet(await self.namespace.receive_packet())
            if not parsed_packet:
                continue
            flow_key, data = parsed_packet
            is_tcp = flow_key.protocol == IPPROTO_TCP
            if is_tcp and not self._is_accepting:
                self._is_accepting = True
                self._nursery.start_soon(self._accept_connections)
            if flow_key not in self._flows and len(self._flows) < MAX_FLOWS:
                self._open_flow(TcpFlow if is_tcp else DatagramFlow, flow_key)
            if flow := self._flows.get(flow_key):
                flow.handle_packet(data)
            elif is_tcp:
                await self.namespace.send_packet(packets.build_reset_packet(flow_key, data))

    def _open_flow(self, flow_type: type[Flow], flow_key: FlowKey) -> None:
        """Start a flow, unless it would exceed the file descriptor quota."""
        if self._descriptor_quota.try_acquire(flow_type.max_descriptors):
            self._flows[flow_key] = flow_type(self._flow_context, flow_key)
            self._nursery.start_soon(self._run_flow, flow_key)
        elif not self._has_logged_quota_warning:
            self._has_logged_quota_warning = True
            log.warning(
                "rejected a new flow of a guest with %d flows; raise the limit of %d open files",
                len(self._flows),
                descriptors.get_nofile_limit(),
            )

    async def _accept_connections(self) -> None:
        while True:
            try:
                guest_socket, (_, guest_port) = await self.namespace.listener.accept()
            except OSError:  # The node has no free file descriptors.
                await trio.sleep(_ACCEPT_RETRY_DELAY_SECONDS)
                continue
            set_reset_on_close(guest_socket)
            # The listener is transparent, so the local address is the guest's destination.
            remote_address, remote_port = guest_socket.getsockname()
            flow = self._flows.get(FlowKey(IPPROTO_TCP, guest_port, remote_address, remote_port))
            if isinstance(flow, TcpFlow):
                flow.attach_guest_socket(guest_socket)
            else:
                guest_socket.close()

    async def _run_flow(self, flow_key: FlowKey) -> None:
        """Run a flow and catch its exceptions, so that invalid data cannot affect other flows."""
        flow = self._flows[flow_key]
        try:
            with flow.exit_stack, flow.cancel_scope:
                await flow.relay_flow()
        except OSError, trio.BrokenResourceError:
            pass
        except Exception:
            log.exception("a guest's connection failed")
        finally:
            del self._flows[flow_key]
            self._descriptor_quota.release(flow.max_descriptors)


@asynccontextmanager
async def open_gateway(egress_filter: HostEgressFilter) -> AsyncIterator[Gateway]:
    """Yield a gateway in a new namespace. It denies all egress until `apply_policy` is called."""
    with (
        descriptors.reserve_vm_descriptors()
    ):  # Every VM has one gateway, from before its spawn to its exit.
        async with open_namespace() as namespace, open_background_group() as nursery:
            yield Gateway(namespace, egress_filter, nursery)
