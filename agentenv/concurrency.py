"""Structured concurrency helpers on top of Trio: task groups, worker threads and locks."""

import logging
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any, Self
from weakref import WeakValueDictionary

import trio

from agentenv.errors import AgentEnvError

log = logging.getLogger(__name__)

POST_RESPONSE_DELAY_SECONDS = 0.002
"""How long follow-up work waits, so that it does not delay the response to its request."""
_RESTART_DELAY_SECONDS = 1
_EXPECTED_ERRORS = (
    AgentEnvError,
    OSError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    trio.TooSlowError,
)
# A disk server occupies its thread for its VM's lifetime, so a finite limit would cause starvation.
_UNBOUNDED_THREAD_LIMITER = trio.CapacityLimiter(math.inf)


def log_failure(description: str, error: BaseException) -> None:
    """Log an `error` that no caller receives, with a traceback only if its type is unexpected."""
    if isinstance(error, _EXPECTED_ERRORS):
        log.warning("%s: %s", description, str(error) or repr(error))
    else:
        log.error("%s", description, exc_info=error)


@contextmanager
def log_and_suppress(description: str) -> Iterator[None]:
    """Log and suppress any `Exception`, which would otherwise cancel the task's whole nursery."""
    try:
        yield
    except Exception as error:
        log_failure(description, error)


async def restart_on_failure[*Args](
    function: Callable[[*Args], Awaitable[object]], *args: *Args
) -> None:
    """Run `function` until it returns. Log each `Exception`, and restart it after a delay."""
    while True:
        with log_and_suppress(f"background task {function.__qualname__} failed and will restart"):
            await function(*args)
            return
        await trio.sleep(_RESTART_DELAY_SECONDS)


async def run_in_thread[*Args, T](function: Callable[[*Args], T], *args: *Args) -> T:
    """Run the blocking `function` in a worker thread, and return its result.

    Once `function` has started, cancellation waits for it to return.
    """
    return await trio.to_thread.run_sync(function, *args, limiter=_UNBOUNDED_THREAD_LIMITER)


async def run_in_new_thread(function: Callable[[], None]) -> None:
    """Run the blocking `function` in a thread that is not reused. This cannot be cancelled."""
    future = Future[None]()
    finished = trio.Event()
    trio_token = trio.lowlevel.current_trio_token()

    def run_function() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)
        trio_token.run_sync_soon(finished.set)

    threading.Thread(target=run_function, daemon=True).start()
    with trio.CancelScope(shield=True):
        await finished.wait()
    future.result()


@contextmanager
def run_in_parallel_thread(function: Callable[[], None]) -> Iterator[None]:
    """Run `function` in another thread during the `with` block.

    On exit, this blocks the calling thread until `function` ends, and raises its exception, if any.
    """
    outcomes = SimpleQueue[Any]()
    trio.lowlevel.start_thread_soon(function, outcomes.put)
    try:
        yield
    finally:
        outcomes.get().unwrap()


def map_in_threads[A, T](function: Callable[[A], T], items: Sequence[A]) -> list[T]:
    """Apply `function` to `items` in this thread and one other, and return the results in order.

    This call blocks, and is faster than `map` only if `function` releases the GIL.
    """
    results_by_index = dict[int, T]()
    pending_items = enumerate(items)

    def process_pending_items() -> None:
        for index, item in pending_items:
            results_by_index[index] = function(item)

    with run_in_parallel_thread(process_pending_items) if len(items) > 1 else nullcontext():
        process_pending_items()
    return [results_by_index[index] for index in range(len(items))]


def _flatten_group(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for child in error.exceptions for leaf in _flatten_group(child)]
    return [error]


def _select_failure(group: BaseException) -> BaseException:
    """Return the exception to raise for `group`, and log the others.

    Notes on the returned exception would not suffice: a caller may catch and discard it.
    """
    # KeyboardInterrupt and SystemExit take precedence. Otherwise the order is preserved.
    primary_error, *other_errors = sorted(
        _flatten_group(group), key=lambda error: isinstance(error, Exception)
    )
    for error in other_errors:
        if error is not primary_error:
            log_failure(f"a task also failed, concurrently with {primary_error!r}", error)
    return primary_error


@asynccontextmanager
async def _open_unwrapping_nursery(*, cancel_on_exit: bool) -> AsyncIterator[trio.Nursery]:
    failures: BaseException | None
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            finally:
                if cancel_on_exit:
                    nursery.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        failures = group.split(trio.Cancelled)[1]
        if failures is None:
            raise
    # Raising outside the `except` block keeps the group out of the exception's `__context__`.
    try:
        raise _select_failure(failures)
    finally:
        del failures  # This avoids a reference cycle between the traceback and this frame.


def open_task_group() -> AbstractAsyncContextManager[trio.Nursery]:
    """Open a nursery that raises its first exception unwrapped, so callers can catch it by type.

    Every other exception of the group is logged.
    """
    return _open_unwrapping_nursery(cancel_on_exit=False)


