"""A SwiGLU layer in each of the CPU kernel's peers, set up as each is fastest. It runs in `environment.PEERS`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # both report as they are imported

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import openvino
import openvino.opset13 as ops
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.serving.peers import runtimes
from gatedffn_kernels.arrays import to_array

Matrices = tuple[Tensor, ...]  # gate, up and down as [out, in]
Peer = Callable[[Tensor], Callable[[], Any]]  # binds x outside the timing; the call gives y as a tensor or an array

NARROW_PEER = "OpenVINO: bfloat16 weights"
VERSIONS = {"torch": torch.__version__, "ONNX Runtime": onnxruntime.__version__, "OpenVINO": openvino.__version__}


def peers(narrow: Matrices, dtype: torch.dtype) -> dict[str, Peer]:
    """Those that compute in `dtype`, by name. What follows a colon tells one library's settings apart."""
    matrices = tuple(each.to(dtype) for each in narrow)
    found = {
        "torch: [out, in]": eager(matrices),
        "torch: [in, out]": eager(tuple(each.T.contiguous().T for each in matrices)),
    }
    if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # most CPUs need AVX-512 for that
        found |= {"oneDNN": onednn(matrices), "OpenVINO": open_vino(matrices, dtype)}
    if dtype == torch.float32:
        found |= {NARROW_PEER: open_vino(narrow, dtype), "ONNX Runtime": onnx_runtime(matrices)}
    return found


def eager(matrices: Matrices) -> Peer:
    gate, up, down = matrices
    return lambda x: lambda: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def onednn(matrices: Matrices) -> Peer:
    """Weights packed for the row count, with the activation and the product fused, as torch.compile emits it."""
    linear = torch.ops.mkldnn._linear_pointwise

    def bind(x: Tensor) -> Callable[[], Any]:
        gate, up, down = (torch.ops.mkldnn._reorder_linear_weight(each, len(x)) for each in matrices)

        def call() -> Any:
            hidden = linear.binary(x, linear.default(x, gate, None, "swish", [], ""), up, None, "mul")
            return linear.default(hidden, down, None, "none", [], "")

        return call

    return bind


def onnx_runtime(matrices: Matrices) -> Peer:
    run = runtimes.onnx_runtime(torch.get_num_threads(), *(each.T.contiguous().numpy() for each in matrices))
    return lambda x: partial(run, x.numpy())


def open_vino(matrices: Matrices, dtype: torch.dtype) -> Peer:
    """Computes in `dtype`. Given narrower weights, it keeps them so and widens them as it goes."""
    kinds = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}

    def wrap(tensor: Tensor) -> Any:
        bits = to_array(tensor).view(np.float32 if tensor.dtype == torch.float32 else np.float16)
        return openvino.Tensor(bits, openvino.Shape(list(tensor.shape)), kinds[tensor.dtype])

    def project(x: Any, weight: Tensor) -> Any:
        return ops.matmul(x, ops.convert(openvino.op.Constant(wrap(weight)), kinds[dtype]), False, True)

    def bind(x: Tensor) -> Callable[[], Any]:
        rows = ops.parameter(list(x.shape), kinds[dtype])  # a fixed shape is its fastest
        silu = ops.swish(project(rows, matrices[0]), ops.constant(1, kinds[dtype]))
        y = project(ops.multiply(silu, project(rows, matrices[1])), matrices[2])
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": kinds[dtype],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        request = openvino.Core().compile_model(openvino.Model([y], [rows]), "CPU", settings).create_infer_request()
        output = torch.empty(len(x), len(matrices[2]), dtype=dtype)
        request.set_input_tensor(wrap(x))
        request.set_output_tensor(wrap(output))

        def call() -> Tensor:
            request.infer(share_outputs=True)
            return output

        return call

    return bind
