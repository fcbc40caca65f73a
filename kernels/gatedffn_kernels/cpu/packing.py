"""A projection's weights, laid out in the order that the microkernel reads them.

The columns are cut into panels of PANEL, and a panel holds its whole depth in one run of the words that `codes`
describes. A dense FFN counts as one expert. Padding makes whole panels, and a depth of whole steps.

    codes      [experts, panels, words, PANEL]
    scales     [experts, panels, groups, PANEL scales and then PANEL zero points], in their stored dtypes
    constants  [experts, 2, columns]: each column's scale and bias, in float32
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatedffn_kernels.arrays import Array, to_array
from gatedffn_kernels.cpu.codes import CODES, FLOAT_STEP, QUANTIZED_STEP, Format
from gatedffn_kernels.cpu.compiler import compile_entry, inlined, invoke, record_type
from gatedffn_kernels.cpu.machine import LANES, LINE, PANEL
from gatedffn_kernels.cpu.matrices import allocate, ceil_div, clear, copy_element, divide, read_int64, stack
from gatedffn_kernels.cpu.transpose import slab_packers
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.formats import Groups, Projection

SCALE, BIAS = range(2)  # the rows of the constants
BLOCK_BYTES = 512 * PANEL  # of floats, at most 32 KiB; with more, a few tiles no longer hide the reading of the next
LARGEST_GROUP = 128  # of quantised inputs; their int32 sums cannot overflow
SLAB_BYTES = 4 * LANES * PANEL


class Source(NamedTuple):
    """A weight [experts, rows, columns] as it was given. Strides are in bytes."""

    address: int
    rows: int
    size: int  # bytes in an element, which holds two 4-bit codes
    packers: int  # `transpose.slab_packers`'s table
    expert_stride: int
    row_stride: int
    column_stride: int


class Panels(NamedTuple):
    """What compiled code knows of a projection's weights. The first four are addresses."""

    codes: int  # 0 if they are left unpacked
    scales: int
    constants: int
    order: int  # of int32 [experts, d_in]; 0 if the inputs are in their own order
    experts: int
    d_in: int
    columns: int
    panels: int  # of one expert
    depth: int  # d_in, padded
    group: int  # inputs that are summed from zero and then scaled
    groups: int
    input_bytes: int  # as in `Format`
    scale_bytes: int
    source: Source


def format_of(projection: Projection) -> Format:
    code, groups = CODES[projection.format], projection.groups
    return Format(code, groups.scales.dtype, groups.zeros is not None) if groups else Format(code)


