"""The sandboxes of a node, by ID."""

from collections.abc import Iterator

from agentenv.sandbox.idempotency import IdempotencyStore
from agentenv.sandbox.sandbox import Sandbox


class SandboxIndex:
    """The sandboxes that have not ended. Only `SandboxManager` changes it; the fleet reads it."""

    def __init__(self, idempotency_store: IdempotencyStore) -> None:
        self.idempotency_store = idempotency_store
        self._sandboxes_by_id: dict[str, Sandbox] = {}

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self._sandboxes_by_id.values()))

    def get(self, sandbox_id: str) -> Sandbox | None:
        """Return the sandbox with `sandbox_id`, or None if it is not on this node."""
        return self._sandboxes_by_id.get(sandbox_id)

    def has_idempotency_key(self, key: str) -> bool:
        """Return whether a request with the idempotency key `key` is in progress or completed."""
        return key in self.idempotency_store

    def add(self, sandbox: Sandbox) -> None:
        """Index `sandbox` by its ID."""
        self._sandboxes_by_id[sandbox.record.id] = sandbox

    def remove(self, sandbox: Sandbox) -> None:
        """Remove `sandbox` and its idempotency key, if they are present."""
        self._sandboxes_by_id.pop(sandbox.record.id, None)
        if sandbox.record.idempotency_key:
            self.idempotency_store.remove_sandbox(sandbox.record.idempotency_key.value)
