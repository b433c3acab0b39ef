"""The directory of layer files: opening them, syncing them, and deleting unreferenced ones."""

import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn
from weakref import WeakValueDictionary

import trio

from agentenv import telemetry
from agentenv.atomic_files import sync_directory
from agentenv.concurrency import log_and_suppress, open_task_group, run_concurrently, run_in_thread
from agentenv.errors import StorageError
from agentenv.storage.formats import checksums
from agentenv.storage.formats.manifest import MIB, Snapshot
from agentenv.storage.layers.checksum_worker import ChecksumWorker
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.references import LayerReferences, ReferenceCounter
from agentenv.storage.layers.registry_layer import BlobOpener, RegistryLayer
from agentenv.storage.layers.remote_sources import RemoteSources
from agentenv.storage.layers.stack import LayerStack, StackVolume


def _reject_registry_layer(_: bytes) -> NoReturn:
    raise StorageError("this store was opened without a registry client")


class LayerStore:
    """A directory of layer files. A file is deleted when its last reference is released."""

    def __init__(
        self,
        directory: Path,
        reserved_bytes: int = 0,
        open_registry_blob: BlobOpener = _reject_registry_layer,
    ) -> None:
        self.directory = directory
        self.reserved_bytes = reserved_bytes
        """The free space on the volume below which large disks cannot grow."""
        self.reference_counter: ReferenceCounter = ReferenceCounter(
            self.get_layer,
            on_stored=lambda name: self.checksum_worker.enqueue_layer(name),
            on_closed=lambda name: self.remote_sources.record_use(name),
            on_unreferenced=self._discard_layer,
        )
        self.checksum_worker: ChecksumWorker = ChecksumWorker(self.reference_counter)
        self.remote_sources: RemoteSources = RemoteSources(
            self.reference_counter, self.checksum_worker
        )
        self._open_registry_blob = open_registry_blob
        self._deletion_lock = trio.Lock()
        self._layers_by_name: WeakValueDictionary[str, Layer] = WeakValueDictionary()
        self._stacks_by_key: WeakValueDictionary[object, LayerStack] = WeakValueDictionary()
        self._synced_names: set[str] = set()
        self._deletion_sender, self._deletion_receiver = trio.open_memory_channel[Layer](math.inf)

    def reference_layers(
        self, names: Iterable[str] = (), *, keep_open: bool = True
    ) -> LayerReferences:
        """Return new references to `names`. Only `keep_open` references allow I/O on a layer."""
        return self.reference_counter.reference_layers(names, keep_open=keep_open)

    def get_layer(self, name: str) -> Layer:
        """Return the unique `Layer` object for `name`. Its file need not exist."""
        if layer := self._layers_by_name.get(name):
            return layer
        path = self.directory / name
        is_in_registry = name.endswith(".remote")
        layer = RegistryLayer(path, self._open_registry_blob) if is_in_registry else Layer(path)
        self.remote_sources.attach_copy(layer)
        return self._layers_by_name.setdefault(name, layer)

    async def wait_for_deletion(self) -> None:
        """Wait for the file deletion that is in progress, if any.

        A layer that is referenced again from the shared store may have its old file being deleted.
        """
        async with self._deletion_lock:
            pass

    def get_allocated_sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Return the allocated bytes of each layer in `names` that has a file. This call blocks."""
        sizes = {}
        for name in names:
            with suppress(FileNotFoundError):
                sizes[name] = (self.directory / name).stat().st_blocks * 512
        return sizes

    def get_stack(
        self, names: Sequence[str], device_size: int, volumes: tuple[StackVolume, ...] = ()
    ) -> LayerStack:
        """Return the stack of `names`. Callers with equal arguments share its merged index."""
        key = tuple(names), device_size, volumes
        return self._stacks_by_key.get(key) or self._stacks_by_key.setdefault(
            key, LayerStack([self.get_layer(name) for name in names], device_size, volumes)
        )

    def get_disk_stack(self, snapshot: Snapshot) -> LayerStack:
        """Return the stack of the block device of `snapshot`, including its attached drives."""
        volumes = tuple(
            StackVolume(offset, drive.size_mb * MIB, tuple(map(self.get_layer, drive.layers)))
            for offset, drive in snapshot.machine.volumes
        )
        return self.get_stack(snapshot.disk_layers, snapshot.machine.device_size, volumes)

    async def sync_layers(self, names: Iterable[str]) -> None:
        """Make the finished layers `names` durable."""
        unsynced_names = set(names) - self._synced_names
        if not unsynced_names:
            return
        with self.reference_layers(unsynced_names), telemetry.measure_phase("sync"):
            layers = [self.get_layer(name) for name in unsynced_names]
            pending_layers = [layer for layer in layers if not layer.is_durable]
            if len(pending_layers) > 1:
                async with open_task_group() as nursery:
                    for layer in pending_layers:
                        nursery.start_soon(run_in_thread, layer.make_durable)
            await run_in_thread(self.sync_layers_blocking, layers)

    def sync_layers_concurrently(self, names: Sequence[str]) -> AbstractAsyncContextManager[None]:
        """Run `sync_layers` concurrently with the block, and wait for it when the block exits."""
        is_synced = self._synced_names.issuperset(names)
        return run_concurrently([] if is_synced else [partial(self.sync_layers, names)])

    def sync_layers_blocking(self, layers: Sequence[Layer]) -> None:
        """Make `layers` durable in the calling thread. The caller must reference them."""
        for layer in layers:
            layer.make_durable()
        sync_directory(self.directory)
        self._synced_names.update(layer.name for layer in layers)

    def delete_orphan_files(self) -> None:
        """Delete the unreferenced files. All reachable layers must already be referenced."""
        for path in self.directory.iterdir():
            name = path.name.removesuffix(".partial").removesuffix(checksums.FILE_SUFFIX)
            if not self.reference_counter.get_reference_count(name):
                self._deletion_sender.send_nowait(self.get_layer(name))

    def _discard_layer(self, layer: Layer) -> None:
        self._synced_names.discard(layer.name)
        self.checksum_worker.discard_layer_state(layer.name)
        if self.remote_sources.remove_copy(layer.name):
            # If the name is referenced again, it must not use the stale `layer.remote_copy`.
            del self._layers_by_name[layer.name]
            stale_keys = [
                key for key, stack in self._stacks_by_key.items() if stack.has_layer(layer)
            ]
            for key in stale_keys:
                del self._stacks_by_key[key]
        self._deletion_sender.send_nowait(layer)

    async def _run_deletion_worker(self) -> None:
        with trio.CancelScope(shield=True):
            async for layer in self._deletion_receiver:
                with log_and_suppress(f"could not delete layer {layer.name}"):
                    if layer.exists:  # Most sandboxes never write to their disks.
                        async with self._deletion_lock:
                            if not self.reference_counter.get_reference_count(layer.name):
                                await run_in_thread(layer.delete)


@asynccontextmanager
async def open_layer_store(
    directory: Path,
    reserved_bytes: int = 0,
    open_registry_blob: BlobOpener = _reject_registry_layer,
) -> AsyncIterator[LayerStore]:
    """Yield a `LayerStore`, and run its deletion and checksum workers during the block."""
    directory.mkdir(mode=0o700, exist_ok=True)  # noqa: ASYNC240 - no other task runs yet
    directory.chmod(0o700)  # noqa: ASYNC240 - layers that are shared with jails are world-readable
    store = LayerStore(directory, reserved_bytes, open_registry_blob)
    async with open_task_group() as nursery:
        nursery.start_soon(store._run_deletion_worker)
        with store._deletion_sender:
            async with store.checksum_worker.run_in_background():
                yield store
