"""Executes build steps and start commands in a running guest."""

import posixpath
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

import trio
from attrs import evolve, frozen
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from agentenv.concurrency import open_background_group
from agentenv.errors import InvalidArgumentError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestError
from agentenv.sandbox.vm.guest_commands import (
    build_start_request,
    execute_command,
    get_command_output,
)
from agentenv.sandbox.vm.machine import Vm
from agentenv.storage.formats.manifest import TemplateDefaults
from agentenv.templates import copy_step, scripts
from agentenv.templates.build_spec import BuildStep

LogCallback = Callable[[str], None]
"""A function that receives one message for a build's log."""
EnvironmentPairs = tuple[tuple[str, str], ...]

RUN_TIMEOUT_SECONDS = 3600
READY_TIMEOUT_SECONDS = 600
_DEFAULT_READY_DELAY_SECONDS = 20
"""The time to wait after a start command, if there is no ready command."""
_EXPANSION_TIMEOUT_MS = 60_000
_MAX_LINE_BYTES = 4096
_ERROR_LINE_COUNT = 5
_USER_NAME_OR_ID_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}|0|[1-9][0-9]{0,8}")
_SHELL_SPECIAL_PATTERN = re.compile(r'\\\$|(?P<unescaped>["`\\]|\$(?![A-Za-z_{]))')
"""An escaped `$`, or a character to escape within double quotes so that only variables expand."""


def discard_log_message(_message: str) -> None:
    """Do nothing. This is the `LogCallback` for work that has no log."""


class _OutputLineLogger:
    """Splits a command's output into lines, logs them, and retains the last few."""

    def __init__(self, log: LogCallback) -> None:
        self.recent_lines: deque[str] = deque(maxlen=_ERROR_LINE_COUNT)
        self._log = log
        self._partial_line = b""

    def feed_output(self, data: bytes) -> None:
        """Log each line that `data` completes. Lines are truncated to `_MAX_LINE_BYTES`."""
        *lines, self._partial_line = re.split(rb"[\r\n]", self._partial_line + data)
        if len(self._partial_line) > _MAX_LINE_BYTES:
            lines.append(self._partial_line)
            self._partial_line = b""
        for line in filter(None, lines):
            self.recent_lines.append(line[:_MAX_LINE_BYTES].decode(errors="replace"))
            self._log(self.recent_lines[-1])


