"""A program that applies one tar layer to an ext4 file system, as a container runtime would.

    python -m agentenv.images.unpack DEVICE_FILE MAX_BYTES < layer

It prints the digest of the uncompressed tar, the number of unpacked bytes, and the size of the file
system in bytes. It fails if the layer unpacks to more than MAX_BYTES.

The host's kernel mounts the file system, which only this program and mke2fs have ever written. The
program calls chroot before it parses the layer, so no member path or symlink can resolve to a host
file.
"""

import errno
import fcntl
import gzip
import hashlib
import os
import resource
import shutil
import stat
import struct
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from compression import zstd
from contextlib import suppress
from typing import Any

from agentenv.archives import StrictTarInfo
from agentenv.linux.files import create_detached_mount
from agentenv.linux.libc import syscall

_GIB = 1 << 30
_CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 4096
_ZERO_CHUNK = bytes(_CHUNK_BYTES)
_MAX_DATA_SEGMENT_BYTES = 4 * _GIB
_MIN_FREE_BYTES = 64 << 20
_MIN_FREE_INODES = 1024
_EXT4_BLOCK_COUNT_OFFSET = 1028

_LOOP_CTL_GET_FREE = 0x4C82
_LOOP_CONFIGURE = 0x4C0A
_LO_FLAGS_AUTOCLEAR = 4
_LO_FLAGS_DIRECT_IO = 16
_SYS_SYNCFS = 306

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGIC_SUFFIX = b"\x2a\x4d\x18"

_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"
_PAX_XATTR_PREFIX = "SCHILY.xattr."
_DEVICE_MODES_BY_TAR_TYPE = {tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK}


class _TarLayerReader:
    """Decompresses a tar layer, and hashes the uncompressed bytes as they are read."""

    def __init__(self, file: Any) -> None:
        self.hasher = hashlib.sha256()
        magic = os.pread(file.fileno(), 4, 0)
        if magic.startswith(_GZIP_MAGIC):
            file = gzip.GzipFile(fileobj=file)
        elif magic == _ZSTD_MAGIC or magic[1:] == _ZSTD_SKIPPABLE_MAGIC_SUFFIX:
            file = zstd.ZstdFile(file)
        self._file = file

    def read(self, size: int) -> bytes:
        """Return up to `size` uncompressed bytes."""
        data = self._file.read(size)
        self.hasher.update(data)
        return bytes(data)

    def iterate_members(self) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
        """Yield each member with the archive from which its contents can be read."""
        if not self._file.peek(1):  # A layer of zero bytes is valid, but `tarfile` rejects it.
            return
        options: Any = {"fileobj": self, "tarinfo": StrictTarInfo, "stream": True}
        with tarfile.open(mode="r|", bufsize=1 << 16, **options) as archive:
            while member := archive.next():
                yield member, archive


