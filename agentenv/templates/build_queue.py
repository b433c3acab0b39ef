"""Queues and runs template builds, keeps their logs, and stores their results in the catalog."""

import logging
import math
import time
from datetime import UTC, datetime
from typing import NamedTuple

import trio
from attrs import evolve
from cachetools import FIFOCache
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from agentenv.concurrency import log_and_suppress, restart_on_failure
from agentenv.errors import (
    AgentEnvError,
    CapacityError,
    InvalidArgumentError,
    ServiceUnavailableError,
)
from agentenv.storage.layers.references import LayerReferences
from agentenv.templates.build_spec import BuildSpec, ResourceSpec
from agentenv.templates.builder import BuildReporter, TemplateBuilder
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import BuildFailure, BuildStatus, Template, TemplateBuild

log = logging.getLogger(__name__)

MAX_UNFINISHED_JOBS = 1000
_MAX_FINISHED_JOBS = 100
_MAX_LOG_BYTES = 4 << 20
_LOG_ENTRY_OVERHEAD_BYTES = 100
_MAX_FAILURE_MESSAGE_LENGTH = 10_000
_START_TIMEOUT_SECONDS = 3600
_CATALOG_RETRY_DELAY_SECONDS = 1
_TRIM_INTERVAL_SECONDS = 60
_TRIM_DELAY_SECONDS = 1
"""The time for exiting VMs to release their layer references before the build cache is trimmed."""


class BuildLogEntry(NamedTuple):
    """One message in a build's log. `timestamp` is a Unix time in seconds."""

    timestamp: float
    level: str
    message: str
    step: str


class BuildJob:
    """The in-memory state of one build. A client creates it, and starts it in a later request."""

    def __init__(
        self,
        template_id: str,
        build: TemplateBuild,
        resource_spec: ResourceSpec,
        tags: tuple[str, ...],
    ) -> None:
        self.template_id = template_id
        self.build = build
        self.resource_spec = resource_spec
        self.tags = tags
        self.build_spec: BuildSpec | None = None
        """The build's instructions, or None until the job is started."""
        self.log_entries: list[BuildLogEntry] = []
        self.reporter = BuildReporter(self._append_log)
        self.started = trio.Event()
        self.finished = trio.Event()
        self.cancel_scope = trio.CancelScope(relative_deadline=_START_TIMEOUT_SECONDS)
        self.cancellation_reason = f"the build was not started within {_START_TIMEOUT_SECONDS} s"
        self._remaining_log_bytes = _MAX_LOG_BYTES

    def _append_log(self, message: str) -> None:
        if self._remaining_log_bytes <= 0:
            return
        self._remaining_log_bytes -= len(message) + _LOG_ENTRY_OVERHEAD_BYTES
        if self._remaining_log_bytes <= 0:
            message = f"The log reached its limit of {_MAX_LOG_BYTES} bytes and is truncated"
        self.log_entries.append(
            BuildLogEntry(time.time(), "info", message, self.reporter.current_step)
        )

    def start(self, build_spec: BuildSpec) -> None:
        """Allow the job to run, with the instructions in `build_spec`."""
        self.build_spec = build_spec
        self.build = evolve(self.build, is_started=True)
        self.started.set()

    def cancel(self, reason: str) -> None:
        """Cancel the job. The build fails with `reason` as its error message."""
        self.cancellation_reason = reason
        self.cancel_scope.cancel()

    def mark_failed(self, message: str) -> None:
        """Log `message` as an error, and make it the failure of `build` at the current step."""
        step = self.reporter.current_step
        self.log_entries.append(BuildLogEntry(time.time(), "error", message, step))
        self.build = evolve(
            self.build,
            status=BuildStatus.ERROR,
            failure=BuildFailure(message[:_MAX_FAILURE_MESSAGE_LENGTH], step),
            finished_at=datetime.now(UTC),
        )


