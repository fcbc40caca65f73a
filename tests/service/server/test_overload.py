"""Overload, faults and shutdown, against a real process whose engine the test can pause."""

import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import pytest
import safetensors.torch
import torch

from support import faulty
from support.maths import expected_ffn, random_rows
from support.server import BINARY, assert_error, assert_served_close, serving, wait_until

LIMITS = ["--max-body=4MiB", "--max-json-body=1MiB", "--max-memory=16MiB", "--max-flops=1e9", "--stall-seconds=1"]
LIMITS += ["--workers=2"]
WIDE = "/ffn?module=wide"


@contextmanager
def faulty_server(module_files, folder, *flags):
    env = {"HOLD_DEVICE": str(folder / "device"), "HOLD_LOADING": str(folder / "loading")}
    with serving(*module_files.values(), *flags, env=env, command=faulty.COMMAND) as server:
        server.hold_file = folder / "device"
        yield server


@pytest.fixture(scope="module")
def shared(module_files, tmp_path_factory):
    with faulty_server(module_files, tmp_path_factory.mktemp("holds"), *LIMITS) as server:
        yield server


@pytest.fixture
def check(module_contents):
    def check(response, x):
        assert response.status_code == 200, response.text
        assert_served_close(
            safetensors.torch.load(response.content)["y"], expected_ffn(module_contents["wide"][0], "silu", x)[0]
        )

    return check


@pytest.fixture
def server(shared, check):
    """Whatever a test does, everything is given back afterwards and the server still responds."""
    yield shared
    wait_until(lambda: shared.metric("held_bytes") == shared.metric("queue_rows") == 0)
    x = random_rows(2, 96)
    check(post(shared, x), x)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def post(server, x):
    return server.post_tensors("/ffn", {"x": x}, module="wide")


def signal_row(value):
    return torch.full((1, 96), float(value))


@contextmanager
def device_held(server):
    """The engine is inside a batch that will not end before the block does."""
    server.hold_file.touch()
    with ThreadPoolExecutor() as blockers:
        try:
            held = server.log.count("holding an engine thread")
            blockers.submit(post, server, signal_row(faulty.WAIT))
            wait_until(lambda: server.log.count("holding an engine thread") > held)
            yield
        finally:
            server.hold_file.unlink()


def wait_for_rows(server, rows):
    wait_until(lambda: server.metric("queue_rows") == rows)


