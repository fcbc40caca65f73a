"""A tile of quantised weights, from the words that `packing` made to floats in registers.

A cast from an integer or a float8 is slow, and sm_80 has no float8 at all. So the bits of two codes at a time are moved
into the halves of a word, which are then read as 16-bit floats: tiny or subnormal ones, but exactly in proportion to
the codes' values. Every step from there to `packing.UNITS` is exact. Only the product with a group's scale rounds.
"""

import triton
import triton.language as tl

from gatedffn_kernels import formats
from gatedffn_kernels.gpu import launch, packing

COMPILED = tl.constexpr(not launch.INTERPRETED)
INTERLEAVE = tl.constexpr(packing.INTERLEAVE)
INTEGER_UNIT = tl.constexpr(packing.UNITS["int8"])
E4M3_GAIN = tl.constexpr(packing.E4M3_GAIN)
INT4_ZERO = tl.constexpr(formats.INT4_ZERO)
BOTH_HALVES = tl.constexpr(0x0001_0001)
BIAS_GAP = tl.constexpr(2.0 ** (127 - 15))  # the same exponent bits stand for this much less in bfloat16 than float16


@triton.jit
def decode(
    words: tl.tensor,  # [BLOCK_N, BLOCK_K / per_word], from column n and depth k on
    scales: tl.tensor,  # [groups, N / width] or None
    zeros: tl.tensor,  # [groups, N] or None
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] weights in `dtype`, but for their columns' scales."""
    BLOCK_N: tl.constexpr = words.shape[0]
    BLOCK_K: tl.constexpr = words.shape[1] * FORMAT.per_word
    RUN: tl.constexpr = _shared_depth(FORMAT.group, BLOCK_K)
    HALF: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    values = _unpack(words, FORMAT, HALF).reshape(BLOCK_N, BLOCK_K // RUN, RUN)

    if FORMAT.encoding == "int8" or FORMAT.encoding == "int4":
        OFFSET: tl.constexpr = 128 if FORMAT.encoding == "int8" else 0  # that makes a code unsigned
        if zeros is None:
            values -= tl.full((), (OFFSET or INT4_ZERO) * INTEGER_UNIT, HALF)
        else:
            zero = _load_groups(zeros, n, k, N, K, FORMAT, BLOCK_N, BLOCK_K).to(tl.float32)
            values -= ((zero + OFFSET) * INTEGER_UNIT).to(HALF)
        GAIN: tl.constexpr = 1.0
    else:
        GAIN: tl.constexpr = 1.0 if dtype == tl.float16 else BIAS_GAP  # type: ignore[no-redef]

    if scales is not None:
        scale = _scale(_load_groups(scales, n, k, N, K, FORMAT, BLOCK_N, BLOCK_K), FORMAT).to(dtype)
        values = _scaled(values.to(dtype), _times(scale, GAIN))
    else:
        values = _times(values, GAIN)
    return values.reshape(BLOCK_N, BLOCK_K)


@triton.constexpr_function
def _shared_depth(group: int, depth: int) -> int:
    """The longest runs of a tile's depth that each lie in one group."""
    return min(group & -group, depth) if group else depth


@triton.jit
def _load_groups(
    per_group: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, runs, 1]: the value for each column, and each run of the tile's depth."""
    RUN: tl.constexpr = _shared_depth(FORMAT.group, BLOCK_K)
    columns, depths = n + tl.arange(0, BLOCK_N)[:, None], k + RUN * tl.arange(0, BLOCK_K // RUN)[None, :]
    at = depths // FORMAT.group * (N // FORMAT.width) + columns // FORMAT.width
    return tl.load(per_group + at, (columns < N) & (depths < K), 0)[:, :, None]


@triton.jit
def _scale(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.scales == "e8m0":
        scale = (stored.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
    elif FORMAT.scales == "e4m3":
        bits = _minifloats(stored.to(tl.uint32), 0, 8, 3, tl.bfloat16).to(tl.int16)
        scale = _times(bits.to(tl.bfloat16, bitcast=True), 2.0 ** (127 - 7) * E4M3_GAIN)
    else:
        scale = stored
    return scale


@triton.jit
def _unpack(words: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The words' codes as floats, in the order of their depths. No value leaves its thread."""
    words = words.to(tl.uint32, bitcast=True)
    pairs = tl.join(_pair(words, 0, FORMAT, dtype), _pair(words, 8, FORMAT, dtype))
    if FORMAT.per_word == 8:
        pairs = tl.join(pairs, tl.join(_pair(words, 4, FORMAT, dtype), _pair(words, 12, FORMAT, dtype)))
    RUNS: tl.constexpr = words.shape[1] * 2 // INTERLEAVE
    return pairs.reshape(words.shape[0], RUNS, INTERLEAVE, FORMAT.per_word // 2).permute(0, 1, 3, 2)


@triton.jit
def _pair(words: tl.tensor, AT: tl.constexpr, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The codes from bit AT of each word's two halves, along a new last axis."""
    BITS: tl.constexpr = 32 // FORMAT.per_word
    if FORMAT.encoding == "fp8" or FORMAT.encoding == "fp4":
        pair = _halves(_minifloats(words, AT, BITS, 3 if BITS == 8 else 1, dtype), dtype)
    else:  # a float's low byte counts in steps of its smallest subnormal, so the second nibble needs no shift
        STEP: tl.constexpr = 2.0 ** (AT % 8 - (133 if dtype == tl.bfloat16 else 24))
        subnormals = (words >> (AT // 8 * 8)) & ((2**BITS - 1 << AT % 8) * BOTH_HALVES)
        pair = _times(_halves(subnormals, dtype), INTEGER_UNIT / STEP)
    return pair


@triton.jit
def _minifloats(
    words: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """In each half, the small float at bit AT with its sign, exponent and mantissa moved to where `dtype` has them."""
    LOWEST: tl.constexpr = (7 if dtype == tl.bfloat16 else 10) - MANTISSA
    magnitudes = words << (LOWEST - AT) if LOWEST >= AT else words >> (AT - LOWEST)
    signs = words << (16 - BITS - AT)
    return signs & (0x8000 * BOTH_HALVES) | magnitudes & ((2 ** (BITS - 1) - 1 << LOWEST) * BOTH_HALVES)


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if COMPILED:  # opaque words keep LLVM from working on each half alone, and then having to pair them again
        words = tl.inline_asm_elementwise("", "=r,0", [words], tl.uint32, is_pure=True, pack=1)
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """values·scales. Left to itself, LLVM swaps the halves of each word before it multiplies them, and again after."""
    if COMPILED and values.dtype != tl.float32:
        PAIR: tl.constexpr = "bf16x2" if values.dtype == tl.bfloat16 else "f16x2"
        CODE: tl.constexpr = "{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn." + PAIR + " $0, $1, $2, zero;}"
        values = tl.inline_asm_elementwise(CODE, "=r,r,r", [values, scales], values.dtype, is_pure=True, pack=2)
    else:
        values *= scales
    return values


@triton.jit
def _times(values: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    if POWER_OF_TWO != 1:
        values *= tl.full((), POWER_OF_TWO, values.dtype)
    return values
