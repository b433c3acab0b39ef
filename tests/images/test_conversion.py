"""Tests for the conversion of tar layers to block layers, and for local image sources."""

import os
import struct
import subprocess
import tarfile

import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from tests.workloads import run_command
from tools.testbed import leaks
from tools.testbed.images import OciLayoutWriter, build_tar, make_symlink_member

pytestmark = pytest.mark.slow

CAP_NET_RAW_XATTR = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()
# The listing omits the link counts of directories, which depend on the file system type.
DESCRIBE_FILES_SCRIPT = (
    r"cd t; find . -printf '%p %y %m %U:%G %l %n\n' | sed -E '/ d /s/ [0-9]+$//' | sort; "
    "md5sum shared hardlink sparse; stat -c '%t %T %Y' null home"
)
# Syscall 191 is getxattr.
PRINT_CAPABILITY_COMMAND = (
    "perl -e '($p, $n, $v) = (qw(/t/ping security.capability), 0 x 20);"
    " syscall(191, $p, $n, $v, 20); print unpack(q(H*), $v)'"
)


def test_converted_file_system_matches_umoci(builder_node, registry, debian_rootfs_tar, tmp_path):
    directory_names = "opaque", "opaque/kept", "deleted", "to-file", "real"
    file_names = "opaque/a", "opaque/kept/b", "deleted/c", "to-dir", "x"
    lower_members = {
        "t": None,
        **{f"t/{name}": None for name in directory_names},
        **{f"t/{name}": b"old" for name in file_names},
        "t/to-file/d": b"",
        "t/symlink": make_symlink_member("/t/real"),
        "t/home": {"data": None, "mode": 0o700, "uid": 1000, "gid": 1000},
        "t/suid": {"data": b"old", "mode": 0o4755, "uid": 7},
        "t/shared": b"old",
        "t/hardlink": {"type": tarfile.LNKTYPE, "linkname": "t/shared"},
    }
    upper_members = {
        "t/opaque/kept": None,
        "t/opaque/kept/before-whiteout": b"",
        "t/opaque/.wh..wh..opq": b"",
        "t/opaque/after-whiteout": b"",
        "t/.wh.deleted": b"",
        "t/.wh.x": b"",
        "t/to-file": b"",
        "t/to-dir": None,
        "t/symlink/child": b"",
        "t/shared": b"new",
        "t/lower-link": {"type": tarfile.LNKTYPE, "linkname": "t/suid", "mode": 0o4755, "uid": 7},
        "t/pipe": {"type": tarfile.FIFOTYPE},
        "t/null": {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3},
        f"t/{'ü' * 120}": b"",
        "t/sparse": bytes(3 << 20) + b"end" + bytes(2 << 20),
        "t/ping": {
            "uid": 5,
            "pax_headers": {"SCHILY.xattr.security.capability": CAP_NET_RAW_XATTR},
        },
    }
    layers = [
        debian_rootfs_tar.read_bytes(),
        build_tar(lower_members),
        build_tar(upper_members),
        build_tar({}),
    ]
    image = registry.push_image("file-types", layers)
    umoci_argv = ["umoci", "--log=error", "unpack", "--image", f"{registry.layout.path}:file-types"]
    subprocess.run([*umoci_argv, tmp_path / "bundle"], check=True)
    expected_output = subprocess.check_output(
        ["sh", "-c", DESCRIBE_FILES_SCRIPT],
        cwd=tmp_path / "bundle/rootfs",
        env={"PATH": os.defpath},
        text=True,
    )

    sandbox = builder_node.create_cold_sandbox(image)
    assert run_command(sandbox, DESCRIBE_FILES_SCRIPT) == expected_output.strip()
    assert "./opaque/kept/before-whiteout" in expected_output
    assert "./opaque/kept/b " not in expected_output
    assert run_command(sandbox, PRINT_CAPABILITY_COMMAND) == CAP_NET_RAW_XATTR.encode().hex()


def test_layer_cannot_access_host_files(builder_node, registry, busybox_layer, tmp_path):
    host_file = tmp_path / "host-file"
    host_file.write_text("unmodified")
    traversal_layer = build_tar(
        {
            f"../../../../..{tmp_path}/by-dot-dot": b"",
            "absolute-link": make_symlink_member(str(tmp_path)),
            "absolute-link/host-file": b"overwritten",
            "relative-link": make_symlink_member("../../../.."),
            f"relative-link{tmp_path}/by-symlink": b"",
        }
    )
    whiteout_layer = build_tar({"absolute-link/.wh.host-file": b""})
    image = registry.push_image("traversal", [busybox_layer, traversal_layer, whiteout_layer])
    sandbox = builder_node.create_cold_sandbox(image)
    assert run_command(sandbox, f"ls {tmp_path}").split() == ["by-dot-dot", "by-symlink"]
    assert list(tmp_path.iterdir()) == [host_file]
    assert host_file.read_text() == "unmodified"

    hardlink_layer = build_tar({"a": {"type": tarfile.LNKTYPE, "linkname": f"../../..{host_file}"}})
    with pytest.raises(SandboxException, match=r"400: .* at 'a': .*No such file"):
        builder_node.create_cold_sandbox(registry.push_image("link", [hardlink_layer]))


