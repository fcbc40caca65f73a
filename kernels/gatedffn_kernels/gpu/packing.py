"""Weights laid out for the kernels, at their stored size. `decoding` is the other half: it reads a tile of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.errors import InputError
from gatedffn_kernels.formats import Groups, Projection
from gatedffn_kernels.spec import Spec
from gatedffn_kernels.weights import Weights

ALIGNMENT = 64  # widths are padded to a multiple of this, so that loads can be wide and asynchronous
INTERLEAVE = 8  # a thread of a tensor-core product holds outputs 8 apart, so it gets a gate together with its up
SMALLEST_GROUP = 16  # the depth of one tensor-core product

# `decoding` turns a code into a 16-bit float by moving its bits, which gives the code's value times this unit.
UNITS = {"int8": 2.0**-9, "int4": 2.0**-9, "fp8": 2.0**-8, "fp4": 2.0**-14}
# Each column's group scales are normalised to just under this, which keeps its weights in float16's normal range.
LARGEST_SCALE = 2.0**15
E4M3_GAIN = 2.0**6  # e4m3 cannot hold such scales, so `decoding` multiplies them by this
BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class Format(NamedTuple):
    """What a kernel is compiled for."""

    encoding: str = "float"
    per_word: int = 1  # weights in each element of `Packed.weight`
    scales: str = ""  # "float", or one of BYTE_SCALES, if there are group scales
    group: int = 0  # inputs that share a scale
    width: int = 1  # columns that share a scale


@dataclass(frozen=True)
class Packed:
    """One projection, or gate and up with their columns interleaved. A mixture's has a first axis of experts."""

    format: Format
    weight: Tensor  # [columns, depth] floats, or [columns, depth / per_word] int32 words of codes
    bias: Tensor | None  # [columns] float32
    scale: Tensor | None = None  # [columns] float32
    scales: Tensor | None = None  # [groups, columns / width]
    zeros: Tensor | None = None  # int8, shaped as `scales`
    order: Tensor | None = None  # [depth] int64: the input that each weight of a column multiplies

    @classmethod
    def of(cls, *projections: Projection) -> "Packed":
        """A mixture is packed an expert at a time, which bounds the temporary copies."""
        if projections[0].weight.ndim == 2:
            return _pack(projections)
        held = len(projections[0].weight)
        for slot in range(held):
            expert = _pack([each.map(itemgetter(slot)) for each in projections])
            if slot == 0:
                stacked = expert.map(lambda tensor: tensor.new_empty(held, *tensor.shape))
            for target, source in zip(stacked.tensors.values(), expert.tensors.values(), strict=True):
                target[slot] = source
        return stacked

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return replace(self, **{name: function(tensor) for name, tensor in self.tensors.items()})  # type: ignore[arg-type]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def columns(self) -> int:
        return self.weight.shape[-2]

    @property
    def depth(self) -> int:
        return self.weight.shape[-1] * self.format.per_word


@dataclass(frozen=True)
class PackedWeights:
    """A dense FFN or a mixture."""

    spec: Spec
    up: Packed  # with the gate, if there is one
    down: Packed
    parameter: Tensor  # [down.depth] float32, the activation's

    @classmethod
    def of(cls, weights: Weights) -> "PackedWeights":
        if reason := unsupported(weights):
            raise InputError(f"the Triton back end cannot take these weights: {reason}")
        parameter = padded(weights.parameter.float().expand(weights.up.d_out)).contiguous()
        return cls(weights.spec, Packed.of(*weights.projections[:-1]), Packed.of(weights.down), parameter)

    def expert(self, slot: int) -> "PackedWeights":
        up, down = (each.map(itemgetter(slot)) for each in (self.up, self.down))
        return PackedWeights(self.spec.expert, up, down, self.parameter)

    def clear_padding(self, h: Tensor) -> Tensor:
        """f(0) need not be 0, and with a zero point the down projection's padding cannot always stand for 0 either."""
        if self.down.format.encoding in ("int8", "int4") and self.spec.d_ff < self.down.depth:
            h[:, self.spec.d_ff :].zero_()
        return h

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.up.tensors.values(), *self.down.tensors.values(), self.parameter))


def unsupported(weights: Weights) -> str | None:
    gate, up = weights.gate, weights.up
    for each in weights.projections:
        if each.groups and each.groups.size < each.d_in and each.groups.size % SMALLEST_GROUP:
            return f"its groups are of {each.groups.size} weights, and not of a multiple of {SMALLEST_GROUP}"
    if gate and _layout(gate) != _layout(up):
        return f"gate and up are one product, but gate is {gate} and up is {up}"
    orders = [each.order for each in (gate, up) if each and each.order is not None and not each.order.is_meta]
    if len(orders) == 2 and not torch.equal(*orders):
        return "gate and up are one product, but they order their inputs differently"
    return None


