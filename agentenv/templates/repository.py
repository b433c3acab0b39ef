"""The storage interface for templates, and its implementation for a standalone node."""

from collections.abc import Callable
from typing import Protocol

import trio

from agentenv.errors import StorageError
from agentenv.storage.database.records import RecordDatabase
from agentenv.storage.formats.manifest import Snapshot
from agentenv.templates.models import Template, TemplateBuild, get_template_table


class TemplateRepository(Protocol):
    """Durable storage for templates. A `key` parameter is a template's name or ID.

    The `snapshot` attribute of a stored build is only for display. Use `open_snapshot` to get a
    snapshot that can be launched.
    """

    async def list_templates(self) -> list[Template]:
        """Return all templates."""

    async def get_template(self, key: str) -> Template | None:
        """Return the template for `key`, or None if there is none."""

    async def update_template[Result: (Template, Template | None)](
        self, key: str, change: Callable[[Template | None], Result]
    ) -> Result:
        """Atomically replace the template for `key` with `change(template)`, and return the result.

        `change` receives None if there is no template, and returns None to delete it. It may be
        called more than once. Readers see the new template only once it is durable.
        """

    async def open_snapshot(self, template: Template, build: TemplateBuild) -> Snapshot:
        """Return the launchable snapshot of the ready `build`.

        The caller must reference the snapshot's layers before its next Trio checkpoint.
        """


class LocalTemplateRepository:
    """A `TemplateRepository` in the node's own database.

    Builds that were unfinished when the node last stopped are loaded as failed.
    """

    def __init__(self, database: RecordDatabase) -> None:
        self._table = get_template_table(database)
        self._templates_by_key: dict[str, Template] = {}
        self._update_lock = trio.Lock()
        for template in self._table.load_records():
            self._index_template(template.with_interrupted_builds_failed(lambda _: True))

    def _index_template(self, template: Template) -> None:
        for key in template.id, template.name or template.id:
            self._templates_by_key[key] = template

    async def list_templates(self) -> list[Template]:
        return [template for key, template in self._templates_by_key.items() if key == template.id]

    async def get_template(self, key: str) -> Template | None:
        return self._templates_by_key.get(key)

    async def update_template[Result: (Template, Template | None)](
        self, key: str, change: Callable[[Template | None], Result]
    ) -> Result:
        async with self._update_lock:
            old_template = self._templates_by_key.get(key)
            new_template = change(old_template)
            with trio.CancelScope(shield=True):
                if new_template:
                    await self._table.put(new_template).wait()
                    self._index_template(new_template)
                elif old_template:
                    await self._delete_template(old_template)
        return new_template

    async def _delete_template(self, template: Template) -> None:
        for key in {template.id, template.name or template.id}:
            del self._templates_by_key[key]
        try:
            await self._table.delete(template.id).wait()
        except StorageError:
            self._index_template(template)
            raise

    async def open_snapshot(self, template: Template, build: TemplateBuild) -> Snapshot:
        assert build.snapshot
        return build.snapshot
