"""Activations and their gradients on tensors of any shape."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf
from typing import Any

import torch
from torch import Tensor

from gatedffn_kernels import backends, eager, formulas
from gatedffn_kernels.activations import Activation, Formula, find_variant
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.backends import BackendChoice
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.operators import define, is_watched
from gatedffn_kernels.parameters import NO_PARAMETER, bind
from gatedffn_kernels.spec import ClampMode, Clamps

Value = Tensor | float | None


def activate(
    name: str,
    x: Tensor,
    up: Tensor | None = None,
    *,
    alpha: Value = None,
    beta: Value = None,
    limit: float | None = None,
    clamp: ClampMode | None = None,
    up_offset: float | None = None,
    backend: BackendChoice = "auto",
) -> Tensor:
    """f(x), or f(x) ⊙ up with x as the gate, and any `Clamps`. The result has x's dtype and is outside autograd."""
    if is_watched(x, up):
        y: Tensor = _ACTIVATE(x, up, None, name, _tensor(alpha), _tensor(beta), limit, clamp, up_offset, backend)
        return y
    return Evaluation(x, up, None, name, alpha, beta, limit, clamp, up_offset, backend).value()


def gradients(
    name: str,
    x: Tensor,
    up: Tensor | None = None,
    grad: Tensor | None = None,
    *,
    alpha: Value = None,
    beta: Value = None,
    limit: float | None = None,
    clamp: ClampMode | None = None,
    up_offset: float | None = None,
    backend: BackendChoice = "auto",
) -> dict[str, Tensor]:
    """The gradients of `activate` for the upstream gradient `grad`, which is ones by default.

    They are `dx`, or `dgate` and `dup`; and `dalpha` or `dbeta`, shaped as the parameter, where that is learned.
    As in torch, a value that is exactly at its limit counts as not clamped.
    """
    if is_watched(x, up, grad):
        found = _GRADIENTS(x, up, grad, name, _tensor(alpha), _tensor(beta), limit, clamp, up_offset, backend)
    else:
        found = Evaluation(x, up, grad, name, alpha, beta, limit, clamp, up_offset, backend).gradients()
    named = {"dx": found[0]} if up is None else {"dgate": found[0], "dup": found[1]}
    if len(found) > len(named) and (parameter := find_variant(name)[0].parameter):
        named[f"d{parameter.name}"] = found[-1]
    return named


def check(
    name: str, x: Tensor, up: Tensor | None = None, grad: Tensor | None = None, alpha: Value = None, beta: Value = None
) -> tuple[Activation, Tensor]:
    """The activation and its parameter, or an `InputError` if the arguments do not fit it."""
    activation, gated = find_variant(name)
    if gated and up is None:
        raise InputError(f"{activation.gated_name} takes gate and up; for x alone use {activation.name}")
    check_operands(x, up, grad)
    if activation.parameter is None and alpha is None and beta is None:
        return activation, NO_PARAMETER
    return activation, bind(activation, x.shape[-1] if x.ndim else 1, alpha, beta)


def check_operands(x: Tensor, up: Tensor | None, grad: Tensor | None) -> None:
    """They are floats of one shape, on one device."""
    first = "x" if up is None else "gate"
    for name, each in ((first, x), ("up", up), ("grad", grad)):
        if each is None:
            continue
        if each.dtype not in FLOATS:
            allowed = ", ".join(map(dtype_name, FLOATS))
            raise InputError(f"{name} is {dtype_name(each.dtype)}, but must be one of {allowed}")
        if each is not x and each.shape != x.shape:
            raise InputError(f"{name} has shape {list(each.shape)}, but {first} has {list(x.shape)}")
        if each is not x and each.device != x.device:
            raise InputError(f"{name} is on {each.device}, but {first} is on {x.device}")


