"""Softmax along the last axis, or its gradient y ⊙ (grad − Σ grad ⊙ y), in three passes over each row.

They find the largest x, then the sums, then the result. A shift of grad changes nothing, so it is shifted by its value
at the largest x, which keeps the difference from cancelling where y is nearly 1.
"""

from collections.abc import Callable
from functools import cache
from math import inf, isinf, nan
from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from gatedffn_kernels.cpu.compiler import compile_entry, inlined
from gatedffn_kernels.cpu.dtypes import DTYPES, SIZES
from gatedffn_kernels.cpu.machine import PANEL
from gatedffn_kernels.cpu.matrices import Matrix, ceil_div, empty_like, load, store
from gatedffn_kernels.cpu.threads import parallel
from gatedffn_kernels.cpu.vectors import FLOATS, Traced, exp, filled, lane_sum, largest, traced, where

TASK = 1 << 13  # elements
TEAM_WORK = 1 << 14  # elements; fewer are done before other threads could help
SUM_SPAN = 64 * PANEL  # columns summed in float32 before the sum joins one in float64


def softmax(x: Tensor, grad: Tensor | None) -> Tensor:
    """x is not empty. grad, if the gradient is wanted, has its shape."""
    x, grad = x.contiguous(), None if grad is None else grad.contiguous()
    y, columns = empty_like(x), x.shape[-1]
    upstream = (0, 0) if grad is None else (grad.data_ptr(), DTYPES.index(grad.dtype))
    operands = (x.numel() // columns, columns, x.data_ptr(), y.data_ptr(), DTYPES.index(x.dtype), *upstream)
    compiled()(operands, torch.get_num_threads())
    return y


class Operands(NamedTuple):
    tasks: int
    rows: int
    x: Matrix
    y: Matrix
    grad: Matrix  # its address is 0 if softmax itself is wanted


@cache
def compiled() -> Callable[..., None]:
    return compile_entry(_softmax, types.UniTuple(types.int64, 7), types.int64)


def _softmax(operands: tuple[int, ...], threads: int) -> None:
    rows, columns, x, y, dtype, grad, grad_dtype = operands
    shared = Operands(
        min(rows, ceil_div(rows * columns, TASK)),
        rows,
        Matrix(x, columns * SIZES[dtype], columns, dtype),
        Matrix(y, columns * SIZES[dtype], columns, dtype),
        Matrix(grad, columns * SIZES[grad_dtype], columns, grad_dtype),
    )
    _softmax_rows(shared, (shared.tasks,), threads if rows > 1 and rows * columns >= TEAM_WORK else 1)


@parallel
def _softmax_rows(stage: int, task: int, operands: Operands) -> None:
    x, grad = operands.x, operands.grad
    for row in range(operands.rows * task // operands.tasks, operands.rows * (task + 1) // operands.tasks):
        maxima, pivots = filled(-inf), filled(0.0)
        for column in range(0, x.columns, PANEL):
            values = _load_masked(x, row, column)
            if grad.address:
                pivots = _where_greater(values, maxima, load(grad, row, column), pivots)
            maxima = _where_greater(values, maxima, values, maxima)
        top = largest(maxima)
        pivot = largest(_where_greater(top, maxima, -inf, pivots)) if grad.address else 0.0

        total = weighted = 0.0
        for start in range(0, x.columns, SUM_SPAN):
            totals, weighteds = filled(0.0), filled(0.0)
            for column in range(start, min(start + SUM_SPAN, x.columns), PANEL):
                weights = _weight(_load_masked(x, row, column), top)
                totals = totals + weights
                if grad.address:
                    weighteds = weighteds + weights * (load(grad, row, column) + filled(-pivot))
            total += lane_sum(totals)
            weighted += lane_sum(weighteds) if grad.address else 0.0

        has_limit = not isinf(top) or (top > 0 and total == 1)
        scale, mean = 1 / total if has_limit else nan, weighted / total
        for column in range(0, x.columns, PANEL):
            y = _weight(load(x, row, column), top) * filled(scale)
            if grad.address:
                y = y * (load(grad, row, column) + filled(-pivot) + filled(-mean))
            store(operands.y, row, column, y)


@inlined
def _load_masked(x: Matrix, row: int, column: int) -> Any:
    """With −∞ past the row's end."""
    values = load(x, row, column)
    if column + PANEL > x.columns:
        values = _where_greater(x.columns - column, _lanes(values), values, -inf)
    return values


_lanes = traced(lambda like: Traced(like.builder, FLOATS(list(range(PANEL)))))
_where_greater = traced(lambda left, right, yes, no: where(left > right, yes, no))
_weight = traced(lambda x, top: exp(where(x == top, 0.0, x - top)))  # so that a lone +∞ weighs 1
