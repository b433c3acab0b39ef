"""The guest side of a call: flow control, completion, and conversion of errors to failures."""

import errno
import time
from collections import deque
from collections.abc import Callable, Generator

from agentenv.guest import protocol
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.transport import HostTransport

_TIME_SLICE_SECONDS = 0.02
_ERROR_CODES_BY_ERRNO = {
    errno.ENOENT: "not_found",
    errno.ENOSPC: "no_space",
    errno.EDQUOT: "no_space",
    **dict.fromkeys((errno.EAGAIN, errno.ENOMEM, errno.EMFILE), "resource_exhausted"),
    **dict.fromkeys(
        (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.E2BIG),
        "invalid_argument",
    ),
}


class CallError(Exception):
    """Fails a call. Its two arguments are the `code` and the `message` of `CallFailed`."""


def convert_to_failure(error: Exception) -> protocol.CallFailed:
    """Return the reply that reports `error` to the node."""
    if isinstance(error, CallError):
        return protocol.CallFailed(*error.args)
    if isinstance(error, OSError):
        error_code = _ERROR_CODES_BY_ERRNO.get(error.errno or 0, "internal")
        return protocol.CallFailed(error_code, str(error))
    if isinstance(error, ValueError):  # A path, argument or environment variable contains a NUL.
        return protocol.CallFailed("invalid_argument", str(error))
    return protocol.CallFailed("internal", repr(error))


def _noop(*_: bytes) -> None:
    pass


class IncomingCall:
    """One call from the node. It is registered in `calls_by_id` until it ends.

    A handler subscribes to the call's events by setting the `on_*` callbacks.
    """

    def __init__(
        self, transport: HostTransport, calls_by_id: dict[int, "IncomingCall"], call_id: int
    ) -> None:
        self.pending_frames: deque[tuple[int, bytes]] = deque()
        """The kinds and payloads of frames that wait for credit.

        While it is not empty, the producer should stop until `on_drained` is called.
        """
        self.on_data: Callable[[bytes], None] = _noop
        """The callback for each data frame from the node."""
        self.on_end: Callable[[], None] = _noop
        """The callback for the end of the node's data."""
        self.on_drained: Callable[[], None] = _noop
        """The callback for new credit that leaves `pending_frames` empty."""
        self.on_abort: Callable[[], None] = _noop
        """The callback that releases the handler's resources if the call is aborted."""
        self._transport = transport
        self._call_id = call_id
        self._credit_bytes = protocol.WINDOW_BYTES
        self._calls_by_id = calls_by_id
        calls_by_id[call_id] = self

    @property
    def has_credit(self) -> bool:
        """Whether the next frame is sent immediately instead of queued in `pending_frames`."""
        return self._credit_bytes > 0

    def send_data(self, frame_kind: int, data: bytes) -> None:
        """Send `data` in frames of `frame_kind`, and queue the frames that exceed the credit."""
        self.pending_frames.extend(
            (frame_kind, payload) for payload in protocol.split_payloads(data)
        )
        self._send_pending_frames()

    def send_event(self, event: protocol.GuestReply) -> None:
        """Send `event` without ending the call."""
        self.send_data(protocol.FRAME_EVENT, protocol.encode_message(event))

    def grant_credit(self, size_bytes: int) -> None:
        """Allow the node to send `size_bytes` more bytes on this call."""
        if size_bytes:
            self._transport.send(
                protocol.encode_frame(protocol.FRAME_CREDIT, self._call_id, b"%d" % size_bytes)
            )

    def finish(self, result: protocol.GuestReply) -> None:
        """Clear the callbacks, and end the call with `result` after all pending frames."""
        self.on_data = self.on_end = self.on_drained = self.on_abort = _noop
        frame_kind = (
            protocol.FRAME_FAILURE
            if isinstance(result, protocol.CallFailed)
            else protocol.FRAME_RESULT
        )
        self.send_data(frame_kind, protocol.encode_message(result))

    def run_generator(self, loop: EventLoop, generator: Generator[None]) -> None:
        """Run `generator` on `loop` in time slices, and pause it while frames wait for credit."""

        def run_time_slice() -> None:
            self.on_drained = _noop
            deadline = time.monotonic() + _TIME_SLICE_SECONDS
            try:
                for _ in generator:
                    if self.pending_frames:
                        self.on_drained = run_time_slice
                        return
                    if time.monotonic() > deadline:
                        loop.call_later(0, run_time_slice)
                        return
            except Exception as error:
                self.abort(error)

        self.on_abort = generator.close
        run_time_slice()

    def add_credit(self, credit_bytes: int) -> None:
        """Extend the send window by `credit_bytes`, and send the pending frames that it allows."""
        self._credit_bytes += credit_bytes
        self._send_pending_frames()
        if not self.pending_frames:
            self.on_drained()

    def abort(self, error: Exception | None = None) -> None:
        """Fail the call with `error`. If that is None, the node canceled it and gets no reply."""
        try:
            self.on_abort()
        finally:
            if error:
                self.finish(convert_to_failure(error))
            else:
                del self._calls_by_id[self._call_id]
                self._credit_bytes = 0  # Send nothing more: the node may reuse `_call_id`.

    def _send_pending_frames(self) -> None:
        while self.pending_frames and self._credit_bytes > 0:
            frame_kind, payload = self.pending_frames.popleft()
            self._credit_bytes -= len(payload) + protocol.FRAME_OVERHEAD_BYTES
            self._transport.send(protocol.encode_frame(frame_kind, self._call_id, payload))
            if frame_kind in (protocol.FRAME_RESULT, protocol.FRAME_FAILURE):
                self._calls_by_id.pop(self._call_id, None)
