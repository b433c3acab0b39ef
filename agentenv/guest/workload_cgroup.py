"""The cgroup that contains all user processes: spawning, limits, signals and freezing."""

import errno
import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.event_loop import EventLoop
from agentenv.guest.stdio import ProcessStdio
from agentenv.guest.users import UserAccount

_CGROUP_ROOT = "/sys/fs/cgroup"
_CGROUP_PATH = f"{_CGROUP_ROOT}/workload"
_AGENT_RESERVED_MEMORY_BYTES = 24 << 20
"""The part of the available memory that the cgroup's initial limit leaves for PID 1."""
_SYSTEM_OVERHEAD_BYTES = 96 << 20
"""The approximate amount of a small VM's RAM that is unavailable to workloads."""
_MIN_PAGE_CACHE_BYTES = 8 << 20
_RESERVED_PID_COUNT = 256
_FREEZE_TIMEOUT_SECONDS = 1.0
_MAX_SIGNAL_PASSES = 16


def _write_value(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


def _read_integer(path: str, label: str = "") -> int:
    """Return the integer that follows the first occurrence of `label` in the file `path`."""
    with open(path) as file:
        text = file.read()
    return int(text[text.index(label) + len(label) :].split()[0])


def _read_unevictable_bytes() -> int:
    """Return the cgroup's memory usage, excluding the page cache."""
    cache_bytes = sum(
        _read_integer(f"{_CGROUP_PATH}/memory.stat", label)
        for label in ("\nactive_file", "\ninactive_file")
    )
    return _read_integer(f"{_CGROUP_PATH}/memory.current") - cache_bytes


class WorkloadCgroup:
    """Creates and controls the workload cgroup. Its limits reserve memory and PIDs for PID 1."""

    def __init__(self, loop: EventLoop) -> None:
        self.is_freeze_requested = False
        """True from `freeze` to `thaw`, even if there was no process to freeze."""
        self._loop = loop
        self._is_frozen = False
        _write_value(f"{_CGROUP_ROOT}/cgroup.subtree_control", "+memory +pids")
        os.mkdir(_CGROUP_PATH)
        available_bytes = _read_integer("/proc/meminfo", "MemAvailable:") * 1024
        self._max_memory_bytes = available_bytes - _AGENT_RESERVED_MEMORY_BYTES
        self._memory_limit_bytes = self._max_memory_bytes
        _write_value(f"{_CGROUP_PATH}/memory.max", self._memory_limit_bytes)
        max_thread_count = min(_read_integer("/proc/sys/kernel/threads-max"), 32768)
        _write_value(f"{_CGROUP_PATH}/pids.max", max_thread_count - _RESERVED_PID_COUNT)
        self._workload_procs_fd = os.open(f"{_CGROUP_PATH}/cgroup.procs", os.O_WRONLY)
        self._root_procs_fd = os.open(f"{_CGROUP_ROOT}/cgroup.procs", os.O_WRONLY)
        self._freeze_fd = os.open(f"{_CGROUP_PATH}/cgroup.freeze", os.O_WRONLY)
        self._events_fd = os.open(f"{_CGROUP_PATH}/cgroup.events", os.O_RDONLY)
        self._memory_events_fd = os.open(f"{_CGROUP_PATH}/memory.events", os.O_RDONLY)
        self._watch_memory_events()

    def set_resource_limits(self, call: IncomingCall, request: protocol.SetResourceLimits) -> None:
        """Limit the cgroup's memory, and keep only `request.cpu_count` CPUs online.

        Raises:
            CallError: The workloads already use more memory than the limit (`invalid_argument`).
        """
        limit_bytes = min(
            (request.memory_mb << 20) - _SYSTEM_OVERHEAD_BYTES, self._max_memory_bytes
        )
        if _read_unevictable_bytes() > limit_bytes:  # The limit would invoke the OOM killer.
            message = f"the sandbox's processes need more than memoryMB={request.memory_mb}"
            raise CallError("invalid_argument", message)
        _write_value(f"{_CGROUP_PATH}/memory.max", limit_bytes)
        self._memory_limit_bytes = limit_bytes
        for cpu in range(1, os.sysconf("SC_NPROCESSORS_CONF")):
            _write_value(f"/sys/devices/system/cpu/cpu{cpu}/online", int(cpu < request.cpu_count))
        call.finish(protocol.Done())

    def _watch_memory_events(self) -> None:
        os.pread(self._memory_events_fd, 256, 0)
        self._loop.watch_fd(
            self._memory_events_fd, self._invoke_oom_killer_if_thrashing, select.EPOLLPRI
        )

    def _invoke_oom_killer_if_thrashing(self, *, was_thrashing: bool = False) -> None:
        """Invoke the OOM killer if two checks, 1 s apart, find too little space for page cache.

        The kernel does not invoke it while it can still evict executable pages.
        """
        self._loop.unwatch_fd(self._memory_events_fd)
        is_thrashing = self._memory_limit_bytes - _read_unevictable_bytes() < _MIN_PAGE_CACHE_BYTES
        if is_thrashing and not was_thrashing:
            self._loop.call_later(
                1, lambda: self._invoke_oom_killer_if_thrashing(was_thrashing=True)
            )
            return
        if is_thrashing:
            _write_value("/proc/sysrq-trigger", "f")
        self._loop.call_later(0.5, self._watch_memory_events)

    def freeze(self) -> None:
        """Freeze the cgroup. No process runs user code afterward, but system calls may continue."""
        self.is_freeze_requested = True
        # Skip an empty cgroup, so that a launch does not have to thaw it.
        if b"populated 0" in os.pread(self._events_fd, 64, 0):
            return
        self._is_frozen = True
        os.write(self._freeze_fd, b"1")

    def wait_until_frozen(self) -> None:
        """Wait up to `_FREEZE_TIMEOUT_SECONDS` for the system calls in progress to return."""
        deadline = time.monotonic() + _FREEZE_TIMEOUT_SECONDS
        while self._is_frozen and time.monotonic() < deadline:
            if b"frozen 1" in os.pread(self._events_fd, 64, 0):
                return
            # Poll with a short timeout, because the kernel delays notifications by up to 10 ms.
            select.select([], [], [self._events_fd], 0.0002)

    def thaw(self) -> None:
        """Let the cgroup's processes run again."""
        self.is_freeze_requested = False
        if self._is_frozen:
            self._is_frozen = False
            os.write(self._freeze_fd, b"0")

    @contextmanager
    def _enter_child_context(self, user: UserAccount, cwd: str) -> Iterator[None]:
        """Temporarily give PID 1 the credentials, cgroup and `cwd` that a child must inherit.

        This allows `posix_spawn`, whose vfork costs a fraction of a fork.
        """
        try:
            os.setgroups(user.read_group_ids())
            os.setresgid(user.gid, user.gid, 0)
            os.write(self._workload_procs_fd, b"0")
            os.setresuid(user.uid, user.uid, 0)
            try:
                os.chdir(cwd)
            except OSError as error:
                reason = (
                    "does not exist" if isinstance(error, FileNotFoundError) else error.strerror
                )
                raise CallError("invalid_argument", f"cwd '{cwd}' {reason}") from None
            yield
        finally:
            os.setresuid(0, 0, 0)
            os.write(self._root_procs_fd, b"0")
            os.setresgid(0, 0, 0)
            os.chdir("/")

    def spawn_process(
        self,
        argv: list[str],
        environment: dict[str, str],
        user: UserAccount,
        cwd: str,
        stdio: ProcessStdio,
    ) -> int:
        """Spawn `argv` in the cgroup as the leader of a new session, and return its PID.

        As in a shell, the exit code is 127 if the program is missing, and 126 if not executable.
        """
        with self._enter_child_context(user, cwd):
            try:
                return os.posix_spawn(
                    _find_executable(argv[0], environment["PATH"]),
                    argv,
                    environment,
                    file_actions=stdio.file_actions,
                    setsid=True,
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                )
            except (FileNotFoundError, PermissionError) as error:
                if pid := os.fork():
                    return pid
                try:
                    os.write(
                        stdio.child_stderr_fd, os.fsencode(f"{argv[0][:1000]}: {error.strerror}\n")
                    )
                finally:
                    os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def signal_session(session_id: int, signal_number: int) -> None:
    """Signal a command and all its descendants, except those that called `setsid`."""
    signaled_group_ids: set[int] = set()
    group_ids = {session_id}
    # `killpg` is atomic with respect to `fork`, but a new group can appear between two passes.
    for _ in range(_MAX_SIGNAL_PASSES):
        for group_id in group_ids:
            with suppress(ProcessLookupError):
                os.killpg(group_id, signal_number)
        signaled_group_ids |= group_ids
        group_ids = set(_iterate_process_groups(session_id)) - signaled_group_ids
        if not group_ids:
            return


def _iterate_process_groups(session_id: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session_id:
                yield os.getpgid(pid)


def _find_executable(program: str, search_path: str) -> str:
    if "/" in program:
        return program
    for directory in search_path.split(":"):
        candidate = os.path.join(directory, program)
        if os.access(candidate, os.X_OK):
            return candidate
    raise FileNotFoundError(errno.ENOENT, "command not found")
