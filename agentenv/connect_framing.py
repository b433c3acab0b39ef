"""Encoding and decoding of the frames of Connect's streaming calls. This module does no I/O."""

import json
import struct
from collections.abc import Iterator

from agentenv.errors import InvalidArgumentError

STREAM_CONTENT_TYPE = "application/connect+json"

FRAME_HEADER = struct.Struct(">BI")
"""A frame's flags, and its message length in bytes."""
_END_OF_STREAM_FLAG = 2


def encode_frame(message: bytes, flags: int = 0) -> bytes:
    """Return `message` prefixed with a frame header."""
    return FRAME_HEADER.pack(flags, len(message)) + message


def encode_end_frame(error_code: str | None = None, error_message: str = "") -> bytes:
    """Return the end-of-stream frame, which reports an error if `error_code` is given."""
    trailer = {"error": {"code": error_code, "message": error_message}} if error_code else {}
    return encode_frame(json.dumps(trailer).encode(), _END_OF_STREAM_FLAG)


class ConnectFrameDecoder:
    """Splits a request's byte stream into messages of at most `max_message_bytes`."""

    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Buffer `data`, and yield each message that is now complete.

        Raises:
            InvalidArgumentError: A frame has a flag set, or exceeds the size limit.
        """
        self._buffer += data
        while len(self._buffer) >= FRAME_HEADER.size:
            flags, length = FRAME_HEADER.unpack_from(self._buffer)
            if flags or length > self._max_message_bytes:
                raise InvalidArgumentError(
                    "a Connect frame must be uncompressed, and at most "
                    f"{self._max_message_bytes} bytes, but has flags={flags}, length={length}"
                )
            end_offset = FRAME_HEADER.size + length
            if len(self._buffer) < end_offset:
                return
            message = bytes(self._buffer[FRAME_HEADER.size : end_offset])
            del self._buffer[:end_offset]
            yield message

    def close(self) -> None:
        """Raise `InvalidArgumentError` if the stream has ended with an incomplete frame."""
        if self._buffer:
            raise InvalidArgumentError("the request ends inside a Connect frame")