def open_request(server, path, body, length=None, content_type="application/x-safetensors"):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nContent-Type: {content_type}\r\nContent-Length: {length or len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
    return connection


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response, json.loads(response.read())


def test_requests_that_wait_share_one_batch_and_a_malformed_one_harms_none(server, pool, check):
    xs = [random_rows(rows, 96, seed=rows) for rows in range(1, 8)]
    with device_held(server):
        futures = [pool.submit(post, server, x) for x in xs]
        assert_error(post(server, torch.ones(2, 5)), 422, "x has 5 columns")
        wait_for_rows(server, 28)
        sevens = server.metric("batch_requests_bucket", le="8.0") - server.metric("batch_requests_bucket", le="4.0")
    for future, x in zip(futures, xs, strict=True):
        check(future.result(), x)
    assert server.metric("batch_requests_bucket", le="8.0") - server.metric("batch_requests_bucket", le="4.0") > sevens


def test_a_client_that_hangs_up_has_its_work_dropped(server):
    before = server.metric("refusals_total", cause="hung_up")
    with device_held(server):
        with open_request(server, WIDE, safetensors.torch.save({"x": torch.ones(50, 96)})):
            wait_for_rows(server, 50)
        wait_for_rows(server, 0)
    assert server.metric("refusals_total", cause="hung_up") == before + 1


def test_a_deadline_ends_the_wait_and_drops_the_work(server):
    with device_held(server):
        response = server.http.post(WIDE, json={"x": [0] * 96}, headers={"x-timeout-ms": "50"})
        assert_error(response, 504, "deadline of 50 ms")
        wait_for_rows(server, 0)
    assert server.http.post(WIDE, json={"x": [0] * 96}, headers={"x-timeout-ms": "1e300"}).status_code == 200
    assert_error(server.http.post(WIDE, json={}, headers={"x-timeout-ms": "soon"}), 422, "X-Timeout-Ms is 'soon'")


def test_an_exception_fails_its_batch_alone_and_stays_in_the_log(server):
    response = post(server, signal_row(faulty.RAISE))
    assert_error(response, 500, response.headers["x-request-id"])
    assert "secret" not in response.text
    assert "a secret detail" in server.log
    assert server.http.get("/health/live").status_code == 200


def test_running_out_of_device_memory_fails_that_batch_alone(server):
    assert_error(post(server, signal_row(faulty.EXHAUST)), 503, "ran out of memory")


def test_past_the_budget_is_429_before_the_body_is_sent_and_health_still_responds(server, pool, check):
    x = random_rows(8000, 96)  # 3 MB, and as much again for its response
    with device_held(server):
        futures = [pool.submit(post, server, x) for _ in range(2)]
        wait_for_rows(server, 16000)
        with open_request(server, WIDE, b"", length=x.nbytes) as connection:
            response, error = read_response(connection)
        assert (response.status, response.headers["retry-after"], error["code"]) == (429, "1", "overloaded")
        assert server.http.get("/health").status_code == 200
        futures.append(pool.submit(post, server, x[:1]))
        wait_for_rows(server, 16001)
    for future, rows in zip(futures, (x, x, x[:1]), strict=True):
        check(future.result(), rows)


@pytest.mark.parametrize(
    ("content_type", "flag"), [("application/json", "--max-json-body"), (*BINARY.values(), "--max-body")]
)
def test_a_body_past_its_limit_is_rejected_from_its_headers_or_as_it_streams(server, content_type, flag):
    with open_request(server, WIDE, b"", length=10**12, content_type=content_type) as connection:
        response, error = read_response(connection)
    assert response.status == 413
    assert flag in error["detail"]
    headers = {"content-type": content_type}
    assert_error(server.http.post(WIDE, content=iter([b" " * 100_000] * 60), headers=headers), 413, flag)
    bomb = gzip.compress(b" " * 50_000_000)
    assert_error(server.http.post(WIDE, content=bomb, headers=headers | {"content-encoding": "gzip"}), 413, flag)


def test_a_small_body_that_asks_for_a_huge_response_or_too_many_flops_is_rejected(server):
    def posted(rows, d_ff, d_out):
        tensors = {"x": torch.ones(rows, 1), "w_up": torch.ones(1, d_ff), "w_down": torch.ones(d_ff, d_out)}
        return server.post_tensors("/ffn/relu", tensors)

    assert_error(posted(10_000, 1, 1000), 413, "memory, but --max-memory is 16.0MiB")
    assert_error(post(server, torch.ones(9000, 96)), 413, "--max-flops is 1e\\+09; send at most 8680")


def test_rows_that_were_converted_are_charged_for_both_copies(server, pool):
    x = random_rows(3000, 96).double()
    with device_held(server):
        response = pool.submit(post, server, x)
        wait_for_rows(server, 3000)
        assert server.metric("held_bytes") >= 2 * x.nbytes
    assert response.result().status_code == 200


def test_json_is_charged_at_what_decoding_takes(server):
    assert_error(server.http.post("/activations/relu", content='{"x":[' + "[]," * 300_000 + "[]]}"), 413, "memory")


def test_large_requests_cannot_lock_out_a_small_one(server, check):
    with ExitStack() as stack:
        for mebibytes in (8, 4, 2, 1):  # each is charged twice its length, and its overhead
            stack.enter_context(open_request(server, WIDE, b"\0", length=(mebibytes << 19) - 8192))
        wait_until(lambda: server.metric("held_bytes") == 15 << 20)
        check(post(server, x := random_rows(1, 96)), x)


def test_headers_alone_hold_no_memory_and_a_first_byte_never_holds_the_reserve(server, check):
    x, lengths = random_rows(2000, 96), [*[1 << 20] * 7, *[20_000] * 60]
    with ExitStack() as stack:
        connections = [stack.enter_context(open_request(server, WIDE, b"", length=each)) for each in lengths]
        check(post(server, x), x)
        for connection in connections:
            connection.sendall(b"\0")
        wait_until(lambda: server.metric("held_bytes") >= 12 << 20)
        check(post(server, x[:1]), x[:1])


def test_a_derivative_is_charged_alike_whether_or_not_its_activation_has_a_parameter(server):
    x = random_rows(900_000)
    for name in ("relu", "leaky_relu", "swish"):
        assert server.post_tensors(f"/activations/{name}", {"x": x}, derivative=True).status_code == 200


def test_a_large_activation_lets_other_work_run_between_its_steps(server):
    before = server.metric("compute_seconds_count")
    server.compute("/activations/gelu", {"x": random_rows(1_000_000)})
    assert server.metric("compute_seconds_count") == before + 2


def test_endless_headers_are_rejected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"POST /ffn HTTP/1.1\r\n" + b"a: b\r\n" * 5_000_000)


