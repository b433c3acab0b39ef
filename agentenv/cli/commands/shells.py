"""The commands that run shells and programs in sandboxes: `start`, `run`, `connect` and `exec`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import click

from agentenv.cli.client import name_resolution, terminal
from agentenv.cli.client.envd import EnvdClient
from agentenv.cli.client.http_client import ApiResponseError, NodeClient
from agentenv.cli.client.remote_process import RemoteCommand, RemoteProcess
from agentenv.cli.commands import creation, options
from agentenv.cli.ui.console import print_message, track_progress
from agentenv.errors import AgentEnvError

_MAX_COMMAND_TIMEOUT_SECONDS = 100 * 86400
# These exit codes follow the conventions of timeout(1), Docker and shells.
_EXIT_TIMED_OUT = 124
_EXIT_AGENTENV_ERROR = 125
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def _build_shell_command(
    user: str | None, workdir: str | None, environment: dict[str, str]
) -> RemoteCommand:
    return RemoteCommand(
        terminal.LOGIN_SHELL_ARGV, user, workdir, environment, tag=terminal.SHELL_TAG
    )


def _format_still_running_message(sandbox_id: str) -> str:
    return f"The sandbox runs until its timeout. Kill it now with `agentenv rm {sandbox_id}`."


def _attach_to_shell(
    envd: EnvdClient, command: RemoteCommand, existing_pid: int | None = None
) -> int:
    """Attach to `existing_pid`, or start the shell `command`, and return the shell's exit code."""
    action = "Reattached to the shell in" if existing_pid else "Opened a shell in"
    print_message(f"{action} {envd.id}. Press {terminal.DETACH_KEY_NAME} to detach.")
    try:
        if existing_pid:
            return terminal.reattach_process(envd, existing_pid)
        return terminal.run_with_pty(envd, command)
    except ApiResponseError as error:
        if error.status != "unavailable":
            raise
        print_message("")
        raise AgentEnvError(
            f"{error}; if `agentenv ls` still lists the sandbox, "
            f"reattach with `agentenv connect {envd.id}`"
        ) from None


def _run_shell_session(
    envd: EnvdClient,
    command: RemoteCommand,
    timeout_seconds: int | None,
    existing_pid: int | None = None,
) -> int:
    """Attach to a shell and return its exit code, or 0 if the user detaches.

    The sandbox's timeout is then extended to at least `timeout_seconds` from now.
    """
    timeout_seconds = timeout_seconds or creation.DEFAULT_TIMEOUT_SECONDS
    terminal.install_exit_signal_handlers()
    try:
        with envd.keep_alive(timeout_seconds):
            exit_code = _attach_to_shell(envd, command, existing_pid)
        message = _format_still_running_message(envd.id)
    except terminal.DetachedError:
        exit_code = 0
        message = f"\nDetached. Reattach with `agentenv connect {envd.id}`."
    envd.extend_timeout(timeout_seconds)
    print_message(message)
    return exit_code


def _parse_argv(arguments: tuple[str, ...], preceding_argument: str) -> Sequence[str]:
    """Return `arguments` without a leading "--". Reject a leading option as misplaced."""
    if arguments[:1] == ("--",):
        return arguments[1:]
    if arguments and arguments[0].startswith("-"):
        raise click.UsageError(f"option {arguments[0]!r} must come before {preceding_argument}")
    return arguments


@contextmanager
def _convert_errors_to_exit_codes() -> Iterator[None]:
    """Exit with a code that distinguishes a failure in the block from the command's own result."""
    terminal.install_exit_signal_handlers()
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:
        sys.exit(_EXIT_BROKEN_PIPE)
    except (AgentEnvError, OSError) as error:
        print_message(f"agentenv: {error}")
        is_timeout = isinstance(error, ApiResponseError) and error.status == "deadline_exceeded"
        sys.exit(_EXIT_TIMED_OUT if is_timeout else _EXIT_AGENTENV_ERROR)


