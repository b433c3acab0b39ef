"""The `nodes` and `drain` commands, which manage the nodes of a fleet."""

import sys

import click

from agentenv.cli.client.http_client import NodeClient, build_url_path
from agentenv.cli.commands import options
from agentenv.cli.ui import tables
from agentenv.cli.ui.console import print_message, track_progress
from agentenv.cli.ui.tables import TableColumns, format_size
from agentenv.errors import AgentEnvError
from agentenv.state_directory import StateDirectory

_NODE_COLUMNS: TableColumns = {
    "ID": lambda node: node["id"],
    "NAME": lambda node: node["name"],
    "STATUS": lambda node: node["status"],
    "RUNNING": lambda node: node.get("sandboxCount"),
    "PAUSED": lambda node: node.get("sandboxPausedCount"),
    "FREE": lambda node: format_size(node.get("metrics", {}).get("memoryAvailableBytes")),
    "URL": lambda node: node.get("url"),
}


def _resolve_node_id(client: NodeClient, id_or_name: str) -> str:
    matching_ids = [
        node["id"] for node in client.get("nodes") if id_or_name in (node["id"], node["name"])
    ]
    if len(matching_ids) != 1:
        raise AgentEnvError(
            f"{len(matching_ids) or 'no'} nodes have the ID or name {id_or_name!r}; "
            "list the IDs with `agentenv nodes`"
        )
    return str(matching_ids[0])


@click.command("nodes")
@click.option(
    "--remove", "node_to_remove", metavar="NODE", help="Permanently remove a node that is down."
)
@options.output_option
def list_nodes(node_to_remove: str | None, output_format: str | None) -> None:
    """List the fleet's nodes."""
    client = NodeClient()
    if node_to_remove:
        client.delete("nodes", _resolve_node_id(client, node_to_remove))
    tables.print_items(client.get("nodes"), _NODE_COLUMNS, output_format, empty_message="")


@click.command("drain")
@click.argument("node", required=False)
@click.option("--undo", is_flag=True, help="Let the node accept work again.")
def drain_node(node: str | None, undo: bool) -> None:
    """Move all sandboxes off a node, and publish its builds.

    NODE defaults to this host's node. Running sandboxes continue on other nodes. The drained node
    accepts no work until it is restarted, or until you run the command with --undo.
    """
    if not (node or StateDirectory.from_environment().read_client_url()):
        raise click.UsageError("NODE is required, because no node is running on this host")
    client = NodeClient()
    path = build_url_path("nodes", _resolve_node_id(client, node) if node else "self", "drain")
    if undo:
        client.request_json("DELETE", path)
        return
    with track_progress("Draining"):
        result = client.request_json("POST", path)
    for failure in result["left"]:
        print_message(f"agentenv: {failure['id']} was not moved: {failure['reason']}")
    if result["left"]:
        sys.exit(1)
    print_message(f"Node {result['nodeID']} is empty, and can be stopped.")