@pytest.mark.parametrize(
    ("layer", "expected_message"),
    [
        (build_tar({"a": bytes(9000)})[:3000], "unexpected end"),
        (build_tar({"a": b""})[:512] + b"x" * 1024, "not a valid tar"),
        (build_tar({"a": b"", "b": b""})[:700], "not a valid tar archive: truncated header"),
        (build_tar({"a/.wh...": b""}), "whiteout has the invalid target"),
    ],
    ids=["truncated-data", "invalid-header", "truncated-header", "invalid-whiteout"],
)
def test_corrupt_layer_is_rejected(builder_node, registry, layer, expected_message):
    with pytest.raises(SandboxException, match=f"400: image .*{expected_message}"):
        builder_node.create_cold_sandbox(registry.push_image("corrupt", [layer]))


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_layer_of_zero_bytes_is_accepted(builder_node, registry, busybox_layer, codec):
    layers = [busybox_layer, b"", build_tar({"after": codec.encode()})]
    image = registry.push_image(f"empty-{codec}", layers, codec=codec)
    assert builder_node.create_cold_sandbox(image).files.read("/after") == codec


def test_oversized_image_is_rejected_and_disabled_cache_retains_nothing(
    start_node, registry, busybox_layer
):
    """The leak check of `start_node` verifies that no layer remains in the cache."""
    node = start_node(images_max_size_mb=20, builds_cache_mb=0)
    oversized_layer = build_tar({f"f{index}": b"x" * (1 << 20) for index in range(30)})
    with pytest.raises(SandboxException, match=r"more than images\.max_size_mb"):
        node.create_cold_sandbox(registry.push_image("oversized", [busybox_layer, oversized_layer]))

    small_image = registry.push_image("small", [busybox_layer])
    assert node.run_cli("pull", small_image, "--name", "small").returncode == 0
    assert run_command(Sandbox.create("small"), "echo from template") == "from template"


def test_images_with_common_base_share_layers(builder_node, registry, debian_rootfs_tar):
    def get_layer_sizes():
        return {
            path: path.stat().st_blocks * 512
            for path in builder_node.state_directory.layers_directory.iterdir()
        }

    base_layer = debian_rootfs_tar.read_bytes()
    first_image = registry.push_image("first", [base_layer, build_tar({"marker": b"first"})])
    builder_node.create_cold_sandbox(first_image)
    initial_sizes = get_layer_sizes()

    second_image = registry.push_image(
        "second", [base_layer, build_tar({"marker": b"second"})], codec="zstd"
    )
    assert builder_node.create_cold_sandbox(second_image).files.read("/marker") == "second"
    added_bytes = sum(size for path, size in get_layer_sizes().items() if path not in initial_sizes)
    assert added_bytes < 40 << 20


def test_file_system_grows_when_inodes_are_exhausted(builder_node, registry, busybox_layer):
    # The initial 1 GiB file system has fewer than 70,000 inodes.
    layer = build_tar({f"d/{index}": b"" for index in range(70_000)})
    image = registry.push_image("many-files", [busybox_layer, layer])
    sandbox = builder_node.create_cold_sandbox(image, diskSizeMB=2048)
    assert sandbox.files.exists("/d/69999")
    with pytest.raises(SandboxException, match="diskSizeMB must be at least 2048"):
        builder_node.create_cold_sandbox(f"{registry.address}/many-files", diskSizeMB=1024)


def test_image_without_shell_supports_file_operations(builder_node, registry, busybox_layer):
    layer = build_tar(
        {
            ".": {"data": None, "mode": 0o700},
            "etc/hosts": b"",
            "run": None,
            "var/run": make_symlink_member("/run"),
            "bin/.wh.sh": b"",
        }
    )
    image = registry.push_image("no-shell", [busybox_layer, layer])
    assert builder_node.run_cli("pull", image, "--name", "no-shell").returncode == 0
    sandbox = Sandbox.create("no-shell")
    assert sandbox.files.write("/var/run/file", "text").path == "/var/run/file"
    assert sandbox.files.read("/run/file") == "text"
    assert "127.0.0.1 localhost" in sandbox.files.read("/etc/hosts")
    with pytest.raises(CommandExitException, match="/bin/bash: No such file"):
        sandbox.commands.run("true")


def test_local_images_require_upload_or_alias(start_node, busybox_layer, tmp_path):
    layout = OciLayoutWriter(tmp_path / "layout")
    for tag in "one", "two":
        layout.add_image(tag, [busybox_layer, build_tar({"marker": tag.encode()})])
    docker_archive = f"docker-archive:{tmp_path}/saved.tar:example/two:v1"
    layout.copy_image("two", docker_archive)
    subprocess.run(["gzip", "-k", tmp_path / "saved.tar"], check=True)
    aliases = f"ubuntu:22.04=oci:{layout.path}:one,saved=docker-archive:{tmp_path}/saved.tar.gz"
    node = start_node(leaks.CACHED_RESOURCE_TYPES, images_aliases=aliases)

    assert node.create_cold_sandbox("docker.io/library/ubuntu:22.04").files.read("/marker") == "one"
    assert node.create_cold_sandbox("saved").files.read("/marker") == "two"
    for source in f"oci:{layout.path}:two", docker_archive:
        assert node.run_cli("pull", source, "--name", "local").returncode == 0
        assert Sandbox.create("local").files.read("/marker") == "two"
    ambiguous_result = node.run_cli("pull", f"oci:{layout.path}", "--name", "x")
    assert "available names: one, two" in ambiguous_result.stderr
    with pytest.raises(SandboxException, match="use `agentenv pull` or an alias"):
        node.create_cold_sandbox(f"oci:{layout.path}:one")
