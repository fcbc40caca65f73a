"""The tile loop and the epilogue that the dense and the mixture kernels share.

    out[m, n] = finish(Σ_k x[m, k]·weight[n, k]·scale[n] + bias[n])

M counts rows of x, N columns of the product, and K the depth. N and K are multiples of 64. For the up projection
`finish` is f(gate) ⊙ up, applied to the accumulator, so neither gate nor up reaches memory. For that, their columns are
interleaved: INTERLEAVE of the gate's, then the same INTERLEAVE of up's, and so on.

It is a tiled GEMM with one twist: the accumulator is transposed, [BLOCK_N, BLOCK_M] = weight·xᵀ. The left operand of
Hopper's and Blackwell's matrix instructions needs 64 rows and may come from registers, while the right one may be
narrow. So 16 rows of x are enough to use them, and quantised weights are decoded with no second trip through shared
memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gatedffn_kernels import formulas
from gatedffn_kernels.gpu.decoding import INTERLEAVE, decode
from gatedffn_kernels.gpu.formulas import jitted

GROUP_M = tl.constexpr(8)  # tiles along M that pass over the weights together, so that both operands stay in L2
EPILOGUE_M = tl.constexpr(64)

_gated_hidden, _plain_hidden = jitted(formulas.gated_hidden), jitted(formulas.plain_hidden)


@triton.jit
def await_previous(ARCH: tl.constexpr) -> None:
    """From sm_90 on, a kernel starts while the one before it runs, and must touch no memory until this returns."""
    if ARCH >= 90:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def place(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's place along M and N, in grouped order."""
    first = tile // (tiles_n * GROUP_M) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = tile % (tiles_n * GROUP_M)
    return first + within % height, within // height


@triton.jit
def multiply(
    x: tl.tensor,  # [M, K]; a descriptor if TILE.tma is 2
    rows: tl.tensor,  # [BLOCK_M] of x; or for a descriptor, the first
    inside: tl.tensor,  # [BLOCK_M]: false for a row that is not to be read
    weight: tl.tensor,  # [columns, K / per_word]; a descriptor if TILE.tma
    first_column: tl.tensor,  # of this product's N columns in `weight`
    scales: tl.tensor,
    zeros: tl.tensor,
    n: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,  # of BLOCK_K
    N: tl.tensor,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The sums [BLOCK_N, BLOCK_M] for the columns from n on."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    PER_WORD: tl.constexpr = FORMAT.per_word
    IN_PIECES: tl.constexpr = TILE.product == "pieces" or TILE.product == "wide"
    columns = n + tl.arange(0, BLOCK_N)
    lines = first_column + (n if TILE.tma else columns)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    # Triton fetches the smallest tiles of scales ahead only if the loop names its stages.
    for step in tl.range(steps, num_stages=None if scales is None else TILE.stages):
        k = (first_step + step) * BLOCK_K
        x_tile = _load(x, rows, inside, k, K, BLOCK_K, TILE.tma == 2)
        w_tile = _load(weight, lines, columns < N, k // PER_WORD, K // PER_WORD, BLOCK_K // PER_WORD, TILE.tma)
        if FORMAT.encoding != "float":
            dtype: tl.constexpr = tl.float32 if TILE.product == "wide" else tl.bfloat16 if IN_PIECES else x_tile.dtype
            w_tile = decode(w_tile, scales, zeros, n, k, N, K, FORMAT, dtype)
        if IN_PIECES:
            acc += _dot_in_pieces(w_tile, x_tile)
        else:
            acc = tl.dot(w_tile, x_tile.T, acc)
            if TILE.arch == 90 and FORMAT.encoding != "float":
                acc = _settled(acc)
    return acc


@triton.jit
def _load(
    matrix: tl.tensor,
    lines: tl.tensor,
    inside: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """matrix[lines, k : k + BLOCK_K], with zeros beyond its edges. TMA takes consecutive lines, by their first."""
    if TMA:
        tile = matrix.load([lines, k])
    else:
        across = tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(matrix + lines[:, None].to(tl.int64) * K + across + k, inside[:, None] & (across < K - k), 0.0)
    return tile


@triton.jit
def _settled(acc: tl.tensor) -> tl.tensor:
    """Uses the sums, to no effect but that the product must end before the next step begins.

    Otherwise Triton lets it run on, and ptxas may give the registers that it is still reading to that step's weights.
    """
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)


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
def cut(acc: tl.tensor) -> tuple[tl.tensor, ...]:
    """[columns, rows] → its runs of at most EPILOGUE_M rows, in order. On more at once, an activation would spill."""
    if acc.shape[1] > EPILOGUE_M:
        first, second = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        parts = cut(first) + cut(second)
    else:
        parts = (acc,)
    return parts  # type: ignore[no-any-return]


@triton.jit
def finish(
    out: tl.tensor,  # [M, N], or [M, N / 2] if there is a gate
    rows: tl.tensor,  # of `out`
    inside: tl.tensor,  # false for a row that is not to be written
    acc: tl.tensor,  # [columns from n on, rows]
    scale: tl.tensor,  # [N] or None
    bias: tl.tensor,  # [N] or None
    has_bias: tl.tensor,  # false if another part of the sum has it
    routing: tl.tensor,  # [M] or None: it multiplies the input of an up projection, or the output of a down projection
    p: tl.tensor,  # the activation's parameter for each column of `out`
    n: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    """The epilogue: scale, bias, f(gate) ⊙ up or the routing weight, and the store."""
    columns, width = n + tl.arange(0, acc.shape[0]), N
    if scale is not None:
        acc *= tl.load(scale + columns, columns < N)[:, None]
    if routing is not None and ACTIVATION is not None:
        acc *= tl.load(routing + rows, inside)[None, :]
    if bias is not None:
        acc += tl.load(bias + columns, (columns < N) & has_bias, 0.0)[:, None]
    if routing is not None and ACTIVATION is None:
        acc *= tl.load(routing + rows, inside)[None, :]

    if ACTIVATION is not None:
        gate = acc
        if CLAMPS is not None:
            gate, acc = _deinterleave(acc)
            columns, width = n // 2 + tl.arange(0, acc.shape[0]), N // 2
        acc = hidden(gate, acc, tl.load(p + columns, columns < width)[:, None], ACTIVATION, CLAMPS)
    starts = out + rows.to(tl.int64) * width
    tl.store(
        starts[None, :] + columns[:, None], acc.to(out.dtype.element_ty), inside[None, :] & (columns < width)[:, None]
    )


@triton.jit
def hidden(gate: tl.tensor, up: tl.tensor, p: tl.tensor, ACTIVATION: tl.constexpr, CLAMPS: tl.constexpr) -> tl.tensor:
    """CLAMPS is `Clamps.bounds`, or None if there is no gate. As constants, the infinite bounds cost nothing."""
    if CLAMPS is None:
        value = _plain_hidden(ACTIVATION, up, p)
    else:
        value = _gated_hidden(ACTIVATION, gate, up, p, CLAMPS[0], CLAMPS[1], CLAMPS[2], CLAMPS[3])
    return value


@triton.jit
def _deinterleave(acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[2·columns, rows] → gate and up, each [columns, rows]. No value leaves its thread."""
    COLUMNS: tl.constexpr = acc.shape[0] // 2
    ROWS: tl.constexpr = acc.shape[1]
    gate, up = acc.reshape(COLUMNS // INTERLEAVE, 2, INTERLEAVE, ROWS).permute(0, 2, 3, 1).split()
    return gate.reshape(COLUMNS, ROWS), up.reshape(COLUMNS, ROWS)
