"""The command aliases, and the arguments and options that several commands share."""

import os
import re
from collections.abc import Callable
from typing import Any

import click

from agentenv.cli.client import name_resolution

_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_COMMAND_BY_ALIAS = {
    "cn": "connect",
    "delete": "rm",
    "kill": "rm",
    "list": "ls",
    "snap": "snapshot",
    "snapshots": "snapshot",
    "templates": "template",
}

CommandDecorator = Callable[[Callable[..., None]], Callable[..., None]]


class AliasedGroup(click.Group):
    """A group that accepts aliases, and lists its commands in the order of their registration.

    A command's own name takes precedence over an alias.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            cmd_name = _COMMAND_BY_ALIAS.get(cmd_name, cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def parse_duration(text: str) -> int:
    """Return the seconds in a positive duration such as "90" or "5m", or raise `ValueError`."""
    match = re.fullmatch(r"([0-9]{1,9})([smhd]?)", str(text))
    if not (match and int(match[1])):
        raise ValueError(f"{text!r} is not a duration such as 90, 90s, 5m, 2h or 1d")
    return int(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _parse_key_value_pairs(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    for pair in pairs:
        if pair.find("=") < 1:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def parse_environment_variables(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    """Parse NAME=VALUE pairs. As in Docker, a NAME alone copies the client's variable if set."""
    pairs = []
    for value in values:
        if "=" in value or not value:
            pairs.append(value)
        elif value in os.environ:
            pairs.append(f"{value}={os.environ[value]}")
    return _parse_key_value_pairs(context, parameter, tuple(pairs))


def combine_options(*decorators: CommandDecorator) -> CommandDecorator:
    """Return one decorator that adds the options of `decorators`, in that order."""

    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def key_value_option(*declarations: str, help_text: str) -> CommandDecorator:
    """Declare a repeatable NAME=VALUE option, whose value is a dictionary."""
    return click.option(
        *declarations,
        multiple=True,
        metavar="NAME=VALUE",
        callback=_parse_key_value_pairs,
        help=help_text,
    )


def sandbox_argument(state: str | None = None, *, required: bool = True) -> CommandDecorator:
    """Declare SANDBOX as the parameter `id_prefix`. Completion offers the sandboxes in `state`."""
    return click.argument(
        "id_prefix",
        metavar="SANDBOX" if required else "[SANDBOX]",
        required=required,
        shell_complete=name_resolution.make_sandbox_completer(state),
    )


def sandboxes_argument(state: str | None = None) -> CommandDecorator:
    """Declare SANDBOX... as the parameter `id_prefixes`, with completion as for one sandbox."""
    return click.argument(
        "id_prefixes",
        metavar="SANDBOX...",
        nargs=-1,
        required=True,
        shell_complete=name_resolution.make_sandbox_completer(state),
    )


def template_argument(name: str = "template", **attributes: Any) -> CommandDecorator:
    """Declare an argument that is completed with the names of templates and snapshots."""
    return click.argument(name, shell_complete=name_resolution.complete_template, **attributes)


def timeout_option(help_text: str) -> CommandDecorator:
    """Declare --timeout as the parameter `timeout_seconds`."""
    return click.option(
        "--timeout", "timeout_seconds", type=parse_duration, metavar="TIME", help=help_text
    )


def require_at_most_one(**value_by_option: object) -> None:
    """Raise `click.UsageError` if several options are set. Each keyword is an option's name."""
    flags = [f"--{name.replace('_', '-')}" for name, value in value_by_option.items() if value]
    if len(flags) > 1:
        raise click.UsageError(f"{' and '.join(flags)} cannot be used together")


output_option = click.option(
    "-o",
    "--output",
    "output_format",
    type=click.Choice(["table", "json"]),
    help="The output format.  [default: table on a terminal, otherwise json]",
)
user_option = click.option(
    "-u", "--user", metavar="NAME", help="The user in the sandbox.  [default: the template's user]"
)
workdir_option = click.option(
    "-w", "--workdir", metavar="PATH", help="The working directory.  [default: the template's]"
)
cpus_option = click.option(
    "--cpus", "--cpu", "--cpu-count", "cpus", type=int, help="The number of CPUs."
)
memory_option = click.option(
    "--memory-mb", "--memory", "--mem", "memory_mb", type=int, help="The memory size, in MiB."
)
build_timeout_option = timeout_option("Stop waiting for the build after TIME.  [default: no limit]")
