"""The calls that stream a process's output, and the offsets at which the next stream starts.

The guest cannot know how much of a stream a client had consumed when it disconnected, so the next
stream replays it. The exception is a stream that a capture ends: the node delivers all of its data
and then an error, so the next stream continues at exactly the offsets where that one ended.
"""

import time
from collections.abc import Callable
from functools import partial

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall, convert_to_failure
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.output_log import ProcessOutput
from agentenv.guest.workload_cgroup import WorkloadCgroup

_RECONNECT_TIMEOUT_SECONDS = 5
_TERMINAL_IDLE_SECONDS = 1


class _OutputReader:
    """One attached call and its position in the output."""

    def __init__(self, call: IncomingCall, offsets: dict[int, int]) -> None:
        self.call = call
        self.offsets = dict(offsets)
        """The end offset of the data that has been passed to `call`, by frame kind."""
        self.is_caught_up = False
        self.last_active_at = time.monotonic()

    def send_data(self, frame_kind: int, data: bytes) -> None:
        self.offsets[frame_kind] += len(data)
        self.call.send_data(frame_kind, data)

    def get_sent_offset(self, frame_kind: int) -> int:
        """Return the end offset of the data that was sent, excluding frames that await credit."""
        pending_bytes = sum(
            len(payload)
            for pending_kind, payload in self.call.pending_frames
            if pending_kind == frame_kind
        )
        return self.offsets[frame_kind] - pending_bytes


class OutputBroadcaster:
    """Sends `output` to any number of calls.

    `on_stall_change` is called when `is_stalled` may have changed.
    """

    def __init__(
        self,
        loop: EventLoop,
        cgroup: WorkloadCgroup,
        output: ProcessOutput,
        on_stall_change: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._cgroup = cgroup
        self._output = output
        self._on_stall_change = on_stall_change
        self._readers: list[_OutputReader] = []
        self._resume_offsets = dict.fromkeys(output.logs_by_kind, 0)
        self._outcome: protocol.GuestReply | None = None
        self._reconnect_timer_id = 0

    def __len__(self) -> int:
        return len(self._readers)

    @property
    def is_stalled(self) -> bool:
        """Whether reading the process's output must pause, so that a slow reader loses no data."""
        return bool(self._reconnect_timer_id) or any(
            reader.call.pending_frames for reader in self._readers
        )

    def attach_call(self, call: IncomingCall, pid: int) -> None:
        """Stream the retained and future output of process `pid` on `call`.

        Raises:
            CallError: Output after the resume offsets was dropped (`data_loss`). The next call
                starts at the oldest retained byte.
        """
        for reader in self._readers:
            self._commit_terminal_offset_if_idle(reader)
        self._loop.cancel_timer(self._reconnect_timer_id)
        self._reconnect_timer_id = 0
        if gaps := self._output.describe_gaps(self._resume_offsets):
            for frame_kind, log in self._output.logs_by_kind.items():
                self._resume_offsets[frame_kind] = max(
                    self._resume_offsets[frame_kind], log.start_offset
                )
            # Stall the process, or it could overwrite more output before the client reconnects.
            self._reconnect_timer_id = self._loop.call_later(
                _RECONNECT_TIMEOUT_SECONDS, self._handle_reconnect_timeout
            )
            self._on_stall_change()
            raise CallError(
                "data_loss", f"process {pid} lost output: {gaps}; connect again to read the rest"
            )
        call.send_event(protocol.ProcessStarted(pid))
        reader = _OutputReader(call, self._resume_offsets)
        self._readers.append(reader)
        call.on_drained = partial(self._send_retained_output, reader)
        call.on_abort = partial(self._detach_reader, reader)
        self._send_retained_output(reader)

    def publish_output(self, frame_kind: int, data: bytes) -> None:
        """Send `data` to the readers that are caught up, and append it to the log."""
        is_sent = False
        for reader in self._readers:
            if frame_kind == protocol.FRAME_TERMINAL:
                self._commit_terminal_offset_if_idle(reader)
                reader.last_active_at = time.monotonic()
            if reader.is_caught_up:
                reader.send_data(frame_kind, data)
                is_sent = True
        self._output.append(frame_kind, data, is_sent=is_sent)

    def finish_all_calls(self, outcome: protocol.GuestReply) -> None:
        """End every current and future stream with `outcome`, after all of the output."""
        self._outcome = outcome
        for reader in list(self._readers):
            self._send_retained_output(reader)

    def finish_call(self, call: IncomingCall, outcome: protocol.GuestReply) -> None:
        """End the stream of `call` now, if it is still attached."""
        for reader in self._readers:
            if reader.call is call:
                self._readers.remove(reader)
                call.finish(outcome)
                self._on_stall_change()
                return

    def _send_retained_output(self, reader: _OutputReader) -> None:
        call = reader.call
        outcome = self._outcome
        reader.last_active_at = time.monotonic()
        try:
            while not (reader.is_caught_up or call.pending_frames):
                if gaps := self._output.describe_gaps(reader.offsets):
                    raise CallError("data_loss", f"output was dropped during its replay: {gaps}")
                if chunk := self._output.read_next_chunk(reader.offsets):
                    frame_kind, data = chunk
                    reader.send_data(frame_kind, data)
                else:
                    reader.is_caught_up = True
        except (OSError, CallError) as error:
            self.finish_call(call, convert_to_failure(error))
            return
        # Without credit the result would be queued after the reader is removed, so if a capture
        # then ended the call, `_detach_reader` could not record its offsets.
        if outcome and call.has_credit:
            self.finish_call(call, outcome)
        else:
            self._on_stall_change()

    def _detach_reader(self, reader: _OutputReader) -> None:
        if reader not in self._readers:
            return
        if self._cgroup.is_freeze_requested:  # A new session ends every call of the old one.
            for frame_kind, offset in self._resume_offsets.items():
                sent_offset = min(
                    attached_reader.get_sent_offset(frame_kind) for attached_reader in self._readers
                )
                self._resume_offsets[frame_kind] = max(offset, sent_offset)
            self._readers.clear()
        else:
            self._commit_terminal_offset_if_idle(reader)
            self._readers.remove(reader)
        self._on_stall_change()

    def _commit_terminal_offset_if_idle(self, reader: _OutputReader) -> None:
        """Advance a terminal's resume offset to that of `reader` once its stream has been idle.

        Replaying a whole session would make the client's terminal respond to old queries again.
        """
        if (
            protocol.FRAME_TERMINAL in reader.offsets
            and not reader.call.pending_frames
            and time.monotonic() > reader.last_active_at + _TERMINAL_IDLE_SECONDS
        ):
            self._resume_offsets = dict(reader.offsets)

    def _handle_reconnect_timeout(self) -> None:
        self._reconnect_timer_id = 0
        self._on_stall_change()
