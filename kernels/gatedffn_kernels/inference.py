"""Calls that autograd cannot see through."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor


def forward_only(function: Callable[[Tensor], Tensor], x: Tensor, what: str, *others: Tensor) -> Tensor:
    """function(x), made to raise on a backward pass. A detached result would silently drop its share of a gradient.

    `others` are any further tensors that the result depends on.
    """
    return cast(Tensor, _ForwardOnly.apply(function, what, x, *others))  # type: ignore[no-untyped-call]


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], what: str, x: Tensor, *others: Tensor) -> Tensor:
        ctx.what, ctx.shapes = what, [each.shape for each in (x, *others)]
        return function(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        never = _no_backward(grads[0], ctx.what)
        return None, None, *(never.expand(shape) for shape in ctx.shapes)


@torch.library.custom_op("gatedffn::no_backward", mutates_args=())
def _no_backward(grad: Tensor, what: str) -> Tensor:
    """An operator, because torch.compile traces the backward pass of a program that may never run it."""
    raise RuntimeError(f"{what} is for inference and has no backward pass")


_no_backward.register_fake(lambda grad, what: grad.new_empty(()))
