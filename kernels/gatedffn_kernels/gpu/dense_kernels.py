"""A dense FFN's projection kernel, which serves both halves at every batch size, and its two small companions."""

import triton
import triton.language as tl

from gatedffn_kernels.gpu.decoding import INTERLEAVE
from gatedffn_kernels.gpu.matmul import EPILOGUE_M, await_previous, cut, finish, hidden, multiply, place


@triton.jit(do_not_specialize=["M"])
def project(
    out: tl.tensor,  # [splits, M, N], or [M, N / 2] if there is a gate
    x: tl.tensor,  # [M, K]
    M: tl.int32,
    weight: tl.tensor,  # from here on, as `Projector` gives them
    scales: tl.tensor,
    zeros: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    p: tl.tensor,
    N: tl.int32,
    K: tl.int32,
    ACTIVATION: tl.constexpr,
    CLAMPS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Axis 0 of the grid shares out the tiles. Axis 1 is split-K: each split writes its own partial sum."""
    await_previous(TILE.arch)
    BLOCK_M: tl.constexpr = TILE.block_m
    split = tl.program_id(1)
    steps = tl.cdiv(tl.cdiv(K, TILE.block_k), tl.num_programs(1))
    tl.assume(steps > 0)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, TILE.block_n)

    # Flattened, a persistent program loads for its next tile while it finishes this one.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TILE.persistent == 1):
        tile_m, tile_n = place(tile, tiles_m, tiles_n)
        m, n = tile_m * BLOCK_M, tile_n * TILE.block_n
        if TILE.tma == 2:  # it is slow to fill rows past the edge, so the last tile steps back and repeats some rows
            m = tl.maximum(0, tl.minimum(m, M - BLOCK_M))
        rows = m + tl.arange(0, BLOCK_M)
        lines = m if TILE.tma == 2 else rows
        parts = cut(multiply(x, lines, rows < M, weight, 0, scales, zeros, n, split * steps, steps, N, K, FORMAT, TILE))
        for i in tl.static_range(len(parts)):
            some = m + i * EPILOGUE_M + tl.arange(0, parts[i].shape[1])
            finish(
                out, split * M + some, some < M, parts[i], scale, bias, split == 0, None, p, n, N, ACTIVATION, CLAMPS
            )


@triton.jit(do_not_specialize=["splits"])
def add_splits(
    out: tl.tensor, partial: tl.tensor, size: tl.int64, splits: tl.int32, BLOCK: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """out [size] = Σ partial [splits, size], in a fixed order. Atomic adds would give other bits on every run."""
    await_previous(ARCH)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):  # so that their loads are in flight together
            total += tl.load(partial + (first + i) * size + at, (at < size) & (first + i < splits), 0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@triton.jit
def activate_product(
    out: tl.tensor,  # [M, width]
    product: tl.tensor,  # [M, width], or interleaved [M, 2·width] if there is a gate
    p: tl.tensor,  # [width]
    width: tl.int32,
    ACTIVATION: tl.constexpr,
    CLAMPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """f(gate) ⊙ up of a product that cuBLAS has made. Axis 0 of the grid is the row, and axis 1 a block of columns."""
    row = tl.program_id(0).to(tl.int64)
    runs = (tl.program_id(1) * BLOCK + INTERLEAVE * tl.arange(0, BLOCK // INTERLEAVE))[:, None]  # their first columns
    columns, inside = runs + tl.arange(0, INTERLEAVE)[None, :], runs < width
    at = row * width + columns
    source = product + (at if CLAMPS is None else at + row * width + runs)
    gate = tl.load(source, inside).to(tl.float32)
    up = gate if CLAMPS is None else tl.load(source + INTERLEAVE, inside).to(tl.float32)
    tl.store(
        out + at, hidden(gate, up, tl.load(p + columns, inside), ACTIVATION, CLAMPS).to(out.dtype.element_ty), inside
    )
