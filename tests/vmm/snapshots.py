"""A capture helper that the VMM tests share."""


async def capture_snapshot(vm, references):
    """Capture the memory and disk of `vm` without syncing, and return the snapshot."""
    async with vm.stop_and_capture(
        references, include_memory=True, sync=False, require_healthy_guest=True
    ) as snapshot:
        return snapshot