def _is_non_symlink_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove_path(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _attach_loop_device(backing_fd: int) -> str:
    """Return the path of a new loop device, which is detached when its last user closes it."""
    loop_config = struct.pack(
        "II52xI240x", backing_fd, _BLOCK_BYTES, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO
    )
    control_fd = os.open("/dev/loop-control", os.O_RDWR)
    while True:
        device_path = f"/dev/loop{fcntl.ioctl(control_fd, _LOOP_CTL_GET_FREE)}"
        try:
            fcntl.ioctl(os.open(device_path, os.O_RDWR), _LOOP_CONFIGURE, loop_config)
            return device_path
        except OSError as error:
            if error.errno != errno.EBUSY:  # EBUSY means that another process attached the device.
                raise


class _Ext4Chroot:
    """Mounts the ext4 file system in `device_file` as the root directory of this process."""

    def __init__(self, device_file: str) -> None:
        self._loop_device = _attach_loop_device(os.open(device_file, os.O_RDWR | os.O_DIRECT))
        with open(self._loop_device, "rb") as device:
            (block_count,) = struct.unpack_from("<I", device.read(2048), _EXT4_BLOCK_COUNT_OFFSET)
        self.size_bytes: int = block_count * _BLOCK_BYTES
        self._host_root_fd = os.open("/", os.O_PATH)
        sys.meta_path.clear()  # After the chroot, an import would execute code from the image.
        self._mount_and_chroot()
        with suppress(OSError):
            os.rmdir("/lost+found")

    def _mount_and_chroot(self) -> None:
        # `noload` disables the journal, whose writes would only make the layer larger.
        options = {"source": self._loop_device, "noload": None, "noinit_itable": None}
        self._mount_fd = create_detached_mount("ext4", options, read_only=False)
        os.fchdir(self._mount_fd)
        os.chroot(".")

    def sync_and_unmount(self) -> None:
        """Sync and unmount the file system, and return to the host's root directory."""
        root_fd = os.open("/", os.O_RDONLY)
        syscall(_SYS_SYNCFS, root_fd)
        os.close(root_fd)
        os.fchdir(self._host_root_fd)
        os.chroot(".")
        os.close(self._mount_fd)

    def ensure_free_space(self, size_bytes: int) -> None:
        """Grow the file system, in multiples of 1 GiB, if a file of `size_bytes` might not fit.

        The file system starts small so that a template can have any disk size. It is resized while
        unmounted, because root lacks the capability for an online resize on some hosts.
        """
        usage = os.statvfs("/")
        required_bytes = size_bytes + size_bytes // 16 + _MIN_FREE_BYTES
        missing_bytes = required_bytes - usage.f_bavail * _BLOCK_BYTES
        if missing_bytes > 0 or usage.f_ffree < _MIN_FREE_INODES:
            self.sync_and_unmount()
            self.size_bytes += max(missing_bytes, 0) // _GIB * _GIB + _GIB
            subprocess.run(
                ["resize2fs", "-f", self._loop_device, f"{self.size_bytes >> 20}M"],
                env=os.environ | {"RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1"},
                check=True,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
            self._mount_and_chroot()


class _LayerUnpacker:
    """Applies the members of one tar layer, including whiteouts, inside `chroot`."""

    def __init__(self, chroot: _Ext4Chroot, max_bytes: int) -> None:
        self.chroot = chroot
        self.unpacked_bytes = 0
        self._max_bytes = max_bytes
        self._layer_paths = {"/"}
        """The paths in this layer. A whiteout skips them, as it applies only to lower layers."""
        self._directory_mtimes: list[tuple[str, float]] = []
        self._cached_parent = "", ""
        """The most recent parent directory, before and after the resolution of symlinks."""

    def add_unpacked_bytes(self, size_bytes: int) -> None:
        """Add `size_bytes` to the total, and raise `ValueError` if it exceeds `max_bytes`."""
        self.unpacked_bytes += size_bytes
        if self.unpacked_bytes > self._max_bytes:
            raise ValueError(
                "the image unpacks to more than images.max_size_mb, or half of the free disk space"
            )

    def _resolve_member_path(self, name: str) -> tuple[str, str]:
        """Return the parent directory of `name`, with symlinks resolved, and its base name."""
        parent, basename = os.path.split("/" + os.path.normpath("/" + name).lstrip("/"))
        if self._cached_parent[0] != parent:
            self._cached_parent = parent, os.path.realpath(parent)
        return self._cached_parent[1], basename

    def _remove_lower_entries(self, directory: str) -> None:
        for entry in list(os.scandir(directory)):
            if entry.path not in self._layer_paths:
                _remove_path(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                self._remove_lower_entries(entry.path)

    def apply_member(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        """Create the file that `member` describes, or delete the target of a whiteout."""
        parent, basename = self._resolve_member_path(member.name)
        self.add_unpacked_bytes(max(member.size, 0) + _BLOCK_BYTES)
        self.chroot.ensure_free_space(member.size)
        if parent not in self._layer_paths:
            os.makedirs(parent, exist_ok=True)
        ancestor = parent
        while ancestor not in self._layer_paths:
            self._layer_paths.add(ancestor)
            ancestor = os.path.dirname(ancestor)
        is_whiteout = basename.startswith(_WHITEOUT_PREFIX)
        if is_whiteout:
            self._apply_whiteout(parent, basename)
        elif basename:  # As in Docker, a member for the root directory is ignored.
            path = os.path.join(parent, basename)
            self._layer_paths.add(path)
            self._create_entry(path, member, archive)
            _set_attributes(path, member)
        if is_whiteout or not member.isreg():
            self._cached_parent = "", ""  # This member may have changed how symlinks resolve.

    def _apply_whiteout(self, parent: str, basename: str) -> None:
        if basename == _OPAQUE_WHITEOUT:
            self._remove_lower_entries(parent)
            return
        target_name = basename.removeprefix(_WHITEOUT_PREFIX)
        if target_name in ("", ".", ".."):
            raise ValueError(f"the whiteout has the invalid target {target_name!r}")
        target_path = os.path.join(parent, target_name)
        if target_path not in self._layer_paths:
            _remove_path(target_path)
        elif _is_non_symlink_directory(target_path):
            self._remove_lower_entries(target_path)

    def _create_entry(self, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        if member.isdir():
            self._directory_mtimes.append((path, member.mtime))
            if _is_non_symlink_directory(path):
                return
        _remove_path(path)
        if member.isdir():
            os.mkdir(path)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.islnk():
            target_path = os.path.join(*self._resolve_member_path(member.linkname))
            os.link(target_path, path, follow_symlinks=False)
        elif member.isdev():
            device_number = os.makedev(member.devmajor, member.devminor)
            os.mknod(path, _DEVICE_MODES_BY_TAR_TYPE.get(member.type, stat.S_IFIFO), device_number)
        else:
            source_file = archive.extractfile(member)
            assert source_file
            with open(path, "xb", buffering=0) as file:
                while chunk := source_file.read(_CHUNK_BYTES):
                    if chunk == _ZERO_CHUNK:
                        file.truncate(file.seek(_CHUNK_BYTES, os.SEEK_CUR))
                    elif file.write(chunk) != len(chunk):
                        raise OSError(errno.ENOSPC, f"short write of a {len(chunk)}-byte chunk")

    def finish_layer(self) -> None:
        """Restore the directories' modification times, and unmount the file system."""
        for path, mtime in self._directory_mtimes:
            with suppress(OSError):  # A later member may have replaced the directory.
                os.utime(path, (mtime, mtime), follow_symlinks=False)
        self.chroot.sync_and_unmount()


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    """Set the owner, mode, extended attributes and modification time of `path` from `member`."""
    # The owner is set first, because a chown clears set-user-ID bits and file capabilities.
    os.lchown(path, member.uid, member.gid)
    if not os.path.islink(path):
        os.chmod(path, member.mode)
    for key, value in member.pax_headers.items():
        name = key.removeprefix(_PAX_XATTR_PREFIX)
        if name != key and not name.startswith(("trusted.overlay.", "security.selinux")):
            try:
                os.setxattr(path, name, os.fsencode(value), follow_symlinks=False)
            except OSError as error:
                # ENOTSUP: the attribute is for another operating system. EPERM: path is a symlink.
                if error.errno not in (errno.ENOTSUP, errno.EPERM):
                    raise
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def main(device_file: str, max_bytes: str) -> None:
    """Apply the tar layer on standard input to the file system in `device_file`."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_SEGMENT_BYTES, _MAX_DATA_SEGMENT_BYTES))
    os.umask(0o022)
    reader = _TarLayerReader(sys.stdin.buffer)
    try:
        unpacker = _LayerUnpacker(_Ext4Chroot(device_file), int(max_bytes))
    except OSError as error:
        sys.exit(f"this host cannot mount ext4 on a loop device: {error}")
    error_location = "the start of the archive"
    try:
        for member, archive in reader.iterate_members():
            error_location = repr(member.name[:200])
            unpacker.apply_member(member, archive)
        while padding := reader.read(_CHUNK_BYTES):
            unpacker.add_unpacked_bytes(len(padding))
        unpacker.finish_layer()
    except Exception as error:
        sys.exit(f"at {error_location}: {str(error) or type(error).__name__}")
    digest = f"sha256:{reader.hasher.hexdigest()}"
    print(digest, unpacker.unpacked_bytes, unpacker.chroot.size_bytes)


if __name__ == "__main__":
    main(*sys.argv[1:])
