"""Implements envd's `filesystem.Filesystem` service."""

import json
import posixpath
import stat
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

from attrs import field, frozen
from quart import Response

from agentenv.api.envd import downloads, rpc
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestChannel, GuestError, decode_reply
from agentenv.validation import json_key

_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_TIMESTAMP_NS = downloads.MAX_TIMESTAMP_SECONDS * 10**9


def _get_path_or_workdir(path: str) -> str:
    return path or request.template_defaults.workdir


@frozen
class _PathRequest:
    path: Annotated[str, json_key("path")] = field(default="", converter=_get_path_or_workdir)


@frozen
class _ListDirectoryRequest(_PathRequest):
    depth: Annotated[int, json_key("depth")] = 1


@frozen
class _MovePathRequest:
    source: Annotated[str, json_key("source")] = ""
    destination: Annotated[str, json_key("destination")] = ""


@frozen
class _WatchDirectoryRequest(_PathRequest):
    recursive: Annotated[bool, json_key("recursive")] = False
    include_entry: Annotated[bool, json_key("includeEntry")] = False
    allow_network_mounts: Annotated[bool, json_key("allowNetworkMounts")] = False

    def to_guest_request(self, *, persistent: bool) -> protocol.WatchDirectory:
        """Return the guest request. A `persistent` watcher outlives its call, and is polled."""
        return protocol.WatchDirectory(
            path=self.path,
            user=rpc.get_basic_auth_user(),
            recursive=self.recursive,
            include_entry=self.include_entry,
            allow_network_mounts=self.allow_network_mounts,
            persistent=persistent,
        )


@frozen
class _WatcherIdRequest:
    watcher_id: Annotated[str, json_key("watcherId")] = ""


def _is_legacy_client() -> bool:
    return request.user_agent.string == "connect-python"


def _serialize_entry(entry: protocol.FileEntry, *, is_legacy_client: bool) -> dict[str, object]:
    mode = entry.target_mode & 0xFFFF
    file_type = "DIRECTORY" if stat.S_ISDIR(mode) else "SYMLINK" if stat.S_ISLNK(mode) else "FILE"
    basic_fields: dict[str, object] = {
        "name": posixpath.basename(entry.path) or "/",
        "path": entry.path,
        "type": f"FILE_TYPE_{file_type}",
    }
    if is_legacy_client:  # Legacy clients fail to parse a message that has other fields.
        return basic_fields
    modified_at = _EPOCH + timedelta(
        microseconds=min(max(entry.modified_ns, 0), _MAX_TIMESTAMP_NS) // 1000
    )
    symlink_fields = (
        {"symlinkTarget": entry.symlink_target, "isSymlink": True} if entry.symlink_target else {}
    )
    return {
        **basic_fields,
        **symlink_fields,
        "size": str(entry.size_bytes),
        "mode": mode & 0o777,
        "permissions": stat.filemode(entry.mode & 0xFFFF).replace("l", "L"),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": f"{modified_at:%Y-%m-%dT%H:%M:%S.%fZ}",
        "metadata": entry.metadata,
    }


def _serialize_change_event(
    change: protocol.FileChanged, *, is_legacy_client: bool
) -> dict[str, object]:
    event: dict[str, object] = {
        "name": change.relative_path,
        "type": f"EVENT_TYPE_{change.event_type}",
    }
    if change.entry:
        event["entry"] = _serialize_entry(change.entry, is_legacy_client=is_legacy_client)
    return event


async def _make_entry_response(
    channel: GuestChannel, guest_request: protocol.GuestRequest
) -> Response:
    entry = await channel.send_request(guest_request, protocol.FileEntry)
    return make_json_response(
        200, {"entry": _serialize_entry(entry, is_legacy_client=_is_legacy_client())}
    )


async def stat_path(channel: GuestChannel) -> Response:
    """Handle `Stat`: respond with the attributes of a path."""
    body = await rpc.read_message(_PathRequest)
    guest_request = protocol.StatPath(body.path, rpc.get_basic_auth_user())
    return await _make_entry_response(channel, guest_request)


