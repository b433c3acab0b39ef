"""A client for the QEMU Machine Protocol (QMP). QEMU is untrusted, so reply sizes are limited."""

import itertools
import json
import socket
from collections.abc import Mapping
from typing import Any

import trio

from agentenv.errors import VmmError

_COMMAND_TIMEOUT_SECONDS = 60
_MAX_LINE_BYTES = 1 << 16


def _encode_command(request_id: int, command: str, arguments: Mapping[str, object]) -> bytes:
    """Encode a command compactly, because QEMU runs one iteration of its main loop per byte."""
    request: dict[str, object] = {"execute": command, "id": request_id}
    if arguments:
        request["arguments"] = arguments
    return json.dumps(request, separators=(",", ":")).encode()


class QmpClient:
    """Executes QMP commands over `stream`. Only one task may use it at a time."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._buffer = b""
        self._request_ids = itertools.count()

    async def execute_command(self, command: str, **arguments: object) -> Any:
        """Execute `command` with `arguments`, and return its result. See `execute_commands`."""
        return await self.execute_commands((command, arguments))

    async def execute_commands(self, *commands: tuple[str, Mapping[str, object]]) -> Any:
        """Send pairs of command name and arguments in one write, and return the last result.

        QEMU executes the commands in order.

        Raises:
            VmmError: QEMU rejected a command, exited, timed out or sent a malformed reply.
        """
        commands_by_id = {next(self._request_ids): command for command in commands}
        requests = b"".join(
            _encode_command(request_id, name, arguments)
            for request_id, (name, arguments) in commands_by_id.items()
        )
        command_name = commands[0][0]  # The command that an error message names.
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            with trio.move_on_after(_COMMAND_TIMEOUT_SECONDS):
                # The requests are small enough to fit in the socket buffer.
                self._stream.sendall(requests, socket.MSG_DONTWAIT)
                for request_id, (command_name, _) in commands_by_id.items():
                    reply = await self._receive_message()
                    while reply.get("id") != request_id:  # An event, or a canceled command's reply.
                        reply = await self._receive_message()
                    if "return" not in reply:
                        raise VmmError(f"QEMU rejected {command_name}: {reply.get('error')}")
                return reply["return"]
        except BlockingIOError:
            raise VmmError(f"cannot send {command_name}: QEMU's monitor socket is full") from None
        except OSError, EOFError:
            raise VmmError("QEMU has exited") from None
        except ValueError, AttributeError, RecursionError:
            raise VmmError(f"QEMU's reply to {command_name} is malformed") from None
        raise VmmError(
            f"QEMU did not respond to {command_name} within {_COMMAND_TIMEOUT_SECONDS} s"
        )

    async def _receive_message(self) -> Any:
        while b"\n" not in self._buffer:
            if len(self._buffer) > _MAX_LINE_BYTES:
                raise ValueError
            if self._stream.fileno() >= 0:
                await trio.lowlevel.wait_readable(self._stream)
            if not (data := self._stream.recv(_MAX_LINE_BYTES, socket.MSG_DONTWAIT)):
                raise EOFError
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)
