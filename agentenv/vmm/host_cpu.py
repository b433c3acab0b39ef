"""The properties of the host's CPU that saved memory depends on."""

import re
from pathlib import Path
from typing import NamedTuple

_IDENTITY_PATTERN = re.compile(
    r"(?P<model>.+) stepping (?P<stepping>\S+) features (?P<features>[0-9a-f]+)"
)


class CpuInfo(NamedTuple):
    """A CPU's model, stepping and time stamp counter (TSC) frequency."""

    model: str
    stepping: str
    tsc_khz: int


def read_host_cpu() -> CpuInfo:
    """Parse the entry of the first CPU in /proc/cpuinfo."""
    fields = {}
    for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    model = f"{fields['vendor_id']} family {fields['cpu family']} model {fields['model']}"
    # On x86, BogoMIPS is twice the TSC frequency in MHz.
    return CpuInfo(model, fields["stepping"], round(float(fields["bogomips"]) * 500))


def format_cpu_identity(cpu: CpuInfo, feature_bits: int) -> str:
    """Return the `HardwareProfile.cpu` of a guest that runs on `cpu` with `feature_bits`."""
    return f"{cpu.model} stepping {cpu.stepping} features {feature_bits:x}"


def is_compatible_cpu(saved_identity: str, current_identity: str) -> bool:
    """Return whether a guest that was saved on `saved_identity` can run on `current_identity`.

    The model and stepping must match, and no saved feature may be missing. Features that kernel or
    microcode updates add are allowed, because a restored guest keeps its saved CPUID. An identity
    that was stored with only a model is compared by model.
    """
    if not (current := _IDENTITY_PATTERN.fullmatch(current_identity)):
        return saved_identity == current_identity
    if not (saved := _IDENTITY_PATTERN.fullmatch(saved_identity)):
        return saved_identity == current["model"]
    missing_features = int(saved["features"], 16) & ~int(current["features"], 16)
    is_same_cpu = saved.group("model", "stepping") == current.group("model", "stepping")
    return is_same_cpu and not missing_features