@frozen
class BuildShell:
    """A VM with the user, working directory and variables that the previous steps have set."""

    vm: Vm
    defaults: TemplateDefaults
    build_arguments: EnvironmentPairs
    """The variables from ARG steps, which sandboxes do not inherit."""
    log: LogCallback

    @property
    def _environment(self) -> dict[str, str]:
        return dict(self.build_arguments + self.defaults.environment)

    async def _run_command(
        self, command: str, *, user: str = "", timeout_seconds: int | None
    ) -> None:
        """Run `command` in a login shell, and raise `InvalidArgumentError` if it fails."""
        request = build_start_request(
            "/bin/bash",
            "-l",
            "-c",
            command,
            user=user or self.defaults.user,
            cwd=self.defaults.workdir,
            environment=self._environment,
            timeout_ms=timeout_seconds and 1000 * timeout_seconds,
        )
        line_logger = _OutputLineLogger(self.log)
        try:
            exit_code = await execute_command(
                self.vm.channel,
                protocol.StartBuildStep(*request) if timeout_seconds else request,
                line_logger.feed_output,
            )
        except GuestError as error:
            reason = f"command failed: {error.code}: {error}"
        else:
            line_logger.feed_output(b"\n")
            if not exit_code:
                return
            # A negative `exit_code` is a signal number, which a shell reports as 128 + signal.
            exit_status = exit_code if exit_code > 0 else 128 - exit_code
            reason = "\n".join([f"exit status {exit_status}", *line_logger.recent_lines])
        raise InvalidArgumentError(f"failed to run command '{command}': {reason}")

    async def _expand_variables(self, text: str) -> str:
        """Expand the variables in `text` in a root login shell, without command substitution."""
        if "$" not in text:
            return text
        escaped_text = _SHELL_SPECIAL_PATTERN.sub(
            lambda match: f"\\{match[0]}" if match["unescaped"] else match[0], text
        )
        # The NUL delimiters separate the result from any output of the shell's profile.
        script = f'printf "\\0%s\\0" "{escaped_text}"'
        request = build_start_request(
            scripts.BASH_PATH,
            "-lc",
            script,
            environment=self._environment,
            timeout_ms=_EXPANSION_TIMEOUT_MS,
        )
        output = await get_command_output(self.vm.channel, request)
        return output.partition("\0")[2].partition("\0")[0]

    async def apply_step(self, step: BuildStep, upload_path: Path | None) -> BuildShell:
        """Execute `step`, and return the shell for the next step.

        `upload_path` is the archive for a COPY step, or None if it has not been uploaded.
        """
        match step.type:
            case "RUN":
                await self._apply_run(*step.args)
                return self
            case "COPY":
                await self._apply_copy(upload_path, *step.args)
                return self
            case "WORKDIR":
                return await self._apply_workdir(*step.args)
            case "USER":
                return await self._apply_user(*step.args)
            case "ARG":
                variables = await self._expand_variable_pairs(step.args)
                return evolve(self, build_arguments=self.build_arguments + variables)
            case _:  # ENV is the only other type that `BuildStep` accepts.
                variables = await self._expand_variable_pairs(step.args)
                environment = tuple(dict(self.defaults.environment + variables).items())
                return evolve(self, defaults=evolve(self.defaults, environment=environment))

    async def _apply_run(self, command: str, user: str = "") -> None:
        await self._run_command(command, user=user, timeout_seconds=RUN_TIMEOUT_SECONDS)
        # As in Docker, no background process outlives its step.
        await scripts.run_busybox_script(self.vm.channel, "kill -9 -1 2> /dev/null || :")

    async def _apply_copy(
        self,
        upload_path: Path | None,
        source_pattern: str,
        target: str,
        owner: str = "",
        mode: str = "",
    ) -> None:
        if upload_path is None:
            raise InvalidArgumentError(
                f"the files for {source_pattern!r:.200} have not been uploaded"
            )
        home_directory = (
            await copy_step.resolve_account(self.vm, self.defaults.user)
        ).home_directory
        target = re.sub("^~(?=/|$)", lambda _: home_directory, await self._expand_variables(target))
        target_path = posixpath.join(self.defaults.workdir or home_directory, target)
        # A numeric owner without a group is also the group ID.
        owner = re.sub(r"^\d+$", r"\g<0>:\g<0>", await self._expand_variables(owner))
        await copy_step.copy_upload(
            self.vm, upload_path, source_pattern, target_path, owner or self.defaults.user, mode
        )

    async def _apply_workdir(self, path: str) -> BuildShell:
        path = posixpath.join(self.defaults.workdir or "/", await self._expand_variables(path))
        await copy_step.make_directory(self.vm, path, self.defaults.user)
        return evolve(self, defaults=evolve(self.defaults, workdir=posixpath.normpath(path)))

    async def _apply_user(self, user: str) -> BuildShell:
        user = await self._expand_variables(user)
        name_or_id = user.partition(":")[0]
        if _USER_NAME_OR_ID_PATTERN.fullmatch(name_or_id):
            await scripts.run_busybox_script(self.vm.channel, scripts.ADD_USER_SCRIPT, name_or_id)
        await copy_step.resolve_account(self.vm, user)  # This raises if `user` is invalid.
        return evolve(self, defaults=evolve(self.defaults, user=user))

    async def _expand_variable_pairs(self, names_and_values: tuple[str, ...]) -> EnvironmentPairs:
        pairs = batched(names_and_values, 2, strict=True)
        return tuple([(name, await self._expand_variables(value)) for name, value in pairs])

    async def run_start_command(self) -> None:
        """Run the start command, and return once the ready command succeeds.

        The start command continues to run in the guest. Raises `InvalidArgumentError` if it fails
        first, or if the ready command does not succeed within `READY_TIMEOUT_SECONDS`.
        """
        start_command = self.defaults.start_command
        ready_command = self.defaults.ready_command
        async with open_background_group() as nursery:
            if start_command:
                self.log(f"Starting: {start_command}")
                nursery.start_soon(partial(self._run_command, start_command, timeout_seconds=None))
            if ready_command:
                self.log(f"Waiting for: {ready_command}")
                await self._wait_until_ready(ready_command)
            elif start_command:
                await trio.sleep(_DEFAULT_READY_DELAY_SECONDS)

    async def _wait_until_ready(self, ready_command: str) -> None:
        unlogged_shell = evolve(self, log=discard_log_message)
        last_reason = "the ready command is still running"

        def log_changed_reason(retry_state: RetryCallState) -> None:
            nonlocal last_reason
            assert retry_state.outcome
            reason = str(retry_state.outcome.exception())
            if reason != last_reason:
                last_reason = reason
                self.log(f"Not ready: {reason}")

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(InvalidArgumentError),
            wait=wait_exponential(multiplier=0.2, max=2),
            before_sleep=log_changed_reason,
        )
        with trio.move_on_after(READY_TIMEOUT_SECONDS):
            await retrying(
                unlogged_shell._run_command, ready_command, timeout_seconds=READY_TIMEOUT_SECONDS
            )
            return
        raise InvalidArgumentError(
            f"the template was not ready within {READY_TIMEOUT_SECONDS} s: {last_reason}"
        )
