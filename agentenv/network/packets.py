"""Parsing and construction of the IPv4 packets that the gateway handles. This module does no I/O.

Each `build_*` function returns one packet as a list of IP fragments.
"""

import secrets
import struct
from socket import IPPROTO_ICMP, IPPROTO_TCP, IPPROTO_UDP, inet_aton, inet_ntoa
from typing import NamedTuple

from agentenv.addresses import GUEST_ADDRESS

FRAGMENT_PAYLOAD_BYTES = 1480
TCP_SEQUENCE_FIELD = slice(4, 8)
"""The position of the sequence number in a TCP header."""

_IP_MORE_FRAGMENTS = 0x2000
_IP_VERSION_AND_HEADER_LENGTH = 0x45
_IP_TTL = 64
_ICMP_ECHO_REPLY = 0
_ICMP_ECHO_REQUEST = 8
_ICMP_CHECKSUM_OFFSET = 2
_DATAGRAM_HEADER_BYTES = 8
"""The size of both a UDP header and an ICMP echo header."""
_MIN_TCP_HEADER_BYTES = 20
_TCP_CHECKSUM_OFFSET = 16
_TCP_RST = 0x04
_TCP_ACK = 0x10


class FlowKey(NamedTuple):
    """The fields that identify a flow. For a ping, `guest_port` is the echo identifier."""

    protocol: int
    guest_port: int
    remote_address: str
    remote_port: int


def _get_ip_payload(packet: bytes) -> bytes:
    return packet[(packet[0] & 15) * 4 :]


def parse_packet(packet: bytes) -> tuple[FlowKey, bytes] | None:
    """Return the flow key of a guest's packet, and its TCP header, UDP data or echo request.

    Return None if `packet` is truncated or of any other type.
    """
    protocol = packet[9]
    remote_address = inet_ntoa(packet[16:20])
    payload = _get_ip_payload(packet)
    min_bytes = _MIN_TCP_HEADER_BYTES if protocol == IPPROTO_TCP else _DATAGRAM_HEADER_BYTES
    if len(payload) < min_bytes:
        return None
    guest_port, remote_port, echo_identifier = struct.unpack_from("!HHH", payload)
    if protocol == IPPROTO_TCP:
        header_bytes = max((payload[12] >> 4) * 4, _MIN_TCP_HEADER_BYTES)
        return FlowKey(protocol, guest_port, remote_address, remote_port), payload[:header_bytes]
    if protocol == IPPROTO_UDP:
        data = payload[_DATAGRAM_HEADER_BYTES:]
        return FlowKey(protocol, guest_port, remote_address, remote_port), data
    if protocol == IPPROTO_ICMP and payload[0] == _ICMP_ECHO_REQUEST:
        return FlowKey(protocol, echo_identifier, remote_address, 0), payload
    return None


def _insert_checksum(data: bytes, checksum_offset: int, pseudo_header: bytes = b"") -> bytes:
    """Return `data` with its Internet checksum (RFC 1071) at `checksum_offset`."""
    prefix = data[:checksum_offset]
    suffix = data[checksum_offset + 2 :]
    padding = bytes(len(data) % 2)
    # An integer is congruent to the sum of its 16-bit words, modulo 0xFFFF.
    checksum = -int.from_bytes(pseudo_header + prefix + suffix + padding) % 0xFFFF
    return prefix + checksum.to_bytes(2) + suffix


def _build_ip_fragments(
    protocol: int, source_address: str, destination_address: str, payload: bytes
) -> list[bytes]:
    """Split `payload` into IP fragments, which the kernel does not do for a raw socket.

    The kernel fills in the length and checksum of each IP header.
    """
    addresses = inet_aton(source_address) + inet_aton(destination_address)
    packet_id = 1 + secrets.randbelow(0xFFFF)
    if protocol == IPPROTO_TCP:
        pseudo_header = addresses + struct.pack("!HH", IPPROTO_TCP, len(payload))
        payload = _insert_checksum(payload, _TCP_CHECKSUM_OFFSET, pseudo_header)
    fragments = []
    for start in range(0, len(payload), FRAGMENT_PAYLOAD_BYTES):
        end = start + FRAGMENT_PAYLOAD_BYTES
        flags_and_offset = start // 8 | (_IP_MORE_FRAGMENTS if end < len(payload) else 0)
        header = struct.pack(
            "!B3xHHBB2x",
            _IP_VERSION_AND_HEADER_LENGTH,
            packet_id,
            flags_and_offset,
            _IP_TTL,
            protocol,
        )
        fragments.append(header + addresses + payload[start:end])
    return fragments


def build_syn_packet(flow_key: FlowKey, syn_header: bytes) -> list[bytes]:
    """Rebuild the guest's SYN, for reinjection into its namespace."""
    return _build_ip_fragments(IPPROTO_TCP, GUEST_ADDRESS, flow_key.remote_address, syn_header)


def _build_tcp_segment(flow_key: FlowKey, flags: int, ack_number: int) -> list[bytes]:
    data_offset_field = (_MIN_TCP_HEADER_BYTES // 4) << 4
    header = struct.pack(
        "!HH4xIBB6x",
        flow_key.remote_port,
        flow_key.guest_port,
        ack_number,
        data_offset_field,
        flags,
    )
    return _build_ip_fragments(IPPROTO_TCP, flow_key.remote_address, GUEST_ADDRESS, header)


def build_reset_packet(flow_key: FlowKey, syn_header: bytes) -> list[bytes]:
    """Build the RST that refuses the guest's SYN."""
    ack_number = (int.from_bytes(syn_header[TCP_SEQUENCE_FIELD]) + 1) % (1 << 32)
    return _build_tcp_segment(flow_key, _TCP_RST | _TCP_ACK, ack_number)


def build_probe_packet(flow_key: FlowKey) -> list[bytes]:
    """Build an out-of-sequence ACK, which the guest acknowledges if it has the connection."""
    return _build_tcp_segment(flow_key, _TCP_ACK, ack_number=0)


def replace_echo_identifier(message: bytes, identifier: int) -> bytes:
    """Return the ICMP echo `message` with a new `identifier` and an updated checksum."""
    new_message = message[:4] + identifier.to_bytes(2) + message[6:]
    return _insert_checksum(new_message, _ICMP_CHECKSUM_OFFSET)


def parse_echo_reply(packet: bytes, identifier: int) -> bytes | None:
    """Return the ICMP message in `packet` if it is an echo reply with `identifier`, else None."""
    message = _get_ip_payload(packet)
    expected_fields = struct.pack("!BH", _ICMP_ECHO_REPLY, identifier)
    return message if message[:1] + message[4:6] == expected_fields else None


def build_reply_packet(flow_key: FlowKey, data: bytes) -> list[bytes]:
    """Build a packet for the guest from `data`, which is UDP data or an ICMP echo reply."""
    if flow_key.protocol == IPPROTO_UDP:
        length = _DATAGRAM_HEADER_BYTES + len(data)
        payload = struct.pack("!HHH2x", flow_key.remote_port, flow_key.guest_port, length) + data
    else:
        payload = replace_echo_identifier(data, flow_key.guest_port)
    return _build_ip_fragments(flow_key.protocol, flow_key.remote_address, GUEST_ADDRESS, payload)
