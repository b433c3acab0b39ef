"""Copying of files and directories to and from a sandbox.

The guest commands use only the BusyBox on the tools drive, so the image needs no tar or shell.
"""

import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from agentenv.cli.client.envd import BUSYBOX_PATH, EnvdClient
from agentenv.cli.client.http_client import ApiResponseError, NodeClient, build_url_path
from agentenv.cli.client.remote_process import RemoteCommand, RemoteProcess, open_remote_process
from agentenv.cli.client.tar_extraction import TarExtractor
from agentenv.cli.ui.console import print_message, track_progress
from agentenv.errors import AgentEnvError, InvalidArgumentError, NotFoundError

_FILESYSTEM_SERVICE = "filesystem.Filesystem"
_CHUNK_BYTES = 1 << 20
_MAX_STDERR_BYTES = 1000
_MAX_CAPTURED_STDOUT_BYTES = 4096  # Linux's PATH_MAX, which also limits a symlink's target.
_DIRECTORY_ONLY_BASENAMES = "", ".", ".."
"""The basenames that imply that a path is a directory."""
_ARCHIVE_ROOT_NAME = "source"

# The archive is extracted into a staging directory on the destination's file system and then
# renamed, so that a failed upload leaves the existing files unchanged.
_EXTRACT_ARCHIVE_SCRIPT = r"""
    merge_directory() {
        local entry
        for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if [ -d "$entry" ] && [ ! -L "$entry" ] && [ -d "$2/${entry##*/}" ]; then
                merge_directory "$entry" "$2/${entry##*/}"; rmdir "$entry"
            fi
        done
        find "$1" -mindepth 1 -maxdepth 1 -print0 | xargs -0 -r mv -f -t "$2"
    }
    check_file_types() {
        local entry target
        for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            target=$2/${entry##*/}
            if [ -d "$entry" ] && [ ! -L "$entry" ]; then
                if [ -d "$target" ]; then check_file_types "$entry" "$target"; continue; fi
                [ -e "$target" ] || [ -L "$target" ] || continue
            elif [ ! -d "$target" ] || [ -L "$target" ] ||
                { [ ! -e "$entry" ] && [ ! -L "$entry" ]; }
            then continue
            fi
            echo "only one of $target and its source is a directory" >&2; exit 1
        done
    }
    staging_parent=$1 destination=$2 owner=$3 root_name=$4
    staging=$(mktemp -d "$staging_parent/.agentenv-XXXXXX")
    trap 'rm -rf "$staging"' EXIT; trap 'exit 1' TERM
    tar -x --numeric-owner -C "$staging"
    find "$staging" -type l -exec chown -h "$owner" {} +
    if [ "$staging_parent" = "$destination" ]; then
        check_file_types "$staging/$root_name" "$destination"
        merge_directory "$staging/$root_name" "$destination"
    else
        mv -fT "$staging/$root_name" "$destination"
    fi
"""

ByteCountCallback = Callable[[int], None]


def _build_script_command(script: str, *arguments: str, user: str | None = "root") -> RemoteCommand:
    return RemoteCommand([BUSYBOX_PATH, "sh", "-ec", script, "sh", *arguments], user, workdir="/")


