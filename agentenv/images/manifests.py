"""Parses OCI and Docker manifests and image configurations.

These documents are untrusted input, so each is verified against its digest.
"""

import hashlib
import io
from typing import IO, Annotated, Any, Protocol

import cattrs
from attrs import field, frozen

from agentenv import validation
from agentenv.errors import ImageError, InvalidArgumentError
from agentenv.images.reference import DIGEST_PATTERN
from agentenv.mappings import drop_none_values
from agentenv.validation import json_key

MANIFEST_MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_ACCEPT_HEADERS = {
    "Accept": f"{MANIFEST_MEDIA_TYPE}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
}
OVERLAYBD_ANNOTATION_PREFIX = "containerd.io/snapshot/overlaybd/"
MAX_DOCUMENT_BYTES = 4 << 20
MAX_LAYERS = 255
_MAX_INDEX_DEPTH = 4
_MAX_PLATFORMS_IN_ERROR = 20
_SUPPORTED_PLATFORMS = "linux/amd64", "linux/amd64/v1", "linux/amd64/v2", ""
"""The platforms in order of preference. The empty string matches a manifest with no platform."""


def compute_digest(data: bytes) -> str:
    """Return the OCI digest of `data`, in the form `sha256:HEX`."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def compute_file_digest(file: Any) -> str:
    """Return the OCI digest of the whole binary `file`, and leave its position at the end."""
    file.seek(0)
    return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _validate_digest(_instance: object, _attribute: object, text: str) -> None:
    if not DIGEST_PATTERN.fullmatch(text):
        raise InvalidArgumentError(f"{text[:100]!r} is not a SHA-256 digest")


@frozen
class OciDescriptor:
    """A reference to a blob or a manifest, by digest and size in bytes."""

    digest: Annotated[str, json_key("digest")] = field(validator=_validate_digest)
    size: Annotated[int, json_key("size")] = field(
        validator=validation.make_range_validator(0, 1 << 50)
    )
    media_type: Annotated[str, json_key("mediaType")] = ""
    annotations: Annotated[dict[str, str], json_key("annotations")] = field(factory=dict)
    platform: Annotated[dict[str, Any], json_key("platform")] = field(factory=dict)

    def matches_digest(self, data: bytes) -> bool:
        """Return whether `data` has this descriptor's digest."""
        return compute_digest(data) == self.digest

    @property
    def is_overlaybd(self) -> bool:
        """Whether the blob is an overlaybd block layer instead of a tar layer."""
        return (
            f"{OVERLAYBD_ANNOTATION_PREFIX}blob-digest" in self.annotations
            or "overlaybd" in self.media_type
            or "zfile" in self.media_type
        )


@frozen
class OciManifest:
    """An image manifest (`config` and `layers`) or an image index (`manifests`)."""

    config: Annotated[OciDescriptor | None, json_key("config")] = None
    layers: Annotated[list[OciDescriptor], json_key("layers")] = field(factory=list)
    manifests: Annotated[list[OciDescriptor], json_key("manifests")] = field(factory=list)


@frozen
class OciRuntimeConfig:
    """The `config` object of an image configuration, with the defaults for processes."""

    environment: Annotated[tuple[str, ...], json_key("Env")] = ()
    user: Annotated[str, json_key("User")] = ""
    working_directory: Annotated[str, json_key("WorkingDir")] = ""
    labels: Annotated[dict[str, str], json_key("Labels")] = field(factory=dict)


@frozen
class OciRootFs:
    """The `rootfs` object of an image configuration, with the uncompressed layers' digests."""

    diff_ids: Annotated[tuple[str, ...], json_key("diff_ids")] = ()


@frozen
class OciImageConfig:
    """The fields of an OCI image configuration that the node uses."""

    architecture: Annotated[str, json_key("architecture")] = "amd64"
    os: Annotated[str, json_key("os")] = "linux"
    config: Annotated[OciRuntimeConfig, json_key("config")] = OciRuntimeConfig()
    rootfs: Annotated[OciRootFs, json_key("rootfs")] = OciRootFs()


