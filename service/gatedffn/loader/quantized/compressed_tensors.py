"""The layouts of compressed-tensors, which llm-compressor writes. Each of a config's groups has its own."""

from dataclasses import replace

import torch

from gatedffn.errors import SetupError
from gatedffn.loader.config import Config
from gatedffn.loader.quantized.layouts import block_size, matches
from gatedffn.loader.quantized.parts import (
    EXPONENT_SCALES,
    FLOAT_SCALES,
    Parts,
    finite,
    fp4_codes,
    fp8_codes,
    integer_codes,
    sorted_by_group,
    unless_meta,
    unpack,
    with_zeros,
)
from gatedffn.loader.quantized.settings import Rules, check_settings
from gatedffn_kernels import InputError
from gatedffn_kernels.formats import Groups, Projection

FORMATS = (
    *(f"{each}-quantized" for each in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    "dense",
)
GROUP_RULES = Rules("targets weights input_activations output_activations", {"format": FORMATS})
WEIGHT_RULES = Rules(
    "symmetric group_size block_structure actorder scale_dtype zp_dtype observer observer_kwargs",
    {
        "num_bits": (4, 8),
        "type": ("int", "float"),
        "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
        "dynamic": (False,),
    },
)


def check_groups(settings: Config) -> None:
    if settings.values.get("transform_config"):
        raise SetupError(f"{settings.label} has a transform_config: rotations, which gatedffn does not compute")
    sparsity = Rules(
        "targets ignore global_sparsity sparsity_structure registry_requires_subclass", {"format": ("dense",)}
    )
    check_settings(settings.section("sparsity_config"), sparsity)
    for group in _groups(settings):
        check_settings(group, GROUP_RULES)
        check_settings(group.section("weights"), WEIGHT_RULES)


def compressed_tensors(parts: Parts, settings: Config) -> Projection:
    """By the first group that fits the tensors. Targets only rank the groups, as names on disk may differ."""
    errors = []
    for group in sorted(_groups(settings), key=lambda each: _rank(each, parts.module)):
        if (weights := group.section("weights")).values:
            trial = replace(parts, left=dict(parts.left))
            try:
                projection = _projection(trial, weights)
            except InputError as error:
                errors.append(error)
            else:
                for name in parts.left.keys() - trial.left.keys():
                    del parts.left[name]
                return projection
    raise errors[0] if errors else InputError("none of the config_groups quantises weights")


def _groups(settings: Config) -> list[Config]:
    groups = settings.section("config_groups")
    return [groups.section(name) for name in groups.values]


def _rank(group: Config, module: str) -> int:
    """As the library has it, a name beats a pattern, which beats a class."""
    targets = group.values.get("targets")
    names = list(map(str, targets)) if isinstance(targets, list) else []
    by_pattern = any(matches(each[3:], module) for each in names if each.startswith("re:"))
    return [module in names, by_pattern, "Linear" in names, True].index(True)


def _projection(parts: Parts, weights: Config) -> Projection:
    """(`weight` [N, K], or `weight_packed`, less `weight_zero_point`) · `weight_scale` / `weight_global_scale`"""
    bits, is_float = weights.get("num_bits", 0) or 8, weights.get("type", "int").lower() == "float"
    if is_float:
        codes = fp8_codes(parts) if bits == 8 else fp4_codes(parts.matrix("weight_packed", torch.uint8))
    elif "weight_packed" in parts.left:
        codes = _packed_codes(parts, bits)
    else:
        codes = Projection(parts.matrix("weight", torch.int8).mT, encoding="int8")

    projection = _scaled(codes, parts, weights)
    symmetric = weights.get("symmetric", True)
    if not symmetric or "weight_zero_point" in parts.left:
        projection = _shifted(projection, parts, symmetric)
    shuffled = weights.values.get("actorder") in (True, "group", "dynamic")
    return sorted_by_group(projection, parts, "weight_g_idx", shuffled) if projection.groups else projection


def _packed_codes(parts: Parts, bits: int) -> Projection:
    words = parts.matrix("weight_packed", torch.int32)
    d_in = room = words.shape[1] * 32 // bits
    if "weight_shape" in parts.left:
        shape = parts.take("weight_shape", (torch.int64, torch.int32), (2,))
        d_out, d_in = (len(words), room) if shape.is_meta else shape.tolist()
        if d_out != len(words) or not 0 <= room - d_in < 32 // bits:
            raise InputError(f"its weight_shape is {[d_out, d_in]}, which its weight_packed cannot hold in {bits} bits")
    return integer_codes(words, bits, d_in)


def _scaled(codes: Projection, parts: Parts, weights: Config) -> Projection:
    name, size = "weight_scale", weights.get("group_size", 0)
    strategy = str(weights.values.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")).lower()
    if strategy in ("tensor", "channel"):
        scale = (parts.matrix_scale if strategy == "tensor" else parts.output_scales)(name, codes.d_out)
        return replace(codes, scale=scale)
    if strategy == "block":
        width, size = block_size(weights, "block_structure")
        return replace(codes, groups=parts.groups(name, FLOAT_SCALES + EXPONENT_SCALES, codes, size, width))
    if size <= 0:
        raise InputError(f"the config's strategy is {strategy}, with no group_size")
    if strategy == "group":
        dtypes = EXPONENT_SCALES if codes.encoding == "fp4" else FLOAT_SCALES + EXPONENT_SCALES
        return replace(codes, groups=parts.groups(name, dtypes, codes, size))
    groups = parts.groups(name, (torch.float8_e4m3fn, *FLOAT_SCALES), codes, size)
    divisor = parts.matrix_scale("weight_global_scale", codes.d_out)
    return replace(codes, groups=groups, scale=finite("weight_global_scale", unless_meta(torch.reciprocal, divisor)))


def _shifted(projection: Projection, parts: Parts, symmetric: bool) -> Projection:
    """Zero points are signed, or else packed along the outputs as the codes are along the inputs."""
    name, d_out = "weight_zero_point", projection.d_out
    if symmetric:  # early versions saved zeros
        zeros = parts.left.pop(name)
        if not zeros.is_meta and zeros.float().any():
            raise InputError(f"its {name} is not zero, but the config says that it is symmetric")
        return projection
    if projection.encoding not in ("int4", "int8") or (projection.groups and projection.groups.width > 1):
        raise InputError("it has zero points, which gatedffn computes only for integers that are not in blocks")
    if projection.groups is None:
        assert projection.scale is not None
        projection = replace(projection, scale=None, groups=Groups(projection.d_in, projection.scale[None]))
    assert projection.groups
    count, bits = len(projection.groups.scales), 4 if projection.is_4_bit else 8
    if name in parts.left and parts.left[name].dtype == torch.int32:
        unsigned = unpack(parts.take(name, [torch.int32], (-(-d_out * bits // 32), count)).mT, bits)[:, :d_out]
    else:
        signed = parts.take(name, [torch.int8], (d_out, count), (1,), ()).expand(d_out, count)
        unsigned = unless_meta(lambda each: each + (1 << bits - 1), signed.mT.int()).to(torch.uint8)
    return with_zeros(projection, unsigned, symmetric=False)
