"""Workers and engines: how they share the work, and what happens when one dies."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import httpx
import psutil
import pytest
import safetensors.torch
import torch

from gatedffn.errors import SetupError
from gatedffn.messages import Found
from gatedffn.supervisor.placement import place
from support import faulty
from support.maths import assert_rows_close, expected_ffn, random_rows
from support.server import BINARY, is_running, serving, wait_until

WORKERS = 3


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    return tmp_path_factory.mktemp("holds") / "device"


@pytest.fixture(scope="module")
def server(module_files, hold):
    flags = ("--device=cpu,cpu", f"--workers={WORKERS}")
    env = {"HOLD_DEVICE": str(hold), "HOLD_LOADING": str(hold.with_name("loading"))}
    with serving(*module_files.values(), *flags, env=env, command=faulty.COMMAND) as server:
        yield server


def post(client, x):
    response = client.post("/ffn?module=wide", content=safetensors.torch.save({"x": x}), headers=BINARY)
    return safetensors.torch.load(response.raise_for_status().content)["y"]


@pytest.fixture
def clients(server):
    """A client on each worker, by worker."""
    with ExitStack() as stack:
        yield one_client_each(server, stack)


def one_client_each(server, stack):
    found = {}

    def has_all():
        client = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=60))
        own = client.get("/health").extensions["network_stream"].get_extra_info("client_addr")
        (worker,) = (each for each in server.children("server") if any(c.raddr == own for c in each.net_connections()))
        found[worker] = client
        return len(found) == WORKERS

    wait_until(has_all)
    return found


@contextmanager
def engine_held(server, hold, client, rows):
    """The engine is inside the first batch of this client's request, which is given, until the block ends."""
    held = server.log.count("holding")
    hold.touch()
    with ThreadPoolExecutor() as pool:
        try:
            request = pool.submit(post, client, torch.full((rows, 96), float(faulty.WAIT)))
            wait_until(lambda: server.log.count("holding") > held)
            yield request
        finally:
            hold.unlink()


def test_only_the_engines_load_torch_or_numba(server):
    def is_heavy(process):
        return any(name in Path(f"/proc/{process.pid}/maps").read_text() for name in ("libtorch", "llvmlite"))

    server.http.post("/activations/gelu", json={"x": 1}).raise_for_status()
    server.http.get("/openapi.json").raise_for_status()
    assert [is_heavy(each) for each in (server.process, *server.children("server"))] == [False] * (1 + WORKERS)
    assert [is_heavy(each) for each in server.children("engine")] == [True, True]


def test_modules_are_spread_over_the_engines_and_each_is_served(server, module_contents):
    engines = {each["name"]: each["engine"] for each in server.http.get("/modules").json()["modules"]}
    assert engines["wide"] != engines["biased"]  # the two largest
    for name in ("wide", "biased"):
        x = random_rows(300, len(module_contents[name][0]["w_up"]))
        assert_rows_close(
            server.compute("/ffn", {"x": x}, module=name)["y"], expected_ffn(module_contents[name][0], "silu", x)[0]
        )
    assert all(server.metric("engine_busy_seconds_total", engine=each) > 0 for each in "01")


def test_modules_go_by_size_where_there_is_room():
    modules = [Found(f"m{number}", size, None) for number, size in enumerate([2, 6, 2, 2, 3])]
    assert place(modules, ["cuda:0", "cuda:1"], [12, 4]) == {"m1": 0, "m4": 0, "m0": 1, "m2": 0, "m3": 1}
    with pytest.raises(SetupError, match="the weights need 15B, but cpu has 7B and cpu has 7B free"):
        place(modules, ["cpu", "cpu"], [14, 14])


def test_connections_are_spread_evenly(server):
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))

        def counts():
            return [len(each.net_connections()) for each in server.children("server")]

        wait_until(lambda: sum(counts()) >= 30)
        assert max(counts()) - min(counts()) <= 1


