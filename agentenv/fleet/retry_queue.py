"""Background tasks that are retried with exponential backoff until they succeed."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from attrs import Factory, define

from agentenv import telemetry
from agentenv.errors import AgentEnvError

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 15

RetryTask = Callable[[], Awaitable[None]]


@define
class _TaskAttempt:
    finished: trio.Event = Factory(trio.Event)
    skip_delay: trio.Event = Factory(trio.Event)
    error: Exception | None = None


class RetryQueue:
    """Runs idempotent tasks until they succeed. Tasks with the same name run one at a time."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._pending_by_name: dict[str, tuple[RetryTask, _TaskAttempt]] = {}
        self._running_names: set[str] = set()

    def submit(self, task_name: str, task: RetryTask, delay_seconds: float = 0) -> None:
        """Run `task` after `delay_seconds`. It replaces a pending task with the same name.

        `task_name` appears in the log after "failed to", so it must be a verb phrase.
        """
        _, attempt = self._pending_by_name.get(task_name) or (task, _TaskAttempt())
        self._pending_by_name[task_name] = task, attempt
        if task_name not in self._running_names:
            self._running_names.add(task_name)
            # The nursery is closed if the node is stopping. The next start resubmits the task.
            with suppress(RuntimeError):
                self._nursery.start_soon(self._run_with_retries, task_name, delay_seconds)

    async def submit_and_wait(self, task_name: str, task: RetryTask) -> None:
        """Submit `task` without delay, wait for one attempt, and raise that attempt's error."""
        self.submit(task_name, task)
        _, attempt = self._pending_by_name[task_name]
        attempt.skip_delay.set()
        await attempt.finished.wait()
        if attempt.error:
            raise attempt.error

    async def _run_with_retries(self, task_name: str, initial_delay_seconds: float) -> None:
        telemetry.clear_request_context()
        logged_error_type: type[Exception] | None = None
        delay_seconds = initial_delay_seconds
        while task_name in self._pending_by_name:
            _, attempt = self._pending_by_name[task_name]
            with trio.move_on_after(delay_seconds):
                await attempt.skip_delay.wait()
            task, attempt = self._pending_by_name.pop(task_name)
            try:
                await task()
                delay_seconds = initial_delay_seconds
            except Exception as error:
                if type(error) is not logged_error_type:
                    logged_error_type = type(error)
                    is_bug = not isinstance(error, AgentEnvError | OSError)
                    log.warning("failed to %s, will retry: %s", task_name, error, exc_info=is_bug)
                attempt.error = error
                delay_seconds = min(
                    max(2 * delay_seconds, _MIN_RETRY_DELAY_SECONDS), _MAX_RETRY_DELAY_SECONDS
                )
                self._pending_by_name.setdefault(task_name, (task, _TaskAttempt()))
            attempt.finished.set()
        self._running_names.remove(task_name)
