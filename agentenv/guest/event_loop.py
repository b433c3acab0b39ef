"""The guest's event loop. It is minimal because every instruction is slow on an emulated CPU."""

import heapq
import itertools
import select
import time
import traceback
from collections.abc import Callable

Callback = Callable[[], None]


class EventLoop:
    """A single-threaded epoll loop with descriptor callbacks and timers."""

    def __init__(self) -> None:
        self.is_suspended = False
        """Whether callbacks must not run. Setting it in a descriptor callback ends `run_once`."""
        self._epoll = select.epoll()
        self._callbacks_by_fd: dict[int, Callback] = {}
        self._deadline_heap: list[tuple[float, int]] = []
        self._callbacks_by_timer_id: dict[int, Callback] = {}
        self._timer_ids = itertools.count(1)

    def watch_fd(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        """Call `callback` when `fd` has `events`. If `fd` is watched, replace only the callback."""
        if fd not in self._callbacks_by_fd:
            self._epoll.register(fd, events)
        self._callbacks_by_fd[fd] = callback

    def unwatch_fd(self, fd: int) -> None:
        """Stop watching `fd`, if it is watched."""
        if self._callbacks_by_fd.pop(fd, None):
            self._epoll.unregister(fd)

    def call_later(self, delay_seconds: float, callback: Callback) -> int:
        """Call `callback` after `delay_seconds`. Return a nonzero ID for `cancel_timer`."""
        timer_id = next(self._timer_ids)
        self._callbacks_by_timer_id[timer_id] = callback
        heapq.heappush(self._deadline_heap, (time.monotonic() + delay_seconds, timer_id))
        return timer_id

    def cancel_timer(self, timer_id: int) -> None:
        """Cancel the timer `timer_id`, if it is pending."""
        self._callbacks_by_timer_id.pop(timer_id, None)

    def run_once(self) -> None:
        """Wait for events, and run the callbacks of ready descriptors and expired timers."""
        deadlines = self._deadline_heap
        while deadlines and deadlines[0][1] not in self._callbacks_by_timer_id:
            heapq.heappop(deadlines)
        timeout_seconds = min(max(deadlines[0][0] - time.monotonic(), 0), 3600) if deadlines else -1
        for fd, _ in self._epoll.poll(timeout_seconds):
            run_callback(self._callbacks_by_fd.get(fd))
            if self.is_suspended:
                return
        now = time.monotonic()  # Read once, so a timer set below runs in the next iteration.
        while deadlines and deadlines[0][0] <= now:
            run_callback(self._callbacks_by_timer_id.pop(heapq.heappop(deadlines)[1], None))


def run_callback(callback: Callback | None) -> None:
    """Call `callback` unless it is None. Print an exception instead of propagating it."""
    try:
        if callback:
            callback()
    except Exception:  # If PID 1 exits, the kernel panics.
        traceback.print_exc()
