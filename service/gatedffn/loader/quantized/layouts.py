"""One function for each published layout, from a weight's tensors and the checkpoint's settings to a projection.

The shapes in the docstrings are those of one expert, with N outputs and K inputs.
"""

import json
import re
from dataclasses import replace

import torch
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.quantized.parts import (
    EXPONENT_SCALES,
    FLOAT_SCALES,
    Parts,
    fp4_codes,
    fp8_codes,
    integer_codes,
    sorted_by_group,
    unless_meta,
    unpack,
    with_zeros,
)
from gatedffn_kernels import InputError
from gatedffn_kernels.formats import Groups, Projection, pack_nibbles
from gatedffn_kernels.quantization import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP

MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def fp8(parts: Parts, settings: Config) -> Projection:
    """`weight` [N, K] times `weight_scale_inv`, which has an entry for each block, or else just one."""
    name = "weight_scale_inv"
    if parts.left["weight"].dtype == torch.int8:  # DeepSeek V4's experts
        codes = fp4_codes(parts.matrix("weight", torch.int8))
        return replace(codes, groups=parts.groups(name, EXPONENT_SCALES, codes, MXFP4_GROUP))
    codes = fp8_codes(parts)
    if settings.values.get("weight_block_size"):
        width, size = block_size(settings, "weight_block_size")
    elif name in parts.left and parts.left[name].numel() in (1, codes.d_out):
        return _with_output_scale(codes, parts, name)
    else:
        width = size = FP8_BLOCK
    return replace(codes, groups=parts.groups(name, FLOAT_SCALES + EXPONENT_SCALES, codes, size, width))


def mxfp4(parts: Parts, _: Config) -> Projection:
    """`blocks` [N, K / 32, 16] times 2^(`scales` [N, K / 32] − 127)"""
    codes = fp4_codes(parts.take("blocks", [torch.uint8], (None, None, MXFP4_GROUP // 2)).flatten(1))
    return replace(codes, groups=parts.groups("scales", EXPONENT_SCALES, codes, MXFP4_GROUP))


def gptq(parts: Parts, settings: Config) -> Projection:
    """`qweight` [K · bits / 32, N] less `qzeros` [groups, N · bits / 32], times `scales` [groups, N]"""
    settings = _with_overrides(settings, parts.module, (4, 8))
    bits = settings.get("bits", 4)
    words = parts.matrix("qweight", torch.int32)
    projection = _with_group_scales(integer_codes(words.mT, bits, len(words) * 32 // bits), parts, settings)
    projection = _with_gptq_zeros(projection, parts, settings, bits)
    shuffled = settings.get("desc_act", False) and not settings.get("static_groups", False)
    return sorted_by_group(projection, parts, "g_idx", shuffled)


def awq(parts: Parts, settings: Config) -> Projection:
    """`qweight` [K, N / 8] less `qzeros` [groups, N / 8], times `scales` [groups, N]"""

    def columns(words: Tensor) -> Tensor:  # a word holds columns 0, 2, 4, 6, 1, 3, 5, 7
        return unpack(words, 4).view(len(words), -1, 2, 4).mT.flatten(1)

    settings = _with_overrides(settings, parts.module, (4,))
    nibbles = columns(parts.matrix("qweight", torch.int32))
    packed = nibbles[::2] if nibbles.is_meta else pack_nibbles(nibbles)
    codes = Projection(packed, encoding="int4", odd=len(nibbles) % 2 == 1)
    projection, symmetric = _with_group_scales(codes, parts, settings), not settings.get("zero_point", True)
    if symmetric and "qzeros" not in parts.left:
        return projection
    return with_zeros(projection, columns(_packed_zeros(projection, parts, 4)), symmetric)


def modelopt(parts: Parts, settings: Config) -> Projection:
    """NVFP4: `weight` [N, K / 2] times `weight_scale` [N, K / 16] times `weight_scale_2`. Or FP8, with no groups."""
    layers = settings.section("quantized_layers")
    for name in (parts.module, parts.module.rsplit(".", 1)[0], parts.module.rsplit(".", 2)[0]):
        algorithm = layers.section(name).get("quant_algo", "")
        if algorithm and algorithm.upper() not in MODELOPT_ALGORITHMS:
            raise InputError(f"it is {quote(algorithm)}, but gatedffn computes {', '.join(MODELOPT_ALGORITHMS)}")
    if parts.left["weight"].dtype == torch.float8_e4m3fn:
        return _with_output_scale(fp8_codes(parts), parts, "weight_scale")
    codes = fp4_codes(parts.matrix("weight", torch.uint8))
    groups = parts.groups("weight_scale", [torch.float8_e4m3fn], codes, NVFP4_GROUP)
    return replace(codes, groups=groups, scale=parts.matrix_scale("weight_scale_2", codes.d_out))


def block_size(settings: Config, key: str) -> tuple[int, int]:
    """Outputs, then inputs."""
    match settings.values.get(key):
        case [int(width), int(size)] if width > 0 and size > 0:
            return width, size
        case other:
            raise SetupError(f"{settings.label} gives {key} as {json.dumps(other)[:60]}, but it must be two sizes")


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise InputError(f"the config's pattern {quote(pattern)} is not a regular expression: {error}") from None


def _with_output_scale(codes: Projection, parts: Parts, name: str) -> Projection:
    is_one = name in parts.left and parts.left[name].numel() == 1
    return replace(codes, scale=(parts.matrix_scale if is_one else parts.output_scales)(name, codes.d_out))


def _with_overrides(settings: Config, module: str, widths: tuple[int, ...]) -> Config:
    """GPTQModel's `dynamic` has settings for the modules that match each pattern. The first match counts."""
    dynamic = settings.section("dynamic")
    for pattern in dynamic.values:
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), module):
            settings = replace(settings, values=settings.values | dynamic.get(pattern, {}))
            break
    if (bits := settings.get("bits", 4)) not in widths:
        raise InputError(f"it has {bits} bits, but gatedffn computes {' or '.join(map(str, widths))}")
    return settings


def _with_group_scales(codes: Projection, parts: Parts, settings: Config) -> Projection:
    size = settings.get("group_size", 128)
    size = size if size > 0 else codes.d_in
    return replace(
        codes, groups=Groups(size, parts.scales("scales", FLOAT_SCALES, (-(-codes.d_in // size), codes.d_out)))
    )


def _with_gptq_zeros(projection: Projection, parts: Parts, settings: Config, bits: int) -> Projection:
    """`gptq` stores each zero point less one, and `gptq_v2` as it is.

    A symmetric weight's zero point is the middle code. Published files store it either way, whatever their config says.
    """
    zeros = unpack(_packed_zeros(projection, parts, bits), bits)[:, : projection.d_out]
    symmetric, middle = settings.get("sym", True), 1 << bits - 1
    if symmetric and not zeros.is_meta and zeros.eq(first := int(zeros[0, 0])).all():
        if first not in (middle, middle - 1):
            raise InputError(f"its qzeros are all {first}, but the config says that it is symmetric")
        return projection
    if "gptq_v2" not in (str(settings.values.get(key)).lower() for key in ("checkpoint_format", "format")):
        zeros = unless_meta(lambda each: (each + 1) & (1 << bits) - 1, zeros)
    return with_zeros(projection, zeros, symmetric)


def _packed_zeros(projection: Projection, parts: Parts, bits: int) -> Tensor:
    assert projection.groups
    return parts.take("qzeros", [torch.int32], (len(projection.groups.scales), -(-projection.d_out * bits // 32)))
