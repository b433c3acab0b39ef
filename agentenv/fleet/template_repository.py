"""The fleet's templates. etcd stores their names, tags and snapshot summaries, with no local cache.

A build's snapshot is first stored on the node that created it, and then published to the shared
store. A node keeps a local record of each build that it has created or used. Each node has a
separate `base` template.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import trio
from attrs import evolve, frozen

from agentenv.concurrency import KeyedLock
from agentenv.errors import (
    DataLostError,
    InvalidArgumentError,
    NotFoundError,
    ServiceUnavailableError,
)
from agentenv.fleet.cluster.etcd import MAX_TRANSACTION_OPERATIONS, EtcdClient, EtcdItem
from agentenv.fleet.cluster.etcd_schema import EtcdKey
from agentenv.fleet.cluster.membership import Membership
from agentenv.fleet.cluster.peer_client import PeerClient, PeerConnectError
from agentenv.fleet.cluster.placement import compute_affinity_key
from agentenv.fleet.ownership import FleetOwnership
from agentenv.fleet.retry_queue import RetryQueue, RetryTask
from agentenv.fleet.store.replication import LayerReplicator
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.storage.formats.manifest import SavedMemory, Snapshot, TemplateDefaults
from agentenv.storage.layers.store import LayerStore
from agentenv.templates.models import BASE_TEMPLATE_ID, Template, TemplateBuild
from agentenv.templates.repository import LocalTemplateRepository
from agentenv.validation import json_key

log = logging.getLogger(__name__)

_PUBLISH_TIMEOUT_SECONDS = 3600
_MAX_COMMIT_DELAY_SECONDS = 20
"""The assumed maximum delay between a failed request and the commit of its transaction."""


@frozen
class _LocalBuildRecord:
    """A build's complete snapshot. The record references the snapshot's layers on this node."""

    id: Annotated[str, json_key("id")]
    """The build's ID."""
    template_key: Annotated[str, json_key("key")]
    """The etcd key of the build's template."""
    snapshot: Annotated[Snapshot, json_key("snapshot")]
    is_published: Annotated[bool, json_key("is_published")] = False

    @property
    def layers(self) -> tuple[str, ...]:
        return self.snapshot.layers


def _get_template_key(template: Template) -> str:
    return f"{EtcdKey.TEMPLATE}{template.name or template.id}"


def _summarize_snapshot(snapshot: Snapshot) -> Snapshot:
    """Keep only the fields that responses and placement need.

    Empty `disk_layers` identify a summary, because every complete snapshot has a disk.
    """
    memory = snapshot.memory and SavedMemory(snapshot.memory.hardware, b"", ())
    return evolve(snapshot, disk_layers=(), memory=memory, defaults=TemplateDefaults())


def _find_completed_build(template: Template | None, build_id: str) -> TemplateBuild | None:
    builds = template.builds if template else ()
    return next((build for build in builds if build.id == build_id and build.snapshot), None)


def _set_publication_id(
    build_id: str, publication_id: str, template: Template | None
) -> Template | None:
    if not (template and _find_completed_build(template, build_id)):
        return template
    builds = (
        evolve(build, publication_id=publication_id) if build.id == build_id else build
        for build in template.builds
    )
    return evolve(template, builds=tuple(builds))


