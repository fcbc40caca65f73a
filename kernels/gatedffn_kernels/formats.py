"""One projection's weights, in any format. Every published layout is loaded into this one form:

    w[k, n] = scale[n] · groups.scales[k // size, n // width] · (decode(weight[k, n]) − groups.zeros[k // size, n])

Any part but `weight` may be absent. In a mixture, every tensor has a first axis of experts.

    encoding  weight                      decode
    float     any float dtype [in, out]   itself, with no scale or groups
    int8      int8 [in, out]              itself
    fp8       float8_e4m3fn [in, out]     itself
    int4      uint8 [in / 2, out]         the nibble, 0 to 15, with a zero point of 8 unless `zeros` gives one
    fp4       uint8 [in / 2, out]         the nibble as e2m1: FP4_VALUES

Of a byte's two nibbles, the low one is the even input. Tensors may have any strides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.errors import InputError

Encoding = Literal["float", "int8", "fp8", "int4", "fp4"]

STORAGE: dict[Encoding, tuple[torch.dtype, ...]] = {
    "float": FLOATS,
    "int8": (torch.int8,),
    "fp8": (torch.float8_e4m3fn,),
    "int4": (torch.uint8,),
    "fp4": (torch.uint8,),
}
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
INT4_ZERO = 8
SLICE_ELEMENTS = 1 << 21  # of a weight that is quantised or dequantised at once


@dataclass(frozen=True)
class Groups:
    """Scales that change along the inputs. The last group and the last block of outputs may be short."""

    size: int  # inputs that share a scale
    scales: Tensor  # [in / size, out / width], in one of SCALE_DTYPES, of either sign
    zeros: Tensor | None = None  # int8, shaped as `scales`; for the integer encodings
    width: int = 1  # outputs that share a scale, as in FP8's blocks of 128 × 128

    def per_output(self, d_out: int, outputs: slice = slice(None)) -> "Groups":
        """With a width of 1, for these of the outputs."""
        index: Tensor | slice = outputs
        if self.width > 1:
            index = torch.arange(d_out, device=self.scales.device)[outputs] // self.width
        zeros = None if self.zeros is None else self.zeros[..., index]
        return Groups(self.size, _bits(self.scales)[..., index].view(self.scales.dtype), zeros)


@dataclass(frozen=True)
class Projection:
    """x[order]·w + bias"""

    weight: Tensor
    bias: Tensor | None = None  # [out], in any float dtype
    scale: Tensor | None = None  # float32 [out], applied after the sum. `expand` a scale that outputs share.
    encoding: Encoding = "float"
    groups: Groups | None = None
    order: Tensor | None = None  # int32 [in]: the input that each row of w multiplies, for GPTQ's desc_act
    odd: bool = False  # the inputs are an odd number, so the last high nibble is not one of them

    def __post_init__(self) -> None:
        if self.weight.ndim not in (2, 3):
            raise InputError(f"a weight has shape {list(self.weight.shape)}, but must be [in, out] or a stack of those")
        if self.encoding == "float" and any(each is not None for each in (self.scale, self.groups, self.order)):
            raise InputError("a weight that is not quantised takes no scales and no order")
        first, groups = self.weight.shape[:-2], self.groups
        _check("weight", self.weight, self.weight.shape, STORAGE[self.encoding])
        _check("bias", self.bias, (*first, self.d_out), FLOATS)
        _check("scale", self.scale, (*first, self.d_out), (torch.float32,))
        _check("order", self.order, (*first, self.d_in), (torch.int32,))
        if groups:
            if groups.size < 1 or groups.width < 1:
                raise InputError(f"the groups are {groups.size} × {groups.width}, but cannot be empty")
            if groups.zeros is not None and self.encoding not in ("int8", "int4"):
                raise InputError(f"{self.encoding} weights take no zero points")
            shape = (*first, -(-self.d_in // groups.size), -(-self.d_out // groups.width))
            _check("group scale", groups.scales, shape, SCALE_DTYPES)
            _check("zero point", groups.zeros, shape, (torch.int8,))

    @classmethod
    def stack(cls, experts: Iterable["Projection"], count: int) -> "Projection":
        """A mixture's projection. Its `count` experts are copied as they come, so they need not exist all at once."""
        stacked = None
        for slot, each in zip(range(count), experts, strict=True):
            if stacked is None:
                stacked, first = each.map(partial(_room_for, count)), each
            if (each.shape, each.layout) != (first.shape, first.layout):
                raise InputError(f"a mixture's experts must be stored alike, but one is {first} and another is {each}")
            stacked.put(slot, each)
        if stacked is None:
            raise InputError("a mixture needs at least one expert")
        return stacked

    @property
    def is_4_bit(self) -> bool:
        return self.encoding in ("int4", "fp4")

    @property
    def d_in(self) -> int:
        return 2 * self.weight.shape[-2] - self.odd if self.is_4_bit else self.weight.shape[-2]

    @property
    def d_out(self) -> int:
        return self.weight.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for."""
        return (*self.weight.shape[:-2], self.d_in, self.d_out)

    @property
    def format(self) -> str:
        """Its name in `spec.FORMATS`."""
        if self.encoding == "fp4":
            return "mxfp4" if self.groups and self.groups.scales.dtype == torch.float8_e8m0fnu else "nvfp4"
        return dtype_name(self.weight.dtype) if self.encoding == "float" else self.encoding

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for projections that one compiled kernel can read."""
        groups = self.groups and (self.groups.size, self.groups.width)
        return (self.encoding, groups, *(None if each is None else each.dtype for each in self._tensors))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._tensors if each is not None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Projection":
        """With `function` applied to each tensor: to move them, or to take experts from their first axis."""
        return self._with([None if each is None else function(each) for each in self._tensors])

    def put(self, index: Any, part: "Projection") -> None:
        """Copies each of `part`'s tensors into this projection's, at `index`."""
        for target, source in zip(self._tensors, part._tensors, strict=True):
            if target is not None and source is not None and not target.is_meta:
                _bits(target)[index].copy_(_bits(source))

    def outputs(self, which: slice) -> "Projection":
        """Some of the columns, as views: the gate's or up's half of a fused weight, for one."""
        bias, scale = (None if each is None else each[..., which] for each in (self.bias, self.scale))
        groups = self.groups and self.groups.per_output(self.d_out, which)
        return replace(self, weight=self.weight[..., which], bias=bias, scale=scale, groups=groups)

    def codes(self) -> Tensor:
        """`weight` with one element for each input: [in, out]."""
        return unpack_nibbles(self.weight, self.d_in) if self.is_4_bit else self.weight

    def dequantize(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The weights that it stands for, [in, out], with the inputs in their own order."""
        if self.encoding == "float":
            return self.weight.to(dtype)
        wide = torch.promote_types(dtype, torch.float32)
        codes = self.codes()
        w = codes.new_tensor(FP4_VALUES, dtype=wide)[codes.int()] if self.encoding == "fp4" else codes.to(wide)
        groups = self.groups and self.groups.per_output(self.d_out)
        if self.encoding == "int4" and (groups is None or groups.zeros is None):
            w -= INT4_ZERO
        if groups:
            group = torch.arange(self.d_in, device=w.device) // groups.size
            if groups.zeros is not None:
                w -= groups.zeros.index_select(-2, group)
            w *= groups.scales.to(wide).index_select(-2, group)
        if self.scale is not None:
            w *= self.scale.unsqueeze(-2)
        if self.order is not None:
            w = torch.empty_like(w).scatter_(-2, self.order.long().unsqueeze(-1).expand_as(w), w)
        return w.to(dtype)

    def apply(self, x: Tensor) -> Tensor:
        """x·w + bias in x's dtype, by torch. Weights that must be converted are converted a slice at a time."""
        if self.weight.dtype == x.dtype:
            y = x @ self.weight
        else:
            step = max(1, SLICE_ELEMENTS // self.d_in)
            slices = (self.outputs(slice(at, at + step)) for at in range(0, self.d_out, step))
            y = torch.cat([x @ each.dequantize(x.dtype) for each in slices], dim=-1)
        return y if self.bias is None else y.add_(self.bias)

    def __str__(self) -> str:
        groups = f" in groups of {self.groups.size}" if self.groups else ""
        optional = zip(("a bias", "a scale", "an input order", None, "zero points"), self._tensors[1:], strict=True)
        parts = " and ".join(name for name, tensor in optional if name and tensor is not None)
        return f"{self.format} {list(self.shape)}{groups}{parts and ' with ' + parts}"

    @property
    def _tensors(self) -> list[Tensor | None]:
        scales, zeros = (self.groups.scales, self.groups.zeros) if self.groups else (None, None)
        return [self.weight, self.bias, self.scale, self.order, scales, zeros]

    def _with(self, tensors: Sequence[Tensor | None]) -> "Projection":
        weight, bias, scale, order, scales, zeros = tensors
        assert weight is not None
        groups = replace(self.groups, scales=scales, zeros=zeros) if self.groups and scales is not None else None
        return Projection(weight, bias, scale, self.encoding, groups, order, self.odd)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Integers from 0 to 15 [in, out] → uint8 [in / 2, out], rounded up."""
    rows = codes.mT.to(torch.uint8)
    rows = F.pad(rows, (0, 1)) if rows.shape[-1] % 2 else rows
    return (rows[..., ::2] | rows[..., 1::2] << 4).mT


def unpack_nibbles(packed: Tensor, d_in: int) -> Tensor:
    """uint8 [in / 2, out] → uint8 [in, out]"""
    return torch.stack((packed.mT & 15, packed.mT >> 4), dim=-1).flatten(-2)[..., :d_in].mT


def _bits(tensor: Tensor) -> Tensor:
    """Few of torch's operations take float8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _room_for(count: int, tensor: Tensor) -> Tensor:
    """In the tensor's own order in memory, so that each copy is a straight one."""
    if tensor.ndim == 2 and tensor.stride(0) < tensor.stride(1):
        return _room_for(count, tensor.mT).mT
    return tensor.new_empty(count, *tensor.shape)


def _check(name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> None:
    if tensor is not None and tensor.dtype not in dtypes:
        raise InputError(f"the {name} is {dtype_name(tensor.dtype)}, but must be {', '.join(map(dtype_name, dtypes))}")
    if tensor is not None and tensor.shape != shape:
        raise InputError(f"the {name} has shape {list(tensor.shape)}, but the weight needs {list(shape)}")
