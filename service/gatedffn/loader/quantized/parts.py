"""The tensors that stand for one quantised weight, and the steps that their layouts share.

Everything here also runs on the meta device, where only dtypes and shapes are checked. Views and casts are free there,
but arithmetic must be skipped: torch's meta kernels for it import 140 MiB of its compiler.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gatedffn_kernels import InputError
from gatedffn_kernels.arrays import dtype_name
from gatedffn_kernels.formats import INT4_ZERO, Groups, Projection, pack_nibbles, unpack_nibbles

FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)
EXPONENT_SCALES = (torch.uint8, torch.float8_e8m0fnu)  # a byte b stands for 2^(b − 127)


@dataclass(frozen=True)
class Parts:
    module: str  # such as model.layers.0.mlp.up_proj
    left: dict[str, Tensor]  # those that have not been taken yet, by name within the module

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> Tensor:
        """A tensor that must have one of these dtypes and one of these shapes, in which None is any size."""
        if name not in self.left:
            raise InputError(f"its {name} is missing")
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(dtype_name, dtypes))
            raise InputError(f"its {name} is {dtype_name(tensor.dtype)}, but must be {wanted}")
        if not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = ", ".join("any" if size is None else str(size) for size in shapes[0])
            raise InputError(f"its {name} has shape {list(tensor.shape)}, but must be [{wanted}]")
        return tensor

    def matrix(self, name: str, *dtypes: torch.dtype) -> Tensor:
        return self.take(name, dtypes, (None, None))

    def scales(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        scales = self.take(name, dtypes, *shapes)
        return finite(name, scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales)

    def matrix_scale(self, name: str, d_out: int) -> Tensor:
        """One number, as float32 [out]."""
        return self.scales(name, FLOAT_SCALES, (), (1,), (1, 1)).float().view(1).expand(d_out).contiguous()

    def output_scales(self, name: str, d_out: int) -> Tensor:
        """float32 [out]"""
        return self.scales(name, FLOAT_SCALES, (d_out, 1), (d_out,)).float().view(d_out)

    def groups(self, name: str, dtypes: Sequence[torch.dtype], codes: Projection, size: int, width: int = 1) -> Groups:
        """From scales that are stored [out / width, in / size]."""
        shape = -(-codes.d_out // width), -(-codes.d_in // size)
        return Groups(size, self.scales(name, dtypes, shape).mT, width=width)


def unless_meta(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`function(tensor)`, for arithmetic that keeps the shape and the dtype."""
    return tensor if tensor.is_meta else function(tensor)


def finite(name: str, scales: Tensor) -> Tensor:
    if not scales.is_meta and not scales.float().isfinite().all():
        raise InputError(f"its {name} gives a scale that is not finite")
    return scales


def fp8_codes(parts: Parts) -> Projection:
    weight = parts.matrix("weight", torch.float8_e4m3fn)
    if not weight.is_meta and (weight.view(torch.int8).max() == 0x7F or weight.view(torch.uint8).max() == 0xFF):
        raise InputError("its weight holds NaN")
    return Projection(weight.mT, encoding="fp8")


def fp4_codes(packed: Tensor) -> Projection:
    """From bytes [out, in / 2]."""
    return Projection(packed.view(torch.uint8).mT, encoding="fp4")


def integer_codes(words: Tensor, bits: int, d_in: int) -> Projection:
    """From int32 [out, words], in which unsigned codes lie in order from the low bits up."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 4:
        return Projection(packed[:, : -(-d_in // 2)].mT, encoding="int4", odd=d_in % 2 == 1)
    return Projection(_signed(packed[:, :d_in]).mT, encoding="int8")


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] → uint8 [rows, words · 32 / bits]"""
    packed = words.contiguous().view(torch.uint8)
    if bits == 8:
        return packed
    count = 2 * packed.shape[1]
    return packed.new_empty(len(packed), count) if packed.is_meta else unpack_nibbles(packed.mT, count).mT


def with_zeros(projection: Projection, unsigned: Tensor, symmetric: bool) -> Projection:
    """`unsigned` is uint8 [groups, out]. Zero points that change nothing, as the config has promised, are dropped."""
    assert projection.groups
    middle = INT4_ZERO if projection.is_4_bit else 0x80
    if symmetric and (unsigned.is_meta or unsigned.eq(middle).all()):
        return projection
    zeros = unsigned.view(torch.int8) if projection.is_4_bit else _signed(unsigned)
    return replace(projection, groups=replace(projection.groups, zeros=zeros))


def sorted_by_group(projection: Projection, parts: Parts, name: str, shuffled: bool) -> Projection:
    """With the inputs of each group together. The tensor `name` gives each input's group, if they are `shuffled`."""
    assert projection.groups
    d_in, size = projection.d_in, projection.groups.size
    shuffled = shuffled and size < d_in
    if name not in parts.left and not shuffled:
        return projection
    group = parts.take(name, (torch.int32, torch.int64), (d_in,))
    if group.is_meta:
        return replace(projection, order=group.int()) if shuffled else projection
    in_order = torch.arange(d_in) // size
    if not shuffled and (group.eq(in_order).all() or group.eq(-1).all()):  # −1 is compressed-tensors' "not set"
        return projection
    order = group.argsort(stable=True)
    if not group[order].eq(in_order).all():
        raise InputError(f"its {name} does not put {size} inputs in each group")
    codes = projection.codes().mT.index_select(1, order).mT
    return replace(projection, weight=pack_nibbles(codes) if projection.is_4_bit else codes, order=order.int())


def _signed(unsigned: Tensor) -> Tensor:
    """uint8 → int8, less 128"""
    return unless_meta(lambda each: each ^ 0x80, unsigned).view(torch.int8)


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(size in (None, got) for got, size in zip(shape, wanted, strict=True))