class ImageSource(Protocol):
    """A registry, an OCI layout or an archive that provides one image. All methods block."""

    def resolve_digest(self) -> str:
        """Return the digest of the image's manifest or index."""

    def read_manifest(self, digest: str) -> bytes:
        """Return the manifest or index with `digest`. The caller must verify the digest."""

    def copy_blob(self, blob: OciDescriptor, file: IO[bytes]) -> None:
        """Write `blob` to the empty `file`. The caller must verify the digest."""


_converter: cattrs.Converter = validation.require_json_keys(
    validation.make_strict_converter(forbid_extra_keys=False)
)


def parse_json(data: bytes, description: str, expected_type: type = dict) -> Any:
    """Parse `data` as JSON, omitting object members that are null.

    Raises `ImageError`, which names `description`, unless the value is of `expected_type`.
    """
    try:
        value = validation.parse_json(data, drop_none_values)
    except ValueError:
        value = None
    if not isinstance(value, expected_type):
        raise ImageError(f"{description} is not valid JSON of type {expected_type.__name__}")
    return value


def parse_document[T](data: bytes, document_type: type[T], description: str) -> T:
    """Parse the JSON in `data` as a `document_type`, or raise `ImageError` with `description`."""
    try:
        return validation.structure_object(
            _converter, parse_json(data, description), document_type, description
        )
    except InvalidArgumentError as error:
        raise ImageError(str(error)) from None


def _format_platform(descriptor: OciDescriptor) -> str:
    components = (descriptor.platform.get(key) for key in ("os", "architecture", "variant"))
    return "/".join(map(str, filter(None, components)))


def _select_platform_manifest(candidates: list[OciDescriptor]) -> OciDescriptor:
    for platform in _SUPPORTED_PLATFORMS:
        for candidate in candidates:
            if _format_platform(candidate) == platform:
                return candidate
    platforms = ", ".join(map(_format_platform, candidates[:_MAX_PLATFORMS_IN_ERROR]))
    raise ImageError(f"the image is not available for linux/amd64, only for {platforms}")


def read_image_metadata(
    source: ImageSource, digest: str
) -> tuple[list[OciDescriptor], OciImageConfig]:
    """Return the layer descriptors and the configuration of the image with `digest`.

    If `digest` identifies an index, its linux/amd64 manifest is used. This function blocks. Raises
    `ImageError` if a document is corrupt or the image is not supported.
    """
    for _ in range(_MAX_INDEX_DEPTH):
        manifest_data = source.read_manifest(digest)
        if compute_digest(manifest_data) != digest:
            raise ImageError(f"the manifest does not match the digest {digest}")
        manifest = parse_document(manifest_data, OciManifest, "the manifest")
        if not manifest.manifests:
            break
        digest = _select_platform_manifest(manifest.manifests).digest
    if manifest.config is None or manifest.config.size > MAX_DOCUMENT_BYTES:
        raise ImageError("the image has no usable manifest in the OCI or Docker schema 2 format")
    if len(manifest.layers) > MAX_LAYERS:
        raise ImageError(f"the image has {len(manifest.layers)} layers; the limit is {MAX_LAYERS}")
    config_file = io.BytesIO()
    source.copy_blob(manifest.config, config_file)
    config_data = config_file.getvalue()
    if not manifest.config.matches_digest(config_data):
        raise ImageError(
            f"the image configuration does not match the digest {manifest.config.digest}"
        )
    image_config = parse_document(config_data, OciImageConfig, "the image configuration")
    platform = f"{image_config.os or 'linux'}/{image_config.architecture or 'amd64'}"
    if platform != "linux/amd64":
        raise ImageError(f"the image is not available for linux/amd64, only for {platform:.100}")
    return manifest.layers, image_config
