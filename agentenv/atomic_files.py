"""Atomic, durable writes of files and directory entries."""

import errno
import os
from pathlib import Path


def wrap_sync_error(error: OSError) -> OSError:
    """Convert the `error` of a failed sync to EIO, so that callers do not retry even an ENOSPC.

    Linux may have dropped the dirty pages, and a second sync would then succeed without them.
    """
    return OSError(errno.EIO, f"a sync failed, so writes may be lost: {error.strerror}")


def sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path` to stable storage."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        raise wrap_sync_error(error) from None
    finally:
        os.close(fd)


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Durably replace the file at `path` with one that has the content `data` and the given `mode`.

    After a crash, `path` has either its previous content or all of `data`.
    """
    partial_path = path.with_name(f"{path.name}.partial")
    with open(partial_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file)
    partial_path.rename(path)
    sync_directory(path.parent)
