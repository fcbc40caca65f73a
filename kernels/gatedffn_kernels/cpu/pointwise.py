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
from gatedffn_kernels.cpu.machine import PANEL
from gatedffn_kernels.cpu.matrices import DTYPES, FLOAT32, Matrix, ceil_div, load, store
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import FORMULAS, applier

TASK = 1 << 13  # elements
TEAM_WORK = 1 << 14  # elements; fewer are done before other threads could help


def warm_up() -> None:
    """Compiles all that `elementwise` can need, or loads it from the cache."""
    _compiled()


def elementwise(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
    y = torch.empty_like(x)
    first, second = (*(each.data_ptr() for each in factors), 0, 0)[:2]
    job = (FORMULAS.index(formula), DTYPES.index(x.dtype), x.numel(), x.data_ptr(), first, second, y.data_ptr())
    values = p.numpy(force=True).ravel()
    _compiled()(job, values, np.empty(values.size + PANEL, np.float32), torch.get_num_threads())
    return y


class Job(NamedTuple):
    formula: int
    dtype: int
    count: int  # type: ignore[assignment]
    x: int  # this and the rest are addresses; a missing factor's is 0
    first: int
    second: int
    y: int
    p: int  # float32 [channels + PANEL], wrapping around, so that a vector can start at any channel
    channels: int


@cache
def _compiled() -> Callable[..., None]:
    return compile_entry(_map, types.UniTuple(types.int64, 7), types.float64[::1], types.float32[::1], types.int64)


def _map(operands: tuple[int, ...], p: Array, wrapped: Array, threads: int) -> None:
    formula, dtype, count, x, first, second, y = operands
    for index in range(len(wrapped)):
        wrapped[index] = p[index] if index < len(p) else wrapped[index - len(p)]
    job = Job(formula, dtype, count, x, first, second, y, np.int64(wrapped.ctypes.data), len(p))
    _map_parts(ceil_div(count, TASK), job, threads if count >= TEAM_WORK else 1)


@parallel
def _map_parts(task: int, job: Job) -> None:
    x, y = Matrix(job.x, 0, job.count, job.dtype), Matrix(job.y, 0, job.count, job.dtype)
    first, second = Matrix(job.first, 0, job.count, job.dtype), Matrix(job.second, 0, job.count, job.dtype)
    p = Matrix(job.p, 0, job.channels + PANEL, FLOAT32)
    channel, advance = task * TASK % job.channels, PANEL % job.channels
    for index in range(task * TASK, min((task + 1) * TASK, job.count), PANEL):
        value = _apply(job.formula, load(x, 0, index), load(p, 0, channel))
        if job.first:
            value = value * load(first, 0, index)
        if job.second:
            value = value * load(second, 0, index)
        store(y, 0, index, value)
        channel += advance - (job.channels if channel + advance >= job.channels else 0)


_apply = applier(FORMULAS)
