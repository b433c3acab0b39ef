"""Relaying of the client's terminal and standard streams to a process in a sandbox."""

import errno
import os
import queue
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from agentenv.cli.client.envd import BUSYBOX_PATH, EnvdClient
from agentenv.cli.client.remote_process import RemoteCommand, RemoteProcess, open_remote_process
from agentenv.errors import InvalidArgumentError

DETACH_KEY_NAME = "Ctrl-]"
_DETACH_BYTE = b"\x1d"
SHELL_TAG = "agentenv-shell"
"""The tag of the processes to which `agentenv connect` can reattach."""
LOGIN_SHELL_ARGV = (
    BUSYBOX_PATH,
    "sh",
    "-c",
    'for shell in /bin/bash /bin/sh; do [ -x $shell ] && exec $shell -l; done; exec "$0" sh -l',
    BUSYBOX_PATH,
)

_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2
_STDIN_CHUNK_BYTES = 1 << 20
_DEFAULT_COLUMN_COUNT = 80
_DEFAULT_ROW_COUNT = 24
_RESIZE_EVENT = b""
_MAX_BATCH_EVENT_COUNT = 256
_DETACH_FLUSH_TIMEOUT_SECONDS = 1
# Most images have terminfo entries for only these terminal types.
_SUPPORTED_TERM_VALUES = (
    "xterm",
    "xterm-256color",
    "screen",
    "screen-256color",
    "linux",
    "vt100",
    "dumb",
)
# This resets the modes that a full-screen program may have set: the alternate screen, the scrolling
# region, colors, the character set, application keys, cursor visibility, mouse and focus reporting,
# and bracketed paste.
_TERMINAL_RESET_SEQUENCE = (
    b"\x1b7\x1b[?1047l\x1b[r\x1b8\x1b[m\x1b(B\x1b>\x1b[?1l\x1b[?7h\x1b[?25h"
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l"
)


class DetachedError(Exception):
    """The user pressed the detach key or the terminal closed. The process is still running."""


def has_terminal() -> bool:
    """Return whether both stdin and stdout are terminals."""
    return os.isatty(_STDIN_FD) and os.isatty(_STDOUT_FD)


def require_terminal(hint: str) -> None:
    """Raise `InvalidArgumentError` with `hint` unless stdin and stdout are terminals."""
    if not has_terminal():
        raise InvalidArgumentError(f"stdin and stdout must be a terminal; {hint}")


def _read_stdin() -> bytes:
    select.select([_STDIN_FD], [], [])  # Another program may have made stdin non-blocking.
    try:
        return os.read(_STDIN_FD, _STDIN_CHUNK_BYTES)
    except OSError as error:
        if error.errno in (errno.EBADF, errno.EIO):  # These occur under nohup and after a hangup.
            return b""
        raise


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _get_terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(_STDOUT_FD) if os.isatty(_STDOUT_FD) else (0, 0)
    return columns or _DEFAULT_COLUMN_COUNT, rows or _DEFAULT_ROW_COUNT


def _add_terminal_environment(command: RemoteCommand) -> RemoteCommand:
    term = os.environ.get("TERM")
    defaults = {
        "TERM": term if term in _SUPPORTED_TERM_VALUES else "xterm-256color",
        "LANG": "C.UTF-8",
    }
    return command._replace(environment={**defaults, **command.environment})


def install_exit_signal_handlers() -> None:
    """Make SIGTERM, SIGHUP and SIGQUIT raise `SystemExit`.

    Cleanup code then restores the terminal and terminates processes in the guest.
    """
    for signal_number in signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
        if signal.getsignal(signal_number) is signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))


@contextmanager
def use_unbuffered_terminal(*, raw: bool) -> Iterator[None]:
    """Disable line buffering and echo in the block. With `raw`, Ctrl-C is read as input."""
    saved_attributes = termios.tcgetattr(_STDIN_FD)
    try:
        (tty.setraw if raw else tty.setcbreak)(_STDIN_FD, termios.TCSADRAIN)
        yield
    finally:
        with suppress(OSError, termios.error):  # The terminal may have hung up.
            _write_all(_STDOUT_FD, _TERMINAL_RESET_SEQUENCE)
            # TCSAFLUSH discards the terminal's responses to queries from the guest, which the
            # user's shell would otherwise read as input.
            termios.tcsetattr(_STDIN_FD, termios.TCSAFLUSH, saved_attributes)


