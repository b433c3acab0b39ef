"""The standard streams of a new process: pipes or a pseudoterminal."""

import fcntl
import os
import struct
from contextlib import ExitStack
from typing import Any

from agentenv.guest import protocol
from agentenv.guest.users import UserAccount

_TIOCSWINSZ = 0x5414
_TTY_GID = 5


def set_terminal_size(terminal_fd: int, columns: int, rows: int) -> None:
    """Set the window size of the pseudoterminal `terminal_fd`."""
    fcntl.ioctl(terminal_fd, _TIOCSWINSZ, struct.pack("HH4x", rows, columns))


class ProcessStdio:
    """Opens the pipes or the pseudoterminal that `request` specifies.

    `parent_cleanup` closes the parent's descriptors, and `child_cleanup` closes the child's.
    """

    def __init__(
        self,
        request: protocol.StartProcess,
        user: UserAccount,
        parent_cleanup: ExitStack,
        child_cleanup: ExitStack,
    ) -> None:
        self._user = user
        self._parent_cleanup = parent_cleanup
        self._child_cleanup = child_cleanup
        self.stdin_fd: int | None = None
        """The parent's end of the child's stdin, or None if that is /dev/null."""
        self.frame_kinds_by_fd: dict[int, int]
        """The frame kind that carries the data of each output descriptor of the parent."""
        stdin_action: tuple[Any, ...]
        if request.terminal_size:
            master_fd, slave_fd = os.openpty()
            self._register_fd_pair(parent_fd=master_fd, child_fd=slave_fd)
            os.fchown(slave_fd, user.uid, _TTY_GID)
            columns, rows = request.terminal_size
            set_terminal_size(master_fd, columns, rows)
            self.stdin_fd = os.dup(master_fd)
            parent_cleanup.callback(os.close, self.stdin_fd)
            self.frame_kinds_by_fd = {master_fd: protocol.FRAME_TERMINAL}
            # A terminal that a session leader opens becomes its controlling terminal.
            stdin_action = os.POSIX_SPAWN_OPEN, 0, os.ttyname(slave_fd), os.O_RDWR, 0
            child_stdout_fd = child_stderr_fd = slave_fd
        else:
            stdin_action = os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0
            if request.open_stdin:
                child_stdin_fd, self.stdin_fd = os.pipe()
                self._register_fd_pair(parent_fd=self.stdin_fd, child_fd=child_stdin_fd)
                stdin_action = os.POSIX_SPAWN_DUP2, child_stdin_fd, 0
            stdout_fd, child_stdout_fd = os.pipe()
            self._register_fd_pair(parent_fd=stdout_fd, child_fd=child_stdout_fd)
            stderr_fd, child_stderr_fd = os.pipe()
            self._register_fd_pair(parent_fd=stderr_fd, child_fd=child_stderr_fd)
            self.frame_kinds_by_fd = {
                stdout_fd: protocol.FRAME_DATA,
                stderr_fd: protocol.FRAME_STDERR,
            }
        self.child_stderr_fd = child_stderr_fd
        self.file_actions: list[tuple[Any, ...]] = [
            stdin_action,
            (os.POSIX_SPAWN_DUP2, child_stdout_fd, 1),
            (os.POSIX_SPAWN_DUP2, child_stderr_fd, 2),
        ]
        """The `posix_spawn` file actions that install the child's three standard streams."""

    def _register_fd_pair(self, *, parent_fd: int, child_fd: int) -> None:
        self._parent_cleanup.callback(os.close, parent_fd)
        self._child_cleanup.callback(os.close, child_fd)
        os.set_blocking(parent_fd, False)
        # The child must own its end to reopen it through a path such as /dev/stdout.
        os.fchown(child_fd, self._user.uid, self._user.gid)