@click.command("start")
@options.template_argument(default="base")
@click.option(
    "-d", "--detach", is_flag=True, help="Print the sandbox's ID instead of opening a shell."
)
@creation.add_sandbox_options
@options.key_value_option(
    "-e", "--env", "environment", help_text="Set an environment variable for the whole sandbox."
)
@options.user_option
@options.workdir_option
def start_sandbox(
    template: str,
    detach: bool,
    environment: dict[str, str],
    user: str | None,
    workdir: str | None,
    **option_values: Any,
) -> None:
    """Start a sandbox, and open a shell in it.

    TEMPLATE is a template or a snapshot. The default is `base`.
    """
    options.require_at_most_one(detach=detach, user=user)
    options.require_at_most_one(detach=detach, workdir=workdir)
    sandbox_options = creation.parse_sandbox_options(**option_values)
    if not detach:
        terminal.require_terminal("add --detach to start the sandbox without a shell")
    client = NodeClient()
    sandbox_id = creation.create_sandbox(client, template, sandbox_options, environment)
    if detach:
        click.echo(sandbox_id)
        return
    envd = EnvdClient(client, sandbox_id)
    command = _build_shell_command(user, workdir, environment={})
    sys.exit(_run_shell_session(envd, command, sandbox_options.timeout_seconds))


@contextmanager
def _delete_sandbox_on_exit(client: NodeClient, sandbox_id: str) -> Iterator[None]:
    """Delete the sandbox when the block exits, unless the user detached from its command."""
    is_detached = False
    try:
        yield
    except terminal.DetachedError:
        is_detached = True
        raise
    finally:
        if not is_detached:
            try:
                client.delete("sandboxes", sandbox_id)
            except ApiResponseError as error:
                if error.status != 404:
                    raise


def _run_attached(envd: EnvdClient, command: RemoteCommand, *, interactive: bool, tty: bool) -> int:
    if not tty:
        return terminal.run_with_pipes(envd, command, forward_stdin=interactive)
    if not interactive:
        return terminal.run_with_noninteractive_pty(envd, command)
    if command.argv == terminal.LOGIN_SHELL_ARGV:
        return _attach_to_shell(envd, command)
    return terminal.run_with_pty(envd, command)


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.template_argument()
@click.argument("arguments", metavar="[COMMAND]...", nargs=-1)
@click.option(
    "-d", "--detach", is_flag=True, help="Run COMMAND in the background; print the sandbox's ID."
)
@click.option("--rm", "remove_on_exit", is_flag=True, help="Kill the sandbox when COMMAND exits.")
@click.option("-i", "--interactive", is_flag=True, help="Forward stdin to COMMAND.")
@click.option("-t", "--tty", is_flag=True, help="Allocate a pseudo-terminal.")
@click.option(
    "-e",
    "--env",
    "environment",
    multiple=True,
    metavar="NAME[=VALUE]",
    callback=options.parse_environment_variables,
    help="Set an environment variable for the whole sandbox. NAME alone copies your own value.",
)
@options.user_option
@options.workdir_option
@creation.add_sandbox_options
def run_in_new_sandbox(
    template: str,
    arguments: tuple[str, ...],
    detach: bool,
    remove_on_exit: bool,
    interactive: bool,
    tty: bool,
    environment: dict[str, str],
    user: str | None,
    workdir: str | None,
    **option_values: Any,
) -> None:
    """Start a sandbox, and run a command in it.

    Options after TEMPLATE belong to COMMAND. Without COMMAND, a shell is opened. The exit code is
    that of COMMAND, or 125 if the node or the sandbox fails. Without --rm, the sandbox keeps
    running until its timeout.
    """
    argv = _parse_argv(arguments, preceding_argument="TEMPLATE")
    sandbox_options = creation.parse_sandbox_options(**option_values)
    if remove_on_exit:
        if detach:
            raise click.UsageError(
                "--rm and --detach cannot be used together, because the client must wait for "
                "COMMAND to exit; use --timeout to limit the sandbox's lifetime"
            )
        if sandbox_options.on_timeout == "pause":
            raise click.UsageError("--rm and --on-timeout pause cannot be used together")
        # The node then deletes the sandbox even if this process is killed first.
        sandbox_options = sandbox_options._replace(on_timeout="kill")
    if not (argv or detach) and (tty or not interactive):
        interactive = tty = True  # The shell uses the terminal, unless -i alone pipes it a script.
    has_command = bool(argv) or interactive or tty
    if not has_command and (user or workdir):
        raise click.UsageError("with --detach, --user and --workdir require COMMAND or --tty")
    command = RemoteCommand(
        argv or terminal.LOGIN_SHELL_ARGV,
        user,
        workdir,
        environment,  # Repeated here so that it overrides a pseudo-terminal's TERM and LANG.
        tag=terminal.SHELL_TAG if tty else None,
    )
    timeout_seconds = sandbox_options.timeout_seconds or creation.DEFAULT_TIMEOUT_SECONDS

    with _convert_errors_to_exit_codes():
        if interactive and tty and not detach:
            terminal.require_terminal("give a COMMAND without -t, or use -i alone to pipe input")
        client = NodeClient()
        sandbox_id = creation.create_sandbox(client, template, sandbox_options, environment)
        if detach:
            click.echo(sandbox_id)
            if has_command:
                envd = EnvdClient(client, sandbox_id)
                terminal.start_in_background(envd, command, stdin=interactive, use_pty=tty)
            return
        try:
            with _delete_sandbox_on_exit(client, sandbox_id) if remove_on_exit else nullcontext():
                envd = EnvdClient(client, sandbox_id)
                with envd.keep_alive(timeout_seconds):
                    exit_code = _run_attached(envd, command, interactive=interactive, tty=tty)
        except terminal.DetachedError:
            envd.extend_timeout(timeout_seconds)
            print_message(f"\nDetached. Reattach with `agentenv connect {sandbox_id}`.")
            if remove_on_exit:
                print_message("--rm now takes effect when the sandbox times out.")
            return
        if not remove_on_exit:
            with suppress(AgentEnvError):  # A failed renewal must not replace `exit_code`.
                envd.extend_timeout(timeout_seconds)
            if sys.stderr.isatty():
                print_message(_format_still_running_message(sandbox_id))
        sys.exit(exit_code)


