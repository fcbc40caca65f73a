"""The fused feed-forward block: hidden = f(x·w_gate) ⊙ (x·w_up) in one pass, then y = hidden·w_down.

Both layers run the same loops over the panels that `packing` describes:

    for each chunk of up to CHUNK_ROWS rows             bounds the scratch memory
      for each strip of PANEL output columns            a task; threads share these
        for each panel of the strip                     gate, then up
          for each block of up to BLOCK_BYTES           stays in cache as the tiles read it and prefetch the next
            for each tile of up to TILE_ROWS rows       the microkernel
        scale, bias, activation and product             on sums that are still in cache

Each block is summed from zero and then added, which keeps the rounding error small. One thread computes all of an
output, in one fixed order, so its bits depend on neither the batch nor the threads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from gatedffn_kernels import arrays, formulas
from gatedffn_kernels.arrays import Array, to_array, to_tensor
from gatedffn_kernels.cpu.compiler import compile_entry, inlined, record_type
from gatedffn_kernels.cpu.dtypes import BFLOAT16, FLOAT16, FLOAT32, SIZES
from gatedffn_kernels.cpu.machine import BFLOAT16_DOT, LANES, LINE, PAIRS_PANELS, PANEL, TILE_ROWS
from gatedffn_kernels.cpu.matrices import Matrix, address_of, ceil_div, load, stack, store
from gatedffn_kernels.cpu.microkernel import DOT, multiply_tile
from gatedffn_kernels.cpu.packing import BIAS, LINEAR, SCALE, Layer, block_address, describe, even, pack, pack_block
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import VALUES, applier
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.weights import Weights

CHUNK_ROWS = 192
BLOCK_BYTES = 512 * PANEL  # at most 32 KiB; with larger blocks, a few tiles no longer hide the reading of the next
STREAM_AHEAD = 8192  # bytes; how far a lone tile prefetches in the weights that it is reading
TEAM_WORK = 1 << 21  # multiply-adds; fewer are done before other threads could help
READ_ROWS = 2  # reading the weights takes about as long as multiplying this many rows by them

ROW_BYTES = 4 * PANEL  # of a panel, in float32
SUMS_BYTES = 2 * CHUNK_ROWS * ROW_BYTES

INPUT_DTYPES = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, arrays.BFLOAT16: BFLOAT16}


def unsupported(weights: Weights) -> str | None:
    if weights.experts or weights.clamps:
        return "it has no kernel for mixtures or clamps"
    plain = all(each.groups is None and each.order is None for each in weights.projections)
    if not plain or weights.spec.format not in ("float32", "bfloat16", "float16", "int8"):
        return f"it has no kernel for {weights.spec.format}"
    return None


class FFN:
    """One block. It holds no state between calls, so any number of threads may call it at once.

    Weights that serve only one call are better left with `packed=False`. They are then read where they lie, and each
    block of them is packed into the cache just before it is multiplied.
    """

    def __init__(self, weights: Weights, packed: bool = True) -> None:
        sides = [weights.gate, weights.up] if weights.gate else [weights.up]
        self._up, up_constants = describe(sides, weights.activation.value, weights.parameter)
        self._down, down_constants = describe([weights.down])
        self._memory: list[Array | Weights] = [up_constants, down_constants]  # that the layers point into
        if packed:
            (self._up, up_panels), (self._down, down_panels) = pack(self._up), pack(self._down)
            self._memory += [up_panels, down_panels]
        else:
            self._memory.append(weights)
        self._scratch_row = 4 * (self._up.depth + self._down.depth) + 5 * LINE  # two of `_stride`, and alignment
        self._forward = compiled()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._memory)

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        return tuple(map(to_tensor, self.run(to_array(x), hidden)))

    def run(self, x: Array, hidden: bool, threads: int | None = None) -> tuple[Array, ...]:
        """Contiguous x [rows ≥ 1, d_model] → (y,) or (y, hidden) in x's dtype, with no torch operation.

        It computes without the GIL, on at most `threads` threads: by default, as many as torch uses.
        """
        up, down, dtype = self._up, self._down, INPUT_DTYPES.get(x.dtype)
        if dtype is None or x.shape[1:] != (up.depth,):
            raise InputError(
                f"x is {x.dtype} {list(x.shape)}, but must be float32, float16 or bfloat16 [rows, {up.depth}]"
            )
        rows = len(x)
        y, h = np.empty((rows, down.columns), x.dtype), np.empty((rows, up.columns if hidden else 0), x.dtype)
        scratch = np.empty((min(rows, CHUNK_ROWS), self._scratch_row), np.uint8)
        team = threads or torch.get_num_threads()
        self._forward(up, down, x.view(np.uint8), y.view(np.uint8), h.view(np.uint8), scratch, dtype, team)
        return (y, h) if hidden else (y,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FFN":
        """It never changes, and a copy's layers would point into the original's memory."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an FFN is packed for this CPU and process, so it cannot be pickled; save its weights")


