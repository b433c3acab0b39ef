"""The real placement code in a simulated fleet, and the load that such a fleet puts on etcd.

Each create arrives at a random node, which places it using its own stale reports. The fleet starts
empty, a fifth of the sandboxes arrive in one burst, and the mean lifetime is 5 minutes. The
popularity of the 1,000 templates follows Zipf's law, and a node caches the 64 most recently used.
"""

import base64
import heapq
import random
import statistics
from collections import Counter, OrderedDict
from itertools import accumulate, islice

from agentenv import config
from agentenv.fleet.cluster import placement
from agentenv.fleet.cluster.etcd_schema import NodeReport, NodeStatus
from agentenv.storage.database.records import converter
from agentenv.storage.formats.manifest import HardwareProfile, VmSize
from agentenv.templates.models import TemplateBuild

_MEAN_LIFETIME_SECONDS = 300
_TEMPLATE_COUNT = 1000
_MAX_CACHED_TEMPLATES = 64
_HARDWARE_PROFILE = HardwareProfile(
    "firecracker", "1.15", "x86_64", "AMD EPYC 25/1", 2450, ("block", "net", "vsock")
)
_ETCD_ENTRY_OVERHEAD_BYTES = 130
"""The size of the JSON that surrounds each value in an etcd response."""


class _SimulatedNode:
    def __init__(self, node_id: str, capacity: int, rng: random.Random) -> None:
        self.node_id = node_id
        self.capacity = capacity
        self.running_count = 0
        self.selector = placement.NodeSelector(rng)
        self._cached_affinity_keys = OrderedDict[str, None]()

    def build_report(self) -> NodeReport:
        status = NodeStatus.FULL if self.running_count >= self.capacity else NodeStatus.READY
        recent_keys = islice(reversed(self._cached_affinity_keys), placement.MAX_AFFINITY_KEYS)
        return NodeReport(
            "http://10.0.0.100:8000",
            status,
            _HARDWARE_PROFILE,
            self.running_count,
            self.capacity,
            tuple(sorted(recent_keys)),
        )

    def start_sandbox(self, affinity_key: str) -> bool:
        """Add a running sandbox, and return whether its template's layers were cached."""
        was_cached = affinity_key in self._cached_affinity_keys
        self.running_count += 1
        self._cached_affinity_keys[affinity_key] = None
        self._cached_affinity_keys.move_to_end(affinity_key)
        if len(self._cached_affinity_keys) > _MAX_CACHED_TEMPLATES:
            self._cached_affinity_keys.popitem(last=False)
        return was_cached


def simulate_placement(
    node_count: int, sandbox_count: int, duration_seconds: int
) -> dict[str, float]:
    """Simulate a fleet whose capacity is 125% of `sandbox_count`, and return its metrics.

    The peak load and the rejected creates cover the whole run. The other rates and ratios cover
    its last third.
    """
    rng = random.Random(0)
    report_interval_seconds = round(placement.get_report_interval_seconds(node_count))
    node_capacity = sandbox_count * 5 // 4 // node_count
    nodes = [_SimulatedNode(f"{index:05}", node_capacity, rng) for index in range(node_count)]
    node_by_id = {node.node_id: node for node in nodes}
    builds = [
        TemplateBuild(
            None,
            VmSize(1, 512),
            id=str(index),
            node_id=rng.choice(nodes).node_id,
            publication_id="published",
        )
        for index in range(_TEMPLATE_COUNT)
    ]
    cumulative_weights = list(accumulate(1 / rank for rank in range(1, _TEMPLATE_COUNT + 1)))
    etcd_reports = {node.node_id: node.build_report() for node in nodes}
    for node in nodes:
        node.selector.update_reports(dict(etcd_reports))

    expiry_heap: list[tuple[float, str]] = []  # Each sandbox's end time and node ID.
    event_counts = Counter[str]()
    peak_load = 0.0
    imbalance_ratios: list[float] = []
    warm_up_seconds = duration_seconds * 2 // 3

    def exchange_reports(node: _SimulatedNode) -> None:
        report = node.build_report()
        event_counts["report_writes"] += etcd_reports[node.node_id] != report
        etcd_reports[node.node_id] = report
        node.selector.update_reports(dict(etcd_reports))
        node.selector.reset_placement_counts()
        event_counts["range_reads"] += 1

    def place_sandbox(build: TemplateBuild, now: int) -> None:
        event_counts["creates"] += 1
        selector = rng.choice(nodes).selector
        ranked_node_ids = selector.rank_nodes_for_build_or_image(build, 1)
        for node_id in islice(ranked_node_ids, placement.MAX_PLACEMENT_ATTEMPTS):
            selector.record_placement(node_id, 1)
            event_counts["attempts"] += 1
            node = node_by_id[node_id]
            if node.running_count < node.capacity:
                affinity_key = placement.compute_affinity_key(build.id)
                event_counts["cache_hits"] += node.start_sandbox(affinity_key)
                end_time = now + rng.expovariate(1 / _MEAN_LIFETIME_SECONDS)
                heapq.heappush(expiry_heap, (end_time, node_id))
                return
        event_counts["rejections"] += 1

    for now in range(duration_seconds):
        if now == warm_up_seconds:
            event_counts = Counter(rejections=event_counts["rejections"])
            imbalance_ratios.clear()
        while expiry_heap and expiry_heap[0][0] <= now:
            _, node_id = heapq.heappop(expiry_heap)
            node_by_id[node_id].running_count -= 1
        for index, node in enumerate(nodes):
            if (now + index) % report_interval_seconds == 0:
                exchange_reports(node)
        arrival_count = sandbox_count // _MEAN_LIFETIME_SECONDS
        if now == 0:
            arrival_count += sandbox_count // 5
        for build in rng.choices(builds, cum_weights=cumulative_weights, k=arrival_count):
            place_sandbox(build, now)
        loads = [node.running_count / node.capacity for node in nodes]
        peak_load = max(peak_load, *loads)
        imbalance_ratios.append(max(loads) / statistics.fmean(loads))

    measured_seconds = duration_seconds - warm_up_seconds
    create_count = event_counts["creates"]
    range_read_rate = event_counts["range_reads"] / measured_seconds
    range_read_bytes = sum(
        len(base64.b64encode(converter.dumps(report).encode())) + _ETCD_ENTRY_OVERHEAD_BYTES
        for report in etcd_reports.values()
    )
    return {
        "placement: sandboxes at the end": len(expiry_heap),
        "placement: creates a second": create_count / measured_seconds,
        "placement: creates refused": event_counts["rejections"],
        "placement: nodes tried for a create": event_counts["attempts"] / create_count,
        "placement: share on a node with the layers": event_counts["cache_hits"] / create_count,
        "placement: fullest node / the mean": statistics.fmean(imbalance_ratios),
        "placement: fullest that a node ever was": peak_load,
        "etcd: lease renewals a second": node_count / (config.FleetConfig().lease_seconds / 4),
        "etcd: reports written a second": event_counts["report_writes"] / measured_seconds,
        "etcd: views read a second": range_read_rate,
        "etcd: MB a second in those views": range_read_rate * range_read_bytes / 1e6,
    }
