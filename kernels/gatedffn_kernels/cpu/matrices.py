"""Memory as compiled code sees it: matrices of any float dtype, read and written as float32 vectors.

The dtype is a run-time value, so one compiled function serves them all.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import inlined, intrinsic
from gatedffn_kernels.cpu.instructions import F32, I8, I16, I32, I64, POINTER, constant, offset, reserve, switch
from gatedffn_kernels.cpu.machine import LINE, PANEL
from gatedffn_kernels.cpu.vectors import FLOATS, VECTOR, WORDS

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)  # compiled code knows a dtype by its place here
FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
SIZES = tuple(each.itemsize for each in DTYPES)
ELEMENTS = (F32, ir.HalfType(), I16, I8)
HUGE = 1 << 22  # bytes; the least for which NumPy asks for huge pages


class Matrix(NamedTuple):
    address: int
    stride: int  # bytes from a row to the next
    columns: int
    dtype: int


def allocate(nbytes: int) -> Array:
    """Bytes that start a cache line. NumPy, unlike torch, asks for huge pages, which are far quicker to touch first."""
    memory = np.empty(nbytes + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + nbytes]


def empty_like(x: Tensor) -> Tensor:
    if x.nbytes < HUGE:
        return torch.empty_like(x)
    return torch.from_numpy(allocate(x.nbytes)).view(x.dtype).view(x.shape)


@inlined
def address_of(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@inlined
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def load(matrix: Matrix, row: int, column: int) -> Any:
    """PANEL values from `column` on, with zeros past the row's end."""
    return _load(matrix.address + row * matrix.stride, column, matrix.columns - column, matrix.dtype)


@inlined
def store(matrix: Matrix, row: int, column: int, vector: Any) -> None:
    """Rounds to the nearest value of the matrix's dtype, and stops at the row's end."""
    _store(matrix.address + row * matrix.stride, column, matrix.columns - column, matrix.dtype, vector)


@intrinsic
def load_float64(typer: Any, address: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.load(builder.inttoptr(arguments[0], POINTER), typ=ir.DoubleType())

    return types.float64(types.int64), emit


@intrinsic
def stack(typer: Any, nbytes: Any) -> tuple[Any, Any]:
    """The address of a constant number of bytes on this thread's stack, at the start of a cache line."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.ptrtoint(reserve(builder, nbytes.literal_value), I64)

    return types.int64(nbytes), emit


def read(builder: ir.IRBuilder, pointer: ir.Value, dtype: int, count: int) -> ir.Value:
    """Emits a load of `count` values, widened exactly to float32."""
    stored = builder.load(pointer, typ=ir.VectorType(ELEMENTS[dtype], count), align=1)
    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), constant(words, 16)), floats)
    return builder.sitofp(stored, floats) if dtype == INT8 else builder.fpext(stored, floats)


def _rounded(builder: ir.IRBuilder, vector: ir.Value, dtype: int) -> ir.Value:
    narrow = ir.VectorType(ELEMENTS[dtype], PANEL)
    if dtype != BFLOAT16:
        return builder.fptrunc(vector, narrow)
    bits, sixteen = builder.bitcast(vector, WORDS), constant(WORDS, 16)
    odd = builder.and_(builder.lshr(bits, sixteen), constant(WORDS, 1))  # ties go to even
    nearest = builder.add(builder.add(bits, constant(WORDS, 0x7FFF)), odd)
    nan = builder.fcmp_unordered("uno", vector, vector)  # whose carry could reach the exponent
    return builder.trunc(builder.lshr(builder.select(nan, constant(WORDS, 0x7FC00000), nearest), sixteen), narrow)


def _span(builder: ir.IRBuilder, row: ir.Value, column: ir.Value, count: ir.Value, dtype: ir.Value) -> tuple[Any, ...]:
    """Where the values lie, how many bytes they take, and whether they are too few to fill a vector."""
    size = builder.select(builder.icmp_signed("==", dtype, I64(FLOAT32)), I64(4), I64(2))
    pointer = offset(builder, builder.inttoptr(row, POINTER), column, size)
    return pointer, builder.mul(count, size), builder.icmp_signed("<", count, I64(PANEL))


@intrinsic
def _load(typer: Any, row: Any, column: Any, count: Any, dtype: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        pointer, nbytes, short = _span(builder, *arguments)
        padded = reserve(builder, 4 * PANEL)
        with builder.if_then(short, likely=False):
            builder.store(constant(FLOATS, 0), padded)
            cgutils.raw_memcpy(builder, padded, pointer, nbytes, 1)
        source = builder.select(short, padded, pointer)
        return switch(builder, arguments[3], [partial(read, builder, source, each, PANEL) for each in range(INT8)])

    return VECTOR(*[types.int64] * 4), emit


@intrinsic
def _store(typer: Any, row: Any, column: Any, count: Any, dtype: Any, vector: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        pointer, nbytes, short = _span(builder, *arguments[:4])
        padded = reserve(builder, 4 * PANEL)
        target = builder.select(short, padded, pointer)

        def write(dtype: int) -> None:
            builder.store(_rounded(builder, arguments[4], dtype), target, align=1)

        switch(builder, arguments[3], [partial(write, each) for each in range(INT8)])
        with builder.if_then(short, likely=False):
            cgutils.raw_memcpy(builder, pointer, padded, nbytes, 1)

    return types.none(*[types.int64] * 4, VECTOR), emit
