"""Publication, download and garbage collection with a real etcd and shared store, without VMs."""

import os
import random
import ssl
import subprocess
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv import config
from agentenv.concurrency import open_background_group, run_in_thread
from agentenv.errors import ConflictError, ServiceUnavailableError, StorageError
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.etcd_schema import SandboxClaim
from agentenv.fleet.store import formats, garbage_collection
from agentenv.fleet.store.bucket import MARKER_KEY, open_bucket
from agentenv.fleet.store.download import BlockSources
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.storage.database.records import open_record_database
from agentenv.storage.formats.lsmt import ZERO_FILL, IndexEntry
from agentenv.storage.formats.manifest import MIB, BootSpec, MachineSpec, Snapshot
from agentenv.storage.layers.chunk_cache import ChunkCache
from agentenv.storage.layers.layer import WriteBatch, write_layer
from agentenv.storage.layers.store import open_layer_store
from tools.testbed.cluster import build_etcd_command, open_server_process

ETCD_URL = "http://127.0.0.1:2479"
DEVICE_SIZE_BYTES = 4 * MIB
CLAIM_KEY = "sandboxes/x"


@pytest.fixture
def fleet_config(tmp_path):
    """Start etcd, and yield the configuration that connects to it."""
    command = build_etcd_command(tmp_path / "etcd", ETCD_URL)
    with open_server_process(
        command, tmp_path / "etcd.log", lambda: httpx.get(f"{ETCD_URL}/health").is_success
    ):
        yield config.FleetConfig(etcd=(ETCD_URL,))


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "shared").mkdir()
    directory_bucket = open_bucket(config.StoreConfig(f"file://{tmp_path}/shared"), "fleet")
    directory_bucket.put_object(MARKER_KEY, b"")
    return directory_bucket


class NodeStorage:
    """The storage components of one node, which publish and import single layers."""

    def __init__(self, etcd, store, replicator):
        self.etcd = etcd
        self.store = store
        self.replicator = replicator

    async def read_device(self, layer_name):
        buffer = memoryview(bytearray(DEVICE_SIZE_BYTES))
        await run_in_thread(self.store.get_stack([layer_name], DEVICE_SIZE_BYTES).read, 0, buffer)
        return bytes(buffer)

    async def publish_layer(self, layer_name, previous_layers=()):
        """Publish a snapshot that has only this layer, and offer it at `CLAIM_KEY`."""
        boot_spec = BootSpec(layer_name, layer_name, layer_name, 1, 2)
        snapshot = Snapshot(MachineSpec(1, 1, 1, boot_spec), ())
        async with self.replicator.open_publication(snapshot, None, previous_layers) as manifest_id:
            await self.etcd.commit_changes({CLAIM_KEY: SandboxClaim("node", manifest_id)})

    async def import_layer(self, references):
        """Import the snapshot that is offered at `CLAIM_KEY`, and return its layer's name."""
        while True:
            claim = await self.etcd.get_item(CLAIM_KEY, SandboxClaim)
            manifest = await self.replicator.import_publication(
                claim.value.manifest_id, claim, references
            )
            if manifest:
                return manifest.snapshot.machine.boot.kernel_layer


@asynccontextmanager
async def open_node_storage(state_path, fleet_config, bucket):
    """Yield a `NodeStorage` whose peers always send corrupt data."""
    state_path.mkdir()
    node_id = state_path.name
    chunk_cache = ChunkCache(state_path / "chunks", MIB)
    block_sources = BlockSources(bucket, chunk_cache, fetch_from_peer=lambda *_: b"corrupt")
    async with (
        aclosing(EtcdClient(fleet_config, state_path)) as etcd,
        open_layer_store(state_path / "layers") as store,
        open_record_database(state_path / "records.db", store) as database,
    ):
        await etcd.commit_changes({f"roster/{node_id}": {}})
        replicator = LayerReplicator(node_id, etcd, block_sources, store, database)
        yield NodeStorage(etcd, store, replicator)


def create_layer(references, suffix, data_by_offset):
    """Write a new layer, and return its name."""
    layer = references.create_layer(suffix)
    batches = [WriteBatch.from_bytes(offset, data) for offset, data in data_by_offset.items()]
    write_layer(layer, DEVICE_SIZE_BYTES, batches)
    return layer.name


