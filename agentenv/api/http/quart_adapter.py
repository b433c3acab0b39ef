"""Adapts Quart to long streams: there are no timeouts, and request bodies are never buffered.

All use of Quart's private API is in this module, and tests/api/http/test_quart_adapter.py checks it
against the installed version. These methods of `TrioASGIHTTPConnection` are overridden:

- `__call__` closes the request's `exit_stack` after the response body has been sent. Quart's
  teardown hooks run before a streamed body starts.
- `handle_messages` passes the request body through a bounded channel. Quart's own queue is
  unbounded, so it applies no backpressure to the client.
- `_create_request_from_scope` attaches that channel and `exit_stack` to the request.

`__call__` also calls the inherited `handle_request`, which runs the handler and sends the response.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, cast

import quart
import trio
from quart_trio import QuartTrio
from quart_trio.asgi import TrioASGIHTTPConnection
from quart_trio.wrappers import TrioRequest, TrioResponse
from werkzeug.exceptions import RequestEntityTooLarge

from agentenv.api.http.responses import CORS_HEADERS, make_json_response
from agentenv.api.http.routing import SandboxTarget
from agentenv.sandbox.sandbox import Sandbox
from agentenv.storage.formats.manifest import TemplateDefaults

BODY_DISCARD_TIMEOUT_SECONDS = 10
"""The maximum time to spend discarding a request body that the handler did not read."""

type _AsgiReceive = Callable[[], Awaitable[Any]]


class StreamingRequest(TrioRequest):
    """A request whose body is read from `body_chunks`, and not through Quart's accessors."""

    body_chunks: trio.MemoryReceiveChannel[bytes]
    """The request body. The client can send only as fast as this channel is read."""
    exit_stack: ExitStack
    """The resources to release when the response completes, fails or is cancelled."""
    body_received: trio.Event
    """The event that is set when the client has sent the entire body."""
    sandbox: Sandbox
    """The target sandbox. Only the data plane sets it, after authorizing the request."""

    @property
    def template_defaults(self) -> TemplateDefaults:
        """The default user and working directory of `sandbox`."""
        return self.sandbox.record.snapshot.defaults

    @property
    def is_from_peer(self) -> bool:
        """Whether another node of the fleet sent the request."""
        return bool(self.scope["state"]["is_peer"])

    @property
    def target(self) -> SandboxTarget | None:
        """The sandbox and port that the request's headers select, if any."""
        return cast(SandboxTarget | None, self.scope["state"]["target"])

    @property
    def client_socket(self) -> trio.socket.SocketType:
        """The TCP socket on which the request arrived."""
        return cast(trio.socket.SocketType, self.scope["state"]["socket"])


request = cast(StreamingRequest, quart.request)


class _StreamingAsgiConnection(TrioASGIHTTPConnection):
    async def __call__(self, receive: _AsgiReceive, send: Any) -> None:
        self._exit_stack = ExitStack()
        with self._exit_stack:
            request = self._create_request_from_scope(send)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.handle_messages, nursery, request, receive)
                await self.handle_request(nursery, request, send)

    async def handle_messages(  # type: ignore[override]
        self, nursery: trio.Nursery, request: StreamingRequest, receive: _AsgiReceive
    ) -> None:
        """Pass the body to `request.body_chunks`, and cancel `nursery` on a client disconnect."""
        while (message := await receive())["type"] == "http.request":
            if message["body"]:
                with suppress(trio.BrokenResourceError):  # `_discard_body` closed the channel.
                    await self._body_send_channel.send(message["body"])
            if not message["more_body"]:
                self._body_send_channel.close()
                request.body_received.set()
        nursery.cancel_scope.cancel()

    def _create_request_from_scope(self, send: Any) -> StreamingRequest:
        request = cast(StreamingRequest, super()._create_request_from_scope(send))
        self._body_send_channel, request.body_chunks = trio.open_memory_channel[bytes](1)
        request.exit_stack = self._exit_stack
        request.body_received = trio.Event()
        return request


class StreamingApp(QuartTrio):
    """A Quart application with streamed request bodies, CORS support and no timeouts."""

    asgi_http_class = _StreamingAsgiConnection
    request_class = StreamingRequest

    def __init__(self, error_handler: Callable[[Exception], quart.Response]) -> None:
        """Create an application that converts every exception with `error_handler`."""
        super().__init__(__name__, static_folder=None)
        self.config.update(RESPONSE_TIMEOUT=None, BODY_TIMEOUT=None, MAX_CONTENT_LENGTH=None)

        async def handle_error(error: Exception) -> quart.Response:
            return error_handler(error)

        self.register_error_handler(Exception, handle_error)
        self.before_request(_handle_cors_preflight)
        self.after_request(_add_cors_headers)
        self.after_request(_discard_body)

    def add_route(self, route: str, handler: Callable[..., Awaitable[quart.Response]]) -> None:
        """Register `handler` for `route`, which is a method and a path, such as `GET /health`.

        Raises:
            TypeError: `handler` is not a coroutine function, so Quart would run it in a thread.
        """
        if not inspect.iscoroutinefunction(handler):
            raise TypeError(f"the handler of {route} must be a coroutine function: {handler!r}")
        method, path = route.split()
        self.add_url_rule(path, route, handler, methods=[method])


async def _handle_cors_preflight() -> quart.Response | None:
    if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
        return None
    return make_json_response(
        204,
        Access_Control_Allow_Methods="GET, HEAD, POST, PUT, PATCH, DELETE",
        Access_Control_Allow_Headers=request.headers.get("Access-Control-Request-Headers", "*"),
        Access_Control_Max_Age="7200",
    )


async def _add_cors_headers(response: quart.Response) -> quart.Response:
    """Allow every origin. That is safe, because a browser never adds an API key or token itself."""
    if "Origin" in request.headers:
        response.headers.update(CORS_HEADERS)
    return response


async def _discard_body(response: quart.Response) -> quart.Response:
    """Discard the unread request body before `response` completes.

    Clients read the response only after they have sent the entire body, so an earlier close would
    cause a broken pipe error in the client.
    """
    request.body_chunks.close()
    body_received = request.body_received

    async def wait_for_request_body() -> None:
        with trio.move_on_after(BODY_DISCARD_TIMEOUT_SECONDS):
            await body_received.wait()

    async def send_body_then_wait(response_body: bytes) -> AsyncIterator[bytes]:
        yield response_body
        await wait_for_request_body()

    if response.status_code == RequestEntityTooLarge.code:
        # A 413 is sent immediately, so that the client can stop sending.
        response_chunks = send_body_then_wait(await response.get_data(as_text=False))
        return TrioResponse(response_chunks, response.status_code, response.headers)
    if not body_received.is_set():
        await wait_for_request_body()
    return response
