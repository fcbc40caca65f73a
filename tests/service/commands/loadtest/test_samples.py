import numpy as np
import pytest

from gatedffn.errors import APIError


def spoil(value):
    def change(y):
        y[-1, 0] = value(y[-1])
        return y

    return change


@pytest.mark.parametrize("encoding", ["binary", "json"])
@pytest.mark.parametrize(
    "change",
    [
        spoil(lambda row: row[0] + 3e-5 * np.linalg.norm(row)),
        spoil(lambda row: np.nan),
        lambda y: y[::-1].copy(),
        lambda y: y[:1],
        lambda y: y[None],
    ],
    ids=["just past the tolerance", "NaN", "rows swapped", "rows missing", "another shape"],
)
def test_one_wrong_response_fails_the_test(against, change, encoding):
    results = against(lambda _, y, number: change(y) if number == 1 else y, rows=50, encoding=encoding)
    assert (results.passed, results.stages[0].wrong) == (False, 1)
    assert "were wrong" in results.faults[0]


def test_the_response_to_another_request_is_wrong(against):
    ys = []

    def previous(request, y, number):
        ys.append(y)
        return ys[max(0, number - 2)]

    stage = against(previous, rate=[50]).stages[0]
    assert stage.right == 1
    assert stage.wrong > 0


def test_an_undecodable_response_is_wrong(against):
    stage = against(lambda request, *_: request.answer(200, b"<html>")).stages[0]
    assert stage.right == 0 < stage.wrong


@pytest.mark.parametrize("encoding", ["binary", "json"])
@pytest.mark.parametrize(
    ("device", "error", "passes"), [("cpu", 1.5e-5, True), ("cuda:0", 1.5e-4, True), ("cuda:0", 3e-4, False)]
)
def test_bits_may_vary_under_load_within_the_promised_accuracy(against, device, error, passes, encoding):
    results = against(lambda _, y, n: y * np.float32(1 + error), described={"device": device}, encoding=encoding)
    assert results.passed == passes


def test_an_idle_response_of_the_wrong_shape_stops_the_test(against):
    with pytest.raises(APIError, match="not 1 × 5 finite numbers"):
        against(described={"d_out": 5})


def test_every_row_sent_is_different(against):
    rows = []

    def note(request, y, number):
        rows.extend(map(tuple, y.tolist()))
        return y

    results = against(note, rows=3, rate=[100], seconds=0.2)
    assert len(set(rows)) == 3 * min(results.distinct_requests, results.stages[0].right) > 3
