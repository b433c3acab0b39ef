"""Tests the guest channel with a fake guest that sends arbitrary frames, or does not read."""

import json
import logging
from contextlib import ExitStack, suppress
from typing import get_type_hints

import httpx
import pytest
import trio
import trio.testing
from hypothesis import example, given, settings
from hypothesis import strategies as st

from agentenv import connect_framing
from agentenv.api.envd import rpc
from agentenv.concurrency import open_background_group
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import MAX_CONCURRENT_CALLS, MAX_UNSENT_BYTES, GuestError
from tests.security.in_process_server import (
    json_integers,
    json_strings,
    json_values,
    open_guest_channel,
    open_server,
    wait_for_call,
)

pytestmark = pytest.mark.slow

GUEST_REQUEST = protocol.ListProcesses()
STREAM_HEADERS = {"Content-Type": connect_framing.STREAM_CONTENT_TYPE}


def encode_done_frame(call_id):
    return protocol.encode_frame(protocol.FRAME_RESULT, call_id, protocol.DONE_PAYLOAD)


async def measure_throttling_seconds(chunks, *, should_receive_frames=False):
    """Send `chunks` from the guest, and return the mock time that the channel takes to read them.

    The mock clock advances only while the channel's rate limiter waits. With
    `should_receive_frames`, call 0 receives one frame after each chunk.
    """
    async with open_guest_channel() as (channel, guest_stream):
        with (
            channel.open_call(GUEST_REQUEST) as call,
            channel.open_call(GUEST_REQUEST) as sentinel_call,
        ):
            started_at = trio.current_time()
            for chunk in chunks:
                await guest_stream.send_all(chunk)
                if should_receive_frames:
                    await call.receive_frame()
            await guest_stream.send_all(encode_done_frame(call_id=1))
            await sentinel_call.receive_reply(protocol.Done)
            return trio.current_time() - started_at


@pytest.mark.parametrize(
    "chunks",
    [
        [protocol.encode_frame(protocol.FRAME_DATA, 9) * 150_000],
        [protocol.encode_frame(protocol.FRAME_CREDIT, 0, b"1") * 150_000],
        [protocol.encode_frame(protocol.FRAME_DATA, 9, bytes(1 << 20))] * 110,
        [protocol.SESSION_MARKER * 65536] * 110,
    ],
    ids=["unknown call", "credit", "large frames for unknown call", "session markers"],
)
async def test_frame_flood_is_throttled(autojump_clock, chunks):
    assert await measure_throttling_seconds(chunks) > 1


async def test_empty_events_are_throttled(autojump_clock):
    chunks = [protocol.encode_frame(protocol.FRAME_EVENT, 0)] * 4400
    assert await measure_throttling_seconds(chunks, should_receive_frames=True) > 1


async def test_bulk_data_is_not_throttled(autojump_clock):
    chunks = [protocol.encode_frame(protocol.FRAME_DATA, 0, bytes(1 << 16))] * 2500
    assert await measure_throttling_seconds(chunks, should_receive_frames=True) == 0


async def test_small_output_frames_are_coalesced_in_order_without_throttling(autojump_clock):
    sent_writes = [
        (protocol.FRAME_STDERR if index % 1000 == 0 else protocol.FRAME_DATA, b"%d," % index)
        for index in range(10_000)
    ]
    encoded_frames = b"".join(
        protocol.encode_frame(frame_kind, 0, payload) for frame_kind, payload in sent_writes
    )
    async with open_guest_channel() as (channel, guest_stream):
        with channel.open_call(GUEST_REQUEST) as call:
            await guest_stream.send_all(encoded_frames)
            received_writes = []
            while len(received_writes) < len(sent_writes):
                frame = await call.receive_frame()
                numbers = frame.payload.split(b",")[:-1]
                received_writes += [(frame.kind, number + b",") for number in numbers]
    assert (received_writes, trio.current_time()) == (sent_writes, 0)


