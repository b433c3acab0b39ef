"""Netlink requests for links, routes and NFLOG.

This module uses only pyroute2's message classes, because pyroute2's sockets would start asyncio.
"""

import functools
import os
import socket
import struct
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NLMSG_ERROR, rtnl
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_ULOG, nfgen_msg
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

LOOPBACK_INDEX = 1
NETLINK_ROUTE = 0
NETLINK_NETFILTER = 12

_CHANGE_REQUEST_FLAGS = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE
_RT_TABLE_LOCAL = 255
_SOL_NETLINK = 270
_NETLINK_NO_ENOBUFS = 5
_SO_RCVBUFFORCE = 33
_NFULNL_MSG_CONFIG = 1
_NFULNL_CFG_CMD_BIND = 1
_NFULNL_COPY_PACKET = 2
_NFULA_PAYLOAD = 9
_NFLOG_BUFFER_BYTES = 1 << 20
_NFLOG_HEADER_BYTES = 20
_ATTRIBUTE_HEADER_BYTES = 4


class _NflogConfigMessage(nfgen_msg):  # type: ignore[misc]
    nla_map = ((1, "COMMAND", "uint8"), (2, "MODE", "cdata"), (5, "BATCH", "be32"))


def open_socket(family: int) -> socket.socket:
    """Return a netlink socket of `family` in the calling thread's network namespace."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, family)


def encode_message(message: Any, message_type: int, flags: int, **fields: object) -> bytes:
    """Fill in and serialize a pyroute2 `message`. Uppercase `fields` become netlink attributes."""
    message["header"].update(type=message_type, flags=flags)
    message.update({name: value for name, value in fields.items() if name.islower()})
    message["attrs"] = [(name, value) for name, value in fields.items() if name.isupper()]
    message.encode()
    return bytes(message.data)


def send_request(netlink_socket: socket.socket, request: bytes) -> bytes:
    """Send `request`, and return the reply or raise `OSError` with the kernel's error code.

    The kernel processes the request within `send`, so reading the reply never blocks.
    """
    netlink_socket.send(request)
    reply = netlink_socket.recv(4096, socket.MSG_DONTWAIT)
    message_type, negative_errno = struct.unpack_from("4xH10xi", reply)
    if message_type == NLMSG_ERROR and negative_errno:
        raise OSError(-negative_errno, os.strerror(-negative_errno))
    return reply


def _encode_link_up(interface_index: int, **fields: object) -> bytes:
    message = ifinfmsg()
    message.update({"index": interface_index, "flags": IFF_UP, "change": IFF_UP})
    return encode_message(message, rtnl.RTM_NEWLINK, _CHANGE_REQUEST_FLAGS, **fields)


def _encode_route(route_type: str, scope: str, interface_index: int, **fields: object) -> bytes:
    return encode_message(
        rtmsg(),
        rtnl.RTM_NEWROUTE,
        _CHANGE_REQUEST_FLAGS,
        **fields,
        family=socket.AF_INET,
        table=_RT_TABLE_LOCAL,
        type=rtnl.rt_type[route_type],
        scope=rtnl.rt_scope[scope],
        RTA_OIF=interface_index,
    )


@functools.cache  # Encoding the requests takes longer than the kernel takes to process them.
def _encode_setup_requests(
    interface_index: int, mac_address: str, local_address: str, peer_address: str
) -> list[bytes]:
    return [
        _encode_link_up(LOOPBACK_INDEX),
        _encode_link_up(interface_index, IFLA_ADDRESS=mac_address),
        encode_message(
            ifaddrmsg(),
            rtnl.RTM_NEWADDR,
            _CHANGE_REQUEST_FLAGS,
            family=socket.AF_INET,
            prefixlen=30,
            index=interface_index,
            IFA_LOCAL=local_address,
        ),
        _encode_route("unicast", "link", interface_index, dst_len=32, RTA_DST=peer_address),
        _encode_route("local", "host", LOOPBACK_INDEX),
    ]


def configure_local_routing(
    netlink_socket: socket.socket,
    peer_address: str,
    *,
    interface_index: int,
    mac_address: str,
    local_address: str,
) -> None:
    """Bring an interface up, route `peer_address` to it, and make every other address local."""
    for request in _encode_setup_requests(
        interface_index, mac_address, local_address, peer_address
    ):
        send_request(netlink_socket, request)


@functools.cache
def _encode_nflog_subscription() -> bytes:
    return encode_message(
        _NflogConfigMessage(),
        NFNL_SUBSYS_ULOG << 8 | _NFULNL_MSG_CONFIG,
        _CHANGE_REQUEST_FLAGS,
        COMMAND=_NFULNL_CFG_CMD_BIND,
        MODE=struct.pack("!IBx", 0, _NFULNL_COPY_PACKET),
        BATCH=1,
    )


def subscribe_to_nflog(netlink_socket: socket.socket) -> None:
    """Receive the packets that nftables logs to group 0. A full socket buffer drops packets."""
    netlink_socket.setsockopt(_SOL_NETLINK, _NETLINK_NO_ENOBUFS, 1)
    netlink_socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _NFLOG_BUFFER_BYTES)
    send_request(netlink_socket, _encode_nflog_subscription())


def parse_nflog_packet(message: bytes) -> bytes:
    """Return the IP packet in an NFLOG message. pyroute2's parser would take ten times as long."""
    offset = _NFLOG_HEADER_BYTES
    while True:
        attribute_bytes, attribute_type = struct.unpack_from("HH", message, offset)
        if attribute_type == _NFULA_PAYLOAD:
            return message[offset + _ATTRIBUTE_HEADER_BYTES : offset + attribute_bytes]
        offset += attribute_bytes + -attribute_bytes % 4  # Attributes are 4-byte aligned.


def is_remote_address(address: str) -> bool:
    """Return whether `address` is routed to another host. Raise `OSError` if it has no route."""
    fields = {"family": socket.AF_INET, "dst_len": 32, "RTA_DST": address}
    request = encode_message(rtmsg(), rtnl.RTM_GETROUTE, NLM_F_REQUEST, **fields)
    with open_socket(NETLINK_ROUTE) as route_socket:
        route = rtmsg(send_request(route_socket, request))
    route.decode()
    return bool(route["type"] == rtnl.rt_type["unicast"])
