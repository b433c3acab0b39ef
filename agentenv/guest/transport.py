"""The byte stream to the node: a virtio serial port, or a vsock that each capture resets."""

import os
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from glob import glob

from agentenv.guest import protocol
from agentenv.guest.event_loop import Callback, EventLoop
from agentenv.guest.libc import libc

_SO_VM_SOCKETS_CONNECT_TIMEOUT = 6
_CONNECT_TIMEVAL = struct.pack("qq", 20, 0)  # 20 seconds.
_PAGE_BYTES = 4096
# Linux splits a larger packet into fragments. Firecracker before 1.14 duplicates some fragments
# when its socket is full, which corrupts the stream.
_MAX_WRITE_BYTES = 31 << 10


def _open_serial_port() -> int:
    while True:  # The VMM assigns the port's name some time after the driver detects the port.
        for path in glob("/sys/class/virtio-ports/*/name"):
            with suppress(OSError), open(path) as name_file:
                if name_file.read().strip() == protocol.SERIAL_PORT_NAME:
                    return os.open(f"/dev/{path.split('/')[-2]}", os.O_RDWR)


def _connect_vsock() -> int:
    """Connect to the node, retrying until it listens, and return the socket's descriptor.

    The node accepts only one connection, so neither a signal nor a slow VMM may abort an attempt.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while True:
        with suppress(OSError), socket.socket(socket.AF_VSOCK) as stream:
            # On a vsock, `socket.setsockopt` accepts only integer values.
            libc.setsockopt(
                stream.fileno(),
                socket.AF_VSOCK,
                _SO_VM_SOCKETS_CONNECT_TIMEOUT,
                _CONNECT_TIMEVAL,
                len(_CONNECT_TIMEVAL),
            )
            stream.connect((socket.VMADDR_CID_HOST, protocol.VSOCK_PORT))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            return stream.detach()
        time.sleep(0.005)


class HostTransport:
    """Exchanges frames with the node. `loop` calls `on_readable` when data has arrived."""

    def __init__(self, loop: EventLoop, on_readable: Callback) -> None:
        self._loop = loop
        self._on_readable = on_readable
        self._is_vsock = protocol.VSOCK_ENV_VAR in os.environ
        self._decoder = protocol.FrameDecoder()
        self._buffer = memoryview(bytearray(1 << 18))
        # The serial driver returns at most one page for each buffer passed to `readv`.
        self._page_views = [
            self._buffer[offset : offset + _PAGE_BYTES]
            for offset in range(0, len(self._buffer), _PAGE_BYTES)
        ]
        self._open()

    def _open(self) -> None:
        self._fd = _connect_vsock() if self._is_vsock else _open_serial_port()
        os.set_blocking(self._fd, False)
        self._poller = select.poll()
        self._poller.register(self._fd, select.POLLIN)
        self._loop.watch_fd(self._fd, self._on_readable)

    def wait_readable(self) -> None:
        """Block until the stream is readable, without running the event loop."""
        self._poller.poll()

    def receive_frames(self) -> list[tuple[int, int, bytes]]:
        """Read without blocking and return the complete frames. Reconnect if a vsock was reset."""
        data = b""
        try:
            data = os.read(self._fd, _PAGE_BYTES)
            if len(data) == _PAGE_BYTES:
                data += self._buffer[: os.readv(self._fd, self._page_views)]
        except BlockingIOError:
            return self._decoder.feed(data)
        except OSError:  # The connection was reset.
            pass
        if self._is_vsock and not data:
            self._loop.unwatch_fd(self._fd)
            os.close(self._fd)
            self._open()
        return self._decoder.feed(data)

    def send(self, data: bytes) -> None:
        """Write all of `data`.

        This blocks only briefly, because the node always reads data that it has granted credit for.
        """
        while data:
            try:
                data = data[os.write(self._fd, data[:_MAX_WRITE_BYTES]) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:
                return  # A capture without a freeze reset the stream, so a new session follows.
