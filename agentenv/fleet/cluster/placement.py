"""Selection of the node for a sandbox. This module does no I/O.

Every node makes placement decisions, from reports that are seconds old. If all chose the least
loaded node they would overload it, so each decision compares only a small random sample of nodes.
"""

import hashlib
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator

from agentenv.fleet.cluster.etcd_schema import NodeReport, NodeStatus
from agentenv.storage.formats.manifest import HardwareProfile
from agentenv.templates.models import TemplateBuild
from agentenv.vmm.compatibility import find_hardware_mismatch

FULL_LOAD_SANDBOXES_PER_CPU = 8
"""The sandbox count per CPU at which a node is fully loaded, regardless of its free memory."""
MAX_AFFINITY_KEYS = 16
MAX_PLACEMENT_ATTEMPTS = 8
"""The number of nodes that are tried before a create is rejected."""
_CACHE_MISS_PENALTY = 0.15
"""The fraction of its capacity that is added to the load of a node without the layers."""
_AFFINITY_SAMPLE_SIZE = 2
_COMPATIBLE_SAMPLE_SIZE = 3


def compute_affinity_key(origin: str) -> str:
    """Return a short hash of `origin`, which is a build's ID or an image's name."""
    return hashlib.sha256(origin.encode()).hexdigest()[:8]


def get_report_interval_seconds(node_count: int) -> float:
    """Return how often a node reads all reports, so that etcd's load is linear in `node_count`."""
    return max(node_count / 20, 1)


class NodeSelector:
    """Ranks nodes by reported load, recent placements, hardware and cached layers."""

    def __init__(self, rng: random.Random) -> None:
        self.reports: dict[str, NodeReport] = {}
        self._rng = rng
        self._placement_counts = Counter[str]()
        self._schedulable_by_hardware: dict[HardwareProfile, list[str]] = {}

    def update_reports(self, reports: dict[str, NodeReport]) -> None:
        """Replace all reports with `reports`, which are keyed by node ID."""
        self.reports = reports
        self._schedulable_by_hardware = defaultdict(list)
        for node_id, report in reports.items():
            if report.status.is_schedulable:
                self._schedulable_by_hardware[report.hardware].append(node_id)

    def record_placement(self, node_id: str, sandbox_count: int) -> None:
        """Add `sandbox_count` sandboxes, which the node has not reported yet, to its load."""
        self._placement_counts[node_id] += sandbox_count

    def reset_placement_counts(self) -> None:
        """Discard the counts of `record_placement`. Call this once per report interval."""
        self._placement_counts.clear()

    def _estimate_load(self, node_id: str, additional_count: int) -> float:
        """Return the fraction of the node's capacity in use with `additional_count` sandboxes."""
        report = self.reports.get(node_id)
        if not report or report.status is NodeStatus.FULL:
            return math.inf
        sandbox_count = report.running_count + self._placement_counts[node_id] + additional_count
        return sandbox_count / max(report.max_running_count, 1)

    def rank_nodes_for_build_or_image(
        self, origin: TemplateBuild | str, sandbox_count: int
    ) -> Iterator[str]:
        """Return the node IDs to try for a create from `origin`: a build or an image's name."""
        if isinstance(origin, str):
            return self.rank_nodes(None, sandbox_count, compute_affinity_key(origin))
        if not origin.node_id:  # The build belongs to `base`, which every node has.
            return self.rank_nodes(None, sandbox_count)
        hardware = origin.snapshot.hardware if origin.snapshot else None
        node_ids = self.rank_nodes(
            hardware, sandbox_count, compute_affinity_key(origin.id), origin.node_id
        )
        if origin.publication_id or origin.node_id not in self.reports:
            return node_ids
        # Any other node would have to wait until the build is published.
        return iter(dict.fromkeys([origin.node_id, *node_ids]))

    def rank_nodes(
        self,
        hardware: HardwareProfile | None,
        sandbox_count: int = 1,
        affinity_key: str | None = None,
        preferred_node_id: str | None = None,
    ) -> Iterator[str]:
        """Yield the IDs of the schedulable nodes that are compatible with `hardware`, best first.

        The nodes that report `affinity_key`, and `preferred_node_id`, probably have the layers.
        """

        def estimate_load(node_id: str) -> float:
            return self._estimate_load(node_id, sandbox_count)

        compatible_ids = [
            node_id
            for node_hardware, node_ids in self._schedulable_by_hardware.items()
            if not (hardware and find_hardware_mismatch(hardware, node_hardware))
            for node_id in node_ids
        ]
        affinity_ids = [
            node_id
            for node_id in compatible_ids
            if node_id == preferred_node_id or affinity_key in self.reports[node_id].affinity_keys
        ]
        sampled_ids = [
            *self._sample_nodes(affinity_ids, _AFFINITY_SAMPLE_SIZE),
            *self._sample_nodes(compatible_ids, _COMPATIBLE_SAMPLE_SIZE),
        ]
        costs = {
            node_id: estimate_load(node_id) + _CACHE_MISS_PENALTY * (node_id not in affinity_ids)
            for node_id in sampled_ids
            if estimate_load(node_id) <= 1
        }
        yield from sorted(costs, key=costs.__getitem__)
        shuffled_ids = self._sample_nodes(compatible_ids, len(compatible_ids))
        fallback_ids = (node_id for node_id in shuffled_ids if node_id not in costs)
        yield from sorted(fallback_ids, key=estimate_load)

    def _sample_nodes(self, node_ids: list[str], max_count: int) -> list[str]:
        return self._rng.sample(node_ids, min(len(node_ids), max_count))
