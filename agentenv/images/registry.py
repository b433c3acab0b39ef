"""A blocking, thread-safe client for one repository in an OCI registry."""

import functools
import math
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain
from typing import IO, Any

import httpx
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.http import parse_date

from agentenv import config
from agentenv.addresses import is_loopback_host
from agentenv.errors import ImageError, UpstreamUnreachableError
from agentenv.images import manifests
from agentenv.images.credentials import (
    REFRESH_TOKEN_USERNAME,
    RegistryCredentials,
    iterate_node_credentials,
)
from agentenv.images.manifests import OciDescriptor
from agentenv.images.reference import (
    DIGEST_PATTERN,
    DOCKER_HUB,
    ImageReference,
    normalize_registry_host,
)
from agentenv.storage.retry import TransientError, check_cancelled, retry_transient_errors

CredentialProvider = Callable[[], Iterator[RegistryCredentials | None]]
"""A function that yields the credentials to try, in order. None means anonymous access."""

MAX_RATE_LIMIT_WAIT_SECONDS = 300
"""The total time for which one request waits for rate limits and `Retry-After`."""
_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_RATE_LIMIT_BACKOFF_SECONDS = 30
_TRANSIENT_STATUS_CODES = 408, 429, 500, 502, 503, 504
_UPLOAD_CHUNK_BYTES = 1 << 20
_MAX_TOKEN_RESPONSE_BYTES = 1 << 20
_MAX_ERROR_BODY_BYTES = 300


class _AccessDeniedError(ImageError):
    """A registry or its token service responded with status 401 or 403."""

    def __init__(
        self,
        message: str = "access is denied: the image does not exist or requires other credentials",
    ) -> None:
        super().__init__(message)


