"""The routes for operators: metrics, node status, consoles, the task tree and the dashboard."""

import base64
import hashlib
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import prometheus_client
import trio
from attrs import frozen
from prometheus_client.core import GaugeMetricFamily, Metric
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv import telemetry
from agentenv.api.control import fork_trees, response_models
from agentenv.api.control.peer_queries import PeerQueries
from agentenv.api.http import quart_adapter
from agentenv.api.http.quart_adapter import request
from agentenv.api.http.responses import make_json_response
from agentenv.concurrency import run_in_thread
from agentenv.errors import DisconnectedError
from agentenv.linux import available_memory, process_memory
from agentenv.sandbox.admission import AdmissionController
from agentenv.sandbox.manager import SandboxManager
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.sandbox.vm.pool_manager import VmPools
from agentenv.storage.formats.manifest import MIB, HardwareProfile
from agentenv.storage.layers.store import LayerStore

DASHBOARD_PATH = "/ui"
_STAT_BLOCK_BYTES = 512

prometheus_client.ProcessCollector(registry=telemetry.METRICS_REGISTRY)
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class _MetricsCollector(NamedTuple):
    """Combines the registered metrics with the gauges that are computed for one scrape."""

    gauge_families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*telemetry.METRICS_REGISTRY.collect(), *self.gauge_families]


def _make_gauge(
    name: str, description: str, label_name: str, values_by_label: dict[str, int]
) -> Metric:
    family = GaugeMetricFamily(f"agentenv_{name}", description, labels=[label_name])
    for label_value, value in values_by_label.items():
        family.add_metric([label_value], value)
    return family


def _iterate_vmm_pids(sandboxes: Iterable[Sandbox]) -> Iterator[int]:
    for sandbox in sandboxes:
        with suppress(DisconnectedError):
            yield sandbox.vm.instance.ram.pid


def _get_private_memory_bytes(sandbox: Sandbox) -> int:
    with suppress(OSError):
        return sum(map(process_memory.get_private_bytes, _iterate_vmm_pids([sandbox])))
    return 0


def _sum_shared_memory_bytes(pids: list[int]) -> int:
    total_bytes = 0
    for pid in pids:
        with suppress(OSError):
            total_bytes += process_memory.get_file_pss_bytes(pid)
    return total_bytes


def _get_disk_usage_bytes(directory: os.PathLike[str]) -> int:
    total_bytes = 0
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                total_bytes += entry.stat().st_blocks * _STAT_BLOCK_BYTES
    return total_bytes


def _serialize_with_usage(sandbox: Sandbox) -> response_models.JsonObject:
    samples = sandbox.usage_sampler.samples if sandbox.status is SandboxStatus.RUNNING else []
    return fork_trees.serialize_with_ancestors(sandbox) | {
        "cpuUsedPct": samples[-1].cpu_percent if samples else None,
        "memUsed": samples[-1].memory_used_bytes if samples else None,
        "privateMemory": _get_private_memory_bytes(sandbox),
    }


