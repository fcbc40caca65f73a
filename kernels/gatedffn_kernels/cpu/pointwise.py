"""An activation or derivative times up to two factors, in one pass over memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from gatedffn_kernels.activations import Formula
from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import compile_entry
from gatedffn_kernels.cpu.dtypes import DTYPES, FLOAT32
from gatedffn_kernels.cpu.machine import PANEL
from gatedffn_kernels.cpu.matrices import Matrix, address_of, ceil_div, empty_like, load, read_float64, store
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import FORMULAS, traced_over

TASK = 1 << 14  # elements
TEAM_WORK = 1 << 15  # elements; fewer are done before other threads could help


def elementwise(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
    y, p = empty_like(x), (p if p.is_cpu else p.cpu()).contiguous()
    first, second = factors[0].data_ptr() if factors else 0, factors[1].data_ptr() if len(factors) > 1 else 0
    operands = (FORMULAS.index(formula), DTYPES.index(x.dtype), x.numel(), x.data_ptr(), first, second, y.data_ptr())
    compiled()(operands, p.data_ptr(), np.empty(p.numel() + PANEL, np.float32), torch.get_num_threads())
    return y


class Operands(NamedTuple):
    formula: int
    x: Matrix  # one long row, like the next three
    first: Matrix  # a missing factor's address is 0
    second: Matrix
    y: Matrix
    p: Matrix  # [channels + PANEL], wrapping around, so that a vector can start at any channel


@cache
def compiled() -> Callable[..., None]:
    return compile_entry(_map, types.UniTuple(types.int64, 7), types.int64, types.float32[::1], types.int64)


def _map(operands: tuple[int, ...], p: int, wrapped: Array, threads: int) -> None:
    formula, dtype, count, x, first, second, y = operands
    channels = len(wrapped) - PANEL
    for channel in range(channels):
        for index in range(channel, len(wrapped), channels):
            wrapped[index] = read_float64(p, channel)
    shared = Operands(
        formula,
        Matrix(x, 0, count, dtype),
        Matrix(first, 0, count, dtype),
        Matrix(second, 0, count, dtype),
        Matrix(y, 0, count, dtype),
        Matrix(address_of(wrapped), 0, len(wrapped), FLOAT32),
    )
    _map_parts(shared, (ceil_div(count, TASK),), threads if count >= TEAM_WORK else 1)


@parallel
def _map_parts(stage: int, task: int, operands: Operands) -> None:
    channels = operands.p.columns - PANEL
    channel, advance = task * TASK % channels, PANEL % channels
    for index in range(task * TASK, min((task + 1) * TASK, operands.x.columns), PANEL):
        value = _apply(operands.formula, load(operands.x, 0, index), load(operands.p, 0, channel))
        if operands.first.address:
            value = value * load(operands.first, 0, index)
        if operands.second.address:
            value = value * load(operands.second, 0, index)
        store(operands.y, 0, index, value)
        channel += advance - (channels if channel + advance >= channels else 0)


_apply = traced_over(FORMULAS)
