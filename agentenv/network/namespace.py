"""One VM's network namespace, which has a tap device and no external interface.

Every address except the guest's is local to the namespace, so all of the guest's packets terminate
there. The kernel handles all TCP segments except SYNs. SYNs and all other packets go to the node
through NFLOG. If the node reinjects a SYN, the kernel completes the handshake as the SYN's
destination, and passes the connection to the node's transparent listener.
"""

import fcntl
import io
import os
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import trio
from attrs import frozen

from agentenv.addresses import GATEWAY_ADDRESS, GUEST_ADDRESS
from agentenv.concurrency import run_in_thread
from agentenv.errors import HostError
from agentenv.linux.namespaces import enter_network_namespace, open_current_network_namespace
from agentenv.network import netlink, nftables

TAP_NAME = "tap0"
_GATEWAY_MAC = "02:fc:00:00:00:06"
"""The tap's MAC address. It is the same in every namespace, so a snapshot can run in any."""
MAX_PACKET_BYTES = 1 << 16
_MAX_NFLOG_OVERHEAD_BYTES = 1024

_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_TUNSETOWNER = 0x400454CC
_IFF_TAP = 0x2
_IFF_NO_PI = 0x1000
_IFF_VNET_HDR = 0x4000
_SYSCTL_SETTINGS = {
    # IPv6's autoconfiguration packets would wake the guest.
    "ipv6/conf/default/disable_ipv6": b"1",
    # A tap delays no packets, so ports can be reused without a TIME_WAIT period.
    "ipv4/tcp_max_tw_buckets": b"0",
}


@frozen
class NetworkNamespace:
    """The descriptor of a VM's namespace, and the node's tap and sockets inside it."""

    fd: int
    _initial_tap: io.FileIO
    listener: trio.socket.SocketType
    """The transparent listener that accepts all of the guest's outbound TCP connections."""
    _nflog_socket: trio.socket.SocketType
    _raw_socket: trio.socket.SocketType

    async def receive_packet(self) -> bytes:
        """Return the guest's next IP packet that is a TCP SYN or is not TCP."""
        message = await self._nflog_socket.recv(MAX_PACKET_BYTES + _MAX_NFLOG_OVERHEAD_BYTES)
        return netlink.parse_nflog_packet(message)

    async def send_packet(self, fragments: list[bytes]) -> None:
        """Send the `fragments` of an IP packet. On an `OSError`, drop the packet silently."""
        with suppress(OSError):
            for fragment in fragments:
                destination_address = socket.inet_ntoa(fragment[16:20])
                await self._raw_socket.sendto(fragment, (destination_address, 0))

    def create_socket(self) -> trio.socket.SocketType:
        """Return a new TCP socket in the namespace, which can connect to the guest."""
        with enter_network_namespace(self.fd):
            return trio.socket.socket()

    def open_tap(self) -> int:
        """Return a descriptor of the tap to pass to a VMM. The caller must close it."""
        # Reuse `_initial_tap`, because reopening the tap would wait for the kernel's RTNL lock.
        if not self._initial_tap.closed:
            with self._initial_tap:
                return os.dup(self._initial_tap.fileno())
        with enter_network_namespace(self.fd):
            return _open_tap()

    def set_tap_owner(self, uid: int) -> None:
        """Allow a VMM that runs as `uid` to open the tap by its name."""
        with open(self.open_tap(), "rb", buffering=0) as tap_file:
            fcntl.ioctl(tap_file, _TUNSETOWNER, uid)


def _open_tap() -> int:
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    tap_fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(tap_fd, _TUNSETIFF, struct.pack("16sH22x", TAP_NAME.encode(), flags))
    except OSError:
        os.close(tap_fd)
        raise
    return tap_fd


def _create_namespace(resources: ExitStack) -> NetworkNamespace:
    """Create a namespace. This blocks, as the kernel serializes network changes on the host."""
    with enter_network_namespace(None):
        namespace_fd = open_current_network_namespace()
        resources.callback(os.close, namespace_fd)
        for name, value in _SYSCTL_SETTINGS.items():
            # The IPv6 setting is missing if the kernel has no IPv6 support.
            with (
                suppress(FileNotFoundError),
                open(f"/proc/sys/net/{name}", "wb", buffering=0) as sysctl_file,
            ):
                sysctl_file.write(value)
        tap_file = resources.enter_context(io.FileIO(_open_tap()))
        fcntl.ioctl(tap_file, _TUNSETPERSIST, 1)
        with netlink.open_socket(netlink.NETLINK_ROUTE) as route_socket:
            netlink.configure_local_routing(
                route_socket,
                GUEST_ADDRESS,
                interface_index=socket.if_nametoindex(TAP_NAME),
                mac_address=_GATEWAY_MAC,
                local_address=GATEWAY_ADDRESS,
            )
        nflog_socket = resources.enter_context(netlink.open_socket(netlink.NETLINK_NETFILTER))
        try:
            netlink.send_request(nflog_socket, nftables.encode_ruleset(GUEST_ADDRESS))
            netlink.subscribe_to_nflog(nflog_socket)
        except OSError as error:
            raise HostError(
                f"the kernel rejected a sandbox's nftables rules ({error.strerror}); "
                "try `modprobe -a nft_tproxy nft_log nft_limit nfnetlink_log`"
            ) from None
        raw_socket = resources.enter_context(
            socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW)
        )
        listener = resources.enter_context(socket.socket())
    listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    listener.bind(nftables.LISTENER_ADDRESS)
    listener.listen(socket.SOMAXCONN)
    return NetworkNamespace(
        fd=namespace_fd,
        initial_tap=tap_file,
        listener=resources.enter_context(trio.socket.from_stdlib_socket(listener)),
        nflog_socket=resources.enter_context(trio.socket.from_stdlib_socket(nflog_socket)),
        raw_socket=resources.enter_context(trio.socket.from_stdlib_socket(raw_socket)),
    )


@asynccontextmanager
async def open_namespace() -> AsyncIterator[NetworkNamespace]:
    """Yield a new namespace. The kernel deletes it with its last descriptor, even after a crash.

    Raises:
        HostError: The kernel lacks a required nftables module.
    """
    with ExitStack() as resources:
        yield await run_in_thread(_create_namespace, resources)
