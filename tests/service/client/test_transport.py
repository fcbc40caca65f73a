import asyncio
import copy
import math
import os
import pickle
import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate

import numpy as np
import pytest
import safetensors.numpy

from gatedffn import errors
from gatedffn.client import AsyncClient, Client
from gatedffn.client.http import ResponseParser
from support.mock import Server, mocking

BODY = safetensors.numpy.save({"y": np.array([7.0])})


def succeed(request):
    request.answer(200, BODY)


def refuse(status, retry_after=None):
    headers = {"retry-after": retry_after} if retry_after else {}
    return lambda request: request.answer(status, b'{"code": "any", "detail": "from the server"}', headers)


def proxy_page(status):
    return lambda request: request.answer(status, b"<html>\xff</html>")


def drop(request):
    request.hang_up()


def cut_short(request):
    request.answer(200, BODY[:20], {"content-length": len(BODY)})
    request.hang_up()


@pytest.fixture
def scripted(connect):
    @contextmanager
    def scripted(*steps, prefix="", **options):
        """A client whose server takes these steps in turn, and the path and body of each request that it has had."""
        seen = []

        def respond(request):
            seen.append((request.path, request.body))
            steps[min(len(seen), len(steps)) - 1](request)

        with mocking(respond) as url, connect(url + prefix, **options) as client:
            yield client, seen

    return scripted


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def note(seconds):
        taken.append(seconds)

    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(asyncio, "sleep", note)
    return taken


@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("fault", [refuse(429), refuse(503), proxy_page(502), proxy_page(503), drop, cut_short])
def test_a_transient_error_is_retried_with_the_whole_body(scripted, fault, size, pauses):
    x = np.arange(size, dtype=float)
    with scripted(fault, fault, succeed) as (client, seen):
        assert client.ffn(x).tolist() == [7]
    assert len(seen) == 3
    assert all(np.array_equal(safetensors.numpy.load(body)["x"], x) for _, body in seen)


def test_a_file_is_sent_again_from_its_start(scripted, tmp_path):
    (tmp_path / "file").write_bytes(BODY)
    with scripted(drop, lambda request: request.answer(201, b"{}")) as (client, seen):
        client.put_module("mine", tmp_path / "file")
    assert seen == [("/modules/mine", BODY)] * 2


@pytest.mark.parametrize(
    ("status", "kind"), [(422, errors.InvalidError), (500, errors.APIError), (504, errors.DeadlineError)]
)
def test_a_permanent_error_is_not_retried(scripted, status, kind):
    with scripted(refuse(status), succeed) as (client, _), pytest.raises(kind, match=r"^from the server$"):
        client.ffn([1])


def test_retries_are_bounded_and_back_off(scripted, pauses):
    with scripted(refuse(429), retries=3) as (client, seen), pytest.raises(errors.OverloadedError):
        client.ffn([1])
    assert len(seen) == 4
    assert pauses == sorted(pauses)


@pytest.mark.parametrize("form", [lambda: "30", lambda: formatdate(time.time() + 31, usegmt=True)])
def test_retry_after_is_honoured(scripted, form, pauses):
    with scripted(refuse(429, form()), refuse(429, "soon"), succeed) as (client, _):
        client.ffn([1])
    assert 29 < pauses[0] < 32
    assert pauses[1] < 1


def test_a_retry_after_past_the_timeout_is_not_waited_for(scripted, pauses):
    with scripted(refuse(503, "3600"), succeed) as (client, _), pytest.raises(errors.UnavailableError):
        client.ffn([1])
    assert not pauses


def test_a_call_to_a_silent_server_times_out(scripted):
    with scripted(lambda _: None, timeout=0.1) as (client, seen), pytest.raises(errors.UnreachableError, match="time"):
        client.ffn([1])
    assert len(seen) <= 1


def test_a_closed_port_is_unreachable_and_fails_the_probes(connect, pauses):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with connect(f"http://127.0.0.1:{bound.getsockname()[1]}") as client:
            assert (client.is_live(), client.is_ready(), pauses) == (False, False, [])
            with pytest.raises(errors.UnreachableError, match=r"no response from http://127.0.0.1:\d+: .*refused"):
                client.modules()


def test_a_proxy_with_no_server_behind_it_is_unreachable(scripted):
    with scripted(proxy_page(502), retries=0) as (client, _), pytest.raises(errors.UnreachableError, match="502 Bad"):
        client.modules()


def test_another_kind_of_server_is_named_as_such(scripted):
    with scripted(proxy_page(200)) as (client, _), pytest.raises(errors.APIError, match="not as a gatedffn server"):
        client.modules()


def test_a_delete_whose_response_was_lost_has_succeeded_but_a_refused_one_has_not(scripted):
    with scripted(drop, refuse(404), refuse(503), refuse(404)) as (client, _):
        client.delete_module("mine")
        with pytest.raises(errors.NotFoundError):
            client.delete_module("mine")


