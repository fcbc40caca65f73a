"""Softmax along one axis, and its gradient."""

import math
from typing import Any, cast

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.errors import InputError

FORMULA = "exp(xᵢ)/Σⱼ exp(xⱼ) along axis"
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def softmax(x: Tensor, axis: int = -1, *, backend: BackendChoice = "auto") -> Tensor:
    """−∞ masks an entry, and a lone +∞ takes all the weight. A row with no limit (all −∞, two +∞, a NaN) is NaN."""
    check(x, axis)
    if (fused := _fused(x, None, axis, backend)) is not None:
        return fused
    y = torch.softmax(x, axis)
    if x.numel() and math.isnan(y.select(axis, 0).sum()):  # torch makes a whole row NaN, or none of it
        infinite = x == math.inf
        has_limit = (infinite.sum(axis, keepdim=True) == 1) & ~x.isnan().any(axis, keepdim=True)
        y = torch.where(has_limit, infinite.to(y.dtype), y)
    return y


def softmax_dx(x: Tensor, grad: Tensor, axis: int = -1, *, backend: BackendChoice = "auto") -> Tensor:
    """y ⊙ (grad − Σ grad ⊙ y)"""
    check(x, axis, grad)
    if (fused := _fused(x, grad, axis, backend)) is not None:
        return fused
    y = softmax(x.double(), axis)
    if x.numel() == 0:
        return torch.empty_like(x)
    # A shift of grad changes nothing. This one keeps the difference from cancelling where y is nearly 1.
    shifted = grad.double() - grad.gather(axis, y.argmax(axis, keepdim=True))
    shifted -= (shifted * y).sum(axis, keepdim=True)
    return shifted.mul_(y).to(x.dtype)


def check(x: Tensor, axis: int, grad: Tensor | None = None) -> None:
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis is {axis}, but x has {x.ndim} axes")
    if grad is not None and grad.shape != x.shape:
        raise InputError(f"grad has shape {list(grad.shape)}, but x has {list(x.shape)}")


def _fused(x: Tensor, grad: Tensor | None, axis: int, backend: BackendChoice) -> Tensor | None:
    """The CPU kernel's answer, where it serves: along the last axis, in float32 or narrower."""
    if backend not in ("auto", "cpu") or axis not in (-1, x.ndim - 1) or x.numel() == 0:
        return None
    for each in (x,) if grad is None else (x, grad):
        if not each.is_cpu or each.dtype not in FUSED_DTYPES:
            return None
    return cast(Tensor, cast(Any, backends.load("cpu")).softmax(x, grad))
