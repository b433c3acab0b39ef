"""Tests of QEMU's emulation, boot, older snapshots, and the selection of an installation."""

from pathlib import Path

import pytest
import trio

from agentenv.config import Config
from agentenv.errors import HostError, VmmError
from agentenv.network.policy import HostEgressFilter
from agentenv.sandbox.hooks import LifecycleHooks
from agentenv.sandbox.launcher import Launcher
from agentenv.sandbox.vm.factory import VmFactory
from agentenv.sandbox.vm.pool_manager import VmPools
from agentenv.storage.block import fuse
from agentenv.vmm.qemu import installation, vmm
from agentenv.vmm.qemu.installation import find_installation, inspect_installation
from tests.vmm.snapshots import capture_snapshot
from tests.workloads import run_in_vm

# QEMU 7.2 copies the operand of the `add` into EFLAGS. `cmpxchg16b` may change only ZF.
EFLAGS_PROGRAM = """
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex(
    "53 31c0 31d2 31db 31c9"  # push rbx; zero rax, rdx, rbx and rcx
    "be 01000000 9c 9d"  # mov esi, 1; pushfq; popfq, after which QEMU treats its flags as computed
    "4881c6 40183605"  # add rsi, 0x05361840
    "480fc70f"  # cmpxchg16b [rdi]
    "9c 58 5b c3"  # pushfq; pop rax; pop rbx; ret
))
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
print(hex(ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(address)(address + 2048)))
"""
EXPECTED_EFLAGS = 0x246  # IF, ZF, PF and the reserved bit.


async def read_eflags(vm):
    return int(await run_in_vm(vm, f"python3 -S -c '{EFLAGS_PROGRAM}'"), 16)


async def test_cmpxchg16b_does_not_leak_an_operand_into_eflags(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        assert await read_eflags(vm) == EXPECTED_EFLAGS


@pytest.mark.slow
async def test_memory_saved_by_qemu_7_2_resumes_and_forks_without_the_eflags_leak(
    open_node_core, qemu_7_2_usr_directory, monkeypatch
):
    old_qemu = vmm.QemuVmm(inspect_installation(qemu_7_2_usr_directory))
    async with open_node_core() as (core, base):
        # Earlier releases left the PIC unmasked, so their snapshots have IRQ 0 pending in it.
        monkeypatch.setattr(vmm, "_BOOT_PORT_WRITES", vmm._BOOT_PORT_WRITES[1:])
        pools = VmPools(Config().pool, core.store, core.nursery)
        factory = VmFactory(
            old_qemu,
            fuse.serve_device,
            HostEgressFilter(()),
            core.store,
            pools.vmm_pools,
            core.foreground_activity,
            core.nursery,
        )
        old_launcher = Launcher(
            factory,
            pools.ready_pools,
            core.foreground_activity,
            LifecycleHooks(Config().hooks),
            core.store,
        )
        with core.store.reference_layers() as references:
            async with old_launcher.launch_vm(base.without_memory(), {}) as vm:
                assert await read_eflags(vm) != EXPECTED_EFLAGS
                await run_in_vm(vm, "echo 7.2 > /dev/shm/history")
                snapshot = await capture_snapshot(vm, references)
            assert snapshot.hardware.version == "7.2"

            async with core.launcher.launch_vm(snapshot, {}) as parent:
                await run_in_vm(parent, "echo resumed >> /dev/shm/history; echo disk > /file; sync")
                snapshot = await capture_snapshot(parent, references)
                assert snapshot.hardware == core.launcher.hardware
                async with core.launcher.launch_vm(snapshot, {}) as child:
                    for vm in parent, child:
                        command = "cat /dev/shm/history; dd if=/file iflag=direct status=none"
                        assert (await run_in_vm(vm, command)).split() == ["7.2", "resumed", "disk"]
                        assert await read_eflags(vm) == EXPECTED_EFLAGS


async def test_panic_before_the_console_driver_loads_is_reported(open_node_core, monkeypatch):
    async with open_node_core() as (core, base):
        # With too little memory, the kernel panics in `setup_arch`.
        monkeypatch.setattr(vmm, "_QEMU_KERNEL_ARGUMENTS", f"{vmm._QEMU_KERNEL_ARGUMENTS} mem=1M")
        with pytest.raises(VmmError, match=r"(?s)exited during startup: .*Kernel panic"):
            async with core.launcher.launch_vm(base.without_memory(), {}):
                pass


def count_wakeups(pid):
    return sum(
        int(line.split()[1])
        for status_path in Path(f"/proc/{pid}/task").glob("*/status")
        for line in status_path.read_text().splitlines()
        if line.startswith("voluntary_ctxt_switches")
    )


@pytest.mark.slow
async def test_idle_vm_wakeup_rate_is_below_pit_rate(open_node_core):
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        await trio.sleep(1)
        initial_count = count_wakeups(vm.instance.ram.pid)
        await trio.sleep(2)
        assert count_wakeups(vm.instance.ram.pid) - initial_count < 2 * 36


def write_fake_qemu(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("host_version", "uses_host"), [(None, False), ("9.2.4", False), ("10.0.2", True)]
)
def test_host_qemu_is_used_only_if_it_meets_minimum_version(
    tmp_path, monkeypatch, host_version, uses_host
):
    host_usr_directory = tmp_path / "usr"
    extracted_directory = tmp_path / "extracted"
    monkeypatch.setattr(installation, "_HOST_USR_DIRECTORY", host_usr_directory)
    if host_version:
        write_fake_qemu(
            host_usr_directory / "bin/qemu-system-x86_64", f"echo version {host_version}"
        )
    assert (find_installation(extracted_directory) is not None) == uses_host
    write_fake_qemu(extracted_directory / "bin/qemu-system-x86_64", "")
    write_fake_qemu(
        extracted_directory / "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", "echo version 10.0.8"
    )
    assert find_installation(extracted_directory).usr_directory == (
        host_usr_directory if uses_host else extracted_directory
    )


def test_qemu_that_fails_to_run_is_reported_with_its_error(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "_HOST_USR_DIRECTORY", tmp_path)
    write_fake_qemu(tmp_path / "bin/qemu-system-x86_64", "echo missing library >&2; exit 1")
    with pytest.raises(HostError, match="-version failed: missing library"):
        find_installation(tmp_path / "extracted")
