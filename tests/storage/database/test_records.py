"""The record database: layer lifetimes, durability and commit failures."""

import sqlite3
from contextlib import asynccontextmanager, closing
from typing import Annotated
from unittest.mock import patch

import pytest
from attrs import frozen

from agentenv.errors import StorageError
from agentenv.storage.database.records import RecordDatabase, RecordTable, open_record_database
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import LayerStore, open_layer_store
from agentenv.validation import json_key


@frozen
class SampleRecord:
    id: Annotated[str, json_key("id")]
    layers: Annotated[tuple[str, ...], json_key("layers")]


@asynccontextmanager
async def open_store_and_table(directory):
    async with (
        open_layer_store(directory / "layers") as store,
        open_record_database(directory / "db", store) as database,
    ):
        store.delete_orphan_files()
        yield store, RecordTable(database, "sample", SampleRecord)


def list_layer_names(directory):
    return {path.name.removesuffix(".sums") for path in (directory / "layers").iterdir()}


async def test_layer_exists_only_while_record_references_it(tmp_path):
    async with open_store_and_table(tmp_path) as (store, table):
        with store.reference_layers() as references:
            shared_layer, private_layer, unused_layer = (
                references.create_layer(".lsmt") for _ in range(3)
            )
            for layer in shared_layer, private_layer, unused_layer:
                write_layer(layer, 4096, [])
            await store.sync_layers(references.layer_names)
            table.put(SampleRecord("a", (shared_layer.name,)))
            table.put(SampleRecord("b", (shared_layer.name, private_layer.name)))
    assert list_layer_names(tmp_path) == {shared_layer.name, private_layer.name}

    (tmp_path / "layers/orphan.lsmt.partial").touch()
    async with open_store_and_table(tmp_path) as (store, table):
        assert {record.id for record in table.load_records()} == {"a", "b"}
        await table.delete("b").wait()
    assert list_layer_names(tmp_path) == {shared_layer.name}


async def test_committed_record_and_layer_survive_power_loss(crash_volume):
    directory = crash_volume.mount_point
    data = b"x" * 4096
    async with open_store_and_table(directory) as (store, table):
        with store.reference_layers() as references:
            layer = references.create_layer(".lsmt")
            write_layer(layer, len(data), [WriteBatch.from_bytes(0, data)])
            await store.sync_layers(references.layer_names)
            record = SampleRecord("a", (layer.name,))
            await table.put(record).wait()
        crash_volume.simulate_power_loss()
    crash_volume.remount(store)
    async with open_store_and_table(directory) as (_, table):
        assert table.load_records() == [record]
    recovered_data = bytearray(len(data))
    stack = LayerStore(directory / "layers").get_stack(record.layers, len(data))
    stack.read(0, memoryview(recovered_data))
    assert recovered_data == data


async def test_non_sqlite_error_fails_only_its_commits(tmp_path):
    async with open_store_and_table(tmp_path) as (_, table):
        with patch.object(RecordDatabase, "_commit_batch", side_effect=MemoryError):
            retried_commit = table.put(SampleRecord("retried", ()), retry_on_failure=True)
            failed_commit = table.put(SampleRecord("failed", ()))
            for commit in retried_commit, failed_commit:
                with pytest.raises(StorageError, match=r"could not write .*: MemoryError"):
                    await commit.wait()
        with pytest.raises(UnicodeEncodeError):
            table.put(SampleRecord("\ud800", ()), retry_on_failure=True)
        await table.put(SampleRecord("later", ())).wait()
        assert {record.id for record in table.load_records()} == {"retried", "later"}


async def test_newer_schema_is_rejected_without_deleting_layers(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    (tmp_path / "layers").mkdir()
    (tmp_path / "layers/existing.lsmt").touch()
    with pytest.raises(StorageError, match="format 99 needs a newer agentenv"):
        async with open_store_and_table(tmp_path):
            pass
    assert list_layer_names(tmp_path) == {"existing.lsmt"}
