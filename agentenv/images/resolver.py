"""Resolves an image name to the disk layers and process defaults of a VM."""

import logging
import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Annotated

import attrs
import trio
from attrs import frozen

from agentenv import config
from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.errors import ImageError, StorageError, UpstreamUnreachableError
from agentenv.images import manifests
from agentenv.images.convert import ImageConverter
from agentenv.images.credentials import RegistryCredentials
from agentenv.images.local_source import LocalImageSource
from agentenv.images.manifests import (
    OVERLAYBD_ANNOTATION_PREFIX,
    ImageSource,
    OciDescriptor,
    OciRuntimeConfig,
)
from agentenv.images.reference import ImageReference
from agentenv.images.registry import MAX_RATE_LIMIT_WAIT_SECONDS, RegistryClient
from agentenv.images.registry_clients import RegistryClients, encode_layer_address
from agentenv.storage.database.build_cache import BuildCache, compute_cache_key
from agentenv.storage.formats.manifest import MIB, TemplateDefaults
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.registry_layer import RegistryLayer
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.retry import TransientError, retry_transient_errors
from agentenv.validation import json_key

logger = logging.getLogger(__name__)

ImageLogCallback = Callable[[str], None]
"""A function that receives one progress message of a pull or a push."""

TEMPLATE_LABEL = "agentenv.template"
"""The label of an image that was pushed from a template, and the prefix of related labels."""
_BUILT_IN_ALIASES = {"e2bdev/base": "template:base"}
_LOCAL_SOURCE_PREFIXES = "oci:", "oci-archive:", "docker-archive:"
_MAX_RECHECK_RATE_LIMIT_WAIT_SECONDS = 10
"""The longest wait for a rate limit during a tag lookup, if a cached image is the fallback."""


class TagRecheckPolicy(Enum):
    """Whether a tag that has a cached image is looked up in its registry again."""

    NEVER = auto()
    """Use the cached image."""
    BEST_EFFORT = auto()
    """Look up the tag, and use the cached image if the registry is unavailable."""
    ALWAYS = auto()
    """Look up the tag, and fail if the registry is unavailable."""


@frozen
class ResolvedImage:
    """An image whose layers are in the layer store."""

    layers: Annotated[tuple[str, ...], json_key("layers")]
    size_mb: Annotated[int, json_key("size_mb")]
    defaults: Annotated[TemplateDefaults, json_key("defaults")]
    is_template: Annotated[bool, json_key("is_template")] = False
    """Whether the image was made from a template, and therefore needs no setup script."""


@frozen
class UploadedArchive:
    """An archive that a client uploaded, stored as a single flat layer."""

    layers: Annotated[tuple[str], json_key("layers")]


def compute_upload_key(name: str) -> str:
    """Return the build cache key of the `UploadedArchive` with `name`."""
    return compute_cache_key("upload", name)


