"""The read-only commands: `ls`, `ps`, `inspect`, `tree`, `logs`, `top` and `tasks`."""

import json
import os
import select
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import click

from agentenv.cli.client import name_resolution, terminal
from agentenv.cli.client.http_client import ApiResponseError, NodeClient
from agentenv.cli.commands import options
from agentenv.cli.ui import tables
from agentenv.cli.ui.console import print_message, strip_unprintable
from agentenv.cli.ui.tables import (
    TableColumns,
    TableRow,
    format_duration,
    format_size,
    get_seconds_since,
)
from agentenv.errors import InvalidArgumentError, NotFoundError

_NO_SANDBOXES_MESSAGE = "There are no sandboxes. Create one with `agentenv start`."
_NO_MATCH_MESSAGE = "No sandbox matches the filters."
_MAX_METADATA_LENGTH = 60
_LOG_POLL_INTERVAL_SECONDS = 0.5
_USAGE_REFRESH_INTERVAL_SECONDS = 1
_QUIT_KEYS = b"qQ\x04"
# This switches to the alternate screen, hides the cursor and disables line wrapping.
_ENTER_FULL_SCREEN_SEQUENCE = "\x1b[?1049h\x1b[?25l\x1b[?7l"
_EXIT_FULL_SCREEN_SEQUENCE = "\x1b[?1049l"


def _format_metadata(sandbox: TableRow) -> str:
    text = " ".join(f"{name}={value}" for name, value in sandbox["metadata"].items())
    return text if len(text) <= _MAX_METADATA_LENGTH else f"{text[: _MAX_METADATA_LENGTH - 3]}..."


def _format_remaining_time(sandbox: TableRow) -> str | None:
    is_running = sandbox["state"] == "running"
    return format_duration(-get_seconds_since(sandbox["endAt"])) if is_running else None


def _format_cpu_usage(sandbox: TableRow) -> str | None:
    return None if sandbox["cpuUsedPct"] is None else f"{sandbox['cpuUsedPct']:.0f}%"


_IDENTITY_COLUMNS: TableColumns = {
    "ID": lambda sandbox: sandbox.get("tree_prefix", "") + sandbox["sandboxID"],
    "TEMPLATE": lambda sandbox: sandbox.get("alias") or sandbox["templateID"],
    "STATE": lambda sandbox: sandbox["state"],
}
_LIST_COLUMNS: TableColumns = {
    **_IDENTITY_COLUMNS,
    "CPUS": lambda sandbox: sandbox["cpuCount"],
    "MEMORY": lambda sandbox: format_size(sandbox["memoryMB"] << 20),
    "AGE": lambda sandbox: format_duration(get_seconds_since(sandbox["startedAt"])),
    "LEFT": _format_remaining_time,
    "METADATA": _format_metadata,
}
_USAGE_COLUMNS: TableColumns = {
    **_IDENTITY_COLUMNS,
    "CPU": _format_cpu_usage,
    "USED": lambda sandbox: format_size(sandbox["memUsed"]),
    "PRIVATE": lambda sandbox: format_size(sandbox["privateMemory"] or None),
    "LEFT": _format_remaining_time,
}

_add_list_options = options.combine_options(
    click.option(
        "--template",
        shell_complete=name_resolution.complete_template,
        help="List only sandboxes created from this template.",
    ),
    options.key_value_option("-m", "--metadata", help_text="List only sandboxes with this label."),
    click.option("-q", "--quiet", is_flag=True, help="Print only the IDs."),
    options.output_option,
)


def _print_sandbox_list(
    *,
    state: str | None,
    empty_message: str,
    template: str | None,
    metadata: dict[str, str],
    quiet: bool,
    output_format: str | None,
) -> None:
    options.require_at_most_one(quiet=quiet, output=output_format)
    sandboxes = [
        sandbox
        for sandbox in NodeClient().get_all_pages("v2", "sandboxes", state=state, template=template)
        if sandbox["metadata"].items() >= metadata.items()
    ]
    if quiet:
        click.echo("".join(f"{sandbox['sandboxID']}\n" for sandbox in sandboxes), nl=False)
    else:
        empty_message = _NO_MATCH_MESSAGE if template or metadata else empty_message
        tables.print_items(sandboxes, _LIST_COLUMNS, output_format, empty_message)


