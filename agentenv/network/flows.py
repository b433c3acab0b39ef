"""A guest's outbound TCP, UDP and ping flows, each relayed through a socket on the host."""

import math
import secrets
import socket
from contextlib import ExitStack, suppress

import trio
from attrs import define, field

from agentenv.addresses import GATEWAY_ADDRESS
from agentenv.concurrency import open_background_group
from agentenv.network import dns_proxy, hostname_detection, packets
from agentenv.network.namespace import MAX_PACKET_BYTES, NetworkNamespace
from agentenv.network.nftables import MAX_PACKETS_PER_SECOND
from agentenv.network.packets import FlowKey
from agentenv.network.policy import DENY_ALL_POLICY, EgressPolicy, HostEgressFilter
from agentenv.network.rate_limiter import RateLimiter
from agentenv.network.relay import relay_sockets, set_reset_on_close

TrioSocket = trio.socket.SocketType

IDLE_TIMEOUT_SECONDS = 60
_DNS_IDLE_TIMEOUT_SECONDS = 10  # It is shorter because each lookup opens a new flow.
_HANDSHAKE_TIMEOUT_SECONDS = 120
_MAX_QUEUED_DATAGRAMS = 64
MAX_QUEUED_BYTES = 4 << 20
MAX_DNS_QUERIES_PER_SECOND = 500


@define
class FlowContext:
    """The policy, limits and namespace that all flows of one guest share."""

    namespace: NetworkNamespace
    egress_filter: HostEgressFilter
    policy: EgressPolicy = DENY_ALL_POLICY
    queued_bytes: int = 0
    dns_rate_limiter: RateLimiter = field(factory=RateLimiter)
    inbound_rate_limiter: RateLimiter = field(factory=RateLimiter)


class Flow:
    """The base class of flows. `relay_flow` runs inside `exit_stack` and `cancel_scope`."""

    max_descriptors = 1
    """The number of file descriptors that the flow can have open at once."""

    def __init__(self, context: FlowContext, flow_key: FlowKey) -> None:
        self.cancel_scope = trio.CancelScope()
        self.exit_stack = ExitStack()
        self._context = context
        self._flow_key = flow_key
        self._destination_address = flow_key.remote_address
        """The upstream address. For a flow that is allowed by hostname, the node resolves it."""
        self._is_gateway_dns = (
            flow_key.remote_address == GATEWAY_ADDRESS
            and flow_key.remote_port == dns_proxy.DNS_PORT
        )

    @property
    def is_allowed(self) -> bool:
        """Whether the guest's current policy allows the flow."""
        return self._is_gateway_dns or self._context.policy.is_address_allowed(
            self._destination_address
        )

    def handle_packet(self, data: bytes) -> None:
        """Process a packet from the guest. `data` is the result of `packets.parse_packet`."""
        raise NotImplementedError

    async def relay_flow(self) -> None:
        """Relay data between the guest and the destination until the flow ends."""
        raise NotImplementedError

    async def _resolve_dns_query(self, query: bytes) -> bytes:
        await self._context.dns_rate_limiter.acquire(1 / MAX_DNS_QUERIES_PER_SECOND)
        over_udp = self._flow_key.protocol == socket.IPPROTO_UDP
        return await dns_proxy.resolve_query(
            query, self._context.policy.can_resolve, over_udp=over_udp
        )

    async def _connect_upstream(
        self, addresses: list[str], socket_type: socket.SocketKind
    ) -> TrioSocket:
        """Connect to the first of `addresses` that the host's filter allows and that accepts."""
        for address in addresses:
            with suppress(OSError), ExitStack() as close_on_failure:
                if self._context.egress_filter.is_address_allowed(address):
                    upstream_socket = close_on_failure.enter_context(
                        trio.socket.socket(socket.AF_INET, socket_type, self._flow_key.protocol)
                    )
                    await upstream_socket.connect((address, self._flow_key.remote_port))
                    self.exit_stack.enter_context(close_on_failure.pop_all())
                    self._destination_address = address
                    if not self.is_allowed:  # The policy changed during `connect`.
                        break
                    return upstream_socket
        raise ConnectionRefusedError