@functools.cache
def _get_http_client() -> httpx.Client:
    """Return the shared client, which drops `Authorization` on a redirect to another host."""
    return httpx.Client(
        follow_redirects=True,
        verify=ssl.create_default_context(),
        timeout=httpx.Timeout(20, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
        headers={"User-Agent": "agentenv", "Accept-Encoding": "identity"},
    )


def parse_retry_after(headers: httpx.Headers) -> float | None:
    """Return the delay in seconds, from 1 to 3600, or None without a valid `Retry-After`.

    An HTTP date is relative to the response's `Date`, so clock skew has no effect.
    """
    value = headers.get("Retry-After", "").strip()
    if value.isascii() and value.isdecimal():
        seconds = float(value)
    elif retry_time := parse_date(value):
        now = parse_date(headers.get("Date")) or datetime.now(UTC)
        seconds = (retry_time - now).total_seconds()
    else:
        return None
    return min(max(seconds, 1), _MAX_RETRY_AFTER_SECONDS)


def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > max_bytes:
            raise ImageError(f"the response from {response.url.host} exceeds {max_bytes} bytes")
    return bytes(body)


class _RegistryEndpoint:
    """A registry or one of its mirrors, with its authorization and rate limit state."""

    def __init__(
        self, url: str, repository: str, credential_provider: CredentialProvider, actions: str
    ) -> None:
        self.url = url
        self._repository = repository
        self._credential_provider = credential_provider
        self._scope = f"repository:{repository}:{actions}"
        self._auth_headers: dict[str, str] = {}
        self._retry_at = -math.inf
        self._retry_reason = ""
        self._rate_limit_backoff_seconds = 1

    def _check_transient_status(self, response: httpx.Response, server_name: str) -> None:
        """Raise `TransientError` for a retryable status, and record the delay that it implies."""
        if (status := response.status_code) not in _TRANSIENT_STATUS_CODES:
            return
        delay_seconds = parse_retry_after(response.headers)
        condition = "is rate limiting requests" if status == 429 else "is unavailable"
        header = f", Retry-After: {response.headers['Retry-After'][:40]}" if delay_seconds else ""
        reason = f"{server_name} {condition} (HTTP {status}{header})"
        if status == 429 and not delay_seconds:
            delay_seconds = self._rate_limit_backoff_seconds
            self._rate_limit_backoff_seconds = min(
                2 * delay_seconds, _MAX_RATE_LIMIT_BACKOFF_SECONDS
            )
        if delay_seconds:
            self._retry_reason = reason
            self._retry_at = max(self._retry_at, time.monotonic() + delay_seconds)
        raise TransientError(reason, delay_seconds, allows_backoff=not delay_seconds)

    @contextmanager
    def send_request(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body_factory: Callable[[], Any] = bytes,
    ) -> Iterator[httpx.Response]:
        """Send an authenticated request, and yield the streaming response.

        `path` is relative to the repository, or an absolute URL. Raises `TransientError` for a
        retryable status, and without sending a request while a `Retry-After` delay is in effect.
        """
        if (delay_seconds := self._retry_at - time.monotonic()) > 0:
            raise TransientError(self._retry_reason, delay_seconds, allows_backoff=False)
        url = httpx.URL(f"{self.url}/v2/{self._repository}/").join(path)
        is_same_host = url.netloc == httpx.URL(self.url).netloc
        candidate_credentials = self._credential_provider()
        while True:
            auth_headers = self._auth_headers if is_same_host else {}
            with _get_http_client().stream(
                method, url, headers=headers | auth_headers, content=body_factory()
            ) as response:
                self._check_transient_status(response, self.url)
                # Some registries respond to an expired token with 403 instead of 401.
                is_token_stale = response.status_code == 403 and bool(auth_headers)
                needs_authentication = response.status_code == 401 or is_token_stale
                if not needs_authentication or response.url.netloc != url.netloc:
                    self._rate_limit_backoff_seconds = 1
                    yield response
                    return
                challenge = WWWAuthenticate.from_header(response.headers.get("WWW-Authenticate"))
            if is_token_stale:
                self._auth_headers = {}
                continue
            for credentials in candidate_credentials:
                with suppress(_AccessDeniedError):
                    self._update_auth_headers(challenge, credentials)
                    break
            else:
                raise _AccessDeniedError

    def _update_auth_headers(
        self, challenge: WWWAuthenticate | None, credentials: RegistryCredentials | None
    ) -> None:
        if challenge and challenge.type == "bearer":
            self._auth_headers = {
                "Authorization": f"Bearer {self._fetch_token(challenge, credentials)}"
            }
        elif credentials:
            request = next(httpx.BasicAuth(*credentials).auth_flow(httpx.Request("GET", self.url)))
            self._auth_headers = {"Authorization": request.headers["Authorization"]}

    def _fetch_token(
        self, challenge: WWWAuthenticate, credentials: RegistryCredentials | None
    ) -> str:
        realm = challenge.get("realm") or ""
        parameters = {"scope": self._scope}
        if service := challenge.get("service"):
            parameters["service"] = service
        if not realm.startswith(("https://", self.url.partition("//")[0])):
            raise ImageError(
                f"{self.url} requests credentials at realm={realm!r:.200}, which does not use HTTPS"
            )
        if credentials and credentials.username == REFRESH_TOKEN_USERNAME:
            form = parameters | {
                "grant_type": "refresh_token",
                "refresh_token": credentials.password,
                "client_id": "agentenv",
            }
            token_request = _get_http_client().stream("POST", realm, data=form)
        else:
            token_request = _get_http_client().stream(
                "GET", httpx.URL(realm).copy_merge_params(parameters), auth=credentials
            )
        with token_request as response:
            self._check_transient_status(response, f"the token service of {self.url}")
            body = _read_body(_require_success(response), _MAX_TOKEN_RESPONSE_BYTES)
        fields = manifests.parse_json(body, "the token response")
        return str(fields.get("token") or fields.get("access_token"))


def _require_success(response: httpx.Response) -> httpx.Response:
    if response.status_code in (401, 403):
        raise _AccessDeniedError
    if response.status_code == 404:
        raise ImageError("the manifest or blob was not found in the registry")
    if not response.is_success:
        body = next(response.iter_bytes(_MAX_ERROR_BODY_BYTES), b"").decode(errors="replace")
        raise ImageError(f"the registry responded with status {response.status_code}: {body!r}")
    return response


class RegistryClient:
    """An `ImageSource` for `reference`, which can also push if `allow_push` is true.

    A pull tries the mirrors in `settings` before the registry. All methods except
    `read_blob_range` retry transient failures, and raise `UpstreamUnreachableError` when the
    retries are exhausted. Other failures raise `ImageError`.
    """

    def __init__(
        self,
        reference: ImageReference,
        credential_provider: CredentialProvider,
        settings: config.ImagesConfig,
        *,
        allow_push: bool = False,
    ) -> None:
        self.reference = reference
        host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        if reference.registry in settings.insecure:
            schemes = ["http"]
        elif is_loopback_host(httpx.URL(f"//{host}").host):
            schemes = ["https", "http"]
        else:
            schemes = ["https"]
        actions = "pull,push" if allow_push else "pull"
        self._origin_endpoints = [
            _RegistryEndpoint(
                f"{scheme}://{host}", reference.repository, credential_provider, actions
            )
            for scheme in schemes
        ]
        mirror_urls_by_registry = {
            normalize_registry_host(name): urls.split() for name, urls in settings.mirrors.items()
        }
        mirror_urls = [] if allow_push else mirror_urls_by_registry.get(reference.registry, [])
        self._mirror_endpoints = [
            _RegistryEndpoint(
                url.rstrip("/"),
                reference.repository,
                functools.partial(iterate_node_credentials, normalize_registry_host(url)),
                actions,
            )
            for url in mirror_urls
        ]

    def _try_endpoints[T](self, operation: Callable[[_RegistryEndpoint], T]) -> T:
        """Call `operation` once on each mirror and then on the registry, until a call succeeds.

        The transient failures of all endpoints are combined into one `TransientError`.
        """
        errors = []
        origin_endpoints = self._origin_endpoints
        for endpoint in chain(self._mirror_endpoints, origin_endpoints):
            check_cancelled()
            try:
                result = operation(endpoint)
            except TransientError as error:
                errors.append(error)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                cause = str(error) or type(error).__name__
                errors.append(TransientError(f"{endpoint.url} cannot be reached: {cause}"))
            except ImageError:
                if endpoint in origin_endpoints:
                    raise
            else:
                if endpoint in origin_endpoints:  # Later requests use only the working scheme.
                    self._origin_endpoints = [endpoint]
                return result
        reported_errors = [error for error in errors[:-1] if error.retry_after_seconds]
        reported_errors += errors[-1:]
        delays = [error.retry_after_seconds for error in errors if error.retry_after_seconds]
        raise TransientError(
            "; ".join(map(str, reported_errors)),
            retry_after_seconds=min(delays, default=None),
            allows_backoff=any(error.allows_backoff for error in errors),
        )

    def _run_with_retries[T](
        self,
        operation: Callable[[_RegistryEndpoint], T],
        max_wait_seconds: float = MAX_RATE_LIMIT_WAIT_SECONDS,
    ) -> T:
        try:
            return retry_transient_errors(
                functools.partial(self._try_endpoints, operation), max_wait_seconds
            )
        except TransientError as error:
            raise UpstreamUnreachableError(str(error)) from None

    def resolve_digest(self, max_wait_seconds: float = MAX_RATE_LIMIT_WAIT_SECONDS) -> str:
        """Return the reference's current digest. Wait up to `max_wait_seconds` for rate limits."""
        if self.reference.has_digest:
            return self.reference.tag_or_digest
        tag = self.reference.tag_or_digest

        def fetch_digest(endpoint: _RegistryEndpoint) -> str:
            with endpoint.send_request(
                "HEAD", f"manifests/{tag}", manifests.MANIFEST_ACCEPT_HEADERS
            ) as response:
                digest: str = _require_success(response).headers.get("Docker-Content-Digest", "")
            if DIGEST_PATTERN.fullmatch(digest):
                return digest
            return manifests.compute_digest(self._fetch_manifest(tag, endpoint))

        return self._run_with_retries(fetch_digest, max_wait_seconds)

    def _fetch_manifest(self, tag_or_digest: str, endpoint: _RegistryEndpoint) -> bytes:
        with endpoint.send_request(
            "GET", f"manifests/{tag_or_digest}", manifests.MANIFEST_ACCEPT_HEADERS
        ) as response:
            return _read_body(_require_success(response), manifests.MAX_DOCUMENT_BYTES)

    def read_manifest(self, digest: str) -> bytes:
        return self._run_with_retries(functools.partial(self._fetch_manifest, digest))

    def copy_blob(self, blob: OciDescriptor, file: IO[bytes]) -> None:
        """Download `blob` to `file`. An interrupted download resumes at the file's position."""

        def download_remainder(endpoint: _RegistryEndpoint) -> None:
            headers = {"Range": f"bytes={file.tell()}-"} if 0 < file.tell() < blob.size else {}
            with endpoint.send_request("GET", f"blobs/{blob.digest}", headers) as response:
                if _require_success(response).status_code != 206:
                    file.seek(0)
                for chunk in response.iter_bytes():
                    check_cancelled()
                    if file.tell() + len(chunk) > blob.size:
                        raise ImageError(
                            f"blob {blob.digest} is larger than size={blob.size} in its manifest"
                        )
                    file.write(chunk)
            if file.tell() < blob.size:
                raise TransientError(f"the download from {endpoint.url} was truncated")

        self._run_with_retries(download_remainder)

    def read_blob_range(self, blob: OciDescriptor, offset: int, length: int) -> bytes:
        """Return `length` bytes of `blob` at `offset`, or raise `TransientError` without retrying.

        The caller retries, because a block server must check between attempts whether its sandbox
        has been killed.
        """
        byte_range = f"{offset}-{offset + length - 1}"

        def fetch_range(endpoint: _RegistryEndpoint) -> bytes:
            with endpoint.send_request(
                "GET", f"blobs/{blob.digest}", {"Range": f"bytes={byte_range}"}
            ) as response:
                _require_success(response)
                content_range = response.headers.get("Content-Range", f"bytes 0-{blob.size - 1}/")
                if not content_range.startswith(f"bytes {byte_range}/"):
                    raise ImageError(
                        f"the registry did not return the requested range bytes={byte_range}"
                    )
                data = _read_body(response, length)
            if len(data) < length or (length == blob.size and not blob.matches_digest(data)):
                raise TransientError(f"{endpoint.url} returned a truncated or corrupt range")
            return data

        return self._try_endpoints(fetch_range)

    def has_blob(self, digest: str) -> bool:
        """Return whether the repository contains the blob with `digest`."""

        def send_head_request(endpoint: _RegistryEndpoint) -> bool:
            with endpoint.send_request("HEAD", f"blobs/{digest}", {}) as response:
                return response.status_code != 404 and _require_success(response).is_success

        return self._run_with_retries(send_head_request)

    def upload_blob(self, blob: OciDescriptor, file: IO[bytes]) -> None:
        """Upload the whole `file` as `blob`, in one PUT request."""

        def iterate_chunks() -> Iterator[bytes]:
            file.seek(0)
            while chunk := file.read(_UPLOAD_CHUNK_BYTES):
                check_cancelled()
                yield chunk

        def send_blob(endpoint: _RegistryEndpoint) -> None:
            with endpoint.send_request("POST", "blobs/uploads/", {}) as response:
                location = _require_success(response).headers.get("Location", "")
                upload_url = response.url.join(location).copy_merge_params({"digest": blob.digest})
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
            with endpoint.send_request("PUT", str(upload_url), headers, iterate_chunks) as response:
                _require_success(response)

        self._run_with_retries(send_blob)

    def upload_manifest(self, manifest: bytes) -> None:
        """Upload the OCI image `manifest` under the reference's tag or digest."""
        path = f"manifests/{self.reference.tag_or_digest}"
        headers = {"Content-Type": manifests.MANIFEST_MEDIA_TYPE}

        def send_manifest(endpoint: _RegistryEndpoint) -> None:
            with endpoint.send_request("PUT", path, headers, lambda: manifest) as response:
                _require_success(response)

        self._run_with_retries(send_manifest)
