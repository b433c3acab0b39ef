"""Exporting read-only layer stacks as files, with one export per stack for all VMs."""

from collections import Counter
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress

import trio

from agentenv import telemetry
from agentenv.concurrency import ResourceTask, open_background_group, run_in_thread
from agentenv.linux.files import SharedFile, share_file_read_only
from agentenv.storage.block import fuse
from agentenv.storage.block.export import DeviceExport
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory.guest_ram import is_small_layer

_CACHE_DROP_INTERVAL_SECONDS = 2


class SharedExports:
    """Starts a stack's FUSE export for its first user, and stops it after its last."""

    def __init__(self, store: LayerStore, nursery: trio.Nursery) -> None:
        self._store = store
        self._nursery = nursery
        self._exports_by_stack: dict[LayerStack, ResourceTask[DeviceExport]] = {}
        self._user_counts_by_stack: Counter[LayerStack] = Counter()
        self._lock = trio.Lock()

    @asynccontextmanager
    async def open_shared_file(self, stack: LayerStack) -> AsyncIterator[SharedFile]:
        """Yield a file with the contents of `stack`. All processes that map it share its pages.

        A stack of one local flat layer needs no export, so that layer's file is yielded.
        """
        with self._store.reference_layers(stack.layer_names):
            layers = stack.layers
            if len(layers) == 1 and layers[0].is_flat and not layers[0].remote_copy:
                await self._store.checksum_worker.verify_layer(layers[0])
                yield share_file_read_only(layers[0].fd)
                return
            self._user_counts_by_stack[stack] += 1
            try:
                if stack not in self._exports_by_stack:
                    await self._start_export(stack)
                yield self._exports_by_stack[stack].value.shared_file
            finally:
                self._user_counts_by_stack[stack] -= 1
                if not self._user_counts_by_stack[stack]:
                    del self._user_counts_by_stack[stack]
                    if export_task := self._exports_by_stack.pop(stack, None):
                        await export_task.aclose()

    def find_exports(self, layer_names: Container[str]) -> list[DeviceExport]:
        """Return the running exports whose stacks contain any of `layer_names`."""
        return [
            export_task.value
            for stack, export_task in self._exports_by_stack.items()
            if any(name in layer_names for name in stack.layer_names)
        ]

    async def _start_export(self, stack: LayerStack) -> None:
        # Build the index now, so that a corrupt layer raises here instead of causing a SIGBUS.
        await run_in_thread(lambda: stack.extents)
        async with self._lock:
            if stack not in self._exports_by_stack:
                self._exports_by_stack[stack] = await ResourceTask.enter_context(
                    self._nursery, _serve_stack(stack)
                )


@asynccontextmanager
async def _serve_stack(stack: LayerStack) -> AsyncIterator[DeviceExport]:
    telemetry.clear_request_context()
    async with fuse.serve_device(stack, shared=True) as export, open_background_group() as nursery:
        nursery.start_soon(_drop_duplicate_page_cache, stack)
        yield export


async def _drop_duplicate_page_cache(stack: LayerStack) -> None:
    """Evict large layers from the page cache, which already has their data as the exported file."""
    large_layers = [
        layer for layer in stack.layers if not layer.is_flat and not is_small_layer(layer)
    ]
    last_read_count = -1
    while large_layers:
        await trio.sleep(_CACHE_DROP_INTERVAL_SECONDS)
        if last_read_count != stack.read_count:
            last_read_count = stack.read_count
            for layer in large_layers:
                with suppress(OSError):
                    await run_in_thread(layer.drop_page_cache)
