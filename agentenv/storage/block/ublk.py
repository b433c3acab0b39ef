"""The ublk front end: a device served as a real block device, through io_uring.

A device is created in advance, with its prespawned VMM, and serves one sandbox. It is never reused,
so one guest cannot read data that the kernel cached for another.
"""

import errno
import mmap
import os
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from agentenv.concurrency import open_task_group, run_in_new_thread, run_in_thread
from agentenv.linux.capabilities import drop_cap_sys_admin
from agentenv.linux.files import SharedFile
from agentenv.linux.io_uring import IoUring
from agentenv.linux.libc import get_buffer_address
from agentenv.linux.scheduling import lower_thread_priority, set_io_flusher
from agentenv.storage.block import fuse
from agentenv.storage.block.export import (
    NO_DISK_ERRNO,
    BlockDevice,
    DeviceExport,
    PlaceholderDevice,
)
from agentenv.storage.formats.lsmt import SECTOR_BYTES

CONTROL_DEVICE_PATH = "/dev/ublk-control"

_CMD_GET_DEV_INFO = 0x80207502
_CMD_ADD_DEV = 0xC0207504
_CMD_DEL_DEV = 0xC0207505
_CMD_START_DEV = 0xC0207506
_CMD_STOP_DEV = 0xC0207507
_CMD_SET_PARAMS = 0xC0207508
_IO_FETCH_REQ = 0xC0107520
_IO_COMMIT_AND_FETCH_REQ = 0xC0107521

_OP_READ = 0
_OP_WRITE = 1
_OP_FLUSH = 2
_OP_DISCARD = 3
_OP_WRITE_ZEROES = 5

_PARAM_TYPE_BASIC = 1
_PARAM_TYPE_DISCARD = 2
_ATTR_VOLATILE_CACHE = 4
_NO_QUEUE_ID = 0xFFFF
_ANY_DEVICE_ID = 0xFFFFFFFF

_QUEUE_DEPTH = 32
_MAX_TRANSFER_BYTES = 1 << 19
_MAX_DISCARD_SECTORS = (1 << 30) // SECTOR_BYTES

_CONTROL_COMMAND_STRUCT = struct.Struct("<IHHQQ8x")
# Queue count, queue depth, maximum transfer size, device ID and owner ID.
_DEVICE_INFO_STRUCT = struct.Struct("<HH4xII16xQ24x")
_PARAMETERS_STRUCT = struct.Struct("<II IBBBBI4xQ8x 4xIIIH2x4x")
_IO_COMMAND_STRUCT = struct.Struct("<HHiQ")
_IO_DESCRIPTOR_STRUCT = struct.Struct("<B3xIQ8x")


class UblkDeviceLimitError(OSError):
    """The driver's device limit is reached. On some kernels it is only 64 by default."""


class UblkStartError(OSError):
    """The driver added a device, but its START_DEV command failed."""


def _send_control_command(
    operation: int, device_id: int, buffer: bytearray | None = None, data: int = 0
) -> None:
    buffer_length = len(buffer) if buffer else 0
    buffer_address = get_buffer_address(buffer) if buffer else 0
    command = _CONTROL_COMMAND_STRUCT.pack(
        device_id, _NO_QUEUE_ID, buffer_length, buffer_address, data
    )
    with open(CONTROL_DEVICE_PATH, "r+b", buffering=0) as control_device, IoUring(1) as ring:
        ring.enqueue_command(control_device.fileno(), operation, command, tag=0)
        while not (completions := list(ring.iterate_completions())):
            ring.submit_commands(wait=True)
    _, status = completions[0]
    if status < 0:
        raise OSError(-status, f"ublk: {os.strerror(-status)}")


def _add_device(owner_id: int, cleanup: ExitStack) -> int:
    device_info = bytearray(
        _DEVICE_INFO_STRUCT.pack(1, _QUEUE_DEPTH, _MAX_TRANSFER_BYTES, _ANY_DEVICE_ID, owner_id)
    )
    try:
        _send_control_command(_CMD_ADD_DEV, _ANY_DEVICE_ID, device_info)
    except PermissionError as error:
        if error.filename:  # Opening the control device failed, not the command.
            raise
        raise UblkDeviceLimitError(
            errno.EACCES, "the ublk device limit is reached; raise ublks_max"
        ) from None
    device_id: int = _DEVICE_INFO_STRUCT.unpack(device_info)[3]
    cleanup.callback(_send_control_command, _CMD_DEL_DEV, device_id)
    return device_id


