"""Template builds for `pull` and `build`, which are submitted to the node through E2B's SDK."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import e2b
import httpx

from agentenv.cli.client.build_status import BuildOptions, follow_build
from agentenv.cli.client.http_client import NodeClient
from agentenv.cli.client.node_discovery import configure_sdk
from agentenv.cli.ui import console
from agentenv.errors import AgentEnvError, InvalidArgumentError
from agentenv.mappings import drop_none_values

INTERPRETER_TEMPLATE_NAME = "code-interpreter-v1"
_INTERPRETER_PORT = 49999
_DEFAULT_READY_DELAY_MS = 20_000
_LOCAL_IMAGE_PREFIXES = "oci:", "oci-archive:", "docker-archive:"
# These are the versions in Debian 13, from which the `base` template is built.
GUEST_PYTHON_VERSION = "3.13"
_GUEST_GLIBC_MINOR = 41
_GUEST_PACKAGE_DIRECTORY = f"/usr/local/lib/python{GUEST_PYTHON_VERSION}/dist-packages"
_CHECK_GUEST_PYTHON_SCRIPT = (
    f"command -v python{GUEST_PYTHON_VERSION} ||"
    f" {{ echo 'the base template lacks Python {GUEST_PYTHON_VERSION};"
    " rebuild it with `agentenv setup --refresh` on the node' >&2; exit 1; }"
)
GUEST_PIP_OPTIONS = [
    "--only-binary=:all:",
    f"--python-version={GUEST_PYTHON_VERSION}",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, _GUEST_GLIBC_MINOR + 1)),
    "--platform=manylinux2014_x86_64",
]

BuildLogCallback = Callable[[str], None]


@contextmanager
def _open_sdk_session() -> Iterator[NodeClient]:
    """Configure the SDK for the node, and convert its exceptions to `AgentEnvError`."""
    client = NodeClient()
    # Check the connection first, because `NodeClient` gives more specific errors than the SDK.
    client.get("v2", "templates", limit=1)
    configure_sdk(client.credentials)
    try:
        yield client
    except httpx.TransportError as error:
        raise AgentEnvError(
            f"the node at {client.credentials.url} cannot be reached: {error}"
        ) from None
    except (e2b.BuildException, e2b.SandboxException, e2b.AuthenticationException) as error:
        raise AgentEnvError(str(error)) from None
    except ValueError as error:  # The SDK raises it for an invalid Dockerfile or COPY source.
        raise InvalidArgumentError(str(error)) from None


def _run_build(
    client: NodeClient,
    template: Any,
    template_name: str,
    report_progress: BuildLogCallback,
    build_options: BuildOptions,
) -> None:
    start_command, probe_port = build_options.start_command, build_options.probe_port
    ready_command = e2b.wait_for_port(probe_port) if probe_port else build_options.ready_command
    if start_command is not None:
        default_ready_command = (
            e2b.wait_for_timeout(_DEFAULT_READY_DELAY_MS) if start_command else "true"
        )
        template = template.set_start_cmd(start_command, ready_command or default_ready_command)
    elif ready_command:
        template = template.set_ready_cmd(ready_command)

    def report_log_entry(entry: e2b.LogEntry) -> None:
        if entry.level == "info":
            report_progress(entry.message)

    resources = drop_none_values(
        {
            "cpu_count": build_options.cpus,
            "memory_mb": build_options.memory_mb,
            "min_free_disk_mb": build_options.free_disk_mb,
        }
    )
    build = e2b.Template.build_in_background(
        template,
        template_name,
        skip_cache=build_options.no_cache,
        on_build_logs=report_log_entry,
        **resources,
    )
    if build_options.detach:
        report_progress(
            f"The build is running. Follow it with `agentenv template watch {template_name}`."
        )
    else:
        follow_build(
            client,
            build.template_id,
            build.build_id,
            report_progress,
            build_options.timeout_seconds,
        )
        report_progress(f"Start a sandbox from it with `agentenv start {template_name}`.")


def _upload_local_image(
    client: NodeClient, image: str, template_name: str, report_progress: BuildLogCallback
) -> str:
    """Upload the local `image`, and return the reference by which the node identifies it.

    The upload is needed even on the node's host, because a node never opens a client's path.
    """
    image_path, _, image_name = image.partition(":")[2].partition(":")
    with ExitStack() as stack:
        if Path(image_path).is_dir():
            file: Any = stack.enter_context(tempfile.TemporaryFile())
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                archive.add(image_path, ".")
            file.seek(0)
        else:
            file = stack.enter_context(open(image_path, "rb"))
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        size_bytes = file.tell()
        upload = client.get("templates", "base", "files", digest, template=template_name)
        if not upload["present"]:
            report_progress(f"Uploading {size_bytes / 1e6:.1f} MB")
            url = urlsplit(upload["url"])
            headers = {"Content-Length": str(size_bytes)}
            file.seek(0)
            stack.enter_context(client.open_stream("PUT", f"{url.path}?{url.query}", file, headers))
    return f"upload:{digest}:{image_name}"


def build_from_image(image: str, template_name: str, build_options: BuildOptions) -> None:
    """Build a template from `image`, which is a registry reference or a local image."""
    with (
        _open_sdk_session() as client,
        console.track_step_with_log(f"Pulling {image}") as report_progress,
    ):
        if not image.startswith(_LOCAL_IMAGE_PREFIXES) and Path(image).is_file():
            image = f"docker-archive:{image}"
        if image.startswith(_LOCAL_IMAGE_PREFIXES):
            image = _upload_local_image(client, image, template_name, report_progress)
        template = e2b.Template().from_image(image)
        _run_build(client, template, template_name, report_progress, build_options)


def build_from_dockerfile(
    context_directory: Path, dockerfile: Path, template_name: str, build_options: BuildOptions
) -> None:
    """Build a template from `dockerfile`, whose COPY sources are in `context_directory`."""
    with (
        _open_sdk_session() as client,
        console.track_step_with_log(f"Building {template_name}") as report_progress,
    ):
        builder = e2b.Template(file_context_path=context_directory.absolute())
        template = builder.from_dockerfile(dockerfile.read_text("utf-8-sig"))
        _run_build(client, template, template_name, report_progress, build_options)


def build_interpreter(template_name: str, build_options: BuildOptions) -> None:
    """Build the template for E2B's code interpreter.

    The client downloads the Python packages with its own pip settings and copies them into the
    template, so the guest needs no access to a package index.
    """
    if (
        build_options.start_command is not None
        or build_options.ready_command
        or build_options.probe_port
    ):
        raise InvalidArgumentError(
            f"{INTERPRETER_TEMPLATE_NAME} has its own start and ready commands; "
            "omit --start-cmd, --ready-cmd and --probe"
        )
    with (
        tempfile.TemporaryDirectory() as context_directory,
        as_file(files("agentenv.interpreter")) as source_directory,
        console.track_step_with_log(f"Building {template_name}") as report_progress,
    ):
        report_progress("Fetching IPython, pandas and matplotlib")
        package_directory = Path(context_directory, "packages")
        pip_command = [sys.executable, "-m", "pip", "install", "-qq", *GUEST_PIP_OPTIONS]
        pip_command.append(f"--target={package_directory}")
        pip_command.append(f"--requirement={source_directory}/requirements.txt")
        if exit_code := subprocess.run(pip_command).returncode:
            raise AgentEnvError(
                f"pip could not fetch the interpreter's packages (exit code {exit_code})"
            )
        shutil.rmtree(package_directory / "bin")  # The shebangs refer to the client's Python.
        shutil.copytree(source_directory, package_directory / "interpreter")
        template = (
            e2b.Template(file_context_path=context_directory)
            .from_template("base")
            .run_cmd(_CHECK_GUEST_PYTHON_SCRIPT)
            .copy("packages", _GUEST_PACKAGE_DIRECTORY)
        )
        build_options = build_options._replace(
            start_command="sudo python3 -m interpreter", probe_port=_INTERPRETER_PORT
        )
        with _open_sdk_session() as client:
            _run_build(client, template, template_name, report_progress, build_options)
