"""Merging the top layers of a stack, and the lifetime of a cached merge result."""

import pytest

from agentenv.storage.formats.lsmt import SECTOR_BYTES
from agentenv.storage.layers.compaction import MIN_LAYERS_TO_MERGE, LayerCompactor
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.stack import LayerStack
from agentenv.storage.layers.store import LayerStore

DEVICE_BYTES = 1 << 16


def create_overlapping_layers(references, layer_count):
    layers = [references.create_layer(".lsmt") for _ in range(layer_count)]
    for index, layer in enumerate(layers):
        batch = WriteBatch.from_bytes(index * SECTOR_BYTES, bytes([index + 1]) * 2 * SECTOR_BYTES)
        write_layer(layer, DEVICE_BYTES, [batch])
    return layers


def read_layers(layers):
    data = bytearray(DEVICE_BYTES)
    LayerStack(layers, DEVICE_BYTES).read(0, memoryview(data))
    return data


@pytest.mark.parametrize(
    ("layer_count", "expected_count"),
    [(MIN_LAYERS_TO_MERGE - 1, MIN_LAYERS_TO_MERGE - 1), (MIN_LAYERS_TO_MERGE, 1)],
)
async def test_compaction_preserves_contents(tmp_path, layer_count, expected_count):
    store = LayerStore(tmp_path)
    with store.reference_layers() as references:
        layers = create_overlapping_layers(references, layer_count)
        compacted_layers = await LayerCompactor(store).compact_layers(
            layers, DEVICE_BYTES, references, should_cache_result=False
        )
        assert len(compacted_layers) == expected_count
        assert read_layers(compacted_layers) == read_layers(layers)


async def test_cached_merge_is_reused_until_inputs_are_released(tmp_path):
    store = LayerStore(tmp_path)
    compactor = LayerCompactor(store)
    merged_names = set()
    with store.reference_layers() as snapshot_references:
        layers = create_overlapping_layers(snapshot_references, MIN_LAYERS_TO_MERGE)
        for _ in range(2):
            with store.reference_layers() as launch_references:
                (merged_layer,) = await compactor.compact_layers(
                    layers, DEVICE_BYTES, launch_references, should_cache_result=True
                )
            merged_names.add(merged_layer.name)
        assert len(merged_names) == 1
        assert store.reference_counter.get_reference_count(merged_layer.name) == 1
    assert store.reference_counter.get_reference_count(merged_layer.name) == 0
