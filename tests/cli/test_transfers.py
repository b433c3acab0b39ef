"""The `upload` and `download` commands, and the extraction of untrusted archives."""

import io
import os
import signal
import stat
import tarfile
from pathlib import Path

import pytest
from e2b import Sandbox

from agentenv.cli.client.tar_extraction import TarExtractor
from agentenv.errors import AgentEnvError
from tests.workloads import run_command
from tools.testbed.harness import wait_until
from tools.testbed.images import build_tar, make_symlink_member

pytestmark = pytest.mark.slow


def describe_tree(root):
    """Map each path under `root` to its symlink target, or to its mode and file attributes."""

    def describe_path(path):
        if path.is_symlink():
            return os.readlink(path)
        stat_result = path.stat()
        mode = stat.filemode(stat_result.st_mode)
        if not path.is_file():
            return (mode,)
        return mode, path.read_bytes(), stat_result.st_nlink, int(stat_result.st_mtime)

    return {path.relative_to(root): describe_path(path) for path in [root, *root.rglob("*")]}


def test_directory_round_trips_through_image_without_executables(
    builder_node, remote_cli, registry, tmp_path
):
    remote_cli.environment |= builder_node.sdk_environment
    layer = build_tar({"etc/passwd": b"app:x:1234:99::/home/app:/none\n"})
    image = registry.push_image("empty", [layer])
    sandbox_id = remote_cli("start", "--cold", "-d", "--cpu", "1", "--memory", "512", image)
    source = tmp_path / "$(a) -b*"
    for directory in "empty", ".readonly", "nested/" + "x" * 200:
        (source / directory).mkdir(parents=True)
    for name, mode in ("run", 0o775), (".readonly/a\nb", 0o400), (os.fsdecode(b"-\xff"), 0o666):
        (source / name).write_bytes(os.urandom(400_000))
        (source / name).chmod(mode)
    (source / "hard-link").hardlink_to(source / "run")
    (source / "dangling-symlink").symlink_to("../../nonexistent")
    (source / ".readonly").chmod(0o555)
    remote_path = remote_cli("upload", "-u", "app", sandbox_id, source.name, "new/")
    assert remote_path == f"/home/app/new/{source.name}"
    files = Sandbox.connect(sandbox_id).files
    assert {entry.owner for entry in files.list("/home/app", depth=9)} == {"app"}

    (source / "nested/added").write_text("later")
    files.write(f"{remote_path}/nested/remote-only", "kept")
    assert remote_cli("upload", sandbox_id, f"{source}/.", remote_path) == remote_path
    remote_cli("download", sandbox_id, remote_path, "copy")
    assert (tmp_path / "copy/nested/remote-only").read_text() == "kept"
    (tmp_path / "copy/nested/remote-only").unlink()
    assert describe_tree(tmp_path / "copy") == describe_tree(source)


