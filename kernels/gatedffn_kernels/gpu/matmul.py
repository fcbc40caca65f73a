"""The projection kernel, which serves both halves of the block at every batch size, and its two small companions.

    out[m, n] = finish(Σ_k x[m, k]·weight[n, k]·scale[n] + bias[n])

M counts rows of x, N columns of the product, and K the depth. N and K are multiples of 64. For the first half `finish`
is f(gate) ⊙ up, applied to the accumulator, so neither gate nor up reaches memory. For that, their columns are woven:
WEAVE of the gate's, then the same WEAVE of up's, and so on.

It is a tiled GEMM with one twist: the accumulator is transposed, [BLOCK_N, BLOCK_M] = weight·xᵀ. The left operand of
Hopper's and Blackwell's matrix instructions needs 64 rows and may come from registers, while the right one may be
narrow. So 16 rows of x are enough to use them, and int8 weights are widened with no second trip through shared memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gatedffn_kernels import formulas
from gatedffn_kernels.gpu import packing
from gatedffn_kernels.gpu.formulas import jitted

WEAVE = tl.constexpr(packing.WEAVE)
GROUP_M = tl.constexpr(8)  # tiles along M that pass over the weights together, so that both operands stay in L2
EPILOGUE_M = tl.constexpr(64)

_unless_overflowed = jitted(formulas.unless_overflowed)


@triton.jit(do_not_specialize=["M"])
def project(
    out: tl.tensor,  # [splits, M, N], or [M, N / 2] if GATED
    x: tl.tensor,  # [M, K]; a descriptor if TMA
    weight: tl.tensor,  # [N, K], or [N, K / 4] words of int8; a descriptor if TMA
    scale: tl.tensor,  # [N] or None
    bias: tl.tensor,  # [N] or None
    p: tl.tensor,  # the activation's parameter for each column of out, or None
    M: tl.int32,
    N: tl.int32,
    K: tl.int32,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PIECES: tl.constexpr,  # the operands do not fit one 16-bit dtype
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,  # there are fewer programs than tiles
    ARCH: tl.constexpr,  # as in 90; 0 in the interpreter
) -> None:
    """Axis 0 of the grid shares out the tiles. Axis 1 splits K, and each split writes its own partial sum."""
    _await_previous(ARCH)
    split = tl.program_id(1)
    steps = tl.cdiv(tl.cdiv(K, BLOCK_K), tl.num_programs(1))
    tl.assume(steps > 0)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)

    # Flattened, a persistent program loads for its next tile while it finishes this one.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=PERSISTENT):
        m, n = _corner(tile, tiles_m, tiles_n, BLOCK_M, BLOCK_N)
        if TMA:  # it is slow to fill rows past the edge, so the last tile steps back and writes some rows a second time
            m = tl.maximum(0, tl.minimum(m, M - BLOCK_M))
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(steps):
            k = (split * steps + step) * BLOCK_K
            x_tile = _load(x, m, k, M, K, BLOCK_M, BLOCK_K, TMA)
            if scale is None:
                weight_tile = _load(weight, n, k, N, K, BLOCK_N, BLOCK_K, TMA)
            else:
                words = _load(weight, n, k // 4, N, K // 4, BLOCK_N, BLOCK_K // 4, TMA)
                weight_tile = _widen(words, tl.bfloat16 if PIECES else x_tile.dtype)
            if PIECES:
                acc += _dot_in_pieces(weight_tile, x_tile)
            else:
                acc = tl.dot(weight_tile, x_tile.T, acc)
                if ARCH == 90 and scale is not None:
                    acc = _settled(acc)

        # The epilogue takes a tall tile in parts, or the longer activations would spill.
        parts = _cut(acc)
        for i in tl.static_range(len(parts)):
            _finish(out, parts[i], scale, bias, p, m + i * EPILOGUE_M, n, M, N, ACTIVATION, GATED)


@triton.jit
def _await_previous(ARCH: tl.constexpr) -> None:
    """From sm_90 on, a kernel starts while the one before it runs, and must touch no memory until this returns."""
    if ARCH >= 90:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _widen(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """int8 weights, four to a word as `packing` lays them out, in a 16-bit float. A cast would load them in twos."""
    HEIGHT: tl.constexpr = words.shape[0]
    DEPTH: tl.constexpr = 4 * words.shape[1]
    both = tl.join(_even_bytes(words, dtype), _even_bytes(words >> 8, dtype))
    return both.reshape(HEIGHT, DEPTH // (2 * WEAVE), WEAVE, 2).permute(0, 1, 3, 2).reshape(HEIGHT, DEPTH)


@triton.jit
def _even_bytes(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An int8 is its low seven bits less its top one. Bits set into a float whose last place is 1 are added to it."""
    BASE: tl.constexpr = 0x4300_4300 if dtype == tl.bfloat16 else 0x6400_6400  # 128 or 1024, in each half
    return _halves(words & 0x007F_007F | BASE, dtype) - _halves(words & 0x0080_0080 | BASE, dtype)


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _settled(acc: tl.tensor) -> tl.tensor:
    """Uses the sums, to no effect but that the product must end before the next step begins.

    Otherwise Triton lets it run on, and ptxas may give the registers that it is still reading to that step's weights.
    """
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)


