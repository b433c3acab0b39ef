"""Serves a command's output by byte offset, and reports output that the node has dropped."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from attrs import define
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv.api.envd import downloads
from agentenv.api.http import request_parsing
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError, UnsupportedError
from agentenv.guest import protocol
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.vm.guest_channel import GuestCall, GuestChannel, GuestError

_MAX_DROP_RECORDS_PER_SANDBOX = 1024


def _supports_output_logs(sandbox: Sandbox) -> bool:
    return sandbox.record.snapshot.machine.boot.protocol_version >= protocol.OUTPUT_LOG_VERSION


async def read_output(sandbox: Sandbox, pid: str) -> Response:
    """Respond with the output of `pid` that the query's `stream`, `offset` and `limit` select.

    The status is 410 if `offset` is no longer retained, and 416 if it is beyond the end.

    Raises:
        InvalidArgumentError: `pid` or a query parameter is malformed.
        UnsupportedError: The guest agent of `sandbox` does not retain output.
    """
    stream = request.args.get("stream", "stdout")
    stream_names = protocol.STREAM_NAMES_BY_KIND.values()
    if stream not in stream_names:
        raise InvalidArgumentError(
            f"stream must be one of {', '.join(stream_names)}, not {stream!r:.100}"
        )
    if not (pid.isdecimal() and len(pid) <= 10):
        raise InvalidArgumentError(f"pid must be a number of at most 10 digits, not {pid!r:.100}")
    offset = int(request_parsing.get_query_number("offset", 0))
    max_bytes = int(request_parsing.get_query_number("limit", downloads.MAX_OFFSET))
    if not _supports_output_logs(sandbox):
        raise UnsupportedError(
            "this sandbox's guest agent is too old to retain output; "
            "rebuild its template, and create a sandbox from the new build"
        )
    channel = (await sandbox.ensure_running_vm()).channel
    guest_request = protocol.ReadOutput(int(pid), stream, offset, max_bytes)
    call = request.exit_stack.enter_context(channel.open_call(guest_request))
    retained_range = await call.receive_reply(protocol.OutputRange)
    start_offset = downloads.clamp_offset(retained_range.start_offset)
    end_offset = downloads.clamp_offset(retained_range.end_offset)
    response: Response
    if offset < start_offset:
        message = (
            f"offset={offset} was dropped: "
            f"{stream} is retained from offset {start_offset} to {end_offset}"
        )
        response = make_json_response(410, {"code": 410, "message": message})
    elif offset > end_offset:
        message = f"offset={offset} is beyond the {end_offset} bytes of {stream}"
        response = make_json_response(416, {"code": 416, "message": message})
    else:
        length_bytes = min(max_bytes, end_offset - offset)
        contents = downloads.iterate_call_data(call, length_bytes)
        response = TrioResponse(contents, content_type="application/octet-stream")
        response.content_length = length_bytes
    response.headers["Output-Start"] = str(start_offset)
    response.headers["Output-Length"] = str(end_offset)
    response.headers["Output-Complete"] = str(retained_range.is_final).lower()
    if retained_range.exit_code is not None:
        response.headers["Exit-Code"] = str(retained_range.exit_code)
    response.headers["Cache-Control"] = "no-store"
    return response


class _DroppedOutput(NamedTuple):
    pid: int
    tag: str | None
    size_bytes: int


_drops_by_sandbox = WeakKeyDictionary[Sandbox, list[_DroppedOutput]]()


@define
class DroppedOutputDetector:
    """Detects output that is queued in the node when its client disconnects, and is then lost.

    The guest replays such output, unless a pause has already ended the call or the guest agent
    is too old to retain output.
    """

    sandbox: Sandbox
    channel: GuestChannel
    tag: str | None
    pid: int = 0
    """The process ID, or 0 until `record_start` is called."""

    def record_start(self, started: protocol.ProcessStarted) -> None:
        """Record the process ID from the guest's first reply."""
        self.pid = started.pid

    def record_drop_unless_replayable(self, call: GuestCall) -> None:
        """Record the unread output of `call` as dropped, unless the guest will replay it."""
        if not (unread_bytes := call.unread_output_bytes):
            return
        was_ended_by_capture = self.channel.closed.is_set() and not call.is_complete
        if was_ended_by_capture or not _supports_output_logs(self.sandbox):
            drops = _drops_by_sandbox.setdefault(self.sandbox, [])
            drops.append(_DroppedOutput(self.pid, self.tag, unread_bytes))
            del drops[:-_MAX_DROP_RECORDS_PER_SANDBOX]


def raise_if_output_dropped(sandbox: Sandbox, selector: int | str) -> None:
    """Raise `GuestError` once if a drop is recorded for `selector`, which is a PID or a tag."""
    drops = _drops_by_sandbox.get(sandbox, [])
    matching_drops = [drop for drop in drops if selector in (drop.pid, drop.tag)]
    if not matching_drops:
        return
    _drops_by_sandbox[sandbox] = [drop for drop in drops if drop not in matching_drops]
    pid = matching_drops[0].pid
    dropped_bytes = sum(drop.size_bytes for drop in matching_drops)
    hint = "connect again to read the remaining output"
    if _supports_output_logs(sandbox):
        hint += f", or use GET /sandboxes/{sandbox.record.id}/commands/{pid}/output"
    cause = f"a client disconnected with at least {dropped_bytes} bytes unread"
    raise GuestError("data_loss", f"process {pid} lost output: {cause}; {hint}")
