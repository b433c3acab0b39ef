"""Builds the artifacts that every guest boots with: the kernel, the initrd and the tools drive."""

import lzma
import shutil
import stat
import struct
from collections.abc import Callable
from compression import zstd
from importlib.resources import files
from pathlib import Path

from agentenv.addresses import GATEWAY_ADDRESS, GUEST_ADDRESS
from agentenv.concurrency import run_in_thread
from agentenv.guest import protocol
from agentenv.images import debian, ext4
from agentenv.images.host_commands import run_host_command
from agentenv.storage.formats.manifest import MIB
from agentenv.storage.layers.layer import Layer, WriteBatch, write_layer
from agentenv.storage.layers.references import LayerReferences

TOOLS_DRIVE_MB = 256
_PYTHON_EXECUTABLE = f"/usr/bin/python{debian.PYTHON_VERSION}"
_PYTHON_STDLIB_PATH = f"usr/lib/python{debian.PYTHON_VERSION}"

# Fields of the setup header in the Linux x86 boot protocol.
_SETUP_SECTOR_COUNT_OFFSET = 0x1F1
_PAYLOAD_RANGE_OFFSET = 0x248
_SECTOR_BYTES = 512

INIT_SCRIPT = f"""#!/busybox sh
set -e
/busybox insmod /virtio_mmio.ko
/busybox insmod /virtio_blk.ko
/busybox mount -t devtmpfs dev /dev
/busybox mount -t sysfs sys /sys
for setting in /sys/block/vd?/queue/wbt_lat_usec /sys/block/vd?/queue/iostats; do
    echo 0 > $setting
done
/busybox mount -t ext4 -o ro /dev/vda /tools
/busybox mount --move /dev /tools/dev
exec /busybox switch_root /tools /bin/busybox sh -ec '
    for module in virtio_net virtio_balloon; do modprobe $module; done
    [ -z "${protocol.VSOCK_ENV_VAR}" ] || modprobe vmw_vsock_virtio_transport
    ip link set lo up
    ip address add {GUEST_ADDRESS}/30 dev eth0
    ip link set eth0 up
    ip route add default via {GATEWAY_ADDRESS}
    exec {_PYTHON_EXECUTABLE} -I -S -X utf8 -c "from agentenv.guest.agent import main; main()"'
"""

# E2B's clients run these commands. If an image lacks one, a wrapper script runs the tools drive's
# copy with the tools drive's shared libraries.
FALLBACK_COMMANDS = "curl", "ip", "pgrep", "pkill", "ps", "ss", "sysctl"
FALLBACK_SCRIPT_TEMPLATE = """#!{0}/bin/busybox sh
[ -e /etc/ssl/certs/ca-certificates.crt ] ||
    export CURL_CA_BUNDLE=${{CURL_CA_BUNDLE:-{0}/trust.pem}}
libraries={0}/usr/lib/x86_64-linux-gnu
exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries {0}/{1} "$@"
"""


# The guest agent is not an init system and ignores signals, because `pkill python` must not stop a
# sandbox. These commands therefore sync the disks and call reboot(2) directly.
POWER_COMMANDS = "halt", "poweroff", "reboot"
POWER_COMMAND_SCRIPT = f"""#!{protocol.TOOLS_MOUNT_PATH}/bin/busybox sh
exec {protocol.TOOLS_MOUNT_PATH}/bin/busybox "${{0##*/}}" -f "$@"
"""


def read_guest_sources() -> dict[str, bytes]:
    """Return the source code of the `agentenv.guest` modules, keyed and sorted by file name."""
    paths = files("agentenv.guest").iterdir()
    return dict(
        sorted((path.name, path.read_bytes()) for path in paths if path.name.endswith(".py"))
    )


async def build_boot_layers(
    archive_path: Path, work_directory: Path, references: LayerReferences
) -> tuple[str, ...]:
    """Build the kernel, initrd and tools drive layers, and return their names in that order.

    `archive_path` is a tar archive of the files in `debian.BOOT_PACKAGES`. It is extracted under
    `work_directory`, which the caller must delete.
    """
    root_directory = work_directory / "tools"
    await run_in_thread(root_directory.mkdir)
    await run_host_command(
        "tar", "--extract", "--file", archive_path, "--directory", root_directory
    )
    for name in "bin", "lib", "lib64", "sbin":  # Debian's packages install only under /usr.
        (root_directory / name).symlink_to(f"usr/{name}")
    kernel_layer = references.create_layer(".flat")
    initrd_layer = references.create_layer(".flat")
    tools_layer = references.create_layer(".lsmt")
    await run_in_thread(_write_flat_layer, kernel_layer, _extract_kernel, root_directory)
    await run_in_thread(_write_flat_layer, initrd_layer, _build_initrd, root_directory)
    kernel_release = await run_in_thread(_prepare_tools_drive_root, root_directory)
    await run_host_command("chroot", root_directory, "/bin/busybox", "depmod", kernel_release)
    compile_argv = _PYTHON_EXECUTABLE, "-m", "compileall", "-q", f"/{_PYTHON_STDLIB_PATH}"
    await run_host_command("chroot", root_directory, *compile_argv)
    await ext4.build_ext4_layer(
        root_directory, tools_layer, TOOLS_DRIVE_MB * MIB, "-O", "^has_journal,^resize_inode"
    )
    return kernel_layer.name, initrd_layer.name, tools_layer.name


