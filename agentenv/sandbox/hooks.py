"""The lifecycle webhook, which notifies the operator whenever a sandbox's VM starts or stops."""

import json
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import httpx
import trio

from agentenv import config, telemetry
from agentenv.errors import AgentEnvError, ForbiddenError, UpstreamUnreachableError
from agentenv.linux.files import get_descriptor_path
from agentenv.sandbox.record import SandboxRecord
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.sandbox.vm.machine import Vm

log = logging.getLogger(__name__)

_MAX_RESPONSE_LENGTH = 1000
_JSON_HEADERS = {"Content-Type": "application/json"}


class LifecycleHooks:
    """Posts start and stop events to `hooks.url`, if it is configured."""

    def __init__(self, hooks_config: config.HooksConfig) -> None:
        self._hooks_config = hooks_config

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    @asynccontextmanager
    async def notify_start_and_stop(self, record: SandboxRecord, vm: Vm) -> AsyncIterator[None]:
        """Post a start event on entry. On exit, kill `vm` and post a stop event.

        A stop event follows every start event that the hook may have received and did not reject.

        Raises:
            ForbiddenError: The hook responded to the start event with a 4xx status.
            UpstreamUnreachableError: The hook is unreachable, timed out, or failed in another way.
        """
        if not self._hooks_config.url:
            yield
            return
        journal_name = vm.disk.journal_name
        namespace_path = get_descriptor_path(vm.gateway.namespace.fd)
        is_rejected = False
        try:
            try:
                with telemetry.measure_phase("hook"):
                    await self._post_event("start", record, journal_name, namespace_path)
            except ForbiddenError:
                is_rejected = True
                raise
            yield
        finally:
            vm.kill(DisconnectReason.KILLED)
            if not is_rejected:
                await self.notify_stopped(record, journal_name, namespace_path)

    async def notify_stopped(
        self, record: SandboxRecord, journal_name: str, namespace_path: str | None
    ) -> None:
        """Post a stop event, even if the task is cancelled. A failure is only logged."""
        telemetry.current_request_id.set("")
        try:
            with trio.CancelScope(shield=True):
                if self._hooks_config.url:
                    await self._post_event("stop", record, journal_name, namespace_path)
        except AgentEnvError as error:
            log.warning("could not post the stop event: %s", error, extra={"sandbox_id": record.id})

    async def _post_event(
        self, event: str, record: SandboxRecord, journal_name: str, namespace_path: str | None
    ) -> None:
        body = {
            "event": event,
            "sandboxID": record.id,
            "instanceID": journal_name.partition(".")[0],
            "templateID": record.settings.template_id,
            "metadata": record.settings.metadata,
            "networkNamespace": namespace_path,
        }
        try:
            with trio.fail_after(self._hooks_config.timeout_seconds):
                async with (
                    httpx.AsyncClient(
                        verify=self._ssl_context, trust_env=False, timeout=None
                    ) as client,
                    client.stream(
                        "POST",
                        self._hooks_config.url,
                        content=json.dumps(body),
                        headers=_JSON_HEADERS,
                    ) as response,
                ):
                    response_text = await anext(response.aiter_text(_MAX_RESPONSE_LENGTH), "")
        except trio.TooSlowError:
            raise UpstreamUnreachableError(
                "the operator's hook did not respond within "
                f"hooks.timeout_seconds={self._hooks_config.timeout_seconds}"
            ) from None
        except Exception as error:  # The exceptions that httpx raises share no other base class.
            raise UpstreamUnreachableError(f"the operator's hook is unreachable: {error}") from None
        if response.is_client_error:
            raise ForbiddenError(
                f"the operator's hook rejected the sandbox: {response_text.strip()}"
            )
        if not response.is_success:
            raise UpstreamUnreachableError(
                f"the operator's hook responded with status {response.status_code}"
            )
