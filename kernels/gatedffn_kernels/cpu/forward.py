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

from numba import types

from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import compile_entry, inlined, invoke, on_stack, reader
from gatedffn_kernels.cpu.dtypes import FLOAT32, SIZES
from gatedffn_kernels.cpu.machine import LINE, PANEL
from gatedffn_kernels.cpu.matrices import (
    Matrix,
    address_of,
    ceil_div,
    clear,
    load,
    read_int32,
    stack,
    store,
    write_int32,
)
from gatedffn_kernels.cpu.routing import Pairs
from gatedffn_kernels.cpu.stages import (
    CHUNK_ROWS,
    COMBINE_COLUMNS,
    Chunk,
    Operands,
    Plan,
    Stages,
    bands_of,
    read_matmul,
    strips_of,
)
from gatedffn_kernels.cpu.threads import parallel

TEAM_WORK = 1 << 21  # multiply-adds; fewer are done before other threads could help
READ_ROWS = 2  # reading the weights takes about as long as multiplying this many rows by them
TEAM_COPY = 1 << 13  # elements of x; fewer are copied before other threads could help
STARTS_BYTES = 4 * (CHUNK_ROWS + 1)

_read_plan = reader(Plan)


@cache
def compiled() -> Callable[..., None]:
    matrix, integer = types.Array(types.uint8, 2, "A", readonly=True), types.int64
    return compile_entry(_forward, integer, integer, types.UniTuple(integer, 4), *[matrix] * 4, integer, integer)


def _forward(
    address: int, expert: int, pairs: Pairs, x: Array, y: Array, hidden: Array, scratch: Array, dtype: int, threads: int
) -> None:
    """`address` is a Plan's. x, y and hidden are the bytes of matrices of `dtype`.

    A dense call has an `expert`, and only a count in `pairs`. The scratch memory holds a chunk's pairs, and then a
    mixture's y in float32.
    """
    plan, starts, (count, pair_rows, slots, weights) = _read_plan(address), stack(STARTS_BYTES), pairs
    up, down, gated = read_matmul(plan.up), read_matmul(plan.down), plan.first != plan.up
    d_model, d_ff, d_out = up.weights.d_in, up.weights.columns, down.weights.columns
    memory, total_rows = ceil_div(address_of(scratch), LINE) * LINE, len(y) if slots else 0
    total = Matrix(memory + min(count, CHUNK_ROWS) * plan.stride, 4 * d_out, d_out, FLOAT32)
    operands = Operands(_matrix(x, dtype), _matrix(y, dtype), _matrix(hidden, dtype), total)
    clear(total.address, total_rows * total.stride)
    start = 0
    while start < count:
        rows, segments = _cut_segments(slots, start, count, starts)
        work = (rows + READ_ROWS * segments) * ((1 + gated) * d_model + d_out) * d_ff
        team = max(1, threads) if work >= TEAM_WORK else 1
        chunk = Chunk(plan, memory, start, rows, segments, starts, team, expert, pair_rows, slots, weights, operands)
        shared, copies = (plan.stages, on_stack(chunk)), rows
        if rows * d_model < TEAM_COPY:  # then threads that are slow to wake hold nothing up
            _run_stages(shared, (rows, 0, 0, 0, 0), 1)
            copies = 0
        tasks = (
            copies,
            segments * bands_of(chunk, up) * strips_of(up, gated),
            rows * down.input.prepare,
            segments * bands_of(chunk, down) * strips_of(down, False),
            ceil_div(d_out, COMBINE_COLUMNS) if slots else 0,
        )
        _run_stages(shared, tasks, team)
        start += rows
    for row in range(total_rows):
        for column in range(0, d_out, PANEL):
            store(operands.y, row, column, load(total, row, column))


@inlined
def _matrix(array: Array, dtype: int) -> Matrix:
    return Matrix(address_of(array), array.strides[0], array.shape[1] // SIZES[dtype], dtype)


@inlined
def _cut_segments(slots: int, start: int, count: int, starts: int) -> tuple[int, int]:
    """The next chunk's pairs and segments. Only an expert with too many pairs for any chunk is cut, in equal parts."""
    rows = segments = 0
    write_int32(starts, 0, 0)
    while start + rows < count:
        first = start + rows
        end = first + 1 if slots else count
        while end < count and read_int32(slots, end) == read_int32(slots, first):
            end += 1
        size = ceil_div(end - first, ceil_div(end - first, CHUNK_ROWS))
        if rows + size > CHUNK_ROWS:
            break
        rows, segments = rows + size, segments + 1
        write_int32(starts, segments, rows)
    return rows, segments


@parallel
def _run_stages(stage: int, task: int, shared: tuple[Stages, int]) -> None:
    routines, chunk = shared
    invoke(routines[stage], stage, task, chunk)
