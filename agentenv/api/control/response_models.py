"""Serialization of sandboxes and templates to the JSON of E2B's responses."""

from datetime import UTC, datetime

from agentenv.mappings import drop_none_values
from agentenv.sandbox.record import SandboxRecord, SandboxSettings
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.templates.models import Template

JsonObject = dict[str, object]

ENVD_VERSION = "0.6.13"
_TEAM_NAME = "agentenv"


def format_timestamp(timestamp: datetime | float) -> str:
    """Format a UTC `datetime`, or a Unix time in seconds, as RFC 3339 with microseconds."""
    if not isinstance(timestamp, datetime):
        timestamp = datetime.fromtimestamp(timestamp, UTC)
    return timestamp.isoformat(timespec="microseconds").replace("+00:00", "Z")


def get_qualified_names(template: Template) -> list[str]:
    """Return a list of the template's TEAM/NAME, which is empty if it has no name."""
    return [f"{_TEAM_NAME}/{template.name}"] if template.name else []


def serialize_template_identity(template: Template) -> JsonObject:
    """Serialize the ID, names and visibility of `template`."""
    return {
        "templateID": template.id,
        "names": get_qualified_names(template),
        "aliases": [template.name] if template.name else [],
        "public": template.is_public,
    }


def _serialize_common_fields(record: SandboxRecord) -> JsonObject:
    return drop_none_values(
        {
            "sandboxID": record.id,
            "templateID": record.settings.template_id,
            "alias": record.settings.alias,
            "parentID": record.ancestor_ids[-1] if record.ancestor_ids else None,
            "clientID": "agentenv",
            "envdVersion": ENVD_VERSION,
            "cpuCount": record.snapshot.vm_size.cpus,
            "memoryMB": record.snapshot.vm_size.memory_mb,
        }
    )


def serialize_with_tokens(sandbox: Sandbox) -> JsonObject:
    """Serialize `sandbox` for a create or connect response, which includes its access tokens."""
    record = sandbox.record
    tokens = drop_none_values(
        {"envdAccessToken": record.access_token, "trafficAccessToken": record.traffic_token}
    )
    return _serialize_common_fields(record) | tokens


def serialize_list_item(sandbox: Sandbox) -> JsonObject:
    """Serialize `sandbox` for a list response, which omits its access tokens."""
    record = sandbox.record
    expires_at = record.expires_at if sandbox.status is SandboxStatus.PAUSED else None
    return _serialize_common_fields(record) | {
        "startedAt": format_timestamp(record.started_at),
        "endAt": format_timestamp(record.end_at),
        "diskSizeMB": record.snapshot.machine.disk_mb,
        "state": sandbox.status,
        "metadata": record.settings.metadata,
        "pausedRetentionSeconds": record.settings.retention_seconds,
        "expiresAt": expires_at and format_timestamp(expires_at),
    }


def serialize_details(sandbox: Sandbox) -> JsonObject:
    """Serialize `sandbox` with its tokens, lifecycle and network settings, and last failure."""
    snapshot = sandbox.record.snapshot
    settings = sandbox.record.settings
    on_timeout = "pause" if settings.pauses_on_timeout else "kill"
    body = (
        serialize_list_item(sandbox)
        | serialize_with_tokens(sandbox)
        | drop_none_values({"network": _serialize_network(settings) or None})
    )
    body["lifecycle"] = {
        "onTimeout": on_timeout,
        "autoResume": settings.auto_resume_timeout_seconds is not None,
    }
    body["allowInternetAccess"] = settings.allows_internet
    body["maxCpuCount"] = snapshot.machine.max_size.cpus
    body["maxMemoryMB"] = snapshot.machine.max_size.memory_mb
    if failure := sandbox.record.last_failure:
        body["lastFailure"] = {
            "reason": failure.reason,
            "message": failure.message,
            "time": format_timestamp(failure.occurred_at),
        }
    if sandbox.status is SandboxStatus.PAUSED:
        body["pauseMode"] = "full" if snapshot.memory else "filesystem"
    return body


def _serialize_network(settings: SandboxSettings) -> JsonObject:
    egress = settings.egress
    ingress = settings.ingress
    return drop_none_values(
        {
            "allowOut": egress.allowlist or None,
            "denyOut": egress.denylist or None,
            "dnsServers": egress.dns_servers,
            "allowPublicTraffic": ingress.is_public,
            "exposeLocalhostPorts": ingress.allows_loopback,
            "maskRequestHost": ingress.host_header_override,
            "httpsPorts": ingress.tls_ports or None,
        }
    )
