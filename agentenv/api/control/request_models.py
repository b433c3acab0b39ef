"""The request bodies of the control plane, with E2B's field names, and their validation."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from attrs import field, frozen
from quart import g

from agentenv import validation
from agentenv.api.http import request_parsing
from agentenv.api.http.routing import ENVD_PORT
from agentenv.errors import InvalidArgumentError
from agentenv.mappings import drop_none_values
from agentenv.network.policy import EgressPolicy
from agentenv.sandbox.manager import MAX_FORK_COUNT
from agentenv.sandbox.record import IngressSettings
from agentenv.storage.formats.manifest import MAX_DISK_MB, MAX_DRIVES
from agentenv.templates.build_spec import ResourceSpec
from agentenv.templates.builder import ImageMount
from agentenv.validation import json_key, make_range_validator

MAX_BODY_BYTES = 1 << 19
_DEFAULT_TIMEOUT_SECONDS = 300
_LEGACY_DEFAULT_TIMEOUT_SECONDS = 15
_MAX_ENV_VAR_BYTES = 1 << 17
"""The limit of `execve` on one NAME=VALUE string. With a longer one, no command could start."""
_MIN_RETENTION_SECONDS = 3600
_MAX_RETENTION_SECONDS = 36525 * 86400  # 100 years

_RETENTION_VALIDATOR = make_range_validator(_MIN_RETENTION_SECONDS, _MAX_RETENTION_SECONDS)
_DISK_SIZE_VALIDATOR = make_range_validator(1024, MAX_DISK_MB)
_RESERVED_MOUNT_ROOTS = ((), ("dev",), ("proc",), ("sys",), ("run",))
"""The first path components that a mount path must not have. The empty tuple represents `/`."""
_HOST_PATTERN = re.compile(
    r"(?=.{1,300}$)[\w.-]+(:[0-9]{1,5})?|\[[0-9a-f:]+\](:[0-9]{1,5})?", re.ASCII
)


def _reject_unsupported_option(_: object, attribute: Any, value: object) -> None:
    """Reject an E2B option that this node does not implement, unless its `value` is empty."""
    if value not in (None, {}, [], {"tokens": {}}):
        raise InvalidArgumentError(f"{validation.get_json_key(attribute)} is not supported")


@frozen
class _EgressOptions:
    allow_out: Annotated[tuple[str, ...], json_key("allowOut")] = ()
    deny_out: Annotated[tuple[str, ...], json_key("denyOut")] = ()
    dns_servers: Annotated[tuple[str, ...] | None, json_key("dnsServers")] = None
    rules: Annotated[Any, json_key("rules")] = field(
        default=None, validator=_reject_unsupported_option
    )
    egress_proxy: Annotated[Any, json_key("egressProxy")] = field(
        default=None, validator=_reject_unsupported_option
    )

    @property
    def egress_policy(self) -> EgressPolicy:
        return EgressPolicy(self.allow_out, self.deny_out, self.dns_servers)


@frozen
class SetNetworkRequest(_EgressOptions):
    """The body of a request that replaces a sandbox's egress policy."""

    allow_internet_access: Annotated[bool | None, json_key("allow_internet_access")] = None


@frozen
class _NetworkOptions(_EgressOptions):
    allow_public_traffic: Annotated[bool | None, json_key("allowPublicTraffic")] = None
    expose_localhost_ports: Annotated[bool | None, json_key("exposeLocalhostPorts")] = None
    mask_request_host: Annotated[str | None, json_key("maskRequestHost")] = None
    https_ports: Annotated[tuple[int, ...], json_key("httpsPorts")] = ()

    def __attrs_post_init__(self) -> None:
        host = self.mask_request_host
        if host is not None and not _HOST_PATTERN.fullmatch(host.replace("${PORT}", "1")):
            raise InvalidArgumentError(
                "maskRequestHost must be HOST or HOST:PORT, and may use ${PORT}"
            )
        if not all(0 < port < 65536 and port != ENVD_PORT for port in self.https_ports):
            raise InvalidArgumentError(f"httpsPorts must be from 1 to 65535, and not {ENVD_PORT}")

    @property
    def ingress_settings(self) -> IngressSettings:
        return IngressSettings(
            is_public=self.allow_public_traffic,
            allows_loopback=self.expose_localhost_ports,
            host_header_override=self.mask_request_host,
            tls_ports=self.https_ports,
        )


@frozen
class _SizeOptions:
    cpu_count: Annotated[int | None, json_key("cpuCount")] = None
    memory_mb: Annotated[int | None, json_key("memoryMB")] = None


