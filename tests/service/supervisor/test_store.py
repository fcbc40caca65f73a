import json
import os
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save

from support.maths import expected_ffn, random_rows, random_tensors
from support.server import assert_error, assert_served_close, serving, wait_until

KEY = "open-sesame"
FIXED = "cli=random:swiglu:4x8"
FILE_LIMIT = 32 << 20
X = random_rows(3, 16)


def version(seed, d_ff=24):
    """A module file, and its output for X."""
    tensors = random_tensors(16, d_ff, biases=True, seed=seed)
    return save(tensors, {"activation": "silu"}), expected_ffn(tensors, "silu", X)[0]


def output(server, name):
    return server.compute("/ffn", {"x": X}, module=name)["y"]


def serves(server, name, expected):
    if server.http.get(f"/modules/{name}").status_code == 404:
        return expected is None
    return expected is not None and torch.allclose(output(server, name).double(), expected, atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "modules"


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        FIXED, "--store", folder, "--store-poll-seconds=0.05", "--max-upload=40MiB", "--workers=2", key=KEY
    ) as server:
        for worker in server.children("server"):  # as if the disk were full
            worker.rlimit(resource.RLIMIT_FSIZE, (FILE_LIMIT, FILE_LIMIT))
        yield server


@pytest.fixture(scope="module")
def replica(folder):
    with serving("--store", folder, "--store-poll-seconds=0.05", "--log-format=json", "--access-log") as server:
        yield server


def test_put_replace_and_delete_reach_a_replica(server, replica):
    for seed, status in ((1, 201), (2, 200)):
        body, expected = version(seed)
        response = server.http.put("/modules/shared.ffn-1", content=body)
        assert (response.status_code, response.json()["variant"]) == (status, "swiglu")
        assert_served_close(output(server, "shared.ffn-1"), expected)
        wait_until(lambda expected=expected: serves(replica, "shared.ffn-1", expected))
    assert server.http.delete("/modules/shared.ffn-1").status_code == 204
    assert serves(server, "shared.ffn-1", None)
    wait_until(lambda: serves(replica, "shared.ffn-1", None))
    assert_error(server.http.delete("/modules/shared.ffn-1"), 404, "the store has no module")


def test_a_stored_file_carries_its_format_version_and_activation(server, folder):
    tensors = random_tensors(16, 50_000)  # long enough to be written in several pieces
    assert server.http.put("/modules/bare?activation=geglu", content=save(tensors)).status_code == 201
    with safe_open(folder / "bare.safetensors", "pt") as file:
        assert file.metadata() == {"format_version": "1", "activation": "geglu"}
        assert all(torch.equal(file.get_tensor(name), tensor) for name, tensor in tensors.items())


def test_a_version_1_file_opens(server, folder):
    (folder / "v1.safetensors").write_bytes(Path(__file__).with_name("module-v1.safetensors").read_bytes())
    wait_until(lambda: server.http.get("/modules/v1").is_success)
    # w_gate [[1], [0]], w_up [[2], [0]], w_down [[1, −1]], b_down [10, 20], leaky_relu with alpha 0.5
    assert server.http.post("/ffn?module=v1", json={"x": [-3, 7]}).json()["y"] == [19, 11]


@pytest.mark.parametrize(
    ("query", "body", "status", "message"),
    [
        ("", lambda: b"", 400, "too few"),
        ("", lambda: version(4)[0][:-5], 400, "is cut"),
        ("", lambda: save(random_tensors(4, 8)), 422, "^the body does not name its activation"),
        ("", lambda: save({"w_up": torch.ones(2, 2)}, {"activation": "relu"}), 422, "w_down .* is missing"),
        ("", lambda: save(random_tensors(4, 8), {"activation": "silu", "format_version": "2"}), 422, "format_version"),
        ("?activation=gelu", lambda: version(4)[0], 422, "is for 'gelu', but the body's metadata says 'silu'"),
        ("?activation=swiglu", lambda: save(random_tensors(4, 8, gated=False), {"activation": "silu"}), 422, "w_gate"),
        ("", lambda: version(4)[0].replace(b'"activation":"silu"', b'"a":"\\ud800"       '), 400, "surrogate"),
        ("?activation=swigloo", lambda: version(4)[0], 404, "try swiglu"),
        ("", lambda: version(4, 180_000)[0], 507, "cannot be written: File too large"),
        ("", lambda: version(4, 250_000)[0], 413, "--max-upload"),
    ],
)
def test_a_failed_write_leaves_the_old_module_and_no_temporary_file(server, folder, query, body, status, message):
    good, expected = version(3)
    server.http.put("/modules/kept", content=good).raise_for_status()
    stored = (folder / "kept.safetensors").read_bytes()
    assert_error(server.http.put(f"/modules/kept{query}", content=body()), status, message)
    assert_served_close(output(server, "kept"), expected)
    assert (folder / "kept.safetensors").read_bytes() == stored
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    "name", ["..%2Fout", "%2E%2E", "a%2Fb", ".hidden", "a%00b", "a%20b", "x" * 300, "%2Ftmp%2Fout"]
)
@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_names_cannot_leave_the_folder(server, folder, method, name):
    assert_error(server.http.request(method, f"/modules/{name}", content=version(1)[0]), 422, "must be up to 200")
    assert list(folder.parent.iterdir()) == [folder]


