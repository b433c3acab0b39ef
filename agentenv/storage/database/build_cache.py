"""A cache of reproducible results: converted images, build steps, uploads and booted kernels.

Each entry is a record, which references its layers. Only layers that have no other references count
toward the size limit, because evicting the others would free no space.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Protocol

import trio
from attrs import evolve, frozen

from agentenv import telemetry
from agentenv.concurrency import KeyedLock, run_in_thread
from agentenv.storage.database.records import RecordDatabase, RecordTable, converter
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore
from agentenv.validation import json_key


class CacheableResult(Protocol):
    """A value that `converter` can serialize. Its cache entry references the names in `layers`."""

    @property
    def layers(self) -> Iterable[str]: ...


MAX_ENTRIES = 20_000
_TOUCH_INTERVAL_SECONDS = 60


@frozen
class _BuildCacheEntry:
    id: Annotated[str, json_key("id")]
    value_json: Annotated[str, json_key("value")]
    layers: Annotated[tuple[str, ...], json_key("layers")]
    used_at: Annotated[float, json_key("used_at")]


def compute_cache_key(*inputs: object) -> str:
    """Return a SHA-256 hex digest of `inputs` that depends on no Python identifier.

    Each input is a scalar, an attrs instance with JSON keys, or a tuple, list or dict of those.
    """
    return hashlib.sha256(repr(_convert_to_builtins(inputs)).encode()).hexdigest()


def _convert_to_builtins(value: object) -> object:
    match value:
        case tuple():
            return tuple(map(_convert_to_builtins, value))
        case list():
            return list(map(_convert_to_builtins, value))
        case dict():
            return {key: _convert_to_builtins(item) for key, item in value.items()}
        case str() | bytes() | int() | None:
            return value
        case _:
            return converter.dumps(value)


class BuildCache:
    """Stores results by key, and evicts the least recently used ones above `max_bytes`."""

    def __init__(self, database: RecordDatabase, store: LayerStore, max_bytes: int) -> None:
        self.pinned_keys: set[str] = set()
        """The keys of entries that are never evicted."""
        self._database = database
        self._table = RecordTable(database, "cache", _BuildCacheEntry)
        self.store = store
        self._max_bytes = max_bytes
        self._entries_by_key = {entry.id: entry for entry in self._table.load_records()}
        self._key_locks = KeyedLock()

    def get[T: CacheableResult](
        self, key: str, result_type: type[T], references: LayerReferences
    ) -> T | None:
        """Return the result for `key` and add its layers to `references`, or return None."""
        entry = self._entries_by_key.get(key)
        telemetry.CACHE_LOOKUPS.labels("builds", "hit" if entry else "miss").inc()
        if entry is None:
            return None
        references.add(entry.layers)
        if not 0 <= time.time() - entry.used_at <= _TOUCH_INTERVAL_SECONDS:
            self._write_entry(evolve(entry, used_at=time.time()))
        return converter.loads(entry.value_json, result_type)

    def defer_eviction(self, key: str, duration_seconds: int) -> bool:
        """Exempt an entry from eviction until its next use, for at most `duration_seconds`.

        Returns False if there is no entry for `key`.
        """
        if entry := self._entries_by_key.get(key):
            self._write_entry(evolve(entry, used_at=time.time() + duration_seconds))
        return entry is not None

    async def put[T: CacheableResult](self, key: str, value: T) -> T:
        """Sync the layers of `value`, store it under `key`, and return it."""
        layers = tuple(value.layers)
        await self.store.sync_layers(layers)
        self._write_entry(_BuildCacheEntry(key, converter.dumps(value), layers, time.time()))
        return value

    def _write_entry(self, entry: _BuildCacheEntry) -> None:
        self._entries_by_key[entry.id] = entry
        self._table.put(entry, retry_on_failure=True)

    def get_key_lock(self, key: str) -> trio.Lock:
        """Return the lock for `key`, which makes concurrent callers create a result only once."""
        return self._key_locks.get_lock(key)

    async def get_or_create[T: CacheableResult](
        self,
        key: str,
        result_type: type[T],
        references: LayerReferences,
        create_result: Callable[[], Awaitable[T]],
        *,
        force_rebuild: bool = False,
    ) -> T:
        """Return the cached result for `key`, or call `create_result` and store its result.

        The layers of a cached result are added to `references`. `force_rebuild` skips the lookup.
        """
        async with self.get_key_lock(key):
            cached_result = None if force_rebuild else self.get(key, result_type, references)
            return cached_result or await self.put(key, await create_result())

    async def evict_entries(self) -> None:
        """Delete the least recently used entries, until `max_bytes` and `MAX_ENTRIES` are met."""
        await self._database.wait_for_commits()
        entries = [
            entry for entry in self._entries_by_key.values() if entry.id not in self.pinned_keys
        ]
        entry_counts_by_layer = Counter(name for entry in entries for name in set(entry.layers))
        cache_only_layers = [
            name
            for name, count in entry_counts_by_layer.items()
            if self.store.reference_counter.get_reference_count(name) == count
        ]
        sizes_by_layer = await run_in_thread(self.store.get_allocated_sizes, cache_only_layers)
        total_bytes = sum(sizes_by_layer.values())
        entry_count = len(entries)
        for entry in sorted(entries, key=lambda entry: entry.used_at):
            is_within_limits = total_bytes <= self._max_bytes and entry_count <= MAX_ENTRIES
            if is_within_limits or entry.used_at > time.time():  # See `defer_eviction`.
                break
            is_eviction_effective = entry_count > MAX_ENTRIES or any(
                name in sizes_by_layer for name in entry.layers
            )
            if is_eviction_effective and self._entries_by_key.get(entry.id) is entry:
                del self._entries_by_key[entry.id]
                self._table.delete(entry.id, retry_on_failure=True)
                entry_count -= 1
                for name in set(entry.layers):
                    entry_counts_by_layer[name] -= 1
                    if not entry_counts_by_layer[name]:
                        total_bytes -= sizes_by_layer.get(name, 0)
