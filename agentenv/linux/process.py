"""Child processes that are started by Trio's own thread.

The parent-death signal is sent when the thread that spawned the child exits. Trio spawns from
worker threads, which exit when idle, so a child of `trio.run_process` cannot use that signal.
"""

import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import trio

from agentenv.linux.libc import pidfd_open, pidfd_send_signal
from agentenv.linux.namespaces import enter_network_namespace
from agentenv.linux.scheduling import use_batch_scheduling


class ChildProcess(subprocess.Popen[bytes]):
    """A `Popen` whose exit can be awaited in Trio."""

    pidfd: int
    """The child's pidfd. It is opened at spawn time, so that reaping cannot fail with EMFILE."""

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        super().__init__(command, **popen_options)
        try:
            self.pidfd = pidfd_open(self.pid)
        except OSError:
            with self:  # Exiting closes the pipes and reaps the child.
                self.kill()
            raise

    async def reap(self) -> int:
        """Wait until the process exits, and return its `returncode`."""
        if self.poll() is None:
            await trio.lowlevel.wait_readable(self.pidfd)
        return self.wait()


@asynccontextmanager
async def spawn_process(
    command: Sequence[str],
    network_namespace_fd: int | None = None,
    /,
    *,
    batch_scheduling: bool = False,
    **popen_options: Any,
) -> AsyncIterator[ChildProcess]:
    """Run `command` in a new session. The process is killed and reaped when the block exits.

    It starts in the network namespace `network_namespace_fd`, if that is given, and under
    SCHED_BATCH if `batch_scheduling` is true.
    """
    popen_options.setdefault("stdin", subprocess.DEVNULL)
    with (
        nullcontext()
        if network_namespace_fd is None
        else enter_network_namespace(network_namespace_fd),
        use_batch_scheduling() if batch_scheduling else nullcontext(),
    ):
        child = ChildProcess(command, start_new_session=True, **popen_options)
    with child:
        try:
            yield child
        finally:
            child.kill()
            with trio.CancelScope(shield=True):
                await child.reap()
            os.close(child.pidfd)


@contextmanager
def open_kill_callback(pid: int) -> Iterator[Callable[[], None]]:
    """Yield a function that kills the process `pid`, and never one that reuses its PID.

    The function does nothing after the block exits.
    """
    pidfds = [pidfd_open(pid)]

    def kill_process() -> None:
        for pidfd in pidfds:
            with suppress(ProcessLookupError):
                pidfd_send_signal(pidfd, signal.SIGKILL)

    try:
        yield kill_process
    finally:
        os.close(pidfds.pop())


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of all running and exited threads of `pid`, excluding its children."""
    clock_id = (~pid << 3) | 2  # The value that clock_getcpuclockid(3) returns.
    return time.clock_gettime(clock_id)
