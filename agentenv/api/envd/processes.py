"""Implements envd's `process.Process` service."""

import base64
import json
import shlex
import signal
from typing import Annotated

from attrs import field, frozen
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv import connect_framing
from agentenv.api.envd import command_output, rpc
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError, UnsupportedError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestChannel, decode_reply
from agentenv.validation import json_key, make_range_validator

_SIGNALS_BY_NAME = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}
_STREAM_NAMES_BY_FRAME_KIND = {
    frame_kind: name.encode() for frame_kind, name in protocol.STREAM_NAMES_BY_KIND.items()
}
_KEEPALIVE_MESSAGE: object = {"event": {"keepalive": {}}}


@frozen
class _PtySize:
    cols: Annotated[int, json_key("cols")] = field(
        default=0, validator=make_range_validator(0, 65535)
    )
    rows: Annotated[int, json_key("rows")] = field(
        default=0, validator=make_range_validator(0, 65535)
    )


@frozen
class _PtyOptions:
    size: Annotated[_PtySize, json_key("size")] = _PtySize()


@frozen
class _ProcessConfig:
    cmd: Annotated[str, json_key("cmd")]
    args: Annotated[list[str], json_key("args")] = field(factory=list)
    envs: Annotated[dict[str, str], json_key("envs")] = field(factory=dict)
    cwd: Annotated[str, json_key("cwd")] = ""


@frozen
class _StartProcessRequest:
    process: Annotated[_ProcessConfig, json_key("process")]
    pty: Annotated[_PtyOptions | None, json_key("pty")] = None
    tag: Annotated[str | None, json_key("tag")] = None
    open_stdin: Annotated[bool, json_key("stdin")] = True


@frozen
class _ProcessSelector:
    pid: Annotated[int, json_key("pid")] = 0
    tag: Annotated[str | None, json_key("tag")] = None


@frozen
class _ProcessRequest:
    process: Annotated[_ProcessSelector, json_key("process")]

    @property
    def selector(self) -> int | str:
        """The process's tag if the request has one, and otherwise its PID."""
        return self.process.pid if self.process.tag is None else self.process.tag


@frozen
class _SendSignalRequest(_ProcessRequest):
    signal_name: Annotated[str, json_key("signal")]


@frozen
class _ProcessInput:
    stdin_base64: Annotated[str, json_key("stdin")] = ""
    pty_base64: Annotated[str | None, json_key("pty")] = None


@frozen
class _SendInputRequest(_ProcessRequest):
    input: Annotated[_ProcessInput, json_key("input")]


@frozen
class _ResizePtyRequest(_ProcessRequest):
    pty: Annotated[_PtyOptions, json_key("pty")]


@frozen
class _InputDataEvent:
    input: Annotated[_ProcessInput, json_key("input")]


@frozen
class _StreamInputRequest:
    start: Annotated[_ProcessRequest | None, json_key("start")] = None
    data: Annotated[_InputDataEvent | None, json_key("data")] = None
    keepalive: Annotated[dict[str, str] | None, json_key("keepalive")] = None


async def start_process(channel: GuestChannel) -> Response:
    """Handle `Start`: start a process, and stream its PID, output and exit status."""
    body = await rpc.read_single_frame(_StartProcessRequest)
    guest_request = protocol.StartProcess(
        cmd=body.process.cmd,
        args=body.process.args,
        envs=body.process.envs,
        cwd=body.process.cwd or request.template_defaults.workdir,
        user=rpc.get_basic_auth_user(),
        tag=body.tag,
        open_stdin=body.open_stdin,
        # The timeout limits the process's lifetime. The guest enforces it even without a client.
        timeout_ms=rpc.get_timeout_ms(),
        terminal_size=(body.pty.size.cols, body.pty.size.rows) if body.pty else None,
    )
    event_log = request.sandbox.event_log
    drop_detector = command_output.DroppedOutputDetector(request.sandbox, channel, body.tag)

    def translate_and_log_frame(frame: protocol.Frame, *, is_first: bool) -> bytes:
        if is_first:
            drop_detector.record_start(decode_reply(frame, protocol.ProcessStarted))
            command_line = shlex.join([guest_request.cmd, *guest_request.args])
            event_log.add_entry(f"process {drop_detector.pid} started: {command_line}")
        elif frame.kind == protocol.FRAME_RESULT:
            status = _format_exit_status(decode_reply(frame, protocol.ProcessExited).exit_code)
            event_log.add_entry(f"process {drop_detector.pid} ended: {status}")
        return _translate_process_frame(frame, is_first=is_first)

    return rpc.make_stream_response(
        channel,
        guest_request,
        translate_and_log_frame,
        keepalive_message=_KEEPALIVE_MESSAGE,
        timeout_ms=None,
        on_close=drop_detector.record_drop_unless_replayable,
    )


