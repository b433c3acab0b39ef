"""A node's URL and API key, and the file in which `agentenv auth` stores them."""

import json
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentenv.atomic_files import write_atomically
from agentenv.errors import InvalidArgumentError

_FORMAT_VERSION = 1


class NodeCredentials(NamedTuple):
    """The settings that a client needs to connect to one node."""

    url: str
    api_key: str
    ca_file: str | None
    """The CA bundle that verifies the node's certificate, or None for the system's CAs."""
    source: str
    """A description of where the settings were read from, for error messages."""

    def validate(self) -> NodeCredentials:
        """Return a copy whose `url` has no trailing slash.

        Raise `InvalidArgumentError` if `url` or `api_key` is malformed.
        """
        try:
            url = urlsplit(self.url)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and _is_ascii_token(self.url)) or set(self.url) & set("?#@"):
            raise InvalidArgumentError(
                f"{self.source}: {self.url!r} is not a URL of the form https://HOST:PORT"
            )
        if not _is_ascii_token(self.api_key):
            raise InvalidArgumentError(
                f"{self.source}: the API key must be printable ASCII without spaces, and not empty"
            )
        return self._replace(url=self.url.rstrip("/"))


def _is_ascii_token(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable() and " " not in text


def get_credentials_path() -> Path:
    """Return the path of the credentials file, under `XDG_CONFIG_HOME` or ~/.config."""
    config_directory = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_directory, "agentenv/credentials.json").absolute()


def _get_ca_file_path() -> Path:
    return get_credentials_path().with_name("trust.pem")


def load_credentials() -> NodeCredentials | None:
    """Return the stored credentials, or None if the file does not exist.

    Raise `InvalidArgumentError` if the file is unreadable, corrupt or in a newer format.
    """
    path = get_credentials_path()
    try:
        match json.loads(path.read_text("utf-8-sig")):
            case {"version": int(version)} if version > _FORMAT_VERSION:
                raise InvalidArgumentError(
                    f"{path} is from a newer agentenv (format version {version}); upgrade agentenv"
                )
            case {"version": 1, "url": str(url), "key": str(key), "trust": str() | None as ca_file}:
                return NodeCredentials(url, key, ca_file, source=str(path)).validate()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ValueError, RecursionError:
        pass
    raise InvalidArgumentError(f"{path} is corrupt; run `agentenv auth` again")


def save_credentials(node_credentials: NodeCredentials) -> None:
    """Write the credentials file, and a copy of the CA bundle if there is one."""
    path = get_credentials_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if node_credentials.ca_file:
        write_atomically(_get_ca_file_path(), Path(node_credentials.ca_file).read_bytes())
    document = {
        "version": _FORMAT_VERSION,
        "url": node_credentials.url,
        "key": node_credentials.api_key,
        "trust": str(_get_ca_file_path()) if node_credentials.ca_file else None,
    }
    write_atomically(path, f"{json.dumps(document, indent=2)}\n".encode())


def delete_credentials() -> None:
    """Delete the credentials file and the stored CA bundle, if they exist."""
    for path in get_credentials_path(), _get_ca_file_path():
        path.unlink(missing_ok=True)
