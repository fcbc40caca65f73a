"""One projection's matrix product, on one panel of its weights:

    for each block of inputs                    stays in cache as the tiles read it and prefetch the next
      pack or expand the block, if it needs it  on the stack, so dequantised weights never leave the cache
      for each tile of up to TILE_ROWS rows     the microkernel

A lone tile takes the whole depth at once, since it shares the weights with no other.
"""

from typing import NamedTuple

from gatedffn_kernels.cpu.codes import QUANTIZED_STEP, Format, Method
from gatedffn_kernels.cpu.compiler import inlined, invoke
from gatedffn_kernels.cpu.dtypes import BFLOAT16, FLOAT32
from gatedffn_kernels.cpu.machine import PANEL, TILE_ROWS
from gatedffn_kernels.cpu.matrices import ceil_div, clear, divide, read_int32, read_int64, stack
from gatedffn_kernels.cpu.microkernel import X_SCALE_BYTES, expander, tiles
from gatedffn_kernels.cpu.packing import BLOCK_BYTES, Panels, codes_of, pack_block, scales_of
from gatedffn_kernels.cpu.rows import FLAG_BYTES

STREAM_AHEAD = 8192  # bytes; how far a lone tile prefetches in the weights that it is reading
PAIR_AHEAD = 2048  # the same in each of two panels
EXPANDED_BYTES = 32768  # at least BLOCK_BYTES
BLOCK_GROUPS = 1 + (BLOCK_BYTES < 16384)  # of floats; fewer calls of the microkernel
EXPANDED_SCALE_BYTES = 2 * EXPANDED_BYTES // QUANTIZED_STEP
ROW_BYTES = 4 * PANEL  # of a panel's sums


class Input(NamedTuple):
    """Where a projection finds its input in a row of the scratch memory."""

    floats: int  # the offset of the values
    dtype: int  # theirs
    integers: int  # the offset of the same values as `rows.quantize` writes them; 0 if they are not needed
    prepare: int  # 1, unless another stage or projection leaves the input ready


class Matmul(NamedTuple):
    """A projection's weights, with the routines that multiply them by rows of one dtype."""

    weights: Panels
    input: Input
    tiles: int  # `microkernel.tiles`'s table
    float_tiles: int  # the same for Method.FMA
    tile_rows: int  # these three are as in `Code`
    paired_rows: int
    direct_rows: int
    expand: int  # `microkernel.expander`'s table; 0 for floats
    expanded_tiles: int
    block_depth: int  # whole groups
    group_bytes: int  # of one group of x


def operand_dtype(method: Method) -> int:
    return BFLOAT16 if method == Method.BFLOAT16 else FLOAT32


def make_matmul(weights: Panels, format: Format, method: Method, input: Input) -> Matmul:
    """Compiles the routines, or loads them from the cache."""
    group = weights.group
    group_bytes = group * method.x_bytes + (X_SCALE_BYTES if method == Method.INT16 else 0)
    code, expanded = format.code, format.expanded(method)
    limits = code.tile_rows, code.paired_rows, code.direct_rows[method != Method.FMA]
    direct = tiles(format, method), tiles(format, Method.FMA), *limits
    if code.is_float:
        return Matmul(weights, input, *direct, 0, 0, group * (BLOCK_GROUPS if weights.codes else 1), group_bytes)
    routines = expander(format, method), tiles(expanded, method)
    return Matmul(weights, input, *direct, *routines, EXPANDED_BYTES // expanded.input_bytes, group_bytes)


@inlined
def multiply(matmul: Matmul, panel: int, scratch: int, stride: int, rows: int, sums: int) -> None:
    """sums [rows, PANEL] += x·panel, for the rows of x from `scratch` on."""
    weights, group = matmul.weights, matmul.weights.group
    expands = matmul.expand != 0 and rows > matmul.direct_rows
    count = ceil_div(rows, TILE_ROWS if expands else matmul.tile_rows)
    height, taller = divide(rows, count)  # 13 rows go as 5 + 4 + 4, since a tile of 1 would idle
    streams = count == 1 and not expands and weights.codes != 0
    block_depth = weights.depth if streams else matmul.block_depth
    x, next_codes, next_scales = _operand(matmul, scratch), codes_of(weights, panel), scales_of(weights, panel)
    block, groups, rate = stack(EXPANDED_BYTES), ceil_div(block_depth, group), ceil_div(weights.input_bytes, count)
    for k in range(0, weights.depth, block_depth):
        depth = min(block_depth, weights.depth - k)
        table, codes, scales, nbytes = matmul.tiles, next_codes, next_scales, depth * weights.input_bytes
        ahead = next_codes + (STREAM_AHEAD if count == 1 else max(nbytes, STREAM_AHEAD))
        if not weights.codes:
            codes = ahead = block
            pack_block(weights, panel, k, depth, block)
        elif expands:
            table, codes, scales = matmul.expanded_tiles, block, stack(EXPANDED_SCALE_BYTES)
            invoke(read_int64(matmul.expand, 0), next_codes, next_scales, codes, scales, depth, group)
        row, share = 0, nbytes // count
        for tile in range(count):
            tile_rows, x_tile, tile_sums = height + (tile < taller), x + row * stride, sums + row * ROW_BYTES
            routine, distance = read_int64(table, tile_rows - 1), ahead + tile * share - codes
            invoke(routine, x_tile, tile_sums, codes, scales, 0, 0, stride, depth, group, distance, rate)
            row += tile_rows
        x += groups * matmul.group_bytes
        next_codes, next_scales = next_codes + nbytes, next_scales + groups * weights.scale_bytes


@inlined
def can_pair(first: Matmul, second: Matmul, rows: int) -> bool:
    alike = first.tiles == second.tiles and first.input.floats == second.input.floats
    return alike and rows <= first.paired_rows and first.weights.codes != 0


@inlined
def multiply_pair(
    first: Matmul, panel: int, second: Matmul, other_panel: int, scratch: int, stride: int, rows: int, sums: int
) -> None:
    """sums [2, rows, PANEL] += x·panel and x·other_panel."""
    weights, routine, x = first.weights, read_int64(first.tiles, first.tile_rows + rows - 1), _operand(first, scratch)
    codes, scales = codes_of(weights, panel), scales_of(weights, panel)
    other_codes, other_scales = codes_of(second.weights, other_panel), scales_of(second.weights, other_panel)
    depth, group, rate = weights.depth, weights.group, weights.input_bytes
    invoke(routine, x, sums, codes, scales, other_codes, other_scales, stride, depth, group, PAIR_AHEAD, rate)


@inlined
def redo_flagged_rows(matmul: Matmul, panel: int, scratch: int, stride: int, rows: int, sums: int) -> None:
    """In float32, where `rows.quantize` found int16 too coarse."""
    weights, routine = matmul.weights, read_int64(matmul.float_tiles, 0)
    for row in range(rows if matmul.input.integers else 0):
        if read_int32(scratch + row * stride + matmul.input.integers, 0):
            x, row_sums = scratch + row * stride + matmul.input.floats, sums + row * ROW_BYTES
            codes, scales = codes_of(weights, panel), scales_of(weights, panel)
            clear(row_sums, ROW_BYTES)
            invoke(routine, x, row_sums, codes, scales, 0, 0, 0, weights.depth, weights.group, 0, 0)


@inlined
def _operand(matmul: Matmul, scratch: int) -> int:
    return scratch + (matmul.input.integers + FLAG_BYTES if matmul.input.integers else matmul.input.floats)
