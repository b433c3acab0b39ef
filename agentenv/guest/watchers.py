"""Directory watchers based on inotify. A watcher that loses events fails with an error."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.filesystem import (
    read_file_entry,
    replace_invalid_utf8,
    require_directory,
    walk_tree,
)
from agentenv.guest.libc import check_result, libc
from agentenv.guest.users import OwnerNames, find_user

_EVENT_TYPES_BY_MASK = {
    0x180: "CREATE",  # IN_CREATE | IN_MOVED_TO
    0x2: "WRITE",  # IN_MODIFY
    0x600: "REMOVE",  # IN_DELETE | IN_DELETE_SELF
    0x840: "RENAME",  # IN_MOVED_FROM | IN_MOVE_SELF
    0x4: "CHMOD",  # IN_ATTRIB
}
_IN_Q_OVERFLOW = 0x4000
_IN_IGNORED = 0x8000
_IN_EXCL_UNLINK = 0x4000000
_IN_ISDIR = 0x40000000
# Events of unlinked files are excluded, because uploads are staged in such files.
_WATCH_MASK = sum(_EVENT_TYPES_BY_MASK) | _IN_EXCL_UNLINK
_INOTIFY_EVENT_HEADER = struct.Struct("iI4xI")
_NETWORK_FS_MAGIC_NUMBERS = {
    0x6969,  # NFS
    0x517B,  # SMB
    0xFF534D42,  # CIFS
    0xFE534D42,  # SMB2
    0x65735546,  # FUSE
}
_MAX_QUEUED_EVENTS = 16384


def _is_on_network_mount(path: str) -> bool:
    statfs_buffer = ctypes.create_string_buffer(120)
    check_result(libc.statfs(os.fsencode(path), statfs_buffer))
    return int.from_bytes(statfs_buffer.raw[:4], "little") in _NETWORK_FS_MAGIC_NUMBERS


class _InotifyWatcher:
    """One inotify instance that watches a directory, or a tree if `request.recursive` is set."""

    def __init__(self, request: protocol.WatchDirectory) -> None:
        root_path = find_user(request.user).resolve_path(request.path)
        self._root_path = root_path
        self._request = request
        self._directories_by_wd: dict[int, str] = {}
        """The path of the directory that each inotify watch descriptor refers to."""
        require_directory(root_path)
        if _is_on_network_mount(root_path) and not request.allow_network_mounts:
            raise CallError("invalid_argument", f"path '{root_path}' is on a network file system")
        self.fd = check_result(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        try:
            self._watch_tree(root_path)
        except OSError:
            os.close(self.fd)
            raise

    def _watch_tree(self, directory: str) -> list[str]:
        """Watch `directory`. If recursive, also watch its subtree and return the paths in it."""
        existing_paths: list[str] = []
        self._add_watch(directory)
        if self._request.recursive:
            for path, is_directory in walk_tree(directory, max_depth=float("inf")):
                existing_paths.append(path)
                if is_directory:
                    self._add_watch(path)
        return existing_paths

    def _add_watch(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            wd = check_result(libc.inotify_add_watch(self.fd, os.fsencode(path), _WATCH_MASK))
            self._directories_by_wd[wd] = path

    def read_events(self) -> list[protocol.FileChanged]:
        """Return the next batch of events without blocking.

        Raises:
            CallError: The kernel's event queue overflowed (`resource_exhausted`).
        """
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return []
        owner_names = OwnerNames() if self._request.include_entry else None
        return [
            self._build_event(path, event_type, owner_names)
            for path, event_type in self._parse_events(data)
        ]

    def _parse_events(self, data: bytes) -> Iterator[tuple[str, str]]:
        """Yield the path and the event type of each event in `data`."""
        offset = 0
        while offset < len(data):
            wd, mask, name_length = _INOTIFY_EVENT_HEADER.unpack_from(data, offset)
            offset += _INOTIFY_EVENT_HEADER.size + name_length
            name = os.fsdecode(data[offset - name_length : offset].rstrip(b"\0"))
            if mask & _IN_Q_OVERFLOW:
                raise CallError(
                    "resource_exhausted", "the watcher lost events: the inotify queue overflowed"
                )
            directory = self._directories_by_wd.get(wd)
            if mask & _IN_IGNORED:
                self._directories_by_wd.pop(wd, None)
            # A subdirectory's event about itself has no name, and duplicates its parent's event.
            elif directory and (name or directory == self._root_path):
                path = os.path.normpath(os.path.join(directory, name))
                event_type = next(
                    (value for bits, value in _EVENT_TYPES_BY_MASK.items() if mask & bits), "REMOVE"
                )
                yield path, event_type
                if self._request.recursive and mask & _IN_ISDIR and name:
                    yield from self._update_watches(path, event_type)

    def _update_watches(self, path: str, event_type: str) -> Iterator[tuple[str, str]]:
        """Add or remove the watches under `path`, and yield events for a new directory's files."""
        if event_type == "CREATE":  # Entries may have been created before the watch was added.
            for existing_path in self._watch_tree(path):
                yield existing_path, event_type
        elif event_type == "RENAME":
            for wd, directory in list(self._directories_by_wd.items()):
                if f"{directory}/".startswith(f"{path}/"):
                    libc.inotify_rm_watch(self.fd, wd)
                    del self._directories_by_wd[wd]

    def _build_event(
        self, path: str, event_type: str, owner_names: OwnerNames | None
    ) -> protocol.FileChanged:
        entry = None
        if owner_names and event_type not in ("REMOVE", "RENAME"):
            with suppress(OSError):
                entry = read_file_entry(path, owner_names)
        relative_path = replace_invalid_utf8(os.path.relpath(path, self._root_path))
        return protocol.FileChanged(relative_path, event_type, entry)


