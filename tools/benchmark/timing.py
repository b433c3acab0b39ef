"""Collection of timing samples, and their comparison with performance targets."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

IDLE_DELAY_SECONDS = 0.1
"""The idle time before each timed operation, on the node and on the baselines alike."""


class PerformanceTarget(NamedTuple):
    """A measured value and its limit. A value without a limit is only reported."""

    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None

    @property
    def is_met(self) -> bool:
        """Whether `value` is within `minimum` and `maximum`."""
        return (self.minimum or -math.inf) <= self.value <= (self.maximum or math.inf)

    def __str__(self) -> str:
        measurement = f"{self.name:72}{self.value:8.2f}"
        if not (self.minimum or self.maximum):
            return measurement
        limit = f"at least {self.minimum}" if self.minimum else f"at most {self.maximum}"
        return f"{measurement}  {limit:14}{'met' if self.is_met else 'MISSED'}"


class Timings:
    """The results of a run: duration samples by operation name, and single-valued metrics."""

    def __init__(self) -> None:
        self.samples_ms: dict[str, list[float]] = defaultdict(list)
        self.metrics: dict[str, float] = {}

    @contextmanager
    def time_operation(self, name: str) -> Iterator[None]:
        """Record the duration of the block as a sample of the operation `name`."""
        start_time = time.perf_counter()
        yield
        self.samples_ms[name].append((time.perf_counter() - start_time) * 1000)

    def get_median(self, name: str) -> float:
        """Return the median duration of the operation `name`, in ms."""
        return statistics.median(self.samples_ms[name])

    def get_p99(self, name: str) -> float:
        """Return the nearest-rank 99th percentile in ms, which is the maximum below 100 samples."""
        sorted_samples = sorted(self.samples_ms[name])
        return sorted_samples[math.ceil(len(sorted_samples) * 0.99) - 1]

    def evaluate_speedup(
        self, name: str, baseline_name: str, min_speedup: float | None = None
    ) -> PerformanceTarget:
        """Return the median of `baseline_name` divided by the median of `name`, as a target."""
        speedup = self.get_median(baseline_name) / self.get_median(name)
        return PerformanceTarget(f"{baseline_name} / {name}", speedup, minimum=min_speedup)

    def evaluate_ratio(
        self, name: str, baseline_name: str, max_ratio: float | None = None
    ) -> PerformanceTarget:
        """Return the median of `name` divided by the median of `baseline_name`, as a target."""
        ratio = self.get_median(name) / self.get_median(baseline_name)
        return PerformanceTarget(f"{name} / {baseline_name}", ratio, maximum=max_ratio)
