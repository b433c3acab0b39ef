"""The protocol between the node and the guest. This module does no I/O.

One byte stream multiplexes many calls. The node opens a call with a request, optionally followed by
data. The guest responds with any number of events and data frames, then a result or a failure. The
guest sends at most `WINDOW_BYTES` on a call until the node grants more credit, so a slow client
blocks only its own call.

A snapshot can be taken in the middle of a frame, so each side begins a session with
`SESSION_MARKER`. The marker is recognizable at any offset: no header contains its bytes, JSON is
ASCII, and data that contains it is split across frames. It is the first write of a session, so the
guest receives it in one read.

Snapshots contain the guest agent, so the node must keep supporting every released version.
"""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

VERSION = 3
"""The current protocol version.

A version 1 guest mounts its whole disk at boot. It supports only the process and file requests,
without `ReadOutput`.
"""
OUTPUT_LOG_VERSION = 3
"""The first version that retains output after sending it, and has `ReadOutput`."""
TOOLS_MOUNT_PATH = "/dev/.agentenv"
"""The mount point of the tools drive inside an image."""
SERIAL_PORT_NAME = "agentenv"
VSOCK_PORT = 1024
VSOCK_ENV_VAR = "AGENTENV_VSOCK"
"""The variable on the kernel command line that selects vsock instead of a virtio serial port."""

SESSION_MARKER = bytes.fromhex("f5c1a9e3 9b87d2ee b4fa8cc6 dd91e7af")
WINDOW_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 4 << 20
FRAME_OVERHEAD_BYTES = 64
"""The credit that a frame uses in addition to its payload, so the window limits empty frames."""

FRAME_CALL = 0
FRAME_DATA = 1
FRAME_END = 2
FRAME_CREDIT = 3
FRAME_CANCEL = 4
FRAME_STDERR = 5
FRAME_EVENT = 6
FRAME_RESULT = 7
FRAME_FAILURE = 8

# Prepare, thaw and freeze have their own frame kinds, without a JSON request. They are on the
# critical path of every launch and capture, where an emulator must translate each instruction.
FRAME_PREPARE = 9
"""Set the clock, reseed the kernel's random number generator and set the environment variables.

The payload comes from `encode_prepare_payload`. The reply is `DONE_PAYLOAD`.
"""
FRAME_THAW = 10
"""Thaw the workload cgroup and resume calls. There is no reply."""
THAW_UNCONFIRMED_PAYLOAD = b"unconfirmed"
"""The `FRAME_THAW` payload if the last freeze timed out, so earlier frames may have been lost."""
FRAME_FREEZE = 11
"""Freeze workloads and suspend all calls until `FRAME_THAW`. A guest boots in this state.

The reply is `DONE_PAYLOAD`.
"""
FREEZE_SYNC_PAYLOAD = b"sync"
"""The `FRAME_FREEZE` payload that also syncs all file systems."""

FRAME_TERMINAL = 12
"""Output of a terminal. `FRAME_DATA` and `FRAME_STDERR` carry the output of pipes."""
FRAME_NEW_SESSION = 13
"""A pseudo-frame that `FrameDecoder` returns for `SESSION_MARKER`. It is never sent."""
STREAM_NAMES_BY_KIND = {FRAME_DATA: "stdout", FRAME_STDERR: "stderr", FRAME_TERMINAL: "pty"}

_FRAME_HEADER = struct.Struct("<BII")


class Frame(NamedTuple):
    """A decoded frame. `kind` is one of the `FRAME_*` constants."""

    kind: int
    call_id: int
    payload: bytes


class ProtocolError(Exception):
    """A frame violates the protocol."""


