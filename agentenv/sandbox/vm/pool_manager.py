"""The pools of ready VMs and prespawned VMMs: pinned ones for `base`, and others on demand."""

from collections.abc import Callable, Hashable, Iterable

import trio
from cachetools import TTLCache

from agentenv import config, telemetry
from agentenv.concurrency import open_background_group, restart_on_failure
from agentenv.sandbox.vm.machine import PrespawnedVmm, Vm
from agentenv.sandbox.vm.pool import Poolable, ResourcePool
from agentenv.storage.layers.store import LayerStore

_MAX_POOLS = 8
_MAX_RECENT_KEYS = 256


class PoolManager[T: Poolable]:
    """Manages one pool for each repeatedly requested key.

    A key that is requested twice within `idle_timeout_seconds` gets a pool. The pool grows by one
    item at each miss, up to `max_pool_size`, and closes after `idle_timeout_seconds` without use.
    """

    def __init__(
        self,
        max_pool_size: int,
        idle_timeout_seconds: int,
        store: LayerStore,
        nursery: trio.Nursery,
    ) -> None:
        self.pinned_pools: list[ResourcePool[T]] = []
        self._max_pool_size = max_pool_size
        self._idle_timeout_seconds = idle_timeout_seconds if max_pool_size else 0
        self._store = store
        self._nursery = nursery
        self._pools_by_key: dict[Hashable, tuple[ResourcePool[T], trio.CancelScope]] = {}
        self._recent_keys = TTLCache[Hashable, bool](
            _MAX_RECENT_KEYS, self._idle_timeout_seconds, trio.current_time
        )

    def __len__(self) -> int:
        return sum(len(pool) for pool, _ in self._pools_by_key.values())

    def pin_pool(self, key: Hashable, pool: ResourcePool[T]) -> None:
        """Start `pool` at the maximum size, and never close it."""
        pool.set_target_size(self._max_pool_size)
        self.pinned_pools.append(pool)
        self._start_pool(key, pool, ())

    def find_or_create_pool(
        self, key: Hashable, create_pool: Callable[[], ResourcePool[T]], layer_names: Iterable[str]
    ) -> ResourcePool[T] | None:
        """Record a use of `key`, and return its pool if it has one or now qualifies for one.

        A new pool references `layer_names` until it closes.
        """
        now = trio.current_time()
        if key not in self._pools_by_key:
            is_recent = key in self._recent_keys
            self._recent_keys[key] = True
            if not is_recent or len(self._pools_by_key) >= _MAX_POOLS:
                return None
            self._start_pool(key, create_pool(), layer_names)
        pool, cancel_scope = self._pools_by_key[key]
        if pool not in self.pinned_pools:
            cancel_scope.deadline = now + self._idle_timeout_seconds
            increment = 1 if len(pool) == 0 else 0
            pool.set_target_size(min(pool.target_size + increment, self._max_pool_size))
        return pool

    def close_unpinned_pools(self) -> None:
        """Close the pools that were created on demand."""
        for pool, cancel_scope in self._pools_by_key.values():
            if pool not in self.pinned_pools:
                cancel_scope.cancel()

    def _start_pool(self, key: Hashable, pool: ResourcePool[T], layer_names: Iterable[str]) -> None:
        references = self._store.reference_layers(layer_names)
        cancel_scope = trio.CancelScope()

        async def run_pool() -> None:
            telemetry.clear_request_context()
            with references, cancel_scope:
                try:
                    async with open_background_group() as monitor_nursery:
                        await restart_on_failure(
                            pool.run_refill_loop, self._nursery, monitor_nursery
                        )
                finally:
                    del self._pools_by_key[key]
                    pool.drain()

        self._pools_by_key[key] = pool, cancel_scope
        self._nursery.start_soon(run_pool)


class VmPools:
    """A node's pools of ready VMs and of prespawned VMMs."""

    def __init__(
        self, pool_config: config.PoolConfig, store: LayerStore, nursery: trio.Nursery
    ) -> None:
        self.ready_pools = PoolManager[Vm](
            pool_config.ready, pool_config.follow_seconds, store, nursery
        )
        self.vmm_pools = PoolManager[PrespawnedVmm](
            pool_config.spares, pool_config.follow_seconds, store, nursery
        )

    def close_unpinned_pools(self) -> None:
        """Close the pools that were created on demand."""
        self.ready_pools.close_unpinned_pools()
        self.vmm_pools.close_unpinned_pools()

    def count_pinned_items(self) -> tuple[int, int]:
        """Return the numbers of ready VMs and of prespawned VMMs for `base`."""
        ready_count = sum(len(pool.ready_items) for pool in self.ready_pools.pinned_pools)
        return ready_count, sum(map(len, self.vmm_pools.pinned_pools))

    def count_all_items(self) -> dict[str, int]:
        """Return the total numbers of ready VMs and of prespawned VMMs, by metric label."""
        return {"ready": len(self.ready_pools), "spares": len(self.vmm_pools)}
