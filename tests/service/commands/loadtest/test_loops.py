import re
import threading
import time
from itertools import pairwise

import pytest

from gatedffn.commands.loadtest import loops
from gatedffn.commands.loadtest.samples import Sample


def one_at_a_time(seconds):
    lock = threading.Lock()

    def serve(request, y, number):
        with lock:
            time.sleep(seconds)
        return y

    return serve


def test_a_closed_loop_keeps_one_request_in_flight_for_each_client(against):
    together, ports = threading.Barrier(5), set()

    def meet(request, y, number):
        ports.add(request.client_address[1])
        if number <= 5:
            together.wait(5)
        return y

    results = against(meet, concurrency=[5], rows=3, delay=0.02, seconds=0.2)
    stage = results.stages[0]
    assert (results.passed, len(ports)) == (True, 5)
    assert stage.p50_ms >= 19.9
    assert stage.requests_per_second == pytest.approx(stage.right / stage.seconds)
    assert stage.requests_per_second <= 5 / 0.02
    assert stage.rows_per_second == pytest.approx(3 * stage.requests_per_second)


def test_an_open_loop_keeps_to_its_plan_whether_or_not_responses_come(against):
    everyone, arrivals = threading.Barrier(4), []

    def hold(request, y, number):
        arrivals.append(time.perf_counter())
        everyone.wait(5)
        return y

    stage = against(hold, rate=[4], seconds=1).stages[0]
    assert (stage.right, stage.unsent) == (4, 0)
    assert arrivals[-1] - arrivals[0] > 0.5


def test_an_open_loop_counts_the_wait_for_a_turn_as_latency(against, monkeypatch):
    monkeypatch.setattr(loops, "MOST_IN_FLIGHT", 1)
    results = against(one_at_a_time(0.05), rate=[200], seconds=0.5, max_p99_ms=1e6)
    stage = results.stages[0]
    assert stage.right + stage.unsent == 100
    assert stage.p99_ms > 300  # though no response took much over 50 ms
    assert not stage.tester_is_limit
    assert "not sustained" in results.warnings[0]
    assert "never sent, so --max-p99-ms is missed" in results.faults[0]


@pytest.mark.parametrize("status", [429, 503])
def test_refused_requests_are_counted_apart_and_never_repeated(against, status):
    bodies = []

    def refuse(request, y, number):
        bodies.append(request.body)
        return request.answer(status) if number == 1 else y

    results = against(refuse, seconds=0.3)
    assert (results.passed, results.stages[0].refused, results.stages[0].right) == (True, 1, len(bodies) - 1)
    assert bodies[0] != bodies[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda request: request.answer(500), "status 500"),
        (lambda request: request.hang_up(), "a dropped connection"),
        (lambda request: request.wfile.write(b"nonsense\r\n") and None, "a response that is not HTTP"),
    ],
)
def test_a_failed_request_fails_the_test_and_the_stage_goes_on(against, fault, cause):
    results = against(lambda request, y, number: fault(request) if number == 1 else y, seconds=0.3)
    assert (results.passed, results.stages[0].failures) == (False, {cause: 1})
    assert results.stages[0].right > 0


def test_a_server_that_closes_each_connection_loses_no_request(against):
    def close(request, y, number):
        ended = request.end_headers
        request.end_headers = lambda: (request.send_header("connection", "close"), ended())
        return y

    assert against(close, concurrency=[2]).passed


@pytest.mark.parametrize("load", [{"concurrency": [3]}, {"rate": [30]}])
def test_requests_to_a_server_that_never_responds_time_out(against, load):
    results = against(lambda *_: None, timeout=0.5, **load)
    stage = results.stages[0]
    assert stage.failures == {"no response within --timeout": 3 - stage.unsent}
    assert not results.passed


def test_a_tester_that_falls_behind_says_so(against, monkeypatch):
    monkeypatch.setattr(Sample, "accepts", lambda *_: time.sleep(0.02) or True)
    results = against(rate=[1000], seconds=0.3)
    assert results.stages[0].tester_is_limit
    assert "the load tester itself was the limit" in results.warnings[0]


def test_a_rate_that_builds_a_backlog_is_not_sustained_though_every_request_is_served(against):
    results = against(one_at_a_time(0.02), rate=[2, 100], seconds=0.5)
    assert [(stage.sustained, stage.right == stage.requests) for stage in results.stages] == [
        (True, True),
        (False, True),
    ]
    assert (results.verdict[0], results.best.level) == ("Overloaded", 2)


def test_walking_clients_call_the_layers_in_order_and_are_not_in_step(against):
    layers = {}

    def note(request, y, number):
        layers.setdefault(request.client_address, []).append(int(re.search(r"layers\.(\d+)", request.path)[1]))
        return y

    names = [*(f"layers.{number}" for number in range(6)), "another"]
    results = against(note, names=names, walk=True, module="layers.*", concurrency=[3], rows=2, seconds=0.3)
    assert sorted(each[0] for each in layers.values()) == [0, 2, 4]
    assert {(b - a) % 6 for each in layers.values() for a, b in pairwise(each)} == {1}
    (stage,) = results.stages
    assert (results.faults, stage.tokens_per_second) == ([], pytest.approx(2 * stage.requests_per_second / 6))
