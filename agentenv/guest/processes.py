"""Process management: spawning, stdin, output, timeouts and exit status.

All of this state is in the guest, so snapshots include it.
"""

import errno
import json
import os
import select
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall, convert_to_failure
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.output_log import (
    OUTPUT_CHUNK_BYTES,
    OutputQuotas,
    ProcessOutput,
    split_incomplete_character,
)
from agentenv.guest.output_readers import OutputBroadcaster
from agentenv.guest.stdio import ProcessStdio, set_terminal_size
from agentenv.guest.users import find_user
from agentenv.guest.workload_cgroup import WorkloadCgroup, signal_session

FINISHED_PROCESS_RETENTION_SECONDS = 600
"""The time for which the output and exit code of a finished process are retained."""
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_DRAIN_BYTES = 1 << 20
_PARTIAL_CHARACTER_TIMEOUT_SECONDS = 0.01
"""The time for which an incomplete UTF-8 sequence is buffered before it is sent as it is."""


def _read_output(fd: int, size: int = 1 << 16) -> bytes:
    try:
        return os.read(fd, size)
    except OSError as error:
        if error.errno != errno.EIO:  # A pseudoterminal reports end of file as EIO.
            raise
        return b""


class ManagedProcess:
    """A process that the node started, with its standard streams, timeout and outcome.

    `on_finished` is called with the instance when `outcome` has been set.
    """

    def __init__(
        self,
        loop: EventLoop,
        cgroup: WorkloadCgroup,
        quotas: OutputQuotas,
        pid: int,
        request: protocol.StartProcess,
        stdio: ProcessStdio,
        on_finished: Callable[["ManagedProcess"], None],
    ) -> None:
        self.pid = pid
        self.request: protocol.StartProcess | None = request
        """The request that started the process, or None once the process has finished."""
        self.tag = request.tag
        self.has_terminal = bool(request.terminal_size)
        self.outcome: protocol.ProcessExited | protocol.CallFailed | None = None
        """The reply that ends the process's streams, or None until it has finished."""
        self._on_finished = on_finished
        self._loop = loop
        self._stdin_fd = stdio.stdin_fd
        self._stdin_queue: deque[tuple[IncomingCall, bytearray, bool]] = deque()
        self._frame_kinds_by_fd = stdio.frame_kinds_by_fd
        is_build_step = isinstance(request, protocol.StartBuildStep)
        # A build step's disk becomes a template layer, so its output must not be written there.
        self.output = ProcessOutput(
            quotas, [*stdio.frame_kinds_by_fd.values()], can_use_disk=not is_build_step
        )
        self.broadcaster = OutputBroadcaster(loop, cgroup, self.output, self._update_backpressure)
        self._exit_code: int | None = None
        self._waits_for_output_eof = not (request.terminal_size or is_build_step)
        self._has_timed_out = False
        self._timeout_timer_id = 0
        self._partial_characters_by_fd: dict[int, tuple[bytes, int]] = {}
        """The buffered incomplete UTF-8 sequence of each descriptor, and its flush timer's ID."""

    def set_timeout(self, timeout_ms: int, start_call: IncomingCall) -> None:
        """Kill the process after `timeout_ms`. If it has exited by then, only fail `start_call`."""
        self._timeout_timer_id = self._loop.call_later(
            timeout_ms / 1000, partial(self._handle_timeout, start_call)
        )

    def _update_backpressure(self) -> None:
        is_stalled = self._frame_kinds_by_fd and self.broadcaster.is_stalled
        for fd in self._frame_kinds_by_fd:
            if is_stalled:
                self._loop.unwatch_fd(fd)
            else:
                self._loop.watch_fd(fd, partial(self._handle_readable, fd))
                if fd in self._partial_characters_by_fd:
                    self._buffer_partial_character(fd, self._pop_partial_character(fd))

    def _handle_readable(self, fd: int) -> None:
        with suppress(BlockingIOError):
            if data := _read_output(fd):
                self._publish_output(fd, data)
                if self.broadcaster.is_stalled:
                    self._update_backpressure()
            else:
                self._close_output(fd)
                self._finish_if_complete()

    def _publish_output(self, fd: int, data: bytes) -> None:
        if self._partial_characters_by_fd:
            data = self._pop_partial_character(fd) + data
        if data[-1] >= 0x80 and not self.has_terminal:
            data, partial_character = split_incomplete_character(data)
            if partial_character:
                self._buffer_partial_character(fd, partial_character)
        if data:
            self.broadcaster.publish_output(self._frame_kinds_by_fd[fd], data)

    def _buffer_partial_character(self, fd: int, data: bytes) -> None:
        def flush_unless_stalled() -> None:
            # The timer expires if the output is binary, or the writer paused inside a character.
            if not self.broadcaster.is_stalled:  # After a stall, `_update_backpressure` resets it.
                self._flush_partial_character(fd)

        timer_id = self._loop.call_later(_PARTIAL_CHARACTER_TIMEOUT_SECONDS, flush_unless_stalled)
        self._partial_characters_by_fd[fd] = data, timer_id

    def _pop_partial_character(self, fd: int) -> bytes:
        data, timer_id = self._partial_characters_by_fd.pop(fd, (b"", 0))
        self._loop.cancel_timer(timer_id)
        return data

    def _flush_partial_character(self, fd: int) -> None:
        if data := self._pop_partial_character(fd):
            self.broadcaster.publish_output(self._frame_kinds_by_fd[fd], data)

    def _close_output(self, fd: int) -> None:
        if self._partial_characters_by_fd:
            self._flush_partial_character(fd)
        self._loop.unwatch_fd(fd)
        del self._frame_kinds_by_fd[fd]
        os.close(fd)

    def write_stdin(self, call: IncomingCall, data: bytearray, *, close_stdin: bool) -> None:
        """Queue `data` for stdin, and finish `call` when all of it has been written."""
        self._stdin_queue.append((call, data, close_stdin))
        self._flush_stdin_queue()

    def _flush_stdin_queue(self) -> None:
        while self._stdin_queue:
            call, data, close_stdin = self._stdin_queue[0]
            try:
                while data:
                    if self._stdin_fd is None:
                        raise CallError("internal", f"stdin of process {self.pid} is not open")
                    del data[: os.write(self._stdin_fd, data)]
                if close_stdin:
                    self._close_stdin()
                call.finish(protocol.Done())
            except BlockingIOError:
                assert self._stdin_fd is not None
                self._loop.watch_fd(self._stdin_fd, self._flush_stdin_queue, select.EPOLLOUT)
                return
            except (OSError, CallError) as error:
                call.finish(convert_to_failure(error))
            self._stdin_queue.popleft()
        if self._stdin_fd is not None:
            self._loop.unwatch_fd(self._stdin_fd)

    def _close_stdin(self) -> None:
        if self._stdin_fd is not None:
            self._loop.unwatch_fd(self._stdin_fd)
            os.close(self._stdin_fd)
            self._stdin_fd = None

    def resize_terminal(self, columns: int, rows: int) -> None:
        """Set the terminal's window size. Raise `CallError` if the process has no terminal."""
        if not self.has_terminal or self._stdin_fd is None:
            raise CallError("internal", f"process {self.pid} has no terminal")
        set_terminal_size(self._stdin_fd, columns, rows)

    def send_signal(self, signal_number: int) -> None:
        """Signal the process's session. The process then finishes as soon as it has exited."""
        self._waits_for_output_eof = False
        signal_session(self.pid, signal_number)
        self._finish_if_complete()

    def _handle_timeout(self, start_call: IncomingCall) -> None:
        if self._exit_code is None:
            self._has_timed_out = True
            self.send_signal(signal.SIGKILL)
        else:  # Its children keep running, and their output is still read and retained.
            message = (
                f"the command exited with code {self._exit_code}, but its output was still open at "
                "the timeout; its background processes keep running"
            )
            self.broadcaster.finish_call(
                start_call, protocol.CallFailed("deadline_exceeded", message)
            )

    def handle_exit(self, exit_code: int) -> None:
        """Record `exit_code` after the process has been reaped."""
        if self._exit_code is None:
            self._exit_code = exit_code
            self._finish_if_complete()

    def _finish_if_complete(self) -> None:
        """Set `outcome` and end the streams if the process has exited and its output is closed.

        A build step, a signaled process or a process with a terminal only needs to have exited.
        """
        if self._exit_code is None or (self._frame_kinds_by_fd and self._waits_for_output_eof):
            return
        for fd in list(self._frame_kinds_by_fd):
            with suppress(BlockingIOError):
                for _ in range(_MAX_DRAIN_BYTES // 4096):  # A descendant may still be writing.
                    if not (data := _read_output(fd, 4096)):
                        break
                    self._publish_output(fd, data)
            self._close_output(fd)
        self._close_stdin()
        self._flush_stdin_queue()
        self._loop.cancel_timer(self._timeout_timer_id)
        self.request = None
        self.outcome = protocol.ProcessExited(self._exit_code)
        if self._has_timed_out:
            self.outcome = protocol.CallFailed("deadline_exceeded", "the command timed out")
        self.broadcaster.finish_all_calls(self.outcome)
        self._on_finished(self)


class ProcessManager:
    """Handles process requests, and reaps all children of PID 1."""

    def __init__(self, loop: EventLoop, cgroup: WorkloadCgroup) -> None:
        self.environment_json = b"{}"
        """The sandbox's environment variables, as a JSON object."""
        self._loop = loop
        self._cgroup = cgroup
        self._quotas = OutputQuotas()
        self._processes_by_pid: dict[int, ManagedProcess] = {}
        self._wakeup_read_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        loop.watch_fd(self._wakeup_read_fd, self._reap_children)

    def _reap_children(self) -> None:
        os.read(self._wakeup_read_fd, 4096)
        with suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if process := self._processes_by_pid.get(pid):
                    process.handle_exit(os.waitstatus_to_exitcode(wait_status))

    def start_process(self, call: IncomingCall, request: protocol.StartProcess) -> None:
        """Spawn the process that `request` describes, and stream its output on `call`."""
        user = find_user(request.user)
        default_environment = {
            "PATH": _DEFAULT_PATH,
            "HOME": user.home_directory,
            "USER": user.name,
            "LOGNAME": user.name,
        }
        environment = default_environment | json.loads(self.environment_json) | request.envs
        with ExitStack() as child_cleanup, ExitStack() as parent_cleanup:
            stdio = ProcessStdio(request, user, parent_cleanup, child_cleanup)
            argv = [request.cmd, *request.args]
            cwd = user.resolve_path(request.cwd)
            if not (request.cwd or os.path.isdir(cwd)):  # A user like `nobody` has no home.
                cwd = "/"
            pid = self._cgroup.spawn_process(argv, environment, user, cwd, stdio)
            parent_cleanup.pop_all()
        process = ManagedProcess(
            self._loop, self._cgroup, self._quotas, pid, request, stdio, self._schedule_removal
        )
        self._processes_by_pid[pid] = process
        if request.timeout_ms:
            process.set_timeout(request.timeout_ms, call)
        process.broadcaster.attach_call(call, pid)

    def _schedule_removal(self, process: ManagedProcess) -> None:
        def remove_process() -> None:
            if len(process.broadcaster) > 0:  # A call is still reading the output.
                self._schedule_removal(process)
                return
            process.output.discard()
            if self._processes_by_pid.get(process.pid) is process:
                del self._processes_by_pid[process.pid]

        self._loop.call_later(FINISHED_PROCESS_RETENTION_SECONDS, remove_process)

    def _find_process(
        self, selector: int | str, *, include_finished: bool = False
    ) -> ManagedProcess:
        """Return the process with the PID `selector`, or the newest one with the tag `selector`."""
        if isinstance(selector, int):
            process = self._processes_by_pid.get(selector)
        else:
            candidates = reversed(self._processes_by_pid.values())
            process = next(
                (candidate for candidate in candidates if candidate.tag == selector), None
            )
        if process is None or (process.outcome and not include_finished):
            selector_type = "pid" if isinstance(selector, int) else "tag"
            raise CallError("not_found", f"process with {selector_type} {selector} not found")
        return process

    def attach_process(self, call: IncomingCall, request: protocol.AttachProcess) -> None:
        """Stream the output of a running or finished process on `call`."""
        process = self._find_process(request.selector, include_finished=True)
        process.broadcaster.attach_call(call, process.pid)

    def read_output(self, call: IncomingCall, request: protocol.ReadOutput) -> Iterator[None]:
        """Send an `OutputRange` event, and then the requested range of one retained stream."""
        process = self._find_process(request.pid, include_finished=True)
        logs_by_name = {
            protocol.STREAM_NAMES_BY_KIND[frame_kind]: log
            for frame_kind, log in process.output.logs_by_kind.items()
        }
        if request.stream not in logs_by_name:
            stream_names = " and ".join(logs_by_name)
            message = f"process {request.pid} has no {request.stream}, only {stream_names}"
            raise CallError("invalid_argument", message)
        log = logs_by_name[request.stream]
        outcome = process.outcome
        exit_code = outcome.exit_code if isinstance(outcome, protocol.ProcessExited) else None
        call.send_event(
            protocol.OutputRange(
                log.start_offset, log.end_offset, is_final=outcome is not None, exit_code=exit_code
            )
        )
        offset = request.offset
        end_offset = min(offset + request.max_bytes, log.end_offset)
        while offset < end_offset:
            if offset < log.start_offset:
                raise CallError(
                    "data_loss", f"the output before offset {log.start_offset} was dropped"
                )
            data = log.read(offset, min(end_offset - offset, OUTPUT_CHUNK_BYTES))
            call.send_data(protocol.FRAME_DATA, data)
            offset += len(data)
            yield
        call.finish(protocol.Done())

    def signal_process(self, call: IncomingCall, request: protocol.SignalProcess) -> None:
        """Send `request.signal_number` to the session of a running process."""
        self._find_process(request.selector).send_signal(request.signal_number)
        call.finish(protocol.Done())

    def write_stdin(self, call: IncomingCall, request: protocol.WriteStdin) -> None:
        """Buffer the data of `call`, and write it to the process's stdin when the data ends."""
        process = self._find_process(request.selector)
        if process.has_terminal and request.close_stdin:
            raise CallError("unknown", "cannot close the stdin of a terminal; send Ctrl-D instead")
        if process.has_terminal != request.to_terminal:
            description = "a terminal" if process.has_terminal else "no terminal"
            raise CallError("internal", f"process {process.pid} has {description}")
        data = bytearray()
        call.on_data = data.extend
        call.on_end = partial(process.write_stdin, call, data, close_stdin=request.close_stdin)

    def resize_terminal(self, call: IncomingCall, request: protocol.ResizeTerminal) -> None:
        """Set the terminal window size of a running process."""
        self._find_process(request.selector).resize_terminal(request.columns, request.rows)
        call.finish(protocol.Done())

    def list_processes(self, call: IncomingCall, _: protocol.ListProcesses) -> None:
        """Send a `ProcessInfo` event for each process that has not finished."""
        for pid, process in self._processes_by_pid.items():
            if request := process.request:
                call.send_event(
                    protocol.ProcessInfo(
                        pid, request.cmd, request.args, request.envs, request.cwd, request.tag
                    )
                )
        call.finish(protocol.Done())
