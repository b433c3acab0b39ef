"""The block device interface, and the request handling that all front ends share."""

import copy
import errno
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import NoReturn, Protocol

import trio
from attrs import frozen

from agentenv import telemetry
from agentenv.errors import ServiceUnavailableError, StorageError
from agentenv.linux.files import SharedFile

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60
_RETRY_DELAY_SECONDS = 0.25
_PENDING_READS_TIMEOUT_SECONDS = 5
_PENDING_READS_POLL_SECONDS = 0.005
BLOCKED_THRESHOLD_SECONDS = 1
"""How long a request can be blocked before captures fail and a sandbox event is logged."""
NO_DISK_ERRNO = errno.ESHUTDOWN
"""The errno of a request that arrives before the sandbox starts, or after it stops."""
_TRANSIENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
_PASSTHROUGH_ERRNOS = {NO_DISK_ERRNO, errno.ENOSPC, errno.EINVAL, errno.EROFS, errno.EOPNOTSUPP}
"""The errnos sent unchanged. Others become EIO: after ENOSYS, FUSE would stop sending flushes."""


class BlockDevice(Protocol):
    """A device that a front end can serve. Methods block, and raise `OSError` or `StorageError`.

    A call that fails with a transient resource error, such as ENOSPC, must be safe to repeat.
    """

    @property
    def size(self) -> int:
        """The size of the device in bytes."""

    def read(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the data at `offset`."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write `data` at `offset`. It is durable only after `flush`."""

    def zero_range(self, offset: int, length: int) -> None:
        """Make `length` bytes at `offset` read as zeros."""

    def flush(self) -> None:
        """Make all completed writes durable."""


@frozen
class PlaceholderDevice:
    """The device of an export that has no disk yet.

    Even reads fail, because the kernel could cache zeros and return them after the disk is set.
    """

    size: int

    def _reject_request(self, *_: object) -> NoReturn:
        raise OSError(NO_DISK_ERRNO, "the export has no disk yet")

    read = write = zero_range = flush = _reject_request


class DeviceExport:
    """A device that a front end serves. `device` can be replaced by one of equal size while idle.

    The node must never open, map or stat `shared_file`, but only pass it to other processes. If it
    were killed during such a call, it would wait forever for a reply from its own thread.

    `read`, `write`, `zero_range` and `flush` run in the front end's thread. After a
    `ServiceUnavailableError` or a transient resource error they retry until the request succeeds
    or the device is closed, because an I/O error would abort the guest's file system.
    """

    shared_file: SharedFile
    sandbox_id = ""
    is_closing = False
    started_read_count = 0
    finished_read_count = 0
    retries_resource_errors = True
    """If false, a transient resource error fails the request, and sets `has_lost_writes`."""
    has_lost_writes = False
    """Whether a write failed, possibly with no error reported to the writer. Captures then fail."""

    def __init__(self, device: BlockDevice) -> None:
        self.device = device
        self.last_error_message = ""
        self._next_log_time_by_event: dict[str, float] = {}
        self._trio_token = trio.lowlevel.current_trio_token()
        # The following attributes are used only in Trio's thread.
        self._blocked_error: StorageError | None = None
        self._blocked_deadline = math.inf
        self._scopes_to_cancel_when_blocked: set[trio.CancelScope] = set()
        self._unblock_waiters = trio.lowlevel.ParkingLot()

    def read(self, offset: int, buffer: memoryview, reader_thread_id: int = 0) -> None:
        """Fill `buffer` with the data at `offset`.

        The read is not retried if `reader_thread_id` is one of the node's threads, as when a
        capture faults on VMM memory.
        """
        self.started_read_count += 1
        try:
            self._run_request(self.device.read, offset, buffer, thread_id=reader_thread_id)
        finally:
            self.finished_read_count += 1

    def write(self, offset: int, data: memoryview) -> None:
        self._run_request(self.device.write, offset, data)

    def zero_range(self, offset: int, length: int) -> None:
        self._run_request(self.device.zero_range, offset, length)

    def flush(self) -> None:
        self._run_request(self.device.flush)

    def _run_request[*Args](
        self, request: Callable[[*Args], None], *args: *Args, thread_id: int = 0
    ) -> None:
        is_blocked = False
        try:
            while True:
                try:
                    return request(*args)
                except (OSError, ServiceUnavailableError) as error:
                    cause = self._classify_retryable_error(error, thread_id)
                    if cause is None:
                        raise
                    self._log_rate_limited("guest I/O is blocked", error)
                    if not is_blocked:
                        is_blocked = True
                        telemetry.DISK_WAITS.labels(cause).inc()
                        telemetry.BLOCKED_DISKS.inc()
                        self._trio_token.run_sync_soon(
                            self._set_blocked_error, _create_blocked_error(error)
                        )
                time.sleep(_RETRY_DELAY_SECONDS)
        finally:
            if is_blocked:
                telemetry.BLOCKED_DISKS.dec()
                self._trio_token.run_sync_soon(self._set_blocked_error, None)

    def _classify_retryable_error(
        self, error: OSError | ServiceUnavailableError, thread_id: int
    ) -> str | None:
        """Return the metric label of an error to retry, or None if the request must fail."""
        if self.is_closing or os.path.exists(f"/proc/self/task/{thread_id}"):
            return None
        if isinstance(error, ServiceUnavailableError):
            return "outage"
        if error.errno not in _TRANSIENT_ERRNOS:
            return None
        if not self.retries_resource_errors:
            self.has_lost_writes = True
            return None
        return errno.errorcode[error.errno]

    def _set_blocked_error(self, error: StorageError | None) -> None:
        self._blocked_deadline = (
            trio.current_time() + BLOCKED_THRESHOLD_SECONDS if error else math.inf
        )
        for scope in self._scopes_to_cancel_when_blocked:
            scope.deadline = self._blocked_deadline
        if error:
            self._blocked_error = error
        else:
            self._unblock_waiters.unpark_all()

    @contextmanager
    def fail_if_blocked(self) -> Iterator[None]:
        """Cancel or skip the block once a request has waited for `BLOCKED_THRESHOLD_SECONDS`.

        Raises a `StorageError` that names the cause, or `ServiceUnavailableError` for an outage.
        """
        if trio.current_time() < self._blocked_deadline:
            with trio.CancelScope(deadline=self._blocked_deadline) as scope:
                self._scopes_to_cancel_when_blocked.add(scope)
                try:
                    yield
                finally:
                    self._scopes_to_cancel_when_blocked.remove(scope)
            if not scope.cancelled_caught:
                return
        assert self._blocked_error
        raise copy.copy(self._blocked_error)

    async def wait_until_blocked(self) -> StorageError:
        """Wait until a request has waited for `BLOCKED_THRESHOLD_SECONDS`, and return the cause."""
        try:
            with self.fail_if_blocked():
                await trio.sleep_forever()
        except StorageError as error:
            return error

    async def wait_until_unblocked(self) -> None:
        """Wait until no request is being retried."""
        while self._blocked_deadline < math.inf:
            await self._unblock_waiters.park()

    def report_failure(self, error: Exception) -> int:
        """Log the exception of a failed request, and return the errno for its reply."""
        error_number = error.errno if isinstance(error, OSError) else None
        if error_number != NO_DISK_ERRNO:
            self.last_error_message = str(error) or repr(error)
            is_expected = isinstance(error, OSError | StorageError)
            event = "a guest's I/O failed" if is_expected else "a block server failed"
            self._log_rate_limited(event, error, with_traceback=not is_expected)
        return error_number if error_number in _PASSTHROUGH_ERRNOS else errno.EIO

    def _log_rate_limited(
        self, event: str, error: Exception, *, with_traceback: bool = False
    ) -> None:
        """Log `event` at most once per interval, because a guest can repeat a failure endlessly."""
        if time.monotonic() > self._next_log_time_by_event.get(event, 0):
            self._next_log_time_by_event[event] = time.monotonic() + _LOG_INTERVAL_SECONDS
            extra = {"sandbox_id": self.sandbox_id}
            log.warning("%s: %s", event, error, exc_info=with_traceback, extra=extra)


def _create_blocked_error(error: OSError | ServiceUnavailableError) -> StorageError:
    if isinstance(error, ServiceUnavailableError):
        message = "the guest is waiting for blocks of its disk"
        return ServiceUnavailableError(f"{message}: {error}", public_message=message)
    return StorageError(f"the guest's disk I/O is blocked on the host: {error.strerror}")


async def wait_for_reads(exports: Iterable[DeviceExport]) -> None:
    """Wait until the reads that are now in progress on `exports` have finished.

    A VMM cannot stop while one of its reads waits for the shared store. Raises
    `ServiceUnavailableError` after `_PENDING_READS_TIMEOUT_SECONDS`.
    """
    started_counts = {export: export.started_read_count for export in exports}
    with trio.move_on_after(_PENDING_READS_TIMEOUT_SECONDS):
        while any(export.finished_read_count < count for export, count in started_counts.items()):  # noqa: ASYNC110
            await trio.sleep(_PENDING_READS_POLL_SECONDS)
        return
    raise ServiceUnavailableError(
        "the guest is waiting for blocks from the shared store or a registry, which is unavailable"
    )


BlockFrontEnd = Callable[[BlockDevice], AbstractAsyncContextManager[DeviceExport]]
"""Serves a writable device. The context exits only after every process has closed its file."""
