"""Modules with seeded weights: the demo ones, and `random:` sources."""

import re
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.lazy import LazyWeights
from gatedffn.loader.locations import RANDOM
from gatedffn_kernels import ACTIVATIONS, InputError, Weights
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.arrays import dtype_name

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}
SPEC = re.compile(rf"{RANDOM}([^:]+):([1-9][0-9]{{0,7}})[x×]([1-9][0-9]{{0,7}})(?::({'|'.join(DTYPES)}))?")
DEMO_D_MODEL, DEMO_D_FF = 4, 16
PRELU_ALPHA = 0.25


def demo_modules() -> list[LazyWeights]:
    """One small module for each variant."""
    variants = [each.gated_name for each in ACTIVATIONS if each.gated_name] + [each.name for each in ACTIVATIONS]
    return [_seeded(f"demo.{each}", each, DEMO_D_MODEL, DEMO_D_FF, torch.float32) for each in sorted(variants)]


def random_module(source: str) -> LazyWeights:
    """`random:swiglu:576x1536:bfloat16` gives the module `random.swiglu.576x1536.bfloat16`."""
    match = SPEC.fullmatch(source.lower())
    if match is None:
        raise SetupError(
            f"{quote(source)} must be random:VARIANT:D_MODELxD_FF[:DTYPE], such as random:swiglu:4096x14336:bfloat16; "
            f"DTYPE is one of {', '.join(DTYPES)}"
        )
    spelling, d_model, d_ff, dtype = match.groups()
    try:
        activation, gated = find_variant(spelling)
    except InputError as error:
        raise SetupError(f"{quote(source)}: {error}") from None
    variant = (gated and activation.gated_name) or activation.name
    name = ".".join(filter(None, ("random", variant, f"{d_model}x{d_ff}", dtype)))
    return _seeded(name, variant, int(d_model), int(d_ff), DTYPES[dtype or "float32"])


def _seeded(name: str, variant: str, d_model: int, d_ff: int, dtype: torch.dtype) -> LazyWeights:
    shapes = {"w_up": (d_model, d_ff), "w_down": (d_ff, d_model)}
    if find_variant(variant)[1]:
        shapes["w_gate"] = (d_model, d_ff)

    def weights(make: Callable[[str, int, int], Tensor]) -> Weights:
        tensors = {key: make(f"{variant} {key}", *shape) for key, shape in shapes.items()}
        return Weights.named(tensors, variant, alpha=PRELU_ALPHA if variant == "prelu" else None)

    unloaded = weights(lambda _, *shape: torch.empty(shape, dtype=dtype, device="meta"))
    return LazyWeights(name, unloaded, partial(weights, partial(_uniform, dtype)))


def _uniform(dtype: torch.dtype, seed: str, d_in: int, d_out: int) -> Tensor:
    """Weights of variance 1/d_in. NumPy promises that PCG64's raw stream never changes, unlike its distributions."""
    words = np.random.PCG64(zlib.crc32(seed.encode())).random_raw(-(-d_in * d_out // 4))
    steps = torch.from_numpy(words.view(np.int16)[: d_in * d_out]).view(d_in, d_out)
    return steps.to(dtype).mul_((3 / d_in) ** 0.5 / 2**15)
