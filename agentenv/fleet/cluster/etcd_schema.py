"""The keys and documents that a fleet stores in etcd. `SCHEMA_VERSION` covers all of them."""

from enum import StrEnum
from typing import Annotated

from attrs import frozen

from agentenv.storage.formats.manifest import HardwareProfile
from agentenv.validation import json_key

SCHEMA_VERSION = 1
NODE_ID_LENGTH = 5


class EtcdKey(StrEnum):
    """The etcd keys. A value that ends with a slash is a prefix, followed by an identifier."""

    CLUSTER = "charter"
    """The `ClusterMetadata`."""
    MEMBER = "roster/"
    """By node ID: a `FleetMember`, from the node's first start until it is removed."""
    REPORT = "live/"
    """By node ID: a `NodeReport`, attached to the node's lease."""
    CLAIM = "sandboxes/"
    """By sandbox ID: a `SandboxClaim`. A sandbox without a claim belongs to its origin node."""
    IDEMPOTENCY_OWNER = "receipts/"
    """By idempotency key: the ID of the node that has its sandbox or response."""
    IDEMPOTENCY_RESPONSE = "responses/"
    """By idempotency key: a replica of its `StoredResponse`, which is versioned separately."""
    TEMPLATE = "templates/"
    """By name, or by ID if it has no name: a `Template`, with summaries of its snapshots."""
    TEMPLATE_NAME = "names/"
    """By template ID: the template's name."""
    PIN = "pins/"
    """By `NODE/RANDOM`: the ID of a publication that the node needs."""
    COLLECTOR = "collection"
    """The ID of the node that last started a garbage collection."""


def get_origin_node_id(sandbox_id: str) -> str:
    """Return the ID of the node that created the sandbox, which is part of `sandbox_id`."""
    return sandbox_id[1 : 1 + NODE_ID_LENGTH]


@frozen
class ClusterMetadata:
    """The identity and schema version of a fleet, which its first node writes."""

    version: Annotated[int, json_key("version")]
    id: Annotated[str, json_key("id")]
    """The fleet's ID, which is also the name of its directory in the shared store."""


@frozen
class FleetMember:
    """A registered node, whether or not it is running."""

    hostname: Annotated[str, json_key("name")]
    url: Annotated[str, json_key("url")]
    is_stopped_empty: Annotated[bool, json_key("is_empty")] = False
    """Whether the node has stopped with no sandboxes and no unpublished builds."""
    are_sandboxes_adopted: Annotated[bool, json_key("is_rescued")] = False
    """Whether the node is down, and other nodes have adopted all its offered sandboxes."""


class NodeStatus(StrEnum):
    """The status that a node with a lease reports."""

    READY = "ready"
    FULL = "full"
    DRAINING = "draining"
    RESTARTING = "restarting"

    @property
    def is_schedulable(self) -> bool:
        """Whether placement may try the node. A full node may have capacity by then."""
        return self in (NodeStatus.READY, NodeStatus.FULL)


@frozen
class NodeReport:
    """A live node's status and load, which other nodes use for placement."""

    url: Annotated[str, json_key("url")]
    status: Annotated[NodeStatus, json_key("status")]
    hardware: Annotated[HardwareProfile, json_key("hardware")]
    running_count: Annotated[int, json_key("running")]
    max_running_count: Annotated[int, json_key("capacity")]
    affinity_keys: Annotated[tuple[str, ...], json_key("warm")] = ()
    """The affinity keys of the builds and images that the node has used most recently."""


@frozen
class SandboxClaim:
    """The owner of a sandbox, and its offer if there is one."""

    node_id: Annotated[str, json_key("node")]
    manifest_id: Annotated[str | None, json_key("manifest")] = None
    """The offered manifest. While it is set, the sandbox is not running and can be adopted."""
    hardware: Annotated[HardwareProfile | None, json_key("hardware")] = None
    """The hardware that the offered snapshot's memory requires."""
