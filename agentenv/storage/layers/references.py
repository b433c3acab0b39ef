"""Reference counts of layers. They are changed only on Trio's thread.

Stored records and running VMs reference every layer that they can reach, so a layer's count falls
to zero exactly when it becomes unreachable. Its file is closed once only records reference it.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, Self

from agentenv.linux import descriptors
from agentenv.storage.layers.layer import Layer


class ReferenceCounter:
    """Counts the references to each layer, which `LayerReferences` objects add and release.

    `on_stored` is called when a reference without `keep_open` is added, as for a record.
    `on_closed` is called when a layer's last `keep_open` reference is released, and
    `on_unreferenced` when its last reference of either type is released.
    """

    def __init__(
        self,
        get_layer: Callable[[str], Layer],
        *,
        on_stored: Callable[[str], None],
        on_closed: Callable[[str], None],
        on_unreferenced: Callable[[Layer], None],
    ) -> None:
        self.get_layer = get_layer
        self._on_stored = on_stored
        self._on_closed = on_closed
        self._on_unreferenced = on_unreferenced
        self._reference_counts: Counter[str] = Counter()
        self._open_counts: Counter[Layer] = Counter()
        self._dependents_by_name: dict[str, LayerReferences] = {}

    def reference_layers(
        self, names: Iterable[str] = (), *, keep_open: bool = True
    ) -> LayerReferences:
        """Return new references to `names`. Only `keep_open` references allow I/O on a layer."""
        return LayerReferences(self, keep_open=keep_open).add(names)

    def get_dependent_references(
        self, owner_name: str, *, keep_open: bool = True
    ) -> LayerReferences:
        """Return references that are released when the file `owner_name` becomes unreferenced."""
        return self._dependents_by_name.setdefault(
            owner_name, self.reference_layers(keep_open=keep_open)
        )

    def get_reference_count(self, name: str) -> int:
        """Return the number of references of either type to the layer `name`."""
        return self._reference_counts[name]

    def is_in_use(self, layer: Layer) -> bool:
        """Return whether `layer` has a `keep_open` reference."""
        return layer in self._open_counts

    def list_names_in_use(self) -> set[str]:
        """Return the names of the layers that have a `keep_open` reference."""
        return {layer.name for layer in self._open_counts}

    def _retain_layer(self, name: str, *, keep_open: bool) -> None:
        self._reference_counts[name] += 1
        if keep_open:
            self._open_counts[self.get_layer(name)] += 1
            descriptors.usage.layer_count = len(self._open_counts)
        else:
            self._on_stored(name)

    def _release_layer(self, name: str, *, keep_open: bool) -> None:
        layer = self.get_layer(name)
        if keep_open:
            self._open_counts[layer] -= 1
            if not self._open_counts[layer]:
                del self._open_counts[layer]
                descriptors.usage.layer_count = len(self._open_counts)
                layer.close()
                self._on_closed(name)
        self._reference_counts[name] -= 1
        if not self._reference_counts[name]:
            del self._reference_counts[name]
            self._on_unreferenced(layer)
            if dependents := self._dependents_by_name.pop(name, None):
                dependents.close()


class LayerReferences:
    """One reference to each layer in `layer_names`. The layers are not deleted before `close`."""

    def __init__(self, reference_counter: ReferenceCounter, *, keep_open: bool) -> None:
        self._reference_counter = reference_counter
        self._keep_open = keep_open
        self.layer_names: set[str] = set()
        self._is_closed = False

    def add(self, names: Iterable[str]) -> Self:
        """Reference the layers `names` too. After `close`, this method does nothing."""
        if self._is_closed:
            return self
        for name in set(names) - self.layer_names:
            self.layer_names.add(name)
            self._reference_counter._retain_layer(name, keep_open=self._keep_open)
        return self

    def create_layer(self, suffix: Literal[".lsmt", ".flat", ".remote", ".journal"]) -> Layer:
        """Reference and return a layer with a new random name. Its file is not created yet."""
        name = secrets.token_hex(16) + suffix
        self.add([name])
        return self._reference_counter.get_layer(name)

    def remove(self, name: str) -> None:
        """Release the reference to the layer `name`, if there is one."""
        if name in self.layer_names:
            self.layer_names.remove(name)
            self._reference_counter._release_layer(name, keep_open=self._keep_open)

    def close(self) -> None:
        """Release all references."""
        self._is_closed = True
        while self.layer_names:
            self._reference_counter._release_layer(
                self.layer_names.pop(), keep_open=self._keep_open
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
