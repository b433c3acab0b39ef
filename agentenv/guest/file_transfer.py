"""Handlers for file downloads and uploads.

They run as root. The request's user determines only the base of relative paths and the file owner.
"""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.filesystem import make_parent_directories, set_metadata
from agentenv.guest.users import UserAccount, find_user

_READ_CHUNK_BYTES = 1 << 17
_COPY_CHUNK_BYTES = 2 << 20


def _require_regular_file(path: str) -> None:
    """Raise `CallError` if `path` exists and is not a regular file."""
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            description = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise CallError("invalid_argument", f"path '{path}' is {description}")


def _open_regular_file(path: str, flags: int) -> int:
    _require_regular_file(path)
    # Without O_NONBLOCK, some files in /proc, or a FIFO created since the check, would block PID 1.
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)


def read_file(call: IncomingCall, request: protocol.ReadFile) -> Iterator[None]:
    """Send a `FileOpened` event and then the requested byte range, yielding after each chunk."""
    path = find_user(request.user).resolve_path(request.path)
    try:
        fd = _open_regular_file(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        raise CallError("not_found", f"path '{path}' does not exist") from None
    try:
        stat_result = os.fstat(fd)
        call.send_event(protocol.FileOpened(stat_result.st_size, stat_result.st_mtime_ns))
        offset = request.start_offset
        if offset < 0:
            offset = max(stat_result.st_size + offset, 0)
        end_offset = request.end_offset or 1 << 62  # `st_size` is wrong for files in /proc.
        if offset:
            os.lseek(fd, offset, os.SEEK_SET)
        while offset < end_offset:
            data = os.read(fd, min(_READ_CHUNK_BYTES, end_offset - offset))
            if not data:
                break
            call.send_data(protocol.FRAME_DATA, data)
            offset += len(data)
            yield
        call.finish(protocol.Done())
    finally:
        os.close(fd)


class UploadManager:
    """Writes uploaded files.

    A failed upload preserves the previous contents. Of concurrent uploads to one path, the last to
    finish determines the contents.

    Watchers expect write events on the target file, so no file is renamed. A new file is written
    directly. New contents for an existing file go to a staging file, and are copied to the target
    after its space has been allocated.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._incomplete_file_fds_by_path: dict[str, int] = {}
        """The descriptors of new files whose upload is in progress, by real path."""
        self._copy_queue: deque[tuple[IncomingCall, Iterator[None]]] = deque()

    def start_upload(self, call: IncomingCall, request: protocol.WriteFile) -> None:
        """Write the data of `call` to `request.path`, creating missing parent directories."""
        user = find_user(request.user)
        path = user.resolve_path(request.path)
        make_parent_directories(path, user)
        real_path = os.path.realpath(path)
        self._unlink_incomplete_file(real_path)
        is_new_file = not os.path.exists(real_path)
        upload_fd, is_staged = _open_upload_file(real_path, is_new_file=is_new_file)

        def write_data(data: bytes) -> None:
            while data:
                data = data[os.write(upload_fd, data) :]

        def abort_upload() -> None:
            if self._incomplete_file_fds_by_path.get(real_path) == upload_fd:
                self._unlink_incomplete_file(real_path)
            os.close(upload_fd)

        def finish_upload() -> None:
            if is_new_file and self._incomplete_file_fds_by_path.get(real_path) == upload_fd:
                set_metadata(upload_fd, request.metadata)
                del self._incomplete_file_fds_by_path[real_path]
            elif is_new_file or is_staged:
                # The copy must not be aborted: a partial copy would mix old and new contents.
                call.on_abort = lambda: None
                copy_steps = self._copy_staged_file(call, upload_fd, request, user)
                self._copy_queue.append((call, copy_steps))
                if len(self._copy_queue) == 1:
                    self._advance_copy_queue()
                return
            os.close(upload_fd)
            call.finish(protocol.FileWritten(path))

        call.on_data = write_data
        call.on_end = finish_upload
        call.on_abort = abort_upload
        if is_new_file:
            self._incomplete_file_fds_by_path[real_path] = upload_fd
            os.fchown(upload_fd, user.uid, user.gid)

    def _unlink_incomplete_file(self, real_path: str) -> None:
        """Unlink a new file that is still being uploaded. It becomes that upload's staging file."""
        upload_fd = self._incomplete_file_fds_by_path.pop(real_path, None)
        if upload_fd is not None:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(upload_fd), os.stat(real_path)):
                    os.unlink(real_path)

    def _copy_staged_file(
        self, call: IncomingCall, staging_fd: int, request: protocol.WriteFile, user: UserAccount
    ) -> Iterator[None]:
        path = user.resolve_path(request.path)
        with ExitStack() as exit_stack:
            exit_stack.callback(os.close, staging_fd)
            # Validate the metadata on the staging file, so a failure leaves the target unchanged.
            set_metadata(staging_fd, request.metadata)
            set_metadata(staging_fd, {})
            self._unlink_incomplete_file(os.path.realpath(path))
            target_fd = _open_regular_file(path, os.O_WRONLY | os.O_CREAT)
            exit_stack.callback(os.close, target_fd)
            new_size_bytes = os.fstat(staging_fd).st_size
            old_size_bytes = os.fstat(target_fd).st_size
            try:
                if new_size_bytes:
                    os.posix_fallocate(target_fd, 0, new_size_bytes)
                set_metadata(target_fd, request.metadata)
            except OSError:
                os.ftruncate(target_fd, old_size_bytes)
                raise
            copied_bytes = 0
            while True:
                copied_bytes += os.sendfile(target_fd, staging_fd, copied_bytes, _COPY_CHUNK_BYTES)
                if copied_bytes >= new_size_bytes:
                    break
                yield
            os.ftruncate(target_fd, new_size_bytes)
            os.fchown(target_fd, user.uid, user.gid)
        call.finish(protocol.FileWritten(path))

    def _advance_copy_queue(self) -> None:
        """Copy one chunk of the first queued file per loop iteration, to keep PID 1 responsive."""
        call, copy_steps = self._copy_queue[0]
        try:
            next(copy_steps)
        except StopIteration:
            self._copy_queue.popleft()
        except Exception as error:
            self._copy_queue.popleft()
            call.abort(error)
        if self._copy_queue:
            self._loop.call_later(0, self._advance_copy_queue)


def _open_upload_file(path: str, *, is_new_file: bool) -> tuple[int, bool]:
    """Return the descriptor that receives an upload, and whether it is a staging file."""
    if is_new_file:
        return _open_regular_file(path, os.O_RDWR | os.O_CREAT), False
    _require_regular_file(path)
    try:
        return os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o600), True
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EACCES):
            raise
    # File systems such as /proc do not support O_TMPFILE, so the target is written directly.
    return _open_regular_file(path, os.O_WRONLY | os.O_TRUNC), False
