"""Formatting of lists, as tables on a terminal and as JSON in a pipe."""

import json
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click

from agentenv.cli.ui.console import print_message, strip_unprintable

_MIB = 1 << 20
_GIB = 1 << 30

TableRow = Mapping[str, Any]
TableColumns = Mapping[str, Callable[[TableRow], object]]
"""Each column's heading, and the function that returns its cell for a row."""


def is_json_output(output_format: str | None) -> bool:
    """Return whether to print JSON, which is the default unless stdout is a terminal."""
    return output_format == "json" if output_format else not sys.stdout.isatty()


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that fits at least twice, as in "90s" or "5m"."""
    whole_seconds = max(round(seconds), 0)
    for unit, unit_seconds in ("d", 86400), ("h", 3600), ("m", 60):
        if whole_seconds >= 2 * unit_seconds:
            return f"{round(whole_seconds / unit_seconds)}{unit}"
    return f"{whole_seconds}s"


def get_seconds_since(timestamp: str) -> float:
    """Return the age of an ISO 8601 `timestamp`. It is negative for a time in the future."""
    return time.time() - datetime.fromisoformat(timestamp).timestamp()


def format_size(size_bytes: float | None) -> str | None:
    """Format `size_bytes` in MiB or GiB, or return None if it is None."""
    if size_bytes is None:
        return None
    return f"{size_bytes / _GIB:.1f} GiB" if size_bytes >= _GIB else f"{size_bytes / _MIB:.0f} MiB"


def format_single_line(value: object) -> str:
    """Format `value` as one line of printable characters, or as "-" if it is None or empty."""
    text = "-" if value in (None, "") else str(value)
    return strip_unprintable(text.replace("\n", " ").replace("\t", " "))


def _get_display_width(text: str) -> int:
    spacing_chars = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing_chars)


def _pad_cell(cell: str, width: int) -> str:
    return cell + " " * (width - _get_display_width(cell))


def format_table(items: Iterable[TableRow], columns: TableColumns) -> list[str]:
    """Return a header line and one aligned line for each of `items`."""
    rows = [list(columns)]
    for item in items:
        rows.append([format_single_line(get_cell(item)) for get_cell in columns.values()])
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(_pad_cell, row, widths, strict=True)).rstrip() for row in rows]


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def print_items(
    items: Sequence[TableRow], columns: TableColumns, output_format: str | None, empty_message: str
) -> None:
    """Print `items` as JSON or as a table. `empty_message` replaces a table without rows."""
    if is_json_output(output_format):
        print_json(items)
    elif items:
        header, *rows = format_table(items, columns)
        click.echo("\n".join([click.style(header, bold=True), *rows]))
    else:
        print_message(empty_message)
