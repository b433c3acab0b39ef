"""Blocking retries of requests to a remote server, with backoff and `Retry-After`."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import trio

from agentenv.errors import ServiceUnavailableError

BACKOFF_SECONDS = 0.1, 0.5, 1.5, 4
_CANCELLATION_POLL_SECONDS = 0.1


class TransientError(ServiceUnavailableError):
    """A request failed and may succeed later.

    `retry_after_seconds` is the delay that a server requested. `allows_backoff` is true if a
    server failed without requesting one. With mirrors, both can apply.
    """

    def __init__(
        self,
        message: str,
        retry_after_seconds: float | None = None,
        allows_backoff: bool = True,
        *,
        waited_seconds: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds
        self.allows_backoff = allows_backoff
        self.waited_seconds = waited_seconds
        """The wait time of a nested `retry_transient_errors`, which is added to the outer total."""


def check_cancelled() -> None:
    """Raise `trio.Cancelled` if the task that started this worker thread is cancelled."""
    with suppress(RuntimeError):  # Not a Trio worker thread.
        trio.from_thread.check_cancelled()


def retry_transient_errors[T](
    send_request: Callable[[], T],
    max_wait_seconds: float,
    backoff_seconds: Iterable[float] = BACKOFF_SECONDS,
) -> T:
    """Call `send_request` until it raises no `TransientError`. The waits are cancellable.

    The last error propagates once `backoff_seconds` is exhausted, or as soon as the delays that
    servers requested would total more than `max_wait_seconds`.
    """
    backoff_delays = iter(backoff_seconds)
    waited_seconds = 0.0
    while True:
        try:
            return send_request()
        except TransientError as error:
            delay_seconds = next(backoff_delays, None) if error.allows_backoff else None
            if delay_seconds is None:
                delay_seconds = error.retry_after_seconds
                if delay_seconds is None:
                    raise
                waited_seconds += error.waited_seconds
                if waited_seconds + delay_seconds > max_wait_seconds:
                    raise TransientError(
                        f"{error}; waiting {math.ceil(delay_seconds)} s more would exceed the "
                        f"limit of {max_wait_seconds} s",
                        delay_seconds,
                        allows_backoff=False,
                        waited_seconds=waited_seconds,
                    ) from None
                waited_seconds += delay_seconds
        deadline = time.monotonic() + delay_seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            check_cancelled()
            time.sleep(min(remaining_seconds, _CANCELLATION_POLL_SECONDS))
