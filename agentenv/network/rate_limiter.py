"""A limit on the rate of work that one guest can cause in the node's event loop."""

import math

import trio

_BURST_SECONDS = 1


class RateLimiter:
    """A token bucket that is measured in seconds, with a capacity of `_BURST_SECONDS`."""

    def __init__(self) -> None:
        self._next_available_at = -math.inf

    async def acquire(self, cost_seconds: float) -> None:
        """Wait until `cost_seconds` are available. This is a checkpoint only if it waits."""
        now = trio.current_time()
        self._next_available_at = max(self._next_available_at, now - _BURST_SECONDS) + cost_seconds
        if self._next_available_at > now:
            await trio.sleep_until(self._next_available_at)