class Evaluation:
    """One call's arguments, checked. Without clamps each result is one pass of the back end's kernel."""

    def __init__(
        self,
        x: Tensor,
        up: Tensor | None,
        grad: Tensor | None,
        name: str,
        alpha: Value,
        beta: Value,
        limit: float | None,
        clamp: ClampMode | None,
        up_offset: float | None,
        backend: BackendChoice,
    ) -> None:
        self.x, self.up, self.grad, self.backend = x, up, grad, backend
        self.activation, self.p = check(name, x, up, grad, alpha, beta)
        self.bounds = None
        if limit is not None or clamp is not None or up_offset is not None:
            clamps = Clamps.of(limit, clamp, up_offset)
            clamps.check(gated=up is not None)
            self.bounds = clamps.bounds if clamps else None

    def value(self) -> Tensor:
        if self.bounds:
            return self._clamped(self._clamped_value, self.x)
        return _apply(self.activation.value, self.x, self.p, [self.up], self.backend)

    def gradients(self) -> list[Tensor]:
        found, total = self.input_gradients(), self.parameter_gradient()
        return found if total is None else [*found, total.to(self.x.dtype)]

    def input_gradients(self) -> list[Tensor]:
        """dx, or dgate and dup."""
        activation, x = self.activation, self.x
        if self.bounds:
            return [self._clamped(self._clamped_dgate, x), self._clamped(self._clamped_dup, x)]
        dx = _apply(activation.derivative, x, self.p, [self.up, self.grad], self.backend)
        return [dx] if self.up is None else [dx, _apply(activation.value, x, self.p, [self.grad], self.backend)]

    def parameter_gradient(self) -> Tensor | None:
        """In float64, as the terms may cancel. None if the activation learns no parameter."""
        if not (self.activation.parameter and self.activation.parameter.learned):
            return None
        formula, x, p = self.activation.parameter_derivative, self.x.double(), self.p
        if self.bounds:
            terms = self._clamped(partial(self._clamped_slope, formula), x)
        else:
            terms = _apply(formula, x, p, [self.up, self.grad], "torch")
        return terms.reshape(-1, p.numel()).sum(dim=0).view(p.shape) if p.numel() else x.new_zeros(p.shape)

    def _clamped(self, function: Callable[..., Tensor], x: Tensor) -> Tensor:
        """function(gate, up, *bounds) ⊙ grad, by torch around the back end's kernel, and rounded once."""

        def on_chunk(gate: Tensor, up: Tensor, *grad: Tensor) -> Tensor:
            return reduce(torch.mul, grad, function(gate, up, *self.bounds or ()))

        if x.numel() == 0:
            return x.new_empty(x.shape)
        return _as(x.dtype, eager.in_chunks(on_chunk, _alike([x, self.up, self.grad]), self.p.numel()))

    def _kernel(self, formula: Formula) -> Formula:
        return lambda x, p: _apply(formula, x, p, [], self.backend)

    def _clamped_value(self, gate: Tensor, up: Tensor, *bounds: float) -> Tensor:
        return formulas.gated(self._kernel(self.activation.value), gate, up, self.p, *bounds)

    def _clamped_dgate(self, gate: Tensor, up: Tensor, gate_max: float, *bounds: float) -> Tensor:
        slope = self._clamped_slope(self.activation.derivative, gate, up, gate_max, *bounds)
        return slope * ~(gate > gate_max)

    def _clamped_dup(self, gate: Tensor, up: Tensor, gate_max: float, f_max: float, up_max: float, _: float) -> Tensor:
        inside = torch.where(up.isnan(), up, up.abs() <= up_max)
        return self._clamped_value(gate, inside, gate_max, f_max, inf, 0.0)

    def _clamped_slope(
        self, derivative: Formula, gate: Tensor, up: Tensor, gate_max: float, f_max: float, *up_bounds: float
    ) -> Tensor:
        """The product with a derivative of f in f's place, which is zero where f is above `f_max`."""

        def slope(x: Tensor, p: Tensor) -> Tensor:
            unclamped = self._kernel(derivative)(x, p)
            if f_max == inf:
                return unclamped
            return torch.where(self._kernel(self.activation.value)(x, p) > f_max, 0.0, unclamped)

        return formulas.gated(slope, gate, up, self.p, gate_max, inf, *up_bounds)


def _apply(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor | None], choice: BackendChoice) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    first, *rest = _alike([x, *factors])
    backend = backends.load(backends.choose(choice, x.device, first.dtype))
    return _as(x.dtype, backend.elementwise(formula, first, p, rest))


def _alike(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Those that are present: contiguous, detached and in one dtype."""
    present = [
        each.detach().resolve_neg() if each.requires_grad or each.is_neg() else each
        for each in tensors
        if each is not None
    ]
    for each in present[1:]:
        if each.dtype != present[0].dtype:
            dtype = reduce(torch.promote_types, (other.dtype for other in present))
            return [other.to(dtype).contiguous() for other in present]
    return list(map(Tensor.contiguous, present))


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # even an idle `to` takes as long as 10⁴ elements


def _tensor(value: Value) -> Tensor | None:
    """A parameter as the operators take it."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float64, device="cpu")
    return value if value is None or isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)


def _empty_gradients(
    x: Tensor, up: Tensor | None, grad: Tensor | None, name: str, alpha: Tensor | None, beta: Tensor | None, *_: Any
) -> list[Tensor]:
    shapes, parameter = [x.shape] * (1 + (up is not None)), find_variant(name)[0].parameter
    if parameter and parameter.learned:
        shapes.append(next((each.shape for each in (alpha, beta) if each is not None), torch.Size()))
    return [x.new_empty(shape) for shape in shapes]


_ARGUMENTS = (
    "Tensor x, Tensor? up, Tensor? grad, str name, Tensor? alpha, Tensor? beta, "
    "float? limit, str? clamp, float? up_offset, str backend"
)
_ACTIVATE = define(
    f"activate({_ARGUMENTS}) -> Tensor",
    lambda *arguments: Evaluation(*arguments).value(),
    lambda x, *_: x.new_empty(x.shape),
)
_GRADIENTS = define(
    f"gradients({_ARGUMENTS}) -> Tensor[]", lambda *arguments: Evaluation(*arguments).gradients(), _empty_gradients
)
