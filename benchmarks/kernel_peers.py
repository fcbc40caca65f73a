"""A SwiGLU block in each of the CPU kernel's peers, set up as each is fastest.

ONNX Runtime and OpenVINO go in an environment of their own, which also sees the project's packages:

    python -m venv .venv-peers
    python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
        > "$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
    .venv-peers/bin/pip install -r benchmarks/requirements-kernels.txt
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # both report as they are imported

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import openvino
import openvino.opset13 as ops
import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.arrays import to_array

LazyWeights = tuple[Tensor, Tensor, Tensor]  # gate, up and down as [out, in]
Peer = Callable[[Tensor], Callable[[], Any]]  # binds x outside the timing; the call gives y as a tensor or an array

NARROW_PEER = "OpenVINO: bfloat16 weights"
VERSIONS = {"torch": torch.__version__, "ONNX Runtime": onnxruntime.__version__, "OpenVINO": openvino.__version__}


def peers(narrow: LazyWeights, dtype: torch.dtype) -> dict[str, Peer]:
    """Those that compute in `dtype`, by name. What follows a colon tells one library's settings apart."""
    block = (narrow[0].to(dtype), narrow[1].to(dtype), narrow[2].to(dtype))
    found = {
        "torch: [out, in]": eager(block),
        "torch: [in, out]": eager(tuple(each.T.contiguous().T for each in block)),
        "oneDNN": onednn(block),
    }
    if "ONEDNN_MAX_CPU_ISA" in os.environ:  # the other two are not held to it
        return found
    found["OpenVINO"] = open_vino(block, dtype)
    if dtype == torch.float32:
        found |= {NARROW_PEER: open_vino(narrow, dtype), "ONNX Runtime": onnx_runtime(block)}
    return found


def eager(block: tuple[Tensor, ...]) -> Peer:
    gate, up, down = block
    return lambda x: lambda: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def onednn(block: LazyWeights) -> Peer:
    """Weights packed for the row count, with the activation and the product fused, as torch.compile emits it."""
    linear = torch.ops.mkldnn._linear_pointwise

    def bind(x: Tensor) -> Callable[[], Any]:
        gate, up, down = (torch.ops.mkldnn._reorder_linear_weight(each, len(x)) for each in block)

        def call() -> Any:
            hidden = linear.binary(x, linear.default(x, gate, None, "swish", [], ""), up, None, "mul")
            return linear.default(hidden, down, None, "none", [], "")

        return call

    return bind


def onnx_runtime(block: LazyWeights) -> Peer:
    node, value = onnx.helper.make_node, partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    graph = onnx.helper.make_graph(
        [
            node("MatMul", ["x", "w_gate"], ["gate"]),
            node("MatMul", ["x", "w_up"], ["up"]),
            node("Sigmoid", ["gate"], ["sigmoid"]),
            node("Mul", ["gate", "sigmoid"], ["silu"]),
            node("Mul", ["silu", "up"], ["hidden"]),
            node("MatMul", ["hidden", "w_down"], ["y"]),
        ],
        "swiglu",
        [value("x", shape=["rows", block[0].shape[1]])],
        [value("y", shape=["rows", block[2].shape[0]])],
        [
            onnx.numpy_helper.from_array(each.T.contiguous().numpy(), name)
            for name, each in zip(("w_gate", "w_up", "w_down"), block, strict=True)
        ],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def bind(x: Tensor) -> Callable[[], Any]:
        feed = {"x": x.numpy()}
        return lambda: session.run(["y"], feed)[0]

    return bind


def open_vino(block: LazyWeights, dtype: torch.dtype) -> Peer:
    """Computes in `dtype`. Given narrower weights, it keeps them so and widens them as it goes."""
    kinds = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}

    def wrap(tensor: Tensor) -> Any:
        bits = to_array(tensor).view(np.float32 if tensor.dtype == torch.float32 else np.float16)
        return openvino.Tensor(bits, openvino.Shape(list(tensor.shape)), kinds[tensor.dtype])

    def project(x: Any, weight: Tensor) -> Any:
        return ops.matmul(x, ops.convert(openvino.op.Constant(wrap(weight)), kinds[dtype]), False, True)

    def bind(x: Tensor) -> Callable[[], Any]:
        rows = ops.parameter(list(x.shape), kinds[dtype])  # a fixed shape is its fastest
        silu = ops.swish(project(rows, block[0]), ops.constant(1, kinds[dtype]))
        y = project(ops.multiply(silu, project(rows, block[1])), block[2])
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": kinds[dtype],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        request = openvino.Core().compile_model(openvino.Model([y], [rows]), "CPU", settings).create_infer_request()
        answer = torch.empty(len(x), len(block[2]), dtype=dtype)
        request.set_input_tensor(wrap(x))
        request.set_output_tensor(wrap(answer))

        def call() -> Tensor:
            request.infer(share_outputs=True)
            return answer

        return call

    return bind
