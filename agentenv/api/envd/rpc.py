"""Connect RPC support for envd's services: request parsing, and list and stream responses."""

import json
import math
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import attrs
import cattrs.gen
import trio
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv import connect_framing, validation
from agentenv.api.envd import stream_flush
from agentenv.api.http import error_responses, request_parsing
from agentenv.api.http.quart_adapter import request
from agentenv.errors import AgentEnvError, GuestTimeoutError, InvalidArgumentError, UnsupportedError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestCall, GuestChannel, decode_reply

MAX_BODY_BYTES = 16 << 20
FIRST_FRAME_TIMEOUT_SECONDS = 120
"""The timeout for the guest's first frame of a stream."""
_DEFAULT_KEEPALIVE_INTERVAL_SECONDS = 90
_MAX_LIST_BYTES = 32 << 20
_TIME_SLICE_SECONDS = 0.005
_INTER_SLICE_SLEEP_SECONDS = 0.001


def _make_structure_hook(
    message_type: type, converter: cattrs.Converter
) -> Callable[[Any, Any], Any]:
    """Return a hook that accepts snake case and camel case keys, as Protobuf's JSON does."""
    structure_fields: Any = cattrs.gen.make_dict_structure_fn(message_type, converter)
    keys_by_proto_name = {
        re.sub("[A-Z]", r"_\g<0>", key).lower(): key
        for key in map(validation.get_json_key, attrs.fields(message_type))
    }

    def structure_message(fields: object, _: object) -> Any:
        if not isinstance(fields, dict):
            raise InvalidArgumentError("expected an object")
        return structure_fields(
            {keys_by_proto_name.get(name, name): value for name, value in fields.items()}
        )

    return structure_message


# Like envd, the converter ignores unknown fields, which a newer SDK may send.
_converter = validation.make_strict_converter(forbid_extra_keys=False)
_converter.register_structure_hook_factory(attrs.has, _make_structure_hook)


def _parse_message[T](message: bytes, message_type: type[T]) -> T:
    return validation.structure_object(
        _converter, request_parsing.parse_json(message), message_type, "invalid request"
    )


def _require_content_type(expected: str) -> None:
    if request.mimetype != expected:
        raise UnsupportedError(f"Content-Type must be {expected}, not {request.mimetype!r:.100}")


async def read_message[T](message_type: type[T]) -> T:
    """Read the JSON body of a unary request as `message_type`."""
    _require_content_type("application/json")
    return _parse_message(await request_parsing.read_body(MAX_BODY_BYTES), message_type)


async def read_frames[T](message_type: type[T]) -> AsyncIterator[T]:
    """Yield each Connect frame of a streaming request as `message_type`."""
    _require_content_type(connect_framing.STREAM_CONTENT_TYPE)
    decoder = connect_framing.ConnectFrameDecoder(MAX_BODY_BYTES)
    async for chunk in request.body_chunks:
        for message in decoder.feed(chunk):
            yield _parse_message(message, message_type)
    decoder.close()


async def read_single_frame[T](message_type: type[T]) -> T:
    """Read the request's only Connect frame as `message_type`, or raise `InvalidArgumentError`."""
    messages: list[T] = []
    async for message in read_frames(message_type):
        if messages:
            raise InvalidArgumentError("the request has more than one Connect frame")
        messages.append(message)
    if not messages:
        raise InvalidArgumentError("the request has no Connect frame")
    return messages[0]


def get_basic_auth_user() -> str:
    """Return the user in the Authorization header, or the template's default user.

    The user may have the form `UID:GID`, whose GID Basic authentication parses as the password.
    """
    authorization = request.authorization
    if not (authorization and authorization.username):
        return request.template_defaults.user
    return f"{authorization.username}:{authorization.password or ''}".rstrip(":")


def _parse_integer_header(header_name: str) -> int | None:
    """Return the header's integer value, or None if it is absent or 0."""
    text = request.headers.get(header_name, "0")
    if not (text.isdecimal() and len(text) <= 10):
        raise InvalidArgumentError(
            f"{header_name} must be a number of at most 10 digits, not {text!r:.100}"
        )
    return int(text) or None


def get_timeout_ms() -> int | None:
    """Return the request's `Connect-Timeout-Ms`, or None if it has no timeout."""
    return _parse_integer_header("Connect-Timeout-Ms")


