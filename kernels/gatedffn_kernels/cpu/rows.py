"""Rows of x or hidden, copied to scratch memory in the form that a projection's microkernel takes."""

from math import sqrt
from typing import Any

from gatedffn_kernels.cpu.compiler import inlined
from gatedffn_kernels.cpu.dtypes import FLOAT32, SIZES
from gatedffn_kernels.cpu.machine import PANEL
from gatedffn_kernels.cpu.matrices import (
    Matrix,
    copy_element,
    load,
    read_int32,
    stack,
    store,
    store_int16,
    write_float32,
    write_int32,
)
from gatedffn_kernels.cpu.microkernel import X_SCALE_BYTES
from gatedffn_kernels.cpu.vectors import absolute, filled, lane_sum, largest, traced, where

INT16_MAX = 32767
FLAG_BYTES = 4  # before a quantised row: 1 if it is too coarse to use
SIGNAL_TO_NOISE = 512  # as bfloat16's own rounding gives
SIGNAL_SHARE = 8  # one in this many of a row's nonzero values must be that far above the noise
SMALLEST_SIGNAL = 1e-25  # the scales of smaller values, times a weight's scale, could underflow
GATHER_BYTES = 4 * PANEL


def quantized_bytes(depth: int, groups: int) -> int:
    """The room that `quantize` needs. It writes whole vectors."""
    return FLAG_BYTES + groups * X_SCALE_BYTES + 2 * (depth + PANEL)


@inlined
def convert(source: Matrix, row: int, order: int, factor: float, target: Matrix) -> None:
    """target[0] = source[row, order]·factor, padded with zeros. `order` is the address of int32 indices, or 0."""
    for column in range(0, target.columns, PANEL):
        part, first = Matrix(source.address + row * source.stride, 0, source.columns, source.dtype), column
        if order:
            gathered, count, size = stack(GATHER_BYTES), min(PANEL, source.columns - column), SIZES[source.dtype]
            for lane in range(count):
                copy_element(size, part.address + read_int32(order, column + lane) * size, gathered + lane * size)
            part, first = Matrix(gathered, 0, count, source.dtype), 0
        store(target, 0, column, load(part, 0, first) * filled(factor))


@inlined
def quantize(floats: int, depth: int, group: int, target: int) -> None:
    """Writes a float32 row as a flag, and then for each group a float32 scale and its values in int16.

    Integer dot products are faster, and 16 bits hold more than bfloat16's 8. But a large outlier takes the precision of
    its whole group, which shows if its own weights are zero. So the row is flagged, to be multiplied in float32,
    unless the noise of the rounding is far below its ordinary values. Rows with ∞ or NaN are flagged too.
    """
    at, squares = target + FLAG_BYTES, 0.0
    for start in range(0, depth, group):
        values, maxima = Matrix(floats + 4 * start, 0, min(group, depth - start), FLOAT32), filled(0.0)
        for column in range(0, values.columns, PANEL):
            maxima = _larger_magnitude(load(values, 0, column), maxima)
        scale = largest(maxima) * (1 / INT16_MAX)
        write_float32(at, 0, scale)
        inverse = filled(1 / max(scale, 1e-37))
        for column in range(0, values.columns, PANEL):
            store_int16(at + X_SCALE_BYTES + 2 * column, load(values, 0, column) * inverse)
        at += X_SCALE_BYTES + 2 * group
        squares += values.columns * scale * scale
    noise = sqrt(squares / (12 * depth))
    signal, votes = max(SIGNAL_TO_NOISE * noise, SMALLEST_SIGNAL), filled(0.0)
    for column in range(0, depth, PANEL):
        votes = votes + _vote(load(Matrix(floats, 0, depth, FLOAT32), 0, column), signal)
    write_int32(target, 0, not lane_sum(votes) >= 0)


@traced
def _larger_magnitude(x: Any, magnitude: Any) -> Any:
    return where(absolute(x) > magnitude, absolute(x), magnitude)


@traced
def _vote(x: Any, signal: Any) -> Any:
    """Votes sum to 0 or more if enough of its nonzero values exceed `signal`, and to NaN if it has ∞ or NaN."""
    return where(absolute(x) > signal, SIGNAL_SHARE - 1.0, where(x == 0.0, 0.0, -1.0)) + x * 0.0
