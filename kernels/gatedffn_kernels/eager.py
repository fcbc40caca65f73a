"""The plain torch back end: any device, any dtype, nothing packed or compiled."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from gatedffn_kernels import formulas
from gatedffn_kernels.activations import Formula
from gatedffn_kernels.weights import Weights

Elementwise = Callable[[Formula, Tensor, Tensor, Sequence[Tensor]], Tensor]

# Elements at a time, to bound the dozen temporaries that a formula makes. A GPU needs more to be worth a launch.
CPU_CHUNK, GPU_CHUNK = 1 << 18, 1 << 23


def elementwise(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
    p = p.to(x.device, torch.promote_types(x.dtype, torch.float32))
    return in_chunks(lambda x, *factors: reduce(torch.mul, factors, formula(x, p)), [x, *factors], p.numel())


def in_chunks(function: Callable[..., Tensor], operands: Sequence[Tensor], channels: int) -> Tensor:
    """An elementwise `function` of contiguous tensors, which it gets as [rows, channels] in float32 or wider."""
    y = operands[0].new_empty(operands[0].shape)
    wide, rows = torch.promote_types(y.dtype, torch.float32), max(1, (CPU_CHUNK if y.is_cpu else GPU_CHUNK) // channels)
    for y_chunk, *chunks in zip(*(torch.split(each.view(-1, channels), rows) for each in (y, *operands)), strict=True):
        y_chunk.copy_(function(*(each.to(wide) for each in chunks)))
    return y


def unsupported(weights: Weights) -> None:
    return None


class FFN:
    """torch's matrix products in float32 or wider, around any back end's elementwise kernel."""

    def __init__(self, weights: Weights, elementwise: Elementwise = elementwise) -> None:
        self.weights = weights
        self.elementwise = elementwise
        self.nbytes = weights.nbytes

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        w, wide = self.weights, _widened(x, self.weights)
        with torch._C._DisableAutocast():
            up = w.up.apply(wide)  # [rows, d_ff]
            if w.gate is None:
                h = formulas.plain_hidden(self._activate, up, w.parameter)
            else:
                h = formulas.gated_hidden(self._activate, w.gate.apply(wide), up, w.parameter, *w.clamps.bounds)
            y = w.down.apply(h).to(x.dtype)  # [rows, d_out]
        return (y, h.to(x.dtype)) if hidden else (y,)

    def _activate(self, x: Tensor, p: Tensor) -> Tensor:
        return self.elementwise(self.weights.activation.value, x, p, ())


class Experts:
    """One dense call for each expert that has rows. Finding those rows waits for the device."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nbytes = weights.nbytes
        self._experts = [FFN(weights.expert(slot)) for slot in range(len(weights.expert_ids))]

    def __call__(self, x: Tensor, slots: Tensor, expert_weights: Tensor) -> Tensor:
        wide = _widened(x, self.weights)
        y = wide.new_zeros(len(x), self.weights.down.d_out)
        for slot in torch.unique(slots[slots >= 0]).tolist():
            rows, picks = torch.where(slots == slot)
            expert, weight = self._experts[slot], expert_weights[rows, picks, None]
            if self.weights.routing_on_input:
                y.index_add_(0, rows, expert(wide[rows] * weight, False)[0])
            else:
                y.index_add_(0, rows, expert(wide[rows], False)[0] * weight)
        return y.to(x.dtype)

    def expert(self, slot: int) -> FFN:
        return self._experts[slot]


def _widened(x: Tensor, weights: Weights) -> Tensor:
    return x.to(torch.float64 if x.dtype == torch.float64 or weights.has_float64 else torch.float32)
