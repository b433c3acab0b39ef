"""A client for Firecracker's HTTP API. The VMM is untrusted, so response sizes are limited."""

import json

import h11
import trio

from agentenv.errors import VmmError
from agentenv.network.http_connection import HttpConnection

_REQUEST_TIMEOUT_SECONDS = 300
_MAX_RESPONSE_BYTES = 1 << 16


class FirecrackerApiClient:
    """Sends requests over one persistent connection. Only one task may use it at a time."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._connection = HttpConnection(h11.Connection(h11.CLIENT), stream)

    async def put(self, path: str, **body: object) -> None:
        """Send a PUT request whose JSON object has the keyword arguments as fields."""
        await self.send_request("PUT", path, body)

    async def set_vm_state(self, state: str) -> None:
        """Set the VM's `state`, which is "Paused" or "Resumed"."""
        await self.send_request("PATCH", "/vm", {"state": state})

    async def send_request(self, method: str, path: str, body: object) -> None:
        """Send `body` as JSON, and wait for the response.

        Raises:
            VmmError: The request timed out or was rejected, or the connection failed.
        """
        try:
            with trio.fail_after(_REQUEST_TIMEOUT_SECONDS):
                status, response_body = await self._exchange_request(
                    method, path, json.dumps(body).encode()
                )
        except trio.TooSlowError:
            raise VmmError(
                f"Firecracker did not respond to {method} {path} "
                f"within {_REQUEST_TIMEOUT_SECONDS} s"
            ) from None
        except trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError:
            raise VmmError(f"the connection to Firecracker failed during {method} {path}") from None
        if status >= 300:
            reason = response_body.decode(errors="replace")
            raise VmmError(f"Firecracker rejected {method} {path}: {reason}")

    async def _exchange_request(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        if self._connection.protocol.our_state is h11.DONE:
            # The previous request was canceled, so discard its response.
            await self._receive_response()
        await trio.lowlevel.checkpoint_if_cancelled()
        headers = [("Host", "firecracker"), ("Content-Length", str(len(body)))]
        head = h11.Request(method=method, target=path, headers=headers)
        # h11 already counts the request as sent, so only the timeout may interrupt this.
        with trio.fail_after(_REQUEST_TIMEOUT_SECONDS, shield=True):
            await self._connection.send_events(head, h11.Data(body), h11.EndOfMessage())
        return await self._receive_response()

    async def _receive_response(self) -> tuple[int, bytes]:
        head, body = await self._connection.receive_response(_MAX_RESPONSE_BYTES)
        self._connection.protocol.start_next_cycle()
        return head.status_code if head else 0, body
