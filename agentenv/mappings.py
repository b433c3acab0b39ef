"""Dictionary helpers for the node and the CLI. Imports only the standard library."""

from collections.abc import Mapping
from typing import Any


def drop_none_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `fields` without the items whose value is None."""
    return {key: value for key, value in fields.items() if value is not None}
