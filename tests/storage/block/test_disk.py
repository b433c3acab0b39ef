"""Writable disks and layer stacks, compared with a byte array as the model."""

import errno
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import trio
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from agentenv.errors import StorageError
from agentenv.storage.block.disk import WritableDisk, recover_disk_layers
from agentenv.storage.formats import journal
from agentenv.storage.formats.lsmt import SECTOR_BYTES
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import LayerStore

DISK_BYTES = 9 << 20
SAMPLE_DATA = random.Random(0).randbytes(1 << 18)
# Sectors near the boundaries of the extent map's buckets and of the disk.
SECTOR_STRATEGY = st.builds(
    lambda boundary, delta: min(
        max(boundary // SECTOR_BYTES + delta, 0), DISK_BYTES // SECTOR_BYTES
    ),
    st.sampled_from([0, 4 << 20, 8 << 20, DISK_BYTES]),
    st.integers(-24, 24),
)
SECTOR_RANGE_STRATEGY = (
    st.tuples(SECTOR_STRATEGY, SECTOR_STRATEGY)
    .map(sorted)
    .filter(lambda bounds: bounds[0] < bounds[1])
)
OPERATION_STRATEGY = st.sampled_from(
    ["write", "write", "write", "zero", "read", "flush", "seal", "relaunch"]
)
STEPS_STRATEGY = st.lists(st.tuples(OPERATION_STRATEGY, SECTOR_RANGE_STRATEGY), max_size=25)


def create_disk(store, layer_names=()):
    return WritableDisk(store, store.get_stack(layer_names, DISK_BYTES), store.reference_layers())


def create_sample_layer(directory):
    layer = LayerStore(directory).reference_layers().create_layer(".lsmt")
    write_layer(layer, DISK_BYTES, [WriteBatch.from_bytes(0, SAMPLE_DATA)])
    return layer


def read_device(device, start=0, end=DISK_BYTES):
    buffer = bytearray(b"?" * (end - start))
    device.read(start, memoryview(buffer))
    return buffer


def read_with_new_store(directory, layer_names):
    """Read the layers' files without any cached state, as another node would."""
    return read_device(LayerStore(directory).get_stack(layer_names, DISK_BYTES))


def modify_disk_and_model(disk, model, operation, start, end, seed):
    pattern = random.Random(seed).randbytes(509) if operation == "write" else b"\0"
    data = (pattern * ((end - start) // len(pattern) + 1))[: end - start]
    model[start:end] = data
    if operation == "write":
        disk.write(start, memoryview(data))
    else:
        disk.zero_range(start, end - start)


def create_durable_directory(volume):
    directory = Path(tempfile.mkdtemp(dir=volume.mount_point))
    subprocess.run(["sync", volume.mount_point], check=True)  # Unaffected by a stubbed `os.fsync`.
    return directory


def recover_layer_names(store, disk):
    return recover_disk_layers(store, disk.journal_name, store.get_stack([], DISK_BYTES))


def read_recovered_disk(store, disk):
    return read_device(store.get_stack(recover_layer_names(store, disk), DISK_BYTES))


@settings(max_examples=40)
@given(STEPS_STRATEGY)
def test_disk_and_snapshots_match_byte_array_model(steps):
    with tempfile.TemporaryDirectory() as directory:
        store = LayerStore(Path(directory))
        disk = create_disk(store)
        model = bytearray(DISK_BYTES)
        snapshots = []
        for seed, (operation, sector_range) in enumerate(steps):
            start, end = (sector * SECTOR_BYTES for sector in sector_range)
            if operation in ("write", "zero"):
                modify_disk_and_model(disk, model, operation, start, end, seed)
            elif operation == "flush":
                disk.flush()
            elif operation != "read":
                layer_names = trio.run(disk.seal)
                snapshots.append((layer_names, bytes(model)))
                if operation == "relaunch":
                    disk = create_disk(store, layer_names)
            assert read_device(disk, start, end) == model[start:end]
        assert read_device(disk) == model
        for layer_names, expected_data in snapshots:
            assert read_with_new_store(Path(directory), layer_names) == expected_data


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
@given(steps=STEPS_STRATEGY)
@example(steps=[("write", [0, 8]), ("flush", [0, 1])])
@example(steps=[("write", [0, 8]), ("seal", [0, 1]), ("write", [4, 12]), ("flush", [0, 1])])
@example(steps=[("write", [0, 8]), ("flush", [0, 1])] * 2)
@example(steps=[("write", [0, 8]), ("flush", [0, 1]), ("zero", [0, 4]), ("flush", [0, 1])])
def test_recovered_sector_has_flushed_or_later_data(crash_volume, steps):
    directory = create_durable_directory(crash_volume)
    store = LayerStore(directory)
    disk = create_disk(store)
    model = bytearray(DISK_BYTES)
    allowed_versions = [bytes(model)]
    for seed, (operation, sector_range) in enumerate(steps):
        start, end = (sector * SECTOR_BYTES for sector in sector_range)
        if operation in ("write", "zero"):
            modify_disk_and_model(disk, model, operation, start, end, seed)
            allowed_versions.append(bytes(model))
        elif operation == "seal":
            trio.run(disk.seal)
        else:
            disk.flush()
            allowed_versions = [bytes(model)]
    for _ in range(2):  # Recovery must be repeatable after a second crash.
        crash_volume.simulate_crash(store)
        store = LayerStore(directory)
        recovered_data = read_recovered_disk(store, disk)
        if recovered_data not in allowed_versions:
            for offset in range(0, DISK_BYTES, SECTOR_BYTES):
                sector = recovered_data[offset : offset + SECTOR_BYTES]
                assert any(version.startswith(sector, offset) for version in allowed_versions)


def test_crash_discards_unflushed_overwrite(crash_volume):
    directory = create_durable_directory(crash_volume)
    store = LayerStore(directory)
    disk = create_disk(store)
    disk.write(0, memoryview(b"a" * 4096))
    disk.flush()
    disk.write(0, memoryview(b"b" * 4096))
    crash_volume.simulate_crash(store)
    assert read_recovered_disk(LayerStore(directory), disk)[:4096] == b"a" * 4096


def test_failed_layer_sync_is_permanent_and_not_reported_as_enospc(tmp_path):
    disk = create_disk(LayerStore(tmp_path))
    disk.write(0, memoryview(b"x" * SECTOR_BYTES))
    with (
        patch("os.fdatasync", side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(OSError, match="No space left") as first_failure,
    ):
        disk.flush()
    with pytest.raises(OSError, match="writes may be lost") as second_failure:
        disk.flush()
    assert first_failure.value.errno == second_failure.value.errno == errno.EIO


def test_failed_journal_sync_is_retried_in_new_file(tmp_path):
    disk = create_disk(LayerStore(tmp_path))
    disk.write(0, memoryview(b"x" * SECTOR_BYTES))
    disk.flush()
    disk.write(SECTOR_BYTES, memoryview(b"y" * SECTOR_BYTES))
    with (
        patch("os.fdatasync", side_effect=[None, OSError(errno.ENOSPC, "No space left")]),
        pytest.raises(OSError, match="No space left"),
    ):
        disk.flush()
    journal_path = tmp_path / disk.journal_name
    # Simulate the kernel dropping the journal's pages after the failed sync.
    journal_path.write_bytes(bytes(journal_path.stat().st_size))
    disk.flush()
    recovered_data = read_recovered_disk(LayerStore(tmp_path), disk)
    assert recovered_data[: 2 * SECTOR_BYTES] == b"x" * SECTOR_BYTES + b"y" * SECTOR_BYTES


def test_layer_sync_can_be_retried_after_open_failure(tmp_path):
    layer = create_sample_layer(tmp_path)
    layer.close()
    with (
        patch("os.open", side_effect=OSError(errno.EMFILE, "Too many open files")),
        pytest.raises(OSError) as failure,
    ):
        layer.make_durable()
    assert failure.value.errno == errno.EMFILE
    layer.make_durable()
    assert layer.is_durable


def test_torn_journal_recovers_previous_flush(tmp_path):
    original_directory = tmp_path / "original"
    original_directory.mkdir()
    disk = create_disk(LayerStore(original_directory))
    journal_versions = []
    for offset in 0, SECTOR_BYTES:
        disk.write(offset, memoryview(b"x" * SECTOR_BYTES))
        disk.flush()
        journal_versions.append((original_directory / disk.journal_name).read_bytes())
    first_journal, second_journal = journal_versions
    for torn_length in range(len(first_journal), len(second_journal), 7):
        directory = shutil.copytree(original_directory, tmp_path / str(torn_length))
        (directory / disk.journal_name).write_bytes(second_journal[:torn_length] + b"\0\0\n")
        data = read_with_new_store(directory, recover_layer_names(LayerStore(directory), disk))
        assert data[: 2 * SECTOR_BYTES] == b"x" * SECTOR_BYTES + bytes(SECTOR_BYTES)


def test_flush_makes_inherited_layers_durable(tmp_path):
    store = LayerStore(tmp_path)
    parent_disk = create_disk(store)
    parent_disk.write(0, memoryview(b"p" * SECTOR_BYTES))
    lower_stack = store.get_stack(trio.run(parent_disk.seal), DISK_BYTES)
    child_disk = create_disk(store, lower_stack.layer_names)
    with pytest.raises(StorageError, match="never synced to stable storage"):
        recover_disk_layers(store, child_disk.journal_name, lower_stack)
    child_disk.flush()
    layer_names = recover_disk_layers(store, child_disk.journal_name, lower_stack)
    assert read_with_new_store(tmp_path, layer_names)[:SECTOR_BYTES] == b"p" * SECTOR_BYTES


def test_overwrites_and_discards_allocate_no_extra_space(tmp_path):
    disk = create_disk(LayerStore(tmp_path))
    for iteration in range(40):
        disk.write(0, memoryview(os.urandom(1 << 20)))
        if iteration % 2:
            disk.zero_range(0, 1 << 20)
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.iterdir()) < 1 << 20


def test_stack_depth_can_exceed_image_layer_limit(tmp_path):
    disk = create_disk(LayerStore(tmp_path))
    for depth in range(300):
        disk.write(depth * SECTOR_BYTES, memoryview(bytes([depth % 251]) * 2 * SECTOR_BYTES))
        layer_names = trio.run(disk.seal)
    data = read_with_new_store(tmp_path, layer_names)
    assert data[: 300 * SECTOR_BYTES : SECTOR_BYTES] == bytes(depth % 251 for depth in range(300))


@pytest.mark.parametrize(
    ("offset", "length"), [(1, SECTOR_BYTES), (0, 1), (DISK_BYTES, SECTOR_BYTES)]
)
def test_unaligned_or_out_of_bounds_write_is_rejected(tmp_path, offset, length):
    with pytest.raises(OSError, match=f"offset={offset}, length={length} must be 512-byte aligned"):
        create_disk(LayerStore(tmp_path)).write(offset, memoryview(bytes(length)))


def test_journal_corruption_at_any_offset_is_reported(tmp_path):
    disk = create_disk(LayerStore(tmp_path))
    for offset in 0, SECTOR_BYTES, 2 * SECTOR_BYTES:
        disk.write(offset, memoryview(b"x" * SECTOR_BYTES))
        disk.flush()
    data = (tmp_path / disk.journal_name).read_bytes()
    first_line = data.splitlines(keepends=True)[0]
    corrupt_journals = [
        *(
            data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
            for index in range(len(data))
        ),
        first_line[:-1],
        first_line[:20] + bytes(20) + first_line[40:],
    ]
    for corrupt_journal in corrupt_journals:
        with pytest.raises(StorageError, match="disk journal is corrupt"):
            journal.replay_journal(corrupt_journal)


def test_repeated_discards_keep_memory_and_journal_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("agentenv.storage.block.disk._JOURNAL_COMPACTION_MIN_ENTRIES", 10)
    disk = create_disk(LayerStore(tmp_path))
    for iteration in range(600):
        disk.zero_range(0, 2 * SECTOR_BYTES)
        disk.write(SECTOR_BYTES, memoryview(bytes([iteration % 251]) * SECTOR_BYTES))
        if iteration >= 300:
            disk.flush()
        assert len(disk._upper.unjournaled_entries) < 20
    assert (tmp_path / disk.journal_name).stat().st_size < 4096
    data = read_with_new_store(tmp_path, recover_layer_names(LayerStore(tmp_path), disk))
    assert data[: 2 * SECTOR_BYTES] == bytes(SECTOR_BYTES) + bytes([599 % 251]) * SECTOR_BYTES


def test_extent_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("agentenv.storage.block.disk.MAX_EXTENTS", 100)
    disk = create_disk(LayerStore(tmp_path))
    with pytest.raises(OSError, match="more than 100 extents") as failure:
        for offset in range(0, 204 * SECTOR_BYTES, 2 * SECTOR_BYTES):
            disk.zero_range(offset, SECTOR_BYTES)
    assert failure.value.errno == errno.EFBIG  # After ENOSPC, the guest would wait forever.


@settings(max_examples=40)
@given(st.integers(0, 300_000), st.integers(0, 7))
def test_flipped_bit_in_layer_is_detected(offset, bit_index):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        layer = create_sample_layer(directory)
        layer.make_durable()
        layer.ensure_checksums()
        assert read_with_new_store(directory, [layer.name])[: len(SAMPLE_DATA)] == SAMPLE_DATA
        layer_path = directory / layer.name
        file_data = bytearray(layer_path.read_bytes())
        file_data[offset % len(file_data)] ^= 1 << bit_index
        layer_path.write_bytes(file_data)
        with pytest.raises(StorageError, match=f"{layer.name} is corrupt"):
            read_with_new_store(directory, [layer.name])


async def test_flush_of_unmodified_disk_writes_no_journal(tmp_path):
    store = LayerStore(tmp_path)
    sector = memoryview(bytes(SECTOR_BYTES))
    parent_disk = create_disk(store)
    parent_disk.write(0, sector)
    layer_names = await parent_disk.seal()
    await store.sync_layers(layer_names)
    child_disk = create_disk(store, layer_names)
    child_disk.flush()
    assert not (tmp_path / child_disk.journal_name).exists()
    child_disk.write(0, sector)
    child_disk.flush()
    assert (tmp_path / child_disk.journal_name).exists()
