"""The node's configuration.

The state directory's `config.toml` overrides the defaults in this module, and environment variables
override that file. The field names are the config keys, which the repository's `config.toml`
documents.
"""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, NewType
from urllib.parse import urlsplit

import attrs
from attrs import field, frozen

from agentenv import HOME_ENVIRONMENT_VARIABLE, validation
from agentenv.errors import InvalidArgumentError
from agentenv.validation import make_choice_validator, make_range_validator

ENVIRONMENT_PREFIX = "AGENTENV_"
_DOMAIN_PATTERN = re.compile(r"(?=.{1,220}$)([a-z0-9][a-z0-9-]{0,62}\.)*[a-z][a-z0-9-]{0,62}")


def _to_lowercase(text: str) -> str:
    return text.lower()


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT into the host, without any IPv6 brackets, and the port number."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise InvalidArgumentError(
            f"listen must be HOST:PORT, such as 127.0.0.1:8000, not {address!r}"
        )
    return host.strip("[]"), int(port)


def _validate_address(_instance: object, _attribute: object, address: str) -> None:
    split_address(address)


def _is_http_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _validate_optional_url(config_key: str, url: str) -> None:
    if url and not _is_http_url(url):  # The message omits `url`, which may contain credentials.
        raise InvalidArgumentError(f"{config_key} must be an http or https URL")


@frozen
class ApiConfig:
    """The `[api]` section: the listen address, TLS and the API key."""

    listen: str = field(default="127.0.0.1:8000", validator=_validate_address)
    domain: str = field(default="", converter=_to_lowercase)
    certificate: str = ""
    private_key: str = ""
    key: str = field(default="", repr=False)

    def __attrs_post_init__(self) -> None:
        if self.key and not re.fullmatch(r"[!-~]{32,}", self.key):
            raise InvalidArgumentError("key must have at least 32 ASCII characters, and no spaces")
        if self.domain and not _DOMAIN_PATTERN.fullmatch(self.domain):
            raise InvalidArgumentError(
                f"domain must be a DNS name without a scheme or port, not {self.domain!r}"
            )


@frozen
class NetworkConfig:
    """The `[network]` section: the private addresses that guests may connect to."""

    allow: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        for entry in self.allow:
            try:
                IPv4Network(entry, strict=False)
            except ValueError:
                raise InvalidArgumentError(
                    f"allow must contain IPv4 addresses or CIDR ranges, not {entry!r}"
                ) from None


@frozen
class SandboxConfig:
    """The `[sandbox]` section: the timeout limit and the admission limits."""

    max_timeout_seconds: int = field(default=86400, validator=make_range_validator(1, 10**9))
    max_running: int = field(default=0, validator=make_range_validator(0, 10**6))
    reserved_memory_mb: int = field(default=256, validator=make_range_validator(0, 1 << 30))
    reserved_disk_mb: int = field(default=512, validator=make_range_validator(0, 1 << 30))


@frozen
class PoolConfig:
    """The `[pool]` section: the pools of ready VMs and prespawned VMMs."""

    ready: int = field(default=4, validator=make_range_validator(0, 1024))
    spares: int = field(default=16, validator=make_range_validator(0, 1024))
    follow_seconds: int = field(default=60, validator=make_range_validator(0, 86400))


@frozen
class BaseTemplateConfig:
    """The `[base]` section: the base template's size and its Debian mirror."""

    cpus: int = field(default=1, validator=make_range_validator(1, 32))
    memory_mb: int = field(default=512, validator=make_range_validator(256, 1 << 18))
    max_cpus: int = field(default=0, validator=make_range_validator(0, 32))
    max_memory_mb: int = field(default=0, validator=make_range_validator(0, 1 << 18))
    disk_mb: int = field(default=8192, validator=make_range_validator(2048, 1 << 20))
    mirror: str = ""


@frozen
class ImagesConfig:
    """The `[images]` section: registries, image aliases and size limits."""

    aliases: dict[str, str] = field(factory=dict)
    mirrors: dict[str, str] = field(factory=dict)
    insecure: tuple[str, ...] = ()
    max_size_mb: int = field(default=65536, validator=make_range_validator(1, 1 << 19))
    lazy_cache_mb: int = field(default=20480, validator=make_range_validator(16, 1 << 30))


@frozen
class BuildsConfig:
    """The `[builds]` section: the concurrency, disk space and cache size of template builds."""

    parallel: int = field(default=4, validator=make_range_validator(1, 1024))
    free_disk_mb: int = field(default=8192, validator=make_range_validator(0, 1 << 19))
    cache_mb: int = field(default=20480, validator=make_range_validator(0, 1 << 30))


@frozen
class VmmConfig:
    """The `[vmm]` section: the choice of VMM."""

    kind: str = field(
        default="auto", validator=make_choice_validator("auto", "firecracker", "qemu")
    )
    firecracker: str = ""


@frozen
class DisksConfig:
    """The `[disks]` section: the choice of block front end."""

    front_end: str = field(default="auto", validator=make_choice_validator("auto", "ublk", "fuse"))


@frozen
class HooksConfig:
    """The `[hooks]` section: the webhook for sandbox starts and stops."""

    url: str = ""
    timeout_seconds: int = field(default=10, validator=make_range_validator(1, 600))

    def __attrs_post_init__(self) -> None:
        _validate_optional_url("url", self.url)


