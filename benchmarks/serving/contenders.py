"""The servers that are compared: how each is started, and the requests that it takes."""

import json
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import torch
from torch import Tensor

from benchmarks import environment
from benchmarks.processes import Server, launch
from benchmarks.serving.peers.setting import Setting
from benchmarks.wrk import Request, json_request, safetensors_request

US = "gatedffn"
OCTETS = {"Content-Type": "application/octet-stream"}


class Cell(NamedTuple):
    layer: str  # D_MODELxD_FF
    rows: int
    body: str
    clients: int

    def __str__(self) -> str:
        return f"{self.layer.replace('x', '×')}, {self.rows}, {self.body}, {self.clients}"

    def run_seconds(self, seconds: int) -> int:
        """Longer where one response can take a second, since requests that are open when a run ends do not count."""
        return 3 * seconds if self.rows * self.clients > 1000 else seconds


LAYERS = ("576x1536", "896x4864")  # those of SmolLM2-135M and Qwen2.5-0.5B
ROWS, BODIES, CLIENTS = (1, 128), ("JSON", "binary"), (1, 64)
CELLS = tuple(Cell(*each) for each in product(LAYERS, ROWS, BODIES, CLIENTS))


class Peer(NamedTuple):
    label: str
    server: str  # peers/<server>_server.py
    for_a_row: tuple[str, ...]  # the runtimes worth a trial; timed alone, the others were clearly slower
    for_batches: tuple[str, ...]

    def launch(self, layer: Path, setting: Setting) -> AbstractContextManager[Server]:
        python = (environment.TRITON if self.server == "triton" else environment.PEERS).python()
        command = [python, "-m", f"benchmarks.serving.peers.{self.server}_server", layer, json.dumps(setting)]
        return launch(command, {"triton": "/v2/health/ready", "mosec": "/", "tutorial": "/docs"}[self.server])


PEERS = {
    "triton-torch": Peer("Triton server + torch", "triton", ("eager [in, out]", "oneDNN"), ("oneDNN",)),
    "mosec-torch": Peer("mosec + torch", "mosec", ("eager [in, out]", "oneDNN"), ("oneDNN",)),
    "mosec-eager": Peer("mosec + eager torch", "mosec", ("eager [in, out]",), ("eager [out, in]",)),
    "mosec-onnx": Peer("mosec + ONNX Runtime", "mosec", ("ONNX Runtime",), ("ONNX Runtime",)),
    "fastapi": Peer("FastAPI tutorial", "tutorial", (), ()),
}


def request_for(server: str, body: str, x: Tensor) -> Request:
    """A binary body is safetensors for us, and bare float32 bytes for the peers."""
    if server == "triton":
        return _triton_request(body, x)
    if body == "JSON":
        path = {US: "/ffn/swiglu", "mosec": "/inference", "tutorial": "/json"}[server]
        return json_request(path, {"x": x}, lambda response: response.json()["y"])
    if server == US:
        return safetensors_request("/ffn/swiglu", {"x": x})
    path = "/inference" if server == "mosec" else f"/binary?rows={len(x)}"
    return Request([path], OCTETS, x.numpy().tobytes(), read_floats)


def read_floats(response: httpx.Response) -> Tensor:
    """They follow the Open Inference Protocol's JSON, if there is any."""
    start = int(response.headers.get("Inference-Header-Content-Length", 0))
    return torch.tensor(np.frombuffer(response.content[start:], np.float32))


def inference_request(x: Tensor) -> Request:
    """The Open Inference Protocol's JSON."""
    document = {"inputs": [{"name": "x", "shape": list(x.shape), "datatype": "FP32", "data": x.flatten()}]}
    return json_request("/v2/models/layer/infer", document, lambda response: response.json()["outputs"][0]["data"])


def _triton_request(body: str, x: Tensor) -> Request:
    if body == "JSON":
        return inference_request(x[None])
    raw = OCTETS | {"Inference-Header-Content-Length": "0"}  # its cheapest form, with no JSON to parse
    return Request(["/v2/models/layer/infer"], raw, x.numpy().tobytes(), read_floats)
