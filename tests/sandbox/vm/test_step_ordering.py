"""The order of the steps of a launch or a capture, with injected delays and failures."""

import errno
import time
from unittest.mock import patch

import pytest
import trio
import trio.testing

from agentenv.linux import process
from agentenv.sandbox.vm.launch_limiter import LaunchLimiter
from agentenv.sandbox.vm.pool import CONTENTION_TIMEOUT_SECONDS
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.memory.guest_ram import GuestRam
from agentenv.storage.memory.snapshotter import MemorySnapshotter
from tests.workloads import run_in_vm


@pytest.mark.slow
@pytest.mark.parametrize("needs_page_comparison", [True, False])
async def test_capture_reads_memory_only_while_vm_is_stopped(
    open_node_core, monkeypatch, needs_page_comparison
):
    def read_slowly(*arguments):
        events.append("read")
        time.sleep(0.02)
        original_read(*arguments)
        events.append("read")

    async def stop_slowly():
        await trio.sleep(0.05)
        await original_stop()
        events.append("stopped")

    async def record_resume():
        events.append("resuming")
        return await original_resume()

    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        events = []
        original_read = GuestRam.read_into
        original_stop = vm.instance.stop
        original_resume = vm.instance.resume
        vm.instance.stop = stop_slowly
        vm.instance.resume = record_resume
        monkeypatch.setattr(GuestRam, "read_into", read_slowly)
        monkeypatch.setattr(
            MemorySnapshotter, "_needs_page_comparison", lambda *_: needs_page_comparison
        )
        with core.store.reference_layers() as references:
            await vm.capture_snapshot(references, include_memory=True, durable=True)
    assert (events[0], set(events[1:-1]), events[-1]) == ("stopped", {"read"}, "resuming")


@pytest.mark.slow
async def test_capture_succeeds_after_caller_closes_references(open_node_core):
    async def sync_after_delay(store, layer_names):
        await trio.sleep(0.1)  # Allow time for unreferenced layers to be deleted.
        await original_sync(store, layer_names)

    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        references = core.store.reference_layers()
        references.close()
        original_sync = LayerStore.sync_layers
        with patch.object(LayerStore, "sync_layers", sync_after_delay):
            await vm.capture_snapshot(references, include_memory=True, durable=True)
        assert await run_in_vm(vm, "echo alive") == "alive"


@pytest.mark.slow
async def test_jail_is_killed_if_opening_its_pidfd_fails(open_node_core):
    emfile_error = OSError(errno.EMFILE, "Too many open files")
    async with open_node_core() as (core, base_snapshot):
        with (
            patch.object(process, "open_kill_callback", side_effect=emfile_error),
            pytest.raises(OSError, match="Too many open files"),
        ):
            async with core.launcher.launch_vm(base_snapshot, {}):
                pass


async def test_launch_permits_are_granted_in_order_on_release_or_expiry(autojump_clock):
    async def simulate_launch(name, duration, timeout_seconds=100):
        """`duration` and `start_times` are in units of the permit timeout."""
        with trio.move_on_after(timeout_seconds):
            async with limiter.acquire_permit():
                start_times[name] = trio.current_time() / CONTENTION_TIMEOUT_SECONDS
                await trio.sleep(duration * CONTENTION_TIMEOUT_SECONDS)

    limiter = LaunchLimiter(max_launches=2)
    start_times = {}
    launches = [
        ("slow", 9),
        ("fast", 0.25),
        ("cancelled", 9, 0.1),
        ("third", 9),
        ("fourth", 9),
        ("fifth", 0),
    ]
    async with trio.open_nursery() as nursery:
        for arguments in launches:
            nursery.start_soon(simulate_launch, *arguments)
            await trio.testing.wait_all_tasks_blocked()
    assert start_times == {"slow": 0, "fast": 0, "third": 0.25, "fourth": 1, "fifth": 1.25}


@pytest.mark.slow
@pytest.mark.parametrize("dirty_mb", [pytest.param(1, marks=pytest.mark.portable), 20])
async def test_capture_syncs_guest_without_freezing_it(open_node_core, dirty_mb):
    async with (
        open_node_core() as (core, base_snapshot),
        core.launcher.launch_vm(base_snapshot, {}) as vm,
    ):
        await run_in_vm(vm, f"head -c {dirty_mb}M /dev/zero > /file")
        with (
            core.store.reference_layers() as references,
            patch.object(vm.channel, "freeze_guest", wraps=vm.channel.freeze_guest) as freeze_spy,
        ):
            snapshot = await vm.capture_snapshot(references, include_memory=True, durable=True)
            assert core.store.get_layer(snapshot.disk_layers[-1]).file_size > dirty_mb << 20
    assert snapshot.memory.is_synced
    assert {call.kwargs["sync"] for call in freeze_spy.call_args_list} == {False}
