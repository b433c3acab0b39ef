"""The limit on concurrent VM launches."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from agentenv.sandbox.vm.pool import CONTENTION_TIMEOUT_SECONDS


class LaunchLimiter:
    """Limits concurrent launches to `max_launches`, in FIFO order.

    A permit expires after `CONTENTION_TIMEOUT_SECONDS`, so a launch that is blocked on I/O or on an
    unresponsive guest does not delay others.
    """

    def __init__(self, max_launches: int) -> None:
        self._max_launches = max_launches
        self._permit_deadlines: list[float] = []
        self._waiter_lock = trio.Lock()
        self._permit_waiters = trio.lowlevel.ParkingLot()

    def _get_next_permit_time(self) -> float:
        return (
            self._permit_deadlines[-self._max_launches]
            if len(self._permit_deadlines) >= self._max_launches
            else -math.inf
        )

    @asynccontextmanager
    async def acquire_permit(self) -> AsyncIterator[None]:
        """Wait for a permit, and hold it until the block ends or the permit expires."""
        if self._waiter_lock.locked() or self._get_next_permit_time() > trio.current_time():
            async with self._waiter_lock:
                while (available_at := self._get_next_permit_time()) > trio.current_time():
                    with trio.move_on_at(available_at):
                        await self._permit_waiters.park()
        deadline = trio.current_time() + CONTENTION_TIMEOUT_SECONDS
        self._permit_deadlines.append(deadline)
        try:
            yield
        finally:
            self._permit_deadlines.remove(deadline)
            self._permit_waiters.unpark()
