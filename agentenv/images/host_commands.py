"""Runs the host programs that build images, such as mmdebstrap and mke2fs."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import trio

from agentenv.errors import HostError
from agentenv.linux import process

ProgressCallback = Callable[[str], None]
"""A function that receives one line of progress output."""

# With private PID and mount namespaces, no process or mount outlives the node, even after SIGKILL.
_ISOLATION_ARGV = "setpriv --pdeathsig KILL unshare --mount --pid --mount-proc --kill-child".split()
_READ_BYTES = 1 << 16
_ERROR_LINE_COUNT = 15


async def run_host_command(
    *command: str | Path, report_progress: ProgressCallback = lambda _: None, **environment: str
) -> None:
    """Run `command` until it exits, and pass each line of its output to `report_progress`.

    `environment` is added to the node's environment. Raises `HostError` with the last lines of
    output if the exit status is not zero.
    """
    output_lines: list[str] = []
    async with process.spawn_process(
        [*_ISOLATION_ARGV, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        umask=0o022,
        env=os.environ | environment,
    ) as child:
        assert child.stdout
        with child.stdout as pipe:
            partial_line = b""
            while True:
                await trio.lowlevel.wait_readable(pipe)
                if not (data := os.read(pipe.fileno(), _READ_BYTES)):
                    break
                *complete_lines, partial_line = (partial_line + data).split(b"\n")
                for line in complete_lines:
                    output_lines.append(line.decode(errors="replace").strip())
                    report_progress(output_lines[-1])
        if await child.reap():
            output_tail = "\n".join(output_lines[-_ERROR_LINE_COUNT:])
            raise HostError(f"{command[0]} failed:\n{output_tail}")
