"""systemd's socket activation and notification protocols: sd_listen_fds(3) and sd_notify(3)."""

import logging
import os
import socket
from collections.abc import Callable
from typing import NoReturn, Self

import trio
from attrs import frozen

from agentenv.errors import HostError

log = logging.getLogger(__name__)

_SD_LISTEN_FDS_START = 3
_HEARTBEAT_INTERVAL_SECONDS = 2.0
_START_TIMEOUT_EXTENSION_SECONDS = 1800
_STOP_TIMEOUT_EXTENSION_SECONDS = 90


@frozen
class SystemdManager:
    """A client of the service manager. If `notify_address` is empty, it sends no notifications."""

    notify_address: str = ""
    listening_socket: socket.socket | None = None
    heartbeat_interval_seconds: float = _HEARTBEAT_INTERVAL_SECONDS

    @classmethod
    def from_environment(cls) -> Self:
        """Read systemd's environment variables, and unset them so that children do not use them.

        Raises `HostError` if systemd passed a number of sockets other than one.
        """
        notify_address = os.environ.pop("NOTIFY_SOCKET", "")
        watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        listen_pid = os.environ.pop("LISTEN_PID", "")
        socket_count = os.environ.pop("LISTEN_FDS", "0")
        listening_socket = None
        if listen_pid == str(os.getpid()):
            if socket_count != "1":
                raise HostError(
                    f"systemd passed {socket_count} sockets; keep one ListenStream in the unit"
                )
            listening_socket = socket.socket(fileno=_SD_LISTEN_FDS_START)
            listening_socket.set_inheritable(False)
        interval_seconds = min(
            watchdog_seconds / 4 or _HEARTBEAT_INTERVAL_SECONDS, _HEARTBEAT_INTERVAL_SECONDS
        )
        return cls(notify_address, listening_socket, interval_seconds)

    def notify_starting(self, status: str) -> None:
        """Report startup progress as `status`, and extend the start timeout."""
        self._send_notification(status, _format_timeout_extension(_START_TIMEOUT_EXTENSION_SECONDS))

    def notify_ready(self, status: str) -> None:
        """Report that startup is complete."""
        self._send_notification(status, "READY=1")

    async def send_watchdog_heartbeats(self, get_status: Callable[[], str]) -> NoReturn:
        """Send watchdog keep-alives until cancelled. They stop if Trio's event loop is blocked."""
        await self._notify_periodically(get_status, "WATCHDOG=1")

    async def extend_stop_timeout(self, get_status: Callable[[], str]) -> NoReturn:
        """Report that the service is stopping, and extend the stop timeout until cancelled."""
        await self._notify_periodically(
            get_status,
            "STOPPING=1",
            "WATCHDOG=1",
            _format_timeout_extension(_STOP_TIMEOUT_EXTENSION_SECONDS),
        )

    async def _notify_periodically(self, get_status: Callable[[], str], *fields: str) -> NoReturn:
        while self.notify_address:
            self._send_notification(get_status(), *fields)
            await trio.sleep(self.heartbeat_interval_seconds)
        await trio.sleep_forever()

    def _send_notification(self, status: str, *fields: str) -> None:
        if not self.notify_address:
            return
        status_line = "".join(filter(str.isprintable, status))[:200]
        message = "\n".join([f"STATUS={status_line}", *fields]).encode()
        address = (
            "\0" + self.notify_address[1:]
            if self.notify_address.startswith("@")
            else self.notify_address
        )
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.sendto(message, address)
        except OSError as error:
            log.warning("systemd cannot be reached at %s: %s", self.notify_address, error)


def _format_timeout_extension(seconds: int) -> str:
    return f"EXTEND_TIMEOUT_USEC={seconds * 10**6}"
