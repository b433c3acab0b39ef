"""Memory captures of a real private mapping, in a child process that acts as the VMM."""

import errno
import mmap
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv.linux import process_memory
from agentenv.linux.libc import get_buffer_address
from agentenv.linux.process_memory import PAGE_BYTES
from agentenv.linux.write_tracking import open_write_tracker
from agentenv.storage.formats import lsmt
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory import buffered_writer, guest_ram
from agentenv.storage.memory.snapshotter import MemorySnapshotter

PAGE_COUNT = 300
RAM_BYTES = PAGE_BYTES * PAGE_COUNT
OPERATION_STRATEGY = st.sampled_from(
    ["write", "write", "balloon", "capture", "start_precopy", "abort_precopy"]
)
STEPS_STRATEGY = st.lists(
    st.tuples(OPERATION_STRATEGY, st.integers(0, PAGE_COUNT - 1), st.integers(1, 200)), max_size=20
)

FAKE_VMM_PROGRAM = """
import ctypes, mmap, os, sys
ram = mmap.mmap(int(sys.argv[1]), 0, access=mmap.ACCESS_COPY)
print(ctypes.addressof(ctypes.c_char.from_buffer(ram)), flush=True)
for line in sys.stdin:
    exec(line); print(flush=True)
"""


@contextmanager
def start_fake_vmm(layer, *, tracks_writes=True):
    """Map `layer` privately as `ram` in a child process.

    Yields a function that executes a Python statement in the child, and the mapping's `GuestRam`.
    """

    def execute_in_vmm(statement):
        print(statement, file=child.stdin, flush=True)
        assert child.stdout.readline() == "\n"

    command = [sys.executable, "-Sc", FAKE_VMM_PROGRAM, str(layer.fd)]
    with (
        subprocess.Popen(
            command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[layer.fd]
        ) as child,
        ExitStack() as resources,
    ):
        address = int(child.stdout.readline())
        region_size = RAM_BYTES // 2
        regions = [
            guest_ram.RamRegion(0, region_size, address),
            guest_ram.RamRegion(region_size, region_size, address + region_size),
        ]
        write_tracker_fd = open_write_tracker(child.pid, resources) if tracks_writes else None
        yield execute_in_vmm, guest_ram.GuestRam(child.pid, regions, write_tracker_fd)


def read_ram(ram):
    return bytes(ram.read_ranges([(0, RAM_BYTES)], bytearray(RAM_BYTES)))


def read_stack(stack):
    data = bytearray(RAM_BYTES)
    stack.read(0, memoryview(data))
    return data


def create_template_stack(store):
    layer = store.reference_layers().create_layer(".flat")
    batch = WriteBatch.from_bytes(10 * PAGE_BYTES, os.urandom(200 * PAGE_BYTES))
    write_layer(layer, RAM_BYTES, [batch])
    return store.get_stack([layer.name], RAM_BYTES)


def create_lsmt_layer(store):
    return store.reference_layers().create_layer(".lsmt")


def capture_memory(store, snapshotter, on_memory_read=lambda: None, *, will_sync=True):
    return snapshotter.capture_memory(create_lsmt_layer(store), on_memory_read, will_sync=will_sync)


@contextmanager
def reduce_size_limits():
    with (
        patch.object(guest_ram, "MAX_SMALL_LAYER_BYTES", 40 * PAGE_BYTES),
        patch.multiple(
            "agentenv.storage.memory.snapshotter", _BATCH_BYTES=9 * PAGE_BYTES, _MAX_STACK_DEPTH=3
        ),
        patch.multiple(buffered_writer, _WRITE_CHUNK_BYTES=7 * PAGE_BYTES, _buffer_pool=[]),
        patch.object(lsmt, "_MAX_ENTRY_BYTES", 83 * 512),
    ):
        yield


@pytest.mark.slow
@settings(max_examples=80)
@given(STEPS_STRATEGY, st.booleans(), st.booleans())
def test_every_capture_equals_ram(steps, parent_lacks_mapped_layer, tracks_writes):
    with tempfile.TemporaryDirectory() as directory, reduce_size_limits(), ExitStack() as resources:
        store = LayerStore(Path(directory))
        mapped_stack = parent_stack = create_template_stack(store)
        if parent_lacks_mapped_layer:  # This happens when a capture replaces a small top layer.
            write_layer(store.get_layer("empty.flat"), RAM_BYTES, [])
            parent_stack = store.get_stack(["empty.flat"], RAM_BYTES)
        execute_in_vmm, ram = resources.enter_context(
            start_fake_vmm(mapped_stack.layers[0], tracks_writes=tracks_writes)
        )
        snapshotter = MemorySnapshotter(ram, mapped_stack, parent_stack)
        precopy_pages = None
        for operation, first_page, page_count in [*steps, ("capture", 0, 1)]:
            start = first_page * PAGE_BYTES
            length = min(page_count, PAGE_COUNT - first_page) * PAGE_BYTES
            if operation == "write":
                execute_in_vmm(f"ram[{start} : {start + length}] = os.urandom({length})")
            elif operation == "balloon":
                execute_in_vmm(f"ram.madvise(mmap.MADV_DONTNEED, {start}, {length})")
            elif operation == "start_precopy":
                precopy_pages = snapshotter.find_precopy_pages()
            elif operation == "abort_precopy":
                snapshotter.find_precopy_pages()
                precopy_pages = None
            else:
                if precopy_pages:
                    snapshotter.write_precopy_layer(precopy_pages, create_lsmt_layer(store))
                precopy_pages = None
                captured_stack = capture_memory(store, snapshotter)
                assert read_stack(captured_stack) == read_ram(ram)
                assert len(captured_stack.layers) <= 4


