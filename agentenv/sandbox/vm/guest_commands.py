"""Commands that the node itself runs in a guest."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from agentenv.concurrency import open_background_group
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestChannel, GuestError, decode_reply

_MAX_OUTPUT_BYTES = 8 << 20
_MAX_ERROR_OUTPUT_LENGTH = 2000

ProcessCallback = Callable[[int], Awaitable[None]]
"""A callback that receives the command's PID, and runs concurrently until the command exits."""


def build_start_request(
    *argv: str,
    user: str = "root",
    cwd: str = "/",
    environment: Mapping[str, str] = {},
    timeout_ms: int | None = None,
    open_stdin: bool = False,
) -> protocol.StartProcess:
    """Return the request that starts `argv` in a guest."""
    return protocol.StartProcess(
        cmd=argv[0],
        args=list(argv[1:]),
        envs=dict(environment),
        cwd=cwd,
        user=user,
        tag=None,
        open_stdin=open_stdin,
        timeout_ms=timeout_ms,
    )


async def execute_command(
    channel: GuestChannel,
    request: protocol.StartProcess,
    on_output: Callable[[bytes], None],
    on_started: ProcessCallback | None = None,
) -> int:
    """Run `request`, pass its stdout and stderr to `on_output`, and return its exit code."""
    with channel.open_call(request) as call:
        pid = (await call.receive_reply(protocol.ProcessStarted)).pid
        async with open_background_group() as nursery:
            if on_started:
                nursery.start_soon(on_started, pid)
            while (frame := await call.receive_frame()).kind != protocol.FRAME_RESULT:
                on_output(frame.payload)
    return decode_reply(frame, protocol.ProcessExited).exit_code


async def get_command_output(
    channel: GuestChannel, request: protocol.StartProcess, on_started: ProcessCallback | None = None
) -> str:
    """Run `request`, and return the last `_MAX_OUTPUT_BYTES` of its stdout and stderr.

    Raises:
        GuestError: The command could not start, or its exit code is not 0.
    """
    output = bytearray()

    def append_output(data: bytes) -> None:
        output.extend(data)
        del output[:-_MAX_OUTPUT_BYTES]

    exit_code = await execute_command(channel, request, append_output, on_started)
    output_text = output.decode(errors="replace")
    if exit_code:
        output_tail = output_text[-_MAX_ERROR_OUTPUT_LENGTH:].strip()
        raise GuestError(
            "internal", f"a command in the guest failed with status {exit_code}: {output_tail}"
        )
    return output_text


async def run_shell_script(
    channel: GuestChannel,
    script: str,
    user: str = "user",
    *,
    timeout_ms: int | None = None,
    on_started: ProcessCallback | None = None,
) -> str:
    """Run `script` in a login shell, as the SDK does, and return its stripped output.

    The first command that fails ends the script, and causes `GuestError`.
    """
    request = build_start_request(
        "/bin/bash", "-l", "-e", "-c", script, user=user, cwd="", timeout_ms=timeout_ms
    )
    return (await get_command_output(channel, request, on_started)).strip()


async def warm_up_shell(
    channel: GuestChannel, user: str, on_started: ProcessCallback | None = None
) -> None:
    """Run a command as the SDK would, if the image has a shell, so that the next one is faster."""
    with suppress(GuestError):
        await run_shell_script(channel, "echo", user, timeout_ms=10_000, on_started=on_started)
