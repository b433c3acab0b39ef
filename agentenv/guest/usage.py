"""Handlers that report the guest's resource usage and drop its caches."""

import os

from agentenv.guest import protocol
from agentenv.guest.calls import IncomingCall


class UsageReader:
    """Reads CPU, memory and disk usage. Its files stay open, as it is polled every few seconds."""

    def __init__(self) -> None:
        self._stat_fd = os.open("/proc/stat", os.O_RDONLY)
        self._meminfo_fd = os.open("/proc/meminfo", os.O_RDONLY)

    def report_usage(self, call: IncomingCall, _: protocol.GetResourceUsage) -> None:
        """Finish `call` with the current usage. The disk usage is that of the root file system."""
        ticks = [int(field) for field in os.pread(self._stat_fd, 256, 0).split()[1:9]]
        total_ticks = sum(ticks)
        idle_ticks = ticks[3] + ticks[4]  # The idle and iowait columns.
        # The first five lines are MemTotal, MemFree, MemAvailable, Buffers and Cached.
        sizes_kib = os.pread(self._meminfo_fd, 256, 0).split()[1:15:3]
        total_bytes, _free_bytes, available_bytes, _buffer_bytes, cache_bytes = (
            int(size_kib) << 10 for size_kib in sizes_kib
        )
        disk_stats = os.statvfs("/")
        call.finish(
            protocol.GuestResourceUsage(
                busy_ticks=total_ticks - idle_ticks,
                total_ticks=total_ticks,
                memory_used_bytes=total_bytes - available_bytes,
                memory_cache_bytes=cache_bytes,
                memory_total_bytes=total_bytes,
                disk_used_bytes=(disk_stats.f_blocks - disk_stats.f_bfree) * disk_stats.f_frsize,
                disk_total_bytes=disk_stats.f_blocks * disk_stats.f_frsize,
            )
        )


def drop_caches(call: IncomingCall, _: protocol.DropCaches) -> None:
    """Sync and drop the kernel's caches in a child process, and finish `call` without waiting."""
    if not os.fork():  # The work can take seconds, during which PID 1 must stay responsive.
        try:
            os.closerange(3, 1 << 20)
            os.sync()
            with open("/proc/sys/vm/drop_caches", "w") as sysctl_file:
                sysctl_file.write("3")
        finally:
            os._exit(0)
    call.finish(protocol.Done())
