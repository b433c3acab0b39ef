"""The node's composition root: it constructs the components, and owns their root nursery."""

import faulthandler
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from attrs import frozen

from agentenv import telemetry
from agentenv.api.app import create_dispatcher
from agentenv.api.envd import stream_flush
from agentenv.api.server import acceptor
from agentenv.api.server.listener import Listener, open_listener
from agentenv.backends import Backends, open_backends
from agentenv.concurrency import open_background_group
from agentenv.config import Config
from agentenv.errors import HostError
from agentenv.fleet.clients import FleetClients, open_fleet_clients
from agentenv.fleet.ownership import FleetOwnership
from agentenv.fleet.registration import get_advertised_url
from agentenv.fleet.retry_queue import RetryQueue
from agentenv.fleet.service import FleetService
from agentenv.images.host_commands import ProgressCallback
from agentenv.images.registry_clients import RegistryClients
from agentenv.images.resolver import ImageResolver
from agentenv.linux import descriptors, malloc
from agentenv.linux.systemd import SystemdManager
from agentenv.network.policy import HostEgressFilter
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.hooks import LifecycleHooks
from agentenv.sandbox.idempotency import IdempotencyStore
from agentenv.sandbox.index import SandboxIndex
from agentenv.sandbox.launcher import Launcher
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.ownership import SandboxOwnership, StandaloneOwnership
from agentenv.sandbox.record import get_sandbox_table
from agentenv.sandbox.recovery import recover_sandboxes
from agentenv.sandbox.sandbox import Sandbox, SandboxServices
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.sandbox.vm.factory import VmFactory
from agentenv.sandbox.vm.pool import ForegroundActivity
from agentenv.sandbox.vm.pool_manager import VmPools
from agentenv.state_directory import StateDirectory
from agentenv.storage.database.build_cache import BuildCache
from agentenv.storage.database.records import RecordDatabase, open_record_database
from agentenv.storage.formats.manifest import MIB
from agentenv.storage.layers.chunk_cache import ChunkCache
from agentenv.storage.layers.compaction import LayerCompactor
from agentenv.storage.layers.store import LayerStore, open_layer_store
from agentenv.storage.memory import buffered_writer
from agentenv.templates.bootstrap import BaseTemplateBuilder, ProgressFactory
from agentenv.templates.build_queue import BuildQueue
from agentenv.templates.build_vms import BuildVmFactory
from agentenv.templates.builder import TemplateBuilder
from agentenv.templates.catalog import TemplateCatalog
from agentenv.templates.models import BASE_TEMPLATE_ID
from agentenv.templates.repository import LocalTemplateRepository

log = logging.getLogger(__name__)

_DRAIN_TIMEOUT_SECONDS = 1
IDLE_TRIM_DELAY_SECONDS = 12
"""The idle time before the heap is trimmed. Trio's idle worker threads have exited by then."""
_GC_THRESHOLD_ALLOCATIONS = 20_000
"""The garbage collector's threshold. With the default, it runs several times in each launch."""


@frozen
class NodeCore:
    """The storage and VM components of a node, without its sandboxes and its API."""

    store: LayerStore
    database: RecordDatabase
    admission: AdmissionController
    foreground_activity: ForegroundActivity
    pools: VmPools
    launcher: Launcher
    image_resolver: ImageResolver
    build_vm_factory: BuildVmFactory
    nursery: trio.Nursery
    fleet_clients: FleetClients | None


@asynccontextmanager
async def open_core(
    state_directory: StateDirectory,
    config: Config,
    backends: Backends,
    progress: ProgressFactory,
    *,
    refresh: bool = False,
    advertised_url: str | None = None,
) -> AsyncIterator[NodeCore]:
    """Open the node's storage, recover sandboxes after a crash, and build missing artifacts.

    `refresh` rebuilds the base template's artifacts. `advertised_url` is the URL at which the
    fleet's other nodes connect to this one.
    """
    chunk_cache = ChunkCache(state_directory.chunks_directory, config.images.lazy_cache_mb * MIB)
    registry_clients = RegistryClients(config.images, chunk_cache)
    descriptors.raise_soft_limit()
    async with (
        open_layer_store(
            state_directory.layers_directory,
            config.sandbox.reserved_disk_mb * MIB,
            registry_clients.open_remote_blob,
        ) as store,
        open_record_database(state_directory.database_path, store) as database,
        open_fleet_clients(
            config, state_directory.path, advertised_url, store, database, chunk_cache
        ) as fleet_clients,
        open_background_group() as nursery,
    ):
        cache = BuildCache(database, store, config.builds.cache_mb * MIB)
        image_resolver = ImageResolver(config.images, store, cache, registry_clients)
        recovered_records = await recover_sandboxes(database, store)
        pools = VmPools(config.pool, store, nursery)
        hooks = LifecycleHooks(config.hooks)
        admission = AdmissionController(config.sandbox, store.directory, pools.close_unpinned_pools)
        foreground_activity = ForegroundActivity(admission.find_resource_shortage)
        vm_factory = VmFactory(
            backends.vmm,
            backends.front_end,
            HostEgressFilter(config.network.allow),
            store,
            pools.vmm_pools,
            foreground_activity,
            nursery,
        )
        launcher = Launcher(vm_factory, pools.ready_pools, foreground_activity, hooks, store)
        for record in recovered_records:
            nursery.start_soon(hooks.notify_stopped, record, str(record.journal_name), None)
        nursery.start_soon(telemetry.monitor_loop_lag)
        base_template_builder = BaseTemplateBuilder(
            config.base,
            state_directory.scratch_directory,
            store,
            database,
            launcher,
            progress,
            refresh=refresh,
        )
        build_vm_factory = await base_template_builder.ensure_artifacts(cache)
        yield NodeCore(
            store=store,
            database=database,
            admission=admission,
            foreground_activity=foreground_activity,
            pools=pools,
            launcher=launcher,
            image_resolver=image_resolver,
            build_vm_factory=build_vm_factory,
            nursery=nursery,
            fleet_clients=fleet_clients,
        )


