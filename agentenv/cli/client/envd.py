"""Calls to the envd routes of one running sandbox, and renewal of its timeout."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from agentenv.cli.client import name_resolution
from agentenv.cli.client.http_client import NodeClient, encode_basic_auth
from agentenv.errors import AgentEnvError, ConflictError
from agentenv.guest.protocol import TOOLS_MOUNT_PATH

BUSYBOX_PATH = f"{TOOLS_MOUNT_PATH}/bin/busybox"
_MIN_RENEWAL_INTERVAL_SECONDS = 0.2
_MAX_RENEWAL_INTERVAL_SECONDS = 10


def _fetch_details_and_remaining_seconds(client: NodeClient, sandbox_id: str) -> tuple[Any, float]:
    details, date_header = client.get_with_date_header("sandboxes", sandbox_id)
    # Use the node's clock, because the client's may be wrong. `Date` is truncated to a second.
    now = parsedate_to_datetime(date_header).timestamp() + 0.5 if date_header else time.time()
    return details, datetime.fromisoformat(details["endAt"]).timestamp() - now


def fetch_remaining_seconds(client: NodeClient, sandbox_id: str) -> float:
    """Return the time until a sandbox's timeout, by the node's clock."""
    _, remaining_seconds = _fetch_details_and_remaining_seconds(client, sandbox_id)
    return remaining_seconds


class EnvdClient:
    """A client of one sandbox's envd routes.

    The constructor raises `ConflictError` if the sandbox is paused and has no auto-resume.
    """

    def __init__(self, client: NodeClient, sandbox_id_prefix: str) -> None:
        self.client = client
        self.id = name_resolution.resolve_sandbox_id(client, sandbox_id_prefix)
        details, self._remaining_seconds = _fetch_details_and_remaining_seconds(client, self.id)
        if details["state"] == "paused" and not details["lifecycle"]["autoResume"]:
            raise ConflictError(f"the sandbox is paused; run `agentenv resume {self.id}`")
        self._headers = {"E2b-Sandbox-Id": self.id}
        if access_token := details.get("envdAccessToken"):
            self._headers["X-Access-Token"] = access_token

    def build_headers(self, user: str | None = None) -> dict[str, str]:
        """Return the headers that select the sandbox, authenticate to it, and act as `user`."""
        return self._headers | ({"Authorization": encode_basic_auth(user)} if user else {})

    def call_rpc(self, method: str, user: str | None = None, **fields: object) -> Any:
        """Call the unary Connect `method` with the message `fields`, and return its response."""
        return self.client.request_json("POST", f"/{method}", fields, self.build_headers(user))

    def extend_timeout(self, timeout_seconds: int) -> None:
        """Set the sandbox's timeout to `timeout_seconds` from now, unless it is already later."""
        remaining_seconds = fetch_remaining_seconds(self.client, self.id)
        if remaining_seconds < timeout_seconds:
            # The `connect` route also extends the timeout, but it would resume a paused sandbox.
            self.client.post("sandboxes", self.id, "timeout", timeout=timeout_seconds)
            # Read the result back, because the node may cap the timeout.
            remaining_seconds = fetch_remaining_seconds(self.client, self.id)
        self._remaining_seconds = remaining_seconds

    @contextmanager
    def keep_alive(self, timeout_seconds: int = 60) -> Iterator[None]:
        """Call `extend_timeout` periodically in a background thread until the block exits."""
        stop_event = threading.Event()

        def get_renewal_interval() -> float:
            interval_seconds = max(self._remaining_seconds / 4, _MIN_RENEWAL_INTERVAL_SECONDS)
            return min(interval_seconds, _MAX_RENEWAL_INTERVAL_SECONDS)

        def renew_until_stopped() -> None:
            while not stop_event.wait(get_renewal_interval()):
                # The caller's own requests will fail with the same error, and report it.
                with suppress(AgentEnvError):
                    self.extend_timeout(timeout_seconds)

        threading.Thread(target=renew_until_stopped, daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()
