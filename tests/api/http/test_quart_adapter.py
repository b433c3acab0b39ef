"""Checks the adapter's use of Quart's private API against the installed version."""

import inspect
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio
import trio.lowlevel
import trio.testing
from quart_trio.asgi import TrioASGIHTTPConnection
from quart_trio.wrappers import TrioResponse

import agentenv
from agentenv.api.http import error_responses, quart_adapter
from agentenv.api.http.quart_adapter import StreamingApp, request

OVERRIDDEN_METHODS = {"__call__", "handle_messages", "_create_request_from_scope"}


def make_body_message(body, *, is_last=False):
    return {"type": "http.request", "body": body, "more_body": not is_last}


@asynccontextmanager
async def start_request(handler):
    """Call `handler` through ASGI, and wait for the request to end when the block exits.

    Yields an unbuffered channel of messages to the application, and a list of its messages.
    """

    async def record_message(message):
        response_messages.append(message)

    app = StreamingApp(error_responses.make_control_plane_response)
    app.add_route("POST /", handler)
    scope = {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": "/",
        "query_string": b"",
        "headers": [(b"host", b"a")],
    }
    response_messages = []
    send_channel, receive_channel = trio.open_memory_channel(0)
    with trio.fail_after(100_000):  # Every test uses the mock clock.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(app, scope, receive_channel.receive, record_message)
            yield send_channel, response_messages


def join_body(response_messages):
    return b"".join(message.get("body", b"") for message in response_messages)


@pytest.mark.parametrize(
    ("method_name", "expected_parameters", "is_async"),
    [
        ("__call__", ["receive", "send"], True),
        ("handle_messages", ["nursery", "request", "receive"], True),
        ("handle_request", ["nursery", "request", "send"], True),
        ("_create_request_from_scope", ["send"], False),
    ],
)
def test_private_method_keeps_its_signature(method_name, expected_parameters, is_async):
    method = getattr(TrioASGIHTTPConnection, method_name)
    assert inspect.iscoroutinefunction(method) == is_async
    assert list(inspect.signature(method).parameters) == ["self", *expected_parameters]
    assert f"`{method_name}`" in quart_adapter.__doc__


def test_connection_overrides_only_listed_methods():
    connection_members = vars(StreamingApp.asgi_http_class).items()
    overridden_names = {
        name
        for name, member in connection_members
        if inspect.isfunction(member) and hasattr(TrioASGIHTTPConnection, name)
    }
    assert overridden_names == OVERRIDDEN_METHODS


def test_replaced_call_method_has_no_new_steps():
    """The adapter's `__call__` does not call Quart's, so it would omit a step that Quart adds."""
    source = inspect.getsource(TrioASGIHTTPConnection.__call__)
    assert re.findall(r"self\.(\w+)", source) == [
        "_create_request_from_scope",
        "handle_messages",
        "handle_request",
    ]


def test_only_adapter_imports_quart_asgi_module():
    importers = [
        path
        for path in Path(agentenv.__file__).parent.rglob("*.py")
        if re.search(r"\bquart(_trio)?(\.| import )asgi\b", path.read_text())
    ]
    assert importers == [Path(quart_adapter.__file__)]


def test_add_route_rejects_synchronous_handler():
    app = StreamingApp(error_responses.make_control_plane_response)
    with pytest.raises(TypeError, match="GET / must be a coroutine function"):
        app.add_route("GET /", lambda: TrioResponse(b""))


async def test_unread_body_applies_backpressure(autojump_clock):
    async def echo_body():
        await read_allowed.wait()
        return TrioResponse(b"".join([chunk async for chunk in request.body_chunks]))

    read_allowed = trio.Event()
    sent_count = 0
    async with start_request(echo_body) as (send_channel, response_messages):
        with trio.move_on_after(1):
            while sent_count < 100:
                await send_channel.send(make_body_message(b"a"))
                sent_count += 1
        assert sent_count <= 2
        read_allowed.set()
        await send_channel.send(make_body_message(b"z", is_last=True))
    assert join_body(response_messages) == b"a" * sent_count + b"z"


async def test_exit_stack_closes_after_slow_streamed_response(autojump_clock):
    async def stream_slowly():
        async def generate_chunks():
            yield b"first,"
            await trio.sleep(3600)  # This exceeds Quart's default response timeout.
            yield b"last"

        request.exit_stack.callback(lambda: bodies_at_close.append(join_body(response_messages)))
        return TrioResponse(generate_chunks())

    bodies_at_close = []
    async with start_request(stream_slowly) as (send_channel, response_messages):
        await send_channel.send(make_body_message(b"", is_last=True))
    assert bodies_at_close == [b"first,last"]


async def test_disconnect_cancels_handler_and_closes_exit_stack(autojump_clock):
    async def block_forever():
        request.exit_stack.callback(stack_closed.set)
        await trio.sleep_forever()

    stack_closed = trio.Event()
    async with start_request(block_forever) as (send_channel, response_messages):
        await trio.testing.wait_all_tasks_blocked()
        assert not stack_closed.is_set()
        await send_channel.send({"type": "http.disconnect"})
    assert stack_closed.is_set()
    assert response_messages == []


async def test_unread_body_is_discarded_before_response(autojump_clock):
    async def ignore_body():
        return TrioResponse(b"done")

    async with start_request(ignore_body) as (send_channel, response_messages):
        for _ in range(100):
            await send_channel.send(make_body_message(b"a"))
        assert response_messages == []
        await send_channel.send(make_body_message(b"", is_last=True))
    assert join_body(response_messages) == b"done"
    assert trio.current_time() < quart_adapter.BODY_DISCARD_TIMEOUT_SECONDS