class TcpFlow(Flow):
    """A guest's TCP connection.

    The guest's handshake completes only after the destination has accepted, so a closed port
    appears closed. If the policy needs the hostname, the handshake completes first, so that the
    hostname can be read from the guest's initial bytes.
    """

    max_descriptors = 2
    """The guest's socket, and either the upstream socket or that of a DNS lookup."""

    def __init__(self, context: FlowContext, flow_key: FlowKey) -> None:
        super().__init__(context, flow_key)
        self._syn_header = b""
        self._hostname: str | None = None
        self._is_hostname_pending = flow_key.remote_port in (
            hostname_detection.HTTP_PORT,
            hostname_detection.HTTPS_PORT,
        )
        self._guest_socket: TrioSocket | None = None
        self._guest_connected = trio.Event()

    @property
    def is_allowed(self) -> bool:
        policy = self._context.policy
        if self._hostname is not None:
            return super().is_allowed or policy.is_hostname_allowed(self._hostname)
        return super().is_allowed or (self._is_hostname_pending and bool(policy.allowed_domains))

    def handle_packet(self, data: bytes) -> None:
        self._syn_header = self._syn_header or data
        # A SYN with a new sequence number means that the guest has abandoned this connection and
        # reused its port. The retransmission of that SYN opens a new flow.
        if data[packets.TCP_SEQUENCE_FIELD] != self._syn_header[packets.TCP_SEQUENCE_FIELD]:
            self.cancel_scope.cancel()

    def attach_guest_socket(self, guest_socket: TrioSocket) -> None:
        """Take ownership of `guest_socket`, or close it if the flow already has a socket."""
        if self._guest_socket:
            guest_socket.close()
            return
        self._guest_socket = self.exit_stack.enter_context(guest_socket)
        self._guest_connected.set()

    async def relay_flow(self) -> None:
        self.cancel_scope.relative_deadline = _HANDSHAKE_TIMEOUT_SECONDS
        try:
            if self._is_gateway_dns:
                guest_socket = await self._accept_guest_connection()
                await dns_proxy.serve_tcp_queries(guest_socket, self._resolve_dns_query)
                set_reset_on_close(guest_socket, reset=False)
            elif self.is_allowed:
                await self._connect_and_relay_flow()
        finally:
            if not self._guest_socket:
                with trio.CancelScope(shield=True):
                    await self._context.namespace.send_packet(
                        packets.build_reset_packet(self._flow_key, self._syn_header)
                    )

    async def _connect_and_relay_flow(self) -> None:
        if self._context.policy.is_address_allowed(self._flow_key.remote_address):
            self._is_hostname_pending = False
            addresses = [self._flow_key.remote_address]
            initial_bytes = b""
        else:
            self._hostname, initial_bytes = await hostname_detection.detect_hostname(
                await self._accept_guest_connection(), self._flow_key.remote_port
            )
            if not self._context.policy.is_hostname_allowed(self._hostname):
                return
            # Ignore `remote_address`, or an allowed hostname would give access to any address.
            addresses = await dns_proxy.resolve_ipv4_addresses(self._hostname)
        upstream_socket = await self._connect_upstream(addresses, socket.SOCK_STREAM)
        set_reset_on_close(upstream_socket)
        # The guest's keepalive probes terminate in its namespace, so the node sends its own.
        upstream_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        upstream_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, IDLE_TIMEOUT_SECONDS)
        await trio.SocketStream(upstream_socket).send_all(initial_bytes)
        guest_socket = self._guest_socket or await self._accept_guest_connection()
        self.cancel_scope.deadline = math.inf
        await relay_sockets(guest_socket, upstream_socket)

    async def _accept_guest_connection(self) -> TrioSocket:
        """Reinject the guest's SYN, and wait until the gateway attaches the accepted socket."""
        await self._context.namespace.send_packet(
            packets.build_syn_packet(self._flow_key, self._syn_header)
        )
        await self._guest_connected.wait()
        assert self._guest_socket
        return self._guest_socket


