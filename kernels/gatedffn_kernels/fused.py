"""`FusedFFN` and `FusedExperts`: torch modules that run on the fastest back end for their device."""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from gatedffn_kernels import backends
from gatedffn_kernels.backends import BackendChoice, ExpertsKernel, Kernel
from gatedffn_kernels.checked import Checked, CheckedExperts, CheckedFFN
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.inference import forward_only
from gatedffn_kernels.operators import define, handle_for, is_watched, target_of
from gatedffn_kernels.spec import QUANTIZE, ClampMode, Clamps, Quantize
from gatedffn_kernels.weights import Weights

C = TypeVar("C", bound=Checked)


class _Fused(torch.nn.Module, Generic[C]):
    """Weights that are packed once, on their own device, so there are no parameters to train, save or move."""

    _STACKED: ClassVar[bool]
    _CHECKED: type[C]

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
            weights = Weights.named(given, activation, alpha, beta, Clamps.of(limit, clamp, up_offset), self._STACKED)
        elif not isinstance(weights, Weights) or given or any(each is not None for each in options):
            raise InputError(
                f"{name} takes tensors by name and an activation: {name}(w_gate=…, w_up=…, w_down=…, activation='silu')"
            )
        if (weights.experts is not None) != self._STACKED:
            raise InputError("FusedExperts takes the weights of a mixture, and FusedFFN those of a dense FFN")
        if quantize is not None and quantize not in QUANTIZE:
            raise InputError(f"quantize is {quantize!r}, but must be {', '.join(map(repr, QUANTIZE))} or None")
        if quantize:
            weights = weights.quantized(quantize)
        self.spec, self.device = weights.spec, weights.device
        self.backend, self.fallback = backends.choose_for(backend, weights, self.device)
        self._checked = self._CHECKED(weights, self.backend)
        self._handle = handle_for(self._checked)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a handle of its own."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._handle = handle_for(self._checked)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.half()` and `.cuda()` call this. A cast is harmless, as x's dtype decides, but a move raises."""
        if (target := fn(torch.empty(0, device=self.device)).device) != self.device:
            name = type(self).__name__
            raise InputError(f"a {name} is packed for {self.device}; build another from weights on {target}")
        return self

    def extra_repr(self) -> str:
        return f"{self.spec}, backend={self.backend}"


class FusedFFN(_Fused[CheckedFFN]):
    """y = [f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)]·w_down + b_down, or f(x·w_up + b_up)·w_down + b_down with no gate.

    Give the tensors by those names, as [in, out], or give a `Weights`.
    """

    _STACKED, _CHECKED = False, CheckedFFN

    @property
    def kernel(self) -> Kernel:
        return self._checked.kernel

    def forward(self, x: Tensor) -> Tensor:
        """x [..., d_model] → y [..., d_out], in x's dtype."""
        if is_watched(x):
            y: Tensor = _FFN(x, self._handle, self.spec.d_out)
            return y
        if x.requires_grad and torch.is_grad_enabled():
            return forward_only(self.forward, x, "FusedFFN")
        return self._checked.run(x, False)[0]

    def with_hidden(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y, and the input of the down projection [..., d_ff]. Both are outside autograd."""
        if is_watched(x):
            y, hidden = _FFN_WITH_HIDDEN(x, self._handle, self.spec.d_out, self.spec.d_ff)
        else:
            y, hidden = self._checked.run(x.detach(), True)
        return y, hidden


class FusedExperts(_Fused[CheckedExperts]):
    """y = Σ_j expert_weights[..., j] · FFN_{expert_ids[..., j]}(x), where each FFN is as `FusedFFN`'s.

    Give weights as [experts, in, out] and biases as [experts, out], in any strides, or give a `Weights`.
    """

    _STACKED, _CHECKED = True, CheckedExperts

    @property
    def kernel(self) -> ExpertsKernel:
        return self._checked.kernel

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """x [..., d_model], and expert_ids and expert_weights [..., k] → y [..., d_out], in x's dtype.

        An id of −1 is skipped. Any other id that is not held raises an error. On a GPU, where a check would have to
        wait for the device, its row is NaN instead.
        """
        if is_watched(x, expert_ids, expert_weights):
            y: Tensor = _EXPERTS(x, expert_ids, expert_weights, self._handle, self.spec.d_out)
            return y
        if (x.requires_grad or expert_weights.requires_grad) and torch.is_grad_enabled():
            return forward_only(
                lambda x: self.forward(x, expert_ids, expert_weights), x, "FusedExperts", expert_weights
            )
        return self._checked.run(x, expert_ids, expert_weights)


def _empty_rows(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


_FFN = define(
    "ffn(Tensor x, Tensor handle, int d_out) -> Tensor",
    lambda x, handle, _: target_of(handle).run(x, False)[0],
    lambda x, _, d_out: _empty_rows(x, d_out),
    in_autograd=True,
)
_FFN_WITH_HIDDEN = define(
    "ffn_with_hidden(Tensor x, Tensor handle, int d_out, int d_ff) -> (Tensor, Tensor)",
    lambda x, handle, *_: target_of(handle).run(x, True),
    lambda x, _, d_out, d_ff: (_empty_rows(x, d_out), _empty_rows(x, d_ff)),
)
_EXPERTS = define(
    "experts(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor handle, int d_out) -> Tensor",
    lambda x, ids, weights, handle, _: target_of(handle).run(x, ids, weights),
    lambda x, ids, weights, _, d_out: _empty_rows(x, d_out),
    in_autograd=True,
)
