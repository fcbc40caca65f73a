"""The maths stated a second time, as a textbook would and in float64, to judge the kernels by."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gatedffn_kernels.spec import Clamps
from gatedffn_kernels.tolerances import tolerance as tolerance
from gatedffn_kernels.weights import Weights

ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda x, _: x.clamp(min=0),
    "relu2": lambda x, _: x.clamp(min=0) ** 2,
    "leaky_relu": lambda x, alpha: torch.where(x > 0, x, alpha * x),
    "prelu": lambda x, alpha: torch.where(x > 0, x, alpha * x),
    "sigmoid": lambda x, _: 1 / (1 + torch.exp(-x)),
    "tanh": lambda x, _: torch.tanh(x),
    "gelu": lambda x, _: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x, _: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x, _: x / (1 + torch.exp(-x)),
    "swish": lambda x, beta: x / (1 + torch.exp(-beta * x)),
    "mish": lambda x, _: x * torch.tanh(torch.log1p(torch.exp(x))),
}


def gated(name: str, gate: Tensor, up: Tensor, p: Tensor, clamps: Clamps) -> Tensor:
    f, limit = ACTIVATIONS[name], clamps.limit
    if limit is None:
        return f(gate, p) * (up + clamps.up_offset)
    activated = f(gate.clamp(max=limit), p) if clamps.clamp == "gate" else f(gate, p).clamp(max=limit)
    return activated * (up.clamp(-limit, limit) + clamps.up_offset)


def ffn(weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """y and hidden, in float64 and on the dequantised weights, which are never widened all at once."""
    x, name = x.double(), weights.activation.name
    up = weights.up.apply(x)
    if weights.gate is None:
        hidden = ACTIVATIONS[name](up, weights.parameter)
    else:
        hidden = gated(name, weights.gate.apply(x), up, weights.parameter, weights.clamps)
    return weights.down.apply(hidden), hidden


def experts(weights: Weights, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """y [rows, d_out] in float64, for x [rows, d_model] and the layer's own ids [rows, k]."""
    x = x.double()
    y = x.new_zeros(len(x), weights.down.d_out)
    for slot, expert_id in enumerate(weights.expert_ids):
        rows, picks = torch.where(expert_ids == expert_id)
        if len(rows):
            weight = expert_weights[rows, picks, None].double()
            before, after = (weight, 1) if weights.routing_on_input else (1, weight)
            y.index_add_(0, rows, after * ffn(weights.expert(slot), before * x[rows])[0])
    return y


def row_error(y: Tensor, reference: Tensor) -> float:
    """The worst row's ‖y − reference‖₂ / ‖reference‖₂. It is NaN if y holds one."""
    difference = (y.double() - reference).norm(dim=-1)
    return float(torch.where(difference == 0, 0, difference / reference.norm(dim=-1)).max())