class FleetTemplateRepository:
    """Implements `TemplateRepository` with etcd and the shared store."""

    def __init__(
        self,
        etcd: EtcdClient,
        membership: Membership,
        peer_client: PeerClient,
        replicator: LayerReplicator,
        ownership: FleetOwnership,
        retry_queue: RetryQueue,
        store: LayerStore,
        database: RecordDatabase,
    ) -> None:
        self._etcd = etcd
        self._membership = membership
        self._peer_client = peer_client
        self._replicator = replicator
        self._ownership = ownership
        self._retry_queue = retry_queue
        self._store = store
        self._local_repository = LocalTemplateRepository(database)
        self._local_build_table = RecordTable(database, "holding", _LocalBuildRecord)
        self._local_builds = {
            record.id: record for record in self._local_build_table.load_records()
        }
        self._pending_commit_deadlines: dict[str, float] = {}
        """By build ID, the time until which the commit that adds it may still take effect."""
        self._prune_candidate_ids: list[str] = []
        self._locks = KeyedLock()
        """The locks for updates, by template name or ID, and for imports, by build ID."""
        for build_id in self.unpublished_build_ids:
            self._retry_queue.submit(*self._create_publish_task(build_id))

    @property
    def unpublished_build_ids(self) -> list[str]:
        """The IDs of the builds whose snapshots exist only on this node."""
        return [record.id for record in self._local_builds.values() if not record.is_published]

    async def _read_template(self, name_or_id: str) -> EtcdItem[Template] | None:
        if item := await self._etcd.get_item(f"{EtcdKey.TEMPLATE}{name_or_id}", Template):
            return item
        name_item = await self._etcd.get_item(f"{EtcdKey.TEMPLATE_NAME}{name_or_id}", str)
        if not name_item:
            return None
        item = await self._etcd.get_item(f"{EtcdKey.TEMPLATE}{name_item.value}", Template)
        return item if item and item.value.id == name_or_id else None

    async def list_templates(self) -> list[Template]:
        items = await self._etcd.scan_prefix(EtcdKey.TEMPLATE, Template)
        templates = [item.value for item in items]
        base_template = await self._local_repository.get_template(BASE_TEMPLATE_ID)
        return [base_template, *templates] if base_template else templates

    async def get_template(self, key: str) -> Template | None:
        if key == BASE_TEMPLATE_ID:
            return await self._local_repository.get_template(key)
        item = await self._read_template(key)
        return item.value if item else None

    async def update_template[Result: (Template, Template | None)](
        self, key: str, change: Callable[[Template | None], Result]
    ) -> Result:
        """Apply `change` to the template, and call it again after each conflicting write."""
        if key == BASE_TEMPLATE_ID:
            return await self._local_repository.update_template(key, change)
        async with self._locks.get_lock(key):
            while True:
                old_item = await self._read_template(key)
                new_template = change(old_item.value if old_item else None)
                if await self._commit_template(old_item, new_template):
                    return new_template

    async def _commit_template(
        self, old_item: EtcdItem[Template] | None, new_template: Template | None
    ) -> bool:
        """Replace `old_item` with `new_template`. Return False if the key's revision has changed.

        Complete snapshots are stored locally before the commit, and published after it.
        """
        template = new_template or (old_item and old_item.value)
        if not template:
            return True
        template_key = _get_template_key(template)
        new_records = [
            _LocalBuildRecord(build.id, template_key, build.snapshot)
            for build in (new_template.builds if new_template else ())
            if build.snapshot and build.snapshot.disk_layers
        ]
        changes: dict[str, object] = {
            template_key: new_template and self._summarize_template(new_template)
        }
        if template.name and not (old_item and new_template):
            changes[f"{EtcdKey.TEMPLATE_NAME}{template.id}"] = new_template and new_template.name
        expected_revisions = {template_key: old_item.revision if old_item else 0}
        self._pending_commit_deadlines |= {record.id: math.inf for record in new_records}
        pending_seconds = _MAX_COMMIT_DELAY_SECONDS
        try:
            for record in new_records:
                self._local_builds[record.id] = record
                await self._local_build_table.put(record).wait()
            is_committed = bool(await self._etcd.commit_changes(changes, expected_revisions))
            pending_seconds = 0
        finally:
            for record in new_records:
                self._pending_commit_deadlines[record.id] = trio.current_time() + pending_seconds
                self._retry_queue.submit(*self._create_publish_task(record.id))
        if old_item and is_committed:
            for build in old_item.value.builds:
                if not _find_completed_build(new_template, build.id):
                    self._delete_local_build(build.id)
        return is_committed

    def _summarize_template(self, template: Template) -> Template:
        """Return `template` as etcd stores it: each build has a node ID and a snapshot summary."""
        builds = (
            evolve(
                build,
                snapshot=build.snapshot and _summarize_snapshot(build.snapshot),
                node_id=build.node_id or self._membership.node_id,
            )
            for build in template.builds
        )
        return evolve(template, builds=tuple(builds))

    def _save_local_build(self, record: _LocalBuildRecord) -> None:
        self._local_builds[record.id] = record
        self._local_build_table.put(record, retry_on_failure=True)

    def _is_commit_pending(self, build_id: str) -> bool:
        if self._pending_commit_deadlines.get(build_id, 0) <= trio.current_time():
            self._pending_commit_deadlines.pop(build_id, None)
        return build_id in self._pending_commit_deadlines

    def _delete_local_build(
        self, build_id: str, expected_record: _LocalBuildRecord | None = None
    ) -> None:
        """Delete the build's local record, unless a commit that adds the build is pending.

        `expected_record` is the record from before etcd was read. A newer record is not deleted.
        """
        record = self._local_builds.get(build_id)
        is_expected = expected_record is None or expected_record is record
        if not self._is_commit_pending(build_id) and record and is_expected:
            del self._local_builds[build_id]
            self._local_build_table.delete(build_id, retry_on_failure=True)

    def _create_publish_task(self, build_id: str) -> tuple[str, RetryTask]:
        return f"publish build {build_id}", partial(self._publish_build, build_id)

    async def _publish_build(self, build_id: str) -> None:
        record = self._local_builds.get(build_id)
        if not record or record.is_published:
            return
        with self._store.reference_layers(record.layers):
            was_commit_pending = self._is_commit_pending(build_id)
            item = await self._etcd.get_item(record.template_key, Template)
            build = _find_completed_build(item.value if item else None, build_id)
            if not build:
                if was_commit_pending:
                    raise ServiceUnavailableError(f"etcd has not confirmed build {build_id}")
                self._delete_local_build(build_id, record)
                return
            if not build.publication_id:
                previous_layers = self._ownership.get_published_layers(build.sandbox_id)
                async with self._replicator.open_publication(
                    record.snapshot, sandbox_record=None, previous_layers=previous_layers
                ) as publication_id:
                    self._ownership.record_published_layers(build.sandbox_id, record.layers)
                    await self.update_template(
                        record.template_key.removeprefix(EtcdKey.TEMPLATE),
                        partial(_set_publication_id, build_id, publication_id),
                    )
            if build_id in self._local_builds:
                self._save_local_build(evolve(record, is_published=True))

    async def publish_local_build(self, build_id: str) -> bool:
        """Publish the build without delay. Return False if this node does not have it."""
        await self._retry_queue.submit_and_wait(*self._create_publish_task(build_id))
        return build_id in self._local_builds

    async def wait_until_published(self, template: Template, build: TemplateBuild) -> None:
        """Request that the node that created `build` publish it, and wait for the result.

        Raises:
            DataLostError: The only copy of the snapshot is on a node that is down or removed.
            ServiceUnavailableError: That node, etcd or the shared store is unavailable.
        """
        node_id = build.node_id
        if build.publication_id or not node_id:
            return
        description = f"template '{template.name or template.id}'"
        try:
            if await self._publish_on_node(node_id, build.id):
                return
        except PeerConnectError as error:
            raise await self._membership.diagnose_unreachable_node(
                node_id, error, description
            ) from None
        current_build = _find_completed_build(await self.get_template(template.id), build.id)
        if current_build and not current_build.publication_id:
            raise DataLostError(f"{description} is lost: node {node_id} had its only copy")

    async def _publish_on_node(self, node_id: str, build_id: str) -> bool:
        """Return False if the node has been removed, or does not have the build."""
        if node_id == self._membership.node_id:
            return await self.publish_local_build(build_id)
        if not await self._membership.get_member(node_id):
            return False
        response = await self._peer_client.send_request(
            node_id, f"POST /fleet/builds/{build_id}", timeout_seconds=_PUBLISH_TIMEOUT_SECONDS
        )
        return bool(response.parse_json())

    async def open_snapshot(self, template: Template, build: TemplateBuild) -> Snapshot:
        """Return the complete snapshot of `build`, and import it first if it is not local."""
        if template.id == BASE_TEMPLATE_ID:
            return await self._local_repository.open_snapshot(template, build)
        affinity_key = compute_affinity_key(build.id)
        self._membership.record_affinity(affinity_key)
        while build.id not in self._local_builds:
            async with self._locks.get_lock(build.id):
                if build.id not in self._local_builds:
                    await self._import_build(template, build.id, affinity_key)
        return self._local_builds[build.id].snapshot

    async def _import_build(self, template: Template, build_id: str, affinity_key: str) -> None:
        """Import the build, or wait for its publication. The caller retries until it is local."""
        item = await self._etcd.get_item(_get_template_key(template), Template)
        build = _find_completed_build(item.value if item else None, build_id)
        if not (item and build):
            raise NotFoundError(f"template '{template.name or template.id}' not found")
        if not build.publication_id:
            await self.wait_until_published(template, build)
            return
        peer_ids = [
            node_id
            for node_id, report in self._membership.live_reports.items()
            if affinity_key in report.affinity_keys
        ]
        with self._store.reference_layers() as references:
            manifest = await self._replicator.import_publication(
                build.publication_id, item, references, peer_ids
            )
            if manifest:
                self._save_local_build(
                    _LocalBuildRecord(build_id, item.key, manifest.snapshot, is_published=True)
                )

    async def prune_local_builds(self) -> None:
        """Delete the local records of deleted builds. Each call checks the next batch."""
        unchecked_ids = self._prune_candidate_ids or list(self._local_builds)
        self._prune_candidate_ids = unchecked_ids[MAX_TRANSACTION_OPERATIONS:]
        records = [
            self._local_builds[build_id]
            for build_id in unchecked_ids[:MAX_TRANSACTION_OPERATIONS]
            if build_id in self._local_builds and not self._is_commit_pending(build_id)
        ]
        if not records:
            return
        items = await self._etcd.get_items({record.template_key for record in records}, Template)
        templates_by_key = {item.key: item.value for item in items}
        for record in records:
            if not _find_completed_build(templates_by_key.get(record.template_key), record.id):
                self._delete_local_build(record.id, record)

    async def fail_interrupted_builds(
        self, was_interrupted: Callable[[TemplateBuild], bool]
    ) -> None:
        """Mark as failed each unfinished build for which `was_interrupted` returns True."""
        for template in await self.list_templates():
            if template.with_interrupted_builds_failed(was_interrupted) != template:
                await self.update_template(
                    template.id,
                    lambda current: (
                        current and current.with_interrupted_builds_failed(was_interrupted)
                    ),
                )

    async def migrate_local_templates(self) -> None:
        """Move the templates that this node created before it joined the fleet to etcd."""
        for template in list(await self._local_repository.list_templates()):
            if template.id == BASE_TEMPLATE_ID:
                continue
            try:
                await self._add_template(template)
            except InvalidArgumentError as error:
                log.error(
                    "template %s is kept, but cannot be used in a fleet: %s", template.id, error
                )
            else:
                await self._local_repository.update_template(template.id, lambda _: None)

    async def _add_template(self, template: Template) -> None:
        """Add `template` to etcd unless its ID exists. Omit its name if that is already in use."""
        if await self.get_template(template.id) or await self._commit_template(None, template):
            return
        log.warning(
            "the fleet has a template '%s'; the local one is now available only by its ID %s",
            template.name,
            template.id,
        )
        await self._commit_template(None, evolve(template, name=None))
