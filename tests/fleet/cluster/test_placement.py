"""Ranking of nodes for new sandboxes."""

import random

from attrs import evolve

from agentenv.fleet.cluster.etcd_schema import NodeReport, NodeStatus
from agentenv.fleet.cluster.placement import NodeSelector
from agentenv.storage.formats.manifest import HardwareProfile
from tools.benchmark.suites import placement

HARDWARE = HardwareProfile("qemu", "7.2", "microvm", "max", 0, ())


def test_ranking_omits_incompatible_and_draining_nodes_and_puts_full_nodes_last():
    report = NodeReport("", NodeStatus.READY, HARDWARE, running_count=5, max_running_count=10)
    selector = NodeSelector(random.Random(0))
    selector.update_reports(
        {
            "full": evolve(report, status=NodeStatus.FULL, running_count=0),
            "draining": evolve(report, status=NodeStatus.DRAINING),
            "incompatible": evolve(report, hardware=evolve(HARDWARE, version="7.1")),
            "uncached": evolve(report, running_count=4),
            "cached": evolve(report, affinity_keys=("key",)),
        }
    )
    assert list(selector.rank_nodes(HARDWARE, 1, "key")) == ["cached", "uncached", "full"]
    selector.record_placement("cached", 2)
    assert list(selector.rank_nodes(HARDWARE, 1, "key")) == ["uncached", "cached", "full"]


def test_stale_reports_do_not_overload_any_node():
    metrics = placement.simulate_placement(node_count=20, sandbox_count=3000, duration_seconds=300)
    assert metrics["placement: creates refused"] == 0
    assert metrics["placement: fullest node / the mean"] < 1.35
