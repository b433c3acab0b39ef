"""Serves the sandbox's environment variables on envd's port, for E2B's code interpreter."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentenv.guest.event_loop import EventLoop

_LISTEN_ADDRESS = b"127.0.0.1", 49983
_MAX_CLIENTS = 16


class EnvironmentServer:
    """A minimal HTTP server that responds to `GET /envs` with `get_environment_json()`."""

    def __init__(self, loop: EventLoop, get_environment_json: Callable[[], bytes]) -> None:
        self._loop = loop
        self._get_environment_json = get_environment_json
        self._clients: list[socket.socket] = []
        self._listener = socket.create_server(_LISTEN_ADDRESS)
        self._listener.setblocking(False)
        loop.watch_fd(self._listener.fileno(), self._accept_client)

    def _accept_client(self) -> None:
        with suppress(OSError):
            client, _ = self._listener.accept()
            self._clients.append(client)
            self._loop.watch_fd(client.fileno(), partial(self._handle_request, client))
            if len(self._clients) > _MAX_CLIENTS:
                self._close_client(self._clients[0])

    def _handle_request(self, client: socket.socket) -> None:
        with suppress(OSError):
            client.settimeout(1)
            if client.recv(1 << 16).startswith(b"GET /envs "):
                status, body = b"200 OK", self._get_environment_json()
            else:
                status, body = b"404 Not Found", b"{}"
            head = b"HTTP/1.0 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            client.sendall(head % (status, len(body)) + body)
        self._close_client(client)

    def _close_client(self, client: socket.socket) -> None:
        self._clients.remove(client)
        self._loop.unwatch_fd(client.fileno())
        client.close()
