import json
from pathlib import Path

import pytest
import yaml

from gatedffn.settings import Settings
from support.tools import ROOT, run_tool

SECRETS = {"GATEDFFN_API_KEY": "key", "GRAFANA_PASSWORD": "password"}


def config(*overlays, env=SECRETS, succeeds=True):
    files = [f"--file=deploy/{name}" for name in ("compose.yaml", *overlays)]
    return run_tool(
        "docker-compose", "--env-file=/dev/null", *files, "config", "--format=json", env=env, succeeds=succeeds
    )


def services(*overlays, **env):
    return json.loads(config(*overlays, env=SECRETS | env).stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    assert missing in config(env=SECRETS | {missing: ""}, succeeds=False).stderr


def test_every_port_is_published_on_loopback_alone():
    assert [port["host_ip"] for service in services().values() for port in service["ports"]] == ["127.0.0.1"] * 3


def test_the_server_gets_a_gpu_the_users_sources_and_time_to_drain():
    server = services(GATEDFFN_SOURCES="a/b c=d/e")["gatedffn"]
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert server["environment"]["GATEDFFN_SOURCES"] == "a/b c=d/e"
    assert int(server["stop_grace_period"].removesuffix("s")) > Settings().drain_seconds + 1


@pytest.mark.parametrize(("env", "count"), [({}, 1), ({"GPUS": "2"}, 2), ({"GPUS": "all"}, -1)])
def test_the_server_uses_as_many_gpus_as_it_is_given(env, count):
    server = services(**env)["gatedffn"]
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["count"] == count
    assert server["environment"]["GATEDFFN_DEVICE"] == "all"


def test_the_cpu_overlay_asks_for_no_gpu():
    server = services("compose.cpu.yaml")["gatedffn"]
    assert "deploy" not in server
    assert server["environment"]["GATEDFFN_DEVICE"] == "cpu"


def test_the_mounted_files_exist_and_find_each_other():
    found = services()
    mounts = [volume for service in found.values() for volume in service["volumes"] if volume["type"] == "bind"]
    files = {Path(mount["target"]): yaml.safe_load(Path(mount["source"]).read_text()) for mount in mounts}

    prometheus = files[Path("/etc/prometheus/prometheus.yml")]
    assert all(Path("/etc/prometheus", name) in files for name in prometheus["rule_files"])
    (target,) = prometheus["scrape_configs"][0]["static_configs"][0]["targets"]
    assert target == f"gatedffn:{found['gatedffn']['ports'][0]['target']}"

    (provider,) = files[Path("/etc/grafana/provisioning/dashboards/gatedffn.yaml")]["providers"]
    home = Path(found["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == Path(provider["options"]["path"])
    assert files[home] == json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
