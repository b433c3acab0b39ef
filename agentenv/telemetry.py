"""Prometheus metrics, and the sandbox and request IDs of the current task for logging."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import trio
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

current_sandbox_id = ContextVar("sandbox_id", default="")
current_request_id = ContextVar("request_id", default="")

METRICS_REGISTRY = CollectorRegistry()
_LATENCY_BUCKETS_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2, 5)]
_LAG_SAMPLE_INTERVAL_SECONDS = 0.25
_MAX_RECENT_LATENCIES = 200


def _create_latency_histogram(name: str, description: str, *label_names: str) -> Histogram:
    return Histogram(
        f"agentenv_{name}_seconds",
        description,
        label_names,
        registry=METRICS_REGISTRY,
        buckets=_LATENCY_BUCKETS_SECONDS,
    )


def _create_counter(name: str, description: str, *label_names: str) -> Counter:
    return Counter(f"agentenv_{name}", description, label_names, registry=METRICS_REGISTRY)


_OPERATION_SECONDS = _create_latency_histogram(
    "operation", "Duration of lifecycle operations that succeeded.", "operation"
)
_PHASE_SECONDS = _create_latency_histogram(
    "phase", "Duration of the phases of launches and captures.", "phase"
)
_LOOP_LAG_SECONDS = _create_latency_histogram(
    "loop_lag", "Delay between a timer's deadline and the event loop running its task."
)
_OPERATION_FAILURES = _create_counter("failures", "Lifecycle operations that failed.", "operation")
CACHE_LOOKUPS = _create_counter(
    "cache_lookups", "Lookups in the build cache and the chunk cache.", "cache", "result"
)
POOL_ACQUISITIONS = _create_counter(
    "pool_takes", "Attempts to acquire a ready VM or a prespawned VMM from a pool.", "result"
)
LAYER_TRANSFER_BYTES = _create_counter(
    "shared_bytes", "Bytes of layers transferred to or from the fleet.", "way"
)
ETCD_CALLS = _create_counter("etcd_calls", "Requests to etcd.", "kind")
BLOCKED_DISKS = Gauge(
    "agentenv_blocked_disks",
    "Block devices with a request that is waiting for a resource.",
    registry=METRICS_REGISTRY,
)
DISK_WAITS = _create_counter("disk_waits", "Block requests that waited for a resource.", "cause")

recent_latencies = defaultdict[str, deque[tuple[float, float]]](
    lambda: deque(maxlen=_MAX_RECENT_LATENCIES)
)
"""The most recent (Unix end time, duration in seconds) samples, by operation name."""


def clear_request_context() -> None:
    """Clear the IDs in a task that outlives its request and also serves other sandboxes."""
    current_sandbox_id.set("")
    current_request_id.set("")


@contextmanager
def measure_operation(name: str) -> Iterator[None]:
    """Record the block's duration as the operation `name`, or count a failure if it raises."""
    start_time = time.perf_counter()
    with _OPERATION_FAILURES.labels(name).count_exceptions():
        yield
    duration_seconds = time.perf_counter() - start_time
    _OPERATION_SECONDS.labels(name).observe(duration_seconds)
    recent_latencies[name].append((time.time(), duration_seconds))


@contextmanager
def measure_phase(name: str) -> Iterator[None]:
    """Record the block's duration as the phase `name`, unless it raises."""
    start_time = time.perf_counter()
    yield
    _PHASE_SECONDS.labels(name).observe(time.perf_counter() - start_time)


async def monitor_loop_lag() -> None:
    """Sample the event loop's scheduling delay until cancelled."""
    while True:
        deadline = trio.current_time() + _LAG_SAMPLE_INTERVAL_SECONDS
        await trio.sleep_until(deadline)
        _LOOP_LAG_SECONDS.observe(trio.current_time() - deadline)


def format_task_tree(task: trio.lowlevel.Task, depth: int = 0) -> Iterator[str]:
    """Yield an indented line for `task` and for each of its descendants.

    A line has the task's name, its innermost await location in this package, and its sandbox ID.
    """
    locations = [
        f"{frame.f_globals['__name__']}:{line_number}"
        for frame, line_number in task.iter_await_frames()
        if frame.f_globals["__name__"].startswith("agentenv.")
    ]
    sandbox_id = task.context.get(current_sandbox_id)
    columns = [task.name, *locations[-1:], sandbox_id and f"[{sandbox_id}]"]
    yield "  " * depth + " ".join(filter(None, columns))
    for nursery in task.child_nurseries:
        for child in sorted(nursery.child_tasks, key=lambda child: child.name):
            yield from format_task_tree(child, depth + 1)