def build_expected_device(data_by_offset):
    device = bytearray(DEVICE_SIZE_BYTES)
    for offset, data in data_by_offset.items():
        device[offset : offset + len(data)] = data
    return bytes(device)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 600), st.integers(1, 900), st.booleans()), max_size=20))
def test_lsmt_blocks_cover_file_and_have_bounded_size(extents):
    entries = []
    device_end = 0
    file_offset = 4096
    for gap_sectors, length_sectors, is_zero_fill in extents:
        device_start = device_end + gap_sectors * 512
        device_end = device_start + length_sectors * 512
        entries.append(
            IndexEntry(device_start, device_end, ZERO_FILL if is_zero_fill else file_offset)
        )
        if not is_zero_fill:
            file_offset += device_end - device_start
    file_size = file_offset + 8192
    spans = list(formats.split_lsmt_layer(entries, file_size))
    starts, ends = zip(*spans, strict=True)
    assert (*starts, file_size) == (0, *ends)
    assert all(0 < end - start <= 2 * formats.BLOCK_ALIGNMENT_BYTES for start, end in spans)


@pytest.mark.slow
@pytest.mark.parametrize("bucket_type", ["directory", "s3"])
def test_bucket_implements_put_get_delete_and_list(request, s3_executable, bucket, bucket_type):
    if bucket_type == "s3":
        store_settings = request.getfixturevalue("shared_cluster").store_settings
        bucket = open_bucket(config.StoreConfig(**store_settings), "other")
        bucket.put_object(MARKER_KEY, b"")
    for key in "ab/one", "ab/two":
        bucket.put_object(key, b"0123456789")
    assert bucket.get_object("ab/one", (2, 5)) == b"234"
    assert bucket.get_object("ab/missing") is None
    assert bucket.get_object(MARKER_KEY) == b""
    bucket.delete_objects(["ab/one", "ab/missing"])
    assert bucket.list_keys() == ["ab/two"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".lsmt", ".flat"])
