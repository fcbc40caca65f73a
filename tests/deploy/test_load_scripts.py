import pytest

from support.server import serving
from support.tools import run_tool

ROWS = 3


def k6(server, key="open-sesame", succeeds=True, **variables):
    env = {"URL": server.url, "GATEDFFN_API_KEY": key, "K6_NO_USAGE_REPORT": "true", **variables}
    options = ["--quiet", "--address=127.0.0.1:0", "--vus=2", "--iterations=40"]
    return run_tool("k6", "run", *options, "deploy/load/k6.js", env=env, succeeds=succeeds, timeout=60)


def wrk(server, *arguments, succeeds=True):
    options = ["-t1", "-c2", "-d1s", "--timeout=30s", "-s", "deploy/load/wrk.lua"]
    url, env = f"{server.url}/ffn?module=demo.swiglu", {"GATEDFFN_API_KEY": "open-sesame"}
    return run_tool("wrk", *options, url, "--", *arguments, env=env, succeeds=succeeds, timeout=60)


def served(server):
    return server.metric("batch_requests_sum"), server.metric("batch_rows_sum")


@pytest.mark.parametrize("variables", [{"ENCODING": "json"}, {"MODULE": "demo.swiglu"}], ids=["json", "binary"])
def test_k6_finds_the_shape_and_sends_rows(server, variables):
    requests, rows = served(server)
    k6(server, ROWS=str(ROWS), **variables)
    assert served(server) == (requests + 40, rows + 40 * ROWS)


def test_k6_calls_one_expert_of_a_mixture():
    with serving("random:swiglu:8x16x4") as server:
        k6(server)
        assert served(server) == (40, 40)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"URL": ""}, "address"), ({"key": "wrong"}, "key is wrong"), ({"MODULE": "demo.swiglue"}, "did you mean")],
)
def test_k6_stops_at_a_mistake_and_names_it(server, mistake, message):
    assert message in k6(server, succeeds=False, **mistake).stderr


@pytest.mark.parametrize("encoding", ["json", "binary"])
def test_wrk_sends_rows(server, encoding):
    before = served(server)
    wrk(server, 4, ROWS, encoding)
    requests, rows = (after - earlier for after, earlier in zip(served(server), before, strict=True))
    assert rows / requests == pytest.approx(ROWS, rel=0.1)  # wrk leaves its last requests in flight


def test_wrk_fails_when_its_requests_are_refused(server):
    assert "failures in" in wrk(server, 5, succeeds=False).stderr
