"""What a connection may take outside a request, on a real uvicorn with a short patience."""

import asyncio
import socket
import threading
import time
from http.client import HTTPConnection

import pytest
import uvicorn

from gatedffn.server.protocol import MAX_PIPELINED, Protocol, send_at_once
from support.server import wait_until

SILENCE = 0.3
REQUEST = b"POST /%b HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n%b"


async def echo(scope, receive, send):
    body, more = b"", scope["path"] != "/refuse"
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * SILENCE)
    body *= 20_000_000 if scope["path"] == "/vast" else 1
    headers = [(b"content-length", b"%d" % len(body))]
    if not send_at_once(send, headers, [body]):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


@pytest.fixture(scope="module")
def server():
    config = uvicorn.Config(echo, port=0, http=Protocol, lifespan="off", log_config=None, timeout_keep_alive=SILENCE)
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run)).start()
    wait_until(lambda: server.started)
    server.address = server.servers[0].sockets[0].getsockname()
    yield server
    server.should_exit = True
    thread.join()


@pytest.fixture
def connection(server):
    with socket.create_connection(server.address, timeout=30) as connection:
        yield connection


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("sent", "answers"),
    [(b"", 0), (b"POST / HTT", 0), (REQUEST % (b"", b"a"), 1), (REQUEST % (b"refuse", b""), 1)],
    ids=["at once", "in a head", "after an answer", "in a refused body"],
)
def test_a_connection_that_falls_silent_is_closed(connection, sent, answers):
    connection.sendall(sent)
    assert until_closed(connection).count(b" 200 OK") == answers


def test_a_connection_in_use_outlasts_the_silence_that_is_allowed(server):
    client = HTTPConnection(*server.address, timeout=30)
    for path in ("/slow", *["/"] * 20):
        client.request("POST", path, b"a")
        assert client.getresponse().read() == b"a"
        time.sleep(SILENCE / 10)
    client.close()


@pytest.mark.parametrize("requests", [1, 2])
def test_a_client_that_never_reads_is_dropped(server, connection, requests):
    connection.sendall(REQUEST % (b"vast", b"a") * requests)
    connection.recv(1)
    wait_until(lambda: not server.server_state.connections)
    assert len(until_closed(connection)) < 20_000_000


def test_pipelined_requests_are_answered_in_order(connection):
    connection.sendall(REQUEST % (b"slow", b"1") + REQUEST % (b"", b"2") + REQUEST % (b"", b"3"))
    assert [each[-1:] for each in until_closed(connection).split(b"HTTP/1.1 200 OK")] == [b"", b"1", b"2", b"3"]


def test_endless_pipelining_ends_the_connection_and_logs_no_error(server, connection, caplog):
    connection.sendall(REQUEST % (b"slow", b"a") * (MAX_PIPELINED + 2))
    assert until_closed(connection) == b""
    time.sleep(4 * SILENCE)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_client_that_asks_to_close_is_told_so(connection):
    connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\na")
    assert until_closed(connection).endswith(b"connection: close\r\n\r\na")


def test_endless_trailers_are_refused(connection):
    connection.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n")
    with pytest.raises(ConnectionError):
        connection.sendall(b"a: b\r\n" * 5_000_000)
