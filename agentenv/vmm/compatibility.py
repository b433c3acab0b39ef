"""Checks whether memory that was saved on one host can be resumed on another."""

from attrs import evolve, fields

from agentenv.storage.formats.manifest import HardwareProfile
from agentenv.vmm.host_cpu import is_compatible_cpu
from agentenv.vmm.qemu.vmm import can_load_device_state


def find_hardware_mismatch(saved: HardwareProfile, current: HardwareProfile) -> str | None:
    """Describe the first difference that makes `saved` incompatible with `current`, if any."""
    # TSC calibration is imprecise, so frequencies within 0.1% count as equal.
    if abs(saved.tsc_mhz - current.tsc_mhz) <= current.tsc_mhz // 1000:
        saved = evolve(saved, tsc_mhz=current.tsc_mhz)
    if saved.vmm == current.vmm == "qemu" and can_load_device_state(saved.version, current.version):
        saved = evolve(saved, version=current.version)
    if is_compatible_cpu(saved.cpu, current.cpu):
        saved = evolve(saved, cpu=current.cpu)
    for field in fields(HardwareProfile):
        saved_value = getattr(saved, field.name)
        current_value = getattr(current, field.name)
        if saved_value != current_value:
            return (
                f"it was saved with {field.name} {saved_value}, and this node has {current_value}"
            )
    return None