class DatagramFlow(Flow):
    """A guest's UDP or ICMP echo flow, which ends after an idle timeout."""

    def __init__(self, context: FlowContext, flow_key: FlowKey) -> None:
        super().__init__(context, flow_key)
        self._send_channel, self._receive_channel = trio.open_memory_channel[bytes](
            _MAX_QUEUED_DATAGRAMS
        )
        self._is_ping = flow_key.protocol == socket.IPPROTO_ICMP
        # The guest's identifier is replaced, because forked sandboxes would use the same one.
        self._echo_identifier = secrets.randbits(16)
        self._queued_bytes = 0
        self.exit_stack.callback(lambda: self._adjust_queued_bytes(-self._queued_bytes))

    def handle_packet(self, data: bytes) -> None:
        """Queue `data`, or drop it if this flow's queue or the guest's total is at its limit."""
        if self._is_gateway_dns:
            data = data[: dns_proxy.MAX_QUERY_BYTES]
        if self._context.queued_bytes + len(data) <= MAX_QUEUED_BYTES:
            with suppress(trio.WouldBlock):
                self._send_channel.send_nowait(data)
                self._adjust_queued_bytes(len(data))

    def _adjust_queued_bytes(self, delta_bytes: int) -> None:
        self._queued_bytes += delta_bytes
        self._context.queued_bytes += delta_bytes

    async def relay_flow(self) -> None:
        if self._is_gateway_dns:
            await self._resolve_queued_queries()
        elif self.is_allowed:
            socket_type = socket.SOCK_RAW if self._is_ping else socket.SOCK_DGRAM
            upstream_socket = await self._connect_upstream(
                [self._flow_key.remote_address], socket_type
            )
            async with open_background_group() as nursery:
                nursery.start_soon(self._forward_replies, upstream_socket)
                await self._forward_requests(upstream_socket)

    async def _resolve_queued_queries(self) -> None:
        with suppress(trio.WouldBlock):
            while True:
                query = self._receive_channel.receive_nowait()
                await self._send_to_guest(await self._resolve_dns_query(query))
                self._adjust_queued_bytes(-len(query))

    async def _forward_requests(self, upstream_socket: TrioSocket) -> None:
        async for data in self._receive_channel:
            self._reset_idle_timeout()
            with suppress(OSError):
                await upstream_socket.send(
                    packets.replace_echo_identifier(data, self._echo_identifier)
                    if self._is_ping
                    else data
                )
            self._adjust_queued_bytes(-len(data))

    async def _forward_replies(self, upstream_socket: TrioSocket) -> None:
        """Forward replies at up to `MAX_PACKETS_PER_SECOND`. The kernel drops the excess."""
        while True:
            data: bytes | None = await upstream_socket.recv(MAX_PACKET_BYTES)
            fragment_count = 1 + len(data or b"") // packets.FRAGMENT_PAYLOAD_BYTES
            if data and self._is_ping:
                data = packets.parse_echo_reply(data, self._echo_identifier)
            if data is not None:
                self._reset_idle_timeout()
                await self._send_to_guest(data)
            cost_seconds = fragment_count / MAX_PACKETS_PER_SECOND
            await self._context.inbound_rate_limiter.acquire(cost_seconds)

    async def _send_to_guest(self, data: bytes) -> None:
        await self._context.namespace.send_packet(packets.build_reply_packet(self._flow_key, data))

    def _reset_idle_timeout(self) -> None:
        is_dns = self._flow_key.remote_port == dns_proxy.DNS_PORT
        self.cancel_scope.relative_deadline = (
            _DNS_IDLE_TIMEOUT_SECONDS if is_dns else IDLE_TIMEOUT_SECONDS
        )
