"""Pushes a snapshot's disk to a registry as an overlaybd image, which nodes can load lazily."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from agentenv.errors import ImageError
from agentenv.images import manifests
from agentenv.images.manifests import OVERLAYBD_ANNOTATION_PREFIX, OciDescriptor
from agentenv.images.registry import RegistryClient
from agentenv.images.registry_clients import RegistryClients
from agentenv.images.resolver import TEMPLATE_LABEL, ImageLogCallback
from agentenv.storage.formats import lsmt, zfile
from agentenv.storage.formats.lsmt import HEADER_BYTES
from agentenv.storage.formats.manifest import MAX_DISK_MB, MIB, Snapshot, TemplateDefaults
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.registry_layer import RegistryLayer
from agentenv.storage.layers.repack import iterate_extent_data, pack_entries
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.retry import check_cancelled


def _export_layer(layer: Layer) -> Iterator[bytes]:
    """Yield an LSMT file with the extents of `layer` that are in the root partition.

    The output does not depend on the layers above `layer`, so its digest is the same in every push.
    """
    extents = [(*entry, layer) for entry in layer.entries if entry.end <= MAX_DISK_MB * MIB]
    device_size = extents[-1][1] if extents else 0
    index_offset = HEADER_BYTES
    yield lsmt.encode_header(device_size)
    for chunk in iterate_extent_data(extents, check_cancelled):
        index_offset += len(chunk)
        yield bytes(chunk)
    yield lsmt.encode_index_and_trailer(pack_entries(extents), index_offset, device_size)


def _export_empty_layer(device_size: int) -> Iterator[bytes]:
    yield lsmt.encode_header(device_size)
    yield lsmt.encode_index_and_trailer([], HEADER_BYTES, device_size)


def _build_descriptor(file: IO[bytes]) -> OciDescriptor:
    digest = manifests.compute_file_digest(file)
    return OciDescriptor(digest, size=file.tell())


class ImagePusher:
    """Uploads an image to `target_registry`, skipping the blobs that the registry already has."""

    def __init__(
        self,
        registry_clients: RegistryClients,
        store: LayerStore,
        target_registry: RegistryClient,
        log: ImageLogCallback,
    ) -> None:
        self._registry_clients = registry_clients
        self._store = store
        self._target_registry = target_registry
        self._log = log

    def push_snapshot(self, snapshot: Snapshot, layers: list[Layer]) -> str:
        """Push the disk `layers` of `snapshot`, and return the digest of the image's manifest.

        This method blocks. The caller must hold references to `layers` until it returns.
        """
        if len(layers) >= manifests.MAX_LAYERS:
            raise ImageError(
                f"the disk has {len(layers)} layers; at most {manifests.MAX_LAYERS - 1} can be "
                "pushed"
            )
        layer_blobs = []
        for number, layer in enumerate(layers, 1):
            log_label = f"Layer {number} of {len(layers)}"
            if isinstance(layer, RegistryLayer):
                blob = self._copy_registry_layer(log_label, layer)
            else:
                blob = self._push_blob(log_label, zfile.compress_chunks(_export_layer(layer)))
            layer_blobs.append(blob)
        # The top layer determines the disk size, so an empty layer of that size is appended.
        size_layer = _export_empty_layer(snapshot.machine.disk_mb * MIB)
        layer_blobs.append(self._push_blob("Disk size layer", zfile.compress_chunks(size_layer)))
        config_blob = self._push_blob(
            "Image configuration", [_encode_image_config(snapshot.defaults, layer_blobs)]
        )
        manifest = _encode_manifest(config_blob, layer_blobs)
        self._target_registry.upload_manifest(manifest)
        return manifests.compute_digest(manifest)

    def _push_blob(self, log_label: str, chunks: Iterable[bytes]) -> OciDescriptor:
        with tempfile.TemporaryFile(dir=self._store.directory) as file:
            file.writelines(chunks)
            blob = _build_descriptor(file)
            if self._is_blob_missing(log_label, blob):
                self._target_registry.upload_blob(blob, file)
        return blob

    def _copy_registry_layer(self, log_label: str, layer: RegistryLayer) -> OciDescriptor:
        source_registry, blob = self._registry_clients.resolve_layer_address(layer.blob_address)
        if self._is_blob_missing(log_label, blob):
            with tempfile.TemporaryFile(dir=self._store.directory) as file:
                source_registry.copy_blob(blob, file)
                self._target_registry.upload_blob(blob, file)  # The registry verifies the digest.
        return blob

    def _is_blob_missing(self, log_label: str, blob: OciDescriptor) -> bool:
        """Return whether the target registry lacks `blob`, and log the result."""
        exists = self._target_registry.has_blob(blob.digest)
        status = "already exists" if exists else f"{blob.size / 1e6:.1f} MB"
        self._log(f"{log_label}: {status}")
        return not exists


def _encode_image_config(defaults: TemplateDefaults, layer_blobs: list[OciDescriptor]) -> bytes:
    commands = {"start": defaults.start_command, "ready": defaults.ready_command}
    labels = {f"{TEMPLATE_LABEL}.{name}": command for name, command in commands.items() if command}
    image_config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "User": defaults.user,
            "WorkingDir": defaults.workdir,
            "Env": [f"{name}={value}" for name, value in defaults.environment],
            "Labels": {TEMPLATE_LABEL: "1", **labels},
        },
        "rootfs": {"type": "layers", "diff_ids": [blob.digest for blob in layer_blobs]},
    }
    return json.dumps(image_config).encode()


def _encode_manifest(config_blob: OciDescriptor, layer_blobs: list[OciDescriptor]) -> bytes:
    def encode_descriptor(media_type_suffix: str, blob: OciDescriptor) -> dict[str, object]:
        media_type = f"application/vnd.oci.image.{media_type_suffix}"
        return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}

    def build_annotations(blob: OciDescriptor) -> dict[str, str]:
        values = {"blob-digest": blob.digest, "blob-size": str(blob.size), "version": "0.1.0"}
        return {OVERLAYBD_ANNOTATION_PREFIX + key: value for key, value in values.items()}

    manifest = {
        "schemaVersion": 2,
        "mediaType": manifests.MANIFEST_MEDIA_TYPE,
        "config": encode_descriptor("config.v1+json", config_blob),
        "layers": [
            encode_descriptor("layer.v1.tar", blob) | {"annotations": build_annotations(blob)}
            for blob in layer_blobs
        ],
    }
    return json.dumps(manifest).encode()
