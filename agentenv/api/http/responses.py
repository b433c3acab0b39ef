"""Builds JSON responses, and defines the CORS headers."""

import json

import quart
from quart_trio.wrappers import TrioResponse

CORS_HEADERS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}


def make_json_response(status: int, body: object = None, **headers: str) -> quart.Response:
    """Return a response with `body` as JSON, or with no content if `body` is None.

    Underscores in the names of `headers` become hyphens.
    """
    http_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    content = b"" if body is None else json.dumps(body).encode()
    return TrioResponse(content, status, http_headers, content_type="application/json")