class Job(NamedTuple):
    """One layer on one chunk of rows."""

    tasks: int
    span: int  # a task takes this many strips,
    bands: int  # and one of this many parts of the rows
    layer: Layer
    method: int
    rows: int
    x: Matrix
    y: Matrix
    copy: Matrix  # of y, if it has any columns


@cache
def compiled() -> Callable[..., None]:
    layer, matrix = record_type(Layer), types.Array(types.uint8, 2, "A", readonly=True)
    return compile_entry(_forward, layer, layer, matrix, matrix, matrix, matrix, types.int64, types.int64)


def _forward(
    up: Layer, down: Layer, x: Array, y: Array, hidden: Array, scratch: Array, dtype: int, threads: int
) -> None:
    """x, y and hidden are the bytes of matrices of `dtype`. hidden has no columns if it is not wanted."""
    dot = BFLOAT16_DOT and dtype == BFLOAT16 and up.dtype == BFLOAT16
    method, operand = (DOT, BFLOAT16) if dot else (up.dtype, FLOAT32)  # and the dtype that it takes rows in
    chunk = ceil_div(len(x), ceil_div(len(x), CHUNK_ROWS))
    converted = Matrix(ceil_div(address_of(scratch), LINE) * LINE, _stride(up.depth), even(up.depth), operand)
    h = Matrix(converted.address + chunk * converted.stride, _stride(down.depth), down.depth, operand)
    nothing = Matrix(0, 0, 0, dtype)
    for start in range(0, len(x), chunk):
        rows, source = min(chunk, len(x) - start), _rows_from(x, start, dtype)
        if dtype != operand or up.depth & 1:
            for row in range(rows):
                for column in range(0, up.depth, PANEL):
                    store(converted, row, column, load(source, row, column))
            source = converted
        if down.depth & 1:  # the microkernel reads one column more, and a NaN left there would spread
            for row in range(rows):
                store(Matrix(h.address, h.stride, down.depth + 1, operand), row, down.depth, load(nothing, 0, 0))
        work = (rows + READ_ROWS) * (up.sides * up.depth + down.columns) * up.columns
        team = max(1, threads) if work >= TEAM_WORK else 1
        to_hidden = _job(up, method, rows, source, h, _rows_from(hidden, start, dtype), team)
        to_y = _job(down, method, rows, h, _rows_from(y, start, dtype), nothing, team)
        _compute_strips((to_hidden, to_y), team)


@inlined
def _stride(columns: int) -> int:
    """An odd number of cache lines, which spreads the rows over the cache's sets."""
    return (ceil_div(4 * columns, LINE) | 1) * LINE