async def test_completed_call_is_not_throttled(autojump_clock):
    alternating_frames = (
        protocol.encode_frame(protocol.FRAME_DATA, 0, b"a")
        + protocol.encode_frame(protocol.FRAME_STDERR, 0, b"b")
    ) * 3000
    result_frame = protocol.encode_frame(protocol.FRAME_RESULT, 0)
    async with open_guest_channel() as (channel, guest_stream):
        with channel.open_call(GUEST_REQUEST) as call:
            await guest_stream.send_all(alternating_frames + result_frame)
            while (await call.receive_frame()).kind != protocol.FRAME_RESULT:
                pass
    assert trio.current_time() == 0


async def test_send_buffer_is_bounded_while_guest_does_not_read():
    async def discard_guest_input():
        while await guest_stream.receive_some(1 << 20):
            pass

    large_request = protocol.StatPath("x" * (1 << 20), "")
    async with open_guest_channel() as (channel, guest_stream), open_background_group() as nursery:
        with pytest.raises(GuestError, match=f"limit of {MAX_UNSENT_BYTES} bytes"):
            for _ in range(40):
                with channel.open_call(large_request):
                    pass
        nursery.start_soon(discard_guest_input)
        await channel.wait_until_drained()
        with channel.open_call(large_request):
            pass


async def test_concurrent_call_limit_does_not_apply_to_freeze():
    async with open_guest_channel() as (channel, guest_stream):
        with ExitStack() as open_calls:
            for _ in range(MAX_CONCURRENT_CALLS):
                open_calls.enter_context(channel.open_call(GUEST_REQUEST))
            with pytest.raises(
                GuestError, match=f"limit of {MAX_CONCURRENT_CALLS} concurrent calls"
            ):
                channel.open_call(GUEST_REQUEST)
            await guest_stream.send_all(encode_done_frame(call_id=MAX_CONCURRENT_CALLS))
            await channel.freeze_guest(sync=False)


@pytest.mark.parametrize(
    ("headers", "expected_code"),
    [({}, b"unavailable"), ({"Connect-Timeout-Ms": "9"}, b"deadline_exceeded")],
)
async def test_stream_without_first_frame_times_out(mock_clock, headers, expected_code):
    path = "/filesystem.Filesystem/WatchDir"
    body = connect_framing.encode_frame(b"{}")
    async with (
        open_server() as (client, _),
        client.stream("POST", path, content=body, headers=STREAM_HEADERS | headers) as response,
    ):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(rpc.FIRST_FRAME_TIMEOUT_SECONDS)
        assert expected_code in await response.aread()


def make_reply_strategy(reply_type):
    """Return a strategy for encoded replies, many of which pass the decoder's type checks."""
    strategies_by_type = {
        int: json_integers,
        str: json_strings,
        str | None: json_strings,
        list[str]: st.lists(json_strings, max_size=2),
        dict[str, str]: st.dictionaries(json_strings, json_strings, max_size=2),
        protocol.FileEntry | None: st.none() | json_values,
    }
    wire_name, wire_keys = protocol.MESSAGE_FORMATS[reply_type]
    field_types = get_type_hints(reply_type).values()
    well_typed_fields = st.fixed_dictionaries(
        {
            key: strategies_by_type[field_type]
            for key, field_type in zip(wire_keys, field_types, strict=True)
        }
    )
    arbitrary_fields = st.fixed_dictionaries(dict.fromkeys(wire_keys, json_values))
    return (well_typed_fields | arbitrary_fields).map(
        lambda fields: json.dumps([wire_name, fields]).encode()
    )


