"""Testing KVM by running a guest, and reading the CPU features that it supports.

Opening `/dev/kvm` and creating a VM is not a sufficient test. Under some nested hypervisors, KVM
only emulates a guest kernel's instructions, which is slow and does not cover all of them.
"""

import fcntl
import mmap
import os
import signal
import struct
from contextlib import suppress

from agentenv.linux.libc import get_buffer_address

PROBE_TIMEOUT_SECONDS = 1.5

_KVM_CREATE_VM = 0xAE01
_KVM_GET_VCPU_MMAP_SIZE = 0xAE04
_KVM_GET_SUPPORTED_CPUID = 0xC008AE05
_KVM_CREATE_VCPU = 0xAE41
_KVM_SET_USER_MEMORY_REGION = 0x4020AE46
_KVM_SET_TSS_ADDR = 0xAE47
_KVM_RUN = 0xAE80
_KVM_EXIT_HLT = 5
_KVM_EXIT_INTERNAL_ERROR = 17
_EXIT_REASON_OFFSET = 8  # In struct kvm_run.

_MAX_CPUID_ENTRIES = 256
_CPUID_HEADER_STRUCT = struct.Struct("<I4x")
_CPUID_ENTRY_STRUCT = struct.Struct("<II4x4I12x")  # Leaf, subleaf, EAX, EBX, ECX and EDX.
_EAX, _EBX, _ECX, _EDX = range(4)
# Leaf, subleaf and register. Snapshots store the bits in this order, so only append.
_FEATURE_REGISTERS = (
    (1, 0, _ECX),
    (1, 0, _EDX),
    (7, 0, _EBX),
    (7, 0, _ECX),
    (7, 0, _EDX),
    (7, 1, _EAX),
    (7, 1, _EDX),
    (0xD, 0, _EAX),
    (0xD, 1, _EAX),
    (0x80000001, 0, _ECX),
    (0x80000001, 0, _EDX),
    (0x80000008, 0, _EBX),
)

_LAST_PAGE_ADDRESS = 0xFFFFF000
# 16-bit code for the start of that page, and a jump to it at the reset vector.
_PROBE_MACHINE_CODE = bytes.fromhex(
    "db e3  d9 e8  d8 c0"  # fninit; fld1; fadd st0, st0: KVM's emulator lacks x87 arithmetic
    "66 b9 80 96 98 00"  # mov ecx, 10_000_000
    "66 49  75 fc"  # dec ecx; jnz: milliseconds on a CPU, seconds in the emulator
    "f4"  # hlt
).ljust(0xFF0) + bytes.fromhex("e9 0d f0")


def read_supported_features() -> int:
    """Return the CPUID feature bits that KVM offers guests, 32 for each of `_FEATURE_REGISTERS`."""
    buffer = bytearray(_CPUID_HEADER_STRUCT.pack(_MAX_CPUID_ENTRIES))
    buffer += bytes(_MAX_CPUID_ENTRIES * _CPUID_ENTRY_STRUCT.size)
    with open("/dev/kvm", "r+b", buffering=0) as device:
        fcntl.ioctl(device, _KVM_GET_SUPPORTED_CPUID, buffer)
    (entry_count,) = _CPUID_HEADER_STRUCT.unpack_from(buffer)
    entries = _CPUID_ENTRY_STRUCT.iter_unpack(
        buffer[_CPUID_HEADER_STRUCT.size :][: entry_count * _CPUID_ENTRY_STRUCT.size]
    )
    leaves = {(leaf, subleaf): registers for leaf, subleaf, *registers in entries}
    return sum(
        leaves[leaf, subleaf][register] << 32 * index
        for index, (leaf, subleaf, register) in enumerate(_FEATURE_REGISTERS)
        if (leaf, subleaf) in leaves
    )


def _run_probe_guest() -> int:
    """Run `_PROBE_MACHINE_CODE` in a new VM, and return the KVM exit reason."""
    kvm_fd = os.open("/dev/kvm", os.O_RDWR)
    vm_fd = fcntl.ioctl(kvm_fd, _KVM_CREATE_VM, 0)
    fcntl.ioctl(vm_fd, _KVM_SET_TSS_ADDR, 0x7FFF0000)
    memory = mmap.mmap(-1, 4096)
    memory.write(_PROBE_MACHINE_CODE)
    region = struct.pack(
        "<IIQQQ", 0, 0, _LAST_PAGE_ADDRESS, len(memory), get_buffer_address(memory)
    )
    fcntl.ioctl(vm_fd, _KVM_SET_USER_MEMORY_REGION, region)
    vcpu_fd = fcntl.ioctl(vm_fd, _KVM_CREATE_VCPU, 0)
    run_state = mmap.mmap(vcpu_fd, fcntl.ioctl(kvm_fd, _KVM_GET_VCPU_MMAP_SIZE, 0))
    while True:
        with suppress(InterruptedError):
            fcntl.ioctl(vcpu_fd, _KVM_RUN, 0)
            return run_state[_EXIT_REASON_OFFSET]


def _get_probe_error() -> str:
    """Run the probe guest, and return an error message, which is empty on success."""
    try:
        exit_reason = _run_probe_guest()
    except OSError as error:
        return f"/dev/kvm cannot be used: {error.strerror}"
    if exit_reason == _KVM_EXIT_HLT:
        return ""
    if exit_reason == _KVM_EXIT_INTERNAL_ERROR:
        return "/dev/kvm opens, but interprets guest code and failed to run a test program"
    return f"a test guest stopped with KVM exit reason {exit_reason}"


def get_unusable_reason() -> str | None:
    """Return why KVM cannot run guests, or None if it can.

    The probe runs in a forked child, which is killed after `PROBE_TIMEOUT_SECONDS`. Call this
    function before any thread is started.
    """
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if not child_pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, PROBE_TIMEOUT_SECONDS)
            os.write(write_fd, _get_probe_error().encode() + b"\n")
        finally:
            os._exit(0)
    os.close(write_fd)
    with open(read_fd) as pipe:
        child_output = pipe.read()
    os.waitpid(child_pid, 0)
    if not child_output:
        return f"/dev/kvm opens, but a test guest did not finish within {PROBE_TIMEOUT_SECONDS} s"
    return child_output.strip() or None
