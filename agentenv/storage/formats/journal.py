"""A disk's journal, which records the index of the unsealed upper layer. This module does no I/O.

Each flush that changes the index appends a line: a CRC-32, then JSON. A line is written only after
the data that it references is durable, so every complete line is valid after a crash.
"""

import json
import re
import zlib
from typing import NamedTuple

from agentenv.errors import StorageError
from agentenv.storage.formats.lsmt import IndexEntry

FORMAT_VERSION = 2
"""The version that is written. Version 1, whose lines have no CRC, is still read."""


class JournalState(NamedTuple):
    """The contents of one line, or the result of replaying all lines."""

    sealed_layer_names: list[str]
    upper_layer_name: str | None
    index_changes: list[IndexEntry]
    """Changes to the upper layer's index, oldest first. A later change overrides an earlier one."""


def encode_line(delta: JournalState) -> bytes:
    """Encode `delta`: the layers sealed and the index changes made since the previous line."""
    fields = {
        "sealed": delta.sealed_layer_names,
        "upper": delta.upper_layer_name,
        "changes": delta.index_changes,
    }
    text = json.dumps({"version": FORMAT_VERSION, **fields}).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def find_layer_names(journal_data: bytes) -> list[str]:
    """Return every layer name that occurs in `journal_data`, even if the journal is corrupt."""
    return [name.decode() for name in re.findall(rb'"([0-9a-f]{32}\.[a-z]+)"', journal_data)]


def _decode_line(line: bytes) -> JournalState | None:
    """Return None if `line` is corrupt. Raises `StorageError` if its version is unsupported."""
    if line.startswith(b"{"):  # Version 1.
        text = line
    else:
        stored_crc, _, text = line.partition(b" ")
        if stored_crc and stored_crc != b"%08x" % zlib.crc32(text):
            return None
    try:
        document = json.loads(text)
        if document["version"] > FORMAT_VERSION:
            raise StorageError(f"disk journal format {document['version']} needs a newer agentenv")
        index_changes = [IndexEntry(*fields) for fields in document["changes"]]
        return JournalState(document["sealed"], document["upper"], index_changes)
    except ValueError, TypeError, KeyError:
        return None


def replay_journal(journal_data: bytes) -> JournalState:
    """Return the disk's state at its last acknowledged flush.

    A torn last line is ignored, because its flush was never acknowledged. Any other corruption
    raises `StorageError`.
    """
    sealed_layer_names: list[str] = []
    upper_layer_name = None
    index_changes: list[IndexEntry] = []
    *lines, partial_line = journal_data.split(b"\n")
    # Version 2 writes its first line atomically, so that line cannot be torn.
    may_be_torn = len(lines) + bool(partial_line) > 1 or journal_data[:1] in (b"", b"{")
    # A valid line that ends in a nonzero byte instead of a newline is corrupt, not torn.
    if partial_line and (not may_be_torn or (partial_line[-1] and _decode_line(partial_line[:-1]))):
        raise StorageError("the end of the disk journal is corrupt")
    for line_number, line in enumerate(lines, 1):
        if (delta := _decode_line(line)) is None:
            if may_be_torn and line_number == len(lines) and not partial_line and b"\0" in line:
                break
            raise StorageError(f"line {line_number} of the disk journal is corrupt")
        if delta.upper_layer_name != upper_layer_name:
            upper_layer_name = delta.upper_layer_name
            index_changes = []
        sealed_layer_names += delta.sealed_layer_names
        index_changes += delta.index_changes
    return JournalState(sealed_layer_names, upper_layer_name, index_changes)
