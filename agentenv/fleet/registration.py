"""Registration of a node with its fleet, and verification of that fleet at each later start."""

import socket
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from attrs import frozen

from agentenv import config
from agentenv.addresses import is_loopback_host
from agentenv.concurrency import run_in_thread
from agentenv.errors import HostError, InvalidArgumentError
from agentenv.fleet.cluster import etcd_schema
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.etcd_schema import NODE_ID_LENGTH, ClusterMetadata, EtcdKey, FleetMember
from agentenv.fleet.store.bucket import MARKER_KEY, open_bucket
from agentenv.sandbox.record import generate_id
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.validation import json_key


@frozen
class NodeRegistration:
    """The local record that binds a state directory to a node ID in one fleet."""

    id: Annotated[str, json_key("id")]
    """The node's ID."""
    fleet_id: Annotated[str, json_key("fleet")]
    layers: Annotated[tuple[str, ...], json_key("layers")] = ()
    """The layers that the record references, which `RecordTable` requires. Always empty."""


def _open_registration_table(database: RecordDatabase) -> RecordTable[NodeRegistration]:
    return RecordTable(database, "enrolment", NodeRegistration)


def load_registration(database: RecordDatabase) -> NodeRegistration | None:
    """Return the node's stored registration, or None if it has never joined a fleet."""
    return next(iter(_open_registration_table(database).load_records()), None)


def get_advertised_url(
    fleet_config: config.FleetConfig, listen_host: str, listen_port: int
) -> str | None:
    """Return `fleet.advertise`, else the URL of the listen address, or None without a fleet.

    Raises:
        InvalidArgumentError: Other nodes cannot connect to `listen_host`.
    """
    if fleet_config.advertise or not fleet_config.etcd:
        return fleet_config.advertise or None
    is_etcd_local = all(is_loopback_host(urlsplit(url).hostname) for url in fleet_config.etcd)
    if ip_address(listen_host).is_unspecified or (
        is_loopback_host(listen_host) and not is_etcd_local
    ):
        raise InvalidArgumentError(
            f"other nodes cannot connect to this node at {listen_host}; "
            "set api.listen to a reachable address, or set fleet.advertise"
        )
    url_host = f"[{listen_host}]" if ":" in listen_host else listen_host
    return f"http://{url_host}:{listen_port}"


async def verify_or_create_fleet(
    etcd: EtcdClient, store_config: config.StoreConfig, registration: NodeRegistration | None
) -> str:
    """Return the fleet's ID. If etcd has no fleet and `registration` is None, create the fleet.

    Raises:
        HostError: etcd or the shared store belongs to another fleet, or the schema is too new.
    """
    metadata_item = await etcd.get_item(EtcdKey.CLUSTER, ClusterMetadata)
    while not (metadata_item or registration):
        metadata = ClusterMetadata(etcd_schema.SCHEMA_VERSION, generate_id())
        await run_in_thread(open_bucket(store_config, metadata.id).put_object, MARKER_KEY, b"")
        await etcd.commit_changes({EtcdKey.CLUSTER: metadata}, {EtcdKey.CLUSTER: 0})
        metadata_item = await etcd.get_item(EtcdKey.CLUSTER, ClusterMetadata)
    if not metadata_item or (registration and registration.fleet_id != metadata_item.value.id):
        raise HostError("fleet.etcd does not contain the fleet that this state directory joined")
    metadata = metadata_item.value
    if metadata.version > etcd_schema.SCHEMA_VERSION:
        raise HostError(f"the fleet's schema version {metadata.version} needs a newer agentenv")
    bucket = open_bucket(store_config, metadata.id)
    if await run_in_thread(bucket.get_object, MARKER_KEY) is None:
        raise HostError(f"store.url {store_config.url} is not the store that this fleet uses")
    return metadata.id


async def register_node(
    etcd: EtcdClient,
    store_config: config.StoreConfig,
    database: RecordDatabase,
    advertised_url: str,
) -> NodeRegistration:
    """Add this node to the fleet under an unused random ID, and store the registration."""
    fleet_id = await verify_or_create_fleet(etcd, store_config, registration=None)
    member = FleetMember(socket.gethostname(), advertised_url, is_stopped_empty=True)
    while True:
        node_id = generate_id()[:NODE_ID_LENGTH]
        member_key = f"{EtcdKey.MEMBER}{node_id}"
        if await etcd.commit_changes({member_key: member}, {member_key: 0}):
            registration = NodeRegistration(node_id, fleet_id)
            await _open_registration_table(database).put(registration).wait()
            return registration
