"""Bodies as people really send them, good and bad."""

import gzip
import json
import zlib

import pytest
import safetensors.torch
import torch

from support.server import BINARY, assert_error

PATH = "/activations/relu"
CLEAN = json.dumps({"x": [[1.5, -2], [3, 4e2]]}, indent=2)
GOOD = safetensors.torch.save({"x": torch.ones(2)})


def with_header(header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (CLEAN.encode("utf-8-sig"), {}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.encode("utf-16-be"), {"content-type": "application/json; charset=utf-16"}),
        (CLEAN.replace("\n", "\r\n") + "\r\n", {"content-type": "text/plain"}),
        (CLEAN, {"content-type": "application/x-www-form-urlencoded"}),
        (iter([CLEAN[:9].encode(), CLEAN[9:].encode()]), {}),
        (gzip.compress(CLEAN.encode()), {"content-encoding": "gzip"}),
        (zlib.compress(CLEAN.encode()), {"content-encoding": "deflate"}),
        ('{"x": [[1.5, -100000000000000000000], [3, 400]], "dtype": null}', {}),
    ],
    ids=["bom", "powershell", "utf-16-be", "crlf", "curl", "chunked", "gzip", "deflate", "javascript"],
)
def test_json_as_people_save_it_gives_the_same_response(demo, content, headers):
    assert demo.http.post(PATH, content=content, headers=headers).json()["y"] == [[1.5, 0], [3, 400]]


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        ("", 400, "not JSON: it is empty"),
        ('{"x": [1, 2,]}', 400, "not JSON: .*line 1 column 1[23]"),
        ("{'x': [1]}", 400, "double quotes"),
        (b'{"x": "\xff"}', 400, "not JSON: .*can't decode"),
        (GOOD, 400, "for safetensors send Content-Type"),
        ('{"x": [NaN]}', 400, "holds NaN.*safetensors"),
        ('{"x": [-Infinity]}', 400, "holds -Infinity.*safetensors"),
        ('{"x": ' + "[" * 100_000 + "]" * 100_000 + "}", 400, "nested too deeply"),
        ('{"x": ' + "[" * 17 + "1" + "]" * 17 + "}", 422, "x is nested 17 deep"),
        ("[1, 2]", 422, "the body is a list, but must be an object"),
        ('{"x": [[1, 2], [3]]}', 422, r"ragged: x\[1\] is a list of 1, but x\[0\] is a list of 2"),
        ('{"x": [[1, 2], [3], [4, 5, 6]]}', 422, r"ragged: x\[1\] is a list of 1"),
        ('{"x": [[1, 2], [3, [4]]]}', 422, r"ragged: x\[1\]\[1\] is a list"),
        ('{"x": [1, [2, 3], []]}', 422, r"ragged: x\[1\] is a list"),
        ('{"x": [[1], 2]}', 422, r"ragged: x\[1\] is a number"),
        ('{"x": [[[1], [2]], [[3, 4], []]]}', 422, r"ragged: x\[1\]\[0\] is a list of 2"),
        ('{"x": [[], [[]]]}', 422, "ragged"),
        ('{"x": [1, null]}', 422, r"x\[1\] is null, but must be a number"),
        ('{"x": [[1], [true]]}', 422, r"x\[1\]\[0\] is a boolean"),
        ('{"x": ["1.5"]}', 422, r"x\[0\] is a string"),
        ('{"x": {"data": [1]}}', 422, "x is an object"),
        ('{"x": false}', 422, "x is a boolean"),
        ('{"x": [0, 1e39]}', 422, r"x\[1\] is 1e\+39, which is too large for float32; safetensors"),
        ('{"x": 70000, "dtype": "float16"}', 422, "too large for float16"),
        ('{"x": [1e999]}', 422, "too large for any dtype"),
        ('{"x": [1' + "0" * 400 + "]}", 422, "too large for any dtype"),
        ('{"x": [1], "x": [2]}', 422, "'x' is given twice"),
        ('{"x": [1], "' + "k" * 100_000 + '": 1}', 422, "is not a field"),
        ('{"x": [1], "\\ud800": 1}', 422, "is not a field"),
        ('{"x": [1], "dtype": "\\ud800"}', 422, "dtype is"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_json_gets_a_clear_error(demo, content, status, message):
    assert_error(demo.http.post(PATH, content=content), status, message)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"", 400, "0 bytes, too few"),
        (GOOD[:20], 400, "header is cut"),
        (GOOD[:-1], 400, "is cut: its header lists 8 bytes of data, but 7 came"),
        (GOOD + b"\0", 400, "bytes left over"),
        (b"\xff" * 64, 400, "claims a header of 18446744073709551615 bytes"),
        (b'{"x": [1, 2]}', 400, "if it is JSON, send Content-Type: application/json"),
        (with_header(b"{oops"), 400, "malformed"),
        (with_header([]), 400, "malformed"),
        (with_header(b"[" * 50_000), 400, "malformed"),
        (with_header({"x": entry(shape=[-2])}), 400, "malformed"),
        (with_header(f'{{"x": {json.dumps(entry())}, "x": {json.dumps(entry())}}}'.encode()), 400, "one name twice"),
        (with_header({"x": entry(shape=[10**6])}), 400, r"need \[0, 4000000\]"),
        (with_header({"x": entry(), "grad": entry()}), 400, r"need \[8, 16\]"),
        (with_header({"x": entry(shape=[2**62, 2**62, 0], offsets=[0, 0])}, b""), 400, "no body can hold"),
        (with_header({"x": entry(shape=[1] * 40 + [2])}), 422, "41 axes"),
        (with_header({"x": entry("BOOL", [8])}), 422, "'x' has dtype 'BOOL', but must be one of F32"),
        (with_header({"input": entry()}), 422, "'input' is not a field; they are x, gate, up"),
        (with_header({"axis": entry()}), 422, "put it in the query string"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_safetensors_gets_a_clear_error(demo, content, status, message):
    assert_error(demo.http.post(PATH, content=content, headers=BINARY), status, message)


def test_a_tensor_at_an_odd_offset_is_read_correctly(demo):
    header = json.dumps({"x": entry()}).encode()
    body = with_header(header + b" " * (1 - len(header) % 2), torch.tensor([3.0, -1]).numpy().tobytes())
    response = demo.http.post(PATH, content=body, headers={"content-type": "Application/Octet-Stream"})
    assert safetensors.torch.load(response.content)["y"].tolist() == [3, 0]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [(b"{}", "br", "must be gzip or deflate"), (b"{}", "gzip", "not gzip"), (gzip.compress(b"{}")[:-3], "gzip", "cut")],
    ids=["unknown", "plain", "cut"],
)
def test_bad_compression_gets_a_clear_error(demo, content, encoding, message):
    assert_error(demo.http.post(PATH, content=content, headers={"content-encoding": encoding}), 400, message)
