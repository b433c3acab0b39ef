"""Changing the CPU scheduling and the I/O flusher state of the calling thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from agentenv.linux.capabilities import get_capabilities
from agentenv.linux.libc import syscall

_SYS_PRCTL = 157
_PR_SET_IO_FLUSHER = 57
_PR_GET_IO_FLUSHER = 58
_CAP_SYS_NICE = 23
_BULK_NICE_VALUE = 10


@contextmanager
def set_io_flusher(*, enabled: bool = True) -> Iterator[None]:
    """Set the thread's IO_FLUSHER state (prctl(2)) for the block, and then restore it.

    Without it, a block server that allocates memory can wait for write-back that only it can
    complete. New threads and processes inherit the state. It needs CAP_SYS_RESOURCE, which
    containers often lack; the state then stays unset.
    """
    try:
        was_enabled = syscall(_SYS_PRCTL, _PR_GET_IO_FLUSHER, 0, 0, 0, 0)
    except PermissionError:
        was_enabled = enabled
    if was_enabled != enabled:
        syscall(_SYS_PRCTL, _PR_SET_IO_FLUSHER, enabled, 0, 0, 0)
    try:
        yield
    finally:
        if was_enabled != enabled:
            syscall(_SYS_PRCTL, _PR_SET_IO_FLUSHER, was_enabled, 0, 0, 0)


@contextmanager
def use_batch_scheduling() -> Iterator[None]:
    """Use SCHED_BATCH during the block, so that the thread preempts no other when it wakes.

    Processes that the thread starts inherit the policy.
    """
    previous_policy = os.sched_getscheduler(0)
    previous_parameters = os.sched_getparam(0)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, previous_policy, previous_parameters)


@contextmanager
def lower_thread_priority() -> Iterator[None]:
    """Use SCHED_BATCH and a high nice value during the block, for bulk work."""
    previous_nice_value = os.getpriority(os.PRIO_PROCESS, 0)
    with use_batch_scheduling():
        effective_mask, _ = get_capabilities()
        if effective_mask & 1 << _CAP_SYS_NICE:  # Restoring the nice value needs this capability.
            os.setpriority(os.PRIO_PROCESS, 0, max(previous_nice_value, _BULK_NICE_VALUE))
        try:
            yield
        finally:
            os.setpriority(os.PRIO_PROCESS, 0, previous_nice_value)
