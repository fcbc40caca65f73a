"""What `/metrics` reports. No label holds a user's text, so the set of series is bounded.

Only the event loop counts, so these are plain numbers. prometheus_client's own take a lock for each update, which would
add a tenth to the cost of a small request.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
COUNTS = tuple(2**power for power in range(14))


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.bounds = (*bounds, float("inf"))
        self.counts = [0] * len(self.bounds)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()  # by route and status
        self.request_seconds: defaultdict[str, Histogram] = defaultdict(Histogram)  # by route
        self.refusals: Counter[str] = Counter()  # by cause
        self.queue_seconds = Histogram()
        self.compute_seconds = Histogram()
        self.batch_rows = Histogram(COUNTS)
        self.batch_requests = Histogram(COUNTS)
        self.busy_seconds = 0.0
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(namespace="gatedffn", registry=self._registry)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """A value that is read at each scrape."""
        self._gauges.append((name, description, read))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield _counter("requests", "Requests answered.", self.requests, "route", "status")
        by_cause = {(cause,): count for cause, count in self.refusals.items()}
        yield _counter("refusals", "Requests that got an error, by its code.", by_cause, "cause")
        yield _counter("engine_busy_seconds", "Time in which the device had a batch.", {(): self.busy_seconds})
        by_route = {(route,): each for route, each in self.request_seconds.items()}
        yield _histogram("request_duration_seconds", "From headers to answer.", by_route, "route")
        yield _histogram("queue_seconds", "A request's wait for the device.", {(): self.queue_seconds})
        yield _histogram("compute_seconds", "A batch's time on the device.", {(): self.compute_seconds})
        yield _histogram("batch_rows", "Rows in a resident module's batch.", {(): self.batch_rows})
        yield _histogram("batch_requests", "Requests that shared such a batch.", {(): self.batch_requests})
        for name, description, read in self._gauges:
            yield GaugeMetricFamily(f"gatedffn_{name}", description, value=float(read()))


def _counter(name: str, description: str, series: Mapping[Any, float], *labels: str) -> Metric:
    family = CounterMetricFamily(f"gatedffn_{name}", description, labels=labels)
    for values, count in series.items():
        family.add_metric([str(value) for value in values], count)
    return family


def _histogram(name: str, description: str, series: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"gatedffn_{name}", description, labels=labels)
    for values, each in series.items():
        buckets = zip(map(floatToGoString, each.bounds), accumulate(each.counts), strict=True)
        family.add_metric(values, list(buckets), each.sum)
    return family
