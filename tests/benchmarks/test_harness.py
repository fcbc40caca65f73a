"""The harness on gatedffn alone. No speed is asserted."""

import re
from xml.etree import ElementTree

import pytest
from benchmarks.layers import Layer
from benchmarks.serving import chart, comparison, tuning
from benchmarks.serving.contenders import CELLS, PEERS, US, Cell, request_for

from benchmarks import wrk
from support.tools import find_tool

SIZE = "24x40"


@pytest.fixture(scope="module")
def served():
    find_tool("wrk")
    layer = Layer.seeded(SIZE)
    with layer.served() as server:
        yield layer, server


def rates(**per_second):
    return {name.replace("_", "-"): wrk.Rate(rate, 0.001, 0, 0) for name, rate in per_second.items()}


def test_a_run_gives_a_table_and_a_chart():
    find_tool("wrk")
    cell = Cell(SIZE, 1, "JSON", 64)
    results = comparison.compare([US], [cell], seconds=1, repeats=1)
    rate = results[cell][US]
    assert rate.per_second > 0
    assert rate.failures == 0
    assert f"| 24×40, 1, JSON, 64 | {rate.per_second:,.0f} (" in comparison.report(results)
    assert f"{rate.per_second:,.0f}" in ElementTree.fromstring(chart.draw(results)).itertext()


def test_a_wrong_response_stops_the_run(served):
    layer, server = served
    x = layer.rows(3)
    request, y = request_for(US, "binary", x), layer.exact(x)[0]
    wrk.check(US, server, request, y)
    with pytest.raises(RuntimeError, match=r"off by 1\.0e-04"):
        wrk.check(US, server, request, y * 1.0001)


def test_errors_are_not_counted_as_successes(served):
    layer, server = served
    request = request_for(US, "binary", layer.rows(1))._replace(paths=["/ffn?module=a", "/ffn?module=b"])
    rate = wrk.measure(server, request, clients=2, seconds=1)
    assert rate.per_second == 0
    assert rate.failures > 0


def test_each_ratio_is_against_the_best_of_its_group():
    results = {
        CELLS[0]: rates(gatedffn=800, triton_torch=100, mosec_eager=50, mosec_onnx=400),
        CELLS[1]: rates(gatedffn=800, triton_torch=100, mosec_eager=400, mosec_onnx=1600),
    }
    *_, mean, worst = comparison.report(results).splitlines()
    assert re.findall(r"[\d.]+", mean) == ["5.66", "4.00", "1.00"]
    assert re.findall(r"[\d.]+", worst) == ["2.00", "2.00", "0.50"]


def test_every_tuned_peer_has_a_setting_for_every_cell():
    assert set(tuning.read_settings()) == {(name, cell) for name in PEERS if name != "fastapi" for cell in CELLS}
