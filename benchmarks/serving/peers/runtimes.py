"""The forms in which a peer may run the layer. All widen it to float32 at load: bfloat16 arithmetic is too coarse."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from benchmarks.serving.peers.setting import Setting

Array = NDArray[np.float32]
Forward = Callable[[Array], Array]

GRAPH = """
    <ir_version: 8, opset_import: ["": 17]>
    swiglu (float[rows, d_model] x) => (float[rows, d_model] y) {
        gate = MatMul(x, w_gate)
        up = MatMul(x, w_up)
        sigmoid = Sigmoid(gate)
        silu = Mul(gate, sigmoid)
        hidden = Mul(silu, up)
        y = MatMul(hidden, w_down)
    }
"""


def load(path: str, setting: Setting) -> Forward:
    weights = {name: w.astype(np.float32) for name, w in safetensors.numpy.load_file(path).items()}
    forward = RUNTIMES[setting.runtime](setting.threads, **weights)
    gc.freeze()  # as gatedffn does, so that no collection walks everything that was imported
    return forward


def d_model(path: str) -> int:
    return len(safetensors.numpy.load_file(path)["w_up"])


def run_batch(forward: Forward, parts: Sequence[Array]) -> Sequence[Array]:
    """Parts have equal shapes."""
    if len(parts) == 1:
        return [forward(parts[0])]
    return list(forward(np.concatenate(parts)).reshape(len(parts), len(parts[0]), -1))


def _eager(threads: int, w_gate: Array, w_up: Array, w_down: Array, order: Any) -> Forward:
    import torch

    torch.set_num_threads(threads)
    gate, up, down = (torch.from_numpy(np.asarray(w, order=order)) for w in (w_gate, w_up, w_down))

    def forward(array: Array) -> Array:
        x = torch.from_numpy(array)
        return (torch.nn.functional.silu(x @ gate, inplace=True).mul_(x @ up) @ down).numpy()

    return forward


def _onednn(threads: int, w_gate: Array, w_up: Array, w_down: Array) -> Forward:
    """torch's private operators on packed weights, with the activation and the product fused."""
    import torch

    torch.set_num_threads(threads)
    linear, pack = torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._reorder_linear_weight
    gate, up, down = (pack(torch.from_numpy(w.T.copy()), 64) for w in (w_gate, w_up, w_down))

    def forward(array: Array) -> Any:
        x = torch.from_numpy(array)
        hidden = linear.binary(x, linear.default(x, gate, None, "swish", [], ""), up, None, "mul")
        return linear.default(hidden, down, None, "none", [], "").numpy()

    return forward


def onnx_runtime(threads: int, w_gate: Array, w_up: Array, w_down: Array) -> Forward:
    import onnx
    import onnxruntime

    model, weights = onnx.parser.parse_model(GRAPH), {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(["y"], {"x": x})[0]


RUNTIMES: dict[str, Callable[..., Forward]] = {
    "eager [in, out]": partial(_eager, order="C"),
    "eager [out, in]": partial(_eager, order="F"),
    "oneDNN": _onednn,
    "ONNX Runtime": onnx_runtime,
}
