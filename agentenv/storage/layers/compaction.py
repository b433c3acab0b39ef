"""Merging the top layers of a deep stack, which bounds the cost of captures and launches.

A running disk continues to read its original layers. Only its later snapshots reference the merged
layer, so no layer that is in use or listed in a journal ever changes.
"""

import errno
import shutil
from collections.abc import Sequence
from pathlib import Path

import trio

from agentenv.concurrency import run_in_thread
from agentenv.linux.scheduling import lower_thread_priority
from agentenv.storage.formats.lsmt import HEADER_BYTES
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.registry_layer import RegistryLayer
from agentenv.storage.layers.repack import iterate_extent_data, pack_entries
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore

MIN_LAYERS_TO_MERGE = 8
_LAYER_SIZE_TOLERANCE_BYTES = 1 << 20
_MIN_FREE_BYTES = 1 << 30


class LayerCompactor:
    """Runs a node's merges one at a time, and reuses the result for launches of one snapshot."""

    def __init__(self, store: LayerStore) -> None:
        self._store = store
        self._lock = trio.Lock()
        self._merged_name_by_inputs: dict[tuple[str, ...], str] = {}
        """The name of each cached merged layer, keyed by the names of its input layers."""

    async def compact_layers(
        self,
        layers: Sequence[Layer],
        device_size: int,
        result_references: LayerReferences,
        *,
        should_cache_result: bool,
    ) -> list[Layer]:
        """Return layers with the same contents as `layers`, with the top ones merged if eligible.

        The merged layer is added to `result_references`. Pass `should_cache_result` if `layers`
        are those of a snapshot: every launch of it needs the same merge, so the result is kept for
        as long as the top input layer exists. Raises `OSError` if the volume has too little space.
        """
        if len(layers) < MIN_LAYERS_TO_MERGE:
            return list(layers)
        merge_count = await run_in_thread(_count_layers_to_merge, layers)
        if not merge_count:
            return list(layers)
        reference_counter = self._store.reference_counter
        async with self._lock:
            self._merged_name_by_inputs = {
                input_names: name
                for input_names, name in self._merged_name_by_inputs.items()
                if reference_counter.get_reference_count(name)
            }
            input_stack = LayerStack(layers[-merge_count:], device_size)
            input_names = input_stack.layer_names
            merged_name = self._merged_name_by_inputs.get(input_names)
            if merged_name is None:
                merged_layer = result_references.create_layer(".lsmt")
                merged_name = merged_layer.name
                await run_in_thread(_merge_layers, input_stack, merged_layer, self._store.directory)
                await self._store.sync_layers([merged_name])
                if should_cache_result:
                    dependents = reference_counter.get_dependent_references(
                        input_names[-1], keep_open=False
                    )
                    dependents.add([merged_name])
                    self._merged_name_by_inputs[input_names] = merged_name
            result_references.add([merged_name])
        return [*layers[:-merge_count], self._store.get_layer(merged_name)]


def _count_layers_to_merge(layers: Sequence[Layer]) -> int:
    """Return the number of top layers to merge, or 0 if too few are eligible.

    A large layer is eligible only once the layers above it total half its size, which limits how
    often its data is copied.
    """
    layer_count = 0
    total_bytes = 0
    for layer in reversed(layers):
        if isinstance(layer, RegistryLayer) or (
            layer_count and layer.file_size > 2 * total_bytes + _LAYER_SIZE_TOLERANCE_BYTES
        ):
            break
        layer_count += 1
        total_bytes += layer.file_size
    return layer_count if layer_count >= MIN_LAYERS_TO_MERGE else 0


def _merge_layers(stack: LayerStack, output_layer: Layer, directory: Path) -> None:
    """Write the contents of `stack` to `output_layer`. It must run in a Trio worker thread."""
    free_bytes = shutil.disk_usage(directory).free
    required_bytes = _MIN_FREE_BYTES + 2 * sum(layer.file_size for layer in stack.layers)
    if free_bytes < required_bytes:  # The remaining space is reserved for sandboxes.
        raise OSError(
            errno.ENOSPC, f"a merge needs {required_bytes} bytes of free space, not {free_bytes}"
        )
    output_layer.initialize_file(stack.size)
    # Build both indexes before lowering the priority: a preempted thread that holds the GIL blocks
    # the event loop.
    extents = stack.extents
    entries = pack_entries(extents)
    offset = HEADER_BYTES
    with lower_thread_priority():
        for chunk in iterate_extent_data(extents, trio.from_thread.check_cancelled):
            output_layer.write(offset, chunk)
            offset += len(chunk)
    output_layer.seal(entries, offset, stack.size)
