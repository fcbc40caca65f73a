"""The metrics table as Prometheus text. No label holds a user's text, so the set of series is bounded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gatedffn import metrics as m
from gatedffn.errors import error_for
from gatedffn.server.worker import Worker

Series = Mapping[Any, Any]  # by a tuple of label values


class Scrape(Collector):
    def __init__(self, worker: Worker, routes: Sequence[str]) -> None:
        self._worker, self._routes = worker, routes
        self._totals = worker.table.totals(len(worker.status.devices))

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._engines()
        yield from self._processes()

    def _requests(self) -> Iterator[Metric]:
        totals, worker = self._totals, self._worker
        counts = {
            (route, status): count
            for route, first in zip(self._routes, m.REQUESTS, strict=False)
            for status, count in self._by_status(first)
        }
        yield _counter("requests", "Requests that got a response.", counts, "route", "status")
        errors = {(error_for(status).code,): count for status, count in self._by_status(m.ERRORS)}
        yield _counter("refusals", "Requests that got an error, by its code.", errors, "cause")
        used = {
            (route,): each for route, each in zip(self._routes, m.REQUEST_SECONDS, strict=False) if totals[each.sum]
        }
        yield self._histogram("request_duration_seconds", "From headers to response.", used, "route")
        yield self._histogram("queue_seconds", "A request's wait for the device.", {(): m.QUEUE_SECONDS})
        yield _gauge("ready", "1 while requests are served.", worker.not_ready_reason is None)
        yield _gauge("queue_rows", "Rows that wait.", max(0, totals[m.PENDING_ROWS] - totals[m.STARTED_ROWS]))
        yield _gauge("held_bytes", "Memory charged to open requests.", totals[m.HELD_BYTES])
        yield _gauge("held_bytes_limit", "The most that may be charged: --max-memory.", worker.budget.limit)

    def _engines(self) -> Iterator[Metric]:
        worker, modules = self._worker, self._worker.catalog.modules.values()

        def by_engine(column: int) -> Series:
            return {each: worker.table.engine(each[0])[column] for each in enumerate(worker.status.devices)}

        labels = ("engine", "device")
        yield _counter(
            "engine_busy_seconds", "Time in which it had a batch.", by_engine(m.ENGINE_BUSY_SECONDS), *labels
        )
        yield _gauge("device_memory_bytes", "What an engine holds on its device.", by_engine(m.DEVICE_BYTES), *labels)
        yield self._histogram("compute_seconds", "A batch's time on the device.", {(): m.COMPUTE_SECONDS})
        yield self._histogram("batch_rows", "Rows in a resident module's batch.", {(): m.BATCH_ROWS})
        yield self._histogram("batch_requests", "Requests that shared such a batch.", {(): m.BATCH_REQUESTS})
        yield _gauge("modules", "Resident modules.", len(modules))
        yield _gauge("module_bytes", "Memory of the resident weights.", sum(each.nbytes for each in modules))
        fallbacks = sum(each.fallback is not None for each in modules)
        yield _gauge("fallback_modules", "Modules that are not served in the fastest way.", fallbacks)
        yield _gauge("store_damaged_files", "Files in the store that cannot be served.", worker.status.damaged_files)

    def _processes(self) -> Iterator[Metric]:
        totals = self._totals
        yield _gauge("workers", "HTTP worker processes.", self._worker.status.workers)
        yield _counter("worker_busy_seconds", "CPU time of the workers' event loops.", totals[m.WORKER_BUSY_SECONDS])
        yield _counter("worker_restarts", "Workers that died and were replaced.", totals[m.WORKER_RESTARTS])
        yield _counter("process_cpu_seconds", "CPU time of all the server's processes.", totals[m.CPU_SECONDS])
        yield _gauge("process_resident_memory_bytes", "Their resident memory.", totals[m.RESIDENT_BYTES])
        yield _gauge("process_virtual_memory_bytes", "Their virtual memory.", totals[m.VIRTUAL_BYTES])
        yield _gauge("process_open_fds", "Their open files.", totals[m.OPEN_FILES])
        yield _gauge("process_max_fds", "The sum of their limits on open files.", totals[m.MAX_FILES])
        yield _gauge("process_start_time_seconds", "When the supervisor started, in Unix time.", totals[m.START_TIME])

    def _by_status(self, first: int) -> Iterator[tuple[int, float]]:
        counts = self._totals[first : first + m.STATUSES]
        return ((int(status), counts[status]) for status in np.flatnonzero(counts) if status)

    def _histogram(self, name: str, description: str, series: Series, *labels: str) -> Metric:
        family = HistogramMetricFamily(f"gatedffn_{name}", description, labels=labels)
        for values, each in series.items():
            counts = accumulate(self._totals[each.first : each.sum].tolist())
            buckets = list(zip(map(floatToGoString, each.bounds), counts, strict=True))
            family.add_metric(list(map(str, values)), buckets, self._totals[each.sum])
        return family


def _counter(name: str, description: str, series: Series | float, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"gatedffn_{name}", description, labels=labels), series)


def _gauge(name: str, description: str, series: Series | float, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"gatedffn_{name}", description, labels=labels), series)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, series: Series | float) -> Metric:
    for values, number in series.items() if isinstance(series, Mapping) else [((), series)]:
        family.add_metric(list(map(str, values)), float(number))
    return family
