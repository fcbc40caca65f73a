"""A load test's figures and its verdict. These classes are the form of the JSON file."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.tally import Tally

BUSY_CORE = 0.9
NOTICEABLE_LAG_MS = 1
SUSTAINED_SHARE = 0.99  # the share of a stage's requests that must be served
SUSTAINED_OVERRUN = 0.05  # the time to clear an open loop's backlog, as a share of the stage's length


class Stage(Struct, frozen=True):
    loop: Literal["closed", "open"]
    level: float  # clients, or planned requests/s
    seconds: float
    requests_per_second: float  # the rates and the latencies count only right responses
    rows_per_second: float
    tokens_per_second: float | None  # in a walk: rows that have passed every module
    p50_ms: float | None
    p99_ms: float | None
    p999_ms: float | None
    right: int
    wrong: int
    refused: int
    failed: int
    unsent: int
    failures: dict[str, int]
    mean_batch_requests: float | None
    mean_batch_rows: float | None
    tester_cpu: float
    tester_lag_p99_ms: float | None
    tester_is_limit: bool
    sustained: bool  # whether the server kept up with this load

    @property
    def load(self) -> Load:
        return Load(self.loop, self.level)

    @property
    def requests(self) -> int:
        return self.right + self.wrong + self.refused + self.failed + self.unsent


class Results(Struct, frozen=True):
    url: str
    began: datetime
    version: str
    module: dict[str, Any]  # in a walk, the first
    modules: int
    top_k: int | None
    rows: int
    encoding: str
    dtype: str
    distinct_requests: int
    tolerance: float
    stages: list[Stage]
    warnings: list[str]
    faults: list[str]
    passed: bool

    @property
    def best(self) -> Stage | None:
        """The stage with the highest throughput, of those whose load was sustained."""
        sustained = [stage for stage in self.stages if stage.sustained]
        return max(sustained, key=lambda stage: stage.requests_per_second, default=None)

    @property
    def verdict(self) -> tuple[Literal["Passed", "Overloaded"], str]:
        """For a test with no faults."""
        right = f"{sum(stage.right for stage in self.stages):,} responses match the idle server's."
        server_bound = [stage for stage in self.stages if stage.refused or not stage.tester_is_limit]
        if lost := [str(stage.load) for stage in server_bound if not stage.sustained]:
            return "Overloaded", f"The server did not sustain {' or '.join(lost)}. Its {right}"
        return "Passed", f"All {right}"


def summarise(
    plan: Plan, load: Load, tally: Tally, before: Mapping[str, float], after: Mapping[str, float], modules: int = 1
) -> Stage:
    """`before` and `after` are the server's metrics."""
    seconds = max(plan.seconds, tally.last_response - tally.began)
    least, p50, p99, p999 = map(tally.latencies.milliseconds, (0, 50, 99, 99.9))
    lag = tally.lags.milliseconds(99)
    # An open loop may fill its core and still be on time: it does more in each turn as the rate grows.
    is_late = lag is not None and p99 is not None and lag > max(NOTICEABLE_LAG_MS, p99 / 4)
    fell_behind = is_late or (tally.unsent > 0 and not tally.waited)
    requests = tally.right + tally.wrong + tally.refused + tally.failures.total() + tally.unsent
    backlog_seconds = seconds - plan.seconds - (least or 0) / 1e3 if load.loop == "open" else 0
    return Stage(
        loop=load.loop,
        level=load.level,
        seconds=seconds,
        requests_per_second=tally.right / seconds,
        rows_per_second=tally.right * plan.rows / seconds,
        tokens_per_second=tally.right * plan.rows / seconds / modules if plan.walk else None,
        p50_ms=p50,
        p99_ms=p99,
        p999_ms=p999,
        right=tally.right,
        wrong=tally.wrong,
        refused=tally.refused,
        failed=tally.failures.total(),
        unsent=tally.unsent,
        failures=dict(tally.failures.most_common()),
        mean_batch_requests=_mean("gatedffn_batch_requests", before, after),
        mean_batch_rows=_mean("gatedffn_batch_rows", before, after),
        tester_cpu=tally.tester_cpu,
        tester_lag_p99_ms=lag,
        tester_is_limit=fell_behind if load.loop == "open" else tally.tester_cpu > BUSY_CORE,
        sustained=tally.right >= max(1, SUSTAINED_SHARE * requests)
        and backlog_seconds <= SUSTAINED_OVERRUN * plan.seconds,
    )


def find_warnings(stages: Sequence[Stage]) -> Iterator[str]:
    """Reasons why a stage's figures may mislead."""
    for stage in stages:
        if stage.tester_is_limit:
            lag = stage.tester_lag_p99_ms
            late = f" and started 1% of its requests {lag:,.1f} ms late or more" if lag else ""
            yield (
                f"{stage.load}: the load tester itself was the limit, so the server may do better. "
                f"It used {stage.tester_cpu:.0%} of a core{late}."
            )
        if stage.unsent:
            yield f"{stage.load}: this rate was not sustained. {stage.unsent:,} of {stage.requests:,} were never sent."
        if stage.refused and not stage.sustained:
            yield f"{stage.load}: the server refused {stage.refused:,} of {stage.requests:,} requests."
        elif stage.right == stage.requests > 0 and not stage.sustained:
            yield f"{stage.load}: a backlog built up, as only {stage.requests_per_second:,.1f} requests/s were served."


def find_faults(plan: Plan, stages: Sequence[Stage]) -> Iterator[str]:
    """Why the test has failed."""
    for stage in stages:
        yield from (f"{stage.load}: {fault}." for fault in _stage_faults(plan, stage))
    best = max(stage.requests_per_second for stage in stages)
    if plan.min_rps is not None and best < plan.min_rps:
        yield f"The best stage served {best:,.1f} requests/s, but --min-rps is {plan.min_rps:,.10g}."


def _stage_faults(plan: Plan, stage: Stage) -> Iterator[str]:
    if stage.wrong:
        yield f"{stage.wrong:,} of {stage.wrong + stage.right:,} responses were wrong"
    if stage.failed:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in stage.failures.items())
        yield f"{stage.failed:,} of {stage.requests:,} requests failed ({causes})"
    if not (stage.right or stage.wrong or stage.failed):
        yield "no request was served"
    if plan.max_p99_ms is not None:
        if stage.p99_ms and stage.p99_ms > plan.max_p99_ms:
            yield f"p99 is {stage.p99_ms:,.2f} ms, but --max-p99-ms is {plan.max_p99_ms:g}"
        elif stage.unsent > stage.requests / 100:
            yield "over 1% of the requests were never sent, so --max-p99-ms is missed"
    percent = 100 * (stage.refused + stage.unsent) / max(1, stage.requests)
    if plan.max_refused is not None and percent > plan.max_refused:
        yield f"{percent:.3g}% of the requests were refused or unsent, but --max-refused is {plan.max_refused:g}%"


def _mean(histogram: str, before: Mapping[str, float], after: Mapping[str, float]) -> float | None:
    """None unless both readings are of one process: behind a balancer they may not be."""
    started, total, count = "gatedffn_process_start_time_seconds", f"{histogram}_sum", f"{histogram}_count"
    if before.get(started) != after.get(started) or count not in before or after.get(count, 0) <= before[count]:
        return None
    return (after[total] - before[total]) / (after[count] - before[count])
