"""Reads and validates a request's body, query, path and credentials."""

import secrets
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote

from werkzeug.exceptions import RequestEntityTooLarge

from agentenv import validation
from agentenv.api.http.quart_adapter import request
from agentenv.errors import InvalidArgumentError
from agentenv.mappings import drop_none_values

_converter = validation.require_json_keys(validation.make_strict_converter())


async def iterate_body(
    max_bytes: int, limit_description: str = "the limit"
) -> AsyncIterator[bytes]:
    """Yield the chunks of the request body.

    Raises:
        RequestEntityTooLarge: The body exceeds `max_bytes`. The error message includes
            `limit_description`. Content-Length is checked before any of the body is read.
    """
    received_bytes = 0
    if (request.content_length or 0) <= max_bytes:
        async for chunk in request.body_chunks:
            received_bytes += len(chunk)
            if received_bytes > max_bytes:
                break
            yield chunk
        else:
            return
    raise RequestEntityTooLarge(
        f"the request body is over {limit_description} of {max_bytes} bytes"
    )


async def read_body(max_bytes: int) -> bytes:
    """Return the request body, or raise `RequestEntityTooLarge` if it exceeds `max_bytes`."""
    body = bytearray()
    async for chunk in iterate_body(max_bytes):
        body += chunk
    return bytes(body)


def parse_json(body: bytes) -> Any:
    """Parse `body` as a JSON object. An empty body is an empty object, and nulls are omitted.

    Raises:
        InvalidArgumentError: `body` is not a JSON object.
    """
    try:
        document = validation.parse_json(body or b"{}", drop_none_values)
    except ValueError as error:
        raise InvalidArgumentError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgumentError("the request body is not a JSON object")
    return document


def get_query_number(name: str, default: float) -> float:
    """Return the query parameter `name` as a non-negative integer, or `default` if it is absent.

    Raises:
        InvalidArgumentError: The parameter has any other value.
    """
    if (text := request.args.get(name)) is None:
        return default
    if not (text.isdecimal() and len(text) < 20):
        raise InvalidArgumentError(f"{name} must be a non-negative integer, not {text!r:.100}")
    return int(text)


def unquote_except_slashes(raw_path: bytes) -> str:
    """Percent-decode `raw_path`, but leave `%2F` encoded.

    A template name may have the form `team/name`, and must remain one path segment for routing.
    """
    segments = raw_path.decode("latin-1").split("/")
    return "/".join(unquote(segment).replace("/", "%2F") for segment in segments)


def structure_body[T](data: Any, model_type: type[T]) -> T:
    """Convert the parsed JSON `data` to `model_type`, or raise `InvalidArgumentError`."""
    return validation.structure_object(_converter, data, model_type, "invalid request")


def is_matching_secret(expected: str, provided: str | None) -> bool:
    """Return whether `provided` equals `expected`, using a constant-time comparison."""
    return secrets.compare_digest(expected.encode(), (provided or "").encode())
