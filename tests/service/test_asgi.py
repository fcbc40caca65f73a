"""`create_app`, under a test client and under a plain uvicorn."""

import os
import subprocess
import sys

import httpx
import psutil
import pytest
import torch
from fastapi.testclient import TestClient

import gatedffn
from gatedffn.errors import SetupError
from support.maths import expected_ffn, random_rows
from support.server import assert_error, assert_served_close, is_running, wait_until


def test_a_test_client_starts_and_stops_the_engine(module_files, module_contents, monkeypatch):
    monkeypatch.setenv("GATEDFFN_MAX_BODY", "1KiB")
    app, x, before = gatedffn.create_app(str(module_files["wide"])), random_rows(2, 96), psutil.Process().children()
    assert_error(TestClient(app).get("/health"), 503, "lifespan has not run")
    with TestClient(app) as client:
        (engine,) = set(psutil.Process().children()).difference(before)
        y = client.post("/ffn/swiglu", json={"x": x.tolist()}).json()["y"]
        assert_served_close(torch.tensor(y), expected_ffn(module_contents["wide"][0], "silu", x)[0])
        assert client.get("/health").json()["limits"]["max_body"] == 1024
        assert_error(client.get("/modules", headers={"host": "site.test"}), 403, "only its own machine")
        assert_error(client.get("http://192.0.2.7/modules", headers={"host": "localhost"}), 403, "only on loopback")
        engine.kill()
        wait_until(lambda: client.get("/health/live").status_code == 503)
    assert not is_running(engine)


def test_no_root_path_gets_a_request_past_the_key(monkeypatch):
    monkeypatch.setenv("GATEDFFN_API_KEY", "sesame")
    app = gatedffn.create_app("random:swiglu:4x8")
    with TestClient(app) as client:
        for app.root_path in ("/", "/mod", "/ff", "/api"):
            for method, path in (("GET", "/modules"), ("DELETE", "/modules/a"), ("POST", "/ffn"), ("GET", "/v2")):
                assert client.request(method, path).status_code == 401


def test_a_mistake_in_the_arguments_or_the_sources_is_raised():
    with pytest.raises(SetupError, match="not a size"):
        gatedffn.create_app("--max-body=lots")
    with pytest.raises(SetupError, match="no/such/folder"), TestClient(gatedffn.create_app("./no/such/folder")):
        pass


def test_it_runs_under_a_plain_uvicorn_and_behind_a_prefix(tmp_path):
    path = tmp_path / "socket"
    command = [sys.executable, "-m", "uvicorn", "--factory", "gatedffn:create_app", "--uds", path, "--root-path=/ffn"]
    options = {"env": os.environ | {"GATEDFFN_SOURCES": "random:geglu:4x8"}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--http=h11", "--loop=asyncio", "--no-access-log"], **options) as process:
        try:
            wait_until(path.exists, 120)
            with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost") as client:
                assert client.post("/ffn/geglu/", json={"x": [0] * 4}).json()["y"] == [0] * 4
                assert "error" in client.get("/v2/models/absent").json()
            children = psutil.Process(process.pid).children()
        finally:
            process.terminate()
    assert not any(map(is_running, children))
