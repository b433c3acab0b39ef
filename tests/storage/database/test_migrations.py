"""Compatibility with the data that released versions wrote, which is in `released/`.

The VMM device state in the JSONL files is replaced by a short placeholder.
"""

import json
import sqlite3
from compression import zstd
from contextlib import closing
from pathlib import Path
from typing import Annotated

import pytest
from attrs import frozen

from agentenv import config
from agentenv.errors import StorageError
from agentenv.fleet import registration, template_repository
from agentenv.fleet.cluster import etcd_schema
from agentenv.fleet.store import formats, replication
from agentenv.fleet.store.bucket import open_bucket
from agentenv.fleet.store.download import BlockSources, StoredLayer
from agentenv.images.convert import UnpackedRootFs
from agentenv.images.resolver import ResolvedImage, UploadedArchive
from agentenv.sandbox.record import SandboxRecord, get_sandbox_table
from agentenv.storage.database import build_cache
from agentenv.storage.database.records import converter, open_record_database
from agentenv.storage.formats import journal
from agentenv.storage.formats.manifest import VmSize
from agentenv.storage.layers.chunk_cache import ChunkCache
from agentenv.storage.layers.layer import Layer
from agentenv.storage.layers.store import open_layer_store
from agentenv.templates.bootstrap import SetupArtifact
from agentenv.templates.build_vms import BuildStage
from agentenv.templates.models import Template, get_template_table
from agentenv.validation import json_key

RELEASED_DIRECTORY = Path(__file__).parent / "released"
RECORD_TYPES_BY_KIND = {
    "artifact": SetupArtifact,
    "cache": build_cache._BuildCacheEntry,
    "copy": replication._ReplicaRecord,
    "enrolment": registration.NodeRegistration,
    "holding": template_repository._LocalBuildRecord,
    "sandbox": SandboxRecord,
    "template": Template,
}
VALUE_TYPES_BY_ETCD_PREFIX = {
    "charter": etcd_schema.ClusterMetadata,
    "live": etcd_schema.NodeReport,
    "roster": etcd_schema.FleetMember,
    "sandboxes": etcd_schema.SandboxClaim,
    "templates": Template,
} | dict.fromkeys(["names", "pins", "receipts"], str)


def read_released_rows(file_name):
    return [json.loads(line) for line in (RELEASED_DIRECTORY / file_name).read_text().splitlines()]


def flatten_json(document, path=()):
    """Return a `(path, value)` pair for each scalar in `document`."""
    if not isinstance(document, dict | list):
        return {(path, document)}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return {field for key, value in items for field in flatten_json(value, (*path, key))}


def find_lost_fields(document, loaded_value):
    """Return the fields of `document` that serializing `loaded_value` does not reproduce."""
    return flatten_json(document) - flatten_json(json.loads(converter.dumps(loaded_value)))


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_released_records_are_migrated_without_loss(tmp_path, version):
    rows_by_key = {
        (table_kind, record_id): (document, layers)
        for table_kind, record_id, document, layers in read_released_rows(
            f"records-{version}.jsonl"
        )
    }
    with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
        connection.execute(
            "CREATE TABLE records (kind, id, document, layers, PRIMARY KEY (kind, id))"
        )
        connection.execute(f"PRAGMA user_version = {version}")
        for key, (document, layers) in rows_by_key.items():
            connection.execute(
                "INSERT INTO records VALUES (?,?,?,?)", [*key, json.dumps(document), layers]
            )

    for _ in range(2):  # The first iteration migrates the database, and the second reopens it.
        async with (
            open_layer_store(tmp_path / "layers") as store,
            open_record_database(tmp_path / "db", store) as database,
        ):
            sandboxes = get_sandbox_table(database).load_records()
            templates = get_template_table(database).load_records()
        assert len(sandboxes) + len(templates) == sum(
            table_kind in ("sandbox", "template") for table_kind, _ in rows_by_key
        )
        for sandbox in sandboxes:
            document, layers = rows_by_key["sandbox", sandbox.id]
            assert sandbox.access_token == document["token"]
            assert set(sandbox.layers) == set(layers.split())
            assert sandbox.settings.metadata == document["settings"]["metadata"]
            allows_internet = document["settings"]["allows_internet"] is not False
            policy = sandbox.settings.effective_egress_policy
            assert policy.is_address_allowed("198.51.100.1") is allows_internet
        for template in templates:
            _, layers = rows_by_key["template", template.id]
            assert template.layers == set(layers.split())
            assert template.find_tagged_build("default").snapshot.memory.device_state == b"state"


def test_released_records_and_etcd_values_keep_all_fields():
    records = [
        (RECORD_TYPES_BY_KIND[table_kind], document)
        for table_kind, _, document, _ in read_released_rows("records-3.jsonl")
    ]
    etcd_values = [
        (VALUE_TYPES_BY_ETCD_PREFIX[key.split("/")[1]], document)
        for key, document in read_released_rows("fleet-1.jsonl")
    ]
    expected_types = {*RECORD_TYPES_BY_KIND.values(), *VALUE_TYPES_BY_ETCD_PREFIX.values()}
    assert {value_type for value_type, _ in records + etcd_values} == expected_types
    for value_type, document in records + etcd_values:
        assert not find_lost_fields(document, converter.structure(document, value_type))


