"""A layer's weights, laid out in the order that the microkernel reads them.

The columns are cut into panels of PANEL, and a panel holds its whole depth in one run: [panels, depth, PANEL]. In a
gated layer the panels of gate and up alternate, and each pair makes one strip of the output. bfloat16 keeps rows k and
k + 1 in one 32-bit word, [panels, depth/2, PANEL, 2]: a shift or an AND widens either, and the dot product takes both.
Zeros pad the columns to whole panels and the depth to an even number.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from torch import Tensor

from gatedffn_kernels.activations import Formula
from gatedffn_kernels.arrays import Array, to_array
from gatedffn_kernels.cpu.compiler import compile_entry, inlined, intrinsic, record_type
from gatedffn_kernels.cpu.dtypes import BFLOAT16, DTYPES, SIZES
from gatedffn_kernels.cpu.instructions import POINTER, offset, prefetch, shuffle, switch
from gatedffn_kernels.cpu.machine import LANES, PANEL
from gatedffn_kernels.cpu.matrices import allocate, ceil_div
from gatedffn_kernels.cpu.vectors import VALUES
from gatedffn_kernels.formats import Projection

LINEAR = -1  # no activation
SCALE, BIAS = range(2)  # the rows of a layer's constants: these for each side in turn, then the activation's parameter
READ_AHEAD = 128  # bytes


class Source(NamedTuple):
    """A weight [depth, columns] as it was given. Strides are in bytes."""

    address: int
    row_stride: int
    column_stride: int


class Layer(NamedTuple):
    """What compiled code knows of [gate, up], [up] or [down]."""

    panels: int  # their address; 0 until they are packed
    constants: int  # the address of float32 [2·sides + 1, columns]
    dtype: int
    depth: int
    columns: int
    sides: int  # 2 if gated, else 1
    activation: int
    first: Source
    last: Source


def describe(
    projections: Sequence[Projection], activation: Formula | None = None, parameter: Tensor | None = None
) -> tuple[Layer, Array]:
    """The layer, not yet packed, and its constants. It points into those and into the weights, so keep them."""
    weights = [each.weight for each in projections]
    (depth, columns), size = weights[0].shape, weights[0].itemsize
    constants = np.zeros((2 * len(projections) + 1, columns), np.float32)
    for side, projection in enumerate(projections):
        constants[2 * side + SCALE] = 1 if projection.scale is None else to_array(projection.scale)
        if projection.bias is not None:
            constants[2 * side + BIAS] = to_array(projection.bias.float())
    if parameter is not None:
        constants[-1] = to_array(parameter)
    sources = [Source(each.data_ptr(), each.stride(0) * size, each.stride(1) * size) for each in weights]
    dtype, index = DTYPES.index(weights[0].dtype), LINEAR if activation is None else VALUES.index(activation)
    return Layer(
        0, constants.ctypes.data, dtype, depth, columns, len(weights), index, sources[0], sources[-1]
    ), constants


def pack(layer: Layer) -> tuple[Layer, Array]:
    """The layer with no more need of the weights, and the panels that it points into instead."""
    count, depth = layer.sides * -(-layer.columns // PANEL), layer.depth + layer.depth % 2
    panels = allocate(count * depth * PANEL * SIZES[layer.dtype])
    packed = layer._replace(panels=panels.ctypes.data)
    _compiled()(packed)
    return packed, panels


@cache
def _compiled() -> Callable[..., None]:
    return compile_entry(_pack_panels, record_type(Layer))


def _pack_panels(layer: Layer) -> None:
    for panel in range(layer.sides * ceil_div(layer.columns, PANEL)):
        pack_block(layer, panel, 0, even(layer.depth), block_address(layer, panel, 0))


@inlined
def even(depth: int) -> int:
    return depth + (depth & 1)


@inlined
def block_address(layer: Layer, panel: int, top: int) -> int:
    return layer.panels + (panel * even(layer.depth) + top) * PANEL * SIZES[layer.dtype]


@inlined
def pack_block(layer: Layer, panel: int, top: int, depth: int, target: int) -> None:
    """Writes `depth` rows of a panel, from row `top` on. Both are even. It goes by squares of LANES × LANES words."""
    strip, side = divmod(panel, layer.sides)
    source = layer.last if side else layer.first
    size, pair = SIZES[layer.dtype], 2 if layer.dtype == BFLOAT16 else 1
    rows, columns = min(depth, layer.depth - top), layer.columns - strip * PANEL  # that are not padding
    corner = source.address + top * source.row_stride + strip * PANEL * source.column_stride
    for k in range(0, depth, LANES * pair):
        for column in range(0, PANEL, LANES):
            start = corner + k * source.row_stride + column * source.column_stride
            square = target + (k * PANEL + column * pair) * size
            whole = k + LANES * pair <= rows and column + LANES <= columns
            if whole and source.row_stride == size:
                _square_from_columns(layer.dtype, start, source.column_stride, square)
            elif whole and source.column_stride == size:
                _square_from_rows(layer.dtype, start, source.row_stride, square)
            else:
                for i in range(min(LANES * pair, depth - k)):
                    for j in range(LANES):
                        present = k + i < rows and column + j < columns
                        value = start + i * source.row_stride + j * source.column_stride
                        place = square + ((i & -pair) * PANEL + j * pair + (i & pair - 1)) * size
                        _copy_or_zero(layer.dtype, value, present, place)


def _per_dtype(emit_one: Callable[[ir.IRBuilder, int, ir.Value, ir.Value, ir.Value], None]) -> Callable[..., None]:
    """`f(dtype, source address, integer, target address)` for compiled code, from an emitter for one dtype."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        dtype, source, integer, target = arguments
        source, target = builder.inttoptr(source, POINTER), builder.inttoptr(target, POINTER)
        switch(
            builder, dtype, [partial(emit_one, builder, each, source, integer, target) for each in range(len(SIZES))]
        )

    return intrinsic(lambda typer, dtype, source, integer, target: (types.none(*[types.int64] * 4), emit))