class _StdoutReader(io.RawIOBase):
    """Reads a remote process's stdout.

    If the process fails, reading the end of the stream raises `AgentEnvError` with the tail of
    its stderr.
    """

    def __init__(
        self, process: RemoteProcess, on_progress: ByteCountCallback = lambda _: None
    ) -> None:
        self._process = process
        self._on_progress = on_progress
        self._chunks = self._iterate_stdout()
        self._unread_data = b""

    def _iterate_stdout(self) -> Iterator[bytes]:
        stderr_tail = b""
        for stream_name, data in self._process.iterate_output():
            if stream_name == "stderr":
                stderr_tail = (stderr_tail + data)[-_MAX_STDERR_BYTES:]
            elif data:
                self._on_progress(len(data))
                yield data
        stderr_text = stderr_tail.decode(errors="replace").strip()
        if exit_code := self._process.exit_code:
            reason = stderr_text or f"exit code {exit_code}"
            raise AgentEnvError(f"the copy failed in the sandbox: {reason}")
        if stderr_tail:
            print_message(stderr_text)

    def read(self, size: int = -1, /) -> bytes:
        data = self._unread_data or next(self._chunks, b"")
        self._unread_data = data[size:] if size >= 0 else b""
        return data[: len(data) - len(self._unread_data)]

    def drain_until_exit(self) -> bytes:
        """Wait for the process to exit, and return its remaining stdout, truncated."""
        output = self._unread_data
        for chunk in self._chunks:
            output = (output + chunk)[:_MAX_CAPTURED_STDOUT_BYTES]
        return output


class _StdinWriter(io.RawIOBase):
    """Writes to a remote process's stdin."""

    def __init__(self, process: RemoteProcess, on_progress: ByteCountCallback) -> None:
        self._process = process
        self._on_progress = on_progress

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._process.write(bytes(data))
        self._on_progress(len(data))
        return len(data)


class _ResponseBodyReader:
    """Reads a response body, and raises `AgentEnvError` if it ends before its Content-Length."""

    def __init__(
        self, client: NodeClient, response: HTTPResponse, on_progress: ByteCountCallback
    ) -> None:
        self._client = client
        self._response = response
        self._on_progress = on_progress

    def read(self, size: int = -1, /) -> bytes:
        with self._client.translate_network_errors():
            data = self._response.read(size)
        if not data and self._response.length:
            raise AgentEnvError(
                f"the download ended with {self._response.length} bytes missing; "
                "check that the sandbox is still running"
            )
        self._on_progress(len(data))
        return data


def _run_script(envd: EnvdClient, script: str, *arguments: str, user: str | None = "root") -> bytes:
    command = _build_script_command(script, *arguments, user=user)
    with open_remote_process(envd, command, stdin=False) as process:
        return _StdoutReader(process).drain_until_exit()


def _stat_remote_path(envd: EnvdClient, path: str, user: str | None) -> Any:
    """Return envd's entry for `path`, or None if it does not exist."""
    try:
        return envd.call_rpc(f"{_FILESYSTEM_SERVICE}/Stat", user, path=path)["entry"]
    except ApiResponseError as error:
        if error.status != 404:
            raise
        return None


def _has_remote_directory_syntax(path: str) -> bool:
    """Return whether the syntax of `path` means that it is a directory in the sandbox."""
    # "~" is the home directory only as the first component. Elsewhere it is a file name.
    return path == "~" or posixpath.basename(path) in _DIRECTORY_ONLY_BASENAMES


def _is_directory(entry: Any) -> bool:
    return bool(entry) and entry["type"] == "FILE_TYPE_DIRECTORY"


