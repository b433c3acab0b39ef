"""Tests envd's filesystem service: entries, listings, moves and watchers."""

import time

import pytest
from e2b import (
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    RateLimitException,
    SandboxException,
)

from agentenv import connect_framing
from tests.workloads import run_command


def poll_events(watcher):
    return [(event.name, event.type.value) for event in watcher.get_new_events()]


def test_entries_describe_files_directories_and_links(sandbox):
    run_command(
        sandbox, "mkdir d; printf 123 > d/f; chmod 640 d/f; ln -s d link; ln -s missing dangling"
    )
    file_entry = sandbox.files.get_info("d/f")
    assert (file_entry.name, file_entry.path) == ("f", "/home/user/d/f")
    assert (file_entry.type, file_entry.size) == (FileType.FILE, 3)
    assert (file_entry.mode, file_entry.permissions) == (0o640, "-rw-r-----")
    assert (file_entry.owner, file_entry.group) == ("user", "user")
    assert abs(file_entry.modified_time.timestamp() - time.time()) < 60
    link_entry = sandbox.files.get_info("link")
    assert (link_entry.type, link_entry.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    assert (link_entry.symlink_target, link_entry.permissions) == ("/home/user/d", "Lrwxrwxrwx")
    assert sandbox.files.exists("dangling") is True
    assert sandbox.files.exists("missing") is False
    assert sandbox.files.exists("d/f/x") is False


def test_listing_is_depth_first_and_follows_only_root_symlink(sandbox):
    run_command(sandbox, "mkdir -p top/b/deep; cd top; touch .a b/x b.c b/deep/y $'\\xff'")
    run_command(sandbox, "ln -s b top/l; ln -s top top_link")

    def list_relative_paths(path, depth):
        entries = sandbox.files.list(path, depth)
        return [entry.path.removeprefix(f"/home/user/{path}/") for entry in entries]

    assert list_relative_paths("top_link", 2) == [".a", "b", "b/deep", "b/x", "b.c", "l", "\ufffd"]
    assert list_relative_paths("top/l", 1) == ["deep", "x"]
    with pytest.raises(FileNotFoundException):
        sandbox.files.list("missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        sandbox.files.list("top/b.c")
    run_command(sandbox, "ln -s loop loop")
    with pytest.raises(SandboxException, match="symbolic link loop"):
        sandbox.files.list("loop")


def test_directories_are_created_moved_and_removed(sandbox):
    assert [sandbox.files.make_dir("a/b") for _ in range(2)] == [True, False]
    run_command(sandbox, "touch a/b/f; ln -s ~/kept a/link; mkdir kept; touch kept/f")
    assert run_command(sandbox, "stat -c %U a/b") == "user"
    with pytest.raises(InvalidArgumentException):
        sandbox.files.make_dir("a/b/f")
    assert sandbox.files.rename("a", "new/path").path == "/home/user/new/path"
    with pytest.raises(FileNotFoundException):
        sandbox.files.rename("a", "other/path")
    for _ in range(2):
        sandbox.files.remove("new")
    assert run_command(sandbox, "find * | sort").split() == ["kept", "kept/f"]


@pytest.mark.slow
def test_large_directory_is_listed_and_removed_completely(sandbox):
    run_command(sandbox, "mkdir big; cd big; seq 12000 | xargs touch")
    assert len(sandbox.files.list("big")) == 12000
    sandbox.files.remove("big")
    assert not sandbox.files.exists("big")


def test_watcher_reports_e2b_events_across_pause(sandbox):
    watcher = sandbox.files.watch_dir(".")
    sandbox.files.write("a", "text")
    assert poll_events(watcher) == [("a", "create"), ("a", "chmod"), ("a", "write")]
    sandbox.pause()
    run_command(sandbox.connect(), "mv a b; rm b; mkdir d; touch d/unseen")
    assert poll_events(watcher) == [
        ("a", "rename"),
        ("b", "create"),
        ("b", "remove"),
        ("d", "create"),
    ]
    watcher.stop()
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("missing")


def test_recursive_watcher_follows_new_and_moved_directories(sandbox):
    watcher = sandbox.files.watch_dir(".", recursive=True, include_entry=True)
    run_command(sandbox, "mkdir -p a/b; : > a/b/f")
    assert {("a", "create"), ("a/b", "create"), ("a/b/f", "create")} <= set(poll_events(watcher))
    run_command(sandbox, "mv a z")
    poll_events(watcher)
    run_command(sandbox, "echo 12 >> z/b/f")
    events = watcher.get_new_events()
    assert [(event.name, event.entry.size) for event in events] == [("z/b/f", 3)]


@pytest.mark.slow
def test_watcher_reports_queue_overflow(sandbox):
    watcher = sandbox.files.watch_dir("/dev/shm")
    run_command(sandbox, "cd /dev/shm; seq 9000 | xargs touch")
    with pytest.raises(RateLimitException, match="events"):
        watcher.get_new_events()


@pytest.mark.slow
def test_streamed_watch_reports_events_until_deadline(sandbox, envd_client):
    headers = {"Content-Type": connect_framing.STREAM_CONTENT_TYPE, "Connect-Timeout-Ms": "1500"}
    path = "/filesystem.Filesystem/WatchDir"
    body = connect_framing.encode_frame(b'{"path": "/tmp"}')
    with envd_client.stream("POST", path, content=body, headers=headers) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == connect_framing.encode_frame(b'{"start": {}}')
        sandbox.files.make_dir("/tmp/d")
        remaining_body = b"".join(chunks)
    assert b'{"filesystem": {"name": "d", "type": "EVENT_TYPE_CREATE"}}' in remaining_body
    assert b"deadline_exceeded" in remaining_body


def test_streamed_watch_can_include_entries(sandbox, envd_client):
    body = connect_framing.encode_frame(b'{"path": "/tmp", "includeEntry": true}')
    headers = {"Content-Type": connect_framing.STREAM_CONTENT_TYPE}
    path = "/filesystem.Filesystem/WatchDir"
    with envd_client.stream("POST", path, content=body, headers=headers) as response:
        chunks = response.iter_bytes()
        next(chunks)  # Wait for the start event.
        sandbox.files.make_dir("/tmp/d")
        assert b'"path": "/tmp/d", "type": "FILE_TYPE_DIRECTORY"' in next(chunks)


def test_watcher_limit_is_reported(sandbox):
    sysctl_path = "/proc/sys/fs/inotify/max_user_instances"
    assert run_command(sandbox, f"cat {sysctl_path}; echo 1 > {sysctl_path}", user="root") == "1024"
    sandbox.files.watch_dir("/tmp")
    with pytest.raises(RateLimitException, match="limit of watchers"):
        sandbox.files.watch_dir("/tmp")


@pytest.mark.slow
def test_recursive_watcher_continues_after_file_replaces_directory(sandbox):
    watcher = sandbox.files.watch_dir("/home/user", recursive=True)
    script = "for _ in range(200): os.mkdir('x'); os.rmdir('x'); os.mknod('x'); os.unlink('x')"
    sandbox.commands.run('python3 -Sc "import os\n$SCRIPT"; touch last', envs={"SCRIPT": script})
    assert watcher.get_new_events()[-1].name == "last"