REPLY_TYPES_BY_ROUTE = {
    "GET /files?path=a": [protocol.FileOpened, protocol.Done],
    "POST /files?path=a": [protocol.FileWritten],
    "POST /process.Process/Start": [protocol.ProcessStarted, protocol.ProcessExited],
    "POST /process.Process/List": [protocol.ProcessInfo, protocol.Done],
    "POST /filesystem.Filesystem/Stat": [protocol.FileEntry],
    "POST /filesystem.Filesystem/ListDir": [protocol.FileEntry, protocol.Done],
    "POST /filesystem.Filesystem/WatchDir": [protocol.Done, protocol.FileChanged],
    "POST /filesystem.Filesystem/CreateWatcher": [protocol.WatcherCreated],
}
BODY_AND_CONTENT_TYPE_BY_ROUTE_SUFFIX = {
    "Start": (
        connect_framing.encode_frame(b'{"process": {"cmd": "a"}}'),
        connect_framing.STREAM_CONTENT_TYPE,
    ),
    "WatchDir": (connect_framing.encode_frame(b"{}"), connect_framing.STREAM_CONTENT_TYPE),
    "files?path=a": (b"", "application/octet-stream"),
}
random_frames = st.tuples(st.integers(0, 12), st.binary(max_size=9))
failure_frames = st.tuples(
    st.just(protocol.FRAME_FAILURE), make_reply_strategy(protocol.CallFailed)
)


def make_exchange_strategy(route):
    """Return a strategy for `route` paired with the guest's frames, as (kind, payload) tuples."""
    *events, results = map(make_reply_strategy, REPLY_TYPES_BY_ROUTE[route])
    expected_frames = [st.tuples(st.just(protocol.FRAME_EVENT), payloads) for payloads in events]
    expected_frames.append(st.tuples(st.just(protocol.FRAME_RESULT), results))
    fuzzed_frames = [
        st.one_of(frames, frames, random_frames | failure_frames) for frames in expected_frames
    ]
    return st.tuples(st.just(route), st.tuples(*fuzzed_frames))


class RecordingLogHandler(logging.Handler):
    """Collects formatted log records in `messages`."""

    def __init__(self, level):
        super().__init__(level)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


OVERSIZED_FILE_PAYLOAD = protocol.encode_message(protocol.FileOpened(10**400, 0))
OVERSIZED_FAILURE_PAYLOAD = protocol.encode_message(protocol.CallFailed("", "x" * 3_000_000))


@settings(max_examples=150)
@given(st.sampled_from([*REPLY_TYPES_BY_ROUTE]).flatmap(make_exchange_strategy))
@example(("GET /files?path=a", [(protocol.FRAME_EVENT, OVERSIZED_FILE_PAYLOAD)]))
@example(("POST /files?path=a", [(protocol.FRAME_FAILURE, OVERSIZED_FAILURE_PAYLOAD)]))
def test_arbitrary_reply_is_relayed_or_reported_as_guest_error(exchange):
    route, frames = exchange
    method, path = route.split()
    body, content_type = BODY_AND_CONTENT_TYPE_BY_ROUTE_SUFFIX.get(
        path.rpartition("/")[2], (b"{}", "application/json")
    )

    async def send_guest_frames(guest_stream):
        await wait_for_call(guest_stream)
        for frame_kind, payload in [*frames, (protocol.FRAME_RESULT, b"")]:
            await guest_stream.send_all(protocol.encode_frame(frame_kind, 0, payload))

    async def check_response():
        async with open_server() as (client, guest_stream), open_background_group() as nursery:
            nursery.start_soon(send_guest_frames, guest_stream)
            # A truncated download raises `RemoteProtocolError`.
            with trio.fail_after(10), suppress(httpx.RemoteProtocolError):
                headers = {"Content-Type": content_type}
                response = await client.request(method, path, content=body, headers=headers)
                assert response.is_success or len(response.json()["message"]) < 10_000
                # Clients would reject the entire response if it had a lone surrogate.
                assert b"\\ud800" not in response.content

    log_handler = RecordingLogHandler(logging.WARNING)
    logging.root.addHandler(log_handler)
    try:
        trio.run(check_response)
    finally:
        logging.root.removeHandler(log_handler)
    assert log_handler.messages == []
