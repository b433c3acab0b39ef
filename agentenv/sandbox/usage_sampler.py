"""Samples of a sandbox's CPU, memory and disk usage, and trimming of an idle guest's file cache."""

import math
import time
from contextlib import suppress
from typing import NamedTuple

import trio

from agentenv.errors import DisconnectedError
from agentenv.guest import protocol
from agentenv.linux.process import get_cpu_seconds
from agentenv.sandbox.event_log import EventLog
from agentenv.sandbox.vm.guest_channel import GuestError
from agentenv.sandbox.vm.machine import Vm
from agentenv.storage.formats.manifest import MIB

SAMPLE_INTERVAL_SECONDS = 5
_INITIAL_INTERVAL_SECONDS = 1
"""The interval until the first sample. It is long enough not to delay the first command."""
_RECENT_SAMPLE_COUNT = 3600 // SAMPLE_INTERVAL_SECONDS
_IDLE_CPU_THRESHOLD_PERCENT = 5
_MAX_IDLE_CPU_SECONDS = 0.03
_BASELINE_CACHE_BYTES = 64 * MIB
"""The initial baseline. It covers the template's file cache, whose pages all its VMs share."""
_CACHE_GROWTH_THRESHOLD_BYTES = 32 * MIB


class UsageSample(NamedTuple):
    """A guest's resource usage at the Unix time `timestamp`."""

    timestamp: int
    cpu_count: int
    cpu_percent: float
    memory_used_bytes: int
    memory_cache_bytes: int
    memory_total_bytes: int
    disk_used_bytes: int
    disk_total_bytes: int


class UsageSampler:
    """Collects the usage samples of one sandbox, across all its VMs."""

    def __init__(self, event_log: EventLog) -> None:
        self.samples: list[UsageSample] = []
        self._event_log = event_log

    def add_sample(self, sample: UsageSample) -> None:
        """Append `sample`. Samples older than one hour are progressively downsampled."""
        self.samples.append(sample)
        if len(self.samples) >= 2 * _RECENT_SAMPLE_COUNT:
            self.samples[:_RECENT_SAMPLE_COUNT] = self.samples[:_RECENT_SAMPLE_COUNT:2]

    async def monitor_vm(self, vm: Vm) -> None:
        """Sample `vm` until it exits, and drop its file cache as `CacheTrimPolicy` determines."""
        if vm.origin_snapshot.machine.boot.protocol_version == 1:
            self._event_log.add_entry(
                "there are no metrics, because guest protocol version 1 is too old", "warn"
            )
            return
        reader = _GuestUsageReader(vm)
        trim_policy = CacheTrimPolicy()
        with suppress(DisconnectedError, OSError):
            while True:
                await trio.sleep(
                    SAMPLE_INTERVAL_SECONDS if reader.last_sample else _INITIAL_INTERVAL_SECONDS
                )
                with suppress(GuestError):
                    if sample := await reader.read_sample():
                        self.add_sample(sample)
                        if trim_policy.should_trim(sample):
                            await vm.channel.send_request(protocol.DropCaches(), protocol.Done)


class _GuestUsageReader:
    """Queries a guest's usage. An idle guest is skipped: queries would dominate its CPU time."""

    def __init__(self, vm: Vm) -> None:
        self.last_sample: UsageSample | None = None
        self._vm = vm
        self._last_usage: protocol.GuestResourceUsage | None = None
        self._last_call_count = -1
        self._last_cpu_seconds = 0.0

    async def read_sample(self) -> UsageSample | None:
        """Return a sample. The first call returns None, because CPU usage needs two readings."""
        channel = self._vm.channel
        vmm_pid = self._vm.instance.ram.pid
        has_used_cpu = get_cpu_seconds(vmm_pid) - self._last_cpu_seconds > _MAX_IDLE_CPU_SECONDS
        has_new_calls = channel.total_call_count != self._last_call_count
        if self.last_sample and not has_new_calls and not has_used_cpu:
            return self.last_sample._replace(timestamp=math.floor(time.time()), cpu_percent=0.0)
        with channel.open_call(protocol.GetResourceUsage()) as call:
            call_count = channel.total_call_count
            usage = await call.receive_reply(protocol.GuestResourceUsage)
        if self._last_usage:
            self.last_sample = _build_sample(self._vm, self._last_usage, usage)
        self._last_usage = usage
        self._last_call_count = call_count
        self._last_cpu_seconds = get_cpu_seconds(vmm_pid)
        return self.last_sample


class CacheTrimPolicy:
    """Decides when an idle guest should drop a file cache that has grown.

    The cache that remains after a trim, such as tmpfs files, becomes the new baseline, so that it
    does not trigger another trim.
    """

    def __init__(self) -> None:
        self._baseline_cache_bytes = _BASELINE_CACHE_BYTES
        self._idle_sample_count = 0
        self._needs_new_baseline = False

    def should_trim(self, sample: UsageSample) -> bool:
        """Record `sample`, and return whether the guest should drop its file cache now."""
        is_idle = sample.cpu_percent * sample.cpu_count < _IDLE_CPU_THRESHOLD_PERCENT
        self._idle_sample_count = self._idle_sample_count + 1 if is_idle else 0
        if self._needs_new_baseline:
            self._baseline_cache_bytes = sample.memory_cache_bytes
        growth_bytes = sample.memory_cache_bytes - self._baseline_cache_bytes
        self._needs_new_baseline = (
            self._idle_sample_count >= 2 and growth_bytes > _CACHE_GROWTH_THRESHOLD_BYTES
        )
        return self._needs_new_baseline


def _clamp_value(value: int, max_value: int) -> int:
    return min(max(value, 0), max_value)


def _build_sample(
    vm: Vm, previous_usage: protocol.GuestResourceUsage, usage: protocol.GuestResourceUsage
) -> UsageSample:
    """Build a sample from two readings. The guest is untrusted, so every value is clamped."""
    total_ticks = usage.total_ticks - previous_usage.total_ticks
    busy_ticks = _clamp_value(usage.busy_ticks - previous_usage.busy_ticks, total_ticks)
    max_memory_bytes = vm.size.memory_mb * MIB
    max_disk_bytes = vm.origin_snapshot.machine.disk_mb * MIB
    return UsageSample(
        timestamp=math.floor(time.time()),
        cpu_count=vm.size.cpus,
        cpu_percent=round(100 * busy_ticks / total_ticks, 2) if total_ticks > 0 else 0.0,
        memory_used_bytes=_clamp_value(usage.memory_used_bytes, max_memory_bytes),
        memory_cache_bytes=_clamp_value(usage.memory_cache_bytes, max_memory_bytes),
        memory_total_bytes=_clamp_value(usage.memory_total_bytes, max_memory_bytes),
        disk_used_bytes=_clamp_value(usage.disk_used_bytes, max_disk_bytes),
        disk_total_bytes=_clamp_value(usage.disk_total_bytes, max_disk_bytes),
    )
