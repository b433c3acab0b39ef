"""The `auth` command, which stores, checks and deletes a node's credentials."""

import os
import sys

import click

from agentenv.cli.client import credentials
from agentenv.cli.client.credentials import NodeCredentials
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.client.node_discovery import find_node_credentials
from agentenv.cli.commands import options
from agentenv.cli.ui.console import print_message

_VERIFICATION_TIMEOUT_SECONDS = 30


def _prompt_for_value(prompt: str, default: str | None = None, *, is_secret: bool = False) -> str:
    """Prompt on a terminal, or read one line if stdin is a pipe."""
    if os.isatty(0):
        return str(click.prompt(prompt, default, hide_input=is_secret, err=True)).strip()
    line = sys.stdin.buffer.readline() if sys.stdin else b""
    return line.decode("utf-8-sig", "replace").strip() or default or ""


def _verify_credentials(node_credentials: NodeCredentials) -> None:
    NodeClient(node_credentials, _VERIFICATION_TIMEOUT_SECONDS).get("v2", "sandboxes", limit=1)


def _store_credentials(url: str | None, ca_file: str | None) -> None:
    url = url or _prompt_for_value("URL of the node", default="http://127.0.0.1:8000")
    if not ca_file and url.startswith("https:"):
        ca_file = os.environ.get("SSL_CERT_FILE") or None
    api_key = _prompt_for_value("API key", is_secret=True)
    new_credentials = NodeCredentials(url, api_key, ca_file, source="your input").validate()
    _verify_credentials(new_credentials)
    credentials.save_credentials(new_credentials)
    print_message(f"Stored in {credentials.get_credentials_path()}.")
    active_credentials = find_node_credentials()
    if active_credentials.url != new_credentials.url:
        print_message(
            f"Commands still use {active_credentials.url}, "
            f"from {active_credentials.source}, which takes precedence."
        )


@click.command("auth")
@click.option("--url", help="The node's URL, such as https://api.DOMAIN or http://HOST:8000.")
@click.option(
    "--ca",
    "ca_file",
    type=click.Path(exists=True, dir_okay=False),
    help="The CA certificate that the node generated.",
)
@click.option("--status", is_flag=True, help="Show which node is used, and test the connection.")
@click.option("--forget", is_flag=True, help="Delete the stored credentials.")
def manage_credentials(url: str | None, ca_file: str | None, status: bool, forget: bool) -> None:
    """Store a node's URL and API key.

    The command prompts for both, or reads them as lines from a pipe. `agentenv env` prints them on
    the node's host, where commands need no stored credentials.
    """
    options.require_at_most_one(status=status, forget=forget, url=url)
    options.require_at_most_one(status=status, forget=forget, ca=ca_file)
    if forget:
        credentials.delete_credentials()
    elif status:
        active_credentials = find_node_credentials()
        _verify_credentials(active_credentials)
        click.echo(f"{active_credentials.url}, from {active_credentials.source}")
    else:
        _store_credentials(url, ca_file)