def _write_flat_layer(
    layer: Layer, build_contents: Callable[[Path], bytes], root_directory: Path
) -> None:
    data = build_contents(root_directory)
    write_layer(layer, len(data), [WriteBatch.from_bytes(0, data)])


def _extract_kernel(root_directory: Path) -> bytes:
    """Return the ELF file in `vmlinuz`, which a VMM can boot without firmware or decompression."""
    vmlinuz = next(root_directory.glob("boot/vmlinuz-*")).read_bytes()
    payload_offset, payload_length = struct.unpack_from("<II", vmlinuz, _PAYLOAD_RANGE_OFFSET)
    start = (vmlinuz[_SETUP_SECTOR_COUNT_OFFSET] + 1) * _SECTOR_BYTES + payload_offset
    return zstd.ZstdDecompressor().decompress(vmlinuz[start : start + payload_length])


def _build_initrd(root_directory: Path) -> bytes:
    """Return a minimal initrd that mounts the tools drive and makes it the root file system."""
    executable_mode = stat.S_IFREG | 0o755
    directory_mode = stat.S_IFDIR | 0o755
    members = [
        ("init", executable_mode, INIT_SCRIPT.encode()),
        ("busybox", executable_mode, (root_directory / "bin/busybox").read_bytes()),
        *((name, directory_mode, b"") for name in ("dev", "sys", "tools")),
    ]
    for name in "virtio_mmio.ko", "virtio_blk.ko":
        module_path = next(root_directory.glob(f"lib/modules/**/{name}.xz"))
        members.append((name, executable_mode, lzma.decompress(module_path.read_bytes())))
    return encode_cpio(members)


def encode_cpio(members: list[tuple[str, int, bytes]]) -> bytes:
    """Return a cpio archive in the `newc` format. Each member is `(name, mode, contents)`."""
    archive = bytearray()
    for inode, (name, mode, data) in enumerate([*members, ("TRAILER!!!", 0, b"")], 1):
        header_fields = inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0
        header = b"070701" + b"%08x" * 13 % header_fields + name.encode() + b"\0"
        for section in header, data:
            archive += section + bytes(-len(section) % 4)
    return bytes(archive)


def _prepare_tools_drive_root(root_directory: Path) -> str:
    """Convert the extracted packages to the tools drive's files, and return the kernel release."""
    ca_paths = sorted(root_directory.glob("usr/share/ca-certificates/*/*.crt"))
    (root_directory / "trust.pem").write_bytes(b"\n".join(map(Path.read_bytes, ca_paths)))
    for unused_directory in "boot", "usr/share", "var":
        shutil.rmtree(root_directory / unused_directory)
    for directory in "image", "proc", "sys", "stand-ins", "power":
        (root_directory / directory).mkdir(exist_ok=True)
    for name in FALLBACK_COMMANDS:
        program = f"bin/{name}" if (root_directory / "bin" / name).is_file() else f"sbin/{name}"
        script = FALLBACK_SCRIPT_TEMPLATE.format(protocol.TOOLS_MOUNT_PATH, program)
        _write_executable(root_directory / "stand-ins" / name, script)
    for name in POWER_COMMANDS:
        _write_executable(root_directory / "power" / name, POWER_COMMAND_SCRIPT)
    (root_directory / "sbin/modprobe").unlink(missing_ok=True)
    (root_directory / "sbin/modprobe").symlink_to("/bin/busybox")
    package_directory = root_directory / _PYTHON_STDLIB_PATH / "agentenv/guest"
    package_directory.mkdir(parents=True)
    (package_directory.parent / "__init__.py").touch()
    for name, source in read_guest_sources().items():
        (package_directory / name).write_bytes(source)
    return next(root_directory.glob("lib/modules/*")).name


def _write_executable(path: Path, script: str) -> None:
    path.write_text(script)
    path.chmod(0o755)
