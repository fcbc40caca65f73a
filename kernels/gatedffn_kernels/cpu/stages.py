"""The tasks that `forward` shares among threads. Each is `task(stage, number, address of the Chunk)`.

A strip is PANEL columns of a projection's output, and a band is some of a segment's rows. A task takes one of each.
"""

from functools import cache
from typing import NamedTuple

from gatedffn_kernels import formulas
from gatedffn_kernels.cpu.compiler import compile_routine, inlined, reader
from gatedffn_kernels.cpu.dtypes import FLOAT32
from gatedffn_kernels.cpu.machine import LINE, PAIRS_PANELS, PANEL, TILE_ROWS
from gatedffn_kernels.cpu.matmul import ROW_BYTES, Matmul, can_pair, multiply, multiply_pair, redo_flagged_rows
from gatedffn_kernels.cpu.matrices import (
    Matrix,
    ceil_div,
    clear,
    divide,
    load,
    prefetch_line,
    read_float32,
    read_int32,
    stack,
    store,
)
from gatedffn_kernels.cpu.packing import BIAS, SCALE
from gatedffn_kernels.cpu.rows import convert, quantize
from gatedffn_kernels.cpu.vectors import VALUES, filled, traced_over

CHUNK_ROWS = 192
COMBINE_COLUMNS = 256  # in a task
SUMS_BYTES = 2 * CHUNK_ROWS * ROW_BYTES

PREPARE_X, HIDDEN, PREPARE_HIDDEN, DOWN, COMBINE = range(5)


class Stages(NamedTuple):
    """The address of each stage's task."""

    prepare_x: int
    hidden: int
    prepare_hidden: int
    down: int
    combine: int


class Plan(NamedTuple):
    """An FFN or a mixture, for rows of one dtype. It lies in memory, as do its Matmuls."""

    stages: Stages
    first: int  # the address of gate's Matmul, or of up's if there is no gate
    up: int
    down: int
    activation: int
    parameter: int  # the address of float32 [d_ff]
    bounds: int  # the address of `Clamps.bounds` in float32
    routing_on_input: int
    stride: int  # bytes of scratch memory for each pair
    hidden: int  # the offset in those bytes of hidden, in the dtype that down takes,
    outputs: int  # and of a mixture's float32 output for the pair


class Operands(NamedTuple):
    x: Matrix
    y: Matrix
    hidden: Matrix  # it has no columns if it is not wanted
    total: Matrix  # a mixture's y in float32


class Chunk(NamedTuple):
    plan: Plan
    scratch: int
    start: int  # the number of its first pair
    rows: int  # how many pairs it has
    segments: int
    starts: int  # the address of int32 [segments + 1]: where each segment starts in the chunk
    threads: int
    expert: int  # of a dense call
    pair_rows: int  # the addresses of a mixture's `routing.Pairs`; or 0
    pair_slots: int
    pair_weights: int
    operands: Operands


read_matmul, _read_chunk = reader(Matmul), reader(Chunk)
_gated_hidden, _plain_hidden = traced_over(VALUES, formulas.gated_hidden), traced_over(VALUES, formulas.plain_hidden)


@cache
def routines() -> Stages:
    prepare, compute, combine = map(compile_routine, (_prepare_row, _compute_strips, _combine))
    return Stages(prepare, compute, prepare, compute, combine)


