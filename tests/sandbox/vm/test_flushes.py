"""Flushes and blocked requests that arrive while a VM is being stopped for a capture."""

import errno
import secrets
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from agentenv.errors import StorageError
from agentenv.storage.block.disk import read_journal
from agentenv.storage.formats import journal
from agentenv.storage.formats.lsmt import ZERO_FILL
from tests.workloads import run_in_vm

pytestmark = [pytest.mark.slow, pytest.mark.portable]


async def write_marker(vm, dd_option):
    """Write a file in the guest with `dd`, and return its random contents."""
    marker = secrets.token_hex(2048)
    await run_in_vm(vm, f"printf {marker} | dd of=/marker bs=4k iflag=fullblock {dd_option}")
    return marker.encode()


def is_journaled(store, vm, marker):
    """Return whether a crash would recover `marker` from the upper layer of the VM's disk."""
    journal_state = journal.replay_journal(read_journal(store, vm.disk.journal_name))
    return any(
        marker
        in store.get_layer(journal_state.upper_layer_name).read_file_range(file_offset, end - start)
        for start, end, file_offset in journal_state.index_changes
        if file_offset != ZERO_FILL
    )


def run_before_cpus_stop(vm, action):
    """Make the next capture run `action`, with workloads thawed, just before the CPUs stop."""
    original_quiesce = vm.instance.quiesce
    original_stop = vm.instance.stop

    async def run_action():
        vm.channel.thaw_guest()
        await action()
        await vm.channel.freeze_guest(sync=False)

    async def quiesce_after_action():
        vm.instance.quiesce = original_quiesce
        await run_action()
        is_quiescent = await original_quiesce()
        if not is_quiescent:
            vm.instance.stop = stop_after_action
        return is_quiescent

    async def stop_after_action():
        vm.instance.stop = original_stop
        await run_action()
        await original_stop()

    vm.instance.quiesce = quiesce_after_action


async def test_guest_flush_during_stop_is_durable_on_completion(open_node_core):
    async def write_marker_and_record_durability():
        results.append(is_journaled(core.store, vm, await write_marker(vm, "conv=fsync")))

    results = []
    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        run_before_cpus_stop(vm, write_marker_and_record_durability)
        with core.store.reference_layers() as references:
            await vm.capture_snapshot(references, include_memory=True, durable=False)
    assert set(results) == {True}


async def test_frozen_guest_does_not_wait_for_earlier_unflushed_writes(
    open_node_core, pytestconfig
):
    async def record_durability_and_freeze(*, sync):
        results["was_synced_before_freeze"] = is_journaled(core.store, vm, marker)
        await original_freeze(sync=sync)

    async def stop_and_record_flush():
        flush_spy.reset_mock()
        await original_stop()
        results["was_synced_by_stop"] = flush_spy.called

    results = {}
    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        marker = await write_marker(vm, "oflag=direct")
        original_freeze = vm.channel.freeze_guest
        original_stop = vm.instance.stop
        vm.channel.freeze_guest = record_durability_and_freeze
        vm.instance.stop = stop_and_record_flush
        vm.sync_running_guest = AsyncMock(return_value=True)
        flush_spy = Mock(wraps=vm.disk._flush_data_and_journal)
        vm.disk._flush_data_and_journal = flush_spy
        with core.store.reference_layers() as references:
            await vm.capture_snapshot(references, include_memory=True, durable=False)
    if pytestconfig.option.production:  # The write is in the ublk device's cache until the stop.
        assert not results["was_synced_by_stop"]
    else:
        assert results["was_synced_before_freeze"]


async def test_capture_fails_and_vm_continues_if_disk_blocks_during_stop(open_node_core):
    async def write_unflushed():
        markers.append(await write_marker(vm, "oflag=direct"))

    def flush_unless_full():
        """Fail only while the guest is frozen, so that it is the VMM's flush that blocks."""
        if is_full and vm.channel._deferred_buffer is not None:
            raise OSError(errno.ENOSPC, "No space left")
        original_flush()

    markers = []
    is_full = True
    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        vm.disk_export.retries_resource_errors = True  # Behave like a sandbox instead of a build.
        original_flush = vm.disk.flush
        vm.disk.flush = flush_unless_full
        run_before_cpus_stop(vm, write_unflushed)
        with core.store.reference_layers() as references:
            # The first capture blocks during the stop, and the second fails immediately.
            for _ in range(2):
                with trio.fail_after(25), pytest.raises(StorageError, match="No space left"):
                    await vm.capture_snapshot(references, include_memory=True, durable=False)
            is_full = False
            await vm.disk_export.wait_until_unblocked()
            await vm.capture_snapshot(references, include_memory=True, durable=True)
        assert markers[-1].decode() in str(await run_in_vm(vm, "dd if=/marker iflag=direct bs=4k"))
