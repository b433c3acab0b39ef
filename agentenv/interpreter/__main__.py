"""The HTTP server that implements E2B's code interpreter protocol on port 49999."""

import json
import select
import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .contexts import KERNEL_ARGS_BY_LANGUAGE, KernelContext

PORT = 49999
_ENVD_PORT = 49983
_DEFAULT_CWD = "/home/user"

contexts_by_id: dict[str, KernelContext] = {}
default_contexts_by_language: dict[str, KernelContext] = {}
default_context_lock = threading.Lock()


class RequestRejectedError(Exception):
    """Ends a request with an HTTP error response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


def create_context(language: str | None, cwd: str | None) -> KernelContext:
    """Start and register a context. `language` defaults to Python, and `cwd` to `_DEFAULT_CWD`."""
    language = (language or "python").lower()
    if language not in KERNEL_ARGS_BY_LANGUAGE:
        supported_languages = ", ".join(KERNEL_ARGS_BY_LANGUAGE)
        raise RequestRejectedError(
            400, f"language must be one of {supported_languages}, not {language!r:.100}"
        )
    try:
        context = KernelContext(language, cwd or _DEFAULT_CWD)
    except OSError as error:
        raise RequestRejectedError(400, f"the kernel cannot start: {error}") from None
    contexts_by_id[context.metadata["id"]] = context
    return context


def get_default_context(language: str | None) -> KernelContext:
    """Return the default context of `language`. Create it if it is missing or was removed."""
    language = (language or "python").lower()
    with default_context_lock:
        context = default_contexts_by_language.get(language)
        if context is None or context.metadata["id"] not in contexts_by_id:
            context = create_context(language, cwd=None)
            default_contexts_by_language[language] = context
        return context


def get_context(context_id: str) -> KernelContext:
    """Return the context `context_id`, or raise `RequestRejectedError` with status 404."""
    if context_id not in contexts_by_id:
        raise RequestRejectedError(404, f"Context {context_id} not found")
    return contexts_by_id[context_id]


def fetch_sandbox_environment() -> dict[str, str]:
    """Fetch the sandbox's environment variables from the guest agent.

    They cannot be cached: this process started in the template, before the sandbox existed.
    """
    connection = HTTPConnection("127.0.0.1", _ENVD_PORT)
    connection.request("GET", "/envs")
    return dict(json.load(connection.getresponse()))


class InterpreterRequestHandler(BaseHTTPRequestHandler):
    """Serves the `/execute`, `/contexts` and `/health` routes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def _read_json_body(self) -> dict[str, Any]:
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding"):
            chunk_size = int(self.rfile.readline(), 16)
            data += self.rfile.read(chunk_size + 2)[:-2]  # Each chunk ends with CRLF.
            if chunk_size == 0:
                break
        return dict(json.loads(data or b"{}"))

    def _send_json_response(self, status: int, body: object) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _dispatch_request(self) -> None:
        try:
            try:
                body = self._read_json_body()
            except (ValueError, TypeError):
                raise RequestRejectedError(400, "the body must be a JSON object") from None
            match self.command, *self.path.partition("?")[0].strip("/").split("/"):
                case "POST", "execute":
                    self._execute_code(body)
                case "GET", "health":
                    self._send_json_response(200, "OK")
                case "GET", "contexts":
                    contexts = list(contexts_by_id.values())
                    self._send_json_response(200, [context.metadata for context in contexts])
                case "POST", "contexts":
                    context = create_context(body.get("language"), body.get("cwd"))
                    self._send_json_response(200, context.metadata)
                case "POST", "contexts", context_id, "restart":
                    get_context(context_id).restart_kernel()
                    self._send_json_response(200, None)
                case "DELETE", "contexts", context_id:
                    context = get_context(context_id)
                    del contexts_by_id[context_id]
                    context.close()
                    self._send_json_response(200, None)
                case _:
                    raise RequestRejectedError(
                        404, f"no route matches {self.command} {self.path!r:.100}"
                    )
        except RequestRejectedError as error:
            self._send_json_response(error.status, {"message": error.message})

    do_GET = do_POST = do_DELETE = _dispatch_request

    def _is_client_connected(self) -> bool:
        with suppress(OSError):
            is_readable = bool(select.select([self.connection], [], [], 0)[0])
            return not is_readable or bool(self.connection.recv(1, socket.MSG_PEEK))
        return False

    def _execute_code(self, body: dict[str, Any]) -> None:
        if not isinstance(body.get("code"), str):
            raise RequestRejectedError(400, "code must be a string")
        if body.get("context_id") and body.get("language"):
            raise RequestRejectedError(400, "Only one of context_id or language can be provided")
        context_id = body.get("context_id")
        context = (
            get_context(context_id) if context_id else get_default_context(body.get("language"))
        )
        environment = fetch_sandbox_environment() | (body.get("env_vars") or {})
        self.send_response(200)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in context.execute_code(body["code"], environment, self._is_client_connected):
            self._send_chunk(json.dumps(event).encode() + b"\n")
        self._send_chunk(b'{"type": "end_of_execution"}\n')
        self._send_chunk(b"")

    def _send_chunk(self, data: bytes) -> None:
        with suppress(OSError):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


get_default_context("python")
ThreadingHTTPServer(("", PORT), InterpreterRequestHandler).serve_forever()
