"""This node's idempotency keys. `api.control.idempotency` applies them to requests.

The key of a create request is in its sandbox's record, and lasts as long as the sandbox. The key of
any other request is in a `StoredResponse`. Stored responses are bounded in age and in total size.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import trio
from attrs import frozen

from agentenv.errors import StorageError
from agentenv.sandbox.sandbox import Sandbox
from agentenv.storage.database.records import PendingCommit, RecordDatabase, RecordTable
from agentenv.validation import json_key

FORMAT_VERSION = 1
RESPONSE_RETENTION_SECONDS = 24 * 3600
MAX_STORED_BYTES = 64 << 20
_RECORD_OVERHEAD_BYTES = 1024


@frozen
class StoredResponse:
    """The response to a request with an idempotency key, in the node's records and in etcd."""

    id: Annotated[str, json_key("id")]
    """The idempotency key."""
    request_digest: Annotated[str, json_key("digest")]
    """A digest of the request, which detects reuse of the key for a different request."""
    expires_at: Annotated[float, json_key("expires_at")]
    """The Unix time at which the response expires."""
    status_code: Annotated[int | None, json_key("status")] = None
    """The HTTP status, or None if the request has started but has not succeeded."""
    body: Annotated[str, json_key("body")] = ""
    version: Annotated[int, json_key("version")] = FORMAT_VERSION

    def __attrs_post_init__(self) -> None:
        if self.version > FORMAT_VERSION:
            raise StorageError(f"idempotency record format {self.version} needs a newer agentenv")

    @property
    def layers(self) -> tuple[()]:
        """The layers that this record references, which `RecordTable` requires. There are none."""
        return ()

    @property
    def is_expired(self) -> bool:
        return self.expires_at <= time.time()

    @property
    def size_bytes(self) -> int:
        """The approximate stored size, which counts toward `MAX_STORED_BYTES`."""
        return len(self.body) + _RECORD_OVERHEAD_BYTES


class IdempotencyStore:
    """Maps each idempotency key to its result, and locks the keys of requests in progress."""

    def __init__(self, database: RecordDatabase, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._sandboxes_by_key: dict[str, Sandbox] = {}
        self._unlock_events_by_key: dict[str, trio.Event] = {}
        self._table = RecordTable(database, "response", StoredResponse)
        responses = sorted(self._table.load_records(), key=lambda response: response.expires_at)
        self._responses_by_key = OrderedDict((response.id, response) for response in responses)
        self._size_bytes = sum(response.size_bytes for response in responses)
        self._max_bytes = max_bytes
        self.evict_responses()

    def __contains__(self, key: str) -> bool:
        return key in self._unlock_events_by_key or self.get_result(key) is not None

    def get_result(self, key: str) -> Sandbox | StoredResponse | None:
        """Return the unexpired response for `key`, or else the sandbox created with it, or None."""
        if (response := self._responses_by_key.get(key)) and not response.is_expired:
            return response
        return self._sandboxes_by_key.get(key)

    def add_sandbox(self, key: str, sandbox: Sandbox) -> None:
        """Record that the request with `key` created `sandbox`."""
        self._sandboxes_by_key[key] = sandbox

    def remove_sandbox(self, key: str) -> None:
        """Remove the sandbox entry for `key`, if there is one."""
        self._sandboxes_by_key.pop(key, None)

    async def wait_until_unlocked(self, key: str) -> None:
        """Wait until no request with `key` is in progress."""
        while key in self._unlock_events_by_key:
            await self._unlock_events_by_key[key].wait()

    @contextmanager
    def lock_key(self, key: str) -> Iterator[None]:
        """Mark `key` as in progress. No checkpoint may separate this from `wait_until_unlocked`."""
        assert key not in self._unlock_events_by_key
        self._unlock_events_by_key[key] = trio.Event()
        try:
            yield
        finally:
            self._unlock_events_by_key.pop(key).set()

    def put_response(self, response: StoredResponse) -> PendingCommit:
        """Store `response`. A failed write is retried if the request has already taken effect."""
        self._remove_cached_response(response.id)
        self._responses_by_key[response.id] = response
        self._size_bytes += response.size_bytes
        return self._table.put(response, retry_on_failure=response.status_code is not None)

    def delete_response(self, key: str) -> PendingCommit:
        """Delete the response for `key` from memory and from the database."""
        self._remove_cached_response(key)
        return self._table.delete(key, retry_on_failure=True)

    def _remove_cached_response(self, key: str) -> None:
        if response := self._responses_by_key.pop(key, None):
            self._size_bytes -= response.size_bytes

    def evict_responses(self) -> list[str]:
        """Delete expired responses, and the oldest ones while the total exceeds `max_bytes`.

        Returns the keys of the deleted responses that had not expired.
        """
        unexpired_keys = []
        while oldest_response := next(iter(self._responses_by_key.values()), None):
            if not oldest_response.is_expired:
                if self._size_bytes <= self._max_bytes:
                    break
                unexpired_keys.append(oldest_response.id)
            self.delete_response(oldest_response.id)
        return unexpired_keys
