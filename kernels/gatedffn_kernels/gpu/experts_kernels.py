"""A mixture's kernels: sorting by expert, one grouped projection for each half, and the sum for each row.

A pair is one pick of one row: pair = row·picks + pick. What lies between the kernels is held by pair.
"""

import triton
import triton.language as tl

from gatedffn_kernels.gpu.matmul import EPILOGUE_M, await_previous, cut, finish, multiply, place

ROUTES = ["slots", "routing", "pairs", "picks", "per_row", "tiles_m", "held"]  # any size and alignment, in one kernel


@triton.jit(do_not_specialize=ROUTES, do_not_specialize_on_alignment=ROUTES)
def sort_pairs(
    lists: tl.tensor,  # [held, 1 + pairs]: the number of each expert's pairs, and then those pairs
    slots: tl.tensor,  # [pairs]
    pairs: tl.int32,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One program for each expert. Every list has room for all pairs, so no program needs another's count."""
    await_previous(ARCH)
    slot = tl.program_id(0)
    own, count = lists + slot.to(tl.int64) * (1 + pairs), 0
    for first in range(0, pairs, BLOCK):
        at = first + tl.arange(0, BLOCK)
        chosen = tl.load(slots + at, at < pairs, -1) == slot
        tl.store(own + count + tl.cumsum(chosen.to(tl.int32), 0), at, chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(own, count)


@triton.jit(do_not_specialize=ROUTES, do_not_specialize_on_alignment=ROUTES)
def project_experts(
    out: tl.tensor,  # [pairs, N], or [pairs, N / 2] if there is a gate
    x: tl.tensor,  # [pairs / per_row, K]
    per_row: tl.int32,
    lists: tl.tensor,  # from `sort_pairs`
    slots: tl.tensor,  # [pairs]
    routing: tl.tensor,  # [pairs], or None if the other projection applies the routing weights
    pairs: tl.int32,
    held: tl.int32,  # 0: there are no lists, and each pair is a tile of its own
    tiles_m: tl.int32,  # as many as any routing could need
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
    EXPERTS: tl.constexpr,  # a power of two, at least as many as are held
) -> None:
    """Each program multiplies up to BLOCK_M of one expert's pairs by BLOCK_N of its columns, or finds none left."""
    await_previous(TILE.arch)
    tile_m, tile_n = place(tl.program_id(0), tiles_m, tl.cdiv(N, TILE.block_n))
    if held > 0:
        slot, first, count = _find_tile(lists, pairs, held, tile_m, TILE.block_m, EXPERTS)
    else:
        slot, first = tl.load(slots + tile_m), 0
        count = (slot >= 0).to(tl.int32)

    if count > 0:
        mine, n = lists + slot.to(tl.int64) * (1 + pairs) + 1 + first, tile_n * TILE.block_n
        if scales is not None:
            scales += slot.to(tl.int64) * tl.cdiv(K, FORMAT.group) * (N // FORMAT.width)
        if zeros is not None:
            zeros += slot.to(tl.int64) * tl.cdiv(K, FORMAT.group) * N
        if scale is not None:
            scale += slot * N
        if bias is not None:
            bias += slot * N

        at = tl.arange(0, TILE.block_m)
        rows, steps = tl.load(mine + at, (at < count) & (held > 0), tile_m) // per_row, tl.cdiv(K, TILE.block_k)
        tl.assume(steps > 0)
        parts = cut(multiply(x, rows, at < count, weight, slot * N, scales, zeros, n, 0, steps, N, K, FORMAT, TILE))
        for i in tl.static_range(len(parts)):
            some = i * EPILOGUE_M + tl.arange(0, parts[i].shape[1])
            own = tl.load(mine + some, (some < count) & (held > 0), tile_m)
            finish(out, own, some < count, parts[i], scale, bias, True, routing, p, n, N, ACTIVATION, CLAMPS)


@triton.jit
def _find_tile(
    lists: tl.tensor, pairs: tl.tensor, held: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert that has this tile, where in its list the tile starts, and how many pairs are left from there."""
    slots = tl.arange(0, EXPERTS)
    counts = tl.load(lists + slots.to(tl.int64) * (1 + pairs), slots < held, 0)
    tiles = tl.cdiv(counts, BLOCK_M)
    firsts = (tile - tl.cumsum(tiles, 0) + tiles) * BLOCK_M
    found = (firsts >= 0) & (firsts < counts)  # for one expert at most
    slot, first = tl.sum(tl.where(found, slots, 0)), tl.sum(tl.where(found, firsts, 0))
    return slot, first, tl.sum(tl.where(found, counts - firsts, 0))


@triton.jit(do_not_specialize=ROUTES, do_not_specialize_on_alignment=ROUTES)
def add_picks(
    out: tl.tensor,  # [rows, N]
    partial: tl.tensor,  # [pairs, N]; a skipped pair's was never written
    slots: tl.tensor,
    picks: tl.int32,
    N: tl.int32,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Adds each row's picks in their order. Axis 0 of the grid is the row, and axis 1 a block of columns."""
    await_previous(ARCH)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, picks, 8):
        for i in tl.static_range(8):  # so that their loads are in flight together
            pair = row * picks + first + i
            picked = tl.load(slots + pair, first + i < picks, -1) >= 0
            total += tl.load(partial + pair * N + columns, (columns < N) & picked, 0.0).to(tl.float32)
    tl.store(out + row * N + columns, total.to(out.dtype.element_ty), columns < N)