class WatcherManager:
    """Handles watcher requests. A watcher streams its events, or queues them if persistent."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._persistent_watchers: dict[str, tuple[_InotifyWatcher, list[protocol.FileChanged]]]
        """Each persistent watcher and its queued events, by watcher ID."""
        self._persistent_watchers = {}
        self._errors_by_watcher_id: dict[str, Exception] = {}

    def _close_watcher(self, watcher: _InotifyWatcher) -> None:
        self._loop.unwatch_fd(watcher.fd)
        os.close(watcher.fd)

    def watch_directory(self, call: IncomingCall, request: protocol.WatchDirectory) -> None:
        """Start a watcher. Stream its events on `call`, or return its ID if it is persistent."""
        watcher = _InotifyWatcher(request)
        if request.persistent:
            self._register_persistent_watcher(call, watcher)
        else:
            self._stream_events(call, watcher)

    def _stream_events(self, call: IncomingCall, watcher: _InotifyWatcher) -> None:
        def forward_events() -> None:
            try:
                for event in watcher.read_events():
                    call.send_event(event)
            except Exception as error:
                call.abort(error)
            else:
                if call.pending_frames:
                    self._loop.unwatch_fd(watcher.fd)

        call.on_abort = lambda: self._close_watcher(watcher)
        call.on_drained = lambda: self._loop.watch_fd(watcher.fd, forward_events)
        call.send_event(protocol.Done())
        call.on_drained()

    def _register_persistent_watcher(self, call: IncomingCall, watcher: _InotifyWatcher) -> None:
        watcher_id = "w" + os.urandom(10).hex()
        self._persistent_watchers[watcher_id] = watcher, []
        self._loop.watch_fd(watcher.fd, lambda: self._collect_events(watcher_id))
        call.finish(protocol.WatcherCreated(watcher_id))

    def _collect_events(self, watcher_id: str) -> None:
        if watcher_id in self._errors_by_watcher_id:
            return
        watcher, queued_events = self._persistent_watchers[watcher_id]
        try:
            while new_events := watcher.read_events():
                queued_events += new_events
                if len(queued_events) > _MAX_QUEUED_EVENTS:
                    raise CallError(
                        "resource_exhausted",
                        f"watcher {watcher_id} queued more than {_MAX_QUEUED_EVENTS} events",
                    )
        except Exception as error:
            self._errors_by_watcher_id[watcher_id] = error
            self._loop.unwatch_fd(watcher.fd)
            queued_events.clear()

    def poll_watcher(self, call: IncomingCall, request: protocol.PollWatcher) -> None:
        """Send a persistent watcher's queued events, or remove it if `request.remove` is set."""
        watcher_id = request.watcher_id
        if watcher_id not in self._persistent_watchers:
            raise CallError("not_found", f"watcher with id {watcher_id} not found")
        watcher, queued_events = self._persistent_watchers[watcher_id]
        if request.remove:
            del self._persistent_watchers[watcher_id]
            self._errors_by_watcher_id.pop(watcher_id, None)
            self._close_watcher(watcher)
        else:
            self._collect_events(watcher_id)
            if error := self._errors_by_watcher_id.get(watcher_id):
                raise error
            for event in queued_events:
                call.send_event(event)
            queued_events.clear()
        call.finish(protocol.Done())
