"""Streams uploads to envd's `/files` into the guest, without buffering them in the node."""

import posixpath
import zlib
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, ExitStack

import trio
from multipart import MultipartError, MultipartSegment, PushMultipartParser
from quart import Response
from werkzeug.http import parse_options_header

from agentenv.api.envd import downloads
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestCall, GuestChannel

_METADATA_HEADER_PREFIX = "x-metadata-"
_MAX_METADATA_KEY_BYTES = 246
_MAX_METADATA_BYTES = 4096
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_MAX_DECOMPRESSED_CHUNK_BYTES = 1 << 17


async def upload_files(channel: GuestChannel) -> Response:
    """Write a raw or multipart request body to guest files, and respond with their paths."""
    if request.mimetype == "multipart/form-data":
        paths = await _upload_parts(channel)
    elif request.mimetype == "application/octet-stream":
        with _open_write_call(channel, request.args.get("path")) as call:
            async for chunk in _iterate_decoded_body():
                await call.send_data(chunk)
            paths = [await _finish_write_call(call)]
    else:
        raise InvalidArgumentError(
            "an upload must be multipart/form-data or application/octet-stream, "
            f"not {request.mimetype!r:.100}"
        )
    common_fields: dict[str, object] = {"type": "file"}
    if metadata := _parse_metadata_headers():
        common_fields["metadata"] = metadata
    entries = [{"name": posixpath.basename(path), "path": path, **common_fields} for path in paths]
    return make_json_response(200, entries)


def _parse_metadata_headers() -> dict[str, str]:
    headers = ((name.lower(), value) for name, value in request.headers)
    metadata = {
        name.removeprefix(_METADATA_HEADER_PREFIX): value
        for name, value in headers
        if name.startswith(_METADATA_HEADER_PREFIX)
    }
    for key in metadata:
        if not 0 < len(key) <= _MAX_METADATA_KEY_BYTES:
            raise InvalidArgumentError(
                f"a metadata key must have from 1 to {_MAX_METADATA_KEY_BYTES} bytes, "
                f"not {len(key)}"
            )
    if sum(len(key) + len(value) for key, value in metadata.items()) > _MAX_METADATA_BYTES:
        raise InvalidArgumentError(f"the metadata is over the limit of {_MAX_METADATA_BYTES} bytes")
    return metadata


async def _iterate_decoded_body() -> AsyncIterator[bytes]:
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise InvalidArgumentError(
            f"Content-Encoding must be gzip or identity, not {encoding!r:.100}"
        )
    decompressor = None
    async for chunk in request.body_chunks:
        if encoding == "identity":
            yield chunk
            continue
        # Each step's output is bounded, because a small input can decompress to gigabytes.
        while chunk:
            if decompressor is None or decompressor.eof:
                decompressor = zlib.decompressobj(_GZIP_WBITS)
            try:
                decompressed_chunk = decompressor.decompress(chunk, _MAX_DECOMPRESSED_CHUNK_BYTES)
            except zlib.error as error:
                raise InvalidArgumentError(f"the body is not valid gzip: {error}") from None
            chunk = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            yield decompressed_chunk
            await trio.lowlevel.checkpoint()
    if decompressor and not decompressor.eof:
        raise InvalidArgumentError("the body's gzip stream is truncated")


def _open_write_call(channel: GuestChannel, path: str | None) -> AbstractContextManager[GuestCall]:
    if not path:
        raise InvalidArgumentError("the upload has no path parameter or filename")
    return channel.open_call(
        protocol.WriteFile(path, downloads.get_query_user(), _parse_metadata_headers())
    )


async def _finish_write_call(call: GuestCall) -> str:
    """End the file's data, and return the absolute path that the guest wrote."""
    call.send_eof()
    return (await call.receive_reply(protocol.FileWritten)).path


def _parse_filename(part: MultipartSegment) -> str | None:
    """Return the filename of `part`, with backslashes unescaped.

    The Python SDK escapes backslashes, and `part.filename` does not unescape them.
    """
    return parse_options_header(part.header("Content-Disposition"))[1].get("filename")


async def _upload_parts(channel: GuestChannel) -> list[str]:
    """Write each part of a multipart body to a guest file, and return the absolute paths."""
    written_paths_by_requested_path: dict[str | None, str] = {}
    requested_path = None
    call = None
    try:
        boundary = request.mimetype_params.get("boundary", "")
        with PushMultipartParser(boundary) as parser, ExitStack() as part_stack:
            async for chunk in _iterate_decoded_body():
                if not chunk:  # The parser would interpret an empty chunk as the end of the body.
                    continue
                for event in parser.parse(chunk):
                    if isinstance(event, MultipartSegment):
                        if event.name != "file":
                            raise InvalidArgumentError(
                                "every part of an upload must be named 'file', "
                                f"not {event.name!r:.100}"
                            )
                        requested_path = request.args.get("path") or _parse_filename(event)
                        if requested_path in written_paths_by_requested_path:
                            raise InvalidArgumentError(
                                f"the upload has the path {requested_path!r:.100} twice"
                            )
                        call = part_stack.enter_context(_open_write_call(channel, requested_path))
                    elif call and event is not None:
                        await call.send_data(bytes(event))
                    elif call:  # None marks the end of a part.
                        written_path = await _finish_write_call(call)
                        written_paths_by_requested_path[requested_path] = written_path
                        part_stack.close()
    except MultipartError as error:
        raise InvalidArgumentError(f"the multipart body is malformed: {error}") from None
    return list(written_paths_by_requested_path.values())