def test_names_from_the_command_line_are_not_the_stores(server):
    (name,) = (each["name"] for each in server.http.get("/modules").json()["modules"] if each["name"].startswith("cli"))
    assert_error(server.http.put(f"/modules/{name}", content=version(1)[0]), 409, "command line")
    assert_error(server.http.delete(f"/modules/{name}"), 409, "command line")


def test_writes_need_a_store_and_a_key(demo, replica):
    for each in (demo, replica):
        assert_error(each.http.put("/modules/new", content=version(1)[0]), 403, "--store and GATEDFFN_API_KEY")
        assert_error(each.http.delete("/modules/new"), 403, "--store and GATEDFFN_API_KEY")


def test_a_damaged_file_is_reported_stops_no_other_and_is_served_once_fixed(server, folder):
    body, expected = version(5)
    (folder / "damaged.safetensors").write_bytes(body[:100])
    (folder / "sound.safetensors").write_bytes(body)
    wait_until(lambda: serves(server, "sound", expected) and server.metric("store_damaged_files") == 1)
    assert "1 of the store's files" in server.http.get("/health").json()["warnings"][0]
    assert "'damaged.safetensors' in the store cannot be served" in server.log
    (folder / "damaged.safetensors").write_bytes(body)
    wait_until(lambda: serves(server, "damaged", expected))
    assert server.http.get("/health").json()["warnings"] == []


def test_a_file_that_cannot_be_read_for_a_while_keeps_its_module(server, folder, tmp_path):
    body, expected = version(9)
    target = tmp_path / "volume"
    target.write_bytes(body)
    (folder / "linked.safetensors").symlink_to(target)
    wait_until(lambda: serves(server, "linked", expected))
    target.rename(tmp_path / "away")
    wait_until(lambda: server.metric("store_damaged_files") == 1)
    assert serves(server, "linked", expected)
    (tmp_path / "away").rename(target)
    wait_until(lambda: server.metric("store_damaged_files") == 0)
    assert server.log.count("'linked.safetensors' in the store") == 1


def test_a_file_whose_name_is_not_text_does_not_break_the_list(server, folder):
    path = folder / os.fsdecode(b"caf\xe9.safetensors")
    path.write_bytes(version(1)[0])
    wait_until(lambda: server.metric("store_damaged_files") == 1)
    assert server.http.get("/modules").status_code == 200
    path.unlink()
    wait_until(lambda: server.metric("store_damaged_files") == 0)


def test_a_put_is_either_done_and_acknowledged_or_late_and_not_done(server):
    body, current = version(0)
    server.http.put("/modules/hurried", content=body).raise_for_status()
    for turn in range(1, 40):
        body, expected = version(turn)
        status = server.http.put("/modules/hurried", content=body, headers={"x-timeout-ms": str(turn / 4)}).status_code
        current = {200: expected, 504: current}[status]
        time.sleep(0.01)  # for a commit that had been left running
        assert_served_close(output(server, "hurried"), current)


def test_a_delete_with_an_unknown_option_deletes_nothing(server):
    server.http.put("/modules/spared", content=version(1)[0]).raise_for_status()
    assert_error(server.http.delete("/modules/spared?dry_run=true"), 422, "'dry_run' is not an option")
    assert server.http.get("/modules/spared").status_code == 200


def test_new_weights_with_the_old_size_and_mtime_are_served(server, folder):
    path = folder / "copied.safetensors"
    for seed in (10, 11):
        body, expected = version(seed)
        path.write_bytes(body)
        os.utime(path, (1e9, 1e9))
        wait_until(lambda expected=expected: serves(server, "copied", expected))


def test_a_file_is_not_loaded_while_it_is_being_written_and_readiness_waits_for_it(tmp_path):
    (body, expected), done = version(12, 3000), len(version(12, 3000)[0]) * 5 // 6
    path = tmp_path / "slow.safetensors"
    path.write_bytes(body[:done].ljust(len(body), b"\0"))

    def write_the_rest():
        with path.open("r+b", buffering=0) as file:
            file.seek(done)
            for start in range(done, len(body), 4000):
                file.write(body[start : start + 4000])
                time.sleep(0.3)

    with ThreadPoolExecutor() as pool:
        pool.submit(write_the_rest)
        with serving("--store", tmp_path) as server:
            assert_served_close(output(server, "slow"), expected)


