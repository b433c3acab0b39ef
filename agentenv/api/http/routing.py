"""Determines a request's target sandbox and port from its host name or its `E2b-*` headers."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from agentenv.errors import InvalidArgumentError

ENVD_PORT = 49983

# PORT-SANDBOX_ID, to which old clients append a client ID.
_TARGET_PATTERN = re.compile(r"([0-9]{1,5})-([a-z0-9]+)(-[a-z0-9]+)?")
_GENERATED_ID_TARGET_PATTERN = re.compile(r"[0-9]+-i[a-z0-9]{20}")


class SandboxTarget(NamedTuple):
    """The sandbox and port to which a request is addressed."""

    sandbox_id: str
    port: int


def find_target(headers: Iterable[tuple[bytes, bytes]], domain: str) -> SandboxTarget | None:
    """Return the target that `headers` (with lowercase names) select, or None if there is none.

    The Host header takes precedence. Outside the node's `domain`, as behind a reverse proxy, it
    selects a target only if the sandbox ID has the exact format of a generated ID.

    Raises:
        InvalidArgumentError: The target is malformed.
    """
    values_by_name = dict(headers)
    host = values_by_name.get(b"host", b"").decode("latin-1").lower()
    first_label, _, parent_domain = host.partition(":")[0].removesuffix(".").partition(".")
    is_sandbox_subdomain = (
        parent_domain == (domain or "localhost")
        and first_label not in ("api", "sandbox")
        and (domain or first_label[:1].isdigit())
    )
    if is_sandbox_subdomain or _GENERATED_ID_TARGET_PATTERN.fullmatch(first_label):
        return _parse_target(first_label, f"the host must be PORT-SANDBOX_ID.{parent_domain:.253}")
    if (sandbox_id := values_by_name.get(b"e2b-sandbox-id")) is not None:
        port = values_by_name.get(b"e2b-sandbox-port", b"%d" % ENVD_PORT)
        label = (port + b"-" + sandbox_id).decode("latin-1")
        return _parse_target(label, "E2b-Sandbox-Id or E2b-Sandbox-Port is malformed")
    return None


def _parse_target(label: str, error_message: str) -> SandboxTarget:
    match = _TARGET_PATTERN.fullmatch(label)
    if not (match and 0 < int(match[1]) < 65536):
        raise InvalidArgumentError(error_message)
    return SandboxTarget(sandbox_id=match[2], port=int(match[1]))
