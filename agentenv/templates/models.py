"""The stored records of templates and builds, and the syntax of template references."""

import re
import uuid
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, NamedTuple, Self

from attrs import Factory, evolve, frozen

from agentenv.errors import InvalidArgumentError, NotFoundError
from agentenv.storage.database.records import RecordDatabase, RecordTable
from agentenv.storage.formats.manifest import Snapshot, VmSize
from agentenv.validation import json_key

BASE_TEMPLATE_ID = "base"
DEFAULT_TAG = "default"
MAX_UNTAGGED_BUILDS = 20
"""The number of untagged builds that a template retains, as clients may still use their IDs."""

_NAME_PATTERN = re.compile(r"[a-z0-9_-]{1,128}")
_TAG_PATTERN = re.compile(r"[a-z0-9_.-]{1,128}")
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def validate_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """Return `tags` in lowercase and without duplicates, or raise `InvalidArgumentError`."""
    distinct_tags = tuple(dict.fromkeys(map(str.lower, tags)))
    for tag in distinct_tags:
        if not _TAG_PATTERN.fullmatch(tag) or _UUID_PATTERN.fullmatch(tag):
            raise InvalidArgumentError(
                f"tag {tag!r:.200} must have 1 to 128 letters, digits, '-', '_' or '.', and must "
                "not be a UUID"
            )
    return distinct_tags


