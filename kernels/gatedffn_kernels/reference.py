"""The maths stated a second time, as a textbook would and in float64, to judge the kernels by."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gatedffn_kernels.weights import Projection, Weights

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


def ffn(weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """y and hidden, in float64."""

    def f(z: Tensor) -> Tensor:
        return ACTIVATIONS[weights.activation.name](z, weights.parameter)

    x = x.double()
    w_up, b_up = _exact(weights.up)
    w_down, b_down = _exact(weights.down)
    if weights.gate is None:
        hidden = f(x @ w_up + b_up)
    else:
        w_gate, b_gate = _exact(weights.gate)
        hidden = f(x @ w_gate + b_gate) * (x @ w_up + b_up)
    return hidden @ w_down + b_down, hidden


def row_error(y: Tensor, reference: Tensor) -> float:
    """The worst row's ‖y − reference‖₂ / ‖reference‖₂. It is NaN if y holds one."""
    difference = (y.double() - reference).norm(dim=-1)
    return float(torch.where(difference == 0, 0, difference / reference.norm(dim=-1)).max())


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The most that `row_error` may be for an input of this dtype."""
    if dtype == torch.float32:
        return 1e-5 if device.type == "cpu" else 1e-4
    return {torch.float64: 1e-12, torch.float16: 4e-3, torch.bfloat16: 2e-2}[dtype]


def _exact(projection: Projection) -> tuple[Tensor, Tensor | float]:
    weight = projection.weight.double()
    if projection.scale is not None:
        weight = weight * projection.scale
    return weight, 0.0 if projection.bias is None else projection.bias.double()
