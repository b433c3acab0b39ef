"""Deletion of unreachable objects from the shared store, without locks or clocks.

A publication is pinned before its first object is written, and a new reference is only created from
one that still exists. So a publication that is unreachable from etcd at one revision stays
unreachable. The objects are listed *before* that revision, so all of them had been pinned by then.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from agentenv.concurrency import run_in_thread
from agentenv.errors import ConflictError
from agentenv.fleet.cluster.etcd import EtcdClient
from agentenv.fleet.cluster.etcd_schema import EtcdKey, SandboxClaim
from agentenv.fleet.store import formats
from agentenv.fleet.store.bucket import Bucket
from agentenv.fleet.store.formats import BlockIndex, PublicationManifest
from agentenv.storage.retry import check_cancelled
from agentenv.templates.models import Template

_READ_THREAD_COUNT = 16
_OBJECTS_PER_BATCH = 256
_OTHER_SUFFIX_BY_TYPE = {"manifest": ".index", "index": ".manifest"}


async def collect_garbage(etcd: EtcdClient, bucket: Bucket, node_id: str) -> int:
    """Delete the objects that no pin, template or claim references, and return their count.

    Raises:
        ConflictError: Another collection ran concurrently, so this one deleted nothing.
    """
    keys = await run_in_thread(bucket.list_keys)
    revision = await etcd.commit_changes({EtcdKey.COLLECTOR: node_id})
    assert revision
    root_ids = await _list_root_publications(etcd, revision)
    unreachable_keys = await run_in_thread(_find_unreachable_keys, bucket, keys, root_ids)
    # A later collection could have deleted an index before this one read its references.
    if not await etcd.commit_changes({}, {EtcdKey.COLLECTOR: revision}):
        raise ConflictError(f"another garbage collection started after revision {revision}")
    await run_in_thread(bucket.delete_objects, unreachable_keys)
    return len(unreachable_keys)


async def _list_root_publications(etcd: EtcdClient, revision: int) -> set[str]:
    pins = await etcd.scan_prefix(EtcdKey.PIN, str, revision)
    templates = await etcd.scan_prefix(EtcdKey.TEMPLATE, Template, revision)
    claims = await etcd.scan_prefix(EtcdKey.CLAIM, SandboxClaim, revision)
    manifest_ids = [build.publication_id for item in templates for build in item.value.builds]
    manifest_ids += (claim.value.manifest_id for claim in claims)
    return {pin.value for pin in pins}.union(filter(None, manifest_ids))


def _find_unreachable_keys(bucket: Bucket, keys: list[str], root_ids: set[str]) -> list[str]:
    reachable_ids = set(root_ids)
    for key, data in _read_documents(bucket, keys, root_ids, "manifest"):
        manifest = formats.decode_document(data, PublicationManifest, key)
        reachable_ids.update(address.id for address in manifest.layers.values())
    reachable_pack_keys = set[str]()
    for key, data in _read_documents(bucket, keys, reachable_ids, "index"):
        reachable_pack_keys.update(formats.decode_document(data, BlockIndex, key).pack_keys)
    return [
        key
        for key in keys
        if formats.parse_publication_id(key) not in reachable_ids and key not in reachable_pack_keys
    ]


def _read_documents(
    bucket: Bucket, listed_keys: list[str], publication_ids: Iterable[str], document_type: str
) -> Iterator[tuple[str, bytes]]:
    """Yield the key and data of each publication's "manifest" or "index" object.

    A pinned publication is skipped if it is of the other type, or has not been written yet.
    """
    other_type_ids = {
        formats.parse_publication_id(key)
        for key in listed_keys
        if key.endswith(_OTHER_SUFFIX_BY_TYPE[document_type])
    }
    document_keys = [
        formats.get_object_key(publication_id, document_type)
        for publication_id in publication_ids
        if publication_id not in other_type_ids
    ]
    listed_key_set = set(listed_keys)
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as executor:
        for batch in batched(document_keys, _OBJECTS_PER_BATCH, strict=False):
            check_cancelled()
            for key, data in zip(batch, executor.map(bucket.get_object, batch), strict=True):
                if data is not None:
                    yield key, data
                elif key in listed_key_set:
                    raise ConflictError(f"{key} was deleted during a garbage collection")
