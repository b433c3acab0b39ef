"""Admission control: whether the node has the resources to run one more sandbox."""

import os
from collections.abc import Callable
from pathlib import Path

from agentenv import config
from agentenv.errors import CapacityError, ErrorCode
from agentenv.linux import available_memory, descriptors
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.storage.formats.manifest import MIB

_LAUNCH_MEMORY_MB = 48
"""The approximate memory that a launch uses. It is reserved from admission to `mark_started`."""


class AdmissionController:
    """Counts running sandboxes, and rejects new ones at a configured limit or a shortage."""

    def __init__(
        self, limits: config.SandboxConfig, volume_path: Path, on_shortage: Callable[[], None]
    ) -> None:
        """`on_shortage` is called when a sandbox is rejected for lack of a host resource."""
        self._is_closed = False
        self._on_shortage = on_shortage
        self._limits = limits
        self._volume_path = volume_path
        self._running_sandboxes: set[object] = set()
        self._starting_sandboxes: set[object] = set()

    @property
    def is_closed(self) -> bool:
        """Whether the node is stopping, and therefore rejects new sandboxes."""
        return self._is_closed

    @property
    def running_count(self) -> int:
        """The number of admitted sandboxes, including those that are still starting."""
        return len(self._running_sandboxes)

    @property
    def starting_count(self) -> int:
        """The number of admitted sandboxes whose launch is in progress."""
        return len(self._starting_sandboxes)

    def close(self) -> None:
        """Reject all new sandboxes, because the node is stopping."""
        self._is_closed = True

    def _get_unreserved_memory_mb(self) -> int:
        reserved_mb = self._limits.reserved_memory_mb + _LAUNCH_MEMORY_MB * self.starting_count
        return available_memory.get_available_bytes() // MIB - reserved_mb

    def estimate_capacity(self) -> int:
        """Return the approximate number of VMs that the node can run, including running ones."""
        additional_count = max(self._get_unreserved_memory_mb(), 0) // _LAUNCH_MEMORY_MB
        max_count = self.running_count + additional_count
        return min(max_count, self._limits.max_running or max_count, descriptors.get_max_vms())

    def find_resource_shortage(self) -> str | None:
        """Describe a shortage of file descriptors, memory or disk space, or return None."""
        if self.running_count >= descriptors.get_max_vms():
            nofile_limit = descriptors.get_nofile_limit()
            return f"its limit of {nofile_limit} open files (ulimit -n) allows no more VMs"
        if self._get_unreserved_memory_mb() < _LAUNCH_MEMORY_MB:
            return (
                f"less than {self._limits.reserved_memory_mb} MiB of memory "
                "(sandbox.reserved_memory_mb) would remain available"
            )
        volume_stats = os.statvfs(self._volume_path)
        if volume_stats.f_bavail * volume_stats.f_frsize < self._limits.reserved_disk_mb * MIB:
            return (
                f"less than {self._limits.reserved_disk_mb} MiB of disk space "
                "(sandbox.reserved_disk_mb) is free"
            )
        return None

    def find_rejection_reason(self) -> str | None:
        """Return the reason why a new sandbox would be rejected, or None if there is capacity."""
        if 0 < self._limits.max_running <= self.running_count:
            return f"sandbox.max_running is {self._limits.max_running}"
        return self.find_resource_shortage()

    def check_capacity(self) -> None:
        """Raise `CapacityError` if the node is full, or `RestartingError` if it is stopping."""
        if self._is_closed:
            raise DisconnectReason.NODE_RESTARTING.create_error()
        if reason := self.find_rejection_reason():
            if self.find_resource_shortage():
                self._on_shortage()
            # Client harnesses match "maximum number of concurrent" to decide to retry.
            raise CapacityError(
                f"the node has the maximum number of concurrent sandboxes: {reason}",
                error_code=ErrorCode.SANDBOX_LIMIT_REACHED,
            )

    def admit_sandbox(self, sandbox: object, *, was_running: bool = False) -> None:
        """Count `sandbox` as running and starting, or raise as `check_capacity` does.

        A sandbox that is replacing its VM, or that `was_running` before it was suspended, is
        always admitted.
        """
        if sandbox not in self._running_sandboxes and not was_running:
            self.check_capacity()
        self._running_sandboxes.add(sandbox)
        self._starting_sandboxes.add(sandbox)

    def mark_started(self, sandbox: object) -> None:
        """Release the memory that was reserved for the launch of `sandbox`."""
        self._starting_sandboxes.discard(sandbox)
        # The sandbox's open layers also use file descriptors.
        descriptors.reclaim_excess_pooled_vms()

    def release_sandbox(self, sandbox: object) -> None:
        """Stop counting `sandbox`, if it was admitted."""
        self._running_sandboxes.discard(sandbox)
        self._starting_sandboxes.discard(sandbox)
