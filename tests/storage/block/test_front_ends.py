"""Conformance tests for FUSE and ublk. As in the node, only other processes open an export."""

import errno
import os
import subprocess
import threading
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import trio

from agentenv import telemetry
from agentenv.errors import StorageError
from agentenv.linux.scheduling import set_io_flusher
from agentenv.storage.block import export as export_module
from agentenv.storage.block import fuse, ublk
from agentenv.storage.block.disk import WritableDisk, recover_disk_layers
from agentenv.storage.block.export import DeviceExport, PlaceholderDevice
from agentenv.storage.layers.store import LayerStore
from tools.testbed import leaks

DISK_BYTES = 8 << 20
OWNER_ID = 0x7E57
WRITE_AND_FLUSH_SCRIPT = "dd of=$0 bs=4k conv=notrunc,fsync status=none"
PF_MEMALLOC_NOIO = 0x80000


@pytest.fixture(
    params=[
        pytest.param(fuse.serve_device, id="fuse"),
        pytest.param(partial(ublk.serve_device, OWNER_ID), id="ublk", marks=pytest.mark.production),
    ]
)
def serve_device(request):
    """Yield each front end, and check afterwards that it left no entry in `/dev`."""
    initial_entries = set(os.listdir("/dev"))
    yield request.param
    assert set(os.listdir("/dev")) == initial_entries


def create_disk(directory):
    store = LayerStore(directory)
    return WritableDisk(store, store.get_stack([], DISK_BYTES), store.reference_layers())


async def run_shell_script(script, export, stdin=b""):
    """Run `script` with the path of `export` as `$0`."""
    command = ["sh", "-ec", script, export.shared_file.path]
    return await trio.run_process(
        command, stdin=stdin, capture_stdout=True, capture_stderr=True, check=False
    )


async def test_write_discard_zero_and_flush_are_applied_to_disk(serve_device, tmp_path):
    disk = create_disk(tmp_path)
    data = bytearray(os.urandom(DISK_BYTES))
    async with serve_device(disk) as export:
        script = """
            dd of=$0 bs=3M iflag=fullblock conv=notrunc,fsync status=none
            if [ -b $0 ]; then discard='blkdiscard -f'; else discard='fallocate --punch-hole'; fi
            $discard --offset 4096 --length 8192 $0
            fallocate --zero-range --keep-size --offset 1M --length 512 $0
            sync $0
            cat $0
        """
        result = await run_shell_script(script, export, bytes(data))
    data[4096:12288] = bytes(8192)
    data[1 << 20 : (1 << 20) + 512] = bytes(512)
    assert result.stdout == data, result.stderr

    store = LayerStore(tmp_path)
    recovered_data = bytearray(DISK_BYTES)
    layer_names = recover_disk_layers(store, disk.journal_name, store.get_stack([], DISK_BYTES))
    store.get_stack(layer_names, DISK_BYTES).read(0, memoryview(recovered_data))
    assert recovered_data == data


async def test_concurrent_requests_can_exceed_queue_depth(serve_device, tmp_path):
    source_path = tmp_path / "source"
    source_path.write_bytes(os.urandom(DISK_BYTES))
    program = f"""
import mmap, os, sys
from concurrent.futures import ThreadPoolExecutor
fd = os.open(sys.argv[1], os.O_RDWR | os.O_DIRECT * sys.argv[1].startswith("/dev"))
data = open("{source_path}", "rb").read()
def write_and_read_block(offset):
    block = mmap.mmap(-1, 16384)
    block[:] = data[offset : offset + 16384]
    os.pwrite(fd, block, offset)
    block[:] = bytes(16384)
    os.preadv(fd, [block], offset)
    return block[:]
blocks = ThreadPoolExecutor(64).map(write_and_read_block, range(0, len(data), 16384))
sys.stdout.buffer.writelines(blocks)
"""
    async with serve_device(create_disk(tmp_path)) as export:
        result = await run_shell_script("python3 - $0", export, program.encode())
    assert result.stdout == source_path.read_bytes(), result.stderr