def convert_lists_to_tuples(value):
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value


def test_released_cache_entries_keep_their_keys_and_fields():
    value_types = {
        "upload": UploadedArchive,
        "image": ResolvedImage,
        "tree": UnpackedRootFs,
        "stage": BuildStage,
    }
    for type_name, inputs, key, value in read_released_rows("cache-3.jsonl"):
        assert not find_lost_fields(value, converter.structure(value, value_types[type_name]))
        if inputs:  # The released key of a build step included class names, so the step runs again.
            assert build_cache.compute_cache_key(*convert_lists_to_tuples(inputs)) == key


def test_cache_key_is_independent_of_python_names():
    @frozen
    class OriginalRecord:
        old_name: Annotated[int, json_key("size")]

    @frozen
    class RenamedRecord:
        new_name: Annotated[int, json_key("size")]

    original_key = build_cache.compute_cache_key(OriginalRecord(1), VmSize(1, 2))
    assert original_key == build_cache.compute_cache_key(RenamedRecord(1), (1, 2))
    assert build_cache.compute_cache_key(RenamedRecord(1)) != build_cache.compute_cache_key(
        RenamedRecord(2)
    )


def test_stored_class_without_json_keys_is_rejected():
    @frozen
    class Record:
        size: int

    with pytest.raises(TypeError, match="'size' is serialized"):
        converter.dumps(Record(1))
    with pytest.raises(TypeError, match="'size' is serialized"):
        converter.loads('{"size": 1}', Record)


EXPECTED_STATES_BY_JOURNAL_VERSION = {
    1: (
        ["60f08a9909c559f4517395c52e7bf03a.lsmt", "253bff7c8d7554b521320b1eab8dcbbc.lsmt"],
        "0c98d9472bf175b70880c478c5e8993b.lsmt",
        [
            (952107008, 952111104, 4096),
            (4429221888, 4429250560, 8192),
            (4429250560, 4429254656, 36864),
            (4096, 8192, 40960),
            (4284416, 4288512, 45056),
            (4472832, 4476928, 49152),
            (15847424, 15851520, 53248),
            (39571456, 39575552, 57344),
            (4227072, 4231168, 61440),
            (4429254656, 4429262848, 65536),
            (4429262848, 4429266944, 73728),
        ],
    ),
    2: (  # Its first upper layer was sealed, so only the second one's changes remain.
        [
            "f8706fdab6ba796c4a12ffc3ca33a491.lsmt",
            "38449606d7bf65eb2bf7a5232cb8f6cf.lsmt",
            "fa23dd5254e6a74b6582994ed48f1ea0.lsmt",
            "bca53d2a3a59de2282ada4f996dea6db.lsmt",
            "c16e9d8d6e2f03c5ab53b17dc43c7c88.lsmt",
        ],
        "4e29f4a30339b5ce08be8e4d8a4b84d3.lsmt",
        [
            (952107008, 952111104, 4096),
            (4429328384, 4429336576, 8192),
            (4429336576, 4429340672, 16384),
            (15847424, 15851520, 20480),
            (4429340672, 4429348864, 24576),
            (4429348864, 4429352960, 32768),
        ],
    ),
}


@pytest.mark.parametrize("version", range(1, journal.FORMAT_VERSION + 1))
def test_released_journal_replays(version):
    state = journal.replay_journal((RELEASED_DIRECTORY / f"disk-{version}.journal").read_bytes())
    assert state == EXPECTED_STATES_BY_JOURNAL_VERSION[version]


def test_released_stored_layer_matches_released_checksums(tmp_path):
    manifest_data = next(RELEASED_DIRECTORY.glob("store-1/*/*.manifest")).read_bytes()
    manifest = formats.decode_document(manifest_data, formats.PublicationManifest, "manifest")
    assert not find_lost_fields(json.loads(zstd.decompress(manifest_data))[1], manifest)

    layer_name = "fa23dd5254e6a74b6582994ed48f1ea0.lsmt"  # Only this layer has objects in store-1.
    bucket = open_bucket(config.StoreConfig(url=RELEASED_DIRECTORY.as_uri()), "store-1")
    sources = BlockSources(bucket, ChunkCache(tmp_path / "chunks", 1 << 20), lambda *_: None)
    checksum_data = (RELEASED_DIRECTORY / "layer-1.sums").read_bytes()
    (tmp_path / f"{layer_name}.sums").write_bytes(checksum_data)
    layer = Layer(tmp_path / layer_name)
    layer.remote_copy = StoredLayer(layer_name, manifest.layers[layer_name], sources)
    layer.verify_checksums()
    assert layer.entries

    with open(tmp_path / layer_name, "r+b") as file:
        file.write(b"corrupt")
    with pytest.raises(StorageError, match="checksum mismatch"):
        layer.verify_checksums()
