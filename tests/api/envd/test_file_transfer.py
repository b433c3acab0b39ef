"""Tests uploads and downloads through envd's `/files`."""

import gzip
import hashlib
import io
import os
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
)

from agentenv.guest import protocol
from tests.workloads import run_command
from tools.testbed.harness import wait_until
from tools.testbed.process_stats import read_memory_mb

# These bytes resemble multipart boundaries and the guest channel's session marker.
DELIMITER_BYTES = b"\r\n--\r" + protocol.SESSION_MARKER * 3 + bytes(range(256)) + b"\r"


@pytest.mark.parametrize(
    "data", [b"", DELIMITER_BYTES, (DELIMITER_BYTES + bytes(9001)) * 300], ids=len
)
@pytest.mark.portable
def test_multipart_and_streamed_uploads_round_trip(sandbox, data):
    sandbox.files.write("multipart", data)
    sandbox.files.write("stream", io.BytesIO(data))
    assert sandbox.files.read("multipart", format="bytes") == data
    assert b"".join(sandbox.files.read("stream", format="stream")) == data


def test_multipart_body_may_be_split_at_any_offset(envd_client):
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
    body = head + b"data\r\r\n--edge--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    for offset in range(len(head) - 4, len(body)):
        envd_client.post("/files", content=iter([body[:offset], body[offset:]]), headers=headers)
        assert envd_client.get("/files?path=f").content == b"data\r"
    truncated_body = head + b"partial"
    assert envd_client.post("/files", content=truncated_body, headers=headers).status_code == 400
    assert envd_client.get("/files?path=f").content == b"data\r"


def test_upload_resolves_paths_and_sets_owner_and_mode(sandbox):
    names = ["a/b/c.txt", "~/d", '/tmp/sp ace "q" ☃ $(x)&%41;', "back\\slash"]
    entries = sandbox.files.write_files([{"path": name, "data": name} for name in names])
    expected_paths = ["/home/user/a/b/c.txt", "/home/user/d", names[2], "/home/user/back\\slash"]
    assert [entry.path for entry in entries] == expected_paths
    assert [sandbox.files.read(name) for name in names] == names
    assert run_command(sandbox, "stat -c '%U %a' a a/b/c.txt") == "user 755\nuser 644"
    assert sandbox.files.write("r", "", user="root").path == "/root/r"


def test_overwrite_preserves_inode_and_mode_and_follows_symlinks(sandbox):
    original_stat = run_command(
        sandbox, "echo a long text > f; chmod 750 f; ln -s f link; stat -c '%i %a' f"
    )
    sandbox.files.write("link", "short")
    assert sandbox.files.read("f") == "short"
    assert run_command(sandbox, "stat -c '%i %a' f") == original_stat


def test_procfs_file_can_be_written_and_read(sandbox):
    sandbox.files.write("/proc/sys/kernel/hostname", "renamed\n")
    assert sandbox.files.read("/proc/sys/kernel/hostname") == "renamed\n"


def test_invalid_transfer_is_rejected_with_cause(sandbox):
    run_command(sandbox, "mkfifo pipe")
    with pytest.raises(FileNotFoundException, match="/home/user/nothing"):
        sandbox.files.read("nothing")
    for path, pattern in ("/etc", "directory"), ("pipe", "not a regular file"), ("~root/x", "home"):
        with pytest.raises(InvalidArgumentException, match=pattern):
            sandbox.files.read(path)
        with pytest.raises(InvalidArgumentException, match=pattern):
            sandbox.files.write(path, b"x" * 5_000_000)
    with pytest.raises(AuthenticationException, match="invalid username"):
        sandbox.files.write("f", "", user="nemo")


