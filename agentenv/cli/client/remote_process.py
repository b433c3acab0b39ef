"""Starting, attaching to and terminating processes in a sandbox, through envd's process service."""

import base64
import json
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from agentenv import connect_framing
from agentenv.cli.client.envd import EnvdClient
from agentenv.cli.client.http_client import ApiResponseError
from agentenv.cli.ui.console import print_message
from agentenv.errors import AgentEnvError
from agentenv.mappings import drop_none_values

_PROCESS_SERVICE = "process.Process"
_PING_INTERVAL_SECONDS = 30
_READ_TIMEOUT_SECONDS = 180
_SIGTERM_GRACE_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.05
# These are in the order of Linux's signal numbers, which may differ from the client's platform.
_SIGNAL_DESCRIPTIONS = (
    "hangup, interrupt, quit, illegal instruction, trace/breakpoint trap, aborted, bus error, "
    "floating point exception, killed, user defined signal 1, segmentation fault, "
    "user defined signal 2, broken pipe, alarm clock, terminated, stack fault, child exited, "
    "continued, stopped (signal), stopped, stopped (tty input), stopped (tty output), "
    "urgent i/o condition, cpu time limit exceeded, file size limit exceeded, "
    "virtual timer expired, profiling timer expired, window changed, i/o possible, "
    "power failure, bad system call"
).split(", ")
_EXIT_CODE_BY_STATUS = {
    f"signal: {description}": 128 + signal_number
    for signal_number, description in enumerate(_SIGNAL_DESCRIPTIONS, start=1)
}


class RemoteCommand(NamedTuple):
    """A program to run in a sandbox. `user` and `workdir` default to those of the template."""

    argv: Sequence[str]
    user: str | None = None
    workdir: str | None = None
    environment: Mapping[str, str] = {}
    timeout_seconds: int | None = None
    tag: str | None = None
    """A label by which `RemoteProcess.find_pids_by_tag` finds the process later."""


class InputClosedError(AgentEnvError):
    """The process has exited or closed its input. Its output stream reports the cause."""


def _build_pty_config(terminal_size: tuple[int, int]) -> object:
    columns, rows = terminal_size
    return {"size": {"cols": columns, "rows": rows}}


