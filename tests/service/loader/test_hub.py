"""Models on the hub: which commit is served, what is downloaded, and what happens when the hub fails."""

import json
import logging
import shutil

import huggingface_hub.hf_api
import pytest

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from gatedffn.loader import hub as hub_module
from support.hub import NEW, OLD, REPO, running_hub
from support.llama import assert_loads, save_llama
from support.server import serving

INDEX = "model.safetensors.index.json"
WAYS_OUT = f"set HF_HUB_OFFLINE=1, or name its commit, as in {REPO}@{OLD}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub.old` is at main, and `hub.new` is a later commit. Retries take a hundredth of their time."""
    with running_hub(tmp_path) as hub:
        hub.old, hub.new = (save_llama(tmp_path / commit, seed, True) for seed, commit in enumerate((OLD, NEW)))
        constants, template = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub_module, "FIRST_PAUSE_SECONDS", 0.005)
        yield hub


@pytest.fixture
def pushed(hub):
    """The old commit is in the cache, and main has moved on."""
    assert_loads(find_modules([REPO]), hub.old)
    hub.refs["main"] = NEW
    return hub


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def once_for_each_file(fault):
    seen = set()
    return lambda name: None if name in seen else seen.add(name) or fault


def test_only_the_shards_of_chosen_modules_are_downloaded_and_only_on_loading(hub):
    shards = json.loads((hub.root / OLD / INDEX).read_text())["weight_map"]
    needed = {shard for tensor, shard in shards.items() if ".1.mlp." in tensor}
    (module,) = find_modules([REPO], only=["*.1.mlp"])
    assert (hub.downloaded, hub.peeked) == ({"config.json", INDEX}, needed)
    assert module.load().spec == module.shapes.spec
    assert hub.downloaded == {"config.json", INDEX} | needed


def test_a_revision_is_a_branch_a_tag_or_a_commit_and_the_commit_is_reported(hub, caplog):
    hub.refs["v2"] = NEW
    for source, commit, tensors in (("@v2", NEW, hub.new), (f"@{NEW}", NEW, hub.new), ("", OLD, hub.old)):
        with caplog.at_level(logging.INFO, "gatedffn"):
            modules = find_modules([REPO + source])
        assert f"{REPO}{source} is commit {commit}" in caplog.text
        assert {module.revision for module in modules} == {commit}
        assert_loads(modules, tensors)


def test_a_push_between_finding_and_loading_does_not_mix_two_versions(hub):
    modules = find_modules([REPO])
    hub.refs["main"] = NEW
    assert_loads(modules, hub.old)


@pytest.mark.parametrize("fault", [(429, {}), (503, {}), "hang up"])
def test_a_transient_error_is_retried_on_every_request(pushed, fault):
    pushed.fault = once_for_each_file(fault)
    modules = find_modules([REPO])
    pushed.fault = once_for_each_file(fault)
    assert_loads(modules, pushed.new)


def test_one_503_does_not_stop_a_start_with_an_empty_cache(hub):
    hub.fault = once_for_each_file((503, {}))
    assert_loads(find_modules([REPO]), hub.old)


@pytest.mark.parametrize(
    "fault", [(401, {}), (403, {"X-Error-Code": "GatedRepo"}), (429, {}), (429, {"Retry-After": "300"}), (503, {})]
)
@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_an_error_from_the_hub_never_leads_to_an_older_commit(pushed, monkeypatch, fault, ending):
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", 0.05)
    pushed.fault = lambda name: fault if name.endswith(ending) else None
    with pytest.raises(SetupError, match=WAYS_OUT):
        find_modules([REPO])
    assert_loads(find_modules([f"{REPO}@{OLD}"]), pushed.old)
    go_offline(monkeypatch)
    assert_loads(find_modules([REPO]), pushed.old)


def test_a_download_does_not_wait_for_as_long_as_the_hub_asks(pushed):
    modules = find_modules([REPO])
    pushed.fault = lambda _: (429, {"Retry-After": "300"})
    with pytest.raises(SetupError, match=f"responded with 429.* {WAYS_OUT}"):
        modules[0].load()


def test_a_hub_that_cannot_be_reached_falls_back_with_a_warning(pushed, caplog):
    pushed.stop()
    modules = find_modules([REPO])
    assert_loads(modules, pushed.old)
    assert modules[0].revision == OLD
    assert [each.levelname for each in caplog.records if "cannot be reached" in each.message] == ["WARNING"]


