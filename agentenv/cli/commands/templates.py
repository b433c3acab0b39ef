"""The `template` and `snapshot` command groups."""

import click

from agentenv.cli.client import name_resolution
from agentenv.cli.client.build_status import follow_build
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.commands import options
from agentenv.cli.commands.sandboxes import apply_to_targets
from agentenv.cli.ui import console, tables
from agentenv.cli.ui.tables import TableColumns, format_duration, format_size, get_seconds_since
from agentenv.errors import AgentEnvError

_TEMPLATE_COLUMNS: TableColumns = {
    "NAME": lambda template: " ".join(template["aliases"]),
    "ID": lambda template: template["templateID"],
    "STATUS": lambda template: template["buildStatus"],
    "CPUS": lambda template: template["cpuCount"],
    "MEMORY": lambda template: format_size(template["memoryMB"] << 20),
    "DISK": lambda template: format_size(template["diskSizeMB"] << 20 or None),
    "AGE": lambda template: format_duration(get_seconds_since(template["updatedAt"])),
}
_SNAPSHOT_COLUMNS: TableColumns = {"SNAPSHOT": lambda snapshot: snapshot["snapshotID"]}

_names_argument = options.template_argument("names", metavar="NAME...", nargs=-1, required=True)


@click.group("template", cls=options.AliasedGroup)
def template_group() -> None:
    """List, watch and delete templates."""


@template_group.command("ls")
@options.output_option
def list_templates(output_format: str | None) -> None:
    """List templates, including snapshots."""
    templates = NodeClient().get_all_pages("v2", "templates")
    tables.print_items(templates, _TEMPLATE_COLUMNS, output_format, "There are no templates.")


@template_group.command("watch")
@options.template_argument()
@options.build_timeout_option
def watch_build(template: str, timeout_seconds: int | None) -> None:
    """Follow a template's latest build until it finishes."""
    client = NodeClient()
    name, _, tag = name_resolution.resolve_template(client, template).partition(":")
    # A build receives its tags only once it is ready, so any other build may be the one for `tag`.
    matching_builds = [
        build
        for build in client.get_all_pages("templates", name, "builds")
        if not tag or tag in build["tags"] or build["status"] != "ready"
    ]
    if not matching_builds:
        raise AgentEnvError(f"template '{name}' has no build with the tag '{tag}'")
    with console.track_step_with_log(f"Building {template}") as report_progress:
        follow_build(client, name, matching_builds[0]["buildID"], report_progress, timeout_seconds)


def _delete_templates(client: NodeClient, references: list[str]) -> None:
    def delete_template(reference: str) -> list[str]:
        client.delete("templates", reference)
        return [reference]

    apply_to_targets("Deleting", dict.fromkeys(references), delete_template)


@template_group.command("rm")
@_names_argument
def remove_templates(names: tuple[str, ...]) -> None:
    """Delete templates, or only one build with NAME:TAG."""
    client = NodeClient()
    _delete_templates(client, [name_resolution.resolve_template(client, name) for name in names])


@click.group("snapshot", cls=options.AliasedGroup)
def snapshot_group() -> None:
    """Create, list and delete snapshots."""


@snapshot_group.command("create")
@options.sandbox_argument("running")
@click.option(
    "--name", metavar="NAME[:TAG]", help="The snapshot's name. An existing snapshot is replaced."
)
@click.option("--no-memory", is_flag=True, help="Save only the disk.")
def create_snapshot(id_prefix: str, name: str | None, no_memory: bool) -> None:
    """Save a running sandbox for use with `start` and `rollback`."""
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    with console.track_progress("Creating a snapshot"):
        snapshot = client.post(
            "sandboxes", sandbox_id, "snapshots", name=name, memory=not no_memory
        )
    click.echo(snapshot["snapshotID"])


@snapshot_group.command("ls")
@click.option(
    "--sandbox",
    "--sandbox-id",
    "id_prefix",
    metavar="ID",
    shell_complete=name_resolution.make_sandbox_completer(),
    help="List only the snapshots of this sandbox.",
)
@options.output_option
def list_snapshots(id_prefix: str | None, output_format: str | None) -> None:
    """List snapshots, newest first."""
    client = NodeClient()
    sandbox_id = None
    if id_prefix is not None:
        sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    snapshots = client.get_all_pages("snapshots", sandboxID=sandbox_id)
    empty_message = "There are no snapshots. Create one with `agentenv snapshot create SANDBOX`."
    tables.print_items(snapshots, _SNAPSHOT_COLUMNS, output_format, empty_message)


@snapshot_group.command("rm")
@_names_argument
def remove_snapshots(names: tuple[str, ...]) -> None:
    """Delete snapshots, or only one version with NAME:TAG."""
    client = NodeClient()
    references = [name_resolution.resolve_template(client, name) for name in names]
    for reference in references:
        if not client.get("snapshots", name=reference):
            raise AgentEnvError(
                f"'{reference}' is not a snapshot; delete a template with `agentenv template rm`"
            )
    _delete_templates(client, references)
