"""A fixture for tests that simulate a power loss."""

import subprocess

import pytest

from tools.soak_test.volume import StateVolume, create_ext4_image


class CrashVolume(StateVolume):
    """An ext4 volume on a loop device. Only synced data survives `simulate_crash`."""

    def simulate_crash(self, *stores):
        """Simulate a power loss, and remount. `stores` must not be used afterwards."""
        self.simulate_power_loss()
        self.remount(*stores)

    def remount(self, *stores):
        """Close the layer files of `stores`, then unmount and mount the volume."""
        for store in stores:
            for layer in list(store._layers_by_name.values()):
                layer.close()
        self.unmount()
        self.mount()


@pytest.fixture(scope="module")
def crash_volume(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crash")
    mount_point = directory / "volume"
    mount_point.mkdir()
    volume = CrashVolume(create_ext4_image(directory / "image"), mount_point)
    volume.mount()
    yield volume
    # The layers of a failed test may still have their files open.
    subprocess.run(["umount", "--lazy", mount_point], check=True)
    (directory / "image").unlink()