@frozen
class MonitoringRoutes:
    """Handles the read-only requests for the state of the node and its fleet."""

    sandbox_manager: SandboxManager
    admission: AdmissionController
    pools: VmPools
    hardware: HardwareProfile
    store: LayerStore
    chunk_cache_directory: os.PathLike[str]
    peer_queries: PeerQueries

    def register_routes(self, app: quart_adapter.StreamingApp) -> None:
        """Add the monitoring routes to `app`."""
        app.add_route("GET /metrics", self._get_metrics)
        app.add_route("GET /nodes", self._list_nodes)
        app.add_route("GET /overview", self._get_overview)
        app.add_route("GET /sandboxes/<sandbox_id>/console", self._get_console_output)
        app.add_route("GET /tasks", _get_task_tree)
        app.add_route(f"GET {DASHBOARD_PATH}", _get_dashboard_page)

    def _count_sandboxes_by_status(self) -> dict[str, int]:
        statuses = [sandbox.status for sandbox in self.sandbox_manager]
        return {
            status.value: statuses.count(status)
            for status in (SandboxStatus.RUNNING, SandboxStatus.PAUSED)
        }

    def _get_available_bytes(self) -> dict[str, int]:
        return {
            "memory": available_memory.get_available_bytes(),
            "disk": shutil.disk_usage(self.store.directory).free,
        }

    async def _get_metrics(self) -> Response:
        vmm_pids = list(_iterate_vmm_pids(self.sandbox_manager))
        memory_bytes = {
            "private": sum(map(_get_private_memory_bytes, self.sandbox_manager)),
            "shared": await run_in_thread(_sum_shared_memory_bytes, vmm_pids),
        }
        stored_bytes = {
            "layers": await run_in_thread(_get_disk_usage_bytes, self.store.directory),
            "lazy_cache": await run_in_thread(_get_disk_usage_bytes, self.chunk_cache_directory),
        }
        gauges = [
            _make_gauge(
                "sandboxes", "Sandboxes on this node.", "state", self._count_sandboxes_by_status()
            ),
            _make_gauge(
                "pooled", "Idle VMs and VMMs in pools.", "pool", self.pools.count_all_items()
            ),
            _make_gauge("memory_bytes", "Host memory used by sandbox VMMs.", "kind", memory_bytes),
            _make_gauge(
                "stored_bytes", "Disk space used in the state directory.", "kind", stored_bytes
            ),
            _make_gauge(
                "available_bytes",
                "Free host memory and disk space, as used by admission control.",
                "resource",
                self._get_available_bytes(),
            ),
        ]
        exposition = prometheus_client.generate_latest(_MetricsCollector(gauges))
        return TrioResponse(exposition, content_type="text/plain; version=0.0.4; charset=utf-8")

    async def _list_nodes(self) -> Response:
        sandbox_counts = self._count_sandboxes_by_status()
        available_bytes = self._get_available_bytes()
        running_vm_sizes = [
            sandbox.record.snapshot.vm_size
            for sandbox in self.sandbox_manager
            if sandbox.status is SandboxStatus.RUNNING
        ]
        local_node_view: response_models.JsonObject = {
            "id": socket.gethostname(),
            "name": socket.gethostname(),
            "version": version("agentenv"),
            "status": "full" if self.admission.find_rejection_reason() else "ready",
            "vmm": f"{self.hardware.vmm} {self.hardware.version}",
            "sandboxCount": sandbox_counts["running"],
            "sandboxPausedCount": sandbox_counts["paused"],
            "sandboxStartingCount": self.admission.starting_count,
            "metrics": {
                "cpuCount": len(os.sched_getaffinity(0)),
                "allocatedCPU": sum(size.cpus for size in running_vm_sizes),
                "allocatedMemoryBytes": sum(size.memory_mb for size in running_vm_sizes) * MIB,
                "memoryAvailableBytes": available_bytes["memory"],
                "diskAvailableBytes": available_bytes["disk"],
            },
        }
        return make_json_response(200, await self.peer_queries.list_nodes(local_node_view))

    async def _get_overview(self) -> Response:
        """Return the dashboard's data: the fleet's sandboxes and totals, and local latencies."""
        totals = self._count_sandboxes_by_status()
        for resource, available_bytes in self._get_available_bytes().items():
            totals[f"{resource}Available"] = available_bytes
        latencies = {name: list(samples) for name, samples in telemetry.recent_latencies.items()}
        sandbox_views = [_serialize_with_usage(sandbox) for sandbox in self.sandbox_manager]
        for peer_response in await self.peer_queries.broadcast_request():
            peer_overview = peer_response.parse_json()
            sandbox_views += peer_overview["sandboxes"]
            totals = {name: total + peer_overview["node"][name] for name, total in totals.items()}
        if not request.is_from_peer:
            sandbox_views = fork_trees.normalize_tree_views(sandbox_views)
        return make_json_response(
            200, {"sandboxes": sandbox_views, "node": totals, "latencies": latencies}
        )

    async def _get_console_output(self, sandbox_id: str) -> Response:
        sandbox = self.sandbox_manager.require_sandbox(sandbox_id)
        return _make_text_response(sandbox.vm.instance.console.text)


def _make_text_response(text: str) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"}
    return TrioResponse(f"{text}\n", headers=headers, content_type="text/plain; charset=utf-8")


async def _get_task_tree() -> Response:
    root_task = trio.lowlevel.current_root_task()
    assert root_task
    return _make_text_response("\n".join(telemetry.format_task_tree(root_task)))


async def _get_dashboard_page() -> Response:
    """Serve the dashboard, which is public because it contains no data and prompts for the key.

    The `sandbox` directive gives the page an opaque origin, because signed URLs serve guests' files
    from the node's origin.
    """
    html = (files("agentenv.api.control") / "page.html").read_text()
    directives = ["sandbox allow-scripts allow-forms", "default-src 'none'", "connect-src 'self'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        directives.append(f"{tag}-src 'sha256-{digest}'")
    directives.append("frame-ancestors 'none'")
    headers = {"Content-Security-Policy": "; ".join(directives)}
    return TrioResponse(html, headers=headers, content_type="text/html; charset=utf-8")
