"""The outcomes of a stage's requests, counted as they end."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter

BUCKETS_PER_E = 200  # each is 0.5% wide


class Durations:
    """A histogram with logarithmic buckets, so that a stage's memory does not grow with its length."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self._counts[round(BUCKETS_PER_E * math.log(max(seconds, 1e-6)))] += 1

    def milliseconds(self, percentile: float) -> float | None:
        """The nearest-rank percentile."""
        buckets, rank = sorted(self._counts), round(self._counts.total() * percentile / 100, 6)
        for bucket, seen in zip(buckets, accumulate(map(self._counts.__getitem__, buckets)), strict=True):
            if seen >= rank:
                return 1e3 * math.exp(bucket / BUCKETS_PER_E)
        return None


@dataclass
class Tally:
    right: int = 0
    wrong: int = 0
    refused: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by cause
    unsent: int = 0  # planned, but still waiting their turn when the stage ended
    waited: int = 0  # had to wait for the server to respond to an earlier one
    latencies: Durations = field(default_factory=Durations)  # of the right responses
    lags: Durations = field(default_factory=Durations)  # how late the tester itself was in starting requests
    began: float = field(default_factory=perf_counter)
    last_response: float = 0
    tester_cpu: float = 0  # as a share of one core
