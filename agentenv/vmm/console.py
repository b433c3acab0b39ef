"""The console output of a VMM and its guest, used to detect and explain an exit or a halt."""

import re
import socket

import trio

_MAX_BUFFER_BYTES = 1 << 14
# A VMM keeps running after its guest has halted, and Firecracker cannot be powered off.
# A panic also halts if it precedes the parsing of `panic=-1`, or if the guest has reset that.
_KERNEL_HALT_PATTERN = re.compile(
    rb"\] (reboot: [^\n]*System halted|---\[ end Kernel panic)[^\n]*\n\Z"
)


class VmConsole:
    """Retains the last `_MAX_BUFFER_BYTES` of the output that arrives on `stream`."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = trio.socket.from_stdlib_socket(stream)
        self._output_buffer = b""
        self.closed = trio.Event()
        """The event that is set when the VMM has exited or the guest kernel has halted."""

    async def collect_output(self) -> None:
        """Read the stream until it ends or the kernel halts, and then set `closed`."""
        try:
            while data := await self._stream.recv(1 << 16):
                self._output_buffer = (self._output_buffer + data)[-_MAX_BUFFER_BYTES:]
                if _KERNEL_HALT_PATTERN.search(self._output_buffer[-2048:]):
                    break
                await trio.sleep(0.02)  # Throttle reads, so heavy output slows only its guest.
        except OSError:
            pass
        finally:
            self.closed.set()

    async def read_tail(self) -> str:
        """Wait up to 0.5 s for the console to close, and return its last 60 lines."""
        with trio.move_on_after(0.5):
            await self.closed.wait()
        return "\n".join(self.text.splitlines()[-60:])

    @property
    def text(self) -> str:
        """The retained output, with unprintable characters replaced by "?"."""
        text = "\n".join(self._output_buffer.decode(errors="replace").splitlines())
        return "".join(char if char.isprintable() or char == "\n" else "?" for char in text).strip()
