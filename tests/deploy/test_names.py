"""Every flag, variable and metric that the deployment files name exists."""

import re
from dataclasses import fields

import pytest

from gatedffn.settings import Settings
from support.tools import ROOT

FILES = [path for path in (ROOT / "deploy").rglob("[!.]*") if path.is_file()]
MANUAL = ROOT / "docs/deployment.md"
SETTINGS = [field.name for field in fields(Settings)]
OF_OTHER_PROGRAMS = {
    "NOTES.txt": {"namespace", "output", "decode", "header"},
    "_helpers.tpl": {"reuse-values"},
    "values.yaml": {"set-file"},
    "k6.js": {"no-usage-report", "vus", "duration"},
    "wrk.lua": {"latency"},
}


def named(pattern, paths):
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_flag_exists(path):
    flags = named(r"(?<![\w-])--([a-z][a-z-]+)", [path]) - OF_OTHER_PROGRAMS.get(path.name, set())
    assert flags <= {name.replace("_", "-") for name in SETTINGS}


def test_every_variable_exists():
    variables = named(r"GATEDFFN_(\w+)", [*FILES, MANUAL, ROOT / "Dockerfile"])
    assert {"HOST", "SOURCES"} <= variables <= {"API_KEY", *map(str.upper, SETTINGS)}


def test_every_metric_exists(server):
    server.http.post("/ffn/swiglu", json={"x": [1]})  # a metric with labels appears with its first series
    exported = set(re.findall(r"(?m)^gatedffn_\w+", server.http.get("/metrics").text))
    adapted = {name.removesuffix("_seconds_total") for name in exported}  # as prometheus-adapter renames them
    metrics = named(r"(?<![:\w])gatedffn_\w+", [*FILES, MANUAL])
    assert {"gatedffn_ready", "gatedffn_engine_busy"} <= metrics <= exported | adapted
