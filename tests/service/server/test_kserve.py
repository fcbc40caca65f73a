"""KServe's own REST client against /v2. It runs in an environment of its own, which `.ci/install-tools` makes."""

import json

import pytest
import torch

from support.maths import expected_ffn, random_rows
from support.server import assert_served_close
from support.tools import run_tool

pytestmark = pytest.mark.slow

X = random_rows(2, 3, 33).half().float()  # exact in both datatypes
REQUESTS = {
    "json": {"datatype": "FP32", "binary": False},
    "binary": {"datatype": "FP32", "binary": True},
    "binary response": {"datatype": "FP16", "binary": True, "parameters": {"binary_data_output": True}},
    "named output": {"datatype": "FP32", "binary": False, "output": {"binary_data": True}},
    "content type": {"datatype": "FP32", "binary": False, "output": {"content_type": "np"}},
    "wrong width": {"datatype": "FP32", "binary": False, "model": "wide"},
}
PROGRAM = """
import asyncio, json, sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

url, rows, requests = json.load(sys.stdin)

async def infer(client, name, datatype, binary, model="biased", parameters=None, output=None):
    x = InferInput("x", list(np.shape(rows)), datatype)
    x.set_data_from_numpy(np.array(rows, datatype.replace("FP", "float")), binary_data=binary)
    outputs = output and [RequestedOutput("y", output)]
    request = InferRequest(model, [x], request_id=name, parameters=parameters, request_outputs=outputs)
    try:
        response = await client.infer(url, request, model)
    except httpx.HTTPStatusError as error:
        return {"error": str(error)}
    y = response.get_output_by_name("y").as_numpy()
    return {"id": response.id, "model": response.model_name, "dtype": y.dtype.name, "y": y.tolist()}

async def main():
    async with InferenceRESTClient(RESTConfig(protocol="v2", transport=httpx.AsyncHTTPTransport())) as client:
        results = {name: await infer(client, name, **request) for name, request in requests.items()}
        results["server"] = [await client.is_server_live(url), await client.is_server_ready(url)]
        results["models"] = [await client.is_model_ready(url, name) for name in ("wide", "absent")]
    json.dump(results, sys.stdout)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def results(resident):
    given = json.dumps([resident.url, X.tolist(), REQUESTS])
    return json.loads(run_tool("kserve-python", "-Ic", PROGRAM, input=given).stdout)


@pytest.mark.parametrize("name", [name for name in REQUESTS if name != "wrong width"])
def test_kserves_client_gets_the_right_rows(results, module_contents, name):
    result = results[name]
    assert "error" not in result, result["error"]
    assert (result["id"], result["model"]) == (name, "biased")
    assert result["dtype"] == REQUESTS[name]["datatype"].replace("FP", "float")
    y = torch.tensor(result["y"], dtype=getattr(torch, result["dtype"]))
    assert_served_close(y, expected_ffn(module_contents["biased"][0], "silu", X)[0])


def test_kserves_client_shows_an_errors_cause(results):
    assert "x has 33 columns, but wide takes 96" in results["wrong width"]["error"]


def test_kserves_client_reads_the_health_of_the_server_and_its_models(results):
    assert results["server"] == [True, True]
    assert results["models"] == [True, False]
