"""`FusedFFN` and `FusedExperts`: torch modules that run on the fastest back end for their device."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.inference import forward_only
from gatedffn_kernels.spec import QUANTIZE, ClampMode, Clamps, Quantize
from gatedffn_kernels.weights import Weights

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
SKIPPED, NOT_HELD = -1, -2  # slots


class _Fused(torch.nn.Module):
    """Weights that are packed once, on their own device, so there are no parameters to train, save or move."""

    STACKED: ClassVar[bool]

    def __init__(
        self,
        weights: Weights | None = None,
        *,
        activation: str | None = None,
        alpha: Tensor | float | None = None,
        beta: Tensor | float | None = None,
        limit: float | None = None,
        clamp: ClampMode | None = None,
        up_offset: float | None = None,
        backend: BackendChoice = "auto",
        quantize: Quantize | None = None,
        **tensors: Tensor | None,
    ) -> None:
        super().__init__()
        name, given = type(self).__name__, {key: each for key, each in tensors.items() if each is not None}
        options = (activation, alpha, beta, limit, clamp, up_offset)
        if weights is None and activation is not None:
            weights = Weights.named(given, activation, alpha, beta, Clamps.of(limit, clamp, up_offset), self.STACKED)
        elif not isinstance(weights, Weights) or given or any(each is not None for each in options):
            raise InputError(
                f"{name} takes tensors by name and an activation: {name}(w_gate=…, w_up=…, w_down=…, activation='silu')"
            )
        if (weights.experts is not None) != self.STACKED:
            raise InputError("FusedExperts takes the weights of a mixture, and FusedFFN those of a dense FFN")
        if quantize is not None and quantize not in QUANTIZE:
            raise InputError(f"quantize is {quantize!r}, but must be {', '.join(map(repr, QUANTIZE))} or None")
        if quantize:
            weights = weights.quantized(quantize)
        self.spec, self.device = weights.spec, weights.device
        self.backend, self.fallback = backends.choose_for(backend, weights, self.device)
        self._pack(weights)

    def _pack(self, weights: Weights) -> None:
        raise NotImplementedError

    def _check_rows(self, x: Tensor) -> None:
        if x.shape[-1:] != (self.spec.d_model,):
            raise InputError(f"x has shape {list(x.shape)}, but its last axis must be d_model = {self.spec.d_model}")
        if x.device != self.device:
            raise InputError(f"x is on {x.device}, but the weights are on {self.device}")
        if x.dtype not in FLOATS or (x.dtype == torch.float64 and self.backend != "torch"):
            raise InputError(
                f"x is {dtype_name(x.dtype)}, but must be float32, bfloat16 or float16 (float64 needs backend='torch')"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin all come here. A cast is harmless, as x's dtype decides; a move would do nothing."""
        if (target := fn(torch.empty(0, device=self.device)).device) != self.device:
            name = type(self).__name__
            raise InputError(f"a {name} is packed for {self.device}; build another from weights on {target}")
        return self

    def extra_repr(self) -> str:
        return f"{self.spec}, backend={self.backend}"


class FusedFFN(_Fused):
    """y = [f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)]·w_down + b_down, or f(x·w_up + b_up)·w_down + b_down with no gate.

    Give the tensors by those names, as [in, out], or give a `Weights`.
    """

    STACKED = False

    def _pack(self, weights: Weights) -> None:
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
        self._check_rows(x)
        spec = self.spec
        if x.numel() == 0:
            return tuple(x.new_empty(*x.shape[:-1], width) for width in (spec.d_out, spec.d_ff)[: 1 + hidden])
        if x.ndim == 2:
            return self.kernel(x.contiguous(), hidden)
        outputs = self.kernel(x.reshape(-1, spec.d_model).contiguous(), hidden)
        return tuple(each.view(*x.shape[:-1], -1) for each in outputs)


class FusedExperts(_Fused):
    """y = Σ_j expert_weights[..., j] · FFN_{expert_ids[..., j]}(x), where each FFN is as `FusedFFN`'s.

    Give weights as [experts, in, out] and biases as [experts, out], in any strides, or give a `Weights`.
    """

    STACKED = True

    def _pack(self, weights: Weights) -> None:
        self.kernel = backends.load(self.backend).Experts(weights)
        slot_of: Mapping[int, int] = {-1: SKIPPED} | {each: slot for slot, each in enumerate(weights.expert_ids)}
        slots = [slot_of.get(each, NOT_HELD) for each in range(-2, max(weights.expert_ids) + 2)]
        self._slots = torch.tensor(slots, dtype=torch.int32, device=self.device)  # by id + 2; both ends are NOT_HELD

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """x [..., d_model], and expert_ids and expert_weights [..., k] → y [..., d_out], in x's dtype.

        An id of −1 is skipped. Any other id that is not held raises; on a GPU, which is not waited for, its row is NaN.
        """
        if x.requires_grad and torch.is_grad_enabled():
            return forward_only(lambda x: self.forward(x, expert_ids, expert_weights), x, "FusedExperts")
        self._check_rows(x)
        self._check_routes(x, expert_ids, expert_weights)
        if expert_ids.numel() == 0:
            return x.new_zeros(*x.shape[:-1], self.spec.d_out)
        ids = expert_ids.reshape(-1, expert_ids.shape[-1]).long()
        slots = self._slots[ids.clamp(-2, len(self._slots) - 3) + 2].contiguous()
        weights, not_held = expert_weights.detach().reshape(ids.shape).float().contiguous(), slots == NOT_HELD
        if not x.is_cpu:
            slots, weights = slots.masked_fill(not_held, 0), weights.masked_fill(not_held, torch.nan)
        elif not_held.any():
            raise InputError(f"expert_ids holds {int(ids[not_held][0])}, which is neither −1 nor an expert held here")
        return self.kernel(x.reshape(len(ids), -1).contiguous(), slots, weights).view(*x.shape[:-1], -1)

    def _check_routes(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
            wanted = ", ".join(map(str, (*x.shape[:-1], "k")))
            raise InputError(f"expert_ids has shape {list(ids.shape)}, but x needs [{wanted}]")
        if weights.shape != ids.shape:
            raise InputError(f"expert_weights has shape {list(weights.shape)}, but expert_ids has {list(ids.shape)}")
        for name, tensor, dtypes in (("expert_ids", ids, INTEGERS), ("expert_weights", weights, FLOATS)):
            if tensor.dtype not in dtypes:
                raise InputError(
                    f"{name} is {dtype_name(tensor.dtype)}, but must be {', '.join(map(dtype_name, dtypes))}"
                )
            if tensor.device != self.device:
                raise InputError(f"{name} is on {tensor.device}, but the weights are on {self.device}")
