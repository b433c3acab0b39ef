"""Node-wide budgets for file descriptors, as shares of the hard `RLIMIT_NOFILE`.

| Consumer                                                        | Share |
|-----------------------------------------------------------------|------:|
| VMs, pooled or not, and the layers that they use                |  38 % |
| Guests' flows and DNS lookups                                   |  24 % |
| Client connections, each with a proxied or forwarded connection |  21 % |
| Fan-out requests, idle peer connections, and splice pipes       |   4 % |
| Reserve for captures, recovery, image pulls and the node itself |  13 % |

The rlimit belongs to the process, so `usage` does too. Only Trio's thread may change it.
"""

import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attrs import Factory, define

from agentenv.errors import HostError

MIN_NOFILE_LIMIT = 512
VMM_DESCRIPTORS = 18
"""The maximum descriptor count of one VM on any VMM and front end, excluding its layers."""
GUARANTEED_FLOW_DESCRIPTORS = 4
"""Flow descriptors reserved for each VM, so that other guests cannot prevent its connections."""
_DESCRIPTORS_PER_VM = VMM_DESCRIPTORS + GUARANTEED_FLOW_DESCRIPTORS
_VM_BUDGET_PERCENT = 38
_FLOW_BUDGET_PERCENT = 24
_MIN_FREE_FLOW_DESCRIPTORS = 512


@define
class DescriptorUsage:
    """The process's current consumption of the descriptor budgets."""

    vm_count: int = 0
    layer_count: int = 0
    shared_flow_descriptors: int = 0
    pool_reclaimers: list[Callable[[], bool]] = Factory(list)
    """One callback per pool, which stops a pooled VM, or returns False if the pool is empty."""


usage = DescriptorUsage()


def get_nofile_limit() -> int:
    """Return the hard `RLIMIT_NOFILE`."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def raise_soft_limit() -> None:
    """Set the soft `RLIMIT_NOFILE` to the hard limit.

    Raises `HostError` if the hard limit is below `MIN_NOFILE_LIMIT`.
    """
    if (limit := get_nofile_limit()) < MIN_NOFILE_LIMIT:
        raise HostError(
            f"the hard limit on open files is {limit}, and a node needs at least "
            f"{MIN_NOFILE_LIMIT}; raise it with `ulimit -n` or systemd's LimitNOFILE"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def get_max_connections() -> int:
    """Return the limit on admitted client connections. 25% more may await authentication."""
    return min(16384, get_nofile_limit() // 12)


def get_max_peer_connections() -> int:
    """Return the limit on fan-out requests to peers, and separately on idle peer connections."""
    return get_nofile_limit() // 64


def get_max_splices() -> int:
    """Return the limit on concurrent splices. A splice uses a thread and both ends of a pipe."""
    return min(32, get_nofile_limit() // 256)


def get_max_vms() -> int:
    """Return the number of VMs that fit the budget. It decreases as more layers are open."""
    budget = get_nofile_limit() * _VM_BUDGET_PERCENT // 100
    return (budget - usage.layer_count) // _DESCRIPTORS_PER_VM


def reclaim_excess_pooled_vms() -> None:
    """Stop one pooled VM for each VM over the budget, until the pools are empty."""
    for _ in range(usage.vm_count - get_max_vms()):
        any(reclaim() for reclaim in usage.pool_reclaimers)


@contextmanager
def reserve_vm_descriptors() -> Iterator[None]:
    """Count one VM during the block, and stop pooled VMs if that exceeds the budget."""
    usage.vm_count += 1
    try:
        reclaim_excess_pooled_vms()
        yield
    finally:
        usage.vm_count -= 1


class FlowDescriptorQuota:
    """Limits the descriptors that one guest's network flows use.

    Beyond `GUARANTEED_FLOW_DESCRIPTORS`, a guest must leave as many descriptors of the shared
    budget free as it uses. That requirement is capped at an eighth of the budget or
    `_MIN_FREE_FLOW_DESCRIPTORS`, whichever is larger.
    """

    def __init__(self) -> None:
        self._acquired_count = 0

    def try_acquire(self, count: int) -> bool:
        """Reserve `count` descriptors. Returns False, reserving none, if they exceed the quota."""
        budget = get_nofile_limit() * _FLOW_BUDGET_PERCENT // 100
        self._adjust_count(count)
        required_free_count = min(
            self._shared_budget_usage, max(_MIN_FREE_FLOW_DESCRIPTORS, budget // 8)
        )
        if (
            self._shared_budget_usage
            and budget - usage.shared_flow_descriptors < required_free_count
        ):
            self.release(count)
            return False
        return True

    def release(self, count: int) -> None:
        """Release `count` descriptors that `try_acquire` reserved."""
        self._adjust_count(-count)

    @property
    def _shared_budget_usage(self) -> int:
        return max(self._acquired_count - GUARANTEED_FLOW_DESCRIPTORS, 0)

    def _adjust_count(self, delta: int) -> None:
        previous_shared_count = self._shared_budget_usage
        self._acquired_count += delta
        usage.shared_flow_descriptors += self._shared_budget_usage - previous_shared_count
