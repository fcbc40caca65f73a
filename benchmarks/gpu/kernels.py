"""A dense SwiGLU layer in bfloat16 beside its peers."""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.layers import Layer
from benchmarks.timing import microseconds, table
from gatedffn.commands.measure import Stopwatch, TorchFFN, stopwatch
from gatedffn_kernels import FusedFFN, Weights, gpu
from gatedffn_kernels.formulas import silu
from gatedffn_kernels.parameters import NO_PARAMETER

EAGER, OURS, UNGRAPHED = "eager torch", "ours", "ours, no graph"
SPEED_UP = "best peer ÷ ours"


def report(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int]) -> str:
    watch = stopwatch(device)
    lines = [line for size in sizes for line in _measure(Layer(size, device), row_counts, watch)]
    mean = geometric_mean(float(line[SPEED_UP]) for line in lines)
    return (
        f'SwiGLU in bfloat16. All but "{EAGER}" and "{UNGRAPHED}" are replayed as CUDA graphs. '
        f"The geometric mean of {SPEED_UP} is {mean:.2f}.\n\n{table(lines[0], map(dict.values, lines))}"
    )


def _measure(layer: Layer, row_counts: Sequence[int], watch: Stopwatch) -> Iterator[dict[str, object]]:
    peers, ours = _peers(layer.weights), FusedFFN(layer.weights, backend="triton")
    copy_seconds, peak_flops = watch.copy_seconds(layer.weights.nbytes), watch.peak_flops(torch.bfloat16)
    for rows in row_counts:
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        seconds = {
            name: layer.seconds(ffn, rows, watch.seconds if name in (EAGER, UNGRAPHED) else watch.graphed_seconds)
            for name, ffn in (peers | {OURS: ours, UNGRAPHED: ours}).items()
        }
        yield {
            "layer": layer.size,
            "rows": rows,
            **{name: microseconds(each) for name, each in seconds.items()},
            SPEED_UP: f"{min(map(seconds.get, peers)) / seconds[OURS]:.2f}",
            "of copy bandwidth": f"{copy_seconds / seconds[OURS]:.0%}",
            "of cuBLAS's rate": f"{rows * ours.spec.flops_per_row / seconds[OURS] / peak_flops:.0%}",
        }


def _peers(weights: Weights) -> dict[str, Callable[[Tensor], Tensor]]:
    eager = TorchFFN(weights, torch.bfloat16)
    w_gate, w_up, w_down = eager.gate[0], eager.up[0], eager.down[0]
    w_both = torch.cat([w_gate, w_up])

    def around(silu_times: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: F.linear(silu_times(F.linear(x, w_gate), F.linear(x, w_up)), w_down)

    def merged(x: Tensor) -> Tensor:
        """Two products and, once compiled, one kernel between them."""
        gate, up = F.linear(x, w_both).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, w_down)

    peers = {
        EAGER: eager,
        "cuBLAS + one kernel": around(lambda gate, up: gpu.elementwise(silu, gate, NO_PARAMETER, [up])),
        "torch.compile": torch.compile(merged, dynamic=False, backend="inductor" if w_up.is_cuda else "eager"),
    }
    if w_up.is_cuda and find_spec("liger_kernel"):
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        peers["Liger"] = around(LigerSiLUMulFunction.apply)
    return peers
