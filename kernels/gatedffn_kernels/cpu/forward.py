"""The fused forward pass, dense or mixture: hidden = f(x·w_gate) ⊙ (x·w_up) in one pass, then y = hidden·w_down.

It works on (row, expert) pairs that are sorted by expert. A dense FFN has one expert, and a pair for each row.

    for each chunk of up to CHUNK_ROWS pairs    bounds the scratch memory; a segment is a chunk's pairs of one expert
      copy x to the scratch memory              in the form that gate and up take
      for each segment and strip of hidden      a task; threads share these
        multiply by the panels of gate and up
        scale, bias, activation and product     on sums that are still in cache
      the same two stages for down
      in a mixture, add each pair's weighted output to its row

One thread computes all of an output, in one fixed order, and a row's experts are added in the order of their slots. So
a row's bits depend on neither the batch nor the threads.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from numba import types

from gatedffn_kernels import formulas
from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import compile_entry, inlined, reader
from gatedffn_kernels.cpu.dtypes import FLOAT32, SIZES
from gatedffn_kernels.cpu.machine import LINE, PAIRS_PANELS, PANEL, TILE_ROWS
from gatedffn_kernels.cpu.matmul import ROW_BYTES, Matmul, can_pair, multiply, multiply_pair, redo_flagged_rows
from gatedffn_kernels.cpu.matrices import (
    Matrix,
    address_of,
    ceil_div,
    clear,
    load,
    read_float32,
    read_int32,
    read_int64,
    stack,
    store,
    write_int32,
)
from gatedffn_kernels.cpu.packing import BIAS, SCALE
from gatedffn_kernels.cpu.rows import convert, quantize
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import VALUES, filled, traced_over

CHUNK_ROWS = 192
TEAM_WORK = 1 << 21  # multiply-adds; fewer are done before other threads could help
READ_ROWS = 2  # reading the weights takes about as long as multiplying this many rows by them
TEAM_COPY = 1 << 13  # elements of x; fewer are copied before other threads could help
COMBINE_COLUMNS = 256  # in a task
SUMS_BYTES = 2 * CHUNK_ROWS * ROW_BYTES
SEGMENTS_BYTES = 4 * (CHUNK_ROWS + 1)

PREPARE_X, HIDDEN, PREPARE_HIDDEN, DOWN, COMBINE = range(5)  # the stages


class Plan(NamedTuple):
    """An FFN or a mixture, for rows of one dtype. It lies in memory, as do its Matmuls."""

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


class Chunk(NamedTuple):
    plan: Plan
    scratch: int
    start: int  # the number of its first pair
    rows: int  # how many pairs it has
    segments: int
    tops: int  # the address of int32 [segments + 1]: where each segment starts in the chunk
    expert: int  # of a dense call
    pair_rows: int  # the addresses of a mixture's int64 rows, int32 slots and float32 weights, by pair; or 0
    pair_slots: int
    pair_weights: int
    x: Matrix
    y: Matrix
    hidden: Matrix  # it has no columns if it is not wanted
    total: Matrix  # a mixture's y in float32
    threads: int


_read_plan, _read_matmul = reader(Plan), reader(Matmul)
_gated_hidden, _plain_hidden = traced_over(VALUES, formulas.gated_hidden), traced_over(VALUES, formulas.plain_hidden)


@cache
def compiled() -> Callable[..., None]:
    matrix, integer = types.Array(types.uint8, 2, "A", readonly=True), types.int64
    return compile_entry(_forward, integer, types.UniTuple(integer, 6), *[matrix] * 4, integer, integer)


def _forward(
    address: int, routes: tuple[int, ...], x: Array, y: Array, hidden: Array, scratch: Array, dtype: int, threads: int
) -> None:
    """x, y and hidden are the bytes of matrices of `dtype`. `routes` is `ffn.Routes`, and `address` is a Plan's."""
    plan, tops = _read_plan(address), stack(SEGMENTS_BYTES)
    pairs, expert, pair_rows, pair_slots, pair_weights, total_address = routes
    up, down = _read_matmul(plan.up), _read_matmul(plan.down)
    d_model, d_ff, d_out = up.weights.d_in, up.weights.columns, down.weights.columns
    x_rows, y_rows, hidden_rows = _matrix(x, dtype), _matrix(y, dtype), _matrix(hidden, dtype)
    total, memory = Matrix(total_address, 4 * d_out, d_out, FLOAT32), ceil_div(address_of(scratch), LINE) * LINE
    row_work = ((1 + (plan.first != plan.up)) * d_model + d_out) * d_ff
    start = 0
    while start < pairs:
        rows, segments = _cut_segments(pair_slots, start, pairs, tops)
        team = max(1, threads) if (rows + READ_ROWS * segments) * row_work >= TEAM_WORK else 1
        chunk = Chunk(
            plan, memory, start, rows, segments, tops, expert, pair_rows, pair_slots, pair_weights,
            x_rows, y_rows, hidden_rows, total, team
        )  # fmt: skip
        copies = rows
        if rows * d_model < TEAM_COPY:  # then threads that are slow to wake hold nothing up
            _run_stages(chunk, (rows, 0, 0, 0, 0), 1)
            copies = 0
        tasks = (
            copies,
            segments * _bands(chunk, up) * _strip_tasks(up, plan.first != plan.up),
            rows * down.input.prepare,
            segments * _bands(chunk, down) * _strip_tasks(down, False),
            ceil_div(d_out, COMBINE_COLUMNS) if pair_slots else 0,
        )
        _run_stages(chunk, tasks, team)
        start += rows
    for row in range(len(y) if total.address and total.address != y_rows.address else 0):
        for column in range(0, d_out, PANEL):
            store(y_rows, row, column, load(total, row, column))


