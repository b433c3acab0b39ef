"""Diagnosis of a VM that stopped without a client's request."""

import re
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from attrs import Factory, frozen

from agentenv.storage.layers.stack import LayerStack
from agentenv.validation import json_key
from agentenv.vmm.interface import VmmInstance


class FailureReason(StrEnum):
    """The cause of a failure. The values are stored in records and returned by the API."""

    GUEST_PANIC = "guest_panic"
    GUEST_POWEROFF = "guest_poweroff"
    GUEST_REBOOT = "guest_reboot"
    GUEST_PROTOCOL_ERROR = "guest_protocol_error"
    VMM_CRASHED = "vmm_crashed"
    STORAGE_CORRUPT = "storage_corrupt"
    NODE_CRASHED = "node_crashed"
    INTERNAL_ERROR = "internal_error"


@frozen
class SandboxFailure:
    """An unrequested stop of a sandbox's VM."""

    reason: Annotated[FailureReason, json_key("reason")]
    message: Annotated[str, json_key("message")]
    """A clause in which "it" refers to the sandbox, such as "its guest rebooted"."""
    occurred_at: Annotated[datetime, json_key("time")] = Factory(lambda: datetime.now(UTC))


_KERNEL_EXIT_PATTERN = re.compile(
    r"\] (?:(?P<guest_panic>Kernel panic - not syncing: .*)"
    r"|(?P<guest_reboot>reboot: Restarting system|sysrq: Resetting)"
    r"|(?P<guest_poweroff>reboot: (?:Power down|Power off not available|System halted)))"
)
_MAX_PANIC_LENGTH = 200


def parse_guest_exit(console_text: str) -> SandboxFailure | None:
    """Return the last panic, reboot or power-off that the guest's kernel logged, if any."""
    if not (matches := list(_KERNEL_EXIT_PATTERN.finditer(console_text))):
        return None
    reason = FailureReason(matches[-1].lastgroup or "")
    if reason is FailureReason.GUEST_PANIC:
        detail = matches[-1][reason].partition(": ")[2][:_MAX_PANIC_LENGTH]
        return SandboxFailure(reason, f"its guest's kernel panicked ({detail})")
    action = "rebooted" if reason is FailureReason.GUEST_REBOOT else "powered off"
    return SandboxFailure(reason, f"its guest {action}")


def find_corruption(mapped_stack: LayerStack) -> str | None:
    """Return the checksum error of a layer in `mapped_stack`. An unreadable page ends the VMM."""
    return next(filter(None, (layer.corruption_message for layer in mapped_stack.layers)), None)


async def find_exit_cause(instance: VmmInstance, mapped_stack: LayerStack) -> SandboxFailure | None:
    """Return the memory corruption or the guest kernel exit that stopped `instance`, if any."""
    await instance.console.read_tail()  # This waits for the remaining console output.
    if corruption := find_corruption(mapped_stack):
        return SandboxFailure(FailureReason.STORAGE_CORRUPT, corruption)
    return parse_guest_exit(instance.console.text)
