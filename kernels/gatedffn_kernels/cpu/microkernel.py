"""One tile of a matrix product: up to TILE_ROWS rows of x by one panel of weights, summed in registers.

A step takes two rows k and k + 1 of the panel. It widens each to float32 in registers, which is exact, and adds its
product with x[row, k] to every row's sums. A sum's terms come in the same order whatever the tile's height.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gatedffn_kernels.cpu.compiler import intrinsic
from gatedffn_kernels.cpu.dtypes import BFLOAT16, DTYPES, ELEMENTS, SIZES, widened
from gatedffn_kernels.cpu.instructions import (
    BF16,
    F32,
    I32,
    I64,
    POINTER,
    broadcast,
    call,
    constant,
    offset,
    prefetch,
    switch,
)
from gatedffn_kernels.cpu.machine import BFLOAT16_DOT, LANES, LINE, PANEL, TILE_REGISTERS, TILE_ROWS

# A method is the dtype of the weights, with x in float32; or this, with both in bfloat16.
DOT = len(DTYPES)
METHODS = range(DOT + BFLOAT16_DOT)
SHAPES = ((1, 2), *((rows, 1) for rows in range(1, TILE_ROWS + 1)))  # rows and panels

REGISTER, PAIRS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
DOT_OPERAND = ir.VectorType(BF16, 2 * LANES)


@intrinsic
def multiply_tile(
    typer: Any,
    method: Any,
    rows: Any,
    x: Any,
    x_stride: Any,
    weights: Any,
    apart: Any,
    depth: Any,
    sums: Any,
    accumulate: Any,
    ahead: Any,
    tiles: Any,
) -> tuple[Any, Any]:
    """sums [rows, PANEL] = x [rows, depth]·weights [depth, PANEL], added to what they held if `accumulate`.

    A lone row may take a second panel, `apart` bytes after the first, for sums [2, PANEL].
    Meanwhile it prefetches from `ahead` on: its share of a block of that size, which so many `tiles` fetch together.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        method, rows, *rest = arguments

        def run(method: int, shape: tuple[int, int]) -> None:
            builder.call(_define_tile(builder.module, method, *shape), rest)

        shape = builder.select(builder.icmp_signed("!=", rest[3], I64(0)), I64(0), rows)
        index = builder.add(builder.mul(method, I64(len(SHAPES))), shape)
        switch(builder, index, [partial(run, *each) for each in product(METHODS, SHAPES)])

    return types.none(*[types.int64] * 11), emit


def _define_tile(module: ir.Module, method: int, rows: int, panels: int) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 9), f"tile_{method}_{rows}_{panels}")
    function.linkage = "internal"
    function.attributes.add("noinline")  # so that each has the registers to itself
    builder = ir.IRBuilder(function.append_basic_block())
    x, x_stride, weights, apart, depth, sums, accumulate, ahead, tiles = function.args
    x, weights, sums, ahead = (builder.inttoptr(each, POINTER) for each in (x, weights, sums, ahead))
    step_bytes = 2 * PANEL * SIZES[BFLOAT16 if method == DOT else method]
    lines = max(1, step_bytes // LINE)
    pace = builder.add(builder.udiv(I64(step_bytes // lines - 1), tiles), I64(1))  # bytes between prefetches
    x_rows = [offset(builder, x, row, x_stride) for row in range(rows)]
    zero = partial(cgutils.alloca_once_value, builder, constant(REGISTER, 0))
    tile = [[zero() for _ in range(TILE_REGISTERS)] for _ in range(panels * rows)]

    with cgutils.for_range(builder, builder.lshr(depth, I64(1))) as step:
        for panel in range(panels):
            fetch_at = offset(builder, offset(builder, ahead, panel, apart), step.index, builder.mul(pace, I64(lines)))
            for line in range(lines):
                prefetch(builder, offset(builder, fetch_at, line, pace))
            weights_at = offset(builder, offset(builder, weights, panel, apart), step.index, step_bytes)
            for k, panel_row in enumerate(_panel_rows(builder, method, weights_at)):
                for x_row, totals in zip(x_rows, tile[panel * rows :], strict=False):
                    x_at = offset(builder, offset(builder, x_row, step.index, 4 if method == DOT else 8), k, 4)
                    value = broadcast(builder, builder.load(x_at, typ=F32, align=2), LANES)
                    for total, weight in zip(totals, panel_row, strict=True):
                        builder.store(_multiply_add(builder, method, value, weight, builder.load(total)), total)

    places = [(total, offset(builder, sums, index, 4 * LANES)) for index, total in enumerate(chain(*tile))]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for total, place in places:
            builder.store(builder.fadd(builder.load(total), builder.load(place, typ=REGISTER)), total)
    for total, place in places:
        builder.store(builder.load(total), place)
    builder.ret_void()
    return function


def _panel_rows(builder: ir.IRBuilder, method: int, weights: ir.Value) -> Iterator[list[ir.Value]]:
    """The registers of row k, then of row k + 1. DOT takes both rows at once."""

    def pairs(start: ir.Value) -> list[ir.Value]:
        return [builder.load(offset(builder, start, index, 4 * LANES), typ=PAIRS) for index in range(TILE_REGISTERS)]

    if method == DOT:
        yield pairs(weights)
    elif method == BFLOAT16:
        yield [builder.bitcast(builder.shl(each, constant(PAIRS, 16)), REGISTER) for each in pairs(weights)]
        # No registers are left to hold the pairs meanwhile, so LLVM must not see that it has loaded them before.
        again = builder.asm(ir.FunctionType(POINTER, [POINTER]), "", "=r,0", [weights], side_effect=True)
        yield [builder.bitcast(builder.and_(each, constant(PAIRS, 0xFFFF0000)), REGISTER) for each in pairs(again)]
    else:
        for k in range(2):
            columns = range(k * PANEL, (k + 1) * PANEL, LANES)
            starts = (offset(builder, weights, each, SIZES[method]) for each in columns)
            stored = (builder.load(each, typ=ir.VectorType(ELEMENTS[method], LANES)) for each in starts)
            yield [widened(builder, each, method) for each in stored]


def _multiply_add(builder: ir.IRBuilder, method: int, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    if method == DOT:
        operands = (builder.bitcast(each, DOT_OPERAND) for each in (x, weights))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", REGISTER, total, *operands)
    return call(builder, f"llvm.fmuladd.v{LANES}f32", REGISTER, x, weights, total)
