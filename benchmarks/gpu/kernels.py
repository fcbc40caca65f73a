"""SwiGLU in bfloat16 beside its peers, and each target beside what was measured."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers import Layer
from benchmarks.timing import microseconds, table
from gatedffn.codecs import BFLOAT16
from gatedffn.commands.measure import Stopwatch, TorchFFN, stopwatch
from gatedffn.engine.accuracy import Probe
from gatedffn_kernels import ACTIVATIONS, FusedFFN, Weights, gpu
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.parameters import NO_PARAMETER

EAGER, OURS, INT8, UNGRAPHED = "eager torch", "ours", "ours, int8", "ours, no graph"
(SILU,) = (each for each in ACTIVATIONS if each.name == "silu")


class Cell(NamedTuple):
    size: str
    rows: int
    seconds: dict[str, float]
    of_bandwidth: float
    of_flops: float

    @property
    def best_peer(self) -> float:
        return min(seconds for name, seconds in self.seconds.items() if name not in (OURS, INT8, UNGRAPHED))

    def speed_up(self, ours: str = OURS) -> float:
        return self.best_peer / self.seconds[ours]


def report(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int]) -> str:
    watch = stopwatch(device)
    cells = [cell for size in sizes for cell in _measure(size, row_counts, watch)]
    header = ("layer", "rows", *cells[0].seconds, "best peer ÷ ours", "of copy bandwidth", "of cuBLAS's rate")
    lines = (
        (
            *each[:2],
            *map(microseconds, each.seconds.values()),
            f"{each.speed_up():.2f}",
            *map("{:.0%}".format, each[3:]),
        )
        for each in cells
    )
    method = "µs for a call on an idle GPU with L2 flushed. All but the first and last are replayed as CUDA graphs."
    return f"{method}\n\n{table(header, lines)}\n\n{table(('', 'target', 'measured', ''), _targets(cells))}"


def _measure(size: str, row_counts: Sequence[int], watch: Stopwatch) -> Iterator[Cell]:
    weights = Weights.named(Layer.seeded(size).tensors, "swiglu").to(watch.device)
    quantized = weights.quantized()
    probe, int8_probe = Probe(weights), Probe(quantized)
    ours = FusedFFN(weights, backend="triton")
    contenders = _peers(weights) | {OURS: ours, INT8: FusedFFN(quantized, backend="triton"), UNGRAPHED: ours}
    copy_seconds, peak_flops = watch.copy_seconds(weights.nbytes), watch.peak_flops(torch.bfloat16)
    for rows in row_counts:
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        x, seconds = to_tensor(probe.rows(BFLOAT16, rows)).to(watch.device), {}
        for name, ffn in contenders.items():
            (int8_probe if name == INT8 else probe).verify(to_array(ffn(x)))
            seconds[name] = (watch.seconds if name in (EAGER, UNGRAPHED) else watch.graphed_seconds)(partial(ffn, x))
        flops = rows * weights.spec.flops_per_row / seconds[OURS]
        yield Cell(size, rows, seconds, copy_seconds / seconds[OURS], flops / peak_flops)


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
        "cuBLAS + one kernel": around(lambda gate, up: gpu.elementwise(SILU.value, gate, NO_PARAMETER, [up])),
        "torch.compile": torch.compile(merged, dynamic=False, backend="inductor" if w_up.is_cuda else "eager"),
    }
    if w_up.is_cuda and find_spec("liger_kernel"):
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        peers["Liger"] = around(LigerSiLUMulFunction.apply)
    return peers


def _targets(cells: Sequence[Cell]) -> Iterator[tuple[str, ...]]:
    small = [each for each in cells if each.size != cells[-1].size and each.rows <= 256]
    large = [each for each in cells if each.size == cells[-1].size]
    narrow = [each for each in large if each.rows <= 64]
    speed_ups = [each.speed_up() for each in cells]
    for what, target, values in (
        ("eager torch ÷ ours, small layers to 256 rows", 3, [c.seconds[EAGER] / c.seconds[OURS] for c in small]),
        ("best peer ÷ ours, geometric mean", 1.15, [geometric_mean(speed_ups)]),
        ("best peer ÷ ours, every cell", 0.97, speed_ups),
        ("best peer ÷ our int8, largest layer to 64 rows", 1.8, [each.speed_up(INT8) for each in narrow]),
        ("share of copy bandwidth, largest layer to 64 rows", 0.85, [each.of_bandwidth for each in narrow]),
        ("share of cuBLAS's rate, largest layer and batch", 0.85, [max(large, key=lambda each: each.rows).of_flops]),
    ):
        if values:
            yield what, f"{target:.2f}", f"{min(values):.2f}", "met" if min(values) >= target else "MISSED"