def _set_device_parameters(device_id: int, device_size: int) -> None:
    parameters = _PARAMETERS_STRUCT.pack(
        _PARAMETERS_STRUCT.size,
        _PARAM_TYPE_BASIC | _PARAM_TYPE_DISCARD,
        _ATTR_VOLATILE_CACHE,
        9,  # logical_bs_shift
        12,  # physical_bs_shift
        12,  # io_opt_shift
        9,  # io_min_shift
        _MAX_TRANSFER_BYTES // SECTOR_BYTES,  # max_sectors
        device_size // SECTOR_BYTES,  # dev_sectors
        SECTOR_BYTES,  # discard_granularity
        _MAX_DISCARD_SECTORS,  # max_discard_sectors
        _MAX_DISCARD_SECTORS,  # max_write_zeroes_sectors
        1,  # max_discard_segments
    )
    _send_control_command(_CMD_SET_PARAMS, device_id, bytearray(parameters))


class _UblkExport(DeviceExport):
    def start_device(self, device_id: int) -> None:
        """Create the block device, and set `shared_file`. Its queue must already be served."""
        try:
            _send_control_command(_CMD_START_DEV, device_id, data=os.getpid())
        except OSError as error:
            hint = "some kernels refuse it in a PID namespace"
            raise UblkStartError(
                error.errno, f"START_DEV failed ({hint}): {error.strerror}"
            ) from None
        major, minor = map(int, Path(f"/sys/block/ublkb{device_id}/dev").read_text().split(":"))
        self.shared_file = SharedFile(f"/dev/ublkb{device_id}", os.makedev(major, minor))


def _handle_request(
    export: DeviceExport, operation: int, offset: int, length: int, buffer: memoryview
) -> int:
    """Return the request's result for the driver: a byte count, or a negative errno."""
    try:
        if operation == _OP_READ:
            export.read(offset, buffer[:length])
        elif operation == _OP_WRITE:
            export.write(offset, buffer[:length])
        elif operation in (_OP_DISCARD, _OP_WRITE_ZEROES):
            export.zero_range(offset, length)
        elif operation == _OP_FLUSH:
            # Linux reports a write-back error only once, and not necessarily to the guest.
            if export.has_lost_writes:
                return -errno.EIO
            export.flush()
        else:
            return -errno.EOPNOTSUPP
    except Exception as error:  # Without a reply, the VMM would block even after SIGKILL.
        error_number = export.report_failure(error)
        export.has_lost_writes |= operation == _OP_WRITE and error_number != NO_DISK_ERRNO
        # Discard the dirty pages that a killed VMM left, without making the kernel log an error.
        return length if (error_number, operation) == (NO_DISK_ERRNO, _OP_WRITE) else -error_number
    return length


@lower_thread_priority()
@set_io_flusher()
def _serve_requests(export: DeviceExport, device_id: int, on_ready: Callable[[], None]) -> None:
    """Handle requests until the device is stopped. The driver binds a queue to one thread."""
    memory = mmap.mmap(-1, _QUEUE_DEPTH * _MAX_TRANSFER_BYTES, mmap.MAP_PRIVATE)
    buffers = memoryview(memory)
    base_address = get_buffer_address(memory)
    with (
        open(f"/dev/ublkc{device_id}", "r+b", buffering=0) as char_device,
        mmap.mmap(char_device.fileno(), 4096, prot=mmap.PROT_READ) as io_descriptors,
        IoUring(_QUEUE_DEPTH) as ring,
    ):

        def enqueue_io_command(operation: int, tag: int, result: int) -> None:
            command = _IO_COMMAND_STRUCT.pack(
                0, tag, result, base_address + tag * _MAX_TRANSFER_BYTES
            )
            ring.enqueue_command(char_device.fileno(), operation, command, tag)

        # Without CAP_SYS_ADMIN, the host's kernel does not scan the disk for partitions.
        with drop_cap_sys_admin():
            for tag in range(_QUEUE_DEPTH):
                enqueue_io_command(_IO_FETCH_REQ, tag, 0)
            ring.submit_commands(wait=False)
        for _, status in ring.iterate_completions():
            raise OSError(-status, f"ublk: {os.strerror(-status)}")
        on_ready()
        active_tag_count = _QUEUE_DEPTH
        while active_tag_count:
            ring.submit_commands(wait=True)
            for tag, status in ring.iterate_completions():
                if status < 0:
                    active_tag_count -= 1
                    continue
                operation, sector_count, start_sector = _IO_DESCRIPTOR_STRUCT.unpack_from(
                    io_descriptors, tag * _IO_DESCRIPTOR_STRUCT.size
                )
                buffer = buffers[tag * _MAX_TRANSFER_BYTES :]
                result = _handle_request(
                    export,
                    operation,
                    start_sector * SECTOR_BYTES,
                    sector_count * SECTOR_BYTES,
                    buffer,
                )
                enqueue_io_command(_IO_COMMIT_AND_FETCH_REQ, tag, result)


