"""The FUSE front end: a device served as one regular file.

The mount is detached, so it appears in no mount table and cannot outlive the node. A thread
handles the requests, because each of them blocks on a layer's file.
"""

import errno
import mmap
import os
import stat
import struct
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import trio

from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.linux.files import SharedFile, create_detached_mount, get_descriptor_path
from agentenv.linux.scheduling import lower_thread_priority, set_io_flusher
from agentenv.storage.block.export import BlockDevice, DeviceExport

_FUSE_GETATTR = 3
_FUSE_OPEN = 14
_FUSE_READ = 15
_FUSE_WRITE = 16
_FUSE_RELEASE = 18
_FUSE_FSYNC = 20
_FUSE_INIT = 26
_FUSE_FALLOCATE = 43
_NO_REPLY_OPCODES = {2, 36, 42}  # FORGET, INTERRUPT and BATCH_FORGET.

_FUSE_ASYNC_READ = 1
_FUSE_BIG_WRITES = 1 << 5
_FUSE_MAX_PAGES = 1 << 22
_FOPEN_DIRECT_IO = 1
_FOPEN_NOFLUSH = 1 << 5
_FALLOC_FL_PUNCH_HOLE = 0x2
_FALLOC_FL_ZERO_RANGE = 0x10
_MAX_TRANSFER_BYTES = 1 << 20

_IN_HEADER_STRUCT = struct.Struct("<4xIQ16xI4x")
_READ_WRITE_IN_STRUCT = struct.Struct("<8xQI20x")
_FALLOCATE_IN_STRUCT = struct.Struct("<8xQQI")
_OUT_HEADER_STRUCT = struct.Struct("<IiQ")
_INIT_OUT_STRUCT = struct.Struct("<IIIIHHIIH34x")
_ATTR_OUT_STRUCT = struct.Struct("<Q8xQQ44xII12xI4x")