@inlined
def bands_of(chunk: Chunk, matmul: Matmul) -> int:
    """Each band of rows reads all the weights, so rows are cut only when the strips are too few to share out evenly."""
    few = chunk.segments == 1 and matmul.weights.panels < 8 * chunk.threads and matmul.weights.codes != 0
    return max(1, min(chunk.threads, chunk.rows // (2 * TILE_ROWS))) if few else 1


@inlined
def strips_of(matmul: Matmul, gated: bool) -> int:
    """The tasks of one band. If panels are paired and there is no gate, a task takes a strip from each half."""
    return ceil_div(matmul.weights.panels, 2) if PAIRS_PANELS and not gated else matmul.weights.panels


@inlined
def _expert_of(chunk: Chunk, row: int) -> int:
    return read_int32(chunk.pair_slots, chunk.start + row) if chunk.pair_slots else chunk.expert


def _prepare_row(stage: int, row: int, address: int) -> None:
    chunk = _read_chunk(address)
    plan = chunk.plan
    first, last = (plan.first, plan.up) if stage == PREPARE_X else (plan.down, plan.down)
    scratch, pair, expert = chunk.scratch + row * plan.stride, chunk.start + row, _expert_of(chunk, row)
    for side in range(1 + (first != last)):
        matmul = read_matmul(last if side else first)
        weights, input = matmul.weights, matmul.input
        if not input.prepare:
            continue
        source, source_row, factor = chunk.operands.x, pair, 1.0
        if stage == PREPARE_HIDDEN:
            source, source_row = Matrix(scratch + plan.hidden, 0, weights.d_in, input.dtype), 0
        elif chunk.pair_rows:
            source_row = read_int32(chunk.pair_rows, pair)
            factor = read_float32(chunk.pair_weights, pair) if plan.routing_on_input else 1.0
        order = weights.order + 4 * expert * weights.d_in if weights.order else 0
        target = Matrix(scratch + input.floats, 0, ceil_div(weights.depth, PANEL) * PANEL, input.dtype)
        convert(source, source_row, order, factor, target)
        if input.integers:
            quantize(target.address, weights.depth, weights.group, scratch + input.integers)


def _compute_strips(stage: int, task: int, address: int) -> None:
    """Multiplies by a strip's panels of gate and up. With no gate, it takes one strip, or two if panels are paired."""
    chunk = _read_chunk(address)
    plan = chunk.plan
    addresses = (plan.first, plan.up) if stage == HIDDEN else (plan.down, plan.down)
    first, last, gated = read_matmul(addresses[0]), read_matmul(addresses[1]), addresses[0] != addresses[1]
    bands, strips = bands_of(chunk, first), strips_of(first, gated)
    part, strip = divide(task, strips)
    if bands == 1:
        top, bottom = read_int32(chunk.starts, part), read_int32(chunk.starts, part + 1)
    else:
        top, bottom = chunk.rows * part // bands, chunk.rows * (part + 1) // bands
    rows, expert, scratch = bottom - top, _expert_of(chunk, top), chunk.scratch + top * plan.stride
    apart = 0 if gated else strips
    panel, count = expert * first.weights.panels + strip, 2 if strip + apart < first.weights.panels else 1

    constants = _constants(first, expert, strip), _constants(last, expert, strip + apart)
    for side in range(count):
        for line in range(0, ROW_BYTES, LINE):  # or the epilogue would wait for them
            prefetch_line(constants[side].address + line)
            prefetch_line(constants[side].address + constants[side].stride + line)
    sums = stack(SUMS_BYTES)  # [count × rows, PANEL]
    clear(sums, count * rows * ROW_BYTES)
    paired = count == 2 and can_pair(first, last, rows)
    if paired:
        multiply_pair(first, panel, last, panel + apart, scratch, plan.stride, rows, sums)
    for side in range(count):
        matmul, side_sums = read_matmul(addresses[side]), sums + side * rows * ROW_BYTES
        if not paired:
            multiply(matmul, panel + side * apart, scratch, plan.stride, rows, side_sums)
        redo_flagged_rows(matmul, panel + side * apart, scratch, plan.stride, rows, side_sums)
    for side in range(1 if gated else count):
        side_sums = Matrix(sums + side * rows * ROW_BYTES, ROW_BYTES, PANEL, FLOAT32)
        _finish(chunk, stage, top, rows, (strip + side * apart) * PANEL, side_sums, constants[side], constants[1])


@inlined
def _constants(matmul: Matmul, expert: int, strip: int) -> Matrix:
    """The scales and biases, from a strip's first column on."""
    columns, left = matmul.weights.columns, strip * PANEL
    return Matrix(matmul.weights.constants + 4 * (2 * expert * columns + left), 4 * columns, columns - left, FLOAT32)


@inlined
def _finish(
    chunk: Chunk, stage: int, top: int, rows: int, column: int, sums: Matrix, constants: Matrix, up_constants: Matrix
) -> None:
    """The epilogue: from a strip's sums [rows, PANEL], followed by up's if they are the gate's, to its outputs."""
    plan, columns = chunk.plan, column + constants.columns
    scale, bias = load(constants, SCALE, 0), load(constants, BIAS, 0)
    if stage == DOWN:
        target, target_top = chunk.operands.y, chunk.start + top
        if chunk.pair_slots:
            target, target_top = Matrix(chunk.scratch + plan.outputs, plan.stride, columns, FLOAT32), top
        for row in range(rows):
            store(target, target_top + row, column, load(sums, row, 0) * scale + bias)
        return

    up_scale, up_bias = load(up_constants, SCALE, 0), load(up_constants, BIAS, 0)
    p = load(Matrix(plan.parameter, 0, columns, FLOAT32), 0, column)
    gate_max, activation_max = read_float32(plan.bounds, 0), read_float32(plan.bounds, 1)
    up_max, up_offset = read_float32(plan.bounds, 2), read_float32(plan.bounds, 3)
    target = Matrix(chunk.scratch + plan.hidden, plan.stride, columns, read_matmul(plan.down).input.dtype)
    for row in range(rows):
        first = load(sums, row, 0) * scale + bias
        if plan.first == plan.up:
            hidden = _plain_hidden(plan.activation, first, p)
        else:
            up = load(sums, rows + row, 0) * up_scale + up_bias
            hidden = _gated_hidden(plan.activation, first, up, p, gate_max, activation_max, up_max, up_offset)
        store(target, top + row, column, hidden)
        if chunk.operands.hidden.columns:
            store(chunk.operands.hidden, chunk.start + top + row, column, hidden)


def _combine(stage: int, task: int, address: int) -> None:
    """Adds some columns of each pair's weighted output to its row."""
    chunk, left = _read_chunk(address), task * COMBINE_COLUMNS
    plan, total = chunk.plan, chunk.operands.total
    outputs = Matrix(chunk.scratch + plan.outputs, plan.stride, total.columns, FLOAT32)
    for pair in range(chunk.rows):
        row = read_int32(chunk.pair_rows, chunk.start + pair)
        weight = filled(1.0 if plan.routing_on_input else read_float32(chunk.pair_weights, chunk.start + pair))
        for column in range(left, min(left + COMBINE_COLUMNS, total.columns), PANEL):
            store(total, row, column, load(outputs, pair, column) * weight + load(total, row, column))