class ImageResolver:
    """Pulls images from registries, uploads and local files, and caches the results."""

    def __init__(
        self,
        settings: config.ImagesConfig,
        store: LayerStore,
        cache: BuildCache,
        registry_clients: RegistryClients,
    ) -> None:
        self.settings = settings
        self._store = store
        self._cache = cache
        self.registry_clients = registry_clients
        self._targets_by_alias = {
            ImageReference.from_string(alias): target
            for alias, target in (_BUILT_IN_ALIASES | settings.aliases).items()
        }
        self._lookup_times_by_key: dict[str, float] = {}
        """The start time of the latest lookup for each image name's cache key."""

    def resolve_alias(self, name: str) -> str:
        """Return the target of the alias `name`, or `name` if it is not an alias.

        Raises `ImageError` if `name` is a host path: only the operator's aliases may refer to one.
        """
        if name.startswith(_LOCAL_SOURCE_PREFIXES) and "/" in name.partition(":")[2][:2]:
            raise ImageError(
                f"image {name!r:.200} is a host path; use `agentenv pull` or an alias in "
                "[images.aliases]"
            )
        if name.startswith("upload:"):
            return name
        return self._targets_by_alias.get(ImageReference.from_string(name), name)

    async def pull_image(
        self,
        name: str,
        credentials: RegistryCredentials | None,
        empty_layer_name: str,
        references: LayerReferences,
        log: ImageLogCallback,
        *,
        recheck_policy: TagRecheckPolicy,
    ) -> ResolvedImage:
        """Return the image `name`, and add its layers to `references`.

        Tar layers are unpacked onto the empty file system in the layer `empty_layer_name`.
        Overlaybd layers are loaded lazily. Raises `ImageError` or `StorageError` with `name` in
        the message.
        """
        resolved_name = self.resolve_alias(name)
        requested_at = trio.current_time()
        if resolved_name != name:
            credentials = None  # They are valid only for the registry that the client specified.
        name_key = compute_cache_key("name", resolved_name, credentials and tuple(credentials))

        async def look_up_image(source: ImageSource, *, has_fallback: bool) -> ResolvedImage:
            if has_fallback and isinstance(source, RegistryClient):
                digest = await run_in_thread(
                    source.resolve_digest, _MAX_RECHECK_RATE_LIMIT_WAIT_SECONDS
                )
            else:
                digest = await run_in_thread(source.resolve_digest)
            # Registry layers store their repository and credentials, so the key includes both.
            origin = None
            if isinstance(source, RegistryClient):
                reference = source.reference
                origin = (
                    (reference.registry, reference.repository),
                    credentials and tuple(credentials),
                )
                if credentials:
                    self.registry_clients.record_credentials(reference, credentials)
            fetch_image = partial(
                self._fetch_image, source, digest, credentials, empty_layer_name, references, log
            )
            return await self._cache.get_or_create(
                compute_cache_key("image", digest, origin), ResolvedImage, references, fetch_image
            )

        try:
            source = self._create_source(resolved_name, credentials, references)
            async with self._cache.get_key_lock(name_key):
                cached_image = self._cache.get(name_key, ResolvedImage, references)
                should_skip_lookup = recheck_policy is TagRecheckPolicy.NEVER and isinstance(
                    source, RegistryClient
                )
                if cached_image and should_skip_lookup:
                    return cached_image
                fallback_image = (
                    cached_image if recheck_policy is TagRecheckPolicy.BEST_EFFORT else None
                )
                last_lookup_at = self._lookup_times_by_key.get(name_key, -math.inf)
                if fallback_image and last_lookup_at >= requested_at:
                    return fallback_image  # A lookup started while this call waited for the lock.
                self._lookup_times_by_key[name_key] = trio.current_time()
                try:
                    image = await look_up_image(source, has_fallback=fallback_image is not None)
                except (UpstreamUnreachableError, TransientError) as error:
                    if fallback_image is None:
                        raise
                    logger.warning("using cached image '%s' as its lookup failed: %s", name, error)
                    return fallback_image
                except BaseException:
                    del self._lookup_times_by_key[name_key]
                    raise
                return image if image == cached_image else await self._cache.put(name_key, image)
        except (ImageError, StorageError) as error:
            raise type(error)(f"image '{name}': {error}") from None

    def _create_source(
        self,
        resolved_name: str,
        credentials: RegistryCredentials | None,
        references: LayerReferences,
    ) -> ImageSource:
        transport, _, location_and_name = resolved_name.partition(":")
        location, _, image_name = location_and_name.partition(":")
        if transport == "upload":
            upload = self._cache.get(compute_upload_key(location), UploadedArchive, references)
            if not upload:
                raise ImageError("the archive has not been uploaded")
            return LocalImageSource(self._store.directory / upload.layers[0], image_name)
        if resolved_name.startswith(_LOCAL_SOURCE_PREFIXES) and "/" in location:
            return LocalImageSource(self._store.directory.parent / location, image_name)
        reference = ImageReference.from_string(resolved_name)
        return self.registry_clients.get_pull_client(reference, credentials)

    async def _fetch_image(
        self,
        source: ImageSource,
        digest: str,
        credentials: RegistryCredentials | None,
        empty_layer_name: str,
        references: LayerReferences,
        log: ImageLogCallback,
    ) -> ResolvedImage:
        blobs, image_config = await run_in_thread(manifests.read_image_metadata, source, digest)
        if any(blob.is_overlaybd for blob in blobs):
            log(f"The image has {len(blobs)} overlaybd layers, which are loaded on demand")
            layers, size_mb = await self._create_registry_layers(
                source, blobs, credentials, references
            )
        else:
            converter = ImageConverter(
                source, self._cache, references, self.settings.max_size_mb * MIB, log
            )
            rootfs = await converter.convert_layers(
                empty_layer_name, blobs, image_config.rootfs.diff_ids
            )
            layers, size_mb = rootfs.layers, rootfs.size_mb
        return ResolvedImage(
            layers,
            size_mb,
            _build_template_defaults(image_config.config),
            is_template=TEMPLATE_LABEL in image_config.config.labels,
        )

    async def _create_registry_layers(
        self,
        source: ImageSource,
        blobs: list[OciDescriptor],
        credentials: RegistryCredentials | None,
        references: LayerReferences,
    ) -> tuple[tuple[str, ...], int]:
        """Store each blob's address as a layer, and download only its index.

        Returns the layer names and the disk size in MiB.
        """
        if not isinstance(source, RegistryClient):
            raise ImageError("an overlaybd image can be used only from a registry")

        def initialize_layer(layer: RegistryLayer, blob: OciDescriptor) -> None:
            address = encode_layer_address(source.reference, blob, credentials)
            write_layer(layer, len(address), [WriteBatch.from_bytes(0, address)])
            retry_transient_errors(
                lambda: layer.entries, MAX_RATE_LIMIT_WAIT_SECONDS, backoff_seconds=()
            )

        layers = []
        async with open_task_group() as nursery:
            for blob in filter(_is_data_layer, blobs):
                layer = references.create_layer(".remote")
                assert isinstance(layer, RegistryLayer)
                layers.append(layer)
                nursery.start_soon(run_in_thread, initialize_layer, layer, blob)
        size_bytes = next((layer.device_size for layer in reversed(layers) if layer.device_size), 0)
        if not size_bytes:
            raise ImageError("no layer of the image specifies a disk size")
        return tuple(layer.name for layer in layers), math.ceil(size_bytes / MIB)