class TemplateReference(NamedTuple):
    """A client's reference to a template, and optionally to one of its builds."""

    name: str
    """The template's name or ID."""
    tag: str | None
    """A build's tag or ID."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `[TEAM/]NAME[:TAG]`, ignoring case. A node has one team, so `TEAM` is ignored."""
        qualified_name, colon, tag = text.lower().replace("%2f", "/").partition(":")
        return cls(qualified_name.split("/", 1)[-1], tag if colon else None)

    def get_new_build_tags(self, extra_tags: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the tags for a new build: `tag` and `extra_tags`, or else `DEFAULT_TAG`.

        Raises `InvalidArgumentError` if `name` or a tag is not valid for a new build.
        """
        if not _NAME_PATTERN.fullmatch(self.name):
            raise InvalidArgumentError(
                f"name {self.name!r:.200} must have 1 to 128 letters, digits, '-' or '_'"
            )
        if self.name == BASE_TEMPLATE_ID:
            raise InvalidArgumentError(f"the name '{BASE_TEMPLATE_ID}' is reserved")
        tags = extra_tags if self.tag is None else [self.tag, *extra_tags]
        return validate_tags(tags) or (DEFAULT_TAG,)


class BuildStatus(StrEnum):
    """The status of a build. `BUILDING` occurs only as `TemplateBuild.effective_status`."""

    WAITING = "waiting"
    BUILDING = "building"
    READY = "ready"
    ERROR = "error"


@frozen
class BuildFailure:
    """The error message of a failed build, and the step at which it failed."""

    message: Annotated[str, json_key("message")]
    step: Annotated[str, json_key("step")]


@frozen
class TemplateBuild:
    """One version of a template, which comes from a build or from a snapshot of a sandbox."""

    snapshot: Annotated[Snapshot | None, json_key("snapshot")]
    """The result of the build, or None unless the build is ready."""
    size: Annotated[VmSize, json_key("size")]
    tags: Annotated[tuple[str, ...], json_key("tags")] = (DEFAULT_TAG,)
    """The build's tags, which resolve to it only once it is ready."""
    sandbox_id: Annotated[str | None, json_key("sandbox_id")] = None
    """The captured sandbox, if the build is a snapshot of one."""
    status: Annotated[BuildStatus, json_key("status")] = BuildStatus.READY
    failure: Annotated[BuildFailure | None, json_key("failure")] = None
    id: Annotated[str, json_key("id")] = Factory(lambda: str(uuid.uuid4()))
    created_at: Annotated[datetime, json_key("created_at")] = Factory(lambda: datetime.now(UTC))
    finished_at: Annotated[datetime | None, json_key("finished_at")] = None
    is_started: Annotated[bool, json_key("is_started")] = False
    node_id: Annotated[str | None, json_key("node")] = None
    """In a fleet, the node that created the build."""
    publication_id: Annotated[str | None, json_key("manifest")] = None
    """In a fleet, the build's publication, once it has been uploaded to the shared store."""

    @property
    def effective_status(self) -> BuildStatus:
        """The status that the API reports, in which a started, unfinished build is `BUILDING`."""
        if self.is_started and self.status is BuildStatus.WAITING:
            return BuildStatus.BUILDING
        return self.status

    @property
    def active_tags(self) -> tuple[str, ...]:
        """The tags that resolve to this build. There are none until it is ready."""
        return self.tags if self.snapshot else ()


@frozen
class Template:
    """A set of builds under one ID and an optional name."""

    id: Annotated[str, json_key("id")]
    name: Annotated[str | None, json_key("name")]
    builds: Annotated[tuple[TemplateBuild, ...], json_key("builds")] = ()
    """The builds, oldest first. No two ready builds share a tag."""
    is_public: Annotated[bool, json_key("is_public")] = False
    created_at: Annotated[datetime, json_key("created_at")] = Factory(lambda: datetime.now(UTC))

    @property
    def layers(self) -> set[str]:
        """The layers of all ready builds."""
        return {name for build in self.builds if build.snapshot for name in build.snapshot.layers}

    def find_tagged_build(self, tag: str | None) -> TemplateBuild | None:
        """Return the ready build whose tag or ID is `tag`, if any. None means `DEFAULT_TAG`."""
        requested_tag = DEFAULT_TAG if tag is None else tag
        for build in self.builds:
            if build.snapshot and (requested_tag in build.tags or requested_tag == build.id):
                return build
        return None

    def require_build(self, tag: str | None) -> TemplateBuild:
        """Return the result of `find_tagged_build`, or raise `NotFoundError` if there is none."""
        if build := self.find_tagged_build(tag):
            return build
        name = self.name or self.id
        # Evaluation harnesses match the text of this message, so it must not change.
        raise NotFoundError(f"tag '{tag or DEFAULT_TAG}' does not exist for template '{name}'")

    def with_interrupted_builds_failed(
        self, ran_on_stopped_node: Callable[[TemplateBuild], bool]
    ) -> Self:
        """Return a copy in which the unfinished builds of a stopped node have failed.

        `ran_on_stopped_node` is the predicate that selects the builds of that node.
        """
        failure = BuildFailure("the node stopped during the build", "base")
        builds = (
            evolve(build, status=BuildStatus.ERROR, failure=failure)
            if build.status is BuildStatus.WAITING and ran_on_stopped_node(build)
            else build
            for build in self.builds
        )
        return evolve(self, builds=tuple(builds))

    def with_build(self, new_build: TemplateBuild) -> Self:
        """Return a copy with `new_build`, which replaces any build that has the same ID.

        If `new_build` is ready, its tags are removed from the other ready builds.
        """
        other_builds = [
            build for build in self._strip_tags(new_build.active_tags) if build.id != new_build.id
        ]
        return self._with_pruned_builds(
            sorted([*other_builds, new_build], key=lambda build: build.created_at)
        )

    def without_tags(self, tags: tuple[str, ...]) -> Self:
        """Return a copy in which no ready build has any of `tags`."""
        return self._with_pruned_builds(self._strip_tags(tags))

    def _strip_tags(self, tags: tuple[str, ...]) -> list[TemplateBuild]:
        return [
            evolve(build, tags=tuple(tag for tag in build.tags if tag not in tags))
            if build.snapshot
            else build
            for build in self.builds
        ]

    def _with_pruned_builds(self, builds: list[TemplateBuild]) -> Self:
        """Return a copy with `builds`, of which at most `MAX_UNTAGGED_BUILDS` remain untagged."""
        # An untagged snapshot of a sandbox is unreachable: its client never received the build ID.
        builds = [build for build in builds if build.tags or not build.sandbox_id]
        untagged_ids = [
            build.id
            for build in builds
            if build.status is not BuildStatus.WAITING and not build.active_tags
        ]
        pruned_ids = set(untagged_ids[:-MAX_UNTAGGED_BUILDS])
        return evolve(self, builds=tuple(build for build in builds if build.id not in pruned_ids))


def get_template_table(database: RecordDatabase) -> RecordTable[Template]:
    """Return the table of `Template` records in `database`."""
    return RecordTable(database, "template", Template)