def group_of(projection: Projection, format: Format) -> int:
    """Floats are summed in nearly equal blocks, which keeps the rounding error small. Long groups are cut up."""
    if projection.encoding == "float":
        blocks = -(-projection.d_in * format.input_bytes // BLOCK_BYTES)
        return 2 * LANES * -(-projection.d_in // (2 * LANES * blocks))  # whole slabs
    groups = projection.groups
    return gcd(groups.size, LARGEST_GROUP) if groups and groups.size < projection.d_in else LARGEST_GROUP


def pack(projections: Sequence[Projection], formats: Sequence[Format], packed: bool) -> tuple[list[Panels], Array]:
    """The panels, and the memory that they point into. Unless they are `packed`, they point into the weights too."""
    described = list(map(_describe, projections, formats))
    sizes = [_sizes(projection, panels, packed) for projection, panels in zip(projections, described, strict=True)]
    memory = allocate(sum(map(sum, sizes)))  # in one piece, for the sake of huge pages
    if packed:
        torch.from_numpy(memory).zero_()  # on all threads: new pages take longer to fault in than to pack
    address, end, placed = memory.ctypes.data, 0, []
    for projection, format, unplaced, parts in zip(projections, formats, described, sizes, strict=True):
        *starts, end = accumulate(parts, initial=end)
        addresses = [address + start if size else 0 for start, size in zip(starts, parts, strict=True)]
        panels, (_, scales, constants, order) = Panels._make((*addresses, *unplaced[4:])), starts
        _write_constants(projection, format, np.ndarray((panels.experts, 2, panels.columns), "f4", memory, constants))
        if projection.groups:
            _write_scales(projection.groups, panels, memory[scales:])
        if projection.order is not None:
            np.ndarray(projection.order.shape, np.int32, memory, order)[:] = _checked_order(projection.order)
        if packed:
            compiled()(panels)
        placed.append(panels)
    return placed, memory


def _describe(projection: Projection, format: Format) -> Panels:
    """With no addresses yet."""
    weight, d_in, size = projection.weight, projection.d_in, projection.weight.itemsize
    (experts, rows, columns), strides = (1, *weight.shape)[-3:], (0, *weight.stride())[-3:]
    source = Source(weight.data_ptr(), rows, size, slab_packers(format), *[each * size for each in strides])
    depth, group = d_in + -d_in % (FLOAT_STEP if format.code.is_float else QUANTIZED_STEP), group_of(projection, format)
    sizes = (experts, d_in, columns, -(-columns // PANEL), depth, group, -(-depth // group))
    return Panels(0, 0, 0, 0, *sizes, format.input_bytes, format.scale_bytes, source)


def _sizes(projection: Projection, panels: Panels, packed: bool) -> list[int]:
    """Of the codes, scales, constants and order, in whole cache lines."""
    count, order = panels.experts * panels.panels, 0 if projection.order is None else projection.order.nbytes
    codes = count * panels.depth * panels.input_bytes + SLAB_BYTES if packed else 0  # packing and decoding overrun
    scales, constants = count * panels.groups * panels.scale_bytes, 8 * panels.experts * panels.columns
    return [each + -each % LINE for each in (codes, scales, constants, order)]


def _write_constants(projection: Projection, format: Format, constants: Array) -> None:
    constants[:, SCALE] = format.unit if projection.scale is None else to_array(projection.scale) * format.unit
    constants[:, BIAS] = 0 if projection.bias is None else to_array(projection.bias.float())
    if projection.encoding == "fp8":
        _mark_nan(projection.weight, constants)
    if projection.groups and format.scale == torch.float8_e4m3fn:
        _mark_nan(projection.groups.per_output(projection.d_out).scales, constants)


def _mark_nan(e4m3: Tensor, constants: Array) -> None:
    """The microkernel would read e4m3's NaN as ±480, so a column that holds one gets a scale of NaN."""
    bits = to_array(e4m3.view(torch.uint8))
    if bits.max() == 0xFF or bits.view(np.int8).max() == 0x7F:
        np.copyto(constants[:, SCALE], np.nan, where=(bits & 0x7F == 0x7F).any(axis=-2))


def _write_scales(groups: Groups, panels: Panels, memory: Array) -> None:
    """With one for each of the kernel's groups and columns, where the stored ones cover more."""
    records = np.ndarray((panels.experts, panels.panels, panels.groups, panels.scale_bytes), np.uint8, memory)
    row = (np.arange(panels.groups) * panels.group // groups.size).clip(max=groups.scales.shape[-2] - 1)
    column = np.arange(panels.panels * PANEL).clip(max=panels.columns - 1) // groups.width
    start = 0
    for tensor in (each for each in (groups.scales, groups.zeros) if each is not None):
        bits, end = np.dtype(f"u{tensor.itemsize}"), start + PANEL * tensor.itemsize
        stored = to_array(tensor).view(bits)
        for source, target in zip(stored if stored.ndim == 3 else [stored], records[..., start:end], strict=True):
            by_column = source.T[column].take(row, axis=1)  # [panels × PANEL, groups]
            target.view(bits)[:] = by_column.reshape(panels.panels, PANEL, -1).swapaxes(1, 2)
        start = end


def _checked_order(order: Tensor) -> Array:
    indices = to_array(order)
    if indices.min() < 0 or indices.max() >= order.shape[-1]:
        raise InputError(f"the order of the inputs must hold indices from 0 to {order.shape[-1] - 1}")
    return indices


@cache
def compiled() -> Callable[..., None]:
    return compile_entry(_pack_panels, record_type(Panels))


def _pack_panels(weights: Panels) -> None:
    for panel in range(weights.experts * weights.panels):
        pack_block(weights, panel, 0, weights.depth, codes_of(weights, panel))


@inlined
def codes_of(weights: Panels, panel: int) -> int:
    """Panels are numbered through all the experts."""
    return weights.codes + panel * weights.depth * weights.input_bytes


@inlined
def scales_of(weights: Panels, panel: int) -> int:
    return weights.scales + panel * weights.groups * weights.scale_bytes


@inlined
def pack_block(weights: Panels, panel: int, top: int, depth: int, target: int) -> None:
    """Writes the codes of a panel's inputs from `top` on, in as many whole slabs as hold `depth` of them."""
    source, size = weights.source, weights.source.size
    from_columns, from_rows = read_int64(source.packers, 0), read_int64(source.packers, 1)
    expert, strip = divide(panel, weights.panels)
    columns, slab_rows = min(PANEL, weights.columns - strip * PANEL), ceil_div(4 * LANES, size)
    corner = source.address + expert * source.expert_stride + strip * PANEL * source.column_stride
    row = divide(top * weights.input_bytes, PANEL * size)[0]
    for slab in range(target, target + depth * weights.input_bytes, SLAB_BYTES):
        start, rows = corner + row * source.row_stride, min(slab_rows, source.rows - row)
        whole = rows == slab_rows and columns == PANEL
        if whole and source.row_stride == size:
            invoke(from_columns, start, slab, source.column_stride)
        elif whole and source.column_stride == size:
            invoke(from_rows, start, slab, source.row_stride)
        else:
            gathered = stack(SLAB_BYTES)  # [PANEL, slab_rows]
            clear(gathered, SLAB_BYTES)
            for j in range(columns):
                for i in range(rows):
                    element = start + i * source.row_stride + j * source.column_stride
                    copy_element(size, element, gathered + 4 * LANES * j + i * size)
            invoke(from_columns, gathered, slab, 4 * LANES)
        row += slab_rows
