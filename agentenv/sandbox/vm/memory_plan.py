"""The choice between mapping a snapshot's memory layers and copying them into guest RAM."""

from typing import Self

from attrs import frozen

from agentenv.storage.formats.manifest import MIB, Snapshot
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory import guest_ram


@frozen
class MemoryLoadPlan:
    """Describes how a snapshot's memory is loaded into a VMM."""

    mapped_stack: LayerStack
    """The layers that the VMM maps as guest RAM."""
    patch_layers: tuple[Layer, ...]
    """The small top layers that are copied into guest RAM, over the mapping."""
    parent_stack: LayerStack
    """The layers on top of which the next capture writes its layer."""

    @classmethod
    def from_snapshot(
        cls,
        snapshot: Snapshot,
        store: LayerStore,
        *,
        can_patch: bool,
        should_map_small_layers: bool,
    ) -> Self:
        """Return the plan for `snapshot`. Small top layers are copied if the VMM `can_patch`.

        With `should_map_small_layers`, small layers are mapped too. That is slower for one VM,
        but uses less memory for many.
        """
        layer_names = snapshot.memory.layers if snapshot.memory else ()
        full_stack = store.get_stack(layer_names, snapshot.machine.memory_mb * MIB)
        parent_count = len(layer_names)
        if not should_map_small_layers:
            while parent_count and guest_ram.is_small_layer(full_stack.layers[parent_count - 1]):
                parent_count -= 1
        parent_stack = store.get_stack(layer_names[:parent_count], full_stack.size)
        return cls(
            mapped_stack=parent_stack if can_patch else full_stack,
            patch_layers=full_stack.layers[parent_count:] if can_patch else (),
            parent_stack=parent_stack,
        )
