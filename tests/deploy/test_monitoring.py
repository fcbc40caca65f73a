import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.tools import ROOT, run_tool

MONITORING = ROOT / "deploy/monitoring"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]


def test_prometheus_accepts_its_configuration_and_the_rules():
    assert f"{len(RULES)} rules found" in run_tool("promtool", "check", "config", MONITORING / "prometheus.yaml").stdout


def test_each_alert_fires_for_its_fault_alone():
    assert all(f'alertname="{rule["alert"]}"' in CASES.read_text() for rule in RULES if "alert" in rule)
    assert "SUCCESS" in run_tool("promtool", "test", "rules", CASES).stdout


def test_every_panel_has_a_value_from_a_real_servers_metrics(server, tmp_path):
    """Two scrapes, with requests between them, are the series on which Prometheus's own engine runs each query."""
    series = {}
    for _ in range(2):
        server.http.post("/ffn/swiglu", json={"x": [1, 2, 3, 4]})
        server.http.post("/ffn/swiglu", json={"x": [1]})
        for family in text_string_to_metric_families(server.http.get("/metrics").text):
            for sample in family.samples:
                labels = "".join(f'{name}="{value}",' for name, value in sample.labels.items())
                series.setdefault(f'{sample.name}{{{labels}service="gatedffn"}}', []).append(f"{sample.value:f}")

    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    queries = [query.replace("$service", ".*").replace("$__rate_interval", "2m") for query in queries]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": " ".join(values)} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": f"group(({query}) >= 0)", "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 1}]}
            for query in queries
        ],
    }
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in run_tool("promtool", "test", "rules", tmp_path / "panels.yaml").stdout


def test_no_panel_covers_another():
    boxes = [panel["gridPos"] for panel in PANELS]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    assert len(cells) == len(set(cells))


def test_the_rules_count_every_route_that_computes_and_no_other(server):
    (pattern,) = re.findall(r'route=~"(.+?)"', RULES[0]["expr"])
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if re.fullmatch(pattern, path)} == {path for path in paths if "post" in paths[path]}
