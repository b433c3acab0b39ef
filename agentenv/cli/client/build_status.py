"""The options of a template build, and polling of its status and log."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from agentenv.cli.client.http_client import NodeClient
from agentenv.errors import AgentEnvError

_POLL_INTERVAL_SECONDS = 0.1


class BuildOptions(NamedTuple):
    """The command-line options that `pull` and `build` share."""

    cpus: int | None
    memory_mb: int | None
    free_disk_mb: int | None
    start_command: str | None
    ready_command: str | None
    probe_port: int | None
    detach: bool
    timeout_seconds: int | None
    no_cache: bool


def follow_build(
    client: NodeClient,
    template: str,
    build_id: str,
    report_progress: Callable[[str], None],
    timeout_seconds: int | None = None,
) -> None:
    """Pass each line of a build's log to `report_progress` until the build finishes.

    Raise `AgentEnvError` if the build fails, or is still running after `timeout_seconds`.
    """
    log_offset = 0
    deadline = time.monotonic() + (timeout_seconds or math.inf)
    while True:
        build = client.get(
            "templates", template, "builds", build_id, "status", logsOffset=log_offset
        )
        log_entries = build["logEntries"]
        is_finished = build["status"] in ("ready", "error")
        log_offset += len(log_entries)
        for entry in log_entries:
            if entry["level"] == "info":  # An error entry would duplicate the exception below.
                report_progress(entry["message"])
        if not is_finished and time.monotonic() > deadline:
            raise AgentEnvError(
                f"the build is still running after {timeout_seconds} s; "
                f"follow it with `agentenv template watch {template}`"
            )
        if log_entries:
            continue
        if build["status"] == "error":
            raise AgentEnvError(build.get("reason", {}).get("message", "the build failed"))
        if is_finished:
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
