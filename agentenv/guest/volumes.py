"""Switching the root to the sandbox's image, which may be empty, and mounting attached drives.

The guest agent cannot import modules after the switch. The kernel's usermode helpers keep the
tools drive as their root, so kernel modules load on demand with any image.
"""

import ctypes
import fcntl
import os
import struct

from agentenv.guest import protocol
from agentenv.guest.boot import MS_NODEV, MS_NOSUID, mount_file_system, mount_pseudo_file_systems
from agentenv.guest.calls import CallError, IncomingCall
from agentenv.guest.libc import check_result, libc

_DISK_DEVICE = "/dev/vdb"
_STAGING_MOUNT_PATH = "/dev/.drive"
_SYS_PIVOT_ROOT = 155
_MNT_DETACH = 2
_MS_RDONLY = 1
_MS_REMOUNT = 32
_MS_NOATIME = 1024
_MS_BIND = 4096
_BLKPG = 0x1269
_BLKPG_ADD_PARTITION = 1
_EXT4_IOC_RESIZE_FS = 0x40086610
_EXT4_SUPERBLOCK_OFFSET = 1024


def mount_volumes(call: IncomingCall, request: protocol.MountVolumes) -> None:
    """Make the first of `request.volumes` the root, and mount the others under it.

    Raises:
        CallError: A volume cannot be mounted (`invalid_argument`).
    """
    root_volume, *drives = (protocol.VolumeMount(*fields) for fields in request.volumes)
    volume = root_volume  # The volume that an error message names.
    try:
        _switch_root(root_volume)
        # Sorting by path mounts a parent directory before its subdirectories.
        numbered_drives = sorted(enumerate(drives, 2), key=lambda pair: pair[1].mount_path)
        for partition_number, volume in numbered_drives:
            _mount_drive(partition_number, volume)
    except OSError as error:
        description = volume.mount_path
        if volume.sub_path:
            description += f" (from '{volume.sub_path}')"
        message = f"the image for {description} cannot be mounted as ext4: {error}"
        raise CallError("invalid_argument", message) from None
    call.finish(protocol.Done())


def _switch_root(volume: protocol.VolumeMount) -> None:
    _mount_volume(1, volume, "/image")
    os.chdir("/image")
    check_result(libc.syscall(_SYS_PIVOT_ROOT, b".", b"."))
    check_result(libc.umount2(b".", _MNT_DETACH))
    os.chdir("/")
    mount_file_system("devtmpfs", "/dev", "devtmpfs", MS_NOSUID)
    mount_file_system("devpts", "/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    mount_file_system("tmpfs", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV)
    mount_file_system("/dev/vda", protocol.TOOLS_MOUNT_PATH, "ext4", _MS_RDONLY | MS_NOSUID)
    mount_pseudo_file_systems()


def _mount_drive(partition_number: int, volume: protocol.VolumeMount) -> None:
    """Bind-mount the directory `volume.sub_path` of the partition at `volume.mount_path`."""
    _mount_volume(partition_number, volume, _STAGING_MOUNT_PATH)
    source = os.path.join(_STAGING_MOUNT_PATH, volume.sub_path)
    mount_file_system(source, volume.mount_path, "", _MS_BIND)
    check_result(libc.umount2(_STAGING_MOUNT_PATH.encode(), _MNT_DETACH))
    os.rmdir(_STAGING_MOUNT_PATH)


def _mount_volume(partition_number: int, volume: protocol.VolumeMount, target: str) -> None:
    """Add a partition for `volume`, mount it at `target`, and grow its file system if writable."""
    partition = ctypes.create_string_buffer(
        struct.pack("qqi132x", volume.offset, volume.size_bytes, partition_number)
    )
    ioctl_argument = struct.pack(
        "iiiP", _BLKPG_ADD_PARTITION, 0, len(partition), ctypes.addressof(partition)
    )
    with open(_DISK_DEVICE, "rb", buffering=0) as disk:
        fcntl.ioctl(disk, _BLKPG, ioctl_argument)
    device_path = f"{_DISK_DEVICE}{partition_number}"
    with open(device_path, "rb", buffering=0) as device:
        superblock = os.pread(device.fileno(), 32, _EXT4_SUPERBLOCK_OFFSET)
    block_count, log2_block_size_kib = struct.unpack_from("<4xI16xI", superblock)
    flags = _MS_NOATIME | (_MS_RDONLY if volume.read_only else 0)
    # The inode tables are sparse on disk. Zeroing them would only allocate space on the host.
    mount_file_system(device_path, target, "ext4", flags, "noinit_itable")
    max_block_count = volume.size_bytes >> (10 + log2_block_size_kib)
    if block_count < max_block_count and not volume.read_only:
        # Without `init_itable`, the resize itself zeroes the new inode tables.
        mount_file_system(device_path, target, "", flags | _MS_REMOUNT, "init_itable")
        mount_fd = os.open(target, os.O_RDONLY)
        try:
            fcntl.ioctl(mount_fd, _EXT4_IOC_RESIZE_FS, struct.pack("Q", max_block_count))
        finally:
            os.close(mount_fd)
        mount_file_system(device_path, target, "", flags | _MS_REMOUNT, "noinit_itable")