@frozen
class _AutoResumeOptions:
    enabled: Annotated[bool, json_key("enabled")] = False


@frozen(kw_only=True)
class CreateOptions(_SizeOptions):
    """The options that are common to creating a sandbox from a template and from an image."""

    timeout_seconds: Annotated[int | None, json_key("timeout")] = None
    metadata: Annotated[dict[str, str], json_key("metadata")] = field(factory=dict)
    env_vars: Annotated[dict[str, str], json_key("envVars")] = field(factory=dict)
    secure: Annotated[bool | None, json_key("secure")] = None
    auto_pause: Annotated[bool, json_key("autoPause")] = False
    auto_pause_memory: Annotated[bool, json_key("autoPauseMemory")] = True
    auto_resume: Annotated[_AutoResumeOptions, json_key("autoResume")] = _AutoResumeOptions()
    paused_retention_seconds: Annotated[int | None, json_key("pausedRetentionSeconds")] = field(
        default=None, validator=_RETENTION_VALIDATOR
    )
    allow_internet_access: Annotated[bool | None, json_key("allow_internet_access")] = None
    network: Annotated[_NetworkOptions, json_key("network")] = _NetworkOptions()
    mcp: Annotated[Any, json_key("mcp")] = None
    """The MCP options, which are ignored: the client starts the template's MCP gateway itself."""
    volume_mounts: Annotated[Any, json_key("volumeMounts")] = field(
        default=None, validator=_reject_unsupported_option
    )
    iam: Annotated[Any, json_key("iam")] = field(default=None, validator=_reject_unsupported_option)

    def __attrs_post_init__(self) -> None:
        if not self.auto_pause_memory and (self.auto_resume.enabled or not self.auto_pause):
            raise InvalidArgumentError(
                "autoPauseMemory can be false only if autoPause is true and autoResume is disabled"
            )
        for name, value in self.env_vars.items():
            if not name or "=" in name or "\0" in name + value:
                raise InvalidArgumentError(
                    f"envVars entry {name!r:.100} cannot be set in a process's environment"
                )
            if len(f"{name}={value}".encode()) >= _MAX_ENV_VAR_BYTES:
                raise InvalidArgumentError(
                    f"envVars entry {name!r:.100} exceeds Linux's limit of "
                    f"{_MAX_ENV_VAR_BYTES} bytes"
                )


@frozen(kw_only=True)
class CreateRequest(CreateOptions):
    """The body of a request that creates a sandbox from a template or snapshot."""

    template_id: Annotated[str, json_key("templateID")]


@frozen(kw_only=True)
class BatchCreateRequest(CreateRequest):
    """The body of a request that creates several sandboxes with the same options."""

    sandbox_count: Annotated[int, json_key("count")] = field(
        validator=make_range_validator(1, MAX_FORK_COUNT)
    )


@frozen
class _DriveSource:
    image: Annotated[str, json_key("image")]


@frozen
class _DriveOptions:
    drive_id: Annotated[str, json_key("driveID")]
    source: Annotated[_DriveSource, json_key("source")]
    read_only: Annotated[bool, json_key("readOnly")] = True
    mount_path: Annotated[str | None, json_key("mountPath")] = None
    sub_path: Annotated[str | None, json_key("subPath")] = None
    disk_size_mb: Annotated[int | None, json_key("diskSizeMB")] = field(
        default=None, validator=_DISK_SIZE_VALIDATOR
    )

    @property
    def mount(self) -> ImageMount:
        """The drive's mount. An invalid ID or path raises `InvalidArgumentError`."""
        mount_path = PurePosixPath(self.mount_path or f"/mnt/{self.drive_id}")
        sub_path = PurePosixPath(self.sub_path or ".")
        if not self.drive_id or "/" in self.drive_id:
            raise InvalidArgumentError("driveID must be a name without a slash")
        is_reserved_path = mount_path.parts[1:2] in _RESERVED_MOUNT_ROOTS
        if mount_path.root != "/" or ".." in mount_path.parts or is_reserved_path:
            raise InvalidArgumentError(
                "mountPath must be absolute, and outside /dev, /proc, /sys and /run"
            )
        if sub_path.is_absolute() or ".." in sub_path.parts or self.sub_path == "":
            raise InvalidArgumentError(
                "subPath must be a relative path that stays inside the drive"
            )
        return ImageMount(
            image=self.source.image,
            size_mb=self.disk_size_mb,
            path=str(mount_path),
            read_only=self.read_only,
            sub_path=self.sub_path or "",
        )


