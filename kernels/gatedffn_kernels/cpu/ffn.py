"""The fused feed-forward block: hidden = f(x·w_gate) ⊙ (x·w_up) in one pass, then y = hidden·w_down.

Both layers run the same loops over the panels that `packing` describes:

    for each chunk of up to CHUNK_ROWS rows             bounds the scratch memory
      for each strip of PANEL output columns            a task; threads share these
        for each panel of the strip                     gate, then up
          for each block of BLOCK_DEPTH rows of it      stays in cache while the tiles read it, and prefetch the next
            for each tile of up to TILE_ROWS rows       the microkernel
        scale, bias, activation and product             on sums that are still in cache

Each block is summed from zero and then added, which halves the rounding error. One thread computes all of an output,
in one fixed order, so its bits depend on neither the batch nor the threads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from gatedffn_kernels import arrays
from gatedffn_kernels.arrays import Array, to_array, to_tensor
from gatedffn_kernels.cpu.compiler import compile_entry, inlined
from gatedffn_kernels.cpu.machine import BFLOAT16_DOT, LINE, PANEL, TILE_ROWS
from gatedffn_kernels.cpu.matrices import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    SIZES,
    Matrix,
    ceil_div,
    load,
    record_type,
    stack,
    store,
)
from gatedffn_kernels.cpu.microkernel import DOT, multiply_tile
from gatedffn_kernels.cpu.packing import BIAS, LINEAR, PARAMETER, SCALE, Layer, pack
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import VALUES, applier
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.weights import Weights

CHUNK_ROWS = 192
BLOCK_DEPTH = 512
STREAM_AHEAD = 2048  # bytes; how far a lone tile prefetches in the weights that it is reading
TEAM_WORK = 1 << 20  # multiply-adds; a layer with fewer is done before other threads could help
READ_ROWS = 2  # reading a layer's weights takes about as long as multiplying this many rows by them
ROW_BYTES = 4 * PANEL  # of a panel's float32 sums or constants
SUMS_BYTES = 2 * CHUNK_ROWS * ROW_BYTES

INPUT_DTYPES = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, arrays.BFLOAT16: BFLOAT16}


class FFN:
    """One block, packed. It holds no state between calls, so any number of threads may call it at once."""

    def __init__(self, weights: Weights) -> None:
        first = [weights.gate, weights.up] if weights.gate else [weights.up]
        self._up, up_memory = pack(first, weights.activation.value, weights.parameter)
        self._down, down_memory = pack([weights.down])
        self._memory = (*up_memory, *down_memory)
        self._d_model = weights.outline.d_model
        self._forward = _compiled()
        self.nbytes = sum(each.nbytes for each in self._memory)

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        return tuple(map(to_tensor, self.run(to_array(x), hidden)))

    def run(self, x: Array, hidden: bool, threads: int | None = None) -> tuple[Array, ...]:
        """x [rows ≥ 1, d_model] → (y,) or (y, hidden) in x's dtype, with no torch operation and without the GIL.

        `threads` is the most to use; by default, as many as torch does.
        """
        dtype = INPUT_DTYPES.get(x.dtype)
        if dtype is None or x.shape[1:] != (self._d_model,):
            raise InputError(
                f"x is {x.dtype} {list(x.shape)}, but must be float32, float16 or bfloat16 [rows, {self._d_model}]"
            )
        y = np.empty((len(x), self._down.columns), x.dtype)
        h = np.empty((len(x), self._up.columns if hidden else 0), x.dtype)
        scratch = np.empty((min(len(x), CHUNK_ROWS), self._up.x_stride + self._down.x_stride + LINE), np.uint8)
        team = max(1, threads or torch.get_num_threads())
        self._forward(self._up, self._down, x.view(np.uint8), y.view(np.uint8), h.view(np.uint8), scratch, dtype, team)
        return (y, h) if hidden else (y,)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a packed FFN cannot be copied or pickled; build another from its weights")


class Job(NamedTuple):
    """One layer on one chunk of rows."""

    layer: Layer
    method: int
    rows: int
    bands: int  # a task takes one of this many parts of the rows
    x: Matrix
    y: Matrix
    copy: Matrix  # of y, if it has any columns


@cache
def _compiled() -> Callable[..., None]:
    layer, matrix = record_type(Layer), types.Array(types.uint8, 2, "A", readonly=True)
    return compile_entry(_forward, layer, layer, matrix, matrix, matrix, matrix, types.int64, types.int64)


def _forward(
    up: Layer, down: Layer, x: Array, y: Array, hidden: Array, scratch: Array, dtype: int, threads: int
) -> None:
    """x, y and hidden are the bytes of matrices of `dtype`. hidden has no columns if it is not wanted."""
    dot = BFLOAT16_DOT and dtype == BFLOAT16 and up.dtype == BFLOAT16
    method, inner_dtype = (DOT, BFLOAT16) if dot else (up.dtype, FLOAT32)
    chunk = ceil_div(len(x), ceil_div(len(x), CHUNK_ROWS))
    staged = Matrix(ceil_div(np.int64(scratch.ctypes.data), LINE) * LINE, up.x_stride, up.depth, inner_dtype)
    h = Matrix(staged.address + chunk * staged.stride, down.x_stride, up.columns, inner_dtype)
    nothing = Matrix(0, 0, 0, dtype)
    for start in range(0, len(x), chunk):
        rows, source = min(chunk, len(x) - start), _rows_from(x, start, dtype)
        for row in range(rows):
            for column in range(0, source.columns, PANEL):
                store(staged, row, column, load(source, row, column))
            if down.depth > up.columns:  # the padding of an odd depth must not hold a NaN
                store(Matrix(h.address, h.stride, down.depth, inner_dtype), row, up.columns, load(nothing, 0, 0))
        _project(up, method, rows, staged, h, _rows_from(hidden, start, dtype), threads)
        _project(down, method, rows, h, _rows_from(y, start, dtype), nothing, threads)


@inlined
def _rows_from(array: Array, start: int, dtype: int) -> Matrix:
    stride = array.strides[0]
    return Matrix(np.int64(array.ctypes.data) + start * stride, stride, array.shape[1] // SIZES[dtype], dtype)


@inlined
def _project(layer: Layer, method: int, rows: int, x: Matrix, y: Matrix, copy: Matrix, threads: int) -> None:
    strips = ceil_div(layer.columns, PANEL)
    team = threads if (rows + READ_ROWS) * layer.depth * strips * layer.strip_panels * PANEL >= TEAM_WORK else 1
    bands = 1 if strips >= 8 * team else max(1, min(team, rows // (2 * TILE_ROWS)))
    _compute_strips(bands * strips, Job(layer, method, rows, bands, x, y, copy), team)


@parallel
def _compute_strips(task: int, job: Job) -> None:
    layer = job.layer
    band, strip = divmod(task, ceil_div(layer.columns, PANEL))
    top, bottom = job.rows * band // job.bands, job.rows * (band + 1) // job.bands
    rows, panel = bottom - top, strip * layer.strip_panels
    sums = Matrix(stack(SUMS_BYTES), ROW_BYTES, PANEL, FLOAT32)  # [strip_panels × rows, PANEL]
    for side in range(layer.strip_panels):
        _multiply(job, top, rows, panel + side, sums.address + side * rows * ROW_BYTES)

    constants = Matrix(layer.constants + panel * 3 * ROW_BYTES, ROW_BYTES, PANEL, FLOAT32)
    for row in range(rows):
        y = load(sums, row, 0) * load(constants, SCALE, 0) + load(constants, BIAS, 0)
        if layer.activation != LINEAR:
            y = _activate(layer.activation, y, load(constants, PARAMETER, 0))
        if layer.strip_panels == 2:
            up = load(sums, rows + row, 0) * load(constants, 3 + SCALE, 0) + load(constants, 3 + BIAS, 0)
            y = y * up
        store(job.y, top + row, strip * PANEL, y)
        if job.copy.columns:
            store(job.copy, top + row, strip * PANEL, y)


_activate = applier(VALUES)


@inlined
def _multiply(job: Job, top: int, rows: int, panel: int, sums: int) -> None:
    """sums [rows, PANEL] = x[top : top + rows]·panel"""
    layer, x = job.layer, job.x
    row_bytes = PANEL * SIZES[layer.dtype]
    tiles = ceil_div(rows, TILE_ROWS)
    height, taller = divmod(rows, tiles)  # 13 rows go as 5 + 4 + 4, since a tile of 1 would idle
    block = 2 * ceil_div(layer.depth, 2 * ceil_div(layer.depth, BLOCK_DEPTH))
    pace = ceil_div(LINE, tiles)
    for k in range(0, layer.depth, block):
        depth = min(block, layer.depth - k)
        weights = layer.weights + (panel * layer.depth + k) * row_bytes
        ahead = weights + (STREAM_AHEAD if tiles == 1 else depth * row_bytes)
        for tile in range(tiles):
            row = tile * height + min(tile, taller)
            x_tile = x.address + (top + row) * x.stride + k * SIZES[x.dtype]
            multiply_tile(
                job.method,
                height + (tile < taller),
                x_tile,
                x.stride,
                weights,
                depth,
                sums + row * ROW_BYTES,
                k > 0,
                ahead,
                pace,
            )
            ahead += depth * row_bytes // LINE * pace
