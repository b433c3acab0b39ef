"""Why a guest channel was closed, and the error that its callers then receive."""

from enum import Enum

from agentenv.errors import DisconnectedError, RestartingError


class DisconnectReason(Enum):
    """The reason for closing a guest channel. Each value is the default error message."""

    KILLED = "the sandbox was killed or reached its end of life"
    PAUSED = "the sandbox was paused"
    ROLLED_BACK = "the sandbox was rolled back"
    VM_FAILED = "its virtual machine has stopped"
    NODE_RESTARTING = "the node is restarting; retry the request, because its sandboxes will resume"
    MIGRATED = (
        "the sandbox is moving to another node; retry the request, because it will resume there"
    )

    def create_error(self, message: str | None = None) -> DisconnectedError:
        """Return a `RestartingError` if the client should retry, else a `DisconnectedError`."""
        is_retryable = self in (DisconnectReason.NODE_RESTARTING, DisconnectReason.MIGRATED)
        return (RestartingError if is_retryable else DisconnectedError)(message or self.value)