@click.command("ls")
@click.option(
    "--state", type=click.Choice(["running", "paused"]), help="List only sandboxes in this state."
)
@_add_list_options
def list_sandboxes(state: str | None, **list_options: Any) -> None:
    """List sandboxes, newest first."""
    empty_message = _NO_MATCH_MESSAGE if state else _NO_SANDBOXES_MESSAGE
    _print_sandbox_list(state=state, empty_message=empty_message, **list_options)


@click.command("ps")
@click.option("-a", "--all", "include_paused", is_flag=True, help="Include paused sandboxes.")
@_add_list_options
def list_running_sandboxes(include_paused: bool, **list_options: Any) -> None:
    """List running sandboxes, newest first."""
    if include_paused:
        _print_sandbox_list(state=None, empty_message=_NO_SANDBOXES_MESSAGE, **list_options)
    else:
        empty_message = "No sandbox is running. `agentenv ps -a` includes paused sandboxes."
        _print_sandbox_list(state="running", empty_message=empty_message, **list_options)


def _remove_access_tokens(details: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in details.items() if not key.endswith("AccessToken")}


@click.command("inspect")
@options.sandboxes_argument()
@click.option("--show-tokens", is_flag=True, help="Include the sandboxes' access tokens.")
def inspect_sandboxes(id_prefixes: tuple[str, ...], show_tokens: bool) -> None:
    """Print the details of sandboxes as a JSON array.

    A sandbox that cannot be inspected is reported on stderr, and the exit code is then 1.
    """
    client = NodeClient()
    sandboxes = []
    for id_prefix in id_prefixes:
        try:
            details = client.get("sandboxes", name_resolution.resolve_sandbox_id(client, id_prefix))
        except (ApiResponseError, InvalidArgumentError, NotFoundError) as error:
            print_message(f"agentenv: {error}")
        else:
            sandboxes.append(details if show_tokens else _remove_access_tokens(details))
    tables.print_json(sandboxes)
    if len(sandboxes) < len(id_prefixes):
        sys.exit(1)


def _iterate_tree_rows(sandboxes: Sequence[TableRow]) -> Iterator[TableRow]:
    """Yield each sandbox below its nearest existing ancestor, with a `tree_prefix` to draw."""
    children_by_parent_id: dict[str | None, list[TableRow]] = defaultdict(list)
    for sandbox in sorted(sandboxes, key=lambda sandbox: sandbox["startedAt"], reverse=True):
        parent_id = sandbox["ancestors"][-1] if sandbox["ancestors"] else None
        children_by_parent_id[parent_id].append(sandbox)
    # Use an explicit stack, because a chain of forks can exceed the recursion limit.
    pending = [(root, "", "") for root in children_by_parent_id[None]]
    while pending:
        sandbox, tree_prefix, child_indent = pending.pop()
        yield {**sandbox, "tree_prefix": tree_prefix}
        for index, child in enumerate(children_by_parent_id[sandbox["sandboxID"]]):
            connector, continuation = ("├─ ", "│  ") if index else ("└─ ", "   ")
            pending.append((child, child_indent + connector, child_indent + continuation))


@click.command("tree")
@options.sandbox_argument(required=False)
@options.output_option
def show_fork_tree(id_prefix: str | None, output_format: str | None) -> None:
    """Show sandboxes as a tree of forks."""
    client = NodeClient()
    if id_prefix is None:
        sandboxes = client.get("overview")["sandboxes"]
    else:
        sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
        sandboxes = client.get("sandboxes", sandbox_id, "tree")
    if not tables.is_json_output(output_format):
        sandboxes = list(_iterate_tree_rows(sandboxes))
    tables.print_items(sandboxes, _LIST_COLUMNS, output_format, _NO_SANDBOXES_MESSAGE)


def _print_log_entry(entry: TableRow, output_format: str | None) -> None:
    if tables.is_json_output(output_format):
        click.echo(json.dumps(entry))
    else:
        local_time = datetime.fromisoformat(entry["timestamp"]).astimezone()
        text = tables.format_single_line(f"{entry['level']:5} {entry['message']}")
        click.echo(f"{local_time:%F %T} {text}")


