import base64
import json
from fnmatch import fnmatchcase

import pytest
import yaml

from gatedffn import __version__
from support.checkpoints import write_checkpoint
from support.server import serving
from support.tools import ROOT, run_tool

CHART = ROOT / "deploy/helm"
MONITORING = ROOT / "deploy/monitoring"
EXAMPLES = sorted((CHART / "examples").iterdir())
EVERYTHING = [
    "--set=autoscaling.enabled=true,serviceMonitor.enabled=true,monitoringLabels.release=stack,replicas=2",
    "--set=apiKeySecret=mine,modelCacheClaim=models,storeClaim=store,runtimeClassName=nvidia,nodeSelector.pool=gpu",
    "--set=image.pullSecrets[0].name=registry,env[0].name=HF_TOKEN,env[0].value=token,tolerations[0].key=spot",
    "--set=gpus=2,kernelCacheClaim=kernels,serviceAccountName=reader,podAnnotations.scrape=true",
    "--set=extraVolumes[0].name=weights,extraVolumes[0].persistentVolumeClaim.claimName=weights",
    "--set=extraVolumeMounts[0].name=weights,extraVolumeMounts[0].mountPath=/weights",
    f"--set-file=alerts={MONITORING}/alerts.yaml,dashboard={MONITORING}/dashboard.json",
]


def template(*options, succeeds=True):
    return run_tool("helm", "template", "gatedffn", CHART, *options, succeeds=succeeds)


def render(*options):
    """The chart's objects by their kind."""
    return {each["kind"]: each for each in yaml.safe_load_all(template(*options).stdout) if each}


