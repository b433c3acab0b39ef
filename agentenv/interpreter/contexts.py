"""Code contexts. Each is one Jupyter kernel, whose executions run serially and share state."""

import queue
import re
import shlex
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

ExecutionEvent = dict[str, Any]

KERNEL_ARGS_BY_LANGUAGE = {
    # With Pygments 3, colored tracebacks contain escaped color codes that cannot be stripped.
    "python": (
        "ipykernel_launcher --ext=interpreter.formatters --HistoryManager.enabled=False "
        "--InteractiveShell.colors=nocolor"
    ),
    "bash": "bash_kernel",
}
_RESULT_KEYS_BY_MIME_TYPE = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
_START_TIMEOUT_SECONDS = 600
_KEEPALIVE_INTERVAL_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.2
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")


class _BuiltInKernelSpecManager(KernelSpecManager):  # type: ignore[misc]
    def get_kernel_spec(self, kernel_name: str) -> Any:
        kernel_args = KERNEL_ARGS_BY_LANGUAGE[kernel_name.removesuffix("3")].split()
        return KernelSpec(argv=[sys.executable, "-m", *kernel_args, "-f", "{connection_file}"])


def _build_error_event(name: str, value: str, traceback: str = "") -> ExecutionEvent:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _translate_kernel_message(message_type: str, content: dict[str, Any]) -> ExecutionEvent | None:
    """Convert a Jupyter IOPub message to an E2B event, or return None if it has no equivalent."""
    if message_type == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if message_type == "error":
        traceback = _ANSI_COLOR_PATTERN.sub("", "\n".join(content["traceback"]))
        return _build_error_event(content["ename"], content["evalue"], traceback)
    if message_type == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if message_type in ("execute_result", "display_data"):
        known_formats = {
            _RESULT_KEYS_BY_MIME_TYPE[mime_type]: value
            for mime_type, value in content["data"].items()
            if mime_type in _RESULT_KEYS_BY_MIME_TYPE
        }
        extra_formats = {
            mime_type: value
            for mime_type, value in content["data"].items()
            if mime_type not in _RESULT_KEYS_BY_MIME_TYPE
        }
        return {
            "type": "result",
            "is_main_result": message_type == "execute_result",
            **known_formats,
            "extra": extra_formats,
        }
    return None


class KernelContext:
    """A Jupyter kernel for `language`, started in `cwd`. A lock serializes its executions."""

    def __init__(self, language: str, cwd: str) -> None:
        self.metadata = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self._execution_lock = threading.Lock()
        self._is_closed = False
        self._start_kernel()

    def _start_kernel(self) -> None:
        self._environment: Mapping[str, str] = {}
        self._kernel_manager = KernelManager(
            kernel_name=self.metadata["language"], kernel_spec_manager=_BuiltInKernelSpecManager()
        )
        self._kernel_manager.start_kernel(cwd=self.metadata["cwd"])
        self._kernel_client = self._kernel_manager.blocking_client()
        # Disable ZeroMQ's high-water mark, above which output would be dropped.
        self._kernel_client.iopub_channel.socket.rcvhwm = 0
        self._kernel_client.start_channels(stdin=False, hb=False)
        self._kernel_client.wait_for_ready(_START_TIMEOUT_SECONDS)

    def _stop_kernel(self) -> None:
        self._kernel_client.stop_channels()
        self._kernel_manager.shutdown_kernel(now=True)

    def restart_kernel(self) -> None:
        """Kill the kernel and start a new one. An execution in progress gets an error event."""
        self._kernel_manager.signal_kernel(signal.SIGKILL)
        with self._execution_lock:
            self._stop_kernel()
            self._start_kernel()

    def close(self) -> None:
        """Kill the kernel permanently. An execution in progress gets an error event."""
        self._is_closed = True
        self._kernel_manager.signal_kernel(signal.SIGKILL)
        with self._execution_lock:
            self._stop_kernel()

    def _update_environment(self, environment: Mapping[str, str]) -> None:
        """Apply only the differences from the last call, to preserve changes made by user code."""
        removed_names = [name for name in self._environment if name not in environment]
        changed_variables = {
            name: value
            for name, value in environment.items()
            if self._environment.get(name) != value
        }
        if self.metadata["language"] == "python":
            environ_expression = "__import__('os').environ"
            statements = [f"{environ_expression}.pop({name!r}, None)" for name in removed_names]
            if changed_variables:
                statements.append(f"{environ_expression}.update({changed_variables!r})")
        else:
            statements = [f"unset {shlex.quote(name)}" for name in removed_names]
            statements += [
                f"export {shlex.quote(f'{name}={value}')}"
                for name, value in changed_variables.items()
            ]
        if statements:
            self._kernel_client.execute("\n".join(statements), silent=True, stop_on_error=False)
        self._environment = environment

    def execute_code(
        self, code: str, environment: Mapping[str, str], is_client_connected: Callable[[], bool]
    ) -> Iterator[ExecutionEvent]:
        """Execute `code` with the variables in `environment`, and yield its events.

        The caller must exhaust the iterator, which holds the execution lock. The code is
        interrupted when `is_client_connected` returns False.
        """
        while not self._execution_lock.acquire(timeout=_KEEPALIVE_INTERVAL_SECONDS):
            yield {"type": "keepalive"}
        try:
            if self._is_closed:
                yield _build_error_event("ContextRemoved", "the context has been removed")
            elif is_client_connected():
                if not self._kernel_manager.is_alive():
                    self._stop_kernel()
                    self._start_kernel()
                self._update_environment(environment)
                request_id = self._kernel_client.execute(
                    code, allow_stdin=False, stop_on_error=False
                )
                yield from self._stream_events(request_id, is_client_connected)
        finally:
            self._execution_lock.release()

    def _stream_events(
        self, request_id: str, is_client_connected: Callable[[], bool]
    ) -> Iterator[ExecutionEvent]:
        last_event_at = time.monotonic()
        has_started = False
        is_interrupted = False
        while True:
            if has_started and not is_interrupted and not is_client_connected():
                is_interrupted = True
                self._kernel_manager.interrupt_kernel()
            if time.monotonic() - last_event_at > _KEEPALIVE_INTERVAL_SECONDS:
                last_event_at = time.monotonic()
                yield {"type": "keepalive"}
            try:
                message = self._kernel_client.get_iopub_msg(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                if self._kernel_manager.is_alive():
                    continue
                yield _build_error_event(
                    "DeadKernelError", "the kernel process exited, and its variables are lost"
                )
                return
            if message["parent_header"].get("msg_id") == request_id:
                has_started = True
                if message["content"].get("execution_state") == "idle":
                    break
                if event := _translate_kernel_message(message["msg_type"], message["content"]):
                    last_event_at = time.monotonic()
                    yield event
        # Discard the shell replies, which only repeat what the IOPub messages reported.
        while self._kernel_client.shell_channel.msg_ready():
            self._kernel_client.get_shell_msg()
