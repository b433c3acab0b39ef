"""The exceptions that are reported to users. `api.http.error_responses` maps them to HTTP."""

from enum import StrEnum


class ErrorCode(StrEnum):
    """The `error_code` of a response. Programs branch on it, and never on the message."""

    INVALID_API_KEY = "invalid_api_key"
    SANDBOX_PAUSED = "sandbox_paused"
    SANDBOX_LIMIT_REACHED = "sandbox_limit_reached"
    TEMPLATE_IN_USE = "template_in_use"
    DATA_LOST = "lost"
    GUEST_UNRESPONSIVE = "sandbox_snapshot_guest_agent_unresponsive"
    IDEMPOTENCY_REQUEST_MISMATCH = "idempotency_request_mismatch"
    IDEMPOTENCY_OUTCOME_UNKNOWN = "idempotency_outcome_unknown"


class AgentEnvError(Exception):
    """The base class of user-facing errors. The message names the cause and any remedy."""

    error_code: ErrorCode | None = None

    def __init__(self, message: str, *, error_code: ErrorCode | None = None) -> None:
        super().__init__(message)
        self.error_code = error_code or self.error_code


class InvalidArgumentError(AgentEnvError):
    """The request or setting is malformed, or uses an unsupported option."""


class UnauthorizedError(AgentEnvError):
    """The API key or access token is missing or wrong."""


class NotFoundError(AgentEnvError):
    """The sandbox or template does not exist, or is not visible in its current state."""


class DataLostError(NotFoundError):
    """The only copy of the sandbox or snapshot is on a node that is down."""

    error_code = ErrorCode.DATA_LOST


class ConflictError(AgentEnvError):
    """The sandbox's state does not allow the operation."""


class CapacityError(AgentEnvError):
    """A resource or concurrency limit has been reached. The same request may succeed later."""


class ImageError(AgentEnvError):
    """An image cannot be found, fetched or used."""


class UpstreamUnreachableError(ImageError):
    """A registry or a hook does not respond, or fails repeatedly."""


class HostError(AgentEnvError):
    """This host does not meet one of the node's requirements."""


class StorageError(AgentEnvError):
    """Stored data is corrupt, or could not be written."""


class ServiceUnavailableError(StorageError):
    """The shared store, etcd or another node does not respond."""

    def __init__(self, message: str, *, public_message: str | None = None) -> None:
        """`public_message` is `message` without internal addresses, if it contains any."""
        super().__init__(message)
        self.public_message = public_message or message


class VmmError(AgentEnvError):
    """The virtual machine monitor failed or stopped responding."""


class DisconnectedError(AgentEnvError):
    """The sandbox is no longer running, so its guest is unreachable."""


class RestartingError(DisconnectedError):
    """The node is stopping, or the sandbox is migrating. The sandbox will run again."""


class GuestTimeoutError(AgentEnvError):
    """The guest did not respond before the timeout."""


class UnresumableSnapshotError(AgentEnvError):
    """The guest does not respond after the snapshot's memory is restored."""

    error_code = ErrorCode.GUEST_UNRESPONSIVE


class ForbiddenError(AgentEnvError):
    """A private port's token is missing or wrong, or the operator's hook denied the request."""


class ClosedPortError(AgentEnvError):
    """No process in the sandbox accepts connections on the requested port."""


class IdempotencyMismatchError(AgentEnvError):
    """An idempotency key was reused with a different request."""

    error_code = ErrorCode.IDEMPOTENCY_REQUEST_MISMATCH


class OutcomeUnknownError(ConflictError):
    """The first request with an idempotency key was interrupted, and may have taken effect."""

    error_code = ErrorCode.IDEMPOTENCY_OUTCOME_UNKNOWN


class UnsupportedError(AgentEnvError):
    """This node does not implement the requested route of E2B's API."""


def describe_connection_error(error: BaseException | None) -> str:
    """Return the innermost message in the exception chain of a failed connection.

    Libraries wrap an `OSError` in exceptions with less specific messages. A chain without any
    message is reported as a timeout.
    """
    reason = "the request timed out"
    while error:
        if isinstance(error, Exception) and str(error):
            reason = str(error)
        if isinstance(error, OSError) and error.errno:
            break
        error = error.__cause__ or error.__context__
    return reason
