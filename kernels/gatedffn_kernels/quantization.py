"""Rounding float weights to a quantised format, to the nearest code and with no calibration data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.errors import InputError
from gatedffn_kernels.formats import FP4_VALUES, INT4_ZERO, SLICE_ELEMENTS, Encoding, Groups, Projection, pack_nibbles

FP8_MAX, FP4_MAX = 448.0, 6.0
FP8_BLOCK, INT4_GROUP, MXFP4_GROUP, NVFP4_GROUP = 128, 32, 32, 16


def quantize(projection: Projection, format: str) -> Projection:
    """A projection that is quantised already stays as it is."""
    if format not in QUANTIZERS:
        raise InputError(f"weights cannot be quantised to {format!r:.40}; try {', '.join(QUANTIZERS)}")
    if projection.encoding != "float":
        return projection
    weight, quantizer = projection.weight, QUANTIZERS[format]
    if weight.is_meta:  # an empty stack gives the shapes; torch's meta kernels would import 140 MiB of its compiler
        none = quantizer(torch.empty(0, *weight.shape[-2:], dtype=weight.dtype, device="cpu"))
        rounded = none.map(
            lambda each: torch.empty(*weight.shape[:-2], *each.shape[1:], dtype=each.dtype, device="meta")
        )
    elif weight.ndim == 2:
        rounded = quantizer(weight)
    else:  # an expert at a time, which bounds the float32 copies
        rounded = Projection.stack(map(quantizer, weight), len(weight))
    return replace(rounded, bias=projection.bias)


def _int8(weight: Tensor) -> Projection:
    """One scale for each output."""
    scale = weight.abs().amax(dim=-2).float() / 127
    steps = weight.to(torch.float32, copy=True).div_(_divisor(scale).unsqueeze(-2)).round_()
    return Projection(steps.to(torch.int8), scale=scale, encoding="int8")


def _fp8(weight: Tensor) -> Projection:
    """One float32 scale for each square block."""
    d_in, d_out = weight.shape[-2:]
    groups = _in_groups(weight, FP8_BLOCK)
    largest = F.pad(groups.abs().amax(dim=-1).mT, (0, -d_out % FP8_BLOCK))  # [groups, out]
    scales = torch.unflatten(largest, -1, (-1, FP8_BLOCK)).amax(dim=-1) / FP8_MAX
    groups /= _divisor(scales).repeat_interleave(FP8_BLOCK, dim=-1)[..., :d_out].mT.unsqueeze(-1)
    codes = groups.flatten(-2)[..., :d_in].clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return Projection(codes.mT, encoding="fp8", groups=Groups(FP8_BLOCK, scales, width=FP8_BLOCK))


def _int4(weight: Tensor) -> Projection:
    """One bfloat16 scale for each group, signed so that the weight of largest magnitude takes the code for −8."""
    groups = _in_groups(weight, INT4_GROUP)
    low, high = groups.amin(dim=-1), groups.amax(dim=-1)
    scales = (torch.where(-low > high, low, high) / -INT4_ZERO).bfloat16()
    codes = groups.div_(_divisor(scales).unsqueeze(-1)).round_().add_(INT4_ZERO).clamp_(0, 15)
    return _four_bit("int4", codes, scales, weight.shape[-2])


def _mxfp4(weight: Tensor) -> Projection:
    """One power of two for each group."""
    groups = _in_groups(weight, MXFP4_GROUP)
    scales = (groups.abs().amax(dim=-1) / FP4_MAX).log2().ceil().clamp(min=-126).exp2()
    return _four_bit("fp4", _fp4_codes(groups, scales), scales.to(torch.float8_e8m0fnu), weight.shape[-2])


def _nvfp4(weight: Tensor) -> Projection:
    """One float8 scale for each group, under one float32 scale for the matrix."""
    groups = _in_groups(weight, NVFP4_GROUP)
    needed = groups.abs().amax(dim=-1) / FP4_MAX
    overall = needed.amax(dim=(-2, -1), keepdim=True) / FP8_MAX
    scales = (needed / _divisor(overall)).clamp(max=FP8_MAX).to(torch.float8_e4m3fn)
    rounded = _four_bit("fp4", _fp4_codes(groups, scales.float() * overall), scales, weight.shape[-2])
    return replace(rounded, scale=overall.squeeze(-1).expand(needed.shape[:-1]))


def _in_slices(quantizer: Callable[[Tensor], Projection], weight: Tensor) -> Projection:
    """Some outputs at a time, which bounds the float32 copies. For a format whose outputs share no scale."""
    if weight.numel() <= SLICE_ELEMENTS:
        return quantizer(weight)
    d_in, d_out = weight.shape
    step = max(1, SLICE_ELEMENTS // d_in)
    whole = quantizer(weight[:, :1]).map(lambda each: each.new_empty(d_out, *each.shape[:-1]).movedim(0, -1))
    for start in range(0, d_out, step):
        outputs = ..., slice(start, start + step)
        whole.put(outputs, quantizer(weight[outputs]))
    return whole


QUANTIZERS: dict[str, Callable[[Tensor], Projection]] = {
    "int8": partial(_in_slices, _int8),
    "fp8": _fp8,
    "int4": partial(_in_slices, _int4),
    "mxfp4": partial(_in_slices, _mxfp4),
    "nvfp4": _nvfp4,
}


def _in_groups(weight: Tensor, size: int) -> Tensor:
    """[in, out] → a float32 copy [out, groups, size], padded with zeros."""
    *first, d_in, d_out = weight.shape
    rows = weight.new_zeros((*first, d_out, d_in + -d_in % size), dtype=torch.float32)
    rows[..., :d_in] = weight.mT
    return torch.unflatten(rows, -1, (-1, size))


def _divisor(scales: Tensor) -> Tensor:
    """The scale of a group of zeros is zero."""
    return torch.where(scales == 0, 1, scales).float()


def _fp4_codes(groups: Tensor, scales: Tensor) -> Tensor:
    negative, magnitudes = groups < 0, groups.abs_().div_(_divisor(scales).unsqueeze(-1))
    codes = negative.view(torch.uint8) << 3
    for below, above in pairwise(FP4_VALUES[:8]):
        codes += magnitudes > (below + above) / 2
    return codes


def _four_bit(encoding: Encoding, codes: Tensor, scales: Tensor, d_in: int) -> Projection:
    """From codes [out, groups, size] and scales [out, groups]."""
    packed = pack_nibbles(codes.flatten(-2)[..., :d_in].mT)
    return Projection(packed, encoding=encoding, groups=Groups(codes.shape[-1], scales.mT), odd=d_in % 2 == 1)