def _relay_output(process: RemoteProcess) -> int:
    """Copy the output of `process` to stdout and stderr, and return its exit code."""
    for stream_name, data in process.iterate_output():
        _write_all(_STDERR_FD if stream_name == "stderr" else _STDOUT_FD, data)
    return process.exit_code


def run_with_pipes(envd: EnvdClient, command: RemoteCommand, *, forward_stdin: bool) -> int:
    """Run `command` with separate stdout and stderr streams, and return its exit code."""

    def copy_stdin() -> None:
        while data := _read_stdin():
            process.write(data)
        process.close_stdin()

    has_stdin = forward_stdin and bool(sys.stdin)
    with open_remote_process(envd, command, stdin=has_stdin) as process:
        if has_stdin:
            process.start_io_thread(copy_stdin)
        return _relay_output(process)


def run_with_noninteractive_pty(envd: EnvdClient, command: RemoteCommand) -> int:
    """Run `command` in a pseudo-terminal that receives no input, and return its exit code."""
    with open_remote_process(
        envd, _add_terminal_environment(command), stdin=True, terminal_size=_get_terminal_size()
    ) as process:
        return _relay_output(process)


def run_with_pty(envd: EnvdClient, command: RemoteCommand) -> int:
    """Run `command` interactively in a pseudo-terminal, and return its exit code.

    Raise `DetachedError` if the user detaches.
    """
    process = RemoteProcess.start(
        envd, _add_terminal_environment(command), stdin=True, terminal_size=_get_terminal_size()
    )
    try:
        return _relay_terminal_io(process)
    except BaseException as error:
        # A tagged process keeps running, because `agentenv connect` can reattach to it.
        if not (command.tag or isinstance(error, DetachedError)):
            process.terminate()
        raise


def start_in_background(
    envd: EnvdClient, command: RemoteCommand, *, stdin: bool, use_pty: bool
) -> None:
    """Start `command` and disconnect from it. With `stdin`, its input stays open."""
    if use_pty:
        process = RemoteProcess.start(
            envd, _add_terminal_environment(command), stdin=True, terminal_size=_get_terminal_size()
        )
    else:
        process = RemoteProcess.start(envd, command, stdin=stdin)
    process.close()


def reattach_process(envd: EnvdClient, pid: int) -> int:
    """Attach the terminal to the process `pid`, and return its exit code.

    Raise `DetachedError` if the user detaches.
    """
    process = RemoteProcess.attach(envd, pid)
    columns, rows = _get_terminal_size()
    # A size change makes most programs redraw. `_relay_terminal_io` then sets the correct size.
    process.resize_terminal((columns + 1, rows))
    return _relay_terminal_io(process)


def _relay_terminal_io(process: RemoteProcess) -> int:
    # Separate threads read and send the input, so that the detach key works even if the guest
    # accepts no input. Each event is either input bytes or `_RESIZE_EVENT`.
    events: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_input() -> None:
        while data := _read_stdin():
            events.put(data)
            if _DETACH_BYTE in data:
                time.sleep(
                    _DETACH_FLUSH_TIMEOUT_SECONDS
                )  # Let `send_events` send the preceding input.
                break
        raise DetachedError

    def send_events() -> None:
        while True:
            batch = [events.get()]
            while not events.empty() and len(batch) < _MAX_BATCH_EVENT_COUNT:
                batch.append(events.get())
            if _RESIZE_EVENT in batch:
                process.resize_terminal(_get_terminal_size())
            data, detach_byte, _ = b"".join(batch).partition(_DETACH_BYTE)
            if data:
                process.write(data, stream_name="pty")
            if detach_byte:
                raise DetachedError

    signal.signal(signal.SIGWINCH, lambda *_: events.put(_RESIZE_EVENT))
    events.put(_RESIZE_EVENT)
    with closing(process), use_unbuffered_terminal(raw=True):
        process.start_io_thread(read_input)
        process.start_io_thread(send_events)
        return _relay_output(process)
