"""Flushes the queued output of open Connect streams before the node's process exits.

After a capture, a guest does not replay the output that it has sent. Up to one flow control window
of that output can be queued in the node for a slow client, so it is moved to the socket's send
buffer, which outlives the process.
"""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from agentenv.guest import protocol

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_SECONDS = 30
_SO_SNDBUFFORCE = 32
_TCP_NOTSENT_LOWAT = 25
_SEND_BUFFER_INCREMENT_BYTES = 4 * protocol.WINDOW_BYTES
"""The size of one window in base64, including the framing overhead of very small messages."""

_sockets_by_close_event: dict[trio.Event, trio.socket.SocketType] = {}


@contextmanager
def track_stream(client_socket: trio.socket.SocketType) -> Iterator[None]:
    """Make `flush_streams` wait for this block, which must last until the response is written."""
    close_event = trio.Event()
    _sockets_by_close_event[close_event] = client_socket
    try:
        yield
    finally:
        del _sockets_by_close_event[close_event]
        close_event.set()


async def flush_streams() -> None:
    """Write every stream's remaining output to its socket, even if the client is not reading.

    Call this after the guests' channels have closed. The kernel continues to send after the exit.
    """
    for client_socket in _sockets_by_close_event.values():
        try:
            buffer_bytes = client_socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            buffer_bytes += _SEND_BUFFER_INCREMENT_BYTES
            client_socket.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 2 * buffer_bytes)
            client_socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, buffer_bytes)
        except OSError as error:
            log.warning("could not enlarge the send buffer of a stream: %s", error)
    with trio.move_on_after(_FLUSH_TIMEOUT_SECONDS):
        for close_event in list(_sockets_by_close_event):
            await close_event.wait()
    if _sockets_by_close_event:
        log.warning(
            "%d streams were not flushed within %d s, so their remaining output is lost",
            len(_sockets_by_close_event),
            _FLUSH_TIMEOUT_SECONDS,
        )
