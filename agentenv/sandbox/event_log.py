"""A sandbox's recent events, in a bounded in-memory log that is lost when the node stops."""

import time
from collections import deque
from typing import NamedTuple

from agentenv.storage.block.export import DeviceExport

MAX_ENTRIES = 1000
_MAX_MESSAGE_LENGTH = 300


class EventLogEntry(NamedTuple):
    """One event, with its Unix timestamp."""

    timestamp: float
    level: str
    message: str


class EventLog:
    """The latest `MAX_ENTRIES` events of one sandbox."""

    def __init__(self) -> None:
        self.entries: deque[EventLogEntry] = deque(maxlen=MAX_ENTRIES)

    def add_entry(self, message: str, level: str = "info") -> None:
        """Append an entry, and truncate `message` if it is long."""
        self.entries.append(EventLogEntry(time.time(), level, message[:_MAX_MESSAGE_LENGTH]))

    async def monitor_blocked_io(self, disk_export: DeviceExport) -> None:
        """Add an entry whenever I/O on `disk_export` blocks or unblocks, until cancelled."""
        while True:
            self.add_entry(str(await disk_export.wait_until_blocked()), "warn")
            await disk_export.wait_until_unblocked()
            self.add_entry("the guest's disk I/O is no longer blocked")