def _walk_source_tree(root_path: str) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yield each path under `root_path`, its archive member name, and its `lstat` result."""
    pending = [(root_path, _ARCHIVE_ROOT_NAME)]
    while pending:
        path, member_name = pending.pop()
        stat_result = os.lstat(path)
        yield path, member_name, stat_result
        if stat.S_ISDIR(stat_result.st_mode):
            pending += ((f"{path}/{name}", f"{member_name}/{name}") for name in os.listdir(path))


def _write_tar_archive(root_path: str, uid: int, gid: int, output: Any) -> None:
    archive: Any = tarfile.TarFile.open(
        mode="w|", fileobj=output, bufsize=_CHUNK_BYTES, format=tarfile.GNU_FORMAT
    )
    archive.copybufsize = _CHUNK_BYTES
    try:
        for path, member_name, stat_result in _walk_source_tree(root_path):
            member = archive.gettarinfo(path, member_name)
            if member is None or member.isdev():
                print_message(f"Skipped {path!r}, which is a device, a pipe or a socket.")
                continue
            if stat_result.st_nlink == 1:  # Only hard links need an entry in `archive.inodes`.
                archive.inodes.pop((stat_result.st_ino, stat_result.st_dev), None)
            member.uid, member.gid = uid, gid
            member.uname = member.gname = ""
            if member.isreg():
                with open(path, "rb") as file:
                    archive.addfile(member, file)
            else:
                archive.addfile(member)
            archive.members.clear()
        archive.close()
    finally:
        # Otherwise the stream would write its buffered data when it is garbage-collected.
        archive.fileobj.closed = True


def _fetch_uid_and_gid(envd: EnvdClient, user: str | None) -> tuple[int, int]:
    output = _run_script(envd, "echo $(id -u) $(id -g)", user=user)
    match output.split():
        case [uid, gid] if uid.isdigit() and gid.isdigit():
            return int(uid), int(gid)
    raise AgentEnvError(f"`id` in the sandbox printed {output!r:.100} instead of a UID and a GID")


def _resolve_remote_destination(
    envd: EnvdClient,
    local_path: str,
    remote_path: str,
    user: str | None,
    *,
    is_source_directory: bool,
    create_parents: bool,
) -> tuple[str, str]:
    """Return an existing directory in which to stage the upload, and the absolute destination.

    The two are equal if the source is merged into an existing directory.
    """
    entry = _stat_remote_path(envd, remote_path, user)
    is_directory_path = _has_remote_directory_syntax(remote_path)
    if _is_directory(entry) or (is_directory_path and create_parents):
        source_name = os.path.basename(local_path.rstrip("/"))
        child_name = "" if source_name in _DIRECTORY_ONLY_BASENAMES else source_name
        remote_path = posixpath.join(remote_path, child_name)
        entry = _stat_remote_path(envd, remote_path, user)
    elif is_directory_path and not is_source_directory:
        raise NotFoundError(f"directory {remote_path!r} does not exist in the sandbox")
    if entry and _is_directory(entry) != is_source_directory:
        file_type = "a directory" if _is_directory(entry) else "not a directory"
        raise InvalidArgumentError(
            f"{remote_path!r} is {file_type} in the sandbox; "
            "remove it, or choose another destination"
        )
    if entry and entry["permissions"][:1] not in "-dL":
        raise InvalidArgumentError(
            f"{remote_path!r} is a device, a pipe or a socket in the sandbox"
        )
    if _is_directory(entry):
        return entry["path"], entry["path"]

    parent_path, name = posixpath.split(posixpath.normpath(remote_path))
    parent_path = parent_path or "~"
    parent_entry = _stat_remote_path(envd, parent_path, user)
    if not parent_entry:
        if not create_parents:
            raise NotFoundError(f"directory {parent_path!r} does not exist in the sandbox")
        response = envd.call_rpc(f"{_FILESYSTEM_SERVICE}/MakeDir", user, path=parent_path)
        parent_entry = response["entry"]
    if not _is_directory(parent_entry):
        raise InvalidArgumentError(f"{parent_path!r} is not a directory in the sandbox")
    return parent_entry["path"], posixpath.join(parent_entry["path"], name)


def _is_utf8(path: str) -> bool:
    """Return whether `path` is valid UTF-8, which the node requires of a path in a URL."""
    return path == path.encode(errors="replace").decode()


def _upload_file(envd: EnvdClient, local_path: str, destination: str, user: str | None) -> None:
    """Upload one regular file through `/files`, which is faster than tar.

    The guest keeps an existing file's contents until it has received all of the new contents.
    """

    def iterate_chunks() -> Iterator[bytes]:
        try:
            while data := file.read(_CHUNK_BYTES):
                yield data
                on_progress(len(data))
        except OSError as error:  # The HTTP client would report an `OSError` as a network error.
            raise AgentEnvError(f"{local_path!r}: {error.strerror}") from None

    url_path = build_url_path("files", path=destination, username=user)
    headers = envd.build_headers() | {"Content-Type": "application/octet-stream"}
    with open(local_path, "rb") as file:
        stat_result = os.fstat(file.fileno())
        with (
            track_progress("Uploading", stat_result.st_size) as on_progress,
            envd.client.open_stream("POST", url_path, iterate_chunks(), headers),
        ):
            pass
    octal_mode = f"{stat.S_IMODE(stat_result.st_mode):o}"
    mtime = f"@{int(stat_result.st_mtime)}"
    _run_script(envd, 'chmod "$2" "$1"; exec touch -d "$3" "$1"', destination, octal_mode, mtime)


def _upload_archive(
    envd: EnvdClient, root_path: str, staging_parent: str, destination: str, user: str | None
) -> None:
    total_bytes = sum(
        tarfile.BLOCKSIZE + (stat_result.st_size if stat.S_ISREG(stat_result.st_mode) else 0)
        for _, _, stat_result in _walk_source_tree(root_path)
    )
    uid, gid = _fetch_uid_and_gid(envd, user)
    command = _build_script_command(
        _EXTRACT_ARCHIVE_SCRIPT, staging_parent, destination, f"{uid}:{gid}", _ARCHIVE_ROOT_NAME
    )

    def send_archive() -> None:
        _write_tar_archive(root_path, uid, gid, _StdinWriter(process, on_progress))
        process.close_stdin()

    with (
        track_progress("Uploading", total_bytes) as on_progress,
        open_remote_process(envd, command, stdin=True) as process,
    ):
        process.start_io_thread(send_archive)
        _StdoutReader(process).drain_until_exit()


def upload_path(
    envd: EnvdClient,
    local_path: str,
    remote_path: str,
    user: str | None,
    *,
    create_parents: bool,
    follow_symlink: bool,
) -> str:
    """Copy `local_path` into the sandbox, owned by `user`, and return the absolute destination.

    With `create_parents`, missing directories are created, and a `remote_path` that ends in a
    slash always becomes the parent of the copy. Without `follow_symlink`, a `local_path` that is
    a symlink is copied as a symlink. Symlinks below `local_path` are never followed.
    """
    source_mode = os.stat(local_path, follow_symlinks=follow_symlink).st_mode
    if stat.S_IFMT(source_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        raise InvalidArgumentError(
            f"{local_path!r} is not a regular file or a directory; pipe it to `agentenv exec`"
        )
    staging_parent, destination = _resolve_remote_destination(
        envd,
        local_path,
        remote_path,
        user,
        is_source_directory=stat.S_ISDIR(source_mode),
        create_parents=create_parents,
    )
    if stat.S_ISREG(source_mode) and _is_utf8(destination):
        _upload_file(envd, local_path, destination, user)
    else:
        root_path = local_path if stat.S_ISLNK(source_mode) else os.path.realpath(local_path)
        _upload_archive(envd, root_path, staging_parent, destination, user)
    return destination


def _resolve_local_destination(
    remote_path: str, local_path: str, *, is_source_directory: bool, create_parents: bool
) -> tuple[Path, str]:
    """Return an existing directory, and the name of the destination in it.

    The name comes from the user's arguments, and never from the untrusted guest.
    """
    # An earlier download may have created this symlink, with a target that the guest chose.
    if os.path.islink(local_path) and os.path.isdir(local_path):
        raise InvalidArgumentError(
            f"{local_path!r} is a symlink; use {local_path + '/'!r} to copy into its target"
        )
    if os.path.isdir(local_path) or (local_path.endswith("/") and create_parents):
        source_path = remote_path.rstrip("/")
        source_name = posixpath.basename(source_path)
        should_copy_contents = _has_remote_directory_syntax(source_path)
        directory = Path(local_path)
        name = "." if should_copy_contents else source_name
    else:
        directory, name = Path(local_path).parent, Path(local_path).name
        if not (is_source_directory or os.path.islink(local_path)):
            if not create_parents and os.path.basename(local_path) in _DIRECTORY_ONLY_BASENAMES:
                raise NotFoundError(f"directory {local_path!r} does not exist")
            with suppress(FileNotFoundError):
                if not stat.S_ISREG(os.stat(local_path).st_mode):
                    raise InvalidArgumentError(
                        f"{local_path!r} is not a regular file; "
                        "use `agentenv exec SANDBOX cat PATH`"
                    )
    if create_parents:
        directory.mkdir(parents=True, exist_ok=True)
    elif not directory.is_dir():
        raise NotFoundError(f"directory {str(directory)!r} does not exist")
    return directory, name


def _download_directory(envd: EnvdClient, absolute_path: str, extractor: TarExtractor) -> None:
    command = _build_script_command('exec tar -c -C "$1" .', absolute_path)
    with (
        track_progress("Downloading") as on_progress,
        open_remote_process(envd, command, stdin=False) as process,
    ):
        stdout_reader = _StdoutReader(process, on_progress)
        extractor.extract_archive(stdout_reader)
        stdout_reader.drain_until_exit()


def _download_file(
    envd: EnvdClient, remote_path: str, entry: Any, user: str | None, extractor: TarExtractor
) -> None:
    if not _is_utf8(remote_path):
        raise InvalidArgumentError(f"{remote_path!r} is not UTF-8; download its directory instead")
    mtime = datetime.fromisoformat(entry["modifiedTime"]).timestamp()
    url_path = build_url_path("files", path=remote_path, username=user)
    with (
        envd.client.open_stream("GET", url_path, headers=envd.build_headers()) as response,
        track_progress("Downloading", response.length) as on_progress,
    ):
        body_reader = _ResponseBodyReader(envd.client, response, on_progress)
        extractor.write_file((), body_reader, entry["mode"], mtime)


def _download_symlink(envd: EnvdClient, absolute_path: str, extractor: TarExtractor) -> None:
    # The `symlinkTarget` of envd's entry is fully resolved, so it differs from the link's text.
    target = _run_script(envd, 'exec readlink -n "$1"', absolute_path)
    if b"\0" in target:
        raise AgentEnvError(f"`readlink` in the sandbox printed the invalid path {target!r:.100}")
    extractor.write_symlink((), os.fsdecode(target))


def download_path(
    envd: EnvdClient,
    remote_path: str,
    local_path: str,
    user: str | None,
    *,
    create_parents: bool,
    follow_symlink: bool,
    force: bool,
    replace_files_with_directories: bool,
) -> Path:
    """Copy `remote_path` out of the sandbox, and return the local destination.

    `create_parents` and `follow_symlink` are as in `upload_path`. `force` and
    `replace_files_with_directories` are as in `TarExtractor`.
    """
    entry = _stat_remote_path(envd, remote_path, user)
    if not entry:
        hint = "" if posixpath.isabs(remote_path) else "; it is relative to the home directory"
        raise NotFoundError(f"{remote_path!r} does not exist in the sandbox{hint}")
    # As in POSIX, a trailing slash resolves a symlink.
    is_directory_path = _has_remote_directory_syntax(remote_path)
    should_copy_symlink = entry.get("isSymlink") and not (follow_symlink or is_directory_path)
    directory, name = _resolve_local_destination(
        remote_path,
        local_path,
        is_source_directory=_is_directory(entry) and not should_copy_symlink,
        create_parents=create_parents,
    )
    extractor = TarExtractor(
        directory, name, force=force, replace_files_with_directories=replace_files_with_directories
    )
    if should_copy_symlink:
        _download_symlink(envd, entry["path"], extractor)
    elif _is_directory(entry):
        _download_directory(envd, entry["path"], extractor)
    else:
        _download_file(envd, remote_path, entry, user, extractor)
    return directory / name
