"""Detection of a connection's target hostname, from HTTP's `Host` header or TLS's SNI."""

import ssl
from contextlib import suppress

import h11
import trio

HTTP_PORT = 80
HTTPS_PORT = 443
_MAX_INITIAL_BYTES = 1 << 16


class _HttpHostParser:
    def __init__(self) -> None:
        self._parser = h11.Connection(h11.SERVER, _MAX_INITIAL_BYTES)

    def feed_data(self, data: bytes) -> str | None:
        """Return the hostname, an empty string if there is none, or None if more data is needed."""
        self._parser.receive_data(data)
        event = self._parser.next_event()
        if isinstance(event, h11.Request):
            return dict(event.headers).get(b"host", b"").decode("latin-1").partition(":")[0]
        return None


class _TlsSniParser:
    """A TLS server that aborts the handshake as soon as it has read the server name."""

    def __init__(self) -> None:
        # The callback uses this list and not `self`, which would create a reference cycle.
        server_names: list[str] = []

        def record_server_name(_socket: object, server_name: str | None, _context: object) -> int:
            server_names.append(server_name or "")
            return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = record_server_name
        self._server_names = server_names
        self._incoming_bio = ssl.MemoryBIO()
        self._ssl_object = context.wrap_bio(self._incoming_bio, ssl.MemoryBIO(), server_side=True)

    def feed_data(self, data: bytes) -> str | None:
        """Return the hostname, an empty string if there is none, or None if more data is needed."""
        self._incoming_bio.write(data)
        try:
            self._ssl_object.do_handshake()
        except ssl.SSLWantReadError:
            return None
        except ssl.SSLError:
            pass
        return "".join(self._server_names)


async def detect_hostname(client_socket: trio.socket.SocketType, port: int) -> tuple[str, bytes]:
    """Read the start of a connection, as HTTP if `port` is `HTTP_PORT` and otherwise as TLS.

    Returns:
        The hostname, which is empty if there is none, and the bytes that were read.
    """
    parser = _HttpHostParser() if port == HTTP_PORT else _TlsSniParser()
    initial_bytes = b""
    with suppress(h11.RemoteProtocolError):
        while len(initial_bytes) < _MAX_INITIAL_BYTES:
            data = await client_socket.recv(_MAX_INITIAL_BYTES)
            if not data:
                break
            initial_bytes += data
            hostname = parser.feed_data(data)
            if hostname is not None:
                return hostname, initial_bytes
    return "", initial_bytes