def padded(tensor: Tensor) -> Tensor:
    """The last axis made up to a multiple of ALIGNMENT with zeros."""
    missing = -tensor.shape[-1] % ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


def trimmed(tensor: Tensor, width: int) -> Tensor:
    """The inverse of `padded`."""
    return tensor if tensor.shape[1] == width else tensor[:, :width].contiguous()


def _layout(projection: Projection) -> tuple[object, ...]:
    """A bias or a column's scale can be filled in for a projection that lacks it."""
    return replace(projection, bias=None, scale=None).layout


def _pack(projections: Sequence[Projection]) -> Packed:
    first, bias = projections[0], None
    if any(each.bias is not None for each in projections):
        bias = _interleave([_per_column(each, each.bias, 0) for each in projections])
    if first.encoding == "float":
        return Packed(Format(), _interleave([padded(each.weight.T) for each in projections]), bias)

    format = Format(first.encoding, 8 if first.is_4_bit else 4)
    words = _in_words(_interleave([_codes(each) for each in projections]), format.per_word)
    scale = _interleave([_column_scale(each) for each in projections]) / UNITS[first.encoding]
    packed = Packed(format, words, bias, scale)
    if first.order is not None:
        padding = torch.arange(first.d_in, packed.depth, device=words.device)
        packed = replace(packed, order=torch.cat([first.order.long(), padding]))
    groups = [each.groups for each in projections if each.groups]
    return _with_groups(packed, scale, groups, first.d_out) if groups else packed


def _with_groups(packed: Packed, scale: Tensor, groups: Sequence[Groups], d_out: int) -> Packed:
    first, expanded = groups[0], [each.per_output(d_out) for each in groups]
    in_blocks = first.width % INTERLEAVE == 0 and first.zeros is None
    # A block's scales are few, and a load must be of 4 bytes to be asynchronous.
    width, stored = (INTERLEAVE, torch.float32) if in_blocks else (1, first.scales.dtype)
    scales, gains = _normalised(_interleave([each.scales.T.float() for each in expanded])[::width].T, stored)
    zeros = [each.zeros.T for each in expanded if each.zeros is not None]

    group = first.size if len(scales) > 1 else packed.depth
    rows = torch.arange(-(-packed.depth // group), device=scales.device).clamp(max=len(scales) - 1)  # with the padding
    return replace(
        packed,
        format=packed.format._replace(scales=BYTE_SCALES.get(stored, "float"), group=group, width=width),
        scale=(scale / gains.repeat_interleave(width)).float(),
        scales=scales[rows].contiguous(),
        zeros=_interleave(zeros).T[rows].contiguous() if zeros else None,
    )


def _normalised(scales: Tensor, stored: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scales [groups, columns] as the kernel loads them, and the power of two that each column has gained."""
    if stored == torch.float8_e4m3fn:
        return scales.to(stored).view(torch.uint8), torch.full_like(scales[0], E4M3_GAIN)
    largest = scales.abs().amax(dim=0).double()
    gains = torch.where(largest == 0, 1, LARGEST_SCALE * largest.frexp().mantissa / largest)
    scales = (scales * gains).float().to(stored)
    return scales.view(torch.uint8) if stored in BYTE_SCALES else scales, gains


def _per_column(projection: Projection, values: Tensor | None, default: float) -> Tensor:
    if values is None:
        return torch.full((projection.d_out,), default, dtype=torch.float32, device=projection.weight.device)
    return values.float()


def _column_scale(projection: Projection) -> Tensor:
    scale = _per_column(projection, projection.scale, 1)
    if projection.encoding == "fp8":  # its code for NaN would be decoded as a number
        return scale.masked_fill((projection.weight.view(torch.uint8) & 0x7F == 0x7F).any(dim=0), torch.nan)
    return scale


def _codes(projection: Projection) -> Tensor:
    """Unsigned, [out, depth]."""
    codes = padded(projection.codes().T.view(torch.uint8))
    return codes ^ 0x80 if projection.encoding == "int8" else codes


def _in_words(codes: Tensor, per_word: int) -> Tensor:
    """A word holds weights that one thread multiplies: depths k, k + 8, … in its low half, and the next in its high."""
    codes = torch.unflatten(codes, 1, (-1, per_word // 2, INTERLEAVE)).mT.flatten(1)
    return (codes if per_word == 4 else codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)


def _interleave(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's first axis is padded with zeros, and they take turns along it in runs of INTERLEAVE."""
    padding = (0, 0) * (tensors[0].ndim - 1) + (0, -len(tensors[0]) % ALIGNMENT)
    runs = [torch.unflatten(F.pad(each, padding), 0, (-1, INTERLEAVE)) for each in tensors]
    return torch.stack(runs, dim=1).flatten(0, 2).contiguous()