@pytest.mark.parametrize("will_sync", [True, False])
@pytest.mark.parametrize(
    ("scattered_page_count", "contiguous_page_count"), [(0, 0), (0, 9), (20, 30), (20, 90), (90, 0)]
)
@reduce_size_limits()
def test_capture_excludes_writes_after_on_memory_read(
    tmp_path, will_sync, scattered_page_count, contiguous_page_count
):
    def overwrite_ram():
        execute_in_vmm(f"ram[:] = os.urandom({RAM_BYTES})")

    store = LayerStore(tmp_path)
    mapped_stack = create_template_stack(store)
    stride = 2 * PAGE_BYTES
    scattered_end = scattered_page_count * stride
    contiguous_end = contiguous_page_count * PAGE_BYTES
    with start_fake_vmm(mapped_stack.layers[0]) as (execute_in_vmm, ram):
        execute_in_vmm(
            f"ram[{PAGE_BYTES}:{scattered_end}:{stride}] = b'b' * {scattered_page_count}"
        )
        snapshotter = MemorySnapshotter(ram, mapped_stack, mapped_stack)
        execute_in_vmm(f"ram[:{contiguous_end}] = os.urandom({contiguous_end})")
        execute_in_vmm(f"ram.madvise(mmap.MADV_DONTNEED, {11 * PAGE_BYTES}, {2 * PAGE_BYTES})")
        expected_data = read_ram(ram)
        captured_stack = capture_memory(store, snapshotter, overwrite_ram, will_sync=will_sync)
        assert read_stack(captured_stack) == expected_data != read_ram(ram)


def test_capture_stores_only_changed_pages_and_copy_restores_them(tmp_path):
    store = LayerStore(tmp_path)
    mapped_stack = create_template_stack(store)
    with (
        start_fake_vmm(mapped_stack.layers[0]) as (execute_in_vmm, ram),
        start_fake_vmm(mapped_stack.layers[0]) as (_, restored_ram),
    ):
        initial_data = read_ram(ram)  # Reading a page must not mark it as changed.
        start = 149 * PAGE_BYTES + 1
        execute_in_vmm(f"ram[{start} : {start + PAGE_BYTES}] = os.urandom({PAGE_BYTES})")
        first_stack = capture_memory(store, MemorySnapshotter(ram, mapped_stack, mapped_stack))
        assert [entry[:2] for entry in first_stack.layers[-1].entries] == [
            (149 * PAGE_BYTES, 150 * PAGE_BYTES),  # The first region ends here.
            (150 * PAGE_BYTES, 151 * PAGE_BYTES),
        ]

        guest_ram.copy_layers_into_ram(restored_ram, first_stack.layers[-1:])
        assert read_ram(restored_ram) == read_ram(ram) != initial_data

        execute_in_vmm("ram[0] = 1")
        second_stack = capture_memory(store, MemorySnapshotter(ram, mapped_stack, first_stack))
        assert [entry[:2] for entry in second_stack.layers[-1].entries] == [(0, PAGE_BYTES)]


@pytest.mark.portable
@reduce_size_limits()
def test_scan_after_precopy_reports_only_later_writes(tmp_path):
    store = LayerStore(tmp_path)
    mapped_stack = create_template_stack(store)
    with start_fake_vmm(mapped_stack.layers[0]) as (execute_in_vmm, ram):
        execute_in_vmm(f"ram[:] = os.urandom({RAM_BYTES})")
        snapshotter = MemorySnapshotter(ram, mapped_stack, mapped_stack)
        precopy_pages = snapshotter.find_precopy_pages()
        assert precopy_pages, "write tracking needs Linux 6.7"
        execute_in_vmm(f"ram[{7 * PAGE_BYTES}] ^= 1")
        snapshotter.write_precopy_layer(precopy_pages, create_lsmt_layer(store))
        # The kernel, not user code, writes the last page.
        execute_in_vmm(f"os.readv(os.open('/dev/zero', 0), [memoryview(ram)[{-PAGE_BYTES}:]])")
        assert snapshotter._scan_private_pages(ram.regions).dirty_ranges == [
            (7 * PAGE_BYTES, 8 * PAGE_BYTES),
            (RAM_BYTES - PAGE_BYTES, RAM_BYTES),
        ]


@pytest.mark.parametrize("has_scan_ioctl", [True, False], ids=["scan_ioctl", "pagemap_read"])
@pytest.mark.parametrize("range_count", [0, 1, 511, 512, 513, 1024, 3000])
def test_find_private_ranges_reports_every_written_page(monkeypatch, has_scan_ioctl, range_count):
    if not has_scan_ioctl:
        error = OSError(errno.ENOTTY, "no such ioctl")
        monkeypatch.setattr(process_memory.fcntl, "ioctl", Mock(side_effect=error))
    ram = mmap.mmap(-1, 6001 * PAGE_BYTES, mmap.MAP_PRIVATE)
    ram.madvise(mmap.MADV_NOHUGEPAGE)
    written_offsets = range(PAGE_BYTES, 2 * range_count * PAGE_BYTES, 2 * PAGE_BYTES)
    for offset in written_offsets:
        ram[offset] = 1
    ranges = process_memory.find_private_ranges(os.getpid(), get_buffer_address(ram), len(ram))
    assert ranges == [(offset, offset + PAGE_BYTES, False) for offset in written_offsets]


def test_find_private_ranges_raises_for_exited_process():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(ProcessLookupError):
            process_memory.find_private_ranges(child.pid, 0, 1 << 20)