def test_a_put_holds_on_every_worker_at_once(server):
    with ExitStack() as stack:
        clients = [stack.enter_context(httpx.Client(base_url=server.url, headers=server.headers)) for _ in range(4)]
        for seed in range(6):
            digest = clients[0].put("/modules/everywhere", content=version(seed)[0]).json()["digest"]
            assert {each.get("/modules/everywhere").json()["digest"] for each in clients} == {digest}


def test_clamps_given_with_a_put_are_stored(server, folder):
    tensors = random_tensors(16, 24)
    server.http.put(
        "/modules/clamped?activation=swiglu&limit=0.5&up_offset=1", content=save(tensors)
    ).raise_for_status()
    assert_served_close(output(server, "clamped"), expected_ffn(tensors, "silu", X, limit=0.5, up_offset=1)[0])
    stored = (folder / "clamped.safetensors").read_bytes()
    assert_error(server.http.put("/modules/clamped?limit=7", content=stored), 422, "metadata says '0.5'")


def test_the_temporary_file_of_a_killed_upload_goes_at_once_but_not_before(server, folder):
    body = version(4, 100_000)[0]
    with socket.create_connection(("127.0.0.1", server.port)) as upload:
        head = f"PUT /modules/cut HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        upload.sendall(head.encode() + body[:-1])
        draft = wait_until(lambda: next((each for each in folder.glob(".*") if each.stat().st_size), None))
        server.http.put("/modules/beside", content=version(1)[0]).raise_for_status()
        assert draft.exists()
        (uploader,) = (each for each in server.children("server") if str(draft) in str(each.open_files()))
        uploader.kill()
        wait_until(lambda: not draft.exists())


def test_only_old_temporary_files_are_removed(server, folder):
    old, young = folder / ".upload-old", folder / ".upload-young"
    young.write_bytes(b"another host's")
    old.touch()
    os.utime(old, (0, time.time() - 7200))
    wait_until(lambda: not old.exists())
    assert young.exists()
    young.unlink()


def test_a_request_finishes_on_the_weights_that_it_began_with(server):
    versions = [version(seed, 2000) for seed in (6, 7)]
    server.http.put("/modules/swapped", content=versions[0][0]).raise_for_status()
    x = X.repeat(3000, 1)  # many batches
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(server.compute, "/ffn", {"x": x}, module="swapped") for _ in range(12)]
        for turn in range(1000):
            if all(call.done() for call in calls):
                break
            server.http.put("/modules/swapped", content=versions[turn % 2][0]).raise_for_status()
    for call in calls:
        y = call.result()["y"]
        closest = min((expected for _, expected in versions), key=lambda expected: (y[:3] - expected).norm())
        assert_served_close(y, closest.repeat(3000, 1))


def test_an_acknowledged_module_survives_kill_9_and_an_empty_store_is_ready(tmp_path):
    body, expected = version(8)
    with serving("--store", tmp_path, key=KEY) as first:
        assert first.http.get("/health").json()["modules"] == 0
        first.http.put("/modules/durable", content=body).raise_for_status()
        first.process.kill()
    with serving("--store", tmp_path) as second:
        assert_served_close(output(second, "durable"), expected)


def test_the_key_guards_all_but_health_metrics_and_pages(server):
    operations = server.http.get("/openapi.json").json()["paths"]
    open_paths = {"/health", "/health/live", "/health/ready", "/metrics", "/v2/health/live", "/v2/health/ready"}
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path, method in ((path, method) for path, methods in operations.items() for method in methods):
            for credentials in ("", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x"):
                response = stranger.request(method, path, headers={"authorization": credentials} if credentials else {})
                assert response.status_code == (200 if path in open_paths else 401), (method, path)
        assert stranger.get("/modules").headers["www-authenticate"] == "Bearer"
        assert stranger.get("/modules", headers={"authorization": f"bearer {KEY}"}).status_code == 200
        assert stranger.get("/docs").status_code == 200
    assert KEY not in server.log + server.http.get("/metrics").text


def test_json_logs_have_request_ids_and_no_tensor_data(replica):
    replica.http.post("/activations/relu%0Aforged", json={"x": [0.123456]}, headers={"x-request-id": "find-me"})
    wait_until(lambda: "find-me" in replica.log)
    (line,) = (line for line in map(json.loads, replica.log.splitlines()) if line.get("request_id") == "find-me")
    assert (line["path"], line["status"]) == ("/activations/relu\nforged", 404)
    assert "0.123456" not in replica.log