@contextmanager
def start_partial_upload(envd_client, path):
    """Yield a socket that has sent the first half of a 1,000,000-byte upload to `path`."""
    headers = {**envd_client.headers, "content-type": "application/octet-stream", "host": "node"}
    lines = [f"POST /files?path={path} HTTP/1.1", "content-length: 1000000"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    with socket.create_connection(
        (envd_client.base_url.host, envd_client.base_url.port)
    ) as connection:
        connection.sendall("\r\n".join([*lines, "", "x" * 500_000]).encode())
        wait_until(lambda: envd_client.get(f"/files?path={path}").status_code == 200)
        yield connection


def test_interrupted_upload_has_no_effect(sandbox, envd_client):
    sandbox.files.write("old", "old bytes")
    with start_partial_upload(envd_client, "retried"):
        sandbox.files.write("retried", "complete")
    for name in "old", "new":
        with start_partial_upload(envd_client, name):
            pass
    wait_until(lambda: envd_client.get("/files?path=new").status_code == 404)
    assert [sandbox.files.read(name) for name in ("old", "retried")] == ["old bytes", "complete"]


def test_last_completed_concurrent_upload_determines_contents(sandbox, envd_client):
    with start_partial_upload(envd_client, "file") as upload_socket:
        sandbox.files.write("file", "quick")
        upload_socket.sendall(b"y" * 500_000)
        assert upload_socket.recv(100).startswith(b"HTTP/1.1 200")
    assert sandbox.files.read("file") == "x" * 500_000 + "y" * 500_000


@pytest.mark.slow
def test_guest_responds_during_large_overwrite(sandbox):
    sandbox.files.write("file", "old")
    with ThreadPoolExecutor() as executor:
        upload_future = executor.submit(sandbox.files.write, "file", b"n" * (200 << 20))
        script = "until [ $(head -c 1 file) = n ]; do :; done; tail -c 1 file | tr '\\0' 0"
        assert run_command(sandbox, script) == "0"  # The copy is in progress.
        (child,) = sandbox.fork()
        upload_future.result()
    wait_until(lambda: run_command(child, "tail -c 1 file") == "n")


@pytest.mark.slow
def test_gzip_upload_is_decompressed_and_validated(sandbox, envd_client):
    sandbox.files.write("file", DELIMITER_BYTES * 9000, gzip=True)
    assert sandbox.files.read("file", format="bytes") == DELIMITER_BYTES * 9000
    headers = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
    gzip_members = gzip.compress(b"one") + gzip.compress(bytes(1 << 20))
    for body, expected_status in (
        (gzip_members, 200),
        (gzip_members[:-9], 400),
        (b"plain text", 400),
    ):
        response = envd_client.post("/files?path=file", content=body, headers=headers)
        assert response.status_code == expected_status
        assert sandbox.files.read("file", format="bytes") == b"one" + bytes(1 << 20)


def test_metadata_is_replaced_by_each_upload(sandbox):
    assert sandbox.files.write("file", "", metadata={"Label": "a b"}).metadata == {"label": "a b"}
    run_command(sandbox, """python3 -c 'import os; os.setxattr("file", "user.e2b.tag", b"1")'""")
    assert sandbox.files.get_info("file").metadata == {"label": "a b", "tag": "1"}
    sandbox.files.write("file", "")
    assert not sandbox.files.get_info("file").metadata
    with pytest.raises(InvalidArgumentException, match="over the limit"):
        sandbox.files.write("file", "", metadata={"key": "v" * 5000})


@pytest.mark.parametrize(
    ("requested_range", "expected_status", "expected_content", "expected_range"),
    [
        ("2-4", 206, b"234", "bytes 2-4/10"),
        ("7-", 206, b"789", "bytes 7-9/10"),
        ("-2", 206, b"89", "bytes 8-9/10"),
        ("-99", 206, b"0123456789", "bytes 0-9/10"),
        ("8-99", 206, b"89", "bytes 8-9/10"),
        ("0-1,4-5", 200, b"0123456789", None),
        ("10-", 416, None, "bytes */10"),
    ],
)
@pytest.mark.slow
def test_download_supports_byte_ranges(
    sandbox, envd_client, requested_range, expected_status, expected_content, expected_range
):
    sandbox.files.write("file", "0123456789")
    response = envd_client.get("/files?path=file", headers={"Range": f"bytes={requested_range}"})
    assert response.status_code == expected_status
    assert response.headers.get("Content-Range") == expected_range
    assert expected_content in (None, response.content)


def test_overwrite_fails_atomically_on_oversized_metadata_and_hides_temporary_file(sandbox):
    sandbox.files.write("file", "old")
    with pytest.raises(InvalidArgumentException, match="metadata does not fit"):
        sandbox.files.write("file", "new", metadata={f"k{index}": "v" * 50 for index in range(70)})
    assert sandbox.files.read("file") == "old"
    watcher = sandbox.files.watch_dir("/home/user")
    sandbox.files.write("file", "new")
    assert {event.name for event in watcher.get_new_events()} == {"file"}


def test_download_supports_conditional_requests(sandbox, envd_client):
    def download_file(**headers):
        http_headers = {name.replace("_", "-"): value for name, value in headers.items()}
        response = envd_client.get("/files?path=file", headers=http_headers)
        return response.status_code, response.text

    sandbox.files.write("file", "first")
    response_headers = envd_client.head("/files?path=file").headers
    etag = response_headers["ETag"]
    last_modified = response_headers["Last-Modified"]
    assert download_file(If_None_Match=etag) == (304, "")
    assert download_file(If_Modified_Since=last_modified) == (304, "")
    assert download_file(If_Range=etag, Range="bytes=1-") == (206, "irst")
    sandbox.files.write("file", "later")
    assert download_file(If_None_Match=etag) == (200, "later")
    assert download_file(If_Range=etag, Range="bytes=1-") == (200, "later")
    assert download_file(If_Match=etag)[0] == 412


def test_signed_url_is_limited_to_its_sandbox_path_method_and_lifetime(node):
    other_sandbox = Sandbox.create()
    sandbox = Sandbox.create()
    assert httpx.post(sandbox.upload_url("a b+.txt"), files={"file": b"text"}).status_code == 200
    assert not other_sandbox.files.exists("a b+.txt")
    url = sandbox.download_url("a b+.txt", use_signature_expiration=60)
    assert httpx.get(url).text == "text"
    assert httpx.post(url, files={"file": b"no"}).status_code == 401
    assert httpx.get(url.replace(".txt", ".md")).status_code == 401
    assert httpx.get(url, headers={"X-Access-Token": "wrong"}).status_code == 401
    response = httpx.get(sandbox.download_url("a b+.txt", use_signature_expiration=-10))
    assert response.json() == {"code": 401, "message": "signature is already expired"}


def test_overwrite_on_full_disk_preserves_old_contents(sandbox):
    sandbox.files.write("file", "old bytes")
    run_command(sandbox, "fallocate -l $(( $(df --output=avail . | tail -1) - 3000 ))K filler")
    # The first size fits in the temporary file but cannot be copied; the second does not fit.
    for size_bytes in 2 << 20, 30 << 20:
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write("file", b"x" * size_bytes)
        assert sandbox.files.read("file") == "old bytes"


def test_kill_during_download_causes_protocol_error(sandbox, envd_client):
    run_command(sandbox, "truncate -s 1G big")
    with envd_client.stream("GET", "/files?path=big") as response:
        sandbox.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


@pytest.mark.slow
def test_large_upload_and_download_use_bounded_memory(start_node, select_size):
    node = start_node()
    sandbox = Sandbox.create()

    def read_peak_memory_mb():
        return read_memory_mb(f"/proc/{node.process.pid}/status", "VmHWM")

    initial_peak_mb = read_peak_memory_mb()
    sent_hash = hashlib.md5()
    received_hash = hashlib.md5()
    with tempfile.TemporaryFile() as file:
        for _ in range(select_size(150, 2049)):  # 2049 MiB overflows a signed 32-bit size.
            chunk = os.urandom(1 << 20)
            sent_hash.update(chunk)
            file.write(chunk)
        file.seek(0)
        sandbox.files.write("big", file, request_timeout=200)
    for chunk in sandbox.files.read("big", format="stream", request_timeout=200):
        received_hash.update(chunk)
    assert received_hash.digest() == sent_hash.digest()
    assert read_peak_memory_mb() - initial_peak_mb < 30


@pytest.mark.production
def test_download_is_intact_despite_repeated_node_stalls(node, sandbox):
    """Each stall fills the VMM's socket, at an arbitrary offset in one of the guest's packets."""

    def stall_node_repeatedly():
        while not download_future.done():
            for signal_number, delay_seconds in (signal.SIGSTOP, 0.2), (signal.SIGCONT, 0.05):
                node.process.send_signal(signal_number)
                time.sleep(delay_seconds)

    command = "head -c 1M /dev/urandom > one; for n in {1..8}; do cat one; done > all; md5sum one"
    expected_digest = run_command(sandbox, command).split()[0]
    with ThreadPoolExecutor() as executor:
        download_future = executor.submit(sandbox.files.read, "all", format="bytes")
        stall_node_repeatedly()
    data = download_future.result()
    first_mebibyte = data[: 1 << 20]
    assert hashlib.md5(first_mebibyte).hexdigest() == expected_digest
    is_repeated_exactly = first_mebibyte * 8 == data  # This avoids pytest's slow diff of the bytes.
    assert is_repeated_exactly
