"""Parses image references, with the same syntax and defaults as Docker."""

import re
from typing import NamedTuple, Self

from agentenv.errors import ImageError

DOCKER_HUB = "docker.io"
DIGEST_PATTERN = re.compile(r"sha256:[0-9a-f]{64}")

_MAX_REFERENCE_LENGTH = 500
_PATH_COMPONENT_PATTERN = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST_PATTERN = re.compile(r"([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")
_REPOSITORY_VERSION_PATTERN = re.compile(
    rf"(?P<repository>{_PATH_COMPONENT_PATTERN}(?:/{_PATH_COMPONENT_PATTERN})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?"
    rf"(?:@(?P<digest>{DIGEST_PATTERN.pattern}))?",
    re.ASCII,
)


class ImageReference(NamedTuple):
    """The fully qualified name of an image in a registry."""

    registry: str
    repository: str
    tag_or_digest: str

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `[REGISTRY/]name[:TAG][@sha256:DIGEST]`, or raise `ImageError`.

        The default registry is Docker Hub, and the default tag is `latest`. A digest takes
        precedence over a tag.
        """
        name = text.removeprefix("docker://")
        host, slash, path = name.partition("/")
        if not (slash and ("." in host or ":" in host or host == "localhost")):
            host = DOCKER_HUB
            path = name
        match = (
            len(text) <= _MAX_REFERENCE_LENGTH
            and _HOST_PATTERN.fullmatch(host)
            and _REPOSITORY_VERSION_PATTERN.fullmatch(path)
        )
        if not match:
            raise ImageError(
                f"the image reference {text!r:.200} is not of the form "
                "[REGISTRY/]name[:TAG][@sha256:DIGEST]"
            )
        registry = normalize_registry_host(host)
        repository = match["repository"]
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["digest"] or match["tag"] or "latest")

    @property
    def has_digest(self) -> bool:
        """Whether `tag_or_digest` is a digest."""
        return ":" in self.tag_or_digest

    def __str__(self) -> str:
        separator = "@" if self.has_digest else ":"
        return f"{self.registry}/{self.repository}{separator}{self.tag_or_digest}"


def normalize_registry_host(address: str) -> str:
    """Return the canonical registry host for `address`, which is a host name or a URL."""
    host = address.lower().rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host
