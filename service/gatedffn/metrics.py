"""The server's numbers, in one table of shared memory that every process can read.

Each process has a row, and is the only one to write there, so nothing is locked. A worker's replacement takes over its
row, so counters never fall. `server/prometheus.py` renders the table.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gatedffn.ipc import shared_memory

SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
COUNTS = tuple(float(2**power) for power in range(14))
STATUSES = 600  # a status is its own index
ROUTES = 40  # room for the app's routes, and one for every other path
ENGINES = 64

_columns = count()


def _column(width: int = 1) -> int:
    first, *_ = (next(_columns) for _ in range(width))
    return first


class Histogram:
    """Columns for each bucket's count, and then for the sum."""

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = (*bounds, float("inf"))
        self.first = _column(len(self.bounds) + 1)
        self.sum = self.first + len(self.bounds)

    def observe(self, row: "Row", value: float) -> None:
        row[self.first + bisect_left(self.bounds, value)] += 1
        row[self.sum] += value


# A worker's gauges, which are cleared when it dies
HELD_BYTES = _column()
PENDING_ROWS = _column()  # sent to an engine, and still waited for
WORKER_LOAD = _column()  # the share of the last moments in which its event loop was busy
CLOSED_CONNECTIONS = _column()
WORKER_GAUGES = (HELD_BYTES, PENDING_ROWS, WORKER_LOAD, CLOSED_CONNECTIONS)

# A worker's counters
WORKER_BUSY_SECONDS = _column()
QUEUE_SECONDS = Histogram()
ERRORS = _column(STATUSES)
REQUEST_SECONDS = [Histogram() for _ in range(ROUTES)]
REQUESTS = [_column(STATUSES) for _ in range(ROUTES)]

# An engine's
STARTED_ROWS = _column()  # of the pending rows, those that no longer wait
DEVICE_BYTES = _column()
ENGINE_BUSY_SECONDS = _column()
COMPUTE_SECONDS = Histogram()
BATCH_ROWS = Histogram(COUNTS)
BATCH_REQUESTS = Histogram(COUNTS)

# The supervisor's, for all the processes together
WORKER_RESTARTS = _column()
CPU_SECONDS = _column()
RESIDENT_BYTES = _column()
VIRTUAL_BYTES = _column()
OPEN_FILES = _column()
MAX_FILES = _column()
START_TIME = _column()

WIDTH = _column()

Row: TypeAlias = "memoryview[float]"


class Table:
    """The supervisor's row, then the engines', then the workers'."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)
        self._cells = memoryview(self._memory).cast("d")

    @classmethod
    def create(cls, workers: int) -> "Table":
        return cls(shared_memory("metrics", 8 * WIDTH * (1 + ENGINES + workers)))

    def close(self) -> None:
        os.close(self.descriptor)

    @property
    def supervisor(self) -> "Row":
        return self._cells[:WIDTH]

    def engine(self, index: int) -> "Row":
        return self._cells[(1 + index) * WIDTH :][:WIDTH]

    def worker(self, index: int) -> "Row":
        return self.engine(ENGINES + index)

    def of_workers(self, column: int) -> "Row":
        """A live view of one column, with a cell for each worker."""
        return self._cells[(1 + ENGINES) * WIDTH + column :: WIDTH]

    def totals(self, engines: int) -> NDArray[np.float64]:
        """Each column's sum. Reading a row that nobody uses would make it take memory."""
        rows = np.frombuffer(self._memory).reshape(-1, WIDTH)
        totals: NDArray[np.float64] = rows[: 1 + engines].sum(axis=0) + rows[1 + ENGINES :].sum(axis=0)
        return totals
