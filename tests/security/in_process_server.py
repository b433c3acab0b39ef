"""Runs the HTTP server and a guest channel in the test process. The test acts as the guest."""

import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import trio
import trio.testing
from hypothesis import strategies as st

from agentenv.api.envd.app import create_envd_app
from agentenv.api.server.acceptor import HttpServer
from agentenv.api.server.dispatcher import RequestDispatcher
from agentenv.api.server.request_classifier import RequestClassifier
from agentenv.concurrency import open_background_group
from agentenv.guest import protocol
from agentenv.sandbox.event_log import EventLog
from agentenv.sandbox.vm.guest_channel import GuestChannel
from agentenv.storage.formats.manifest import TemplateDefaults

json_strings = st.text(max_size=8) | st.sampled_from(["\ud800", "a\r\nB: c", "\0", "x" * 100_000])
json_integers = st.integers() | st.sampled_from([-1, 1 << 63, 10**400, -(10**400)])
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | json_integers | json_strings,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(json_strings, items, max_size=3),
    max_leaves=5,
)


@asynccontextmanager
async def open_guest_channel():
    """Yield a `GuestChannel`, and the stream at the guest's end of it."""
    node_socket, guest_socket = socket.socketpair()

    async def connect_to_guest():
        return node_socket

    with node_socket, trio.socket.from_stdlib_socket(guest_socket) as trio_guest_socket:
        guest_stream = trio.SocketStream(trio_guest_socket)
        await guest_stream.send_all(protocol.SESSION_MARKER)
        async with open_background_group() as nursery:
            yield GuestChannel(connect_to_guest, nursery), guest_stream


_fake_machine_spec = SimpleNamespace(boot=SimpleNamespace(protocol_version=protocol.VERSION))
_fake_snapshot = SimpleNamespace(defaults=TemplateDefaults(), machine=_fake_machine_spec)
_fake_sandbox = SimpleNamespace(
    record=SimpleNamespace(id="a", access_token=None, snapshot=_fake_snapshot),
    needs_auto_resume=False,
    event_log=EventLog(),
    ensure_running_vm=trio.lowlevel.checkpoint,
)
_fake_sandbox_manager = SimpleNamespace(require_sandbox_for_traffic=lambda _: _fake_sandbox)
_envd_app = create_envd_app(_fake_sandbox_manager)
DISPATCHER = RequestDispatcher(
    control_app=_envd_app,
    envd_app=_envd_app,
    sandbox_manager=_fake_sandbox_manager,
    classifier=RequestClassifier("key", _fake_sandbox_manager),
    domain="",
    certificate=None,
    forwarder=None,
)


@asynccontextmanager
async def open_server(dispatcher=DISPATCHER):
    """Yield an HTTP client for the fake sandbox, and the guest's end of its channel."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}",
            headers={"E2b-Sandbox-Id": "a"},
            verify=False,
            timeout=None,
        )
        async with (
            open_guest_channel() as (channel, guest_stream),
            open_background_group() as nursery,
            client,
        ):
            _fake_sandbox.vm = SimpleNamespace(channel=channel)
            await nursery.start(HttpServer(bound_socket, dispatcher).run)
            yield client, guest_stream


async def wait_for_call(guest_stream):
    """Read `guest_stream` until the node has opened a call."""
    decoder = protocol.FrameDecoder()
    while True:
        frames = decoder.feed(await guest_stream.receive_some())
        if any(frame_kind == protocol.FRAME_CALL for frame_kind, _, _ in frames):
            return


async def advance_clock(mock_clock, seconds):
    """Advance `mock_clock`, and let the server handle pending I/O before and after the jump."""
    await trio.testing.wait_all_tasks_blocked(0.02)
    mock_clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked(0.02)
