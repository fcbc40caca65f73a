import numpy as np
import pytest

from gatedffn.commands.loadtest.plan import Load, Plan
from gatedffn.commands.loadtest.results import find_faults, summarise
from gatedffn.commands.loadtest.tally import Tally

URL = "http://127.0.0.1:8000"
ONE_CLIENT = Load("closed", 1)


def stage(seconds=(0.01,) * 100, before=None, after=None, **counts):
    """A stage of five seconds, with a right response for each of these latencies."""
    tally = Tally(right=len(seconds), **counts)
    for each in seconds:
        tally.latencies.add(each)
    return summarise(Plan(URL), ONE_CLIENT, tally, before or {}, after or {})


@pytest.mark.parametrize("count", [1, 2, 1000, 5001])
def test_percentiles_are_within_half_a_percent_of_the_exact_ranks(count):
    seconds = np.random.default_rng(count).lognormal(-6, 1.5, count)
    found = stage(seconds)
    expected = [1e3 * np.sort(seconds)[-(-count * per_mille // 1000) - 1] for per_mille in (500, 990, 999)]
    assert [found.p50_ms, found.p99_ms, found.p999_ms] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    ("flag", "met", "missed"), [("max_p99_ms", 10.1, 9.9), ("min_rps", 20, 20.1), ("max_refused", 20, 19.9)]
)
def test_a_threshold_fails_only_when_it_is_missed(flag, met, missed):
    stages = [stage(refused=25), stage([0.001])]
    assert not list(find_faults(Plan(URL, **{flag: met}), stages))
    [fault] = find_faults(Plan(URL, **{flag: missed}), stages)
    assert f"--{flag.replace('_', '-')} is {missed}" in fault


def test_a_stage_of_nothing_but_refused_requests_fails():
    assert list(find_faults(Plan(URL), [stage([], refused=5)])) == ["1 client: no request was served."]


def test_a_tester_that_fills_its_core_is_the_limit():
    assert [stage(tester_cpu=share).tester_is_limit for share in (0.5, 0.97)] == [False, True]


@pytest.mark.parametrize(("started", "mean"), [(100, 4), (200, None)])
def test_the_batch_size_is_of_this_stage_and_of_one_process(started, mean):
    names = ("gatedffn_process_start_time_seconds", "gatedffn_batch_requests_sum", "gatedffn_batch_requests_count")
    before, after = (dict(zip(names, values, strict=True)) for values in ((100, 10, 10), (started, 50, 20)))
    assert stage(before=before, after=after).mean_batch_requests == mean
