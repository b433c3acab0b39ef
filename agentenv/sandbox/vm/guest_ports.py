"""Connections to a guest's ports: through its tap, or through its channel to reach loopback."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import trio

from agentenv.concurrency import open_background_group
from agentenv.errors import AgentEnvError, ClosedPortError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestCall, GuestError
from agentenv.sandbox.vm.machine import Vm

_CONNECT_RETRY_WINDOW_SECONDS = 1
"""How long a refused connection is retried, in case the guest's server is still starting."""
_RETRY_DELAY_SECONDS = 0.1
_CONNECT_TIMEOUT_SECONDS = 15
_MAX_UNACKNOWLEDGED_BYTES = 1 << 18


class _ChannelStream(trio.abc.HalfCloseableStream):
    """A TCP connection to the guest's loopback interface, tunneled through a channel call."""

    def __init__(self, call: GuestCall) -> None:
        self._call = call
        self._sent_bytes = 0
        self._is_at_eof = False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            if not await self._call.wait_for_acknowledgment(
                self._sent_bytes - _MAX_UNACKNOWLEDGED_BYTES
            ):
                raise trio.BrokenResourceError
            self._sent_bytes += len(data)
            self._call.send_data_nowait(bytes(data))
        except AgentEnvError as error:
            raise trio.BrokenResourceError from error

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return the payload of the next data frame, even if it is longer than `max_bytes`."""
        try:
            while not self._is_at_eof:
                frame = await self._call.receive_frame()
                self._is_at_eof = frame.kind != protocol.FRAME_DATA
                if frame.payload and not self._is_at_eof:
                    return frame.payload
        except AgentEnvError as error:
            raise trio.BrokenResourceError from error
        return b""

    async def send_eof(self) -> None:
        self._call.send_eof()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def _try_connect(
    vm: Vm, port: int, exit_stack: AsyncExitStack, *, allow_loopback: bool
) -> trio.abc.Stream | None:
    """Return a stream that `exit_stack` will close, or None if the connection fails."""
    with suppress(OSError):
        guest_socket = await exit_stack.enter_async_context(vm.gateway.connect_to_guest(port))
        return trio.SocketStream(guest_socket)
    if allow_loopback:
        with ExitStack() as call_cleanup:
            call = call_cleanup.enter_context(vm.channel.open_call(protocol.OpenTunnel(port)))
            try:
                await call.receive_reply(protocol.Done)
            except GuestError:
                return None
            exit_stack.enter_context(call_cleanup.pop_all())
            return _ChannelStream(call)
    return None


@asynccontextmanager
async def connect_to_guest_port(
    vm: Vm, port: int, *, allow_loopback: bool
) -> AsyncIterator[trio.abc.Stream]:
    """Yield a stream to `port`. With `allow_loopback`, also try the guest's loopback interface.

    Raises:
        ClosedPortError: Nothing accepts connections on `port`.
        DisconnectedError: The VM exited during the block. A connection through the tap would not
            report that, and would hang.
    """

    async def raise_on_vm_exit() -> None:
        await vm.wait_for_exit()
        vm.channel.raise_if_closed()

    async with open_background_group() as nursery, AsyncExitStack() as exit_stack:
        nursery.start_soon(raise_on_vm_exit)
        stream = None
        retry_deadline = trio.current_time() + _CONNECT_RETRY_WINDOW_SECONDS
        with trio.move_on_after(_CONNECT_TIMEOUT_SECONDS):
            while True:
                stream = await _try_connect(vm, port, exit_stack, allow_loopback=allow_loopback)
                if stream or trio.current_time() > retry_deadline:
                    break
                await trio.sleep(_RETRY_DELAY_SECONDS)
        if stream is None:
            raise ClosedPortError("The sandbox is running but port is not open")
        yield stream
