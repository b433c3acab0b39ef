"""Handlers that stat, list, create, move and remove paths.

Long-running handlers are generators, so that the event loop can serve other calls between steps.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from agentenv.guest import protocol
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.users import OwnerNames, UserAccount, find_user

_METADATA_XATTR_PREFIX = "user.e2b."


def replace_invalid_utf8(path: str) -> str:
    """Replace invalid UTF-8 in `path`. One invalid name makes clients reject a whole response."""
    return os.fsencode(path).decode(errors="replace")


def _read_metadata(path: str) -> dict[str, str]:
    metadata = {}
    try:
        for xattr_name in os.listxattr(path):
            if xattr_name.startswith(_METADATA_XATTR_PREFIX):
                key = replace_invalid_utf8(xattr_name.removeprefix(_METADATA_XATTR_PREFIX))
                metadata[key] = os.getxattr(path, xattr_name).decode(errors="replace")
    except OSError:
        return {}
    return metadata


def set_metadata(fd: int, metadata: dict[str, str]) -> None:
    """Replace all E2B metadata of the file `fd`, which is stored in extended attributes.

    Raises:
        CallError: `metadata` exceeds the space for extended attributes (`invalid_argument`).
    """
    with suppress(OSError):
        for xattr_name in os.listxattr(fd):
            if xattr_name.startswith(_METADATA_XATTR_PREFIX):
                os.removexattr(fd, xattr_name)
    for key, value in metadata.items():
        try:
            os.setxattr(fd, _METADATA_XATTR_PREFIX + key, value.encode())
        except OSError as error:
            if error.errno == errno.ENOSPC and os.fstatvfs(fd).f_bavail:
                message = "the metadata does not fit in the file's extended attributes"
                raise CallError("invalid_argument", message) from None
            raise


def read_file_entry(path: str, owner_names: OwnerNames) -> protocol.FileEntry:
    """Return the attributes of `path`. A symbolic link is described itself, with its target."""
    stat_result = os.lstat(path)
    target_mode = stat_result.st_mode
    symlink_target = None
    if stat.S_ISLNK(stat_result.st_mode):
        symlink_target = replace_invalid_utf8(os.path.realpath(path))
        with suppress(OSError):
            target_mode = os.stat(path).st_mode
    owner, group = owner_names.get_user_and_group(stat_result.st_uid, stat_result.st_gid)
    return protocol.FileEntry(
        replace_invalid_utf8(path),
        stat_result.st_mode,
        target_mode,
        stat_result.st_size,
        stat_result.st_mtime_ns,
        owner,
        group,
        symlink_target,
        _read_metadata(path),
    )


def make_parent_directories(path: str, user: UserAccount) -> None:
    """Create the missing ancestors of `path`, owned by `user`."""
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        make_parent_directories(parent, user)
        os.mkdir(parent, 0o755)
        os.chown(parent, user.uid, user.gid)


def require_directory(path: str) -> None:
    """Raise `CallError` or `OSError` unless `path` resolves to a directory."""
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise CallError(
                "failed_precondition", f"path '{path}' is a symbolic link loop"
            ) from None
        raise
    if not stat.S_ISDIR(mode):
        raise CallError("invalid_argument", f"path '{path}' is not a directory")


def stat_path(call: IncomingCall, request: protocol.StatPath) -> None:
    """Finish `call` with the `FileEntry` of `request.path`."""
    path = find_user(request.user).resolve_path(request.path)
    try:
        call.finish(read_file_entry(path, OwnerNames()))
    except (FileNotFoundError, NotADirectoryError):
        raise CallError("not_found", f"path '{path}' does not exist") from None


def make_directory(call: IncomingCall, request: protocol.MakeDirectory) -> None:
    """Create the directory `request.path` and its missing ancestors. Fail if the path exists."""
    user = find_user(request.user)
    path = user.resolve_path(request.path)
    if os.path.lexists(path):
        require_directory(path)
        raise CallError("already_exists", f"directory '{path}' already exists")
    make_parent_directories(os.path.join(path, "child"), user)
    call.finish(read_file_entry(path, OwnerNames()))


def move_path(call: IncomingCall, request: protocol.MovePath) -> None:
    """Rename `request.source` to `request.destination`, creating missing parent directories."""
    user = find_user(request.user)
    source = user.resolve_path(request.source)
    destination = user.resolve_path(request.destination)
    os.lstat(source)  # If the source is missing, fail before creating any directory.
    make_parent_directories(destination, user)
    os.rename(source, destination)
    call.finish(read_file_entry(destination, OwnerNames()))


def walk_tree(root: str, max_depth: float) -> Iterator[tuple[str, bool]]:
    """Yield each path under `root` and whether it is a directory.

    The traversal is depth-first, sorted by name, and does not follow symbolic links.
    """

    def list_children(directory: str, depth: int) -> list[tuple[str, bool, int]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
            children = [
                (entry.path, entry.is_dir(follow_symlinks=False), depth) for entry in entries
            ]
            return sorted(children, reverse=True)
        return []

    stack = list_children(root, 1)
    while stack:
        path, is_directory, depth = stack.pop()
        yield path, is_directory
        if is_directory and depth < max_depth:
            stack += list_children(path, depth + 1)


def list_directory(call: IncomingCall, request: protocol.ListDirectory) -> Iterator[None]:
    """Send a `FileEntry` event for each path under `request.path`, down to `request.max_depth`."""
    root = find_user(request.user).resolve_path(request.path)
    owner_names = OwnerNames()
    require_directory(root)
    for path, _ in walk_tree(root, max(request.max_depth, 1)):
        with suppress(FileNotFoundError, NotADirectoryError):
            call.send_event(read_file_entry(path, owner_names))
        yield
    call.finish(protocol.Done())


def remove_path(call: IncomingCall, request: protocol.RemovePath) -> Iterator[None]:
    """Remove `request.path` recursively. A missing path is not an error."""
    root = find_user(request.user).resolve_path(request.path)
    if os.path.isdir(root) and not os.path.islink(root):
        directories = [root]
        for path, is_directory in walk_tree(root, max_depth=float("inf")):
            if is_directory:
                directories.append(path)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(path)
            yield
        while directories:
            with suppress(FileNotFoundError):
                os.rmdir(directories.pop())
            yield
    elif os.path.lexists(root):
        os.unlink(root)
    call.finish(protocol.Done())
