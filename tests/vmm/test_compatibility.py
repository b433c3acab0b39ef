"""Tests of the check that decides whether a host can resume saved memory."""

import pytest
from attrs import evolve

from agentenv.storage.formats.manifest import HardwareProfile
from agentenv.vmm.compatibility import find_hardware_mismatch
from agentenv.vmm.host_cpu import CpuInfo, format_cpu_identity

QEMU_HARDWARE = HardwareProfile("qemu", "10.0", "microvm", "qemu64", 2400, ("disk", "net"))
SKYLAKE_CPU = CpuInfo("GenuineIntel family 6 model 85", "4", 2_400_000)
FIRECRACKER_HARDWARE = HardwareProfile(
    "firecracker", "1.15", "mmio", format_cpu_identity(SKYLAKE_CPU, 0b110), 2400, ()
)


@pytest.mark.parametrize(
    "changes", [{}, {"tsc_mhz": 2401}, {"version": "7.2"}, {"version": "9.2"}], ids=str
)
def test_qemu_accepts_memory_from_compatible_hardware(changes):
    assert find_hardware_mismatch(evolve(QEMU_HARDWARE, **changes), QEMU_HARDWARE) is None


@pytest.mark.parametrize(
    ("field", "value"),
    [("version", "10.1"), ("vmm", "firecracker"), ("devices", ("disk",)), ("tsc_mhz", 4800)],
)
def test_qemu_rejects_memory_from_incompatible_hardware(field, value):
    assert f"{field} {value}" in find_hardware_mismatch(
        evolve(QEMU_HARDWARE, **{field: value}), QEMU_HARDWARE
    )


@pytest.mark.parametrize(
    ("cpu_identity", "is_compatible"),
    [
        pytest.param(format_cpu_identity(SKYLAKE_CPU, 0b110), True, id="identical"),
        pytest.param(format_cpu_identity(SKYLAKE_CPU, 0b010), True, id="additional host feature"),
        pytest.param(format_cpu_identity(SKYLAKE_CPU, 0b011), False, id="feature missing"),
        pytest.param(
            format_cpu_identity(SKYLAKE_CPU._replace(stepping="7"), 0b110),
            False,
            id="different stepping",
        ),
        pytest.param(
            format_cpu_identity(SKYLAKE_CPU._replace(model="other"), 0b110),
            False,
            id="different model",
        ),
        pytest.param("GenuineIntel family 6 model 85", True, id="model-only identity"),
        pytest.param("GenuineIntel family 6 model 8", False, id="different model-only identity"),
    ],
)
def test_firecracker_requires_the_saved_cpu_and_its_features(cpu_identity, is_compatible):
    saved_hardware = evolve(FIRECRACKER_HARDWARE, cpu=cpu_identity)
    assert (find_hardware_mismatch(saved_hardware, FIRECRACKER_HARDWARE) is None) == is_compatible


def test_firecracker_rejects_memory_from_an_older_minor_version():
    saved_hardware = evolve(FIRECRACKER_HARDWARE, version="1.12")
    assert "version 1.12" in find_hardware_mismatch(saved_hardware, FIRECRACKER_HARDWARE)
