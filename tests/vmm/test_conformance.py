"""Conformance tests for both VMMs. They use QEMU, or Firecracker with `--production`."""

import errno
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import trio
from attrs import evolve

from agentenv.concurrency import open_task_group
from agentenv.errors import DisconnectedError, StorageError, VmmError
from agentenv.sandbox.vm.guest_channel import GuestError
from agentenv.storage.block.disk import read_journal
from agentenv.storage.formats import journal
from agentenv.vmm.isolation import VMM_NICENESS
from tests.vmm.snapshots import capture_snapshot
from tests.workloads import run_in_vm

pytestmark = pytest.mark.portable


async def test_vms_launched_from_capture_inherit_memory_and_disk_and_are_independent(
    open_node_core,
):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as parent:
        await run_in_vm(
            parent, "echo memory > /dev/shm/a; echo disk | dd of=/a oflag=direct bs=512 conv=sync"
        )
        with core.store.reference_layers() as references:
            snapshot = await capture_snapshot(parent, references)
            assert core.store.get_layer(snapshot.memory.layers[-1]).file_size < 24 << 20
            for name in "one", "two":
                async with core.launcher.launch_vm(snapshot, {"NAME": name}) as child:
                    output = await run_in_vm(
                        child, "echo $NAME >> /dev/shm/a; head -qn9 /dev/shm/a; head -c4 /a"
                    )
                    assert output.split() == ["memory", name, "disk"]
        assert await run_in_vm(parent, "cat /dev/shm/a") == "memory"


async def test_output_stream_is_complete_across_captures(open_node_core):
    async def assert_command_output_is_complete():
        assert (await run_in_vm(vm, "seq 300000; cat /go; seq 3")).split() == [
            str(number) for number in (*range(1, 300001), 1, 2, 3)
        ]

    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        await run_in_vm(vm, "mkfifo /go")
        async with open_task_group() as nursery:
            nursery.start_soon(assert_command_output_is_complete)
            for _ in range(4):
                await trio.sleep(0.02)
                with core.store.reference_layers() as references:
                    await capture_snapshot(vm, references)
            await run_in_vm(vm, ": > /go")


async def test_guest_flush_is_recorded_in_journal(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        await run_in_vm(vm, "dd if=/dev/urandom of=/a bs=1M count=2 conv=fsync")
        changes = journal.replay_journal(
            read_journal(core.store, vm.disk.journal_name)
        ).index_changes
        assert sum(end - start for start, end, _ in changes) >= 2 << 20


async def test_failed_disk_write_fails_guest_write_or_capture(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        await run_in_vm(vm, "head -c 4096 /dev/zero > /a; sync")
        with (
            patch.object(vm.disk, "write", side_effect=OSError(errno.ENOSPC, "injected failure")),
            # Either the guest's write fails with EIO, or the capture fails.
            pytest.raises((GuestError, StorageError), match=r"Input/output|to its disk failed"),
            core.store.reference_layers() as references,
        ):
            await run_in_vm(vm, "dd if=/dev/urandom of=/a bs=4k count=1 oflag=direct conv=notrunc")
            await capture_snapshot(vm, references)


async def test_guest_has_expected_virtio_devices(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        drivers = await run_in_vm(vm, "ls -d /sys/bus/virtio/drivers/*/virtio? | cut -d/ -f6")
        channel_driver = (
            "virtio_console"
            if core.launcher.hardware.vmm == "qemu"
            else "vmw_vsock_virtio_transport"
        )
        expected = [
            channel_driver,
            *(f"virtio_{name}" for name in ("balloon", "blk", "blk", "net")),
        ]
        assert drivers.split() == sorted(expected)
        assert await run_in_vm(vm, "cat /sys/block/vda/ro /sys/block/vdb/ro") == "1\n0"


async def test_vmm_process_is_confined(open_node_core):
    async with (
        open_node_core() as (core, base),
        core.launcher.launch_vm(base, {}) as first_vm,
        core.launcher.launch_vm(base, {}) as second_vm,
    ):
        uids = {
            assert_confined_and_get_uid(vm.instance.ram.pid, core, base)
            for vm in (first_vm, second_vm)
        }
        assert len(uids - {0}) == 2


def assert_confined_and_get_uid(pid, core, base):
    proc_directory = Path(f"/proc/{pid}")
    for thread_directory in (proc_directory / "task").iterdir():
        status = dict(
            line.split(":\t") for line in (thread_directory / "status").read_text().splitlines()
        )
        if not status["Name"].startswith("kvm-"):  # Skip KVM's kernel worker thread.
            assert (int(status["CapEff"], 16), status["Seccomp"]) == (0, "2"), status["Name"]
    if core.launcher.hardware.vmm == "qemu":
        assert os.getpriority(os.PRIO_PROCESS, pid) == VMM_NICENESS
        assert os.sched_getscheduler(pid) == os.SCHED_BATCH != os.sched_getscheduler(0)
    for namespace_type in "mnt", "net", "pid", "ipc":
        assert os.readlink(proc_directory / "ns" / namespace_type) != os.readlink(
            f"/proc/self/ns/{namespace_type}"
        )
    assert not {"etc", "proc", "root", "sys", "var"} & set(os.listdir(proc_directory / "root"))

    uid = int(status["Uid"].split()[0])
    memory_file_stat = (core.store.directory / base.memory.layers[0]).stat()
    assert (memory_file_stat.st_uid, memory_file_stat.st_mode & 0o022) == (0, 0)
    memory_fd_links = [
        link
        for link in (proc_directory / "fd").iterdir()
        if "memory" in os.readlink(link) or ".flat" in os.readlink(link)
    ]
    assert memory_fd_links
    assert not any(link.lstat().st_mode & 0o200 for link in memory_fd_links), (
        "memory is open for writing"
    )

    if core.launcher.hardware.vmm == "firecracker":
        cgroup_directory = Path(
            "/sys/fs/cgroup" + (proc_directory / "cgroup").read_text().strip().partition("::")[2]
        )
        assert (cgroup_directory / "cgroup.procs").read_text().split() == [str(pid)]
        for limit_name in "memory.max", "cpu.max", "pids.max":
            assert not (cgroup_directory / limit_name).read_text().startswith("max")
    return uid


async def test_guest_panic_closes_channel_and_appears_on_console(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        with pytest.raises(DisconnectedError):
            await run_in_vm(vm, "echo c > /proc/sysrq-trigger")
        assert "sysrq" in await vm.read_console_tail()


async def test_corrupt_device_state_is_rejected(open_node_core):
    async with open_node_core() as (core, base):
        corrupt_snapshot = evolve(
            base, memory=evolve(base.memory, device_state=b"not a state" * 99)
        )
        with pytest.raises(VmmError):
            async with core.launcher.launch_vm(corrupt_snapshot, {}):
                pass


async def test_launch_can_be_canceled_at_any_point(open_node_core):
    async with open_node_core() as (core, base):
        timeout_seconds = 0.001
        launch_count = 0
        while not launch_count:
            with trio.move_on_after(timeout_seconds):
                async with core.launcher.launch_vm(base, {}):
                    launch_count += 1
            timeout_seconds *= 1.6
        assert timeout_seconds > 0.004, "no launch was canceled"
