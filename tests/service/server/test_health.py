import re

import pytest
import torch

import gatedffn
from support.server import assert_error

FUSED = "triton" if torch.cuda.is_available() else "cpu"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def test_health_names_a_fused_back_end(resident):
    facts = {"status": "ok", "device": DEVICE, "backend": FUSED, "modules": 5, "version": gatedffn.__version__}
    limits = {"max_body": 256 << 20, "max_json_body": 64 << 20, "max_memory": 1 << 30, "max_flops": 2e13}
    more = {"devices": [DEVICE], "workers": 2, "limits": limits, "warnings": []}
    assert resident.http.get("/health").json() == facts | more
    assert resident.http.get("/health/live").json() == resident.http.get("/health/ready").json() == {"status": "ok"}


def test_modules_are_described_with_the_back_end_that_serves_each(resident):
    listed = {each["name"]: each for each in resident.http.get("/modules").json()["modules"]}
    assert listed["biased"] == resident.http.get("/modules/biased").json()
    assert listed["biased"].pop("bytes") >= 2 * (2 * 33 * 70 + 70 * 9)
    assert len({each.pop("digest") for each in listed.values()}) == 5
    assert listed["biased"] == {
        **dict.fromkeys(("limit", "experts", "expert_ids", "top_k", "revision")),
        "clamp": "gate",
        "up_offset": 0,
        "format": "float16",
        "engine": 0,
        "name": "biased",
        "variant": "swiglu",
        "activation": "silu",
        "gated": True,
        "d_model": 33,
        "d_ff": 70,
        "d_out": 9,
        "dtype": "float16",
        "device": DEVICE,
        "backend": FUSED,
    }
    assert listed["double"]["backend"] == "torch"


def test_metrics_count_requests_rows_and_errors(resident):
    names = ["requests_total", "batch_rows_sum", "batch_requests_sum", "queue_seconds_count", "compute_seconds_count"]

    def read():
        return [resident.metric(name, **({"route": "/ffn"} if name == names[0] else {})) for name in names]

    before, busy = read(), resident.metric("engine_busy_seconds_total")
    errors = resident.metric("refusals_total", cause="invalid")
    resident.compute("/ffn", {"x": torch.ones(7, 96)}, module="wide")
    resident.http.post("/ffn", json={})
    assert [now - then for now, then in zip(read(), before, strict=True)] == [2, 7, 1, 1, 1]
    assert resident.metric("refusals_total", cause="invalid") == errors + 1
    assert resident.metric("engine_busy_seconds_total") > busy
    assert resident.metric("device_memory_bytes") > resident.metric("module_bytes") > 0
    assert all(line.startswith(("#", "gatedffn_")) for line in resident.http.get("/metrics").text.splitlines())


def test_unknown_paths_and_names_add_no_series(demo):
    def wander(numbers):
        for number in numbers:
            assert_error(demo.http.get(f"/{number}"), 404, "there is no GET")
            assert_error(demo.http.post(f"/ffn/{number}"), 404, "no activation")
            assert_error(demo.http.get(f"/modules/{number}"), 404, "no module")
        demo.http.get("/metrics")
        return len(demo.http.get("/metrics").text.splitlines())

    assert wander(range(1)) == wander(range(1, 700))


def test_a_wrong_method_names_the_right_one(demo):
    response = demo.http.get("/ffn/swiglu")
    assert_error(response, 405, "there is no GET '/ffn/swiglu'")
    assert response.headers["allow"] == "POST"


def test_responses_carry_their_timing_and_a_request_id(demo):
    def headers(**sent):
        return demo.http.post("/ffn/swiglu", json={"x": [1, 2, 3, 4]}, headers=sent).headers

    assert re.fullmatch(r"queue;dur=[\d.]+, compute;dur=[\d.]+", headers()["server-timing"])
    assert headers()["x-request-id"] != headers()["x-request-id"]
    assert headers(**{"x-request-id": "trace-7"})["x-request-id"] == "trace-7"
    assert "<" not in headers(**{"x-request-id": "<script>"})["x-request-id"]


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_response_with_no_body_still_arrives(demo, connection):
    response = demo.http.head("/health", headers={"connection": connection}, timeout=10)
    assert (response.status_code, response.content) == (200, b"")
