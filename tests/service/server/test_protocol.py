"""What a connection may take outside a request."""

import gzip
import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import pytest
import safetensors.torch
import torch

from gatedffn.server.protocol import MAX_PIPELINED
from support.server import serving, wait_until

SILENCE = 0.5
HEAD = b"POST /%b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
VAST = safetensors.torch.save({"x": torch.ones(2000, 1), "w_up": torch.ones(1, 1), "w_down": torch.ones(1, 2000)})
VAST_REQUEST = (
    HEAD.replace(b"Host", b"Content-Type: application/x-safetensors\r\nHost") % (b"ffn/relu", len(VAST)) + VAST
)


def relu(number):
    body = b'{"x": %d}' % number
    return HEAD % (b"activations/relu", len(body)) + body


@pytest.fixture(scope="module")
def server():
    with serving("random:swiglu:4x8", f"--keep-alive-seconds={SILENCE}", f"--stall-seconds={SILENCE}") as server:
        server.http.headers["connection"] = "close"
        yield server


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        yield connection


def until_closed(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


@pytest.mark.parametrize(
    ("sent", "responses"),
    [(b"", 0), (b"POST / HTT", 0), (relu(1), 1), (HEAD % (b"nowhere", 1), 1)],
    ids=["at once", "in a head", "after a response", "in a rejected body"],
)
def test_a_connection_that_falls_silent_is_closed(connection, sent, responses):
    connection.sendall(sent)
    assert until_closed(connection).count(b"HTTP/1.1 ") == responses


def test_a_connection_in_use_outlasts_the_silence_that_is_allowed(server):
    client = HTTPConnection("127.0.0.1", server.port, timeout=30)
    for _ in range(30):
        client.request("GET", "/health/live")
        assert client.getresponse().read() == b'{"status":"ok"}'
        time.sleep(SILENCE / 10)
    client.close()


@pytest.mark.parametrize("requests", [1, 2])
def test_a_client_that_never_reads_is_dropped(server, connection, requests):
    before = server.metric("refusals_total", cause="stalled")
    connection.sendall(VAST_REQUEST * requests)
    wait_until(lambda: server.metric("refusals_total", cause="stalled") == before + 1)
    assert len(until_closed(connection)) < 16_000_000
    wait_until(lambda: server.metric("held_bytes") == 0)


def test_a_slow_but_steady_reader_gets_all_of_its_response(connection):
    """It frees far less of the socket's buffer in --stall-seconds than it takes to make the socket writable."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    connection.sendall(VAST_REQUEST)
    received = 0
    for _ in range(60):
        received += len(connection.recv(32 << 10))
        time.sleep(SILENCE / 12)
    assert received + len(until_closed(connection)) > 16_000_000


def test_pipelined_requests_get_their_responses_in_order(connection):
    connection.sendall(relu(1) + relu(2) + relu(3))
    assert re.findall(rb'"y":(\d)', until_closed(connection)) == [b"1", b"2", b"3"]


def test_endless_pipelining_ends_the_connection_and_logs_no_error(server, connection):
    connection.sendall(relu(1) * (MAX_PIPELINED + 2))
    assert until_closed(connection) == b""
    wait_until(lambda: server.metric("held_bytes") == 0)
    assert "ERROR" not in server.log


def test_a_length_may_have_any_number_of_leading_zeros(connection):
    connection.sendall(relu(7).replace(b"Length: ", b"Length: " + b"0" * 5000))
    assert b'"y":7' in until_closed(connection)


def test_a_client_that_asks_to_close_is_told_so(connection):
    connection.sendall(relu(1).replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert b"connection: close\r\n" in until_closed(connection)


def test_endless_trailers_are_rejected(connection):
    connection.sendall(b"POST /ffn HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n")
    with pytest.raises(ConnectionError):
        connection.sendall(b"a: b\r\n" * 5_000_000)


def test_many_small_compressed_bodies_are_all_served(server):
    def post(_):
        options = {"content": gzip.compress(b'{"x": [0, 0, 0, 0]}'), "headers": {"content-encoding": "gzip"}}
        return server.http.post("/ffn", **options).status_code

    with ThreadPoolExecutor(96) as pool:
        assert set(pool.map(post, range(192))) == {200}


def test_idle_connections_are_closed_at_the_limit_on_open_files():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 256))

    with serving("random:swiglu:4x8", preexec_fn=limit_files) as server, ExitStack() as idle:
        assert server.children("server")[0].rlimit(resource.RLIMIT_NOFILE) == (256, 256)
        for _ in range(400):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.http.get("/health/ready").status_code == 200
        assert "the limit of 256 open files is reached" in server.log