def open_background_group() -> AbstractAsyncContextManager[trio.Nursery]:
    """Open a nursery as `open_task_group` does, but cancel its tasks when the block exits."""
    return _open_unwrapping_nursery(cancel_on_exit=True)


def run_concurrently(
    functions: Iterable[Callable[[], Awaitable[object]]],
) -> AbstractAsyncContextManager[None]:
    """Run `functions` concurrently with the `async with` block, and wait for them on exit.

    Exceptions propagate as from `open_task_group`. If `functions` is empty, no nursery is opened.
    """
    function_list = list(functions)

    @asynccontextmanager
    async def run_functions() -> AsyncIterator[None]:
        async with open_task_group() as nursery:
            for function in function_list:
                nursery.start_soon(function)
            yield

    return run_functions() if function_list else nullcontext()


@asynccontextmanager
async def start_future[T](function: Callable[[], Awaitable[T]]) -> AsyncIterator[Future[T]]:
    """Run `function` during the block, and yield a future that is done once the block has exited.

    An exception in `function` does not interrupt the block. It is logged if the block raises too.
    """
    future = Future[T]()

    async def run_function() -> None:
        try:
            future.set_result(await function())
        except Exception as error:
            future.set_exception(error)

    try:
        async with open_task_group() as nursery:
            nursery.start_soon(run_function)
            yield future
    except BaseException as block_error:
        if future.done() and (error := future.exception()) and error is not block_error:
            log_failure(f"a task also failed, concurrently with {block_error!r}", error)
        raise


class ActivityCounter:
    """Counts activities in progress, and lets tasks wait until there are none."""

    def __init__(self) -> None:
        self._active_count = 0
        self._last_ended_at = -math.inf
        self._idle_waiters = trio.lowlevel.ParkingLot()

    @contextmanager
    def track_activity(self) -> Iterator[None]:
        """Count the `with` block as one activity."""
        self._active_count += 1
        try:
            yield
        finally:
            self._active_count -= 1
            self._last_ended_at = trio.current_time()
            if not self._active_count:
                self._idle_waiters.unpark_all()

    async def wait_until_idle(self, idle_seconds: float = 0) -> None:
        """Wait until no activity has been in progress for `idle_seconds`."""
        while self._active_count or trio.current_time() < self._last_ended_at + idle_seconds:
            if self._active_count:
                await self._idle_waiters.park()
            else:
                await trio.sleep_until(self._last_ended_at + idle_seconds)

    async def wait_for_next_idle(self, idle_seconds: float) -> None:
        """Wait until the count next drops to zero, and then for `idle_seconds` without activity."""
        await self._idle_waiters.park()
        await self.wait_until_idle(idle_seconds)


class KeyedLock:
    """Provides one lock for each string key. A lock that no task holds or awaits is freed."""

    def __init__(self) -> None:
        self._locks_by_key = WeakValueDictionary[str, trio.Lock]()

    def get_lock(self, key: str) -> trio.Lock:
        """Return the lock for `key`, and create it if necessary."""
        return self._locks_by_key.setdefault(key, trio.Lock())

    def is_locked(self, key: str) -> bool:
        """Return whether a task holds the lock for `key`."""
        lock = self._locks_by_key.get(key)
        return lock is not None and lock.locked()


class ResourceTask[T]:
    """Holds a context manager open in a dedicated task, so that ownership can be transferred."""

    value: T
    """The value that entering the context manager returned."""

    def __init__(self) -> None:
        self._released = trio.Event()
        self._exited = trio.Event()
        self._cancel_scope = trio.CancelScope()

    @classmethod
    async def enter_context(
        cls, nursery: trio.Nursery, context_manager: AbstractAsyncContextManager[T]
    ) -> Self:
        """Enter `context_manager` in a new task of `nursery`.

        Until the context is entered, exceptions propagate to the caller, and cancelling the caller
        cancels the task. Later exceptions are logged.
        """
        resource_task = cls()
        await nursery.start(resource_task._run_context, context_manager)
        return resource_task

    async def _run_context(
        self, context_manager: AbstractAsyncContextManager[T], task_status: trio.TaskStatus[None]
    ) -> None:
        is_entered = False
        try:
            with self._cancel_scope:
                async with context_manager as self.value:
                    is_entered = True
                    task_status.started()
                    await self._released.wait()
        except Exception:
            if not is_entered:
                raise
            # The nursery's owner cannot handle this error. Users of `value` find it closed.
            log.exception("a resource failed while it was held or released")
        finally:
            self._exited.set()

    def release(self) -> None:
        """Make the task exit the context normally, which is cheaper than cancelling it.

        The exit is shielded from cancellation. This method does not wait for it.
        """
        self._cancel_scope.shield = True
        self._released.set()

    async def aclose(self) -> None:
        """Release the resource, and wait for its context to exit, even if cancelled."""
        self.release()
        with trio.CancelScope(shield=True):
            await self._exited.wait()
