"""Tests of Firecracker's memory capture, vsock and CPU compatibility, and of its download."""

import errno
import hashlib
import os
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import trio
from attrs import evolve

from agentenv.addresses import GUEST_ADDRESS
from agentenv.concurrency import run_in_thread
from agentenv.errors import HostError, InvalidArgumentError
from agentenv.linux import kvm_probe
from agentenv.sandbox.vm.disconnect import DisconnectReason
from agentenv.storage.formats.manifest import MIB
from agentenv.vmm.firecracker import release
from agentenv.vmm.host_cpu import format_cpu_identity, read_host_cpu
from tests.vmm.snapshots import capture_snapshot
from tests.workloads import run_in_vm
from tools.testbed.kvm_host import FIRECRACKER_DIRECTORY

PAGE_BYTES = 4096
CHECKSUM_COMMAND = "cat /dev/shm/* /file | md5sum"


async def dirty_memory_through_devices(vm):
    """Make the balloon, the disk and the NIC modify guest memory without any vCPU write."""
    api = vm.instance.jail.api
    pid = vm.instance.ram.pid
    await run_in_vm(vm, "head -c 30M /dev/urandom > /dev/shm/freed; rm /dev/shm/freed")
    for balloon_mib, event, page_count in (64, "inflate", 64 * 256), (16, "deflate", 48 * 256):
        await api.send_request("PATCH", "/balloon", {"amount_mib": balloon_mib})
        await run_in_vm(
            vm, f"until grep -x 'balloon_{event} {page_count}' /proc/vmstat; do sleep 0.2; done"
        )

    await run_in_vm(vm, "cp /usr/bin/python3 /file; sync; echo 1 > /proc/sys/vm/drop_caches")
    await run_in_vm(vm, "cp /file /dev/shm/read")
    await run_in_vm(vm, "socat -u TCP-LISTEN:9 CREATE:/dev/shm/received &> /dev/null &")
    tcp_redirect_path = f"/dev/tcp/{GUEST_ADDRESS}/9"
    send_script = (
        f"until head -c 3M /dev/urandom > {tcp_redirect_path}; do sleep 0.2; done 2> /dev/null"
    )
    await trio.run_process(["nsenter", f"--net=/proc/{pid}/ns/net", "bash", "-ec", send_script])
    await run_in_vm(vm, "until [ $(stat -c %s /dev/shm/received) = 3145728 ]; do sleep 0.2; done")


