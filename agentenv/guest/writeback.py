"""Write the guest's dirty file data to its disk while workloads keep running."""

import os

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.libc import check_result, libc

_MAX_INLINE_SYNC_KIB = 4096
"""The amount of dirty data above which a child process syncs, so PID 1 keeps relaying output."""


class FileSystemSyncer:
    """Handles `SyncFileSystems`. It syncs only the listed paths, as a user's mount may hang."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._meminfo_fd = os.open("/proc/meminfo", os.O_RDONLY)

    def sync_file_systems(self, call: IncomingCall, request: protocol.SyncFileSystems) -> None:
        """Send a `Done` event, sync the file systems at `request.paths`, and finish `call`."""
        call.send_event(protocol.Done())
        if self._read_unsynced_kib() > _MAX_INLINE_SYNC_KIB:
            return self._sync_in_child(call, request.paths)
        for path in request.paths:
            fd = os.open(path, os.O_RDONLY)
            try:
                check_result(libc.syncfs(fd))
            finally:
                os.close(fd)
        call.finish(protocol.Done())

    def _read_unsynced_kib(self) -> int:
        meminfo = os.pread(self._meminfo_fd, 4096, 0)
        dirty_kib, _, _, writeback_kib, _ = meminfo.partition(b"\nDirty:")[2].split(None, 4)
        return int(dirty_kib) + int(writeback_kib)

    def _sync_in_child(self, call: IncomingCall, paths: list[str]) -> None:
        def finish_call() -> None:
            self._loop.unwatch_fd(read_fd)
            has_succeeded = os.read(read_fd, 1)
            os.close(read_fd)
            if has_succeeded:
                call.finish(protocol.Done())
            else:
                call.abort(CallError("internal", f"syncfs failed for paths={paths}"))

        busybox_path = f"{protocol.TOOLS_MOUNT_PATH}/bin/busybox"
        read_fd, write_fd = os.pipe()
        try:
            os.posix_spawn(
                busybox_path,
                ["sh", "-c", '"$0" sync -f "$@" && echo', busybox_path, *paths],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, write_fd, 1)],
            )
        except OSError:
            os.close(read_fd)
            raise
        finally:
            os.close(write_fd)
        self._loop.watch_fd(read_fd, finish_call)
