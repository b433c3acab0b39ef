"""The memory and rate limits of datagram flows, without a VM."""

import socket
import tracemalloc
from types import SimpleNamespace

import dns.message
import pytest
import trio

from agentenv.addresses import GATEWAY_ADDRESS
from agentenv.network.flows import (
    MAX_DNS_QUERIES_PER_SECOND,
    MAX_QUEUED_BYTES,
    DatagramFlow,
    FlowContext,
)
from agentenv.network.packets import FlowKey


def create_udp_flow(context, guest_port, remote_port):
    flow_key = FlowKey(socket.IPPROTO_UDP, guest_port, GATEWAY_ADDRESS, remote_port)
    return DatagramFlow(context, flow_key)


@pytest.mark.parametrize("remote_port", [7, 53])
def test_queued_bytes_are_bounded_per_guest_and_released_on_close(remote_port):
    context = FlowContext(namespace=None, egress_filter=None)
    flows = [create_udp_flow(context, guest_port, remote_port) for guest_port in range(100)]
    tracemalloc.start()
    for flow in flows * 64:
        flow.handle_packet(bytes(60_000))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert MAX_QUEUED_BYTES / 2 < allocated_bytes < MAX_QUEUED_BYTES * 1.2
    for flow in flows:
        flow.exit_stack.close()
    assert context.queued_bytes == 0


async def test_dns_queries_are_rate_limited_and_not_dropped(autojump_clock):
    send_channel, receive_channel = trio.open_memory_channel(1000)
    context = FlowContext(SimpleNamespace(send_packet=send_channel.send), egress_filter=None)
    query = dns.message.make_query("a", "A")
    for guest_port in range(600):
        flow = create_udp_flow(context, guest_port, remote_port=53)
        flow.handle_packet(query.to_wire())
        await flow.relay_flow()
    assert receive_channel.statistics().current_buffer_used == 600
    assert trio.current_time() == pytest.approx(600 / MAX_DNS_QUERIES_PER_SECOND - 1)
    assert context.queued_bytes == 0
