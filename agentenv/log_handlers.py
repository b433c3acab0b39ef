"""Log output: structured entries for the systemd journal, or text lines on standard error."""

import logging
import os
import socket
import sys

from agentenv import telemetry

_JOURNAL_SOCKET_PATH = "/run/systemd/journal/socket"
_SYSLOG_PRIORITIES_BY_LEVEL = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
_SYSLOG_ERROR_PRIORITY = 3
_MAX_MESSAGE_LENGTH = 1 << 16


def _get_context_fields(record: logging.LogRecord) -> dict[str, str]:
    sandbox_id = getattr(record, "sandbox_id", "") or telemetry.current_sandbox_id.get()
    fields = {"sandbox_id": sandbox_id, "request_id": telemetry.current_request_id.get()}
    return {name: value for name, value in fields.items() if value}


class _LineFormatter(logging.Formatter):
    """Indents continuation lines, so that text from a guest or client cannot forge a log entry."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f"{name}={value} " for name, value in _get_context_fields(record).items())
        return f"{self.formatTime(record)} {record.levelname} {fields}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if text.isprintable():
            return text
        text = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
        return text.replace("\n", "\n    ")


class _JournalHandler(logging.Handler):
    """Sends each record as one datagram in the journal's native protocol."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter())
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def emit(self, record: logging.LogRecord) -> None:
        fields = _get_context_fields(record)
        prefix = f"{fields['sandbox_id']}: " if "sandbox_id" in fields else ""
        priority = _SYSLOG_PRIORITIES_BY_LEVEL.get(record.levelno, _SYSLOG_ERROR_PRIORITY)
        fields |= {
            "message": prefix + self.format(record)[:_MAX_MESSAGE_LENGTH],
            "priority": str(priority),
            "syslog_identifier": "agentenv",
        }
        datagram = b""
        for name, value in fields.items():
            encoded_value = value.encode(errors="replace")
            encoded_length = len(encoded_value).to_bytes(8, "little")
            datagram += b"%s\n%s%s\n" % (name.upper().encode(), encoded_length, encoded_value)
        try:
            self._socket.sendto(datagram, socket.MSG_DONTWAIT, _JOURNAL_SOCKET_PATH)
        except BlockingIOError:  # Drop the record: a stalled journal must not block the node.
            pass
        except OSError:
            print(_LineFormatter().format(record), file=sys.stderr)


def configure_logging() -> None:
    """Log to the journal if standard error is connected to it, and otherwise to standard error."""
    stderr_stat = os.fstat(sys.stderr.fileno())
    handler: logging.Handler
    if os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}":
        handler = _JournalHandler()
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_LineFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    # At INFO, httpx logs URLs, which can contain signatures and credentials.
    logging.getLogger("httpx").setLevel(logging.WARNING)
