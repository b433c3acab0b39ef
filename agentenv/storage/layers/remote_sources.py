"""Layers whose data is in the shared store or a registry, and eviction of their local files."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from attrs import define

from agentenv import telemetry
from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.storage.layers.checksum_worker import ChecksumWorker
from agentenv.storage.layers.layer import Layer, RemoteCopy
from agentenv.storage.layers.references import ReferenceCounter
from agentenv.storage.layers.registry_layer import RegistryLayer


@define
class _CopyRegistration:
    remote_copy: RemoteCopy
    on_unreferenced: Callable[[str], None]
    used_at: float
    """The monotonic time at which the copy was registered, or the layer was last closed."""


class RemoteSources:
    """Tracks the layers that have a copy in the shared store, and evicts their local files."""

    def __init__(
        self, reference_counter: ReferenceCounter, checksum_worker: ChecksumWorker
    ) -> None:
        self._reference_counter = reference_counter
        self._checksum_worker = checksum_worker
        self._get_layer = reference_counter.get_layer
        self._registrations_by_name: dict[str, _CopyRegistration] = {}

    def add_copy(
        self, name: str, remote_copy: RemoteCopy, on_unreferenced: Callable[[str], None]
    ) -> None:
        """Register `remote_copy` for the layer `name`.

        When the layer's last reference is released, the copy is unregistered and `on_unreferenced`
        is called with `name`.
        """
        self._registrations_by_name[name] = _CopyRegistration(
            remote_copy, on_unreferenced, time.monotonic()
        )
        self.attach_copy(self._get_layer(name))

    def attach_copy(self, layer: Layer) -> None:
        """Make `layer` read from its copy, if it has one and has no local file."""
        if layer.name in self._registrations_by_name and not layer.is_durable:
            layer.remote_copy = self._registrations_by_name[layer.name].remote_copy

    def remove_copy(self, name: str) -> bool:
        """Unregister the copy of the unreferenced layer `name`, and return whether it had one."""
        if registration := self._registrations_by_name.pop(name, None):
            registration.on_unreferenced(name)
        return registration is not None

    def record_use(self, name: str) -> None:
        """Mark the layer `name` as the most recently used."""
        if registration := self._registrations_by_name.get(name):
            registration.used_at = time.monotonic()

    def list_evictable_layers(self) -> list[str]:
        """Return the layers that have a copy and are not in use, least recently used first."""
        names = self._registrations_by_name.keys() - self._reference_counter.list_names_in_use()
        return sorted(names, key=lambda name: self._registrations_by_name[name].used_at)

    def evict_layer(self, name: str) -> None:
        """Delete the local file of the layer `name`, if it has a copy and is not in use."""
        registration = self._registrations_by_name.get(name)
        if registration is None:
            return
        layer = self._get_layer(name)
        if self._reference_counter.is_in_use(layer):
            return
        # The file is renamed to a temporary layer, which the store deletes in the background.
        with self._reference_counter.reference_layers() as references, suppress(FileNotFoundError):
            layer.evict_file(registration.remote_copy, references.create_layer(".flat"))
        self._checksum_worker.invalidate_verification(name)

    def list_copies_without_local_file(self, names: Iterable[str]) -> list[RemoteCopy]:
        """Return the copies of the layers in `names` that have no local file."""
        return [
            remote_copy
            for name in self._registrations_by_name.keys() & names
            if (remote_copy := self._get_layer(name).remote_copy)
        ]

    async def prefetch_layers(self, names: Iterable[str]) -> None:
        """Fetch the blocks that a launch is known to read. The caller must reference `names`."""
        if remote_copies := self.list_copies_without_local_file(names):
            with telemetry.measure_phase("prefetch"):
                async with open_task_group() as nursery:
                    for remote_copy in remote_copies:
                        nursery.start_soon(run_in_thread, remote_copy.prefetch)

    def find_remote_sources(self, names: Collection[str]) -> list[RemoteCopy | RegistryLayer]:
        """Return the sources of the layers that are read from the shared store or a registry."""
        layers = (self._get_layer(name) for name in names if name.endswith(".remote"))
        return [
            *self.list_copies_without_local_file(names),
            *(layer for layer in layers if isinstance(layer, RegistryLayer)),
        ]

    def get_outage_reason(self, names: Collection[str]) -> str | None:
        """Return why one of the layers `names` is temporarily unreadable, or None if none is."""
        for source in self.find_remote_sources(names):
            if reason := source.outage_reason:
                return reason
        return None