async def test_export_has_no_cached_data_from_placeholder_or_previous_disk(serve_device, tmp_path):
    log_path = tmp_path / "log"
    for marker in b"first", b"second":
        disk = create_disk(tmp_path)
        disk.write(0, memoryview(marker.ljust(512)))
        async with serve_device(PlaceholderDevice(DISK_BYTES)) as export:
            with open(log_path, "w+") as log_file:  # noqa: ASYNC230
                # Like udev, this process reads the placeholder device and keeps it open.
                script = "exec < $0; head -c 512; echo attempted; exec sleep 600"
                async with trio.open_nursery() as nursery:
                    run_reader = partial(trio.run_process, stdout=log_file, stderr=log_file)
                    await nursery.start(run_reader, ["sh", "-c", script, export.shared_file.path])
                    while "attempted" not in log_path.read_text():  # noqa: ASYNC110
                        await trio.sleep(0.01)
                    export.device = disk
                    result = await run_shell_script(
                        "cat $0; echo stale | dd of=$0 seek=9 conv=notrunc", export
                    )
                    nursery.cancel_scope.cancel()
        assert result.stdout == marker.ljust(512) + bytes(DISK_BYTES - 512)


async def test_read_of_truncated_layer_fails_with_eio(serve_device, tmp_path):
    disk = create_disk(tmp_path)
    disk.write(0, memoryview(b"x" * 8192))
    os.truncate(next(tmp_path.glob("*.partial")), 8192)
    async with serve_device(disk) as export:
        assert b"Input/output error" in (await run_shell_script("cat $0", export)).stderr


def get_blocked_disk_count():
    return telemetry.METRICS_REGISTRY.get_sample_value("agentenv_blocked_disks")


@pytest.mark.parametrize(
    ("method_name", "error_number"),
    [
        ("write", errno.ENOSPC),
        ("write", errno.EDQUOT),
        ("zero_range", errno.ENOMEM),
        ("flush", errno.EMFILE),
        ("read", errno.ENFILE),
    ],
)
async def test_request_is_retried_after_transient_error(
    serve_device, tmp_path, monkeypatch, method_name, error_number
):
    async def run_client():
        script = f"fallocate -z -n -o 4096 -l 4096 $0; {WRITE_AND_FLUSH_SCRIPT}; head -c 8192 $0"
        results.append(await run_shell_script(script, export, data))

    monkeypatch.setattr(export_module, "BLOCKED_THRESHOLD_SECONDS", 0)
    monkeypatch.setattr(export_module, "_RETRY_DELAY_SECONDS", 0.01)
    disk = create_disk(tmp_path)
    data = os.urandom(4096)
    results = []
    disk.write(4096, memoryview(data))
    method_mock = Mock(
        wraps=getattr(disk, method_name),
        side_effect=OSError(error_number, os.strerror(error_number)),
    )
    setattr(disk, method_name, method_mock)
    async with serve_device(disk) as export, trio.open_nursery() as nursery:
        nursery.start_soon(run_client)
        try:
            with trio.fail_after(30):
                assert os.strerror(error_number) in str(await export.wait_until_blocked())
            with (
                pytest.raises(StorageError, match=os.strerror(error_number)),
                export.fail_if_blocked(),
            ):
                pytest.fail("the block must be skipped")
            assert (get_blocked_disk_count(), results) == (1, [])
        finally:
            method_mock.side_effect = None
        await export.wait_until_unblocked()
    assert results[0].stdout == data + bytes(4096), results[0].stderr
    assert (get_blocked_disk_count(), export.has_lost_writes) == (0, False)


async def test_enospc_with_retries_disabled_sets_has_lost_writes(serve_device, tmp_path):
    disk = create_disk(tmp_path)
    async with serve_device(disk) as export:
        export.retries_resource_errors = False
        with patch.object(disk, "write", side_effect=OSError(errno.ENOSPC, "No space left")):
            assert (await run_shell_script(WRITE_AND_FLUSH_SCRIPT, export, bytes(4096))).returncode
    assert export.has_lost_writes and "No space left" in export.last_error_message


