"""Tests of frame decoding, and of the node's handling of invalid frames from a guest."""

import socket

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from agentenv.concurrency import open_background_group
from agentenv.errors import DisconnectedError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestChannel, GuestError

FRAGMENT_STRATEGY = st.sampled_from(
    [protocol.SESSION_MARKER, protocol.SESSION_MARKER[:9], protocol.SESSION_MARKER[9:]]
) | st.binary(max_size=30)
PAYLOADS_STRATEGY = st.lists(st.lists(FRAGMENT_STRATEGY, max_size=4).map(b"".join), max_size=5)


def encode_session(payloads):
    parts = (part for payload in payloads for part in protocol.split_payloads(payload))
    return protocol.SESSION_MARKER + b"".join(
        protocol.encode_frame(protocol.FRAME_DATA, 7, part) for part in parts
    )


@given(PAYLOADS_STRATEGY, st.integers(0, 400), PAYLOADS_STRATEGY, st.integers(1, 40))
def test_decoder_finds_new_session_after_truncation_at_any_offset(
    old_payloads, truncation_offset, new_payloads, chunk_size
):
    decoder = protocol.FrameDecoder()
    received_data = None
    for stream in (
        encode_session(old_payloads)[:truncation_offset],
        protocol.SESSION_MARKER,
        encode_session(new_payloads).removeprefix(protocol.SESSION_MARKER),
    ):
        read_size = len(stream) if stream is protocol.SESSION_MARKER else chunk_size
        for offset in range(0, len(stream), read_size):
            for frame_kind, _, payload in decoder.feed(stream[offset : offset + read_size]):
                is_new_session = frame_kind == protocol.FRAME_NEW_SESSION
                received_data = b"" if is_new_session else received_data + payload
    assert received_data == b"".join(new_payloads)


async def call_fake_guest(data):
    """Open a call to a fake guest that responds with `data`, and expect `ProcessStarted`."""
    node_socket, guest_socket = socket.socketpair()

    async def get_node_socket():
        return node_socket

    with node_socket, trio.socket.from_stdlib_socket(guest_socket) as guest:
        async with open_background_group() as nursery:
            channel = GuestChannel(get_node_socket, nursery)
            with channel.open_call(protocol.ListProcesses()) as call:
                nursery.start_soon(
                    trio.SocketStream(guest).send_all, protocol.SESSION_MARKER + data
                )
                await trio.testing.wait_all_tasks_blocked(0.02)
                while (await call.receive_frame()).kind == protocol.FRAME_DATA:
                    pass
                await call.receive_reply(protocol.ProcessStarted)


@pytest.mark.parametrize(
    "data",
    [
        b"\x7f" * 100,
        b"\1\0\0\0\0\x7f\x7f\x7f\x7f",
        protocol.encode_frame(protocol.FRAME_DATA, 0) * 20000,
    ],
    ids=["unknown frame kind", "oversized frame", "window overrun"],
)
async def test_protocol_violation_closes_channel(data):
    with pytest.raises(DisconnectedError, match="violated the protocol"):
        await call_fake_guest(data)


@pytest.mark.parametrize(
    "payload", [b"", b"7", b'["Started", {}]', b'["Started", {"pid": "1"}]', b"[" * 5000]
)
async def test_malformed_reply_fails_call(payload):
    with pytest.raises(GuestError, match="not a valid Started message"):
        await call_fake_guest(
            protocol.encode_frame(protocol.FRAME_EVENT, 0)
            + protocol.encode_frame(protocol.FRAME_EVENT, 0, payload)
        )
