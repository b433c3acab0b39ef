"""The entry point and root group of the `agentenv` command.

Command modules use lazy imports for anything that is slow to load or requires Linux.
"""

import sys

import click
from click.shell_completion import get_completion_class

from agentenv.cli.commands import (
    auth,
    builds,
    doctor,
    inspection,
    local_node,
    nodes,
    sandboxes,
    service,
    shells,
    templates,
    transfers,
)
from agentenv.cli.commands.options import AliasedGroup
from agentenv.cli.ui import console
from agentenv.errors import AgentEnvError


@click.group(cls=AliasedGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agentenv", prog_name="agentenv")
def root_group() -> None:
    """MicroVM sandboxes for AI agents, behind the E2B API.

    `agentenv start` opens a shell in a new sandbox. Any unique prefix of an ID is accepted. A
    node's state and config.toml are in AGENTENV_HOME, by default /var/lib/agentenv.
    """


for _command in (
    shells.start_sandbox,
    shells.run_in_new_sandbox,
    shells.connect_to_sandbox,
    shells.execute_command,
    transfers.upload_files,
    transfers.download_files,
    transfers.copy_files,
    inspection.list_sandboxes,
    inspection.list_running_sandboxes,
    inspection.inspect_sandboxes,
    sandboxes.pause_sandboxes,
    sandboxes.resume_sandboxes,
    sandboxes.set_timeout,
    sandboxes.remove_sandboxes,
    sandboxes.kill_sandboxes,
    sandboxes.fork_sandbox,
    templates.snapshot_group,
    sandboxes.roll_back_sandbox,
    inspection.show_fork_tree,
    inspection.show_logs,
    inspection.show_resource_usage,
    builds.pull_image,
    builds.build_template,
    builds.push_template,
    templates.template_group,
    auth.manage_credentials,
    inspection.show_tasks,
    nodes.list_nodes,
    nodes.drain_node,
    service.install_service,
    service.uninstall_service,
    local_node.set_up_node,
    local_node.run_node,
    local_node.print_sdk_environment,
    doctor.diagnose_host,
):
    root_group.add_command(_command)


@root_group.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion_script(shell: str) -> None:
    """Print the shell completion script.

    It completes commands, IDs and names. Load it with: eval "$(agentenv completion bash)"
    """
    completion_class = get_completion_class(shell)
    assert completion_class
    completion = completion_class(
        root_group, ctx_args={}, prog_name="agentenv", complete_var="_AGENTENV_COMPLETE"
    )
    click.echo(completion.source())


def main() -> None:
    """Run the command line. An expected failure prints its message and exits with code 1."""
    try:
        root_group(prog_name="agentenv")
    except PermissionError as error:
        sys.exit(f"agentenv: {console.strip_unprintable(str(error))}; run the command with sudo")
    except (AgentEnvError, OSError) as error:
        sys.exit(f"agentenv: {console.strip_unprintable(str(error))}")