async def attach_to_process(channel: GuestChannel) -> Response:
    """Handle `Connect`: stream the output and exit status of an existing process."""
    body = await rpc.read_single_frame(_ProcessRequest)
    command_output.raise_if_output_dropped(request.sandbox, body.selector)
    drop_detector = command_output.DroppedOutputDetector(request.sandbox, channel, body.process.tag)

    def translate_frame(frame: protocol.Frame, *, is_first: bool) -> bytes:
        if is_first:
            drop_detector.record_start(decode_reply(frame, protocol.ProcessStarted))
        return _translate_process_frame(frame, is_first=is_first)

    return rpc.make_stream_response(
        channel,
        protocol.AttachProcess(body.selector),
        translate_frame,
        keepalive_message=_KEEPALIVE_MESSAGE,
        timeout_ms=rpc.get_timeout_ms(),
        on_close=drop_detector.record_drop_unless_replayable,
    )


def _translate_process_frame(frame: protocol.Frame, *, is_first: bool) -> bytes:
    event: dict[str, object]
    if is_first:
        event = {"start": {"pid": decode_reply(frame, protocol.ProcessStarted).pid}}
    elif stream_name := _STREAM_NAMES_BY_FRAME_KIND.get(frame.kind):
        return b'{"event":{"data":{"%s":"%s"}}}' % (stream_name, base64.b64encode(frame.payload))
    else:
        exit_code = decode_reply(frame, protocol.ProcessExited).exit_code
        event = {"end": _serialize_end_event(exit_code)}
    return json.dumps({"event": event}).encode()


def _format_exit_status(exit_code: int) -> str:
    """Return envd's status text for `exit_code`. A negative code is a negated signal number."""
    if exit_code >= 0:
        return f"exit status {exit_code}"
    signal_number = -exit_code
    is_valid_signal = signal_number in signal.valid_signals()
    description = signal.strsignal(signal_number) if is_valid_signal else None
    return f"signal: {(description or 'unknown').lower()}"


def _serialize_end_event(exit_code: int) -> dict[str, object]:
    status = _format_exit_status(exit_code)
    end_event = {"exitCode": max(exit_code, -1), "exited": exit_code >= 0, "status": status}
    return end_event | ({"error": status} if exit_code else {})


def _serialize_process(process: protocol.ProcessInfo) -> dict[str, object]:
    config: dict[str, object] = {"cmd": process.cmd, "args": process.args, "envs": process.envs}
    if process.cwd:
        config["cwd"] = process.cwd
    return {"pid": process.pid, "config": config, **({"tag": process.tag} if process.tag else {})}


async def list_processes(channel: GuestChannel) -> Response:
    """Handle `List`: respond with the running processes that clients have started."""
    return await rpc.make_list_response(
        channel, protocol.ListProcesses(), protocol.ProcessInfo, "processes", _serialize_process
    )


async def send_signal(channel: GuestChannel) -> Response:
    """Handle `SendSignal`: send SIGKILL or SIGTERM to a process."""
    body = await rpc.read_message(_SendSignalRequest)
    if body.signal_name not in _SIGNALS_BY_NAME:
        raise UnsupportedError(
            f"signal must be one of {', '.join(_SIGNALS_BY_NAME)}, not {body.signal_name!r:.100}"
        )
    guest_request = protocol.SignalProcess(body.selector, _SIGNALS_BY_NAME[body.signal_name])
    await channel.send_request(guest_request, protocol.Done)
    return make_json_response(200, {})


async def resize_pty(channel: GuestChannel) -> Response:
    """Handle `Update`: set the size of a process's terminal."""
    body = await rpc.read_message(_ResizePtyRequest)
    guest_request = protocol.ResizeTerminal(body.selector, body.pty.size.cols, body.pty.size.rows)
    await channel.send_request(guest_request, protocol.Done)
    return make_json_response(200, {})


async def send_input(channel: GuestChannel) -> Response:
    """Handle `SendInput`: write to a process's standard input or terminal."""
    body = await rpc.read_message(_SendInputRequest)
    await _write_process_input(channel, body.selector, body.input)
    return make_json_response(200, {})


async def stream_input(channel: GuestChannel) -> Response:
    """Handle `StreamInput`: write each data message to a process as soon as it arrives."""
    selector = None
    async for message in rpc.read_frames(_StreamInputRequest):
        if message.start:
            selector = message.start.selector
        if message.data:
            if selector is None:
                raise InvalidArgumentError("the stream has a data message before its start message")
            await _write_process_input(channel, selector, message.data.input)
    return TrioResponse(
        connect_framing.encode_frame(b"{}") + connect_framing.encode_end_frame(),
        content_type=connect_framing.STREAM_CONTENT_TYPE,
    )


async def close_stdin(channel: GuestChannel) -> Response:
    """Handle `CloseStdin`: close a process's standard input."""
    body = await rpc.read_message(_ProcessRequest)
    await _write_process_input(channel, body.selector, _ProcessInput(), should_close=True)
    return make_json_response(200, {})


async def _write_process_input(
    channel: GuestChannel,
    selector: int | str,
    process_input: _ProcessInput,
    *,
    should_close: bool = False,
) -> None:
    try:
        data = base64.b64decode(
            process_input.pty_base64 or process_input.stdin_base64, validate=True
        )
    except ValueError:
        raise InvalidArgumentError("the input is not valid base64") from None
    guest_request = protocol.WriteStdin(
        selector, close_stdin=should_close, to_terminal=process_input.pty_base64 is not None
    )
    with channel.open_call(guest_request) as call:
        await call.send_data(data)
        call.send_eof()
        await call.receive_reply(protocol.Done)
