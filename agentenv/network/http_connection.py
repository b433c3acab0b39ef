"""An HTTP/1.1 connection that sends and receives h11 events, so that bodies can be streamed."""

import math

import h11
import trio
from attrs import frozen

MAX_HEADER_BYTES = 1 << 17
CONNECTION_ERRORS = trio.BrokenResourceError, h11.ProtocolError
READ_SIZE_BYTES = 1 << 18


@frozen
class HttpConnection:
    """The client or server side of a connection. Its methods raise `CONNECTION_ERRORS`."""

    protocol: h11.Connection
    stream: trio.abc.Stream

    async def read(self) -> bytes:
        """Read up to `READ_SIZE_BYTES` from the stream without parsing. Return b"" at EOF."""
        return bytes(await self.stream.receive_some(READ_SIZE_BYTES))

    async def receive_event(self) -> object:
        """Return the next h11 event, and read from the stream as needed."""
        while (event := self.protocol.next_event()) is h11.NEED_DATA:
            self.protocol.receive_data(await self.read())
        return event

    async def receive_response(
        self, max_body_bytes: float = math.inf
    ) -> tuple[h11.Response | None, bytes]:
        """Return a response's head and body. The head is None if a cancelled call consumed it.

        Raises:
            h11.RemoteProtocolError: The response is malformed, or exceeds `max_body_bytes`.
        """
        head = None
        body = bytearray()
        while True:
            event = await self.receive_event()
            if isinstance(event, h11.EndOfMessage):
                return head, bytes(body)
            if isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data) and len(body) < max_body_bytes:
                body += event.data
            else:
                raise h11.RemoteProtocolError(f"unexpected {type(event).__name__} in a response")

    async def send_events(self, *events: h11.Event) -> None:
        """Serialize `events`, and send them in one write."""
        if data := b"".join(self.protocol.send(event) or b"" for event in events):
            await self.stream.send_all(data)

    async def wait_for_disconnect(self) -> None:
        """Return when the other side sends EOF, and buffer any pipelined request until then.

        Once `MAX_HEADER_BYTES` are buffered, this stops reading and waits until it is cancelled.
        """
        while len(self.protocol.trailing_data[0]) < MAX_HEADER_BYTES:
            data = await self.read()
            self.protocol.receive_data(data)
            if not data:
                return
        await trio.sleep_forever()
