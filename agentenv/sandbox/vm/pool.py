"""A pool of resources, such as VMs, that are created in the background before they are needed."""

import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Protocol

import trio

from agentenv import telemetry
from agentenv.concurrency import POST_RESPONSE_DELAY_SECONDS, ActivityCounter, ResourceTask
from agentenv.linux import descriptors

log = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 5
_FIRST_COMMAND_GRACE_SECONDS = 0.05
CONTENTION_TIMEOUT_SECONDS = 1
"""The maximum time for which one sandbox's work may delay the work of others."""


class Poolable(Protocol):
    """A resource that can fail while it is in a pool."""

    async def wait_for_exit(self) -> None:
        """Wait until the resource has become unusable."""


class ForegroundActivity(ActivityCounter):
    """Counts the operations that clients are waiting for. Pools refill while there are none."""

    def __init__(self, find_resource_shortage: Callable[[], str | None]) -> None:
        super().__init__()
        self.find_resource_shortage = find_resource_shortage
        """A function that describes any resource shortage. Pools do not grow during one."""

    async def yield_to_clients(self, *, is_urgent: bool) -> None:
        """Wait until no client operation is in progress, for at most `CONTENTION_TIMEOUT_SECONDS`.

        Unless `is_urgent` is set, also leave time for the command that usually follows a launch.
        """
        with trio.move_on_after(CONTENTION_TIMEOUT_SECONDS):
            await self.wait_until_idle(
                POST_RESPONSE_DELAY_SECONDS if is_urgent else _FIRST_COMMAND_GRACE_SECONDS
            )


class ResourcePool[T: Poolable]:
    """Keeps `target_size` items open. An item is used once, and is not returned to the pool.

    Once the pool cannot grow further, it calls `warm_up_item` on each item during idle time, which
    makes the item's first use faster.
    """

    def __init__(
        self,
        open_item: Callable[[], AbstractAsyncContextManager[T]],
        foreground_activity: ForegroundActivity,
        warm_up_item: Callable[[T], Awaitable[None]] | None = None,
    ) -> None:
        self.target_size = 0
        self.ready_items: deque[ResourceTask[T]] = deque()
        """The items that have been warmed up, or that need no warm-up."""
        self._cold_items: deque[ResourceTask[T]] = deque()
        self._open_item = open_item
        self._foreground_activity = foreground_activity
        self._warm_up_item = warm_up_item
        self._refill_requested = trio.Event()

    def __len__(self) -> int:
        return len(self.ready_items) + len(self._cold_items)

    def set_target_size(self, target_size: int) -> None:
        """Set the number of items to keep open, and request a refill."""
        self.target_size = target_size
        self.request_refill()

    def request_refill(self) -> None:
        """Wake the refill loop."""
        self._refill_requested.set()

    @asynccontextmanager
    async def acquire_item(
        self, open_item: Callable[[], AbstractAsyncContextManager[T]]
    ) -> AsyncIterator[T]:
        """Yield a pooled item, or one from `open_item` if the pool is empty. Close it on exit."""
        self.request_refill()
        is_empty = len(self) == 0
        telemetry.POOL_ACQUISITIONS.labels("miss" if is_empty else "hit").inc()
        if is_empty:
            async with open_item() as item:
                yield item
            return
        item_task = (self.ready_items or self._cold_items).popleft()
        try:
            yield item_task.value
        finally:
            await item_task.aclose()

    def drain(self) -> None:
        """Release all pooled items."""
        while self._release_one_item():
            pass

    def _release_one_item(self) -> bool:
        """Release an item, preferably a cold one. Return False if the pool is empty."""
        if len(self) == 0:
            return False
        (self._cold_items or self.ready_items).pop().release()
        self.request_refill()
        return True

    async def run_refill_loop(
        self, item_nursery: trio.Nursery, monitor_nursery: trio.Nursery
    ) -> None:
        """Refill the pool until cancelled.

        Items run in `item_nursery`, because acquired items outlive the pool. The pool grows only
        within the file descriptor budget, and shrinks when a launch exceeds that budget.
        """
        descriptors.usage.pool_reclaimers.append(self._release_one_item)
        try:
            await self._refill_forever(item_nursery, monitor_nursery)
        finally:
            descriptors.usage.pool_reclaimers.remove(self._release_one_item)

    async def _refill_forever(
        self, item_nursery: trio.Nursery, monitor_nursery: trio.Nursery
    ) -> None:
        while True:
            if len(self.ready_items) >= self.target_size:
                self._refill_requested = trio.Event()
                await self._refill_requested.wait()
                continue
            await self._foreground_activity.yield_to_clients(
                is_urgent=2 * len(self) < self.target_size
            )
            is_within_budget = descriptors.usage.vm_count < descriptors.get_max_vms()
            try:
                if (
                    len(self) < self.target_size
                    and is_within_budget
                    and not self._foreground_activity.find_resource_shortage()
                ):
                    item_task = await ResourceTask.enter_context(item_nursery, self._open_item())
                    (self._cold_items if self._warm_up_item else self.ready_items).append(item_task)
                    monitor_nursery.start_soon(self._remove_on_exit, item_task)
                elif self._warm_up_item and self._cold_items:
                    item_task = self._cold_items.popleft()
                    with ExitStack() as failure_cleanup:
                        failure_cleanup.callback(item_task.release)
                        await self._warm_up_item(item_task.value)
                        failure_cleanup.pop_all()
                    self.ready_items.append(item_task)
                else:
                    await trio.sleep(CONTENTION_TIMEOUT_SECONDS)
            except Exception as error:  # A launch would fail too, and report the error.
                log.warning("could not fill a pool: %s", error)
                await trio.sleep(_RETRY_DELAY_SECONDS)

    async def _remove_on_exit(self, item_task: ResourceTask[T]) -> None:
        await item_task.value.wait_for_exit()
        for items in self.ready_items, self._cold_items:
            if item_task in items:
                log.warning("a pooled VMM exited unexpectedly")
                items.remove(item_task)
                self.request_refill()
                item_task.release()
