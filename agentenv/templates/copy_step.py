"""The COPY step, which rewrites the paths in an uploaded tar and extracts it in the guest."""

import posixpath
import re
import stat
import tarfile
import tempfile
import zlib
from contextlib import suppress
from functools import partial
from itertools import batched, takewhile
from pathlib import Path
from typing import IO

import trio
from attrs import Factory, frozen

from agentenv.archives import StrictTarInfo
from agentenv.concurrency import run_in_thread
from agentenv.errors import InvalidArgumentError
from agentenv.guest import protocol
from agentenv.sandbox.vm.guest_channel import GuestError
from agentenv.sandbox.vm.guest_commands import build_start_request, get_command_output
from agentenv.sandbox.vm.machine import Vm
from agentenv.storage.formats.manifest import MIB
from agentenv.templates.scripts import BUSYBOX_PATH

_GLOB_CHARACTER_PATTERN = re.compile(r"[*?\[{]")
_CHOWN_BATCH_SIZE = 200


def _normalize_member_path(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


@frozen
class _ArchiveRewriter:
    """Selects the members of an upload under `source_path`, and sets their path, owner and mode."""

    source_path: str
    """The file to copy, or the directory whose contents to copy."""
    target_file_name: str | None
    """The new name of `source_path` if it is a file, or None to keep its name."""
    owner: protocol.UserInfo
    mode: int | None
    max_bytes: int
    symlink_paths: list[str] = Factory(list)
    """The symlinks in the output. They need a chown, as BusyBox's tar does not set their owner."""

    def _map_member_name(self, member_name: str) -> str | None:
        """Return the member's path in the output, or None if it is outside `source_path`."""
        path = _normalize_member_path(member_name)
        if path == self.source_path:
            return self.target_file_name or posixpath.basename(path)
        prefix = f"{self.source_path}/".lstrip("/")
        return path.removeprefix(prefix) if path.startswith(prefix) else None

    def rewrite_archive(self, upload_path: Path, output: IO[bytes]) -> bool:
        """Write the new archive to `output`, and return whether `source_path` is a file.

        This method must run in a Trio worker thread.
        """
        is_source_file = False
        has_matching_member = False
        with (
            tarfile.open(upload_path, tarinfo=StrictTarInfo) as input_archive,
            tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as output_archive,
        ):
            for member in input_archive:
                trio.from_thread.check_cancelled()
                is_source = _normalize_member_path(member.name) == self.source_path
                output_name = self._map_member_name(member.name)
                has_matching_member |= output_name is not None
                if not output_name or (is_source and member.isdir()):
                    continue
                if output.tell() + member.size > self.max_bytes:
                    raise InvalidArgumentError(
                        f"the files are larger than the template's disk of {self.max_bytes} bytes"
                    )
                is_source_file |= is_source
                contents = input_archive.extractfile(member) if member.isreg() else None
                member.name = output_name
                member.uname = member.gname = ""
                member.uid = self.owner.uid
                member.gid = self.owner.gid
                if member.islnk():
                    member.linkname = self._map_member_name(member.linkname) or ""
                if member.issym():
                    self.symlink_paths.append(f"./{output_name}")
                elif self.mode is not None:
                    member.mode = self.mode
                output_archive.addfile(member, contents)
        if not has_matching_member:
            raise InvalidArgumentError(f"the upload has no files under {self.source_path!r:.200}")
        output.seek(0)
        return is_source_file


async def make_directory(vm: Vm, path: str, owner: str) -> None:
    """Create the directory `path` in the guest for the user `owner`, unless it exists."""
    try:
        await vm.channel.send_request(protocol.MakeDirectory(path, owner), protocol.FileEntry)
    except GuestError as error:
        if error.code != "already_exists":
            raise


async def resolve_account(vm: Vm, user: str) -> protocol.UserInfo:
    """Return the IDs and home directory of `user` in the guest, or raise `GuestError`."""
    return await vm.channel.send_request(protocol.ResolveUser(user), protocol.UserInfo)


async def _is_directory(vm: Vm, path: str) -> bool:
    with suppress(GuestError):
        entry = await vm.channel.send_request(protocol.StatPath(path, "root"), protocol.FileEntry)
        return stat.S_ISDIR(entry.target_mode & 0xFFFF)
    return False


async def _stream_to_stdin(vm: Vm, file: IO[bytes], pid: int) -> None:
    with suppress(GuestError):  # If the process exits early, its own output reports the cause.
        while True:
            data = await run_in_thread(file.read, MIB)
            with vm.channel.open_call(protocol.WriteStdin(pid, close_stdin=not data)) as call:
                await call.send_data(data)
                call.send_eof()
                await call.receive_reply(protocol.Done)
            if not data:
                return


async def copy_upload(
    vm: Vm, upload_path: Path, source_pattern: str, target_path: str, owner: str, mode: str
) -> None:
    """Copy files from the tar archive `upload_path` to the absolute `target_path` in the guest.

    The client has expanded any wildcards in `source_pattern`, so only the path components before
    the first wildcard select files. `mode` is octal, or empty to keep the modes in the archive.
    """
    literal_components = takewhile(
        lambda component: not _GLOB_CHARACTER_PATTERN.search(component), source_pattern.split("/")
    )
    target_directory_existed = await _is_directory(vm, target_path)
    is_target_directory = target_directory_existed or target_path.endswith(("/", "/."))
    target_parent, target_name = posixpath.split(target_path)
    account = await resolve_account(vm, owner)
    rewriter = _ArchiveRewriter(
        source_path=_normalize_member_path("/".join(literal_components)),
        target_file_name=None if is_target_directory else target_name,
        owner=account,
        mode=int(mode, 8) if mode else None,
        max_bytes=vm.origin_snapshot.machine.disk_mb * MIB,
    )
    with tempfile.TemporaryFile(dir=upload_path.parent) as archive:
        try:
            is_source_file = await run_in_thread(rewriter.rewrite_archive, upload_path, archive)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise InvalidArgumentError(f"the upload is not a tar archive: {error}") from None
        directory = target_parent if is_source_file and not is_target_directory else target_path
        await make_directory(vm, directory, owner)
        tar_request = build_start_request(
            BUSYBOX_PATH, "tar", "-x", "--numeric-owner", cwd=directory, open_stdin=True
        )
        await get_command_output(vm.channel, tar_request, partial(_stream_to_stdin, vm, archive))
    if mode and not (target_directory_existed or is_source_file):
        chmod_request = build_start_request(BUSYBOX_PATH, "chmod", mode, target_path)
        await get_command_output(vm.channel, chmod_request)
    for paths in batched(rewriter.symlink_paths, _CHOWN_BATCH_SIZE, strict=False):
        chown_request = build_start_request(
            BUSYBOX_PATH, "chown", "-h", f"{account.uid}:{account.gid}", *paths, cwd=directory
        )
        await get_command_output(vm.channel, chown_request)