def test_a_batch_spans_workers(server, clients, hold):
    before = server.metric("batch_rows_count")
    with ThreadPoolExecutor(WORKERS) as pool, engine_held(server, hold, server.http, 1):
        for client in clients.values():
            pool.submit(post, client, random_rows(2, 96))
        wait_until(lambda: server.metric("queue_rows") == 2 * WORKERS)
    assert server.metric("batch_rows_count") == before + 2


def test_a_killed_worker_is_replaced_and_other_connections_never_notice(
    server, clients, module_contents, hold, monkeypatch
):
    (victim, doomed), (_, bystander), _ = clients.items()
    monkeypatch.setattr(server, "http", bystander)
    counted, restarts = server.metric("requests_total"), server.metric("worker_restarts_total")
    with engine_held(server, hold, doomed, 600) as lost:
        victim.kill()  # with one slice of its request running, and two waiting
        wait_until(lambda: server.metric("worker_restarts_total") == restarts + 1)
        assert server.metric("held_bytes") == 0
        assert server.metric("requests_total") > counted
    assert isinstance(lost.exception(), httpx.TransportError)
    x = random_rows(7, 96)
    with ExitStack() as stack:
        for client in (bystander, *one_client_each(server, stack).values()):
            assert_rows_close(post(client, x), expected_ffn(module_contents["wide"][0], "silu", x)[0])
    for engine in server.children("engine"):  # which has let go of the dead worker's memory
        maps = Path(f"/proc/{engine.pid}/maps")
        wait_until(lambda maps=maps: maps.read_text().count("gatedffn-tensors") == WORKERS)


def test_no_response_is_wrong_while_clients_give_up_and_workers_die(server, module_contents):
    done = threading.Event()

    def call(seed):
        x, hurries = random_rows([1, 40, 700][seed % 3], 96, seed=seed), cycle([{}, {"x-timeout-ms": "1"}])
        expected, body = expected_ffn(module_contents["wide"][0], "silu", x)[0], safetensors.torch.save({"x": x})
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
            while not done.is_set():
                with suppress(httpx.TransportError):
                    response = client.post("/ffn?module=wide", content=body, headers=BINARY | next(hurries))
                    if response.status_code != 504:
                        assert_rows_close(safetensors.torch.load(response.content)["y"], expected)

    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(call, seed) for seed in range(2, 8)]
        try:
            for victim in server.children("server")[:2]:
                used = victim.cpu_times().user
                wait_until(lambda victim=victim, used=used: victim.cpu_times().user > used + 0.1)
                victim.kill()
            with ExitStack() as stack:
                one_client_each(server, stack)
        finally:
            done.set()
    for each in calls:
        each.result()  # raises what failed in that thread


def test_a_worker_that_is_frozen_holds_up_no_other(clients, module_contents):
    (frozen, _), (_, client), _ = clients.items()
    x = random_rows(3, 96)
    frozen.suspend()
    try:
        assert_rows_close(post(client, x), expected_ffn(module_contents["wide"][0], "silu", x)[0])
        assert client.get("/metrics").status_code == 200
    finally:
        frozen.resume()


def test_a_frozen_worker_does_not_keep_the_server_from_stopping():
    with serving("random:swiglu:4x8", "--drain-seconds=0") as server:
        (worker,) = server.children("server")
        worker.suspend()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert not is_running(worker)


def test_a_dead_engine_ends_the_server_with_an_error():
    with serving("random:swiglu:4x8") as server:
        children = psutil.Process(server.process.pid).children()
        server.children("engine")[0].kill()
        assert server.process.wait(30) == 1
        assert "ERROR: engine 0 was ended by signal 9" in server.log
        assert not any(map(is_running, children))


def test_a_killed_supervisor_leaves_no_orphans():
    with serving("random:swiglu:4x8") as server:
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        assert len(children) == 2
        wait_until(lambda: not any(map(is_running, children)))


def test_ctrl_c_reaches_every_process_and_still_ends_cleanly():
    with serving("random:swiglu:4x8", start_new_session=True) as server:
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        assert all(line.startswith("INFO") for line in server.log.splitlines()), server.log