@pytest.mark.parametrize("loaded", [0, 1])
def test_an_offline_start_takes_the_last_commit_that_was_loaded_in_full(pushed, monkeypatch, loaded):
    for module in find_modules([REPO])[:loaded]:
        module.load()
    go_offline(monkeypatch)
    assert_loads(find_modules([REPO]), pushed.old)


def test_an_offline_start_takes_a_newer_commit_once_that_has_been_loaded(pushed, monkeypatch):
    assert_loads(find_modules([REPO]), pushed.new)
    go_offline(monkeypatch)
    assert_loads(find_modules([REPO]), pushed.new)


def test_a_commit_counts_as_loaded_when_several_engines_share_its_modules(pushed, monkeypatch):
    for engine, modules in enumerate([find_modules([REPO]), find_modules([REPO])]):
        modules[engine].load()
    go_offline(monkeypatch)
    assert_loads(find_modules([REPO]), pushed.new)


def test_an_offline_start_names_the_other_commits_when_another_program_has_moved_the_branch(pushed, monkeypatch):
    huggingface_hub.hf_hub_download(REPO, "config.json")
    go_offline(monkeypatch)
    with pytest.raises(SetupError, match=f"the cached copy of {REPO} .* also holds {REPO}@{OLD}"):
        find_modules([REPO])


def test_an_offline_start_says_which_shard_is_not_in_the_cache(hub, monkeypatch):
    find_modules([REPO], only=["*.0.mlp"])[0].load()
    go_offline(monkeypatch)
    assert len(find_modules([REPO], only=["*.0.mlp"])) == 1
    with pytest.raises(SetupError, match=f"the cached copy of {REPO} is missing the shard"):
        find_modules([REPO])


def test_a_model_in_a_subfolder_is_named_and_served_by_that_name(hub, monkeypatch):
    shutil.rmtree(hub.root / OLD)
    tensors = save_llama(hub.root / OLD / "text_encoder", sharded=True)
    with pytest.raises(SetupError, match=f"give the subfolder that holds the model: {REPO}/text_encoder@main$"):
        find_modules([f"{REPO}@main"])
    assert_loads(find_modules([f"{REPO}/text_encoder@main"]), tensors)
    go_offline(monkeypatch)
    assert_loads(find_modules([f"{REPO}/text_encoder/"]), tensors)


def test_of_two_saves_in_a_repository_either_can_be_named(hub):
    single = save_llama(hub.root / "single", seed=7)
    shutil.copy(hub.root / "single" / "model.safetensors", hub.root / OLD)
    with pytest.raises(SetupError, match=f"give {REPO}/model.safetensors or {REPO}/{INDEX}"):
        find_modules([REPO])
    assert_loads(find_modules([f"{REPO}/model.safetensors"]), single)
    assert_loads(find_modules([f"{REPO}/{INDEX}"]), hub.old)


@pytest.mark.parametrize(
    ("source", "fault", "message"),
    [
        ("models/lama", None, "no such file or folder here, and no such model on the hub"),
        (f"{REPO}@v9", None, "no such branch, tag or commit"),
        (f"{REPO}/encoder", None, f"{REPO} has no folder 'encoder'"),
        (f"{REPO}/other.safetensors", None, "has no 'other.safetensors'"),
        (REPO, (403, {"X-Error-Code": "GatedRepo"}), "is gated: .* HF_TOKEN"),
        (REPO, (503, {"Retry-After": "60"}), "responded with 503.* HF_HUB_OFFLINE=1 or @commit"),
    ],
)
def test_the_hubs_errors_are_explained_in_one_line(hub, source, fault, message):
    hub.fault = lambda _: fault
    with pytest.raises(SetupError, match=message) as caught:
        find_modules([source])
    assert "\n" not in str(caught.value)


def test_a_repository_of_pickles_is_refused_without_downloading_them(hub):
    for path in (hub.root / OLD).glob("model*"):
        path.replace(hub.root / OLD / "pytorch_model.bin")
    with pytest.raises(SetupError, match="only pickled weights"):
        find_modules([REPO])
    assert hub.downloaded == {"config.json"}


def test_a_server_waits_out_a_busy_hub_and_gives_the_commit(pushed):
    faults = [(429, {})]
    pushed.fault = lambda _: faults and faults.pop()
    env = {"HF_ENDPOINT": pushed.url, "HF_HUB_CACHE": str(pushed.root / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with serving(REPO, env=env) as server:
        assert {each["revision"] for each in server.http.get("/modules").json()["modules"]} == {NEW}
        assert "responded with 429; trying again" in server.log
        assert f"is commit {NEW}" in server.log