@inlined
def _matrix(array: Array, dtype: int) -> Matrix:
    return Matrix(address_of(array), array.strides[0], array.shape[1] // SIZES[dtype], dtype)


@inlined
def _cut_segments(slots: int, start: int, pairs: int, tops: int) -> tuple[int, int]:
    """The next chunk's pairs and segments. Only an expert with too many pairs for any chunk is cut, in equal parts."""
    rows = segments = 0
    write_int32(tops, 0, 0)
    while start + rows < pairs:
        first = start + rows
        end = first + 1 if slots else pairs
        while end < pairs and read_int32(slots, end) == read_int32(slots, first):
            end += 1
        size = ceil_div(end - first, ceil_div(end - first, CHUNK_ROWS))
        if rows + size > CHUNK_ROWS:
            break
        rows, segments = rows + size, segments + 1
        write_int32(tops, segments, rows)
    return rows, segments


@inlined
def _bands(chunk: Chunk, matmul: Matmul) -> int:
    """Each band of rows reads all the weights, so rows are cut only when the strips are too few to share out evenly."""
    few = chunk.segments == 1 and matmul.weights.panels < 8 * chunk.threads and matmul.weights.codes != 0
    return max(1, min(chunk.threads, chunk.rows // (2 * TILE_ROWS))) if few else 1


@inlined
def _strip_tasks(matmul: Matmul, gated: bool) -> int:
    """If panels are paired and there is no gate, a task takes one strip from each half, and so reads two long runs."""
    return ceil_div(matmul.weights.panels, 2) if PAIRS_PANELS and not gated else matmul.weights.panels


@inlined
def _expert_of(chunk: Chunk, row: int) -> int:
    return read_int32(chunk.pair_slots, chunk.start + row) if chunk.pair_slots else chunk.expert


@parallel
def _run_stages(stage: int, task: int, chunk: Chunk) -> None:
    plan = chunk.plan
    first, last = (plan.first, plan.up) if stage <= HIDDEN else (plan.down, plan.down)
    if stage == COMBINE:
        _combine(chunk, task * COMBINE_COLUMNS)
    elif stage in (HIDDEN, DOWN):
        _compute_strips(chunk, stage, task, first, last)
    else:
        for side in range(1 + (first != last)):
            _prepare(chunk, stage, task, _read_matmul(last if side else first))


@inlined
def _prepare(chunk: Chunk, stage: int, row: int, matmul: Matmul) -> None:
    plan, weights, input = chunk.plan, matmul.weights, matmul.input
    if not input.prepare:
        return
    scratch, pair = chunk.scratch + row * plan.stride, chunk.start + row
    source, source_row, factor = chunk.x, pair, 1.0
    if stage == PREPARE_HIDDEN:
        source, source_row = Matrix(scratch + plan.hidden, 0, weights.d_in, input.dtype), 0
    elif chunk.pair_rows:
        source_row = read_int64(chunk.pair_rows, pair)
        factor = read_float32(chunk.pair_weights, pair) if plan.routing_on_input else 1.0
    order = weights.order + 4 * _expert_of(chunk, row) * weights.d_in if weights.order else 0
    target = Matrix(scratch + input.floats, 0, ceil_div(weights.depth, PANEL) * PANEL, input.dtype)
    convert(source, source_row, order, factor, target)
    if input.integers:
        quantize(target.address, weights.depth, weights.group, scratch + input.integers)


@inlined
def _compute_strips(chunk: Chunk, stage: int, task: int, first_address: int, last_address: int) -> None:
    """Two panels: a strip's gate and up, or two strips. Or a lone strip's one."""
    first, gated, stride = _read_matmul(first_address), first_address != last_address, chunk.plan.stride
    bands, strips = _bands(chunk, first), _strip_tasks(first, gated)
    part, strip = divmod(task, strips)
    segment, band = (part, 0) if bands == 1 else (0, part)
    top, rows = read_int32(chunk.tops, segment), read_int32(chunk.tops, segment + 1) - read_int32(chunk.tops, segment)
    if bands > 1:
        top, rows = rows * band // bands, rows * (band + 1) // bands - rows * band // bands

    apart = 0 if gated else strips
    count = 2 if strip + apart < first.weights.panels else 1
    expert, scratch = _expert_of(chunk, top), chunk.scratch + top * stride
    panel, sums = expert * first.weights.panels + strip, stack(SUMS_BYTES)  # [count × rows, PANEL]
    clear(sums, count * rows * ROW_BYTES)
    last = _read_matmul(last_address)
    paired = PAIRS_PANELS and rows == 1 and count == 2 and can_pair(first, last)
    if paired:
        multiply_pair(first, panel, last, panel + apart, scratch, sums)
    for side in range(count):
        matmul, side_sums = _read_matmul(last_address if side else first_address), sums + side * rows * ROW_BYTES
        if not paired:
            multiply(matmul, panel + side * apart, scratch, stride, rows, side_sums)
        redo_flagged_rows(matmul, panel + side * apart, scratch, stride, rows, side_sums)
    for side in range(1 if gated else count):
        column, side_sums = (strip + side * apart) * PANEL, sums + side * rows * ROW_BYTES
        _finish(chunk, stage, gated, first, last, expert, top, rows, column, side_sums)


@inlined
def _finish(
    chunk: Chunk, stage: int, gated: bool, first: Matmul, last: Matmul, expert: int, top: int, rows: int, column: int,
    address: int,
) -> None:  # fmt: skip
    """The epilogue: from a strip's sums [rows, PANEL], followed by up's if it is gated, to its outputs."""
    plan, columns, sums = chunk.plan, first.weights.columns, Matrix(address, ROW_BYTES, PANEL, FLOAT32)
    first_constants = Matrix(first.weights.constants + 8 * expert * columns, 4 * columns, columns, FLOAT32)
    last_constants = Matrix(last.weights.constants + 8 * expert * columns, 4 * columns, columns, FLOAT32)
    scale, bias = load(first_constants, SCALE, column), load(first_constants, BIAS, column)
    up_scale, up_bias = load(last_constants, SCALE, column), load(last_constants, BIAS, column)
    p = load(Matrix(plan.parameter, 0, columns, FLOAT32), 0, column) if stage == HIDDEN else filled(0.0)
    gate_max, activation_max = read_float32(plan.bounds, 0), read_float32(plan.bounds, 1)
    up_max, up_offset = read_float32(plan.bounds, 2), read_float32(plan.bounds, 3)

    target, target_top = chunk.y, chunk.start + top
    if stage == HIDDEN:
        dtype = _read_matmul(plan.down).input.dtype
        target, target_top = Matrix(chunk.scratch + plan.hidden, plan.stride, columns, dtype), top
    elif chunk.pair_slots:
        target, target_top = Matrix(chunk.scratch + plan.outputs, plan.stride, columns, FLOAT32), top
    for row in range(rows):
        value = load(sums, row, 0) * scale + bias
        if gated:
            up = load(sums, rows + row, 0) * up_scale + up_bias
            value = _gated_hidden(plan.activation, value, up, p, gate_max, activation_max, up_max, up_offset)
        elif stage == HIDDEN:
            value = _plain_hidden(plan.activation, value, p)
        store(target, target_top + row, column, value)
        if stage == HIDDEN and chunk.hidden.columns:
            store(chunk.hidden, chunk.start + top + row, column, value)


@inlined
def _combine(chunk: Chunk, left: int) -> None:
    plan, total = chunk.plan, Matrix(chunk.total.address, chunk.total.stride, chunk.total.columns, FLOAT32)
    outputs = Matrix(chunk.scratch + plan.outputs, plan.stride, total.columns, FLOAT32)
    for pair in range(chunk.rows):
        row = read_int64(chunk.pair_rows, chunk.start + pair)
        weight = filled(1.0 if plan.routing_on_input else read_float32(chunk.pair_weights, chunk.start + pair))
        for column in range(left, min(left + COMBINE_COLUMNS, total.columns), PANEL):
            store(total, row, column, load(outputs, pair, column) * weight + load(total, row, column))
