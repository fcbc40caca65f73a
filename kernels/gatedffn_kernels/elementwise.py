"""Activations and their gradients on tensors of any shape."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.activations import Activation, Formula, find_variant
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.parameters import bind


def activate(
    name: str,
    x: Tensor,
    up: Tensor | None = None,
    *,
    alpha: Tensor | float | None = None,
    beta: Tensor | float | None = None,
    backend: BackendChoice = "auto",
) -> Tensor:
    """f(x), or f(x) ⊙ up with x as the gate. The answer has x's dtype and is outside autograd."""
    activation, p = check(name, x, up, None, alpha, beta)
    return _apply(activation.value, x, p, [up], backend)


def gradients(
    name: str,
    x: Tensor,
    up: Tensor | None = None,
    grad: Tensor | None = None,
    *,
    alpha: Tensor | float | None = None,
    beta: Tensor | float | None = None,
    backend: BackendChoice = "auto",
) -> dict[str, Tensor]:
    """The gradients of `activate` for the upstream gradient `grad`, which is ones by default.

    They are `dx`, or `dgate` and `dup`; and `dalpha` or `dbeta`, shaped as the parameter, where that is learned.
    """
    activation, p = check(name, x, up, grad, alpha, beta)
    dx = _apply(activation.derivative, x, p, [up, grad], backend)
    found = {"dx": dx} if up is None else {"dgate": dx, "dup": _apply(activation.value, x, p, [grad], backend)}
    if activation.parameter and activation.parameter.learned:
        # The terms may cancel, so they are computed and summed in float64.
        terms = _apply(activation.parameter_derivative, x.double(), p, [up, grad], "torch")
        total = terms.reshape(-1, max(1, p.numel())).sum(dim=0) if p.numel() else p
        found[f"d{activation.parameter.name}"] = total.reshape(p.shape).to(x.device, x.dtype)
    return found


def check(
    name: str,
    x: Tensor,
    up: Tensor | None = None,
    grad: Tensor | None = None,
    alpha: Tensor | float | None = None,
    beta: Tensor | float | None = None,
) -> tuple[Activation, Tensor]:
    """The activation and its parameter, or an `InputError` if the arguments do not fit it."""
    activation, gated = find_variant(name)
    if gated and up is None:
        raise InputError(f"{activation.gated_name} takes gate and up; for x alone use {activation.name}")
    first = "x" if up is None else "gate"
    if x.dtype not in FLOATS:
        raise InputError(f"{first} is {dtype_name(x.dtype)}, but must be one of {', '.join(map(dtype_name, FLOATS))}")
    for field, other in (("up", up), ("grad", grad)):
        if other is not None and other.shape != x.shape:
            raise InputError(f"{field} has shape {list(other.shape)}, but {first} has {list(x.shape)}")
        if other is not None and other.device != x.device:
            raise InputError(f"{field} is on {other.device}, but {first} is on {x.device}")
    return activation, bind(activation, x.shape[-1] if x.ndim else 1, alpha, beta)


def _apply(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor | None], choice: BackendChoice) -> Tensor:
    if x.numel() == 0:
        return torch.empty_like(x)
    operands = [each for each in (x, *factors) if each is not None]
    dtype = reduce(torch.promote_types, {each.dtype for each in operands})
    first, *rest = [_as(dtype, each.detach() if each.requires_grad else each).contiguous() for each in operands]
    backend = backends.load(backends.choose(choice, x.device, dtype))
    return _as(x.dtype, backend.elementwise(formula, first, p, rest))


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # even an idle `to` takes as long as 10⁴ elements
