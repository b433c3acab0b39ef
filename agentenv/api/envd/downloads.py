"""Streams downloads from envd's `/files`, with support for range and conditional requests."""

import mimetypes
import posixpath
from collections.abc import AsyncIterator
from contextlib import ExitStack
from datetime import UTC, datetime
from urllib.parse import quote

from quart import Response
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import PreconditionFailed

from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import ConflictError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestCall, GuestChannel, decode_reply

MAX_OFFSET = 1 << 62
"""The bound on byte offsets and sizes that a client or a guest supplies."""
MAX_TIMESTAMP_SECONDS = 253_402_300_799
"""The Unix time of the end of the year 9999, which is the limit of `datetime`."""
_MAX_PSEUDO_FILE_SIZE_BYTES = 4096
"""The largest size that may be inaccurate, as for files in /proc and /sys."""


def get_query_user() -> str:
    """Return the query's `username`, or the template's default user."""
    return request.args.get("username") or request.template_defaults.user


def clamp_offset(offset: int) -> int:
    """Limit an untrusted byte offset or size to the range from 0 to `MAX_OFFSET`."""
    return min(max(offset, 0), MAX_OFFSET)


class _FileVersion:
    """A file's size and cache validators, against which conditional headers are evaluated."""

    def __init__(self, opened_file: protocol.FileOpened) -> None:
        self.size_bytes = clamp_offset(opened_file.size_bytes)
        self.etag = f"{opened_file.modified_ns:x}-{opened_file.size_bytes:x}"[:64]
        self.modified_at = datetime.fromtimestamp(
            min(max(opened_file.modified_ns // 10**9, 0), MAX_TIMESTAMP_SECONDS), UTC
        )

    def check_preconditions(self) -> None:
        """Raise `PreconditionFailed` if If-Match, or else If-Unmodified-Since, is not met."""
        if request.if_match:
            if self.etag not in request.if_match:
                raise PreconditionFailed("the file has changed: its ETag is not in If-Match")
        elif request.if_unmodified_since and self.modified_at > request.if_unmodified_since:
            raise PreconditionFailed("the file has changed after If-Unmodified-Since")

    @property
    def is_not_modified(self) -> bool:
        """Whether If-None-Match, or else If-Modified-Since, requires a 304 response."""
        if not self.size_bytes:  # A file in /proc changes without a new size or timestamp.
            return False
        if request.if_none_match:
            return request.if_none_match.contains_weak(self.etag)
        return bool(request.if_modified_since and self.modified_at <= request.if_modified_since)

    @property
    def satisfies_if_range(self) -> bool:
        """Whether If-Range is absent, or matches the ETag or the modification time."""
        return "If-Range" not in request.headers or (
            request.if_range.etag == self.etag or request.if_range.date == self.modified_at
        )


async def download_file(channel: GuestChannel) -> Response:
    """Respond with the contents of the guest file at the query's `path`."""
    path = request.args.get("path") or request.template_defaults.workdir
    return await _make_file_response(channel, path, _get_requested_range())


def _get_requested_range() -> slice | None:
    """Return the Range header's single byte range. HTTP allows a server to ignore other ranges."""
    range_header = request.range
    if not (range_header and range_header.units == "bytes" and len(range_header.ranges) == 1):
        return None
    start_offset, end_offset = range_header.ranges[0]  # A negative start counts from the end.
    return slice(
        max(min(start_offset, MAX_OFFSET), -MAX_OFFSET),
        None if end_offset is None else clamp_offset(end_offset),
    )


async def _make_file_response(
    channel: GuestChannel, path: str, byte_range: slice | None
) -> Response:
    if byte_range:
        guest_request = protocol.ReadFile(path, get_query_user(), byte_range.start, byte_range.stop)
    else:
        guest_request = protocol.ReadFile(path, get_query_user())
    open_calls = request.exit_stack.enter_context(ExitStack())
    call = open_calls.enter_context(channel.open_call(guest_request))
    version = _FileVersion(await call.receive_reply(protocol.FileOpened))
    version.check_preconditions()
    if byte_range and not version.satisfies_if_range:
        open_calls.close()
        return await _make_file_response(channel, path, byte_range=None)
    content_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    start_offset, end_offset, _ = (byte_range or slice(None)).indices(version.size_bytes)
    is_length_known = byte_range or version.size_bytes > _MAX_PSEUDO_FILE_SIZE_BYTES
    length_bytes = end_offset - start_offset if is_length_known else None
    omits_body = version.is_not_modified or request.method == "HEAD"
    response = TrioResponse(
        b"" if omits_body else iterate_call_data(call, length_bytes), content_type=content_type
    )
    response.headers.pop("Content-Length", None)
    if is_length_known or (omits_body and version.size_bytes):
        response.headers["Content-Length"] = str(end_offset - start_offset)
    response.set_etag(version.etag)
    response.last_modified = version.modified_at
    quoted_filename = quote(posixpath.basename(path), safe="")
    response.headers["Content-Disposition"] = f"inline; filename*=UTF-8''{quoted_filename}"
    response.headers["Accept-Ranges"] = "bytes"
    response.headers["Cache-Control"] = "no-cache"
    # All sandboxes share this origin, so an HTML file must not run with its privileges.
    response.headers["Content-Security-Policy"] = "sandbox"
    if version.is_not_modified:
        response.status_code = 304
    elif byte_range:
        if start_offset >= end_offset:
            message = f"the range is not satisfiable: the file has {version.size_bytes} bytes"
            body = {"code": 416, "message": message}
            return make_json_response(416, body, Content_Range=f"bytes */{version.size_bytes}")
        response.status_code = 206
        response.headers["Content-Range"] = (
            f"bytes {start_offset}-{end_offset - 1}/{version.size_bytes}"
        )
    return response


async def iterate_call_data(call: GuestCall, length_bytes: int | None) -> AsyncIterator[bytes]:
    """Yield exactly `length_bytes` of the data of `call`, or all of it if `length_bytes` is None.

    An exception closes the HTTP connection, so that a client can detect the truncation.

    Raises:
        ConflictError: The data ends before `length_bytes`.
        GuestError: The guest failed to read the data.
    """
    remaining_bytes = length_bytes
    while remaining_bytes != 0:
        frame = await call.receive_frame()
        if frame.kind != protocol.FRAME_DATA:
            decode_reply(frame, protocol.Done)
            break
        data = frame.payload[:remaining_bytes]
        yield data
        if remaining_bytes is not None:
            remaining_bytes -= len(data)
    if remaining_bytes:
        raise ConflictError(
            f"the file shrank while it was read: {remaining_bytes} of {length_bytes} bytes are "
            "missing"
        )
