"""What `/metrics` reports. No label holds a user's text, so the set of series is bounded."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
COUNTS = tuple(2**power for power in range(14))


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="gatedffn", registry=self.registry)
        self._requests = self._counter("requests", "Requests answered.", "route", "status")
        self._duration = self._histogram("request_duration_seconds", "From headers to answer.", SECONDS, "route")
        self._series = cache(lambda route, status: (self._requests.labels(route, status), self._duration.labels(route)))
        self.refusals = self._counter("refusals", "Requests that got an error, by its code.", "cause")
        self.queue_seconds = self._histogram("queue_seconds", "A request's wait for the device.", SECONDS)
        self.compute_seconds = self._histogram("compute_seconds", "A batch's time on the device.", SECONDS)
        self.batch_rows = self._histogram("batch_rows", "Rows in a resident module's batch.", COUNTS)
        self.batch_requests = self._histogram("batch_requests", "Requests that shared such a batch.", COUNTS)
        self.busy_seconds = self._counter("engine_busy_seconds", "Time in which the device had a batch.")

    def request(self, route: str, status: int, seconds: float) -> None:
        requests, duration = self._series(route, status)
        requests.inc()
        duration.observe(seconds)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """A value that is read at each scrape."""
        Gauge(f"gatedffn_{name}", description, registry=self.registry).set_function(read)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"gatedffn_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(f"gatedffn_{name}", description, labels, registry=self.registry, buckets=buckets)
