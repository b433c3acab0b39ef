"""A client of etcd's HTTP API, for JSON values under one key prefix.

Every read is linearizable. A transaction that raises may still take effect, even after the
exception, so each one whose order matters must pass `expected_revisions`.
"""

import base64
import ssl
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cattrs
import httpx
import trio

from agentenv import config, telemetry
from agentenv.errors import (
    InvalidArgumentError,
    ServiceUnavailableError,
    StorageError,
    describe_connection_error,
)
from agentenv.storage.database.records import converter

KEY_PREFIX = "agentenv/"
MAX_TRANSACTION_OPERATIONS = 100
"""The limit on operations in one transaction. By default, etcd accepts 128."""
_KEYS_PER_PAGE = 1000
_REQUEST_TIMEOUT_SECONDS = 4
_AUTHENTICATION_TIMEOUT_SECONDS = 2 * _REQUEST_TIMEOUT_SECONDS
_MAX_CONNECTIONS = 16
_UNREACHABLE_MESSAGE = "etcd cannot be reached"
_REJECTED_MESSAGE = "etcd rejected a request"

# gRPC status codes. etcd uses the first two for several errors, which differ only in their text.
_INVALID_ARGUMENT = 3
_RESOURCE_EXHAUSTED = 8
_UNAUTHENTICATED = 16

_SIZE_ERROR_MESSAGES = "request is too large", "message larger than max"
"""The errors for a request above `--max-request-bytes`, and above gRPC's limit (512 KiB more)."""
_AUTHENTICATION_ERROR_MESSAGES = "authentication failed", "user name is empty", "auth store is old"


class EtcdItem[T](NamedTuple):
    """A key without `KEY_PREFIX`, its decoded value, and the revision that last modified it."""

    key: str
    value: T
    revision: int


class AmbiguousCommitError(ServiceUnavailableError):
    """A transaction was sent and its result is unknown, so it may have been applied."""


class _EtcdRejectedError(ServiceUnavailableError):
    """etcd rejected a request for a cause that is transient or that the operator can remove.

    Examples are overload, a full database, a compacted revision and invalid credentials.
    """

    def __init__(self, message: str, grpc_code: int | None) -> None:
        # `message` may be the error page of a proxy in front of etcd, which can contain addresses.
        super().__init__(f"{_REJECTED_MESSAGE}: {message}", public_message=_REJECTED_MESSAGE)
        self.is_token_stale = grpc_code == _UNAUTHENTICATED or "auth store is old" in message


def _encode_base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _encode_key(key: str) -> dict[str, str]:
    return {"key": _encode_base64(KEY_PREFIX + key)}


def _encode_prefix_range(prefix: str) -> dict[str, str]:
    """Encode the key range of `prefix`, which ends with "/". "0" follows "/" in ASCII."""
    return _encode_key(prefix) | {"range_end": _encode_base64(f"{KEY_PREFIX}{prefix[:-1]}0")}


def _decode_items[T](range_response: Any, value_type: type[T]) -> list[EtcdItem[T]]:
    items = []
    for key_value in range_response.get("kvs", ()):
        key = base64.b64decode(key_value["key"]).decode().removeprefix(KEY_PREFIX)
        try:
            value = converter.loads(base64.b64decode(key_value.get("value", "")), value_type)
        except ValueError, TypeError, cattrs.BaseValidationError:
            raise StorageError(
                f"this node cannot decode the value of etcd key {KEY_PREFIX}{key}"
            ) from None
        items.append(EtcdItem(key, value, int(key_value["mod_revision"])))
    return items


def _encode_operation(key: str, value: object, lease_id: str | None) -> object:
    if value is None:
        key_range = _encode_prefix_range(key) if key.endswith("/") else _encode_key(key)
        return {"request_delete_range": key_range}
    put_request = _encode_key(key) | {"value": _encode_base64(converter.dumps(value))}
    if lease_id:
        put_request["lease"] = lease_id
    return {"request_put": put_request}


def _create_tls_context(fleet_config: config.FleetConfig, state_directory: Path) -> ssl.SSLContext:
    try:
        ca_path = state_directory / fleet_config.authority if fleet_config.authority else None
        context = ssl.create_default_context(cafile=ca_path)
        if fleet_config.certificate:
            context.load_cert_chain(
                state_directory / fleet_config.certificate,
                state_directory / (fleet_config.private_key or fleet_config.certificate),
                password="",
            )
    except OSError as error:
        raise InvalidArgumentError(
            f"fleet.authority, certificate or private_key is not a usable PEM file: {error}"
        ) from None
    return context


