"""TCP connections to loopback-only ports, tunneled over the channel to the node."""

import errno
import os
import select
import socket

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.event_loop import EventLoop

_READ_CHUNK_BYTES = 1 << 17


def _connect_loopback(port: int) -> socket.socket:
    """Connect to `port` over IPv4 or IPv6 without blocking, or raise `CallError`.

    On loopback the first `connect_ex` already triggers any refusal, and the second reports it.
    """
    for family, address in (socket.AF_INET, b"127.0.0.1"), (socket.AF_INET6, b"::1"):
        stream = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        stream.connect_ex((address, port))
        if stream.connect_ex((address, port)) in (0, errno.EISCONN, errno.EALREADY):
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return stream
        stream.close()
    raise CallError("not_found", f"no process is listening on port {port}")


class LoopbackTunnel:
    """Relays data between `call` and `request.port`, with flow control in both directions."""

    def __init__(self, loop: EventLoop, call: IncomingCall, request: protocol.OpenTunnel) -> None:
        self._loop = loop
        self._call = call
        self._socket = _connect_loopback(request.port)
        self._read_fd = self._socket.fileno()
        self._write_fd = os.dup(self._read_fd)  # `EventLoop` has one callback per descriptor.
        self._write_buffer = bytearray()
        self._is_input_closed = False
        call.on_data = self._handle_data
        call.on_end = self._handle_end
        call.on_drained = self._resume_reading
        call.on_abort = self._close
        call.send_event(protocol.Done())
        self._resume_reading()

    def _resume_reading(self) -> None:
        self._loop.watch_fd(self._read_fd, self._read_socket)

    def _read_socket(self) -> None:
        try:
            data = os.read(self._read_fd, _READ_CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            return self._call.abort(error)
        if not data:
            self._close()
            return self._call.finish(protocol.Done())
        self._call.send_data(protocol.FRAME_DATA, data)
        if self._call.pending_frames:
            self._loop.unwatch_fd(self._read_fd)

    def _handle_data(self, data: bytes) -> None:
        self._write_buffer += data
        self._flush_write_buffer()

    def _handle_end(self) -> None:
        self._is_input_closed = True
        self._flush_write_buffer()

    def _flush_write_buffer(self) -> None:
        buffered_bytes = len(self._write_buffer)
        try:
            del self._write_buffer[: os.write(self._write_fd, self._write_buffer)]
            if self._is_input_closed and not self._write_buffer:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # The server has stopped reading, but may have sent a response.
            self._write_buffer.clear()
        self._call.grant_credit(buffered_bytes - len(self._write_buffer))
        if self._write_buffer:
            self._loop.watch_fd(self._write_fd, self._flush_write_buffer, select.EPOLLOUT)
        else:
            self._loop.unwatch_fd(self._write_fd)

    def _close(self) -> None:
        self._loop.unwatch_fd(self._write_fd)
        self._loop.unwatch_fd(self._read_fd)
        os.close(self._write_fd)
        self._socket.close()