@triton.jit
def _corner(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first m and n, in grouped order."""
    first = tile // (tiles_n * GROUP_M) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = tile % (tiles_n * GROUP_M)
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def _load(
    matrix: tl.tensor,  # [height, K]
    top: tl.tensor,
    k: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """matrix[top : top + HEIGHT, k : k + BLOCK_K], with zeros beyond its edges."""
    if TMA:
        tile = matrix.load([top, k])
    else:
        down, across = top + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(matrix + down.to(tl.int64) * K + across + k, (down < height) & (across < K - k), 0.0)
    return tile


@triton.jit
def _dot_in_pieces(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """weight·xᵀ to float32's accuracy and over its range, from bfloat16 products, the smallest first.

    Tensor cores truncate as they accumulate, which over thousands of steps would cost digits. So this sum starts from
    zero, and the caller adds it with a rounding add.
    """
    weights, xs = _pieces(weight), _pieces(x)
    acc = tl.zeros((weight.shape[0], x.shape[0]), tl.float32)
    for order in tl.static_range(2, -1, -1):  # weights[i]·xs[j] has order i + j; past 2 it is below float32's rounding
        for i in tl.static_range(len(weights)):
            if i <= order and order - i < len(xs):
                acc = tl.dot(weights[i], xs[order - i].T, acc)
    return acc


@triton.jit
def _pieces(value: tl.tensor) -> tuple[tl.tensor, ...]:
    """The bfloat16 tensors whose sum is exactly `value`, the largest first. Each holds 8 bits of its significand."""
    high = value.to(tl.bfloat16)
    if value.dtype == tl.float32:
        rest = value - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        pieces = high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)
    elif value.dtype == tl.float16:
        pieces = high, (value.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)  # type: ignore[assignment]
    else:
        pieces = (high,)  # type: ignore[assignment]
    return pieces


@triton.jit
def _cut(acc: tl.tensor) -> tuple[tl.tensor, ...]:
    """[columns, rows] → its runs of at most EPILOGUE_M rows, in order."""
    if acc.shape[1] > EPILOGUE_M:
        first, second = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        parts = _cut(first) + _cut(second)
    else:
        parts = (acc,)
    return parts  # type: ignore[no-any-return]


@triton.jit
def _finish(
    out: tl.tensor,
    acc: tl.tensor,  # the product from column n and row m on, transposed
    scale: tl.tensor,
    bias: tl.tensor,
    p: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """The epilogue: scale, bias, f(gate) ⊙ up, and the store."""
    split = tl.program_id(1)
    rows, columns, width = m + tl.arange(0, acc.shape[1]), n + tl.arange(0, acc.shape[0]), N
    if scale is not None:
        acc *= tl.load(scale + columns, columns < N)[:, None]
    if bias is not None:
        acc += tl.load(bias + columns, (columns < N) & (split == 0), 0.0)[:, None]
    if GATED:
        acc, up = _unweave(acc)
        columns, width = n // 2 + tl.arange(0, acc.shape[0]), N // 2
    if ACTIVATION is not None:
        acc = _unless_overflowed(acc, ACTIVATION(acc, tl.load(p + columns, columns < width)[:, None]))
    if GATED:
        acc *= up

    starts = out + (split.to(tl.int64) * M + rows) * width
    inside = (rows < M)[None, :] & (columns < width)[:, None]
    tl.store(starts[None, :] + columns[:, None], acc.to(out.dtype.element_ty), inside)


@triton.jit
def _unweave(acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[2·columns, rows] → gate and up, each [columns, rows]. No value leaves its thread."""
    COLUMNS: tl.constexpr = acc.shape[0] // 2
    ROWS: tl.constexpr = acc.shape[1]
    gate, up = acc.reshape(COLUMNS // WEAVE, 2, WEAVE, ROWS).permute(0, 2, 3, 1).split()
    return gate.reshape(COLUMNS, ROWS), up.reshape(COLUMNS, ROWS)


@triton.jit(do_not_specialize=["splits"])
def add_splits(
    out: tl.tensor, partial: tl.tensor, size: tl.int64, splits: tl.int32, BLOCK: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """out [size] = Σ partial [splits, size], in a fixed order. Atomic adds would give other bits on every run."""
    _await_previous(ARCH)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partial + split * size + at, at < size)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@triton.jit
def activate_product(
    out: tl.tensor,  # [M, width]
    product: tl.tensor,  # [M, width], or woven [M, 2·width] if GATED
    p: tl.tensor,  # [width]
    width: tl.int32,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """f(gate) ⊙ up of a product that cuBLAS has made. Axis 0 of the grid is the row, and axis 1 a block of columns."""
    row = tl.program_id(0).to(tl.int64)
    runs = (tl.program_id(1) * BLOCK + WEAVE * tl.arange(0, BLOCK // WEAVE))[:, None]  # the first column of each
    columns, inside = runs + tl.arange(0, WEAVE)[None, :], runs < width
    at = row * width + columns
    source = product + (at + row * width + runs if GATED else at)
    value = tl.load(source, inside).to(tl.float32)
    value = _unless_overflowed(value, ACTIVATION(value, tl.load(p + columns, inside)))
    if GATED:
        value *= tl.load(source + WEAVE, inside).to(tl.float32)
    tl.store(out + at, value.to(out.dtype.element_ty), inside)
