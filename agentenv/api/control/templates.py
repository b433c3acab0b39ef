"""The routes for templates, their builds and tags, and snapshots, which are stored as templates."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from attrs import evolve, frozen
from quart import Response

from agentenv.api.control import request_models, response_models
from agentenv.api.control.peer_queries import PeerQueries
from agentenv.api.http import pagination, quart_adapter
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError
from agentenv.sandbox.manager import SandboxManager
from agentenv.templates.build_queue import BuildQueue
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import (
    BASE_TEMPLATE_ID,
    DEFAULT_TAG,
    BuildStatus,
    Template,
    TemplateBuild,
    TemplateReference,
    validate_tags,
)
from agentenv.validation import json_key


@frozen
class _SetVisibilityRequest:
    is_public: Annotated[bool, json_key("public")]


@frozen
class _AssignTagsRequest:
    target: Annotated[str, json_key("target")]
    tags: Annotated[tuple[str, ...], json_key("tags")]


@frozen
class _RemoveTagsRequest:
    name: Annotated[str, json_key("name")]
    tags: Annotated[tuple[str, ...], json_key("tags")]


def _get_query_values(parameter_name: str) -> set[str]:
    """Return the non-empty values of a query parameter that is repeated or comma-separated."""
    arguments = request.args.getlist(parameter_name)
    return {value for argument in arguments for value in argument.split(",") if value}


def _get_cursor(item: Template | TemplateBuild) -> str:
    return pagination.encode_cursor(item.created_at, item.id)


@frozen
class TemplateRoutes:
    """Handles the requests that create snapshots, and that list, tag and delete templates."""

    sandbox_manager: SandboxManager
    catalog: TemplateCatalog
    build_queue: BuildQueue
    peer_queries: PeerQueries

    def register_routes(self, app: quart_adapter.StreamingApp) -> None:
        """Add the template and snapshot routes to `app`."""
        app.add_route("POST /sandboxes/<sandbox_id>/snapshots", self._create_snapshot)
        app.add_route("GET /snapshots", self._list_snapshots)
        app.add_route("GET /templates", self._list_all_templates)
        app.add_route("GET /v2/templates", self._list_template_page)
        app.add_route("GET /templates/aliases/<reference>", self._resolve_alias)
        app.add_route("GET /v2/templates/<reference>", self._get_template)
        app.add_route("PATCH /v2/templates/<reference>", self._set_visibility)
        app.add_route("DELETE /templates/<reference>", self._delete_template)
        app.add_route("GET /templates/<reference>/builds", self._list_builds)
        app.add_route("GET /templates/<reference>/tags", self._list_tags)
        app.add_route("POST /templates/tags", self._assign_tags)
        app.add_route("DELETE /templates/tags", self._remove_tags)

    def _get_publication_fields(
        self, template: Template, build: TemplateBuild
    ) -> response_models.JsonObject:
        is_publishable = self.peer_queries.fleet and template.id != BASE_TEMPLATE_ID
        return {"published": build.publication_id is not None} if is_publishable else {}

    def _serialize_snapshot(
        self, template: Template, build: TemplateBuild
    ) -> response_models.JsonObject:
        names = response_models.get_qualified_names(template)
        return {
            "snapshotID": f"{names[0] if names else template.id}:{build.tags[0]}",
            "names": names,
            **self._get_publication_fields(template, build),
        }

    async def _create_snapshot(self, sandbox_id: str) -> Response:
        body = await request_models.read_model(request_models.CreateSnapshotRequest)
        sandbox = self.sandbox_manager.require_sandbox(sandbox_id)
        template, build = await self.catalog.add_snapshot(
            sandbox, body.name, include_memory=body.include_memory
        )
        return make_json_response(201, self._serialize_snapshot(template, build))

    async def _list_snapshots(self) -> Response:
        source_sandbox_id = request.args.get("sandboxID")
        reference = request.args.get("name")
        if reference:
            named_template = await self.catalog.get_template(reference)
            templates = [named_template] if named_template else []
        else:
            templates = await self.catalog.template_repository.list_templates()
        tag = TemplateReference.parse(reference or "").tag
        template_build_pairs = (
            (template, build)
            for template in templates
            for build in template.builds
            if build.sandbox_id
            and source_sandbox_id in (None, build.sandbox_id)
            and tag in (None, *build.tags)
        )
        return pagination.make_page_response(
            template_build_pairs,
            lambda pair: _get_cursor(pair[1]),
            lambda pair: self._serialize_snapshot(*pair),
        )

    def _get_build_status(self, build: TemplateBuild) -> BuildStatus:
        job = self.build_queue.get_job(build.id)
        return job.build.effective_status if job else build.effective_status

    def _serialize_build(
        self, template: Template, build: TemplateBuild
    ) -> response_models.JsonObject:
        view: response_models.JsonObject = {
            "buildID": build.id,
            "status": self._get_build_status(build),
            "tags": build.active_tags,
            "createdAt": response_models.format_timestamp(build.created_at),
            "updatedAt": response_models.format_timestamp(build.finished_at or build.created_at),
            "envdVersion": response_models.ENVD_VERSION,
            **self._get_publication_fields(template, build),
            "diskSizeMB": build.snapshot.machine.disk_mb if build.snapshot else 0,
            "cpuCount": build.size.cpus,
            "memoryMB": build.size.memory_mb,
        }
        if build.snapshot:
            view["maxCpuCount"] = build.snapshot.machine.max_size.cpus
            view["maxMemoryMB"] = build.snapshot.machine.max_size.memory_mb
        if build.finished_at:
            view["finishedAt"] = view["updatedAt"]
        return view

    def _serialize_template(self, template: Template) -> response_models.JsonObject:
        """Serialize `template` with the union of the fields of E2B's three template schemas."""
        default_build = template.find_tagged_build(None)
        latest_build = max(
            template.builds, key=lambda build: (DEFAULT_TAG in build.tags, build.created_at)
        )
        last_spawned_at = self.catalog.last_spawn_times_by_id.get(template.id)
        view = {
            **self._serialize_build(template, default_build or latest_build),
            **response_models.serialize_template_identity(template),
            "createdAt": response_models.format_timestamp(template.created_at),
            "createdBy": None,
            "isDefault": template.id == BASE_TEMPLATE_ID,
            "lastSpawnedAt": last_spawned_at and response_models.format_timestamp(last_spawned_at),
            "spawnCount": self.catalog.spawn_counts_by_id[template.id],
            "buildCount": len(template.builds),
            "buildStatus": self._get_build_status(latest_build),
        }
        if default_build:
            view["defaultBuild"] = self._serialize_build(template, default_build)
        return view

    async def _list_all_templates(self) -> Response:
        templates = await self.catalog.template_repository.list_templates()
        views = [self._serialize_template(template) for template in templates]
        return make_json_response(200, views)

    async def _list_template_page(self) -> Response:
        templates = await self.catalog.template_repository.list_templates()
        return pagination.make_page_response(templates, _get_cursor, self._serialize_template)

    async def _get_template(self, reference: str) -> Response:
        template = await self.catalog.require_template(reference)
        return make_json_response(200, self._serialize_template(template))

    async def _resolve_alias(self, reference: str) -> Response:
        template = await self.catalog.require_template(reference)
        if (tag := TemplateReference.parse(reference).tag) is not None:
            template.require_build(tag)
        return make_json_response(200, response_models.serialize_template_identity(template))

    async def _set_visibility(self, reference: str) -> Response:
        body = await request_models.read_model(_SetVisibilityRequest)
        template = await self.catalog.update_template(
            reference, lambda template: evolve(template, is_public=body.is_public)
        )
        return make_json_response(200, {"names": response_models.get_qualified_names(template)})

    async def _delete_template(self, reference: str) -> Response:
        template = await self.catalog.require_template(reference)
        remote_sandboxes = await self.peer_queries.gather_items(
            f"GET /v2/sandboxes?template={template.id}&limit=1"
        )
        if await self.catalog.delete_template(
            reference, is_used_on_other_node=bool(remote_sandboxes)
        ):
            self.build_queue.cancel_template_jobs(template.id)
            await self.peer_queries.cancel_builds(template)
        return make_json_response(204)

    async def _list_builds(self, reference: str) -> Response:
        statuses = _get_query_values("statuses")
        tags = _get_query_values("tags")
        if not statuses <= set(BuildStatus):
            raise InvalidArgumentError(f"statuses must be among {', '.join(BuildStatus)}")
        template = await self.catalog.require_template(reference)
        matching_builds = (
            build
            for build in template.builds
            if (not statuses or self._get_build_status(build) in statuses)
            and (not tags or tags & set(build.active_tags))
        )
        return pagination.make_page_response(
            matching_builds, _get_cursor, partial(self._serialize_build, template)
        )

    async def _list_tags(self, reference: str) -> Response:
        template = await self.catalog.require_template(reference)
        tag_views = [
            {
                "tag": tag,
                "buildID": build.id,
                "createdAt": response_models.format_timestamp(build.created_at),
            }
            for build in template.builds
            for tag in build.active_tags
        ]
        return make_json_response(200, tag_views)

    async def _assign_tags(self) -> Response:
        body = await request_models.read_model(_AssignTagsRequest)
        tags = validate_tags(body.tags)
        if not tags:
            raise InvalidArgumentError("tags must contain at least one tag")

        def add_tags(template: Template) -> Template:
            build = template.require_build(TemplateReference.parse(body.target).tag)
            return template.with_build(evolve(build, tags=validate_tags(build.tags + tags)))

        updated_template = await self._update_tags(body.target, add_tags)
        build = updated_template.find_tagged_build(tags[0])
        return make_json_response(201, {"buildID": build and build.id, "tags": tags})

    async def _remove_tags(self) -> Response:
        body = await request_models.read_model(_RemoveTagsRequest)
        tags = validate_tags(body.tags)
        if DEFAULT_TAG in tags:
            raise InvalidArgumentError(f"the tag '{DEFAULT_TAG}' cannot be removed")

        def remove_tags(template: Template) -> Template:
            updated_template = template.without_tags(tags)
            if not updated_template.builds:
                raise InvalidArgumentError(
                    "a snapshot's last tag cannot be removed; delete the snapshot instead"
                )
            return updated_template

        await self._update_tags(body.name, remove_tags)
        return make_json_response(204)

    async def _update_tags(
        self, reference: str, transform: Callable[[Template], Template]
    ) -> Template:
        if TemplateReference.parse(reference).name == BASE_TEMPLATE_ID:
            raise InvalidArgumentError("the base template's tags cannot be changed")
        return await self.catalog.update_template(reference, transform)