def test_a_stalled_upload_is_ended(server):
    with open_request(server, WIDE, b"\0" * 100, length=1_000_000) as connection:
        wait_until(lambda: server.metric("held_bytes") > 1_000_000)
        response, error = read_response(connection)
        assert (response.status, error["code"], connection.recv(1)) == (408, "stalled", b"")


def test_an_upload_that_is_cut_off_is_forgotten(server):
    before = server.metric("refusals_total", cause="hung_up")
    with open_request(server, WIDE, b"\0" * 100, length=1_000_000):
        wait_until(lambda: server.metric("held_bytes"))
    wait_until(lambda: server.metric("refusals_total", cause="hung_up") == before + 1)


def test_a_response_that_nobody_reads_is_charged_and_then_dropped(server):
    before = server.metric("refusals_total", cause="stalled")
    body = safetensors.torch.save({"x": torch.ones(3000, 1), "w_up": torch.ones(1, 1), "w_down": torch.ones(1, 1200)})
    with open_request(server, "/ffn/relu", body):
        wait_until(lambda: server.metric("held_bytes") > 14_000_000)
        wait_until(lambda: server.metric("refusals_total", cause="stalled") == before + 1)
        assert server.metric("held_bytes") == 0


def test_sigterm_fails_readiness_finishes_accepted_work_and_exits(module_files, tmp_path, pool, check):
    x = random_rows(600, 96)
    with faulty_server(module_files, tmp_path) as server:
        with device_held(server):
            futures = [pool.submit(post, server, x) for _ in range(4)]
            wait_for_rows(server, 2400)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.http.get("/health/ready").status_code == 503)
            assert server.http.get("/health/live").status_code == 200
            assert_error(post(server, x), 503, "draining")
        for future in futures:
            check(future.result(), x)
        assert server.process.wait(10) == 0


def test_a_broken_device_fails_liveness_and_a_drain_that_cannot_end_is_cut_short(module_files, tmp_path, pool):
    with faulty_server(module_files, tmp_path, "--drain-seconds=0.2") as server:
        with open_request(server, WIDE, b"\0", length=100) as late:
            wait_until(lambda: server.metric("held_bytes"))
            post(server, signal_row(faulty.BREAK_DEVICE))
            wait_until(lambda: server.http.get("/health/live").status_code == 503)
            for path in ("/health", "/health/live", "/health/ready"):
                assert_error(server.http.get(path), 503, "illegal memory access")
            server.process.terminate()
            assert read_response(late)[0].status == 503
        assert server.process.wait(10) == 0


def test_the_server_is_live_but_not_ready_while_it_loads(module_files, tmp_path, pool):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def status(path):
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)):
                return None
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            return read_response(connection)[0].status

    def check_health_then_release():
        try:
            return wait_until(lambda: status("/health/live"), 120), status("/health/ready"), status("/modules")
        finally:
            (tmp_path / "loading").unlink()

    (tmp_path / "loading").touch()
    during = pool.submit(check_health_then_release)
    with faulty_server(module_files, tmp_path, "--port", port):
        assert during.result() == (200, 503, 503)
        assert status("/health/ready") == 200