@inlined
def _rows_from(array: Array, start: int, dtype: int) -> Matrix:
    stride = array.strides[0]
    return Matrix(address_of(array) + start * stride, stride, array.shape[1] // SIZES[dtype], dtype)


@inlined
def _job(layer: Layer, method: int, rows: int, x: Matrix, y: Matrix, copy: Matrix, threads: int) -> Job:
    """Each band reads all the weights, so the rows are cut only when the strips are too few to share out evenly."""
    strips = ceil_div(layer.columns, PANEL)
    bands = max(1, min(threads, rows // (2 * TILE_ROWS))) if strips < 8 * threads and layer.panels else 1
    span = 2 // layer.sides if PAIRS_PANELS and rows == 1 else 1
    return Job(bands * ceil_div(strips, span), span, bands, layer, method, rows, x, y, copy)


@parallel
def _compute_strips(task: int, job: Job) -> None:
    layer = job.layer
    band, group = divmod(task, job.tasks // job.bands)
    top, bottom = job.rows * band // job.bands, job.rows * (band + 1) // job.bands
    rows, first = bottom - top, group * job.span
    strips = min(job.span, ceil_div(layer.columns, PANEL) - first)
    panels, sums = strips * layer.sides, stack(SUMS_BYTES)  # [panels × rows, PANEL]
    paired = PAIRS_PANELS and rows == 1 and panels == 2 and layer.panels != 0
    for panel in range(1 if paired else panels):
        _multiply(job, top, rows, first * layer.sides + panel, paired, sums + panel * rows * ROW_BYTES)
    for strip in range(strips):
        _finish(job, top, rows, (first + strip) * PANEL, sums + strip * layer.sides * rows * ROW_BYTES)


@inlined
def _finish(job: Job, top: int, rows: int, column: int, address: int) -> None:
    """From a strip's sums [sides × rows, PANEL] to its outputs."""
    layer, sums = job.layer, Matrix(address, ROW_BYTES, PANEL, FLOAT32)
    constants = Matrix(layer.constants, 4 * layer.columns, layer.columns, FLOAT32)
    scale, bias = load(constants, SCALE, column), load(constants, BIAS, column)
    last = 2 * (layer.sides - 1)
    up_scale, up_bias = load(constants, last + SCALE, column), load(constants, last + BIAS, column)
    p = load(constants, last + 2, column)
    for row in range(rows):
        y = load(sums, row, 0) * scale + bias
        if layer.activation != LINEAR:
            y = _unless_overflowed(0, y, _activate(layer.activation, y, p))
        if layer.sides == 2:
            y = y * (load(sums, rows + row, 0) * up_scale + up_bias)
        store(job.y, top + row, column, y)
        if job.copy.columns:
            store(job.copy, top + row, column, y)


_activate, _unless_overflowed = applier(VALUES), applier([formulas.unless_overflowed])


@inlined
def _multiply(job: Job, top: int, rows: int, panel: int, paired: bool, sums: int) -> None:
    """sums [rows, PANEL] = x[top : top + rows]·panel; and if `paired`, the same for the next panel."""
    layer, x = job.layer, job.x
    tiles = ceil_div(rows, TILE_ROWS)
    height, taller = divmod(rows, tiles)  # 13 rows go as 5 + 4 + 4, since a tile of 1 would idle
    blocks = ceil_div(layer.depth * PANEL * SIZES[layer.dtype], BLOCK_BYTES)
    block_depth = 2 * LANES * ceil_div(layer.depth, 2 * LANES * blocks)  # nearly equal, in whole squares for packing
    apart = block_address(layer, 1, 0) - block_address(layer, 0, 0) if paired else 0
    for k in range(0, layer.depth, block_depth):
        depth = min(block_depth, even(layer.depth) - k)
        if layer.panels:
            block = block_address(layer, panel, k)
        else:
            block = stack(BLOCK_BYTES)
            pack_block(layer, panel, k, depth, block)
        nbytes = depth * PANEL * SIZES[layer.dtype]
        ahead, share = block + (nbytes if tiles > 1 and layer.panels else STREAM_AHEAD), nbytes // tiles
        for tile in range(tiles):
            row, tile_rows = tile * height + min(tile, taller), height + (tile < taller)
            x_tile, tile_sums = x.address + (top + row) * x.stride + k * SIZES[x.dtype], sums + row * ROW_BYTES
            multiply_tile(job.method, tile_rows, x_tile, x.stride, block, apart, depth, tile_sums, k > 0, ahead, tiles)
            ahead += share