def test_a_path_prefix_is_kept(scripted):
    with scripted(succeed, prefix="/team/ffn/") as (client, seen):
        client.ffn([1], "swiglu", module="m")
    assert seen[0][0] == "/team/ffn/ffn/swiglu?module=m"


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("127.0.0.1:8000", None),
        ("http://127.0.0.1:port", None),
        ("http://127.0.0.1:80000", None),
        ("http://me:secret@127.0.0.1:8000", None),
        ("me:secret@127.0.0.1:8000", None),
        ("http://me:secret/secret@127.0.0.1:8000", None),
        ("http://127.0.0.1:0", None),
        ("http://127.0.0.1:8000?key=secret", None),
        ("ftp://127.0.0.1:8000", None),
        ("http://127.0.0.1:8000", "secret\nsecret"),
    ],
)
def test_a_malformed_url_or_key_is_refused_without_showing_a_secret(url, key):
    with pytest.raises(errors.SetupError) as raised:
        Client(url, key)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("timeout", [None, 0, -1, math.inf, math.nan])
def test_a_timeout_must_be_a_positive_number(timeout):
    with pytest.raises(errors.SetupError, match="timeout is"):
        Client("http://127.0.0.1:8000", timeout=timeout)


@pytest.mark.parametrize(
    "message",
    [
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n"
        % (BODY[:5], len(BODY) - 5, BODY[5:]),
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY),
    ],
    ids=["chunked", "until the end of the stream", "after an interim response"],
)
def test_a_proxy_may_frame_a_response_in_any_way(scripted, message):
    with scripted(lambda request: (request.wfile.write(message), request.hang_up()), retries=0) as (client, _):
        assert client.ffn([1]).tolist() == [7]


def test_a_connection_is_kept_until_the_server_closes_it_and_that_costs_no_retry(connect):
    ports, closed = [], threading.Event()

    def respond(request):
        ports.append(request.client_address[1])
        succeed(request)
        if len(ports) == 2:
            request.connection.shutdown(socket.SHUT_RDWR)
            closed.set()

    with mocking(respond) as url, connect(url, retries=0) as client:
        client.ffn([1]), client.ffn([1]), closed.wait(5), client.ffn([1])
    assert ports[0] == ports[1] != ports[2]


def test_a_response_is_read_though_the_server_hangs_up_on_the_body(connect, monkeypatch):
    monkeypatch.setattr("support.mock.Handler.do_POST", lambda request: (refuse(401)(request), request.hang_up()))
    with mocking(None) as url, connect(url) as client, pytest.raises(errors.UnauthorizedError):
        client.ffn(np.zeros(4 << 20))


def test_a_forked_child_does_not_use_its_parents_connection(monkeypatch):
    ports = []
    with (
        mocking(lambda request: (ports.append(request.client_address), succeed(request))) as url,
        Client(url) as client,
    ):
        client.ffn([1])
        monkeypatch.setattr(os, "getpid", lambda: 0)
        client.ffn([1])
    assert ports[0] != ports[1]


def test_the_response_to_a_cancelled_call_never_reaches_the_next():
    cancelled = threading.Event()

    def echo(request):
        cancelled.wait(5)
        request.answer(200, safetensors.numpy.save({"y": safetensors.numpy.load(request.body)["x"]}))

    async def main(url):
        async with AsyncClient(url) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.ffn([1.0]), 0.1)
            cancelled.set()
            return await client.ffn([2.0])

    with mocking(echo) as url:
        assert asyncio.run(main(url)).tolist() == [2]


def test_ctrl_c_while_a_response_is_parsed_is_raised_and_closes_the_connection(monkeypatch):
    closed = threading.Event()

    def stall(request):
        request.answer(200, BODY[:20], {"content-length": len(BODY)})
        request.rfile.read()
        closed.set()

    monkeypatch.setattr(ResponseParser, "on_body", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with mocking(stall) as url, Client(url, retries=0) as client:
        with pytest.raises(KeyboardInterrupt) as raised:
            client.ffn([1])
        assert closed.wait(5), raised  # its traceback still refers to the connection, as it would in a notebook


def test_event_loops_in_two_threads_share_a_client_and_each_keeps_one_connection():
    ports, turn = set(), threading.Barrier(2)

    async def call(client):
        async with client:
            for _ in range(5):
                await client.ffn([1])
                turn.wait(5)

    with mocking(lambda request: (ports.add(request.client_address), succeed(request))) as url:
        client = AsyncClient(url)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(asyncio.run, [call(client), call(client)]))
    assert len(ports) == 2


def test_tls_needs_a_certificate_that_is_trusted(connect, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = Server.get_request
    monkeypatch.setattr(Server, "get_request", lambda server: (context.wrap_socket(accept(server)[0], True), ("", 0)))
    with mocking(succeed) as url:
        url = url.replace("http", "https")
        with connect(url, retries=0) as client, pytest.raises(errors.UnreachableError, match="certificate"):
            client.ffn([1])
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with connect(url, retries=0) as client:
            assert [client.ffn(np.zeros(size)).tolist() for size in (1, 300_000, 1)] == [[7]] * 3


def test_a_copy_shares_the_client_and_a_pickle_leaves_the_key_out():
    client = Client("http://127.0.0.1:8000/ffn", "secret")
    assert copy.deepcopy([client])[0] is copy.copy(client) is client
    assert b"secret" not in pickle.dumps(client)
    assert repr(pickle.loads(pickle.dumps(client))) == "Client('http://127.0.0.1:8000/ffn')"
