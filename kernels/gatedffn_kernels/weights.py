"""The weights of one feed-forward block, checked to fit together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from gatedffn_kernels.activations import Activation, find_variant
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.errors import InputError

ROLES = ("gate", "up", "down")
TENSOR_NAMES = tuple(
    name for role in ROLES for name in (f"w_{role}", f"b_{role}", f"{role}_proj.weight", f"{role}_proj.bias")
)


@dataclass(frozen=True)
class Projection:
    """x·weight·scale + bias"""

    weight: Tensor  # [in, out], with any strides
    bias: Tensor | None = None  # [out]
    scale: Tensor | None = None  # [out] float32, on int8 weights alone

    def quantized(self) -> "Projection":
        """Rounded to int8, with one scale for each output."""
        scale = self.weight.abs().amax(dim=0).float() / 127
        steps = self.weight.to(torch.float32, copy=True).div_(torch.where(scale > 0, scale, 1)).round_()
        return Projection(steps.to(torch.int8), self.bias, scale)

    def to(self, device: torch.device) -> "Projection":
        bias, scale = (None if each is None else each.to(device) for each in (self.bias, self.scale))
        return Projection(self.weight.to(device), bias, scale)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.weight, self.bias, self.scale) if each is not None)


@dataclass(frozen=True)
class Outline:
    """What a block computes, without its numbers."""

    activation: Activation
    gated: bool
    d_model: int
    d_ff: int
    d_out: int
    dtype: torch.dtype  # of the weights

    @cached_property
    def variant(self) -> str:
        return (self.gated and self.activation.gated_name) or self.activation.name

    @cached_property
    def flops_per_row(self) -> int:
        return 2 * self.d_ff * (self.d_model * (1 + self.gated) + self.d_out)


@dataclass(frozen=True)
class Weights:
    """All three weights share one dtype and one device. On torch's meta device they stand for an unloaded block."""

    activation: Activation
    parameter: Tensor  # float64: [], [1] or [d_ff]
    gate: Projection | None
    up: Projection
    down: Projection

    @classmethod
    def named(
        cls,
        tensors: Mapping[str, Tensor],
        activation: str,
        alpha: Tensor | float | None = None,
        beta: Tensor | float | None = None,
    ) -> "Weights":
        """From `w_up` [in, out], `b_up` and so on, or a state_dict's `up_proj.weight` [out, in] and `up_proj.bias`."""
        function, needs_gate = find_variant(activation)
        _check_tensors(tensors)
        gate = _projection(tensors, "gate")
        up = _projection(tensors, "up", *(gate.weight.shape if gate else ()))
        if up is None:
            raise InputError("w_up (or up_proj.weight) is missing")
        down = _projection(tensors, "down", up.weight.shape[1])
        if down is None:
            raise InputError("w_down (or down_proj.weight) is missing")
        if needs_gate and gate is None:
            raise InputError(
                f"w_gate (or gate_proj.weight) is missing: {function.gated_name} is gated; "
                f"the plain FFN is {function.name}"
            )
        dtype = reduce(torch.promote_types, (each.weight.dtype for each in (gate, up, down) if each))

        def widen(each: Projection) -> Projection:
            return replace(each, weight=each.weight.to(dtype))

        parameter = function.bind(up.weight.shape[1], alpha, beta).to(up.weight.device)
        return cls(function, parameter, gate and widen(gate), widen(up), widen(down))

    def quantized(self) -> "Weights":
        return replace(
            self, gate=self.gate and self.gate.quantized(), up=self.up.quantized(), down=self.down.quantized()
        )

    def to(self, device: torch.device) -> "Weights":
        gate = self.gate and self.gate.to(device)
        return Weights(self.activation, self.parameter.to(device), gate, self.up.to(device), self.down.to(device))

    @property
    def outline(self) -> Outline:
        (d_model, d_ff), d_out = self.up.weight.shape, self.down.weight.shape[1]
        return Outline(self.activation, self.gate is not None, d_model, d_ff, d_out, self.up.weight.dtype)

    @property
    def device(self) -> torch.device:
        return self.up.weight.device

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.gate, self.up, self.down) if each)


def _check_tensors(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if name not in TENSOR_NAMES:
            raise InputError(f"{name[:80]!r} is not one of an FFN's tensors, which are {', '.join(TENSOR_NAMES)}")
        if tensor.dtype not in FLOATS:
            raise InputError(
                f"{name} is {dtype_name(tensor.dtype)}, but weights are {', '.join(map(dtype_name, FLOATS))}"
            )
    if len(devices := {str(tensor.device) for tensor in tensors.values()}) > 1:
        raise InputError(f"the weights are on {' and '.join(sorted(devices))}, but must share one device")


def _either(tensors: Mapping[str, Tensor], *spellings: str) -> str | None:
    present = [name for name in spellings if name in tensors]
    if len(present) > 1:
        raise InputError(f"{' and '.join(present)} are two names for one tensor; give one")
    return present[0] if present else None


def _projection(
    tensors: Mapping[str, Tensor], role: str, d_in: int | None = None, d_out: int | None = None
) -> Projection | None:
    """The tensors of one role, checked against the sizes that earlier roles have settled."""
    weight_name = _either(tensors, f"w_{role}", f"{role}_proj.weight")
    bias_name = _either(tensors, f"b_{role}", f"{role}_proj.bias")
    if weight_name is None:
        if bias_name:
            raise InputError(f"{bias_name} was given without w_{role} (or {role}_proj.weight)")
        return None

    stored = tensors[weight_name].detach()
    order = -1 if weight_name.endswith(".weight") else 1  # nn.Linear stores [out, in]
    axes = (("d_ff", "d_out") if role == "down" else ("d_model", "d_ff"))[::order]
    sizes = (d_in, d_out)[::order]
    fits = stored.ndim == 2 and all(size in (None, got) for size, got in zip(sizes, stored.shape, strict=True))
    if not fits or stored.numel() == 0:
        wanted = ", ".join(f"{axis} = {size}" if size else axis for axis, size in zip(axes, sizes, strict=True))
        hint = "; is it transposed?" if stored.ndim == 2 and d_in == stored.shape[::order][1] else ""
        raise InputError(f"{weight_name} has shape {list(stored.shape)}, but must be a non-empty [{wanted}]{hint}")
    weight = stored.T if order == -1 else stored

    if bias_name is None:
        return Projection(weight)
    bias = tensors[bias_name].detach()
    if bias.shape != weight.shape[1:]:
        raise InputError(f"{bias_name} has shape {list(bias.shape)}, but {weight_name} needs [{weight.shape[1]}]")
    return Projection(weight, bias)
