"""A stack of read-only layers, presented as one block device."""

import errno
import threading
from collections.abc import Sequence
from typing import NamedTuple

from agentenv.storage.formats.lsmt import ZERO_FILL
from agentenv.storage.layers.extents import ExtentMap
from agentenv.storage.layers.layer import Layer


def read_extents(extents: ExtentMap[Layer], offset: int, buffer: memoryview) -> None:
    """Fill `buffer` with the device's data at `offset`. Unmapped ranges read as zeros."""
    for start, end, layer_offset, layer in extents.find_extents(offset, offset + len(buffer)):
        if layer is None or layer_offset == ZERO_FILL:
            buffer[start - offset : end - offset] = bytes(end - start)
        else:
            layer.read_into(layer_offset, buffer[start - offset : end - offset])


class StackVolume(NamedTuple):
    """A writable range of a device, and its base `layers`, which are below the stack's layers."""

    offset: int
    size: int
    layers: tuple[Layer, ...] = ()


class LayerStack:
    """A read-only `BlockDevice` of `layers`, bottom first. Unmapped ranges read as zeros."""

    def __init__(
        self, layers: Sequence[Layer], device_size: int, volumes: Sequence[StackVolume] = ()
    ) -> None:
        self.volumes = volumes or [StackVolume(0, device_size)]
        self.layers = tuple(layers)
        self.size = device_size
        self.read_count = 0
        self._extents: ExtentMap[Layer] | None = None
        self._lock = threading.Lock()

    @property
    def layer_names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    def has_layer(self, layer: Layer) -> bool:
        """Return whether `layer` belongs to the stack or to one of its volumes."""
        return layer in self.layers or any(layer in volume.layers for volume in self.volumes)

    @property
    def is_indexed(self) -> bool:
        """Whether `extents` has been built, so that accessing it does no I/O."""
        return self._extents is not None

    @property
    def extents(self) -> ExtentMap[Layer]:
        """The merged index, which makes read time independent of depth. The first use blocks."""
        with self._lock:
            if self._extents is None:
                extents = ExtentMap[Layer]()
                for offset, _, layers in *self.volumes, StackVolume(0, self.size, self.layers):
                    for layer in layers:
                        for start, end, layer_offset in layer.entries:
                            extents.put(offset + start, offset + end, layer_offset, layer)
                self._extents = extents
            return self._extents

    def read(self, offset: int, buffer: memoryview) -> None:
        self.read_count += 1
        read_extents(self.extents, offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        raise OSError(errno.EROFS, "the stack is read-only")

    def zero_range(self, offset: int, length: int) -> None:
        raise OSError(errno.EROFS, "the stack is read-only")

    def flush(self) -> None:
        """Do nothing, because a read-only stack has no pending writes."""