@click.command("logs")
@options.sandbox_argument()
@click.option("-f", "--follow", is_flag=True, help="Print new entries until the sandbox ends.")
@click.option("--console", is_flag=True, help="Print the tail of the kernel console instead.")
@options.output_option
def show_logs(id_prefix: str, follow: bool, console: bool, output_format: str | None) -> None:
    """Show a sandbox's lifecycle events and commands."""
    options.require_at_most_one(console=console, follow=follow)
    options.require_at_most_one(console=console, output=output_format)
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    if console:
        click.echo(strip_unprintable(client.get_text("sandboxes", sandbox_id, "console")), nl=False)
        return
    entries = client.get("sandboxes", sandbox_id, "logs")["logEntries"]
    last_timestamp = ""
    while True:
        new_entries = [entry for entry in entries if entry["timestamp"] > last_timestamp]
        for entry in new_entries:
            _print_log_entry(entry, output_format)
            last_timestamp = entry["timestamp"]
        if not follow:
            return
        time.sleep(_LOG_POLL_INTERVAL_SECONDS)
        start_ms = None
        if last_timestamp:
            start_ms = int(datetime.fromisoformat(last_timestamp).timestamp() * 1000) - 1
        try:
            entries = client.get("sandboxes", sandbox_id, "logs", start=start_ms)["logEntries"]
        except ApiResponseError as error:
            if error.status != 404:
                raise
            print_message(str(error))
            return


def _format_resource_usage_lines(overview: Any) -> list[str]:
    node = overview["node"]
    summary = (
        f"{node['running']} running, {node['paused']} paused. "
        f"The host has {format_size(node['memoryAvailable'])} of memory "
        f"and {format_size(node['diskAvailable'])} of disk space available."
    )
    sandboxes_by_usage = sorted(
        overview["sandboxes"],
        key=lambda sandbox: (-(sandbox["cpuUsedPct"] or 0), -sandbox["privateMemory"]),
    )
    return [summary, "", *tables.format_table(sandboxes_by_usage, _USAGE_COLUMNS)]


def _draw_usage_screen(overview: Any) -> None:
    lines = _format_resource_usage_lines(overview)
    max_line_count = shutil.get_terminal_size().lines - 1
    footer = "Press q to quit."
    if len(lines) > max_line_count:
        footer = f"{len(lines) - max_line_count} more rows. {footer}"
    screen = "\x1b[K\n".join([*lines[:max_line_count], footer])
    click.echo(f"\x1b[H{screen}\x1b[J", nl=False)


@click.command("top")
@click.option("--once", is_flag=True, help="Print the table once and exit.")
@options.output_option
def show_resource_usage(once: bool, output_format: str | None) -> None:
    """Monitor the CPU and memory usage of sandboxes.

    USED is the memory in use inside the guest. PRIVATE is the host memory that the sandbox does
    not share with other sandboxes. Press q to quit.
    """
    client = NodeClient()
    overview = client.get("overview")
    if tables.is_json_output(output_format):
        tables.print_json(overview)
        return
    if once or not terminal.has_terminal():
        click.echo("\n".join(_format_resource_usage_lines(overview)))
        return
    terminal.install_exit_signal_handlers()
    with terminal.use_unbuffered_terminal(raw=False):
        try:
            click.echo(_ENTER_FULL_SCREEN_SEQUENCE, nl=False)
            while True:
                _draw_usage_screen(overview)
                readable_fds, _, _ = select.select([0], [], [], _USAGE_REFRESH_INTERVAL_SECONDS)
                if readable_fds and os.read(0, 1) in _QUIT_KEYS:
                    return
                overview = client.get("overview")
        except KeyboardInterrupt:
            pass
        finally:
            click.echo(_EXIT_FULL_SCREEN_SEQUENCE, nl=False)


@click.command("tasks")
def show_tasks() -> None:
    """Show what each of the node's tasks is waiting for."""
    click.echo(strip_unprintable(NodeClient().get_text("tasks")), nl=False)