def _build_template_defaults(runtime_config: OciRuntimeConfig) -> TemplateDefaults:
    values_by_name = dict(
        entry.partition("=")[::2] for entry in runtime_config.environment if "\0" not in entry
    )
    defaults = TemplateDefaults(
        user=runtime_config.user or "root",
        workdir=runtime_config.working_directory or "/",
        environment=tuple((name, value) for name, value in values_by_name.items() if name),
    )
    if TEMPLATE_LABEL not in runtime_config.labels:
        return defaults
    return attrs.evolve(
        defaults,
        workdir=runtime_config.working_directory,
        start_command=runtime_config.labels.get(f"{TEMPLATE_LABEL}.start"),
        ready_command=runtime_config.labels.get(f"{TEMPLATE_LABEL}.ready"),
    )


def _is_data_layer(blob: OciDescriptor) -> bool:
    """Return False for an acceleration layer, and raise `ImageError` for an unsupported layer."""
    annotations = {
        key.removeprefix(OVERLAYBD_ANNOTATION_PREFIX): value
        for key, value in blob.annotations.items()
    }
    has_turbo_annotation = any(key.startswith(("turbo-", "fastoci")) for key in annotations)
    if has_turbo_annotation or "turbo" in annotations.get("version", ""):
        raise ImageError("the image is in overlaybd's turbo format, which is not supported")
    if annotations.get("acceleration-layer") == "yes":
        return False
    if not blob.is_overlaybd or annotations.get("blob-digest", blob.digest) != blob.digest:
        raise ImageError("the image has both overlaybd layers and layers in another format")
    file_system_type = annotations.get("blob-fs-type", "ext4")
    if file_system_type != "ext4":
        raise ImageError(f"blob-fs-type={file_system_type[:20]!r} is not supported; expected ext4")
    return True