def iterate_ballooned_page_offsets(ram):
    """Yield the offsets of file-backed RAM that the balloon replaced with anonymous memory."""
    for line in Path(f"/proc/{ram.pid}/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        is_anonymous = len(line.split()) == 5
        if is_anonymous:
            for region in ram.regions:
                overlap_start = max(start, region.address)
                overlap_end = min(end, region.address + region.size)
                for address in range(overlap_start, overlap_end, PAGE_BYTES):
                    yield address - region.address + region.offset


def iterate_differing_pages(stack, full_snapshot_fd):
    """Yield the offset and data of each page of the Full snapshot that differs from `stack`."""
    stack_chunk = bytearray(MIB)
    for chunk_offset in range(0, stack.size, MIB):
        stack.read(chunk_offset, memoryview(stack_chunk))
        expected_chunk = os.pread(full_snapshot_fd, MIB, chunk_offset)
        if stack_chunk != expected_chunk:
            for page_offset in range(0, MIB, PAGE_BYTES):
                page_slice = slice(page_offset, page_offset + PAGE_BYTES)
                if stack_chunk[page_slice] != expected_chunk[page_slice]:
                    yield chunk_offset + page_offset, expected_chunk[page_slice]


async def capture_and_compare_with_full_snapshot(core, vm, references):
    """Capture and kill `vm`. Return the snapshot and the output of `CHECKSUM_COMMAND`."""
    original_stop = vm.instance.stop

    async def stop_repeatedly():
        # Each stop writes an event to guest RAM, until the guest's 8 event buffers are full.
        for _ in range(11):
            await original_stop()

    jail = vm.instance.jail
    checksum = await run_in_vm(vm, CHECKSUM_COMMAND)
    vm.instance.stop = stop_repeatedly
    async with vm.stop_and_capture(
        references, include_memory=True, sync=False, require_healthy_guest=True
    ) as snapshot:
        file_name = os.urandom(4).hex()
        full_snapshot_fd = jail.create_file(file_name)
        await jail.api.put("/snapshot/create", snapshot_path="state", mem_file_path=file_name)
        stack = core.store.get_stack(snapshot.memory.layers, snapshot.machine.memory_mb * MIB)
        differing_pages_by_offset = await run_in_thread(
            dict, iterate_differing_pages(stack, full_snapshot_fd)
        )
        os.ftruncate(full_snapshot_fd, 0)
        ballooned_offsets = set(iterate_ballooned_page_offsets(vm.instance.ram))
        assert len(ballooned_offsets) > 10000
        # Only a ballooned page that the guest has not written since may keep its old contents.
        unexpected_offsets = {
            offset
            for offset, page in differing_pages_by_offset.items()
            if any(page) or offset not in ballooned_offsets
        }
        assert unexpected_offsets == set()
        vm.kill(DisconnectReason.KILLED)
    return snapshot, checksum


@pytest.mark.production
@pytest.mark.parametrize(
    ("memory_mb", "region_count"),
    [(512, 1), pytest.param(3456, 2, marks=pytest.mark.slow_in_production)],
)
async def test_layered_memory_equals_full_snapshot(open_node_core, memory_mb, region_count):
    async with open_node_core() as (core, snapshot):
        with core.store.reference_layers() as references:
            if memory_mb != snapshot.machine.memory_mb:
                machine = evolve(snapshot.machine, memory_mb=memory_mb)
                snapshot = evolve(snapshot.without_memory(), machine=machine)
            # The VM under test must start from a capture: a small layer, or a boot's full memory.
            async with core.launcher.launch_vm(snapshot, {}) as vm:
                await run_in_vm(vm, "echo earlier > /dev/shm/earlier")
                snapshot = await capture_snapshot(vm, references)
            async with core.launcher.launch_vm(snapshot, {}) as vm:
                assert len(vm.instance.ram.regions) == region_count
                with trio.fail_after(60):
                    await dirty_memory_through_devices(vm)
                snapshot, checksum = await capture_and_compare_with_full_snapshot(
                    core, vm, references
                )
            last_region_offset = vm.instance.ram.regions[-1].offset
            top_layer = core.store.get_layer(snapshot.memory.layers[-1])
            assert top_layer.entries[-1].start >= last_region_offset
            async with core.launcher.launch_vm(snapshot, {}) as vm:
                assert await run_in_vm(vm, CHECKSUM_COMMAND) == checksum


@pytest.mark.production
async def test_workload_vsock_connections_are_reset_without_blocking_vmm(open_node_core):
    connect_expression = "socket.socket(socket.AF_VSOCK).connect_ex((2, 1024))"
    program = f"import socket; print({{{connect_expression} for _ in range(200)}})"
    async with open_node_core() as (core, base), core.launcher.launch_vm(base, {}) as vm:
        with trio.fail_after(60):
            assert await run_in_vm(vm, f"python3 -c '{program}'") == f"{{{errno.ECONNRESET}}}"


@pytest.mark.production
@pytest.mark.slow_in_production
async def test_guest_with_two_equal_memory_regions_boots_and_resumes(open_node_core):
    async with open_node_core() as (core, base):
        snapshot = evolve(base.without_memory(), machine=evolve(base.machine, memory_mb=2 * 3328))
        with core.store.reference_layers() as references:
            async with core.launcher.launch_vm(snapshot, {}) as vm:
                assert [region.size for region in vm.instance.ram.regions] == [3328 * MIB] * 2
                await run_in_vm(vm, "echo saved > /dev/shm/value")
                snapshot = await capture_snapshot(vm, references)
            async with core.launcher.launch_vm(snapshot, {}) as vm:
                assert await run_in_vm(vm, "cat /dev/shm/value") == "saved"


@pytest.mark.production
async def test_resume_accepts_model_only_cpu_identity_and_rejects_missing_features(
    open_node_core,
):
    def replace_cpu_identity(identity):
        hardware = evolve(base.memory.hardware, cpu=identity)
        return evolve(base, memory=evolve(base.memory, hardware=hardware))

    cpu = read_host_cpu()
    features = kvm_probe.read_supported_features()
    sse2_bit = 1 << (32 + 26)  # CPUID.1:EDX, bit 26
    reserved_bit = 1 << (32 + 10)  # CPUID.1:EDX, bit 10
    assert features & (sse2_bit | reserved_bit) == sse2_bit
    async with open_node_core() as (core, base):
        assert base.memory.hardware.cpu == format_cpu_identity(cpu, features)
        async with core.launcher.launch_vm(replace_cpu_identity(cpu.model), {}) as vm:
            assert await run_in_vm(vm, "echo resumed") == "resumed"
        with pytest.raises(InvalidArgumentError, match="is incompatible with this host"):
            core.launcher.check_compatibility(
                replace_cpu_identity(format_cpu_identity(cpu, features | reserved_bit))
            )


@pytest.fixture
def serve_release(tmp_path):
    """Provide a function that serves the given executables as a release archive on loopback."""
    document_root = tmp_path / "www"
    document_root.mkdir()
    archive_path = document_root / "release.tgz"
    handler = partial(SimpleHTTPRequestHandler, directory=document_root)
    server = HTTPServer(("127.0.0.1", 0), handler)

    def create_release(*executable_paths):
        with tarfile.open(archive_path, "w:gz", compresslevel=1) as archive:
            for path in executable_paths:
                archive.add(path, f"release-v1.12.1-x86_64/{path.name}-v1.12.1-x86_64")
        digest = hashlib.sha256(archive_path.read_bytes()).hexdigest()
        return release.FirecrackerRelease(
            f"http://127.0.0.1:{server.server_port}/release.tgz", digest, "1.12.1"
        )

    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with server:
        yield create_release
        server.shutdown()


@pytest.mark.production
def test_downloaded_release_is_preferred_to_installed_binaries(serve_release, tmp_path):
    download_directory = tmp_path / "bin"
    installed_path = FIRECRACKER_DIRECTORY / "firecracker"
    assert release.find_binaries("", download_directory).firecracker_path == installed_path
    served_release = serve_release(*FIRECRACKER_DIRECTORY.iterdir())
    binaries = release.download_release(served_release, download_directory)
    assert binaries == release.FirecrackerBinaries(
        download_directory / "firecracker", download_directory / "jailer", (1, 12, 1)
    )
    assert release.find_binaries("", download_directory) == binaries
    configured_binaries = release.find_binaries(str(installed_path), download_directory)
    assert configured_binaries.jailer_path == FIRECRACKER_DIRECTORY / "jailer"


def test_failed_or_mismatched_download_creates_no_files(serve_release, tmp_path):
    download_directory = tmp_path / "bin"
    served_release = serve_release()
    mismatched_release = evolve(release.PINNED_RELEASE, url=served_release.url)
    with pytest.raises(HostError, match=f"has the SHA-256 {served_release.sha256}"):
        release.download_release(mismatched_release, download_directory)
    missing_release = evolve(served_release, url=served_release.url + ".missing")
    with pytest.raises(HostError, match=r"cannot download .*404"):
        release.download_release(missing_release, download_directory)
    assert not download_directory.exists()


def write_fake_executables(directory, versions_by_name):
    for name, version in versions_by_name.items():
        (directory / name).write_text(f"#!/bin/sh\necho Program v{version}")
        (directory / name).chmod(0o755)


def test_patch_release_with_the_vsock_fixes_is_accepted(tmp_path):
    write_fake_executables(tmp_path, {"firecracker": "1.16.2", "jailer": "1.16.2"})
    assert release.find_binaries(str(tmp_path / "firecracker"), tmp_path).version == (1, 16, 2)


@pytest.mark.parametrize(
    ("versions_by_name", "expected_error"),
    [
        ({}, "cannot run .*firecracker"),
        ({"firecracker": "1.9.0"}, "older than 1.12"),
        ({"firecracker": "1.15.1"}, "cannot run .*jailer"),
        ({"firecracker": "1.15.1", "jailer": "1.12.1"}, "jailer of the same version"),
        ({"firecracker": "1.16.2", "jailer": "1.16.0"}, "jailer of the same version"),
        ({"firecracker": "1.16.0", "jailer": "1.16.0"}, "version 1.16.0, in which .* time out"),
        ({"firecracker": "1.16.1", "jailer": "1.16.1"}, "version 1.16.1, in which .* hang"),
    ],
)
def test_unsupported_configured_firecracker_is_rejected(tmp_path, versions_by_name, expected_error):
    write_fake_executables(tmp_path, versions_by_name)
    with pytest.raises(HostError, match=expected_error):
        release.find_binaries(str(tmp_path / "firecracker"), tmp_path)