class BuildQueue:
    """Runs up to `max_parallel_builds` jobs at a time in `nursery`, and trims the build cache."""

    def __init__(
        self,
        builder: TemplateBuilder,
        catalog: TemplateCatalog,
        max_parallel_builds: int,
        nursery: trio.Nursery,
    ) -> None:
        self._builder = builder
        self._catalog = catalog
        self._nursery = nursery
        self._build_semaphore = trio.Semaphore(max_parallel_builds)
        self._unfinished_jobs: dict[str, BuildJob] = {}
        self._finished_jobs = FIFOCache[str, BuildJob](_MAX_FINISHED_JOBS)
        self._trim_requested = trio.Event()
        nursery.start_soon(restart_on_failure, self._run_cache_trim_loop)

    def get_job(self, build_id: str) -> BuildJob | None:
        """Return the job for `build_id` if it is unfinished or recently finished, or else None."""
        return self._unfinished_jobs.get(build_id) or self._finished_jobs.get(build_id)

    async def wait_for_started_jobs(self) -> list[str]:
        """Wait until all started jobs finish, and return the build IDs of the unstarted jobs."""
        while started_jobs := [job for job in self._unfinished_jobs.values() if job.build_spec]:
            await started_jobs[0].finished.wait()
        return list(self._unfinished_jobs)

    async def create_job(
        self, template_name: str, tags: tuple[str, ...], resource_spec: ResourceSpec
    ) -> tuple[Template, BuildJob]:
        """Add a waiting build to the template `template_name`, which is created if necessary.

        The job runs after `start_job`. Raises `CapacityError` if there are `MAX_UNFINISHED_JOBS`
        unfinished jobs.
        """
        if len(self._unfinished_jobs) >= MAX_UNFINISHED_JOBS:
            raise CapacityError(
                "the node has the maximum number of concurrent template builds "
                f"({MAX_UNFINISHED_JOBS})"
            )
        build = TemplateBuild(None, resource_spec.size, tags, status=BuildStatus.WAITING)
        with trio.CancelScope(shield=True):
            template = await self._catalog.add_build(template_name, build)
        job = BuildJob(template.id, build, resource_spec, tags)
        self._unfinished_jobs[build.id] = job
        self._nursery.start_soon(self._run_job, job)
        return template, job

    def start_job(self, template_id: str, build_id: str, build_spec: BuildSpec) -> None:
        """Start the waiting job for `build_id`, or raise `InvalidArgumentError` if there is none.

        A started job of the same template is cancelled if it shares a tag with this job but has a
        different `BuildSpec` or `ResourceSpec`.
        """
        job = self._unfinished_jobs.get(build_id)
        if job is None or job.build_spec or job.template_id != template_id:
            raise InvalidArgumentError(f"build '{build_id}' is not waiting to be started")
        for other_job in self._unfinished_jobs.values():
            if other_job.template_id != template_id or not other_job.build_spec:
                continue
            has_same_inputs = (
                other_job.build_spec == build_spec and other_job.resource_spec == job.resource_spec
            )
            if set(other_job.tags) & set(job.tags) and not has_same_inputs:
                other_job.cancel(
                    f"the build was cancelled by build {build_id}, which has the same tag"
                )
        job.start(build_spec)

    def cancel_template_jobs(self, template_id: str) -> None:
        """Cancel the unfinished jobs of the deleted template `template_id`, and trim the cache."""
        for job in self._unfinished_jobs.values():
            if job.template_id == template_id:
                job.cancel("the build was cancelled because its template was deleted")
        self._trim_requested.set()

    async def _run_job(self, job: BuildJob) -> None:
        with self._builder.cache.store.reference_layers() as references:
            try:
                with job.cancel_scope:
                    await job.started.wait()
                    job.cancel_scope.deadline = math.inf  # The timeout applies only to the start.
                    await self._run_build(job, references)
                if job.build.status is not BuildStatus.READY:
                    raise InvalidArgumentError(job.cancellation_reason)
            except Exception as error:
                await self._fail_job(job, error)
        self._finished_jobs[job.build.id] = self._unfinished_jobs.pop(job.build.id)
        job.finished.set()
        self._trim_requested.set()

    async def _run_build(self, job: BuildJob, references: LayerReferences) -> None:
        assert job.build_spec
        await self._store_build(job, job.build)
        build_info = (
            f"ENV_ID={job.template_id}\nTEMPLATE_ID={job.template_id}\nBUILD_ID={job.build.id}\n"
        )
        async with self._build_semaphore:
            snapshot = await self._builder.build_template(
                job.build_spec, job.resource_spec, build_info, references, job.reporter
            )
        await self._builder.cache.store.sync_layers(snapshot.layers)
        ready_build = evolve(
            job.build, snapshot=snapshot, status=BuildStatus.READY, finished_at=datetime.now(UTC)
        )
        await self._store_build(job, ready_build)

    async def _store_build(self, job: BuildJob, build: TemplateBuild) -> None:
        """Store `build` in the catalog and in `job`, retrying while etcd is unavailable.

        Each attempt is shielded from cancellation, so that `job.build` matches the catalog.
        """
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(ServiceUnavailableError),
            wait=wait_fixed(_CATALOG_RETRY_DELAY_SECONDS),
        )
        async for attempt in retrying:
            with attempt, trio.CancelScope(shield=True):
                await self._catalog.update_template(
                    job.template_id, lambda template: template.with_build(build)
                )
                job.build = build

    async def _fail_job(self, job: BuildJob, error: Exception) -> None:
        if isinstance(error, AgentEnvError | OSError):
            job.mark_failed(str(error))
        else:
            log.error("build %s failed", job.build.id, exc_info=error)
            job.mark_failed("internal error; the node's log has the details")
        with log_and_suppress(f"could not record the failure of build {job.build.id}"):
            await self._store_build(job, job.build)

    async def _run_cache_trim_loop(self) -> None:
        while True:
            with trio.move_on_after(_TRIM_INTERVAL_SECONDS):
                await self._trim_requested.wait()
            await trio.sleep(_TRIM_DELAY_SECONDS)
            self._trim_requested = trio.Event()
            await self._builder.cache.evict_entries()
