"""The node's persistent records: JSON documents in SQLite, each of which references its layers.

One task writes all changes in call order, and commits pending changes in one transaction. A
record's old layers are released only after its replacement is durable. The write-ahead log has
preallocated space, so that sandboxes can still be deleted when the volume is full.
"""

import base64
import json
import logging
import math
import os
import sqlite3
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Protocol

import cattrs.preconf.json
import trio
from attrs import Factory, define

from agentenv import telemetry, validation
from agentenv.concurrency import open_task_group, run_in_thread
from agentenv.errors import StorageError
from agentenv.linux.files import preallocate_blocks
from agentenv.storage.database import migrations
from agentenv.storage.layers.references import LayerReferences
from agentenv.storage.layers.store import LayerStore

log = logging.getLogger(__name__)

SCHEMA_VERSION = 4
"""The version of the schema and of all documents, including snapshot manifests."""

_RETRY_DELAY_SECONDS = 0.5
_WAL_RESERVED_BYTES = 8 << 20  # Twice the size at which SQLite checkpoints its log.

converter = validation.require_json_keys(cattrs.preconf.json.make_converter())
converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text))


class DatabaseRecord(Protocol):
    """A value that a `RecordTable` stores under `id`. It references the names in `layers`."""

    @property
    def id(self) -> str: ...
    @property
    def layers(self) -> Iterable[str]: ...


@define
class PendingCommit:
    """A queued change to one record. It is committed even if no task calls `wait`."""

    key: tuple[str, str]
    document: str | None
    """The record's JSON, or None to delete the record."""
    references: LayerReferences
    retry_on_failure: bool
    """Whether a failed commit is retried, because it records an event that has already happened."""
    error_message: str | None = None
    attempted: trio.Event = Factory(trio.Event)

    async def wait(self) -> None:
        """Wait for the first commit attempt. Raises `StorageError` if the latest attempt failed."""
        await self.attempted.wait()
        if self.error_message:
            raise StorageError(self.error_message)


class RecordDatabase:
    """Commits the changes of all `RecordTable`s, and references the layers of stored records."""

    def __init__(self, connection: sqlite3.Connection, store: LayerStore) -> None:
        self._connection = connection
        self._store = store
        self._last_commit: PendingCommit | None = None
        self._references_by_key: dict[tuple[str, str], LayerReferences] = {}
        self._commit_sender, self._commit_receiver = trio.open_memory_channel[PendingCommit](
            math.inf
        )
        for kind, record_id, layers in connection.execute("SELECT kind, id, layers FROM records"):
            self._references_by_key[kind, record_id] = store.reference_layers(
                layers.split(), keep_open=False
            )

    def _enqueue_commit(
        self,
        key: tuple[str, str],
        document: str | None,
        layers: Iterable[str],
        *,
        retry_on_failure: bool,
    ) -> PendingCommit:
        key[1].encode()  # An ID that SQLite cannot bind must fail its caller, not a whole batch.
        references = self._store.reference_layers(layers, keep_open=False)
        self._last_commit = PendingCommit(key, document, references, retry_on_failure)
        self._commit_sender.send_nowait(self._last_commit)
        return self._last_commit

    async def wait_for_commits(self) -> None:
        """Wait until every change queued so far has been attempted at least once."""
        if self._last_commit:
            await self._last_commit.attempted.wait()

    async def flush(self) -> None:
        """Wait until all queued `retry_on_failure` changes are durable, or raise `StorageError`."""
        await self._enqueue_commit(
            ("", ""), document=None, layers=(), retry_on_failure=False
        ).wait()

    async def _run_writer(self) -> None:
        batch: list[PendingCommit] = []
        is_open = True
        with trio.CancelScope(shield=True):
            while is_open:
                try:
                    with trio.move_on_after(_RETRY_DELAY_SECONDS if batch else math.inf):
                        batch.append(await self._commit_receiver.receive())
                    while True:
                        batch.append(self._commit_receiver.receive_nowait())
                except trio.WouldBlock:
                    pass
                except trio.EndOfChannel:
                    is_open = False
                batch = await self._try_commit_batch(batch)

    async def _try_commit_batch(self, batch: list[PendingCommit]) -> list[PendingCommit]:
        """Commit `batch` in one transaction, and return the commits that must be retried."""
        error_message = None
        try:
            with telemetry.measure_phase("commit"):
                await run_in_thread(self._commit_batch, batch)
        except Exception as error:  # Such as MemoryError, or a thread that cannot be started.
            error_message = f"could not write the node's records: {str(error) or repr(error)}"
            if not all(commit.attempted.is_set() for commit in batch):
                log.error("%s", error_message, exc_info=not isinstance(error, sqlite3.Error))
        for commit in batch:
            self._finish_commit(commit, error_message)
        return [commit for commit in batch if error_message and commit.retry_on_failure]

    def _commit_batch(self, batch: list[PendingCommit]) -> None:
        with self._connection as connection:
            for commit in batch:
                if commit.document is None:
                    connection.execute("DELETE FROM records WHERE kind = ? AND id = ?", commit.key)
                else:
                    row = *commit.key, commit.document, " ".join(commit.references.layer_names)
                    connection.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", row)

    def _finish_commit(self, commit: PendingCommit, error_message: str | None) -> None:
        if error_message:
            if not commit.retry_on_failure:
                commit.references.close()
        else:
            if old_references := self._references_by_key.pop(commit.key, None):
                old_references.close()
            if commit.document is not None:
                self._references_by_key[commit.key] = commit.references
        commit.error_message = error_message
        commit.attempted.set()


