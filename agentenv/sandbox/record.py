"""The stored record of a sandbox, and its settings."""

import secrets
import string
from datetime import datetime, timedelta
from typing import Annotated

from attrs import evolve, frozen

from agentenv.errors import IdempotencyMismatchError, InvalidArgumentError
from agentenv.network.policy import ALLOW_ALL_POLICY, DENY_ALL_POLICY, EgressPolicy
from agentenv.sandbox.vm.failure import SandboxFailure
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.storage.formats.manifest import Snapshot
from agentenv.validation import json_key


def generate_id() -> str:
    """Return a random ID of 20 base-36 digits."""
    random_value = secrets.randbits(128)
    digits = string.digits + string.ascii_lowercase
    return "".join(digits[random_value // 36**exponent % 36] for exponent in range(20))


@frozen
class IngressSettings:
    """The settings for inbound traffic to a sandbox's ports. None means not specified."""

    is_public: Annotated[bool | None, json_key("is_public")] = None
    allows_loopback: Annotated[bool | None, json_key("reaches_loopback")] = None
    host_header_override: Annotated[str | None, json_key("host_mask")] = None
    tls_ports: Annotated[tuple[int, ...], json_key("tls_ports")] = ()


@frozen
class SandboxSettings:
    """The settings that a sandbox was created with, which its forks inherit."""

    template_id: Annotated[str, json_key("template_id")]
    metadata: Annotated[dict[str, str], json_key("metadata")]
    environment: Annotated[dict[str, str], json_key("environment")]
    is_secure: Annotated[bool, json_key("is_secure")] = True
    pauses_on_timeout: Annotated[bool, json_key("pauses_on_timeout")] = False
    saves_memory_on_timeout: Annotated[bool, json_key("timeout_keeps_memory")] = True
    allows_internet: Annotated[bool | None, json_key("allows_internet")] = None
    egress: Annotated[EgressPolicy, json_key("egress")] = ALLOW_ALL_POLICY
    ingress: Annotated[IngressSettings, json_key("ingress")] = IngressSettings()
    alias: Annotated[str | None, json_key("alias")] = None
    auto_resume_timeout_seconds: Annotated[int | None, json_key("wakes_for")] = None
    """The timeout after traffic resumes the sandbox, or None if auto-resume is disabled."""
    retention_seconds: Annotated[int | None, json_key("retention")] = None
    """How long the sandbox may stay paused before it is deleted, or None for no limit."""

    @property
    def effective_egress_policy(self) -> EgressPolicy:
        """`egress`, with all addresses added to its denylist if `allows_internet` is False."""
        if self.allows_internet is False:
            return evolve(self.egress, denylist=self.egress.denylist + DENY_ALL_POLICY.denylist)
        return self.egress

    def validate(self) -> None:
        """Raise `InvalidArgumentError` if the network settings are invalid or inconsistent."""
        self.effective_egress_policy.validate()
        if self.ingress.is_public is False and not self.is_secure:
            raise InvalidArgumentError("allowPublicTraffic can be false only for a secure sandbox")


@frozen
class IdempotencyKey:
    """The idempotency key of a request, and a digest of that request."""

    value: Annotated[str, json_key("key")]
    request_digest: Annotated[str, json_key("digest")]

    def check_digest(self, stored_digest: str) -> None:
        """Raise `IdempotencyMismatchError` if `stored_digest` belongs to a different request."""
        if self.request_digest != stored_digest:
            raise IdempotencyMismatchError("the Idempotency-Key was used with a different request")


@frozen
class SandboxRecord:
    """The durable state of one sandbox."""

    id: Annotated[str, json_key("id")]
    access_token: Annotated[str | None, json_key("token")]
    settings: Annotated[SandboxSettings, json_key("settings")]
    started_at: Annotated[datetime, json_key("started_at")]
    end_at: Annotated[datetime, json_key("end_at")]
    snapshot: Annotated[Snapshot, json_key("snapshot")]
    """A paused sandbox's complete state, or the disk that a running sandbox was launched with."""
    journal_name: Annotated[str | None, json_key("journal")] = None
    """The journal of the writable disk, if the sandbox is running or has not been recovered."""
    traffic_token: Annotated[str | None, json_key("traffic_token")] = None
    idempotency_key: Annotated[IdempotencyKey | None, json_key("receipt")] = None
    ancestor_ids: Annotated[tuple[str, ...], json_key("ancestors")] = ()
    """The IDs of the ancestors that existed at the time of the fork. The parent is last."""
    retention_changed_at: Annotated[datetime | None, json_key("retained_at")] = None
    """The time at which `settings.retention_seconds` was last set."""
    suspended_timeout_seconds: Annotated[float | None, json_key("suspended_with")] = None
    """The remaining timeout, if the sandbox is suspended for a shutdown or a migration."""
    is_offered: Annotated[bool, json_key("is_offered")] = False
    """Whether another node may have adopted the sandbox. Any change needs a retraction first."""
    last_failure: Annotated[SandboxFailure | None, json_key("last_failure")] = None
    is_paused_by_failure: Annotated[bool, json_key("is_interrupted")] = False
    """Whether `last_failure` paused the sandbox. If so, `end_at` is still its running deadline."""

    @property
    def expires_at(self) -> datetime | None:
        """The time at which the sandbox is deleted if it is paused, or None for no limit."""
        if self.is_paused_by_failure and not self.settings.pauses_on_timeout:
            return self.end_at
        if self.settings.retention_seconds is None:
            return None
        retention_start = max(self.end_at, self.retention_changed_at or self.end_at)
        return retention_start + timedelta(seconds=self.settings.retention_seconds)

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers and the journal that this record references."""
        return (
            (*self.snapshot.layers, self.journal_name)
            if self.journal_name
            else self.snapshot.layers
        )

    @property
    def environment(self) -> dict[str, str]:
        """The guest's environment variables: the template's, the sandbox's, and E2B's."""
        return {
            **dict(self.snapshot.defaults.environment),
            **self.settings.environment,
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": self.id,
            "E2B_TEMPLATE_ID": self.settings.template_id,
        }


def get_sandbox_table(database: RecordDatabase) -> RecordTable[SandboxRecord]:
    """Return the table of sandbox records in `database`."""
    return RecordTable(database, "sandbox", SandboxRecord)