@click.command("connect")
@options.sandbox_argument()
@click.option(
    "--new", "force_new_shell", is_flag=True, help="Open a new shell. -u, -w and -e imply this."
)
@options.timeout_option(
    "The minimum time from when you disconnect until the sandbox times out.  [default: 5m]"
)
@options.user_option
@options.workdir_option
@options.key_value_option(
    "-e", "--env", "environment", help_text="Set an environment variable for the shell."
)
def connect_to_sandbox(
    id_prefix: str,
    force_new_shell: bool,
    timeout_seconds: int | None,
    user: str | None,
    workdir: str | None,
    environment: dict[str, str],
) -> None:
    """Reattach to a sandbox's shell, or open a new one.

    A paused sandbox is resumed first.
    """
    terminal.require_terminal("use `agentenv exec` in scripts")
    client = NodeClient()
    sandbox_id = name_resolution.resolve_sandbox_id(client, id_prefix)
    with track_progress("Resuming"):
        client.post("v2", "sandboxes", sandbox_id, "connect", timeout=timeout_seconds)
    envd = EnvdClient(client, sandbox_id)
    needs_new_shell = force_new_shell or user or workdir or environment
    shell_pids = [] if needs_new_shell else RemoteProcess.find_pids_by_tag(envd, terminal.SHELL_TAG)
    existing_pid = shell_pids[-1] if shell_pids else None
    command = _build_shell_command(user, workdir, environment)
    sys.exit(_run_shell_session(envd, command, timeout_seconds, existing_pid))


@click.command("exec", context_settings={"allow_interspersed_args": False})
@options.sandbox_argument("running")
@click.argument("arguments", metavar="COMMAND...", nargs=-1, required=True)
@click.option("-t", "--tty", is_flag=True, help="Allocate a pseudo-terminal.")
@options.timeout_option("Kill the command after TIME.  [default: no limit]")
@options.user_option
@options.workdir_option
@options.key_value_option(
    "-e", "--env", "environment", help_text="Set an environment variable for the command."
)
def execute_command(
    id_prefix: str,
    arguments: tuple[str, ...],
    tty: bool,
    timeout_seconds: int | None,
    user: str | None,
    workdir: str | None,
    environment: dict[str, str],
) -> None:
    """Run a command in an existing sandbox.

    COMMAND is not interpreted by a shell. The exit code is that of COMMAND, or 124 if --timeout
    expires, or 125 if the node or the sandbox fails.
    """
    argv = _parse_argv(arguments, preceding_argument="SANDBOX")
    if not argv:
        raise click.UsageError("COMMAND is missing")
    if timeout_seconds and timeout_seconds > _MAX_COMMAND_TIMEOUT_SECONDS:
        raise click.UsageError("--timeout must be at most 100d; omit it to run without a limit")
    command = RemoteCommand(argv, user, workdir, environment, timeout_seconds)
    with _convert_errors_to_exit_codes():
        if tty:
            terminal.require_terminal("omit --tty")
        envd = EnvdClient(NodeClient(), id_prefix)
        try:
            with envd.keep_alive():
                sys.exit(_run_attached(envd, command, interactive=True, tty=tty))
        except terminal.DetachedError:
            print_message("\nDetached. The command is still running.")