class RecordTable[R: DatabaseRecord]:
    """The records of `record_type`, which are the rows whose `kind` column equals `kind`."""

    def __init__(self, database: RecordDatabase, kind: str, record_type: type[R]) -> None:
        self._database = database
        self._kind = kind
        self._record_type = record_type

    def load_records(self, id_pattern: str = "*") -> list[R]:
        """Return the records whose IDs match the glob `id_pattern`. Call it only at startup.

        It blocks the event loop.
        """
        rows = self._database._connection.execute(
            "SELECT document FROM records WHERE kind = ? AND id GLOB ?", [self._kind, id_pattern]
        )
        return [converter.loads(document, self._record_type) for (document,) in rows]

    def put(self, record: R, *, retry_on_failure: bool = False) -> PendingCommit:
        """Queue the insertion or replacement of `record`, and reference its layers immediately."""
        key = self._kind, record.id
        return self._database._enqueue_commit(
            key, converter.dumps(record), record.layers, retry_on_failure=retry_on_failure
        )

    def delete(self, record_id: str, *, retry_on_failure: bool = False) -> PendingCommit:
        """Queue the deletion of a record. Its layers are released once the deletion is durable."""
        key = self._kind, record_id
        return self._database._enqueue_commit(
            key, document=None, layers=(), retry_on_failure=retry_on_failure
        )


def _migrate_documents(connection: sqlite3.Connection, old_version: int) -> None:
    def migrate_document(table_kind: str, document_json: str) -> str:
        document = json.loads(document_json)
        migrations.MIGRATIONS_BY_VERSION[old_version](table_kind, document)
        return json.dumps(document)

    connection.create_function("migrate_document", 2, migrate_document)
    with connection:
        connection.execute("UPDATE records SET document = migrate_document(kind, document)")
        connection.execute(f"PRAGMA user_version = {old_version + 1}")


def _open_connection(path: Path) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT, 0o600))
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise sqlite3.DatabaseError(f"database format {version} needs a newer agentenv")
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        if not version:
            connection.executescript(f"""
                CREATE TABLE IF NOT EXISTS records (
                    kind TEXT, id TEXT, document TEXT NOT NULL, layers TEXT NOT NULL,
                    PRIMARY KEY (kind, id));
                PRAGMA user_version = {SCHEMA_VERSION};
            """)
        for old_version in range(version or SCHEMA_VERSION, SCHEMA_VERSION):
            _migrate_documents(connection, old_version)
        with suppress(OSError), open(f"{path}-wal", "ab") as wal_file:
            preallocate_blocks(wal_file.fileno(), _WAL_RESERVED_BYTES)
    except sqlite3.Error as error:
        connection.close()
        raise StorageError(f"cannot open {path}: {error}") from None
    return connection


@asynccontextmanager
async def open_record_database(path: Path, store: LayerStore) -> AsyncIterator[RecordDatabase]:
    """Open or create the database at `path`, migrate it, and run its writer during the block.

    Raises `StorageError` if SQLite cannot open it, or its version is above `SCHEMA_VERSION`.
    """
    with closing(_open_connection(path)) as connection:
        database = RecordDatabase(connection, store)
        async with open_task_group() as nursery:
            nursery.start_soon(database._run_writer)
            with database._commit_sender:
                yield database
