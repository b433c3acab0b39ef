"""An ext4 volume for a state directory, on which a power loss can be simulated."""

import fcntl
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv.state_directory import StateDirectory
from tools.testbed.harness import wait_until

_EXT4_IOC_SHUTDOWN = 0x8004587D
_EXT4_GOING_FLAGS_NOLOGFLUSH = 2


def create_ext4_image(image_path: Path) -> Path:
    """Create a sparse 32 GiB ext4 image at `image_path`, and return that path."""
    options = "-q -t ext4 -E assume_storage_prezeroed=1".split()
    subprocess.run(["mke2fs", *options, image_path, "32G"], check=True, stdout=subprocess.DEVNULL)
    return image_path


class StateVolume:
    """The ext4 file system on `device`, which is a block device or an image file."""

    def __init__(self, device: Path, mount_point: Path) -> None:
        self.mount_point = mount_point
        self._device = device

    def mount(self) -> None:
        """Mount the volume with a long commit interval, so only an fsync commits its journal."""
        subprocess.run(["mount", "-o", "commit=600", self._device, self.mount_point], check=True)

    def unmount(self) -> None:
        """Unmount the volume, retrying while it is busy."""
        argv = ["umount", "-q", str(self.mount_point)]
        wait_until(lambda: subprocess.run(argv, capture_output=True).returncode == 0)

    def populate_state(self, prepared_state_path: Path) -> None:
        """Copy the database of the state directory `prepared_state_path`, and link its layers."""
        source = StateDirectory(prepared_state_path)
        target = StateDirectory(self.mount_point)
        shutil.copytree(source.layers_directory, target.layers_directory, copy_function=os.symlink)
        shutil.copy(source.database_path, self.mount_point)
        if source.bin_directory.exists():
            target.bin_directory.symlink_to(source.bin_directory)
        subprocess.run(["sync", "--file-system", self.mount_point], check=True)

    def simulate_power_loss(self) -> None:
        """Shut down the file system without a flush, which permanently loses all unsynced data."""
        directory_fd = os.open(self.mount_point, os.O_RDONLY)
        try:
            flags = struct.pack("I", _EXT4_GOING_FLAGS_NOLOGFLUSH)
            fcntl.ioctl(directory_fd, _EXT4_IOC_SHUTDOWN, flags)
        finally:
            os.close(directory_fd)


@contextmanager
def open_volume(work_directory: Path, prepared_state_path: Path) -> Iterator[StateVolume]:
    """Create, mount and populate a volume under `work_directory`, and unmount it on exit."""
    mount_point = work_directory / "volume"
    mount_point.mkdir()
    volume = StateVolume(create_ext4_image(work_directory / "image"), mount_point)
    volume.mount()
    try:
        volume.populate_state(prepared_state_path)
        yield volume
    finally:
        volume.unmount()
