"""The node's end of the channel to a guest. Everything that arrives on it is untrusted."""

import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import cattrs
import trio

from agentenv import validation
from agentenv.concurrency import open_background_group
from agentenv.errors import AgentEnvError, InvalidArgumentError
from agentenv.guest import protocol
from agentenv.network.rate_limiter import RateLimiter
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.vmm.interface import GuestConnector

MAX_CONCURRENT_CALLS = 1024
MAX_UNSENT_BYTES = 32 << 20
_MAX_ERROR_MESSAGE_LENGTH = 8192
_SEND_CHUNK_BYTES = 128 << 10
_RECEIVE_BUFFER_BYTES = 256 << 10
_MIN_BULK_BYTES = 4 << 10
_MAX_CREDIT_DIGITS = 20
_DATA_FRAME_TYPES = protocol.FRAME_DATA, protocol.FRAME_STDERR, protocol.FRAME_TERMINAL

# Rate limiter costs. Each is a multiple of the CPU time that the node needs for the work.
# Bulk data on an open call has no cost.
_READ_COST_SECONDS = 200e-6
_FRAME_COST_SECONDS = 20e-6
_UNUSED_BYTE_COST_SECONDS = 20e-9
_MESSAGE_COST_SECONDS = 500e-6
_EVENT_BYTE_COST_SECONDS = 200e-9

_converter = validation.make_strict_converter()


