"""Selection of the node that commands use, and the environment variables for E2B's SDKs."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from agentenv.cli.client import credentials
from agentenv.cli.client.credentials import NodeCredentials
from agentenv.errors import HostError
from agentenv.state_directory import StateDirectory


def _format_node_not_running_error(state_directory: StateDirectory) -> str:
    return f"no node is running in {state_directory.path}; start one with `agentenv serve`"


def build_sdk_environment(state_directory: StateDirectory) -> dict[str, str]:
    """Return the variables that connect an E2B client to the node of `state_directory`.

    Raise `HostError` if that node is not running.
    """
    url = state_directory.read_client_url()
    if url is None:
        raise HostError(_format_node_not_running_error(state_directory))
    parsed_url = urlsplit(url)
    variables = {"E2B_API_KEY": state_directory.ensure_api_key()}
    if parsed_url.scheme == "https":
        variables["E2B_DOMAIN"] = parsed_url.netloc.removeprefix("api.")
    else:
        variables |= dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
        # Without E2B_DOMAIN, the SDK would send all other requests to E2B's cloud.
        variables["E2B_DOMAIN"] = f"localhost:{parsed_url.port}"
    if state_directory.ca_bundle_path.exists():
        variables |= dict.fromkeys(
            ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(state_directory.ca_bundle_path)
        )
    return variables


def _parse_sdk_environment(variables: Mapping[str, str], source: str) -> NodeCredentials | None:
    api_key = variables.get("E2B_API_KEY")
    domain = variables.get("E2B_DOMAIN")
    url = variables.get("E2B_API_URL") or (domain and f"https://api.{domain}")
    if not (api_key and url):  # An API key without a URL or a domain belongs to E2B's cloud.
        return None
    ca_file = variables.get("SSL_CERT_FILE") or None
    return NodeCredentials(url, api_key.strip(), ca_file, source).validate()


def find_node_credentials() -> NodeCredentials:
    """Return the credentials of the local node, the E2B_* variables or the credentials file.

    The first of these that exists is used. Raise `HostError` if none exists.
    """
    state_directory = StateDirectory.from_environment()
    local_credentials = None
    local_node_error = _format_node_not_running_error(state_directory)
    try:
        if state_directory.read_client_url():
            local_credentials = _parse_sdk_environment(
                build_sdk_environment(state_directory), source=str(state_directory.path)
            )
    except PermissionError:
        local_node_error = f"only root can read {state_directory.path}; use sudo"
    node_credentials = (
        local_credentials
        or _parse_sdk_environment(os.environ, source="the E2B_* variables")
        or credentials.load_credentials()
    )
    if not node_credentials:
        raise HostError(f"{local_node_error}, or configure a remote node with `agentenv auth`")
    return node_credentials


def configure_sdk(node_credentials: NodeCredentials) -> None:
    """Set this process's environment so that E2B's SDK uses `node_credentials`."""
    domain = urlsplit(node_credentials.url).netloc.removeprefix("api.")
    os.environ.update(
        E2B_API_KEY=node_credentials.api_key, E2B_API_URL=node_credentials.url, E2B_DOMAIN=domain
    )
    if node_credentials.ca_file:
        os.environ["SSL_CERT_FILE"] = node_credentials.ca_file
