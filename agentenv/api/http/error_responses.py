"""Maps exceptions to HTTP error responses.

E2B's clients depend on these status codes and Connect codes, and on some of the messages.
"""

import logging
from typing import NamedTuple

import quart
from werkzeug.exceptions import HTTPException

from agentenv import errors
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.api.http.routing import SandboxTarget
from agentenv.sandbox.vm.guest_channel import GuestError

log = logging.getLogger(__name__)


class ErrorDescription(NamedTuple):
    """The values that report an exception to a client."""

    status: int
    connect_code: str
    """The error code in the Connect protocol, such as `not_found`."""
    message: str


_SANDBOX_NOT_FOUND_MESSAGE = "The sandbox was not found"
_STATUS_BY_CODE = {
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "aborted": 409,
    "already_exists": 409,
    "failed_precondition": 400,
    "resource_exhausted": 429,
    "internal": 500,
    "unknown": 500,
    "data_loss": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
    "no_space": 507,
}
_CODE_BY_ERROR_TYPE: dict[type[Exception], str] = {
    errors.InvalidArgumentError: "invalid_argument",
    errors.UnauthorizedError: "unauthenticated",
    errors.ForbiddenError: "permission_denied",
    errors.NotFoundError: "not_found",
    errors.DisconnectedError: "not_found",
    errors.RestartingError: "unavailable",
    errors.ConflictError: "aborted",
    errors.UnresumableSnapshotError: "aborted",
    errors.IdempotencyMismatchError: "aborted",
    errors.ImageError: "invalid_argument",
    errors.UpstreamUnreachableError: "unavailable",
    errors.ServiceUnavailableError: "unavailable",
    errors.CapacityError: "resource_exhausted",
    errors.UnsupportedError: "unimplemented",
    errors.GuestTimeoutError: "unavailable",
}


def describe_error(error: Exception) -> ErrorDescription:
    """Return the status, Connect code and message for `error`, and log it if it is internal.

    The message of an unexpected exception type is not disclosed to the client.
    """
    if isinstance(error, HTTPException):
        return ErrorDescription(
            error.code or 500, "invalid_argument", error.description or error.name
        )
    if isinstance(error, GuestError):
        code = error.code if error.code in _STATUS_BY_CODE else "internal"
        connect_code = "resource_exhausted" if code == "no_space" else code
        return ErrorDescription(_STATUS_BY_CODE[code], connect_code, str(error))
    if not isinstance(error, errors.AgentEnvError | OSError):
        log.error("a request failed", exc_info=error)
        return ErrorDescription(500, "internal", "internal error; the node's log has the details")
    code = _get_connect_code(type(error))
    if code == "internal":
        log.warning("a request failed: %s", error)
    return ErrorDescription(_STATUS_BY_CODE[code], code, str(error))


def _get_connect_code(error_type: type[Exception]) -> str:
    """Return the code of the most specific base class of `error_type` that has one."""
    for base_class in error_type.__mro__:
        if base_class in _CODE_BY_ERROR_TYPE:
            return _CODE_BY_ERROR_TYPE[base_class]
    return "internal"


def describe_data_plane_error(error: Exception) -> ErrorDescription:
    """Describe `error` for the data plane, where an unreachable sandbox or port is a 502."""
    if type(error) is errors.DisconnectedError:
        return ErrorDescription(502, "unavailable", f"{_SANDBOX_NOT_FOUND_MESSAGE}: {error}")
    if isinstance(error, errors.ClosedPortError):
        return ErrorDescription(502, "unavailable", str(error))
    if isinstance(error, errors.ServiceUnavailableError):  # The client may not have the API key.
        return describe_error(error)._replace(message=error.public_message)
    return describe_error(error)


def make_gateway_error_body(
    error: Exception, target: SandboxTarget | None
) -> tuple[int, dict[str, object]]:
    """Return the status and JSON body for a request to `target`, in the format of E2B's proxy."""
    status, _, message = describe_data_plane_error(error)
    body = {"code": status, "message": message, "sandboxId": target and target.sandbox_id}
    body |= _get_error_code_field(error)
    if type(error) is errors.DisconnectedError:
        # Clients compare the entire message, so the reason needs a separate field.
        return status, {**body, "message": _SANDBOX_NOT_FOUND_MESSAGE, "reason": str(error)}
    return status, {**body, "port": target and target.port}


def make_control_error_body(error: Exception) -> tuple[int, dict[str, object]]:
    """Return the status and JSON body for `error`, in the format of the control plane."""
    status, _, message = describe_error(error)
    return status, {"code": status, "message": message, **_get_error_code_field(error)}


def _get_error_code_field(error: Exception) -> dict[str, str]:
    error_code = error.error_code if isinstance(error, errors.AgentEnvError) else None
    return {"error_code": error_code} if error_code else {}


def make_control_plane_response(error: Exception) -> quart.Response:
    """Return the response to a control plane request that raised `error`."""
    status, body = make_control_error_body(error)
    return make_json_response(status, body, **_get_retry_headers(error))


def is_retryable(error: Exception) -> bool:
    """Return whether the client should retry a request that raised `error`."""
    return isinstance(error, errors.CapacityError | errors.RestartingError)


def _get_retry_headers(error: Exception) -> dict[str, str]:
    return {"Retry_After": "1"} if is_retryable(error) else {"Should_Retry": "false"}


def make_data_plane_response(error: Exception) -> quart.Response:
    """Return the response to an envd request that raised `error`."""
    status, connect_code, message = describe_data_plane_error(error)
    if status == 502:
        _, gateway_body = make_gateway_error_body(error, request.target)
        # The SDKs show only `message`, so on envd's routes it includes the reason.
        return make_json_response(status, gateway_body | {"message": message})
    is_rpc = request.path.startswith(("/process.", "/filesystem."))
    uses_connect_code = is_rpc and not isinstance(error, errors.UnauthorizedError)
    body = {"code": connect_code if uses_connect_code else status, "message": message}
    return make_json_response(status, body, **_get_retry_headers(error))
