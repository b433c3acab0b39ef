"""The `setup`, `serve` and `env` commands, which act on this host's node."""

import shlex

import attrs
import click

from agentenv.cli.client.node_discovery import build_sdk_environment
from agentenv.cli.commands.platform_check import require_node_platform
from agentenv.cli.ui import console
from agentenv.mappings import drop_none_values
from agentenv.state_directory import StateDirectory
lazy from agentenv import log_handlers, node


@click.command("setup")
@click.option("--refresh", is_flag=True, help="Rebuild from Debian's current packages.")
def set_up_node(refresh: bool) -> None:
    """Build the guest kernel, tools drive and base template."""
    require_node_platform()
    state_directory = StateDirectory.from_environment()
    config = state_directory.load_config()
    # A running node has already completed its setup.
    if refresh or not state_directory.read_running_node_url():
        log_handlers.configure_logging()
        node.set_up_node(state_directory, config, console.track_step, refresh=refresh)
    click.echo(f"{state_directory.path} is set up.")


@click.command("serve")
@click.option(
    "--listen", metavar="HOST:PORT", help="Override api.listen.  [default: 127.0.0.1:8000]"
)
@click.option("--domain", metavar="NAME", help="Serve api.NAME and *.NAME over TLS.")
def run_node(**api_overrides: str | None) -> None:
    """Run the node, after running setup if necessary."""
    require_node_platform()
    state_directory = StateDirectory.from_environment()
    config = state_directory.load_config()
    api_config = attrs.evolve(config.api, **drop_none_values(api_overrides))
    config = attrs.evolve(config, api=api_config)
    log_handlers.configure_logging()
    node.run_node(state_directory, config, console.track_step)


@click.command("env")
def print_sdk_environment() -> None:
    """Print the exports that connect an E2B client to the node."""
    for name, value in build_sdk_environment(StateDirectory.from_environment()).items():
        click.echo(f"export {name}={shlex.quote(value)}")
