"""`FusedFFN`: one feed-forward block on the fastest back end for its device."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.inference import forward_only
from gatedffn_kernels.weights import Weights


class FusedFFN(torch.nn.Module):
    """y = [f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)]·w_down + b_down, or f(x·w_up + b_up)·w_down + b_down with no gate.

    Give the tensors by those names, as [in, out], or give a `Weights`. They are packed once, on their own device and
    in their own dtype, so the module has no parameters to train, save or move.
    """

    def __init__(
        self,
        weights: Weights | None = None,
        *,
        activation: str | None = None,
        alpha: Tensor | float | None = None,
        beta: Tensor | float | None = None,
        backend: BackendChoice = "auto",
        quantize: Literal["int8"] | None = None,
        **tensors: Tensor | None,
    ) -> None:
        super().__init__()
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if weights is None and activation is not None:
            weights = Weights.named(given, activation, alpha, beta)
        elif not isinstance(weights, Weights) or given or any(each is not None for each in (activation, alpha, beta)):
            raise InputError(
                "FusedFFN takes tensors by name and an activation: FusedFFN(**mlp.state_dict(), activation='silu')"
            )
        if quantize not in (None, "int8"):
            raise InputError(f"quantize is {quantize!r}, but must be 'int8' or None")
        if quantize:
            weights = weights.quantized()
        self.outline = weights.outline
        self.device = weights.device
        self.backend = backends.choose(backend, self.device, self.outline.dtype)
        self.kernel = backends.load(self.backend).FFN(weights)

    def forward(self, x: Tensor) -> Tensor:
        """x [..., d_model] → y [..., d_out], in x's dtype."""
        if x.requires_grad and torch.is_grad_enabled():
            return forward_only(self.forward, x, "FusedFFN")
        return self._run(x, hidden=False)[0]

    def with_hidden(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y, and the input of the down projection [..., d_ff]. Both are outside autograd."""
        y, hidden = self._run(x.detach(), hidden=True)
        return y, hidden

    def _run(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        outline = self.outline
        if x.shape[-1:] != (outline.d_model,):
            raise InputError(f"x has shape {list(x.shape)}, but its last axis must be d_model = {outline.d_model}")
        if x.device != self.device:
            raise InputError(f"x is on {x.device}, but the weights are on {self.device}")
        if x.dtype not in FLOATS or (x.dtype == torch.float64 and self.backend != "torch"):
            raise InputError(
                f"x is {dtype_name(x.dtype)}, but must be float32, bfloat16 or float16 (float64 needs backend='torch')"
            )
        if x.numel() == 0:
            return tuple(x.new_empty(*x.shape[:-1], width) for width in (outline.d_out, outline.d_ff)[: 1 + hidden])
        if x.ndim == 2:
            return self.kernel(x.contiguous(), hidden)
        outputs = self.kernel(x.reshape(-1, outline.d_model).contiguous(), hidden)
        return tuple(each.view(*x.shape[:-1], -1) for each in outputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin all come here. A cast is harmless, as x's dtype decides; a move would do nothing."""
        if (target := fn(torch.empty(0, device=self.device)).device) != self.device:
            raise InputError(f"a FusedFFN is packed for {self.device}; build another from weights on {target}")
        return self

    def extra_repr(self) -> str:
        o = self.outline
        return f"{o.variant}, {o.d_model} → {o.d_ff} → {o.d_out}, {dtype_name(o.dtype)}, backend={self.backend}"