async def make_list_response[R: protocol.GuestReply](
    channel: GuestChannel,
    guest_request: protocol.GuestRequest,
    event_type: type[R],
    list_key: str,
    serialize_item: Callable[[R], object],
) -> Response:
    """Send `guest_request`, and respond with the guest's events as a JSON array at `list_key`.

    Each event is serialized on arrival, in time slices, so that a long list does not block other
    tasks.

    Raises:
        InvalidArgumentError: The events exceed `_MAX_LIST_BYTES`.
    """
    json_items = []
    total_bytes = 0
    slice_started_at = trio.current_time()
    with channel.open_call(guest_request) as call:
        while True:
            frame = await call.receive_frame(is_rate_limited=False)
            if frame.kind != protocol.FRAME_EVENT:
                break
            total_bytes += len(frame.payload)
            if total_bytes > _MAX_LIST_BYTES:
                raise InvalidArgumentError(f"the list is over the limit of {_MAX_LIST_BYTES} bytes")
            json_items.append(json.dumps(serialize_item(decode_reply(frame, event_type))))
            if trio.current_time() > slice_started_at + _TIME_SLICE_SECONDS:
                await trio.sleep(_INTER_SLICE_SLEEP_SECONDS)
                slice_started_at = trio.current_time()
    body = f'{{"{list_key}": [{", ".join(json_items)}]}}'
    return TrioResponse(body, content_type="application/json")


class FrameTranslator(Protocol):
    """Converts a guest frame to the JSON message for the client."""

    def __call__(self, frame: protocol.Frame, *, is_first: bool) -> bytes: ...


def make_stream_response(
    channel: GuestChannel,
    guest_request: protocol.GuestRequest,
    translate_frame: FrameTranslator,
    *,
    keepalive_message: object,
    timeout_ms: int | None,
    on_close: Callable[[GuestCall], None] = lambda _: None,
) -> Response:
    """Send `guest_request`, and stream the guest's frames to the client for up to `timeout_ms`.

    `keepalive_message` is sent whenever the stream has been idle for the request's
    `Keepalive-Ping-Interval`. `on_close` is called when the response completes, fails or is
    cancelled.
    """
    keepalive_seconds = (
        _parse_integer_header("Keepalive-Ping-Interval") or _DEFAULT_KEEPALIVE_INTERVAL_SECONDS
    )
    deadline = trio.current_time() + (timeout_ms or math.inf) / 1000
    call = request.exit_stack.enter_context(channel.open_call(guest_request))
    request.exit_stack.callback(on_close, call)
    request.exit_stack.enter_context(stream_flush.track_stream(request.client_socket))
    keepalive_json = json.dumps(keepalive_message).encode()
    frames = _relay_frames(call, translate_frame, keepalive_json, keepalive_seconds, deadline)
    return TrioResponse(frames, content_type=connect_framing.STREAM_CONTENT_TYPE)


async def _relay_frames(
    call: GuestCall,
    translate_frame: FrameTranslator,
    keepalive_json: bytes,
    keepalive_seconds: int,
    deadline: float,
) -> AsyncIterator[bytes]:
    """Yield Connect frames. The last one is always an end frame, with the error if there is one."""
    try:
        # Clients interpret the first message as the start event, so no keepalive may precede it.
        start_deadline = min(trio.current_time() + FIRST_FRAME_TIMEOUT_SECONDS, deadline)
        with trio.move_on_at(start_deadline) as timeout_scope:
            frame = await call.receive_frame()
        if not timeout_scope.cancelled_caught:
            yield connect_framing.encode_frame(translate_frame(frame, is_first=True))
        elif trio.current_time() < deadline:
            raise GuestTimeoutError(
                f"the guest did not respond within {FIRST_FRAME_TIMEOUT_SECONDS} s"
            )
        while trio.current_time() < deadline:
            keepalive_deadline = min(trio.current_time() + keepalive_seconds, deadline)
            with trio.move_on_at(keepalive_deadline) as timeout_scope:
                frame = await call.receive_frame()
            if timeout_scope.cancelled_caught:
                yield connect_framing.encode_frame(keepalive_json)
                continue
            connect_frame = connect_framing.encode_frame(translate_frame(frame, is_first=False))
            if frame.kind == protocol.FRAME_RESULT:
                yield connect_frame + connect_framing.encode_end_frame()
                return
            yield connect_frame
        yield connect_framing.encode_end_frame(
            "deadline_exceeded", "the stream exceeded the timeout in Connect-Timeout-Ms"
        )
    except AgentEnvError as error:
        _, connect_code, message = error_responses.describe_data_plane_error(error)
        yield connect_framing.encode_end_frame(connect_code, message)
