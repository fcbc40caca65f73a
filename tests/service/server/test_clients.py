"""Ordinary clients, with their ordinary habits."""

import io
import json
import socket
import time
from http.client import HTTPResponse

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch

from support.server import BINARY, assert_error, serving
from support.tools import run_tool

RELU = "/activations/relu"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def read_y(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return json.loads(response.read())["y"]


def test_curl_that_offers_http2_gets_one_response(demo):
    arguments = ("--http2", "--silent", "--noproxy", "*", demo.url + RELU, "--data", '{"x": [-1, 2]}')
    assert json.loads(run_tool("curl", *arguments).stdout)["y"] == [0, 2]


@pytest.mark.parametrize(
    ("framing", "body"),
    [(b"Content-Length: 10", b'{"x": [3]}'), (b"Transfer-Encoding: chunked", b'a\r\n{"x": [3]}\r\n0\r\n\r\n')],
)
@pytest.mark.parametrize("pause", [0, 0.05], ids=["together", "apart"])
def test_an_offer_of_an_upgrade_is_declined_wherever_the_body_falls(demo, framing, body, pause):
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b%b\r\n\r\n" % (RELU.encode(), UPGRADE, framing)
    with socket.create_connection(("127.0.0.1", demo.port), timeout=30) as connection:
        for _ in range(2):
            for piece in (head, body) if pause else (head + body,):
                connection.sendall(piece)
                time.sleep(pause)
            assert read_y(connection) == [3]


@pytest.mark.parametrize("path", ["/health/", "/modules/", "/modules/demo.swiglu/", "/v2/health/ready/", "/docs/"])
def test_a_trailing_slash_changes_nothing(demo, path):
    assert demo.http.get(path, follow_redirects=True).content == demo.http.get(path[:-1]).raise_for_status().content


def test_a_post_to_a_trailing_slash_is_served_without_a_redirect(demo):
    with_slash, without = (demo.http.post(path, json={"x": [1, 2, 3, 4]}) for path in ("/ffn/swiglu/", "/ffn/swiglu"))
    assert with_slash.raise_for_status().json() == without.json()


@pytest.mark.parametrize(
    ("spelling", "name"), [("bf16", "bfloat16"), ("FP16", "float16"), ("torch.float64", "float64"), ("f32", "float32")]
)
def test_a_dtype_may_be_spelt_as_people_do(demo, spelling, name):
    assert demo.http.post(RELU, params={"dtype": spelling}, json={"x": 1}).json()["dtype"] == name


def saved(save, *arguments):
    save(file := io.BytesIO(), *arguments)
    return file.getvalue()


@pytest.mark.parametrize("headers", [{}, BINARY], ids=["json", "binary"])
@pytest.mark.parametrize("path", [RELU, "/ffn/swiglu"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (saved(np.save, np.ones(4)), r"a \.npy file"),
        (saved(np.savez, np.ones(4)), r"a \.npz file"),
        (httpx.Request("POST", "http://localhost", files={"x": b"1"}).read(), "multipart form"),
        (b"{x: [1, 2, 3, 4]}", "Windows shell"),
        (b"'{x:[1,2,3,4]}'", "Windows shell"),
        (rb"{\"x\": [1, 2, 3, 4]}", "Windows shell"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_of_another_kind_is_named(demo, path, headers, body, cause):
    assert_error(demo.http.post(path, content=body, headers=headers), 400, cause)


@pytest.mark.parametrize("key", ["Beta", "betta", "ALPHA", "Hidden"])
def test_a_misspelt_option_in_the_metadata_is_rejected(demo, key):
    tensors = {"x": torch.ones(1), "w_up": torch.ones(1, 1), "w_down": torch.ones(1, 1)}
    body = safetensors.torch.save(tensors, {key: "5", "format": "pt"})
    assert_error(demo.http.post("/ffn/swish", content=body, headers=BINARY), 422, f"has '{key}'.*did you mean")


@pytest.mark.parametrize("path", ["/modules", "/health", "/metrics", "/", "/static/icon.svg", "/nowhere", "/v2"])
def test_every_response_has_a_request_id(demo, path):
    assert demo.http.get(path, headers={"x-request-id": "trace-7"}).headers["x-request-id"] == "trace-7"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")
def test_every_address_means_both_families_and_idle_connections_last_as_long_as_asked():
    with serving("--host", "::", "--keep-alive-seconds=0.2") as server:
        for address in ("127.0.0.1", "::1"):
            with socket.create_connection((address, server.port), timeout=30) as connection:
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: node-7\r\n\r\n")
                assert b"".join(iter(lambda: connection.recv(1 << 16), b"")).startswith(b"HTTP/1.1 200")
