"""Reads registry credentials from Docker's `config.json` and from Docker credential helpers."""

import base64
import json
import logging
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import ImageError
from agentenv.images.reference import DOCKER_HUB, normalize_registry_host
from agentenv.linux.scheduling import set_io_flusher
from agentenv.mappings import drop_none_values

log = logging.getLogger(__name__)

_NOT_FOUND_MESSAGE = "credentials not found in native keychain"
"""The stdout that Docker's protocol specifies for a helper with no credentials for a registry."""
_MAX_HELPER_OUTPUT_LENGTH = 1000
_HELPER_TIMEOUT_SECONDS = 30

REFRESH_TOKEN_USERNAME = "<token>"
"""The username that indicates that `password` is an OAuth refresh token."""


class RegistryCredentials(NamedTuple):
    """The credentials for a registry. The `repr` omits the password."""

    username: str
    password: str

    def __repr__(self) -> str:
        return f"RegistryCredentials({self.username!r})"


class _HelperExitError(ImageError):
    """A credential helper exited with a non-zero status and an error message."""


def iterate_node_credentials(registry: str) -> Iterator[RegistryCredentials | None]:
    """Yield the node's credentials for `registry`, or None for anonymous access.

    If a credential helper fails, public images remain usable: its error is raised only when the
    caller requests the next item, which means that anonymous access was denied.
    """
    try:
        credentials = find_docker_credentials(registry)
    except _HelperExitError as error:
        log.warning("trying %s anonymously: %s", registry, error)
        yield None
        raise ImageError(f"anonymous access is denied, and {error}") from None
    yield credentials


def find_docker_credentials(registry: str) -> RegistryCredentials | None:
    """Return the credentials that Docker's configuration has for the host `registry`, or None.

    Raises `ImageError` if the configuration is malformed or a credential helper fails.
    """
    config_path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    try:
        docker_config = json.loads(
            config_path.read_text("utf-8-sig").strip() or "{}", object_hook=drop_none_values
        )
        helpers_by_host = {
            normalize_registry_host(address): helper_name
            for address, helper_name in docker_config.get("credHelpers", {}).items()
        }
        auth_entries_by_host = {
            normalize_registry_host(address): entry
            for address, entry in docker_config.get("auths", {}).items()
        }
        entry = auth_entries_by_host.get(registry, {})
        if token := entry.get("identitytoken"):
            return RegistryCredentials(REFRESH_TOKEN_USERNAME, token)
        if entry.get("auth") and registry not in helpers_by_host:
            return RegistryCredentials(*base64.b64decode(entry["auth"]).decode().split(":", 1))
        if entry.get("username"):
            return RegistryCredentials(entry["username"], entry["password"])
        helper_name = helpers_by_host.get(registry) or docker_config.get("credsStore")
        return _run_credential_helper(helper_name, registry) if helper_name else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ImageError(f"{config_path} is not a valid Docker credential file: {error}") from None


def _run_credential_helper(helper_name: str, registry: str) -> RegistryCredentials | None:
    program = f"docker-credential-{helper_name}"
    server_url = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        # A lazy read calls this in a block server's thread, whose PR_SET_IO_FLUSHER flag the
        # helper must not inherit.
        with set_io_flusher(enabled=False):
            result = subprocess.run(
                [program, "get"],
                input=server_url.encode(),
                capture_output=True,
                timeout=_HELPER_TIMEOUT_SECONDS,
            )
        if result.returncode:
            stdout = result.stdout.decode(errors="replace").strip()
            stderr = result.stderr.decode(errors="replace").strip()
            if stdout == _NOT_FOUND_MESSAGE:
                return None
            message = "; ".join(
                text[-_MAX_HELPER_OUTPUT_LENGTH:] for text in (stdout, stderr) if text
            )
            raise _HelperExitError(
                f"{program} exited with status {result.returncode}: {message or 'no output'}"
            )
        fields = json.loads(result.stdout)
        return RegistryCredentials(fields["Username"], fields["Secret"])
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError, TypeError) as error:
        raise ImageError(
            f"the credential helper {program} in Docker's configuration failed: {error}"
        ) from None