def get_read_byte_count(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def test_replacement_is_atomic_and_download_requires_force(cli, sandbox, tmp_path):
    sandbox_id = sandbox.sandbox_id
    local_file = tmp_path / "tool"
    local_file.write_text("old")
    local_file.chmod(0o750)
    os.utime(local_file, (1e9, 1e9))
    assert cli("upload", sandbox_id, "tool") == "/home/user/tool"
    os.truncate(local_file, 4 << 30)
    for source in "tool", ".":
        with cli.spawn("upload", sandbox_id, source) as process:
            wait_until(lambda: get_read_byte_count(process.pid) > 10 << 20)
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 143
    assert run_command(sandbox, "cat tool; ls -A | grep agentenv || :") == "old"

    assert "--force" in cli.expect_failure("download", sandbox_id, "tool")
    assert local_file.stat().st_size == 4 << 30
    local_file.chmod(0o600)
    cli("download", "--force", sandbox_id, "tool")
    assert local_file.read_text() == "old"
    assert stat.filemode(local_file.stat().st_mode) == "-rwxr-x---"
    assert local_file.stat().st_mtime == 1e9
    assert "is a device" in cli.expect_failure("upload", sandbox_id, "tool", "/dev/null")
    run_command(sandbox, "sudo mount -t tmpfs -o size=64k small /mnt")
    os.truncate(local_file, 3 << 20)
    for source in "tool", ".":
        assert "space" in cli.expect_failure("upload", sandbox_id, source, "/mnt")
    assert sandbox.files.list("/mnt") == []


def test_download_does_not_follow_symlink_from_earlier_download(cli, sandbox, tmp_path):
    sandbox_id = sandbox.sandbox_id
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    run_command(sandbox, f"mkdir a b b/x; ln -s {outside_directory} a/x; touch b/x/payload")
    cli("download", sandbox_id, "a/.", "output/")
    stderr = cli.expect_failure("download", "--force", sandbox_id, "b/x", "output/x")
    assert "is a symlink" in stderr
    cli("download", "--force", sandbox_id, "b/.", "output/")
    assert os.listdir(outside_directory) == []
    assert os.listdir(tmp_path / "output/x") == ["payload"]


def make_hard_link_member(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


@pytest.mark.parametrize(
    "members",
    [
        {"../outside/secret": b"new"},
        {"{outside}/secret": b"new"},
        {"link": make_symlink_member("../outside"), "link/secret": b"new"},
        {"link": make_symlink_member("../outside"), "link/new": None},
        {"link": make_symlink_member("../outside"), "copy": make_hard_link_member("link/secret")},
        {"copy": make_hard_link_member("../outside/secret")},
        {"x" * (2 << 20): b""},
    ],
    ids=[
        "parent-path",
        "absolute-path",
        "file-through-symlink",
        "directory-through-symlink",
        "hard-link-through-symlink",
        "hard-link-to-parent-path",
        "oversized-header",
    ],
)
def test_archive_cannot_write_outside_destination(members, tmp_path):
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    (outside_directory / "secret").write_text("old")
    expected_tree = describe_tree(outside_directory)
    members = {name.format(outside=outside_directory): member for name, member in members.items()}
    archive = build_tar({".": None} | members)
    with pytest.raises(
        AgentEnvError, match=r"outside the destination|Not a directory|header is too long"
    ):
        TarExtractor(tmp_path, "output", force=True).extract_archive(io.BytesIO(archive))
    assert describe_tree(outside_directory) == expected_tree


def test_extracted_file_replaces_symlink_and_loses_setuid_bit(tmp_path):
    (tmp_path / "secret").write_text("old")
    archive = build_tar(
        {".": None, "a": make_symlink_member("../secret"), "./a": {"data": b"new", "mode": 0o6755}}
    )
    TarExtractor(tmp_path, "output", force=True).extract_archive(io.BytesIO(archive))
    assert (tmp_path / "secret").read_text() == "old"
    assert stat.filemode((tmp_path / "output/a").lstat().st_mode) == "-rwxr-xr-x"


def test_truncated_archive_preserves_existing_file(tmp_path):
    (tmp_path / "a").write_text("old")
    truncated_archive = build_tar({"a": bytes(9000)})[:5000]
    with pytest.raises(AgentEnvError, match="corrupt archive"):
        TarExtractor(tmp_path, ".", force=True).extract_archive(io.BytesIO(truncated_archive))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_upload_with_file_type_conflict_changes_nothing(cli, sandbox, tmp_path):
    (tmp_path / "project/x").mkdir(parents=True)
    (tmp_path / "project/a").write_text("new")
    for name in "a", "x":
        sandbox.files.write(f"project/{name}", "old")
    assert "is a directory" in cli.expect_failure("upload", sandbox.sandbox_id, "project")
    assert sandbox.files.read("project/a") == "old"
    sandbox.files.remove("project/x")
    cli("upload", sandbox.sandbox_id, "project")
    assert sandbox.files.read("project/a") == "new"