@asynccontextmanager
async def serve_device(owner_id: int, device: BlockDevice) -> AsyncIterator[DeviceExport]:
    """Serve `device` as a ublk block device during the block.

    `owner_id` identifies the node for `remove_orphan_devices`. Raises `UblkDeviceLimitError` or
    `UblkStartError` if the driver cannot add or start the device.
    """
    export = _UblkExport(device)
    cleanup = ExitStack()

    async def run_server_thread(task_status: trio.TaskStatus[None]) -> None:
        on_ready = partial(trio.lowlevel.current_trio_token().run_sync_soon, task_status.started)
        # If the loop fails, older drivers abort its requests only once its thread has exited.
        await run_in_new_thread(partial(_serve_requests, export, device_id, on_ready))

    try:
        device_id = await run_in_thread(_add_device, owner_id, cleanup)
        await run_in_thread(_set_device_parameters, device_id, device.size)
        async with open_task_group() as nursery:
            # Only a device that has started can be stopped, and only that ends the thread.
            with trio.CancelScope(shield=True):
                await nursery.start(run_server_thread)
            try:
                with trio.CancelScope(shield=True):
                    await run_in_thread(export.start_device, device_id)
                yield export
            finally:
                export.is_closing = True
                with trio.CancelScope(shield=True):
                    await run_in_thread(_send_control_command, _CMD_STOP_DEV, device_id)
    finally:
        with trio.CancelScope(shield=True):
            await run_in_thread(cleanup.close)


@asynccontextmanager
async def serve_with_fuse_fallback(
    owner_id: int, device: BlockDevice
) -> AsyncIterator[DeviceExport]:
    """Serve `device` with ublk, or with FUSE if the driver's device limit is reached."""
    async with AsyncExitStack() as exit_stack:
        try:
            export = await exit_stack.enter_async_context(serve_device(owner_id, device))
        except UblkDeviceLimitError:
            export = await exit_stack.enter_async_context(fuse.serve_device(device))
        yield export


def iterate_device_ids(owner_id: int) -> Iterator[int]:
    """Yield the IDs of the ublk devices that were created with `owner_id`."""
    for path in list(Path("/sys/class/ublk-char").glob("ublkc*")):
        device_id = int(path.name.removeprefix("ublkc"))
        device_info = bytearray(_DEVICE_INFO_STRUCT.size)
        with suppress(OSError):  # Another program's device may be deleted at any time.
            _send_control_command(_CMD_GET_DEV_INFO, device_id, device_info)
        if _DEVICE_INFO_STRUCT.unpack(device_info)[4] == owner_id:
            yield device_id


def remove_orphan_devices(owner_id: int) -> None:
    """Delete the devices that a killed node with the same `owner_id` leaked."""
    for device_id in iterate_device_ids(owner_id):
        _send_control_command(_CMD_DEL_DEV, device_id)


def get_unusable_reason() -> str | None:
    """Return why a ublk device cannot be added, started and deleted, or None if it can.

    This function calls `trio.run`, so it must be called outside of Trio.
    """

    async def start_device() -> None:
        async with serve_device(0, PlaceholderDevice(_MAX_TRANSFER_BYTES)):
            pass

    if not os.path.exists(CONTROL_DEVICE_PATH):
        return f"there is no {CONTROL_DEVICE_PATH}; try `modprobe ublk_drv`"
    try:
        trio.run(start_device)
    except FileNotFoundError as error:
        return f"{error.filename} did not appear; in a container, /dev must be the host's"
    except UblkStartError as error:
        return error.strerror
    except OSError as error:
        return f"{error.strerror} (it needs root, io_uring and Linux 6.4)"
    return None
