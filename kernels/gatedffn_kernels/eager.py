"""The plain torch back end: any device, any dtype, nothing packed or compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gatedffn_kernels.activations import Formula
from gatedffn_kernels.weights import Projection, Weights

# Elements at a time, to bound the dozen temporaries that a formula makes. A GPU needs more to be worth a launch.
CPU_CHUNK, GPU_CHUNK = 1 << 18, 1 << 23


def elementwise(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    p = p.to(x.device, wide)
    y = torch.empty_like(x)
    rows = max(1, (CPU_CHUNK if x.is_cpu else GPU_CHUNK) // p.numel())
    chunks = (torch.split(each.view(-1, p.numel()), rows) for each in (y, x, *factors))
    for y_chunk, x_chunk, *factor_chunks in zip(*chunks, strict=True):
        value = formula(x_chunk.to(wide), p)
        for factor in factor_chunks:
            value = value * factor
        y_chunk.copy_(value)
    return y


class FFN:
    """torch's matrix products in float32 or wider, around any back end's elementwise kernel."""

    def __init__(
        self,
        weights: Weights,
        elementwise: Callable[[Formula, Tensor, Tensor, Sequence[Tensor]], Tensor] = elementwise,
    ) -> None:
        self.weights = weights
        self.elementwise = elementwise
        self.nbytes = weights.nbytes

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        w = self.weights
        wide = x.to(torch.float64 if torch.float64 in (x.dtype, w.up.weight.dtype) else torch.float32)
        up = _project(wide, w.up)  # [rows, d_ff]
        z, factors = (up, ()) if w.gate is None else (_project(wide, w.gate), (up,))
        h = self.elementwise(w.activation.value, z, w.parameter, factors)
        torch.where(z.isinf(), z, h, out=h)  # as `formulas.unless_overflowed`, but in float64 too
        y = _project(h, w.down).to(x.dtype)  # [rows, d_out]
        return (y, h.to(x.dtype)) if hidden else (y,)


def _project(x: Tensor, projection: Projection) -> Tensor:
    y = x @ projection.weight.to(x.dtype)
    if projection.scale is not None:
        y *= projection.scale
    if projection.bias is not None:
        y += projection.bias
    return y
