"""Creates and caches registry clients, and encodes the blob addresses of registry layers."""

import json
from collections.abc import Iterator
from functools import lru_cache, partial

from agentenv import config
from agentenv.errors import ImageError, StorageError
from agentenv.images.credentials import RegistryCredentials, iterate_node_credentials
from agentenv.images.manifests import OciDescriptor
from agentenv.images.reference import ImageReference
from agentenv.images.registry import RegistryClient
from agentenv.storage.formats.zfile import SeekableBlob
from agentenv.storage.layers.chunk_cache import ChunkCache

_ADDRESS_VERSION = 1
_MAX_CACHED_CLIENTS = 256


def encode_layer_address(
    reference: ImageReference, blob: OciDescriptor, credentials: RegistryCredentials | None
) -> bytes:
    """Return the contents of a registry layer's file, which `resolve_layer_address` parses."""
    fields = {
        "version": _ADDRESS_VERSION,
        "blob": str(reference._replace(tag_or_digest=blob.digest)),
        "size": blob.size,
        "login": credentials,
    }
    return json.dumps(fields).encode()


class RegistryClients:
    """The node's registry clients. Pull clients are cached, so that their tokens are reused."""

    def __init__(self, settings: config.ImagesConfig, chunk_cache: ChunkCache) -> None:
        self.settings = settings
        self._chunk_cache = chunk_cache
        self._get_cached_client = lru_cache(_MAX_CACHED_CLIENTS)(self._create_pull_client)
        self._latest_credentials_by_repository: dict[tuple[str, str], RegistryCredentials] = {}

    def get_pull_client(
        self, reference: ImageReference, credentials: RegistryCredentials | None
    ) -> RegistryClient:
        """Return a client that pulls `reference` with `credentials`, by default the node's."""
        return self._get_cached_client(reference, credentials, uses_stored_credentials=False)

    def record_credentials(
        self, reference: ImageReference, credentials: RegistryCredentials
    ) -> None:
        """Prefer `credentials` to those in stored layer addresses of the same repository."""
        self._latest_credentials_by_repository[reference.registry, reference.repository] = (
            credentials
        )

    def _create_pull_client(
        self,
        reference: ImageReference,
        credentials: RegistryCredentials | None,
        *,
        uses_stored_credentials: bool,
    ) -> RegistryClient:
        def provide_credentials() -> Iterator[RegistryCredentials | None]:
            if uses_stored_credentials:  # These may have expired, so others are tried too.
                repository_key = reference.registry, reference.repository
                latest_credentials = self._latest_credentials_by_repository.get(repository_key)
                yield from filter(None, [latest_credentials, credentials])
            elif credentials:
                yield credentials
                return
            yield from iterate_node_credentials(reference.registry)

        return RegistryClient(reference, provide_credentials, self.settings)

    def create_push_client(
        self, reference: ImageReference, credentials: RegistryCredentials | None
    ) -> RegistryClient:
        """Return a client that pushes `reference` with `credentials`, by default the node's."""

        def provide_credentials() -> Iterator[RegistryCredentials | None]:
            yield from (
                [credentials] if credentials else iterate_node_credentials(reference.registry)
            )

        return RegistryClient(reference, provide_credentials, self.settings, allow_push=True)

    def resolve_layer_address(self, address: bytes) -> tuple[RegistryClient, OciDescriptor]:
        """Return the client and the blob for an `address` from `encode_layer_address`.

        Raises `StorageError` if `address` is malformed or has a newer format version.
        """
        try:
            fields = json.loads(address)
            if fields["version"] > _ADDRESS_VERSION:
                raise ValueError(f"version={fields['version']} needs a newer agentenv")
            blob_reference = ImageReference.from_string(fields["blob"])
            credentials = RegistryCredentials(*fields["login"]) if fields["login"] else None
        except (ValueError, KeyError, TypeError, ImageError) as error:
            raise StorageError(f"the address of a registry layer is invalid: {error}") from None
        # The constant tag makes all blobs of a repository share one cached client.
        client = self._get_cached_client(
            blob_reference._replace(tag_or_digest="latest"),
            credentials,
            uses_stored_credentials=True,
        )
        return client, OciDescriptor(blob_reference.tag_or_digest, fields["size"])

    def open_remote_blob(self, address: bytes) -> SeekableBlob:
        """Return the blob at `address`, which is read on demand through the chunk cache."""
        client, blob = self.resolve_layer_address(address)
        return self._chunk_cache.open_blob(
            blob.digest, blob.size, partial(client.read_blob_range, blob)
        )