@frozen
class StoreConfig:
    """The `[store]` section: a fleet's shared store."""

    url: str = ""
    endpoint: str = ""
    region: str = ""
    access_key: str = ""
    secret_key: str = field(default="", repr=False)
    cache_mb: int = field(default=102400, validator=make_range_validator(0, 1 << 30))
    collect_seconds: int = field(default=3600, validator=make_range_validator(1, 10**8))

    def __attrs_post_init__(self) -> None:
        _validate_optional_url("endpoint", self.endpoint)
        if not re.fullmatch(r"|s3://[\w.-]+(/[^?#]*)?|file:///[^?#]+", self.url):
            raise InvalidArgumentError("url must be s3://BUCKET/PREFIX or file:///DIRECTORY")


Urls = NewType("Urls", tuple[str, ...])
"""URLs that are configured either as a list or as one comma-separated string."""


@frozen
class FleetConfig:
    """The `[fleet]` section: the connection to etcd, and this node's advertised URL."""

    etcd: Urls = Urls(())
    advertise: str = ""
    user: str = ""
    password: str = field(default="", repr=False)
    authority: str = ""
    certificate: str = ""
    private_key: str = ""
    lease_seconds: int = field(default=10, validator=make_range_validator(2, 600))

    def __attrs_post_init__(self) -> None:
        _validate_optional_url("advertise", self.advertise)
        if not all(map(_is_http_url, self.etcd)):
            raise InvalidArgumentError("each entry of etcd must be an http or https URL")
        if any("@" in url or urlsplit(url).path.strip("/") for url in (*self.etcd, self.advertise)):
            raise InvalidArgumentError(
                "URLs in etcd and advertise must not have credentials or a path"
            )


@frozen
class Config:
    """The complete configuration, with one field for each section."""

    api: ApiConfig = ApiConfig()
    sandbox: SandboxConfig = SandboxConfig()
    network: NetworkConfig = NetworkConfig()
    pool: PoolConfig = PoolConfig()
    base: BaseTemplateConfig = BaseTemplateConfig()
    images: ImagesConfig = ImagesConfig()
    builds: BuildsConfig = BuildsConfig()
    vmm: VmmConfig = VmmConfig()
    disks: DisksConfig = DisksConfig()
    hooks: HooksConfig = HooksConfig()
    store: StoreConfig = StoreConfig()
    fleet: FleetConfig = FleetConfig()


def _split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


_converter = validation.make_strict_converter()
_converter.register_structure_hook(
    Urls,
    lambda urls, _: _converter.structure(
        _split_list(urls) if isinstance(urls, str) else urls, tuple[str, ...]
    ),
)


def load_config(path: Path, environment: Mapping[str, str]) -> Config:
    """Load the TOML file at `path`, if it exists, and apply the overrides in `environment`.

    Raises:
        InvalidArgumentError: The file is unreadable, or a key or value is invalid.
    """
    try:
        sections = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        sections = {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    for section, table in sections.items():
        if not isinstance(table, dict):
            raise InvalidArgumentError(f"{path}: unknown key {section!r} outside a [section]")
    config = validation.structure_object(_converter, sections, Config, str(path))
    for variable, value in environment.items():
        if variable.startswith(ENVIRONMENT_PREFIX) and variable != HOME_ENVIRONMENT_VARIABLE:
            config = _apply_environment_override(config, variable, value)
    _check_fleet_config(config.store, config.fleet, config.api.key)
    return config


def _check_fleet_config(store: StoreConfig, fleet: FleetConfig, api_key: str) -> None:
    """Check the constraints between keys, which hold only after all overrides are applied."""
    has_fleet_settings = store != StoreConfig() or fleet != FleetConfig()
    if has_fleet_settings and not (store.url and fleet.etcd and api_key):
        raise InvalidArgumentError(
            "a fleet requires all three of store.url, fleet.etcd and api.key"
        )
    if bool(store.access_key) != bool(store.secret_key):
        raise InvalidArgumentError("store.access_key and store.secret_key must be set together")
    if (store.endpoint or store.region or store.access_key) and store.url.startswith("file:"):
        raise InvalidArgumentError(
            "store.endpoint, store.region, store.access_key and store.secret_key "
            "require an s3:// URL in store.url"
        )
    if fleet.password and not fleet.user:
        raise InvalidArgumentError("fleet.password requires fleet.user")
    if fleet.private_key and not fleet.certificate:
        raise InvalidArgumentError("fleet.private_key requires fleet.certificate")
    etcd_uses_tls = all(url.startswith("https:") for url in fleet.etcd)
    if (fleet.authority or fleet.certificate) and not etcd_uses_tls:
        raise InvalidArgumentError(
            "fleet.authority and fleet.certificate require https URLs in fleet.etcd"
        )


def _apply_environment_override(config: Config, variable: str, text: str) -> Config:
    """Return a copy of `config` in which the key that `variable` names is parsed from `text`."""
    section, _, key = variable.removeprefix(ENVIRONMENT_PREFIX).lower().partition("_")
    sections: dict[str, dict[str, Any]] = attrs.asdict(config)
    table = sections.get(section, {})
    if key not in table:
        raise InvalidArgumentError(f"{variable}: there is no setting {section}.{key}")
    if isinstance(table[key], tuple | list):
        table[key] = _split_list(text)
    elif isinstance(table[key], dict):
        entries = (entry.strip().partition("=") for entry in text.split(",") if entry)
        table[key] = {name: value for name, _, value in entries}
    else:
        is_integer = isinstance(table[key], int) and text.removeprefix("-").isdecimal()
        table[key] = int(text) if is_integer else text
    return validation.structure_object(_converter, sections, Config, variable)
