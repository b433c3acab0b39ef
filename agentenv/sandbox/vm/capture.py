"""Capturing one VM's memory in a worker thread, and referencing the layers that result."""

from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import trio

from agentenv import telemetry
from agentenv.concurrency import run_in_thread, start_future
from agentenv.errors import StorageError
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory.snapshotter import MemorySnapshotter, PrivatePages


@contextmanager
def translate_save_errors() -> Iterator[None]:
    """Convert an `OSError` into a `StorageError` that reports a failed save of the sandbox."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"could not save the sandbox: {error.strerror}") from None


class MemoryCapture(NamedTuple):
    """The synchronization points of a memory capture in progress."""

    vm_stopped: SimpleQueue[bool]
    """The queue on which the worker thread receives True if the VM stops, or False to abort."""
    memory_read: trio.Event
    """The event that is set once guest RAM has been read, after which the VM may run again."""
    stack_future: Future[LayerStack]
    """The captured memory stack, which is available once `open_capture` has exited."""


class MemoryCapturer:
    """Runs a VM's `MemorySnapshotter`, and references the parent layers of its next capture."""

    def __init__(
        self, snapshotter: MemorySnapshotter, store: LayerStore, references: LayerReferences
    ) -> None:
        """`references` belongs to the VM. The layers that it initially has are never removed."""
        self._snapshotter = snapshotter
        self._store = store
        self._references = references
        self._origin_layer_names = set(references.layer_names)

    async def find_precopy_pages(self) -> PrivatePages | None:
        """Return the dirty pages to write while the VM runs, or None if pre-copy does not apply."""
        with translate_save_errors():
            if not self._snapshotter.may_have_many_dirty_pages:
                return None
            with telemetry.measure_phase("mark_memory"):
                return await run_in_thread(self._snapshotter.find_precopy_pages)

    async def write_precopy_layer(self, dirty_pages: PrivatePages) -> None:
        """Write `dirty_pages` to a layer, which becomes the parent of the next capture."""
        with self._store.reference_layers() as references, telemetry.measure_phase("write_memory"):
            write_pages = partial(self._snapshotter.write_precopy_layer, dirty_pages)
            await self._write_layer(write_pages, references)

    @asynccontextmanager
    async def open_capture(
        self, references: LayerReferences, *, durable: bool
    ) -> AsyncIterator[MemoryCapture]:
        """Start a capture that waits for `vm_stopped`, and adds its layers to `references`.

        Enter it before stopping the VM, so that its setup overlaps with the stop.
        """
        vm_stopped = SimpleQueue[bool]()
        memory_read = trio.Event()
        on_read = partial(trio.lowlevel.current_trio_token().run_sync_soon, memory_read.set)

        def write_pages(layer: Layer) -> LayerStack:
            if not vm_stopped.get():
                raise StorageError("the VM was not stopped")
            with telemetry.measure_phase("write_memory"):
                stack = self._snapshotter.capture_memory(layer, on_read, will_sync=durable)
            if durable:
                with telemetry.measure_phase("sync"):
                    self._store.sync_layers_blocking([layer])
            return stack

        async def save_memory() -> LayerStack:
            try:
                return await self._write_layer(write_pages, references)
            finally:
                memory_read.set()

        async with start_future(save_memory) as stack_future:
            try:
                yield MemoryCapture(vm_stopped, memory_read, stack_future)
            finally:
                vm_stopped.put(False)

    async def _write_layer(
        self, write_pages: Callable[[Layer], LayerStack], result_references: LayerReferences
    ) -> LayerStack:
        """Call `write_pages` on a new layer in a thread, and reference the resulting stack."""
        old_parent_stack = self._snapshotter.parent_stack
        input_layer_names = [*old_parent_stack.layer_names, *self._origin_layer_names]
        with self._store.reference_layers(input_layer_names) as temporary_references:
            layer = temporary_references.create_layer(
                ".lsmt" if old_parent_stack.layers else ".flat"
            )
            try:
                with translate_save_errors():
                    stack = await run_in_thread(write_pages, layer)
                    result_references.add(stack.layer_names)
            finally:  # `parent_stack` may have changed even if the sync failed afterward.
                parent_layer_names = self._snapshotter.parent_stack.layer_names
                self._references.add(parent_layer_names)
                obsolete_layer_names = set(old_parent_stack.layer_names).difference(
                    parent_layer_names, self._origin_layer_names
                )
                for layer_name in obsolete_layer_names:
                    self._references.remove(layer_name)
        return stack
