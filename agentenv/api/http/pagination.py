"""E2B's pagination: the body is a JSON array, and the `X-Next-Token` header has the cursor."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import quart

from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError

MAX_PAGE_SIZE = 100
_CURSOR_TIMESTAMP_DIGITS = 20


def encode_cursor(timestamp: datetime, item_id: str) -> str:
    """Return a cursor that sorts by `timestamp`, and stays valid after its item is deleted."""
    return f"{timestamp.astimezone(UTC):%Y%m%d%H%M%S%f}{item_id}"


def make_page_response[T](
    items: Iterable[T],
    get_cursor: Callable[[T], str],
    serialize_item: Callable[[T], object],
    *,
    has_more: bool = False,
) -> quart.Response:
    """Return the page of `items` that the query's `limit`, `order` and `nextToken` select.

    Set `has_more` if the list continues beyond `items`.

    Raises:
        InvalidArgumentError: One of those query parameters is invalid.
    """
    limit = request.args.get("limit", str(MAX_PAGE_SIZE))
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= MAX_PAGE_SIZE):
        raise InvalidArgumentError(f"limit must be from 1 to {MAX_PAGE_SIZE}, not {limit!r:.100}")
    order = request.args.get("order", "desc")
    if order not in ("asc", "desc"):
        raise InvalidArgumentError(f"order must be asc or desc, not {order!r:.100}")
    is_descending = order == "desc"
    remaining_items = sorted(items, key=get_cursor, reverse=is_descending)
    if cursor := request.args.get("nextToken"):
        if not cursor[:_CURSOR_TIMESTAMP_DIGITS].isdecimal():
            raise InvalidArgumentError(f"nextToken {cursor!r:.100} was not issued by this node")
        remaining_items = [
            item
            for item in remaining_items
            if (get_cursor(item) < cursor if is_descending else get_cursor(item) > cursor)
        ]
    page = remaining_items[: int(limit)]
    has_next_page = has_more or len(remaining_items) > len(page)
    headers = {"X_Next_Token": get_cursor(page[-1])} if has_next_page else {}
    return make_json_response(200, [serialize_item(item) for item in page], **headers)
