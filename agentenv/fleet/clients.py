"""A node's clients of etcd, the shared store and its peers."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NamedTuple

from agentenv.config import Config
from agentenv.errors import HostError, ServiceUnavailableError
from agentenv.fleet import registration
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.membership import NodeIdentity
from agentenv.fleet.cluster.peer_client import PeerClient
from agentenv.fleet.store.bucket import Bucket, open_bucket
from agentenv.fleet.store.download import BlockSources
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.storage.database.records import RecordDatabase
from agentenv.storage.layers.chunk_cache import ChunkCache
from agentenv.storage.layers.store import LayerStore


class FleetClients(NamedTuple):
    """The clients that layer reads need. They open before crash recovery, which reads layers."""

    identity: NodeIdentity
    etcd: EtcdClient
    bucket: Bucket
    peer_client: PeerClient
    replicator: LayerReplicator


@asynccontextmanager
async def open_fleet_clients(
    config: Config,
    state_directory: Path,
    advertised_url: str | None,
    store: LayerStore,
    database: RecordDatabase,
    chunk_cache: ChunkCache,
) -> AsyncIterator[FleetClients | None]:
    """Yield the node's fleet clients, or None if the node is not in a fleet.

    The first start registers the node, and is the only one that requires etcd and the shared store
    to be available. The node is not registered if `advertised_url` is None, as during setup.

    Raises:
        HostError: The node is registered, and `config` names no fleet or a different one.
    """
    node_registration = registration.load_registration(database)
    if node_registration and not config.fleet.etcd:
        raise HostError(
            f"state directory {state_directory} has joined a fleet, which stores its templates and "
            "layers; set store.url and fleet.etcd again, or use a new state directory"
        )
    if not (config.fleet.etcd and (node_registration or advertised_url)):
        yield None
        return
    node_url = advertised_url or ""
    async with aclosing(EtcdClient(config.fleet, state_directory)) as etcd:
        if node_registration:
            with suppress(ServiceUnavailableError):
                await registration.verify_or_create_fleet(etcd, config.store, node_registration)
        else:
            node_registration = await registration.register_node(
                etcd, config.store, database, node_url
            )
        identity = NodeIdentity(node_registration.id, node_url)
        with closing(PeerClient(config.api.key)) as peer_client:
            bucket = open_bucket(config.store, node_registration.fleet_id)
            block_sources = BlockSources(bucket, chunk_cache, peer_client.fetch_blocks)
            replicator = LayerReplicator(identity.node_id, etcd, block_sources, store, database)
            yield FleetClients(identity, etcd, bucket, peer_client, replicator)
