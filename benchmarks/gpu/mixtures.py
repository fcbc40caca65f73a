"""A mixture of SwiGLU experts in bfloat16, beside torch's `grouped_mm` and Liger's fused MoE."""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.layers import Layer
from benchmarks.timing import microseconds, table
from gatedffn.commands.measure import Stopwatch, stopwatch

LIGER, OURS, UNGRAPHED = "Liger", "ours", "ours, no graph"
LIGER_TUNING_ROWS = 1024  # it tunes itself once for each layer, at its first call


def report(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int]) -> str:
    watch = stopwatch(device)
    lines = [line for size in sizes for line in _measure(Layer(size, device), row_counts, watch)]
    return (
        "SwiGLU in bfloat16. A layer is d_model x d_ff x experts x picks, and rows pick their experts uniformly. "
        "`grouped_mm` and ours are replayed as CUDA graphs; Liger waits for the device, so it cannot be. "
        "The copy moves as many bytes as the experts that were picked.\n\n" + table(lines[0], map(dict.values, lines))
    )


def _measure(layer: Layer, row_counts: Sequence[int], watch: Stopwatch) -> Iterator[dict[str, object]]:
    peers, ours, peak_flops = _peers(layer), layer.kernel(), watch.peak_flops(torch.bfloat16)
    for rows in row_counts:
        seconds = {
            name: layer.seconds(call, rows, watch.seconds if name in (LIGER, UNGRAPHED) else watch.graphed_seconds)
            for name, call in (peers | {OURS: ours, UNGRAPHED: ours}).items()
        }
        picked_bytes = layer.weights.nbytes // layer.experts * len(layer.inputs(rows)[1].unique())
        flops = rows * layer.picks * layer.weights.spec.flops_per_row
        yield {
            "layer": layer.size,
            "rows": rows,
            **{name: microseconds(each) for name, each in seconds.items()},
            "best peer ÷ ours": f"{min(map(seconds.get, peers)) / seconds[OURS]:.2f}",
            "of copy bandwidth": f"{watch.copy_seconds(picked_bytes) / seconds[OURS]:.0%}",
            "of cuBLAS's rate": f"{flops / seconds[OURS] / peak_flops:.0%}",
        }


def _peers(layer: Layer) -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    w_gate, w_up, w_down = (each.weight.mT for each in layer.weights.projections)  # [experts, out, in]
    w_both, every = (
        torch.cat([w_gate, w_up], dim=1),
        torch.arange(layer.experts, dtype=torch.int32, device=layer.device),
    )

    def grouped(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, every, right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // layer.picks], w_both.mT, offs=ends).chunk(2, dim=-1)
        by_expert = F.grouped_mm(F.silu(gate) * up, w_down.mT, offs=ends)
        by_row = torch.empty_like(by_expert).index_copy_(0, order, by_expert).view(len(x), layer.picks, -1)
        return torch.bmm(weights.to(x.dtype)[:, None], by_row).squeeze(1)

    peers = {"grouped_mm": grouped}
    if w_up.is_cuda and find_spec("liger_kernel"):
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        peers[LIGER] = lambda x, ids, weights: LigerFusedMoEFunction.apply(x, w_both, w_down, ids, weights)
        peers[LIGER](*layer.inputs(LIGER_TUNING_ROWS))
    return peers