class _FuseExport(DeviceExport):
    """Handles the requests of one connection to `/dev/fuse`."""

    def __init__(self, device: BlockDevice, connection_fd: int, *, shared: bool) -> None:
        super().__init__(device)
        self._connection_fd = connection_fd
        self._is_shared = shared
        self._requester_thread_id = 0

    def mount_file(self, cleanup: ExitStack) -> None:
        """Create the mount of `shared_file`, which `cleanup` closes."""
        mount_fd = self._create_mount()
        cleanup.callback(os.close, mount_fd)
        self.shared_file = SharedFile(get_descriptor_path(mount_fd), self._create_mount)

    def _create_mount(self) -> int:
        """Return a new mount. All mounts of a connection share one file and its cached pages."""
        options = {
            "fd": str(self._connection_fd),
            "rootmode": "100000",
            "user_id": "0",
            "group_id": "0",
            "allow_other": None,
        }
        return create_detached_mount("fuse", options, read_only=self._is_shared)

    @lower_thread_priority()
    @set_io_flusher()
    def serve_requests(self) -> None:
        """Handle requests until every mount and every open descriptor of the file is closed."""
        # Anonymous mappings use no memory until they are written.
        request = memoryview(mmap.mmap(-1, _MAX_TRANSFER_BYTES + 4096, mmap.MAP_PRIVATE))
        read_buffer = memoryview(mmap.mmap(-1, _MAX_TRANSFER_BYTES, mmap.MAP_PRIVATE))
        while True:
            try:
                os.readv(self._connection_fd, [request])
                opcode, request_id, self._requester_thread_id = _IN_HEADER_STRUCT.unpack_from(
                    request
                )
                if opcode not in _NO_REPLY_OPCODES:
                    error_number, body = self._try_handle_request(
                        opcode, request[_IN_HEADER_STRUCT.size :], read_buffer
                    )
                    header = _OUT_HEADER_STRUCT.pack(
                        _OUT_HEADER_STRUCT.size + len(body), -error_number, request_id
                    )
                    os.writev(self._connection_fd, [header, body])
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                if error.errno != errno.ENOENT:  # ENOENT means that the request was interrupted.
                    raise

    def _try_handle_request(
        self, opcode: int, payload: memoryview, read_buffer: memoryview
    ) -> tuple[int, bytes | memoryview]:
        """Return the errno and the body of the reply."""
        try:
            body = self._handle_request(opcode, payload, read_buffer)
        except Exception as error:  # Without a reply, the VMM would block even after SIGKILL.
            return self.report_failure(error), b""
        return (errno.ENOSYS, b"") if body is None else (0, body)

    def _handle_request(
        self, opcode: int, payload: memoryview, read_buffer: memoryview
    ) -> bytes | memoryview | None:
        """Return the body of the reply, or None if `opcode` is not implemented."""
        device = self.device
        if opcode == _FUSE_READ:
            offset, length = _READ_WRITE_IN_STRUCT.unpack_from(payload)
            data = read_buffer[: max(0, min(length, device.size - offset))]
            self.read(offset, data, self._requester_thread_id)
            return data
        if opcode == _FUSE_WRITE:
            offset, length = _READ_WRITE_IN_STRUCT.unpack_from(payload)
            data_offset = _READ_WRITE_IN_STRUCT.size
            self.write(offset, payload[data_offset : data_offset + length])
            return struct.pack("<I4x", length)
        if opcode == _FUSE_FSYNC:
            self.flush()
            return b""
        if opcode == _FUSE_FALLOCATE:
            offset, length, mode = _FALLOCATE_IN_STRUCT.unpack_from(payload)
            if mode & (_FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_ZERO_RANGE):
                self.zero_range(offset, length)
            return b""
        if opcode == _FUSE_GETATTR:
            return _ATTR_OUT_STRUCT.pack(1 << 30, 1, device.size, stat.S_IFREG | 0o600, 1, 4096)
        if opcode == _FUSE_OPEN:
            if self._is_shared:
                # After one ENOSYS, Linux opens the file without a request, and keeps its cache.
                return None
            return struct.pack("<8xI4x", _FOPEN_DIRECT_IO | _FOPEN_NOFLUSH)
        if opcode == _FUSE_INIT:
            features = _FUSE_ASYNC_READ | _FUSE_BIG_WRITES | _FUSE_MAX_PAGES
            max_pages = _MAX_TRANSFER_BYTES // 4096
            return _INIT_OUT_STRUCT.pack(
                7, 31, _MAX_TRANSFER_BYTES, features, 64, 48, _MAX_TRANSFER_BYTES, 1, max_pages
            )
        return b"" if opcode == _FUSE_RELEASE else None


@asynccontextmanager
async def serve_device(device: BlockDevice, *, shared: bool = False) -> AsyncIterator[DeviceExport]:
    """Serve `device` until the block has exited and every process has closed the file.

    A `shared` file is read-only, and uses the host's page cache. Otherwise the file is writable
    and bypasses the page cache, which already has its layers.
    """

    def mount_and_serve_file() -> None:
        export.mount_file(mount_cleanup)
        trio_token.run_sync_soon(mount_attempted.set)
        export.serve_requests()

    async def run_server_thread() -> None:
        try:
            with trio.CancelScope(shield=True):
                await run_in_thread(mount_and_serve_file)
        finally:
            # If the thread has failed, this aborts the requests that the VMM is waiting for.
            os.close(connection_fd)
            mount_attempted.set()

    trio_token = trio.lowlevel.current_trio_token()
    mount_attempted = trio.Event()
    mount_cleanup = ExitStack()
    connection_fd = os.open("/dev/fuse", os.O_RDWR)
    export = _FuseExport(device, connection_fd, shared=shared)
    async with open_task_group() as nursery:
        nursery.start_soon(run_server_thread)
        try:
            with trio.CancelScope(shield=True):
                await mount_attempted.wait()
            await trio.lowlevel.checkpoint_if_cancelled()  # A failed mount cancels the nursery.
            yield export
        finally:
            export.is_closing = True
            # Closing the mount blocks. The server thread exits afterwards, which ends the nursery.
            trio.lowlevel.start_thread_soon(mount_cleanup.close, lambda _: None)