def encode_frame(kind: int, call_id: int, payload: bytes = b"") -> bytes:
    """Prefix `payload` with a header. Raise `ProtocolError` if it exceeds `MAX_PAYLOAD_BYTES`."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ProtocolError(
            f"a message of {len(payload)} bytes is over the limit of {MAX_PAYLOAD_BYTES} bytes"
        )
    return _FRAME_HEADER.pack(kind, call_id, len(payload)) + payload


def split_payloads(data: bytes) -> Iterator[bytes]:
    """Split `data` so that no payload contains `SESSION_MARKER`."""
    start_offset = 0
    while (marker_offset := data.find(SESSION_MARKER, start_offset)) >= 0:
        yield data[start_offset : marker_offset + 1]
        start_offset = marker_offset + 1
    yield data[start_offset:]


class FrameDecoder:
    """Decodes the frames of the latest session, which begin with a `FRAME_NEW_SESSION` frame."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._is_in_session = False

    def feed(self, data: bytes | memoryview) -> list[tuple[int, int, bytes]]:
        """Buffer `data`, and return the kind, call ID and payload of each complete frame.

        Raises:
            ProtocolError: A frame header has an unknown kind or an excessive length.
        """
        buffer = self._buffer
        frames = []
        search_offset = len(buffer) if self._is_in_session else 0
        buffer += data
        marker_offset = buffer.rfind(SESSION_MARKER, search_offset)
        if marker_offset >= 0:
            del buffer[: marker_offset + len(SESSION_MARKER)]
            self._is_in_session = True
            frames.append((FRAME_NEW_SESSION, 0, b""))
        if not self._is_in_session:
            del buffer[: -len(SESSION_MARKER)]
            return frames
        while len(buffer) >= _FRAME_HEADER.size:
            frame_kind, call_id, length = _FRAME_HEADER.unpack_from(buffer)
            if frame_kind >= FRAME_NEW_SESSION or length > MAX_PAYLOAD_BYTES:
                raise ProtocolError(f"malformed frame header: kind={frame_kind}, length={length}")
            end_offset = _FRAME_HEADER.size + length
            if len(buffer) < end_offset:
                break
            frames.append((frame_kind, call_id, bytes(buffer[_FRAME_HEADER.size : end_offset])))
            del buffer[:end_offset]
        return frames


class MessageFormat(NamedTuple):
    """The names of a message on the wire. They are independent of its Python names."""

    name: str
    keys: tuple[str, ...]
    """The JSON key of each field, in the order of the fields."""


MESSAGE_FORMATS: dict[type, MessageFormat] = {}


def _declare_message[T: type](name: str, *keys: str) -> Callable[[T], T]:
    def register_format(message_type: T) -> T:
        MESSAGE_FORMATS[message_type] = MessageFormat(name, keys)
        return message_type

    return register_format


def encode_message(message: Any) -> bytes:
    """Serialize `message` as a JSON array of its wire name and an object of its fields."""
    name, keys = MESSAGE_FORMATS[type(message)]
    return json.dumps([name, dict(zip(keys, message, strict=True))]).encode()


PREPARE_HEADER = struct.Struct("<Q32s")


def encode_prepare_payload(time_ns: int, seed: bytes, environment: dict[str, str]) -> bytes:
    """Encode the `FRAME_PREPARE` payload: Unix time, a 32-byte seed and environment variables."""
    return PREPARE_HEADER.pack(time_ns, seed) + json.dumps(environment).encode()


# Messages. Each request is followed by its reply types.


@_declare_message("Done")
class Done(NamedTuple):
    """A result or event that carries no data."""


DONE_PAYLOAD = encode_message(Done())


@_declare_message("Failure", "code", "message")
class CallFailed(NamedTuple):
    """The final reply of a call that failed."""

    code: str
    """One of Connect's error codes, or `no_space`."""
    message: str


@_declare_message(
    "Start", "cmd", "args", "envs", "cwd", "user", "tag", "stdin", "timeout_ms", "terminal"
)
class StartProcess(NamedTuple):
    """Spawn a process. The replies are `ProcessStarted`, its output, and `ProcessExited`."""

    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str
    user: str
    tag: str | None
    open_stdin: bool
    timeout_ms: int | None
    terminal_size: tuple[int, int] | None = None
    """The columns and rows of the process's terminal, or None to use pipes."""


@_declare_message("StartStep", *MESSAGE_FORMATS[StartProcess].keys)
class StartBuildStep(StartProcess):
    """Spawn a process whose call ends when it exits, even if its children keep its output open."""


@_declare_message("Attach", "process")
class AttachProcess(NamedTuple):
    """Stream an existing process's output. The replies are the same as for `StartProcess`."""

    selector: int | str
    """A PID or a tag."""


@_declare_message("Started", "pid")
class ProcessStarted(NamedTuple):
    """The first event of an output stream."""

    pid: int


