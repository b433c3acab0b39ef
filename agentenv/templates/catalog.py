"""The catalog of templates and snapshots, which clients address by name or ID and by tag."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

from attrs import evolve

from agentenv import telemetry
from agentenv.errors import ConflictError, ErrorCode, InvalidArgumentError, NotFoundError
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.record import generate_id
from agentenv.sandbox.sandbox import Sandbox
from agentenv.storage.formats.manifest import Snapshot
from agentenv.storage.layers.store import LayerStore
from agentenv.templates.models import (
    BASE_TEMPLATE_ID,
    DEFAULT_TAG,
    BuildStatus,
    Template,
    TemplateBuild,
    TemplateReference,
)
from agentenv.templates.repository import TemplateRepository


def _require_template(template: Template | None, reference: str) -> Template:
    if template is None:
        raise NotFoundError(f"template '{reference}' not found")
    return template


class TemplateCatalog:
    """Looks up, updates and deletes templates.

    A `reference` parameter has the syntax of `TemplateReference.parse`. Except in `get_template`,
    an unknown template or tag raises `NotFoundError`.
    """

    def __init__(
        self,
        template_repository: TemplateRepository,
        store: LayerStore,
        sandbox_manager: SandboxManager,
    ) -> None:
        self.spawn_counts_by_id = Counter[str]()
        """The number of sandboxes created from each template since the node started."""
        self.last_spawn_times_by_id: dict[str, datetime] = {}
        self.template_repository = template_repository
        self._store = store
        self._sandbox_manager = sandbox_manager

    async def get_template(self, reference: str) -> Template | None:
        """Return the template that `reference` names, or None. The tag is ignored."""
        return await self.template_repository.get_template(TemplateReference.parse(reference).name)

    async def require_template(self, reference: str) -> Template:
        """Return the template that `reference` names. The tag is ignored."""
        return _require_template(await self.get_template(reference), reference)

    async def resolve_build(self, reference: str) -> tuple[Template, TemplateBuild]:
        """Return the template that `reference` names, and its ready build with that tag."""
        template = await self.require_template(reference)
        return template, template.require_build(TemplateReference.parse(reference).tag)

    async def resolve_snapshot(self, reference: str) -> Snapshot:
        """Return the launchable snapshot of the build that `reference` names.

        The caller must reference the snapshot's layers before its next Trio checkpoint.
        """
        template, build = await self.resolve_build(reference)
        return await self.template_repository.open_snapshot(template, build)

    def record_spawn(self, template: Template) -> None:
        """Update the usage statistics of `template` for one new sandbox."""
        self.spawn_counts_by_id[template.id] += 1
        self.last_spawn_times_by_id[template.id] = datetime.now(UTC)

    async def add_build(self, template_name: str | None, build: TemplateBuild) -> Template:
        """Add `build` to the template `template_name`, or to a new template if there is none."""
        new_template = Template(generate_id(), template_name)
        return await self.template_repository.update_template(
            template_name or new_template.id,
            lambda template: (template or new_template).with_build(build),
        )

    async def update_template(
        self, reference: str, change: Callable[[Template], Template]
    ) -> Template:
        """Store and return `change(template)`. `change` may be called more than once."""
        name_or_id = TemplateReference.parse(reference).name
        return await self.template_repository.update_template(
            name_or_id, lambda template: change(_require_template(template, reference))
        )

    async def add_snapshot(
        self, sandbox: Sandbox, name: str | None, *, include_memory: bool
    ) -> tuple[Template, TemplateBuild]:
        """Capture `sandbox`, which continues to run, and add the snapshot as a build.

        `name` may include a tag. If it is None, a new template without a name is created. Raises
        `NotFoundError` if the sandbox's state does not allow a capture.
        """
        reference = TemplateReference.parse(name) if name else None
        tags = reference.get_new_build_tags() if reference else (DEFAULT_TAG,)
        with self._store.reference_layers() as references, telemetry.measure_operation("snapshot"):
            try:
                snapshot = await sandbox.capture_snapshot(
                    references, include_memory=include_memory, durable=True
                )
            except ConflictError as error:
                raise NotFoundError(str(error), error_code=error.error_code) from None
            build = TemplateBuild(snapshot, snapshot.vm_size, tags, sandbox.record.id)
            template = await self.add_build(reference.name if reference else None, build)
            return template, build

    async def delete_template(self, reference: str, *, is_used_on_other_node: bool = False) -> bool:
        """Delete a template or one build, and return whether the whole template was deleted.

        If `reference` has a tag, only that build is deleted, unless all other builds have failed or
        there are none. Raises `InvalidArgumentError` for `base`, and for a template that sandboxes
        use on this node or, if `is_used_on_other_node` is true, on another node.
        """
        name_or_id, tag = TemplateReference.parse(reference)

        def apply_deletion(stored_template: Template | None) -> Template | None:
            template = _require_template(stored_template, reference)
            if tag is not None:
                tagged_build = template.require_build(tag)
                other_builds = tuple(
                    build for build in template.builds if build is not tagged_build
                )
                if any(build.status is not BuildStatus.ERROR for build in other_builds):
                    return evolve(template, builds=other_builds)
            if template.id == BASE_TEMPLATE_ID:
                raise InvalidArgumentError("the base template cannot be deleted")
            used_template_ids = (
                sandbox.record.settings.template_id for sandbox in self._sandbox_manager
            )
            if is_used_on_other_node or template.id in used_template_ids:
                raise InvalidArgumentError(
                    f"template '{reference}' is in use by running or paused sandboxes",
                    error_code=ErrorCode.TEMPLATE_IN_USE,
                )
            self.spawn_counts_by_id.pop(template.id, None)
            self.last_spawn_times_by_id.pop(template.id, None)
            return None

        return await self.template_repository.update_template(name_or_id, apply_deletion) is None
