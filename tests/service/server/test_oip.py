import json

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from gatedffn_kernels.arrays import to_tensor
from support.maths import expected_ffn, random_rows
from support.server import assert_served_close

DATATYPES = {"FP32": np.float32, "FP16": np.float16, "BF16": ml_dtypes.bfloat16}


@pytest.fixture
def client(resident):
    with triton.InferenceServerClient(f"127.0.0.1:{resident.port}") as client:
        yield client


def infer(client, x, datatype="FP32", binary=True, model="biased", **options):
    tensor = triton.InferInput("x", list(x.shape), datatype).set_data_from_numpy(x, binary)
    return client.infer(model, [tensor], **options)


@pytest.fixture
def check(module_contents):
    def check(result, x):
        y = result.as_numpy("y")
        assert y.dtype == x.dtype
        assert_served_close(to_tensor(y), expected_ffn(module_contents["biased"][0], "silu", to_tensor(x))[0])

    return check


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("wide")
    assert client.is_model_ready("wide", "1")
    assert not client.is_model_ready("wide", "2")
    assert not client.is_model_ready("nothing")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("biased")
    assert metadata == client.get_model_metadata("biased", "1")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 33]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 9]}]


@pytest.mark.parametrize("request_id", ["", "a", "ab", "abc"])  # moves the tensor through every alignment
@pytest.mark.parametrize("datatype", DATATYPES)
def test_binary_tensors_in_each_datatype(client, check, datatype, request_id):
    x = random_rows(700, 3, 33).numpy().astype(DATATYPES[datatype])
    result = infer(client, x, datatype, request_id=request_id, model_version="1", priority=1)
    check(result, x)
    assert result.get_response().get("id", "") == request_id


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("rows", [0, 5])
def test_json_and_binary_mix(client, check, binary_in, binary_out, rows):
    x = random_rows(rows, 33).numpy()
    result = infer(client, x, binary=binary_in, outputs=[triton.InferRequestedOutput("y", binary_data=binary_out)])
    check(result, x)
    assert ("data" in result.get_output("y")) is not binary_out


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_both_ways(client, check, algorithm):
    x = random_rows(700, 33).numpy()
    check(infer(client, x, request_compression_algorithm=algorithm, response_compression_algorithm=algorithm), x)


def test_a_response_is_compressed_only_for_a_client_that_names_one_encoding(resident):
    body = {"inputs": [{"name": "x", "shape": [8], "datatype": "FP32", "data": [0] * 8}]}
    for accepted, used in (("gzip", "gzip"), ("gzip, deflate", None)):
        response = resident.http.post("/v2/models/plain/infer", json=body, headers={"accept-encoding": accepted})
        assert response.headers.get("content-encoding") == used
        assert response.json()["outputs"][0]["data"] == [0] * 8


@pytest.mark.parametrize(
    ("width", "options", "status", "message"),
    [
        (32, {}, "422", "x has 32 columns, but biased takes 33"),
        (33, {"model": "biassed"}, "404", "did you mean biased"),
        (33, {"model_version": "2"}, "404", "version 1 alone"),
        (33, {"outputs": [triton.InferRequestedOutput("z")]}, "422", "has one output, y"),
        (33, {"outputs": [triton.InferRequestedOutput("y", class_count=2)]}, "422", "classification"),
        (33, {"timeout": 1}, "504", "deadline of 0.001 ms"),
    ],
)
def test_the_client_can_read_our_errors(client, width, options, status, message):
    with pytest.raises(InferenceServerException, match=message) as raised:
        infer(client, np.ones((1, width), np.float32), **options)
    assert raised.value.status() == status


@pytest.mark.parametrize(
    "extra",
    [
        {"model_name": "plain", "parameters": None, "outputs": None, "id": None},
        {"outputs": [{"name": "y", "parameters": {"content_type": "np"}}]},
        {"outputs": [{"name": "y", "parameters": None}], "parameters": {"content_type": "np"}},
    ],
    ids=str,
)
def test_what_other_clients_add_is_accepted(resident, extra):
    x = {"name": "x", "shape": [1, 8], "datatype": "FP32", "data": [0] * 8, "parameters": None}
    response = resident.http.post("/v2/models/plain/infer", json={"inputs": [x], **extra})
    assert response.json()["outputs"][0]["data"] == [0] * 8


def test_a_raw_binary_request_is_rows_of_float32(resident, module_contents):
    x, path, headers = random_rows(3, 33), "/v2/models/biased/infer", {"inference-header-content-length": "0"}
    response = resident.http.post(path, content=x.numpy().tobytes(), headers=headers)
    y = np.frombuffer(response.content, np.float32, offset=int(response.headers["inference-header-content-length"]))
    assert_served_close(torch.tensor(y).view(3, 9), expected_ffn(module_contents["biased"][0], "silu", x)[0])
    assert "not whole rows of 33" in resident.http.post(path, content=bytes(100), headers=headers).json()["error"]


def test_nested_data_in_any_encoding(resident, module_contents):
    x = random_rows(2, 33, dtype=torch.bfloat16)
    body = json.dumps({"inputs": [{"name": "x", "shape": [2, 33], "datatype": "BF16", "data": x.tolist()}]})
    (y,) = resident.http.post("/v2/models/biased/infer", content=body.encode("utf-16")).json()["outputs"]
    got = torch.tensor(y["data"], dtype=x.dtype).view(y["shape"])
    assert_served_close(got, expected_ffn(module_contents["biased"][0], "silu", x)[0])


@pytest.mark.parametrize(
    ("change", "tail", "status", "message"),
    [
        ({"data": [0] * 7}, None, 422, "x's data has shape [7]"),
        ({"data": [[0] * 4] * 2}, None, 422, "x's data has shape [2, 4]"),
        ({"data": [None] * 8}, None, 422, "x[0] is null"),
        ({"data": [1e39] * 8}, None, 422, "too large for float32"),
        ({"data": [0] * 8, "datatype": "INT8"}, None, 422, "FP32, FP16, BF16"),
        ({}, None, 422, "either data or"),
        ({"parameters": {"binary_data_size": 32}}, b"\0" * 31, 400, "31 bytes follow the JSON"),
        ({"parameters": {"binary_data_size": 16}}, b"\0" * 16, 422, "FP32 [1, 8] takes 32"),
    ],
)
def test_a_tensor_that_does_not_match_its_description_gets_a_clear_error(resident, change, tail, status, message):
    text = json.dumps({"inputs": [{"name": "x", "shape": [1, 8], "datatype": "FP32", **change}]}).encode()
    headers = {"inference-header-content-length": str(len(text))} if tail else {}
    response = resident.http.post("/v2/models/plain/infer", content=text + (tail or b""), headers=headers)
    assert response.status_code == status
    assert message in response.json()["error"]


@pytest.mark.parametrize("length", ["3", "-1", "x", "9" * 5000], ids=lambda value: value[:3])
def test_a_json_length_past_the_body_is_rejected(resident, length):
    response = resident.http.post(
        "/v2/models/plain/infer", content=b"{}", headers={"inference-header-content-length": length}
    )
    assert response.status_code == 400
    assert "up to the body's 2 bytes" in response.json()["error"]
