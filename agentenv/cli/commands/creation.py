"""The sandbox options that `start` and `run` share, and the request that creates the sandbox."""

from typing import Any, NamedTuple

import click

from agentenv.cli.client import name_resolution
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.commands import options
from agentenv.cli.ui.console import track_progress

DEFAULT_TIMEOUT_SECONDS = 300


class SandboxOptions(NamedTuple):
    """The values of the options that `add_sandbox_options` declares."""

    is_cold_start: bool
    timeout_seconds: int | None
    on_timeout: str | None
    cpus: int | None
    memory_mb: int | None
    disk_mb: int | None
    metadata: dict[str, str]
    no_internet: bool


add_sandbox_options = options.combine_options(
    click.option(
        "--cold", "is_cold_start", is_flag=True, help="Treat TEMPLATE as an image in a registry."
    ),
    options.timeout_option(
        "The sandbox's timeout, which is renewed while you are attached.  [default: 5m]"
    ),
    click.option(
        "--on-timeout",
        type=click.Choice(["kill", "pause"]),
        help="The action at the timeout.  [default: kill, or pause with --cold]",
    ),
    options.cpus_option,
    options.memory_option,
    click.option(
        "--disk-size-mb",
        "--disk-mb",
        "disk_mb",
        type=int,
        help="The disk size, in MiB. Requires --cold.",
    ),
    options.key_value_option(
        "-m", "--metadata", help_text="Set a label, which `ls` shows and can filter by."
    ),
    click.option("--no-internet", is_flag=True, help="Block all outbound network traffic."),
)


def parse_sandbox_options(**option_values: Any) -> SandboxOptions:
    """Collect Click's `option_values`, and raise `click.UsageError` if they conflict."""
    sandbox_options = SandboxOptions(**option_values)
    if sandbox_options.disk_mb is not None and not sandbox_options.is_cold_start:
        raise click.UsageError("--disk-size-mb requires --cold; a template's disk size is fixed")
    return sandbox_options


def create_sandbox(
    client: NodeClient, template: str, sandbox_options: SandboxOptions, environment: dict[str, str]
) -> str:
    """Create a sandbox from `template`, which is an image for a cold start, and return its ID."""
    on_timeout = sandbox_options.on_timeout
    common_fields: dict[str, object] = {
        "cpuCount": sandbox_options.cpus,
        "memoryMB": sandbox_options.memory_mb,
        "envVars": environment,
        "metadata": sandbox_options.metadata,
        "autoPause": None if on_timeout is None else on_timeout == "pause",
        "allow_internet_access": False if sandbox_options.no_internet else None,
    }
    with track_progress(f"Starting {template}"):
        if sandbox_options.is_cold_start:
            sandbox = client.post(
                "sandboxes-cold",
                **common_fields,
                image=template,
                diskSizeMB=sandbox_options.disk_mb,
                timeout=sandbox_options.timeout_seconds or DEFAULT_TIMEOUT_SECONDS,
            )
        else:
            sandbox = client.post(
                "v2",
                "sandboxes",
                **common_fields,
                templateID=name_resolution.resolve_template(client, template),
                timeout=sandbox_options.timeout_seconds,
            )
    return str(sandbox["sandboxID"])
