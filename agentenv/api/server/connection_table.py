"""Limits client connections, so that clients without a credential cannot exhaust them.

A connection is anonymous until a request on it is admitted. Anonymous connections may exceed
`max_connections` by a quarter, and are evicted when a new connection needs their capacity. A
connection with an admitted request in progress is never evicted.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from enum import Enum
from itertools import islice

import trio
from attrs import Factory, frozen

from agentenv.errors import CapacityError

EVICTION_GRACE_SECONDS = 0.25
"""The minimum time for a new connection to present a credential before it can be evicted."""
_MAX_EVICTION_CANDIDATES = 32


class AccessLevel(Enum):
    """The access that a request's credentials grant. Nodes of a fleet exchange these values."""

    ANONYMOUS = b"anonymous"
    """The request has no valid credential, and is not public."""
    PUBLIC = b"public"
    """The request has no credential, and is for a sandbox or port that requires none."""
    AUTHENTICATED = b"authenticated"
    """The request has a valid API key, token or signature."""


@frozen(eq=False)
class ConnectionEntry:
    """One connection in a `ConnectionTable`."""

    client_address: str
    close: Callable[[], None]
    """The callback that evicts the connection."""
    accepted_at: float = Factory(trio.current_time)


class ConnectionTable:
    """Admits at most `max_connections` connections, of which at most half are public."""

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._max_public_connections = max_connections // 2
        self._max_entries = max_connections + max_connections // 4
        self._entries = set[ConnectionEntry]()
        self._counts_by_address = Counter[str]()
        self._anonymous_entries = OrderedDict[ConnectionEntry, None]()
        self._public_entries = set[ConnectionEntry]()
        self._active_authenticated_entries = set[ConnectionEntry]()
        """Authenticated connections that have a request in progress."""
        self._idle_authenticated_entries = OrderedDict[ConnectionEntry, None]()
        """Authenticated connections between requests, the least recently used first."""
        self._removal_waiters = trio.lowlevel.ParkingLot()

    def add(self, entry: ConnectionEntry) -> None:
        """Add `entry` as an anonymous connection. Call `wait_for_capacity` first."""
        self._entries.add(entry)
        self._counts_by_address[entry.client_address] += 1
        self._anonymous_entries[entry] = None

    def remove(self, entry: ConnectionEntry) -> None:
        """Remove `entry` after its connection has closed."""
        self._clear_state(entry)
        self._entries.remove(entry)
        self._counts_by_address[entry.client_address] -= 1
        if not self._counts_by_address[entry.client_address]:
            del self._counts_by_address[entry.client_address]
        self._removal_waiters.unpark_all()

    def is_authenticated(self, entry: ConnectionEntry) -> bool:
        """Return whether the latest request on `entry` was admitted as authenticated."""
        return (
            entry in self._active_authenticated_entries or entry in self._idle_authenticated_entries
        )

    def admit_request(self, entry: ConnectionEntry, access_level: AccessLevel) -> None:
        """Record the start of a request on `entry`. At the limit, evict an idle connection.

        Raises:
            CapacityError: The public limit is reached, or the overall limit is reached and no
                connection is idle. `entry` is then anonymous.
        """
        self._clear_state(entry)
        if access_level is AccessLevel.ANONYMOUS:
            self._anonymous_entries[entry] = None
            return
        is_public = access_level is AccessLevel.PUBLIC
        is_full = (
            len(self._public_entries)
            + len(self._active_authenticated_entries)
            + len(self._idle_authenticated_entries)
            >= self._max_connections
        )
        if is_public and len(self._public_entries) >= self._max_public_connections:
            limit_description = f"{self._max_public_connections} connections without a key or token"
        elif is_full and not self._idle_authenticated_entries:
            limit_description = f"{self._max_connections} connections"
        else:
            if is_full:
                self._evict_connection(next(iter(self._idle_authenticated_entries)))
            admitted_entries = (
                self._public_entries if is_public else self._active_authenticated_entries
            )
            admitted_entries.add(entry)
            return
        self._anonymous_entries[entry] = None
        raise CapacityError(f"the node is at its limit of {limit_description}")

    def finish_request(self, entry: ConnectionEntry) -> None:
        """Mark `entry` as idle if its request was authenticated, and otherwise as anonymous."""
        was_authenticated = entry in self._active_authenticated_entries
        self._clear_state(entry)
        if was_authenticated:
            self._idle_authenticated_entries[entry] = None
        else:
            self._anonymous_entries[entry] = None

    async def wait_for_capacity(self) -> None:
        """Evict anonymous connections until there is capacity for one more.

        Among the oldest connections, one from the address with the most connections is evicted, so
        a client that opens many connections has its own evicted first.
        """
        while len(self._entries) >= self._max_entries:
            entry = max(
                islice(self._anonymous_entries, _MAX_EVICTION_CANDIDATES),
                key=lambda candidate: self._counts_by_address[candidate.client_address],
                default=None,
            )
            with trio.move_on_after(EVICTION_GRACE_SECONDS) as timeout_scope:
                if entry and trio.current_time() < entry.accepted_at + EVICTION_GRACE_SECONDS:
                    timeout_scope.deadline = entry.accepted_at + EVICTION_GRACE_SECONDS
                elif entry:
                    self._evict_connection(entry)
                await self._removal_waiters.park()

    async def wait_until_empty(self) -> None:
        """Wait until all connections have been removed."""
        while self._entries:
            await self._removal_waiters.park()

    def _evict_connection(self, entry: ConnectionEntry) -> None:
        self._clear_state(entry)
        entry.close()

    def _clear_state(self, entry: ConnectionEntry) -> None:
        self._anonymous_entries.pop(entry, None)
        self._idle_authenticated_entries.pop(entry, None)
        self._public_entries.discard(entry)
        self._active_authenticated_entries.discard(entry)