async def make_directory(channel: GuestChannel) -> Response:
    """Handle `MakeDir`: create a directory and its missing parents."""
    body = await rpc.read_message(_PathRequest)
    guest_request = protocol.MakeDirectory(body.path, rpc.get_basic_auth_user())
    return await _make_entry_response(channel, guest_request)


async def move_path(channel: GuestChannel) -> Response:
    """Handle `Move`: rename a file or directory, and respond with its new entry."""
    body = await rpc.read_message(_MovePathRequest)
    guest_request = protocol.MovePath(body.source, body.destination, rpc.get_basic_auth_user())
    return await _make_entry_response(channel, guest_request)


async def remove_path(channel: GuestChannel) -> Response:
    """Handle `Remove`: delete a file or a directory tree."""
    body = await rpc.read_message(_PathRequest)
    guest_request = protocol.RemovePath(body.path, rpc.get_basic_auth_user())
    await channel.send_request(guest_request, protocol.Done)
    return make_json_response(200, {})


async def list_directory(channel: GuestChannel) -> Response:
    """Handle `ListDir`: respond with a directory's entries, down to the requested depth."""
    body = await rpc.read_message(_ListDirectoryRequest)
    guest_request = protocol.ListDirectory(body.path, rpc.get_basic_auth_user(), body.depth)
    serialize_entry = partial(_serialize_entry, is_legacy_client=_is_legacy_client())
    return await rpc.make_list_response(
        channel, guest_request, protocol.FileEntry, "entries", serialize_entry
    )


async def watch_directory(channel: GuestChannel) -> Response:
    """Handle `WatchDir`: stream a directory's change events until a timeout or a disconnect."""
    # `translate_frame` runs outside the request context, so it cannot read the headers itself.
    is_legacy_client = _is_legacy_client()

    def translate_frame(frame: protocol.Frame, *, is_first: bool) -> bytes:
        if is_first:
            return json.dumps({"start": {}}).encode()
        change = decode_reply(frame, protocol.FileChanged)
        event = _serialize_change_event(change, is_legacy_client=is_legacy_client)
        return json.dumps({"filesystem": event}).encode()

    body = await rpc.read_single_frame(_WatchDirectoryRequest)
    return rpc.make_stream_response(
        channel,
        body.to_guest_request(persistent=False),
        translate_frame,
        keepalive_message={"keepalive": {}},
        timeout_ms=rpc.get_timeout_ms(),
    )


async def create_watcher(channel: GuestChannel) -> Response:
    """Handle `CreateWatcher`: start a watcher whose events the guest queues for `poll_watcher`."""
    body = await rpc.read_message(_WatchDirectoryRequest)
    with channel.open_call(body.to_guest_request(persistent=True)) as call:
        try:
            reply = await call.receive_reply(protocol.WatcherCreated)
        except GuestError as error:
            if error.code == "resource_exhausted":
                hint = "the sandbox may be at its limit of watchers, fs.inotify.max_user_instances"
                raise GuestError(error.code, f"{error}; {hint}") from None
            raise
    return make_json_response(200, {"watcherId": reply.watcher_id})


async def poll_watcher(channel: GuestChannel) -> Response:
    """Handle `GetWatcherEvents`: respond with a watcher's events since the previous poll."""
    body = await rpc.read_message(_WatcherIdRequest)
    guest_request = protocol.PollWatcher(body.watcher_id, remove=False)
    serialize_event = partial(_serialize_change_event, is_legacy_client=_is_legacy_client())
    return await rpc.make_list_response(
        channel, guest_request, protocol.FileChanged, "events", serialize_event
    )


async def remove_watcher(channel: GuestChannel) -> Response:
    """Handle `RemoveWatcher`: stop a watcher that `create_watcher` started."""
    body = await rpc.read_message(_WatcherIdRequest)
    await channel.send_request(protocol.PollWatcher(body.watcher_id, remove=True), protocol.Done)
    return make_json_response(200, {})
