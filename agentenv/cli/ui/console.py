"""Messages and progress indicators on stderr."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich import progress as rich_progress
lazy from rich.console import Console
lazy from rich.text import Text

_MAX_STATUS_LENGTH = 60
_PROGRESS_DELAY_SECONDS = 0.5
_REFRESH_INTERVAL_SECONDS = 0.1


@contextmanager
def track_step(title: str) -> Iterator[Callable[[str], None]]:
    """Report a long step and its duration. Yield a callback that takes each line of its output.

    A terminal shows a spinner with the latest line. Otherwise only stage headings are printed.
    """
    start_time = time.monotonic()
    if sys.stderr.isatty():
        with Console(stderr=True).status(Text(title)) as status:
            yield lambda line: status.update(
                Text.assemble(title, "  ", (strip_unprintable(line)[:_MAX_STATUS_LENGTH], "dim"))
            )
    else:
        print(f"{title}...", file=sys.stderr)
        yield _print_stage_heading
    print(f"{title}: done in {time.monotonic() - start_time:.0f} s", file=sys.stderr)


def strip_unprintable(text: str) -> str:
    """Remove control characters, so that a guest or a registry cannot send escape sequences."""
    return "".join(char for char in text if char.isprintable() or char in "\n\t")


def print_message(text: str) -> None:
    """Print `text` without control characters to stderr, because stdout may be piped."""
    print(strip_unprintable(text), file=sys.stderr)


@contextmanager
def track_progress(title: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if stderr is a terminal and the block takes over half a second.

    Yield a callback that takes the number of additional bytes completed.
    """
    completed_bytes = 0
    stop_event = threading.Event()

    def add_completed_bytes(byte_count: int) -> None:
        nonlocal completed_bytes
        completed_bytes += byte_count

    def render_until_stopped() -> None:
        if stop_event.wait(_PROGRESS_DELAY_SECONDS):
            return
        byte_columns = [
            rich_progress.DownloadColumn(binary_units=True),
            rich_progress.TransferSpeedColumn(),
        ]
        with rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            *(byte_columns if completed_bytes or total_bytes else []),
            rich_progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as progress_bar:
            task_id = progress_bar.add_task(
                strip_unprintable(title), total=total_bytes, completed=completed_bytes
            )
            while not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
                progress_bar.update(task_id, completed=completed_bytes)

    render_thread = threading.Thread(target=render_until_stopped, daemon=True)
    if sys.stderr.isatty():
        render_thread.start()
    try:
        yield add_completed_bytes
    finally:
        stop_event.set()
        if render_thread.is_alive():
            render_thread.join()


@contextmanager
def track_step_with_log(title: str) -> Iterator[Callable[[str], None]]:
    """Report a step as `track_step` does, but print every line of its output."""
    with track_step(title):
        yield lambda line: print(" ", strip_unprintable(line), file=sys.stderr)


def _print_stage_heading(line: str) -> None:
    """Print `line` if it is one of mmdebstrap's stage headings."""
    if line.startswith("I: ") and line.endswith("..."):
        print(f"  {line.removeprefix('I: ')}", file=sys.stderr)