class GuestError(AgentEnvError):
    """A call failed inside the guest."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def decode_reply[R: protocol.GuestReply](frame: protocol.Frame, reply_type: type[R]) -> R:
    """Decode `frame` as `reply_type`. Raises `GuestError` if it is malformed or of another type."""
    expected_name, keys = protocol.MESSAGE_FORMATS[reply_type]
    try:
        message_name, fields = validation.parse_json(frame.payload)
        if (
            frame.kind in (protocol.FRAME_EVENT, protocol.FRAME_RESULT, protocol.FRAME_FAILURE)
            and message_name == expected_name
        ):
            return _converter.structure([fields[key] for key in keys], reply_type)
    except ValueError, TypeError, KeyError, InvalidArgumentError, cattrs.BaseValidationError:
        pass
    raise GuestError("internal", f"the guest's reply is not a valid {expected_name} message")


def _get_cost_seconds(frame: protocol.Frame) -> float:
    if frame.kind in _DATA_FRAME_TYPES:
        return _MESSAGE_COST_SECONDS if len(frame.payload) < _MIN_BULK_BYTES else 0
    return _MESSAGE_COST_SECONDS + len(frame.payload) * _EVENT_BYTE_COST_SECONDS


class GuestCall:
    """One request on a `GuestChannel`, with its frames in both directions and its flow control."""

    def __init__(self, channel: GuestChannel, call_id: int) -> None:
        self._channel = channel
        self._call_id = call_id
        self._frames: deque[protocol.Frame] = deque()
        self._waiters = trio.lowlevel.ParkingLot()
        self._acknowledged_bytes = 0
        self._credit_bytes = protocol.WINDOW_BYTES
        self._consumed_bytes = 0
        self._is_complete = False

    @property
    def is_complete(self) -> bool:
        """Whether the call's result or failure has arrived."""
        return self._is_complete

    @property
    def unread_output_bytes(self) -> int:
        """The number of received output bytes that `receive_frame` has not yet returned."""
        return sum(len(frame.payload) for frame in self._frames if frame.kind in _DATA_FRAME_TYPES)

    async def receive_frame(self, *, is_rate_limited: bool = True) -> protocol.Frame:
        """Return the next frame. Only a caller that reads a bounded amount may skip rate limiting.

        Raises:
            GuestError: The call failed, or has no more frames.
            DisconnectedError: The channel is closed, and all received frames have been returned.
        """
        while not self._frames:
            if self._is_complete:
                raise GuestError("internal", "the guest ended the call before the expected frame")
            await self._wait_for_frame()
        # Once the call is complete or the channel is closed, at most one window of frames remains
        # and no more credit is sent, so rate limiting is unnecessary.
        if not self._is_complete:
            is_rate_limited = is_rate_limited and not self._channel.closed.is_set()
            if is_rate_limited and (cost_seconds := _get_cost_seconds(self._frames[0])):
                await self._channel.relay_rate_limiter.acquire(cost_seconds)
            await self._channel.wait_for_buffer_space()
        frame = self._pop_coalesced_frame()
        if frame.kind == protocol.FRAME_FAILURE:
            code, message = decode_reply(frame, protocol.CallFailed)
            raise GuestError(code, message[:_MAX_ERROR_MESSAGE_LENGTH])
        if self._consumed_bytes >= protocol.WINDOW_BYTES // 4 and not self._is_complete:
            self._channel.enqueue_frames(
                protocol.encode_frame(
                    protocol.FRAME_CREDIT, self._call_id, b"%d" % self._consumed_bytes
                )
            )
            self._credit_bytes += self._consumed_bytes
            self._consumed_bytes = 0
        return frame

    def _pop_coalesced_frame(self) -> protocol.Frame:
        """Pop a frame, merging small data frames so that rate limiting does not cap throughput."""
        frame = self._frames.popleft()
        payloads = [frame.payload]
        size_bytes = len(frame.payload)
        while frame.kind in _DATA_FRAME_TYPES and size_bytes < _MIN_BULK_BYTES and self._frames:
            if self._frames[0].kind != frame.kind:
                break
            payloads.append(self._frames.popleft().payload)
            size_bytes += len(payloads[-1])
        self._consumed_bytes += size_bytes + len(payloads) * protocol.FRAME_OVERHEAD_BYTES
        return frame._replace(payload=b"".join(payloads))

    async def receive_reply[R: protocol.GuestReply](self, reply_type: type[R]) -> R:
        """Receive the next frame, and decode it as `reply_type`."""
        return decode_reply(await self.receive_frame(), reply_type)

    async def send_data(self, data: bytes) -> None:
        """Send `data` with backpressure. Raises `GuestError` if the call has already failed."""
        for offset in range(0, len(data), _SEND_CHUNK_BYTES):
            await self._channel.wait_until_drained()
            if self._is_complete:
                await self.receive_frame()
            self.send_data_nowait(data[offset : offset + _SEND_CHUNK_BYTES])

    def send_data_nowait(self, data: bytes) -> None:
        """Queue `data` without backpressure."""
        for payload in protocol.split_payloads(data):
            self._channel.enqueue_frames(
                protocol.encode_frame(protocol.FRAME_DATA, self._call_id, payload)
            )

    async def wait_for_acknowledgment(self, byte_count: int) -> bool:
        """Wait until the guest has consumed `byte_count` bytes. Return False if the call ends."""
        await self._channel.wait_until_drained()
        while self._acknowledged_bytes < byte_count and not self._is_complete:
            await self._wait_for_frame()
        return not self._is_complete

    async def _wait_for_frame(self) -> None:
        self._channel.raise_if_closed()
        await self._waiters.park()

    def send_eof(self) -> None:
        """Tell the guest that the call has no more input."""
        self._channel.enqueue_frames(protocol.encode_frame(protocol.FRAME_END, self._call_id))

    def _deliver_frame(self, frame: protocol.Frame) -> int:
        """Process a frame from the guest, and return the number of payload bytes that it queued."""
        if self._is_complete:
            return 0
        if frame.kind == protocol.FRAME_CREDIT and frame.payload[:_MAX_CREDIT_DIGITS].isdigit():
            self._acknowledged_bytes += int(frame.payload[:_MAX_CREDIT_DIGITS])
            self._wake_waiters()
            return 0
        if self._credit_bytes <= 0:
            raise protocol.ProtocolError("a call exceeded its flow control window")
        self._credit_bytes -= len(frame.payload) + protocol.FRAME_OVERHEAD_BYTES
        self._append_frame(frame)
        return len(frame.payload)

    def _append_frame(self, frame: protocol.Frame) -> None:
        self._is_complete |= frame.kind in (protocol.FRAME_RESULT, protocol.FRAME_FAILURE)
        self._frames.append(frame)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._waiters.unpark_all()


async def _get_default_eof_message() -> str:
    return DisconnectReason.VM_FAILED.value


