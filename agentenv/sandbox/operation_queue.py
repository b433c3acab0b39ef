"""The queue through which callers submit operations to a sandbox's supervisor task.

A caller waits for its operation but does not own it: the operation completes or rolls back even if
the caller is cancelled.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from attrs import Factory, define

from agentenv import telemetry
from agentenv.sandbox.state_machine import OperationType
from agentenv.storage.layers.references import LayerReferences


@define
class SandboxOperation:
    """A queued call of `run`, and its outcome."""

    type: OperationType
    run: Callable[[], Awaitable[Any]]
    references: LayerReferences | None = None
    """Layers that the operation needs. They are released when it finishes."""
    error: Exception | None = None
    has_succeeded: bool = False
    result: Any = None
    done: trio.Event = Factory(trio.Event)
    request_id: str = Factory(telemetry.current_request_id.get)
    submitted_at: float = Factory(trio.current_time)

    def finish(self) -> None:
        """Release `references`, and wake the caller."""
        if self.references:
            self.references.close()
        self.done.set()


class OperationQueue:
    """An unbounded FIFO queue of one sandbox's operations."""

    def __init__(self) -> None:
        self._sender, self._receiver = trio.open_memory_channel[SandboxOperation](math.inf)
        self._receive_scope = trio.CancelScope()

    async def submit(self, operation: SandboxOperation) -> None:
        """Wait until `operation` has finished. If the queue is closed, it never runs."""
        try:
            self._sender.send_nowait(operation)
        except trio.ClosedResourceError:
            operation.finish()
        await operation.done.wait()

    async def receive(self, deadline: float) -> SandboxOperation | None:
        """Return the next operation. Return None if `deadline` or `interrupt` comes first."""
        with suppress(trio.WouldBlock):
            return self._receiver.receive_nowait()
        with trio.move_on_at(deadline) as self._receive_scope:
            return await self._receiver.receive()
        return None

    def interrupt(self) -> None:
        """Make a `receive` that is waiting return None."""
        self._receive_scope.cancel()

    def close(self) -> None:
        """Finish all queued operations without running them, and reject later ones."""
        self._sender.close()
        with suppress(trio.EndOfChannel):
            while True:
                self._receiver.receive_nowait().finish()