@_per_dtype
def _square_from_columns(
    builder: ir.IRBuilder, dtype: int, source: ir.Value, stride: ir.Value, target: ir.Value
) -> None:
    """Transposes. Interleaving the first half of n vectors with the second, log₂ n times over, does that."""
    vectors = _read_vectors(builder, source, stride, LANES, SIZES[dtype] * (2 if dtype == BFLOAT16 else 1))
    for _ in range(LANES.bit_length() - 1):
        halves = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
        vectors = [
            _interleave(builder, *pair, lanes)
            for pair in halves
            for lanes in (range(LANES // 2), range(LANES // 2, LANES))
        ]
    _write_vectors(builder, vectors, target)


@_per_dtype
def _square_from_rows(builder: ir.IRBuilder, dtype: int, source: ir.Value, stride: ir.Value, target: ir.Value) -> None:
    vectors = _read_vectors(builder, source, stride, LANES * (2 if dtype == BFLOAT16 else 1), SIZES[dtype])
    if dtype == BFLOAT16:
        vectors = [_interleave(builder, *pair, range(LANES)) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    _write_vectors(builder, vectors, target)


@_per_dtype
def _copy_or_zero(builder: ir.IRBuilder, dtype: int, source: ir.Value, present: ir.Value, target: ir.Value) -> None:
    bits = ir.IntType(8 * SIZES[dtype])
    builder.store(switch(builder, present, [lambda: bits(0), lambda: builder.load(source, typ=bits, align=1)]), target)


def _read_vectors(builder: ir.IRBuilder, source: ir.Value, stride: ir.Value, count: int, size: int) -> list[ir.Value]:
    starts = [offset(builder, source, index, stride) for index in range(count)]
    for start in starts:  # too many streams for the CPU to follow by itself
        prefetch(builder, offset(builder, start, READ_AHEAD))
    return [builder.load(each, typ=ir.VectorType(ir.IntType(8 * size), LANES), align=1) for each in starts]


def _write_vectors(builder: ir.IRBuilder, vectors: Sequence[ir.Value], target: ir.Value) -> None:
    for row, vector in enumerate(vectors):
        nbytes = vector.type.count * vector.type.element.width // 8
        builder.store(vector, offset(builder, target, row, nbytes * PANEL // LANES), align=1)


def _interleave(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: range) -> ir.Value:
    return shuffle(builder, first, second, [lane + side for lane in lanes for side in (0, LANES)])
