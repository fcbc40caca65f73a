"""Modules with seeded weights: the demo ones, and `random:` sources."""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.lazy import LazyMixture, LazyWeights, Listing
from gatedffn.loader.locations import RANDOM
from gatedffn_kernels import ACTIVATIONS, InputError, Weights
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.formats import Projection
from gatedffn_kernels.quantization import quantize
from gatedffn_kernels.spec import FORMATS, QUANTIZED_FORMATS

SOURCE = re.compile(
    rf"{RANDOM}([^:]+):([1-9][0-9]{{0,7}})[x×]([1-9][0-9]{{0,7}})(?:[x×]([1-9][0-9]{{0,3}}))?(?::({'|'.join(FORMATS)}))?"
)
DEMO_D_MODEL, DEMO_D_FF = 4, 16
PRELU_ALPHA = 0.25
CODE_RMS = {"int8": 73.9, "fp8": 13.5, "int4": 4.64, "fp4": 2.93}  # of what `_random_codes` decodes to


def demo_modules() -> list[LazyWeights]:
    """One small module for each variant."""
    variants = [each.gated_name for each in ACTIVATIONS if each.gated_name] + [each.name for each in ACTIVATIONS]
    return [Seeded(f"demo.{each}", each, DEMO_D_MODEL, DEMO_D_FF, "float32").dense() for each in sorted(variants)]


def list_random(source: str) -> Listing:
    """`random:swiglu:576x1536:bfloat16` gives the module `random.swiglu.576x1536.bfloat16`."""
    match = SOURCE.fullmatch(source.lower())
    if match is None:
        raise SetupError(
            f"{quote(source)} must be random:VARIANT:D_MODELxD_FF[xEXPERTS][:FORMAT], such as "
            f"random:swiglu:4096x14336:bfloat16; FORMAT is one of {', '.join(FORMATS)}"
        )
    spelling, d_model, d_ff, experts, format = match.groups()
    try:
        activation, gated = find_variant(spelling)
    except InputError as error:
        raise SetupError(f"{quote(source)}: {error}") from None
    variant = (gated and activation.gated_name) or activation.name
    sizes = "x".join(filter(None, (d_model, d_ff, experts)))
    name = ".".join(filter(None, ("random", variant, sizes, format, experts and "experts")))
    module = Seeded(name, variant, int(d_model), int(d_ff), format or "float32")
    return {name: LazyMixture(int(experts), partial(module.mixture, int(experts))) if experts else module.dense}


@dataclass(frozen=True)
class Seeded:
    """Weights of variance near 1/d_in. Each expert has its own seed, so it is the same whichever others are held."""

    name: str
    variant: str
    d_model: int
    d_ff: int
    format: str

    def dense(self) -> LazyWeights:
        shapes = self._weights(lambda _, blank: blank)
        return LazyWeights(self.name, shapes, partial(self._weights, _filled))

    def mixture(self, experts: int, ids: Sequence[int]) -> LazyWeights:
        def stacked(seed: str, blank: Projection) -> Projection:
            return Projection.stack((_filled(f"{seed} {each}", blank) for each in ids), len(ids))

        shapes = self._weights(lambda _, blank: blank.map(lambda tensor: tensor.new_empty(len(ids), *tensor.shape)))
        return LazyWeights(
            self.name, shapes.as_part(experts, ids), lambda: self._weights(stacked).as_part(experts, ids)
        )

    def _weights(self, make: Callable[[str, Projection], Projection]) -> Weights:
        """`make` is given a seed, and a projection on the meta device to go by."""
        shapes = {"up": (self.d_model, self.d_ff), "down": (self.d_ff, self.d_model)}
        if find_variant(self.variant)[1]:
            shapes["gate"] = shapes["up"]
        projections = {role: make(f"{self.variant} w_{role}", self._blank(shape)) for role, shape in shapes.items()}
        return Weights.of(projections, self.variant, alpha=PRELU_ALPHA if self.variant == "prelu" else None)

    def _blank(self, shape: tuple[int, int]) -> Projection:
        if self.format in QUANTIZED_FORMATS:
            return quantize(Projection(torch.empty(shape, device="meta")), self.format)
        return Projection(torch.empty(shape, dtype=getattr(torch, self.format), device="meta"))


def _filled(seed: str, blank: Projection) -> Projection:
    """Quantised codes are drawn directly, which is many times faster than rounding float weights to them."""
    stream = np.random.PCG64(zlib.crc32(seed.encode()))
    if blank.encoding == "float":
        steps = _bits(stream, blank.shape, torch.int16)
        return Projection(steps.to(blank.weight.dtype).mul_((3 / blank.d_in) ** 0.5 / 2**15))

    filled = replace(blank, weight=_random_codes(stream, blank))
    step = blank.d_in**-0.5 / CODE_RMS[blank.encoding]
    if blank.scale is not None:
        filled, step = replace(filled, scale=_near(stream, blank.scale, step)), 1.0
    if blank.groups:
        scales = _near(stream, blank.groups.scales, step)
        if blank.encoding == "int4":  # whose codes have a mean of −½
            scales *= _bits(stream, scales.shape, torch.int8).bitwise_or_(1).sign_()
        filled = replace(filled, groups=replace(blank.groups, scales=scales))
    return filled


def _random_codes(stream: np.random.PCG64, blank: Projection) -> Tensor:
    """Laid out [out, in], as checkpoints are."""
    codes = _bits(stream, blank.weight.mT.shape, torch.uint8)
    if blank.encoding == "fp8":
        codes.bitwise_and_(0b1001_1111).bitwise_or_(0b0100_0000)  # ±2 to ±30, and so never NaN
    return codes.view(blank.weight.dtype).mT


def _near(stream: np.random.PCG64, like: Tensor, value: float) -> Tensor:
    """Within a quarter of `value`."""
    return _bits(stream, like.shape, torch.int8).float().mul_(value / 512).add_(value).to(like.dtype)


def _bits(stream: np.random.PCG64, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy promises that PCG64's raw stream never changes, unlike its distributions."""
    count = math.prod(shape)
    words = stream.random_raw(-(-count * dtype.itemsize // 8))
    return torch.from_numpy(words).view(dtype)[:count].view(tuple(shape))
