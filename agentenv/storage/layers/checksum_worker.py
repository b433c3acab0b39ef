"""Computing layers' checksums in the background, and verifying layers against them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from agentenv.concurrency import log_and_suppress, open_task_group, run_in_thread
from agentenv.errors import StorageError
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.references import ReferenceCounter

_CHECKSUM_DELAY_SECONDS = 0.01
"""Lets the response to the request that stored a layer be sent before the worker starts."""
_SHUTDOWN_TIMEOUT_SECONDS = 30


class ChecksumWorker:
    """Writes the checksum files of stored layers, and tracks which layers have been verified."""

    def __init__(self, reference_counter: ReferenceCounter) -> None:
        self._reference_counter = reference_counter
        self._pending_names: list[str] = []
        self._checksummed_names: set[str] = set()
        self._verified_names: set[str] = set()
        self._wakeup = trio.lowlevel.ParkingLot()
        self._is_closing = False

    def enqueue_layer(self, name: str) -> None:
        """Queue the layer `name`, unless it is a journal or already has checksums."""
        if not (name.endswith(".journal") or name in self._checksummed_names):
            self._pending_names.append(name)
            self._wakeup.unpark()

    async def verify_layer(self, layer: Layer) -> None:
        """Verify all of `layer` before a VMM accesses its file, unless it was verified already.

        Raises `StorageError` if the layer is corrupt or missing.
        """
        if layer.name not in self._verified_names:
            await run_in_thread(layer.verify_checksums)
            self._verified_names.add(layer.name)

    def invalidate_verification(self, name: str) -> None:
        """Make the next `verify_layer` read the layer again."""
        self._verified_names.discard(name)

    def discard_layer_state(self, name: str) -> None:
        """Remove the state of a layer that has no references left."""
        self._checksummed_names.discard(name)
        self._verified_names.discard(name)

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Process the queue during the block, and finish it afterwards within a timeout."""
        cancel_scope = trio.CancelScope(shield=True)
        async with open_task_group() as nursery:
            nursery.start_soon(self._process_queue, cancel_scope)
            try:
                yield
            finally:
                self._is_closing = True
                cancel_scope.relative_deadline = _SHUTDOWN_TIMEOUT_SECONDS
                self._wakeup.unpark()

    async def _process_queue(self, cancel_scope: trio.CancelScope) -> None:
        """Checksum the queued layers, newest first."""
        with cancel_scope:
            while self._pending_names or not self._is_closing:
                if self._pending_names:
                    await self._checksum_layer(self._pending_names.pop())
                else:
                    await self._wakeup.park()
                    await trio.sleep(_CHECKSUM_DELAY_SECONDS)

    async def _checksum_layer(self, name: str) -> None:
        if name in self._checksummed_names or not self._reference_counter.get_reference_count(name):
            return
        with (
            log_and_suppress(f"could not checksum layer {name}"),
            self._reference_counter.reference_layers([name]),
            suppress(OSError, StorageError),
        ):
            if await run_in_thread(self._reference_counter.get_layer(name).ensure_checksums):
                self._checksummed_names.add(name)
