"""Migrations from each released schema version to the next. Each mutates a document in place."""

import uuid
from collections.abc import Callable
from typing import Any


def _add_template_names_and_tags(table_kind: str, document: dict[str, Any]) -> None:
    if table_kind == "template":
        build = {key: document.pop(key) for key in ("snapshot", "sandbox_id")}
        created_at = document["created_at"]
        machine = build["snapshot"]["machine"]
        build["size"] = machine["cpus"], machine["memory_mb"]
        build |= {"id": str(uuid.uuid4()), "created_at": created_at, "tags": ["default"]}
        document |= {"name": "base" if document["id"] == "base" else None, "builds": [build]}
    if table_kind == "sandbox" and document["settings"]["template_id"] == "base":
        document["settings"]["alias"] = "base"


MIGRATIONS_BY_VERSION: dict[int, Callable[[str, dict[str, Any]], None]] = {
    1: _add_template_names_and_tags,
    2: lambda *_: None,  # Version 3 adds a field with a default, and may reference newer journals.
    3: lambda *_: None,  # Version 4 adds fields with defaults, and stored responses.
}
