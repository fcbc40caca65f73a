"""Calls that autograd cannot see through."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], what: str) -> Tensor:
        ctx.what = what
        return function(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(f"{ctx.what} is for inference and has no backward pass")


def forward_only(function: Callable[[Tensor], Tensor], x: Tensor, what: str) -> Tensor:
    """function(x), made to raise on a backward pass. A detached answer would silently drop its share of a gradient."""
    return cast(Tensor, _ForwardOnly.apply(x, function, what))  # type: ignore[no-untyped-call]
