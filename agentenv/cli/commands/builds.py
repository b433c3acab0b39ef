"""The `pull`, `build` and `push` commands, which create and publish templates."""

import json
import re
from pathlib import Path
from typing import Any

import click

from agentenv.cli.client import name_resolution
from agentenv.cli.client.build_status import BuildOptions
from agentenv.cli.client.http_client import NodeClient, build_url_path
from agentenv.cli.commands import options
from agentenv.cli.ui import console
from agentenv.errors import AgentEnvError
lazy from agentenv.cli.client import template_builds  # It loads E2B's SDK, which is slow to import.

_add_build_options = options.combine_options(
    options.cpus_option,
    options.memory_option,
    click.option("--free-disk-mb", type=int, help="The minimum free disk space, in MiB."),
    click.option(
        "--start-cmd",
        "start_command",
        help="A command that is already running when a sandbox starts from the template.",
    ),
    click.option(
        "--ready-cmd",
        "ready_command",
        help="Save the template once this command succeeds.  [default: 20 s after --start-cmd]",
    ),
    click.option(
        "--probe",
        "probe_port",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="Save the template once a process listens on this port.",
    ),
    click.option("-d", "--detach", is_flag=True, help="Exit once the build has started."),
    options.build_timeout_option,
)


def _parse_build_options(**option_values: Any) -> BuildOptions:
    build_options = BuildOptions(**option_values)
    options.require_at_most_one(
        ready_cmd=build_options.ready_command, probe=build_options.probe_port
    )
    options.require_at_most_one(detach=build_options.detach, timeout=build_options.timeout_seconds)
    return build_options


def derive_template_name(image: str) -> str:
    """Return the last component of an image's repository or path, as a valid template name."""
    location = re.sub(r"^(oci|oci-archive|docker-archive):([^:]*).*", r"\2", image)
    last_component = location.partition("@")[0].rstrip("/").rpartition("/")[2]
    name = last_component.partition(":")[0].removesuffix(".tar")
    return re.sub(r"[^a-z0-9_-]", "-", name.lower())


@click.command("pull")
@click.argument("image")
@click.option(
    "--name", metavar="NAME[:TAG]", help="The template's name.  [default: the image's name]"
)
@_add_build_options
def pull_image(image: str, name: str | None, **option_values: Any) -> None:
    """Create a template from an image.

    IMAGE is a registry reference, oci:DIRECTORY[:TAG] or docker-archive:FILE[:NAME]. The template
    has 2 CPUs and 1024 MiB by default.
    """
    build_options = _parse_build_options(**option_values, no_cache=True)
    template_builds.build_from_image(image, name or derive_template_name(image), build_options)


@click.command("build")
@click.argument("directory", type=click.Path(path_type=Path))
@click.option(
    "--name", metavar="NAME[:TAG]", help="The template's name.  [default: the directory's name]"
)
@click.option(
    "-f",
    "--file",
    "dockerfile",
    type=click.Path(path_type=Path),
    help="The Dockerfile.  [default: DIRECTORY/Dockerfile]",
)
@click.option("--no-cache", is_flag=True, help="Run every step, ignoring the build cache.")
@_add_build_options
def build_template(
    directory: Path, name: str | None, dockerfile: Path | None, **option_values: Any
) -> None:
    """Create a template from a Dockerfile.

    The template has 2 CPUs and 1024 MiB by default. `agentenv build code-interpreter-v1` builds
    the template for E2B's code interpreter.
    """
    build_options = _parse_build_options(**option_values)
    if directory.is_file():
        if dockerfile:
            raise click.UsageError(f"with --file, DIRECTORY must be a directory, not {directory}")
        dockerfile = directory
        directory = dockerfile.parent
    name = name or directory.resolve().name
    is_interpreter_name = str(directory) == template_builds.INTERPRETER_TEMPLATE_NAME
    if is_interpreter_name and not (dockerfile or directory.exists()):
        template_builds.build_interpreter(name, build_options)
        return
    dockerfile = dockerfile or directory / "Dockerfile"
    if not dockerfile.exists():
        raise AgentEnvError(f"{dockerfile} does not exist; specify a Dockerfile with --file")
    template_builds.build_from_dockerfile(directory, dockerfile, name, build_options)


@click.command("push")
@options.template_argument()
@click.argument("image")
def push_template(template: str, image: str) -> None:
    """Publish a template's disk as a lazily loaded image."""
    client = NodeClient()
    path = build_url_path("templates", name_resolution.resolve_template(client, template), "push")
    with (
        console.track_step_with_log(f"Pushing {template}") as report_progress,
        client.open_stream("POST", path, json.dumps({"image": image}).encode()) as response,
        client.translate_network_errors(),
    ):
        for event in map(json.loads, response):
            if "error" in event:
                raise AgentEnvError(event["error"])
            report_progress(event["message"])
            if "digest" in event:
                click.echo(console.strip_unprintable(event["digest"]))
                return
        raise AgentEnvError("the node closed the connection before the push finished")
