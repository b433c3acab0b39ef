"""Encoding and decoding of the LSMT layer format."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv.errors import StorageError
from agentenv.storage.formats import lsmt
from agentenv.storage.formats.lsmt import ZERO_FILL, IndexEntry
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import LayerStore

SAMPLE_INDEX_ENTRIES = [IndexEntry(1024, 2048, 4096), IndexEntry(4096, 8192, ZERO_FILL)]
SAMPLE_LAYER_DATA = (
    lsmt.encode_header(1 << 30)
    + b"x" * 1024
    + lsmt.encode_index_and_trailer(SAMPLE_INDEX_ENTRIES, 5120, 1 << 30)
)


def decode_entries(layer_data):
    trailer = lsmt.decode_trailer(layer_data[:4096], layer_data[-4096:], len(layer_data))
    return lsmt.decode_index(layer_data[trailer.index_offset :][: trailer.index_size], trailer)


def test_encoding_matches_overlaybd_layout():
    header = SAMPLE_LAYER_DATA[:4096]
    index = SAMPLE_LAYER_DATA[5120:-4096]
    trailer = SAMPLE_LAYER_DATA[-4096:]
    assert header[:8] == trailer[:8] == b"LSMT\0\1\2\0"
    assert struct.unpack_from("<IIQQQ", header, 24) == (390, 7, 0, 0, 1 << 30)
    assert struct.unpack_from("<IIQQQ", trailer, 24) == (390, 6, 5120, 256, 1 << 30)
    assert trailer[132:134] == b"\1\1"
    index_fields = struct.unpack_from("<6Q", index)
    assert index_fields == (2 | 2 << 50, 8, 8 | 8 << 50, 10 | 1 << 55, (1 << 50) - 1, 0)
    assert decode_entries(SAMPLE_LAYER_DATA) == SAMPLE_INDEX_ENTRIES


async def test_synced_layer_survives_power_loss(crash_volume):
    store = LayerStore(crash_volume.mount_point)
    layer = store.reference_layers().create_layer(".lsmt")
    write_layer(layer, 1 << 30, [WriteBatch.from_bytes(1024, b"x" * 1024)])
    await store.sync_layers([layer.name])
    crash_volume.simulate_crash(store)
    layer_data = (crash_volume.mount_point / layer.name).read_bytes()
    assert decode_entries(layer_data) == SAMPLE_INDEX_ENTRIES[:1]
    assert layer_data[4096:5120] == b"x" * 1024


def test_long_range_is_split_at_maximum_entry_length():
    index_and_trailer = lsmt.encode_index_and_trailer(
        [IndexEntry(0, 20 << 20, ZERO_FILL)], 4096, 1 << 30
    )
    entries = decode_entries(lsmt.encode_header(1 << 30) + index_and_trailer)
    assert [(entry.end - entry.start) // 512 for entry in entries] == [16383, 16383, 8194]


@pytest.mark.parametrize("length", [0, 100, 4096, 8192, len(SAMPLE_LAYER_DATA) - 1])
def test_truncated_layer_is_rejected(length):
    with pytest.raises(StorageError):
        decode_entries(SAMPLE_LAYER_DATA[:length])


@given(
    st.sampled_from([0, 5120, len(SAMPLE_LAYER_DATA) - 4096]),
    st.integers(0, 56),
    st.binary(max_size=8),
)
def test_corrupt_layer_never_yields_out_of_bounds_entry(section_offset, field_offset, replacement):
    offset = section_offset + field_offset
    layer_data = (
        SAMPLE_LAYER_DATA[:offset] + replacement + SAMPLE_LAYER_DATA[offset + len(replacement) :]
    )
    with suppress(StorageError):
        for start, end, layer_offset in decode_entries(layer_data):
            max_offset = len(layer_data) - (end - start)
            assert layer_offset == ZERO_FILL or 4096 <= layer_offset <= max_offset