class GuestChannel:
    """Multiplexes calls to the guest agent over one byte stream."""

    def __init__(
        self,
        connect: GuestConnector,
        nursery: trio.Nursery,
        describe_eof: Callable[[], Awaitable[str]] = _get_default_eof_message,
    ) -> None:
        """If the guest's stream ends, calls fail with the reason that `describe_eof` returns."""
        self._describe_eof = describe_eof
        self.closed = trio.Event()
        self._close_reason = DisconnectReason.VM_FAILED
        self.close_message = ""
        self.relay_rate_limiter = RateLimiter()
        """The limiter for call output. The read loop has its own, so other calls do not wait."""
        self._read_rate_limiter = RateLimiter()
        self._nursery = nursery
        self._socket: socket.socket | None = None
        self._connection_scope = trio.CancelScope()
        self._decoder = protocol.FrameDecoder()
        self._calls_by_id: dict[int, GuestCall] = {}
        self.total_call_count = 0
        self._send_buffer = bytearray(protocol.SESSION_MARKER)
        self._deferred_buffer: bytearray | None = None
        """The frames that wait for `thaw_guest`, or None if the guest is not frozen."""
        self._send_pending = trio.Event()
        self._drain_waiters = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._run_connection, connect, self._connection_scope)

    async def freeze_guest(self, *, sync: bool) -> None:
        """Freeze the guest's workloads. With `sync`, the guest then syncs its file systems.

        Once this returns, no frame is in flight. New frames are deferred until `thaw_guest`.
        """
        with self._open_raw_call(
            protocol.FRAME_FREEZE, protocol.FREEZE_SYNC_PAYLOAD if sync else b""
        ) as call:
            self._deferred_buffer = self._deferred_buffer or bytearray()
            await call.receive_reply(protocol.Done)

    def thaw_guest(self, prepare_payload: bytes | None = None, *, was_frozen: bool = True) -> None:
        """Send `prepare_payload` if it is given, thaw the workloads, and send the deferred frames.

        `was_frozen` is whether the guest confirmed the freeze before it was last stopped.
        """
        deferred_frames = self._deferred_buffer or b""
        self._deferred_buffer = None
        if prepare_payload:
            self.send_notification(protocol.FRAME_PREPARE, prepare_payload)
        self.send_notification(
            protocol.FRAME_THAW, b"" if was_frozen else protocol.THAW_UNCONFIRMED_PAYLOAD
        )
        self.enqueue_frames(deferred_frames)

    def reconnect(self, connect: GuestConnector, *, was_frozen: bool) -> None:
        """Switch to a new stream. Unless the guest `was_frozen`, bytes were lost and calls fail."""
        self._connection_scope.cancel()
        self._socket = None
        self._connection_scope = trio.CancelScope()
        self._nursery.start_soon(self._run_connection, connect, self._connection_scope)
        if not was_frozen:
            self._send_buffer = bytearray(protocol.SESSION_MARKER)
            self._deferred_buffer = None
            self._decoder = protocol.FrameDecoder()
            self.fail_pending_calls()

    def fail_pending_calls(self) -> None:
        """End every call with an error, after a capture that may have lost frames in transit."""
        failure = protocol.CallFailed(
            "internal", "the guest was captured while it was unresponsive"
        )
        for call_id, call in self._calls_by_id.items():
            call._append_frame(
                protocol.Frame(protocol.FRAME_FAILURE, call_id, protocol.encode_message(failure))
            )

    def open_call(self, request: protocol.GuestRequest) -> AbstractContextManager[GuestCall]:
        """Send `request`, and return a context manager for its call.

        Exiting the context before the result has arrived cancels the call in the guest. Raises
        `GuestError` at `MAX_CONCURRENT_CALLS` or `MAX_UNSENT_BYTES`.
        """
        if len(self._calls_by_id) >= MAX_CONCURRENT_CALLS:
            limit_description = f"{MAX_CONCURRENT_CALLS} concurrent calls and streams"
        elif self._is_send_buffer_full:
            limit_description = f"{MAX_UNSENT_BYTES} bytes of requests that its guest has not read"
        else:
            return self._open_raw_call(protocol.FRAME_CALL, protocol.encode_message(request))
        raise GuestError(
            "resource_exhausted", f"the sandbox is at its limit of {limit_description}"
        )

    async def send_request[R: protocol.GuestReply](
        self, request: protocol.GuestRequest, reply_type: type[R]
    ) -> R:
        """Send `request`, and return its only reply. Raises `GuestError` if the call fails."""
        with self.open_call(request) as call:
            return await call.receive_reply(reply_type)

    async def send_control_frame(self, frame_type: int, payload: bytes) -> None:
        """Send a frame of `frame_type`, and wait for the guest's confirmation."""
        with self._open_raw_call(frame_type, payload) as call:
            await call.receive_reply(protocol.Done)

    @contextmanager
    def _open_raw_call(self, frame_type: int, payload: bytes) -> Iterator[GuestCall]:
        self.raise_if_closed()
        call_id = self.send_notification(frame_type, payload)
        call = GuestCall(self, call_id)
        self._calls_by_id[call_id] = call
        try:
            yield call
        finally:
            del self._calls_by_id[call_id]
            if not call._is_complete:
                self.enqueue_frames(protocol.encode_frame(protocol.FRAME_CANCEL, call_id))

    def send_notification(self, frame_type: int, payload: bytes = b"") -> int:
        """Start a call without waiting for its reply, and return its ID."""
        call_id = self.total_call_count % (1 << 32)
        self.total_call_count += 1
        try:
            self.enqueue_frames(protocol.encode_frame(frame_type, call_id, payload))
        except protocol.ProtocolError as error:
            raise InvalidArgumentError(str(error)) from None
        return call_id

    def raise_if_closed(self) -> None:
        """Raise the `DisconnectedError` for the close reason, if the channel is closed."""
        if self.closed.is_set():
            raise self._close_reason.create_error(self.close_message)

    def close(self, reason: DisconnectReason, message: str | None = None) -> None:
        """Close the channel, and wake all waiting calls. Only the first close sets the reason."""
        if not self.closed.is_set():
            self._close_reason = reason
            self.close_message = message or reason.value
            self.closed.set()
            self._drain_waiters.unpark_all()
            for call in self._calls_by_id.values():
                call._wake_waiters()

    def enqueue_frames(self, data: bytes | bytearray) -> None:
        """Queue complete frames. This never waits, so cancellation cannot truncate a frame."""
        if self._deferred_buffer is not None:
            self._deferred_buffer += data
        elif not self.closed.is_set():
            self._send_buffer += data
            self._flush_send_buffer()

    @property
    def _is_send_buffer_full(self) -> bool:
        unsent_bytes = len(self._send_buffer) + len(self._deferred_buffer or b"")
        return unsent_bytes >= MAX_UNSENT_BYTES and not self.closed.is_set()

    async def wait_for_buffer_space(self) -> None:
        """Wait until less than `MAX_UNSENT_BYTES` is queued, or the channel is closed."""
        while self._is_send_buffer_full:
            await self._drain_waiters.park()

    async def wait_until_drained(self) -> None:
        """Wait until all queued frames are sent. Raises `DisconnectedError` after a close."""
        while (self._send_buffer or self._deferred_buffer) and not self.closed.is_set():
            await self._drain_waiters.park()
        self.raise_if_closed()

    def _flush_send_buffer(self) -> None:
        try:
            if self._socket:
                del self._send_buffer[: self._socket.send(self._send_buffer)]
        except BlockingIOError:
            pass
        except OSError:
            # The read loop handles the disconnection, after it has read the remaining frames.
            self._send_buffer.clear()
        if self._send_buffer:
            self._send_pending.set()
        else:
            self._drain_waiters.unpark_all()

    async def _run_connection(
        self, connect: GuestConnector, cancel_scope: trio.CancelScope
    ) -> None:
        try:
            with cancel_scope:
                stream = await connect()
                self._socket = stream
                stream.setblocking(False)
                self._flush_send_buffer()
                async with open_background_group() as nursery:
                    nursery.start_soon(self._run_write_loop, stream)
                    await self._run_read_loop(stream)
        except protocol.ProtocolError as error:
            self.close(DisconnectReason.VM_FAILED, f"its guest violated the protocol: {error}")
        except OSError, ValueError, trio.ClosedResourceError:
            pass  # A socket that was closed locally raises one of the last two.
        # While the guest is frozen, a capture may end the stream, and `reconnect` then replaces it.
        if not cancel_scope.cancel_called and self._deferred_buffer is None:
            self.close(DisconnectReason.VM_FAILED, await self._describe_eof())

    async def _run_write_loop(self, stream: socket.socket) -> None:
        while True:
            await self._send_pending.wait()
            while self._send_buffer:
                await trio.lowlevel.wait_writable(stream)
                self._flush_send_buffer()
            self._send_pending = trio.Event()

    async def _run_read_loop(self, stream: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(stream)
            with suppress(BlockingIOError):
                if not (data := stream.recv(_RECEIVE_BUFFER_BYTES)):
                    return
                await self._read_rate_limiter.acquire(self._dispatch_frames(data))

    def _dispatch_frames(self, data: bytes) -> float:
        """Deliver the frames that `data` completes, and return the rate limiter cost in seconds.

        The bytes of an incomplete frame count as unused until the frame is delivered.
        """
        frames = self._decoder.feed(data)
        unused_bytes = len(data)
        for frame_type, call_id, payload in frames:
            if frame_type != protocol.FRAME_NEW_SESSION and call_id in self._calls_by_id:
                unused_bytes -= self._calls_by_id[call_id]._deliver_frame(
                    protocol.Frame(frame_type, call_id, payload)
                )
        return (
            _READ_COST_SECONDS
            + len(frames) * _FRAME_COST_SECONDS
            + unused_bytes * _UNUSED_BYTE_COST_SECONDS
        )