@frozen(kw_only=True)
class ColdCreateRequest(CreateOptions):
    """The body of a request that creates a sandbox from an OCI image."""

    image: Annotated[str, json_key("image")]
    auto_pause: Annotated[bool, json_key("autoPause")] = True
    allow_internet_access: Annotated[bool | None, json_key("allowInternetAccess")] = None
    disk_size_mb: Annotated[int | None, json_key("diskSizeMB")] = field(
        default=None, validator=_DISK_SIZE_VALIDATOR
    )
    attached_drives: Annotated[list[_DriveOptions], json_key("attachedDrives")] = field(
        factory=list
    )

    @property
    def mounts(self) -> list[ImageMount]:
        """The mounts of the attached drives. An invalid drive raises `InvalidArgumentError`."""
        mounts = [drive.mount for drive in self.attached_drives]
        if len(mounts) > MAX_DRIVES:
            raise InvalidArgumentError(
                f"attachedDrives can have {MAX_DRIVES} drives at most, not {len(mounts)}"
            )
        drive_ids = {drive.drive_id for drive in self.attached_drives}
        mount_paths = {mount.path for mount in mounts}
        if len(drive_ids) < len(mounts) or len(mount_paths) < len(mounts):
            raise InvalidArgumentError("each driveID and mountPath must be unique")
        return mounts

    @property
    def resource_spec(self) -> ResourceSpec:
        """The requested CPU count and memory size, with defaults for omitted values."""
        requested_size = {"cpu_count": self.cpu_count, "memory_mb": self.memory_mb}
        return ResourceSpec(**drop_none_values(requested_size))


@frozen
class ConnectRequest(_SizeOptions):
    """The body of a connect request, which resumes the sandbox if it is paused."""

    timeout_seconds: Annotated[int | None, json_key("timeout")] = None
    restore_memory: Annotated[bool, json_key("memory")] = True


@frozen
class ResumeRequest(ConnectRequest):
    """The body of E2B's legacy resume request."""

    auto_pause: Annotated[bool | None, json_key("autoPause")] = None


@frozen
class SetTimeoutRequest:
    """The body of a request that sets a sandbox's timeout."""

    timeout_seconds: Annotated[int, json_key("timeout")]


@frozen
class SetRetentionRequest:
    """The body of a request that sets how long a paused sandbox is kept. None means no limit."""

    paused_retention_seconds: Annotated[int | None, json_key("pausedRetentionSeconds")] = field(
        default=None, validator=_RETENTION_VALIDATOR
    )


@frozen
class PauseRequest:
    """The body of a pause request."""

    include_memory: Annotated[bool, json_key("memory")] = True
    require_healthy_guest: Annotated[bool, json_key("requireHealthyGuest")] = False


@frozen
class ForkRequest:
    """The body of a fork request."""

    timeout_seconds: Annotated[int | None, json_key("timeout")] = None
    child_count: Annotated[int, json_key("count")] = field(
        default=1, validator=make_range_validator(1, MAX_FORK_COUNT)
    )


@frozen
class CreateSnapshotRequest:
    """The body of a request that creates a snapshot of a sandbox."""

    name: Annotated[str | None, json_key("name")] = None
    include_memory: Annotated[bool, json_key("memory")] = True


@frozen
class TimeoutPolicy:
    """Applies the default and the maximum to the sandbox timeouts in requests."""

    max_seconds: int

    def resolve_timeout(
        self, requested_seconds: int | None, *, use_legacy_default: bool = False
    ) -> int:
        """Return `requested_seconds`, or the default timeout in seconds if it is None.

        Raises:
            InvalidArgumentError: `requested_seconds` is not from 1 to `max_seconds`.
        """
        if requested_seconds is None:
            default_seconds = (
                _LEGACY_DEFAULT_TIMEOUT_SECONDS if use_legacy_default else _DEFAULT_TIMEOUT_SECONDS
            )
            return min(default_seconds, self.max_seconds)
        if not 1 <= requested_seconds <= self.max_seconds:
            raise InvalidArgumentError(
                f"timeout must be from 1 to {self.max_seconds} seconds, "
                f"not {requested_seconds!r:.100}"
            )
        return requested_seconds


async def read_json(max_bytes: int = MAX_BODY_BYTES) -> Any:
    """Return the request's JSON. The first call reads the body, and caches the result."""
    if "json" not in g:
        g.json = request_parsing.parse_json(await request_parsing.read_body(max_bytes))
    return g.json


async def read_model[T](model_type: type[T]) -> T:
    """Parse the request's body as `model_type`, or raise `InvalidArgumentError`."""
    return request_parsing.structure_body(await read_json(), model_type)