class EtcdClient:
    """Reads and writes keys, with authentication and failover between etcd's endpoints.

    Every request raises `ServiceUnavailableError` for a failure that a retry may resolve.
    """

    def __init__(self, fleet_config: config.FleetConfig, state_directory: Path) -> None:
        self._fleet_config = fleet_config
        self._endpoint_urls = [url.rstrip("/") for url in fleet_config.etcd]
        self._auth_headers: dict[str, str] = {}
        self._authentication_lock = trio.Lock()
        # Requests queue here, because httpx's connection pool is slow when its queue is long.
        self._request_semaphore = trio.Semaphore(_MAX_CONNECTIONS)
        self._http_client = httpx.AsyncClient(
            verify=_create_tls_context(fleet_config, state_directory),
            trust_env=False,
            timeout=httpx.Timeout(None, connect=1),
        )

    async def aclose(self) -> None:
        """Close all connections, even if the caller is cancelled."""
        with trio.CancelScope(shield=True):
            await self._http_client.aclose()

    async def get_item[T](self, key: str, value_type: type[T]) -> EtcdItem[T] | None:
        """Read `key` and decode its value as `value_type`. Return None if it does not exist."""
        items = _decode_items(await self._send_request("kv/range", _encode_key(key)), value_type)
        return items[0] if items else None

    async def get_items[T](self, keys: Iterable[str], value_type: type[T]) -> list[EtcdItem[T]]:
        """Read up to `MAX_TRANSACTION_OPERATIONS` keys atomically, and omit the missing ones."""
        operations = [{"request_range": _encode_key(key)} for key in keys]
        response = await self._send_request("kv/txn", {"success": operations})
        return [
            item
            for result in response.get("responses", ())
            for item in _decode_items(result["response_range"], value_type)
        ]

    async def scan_prefix[T](
        self, prefix: str, value_type: type[T], revision: int = 0
    ) -> list[EtcdItem[T]]:
        """Read all keys under `prefix` at `revision`, where 0 means the current revision."""
        items: list[EtcdItem[T]] = []
        key_range = _encode_prefix_range(prefix)
        while True:
            response = await self._send_request(
                "kv/range", {**key_range, "limit": _KEYS_PER_PAGE, "revision": revision}
            )
            items += _decode_items(response, value_type)
            if not response.get("more"):
                return items
            revision = revision or int(response["header"]["revision"])
            key_range |= _encode_key(items[-1].key + "\0")

    async def commit_changes(
        self,
        changes: Mapping[str, object],
        expected_revisions: Mapping[str, int] = {},
        *,
        required_keys: Iterable[str] = (),
        lease_id: str | None = None,
    ) -> int | None:
        """Apply `changes` atomically. Return the new revision, or None if a precondition fails.

        Args:
            changes: The new values by key. The value None deletes a key, or all keys of a prefix.
            expected_revisions: The revision that each key must have. A missing key has revision 0.
            required_keys: The keys that must exist.
            lease_id: The lease to attach the written keys to.

        Raises:
            AmbiguousCommitError: The transaction may have been applied.
            InvalidArgumentError: The transaction exceeds etcd's size limit.
        """
        comparisons = [
            _encode_key(key) | {"target": "MOD", "mod_revision": revision}
            for key, revision in expected_revisions.items()
        ]
        comparisons += (
            _encode_key(key) | {"target": "VERSION", "result": "GREATER", "version": 0}
            for key in required_keys
        )
        operations = [_encode_operation(key, value, lease_id) for key, value in changes.items()]
        response = await self._send_request(
            "kv/txn", {"compare": comparisons, "success": operations}, is_write=True
        )
        return int(response["header"]["revision"]) if response.get("succeeded") else None

    async def grant_lease(self, ttl_seconds: int) -> str:
        """Create a lease, and return its ID."""
        response = await self._send_request("lease/grant", {"TTL": ttl_seconds})
        return str(response["ID"])

    async def renew_lease(self, lease_id: str) -> bool:
        """Reset the lease's TTL. Return False if the lease has already expired."""
        response = await self._send_request("lease/keepalive", {"ID": lease_id})
        if "result" not in response:
            message = f"etcd did not renew lease {lease_id}"
            raise ServiceUnavailableError(f"{message}: {response!s:.200}", public_message=message)
        return int(response["result"].get("TTL", 0)) > 0

    async def _send_request(self, path: str, body: object, *, is_write: bool = False) -> Any:
        """Send a request, and repeat it once with a new token if the token has become invalid."""
        telemetry.ETCD_CALLS.labels("change" if is_write else path.partition("/")[2]).inc()
        auth_headers = self._auth_headers or await self._refresh_auth_headers({})
        try:
            return await self._post_with_failover(path, body, auth_headers, is_write=is_write)
        except _EtcdRejectedError as error:
            if not (auth_headers and error.is_token_stale):
                raise
        auth_headers = await self._refresh_auth_headers(auth_headers)
        return await self._post_with_failover(path, body, auth_headers, is_write=is_write)

    async def _refresh_auth_headers(self, stale_headers: dict[str, str]) -> dict[str, str]:
        """Authenticate if `fleet.user` is set, unless another task has replaced `stale_headers`."""
        if self._fleet_config.user:
            with trio.move_on_after(_AUTHENTICATION_TIMEOUT_SECONDS) as timeout_scope:
                async with self._authentication_lock:
                    if self._auth_headers == stale_headers:
                        credentials = {
                            "name": self._fleet_config.user,
                            "password": self._fleet_config.password,
                        }
                        response = await self._post_with_failover(
                            "auth/authenticate", credentials, headers={}, is_write=False
                        )
                        self._auth_headers = {"Authorization": response["token"]}
            if timeout_scope.cancelled_caught:
                raise ServiceUnavailableError(
                    f"etcd authentication timed out after {_AUTHENTICATION_TIMEOUT_SECONDS} s"
                )
        return self._auth_headers

    async def _post_with_failover(
        self, path: str, body: object, headers: dict[str, str], *, is_write: bool
    ) -> Any:
        """Try the endpoints in order, and move each one that fails to the end of the list.

        A write that an endpoint may have received is never resent.
        """
        # A lease must not expire while its renewal is queued behind other requests.
        limiter = nullcontext() if path.startswith("lease/") else self._request_semaphore
        for url in self._endpoint_urls.copy():
            try:
                with trio.fail_after(_REQUEST_TIMEOUT_SECONDS):
                    async with limiter:
                        response = await self._http_client.post(
                            f"{url}/v3/{path}", json=body, headers=headers
                        )
                if not response.is_server_error:
                    return _parse_response(response)
                reason = _get_error_message(response)
                is_ambiguous = True
            except (httpx.HTTPError, OSError, trio.TooSlowError) as error:
                reason = describe_connection_error(error)
                is_ambiguous = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            self._endpoint_urls.remove(url)
            self._endpoint_urls.append(url)
            message = f"{_UNREACHABLE_MESSAGE} at {url}: {reason}"
            if is_write and is_ambiguous:
                raise AmbiguousCommitError(message, public_message=_UNREACHABLE_MESSAGE)
        raise ServiceUnavailableError(message, public_message=_UNREACHABLE_MESSAGE)


def _get_error_message(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])
    except ValueError, KeyError, TypeError:
        return f"HTTP status {response.status_code}: {response.text[:200].strip()}"


def _parse_response(response: httpx.Response) -> Any:
    """Return the JSON of a response below status 500, or raise the error that it reports.

    Callers retry a `ServiceUnavailableError`, so a permanent failure must raise another type.
    """
    grpc_code = None
    with suppress(ValueError, KeyError, TypeError):
        body = response.json()
        if response.is_success:
            return body
        grpc_code = body["code"]
    message = _get_error_message(response)
    is_too_large = grpc_code in (_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED) and any(
        text in message for text in _SIZE_ERROR_MESSAGES
    )
    if is_too_large or response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        raise InvalidArgumentError(
            "the data exceeds etcd's message size limit (--max-request-bytes), as a template with "
            f"too many tags does: {message}"
        )
    if grpc_code == _INVALID_ARGUMENT and not any(
        text in message for text in _AUTHENTICATION_ERROR_MESSAGES
    ):
        raise StorageError(f"{_REJECTED_MESSAGE} as invalid: {message}")
    raise _EtcdRejectedError(message, grpc_code)