async def test_imported_layer_matches_original_and_corruption_is_detected(
    tmp_path, fleet_config, bucket, suffix
):
    data_by_offset = {4096: os.urandom(8192), MIB + 512: os.urandom(MIB), 3 * MIB: bytes(MIB // 2)}
    async with (
        open_node_storage(tmp_path / "a", fleet_config, bucket) as publisher,
        open_node_storage(tmp_path / "b", fleet_config, bucket) as importer,
    ):
        with (
            publisher.store.reference_layers() as publisher_references,
            importer.store.reference_layers() as importer_references,
        ):
            layer_name = create_layer(publisher_references, suffix, data_by_offset)
            await publisher.publish_layer(layer_name)
            await importer.import_layer(importer_references)
            assert await importer.read_device(layer_name) == build_expected_device(data_by_offset)
            assert os.listdir(importer.store.directory) == []

            shared_directory = tmp_path / "shared"
            unmounted_directory = shared_directory.rename(tmp_path / "unmounted")
            shared_directory.mkdir()
            with pytest.raises(ServiceUnavailableError, match="shared store"):
                await importer.read_device(layer_name)
            unmounted_directory.replace(shared_directory)

            pack_path = next(shared_directory.glob("**/*.pack"))
            pack_data = pack_path.read_bytes()
            corrupt_data = bytearray(pack_data)
            corrupt_data[20_000] ^= 1
            pack_path.write_bytes(corrupt_data)
            with pytest.raises(StorageError, match="in the shared store is corrupt"):
                await run_in_thread(importer.store.get_layer(layer_name).verify_checksums)
            pack_path.write_bytes(pack_data)
            await run_in_thread(importer.store.get_layer(layer_name).verify_checksums)
            original_file = (publisher.store.directory / layer_name).read_bytes()
            assert (importer.store.directory / layer_name).read_bytes() == original_file


@pytest.mark.slow
async def test_garbage_collection_deletes_exactly_unreachable_objects_during_publications(
    tmp_path, fleet_config, bucket
):
    """Two nodes alternately import and republish a layer, reusing most of its blocks each time."""
    rng = random.Random(0)
    deleted_counts = []
    data_by_offset = {
        offset: rng.randbytes(MIB // 4) for offset in range(0, DEVICE_SIZE_BYTES, MIB // 2)
    }

    async def run_collection_loop(node):
        while True:
            with suppress(ConflictError):
                deleted_count = await garbage_collection.collect_garbage(node.etcd, bucket, "node")
                deleted_counts.append(deleted_count)
            await node.replicator.delete_unused_pins()
            await trio.sleep(rng.random() / 20)

    async with (
        open_node_storage(tmp_path / "a", fleet_config, bucket) as first_node,
        open_node_storage(tmp_path / "b", fleet_config, bucket) as second_node,
    ):
        async with open_background_group() as nursery:
            for node in first_node, second_node:
                nursery.start_soon(run_collection_loop, node)
            with first_node.store.reference_layers() as references:
                await first_node.publish_layer(create_layer(references, ".lsmt", data_by_offset))
            for node in [second_node, first_node] * 15:
                with node.store.reference_layers() as references:
                    previous_layer = await node.import_layer(references)
                    # Retract the offer, as a resume does.
                    await node.etcd.commit_changes({CLAIM_KEY: SandboxClaim("node")})
                    expected_device = build_expected_device(data_by_offset)
                    assert await node.read_device(previous_layer) == expected_device
                    data_by_offset[rng.choice(list(data_by_offset))] = rng.randbytes(MIB // 4)
                    new_layer = create_layer(references, ".lsmt", data_by_offset)
                    await node.publish_layer(new_layer, [previous_layer])
        assert sum(deleted_counts) > 30
        await first_node.etcd.commit_changes({CLAIM_KEY: None})
        for node in first_node, second_node:
            await node.replicator.delete_unused_pins()
        await garbage_collection.collect_garbage(first_node.etcd, bucket, "node")
    assert bucket.list_keys() == []


@pytest.mark.slow
async def test_etcd_client_supports_tls_authentication_and_failover(tmp_path):
    """One self-signed certificate serves as the CA's, the server's and the client's."""
    openssl_command = """openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem
        -subj /O=etcd -addext subjectAltName=IP:127.0.0.1"""
    await trio.run_process(openssl_command.split(), cwd=tmp_path, stderr=subprocess.DEVNULL)
    url = ETCD_URL.replace("http", "https")
    unreachable_url = url.replace("2479", "1")
    certificate_path = tmp_path / "cert.pem"
    key_path = tmp_path / "key.pem"
    etcd_options = f"""--cert-file={certificate_path} --key-file={key_path}
        --trusted-ca-file={certificate_path} --client-cert-auth --bcrypt-cost=4"""
    etcd_command = [*build_etcd_command(tmp_path / "etcd", url), *etcd_options.split()]
    tls_context = ssl.create_default_context(cafile=certificate_path)
    tls_context.load_cert_chain(certificate_path, key_path)

    def open_client(**overrides):
        pem_files = {"authority": "cert.pem", "certificate": "cert.pem", "private_key": "key.pem"}
        fields = {"user": "root", "password": "secret", **pem_files, **overrides}
        return aclosing(EtcdClient(config.FleetConfig((unreachable_url, url), **fields), tmp_path))

    def post_to_etcd(path, **body):
        return httpx.post(f"{url}/v3/{path}", json=body, verify=tls_context)

    def open_etcd_server():
        return open_server_process(
            etcd_command,
            tmp_path / "etcd.log",
            lambda: post_to_etcd("lease/leases").status_code < 500,
        )

    with ExitStack() as stack:
        stack.enter_context(open_etcd_server())
        post_to_etcd("auth/user/add", name="root", password="secret").raise_for_status()
        post_to_etcd("auth/role/add", name="root").raise_for_status()
        post_to_etcd("auth/user/grant", user="root", role="root").raise_for_status()
        post_to_etcd("auth/enable").raise_for_status()
        async with open_client() as etcd:
            assert await etcd.commit_changes({"a/1": "one"}, {"a/1": 0})
            stack.close()
            stack.enter_context(open_etcd_server())  # The restart invalidates the client's token.
            assert not await etcd.commit_changes({"a/1": "two"}, {"a/1": 0})
            items = await etcd.scan_prefix("a/", str)
            assert [(item.key, item.value) for item in items] == [("a/1", "one")]
        for overrides, expected_message in (
            ({"password": "wrong"}, "invalid user ID or password"),
            ({"user": ""}, "user name is empty"),
            ({"certificate": ""}, "cannot be reached"),
            ({"authority": ""}, "CERTIFICATE_VERIFY_FAILED"),
        ):
            async with open_client(**overrides) as etcd:
                with pytest.raises(ServiceUnavailableError, match=expected_message):
                    await etcd.get_item("a/1", str)
