"""The projection kernel, which serves both halves of the block at every batch size.

    out[row, column] = finish(Σ_k x[row, k]·weight[column, k]·scale[column] + bias[column])

For the first half `finish` is f(gate) ⊙ up, applied to the accumulator, so neither gate nor up reaches memory.

A program computes its tile transposed, as weight·xᵀ. The left operand of Hopper's and Blackwell's matrix instructions
needs 64 rows and may come from registers, while the right one may be narrow. So 16 rows of x are enough to use them,
and int8 weights are widened without a second trip through shared memory.
"""

import triton
import triton.language as tl

from gatedffn_kernels.gpu import packing

WEAVE = tl.constexpr(packing.WEAVE)
GROUP = tl.constexpr(8)  # row tiles that pass over the weights together, so that both operands stay in L2


@triton.jit(do_not_specialize=["rows"])
def project(
    out: tl.tensor,  # [splits, rows, columns], or [rows, columns / 2] if GATED
    x: tl.tensor,  # [rows, depth]; a descriptor if TMA
    weight: tl.tensor,  # [columns, depth]; a descriptor if TMA
    scale: tl.tensor,  # [columns] or None
    bias: tl.tensor,  # [columns] or None
    p: tl.tensor,  # the activation's parameter for each column of out, or None
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """Axis 0 of the grid shares out the tiles. Axis 1 splits the depth, and each split writes its own partial sum."""
    split = tl.program_id(1)
    steps = tl.cdiv(tl.cdiv(depth, DEPTH), tl.num_programs(1))
    tl.assume(steps > 0)
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)

    # Flattened, a persistent program loads for its next tile while it finishes this one.
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, column = _corner(tile, row_tiles, column_tiles, ROWS, COLUMNS)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(steps):
            k = (split * steps + step) * DEPTH
            weight_tile = _load(weight, column, k, columns, depth, COLUMNS, DEPTH, TMA)
            x_tile = _load(x, row, k, rows, depth, ROWS, DEPTH, TMA)
            if PIECES:
                total += _product_in_pieces(weight_tile, x_tile)
            else:
                total = tl.dot(weight_tile.to(x_tile.dtype), x_tile.T, total)

        at = column + tl.arange(0, COLUMNS)
        if scale is not None:
            total *= tl.load(scale + at, at < columns)[:, None]
        if bias is not None:
            total += tl.load(bias + at, (at < columns) & (split == 0), 0.0)[:, None]

        width = columns
        if GATED:
            width = columns // 2
            at = column // 2 + tl.arange(0, COLUMNS // 2)
            total, up = _unweave(total, ROWS, COLUMNS)
        if ACTIVATION is not None:
            total = ACTIVATION(total, tl.load(p + at, at < width)[:, None])
        if GATED:
            total *= up

        row_at = row + tl.arange(0, ROWS)
        starts = out + (split.to(tl.int64) * rows + row_at) * width
        inside = (row_at < rows)[None, :] & (at < width)[:, None]
        tl.store(starts[None, :] + at[:, None], total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def add_splits(out: tl.tensor, partial: tl.tensor, size: tl.int64, splits: tl.int32, BLOCK: tl.constexpr) -> None:
    """out [size] = Σ partial [splits, size], in a fixed order. Atomic adds would give other bits on every run."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partial + split * size + at, at < size)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@triton.jit
def _corner(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = tile // (column_tiles * GROUP) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (column_tiles * GROUP)
    return (first + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def _load(
    matrix: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """matrix[top : top + HEIGHT, k : k + DEPTH], with zeros beyond its edges."""
    if TMA:
        tile = matrix.load([top, k])
    else:
        down, across = top + tl.arange(0, HEIGHT)[:, None], tl.arange(0, DEPTH)[None, :]
        tile = tl.load(matrix + down.to(tl.int64) * depth + across + k, (down < height) & (across < depth - k), 0.0)
    return tile


@triton.jit
def _unweave(total: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    gate, up = total.reshape(COLUMNS // (2 * WEAVE), 2, WEAVE, ROWS).permute(0, 2, 3, 1).split()
    return gate.reshape(COLUMNS // 2, ROWS), up.reshape(COLUMNS // 2, ROWS)


@triton.jit
def _product_in_pieces(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """weight·xᵀ to float32's accuracy and over its range, from bfloat16 products, the smallest first.

    Tensor cores truncate as they accumulate, which over thousands of steps would cost digits. So this sum starts from
    zero, and the caller adds it with a rounding add.
    """
    weights, xs = _pieces(weight), _pieces(x)
    total = tl.zeros((weight.shape[0], x.shape[0]), tl.float32)
    for order in tl.static_range(2, -1, -1):  # a product of a higher order is below float32's rounding
        for i in tl.static_range(len(weights)):
            if i <= order and order - i < len(xs):
                total = tl.dot(weights[i], xs[order - i].T, total)
    return total


@triton.jit
def _pieces(value: tl.tensor) -> tuple[tl.tensor, ...]:
    """The bfloat16 tensors whose sum is exactly `value`. Each holds 8 bits of its significand."""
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
