"""The `upload`, `download` and `cp` commands, which copy files to and from a sandbox."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem

from agentenv.cli.client import name_resolution, terminal
from agentenv.cli.client.envd import EnvdClient
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.commands import options
from agentenv.cli.ui import tables
from agentenv.errors import AgentEnvError, InvalidArgumentError
lazy from agentenv.cli.client import file_transfer


@contextmanager
def _open_transfer(id_prefix: str, local_path: str, remote_path: str) -> Iterator[EnvdClient]:
    """Keep the sandbox alive in the block, and convert local I/O errors to `AgentEnvError`."""
    if not (local_path and remote_path):
        raise InvalidArgumentError(f"the {'remote' if local_path else 'local'} path is empty")
    terminal.install_exit_signal_handlers()
    envd = EnvdClient(NodeClient(), id_prefix)
    try:
        with envd.keep_alive():
            yield envd
    except OSError as error:
        subject = repr(error.filename) if error.filename else "local file I/O failed"
        raise AgentEnvError(f"{subject}: {error.strerror or error}") from None


@click.command("upload")
@options.sandbox_argument("running")
@click.argument("local_path", metavar="LOCAL", type=click.Path(readable=False))
@click.argument("remote_path", metavar="[REMOTE]", default="~")
@options.user_option
def upload_files(id_prefix: str, local_path: str, remote_path: str, user: str | None) -> None:
    """Copy a file or a directory into a sandbox.

    LOCAL is copied into REMOTE if REMOTE is a directory or ends in a slash. A relative REMOTE is
    resolved against the user's home directory.
    """
    with _open_transfer(id_prefix, local_path, remote_path) as envd:
        destination = file_transfer.upload_path(
            envd, local_path, remote_path, user, create_parents=True, follow_symlink=True
        )
        click.echo(tables.format_single_line(destination))


@click.command("download")
@options.sandbox_argument("running")
@click.argument("remote_path", metavar="REMOTE")
@click.argument("local_path", metavar="[LOCAL]", type=click.Path(readable=False), default=".")
@click.option("-f", "--force", is_flag=True, help="Replace existing files.")
@options.user_option
def download_files(
    id_prefix: str, remote_path: str, local_path: str, force: bool, user: str | None
) -> None:
    """Copy a file or a directory out of a sandbox.

    REMOTE is copied into LOCAL if LOCAL is a directory or ends in a slash. A relative REMOTE is
    resolved against the user's home directory.
    """
    with _open_transfer(id_prefix, local_path, remote_path) as envd:
        destination = file_transfer.download_path(
            envd,
            remote_path,
            local_path,
            user,
            create_parents=True,
            follow_symlink=True,
            force=force,
            replace_files_with_directories=True,
        )
        click.echo(tables.format_single_line(destination))


class CopyOperand(NamedTuple):
    """The source or the destination of `cp`."""

    id_prefix: str | None
    """The sandbox that contains `path`, or None if `path` is local."""
    path: str


def parse_copy_operand(text: str) -> CopyOperand:
    """Parse a local path, or SANDBOX:PATH with PATH relative to the sandbox's root directory.

    Text with a colon is a local path if it starts with a dot or has a slash before the colon.
    """
    id_prefix, colon, path = text.partition(":")
    if not (colon and id_prefix) or id_prefix.startswith(".") or "/" in id_prefix:
        return CopyOperand(id_prefix=None, path=text)
    return CopyOperand(id_prefix, posixpath.join("/", path) if path else "")


def _complete_copy_operand(
    context: click.Context, parameter: click.Parameter, prefix: str
) -> list[CompletionItem]:
    sandbox_items = name_resolution.make_sandbox_completer("running")(context, parameter, prefix)
    if prefix and sandbox_items:
        return [CompletionItem(f"{item.value}:", help=item.help) for item in sandbox_items]
    return [CompletionItem(prefix, type="file")]


@click.command("cp")
@click.argument("source", type=parse_copy_operand, shell_complete=_complete_copy_operand)
@click.argument("destination", type=parse_copy_operand, shell_complete=_complete_copy_operand)
@click.option(
    "-L", "--follow-link", "follow_symlink", is_flag=True, help="Follow SOURCE if it is a symlink."
)
@click.option(
    "-u",
    "--user",
    metavar="NAME",
    help="The owner of files copied into the sandbox.  [default: the template's user]",
)
def copy_files(
    source: CopyOperand, destination: CopyOperand, follow_symlink: bool, user: str | None
) -> None:
    """Copy files to or from a sandbox, with Docker's rules.

    One of SOURCE and DESTINATION is SANDBOX:PATH, where PATH is relative to /. The other is a local
    path; write ./a:b if it contains a colon. SOURCE is copied into DESTINATION if that is an
    existing directory, and DIRECTORY/. copies a directory's contents. Existing files are replaced,
    and missing parent directories are not created.
    """
    if source.id_prefix and destination.id_prefix:
        raise click.UsageError(
            "copying between sandboxes is not supported; "
            "prefix a local path with ./ if it contains a colon"
        )
    if CopyOperand(id_prefix=None, path="-") in (source, destination):
        raise click.UsageError(
            "'-' for a tar stream is not supported; use `agentenv exec SANDBOX tar`"
        )
    if destination.id_prefix:
        with _open_transfer(destination.id_prefix, source.path, destination.path) as envd:
            file_transfer.upload_path(
                envd,
                source.path,
                destination.path,
                user,
                create_parents=False,
                follow_symlink=follow_symlink,
            )
    elif source.id_prefix:
        if user:
            raise click.UsageError("--user applies only when DESTINATION is in a sandbox")
        with _open_transfer(source.id_prefix, destination.path, source.path) as envd:
            file_transfer.download_path(
                envd,
                source.path,
                destination.path,
                user=None,
                create_parents=False,
                follow_symlink=follow_symlink,
                force=True,
                replace_files_with_directories=False,
            )
    else:
        raise click.UsageError("either SOURCE or DESTINATION must be SANDBOX:PATH")
