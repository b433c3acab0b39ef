"""A bidirectional relay between two TCP sockets. It propagates EOF as EOF, and errors as resets."""

import fcntl
import os
import select
import socket
import struct
from contextlib import ExitStack, suppress

import trio

from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.linux import descriptors

_CHUNK_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20
_SPLICE_IDLE_TIMEOUT_MS = 20
_RESET_GRACE_SECONDS = 0.2
"""How long the relay continues after an error, to deliver the data that preceded a reset."""
_splicing_fds: set[int] = set()


def set_reset_on_close(tcp_socket: trio.socket.SocketType, *, reset: bool = True) -> None:
    """Set whether closing `tcp_socket` sends a RST instead of a FIN."""
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


async def relay_sockets(
    first_socket: trio.socket.SocketType, second_socket: trio.socket.SocketType
) -> None:
    """Copy data in both directions until both reach EOF or one fails.

    Call `set_reset_on_close` on both sockets first. It is undone if both directions reach EOF.
    """
    shut_down_sockets: list[trio.socket.SocketType] = []

    async def relay_direction(source: trio.socket.SocketType, sink: trio.socket.SocketType) -> None:
        try:
            await _copy_stream(source, sink)
            if source not in shut_down_sockets:
                # A reset reads as EOF if a write has consumed its error. Then this call raises.
                source.getpeername()
            sink.shutdown(socket.SHUT_WR)
            shut_down_sockets.append(sink)
        except OSError, trio.BrokenResourceError:
            nursery.cancel_scope.relative_deadline = _RESET_GRACE_SECONDS

    async with open_task_group() as nursery:
        nursery.start_soon(relay_direction, first_socket, second_socket)
        nursery.start_soon(relay_direction, second_socket, first_socket)
    for tcp_socket in first_socket, second_socket:
        set_reset_on_close(tcp_socket, reset=len(shut_down_sockets) < 2)


async def _copy_stream(source: trio.socket.SocketType, sink: trio.socket.SocketType) -> None:
    """Copy until EOF: small messages in the event loop, and bulk data by `splice` in a thread."""
    sink_stream = trio.SocketStream(sink)
    source_fd = source.fileno()
    while data := await source.recv(_CHUNK_BYTES):
        await sink_stream.send_all(data)
        if len(data) == _CHUNK_BYTES and len(_splicing_fds) < descriptors.get_max_splices():
            _splicing_fds.add(source_fd)
            try:
                unsent_data = await run_in_thread(_splice_until_idle, source_fd, sink.fileno())
            finally:
                _splicing_fds.remove(source_fd)
            await sink_stream.send_all(unsent_data)


def _splice_until_idle(source_fd: int, sink_fd: int) -> bytes:
    """Splice until EOF or until either socket stalls. Return the bytes read but not written."""
    read_poller = select.poll()
    read_poller.register(source_fd, select.POLLIN)
    write_poller = select.poll()
    write_poller.register(sink_fd, select.POLLOUT)
    with ExitStack() as stack:
        pipe_read_fd, pipe_write_fd = os.pipe()
        stack.callback(os.close, pipe_read_fd)
        stack.callback(os.close, pipe_write_fd)
        with suppress(PermissionError):
            fcntl.fcntl(pipe_write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        buffered_bytes = 0
        while (write_poller if buffered_bytes else read_poller).poll(_SPLICE_IDLE_TIMEOUT_MS):
            trio.from_thread.check_cancelled()
            with suppress(BlockingIOError):
                if not buffered_bytes:
                    buffered_bytes = os.splice(source_fd, pipe_write_fd, _PIPE_BYTES)
                    if not buffered_bytes:  # The source is at EOF.
                        break
                buffered_bytes -= os.splice(pipe_read_fd, sink_fd, buffered_bytes)
        return os.read(pipe_read_fd, buffered_bytes) if buffered_bytes else b""
