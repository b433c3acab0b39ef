"""Safe extraction of the files and tar archives that an untrusted guest sends.

Every path is opened one component at a time from the destination, without following symlinks.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from agentenv.archives import StrictTarInfo
from agentenv.cli.ui.console import print_message
from agentenv.errors import ConflictError, InvalidArgumentError

_DIRECTORY_OPEN_FLAGS = os.O_RDONLY | os.O_DIRECTORY
_BUFFER_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 20

PathParts = tuple[str, ...]
"""The components of a path relative to the destination. `()` is the destination itself."""


class ByteReader(Protocol):
    """A readable binary stream."""

    def read(self, size: int = ..., /) -> bytes:
        """Return at most `size` bytes, or no bytes at the end of the stream."""


class _LimitedReader:
    """Limits the bytes read for each member, because `tarfile` buffers a header of any length."""

    def __init__(self, source: ByteReader) -> None:
        self._remaining_bytes = _MAX_HEADER_BYTES
        self._source = source

    def reset_limit(self, data_bytes: int) -> None:
        """Allow `data_bytes` of file data, followed by the next member's header."""
        self._remaining_bytes = data_bytes + _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            raise tarfile.ReadError(f"a header is too long (over {_MAX_HEADER_BYTES} bytes)")
        return data


def _parse_member_path(name: str) -> PathParts:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise InvalidArgumentError(
            f"the sandbox sent the path {name!r:.100}, which is outside the destination"
        )
    return path.parts


class TarExtractor:
    """Writes files at or below the destination `directory / name`. Only `directory` is trusted.

    An existing file is replaced only with `force`, and by a directory only if
    `replace_files_with_directories` is also true. An existing directory is never replaced. Methods
    raise `ConflictError` if a path cannot be written.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        *,
        force: bool,
        replace_files_with_directories: bool = True,
    ) -> None:
        self._directory = directory
        self._name = name
        self._force = force
        self._replace_files_with_directories = replace_files_with_directories

    def _format_path(self, parts: PathParts) -> str:
        return repr(str(self._directory.joinpath(self._name, *parts)))

    @contextmanager
    def _open_parent_directory(self, parts: PathParts) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the directory that contains `parts`, and the last component."""
        *ancestor_names, name = self._name, *parts
        fd = os.open(self._directory, _DIRECTORY_OPEN_FLAGS)
        try:
            for ancestor_name in ancestor_names:
                parent_fd = fd
                fd = os.open(ancestor_name, _DIRECTORY_OPEN_FLAGS | os.O_NOFOLLOW, dir_fd=parent_fd)
                os.close(parent_fd)
            yield fd, name
        except OSError as error:
            raise ConflictError(
                f"cannot write {self._format_path(parts)}: {error.strerror}"
            ) from None
        finally:
            os.close(fd)

    def _require_force(self, parts: PathParts) -> None:
        if not self._force:
            raise ConflictError(f"{self._format_path(parts)} exists; add --force to replace it")

    def _replace_atomically(
        self, parts: PathParts, create_entry: Callable[[int, str], None]
    ) -> None:
        """Call `create_entry(directory_fd, temporary_name)`, and rename the result to `parts`."""
        temporary_name = f".agentenv-{os.urandom(8).hex()}"
        with self._open_parent_directory(parts) as (parent_fd, name):
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(name, dir_fd=parent_fd).st_mode):
                    raise ConflictError(
                        f"{self._format_path(parts)} is a directory; move or remove it first"
                    )
                self._require_force(parts)
            try:
                create_entry(parent_fd, temporary_name)
                os.rename(temporary_name, name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary_name, dir_fd=parent_fd)

    def write_file(self, parts: PathParts, source: ByteReader, mode: int, mtime: float) -> None:
        """Atomically create or replace the regular file `parts` with the contents of `source`."""

        def create_file(parent_fd: int, name: str) -> None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, 0o600, dir_fd=parent_fd), "wb") as file:
                shutil.copyfileobj(source, file, _BUFFER_BYTES)
                file.flush()
                _set_mode_and_mtime(file.fileno(), mode, mtime)

        self._replace_atomically(parts, create_file)

    def write_symlink(self, parts: PathParts, target: str) -> None:
        """Atomically create or replace `parts` with a symlink to `target`."""
        self._replace_atomically(
            parts, lambda parent_fd, name: os.symlink(target, name, dir_fd=parent_fd)
        )

    def _write_hard_link(self, parts: PathParts, target_path: str) -> None:
        def create_link(parent_fd: int, name: str) -> None:
            target_parts = _parse_member_path(target_path)
            with self._open_parent_directory(target_parts) as (target_parent_fd, target_name):
                os.link(
                    target_name,
                    name,
                    src_dir_fd=target_parent_fd,
                    dst_dir_fd=parent_fd,
                    follow_symlinks=False,
                )

        self._replace_atomically(parts, create_link)

    def _ensure_directory(self, parts: PathParts) -> bool:
        """Create the directory `parts` unless it exists, and return whether it was created."""
        with self._open_parent_directory(parts) as (parent_fd, name):
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(name, dir_fd=parent_fd).st_mode):
                    return False
                if not self._replace_files_with_directories:
                    raise ConflictError(
                        f"{self._format_path(parts)} is not a directory; move or remove it first"
                    )
                self._require_force(parts)
                os.unlink(name, dir_fd=parent_fd)
            os.mkdir(name, 0o700, dir_fd=parent_fd)
            return True

    def _set_directory_attributes(self, parts: PathParts, mode: int, mtime: float) -> None:
        with self._open_parent_directory(parts) as (parent_fd, name):
            fd = os.open(name, _DIRECTORY_OPEN_FLAGS | os.O_NOFOLLOW, dir_fd=parent_fd)
            try:
                _set_mode_and_mtime(fd, mode, mtime)
            finally:
                os.close(fd)

    def extract_archive(self, source: ByteReader) -> None:
        """Extract a tar stream whose paths are relative to the destination.

        Raise `InvalidArgumentError` if it is corrupt or has a path outside the destination.
        """
        created_directories: list[tuple[PathParts, int, float]] = []
        reader: Any = _LimitedReader(source)
        try:
            archive: Any
            options: Any = {"tarinfo": StrictTarInfo, "stream": True, "bufsize": _BUFFER_BYTES}
            with tarfile.open(fileobj=reader, mode="r|", **options) as archive:
                while member := archive.next():
                    parts = _parse_member_path(member.name)
                    reader.reset_limit(member.size if member.isreg() else 0)
                    if member.isreg():
                        contents = archive.extractfile(member)
                        self.write_file(parts, contents, member.mode, member.mtime)
                    elif member.issym():
                        self.write_symlink(parts, member.linkname)
                    elif member.islnk():
                        self._write_hard_link(parts, member.linkname)
                    elif not member.isdir():
                        print_message(
                            f"Skipped {self._format_path(parts)}, which is a device or a pipe."
                        )
                    elif self._ensure_directory(parts):
                        created_directories.append((parts, member.mode, member.mtime))
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidArgumentError(f"the sandbox sent a corrupt archive: {error}") from None
        finally:
            # Set directory modes last, because they may be read-only. Set them after a failure
            # too, because a retry does not change the mode of a directory that already exists.
            for parts, mode, mtime in reversed(created_directories):
                self._set_directory_attributes(parts, mode, mtime)


def _set_mode_and_mtime(fd: int, mode: int, mtime: float) -> None:
    # Clear the set-ID bits, so that a guest's program cannot run as the user who downloaded it.
    os.fchmod(fd, mode & 0o777)
    with suppress(OverflowError, ValueError):
        os.utime(fd, (mtime, mtime))
