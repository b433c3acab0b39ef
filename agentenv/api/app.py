"""Construction of the node's ASGI application from all of its route groups."""

import trio

from agentenv.api.control.builds import BuildRoutes
from agentenv.api.control.creation import CreationRoutes
from agentenv.api.control.fork_trees import ForkTreeRoutes
from agentenv.api.control.image_push import ImagePushRoutes
from agentenv.api.control.monitoring import MonitoringRoutes
from agentenv.api.control.peer_queries import PeerQueries
from agentenv.api.control.request_models import TimeoutPolicy
from agentenv.api.control.request_placer import RequestPlacer
from agentenv.api.control.sandboxes import ControlPlane
from agentenv.api.control.templates import TemplateRoutes
from agentenv.api.envd.app import create_envd_app
from agentenv.api.fleet.forwarding import RequestForwarder
from agentenv.api.fleet.routes import FleetRoutes
from agentenv.api.server.dispatcher import RequestDispatcher
from agentenv.api.server.listener import Listener
from agentenv.api.server.request_classifier import RequestClassifier
from agentenv.config import Config
from agentenv.fleet.service import FleetService
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.vm.pool_manager import VmPools
from agentenv.state_directory import StateDirectory
from agentenv.storage.formats.manifest import MIB
from agentenv.templates.build_queue import BuildQueue
from agentenv.templates.builder import TemplateBuilder


def create_dispatcher(
    state_directory: StateDirectory,
    config: Config,
    listener: Listener,
    sandbox_manager: SandboxManager,
    admission: AdmissionController,
    pools: VmPools,
    builder: TemplateBuilder,
    build_queue: BuildQueue,
    fleet: FleetService | None,
    nursery: trio.Nursery,
) -> RequestDispatcher:
    """Return the dispatcher for the control plane, envd and the port proxy.

    `fleet` is None on a standalone node. Image pushes run in `nursery`.
    """
    catalog = builder.catalog
    api_key = state_directory.ensure_api_key(config.api.key)
    timeout_policy = TimeoutPolicy(config.sandbox.max_timeout_seconds)
    peer_queries = PeerQueries(fleet)
    request_placer = RequestPlacer(fleet) if fleet else None
    control_app = ControlPlane(
        sandbox_manager, catalog, pools, peer_queries, api_key, timeout_policy
    ).create_app()
    for route_group in (
        CreationRoutes(
            sandbox_manager, catalog, builder, admission, request_placer, timeout_policy
        ),
        TemplateRoutes(sandbox_manager, catalog, build_queue, peer_queries),
        BuildRoutes(
            catalog,
            build_queue,
            request_placer,
            builder.cache,
            signing_secret=api_key,
            max_upload_bytes=config.images.max_size_mb * MIB,
        ),
        ForkTreeRoutes(sandbox_manager, catalog, peer_queries),
        MonitoringRoutes(
            sandbox_manager,
            admission,
            pools,
            builder.build_vm_factory.launcher.hardware,
            builder.cache.store,
            state_directory.chunks_directory,
            peer_queries,
        ),
        ImagePushRoutes(builder, nursery),
        FleetRoutes(fleet, sandbox_manager, catalog, build_queue),
    ):
        route_group.register_routes(control_app)
    return RequestDispatcher(
        control_app=control_app,
        envd_app=create_envd_app(sandbox_manager),
        sandbox_manager=sandbox_manager,
        classifier=RequestClassifier(api_key, sandbox_manager),
        domain=config.api.domain,
        certificate=listener.certificate,
        forwarder=RequestForwarder(fleet, api_key) if fleet else None,
    )