@_declare_message("Exited", "code")
class ProcessExited(NamedTuple):
    """The result of an output stream."""

    exit_code: int
    """The exit status, or the negated number of the signal that killed the process."""


@_declare_message("ReadOutput", "pid", "stream", "offset", "limit")
class ReadOutput(NamedTuple):
    """Read retained output. An `OutputRange` event precedes the data, if `offset` is in range."""

    pid: int
    stream: str
    offset: int
    max_bytes: int


@_declare_message("OutputRange", "start", "end", "is_final", "exit_code")
class OutputRange(NamedTuple):
    """The retained byte range of one stream, and the state of its process."""

    start_offset: int
    """The offset of the oldest byte that is retained."""
    end_offset: int
    """The number of bytes that the process has written to the stream."""
    is_final: bool
    """Whether the process has finished, so that `end_offset` no longer changes."""
    exit_code: int | None
    """The value of `ProcessExited.exit_code`, or None if the process is running or timed out."""


@_declare_message("Signal", "process", "number")
class SignalProcess(NamedTuple):
    """Send a signal to all processes in the selected process's session."""

    selector: int | str
    signal_number: int


@_declare_message("Input", "process", "close", "to_terminal")
class WriteStdin(NamedTuple):
    """Write the call's data to a process's standard input."""

    selector: int | str
    close_stdin: bool
    to_terminal: bool = False


@_declare_message("Resize", "process", "columns", "rows")
class ResizeTerminal(NamedTuple):
    """Set the window size of a process's terminal."""

    selector: int | str
    columns: int
    rows: int


@_declare_message("ListProcesses")
class ListProcesses(NamedTuple):
    """List the running processes. The guest sends one `ProcessInfo` event per process."""


@_declare_message("Running", "pid", "cmd", "args", "envs", "cwd", "tag")
class ProcessInfo(NamedTuple):
    """A running process and the parameters that it was started with."""

    pid: int
    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str
    tag: str | None


@_declare_message("ReadFile", "path", "user", "start", "stop")
class ReadFile(NamedTuple):
    """Read a byte range of a file. The guest sends a `FileOpened` event, then the data."""

    path: str
    user: str
    start_offset: int = 0
    """The offset of the first byte. A negative value is relative to the end of the file."""
    end_offset: int | None = None


@_declare_message("Opened", "size", "modified_ns")
class FileOpened(NamedTuple):
    """The size and modification time of the file that is being read."""

    size_bytes: int
    modified_ns: int


@_declare_message("WriteFile", "path", "user", "metadata")
class WriteFile(NamedTuple):
    """Replace a file's contents with the call's data. The result is `FileWritten`."""

    path: str
    user: str
    metadata: dict[str, str]


@_declare_message("File", "path")
class FileWritten(NamedTuple):
    """The absolute path of the file that was written."""

    path: str


@_declare_message("Stat", "path", "user")
class StatPath(NamedTuple):
    """Read a path's attributes. The result is a `FileEntry`."""

    path: str
    user: str


@_declare_message("MakeDir", "path", "user")
class MakeDirectory(NamedTuple):
    """Create a directory and its missing ancestors. The result is a `FileEntry`."""

    path: str
    user: str


@_declare_message("Move", "source", "destination", "user")
class MovePath(NamedTuple):
    """Rename a file or directory. The result is the `FileEntry` of `destination`."""

    source: str
    destination: str
    user: str


@_declare_message("Remove", "path", "user")
class RemovePath(NamedTuple):
    """Remove a file or a directory tree, if it exists."""

    path: str
    user: str


@_declare_message("ListDir", "path", "user", "depth")
class ListDirectory(NamedTuple):
    """List a directory tree. The guest sends one `FileEntry` event per path."""

    path: str
    user: str
    max_depth: int


@_declare_message(
    "Entry",
    "path",
    "mode",
    "followed_mode",
    "size",
    "modified_ns",
    "owner",
    "group",
    "target",
    "metadata",
)
class FileEntry(NamedTuple):
    """The attributes of a file, directory or symbolic link."""

    path: str
    mode: int
    target_mode: int
    """The mode of the target if `path` is a symbolic link that resolves, and otherwise `mode`."""
    size_bytes: int
    modified_ns: int
    owner: str
    group: str
    symlink_target: str | None
    metadata: dict[str, str]


