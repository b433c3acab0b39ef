"""The layout of the directory that contains one node's state."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from attrs import frozen

from agentenv import HOME_ENVIRONMENT_VARIABLE
from agentenv.atomic_files import write_atomically
from agentenv.errors import ConflictError, HostError

# `config` imports cattrs, which would slow down the start of client commands.
lazy from agentenv.config import Config, load_config

_DEFAULT_STATE_PATH = "/var/lib/agentenv"
_SYSTEM_CA_BUNDLE_PATH = Path("/etc/ssl/certs/ca-certificates.crt")


@frozen
class StateDirectory:
    """Provides the paths in a node's state directory, and manages its lock, URL and API key."""

    path: Path

    @classmethod
    def from_environment(cls) -> Self:
        """Return the directory that `AGENTENV_HOME` names, or the default if it is unset."""
        configured_path = os.environ.get(HOME_ENVIRONMENT_VARIABLE)
        return cls(Path(configured_path or _DEFAULT_STATE_PATH).absolute())

    @property
    def layers_directory(self) -> Path:
        """The directory of the layer store."""
        return self.path / "layers"

    @property
    def database_path(self) -> Path:
        return self.path / "records.db"

    @property
    def scratch_directory(self) -> Path:
        return self.path / "scratch"

    @property
    def bin_directory(self) -> Path:
        return self.path / "bin"

    @property
    def qemu_directory(self) -> Path:
        """The /usr tree of the QEMU that setup extracts if the host has no supported version."""
        return self.bin_directory / "qemu"

    @property
    def jails_directory(self) -> Path:
        return self.path / "jails"

    @property
    def has_run_firecracker(self) -> bool:
        """Whether a node has ever used Firecracker with this state directory.

        Every release creates `jails_directory` when it first uses Firecracker, and none removes it.
        """
        return self.jails_directory.exists()

    @property
    def chunks_directory(self) -> Path:
        return self.path / "chunks"

    @property
    def tls_directory(self) -> Path:
        return self.path / "tls"

    @property
    def ca_bundle_path(self) -> Path:
        """The CA bundle with which clients verify a generated certificate.

        It is outside the state directory, which clients have no permission to read.
        """
        return Path(f"/run/agentenv/{self.instance_id:016x}.pem")

    @property
    def activation_url_path(self) -> Path:
        """The URL file of a socket-activated node, which accepts connections even while stopped."""
        return self.path / "standing-url"

    @property
    def instance_id(self) -> int:
        """A 64-bit ID that distinguishes this node's devices and cgroups from other nodes'."""
        # The ID derives from the inode, because different containers use the same path.
        stat_result = self.path.stat()
        inode_identity = f"{stat_result.st_dev} {stat_result.st_ino}".encode()
        return int.from_bytes(hashlib.sha256(inode_identity).digest()[:8])

    @property
    def cgroup_name(self) -> str:
        return f"agentenv-{self.instance_id:016x}"

    def load_config(self) -> Config:
        """Load this directory's `config.toml`, with the overrides from the environment."""
        return load_config(self.path / "config.toml", os.environ)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory if necessary, and hold its exclusive lock during the block.

        Raises:
            ConflictError: Another process holds the lock.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path / "lock").open("a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(
                    f"another agentenv is using {self.path}; stop it, "
                    f"or set {HOME_ENVIRONMENT_VARIABLE} to a different directory"
                ) from None
            yield

    @contextmanager
    def publish_url(
        self, url: str, ca_certificate: bytes | None, *, is_socket_activated: bool
    ) -> Iterator[None]:
        """Write the node's `url` and `ca_certificate` to the files that local clients read.

        The URL file is locked during the block, which distinguishes it from a stale file that a
        crashed node left.
        """
        self._publish_ca_bundle(ca_certificate)
        if is_socket_activated:
            # A node must start on a full volume, so that it can free space.
            with suppress(OSError):
                write_atomically(self.activation_url_path, url.encode())
        else:
            self.activation_url_path.unlink(missing_ok=True)
        with (self.path / "url").open("w") as url_file:
            print(url, file=url_file, flush=True)
            fcntl.flock(url_file, fcntl.LOCK_EX)
            yield

    def _publish_ca_bundle(self, ca_certificate: bytes | None) -> None:
        if ca_certificate is None:
            self.ca_bundle_path.unlink(missing_ok=True)
            return
        self.ca_bundle_path.parent.mkdir(exist_ok=True)
        self.ca_bundle_path.parent.chmod(0o755)
        # A client that uses this bundle trusts no other, so it must include the system's CAs.
        has_system_bundle = _SYSTEM_CA_BUNDLE_PATH.exists()
        system_bundle = _SYSTEM_CA_BUNDLE_PATH.read_bytes() if has_system_bundle else b""
        write_atomically(self.ca_bundle_path, ca_certificate + system_bundle, mode=0o644)

    def read_client_url(self) -> str | None:
        """Return the URL of the running or socket-activated node, or None if there is neither."""
        with suppress(FileNotFoundError):
            return self.activation_url_path.read_text()
        return self.read_running_node_url()

    def read_running_node_url(self) -> str | None:
        """Return the URL of the node that uses this directory, or None if it is not running."""
        with suppress(FileNotFoundError), (self.path / "url").open() as url_file:
            try:
                fcntl.flock(url_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return url_file.read().strip()
        return None

    def ensure_api_key(self, configured_key: str = "") -> str:
        """Return the stored API key, which a non-empty `configured_key` replaces.

        If no key is stored or configured, this generates and stores one.

        Raises:
            HostError: The stored key is not one line of printable ASCII.
        """
        key_path = self.path / "api-key"
        configured_line = f"{configured_key}\n".encode()
        if configured_key and not (key_path.exists() and key_path.read_bytes() == configured_line):
            write_atomically(key_path, configured_line)
        if not key_path.exists():
            write_atomically(key_path, f"e2b_{secrets.token_hex(20)}\n".encode())
        api_key = key_path.read_text("utf-8-sig", errors="replace").strip()
        if not (api_key and api_key.isascii() and api_key.isprintable()):
            raise HostError(
                f"{key_path} must contain one line of ASCII; delete it to generate a new key"
            )
        return api_key