def create_sandbox_manager(
    core: NodeCore, index: SandboxIndex, ownership: SandboxOwnership[Sandbox]
) -> SandboxManager:
    """Return a manager for the sandboxes that are stored in the database of `core`."""
    services = SandboxServices(
        launcher=core.launcher,
        admission=core.admission,
        foreground_activity=core.foreground_activity,
        store=core.store,
        compactor=LayerCompactor(core.store),
        sandbox_table=get_sandbox_table(core.database),
        attach_prebooted_memory=core.build_vm_factory.attach_prebooted_memory,
        ownership=ownership,
    )
    return SandboxManager(services, index, core.nursery)


def _create_sandbox_manager_and_fleet(
    config: Config, core: NodeCore
) -> tuple[SandboxManager, FleetService | None]:
    """Return the sandbox manager, and the fleet service if the node belongs to a fleet."""
    index = SandboxIndex(IdempotencyStore(core.database))
    fleet_clients = core.fleet_clients
    if not fleet_clients:
        return create_sandbox_manager(core, index, StandaloneOwnership()), None
    retry_queue = RetryQueue(core.nursery)
    ownership = FleetOwnership(
        fleet_clients.identity.node_id,
        fleet_clients.etcd,
        fleet_clients.replicator,
        index,
        core.store,
        retry_queue,
    )
    sandbox_manager = create_sandbox_manager(core, index, ownership)
    fleet = FleetService(
        fleet_clients,
        config,
        ownership,
        sandbox_manager,
        core.admission,
        core.launcher.hardware,
        core.store,
        core.database,
        retry_queue,
    )
    return sandbox_manager, fleet


class _StopSignalHandler:
    """Handles SIGTERM and SIGINT by cancelling `startup_scope`, until graceful stop is enabled."""

    def __init__(self, startup_scope: trio.CancelScope) -> None:
        self._on_signal: Callable[[], None] = startup_scope.cancel
        # The receiver is shielded, so that a second signal cannot interrupt the teardown.
        self._receiver_scope = trio.CancelScope(shield=True)

    def enable_graceful_stop(self) -> trio.Event:
        """Return an event that later signals set, instead of cancelling the startup scope."""
        stop_requested = trio.Event()
        self._on_signal = stop_requested.set
        return stop_requested

    async def receive_signals(self, task_status: trio.TaskStatus[None]) -> None:
        """Handle SIGTERM and SIGINT until `close` is called."""
        with (
            self._receiver_scope,
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        ):
            task_status.started()
            async for _ in signals:
                self._on_signal()

    def close(self) -> None:
        """Make `receive_signals` return."""
        self._receiver_scope.cancel()


@asynccontextmanager
async def _handle_stop_signals() -> AsyncIterator[_StopSignalHandler]:
    """Cancel the block and raise `HostError` on a signal, unless graceful stop is enabled."""
    async with open_background_group() as nursery:
        startup_scope = trio.CancelScope()
        signal_handler = _StopSignalHandler(startup_scope)
        await nursery.start(signal_handler.receive_signals)
        try:
            with startup_scope:
                yield signal_handler
        finally:
            signal_handler.close()
    if startup_scope.cancelled_caught:
        raise HostError("interrupted; the completed setup steps are kept")


def set_up_node(
    state_directory: StateDirectory, config: Config, progress: ProgressFactory, *, refresh: bool
) -> None:
    """Build the missing artifacts in `state_directory`, or all of them if `refresh` is true."""

    async def build_artifacts(backends: Backends) -> None:
        async with (
            _handle_stop_signals(),
            open_core(state_directory, config, backends, progress, refresh=refresh),
        ):
            pass

    with (
        state_directory.acquire_lock(),
        open_backends(state_directory, config, progress, refresh=refresh) as backends,
    ):
        trio.run(build_artifacts, backends)


