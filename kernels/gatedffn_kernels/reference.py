"""The maths stated a second time, in torch's own functions. The kernels are compared with it in float64."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.spec import Clamps, Spec
from gatedffn_kernels.tolerances import tolerance as tolerance
from gatedffn_kernels.weights import Weights


def _prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return F.prelu(x.reshape(-1, alpha.numel()), alpha.to(x).flatten()).view(x.shape)


ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda x, _: F.relu(x),
    "relu2": lambda x, _: F.relu(x).square(),
    "leaky_relu": _prelu,
    "prelu": _prelu,
    "sigmoid": lambda x, _: x.sigmoid(),
    "tanh": lambda x, _: x.tanh(),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "silu": lambda x, _: F.silu(x),
    "swish": lambda x, beta: x * (beta * x).sigmoid(),
    "mish": lambda x, _: F.mish(x),
}


def activate(name: str, gate: Tensor | None, up: Tensor, p: Tensor, clamps: Clamps) -> Tensor:
    """The hidden values, in the dtype of the sums."""
    f, limit = ACTIVATIONS[name], clamps.limit
    if gate is None:
        return f(up, p)
    if limit is None:
        activated = f(gate, p)
    else:
        activated = f(gate.clamp(max=limit), p) if clamps.clamp == "gate" else f(gate, p).clamp(max=limit)
        up = up.clamp(-limit, limit)
    return activated * (up + clamps.up_offset if clamps.up_offset else up)


def ffn(weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """y and hidden, in float64 and on the dequantised weights, which are never widened all at once."""
    x = x.double()
    gate, up = weights.gate.apply(x) if weights.gate else None, weights.up.apply(x)
    hidden = activate(weights.activation.name, gate, up, weights.parameter, weights.clamps)
    return weights.down.apply(hidden), hidden


def experts(weights: Weights, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """y [rows, d_out] in float64, for x [rows, d_model] and the layer's own ids [rows, k]."""
    return mix(
        weights.spec, lambda slot, rows: ffn(weights.expert(slot), rows)[0], x.double(), expert_ids, expert_weights
    )


def mix(spec: Spec, expert: Callable[[int, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `expert(slot, rows)` over each row's experts that are held, in x's dtype."""
    y, used = x.new_zeros(len(x), spec.d_out), set(torch.unique(ids).tolist())
    for slot, expert_id in enumerate(spec.expert_ids):
        if expert_id in used:
            rows, picks = torch.where(ids == expert_id)
            weight = weights[rows, picks, None].to(x.dtype)
            y.index_add_(
                0, rows, expert(slot, weight * x[rows]) if spec.routing_on_input else weight * expert(slot, x[rows])
            )
    return y


def row_error(y: Tensor, reference: Tensor) -> float:
    """The worst row's ‖y − reference‖₂ / ‖reference‖₂. It is NaN if y holds one."""
    difference = (y.double() - reference).norm(dim=-1)
    return float(torch.where(difference == 0, 0, difference / reference.norm(dim=-1)).max())
