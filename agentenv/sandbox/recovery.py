"""Crash recovery: a sandbox that was running becomes paused, with its disk as of the last flush."""

import logging

from attrs import evolve

from agentenv.concurrency import run_in_thread
from agentenv.errors import StorageError
from agentenv.sandbox.record import SandboxRecord, get_sandbox_table
from agentenv.sandbox.vm.failure import FailureReason, SandboxFailure
from agentenv.storage.block.disk import read_journal, recover_disk_layers
from agentenv.storage.database.records import RecordDatabase
from agentenv.storage.formats import journal
from agentenv.storage.formats.manifest import Snapshot
from agentenv.storage.layers.store import LayerStore

log = logging.getLogger(__name__)


async def recover_snapshot(record: SandboxRecord, store: LayerStore) -> Snapshot:
    """Return the snapshot from which to resume `record`, after replaying any journal."""
    if record.journal_name is None:
        return record.snapshot
    origin_stack = store.get_disk_stack(record.snapshot)
    disk_layers = await run_in_thread(recover_disk_layers, store, record.journal_name, origin_stack)
    return evolve(record.snapshot, disk_layers=disk_layers)


async def recover_sandboxes(database: RecordDatabase, store: LayerStore) -> list[SandboxRecord]:
    """Pause the sandboxes that were running at a crash, and delete unreferenced layer files.

    Returns the records of those sandboxes as they were before the recovery.
    """
    table = get_sandbox_table(database)
    running_records = [record for record in table.load_records() if record.journal_name]
    unread_journal_count = len(running_records)
    # Recover parents first: that can complete a layer on which the disks of their forks are based.
    for record in sorted(running_records, key=lambda record: record.started_at):
        assert record.journal_name
        paused_record = record
        if not record.is_paused_by_failure:
            failure = SandboxFailure(FailureReason.NODE_CRASHED, "its node stopped unexpectedly")
            paused_record = evolve(record, last_failure=failure, end_at=failure.occurred_at)
        try:
            layer_names = journal.find_layer_names(read_journal(store, record.journal_name))
            store.reference_counter.get_dependent_references(record.journal_name).add(layer_names)
            unread_journal_count -= 1
            snapshot = await recover_snapshot(record, store)
        except (OSError, StorageError) as error:
            # The node must still start, so that clients can free space on a full volume.
            log.warning("could not recover sandbox %s; a resume will retry: %s", record.id, error)
        else:
            table.put(
                evolve(paused_record, snapshot=snapshot, journal_name=None), retry_on_failure=True
            )
    await database.wait_for_commits()
    if not unread_journal_count:  # An unread journal could reference any layer.
        store.delete_orphan_files()
    return running_records