def _forward_progress_to_systemd(
    progress: ProgressFactory, systemd: SystemdManager
) -> ProgressFactory:
    """Wrap `progress` so that each step and progress line also updates the service's status."""

    @contextmanager
    def track_step(title: str) -> Iterator[ProgressCallback]:
        systemd.notify_starting(title)
        with progress(title) as report_progress:

            def report_line(line: str) -> None:
                systemd.notify_starting(f"{title}: {line}")
                report_progress(line)

            yield report_line

    return track_step


def run_node(state_directory: StateDirectory, config: Config, progress: ProgressFactory) -> None:
    """Serve the API until SIGTERM or SIGINT arrives, and then save the running sandboxes."""
    systemd = SystemdManager.from_environment()
    progress = _forward_progress_to_systemd(progress, systemd)
    malloc.use_single_arena()
    faulthandler.enable()  # The watchdog's SIGABRT then logs each thread's stack.

    async def start_and_serve_node(listener: Listener, backends: Backends) -> None:
        host, port = listener.socket.getsockname()[:2]
        url = get_advertised_url(config.fleet, host, port)
        async with (
            _handle_stop_signals() as signal_handler,
            open_core(state_directory, config, backends, progress, advertised_url=url) as core,
        ):
            stop_requested = signal_handler.enable_graceful_stop()
            await _serve_until_stopped(
                state_directory, config, core, listener, stop_requested, systemd
            )

    with (
        state_directory.acquire_lock(),
        open_listener(state_directory, config.api, systemd.listening_socket) as listener,
        open_backends(
            state_directory, config, progress, is_systemd_service=bool(systemd.notify_address)
        ) as backends,
    ):
        log.info("%s", backends.description)
        trio.run(start_and_serve_node, listener, backends)


async def _trim_memory_when_idle(foreground_activity: ForegroundActivity) -> None:
    while True:
        await foreground_activity.wait_for_next_idle(IDLE_TRIM_DELAY_SECONDS)
        buffered_writer.clear_buffer_pool()
        malloc.trim_heap()


async def _serve_until_stopped(
    state_directory: StateDirectory,
    config: Config,
    core: NodeCore,
    listener: Listener,
    stop_requested: trio.Event,
    systemd: SystemdManager,
) -> None:
    sandbox_manager, fleet = _create_sandbox_manager_and_fleet(config, core)
    template_repository = (
        fleet.template_repository if fleet else LocalTemplateRepository(core.database)
    )
    catalog = TemplateCatalog(template_repository, core.store, sandbox_manager)
    base_snapshot = await catalog.resolve_snapshot(BASE_TEMPLATE_ID)
    core.launcher.pin_pools(base_snapshot)
    builder = TemplateBuilder(
        core.build_vm_factory,
        core.image_resolver,
        catalog,
        core.build_vm_factory.cache,
        config.builds.free_disk_mb,
    )
    build_queue = BuildQueue(builder, catalog, config.builds.parallel, core.nursery)
    dispatcher = create_dispatcher(
        state_directory,
        config,
        listener,
        sandbox_manager,
        core.admission,
        core.pools,
        builder,
        build_queue,
        fleet,
        core.nursery,
    )
    http_server = acceptor.HttpServer(listener.socket, dispatcher)

    def format_status(activity: str = f"Serving at {listener.url}") -> str:
        running_count = sum(sandbox.status is SandboxStatus.RUNNING for sandbox in sandbox_manager)
        return f"{activity}; {running_count} running"

    async with open_background_group() as server_nursery:
        if fleet:
            empty_disk_layer = core.build_vm_factory.boot_artifacts.empty_disk_layer
            required_layers = {*base_snapshot.layers, empty_disk_layer}
            await server_nursery.start(fleet.run, build_queue, required_layers)
        with state_directory.publish_url(
            listener.url,
            listener.ca_certificate_pem,
            is_socket_activated=bool(systemd.listening_socket),
        ):
            await server_nursery.start(http_server.run)
            server_nursery.start_soon(_trim_memory_when_idle, core.foreground_activity)
            gc.freeze()
            gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
            log.info("serving at %s; `agentenv env` prints the client settings", listener.url)
            systemd.notify_ready(format_status())
            async with open_background_group() as heartbeat_nursery:
                heartbeat_nursery.start_soon(systemd.send_watchdog_heartbeats, format_status)
                await stop_requested.wait()

        log.info("stopping; running sandboxes are being saved")
        async with open_background_group() as heartbeat_nursery:
            heartbeat_nursery.start_soon(
                systemd.extend_stop_timeout, lambda: format_status("Saving sandboxes")
            )
            if fleet:
                await fleet.leave_fleet()
            await http_server.drain(_DRAIN_TIMEOUT_SECONDS)
            await sandbox_manager.suspend_all()
            await stream_flush.flush_streams()
        # The second drain lets each open stream send the error that explains why it ends.
        await http_server.drain(_DRAIN_TIMEOUT_SECONDS)
        await http_server.abort_requests()
