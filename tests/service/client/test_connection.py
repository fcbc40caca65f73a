import socket
import time
from contextlib import contextmanager
from email.utils import formatdate

import numpy as np
import pytest
import safetensors.numpy

from gatedffn import errors
from gatedffn.client import Client
from support.mock import mocking

ANSWER = safetensors.numpy.save({"y": np.array([7.0])})


def succeed(request):
    request.answer(200, ANSWER)


def refuse(status, retry_after=None):
    headers = {"retry-after": retry_after} if retry_after else {}
    return lambda request: request.answer(status, b'{"code": "any", "detail": "its own words"}', headers)


def proxy_page(status):
    return lambda request: request.answer(status, b"<html>\xff</html>")


def drop(request):
    request.hang_up()


def cut_short(request):
    request.answer(200, ANSWER[:20], {"content-length": len(ANSWER)})
    request.hang_up()


@contextmanager
def scripted(*steps, prefix="", **options):
    """A client whose server takes these steps in turn, and the path and body of each request that it has had."""
    seen = []

    def respond(request):
        seen.append((request.path, request.body))
        steps[min(len(seen), len(steps)) - 1](request)

    with mocking(respond) as url, Client(url + prefix, **options) as client:
        yield client, seen


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("fault", [refuse(429), refuse(503), proxy_page(502), proxy_page(503), drop, cut_short])
def test_a_passing_fault_is_retried_with_the_whole_body(fault, size, pauses):
    x = np.arange(size, dtype=float)
    with scripted(fault, fault, succeed) as (client, seen):
        assert client.ffn(x).tolist() == [7]
    assert len(seen) == 3
    assert all(np.array_equal(safetensors.numpy.load(body)["x"], x) for _, body in seen)


def test_a_file_is_sent_again_from_its_start(tmp_path):
    (tmp_path / "file").write_bytes(ANSWER)
    with scripted(drop, lambda request: request.answer(201, b"{}")) as (client, seen):
        client.put_module("mine", tmp_path / "file")
    assert seen == [("/modules/mine", ANSWER)] * 2


@pytest.mark.parametrize(
    ("status", "kind"), [(422, errors.InvalidError), (500, errors.APIError), (504, errors.DeadlineError)]
)
def test_a_lasting_fault_is_not_retried(status, kind):
    with scripted(refuse(status), succeed) as (client, _), pytest.raises(kind, match=r"^its own words$"):
        client.ffn([1])


def test_retries_are_bounded_and_back_off(pauses):
    with scripted(refuse(429), retries=3) as (client, seen), pytest.raises(errors.OverloadedError):
        client.ffn([1])
    assert len(seen) == 4
    assert pauses == sorted(pauses)


@pytest.mark.parametrize("form", [lambda: "30", lambda: formatdate(time.time() + 31, usegmt=True)])
def test_retry_after_is_honoured(form, pauses):
    with scripted(refuse(429, form()), refuse(429, "soon"), succeed) as (client, _):
        client.ffn([1])
    assert 29 < pauses[0] < 32
    assert pauses[1] < 1


def test_a_retry_after_past_the_timeout_is_not_waited_for(pauses):
    with scripted(refuse(503, "3600"), succeed) as (client, _), pytest.raises(errors.UnavailableError):
        client.ffn([1])
    assert not pauses


def test_a_silent_server_is_given_up_at_the_timeout():
    with scripted(lambda _: None, timeout=0.1) as (client, seen), pytest.raises(errors.UnreachableError, match="time"):
        client.ffn([1])
    assert len(seen) <= 1


def test_a_closed_port_is_unreachable_and_fails_the_probes(pauses):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with Client(f"http://127.0.0.1:{bound.getsockname()[1]}") as client:
            assert (client.is_live(), client.is_ready(), pauses) == (False, False, [])
            with pytest.raises(errors.UnreachableError, match=r"no answer from http://127.0.0.1:\d+: .*refused"):
                client.modules()


def test_a_proxy_with_no_server_behind_it_is_unreachable():
    with scripted(proxy_page(502), retries=0) as (client, _), pytest.raises(errors.UnreachableError, match="502 Bad"):
        client.modules()


def test_another_kind_of_server_is_named_as_such():
    with scripted(proxy_page(200)) as (client, _), pytest.raises(errors.APIError, match="not as a gatedffn server"):
        client.modules()


def test_a_delete_whose_answer_was_lost_has_succeeded_but_a_refused_one_has_not():
    with scripted(drop, refuse(404), refuse(503), refuse(404)) as (client, _):
        client.delete_module("mine")
        with pytest.raises(errors.NotFoundError):
            client.delete_module("mine")


def test_a_path_prefix_is_kept():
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
        ("http://127.0.0.1:8000", "secret\nsecret"),
    ],
)
def test_a_malformed_url_or_key_is_refused_without_showing_a_secret(url, key):
    with pytest.raises(errors.SetupError) as raised:
        Client(url, key)
    assert "secret" not in str(raised.value)
