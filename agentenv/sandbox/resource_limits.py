"""Validation of the CPU count and memory size that a client requests for a sandbox."""

from agentenv.errors import InvalidArgumentError
from agentenv.storage.formats.manifest import Snapshot, VmSize

_MEMORY_STEP_MB = 128


def resolve_vm_size(snapshot: Snapshot, cpu_count: int | None, memory_mb: int | None) -> VmSize:
    """Return the size at which to launch `snapshot`. None selects the snapshot's current value.

    Raises:
        InvalidArgumentError: The snapshot's machine does not support the requested size.
    """
    max_size = snapshot.machine.max_size
    default_size = snapshot.machine.default_size
    size = VmSize(
        snapshot.vm_size.cpus if cpu_count is None else cpu_count,
        snapshot.vm_size.memory_mb if memory_mb is None else memory_mb,
    )
    if default_size is None:
        field_names = "cpuCount", "memoryMB"
        for name, requested_value, fixed_value in zip(field_names, size, max_size, strict=True):
            if requested_value != fixed_value:
                raise InvalidArgumentError(
                    f"{name} must be the template's value, {fixed_value}, "
                    f"because the template is not resizable; got {requested_value}"
                )
    elif not 1 <= size.cpus <= max_size.cpus:
        raise InvalidArgumentError(f"cpuCount must be from 1 to {max_size.cpus}; got {size.cpus}")
    elif size.memory_mb != max_size.memory_mb and size.memory_mb not in range(
        default_size.memory_mb, max_size.memory_mb, _MEMORY_STEP_MB
    ):
        raise InvalidArgumentError(
            f"memoryMB must be from {default_size.memory_mb} to {max_size.memory_mb}, "
            f"in steps of {_MEMORY_STEP_MB}; got {size.memory_mb}"
        )
    return size