@pytest.mark.parametrize(
    "error", [KeyError("injected bug"), OSError(errno.ENOSYS, "injected bug")], ids=repr
)
async def test_unexpected_exception_fails_request_with_eio(serve_device, tmp_path, caplog, error):
    disk = create_disk(tmp_path)
    async with serve_device(disk) as export:
        with patch.object(disk, "flush", side_effect=error):
            result = await run_shell_script(WRITE_AND_FLUSH_SCRIPT, export, b"x" * 4096)
        assert b"Input/output error" in result.stderr
        assert (await run_shell_script("head -c 4096 $0", export)).stdout == b"x" * 4096
    assert "injected bug" in caplog.text


async def test_server_loop_failure_aborts_pending_requests(serve_device, tmp_path):
    def fail_with_request_pending(*_):
        raise KeyError("injected bug")

    disk = create_disk(tmp_path)
    with (
        patch.object(disk, "read", side_effect=OSError(errno.EIO, "unreadable")),
        patch.object(DeviceExport, "report_failure", fail_with_request_pending),
        pytest.raises(KeyError, match="injected bug"),
    ):
        async with serve_device(disk) as export:
            # Like a VMM, `cat` is killed and reaped before the server exits.
            await run_shell_script("cat $0", export)
            await trio.sleep_forever()


def has_io_flusher_state(stat_text):
    return bool(int(stat_text.rpartition(")")[2].split()[6]) & PF_MEMALLOC_NOIO)


def list_io_flusher_threads():
    paths = Path("/proc/self/task").glob("*/stat")
    return [int(path.parent.name) for path in paths if has_io_flusher_state(path.read_text())]


@pytest.mark.production  # It needs CAP_SYS_RESOURCE.
@pytest.mark.parametrize(
    "serve_device", [fuse.serve_device, partial(ublk.serve_device, OWNER_ID)], ids=["fuse", "ublk"]
)
async def test_only_running_server_thread_has_io_flusher_state(serve_device, tmp_path):
    def record_thread_state():
        server_thread_ids.add(threading.get_native_id())
        with set_io_flusher(enabled=False):
            child_stat_texts.append(subprocess.check_output(["cat", "/proc/self/stat"], text=True))

    server_thread_ids = set()
    child_stat_texts = []
    disk = create_disk(tmp_path)
    disk.flush = record_thread_state
    async with serve_device(disk) as export:
        await run_shell_script(WRITE_AND_FLUSH_SCRIPT, export, bytes(4096))
        await disk.seal()
        await disk.run_deferred_flush()
        assert list_io_flusher_threads() == [*server_thread_ids] != []
    assert not list_io_flusher_threads()
    assert not any(map(has_io_flusher_state, child_stat_texts))


@pytest.mark.production
def test_ublk_probe_reports_start_failure():
    assert ublk.get_unusable_reason() is None
    with patch("os.getpid", return_value=0):  # The driver rejects this as the server's PID.
        assert "START_DEV failed" in ublk.get_unusable_reason()
    assert not list(ublk.iterate_device_ids(0))


@pytest.mark.parametrize("delay_seconds", [0, 0.001, 0.01, 0.03, 0.1])
async def test_cancellation_leaks_no_descriptors(serve_device, delay_seconds):
    leak_tracker = leaks.ProcessLeakTracker()
    with trio.move_on_after(delay_seconds):
        async with serve_device(PlaceholderDevice(DISK_BYTES)):
            await trio.sleep_forever()
    assert not leak_tracker.count_new_descriptors()


async def test_shared_file_is_read_only(tmp_path):
    stack = LayerStore(tmp_path).get_stack([], DISK_BYTES)
    async with fuse.serve_device(stack, shared=True) as export:
        assert (await run_shell_script("cat $0", export)).stdout == bytes(DISK_BYTES)
        assert b"Read-only" in (await run_shell_script("echo x 1<>$0", export)).stderr


async def test_shared_file_readers_share_page_cache(tmp_path):
    stack = LayerStore(tmp_path).get_stack([], 4096)
    async with fuse.serve_device(stack, shared=True) as export:
        for _ in range(3):
            assert (await run_shell_script("cat $0", export)).stdout == bytes(4096)
        assert stack.read_count == 1
