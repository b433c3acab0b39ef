"""The commands that change the state of existing sandboxes."""

import sys
from collections.abc import Callable, Iterable

import click

from agentenv.cli.client import name_resolution
from agentenv.cli.client.envd import fetch_remaining_seconds
from agentenv.cli.client.http_client import ApiResponseError, NodeClient
from agentenv.cli.commands import options
from agentenv.cli.commands.creation import DEFAULT_TIMEOUT_SECONDS
from agentenv.cli.ui import tables
from agentenv.cli.ui.console import print_message, track_progress

_TIMEOUT_CAP_DETECTION_THRESHOLD_SECONDS = 30
"""A timeout that is shorter than requested by more than this was capped by the node."""
_SIGKILL_NAMES = "KILL", "SIGKILL", "9"

_tree_option = click.option(
    "--tree", "include_forks", is_flag=True, help="Also kill all of their descendant forks."
)


def apply_to_targets(
    progress_label: str, targets: Iterable[str], action: Callable[[str], Iterable[str]]
) -> None:
    """Call `action` for each of `targets`, and print the names that it returns.

    An error response does not stop the remaining targets, but makes the process exit with code 1.
    """
    has_failed = False
    for target in targets:
        try:
            with track_progress(f"{progress_label} {target}"):
                affected_names = action(target)
            for name in affected_names:
                click.echo(tables.format_single_line(name))
        except ApiResponseError as error:
            print_message(f"agentenv: {error}")
            has_failed = True
    if has_failed:
        sys.exit(1)


@click.command("pause")
@options.sandboxes_argument("running")
@click.option("--no-memory", is_flag=True, help="Save only the disk, so that a resume reboots.")
def pause_sandboxes(id_prefixes: tuple[str, ...], no_memory: bool) -> None:
    """Save sandboxes, and stop them until they are resumed."""
    client = NodeClient()

    def pause_sandbox(sandbox_id: str) -> list[str]:
        client.post("sandboxes", sandbox_id, "pause", memory=not no_memory)
        return [sandbox_id]

    sandbox_ids = name_resolution.resolve_sandbox_ids(client, id_prefixes)
    apply_to_targets("Pausing", sandbox_ids, pause_sandbox)


@click.command("resume")
@options.sandboxes_argument("paused")
@options.timeout_option("The minimum time until the sandboxes time out.  [default: 5m]")
@click.option("--reboot", is_flag=True, help="Boot from the disk, and discard the saved memory.")
def resume_sandboxes(
    id_prefixes: tuple[str, ...], timeout_seconds: int | None, reboot: bool
) -> None:
    """Resume paused sandboxes."""
    client = NodeClient()

    def resume_sandbox(sandbox_id: str) -> list[str]:
        if reboot:  # Unlike `connect`, the `resume` route rejects a sandbox that is running.
            new_timeout_seconds = timeout_seconds or DEFAULT_TIMEOUT_SECONDS
            client.post(
                "sandboxes", sandbox_id, "resume", timeout=new_timeout_seconds, memory=False
            )
        else:
            client.post("v2", "sandboxes", sandbox_id, "connect", timeout=timeout_seconds)
        return [sandbox_id]

    sandbox_ids = name_resolution.resolve_sandbox_ids(client, id_prefixes)
    apply_to_targets("Resuming", sandbox_ids, resume_sandbox)


@click.command("timeout")
@options.sandbox_argument("running")
@click.argument("timeout_seconds", metavar="TIME", type=options.parse_duration)
def set_timeout(id_prefix: str, timeout_seconds: int) -> None:
    """Set a sandbox's timeout, counted from now.

    TIME is a number of seconds, or a duration such as 5m, 2h or 1d.
    """
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    client.post("sandboxes", sandbox_id, "timeout", timeout=timeout_seconds)
    remaining_seconds = fetch_remaining_seconds(client, sandbox_id)
    if remaining_seconds < timeout_seconds - _TIMEOUT_CAP_DETECTION_THRESHOLD_SECONDS:
        duration = tables.format_duration(remaining_seconds)
        print_message(f"{sandbox_id} times out in {duration}, the maximum that the node allows.")
    else:
        print_message(f"{sandbox_id} times out in {tables.format_duration(timeout_seconds)}.")


def _delete_sandboxes(id_prefixes: Iterable[str], *, include_forks: bool) -> None:
    client = NodeClient()
    all_deleted_ids: set[str] = set()

    def delete_sandbox(sandbox_id: str) -> list[str]:
        if sandbox_id in all_deleted_ids:  # It was a descendant of an earlier argument.
            return []
        route_suffix = ["tree"] if include_forks else []
        deleted_ids = client.delete("sandboxes", sandbox_id, *route_suffix) or [sandbox_id]
        all_deleted_ids.update(deleted_ids)
        return deleted_ids

    sandbox_ids = name_resolution.resolve_sandbox_ids(client, id_prefixes)
    apply_to_targets("Killing", sandbox_ids, delete_sandbox)


@click.command("rm")
@options.sandboxes_argument()
@_tree_option
def remove_sandboxes(id_prefixes: tuple[str, ...], include_forks: bool) -> None:
    """Kill and delete sandboxes, running or paused."""
    _delete_sandboxes(id_prefixes, include_forks=include_forks)


@click.command("kill")
@options.sandboxes_argument()
@click.option(
    "-s", "--signal", "signal_name", metavar="SIGNAL", default="KILL", help="Must be KILL."
)
@_tree_option
def kill_sandboxes(id_prefixes: tuple[str, ...], signal_name: str, include_forks: bool) -> None:
    """Kill and delete sandboxes, as `rm` does.

    Unlike a Docker container, a killed sandbox cannot be restarted. Use `pause` to keep its state.
    """
    if signal_name.upper() not in _SIGKILL_NAMES:
        raise click.UsageError(
            f"--signal {signal_name} is not supported, because a sandbox has no main process; "
            "signal a process with `agentenv exec SANDBOX kill`"
        )
    _delete_sandboxes(id_prefixes, include_forks=include_forks)


@click.command("fork")
@options.sandbox_argument("running")
@click.option(
    "-n",
    "--count",
    "fork_count",
    type=int,
    default=1,
    show_default=True,
    help="The number of forks.",
)
@options.timeout_option("The timeout of each fork.  [default: 5m]")
def fork_sandbox(id_prefix: str, fork_count: int, timeout_seconds: int | None) -> None:
    """Copy a running sandbox, including its processes."""
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    with track_progress("Forking"):
        results = client.post(
            "sandboxes", sandbox_id, "fork", count=fork_count, timeout=timeout_seconds
        )
    for result in results:
        if "sandbox" in result:
            click.echo(result["sandbox"]["sandboxID"])
    if errors := [result["error"] for result in results if "error" in result]:
        message = f"{len(errors)} of {fork_count} forks failed: {errors[0]['message']}"
        raise ApiResponseError(errors[0]["code"], message, errors[0].get("error_code"))


@click.command("rollback")
@options.sandbox_argument()
@options.template_argument("snapshot")
def roll_back_sandbox(id_prefix: str, snapshot: str) -> None:
    """Restore a sandbox to a snapshot.

    The sandbox keeps its ID. Its files and processes are replaced by those of the snapshot.
    """
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    snapshot_id = name_resolution.resolve_template(client, snapshot)
    with track_progress("Rolling back"):
        client.post("sandboxes", sandbox_id, "rollback", snapshotID=snapshot_id)
    click.echo(sandbox_id)
