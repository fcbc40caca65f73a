"""Memory as compiled code sees it: matrices of any float dtype, read and written as float32 vectors.

The dtype is a run-time value, so one compiled function serves them all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from gatedffn_kernels.arrays import Array
from gatedffn_kernels.cpu.compiler import inlined, intrinsic, record_type
from gatedffn_kernels.cpu.dtypes import BFLOAT16, ELEMENTS, FLOAT16, FLOAT32, SIZES, rounded, widened
from gatedffn_kernels.cpu.instructions import (
    I8,
    I16,
    I32,
    I64,
    POINTER,
    call,
    constant,
    offset,
    prefetch,
    reserve,
    switch,
)
from gatedffn_kernels.cpu.machine import LINE, PANEL
from gatedffn_kernels.cpu.vectors import FLOATS, VECTOR, WORDS, first_lanes

FRESH = 1 << 25  # bytes; glibc reuses smaller blocks, but maps new pages for each one as large as this


class Matrix(NamedTuple):
    address: int
    stride: int  # bytes from a row to the next
    columns: int
    dtype: int


MATRIX = record_type(Matrix)


def allocate(nbytes: int) -> Array:
    """Bytes that start a cache line. NumPy, unlike torch, asks for huge pages, which are far quicker to touch first."""
    memory = np.empty(nbytes + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + nbytes]


def empty_like(x: Tensor) -> Tensor:
    if x.nbytes < FRESH:
        return torch.empty_like(x)
    return torch.from_numpy(allocate(x.nbytes)).view(x.dtype).view(x.shape)


@inlined
def address_of(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@intrinsic
def ceil_div(typer: Any, count: Any, size: Any) -> tuple[Any, Any]:
    """For a count that is not negative."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.udiv(builder.sub(builder.add(*arguments), I64(1)), arguments[1])

    return types.int64(types.int64, types.int64), emit


@intrinsic
def divide(typer: Any, count: Any, size: Any) -> tuple[Any, Any]:
    """divmod for a count that is not negative. numba's takes twice as long, for Python's rules on signs."""
    kind = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return context.make_tuple(builder, kind, [builder.udiv(*arguments), builder.urem(*arguments)])

    return kind(types.int64, types.int64), emit


def _scalar_reader(stored: Any, result: Any) -> Callable[[int, int], Any]:
    """`read(address, index)` for compiled code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        at = offset(builder, builder.inttoptr(arguments[0], POINTER), arguments[1], stored.bitwidth // 8)
        return context.cast(builder, builder.load(at, typ=context.get_value_type(stored), align=1), stored, result)

    return intrinsic(lambda typer, address, index: (result(types.int64, types.int64), emit))


def _scalar_writer(stored: Any) -> Callable[[int, int, Any], None]:
    """`write(address, index, value)` for compiled code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        at = offset(builder, builder.inttoptr(arguments[0], POINTER), arguments[1], stored.bitwidth // 8)
        builder.store(arguments[2], at, align=1)

    return intrinsic(lambda typer, address, index, value: (types.none(types.int64, types.int64, stored), emit))


read_int32, read_int64 = (_scalar_reader(each, types.int64) for each in (types.int32, types.int64))
read_float32, read_float64 = (_scalar_reader(each, each) for each in (types.float32, types.float64))
write_int32, write_float32 = map(_scalar_writer, (types.int32, types.float32))


@intrinsic
def store_int16(typer: Any, address: Any, vector: Any) -> tuple[Any, Any]:
    """The nearest integers to all PANEL values, which must fit."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        low_bits = builder.fadd(arguments[1], constant(FLOATS, 1.5 * 2**23), flags=("contract",))
        shorts = builder.trunc(builder.bitcast(low_bits, WORDS), ir.VectorType(I16, PANEL))
        builder.store(shorts, builder.inttoptr(arguments[0], POINTER), align=1)

    return types.none(types.int64, VECTOR), emit


@intrinsic
def copy_element(typer: Any, size: Any, source: Any, target: Any) -> tuple[Any, Any]:
    """Of 1, 2 or 4 bytes."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        source, target = (builder.inttoptr(each, POINTER) for each in arguments[1:])

        def copy(kind: ir.IntType) -> None:
            builder.store(builder.load(source, typ=kind, align=1), target, align=1)

        switch(builder, builder.lshr(arguments[0], I64(1)), [partial(copy, each) for each in (I8, I16, I32)])

    return types.none(*[types.int64] * 3), emit


@intrinsic
def prefetch_line(typer: Any, address: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        prefetch(builder, builder.inttoptr(arguments[0], POINTER))

    return types.none(types.int64), emit


@intrinsic
def clear(typer: Any, address: Any, nbytes: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], I8.as_pointer()), arguments[1], 0)

    return types.none(types.int64, types.int64), emit


@intrinsic
def stack(typer: Any, nbytes: Any) -> tuple[Any, Any]:
    """The address of a constant number of bytes on this thread's stack, at the start of a cache line."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.ptrtoint(reserve(builder, nbytes.literal_value), I64)

    return types.int64(nbytes), emit


def _access(builder: ir.IRBuilder, arguments: Sequence[ir.Value], emit: Callable[..., ir.Value]) -> ir.Value:
    """Emits `emit(dtype, pointer, mask)` for each float dtype: with no mask, and with one for the end of a row."""
    (address, stride, columns, dtype), row, column = cgutils.unpack_tuple(builder, arguments[0]), *arguments[1:3]
    start, count = offset(builder, builder.inttoptr(address, POINTER), row, stride), builder.sub(columns, column)

    def case(short: bool, dtype: int) -> ir.Value:
        pointer = offset(builder, start, column, SIZES[dtype])
        return emit(dtype, pointer, first_lanes(builder, count) if short else None)

    def by_dtype(short: bool) -> ir.Value:
        return switch(builder, dtype, [partial(case, short, each) for each in (FLOAT32, FLOAT16, BFLOAT16)])

    return switch(
        builder, builder.icmp_signed("<", count, I64(PANEL)), [partial(by_dtype, each) for each in (False, True)]
    )


@intrinsic
def load(typer: Any, matrix: Any, row: Any, column: Any) -> tuple[Any, Any]:
    """PANEL values from `column` on, with zeros past the row's end."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        def read(dtype: int, pointer: ir.Value, mask: ir.Value | None) -> ir.Value:
            kind = ir.VectorType(ELEMENTS[dtype], PANEL)
            if mask is None:
                return widened(builder, builder.load(pointer, typ=kind, align=1), dtype)
            name = f"llvm.masked.load.v{PANEL}{ELEMENTS[dtype].intrinsic_name}.p0"
            return widened(builder, call(builder, name, kind, pointer, I32(1), mask, kind(None)), dtype)

        return _access(builder, arguments, read)

    return VECTOR(MATRIX, types.int64, types.int64), emit


@intrinsic
def store(typer: Any, matrix: Any, row: Any, column: Any, vector: Any) -> tuple[Any, Any]:
    """Rounds to the nearest value of the matrix's dtype, and stops at the row's end."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        def write(dtype: int, pointer: ir.Value, mask: ir.Value | None) -> None:
            values = rounded(builder, arguments[3], dtype)
            if mask is None:
                builder.store(values, pointer, align=1)
            else:
                name = f"llvm.masked.store.v{PANEL}{ELEMENTS[dtype].intrinsic_name}.p0"
                call(builder, name, ir.VoidType(), values, pointer, I32(1), mask)

        _access(builder, arguments, write)

    return types.none(MATRIX, types.int64, types.int64, VECTOR), emit