def pod_and_container(*options):
    pod = render(*options)["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


@pytest.mark.parametrize(
    "options",
    [[], EVERYTHING, *([f"--values={path}"] for path in EXAMPLES)],
    ids=["no values", "everything", *(path.stem for path in EXAMPLES)],
)
def test_the_chart_gives_valid_objects(options, tmp_path):
    rendered = tmp_path / "rendered.yaml"
    rendered.write_text(template(*options).stdout)
    report = run_tool("kubernetes-validate", "--strict", rendered).stdout
    built_in = [kind for kind in render(*options) if kind not in ("ServiceMonitor", "PrometheusRule")]
    assert report.count("passed for resource") == len(built_in)


def test_a_misspelt_value_is_refused():
    assert "replicaCount" in template("--set=replicaCount=3", succeeds=False).stderr


def test_a_pod_asks_for_one_gpu_and_tolerates_its_taint():
    pod, container = pod_and_container("--set=resources.limits.memory=9Gi,tolerations[0].key=spot")
    assert container["resources"]["limits"] == {"memory": "9Gi", "nvidia.com/gpu": 1}
    assert [each["key"] for each in pod["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert "--device=all" in container["args"]
    assert container["image"] == f"gatedffn:{__version__}"


@pytest.mark.parametrize(
    ("values", "gpus", "workers", "cpu"),
    [
        ("workers=null", 1, 2, "3000m"),
        ("gpus=4", 4, 8, "12000m"),
        ("gpus=2,workers=13", 2, 13, "15000m"),
        ("gpus=4,device=cpu", None, 2, "3000m"),
        ("resources.requests.cpu=500m", 1, 2, "500m"),
        ("resources.limits.cpu=16", 1, 2, "3000m"),
        ("resources.limits.cpu=2.5", 1, 2, "2500m"),
        ("resources.limits.cpu=2200m", 1, 2, "2200m"),
    ],
)
def test_the_cpu_request_is_a_core_for_each_worker_and_device_within_the_limit(values, gpus, workers, cpu):
    _, container = pod_and_container(f"--set={values}")
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
    assert f"--workers={workers}" in container["args"]
    assert container["resources"]["requests"]["cpu"] == cpu


def test_an_upgrade_that_reuses_older_values_gets_the_defaults():
    absent = ["gpus", "kernelCacheClaim", "podAnnotations", "serviceAccountName", "extraVolumes", "extraVolumeMounts"]
    assert pod_and_container(*(f"--set={name}=null" for name in absent)) == pod_and_container()


def test_the_pod_gets_the_users_claims_volumes_account_and_annotations():
    pod = render(*EVERYTHING)["Deployment"]["spec"]["template"]
    claims = {volume["name"]: volume["persistentVolumeClaim"]["claimName"] for volume in pod["spec"]["volumes"]}
    mounts = {mount["mountPath"]: claims[mount["name"]] for mount in pod["spec"]["containers"][0]["volumeMounts"]}
    assert mounts == {"/cache/models": "models", "/cache/kernels": "kernels", "/store": "store", "/weights": "weights"}
    assert pod["spec"]["serviceAccountName"] == "reader"
    assert pod["metadata"]["annotations"] == {"scrape": "true"}


def test_the_cpu_profile_names_no_gpu():
    assert "nvidia" not in template(f"--values={CHART}/examples/cpu.yaml").stdout


def test_the_pause_and_the_drain_fit_the_grace_period():
    pod, container = pod_and_container("--set=pauseSeconds=15,drainSeconds=100")
    assert container["lifecycle"]["preStop"]["sleep"]["seconds"] == 15
    assert "--drain-seconds=100" in container["args"]
    assert pod["terminationGracePeriodSeconds"] > 15 + 100 + 1


def test_a_pod_is_the_images_user_with_a_volume_wherever_the_image_writes():
    pod, container = pod_and_container()
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**pod["securityContext"]) in dockerfile
    assert f"\nVOLUME {' '.join(mount['mountPath'] for mount in container['volumeMounts'])}\n" in dockerfile
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert pod["enableServiceLinks"] is False


def test_each_installation_gets_a_key_of_its_own():
    first, second = (render()["Secret"] for _ in range(2))
    assert first["data"] != second["data"]
    assert len(base64.b64decode(first["data"]["api-key"])) >= 32
    (variable,) = pod_and_container()[1]["env"]
    assert variable["valueFrom"]["secretKeyRef"] == {"name": first["metadata"]["name"], "key": "api-key"}


def test_the_users_secret_replaces_the_generated_one():
    assert "Secret" not in render(*EVERYTHING)
    assert pod_and_container(*EVERYTHING)[1]["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "mine"


def test_the_autoscaler_owns_the_replica_count_and_follows_busy_time():
    objects = render(*EVERYTHING)
    assert "replicas" not in objects["Deployment"]["spec"]
    scaler = objects["HorizontalPodAutoscaler"]["spec"]
    assert scaler["minReplicas"] == 2
    targets = {each["pods"]["metric"]["name"]: each["pods"]["target"]["averageValue"] for each in scaler["metrics"]}
    assert targets == {"gatedffn_engine_busy": "1400m", "gatedffn_worker_busy": "2800m"}  # 70% of 2 GPUs, 4 workers


def test_every_selector_finds_its_target():
    objects = render(*EVERYTHING)
    pod_labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    service, monitor = objects["Service"], objects["ServiceMonitor"]
    assert service["spec"]["selector"].items() <= pod_labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"].items() <= pod_labels
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "gatedffn"
    assert monitor["metadata"]["labels"]["release"] == "stack"


def test_the_alerts_and_the_dashboard_arrive_unchanged():
    objects = render(*EVERYTHING)
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((MONITORING / "alerts.yaml").read_text())
    assert objects["ConfigMap"]["data"]["gatedffn.json"] == (MONITORING / "dashboard.json").read_text()


def test_the_layer_examples_hold_each_layer_once():
    releases = [yaml.safe_load(path.read_text())["only"] for path in EXAMPLES if path.stem.startswith("layers")]
    names = [f"model.layers.{layer}.mlp" for layer in range(80)]
    held = [[name for name in names if any(fnmatchcase(name, glob) for glob in only)] for only in releases]
    assert held == [names[:40], names[40:]]


def test_a_pods_arguments_start_a_server_that_passes_its_probes(tmp_path):
    model = write_checkpoint(tmp_path / "my model", "qwen2", num_hidden_layers=12)
    _, container = pod_and_container(
        f"--values={CHART}/examples/layers-0-39.yaml",
        f"--values={CHART}/examples/cpu.yaml",
        f"--set-json=sources={json.dumps([str(model)])}",
        "--set=flags={--max-memory=2GiB}",
    )
    command, *arguments = container["args"]
    assert command == "serve"
    with serving(*arguments, key="key") as server:
        assert server.metric("modules") == 12
        assert server.metric("workers") == 2
        assert server.metric("held_bytes_limit") == 2 << 30
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            response = server.http.get(container[probe]["httpGet"]["path"], headers={"authorization": ""})
            assert response.status_code == 200
