"""The platform check for the commands that run a node."""

import os

from agentenv.errors import HostError


def require_node_platform() -> None:
    """Raise `HostError` on a platform for which pyproject.toml omits the node's dependencies."""
    host = os.uname()
    if (host.sysname, host.machine) != ("Linux", "x86_64"):
        raise HostError(
            f"a node requires Linux on x86_64, but this host is {host.sysname} on {host.machine}; "
            "run the node on another host, and connect to it with `agentenv auth`"
        )