@_declare_message("Watch", "path", "user", "recursive", "with_entry", "allow_network", "keep")
class WatchDirectory(NamedTuple):
    """Watch a directory for changes.

    If `persistent` is set, the result is `WatcherCreated`. Otherwise the guest sends a `Done` event
    and then `FileChanged` events.
    """

    path: str
    user: str
    recursive: bool
    include_entry: bool
    allow_network_mounts: bool
    persistent: bool


@_declare_message("Watching", "watcher")
class WatcherCreated(NamedTuple):
    """The ID of a new persistent watcher."""

    watcher_id: str


@_declare_message("PollWatcher", "watcher", "remove")
class PollWatcher(NamedTuple):
    """Fetch a persistent watcher's queued `FileChanged` events, or remove the watcher."""

    watcher_id: str
    remove: bool


@_declare_message("Changed", "name", "kind", "entry")
class FileChanged(NamedTuple):
    """A change to a path under a watched directory."""

    relative_path: str
    event_type: str
    entry: FileEntry | None


class VolumeMount(NamedTuple):
    """A byte range of the disk that contains a file system. A writable one is grown to fill it."""

    offset: int
    size_bytes: int
    mount_path: str
    read_only: bool = False
    sub_path: str = ""


@_declare_message("Enter", "volumes")
class MountVolumes(NamedTuple):
    """Mount the root and then the drives. It must be the first call after a boot."""

    volumes: list[VolumeMount]


@_declare_message("Identify", "user")
class ResolveUser(NamedTuple):
    """Look up `user`, in the form `USER[:GROUP]`. The result is `UserInfo`."""

    user: str


@_declare_message("Account", "uid", "gid", "home")
class UserInfo(NamedTuple):
    """A user's IDs and home directory."""

    uid: int
    gid: int
    home_directory: str


@_declare_message("Limit", "cpus", "memory_mb")
class SetResourceLimits(NamedTuple):
    """Restrict workloads to `cpu_count` CPUs and `memory_mb` MiB of the VM."""

    cpu_count: int
    memory_mb: int


@_declare_message("Measure")
class GetResourceUsage(NamedTuple):
    """Read the current resource usage. The result is `GuestResourceUsage`."""


@_declare_message(
    "Usage",
    "busy_ticks",
    "total_ticks",
    "memory_used",
    "memory_cache",
    "memory_total",
    "disk_used",
    "disk_total",
)
class GuestResourceUsage(NamedTuple):
    """CPU time in clock ticks since boot, memory usage, and usage of the root file system."""

    busy_ticks: int
    total_ticks: int
    memory_used_bytes: int
    memory_cache_bytes: int
    memory_total_bytes: int
    disk_used_bytes: int
    disk_total_bytes: int


@_declare_message("Trim")
class DropCaches(NamedTuple):
    """Write back and drop the file cache, so that the balloon reports it as free."""


@_declare_message("Sync", "paths")
class SyncFileSystems(NamedTuple):
    """Write the file systems at `paths` to disk. A `Done` event reports that this has begun."""

    paths: list[str]


@_declare_message("Dial", "port")
class OpenTunnel(NamedTuple):
    """Connect to a port on loopback. After a `Done` event, the call is bidirectional.

    The guest acknowledges the bytes that it has written to the socket with `FRAME_CREDIT` frames.
    """

    port: int


_ProcessRequest = (
    StartProcess
    | AttachProcess
    | ReadOutput
    | SignalProcess
    | WriteStdin
    | ResizeTerminal
    | ListProcesses
)
_FileRequest = (
    ReadFile
    | WriteFile
    | StatPath
    | MakeDirectory
    | MovePath
    | RemovePath
    | ListDirectory
    | WatchDirectory
    | PollWatcher
)
GuestRequest = (
    _ProcessRequest
    | _FileRequest
    | MountVolumes
    | ResolveUser
    | SetResourceLimits
    | GetResourceUsage
    | DropCaches
    | SyncFileSystems
    | OpenTunnel
)
_FileReply = FileOpened | FileWritten | FileEntry | WatcherCreated | FileChanged
_ProcessReply = ProcessStarted | ProcessExited | OutputRange | ProcessInfo
GuestReply = Done | CallFailed | _ProcessReply | _FileReply | UserInfo | GuestResourceUsage
