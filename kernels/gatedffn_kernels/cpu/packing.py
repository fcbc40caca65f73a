"""A layer's weights, laid out once in the order that the microkernel reads them.

The columns are cut into panels of PANEL, and a panel holds its whole depth in one run: [panels, depth, PANEL]. In a
gated layer the panels of gate and up alternate, and each pair makes one strip of the output. bfloat16 keeps rows k and
k + 1 in one 32-bit word, [panels, depth/2, PANEL, 2]: a shift or an AND widens either, and the dot product takes both.
Zeros pad the columns to whole panels and the depth to an even number.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatedffn_kernels.activations import Formula
from gatedffn_kernels.arrays import Array, to_array
from gatedffn_kernels.cpu.machine import LINE, PANEL
from gatedffn_kernels.cpu.matrices import DTYPES
from gatedffn_kernels.cpu.vectors import VALUES
from gatedffn_kernels.weights import Projection

LINEAR = -1  # no activation
PARAMETER, SCALE, BIAS = range(3)  # the rows of a panel's constants


class Layer(NamedTuple):
    """What compiled code knows of a packed layer."""

    weights: int  # address
    constants: int  # address of float32 [panels, 3, PANEL]
    dtype: int
    depth: int
    x_stride: int  # bytes for a row of its input in scratch memory
    columns: int
    strip_panels: int  # 2 if gated, else 1
    activation: int


def pack(
    projections: Sequence[Projection], activation: Formula | None = None, parameter: Tensor | None = None
) -> tuple[Layer, tuple[Array, Array]]:
    """Packs [gate, up], [up] or [down]. The arrays are the memory that the layer points into, so they must be kept."""
    first = projections[0].weight
    depth, columns = first.shape
    strips, pair = math.ceil(columns / PANEL), 2 if first.dtype == torch.bfloat16 else 1
    even_depth = depth + depth % 2
    weights = _aligned_zeros((strips, len(projections), even_depth // pair, PANEL, pair), to_array(first).dtype)
    constants = _aligned_zeros((strips, len(projections), 3, PANEL), np.dtype(np.float32))
    constants[:, :, SCALE] = 1
    for index, projection in enumerate(projections):
        for k in range(pair):
            _cut(to_array(projection.weight)[k::pair], weights[:, index, :, :, k])
        for row, values in ((PARAMETER, parameter), (SCALE, projection.scale), (BIAS, projection.bias)):
            if values is not None:
                _cut(to_array(values.float().expand(1, columns)), constants[:, index, row : row + 1])
    layer = Layer(
        weights=weights.ctypes.data,
        constants=constants.ctypes.data,
        dtype=DTYPES.index(first.dtype),
        depth=even_depth,
        x_stride=(math.ceil(4 * even_depth / LINE) | 1) * LINE,  # odd, to spread rows over the cache's sets
        columns=columns,
        strip_panels=len(projections),
        activation=LINEAR if activation is None else VALUES.index(activation),
    )
    return layer, (weights, constants)


def _cut(matrix: Array, panels: Array) -> None:
    """Copies matrix [rows, columns] into panels [⌈columns/PANEL⌉, at least rows, PANEL]."""
    bits = np.dtype(f"u{matrix.itemsize}")  # NumPy copies its own dtypes fastest
    for panel, start in zip(panels.view(bits), range(0, matrix.shape[1], PANEL), strict=True):
        part = matrix.view(bits)[:, start : start + PANEL]
        panel[: part.shape[0], : part.shape[1]] = part


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.zeros(nbytes + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + nbytes].view(dtype).reshape(shape)
