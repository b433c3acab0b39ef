"""Detection of corrupt headers in tar archives."""

import gzip
import io
import tarfile

import pytest
import trio

from agentenv.archives import StrictTarInfo
from agentenv.cli.client.tar_extraction import TarExtractor
from agentenv.errors import InvalidArgumentError
from agentenv.guest import protocol
from agentenv.templates import copy_step
from tools.testbed.images import build_tar

LONG_NAME = "n" * 200
# Offsets: header of "a" 0, its data 512, header of "b" 1024, its data 1536, PAX header 2048.
ARCHIVE = build_tar({"a": b"first", "b": b"second", LONG_NAME: b"third"})
END_MARKER_OFFSET = 4096
CORRUPT_ARCHIVES = {
    "first-header": b"x" + ARCHIVE[1:],
    "second-header": ARCHIVE[:1024] + b"x" + ARCHIVE[1025:],
    "zeroed-header": ARCHIVE[:1024] + bytes(512) + ARCHIVE[1536:],
    "header-after-pax": ARCHIVE[:3072] + b"x" + ARCHIVE[3073:],
    "truncated-header": ARCHIVE[:1100],
    "truncated-data": ARCHIVE[:1538],
    "truncated-after-pax": ARCHIVE[:3072],
}


def read_member_names(data, mode):
    with tarfile.open(fileobj=io.BytesIO(data), mode=mode, tarinfo=StrictTarInfo) as archive:
        return [member.name for member in archive]


@pytest.mark.parametrize("case", CORRUPT_ARCHIVES)
def test_corrupt_archive_is_rejected(case):
    data = CORRUPT_ARCHIVES[case]
    for archive_bytes, mode in (data, "r|"), (data, "r"), (gzip.compress(data), "r"):
        with pytest.raises(tarfile.ReadError):
            read_member_names(archive_bytes, mode)


@pytest.mark.parametrize("marker_size", [0, 512, 1024, 6144])
def test_end_marker_is_optional(marker_size):
    data = ARCHIVE[:END_MARKER_OFFSET] + bytes(marker_size)
    assert read_member_names(data, "r|") == ["a", "b", LONG_NAME]
    assert read_member_names(gzip.compress(data), "r") == ["a", "b", LONG_NAME]


def test_archive_without_members_is_accepted():
    assert read_member_names(build_tar({}), "r|") == read_member_names(build_tar({}), "r") == []


def test_download_rejects_corrupt_header(tmp_path):
    (tmp_path / "target").mkdir()
    with pytest.raises(InvalidArgumentError, match="bad checksum"):
        TarExtractor(tmp_path, "target", force=False).extract_archive(
            io.BytesIO(CORRUPT_ARCHIVES["second-header"])
        )


async def test_copy_step_rejects_corrupt_header(tmp_path):
    upload_path = tmp_path / "upload"
    upload_path.write_bytes(gzip.compress(CORRUPT_ARCHIVES["second-header"]))
    rewriter = copy_step._ArchiveRewriter("", None, protocol.UserInfo(0, 0, "/root"), None, 1 << 20)
    with pytest.raises(tarfile.ReadError, match="bad checksum"):
        await trio.to_thread.run_sync(rewriter.rewrite_archive, upload_path, io.BytesIO())
