"""Signed URLs, which authorize one file transfer or build upload without an API key or token."""

import base64
import hashlib
import hmac
import time
from collections.abc import Iterable, Mapping

from agentenv.api.http.quart_adapter import request
from agentenv.api.http.request_parsing import is_matching_secret
from agentenv.errors import UnauthorizedError
from agentenv.sandbox.sandbox import Sandbox


def _has_valid_signature(token: str, method: str, query: Mapping[str, str]) -> bool:
    operation = "write" if method == "POST" else "read"
    signed_fields = [query.get("path", ""), operation, query.get("username", ""), token]
    if expiration := query.get("signature_expiration"):
        signed_fields.append(expiration)
    digest = hashlib.sha256(":".join(signed_fields).encode()).digest()
    expected_signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
    return is_matching_secret(expected_signature, query.get("signature"))


def is_request_signed_with(token: str) -> bool:
    """Return whether the request is a file transfer signed with `token`, ignoring expiration."""
    return request.path == "/files" and _has_valid_signature(token, request.method, request.args)


def find_signing_sandbox(
    sandboxes: Iterable[Sandbox], method: str, query: Mapping[str, str]
) -> Sandbox | None:
    """Return the sandbox whose access token signed `query`, if any.

    A signed URL does not contain the sandbox ID, so this tries the token of every sandbox.
    """
    for sandbox in sandboxes:
        token = sandbox.record.access_token
        if token and _has_valid_signature(token, method, query):
            return sandbox
    return None


def is_signature_expired(query: Mapping[str, str]) -> bool:
    """Return whether `query` has a `signature_expiration` that is malformed or in the past."""
    if not (expiration := query.get("signature_expiration")):
        return False
    return not (expiration.isdecimal() and float(expiration) >= time.time())


def require_unexpired_signature() -> None:
    """Raise `UnauthorizedError` if the request's signature has expired."""
    if is_signature_expired(request.args):
        raise UnauthorizedError("signature is already expired")


def sign_upload(secret: str, upload_name: str, expiry: str) -> str:
    """Return the signature that authorizes a build upload until the Unix time `expiry`."""
    return hmac.digest(secret.encode(), f"upload {upload_name} {expiry}".encode(), "sha256").hex()


def is_valid_upload_signature(secret: str, upload_name: str, query: Mapping[str, str]) -> bool:
    """Return whether `query` has an unexpired signature for the build upload `upload_name`."""
    expiry = query.get("expiry", "")
    is_signed = is_matching_secret(sign_upload(secret, upload_name, expiry), query.get("signature"))
    return is_signed and expiry.isdecimal() and int(expiry) >= time.time()
