"""Object storage for the shared store, in S3 or in a directory. All calls block."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import batched
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from agentenv import config
from agentenv.atomic_files import sync_directory, write_atomically
from agentenv.errors import ServiceUnavailableError

MARKER_KEY = "mark"
"""The key of an empty object whose presence shows that a node uses its fleet's store."""
_S3_KEYS_PER_REQUEST = 1000


class Bucket(Protocol):
    """A set of objects whose keys have at most one slash.

    Every method raises `ServiceUnavailableError` if the store is unavailable.
    """

    def put_object(self, key: str, data: bytes) -> None:
        """Write an object atomically. It is on stable storage when this method returns."""

    def get_object(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        """Return an object, or its bytes in the (start, end) `span`, or None if it is missing."""

    def list_keys(self) -> list[str]:
        """Return all keys that contain a slash, which excludes `MARKER_KEY`."""

    def delete_objects(self, keys: Sequence[str]) -> None:
        """Delete the objects with `keys`, and ignore the missing ones."""


def open_bucket(store_config: config.StoreConfig, fleet_id: str) -> Bucket:
    """Return the bucket at the prefix `fleet_id` under `store_config.url`."""
    bucket_type = _S3Bucket if store_config.url.startswith("s3:") else _DirectoryBucket
    return bucket_type(store_config, fleet_id)


def _create_unavailable_error(url: str, reason: object) -> ServiceUnavailableError:
    return ServiceUnavailableError(
        f"the shared store {url} is unavailable: {reason!s:.400}",
        public_message="the shared store is unavailable",
    )


class _DirectoryBucket:
    """A bucket in a shared file system. While that is unmounted, its root directory is missing."""

    def __init__(self, store_config: config.StoreConfig, fleet_id: str) -> None:
        self._url = store_config.url
        self._root_directory = Path(unquote(urlsplit(store_config.url).path), fleet_id)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _create_unavailable_error(self._url, error) from None

    def put_object(self, key: str, data: bytes) -> None:
        path = self._root_directory / key
        with self._translate_errors():
            if not path.parent.exists():
                # Ancestors are not created, so this fails if the file system is unmounted.
                path.parent.mkdir(0o700, exist_ok=True)
            write_atomically(path, data)
            sync_directory(path.parent.parent)

    def get_object(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        with self._translate_errors():
            with suppress(FileNotFoundError), open(self._root_directory / key, "rb") as file:
                if not span:
                    return file.read()
                start, end = span
                return os.pread(file.fileno(), end - start, start)
            if key != MARKER_KEY:
                (self._root_directory / MARKER_KEY).stat()  # Raise if the store is unmounted.
        return None

    def list_keys(self) -> list[str]:
        with self._translate_errors():
            return [
                f"{path.name}/{file_name}"
                for path in self._root_directory.iterdir()
                if path.is_dir()
                for file_name in os.listdir(path)
            ]

    def delete_objects(self, keys: Sequence[str]) -> None:
        with self._translate_errors():
            for key in keys:
                (self._root_directory / key).unlink(missing_ok=True)


class _S3Bucket:
    def __init__(self, store_config: config.StoreConfig, fleet_id: str) -> None:
        # The import is deferred because obstore is large, and most nodes never need it.
        from obstore import exceptions, store

        url = urlsplit(store_config.url)
        s3_options: Any = {
            "endpoint": store_config.endpoint.rstrip("/"),
            "region": store_config.region,
            "access_key_id": store_config.access_key,
            "secret_access_key": store_config.secret_key,
        }
        self._url = store_config.url
        self._error_types = exceptions.BaseError, OSError, ValueError
        with self._translate_errors():
            self._client = store.S3Store(
                url.netloc,
                prefix=f"{url.path.strip('/')}/{fleet_id}".lstrip("/"),
                config={name: value for name, value in s3_options.items() if value},  # type: ignore[arg-type]
                client_options={"allow_http": True, "connect_timeout": "2s", "timeout": "30s"},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=3)},
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._error_types as error:
            reason = str(error).partition("\n\nDebug source")[0]
            raise _create_unavailable_error(self._url, reason) from None

    def put_object(self, key: str, data: bytes) -> None:
        with self._translate_errors():
            self._client.put(key, data, use_multipart=False)

    def get_object(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return bytes(self._client.get(key, options={"range": span} if span else {}).bytes())
        return None

    def list_keys(self) -> list[str]:
        with self._translate_errors():
            pages = self._client.list(chunk_size=_S3_KEYS_PER_REQUEST)
            keys = (metadata["path"] for page in pages for metadata in page)
            return [key for key in keys if "/" in key]

    def delete_objects(self, keys: Sequence[str]) -> None:
        with self._translate_errors():
            for batch in batched(keys, _S3_KEYS_PER_REQUEST, strict=False):
                self._client.delete(list(batch))
