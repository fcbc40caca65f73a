"""ONNX Runtime's `MatMulNBits` in its exact mode, which keeps float32 rows, on the same int4 weights as ours."""

import onnx
import onnxruntime
import torch

from benchmarks.cpu_peers.layer import Contender, Layer
from gatedffn_kernels.spec import ROLES

onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)  # or each copy's pool would spin against the next


def onnx_runtime(layer: Layer) -> Contender:
    """For a dense layer."""
    weights, node = layer.weights("int4"), onnx.helper.make_node
    nodes, constants = {}, []
    for role, each in zip(ROLES, weights.expert(0).projections, strict=True):
        codes = each.weight.T.reshape(each.d_out, -1, each.groups.size // 2)
        for name, tensor in ((f"w_{role}", codes), (f"s_{role}", each.groups.scales.T.float().flatten())):
            constants.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        inputs = ["hidden" if role == "down" else "x", f"w_{role}", f"s_{role}"]
        sizes = {"K": each.d_in, "N": each.d_out, "bits": 4, "block_size": each.groups.size}
        nodes[role] = node("MatMulNBits", inputs, [role], domain="com.microsoft", accuracy_level=1, **sizes)
    silu = [node("Sigmoid", ["gate"], ["sigmoid"]), node("Mul", ["gate", "sigmoid"], ["silu"])]
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", layer.d_model])
        for name in ("x", "down")
    )
    steps = [nodes["gate"], nodes["up"], *silu, node("Mul", ["silu", "up"], ["hidden"]), nodes["down"]]
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(steps, "swiglu", [x], [y], constants)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    copies = [onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]) for _ in range(layer.experts)]
    return Contender(
        weights, lambda x: lambda ids, _: torch.from_numpy(copies[ids[0, 0]].run(None, {"x": x.numpy()})[0])
    )
