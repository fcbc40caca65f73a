"""The hub, played by a small server on loopback so that every request for a file can be seen."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from gatedffn.errors import SetupError
from gatedffn.loader import find_modules
from support.checkpoints import assert_blocks_match, load_model, tiny_model, write_checkpoint

REPO = "acme/tiny"
INDEX = "model.safetensors.index.json"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """The two routes that are used: a model's listing, and its files."""

    def do_GET(self):
        path = urlsplit(self.path).path
        repo, _, rest = path.removeprefix("/api/models").partition("/resolve/" if "/resolve/" in path else "/revision/")
        revision, _, name = (rest or "main").partition("/")
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / commit
        if self.server.refusal or repo != f"/{REPO}":
            self.answer(*self.server.refusal or (401, {"X-Error-Code": "RepoNotFound"}))
        elif not folder.is_dir():
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            siblings = [{"rfilename": each.name} for each in folder.iterdir()]
            self.answer(200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())
        else:
            self.send_file(name, (folder / name).read_bytes(), commit)

    do_HEAD = do_GET

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.server.peeked.add(name)
            self.answer(206, headers, content[first : last + 1])
        else:
            self.server.downloaded.update([name] if self.command == "GET" else [])
            self.answer(200, headers, content)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / COMMITS["main"], max_shard_size=2000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.refusal, server.peeked, server.downloaded = tmp_path, None, set(), set()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_only_the_shards_of_chosen_blocks_are_downloaded_and_only_on_loading(hub):
    shards = json.loads((hub.root / COMMITS["main"] / INDEX).read_text())["weight_map"]
    needed = {shard for tensor, shard in shards.items() if ".1.mlp." in tensor}
    (block,) = find_modules([REPO], only=["*.1.mlp"])
    assert (hub.downloaded, hub.peeked) == ({"config.json", INDEX}, needed)
    assert block.load().spec == block.shapes.spec
    assert hub.downloaded == {"config.json", INDEX} | needed


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    tagged = write_checkpoint(hub.root / COMMITS["v1"], "gpt2")
    for revision in ("v1", COMMITS["v1"]):
        assert_blocks_match(find_modules([f"{REPO}@{revision}"]), load_model(tagged))
    assert_blocks_match(find_modules([REPO]), load_model(hub.root / COMMITS["main"]))


def test_a_push_between_finding_and_loading_does_not_mix_two_versions(hub, monkeypatch):
    model, blocks = load_model(hub.root / COMMITS["main"]), find_modules([REPO])
    tiny_model("llama", d_ff=20).save_pretrained(hub.root / COMMITS["v1"], max_shard_size=2000)
    monkeypatch.setitem(COMMITS, "main", COMMITS["v1"])
    assert_blocks_match(blocks, model)


@pytest.mark.parametrize("outage", ["offline mode", "hub down"])
def test_what_is_in_the_cache_is_served_without_the_hub(hub, monkeypatch, outage):
    before = find_modules([REPO], only=["*.0.mlp"])[0].load()
    hub.refusal = (503, {})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline mode")
    assert find_modules([REPO], only=["*.0.mlp"])[0].load().up.weight.equal(before.up.weight)
    with pytest.raises(SetupError, match=r"the cached copy of acme/tiny .* is missing the shard"):
        find_modules([REPO])


@pytest.mark.parametrize(
    ("source", "refusal", "message"),
    [
        ("models/lama", None, "no such file or folder here, and no such model on the hub"),
        (f"{REPO}@v9", None, "no such branch, tag or commit"),
        (REPO, (403, {"X-Error-Code": "GatedRepo"}), "is gated: .* HF_TOKEN"),
        (REPO, (503, {}), "no such file or folder here, and .* the hub .*503"),
    ],
)
def test_the_hubs_refusals_are_explained_in_one_line(hub, source, refusal, message):
    hub.refusal = refusal
    with pytest.raises(SetupError, match=message) as caught:
        find_modules([source])
    assert "\n" not in str(caught.value)


def test_a_repository_of_pickles_is_refused_without_downloading_them(hub):
    folder = write_checkpoint(hub.root / COMMITS["v1"], "llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="only pickled weights"):
        find_modules([f"{REPO}@v1"])
    assert hub.downloaded == {"config.json"}
