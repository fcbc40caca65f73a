"""Softmax along one axis, and its gradient."""

import math

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.elementwise import check_operands
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.operators import define, is_watched


def softmax(x: Tensor, axis: int = -1, *, backend: BackendChoice = "auto") -> Tensor:
    """−∞ masks an entry, and a lone +∞ takes all the weight. A row with no limit (all −∞, two +∞, a NaN) is NaN."""
    y: Tensor = (_SOFTMAX if is_watched(x) else _softmax)(x, axis, backend)
    return y


def softmax_dx(x: Tensor, grad: Tensor, axis: int = -1, *, backend: BackendChoice = "auto") -> Tensor:
    """y ⊙ (grad − Σ grad ⊙ y)"""
    dx: Tensor = (_SOFTMAX_DX if is_watched(x, grad) else _softmax_dx)(x, grad, axis, backend)
    return dx


def _softmax(x: Tensor, axis: int, backend: BackendChoice) -> Tensor:
    check(x, axis)
    if _is_fused(backend, x):
        return _fused(axis, x)
    y = torch.softmax(x.detach(), axis, dtype=torch.float64)  # a long sum in float32 drops its small terms
    if x.numel() and math.isnan(y.select(axis, 0).sum()):  # torch makes a whole row NaN, or none of it
        infinite = x == math.inf
        has_limit = (infinite.sum(axis, keepdim=True) == 1) & ~x.isnan().any(axis, keepdim=True)
        y = torch.where(has_limit, infinite.to(y.dtype), y)
    return y.to(x.dtype)


def _softmax_dx(x: Tensor, grad: Tensor, axis: int, backend: BackendChoice) -> Tensor:
    check(x, axis, grad)
    if _is_fused(backend, x, grad):
        return _fused(axis, x, grad)
    y, grad = _softmax(x.double(), axis, "torch"), grad.detach()
    if x.numel() == 0:
        return torch.empty_like(x)
    # A shift of grad changes nothing. This one keeps the difference from cancelling where y is nearly 1.
    shifted = grad.double() - grad.gather(axis, y.argmax(axis, keepdim=True))
    shifted -= (shifted * y).sum(axis, keepdim=True)
    return shifted.mul_(y).to(x.dtype)


def check(x: Tensor, axis: int, grad: Tensor | None = None) -> None:
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis is {axis}, but x has {x.ndim} axes")
    check_operands(x, None, grad)


def _is_fused(backend: BackendChoice, x: Tensor, grad: Tensor | None = None) -> bool:
    dtype = torch.promote_types(x.dtype, x.dtype if grad is None else grad.dtype)
    return backends.choose(backend, x.device, dtype) == "cpu" and x.numel() > 0


def _fused(axis: int, x: Tensor, grad: Tensor | None = None) -> Tensor:
    """The CPU kernel works along the last axis."""
    from gatedffn_kernels import cpu

    if axis in (-1, x.ndim - 1):
        return cpu.softmax(x, grad)
    return cpu.softmax(x.movedim(axis, -1), None if grad is None else grad.movedim(axis, -1)).movedim(-1, axis)


_SOFTMAX = define(
    "softmax(Tensor x, int axis, str backend) -> Tensor",
    lambda *arguments: _softmax(*arguments).contiguous(),
    lambda x, *_: x.new_empty(x.shape),
)
_SOFTMAX_DX = define(
    "softmax_dx(Tensor x, Tensor grad, int axis, str backend) -> Tensor",
    lambda *arguments: _softmax_dx(*arguments).contiguous(),
    lambda x, *_: x.new_empty(x.shape),
)