class RemoteProcess:
    """A connection to a process in a sandbox.

    One thread reads its output, and other threads may write its input.
    """

    def __init__(
        self, envd: EnvdClient, method: str, request: object, headers: Mapping[str, str]
    ) -> None:
        self.exit_code = 255
        """The exit code in the shell's convention. It is valid once `iterate_output` has ended."""
        self._envd = envd
        self._thread_error: BaseException | None = None
        self._connection = envd.client.open_connection(_READ_TIMEOUT_SECONDS)
        self._socket = self._connection.sock
        self._response = envd.client.send_request(
            self._connection,
            "POST",
            f"/{_PROCESS_SERVICE}/{method}",
            body=connect_framing.encode_frame(json.dumps(request).encode()),
            headers={
                **headers,
                "Content-Type": connect_framing.STREAM_CONTENT_TYPE,
                "Keepalive-Ping-Interval": str(_PING_INTERVAL_SECONDS),
            },
        )
        self.pid: int = self._read_event()["start"]["pid"]

    @classmethod
    def start(
        cls,
        envd: EnvdClient,
        command: RemoteCommand,
        *,
        stdin: bool,
        terminal_size: tuple[int, int] | None = None,
    ) -> RemoteProcess:
        """Start `command`, with an open input if `stdin` is true.

        With a `terminal_size` of (columns, rows), the process runs in a pseudo-terminal.
        """
        program, *arguments = command.argv
        process_config = drop_none_values(
            {"cmd": program, "args": arguments, "envs": command.environment, "cwd": command.workdir}
        )
        request = drop_none_values(
            {
                "process": process_config,
                "stdin": stdin,
                "pty": terminal_size and _build_pty_config(terminal_size),
                "tag": command.tag,
            }
        )
        headers = envd.build_headers(command.user)
        if command.timeout_seconds:
            headers["Connect-Timeout-Ms"] = str(1000 * command.timeout_seconds)
        return cls(envd, "Start", request, headers)

    @classmethod
    def attach(cls, envd: EnvdClient, pid: int) -> RemoteProcess:
        """Connect to the process `pid`. If some output was dropped, warn and read the remainder."""
        request = {"process": {"pid": pid}}
        try:
            return cls(envd, "Connect", request, envd.build_headers())
        except ApiResponseError as error:
            if error.status != "data_loss":
                raise
            print_message(f"agentenv: {str(error).partition(';')[0]}")
        return cls(envd, "Connect", request, envd.build_headers())

    @staticmethod
    def find_pids_by_tag(envd: EnvdClient, tag: str) -> list[int]:
        """Return the IDs of the running processes that were started with `tag`."""
        return [process["pid"] for process in _list_processes(envd) if process.get("tag") == tag]

    def _read_exactly(self, size: int) -> bytes:
        try:
            with self._envd.client.translate_network_errors():
                data = self._response.read(size)
                if len(data) < size:
                    raise ConnectionError("the connection was closed")
        except AgentEnvError as error:
            raise self._thread_error or error from None
        return data

    def _read_event(self) -> Any:
        header = self._read_exactly(connect_framing.FRAME_HEADER.size)
        flags, length = connect_framing.FRAME_HEADER.unpack(header)
        message = json.loads(self._read_exactly(length))
        if flags:  # The end-of-stream frame arrived before the process's `end` event.
            error = message.get(
                "error", {"code": "unknown", "message": "the stream ended before the process did"}
            )
            raise ApiResponseError(error["code"], error["message"])
        return message["event"]

    def iterate_output(self) -> Iterator[tuple[str, bytes]]:
        """Yield ("stdout", "stderr" or "pty", data) until the process exits; set `exit_code`."""
        while "end" not in (event := self._read_event()):
            if self._thread_error:
                raise self._thread_error
            for stream_name, base64_data in event.get("data", {}).items():
                yield stream_name, base64.b64decode(base64_data)
        end_event = event["end"]
        self.exit_code = _EXIT_CODE_BY_STATUS.get(end_event["status"], end_event["exitCode"] & 255)

    def _call_rpc(self, method: str, **fields: object) -> None:
        self._envd.call_rpc(
            f"{_PROCESS_SERVICE}/{method}", user=None, process={"pid": self.pid}, **fields
        )

    def _call_input_rpc(self, method: str, **fields: object) -> None:
        try:
            self._call_rpc(method, **fields)
        except ApiResponseError as error:
            if error.status in (404, 500, 502):
                raise InputClosedError(str(error)) from None
            raise

    def write(self, data: bytes, stream_name: str = "stdin") -> None:
        """Send `data` to "stdin" or "pty". Raise `InputClosedError` if the input is closed."""
        self._call_input_rpc("SendInput", input={stream_name: base64.b64encode(data).decode()})

    def close_stdin(self) -> None:
        """Send end-of-file to the process."""
        self._call_input_rpc("CloseStdin")

    def resize_terminal(self, terminal_size: tuple[int, int]) -> None:
        """Set the size of the process's pseudo-terminal to (columns, rows)."""
        self._call_input_rpc("Update", pty=_build_pty_config(terminal_size))

    def start_io_thread(self, target: Callable[[], None]) -> None:
        """Run `target` in a daemon thread.

        `iterate_output` raises any exception from `target`, except `InputClosedError`.
        """

        def run_target() -> None:
            try:
                target()
            except InputClosedError:
                pass
            except Exception as error:
                self._thread_error = error
                # Wake the reader. Bypass `SSLSocket.shutdown`, which discards the TLS state that
                # the reader is using.
                with suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

        threading.Thread(target=run_target, daemon=True).start()

    def close(self) -> None:
        """Close the connection. The process continues to run."""
        self._connection.close()

    def terminate(self) -> None:
        """Send SIGTERM, and SIGKILL if the process is still running after the grace period."""
        with _ignore_repeated_sigint(), suppress(AgentEnvError):
            self.close()  # Unread output on an open stream would block the process.
            self._call_rpc("SendSignal", signal="SIGNAL_SIGTERM")
            deadline = time.monotonic() + _SIGTERM_GRACE_SECONDS
            while any(process["pid"] == self.pid for process in _list_processes(self._envd)):
                if time.monotonic() > deadline:
                    self._call_rpc("SendSignal", signal="SIGNAL_SIGKILL")
                    return
                time.sleep(_POLL_INTERVAL_SECONDS)


def _list_processes(envd: EnvdClient) -> Any:
    return envd.call_rpc(f"{_PROCESS_SERVICE}/List")["processes"]


@contextmanager
def _ignore_repeated_sigint() -> Iterator[None]:
    """Ignore SIGINT for two grace periods, because the single binary receives each Ctrl-C twice."""
    ignore_until = time.monotonic() + 2 * _SIGTERM_GRACE_SECONDS

    def handle_sigint(*_: object) -> None:
        if time.monotonic() > ignore_until:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def open_remote_process(
    envd: EnvdClient,
    command: RemoteCommand,
    *,
    stdin: bool,
    terminal_size: tuple[int, int] | None = None,
) -> Iterator[RemoteProcess]:
    """Start `command`, and terminate it if the block raises an exception or is interrupted."""
    process = RemoteProcess.start(envd, command, stdin=stdin, terminal_size=terminal_size)
    with closing(process):
        try:
            yield process
        except BaseException:
            process.terminate()
            raise
