"""The dtypes that values are stored in, and the instructions that turn vectors of them into float32 and back."""

from functools import partial

import torch
from llvmlite import ir

from gatedffn_kernels.cpu.instructions import BF16, F32, I1, I16, I32, call, constant, switch
from gatedffn_kernels.cpu.machine import BFLOAT16_DOT, FLOAT16_CONVERSIONS

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # compiled code knows a dtype by its place here
FLOAT32, FLOAT16, BFLOAT16 = range(3)
SIZES = tuple(each.itemsize for each in DTYPES)
ELEMENTS = (F32, I16, I16)

EXPONENT_GAP = 127 - 15  # between the biases of float32 and float16
SUBNORMAL = 1 << 4 | 1 << 7  # LLVM's classes, negative and positive


def widened(builder: ir.IRBuilder, stored: ir.Value, dtype: int) -> ir.Value:
    """Emits the exact float32 values of a vector of ELEMENTS[dtype]."""
    floats, words, halves = (ir.VectorType(each, stored.type.count) for each in (F32, I32, ir.HalfType()))
    if dtype == FLOAT32:
        return stored
    if dtype == FLOAT16 and FLOAT16_CONVERSIONS:
        return builder.fpext(builder.bitcast(stored, halves), floats)
    bits = builder.shl(builder.zext(stored, words), constant(words, 16))
    if dtype == FLOAT16:
        sign = builder.and_(bits, constant(words, 1 << 31))
        unscaled = builder.bitcast(builder.lshr(builder.xor(bits, sign), constant(words, 3)), floats)
        size = builder.fmul(unscaled, constant(floats, 2.0**EXPONENT_GAP))
        special = builder.fcmp_ordered(">=", size, constant(floats, 2.0**16))  # ∞ or NaN
        upper = builder.select(special, builder.or_(sign, constant(words, 0x7F800000)), sign)
        bits = builder.or_(builder.bitcast(size, words), upper)
    return builder.bitcast(bits, floats)


def rounded(builder: ir.IRBuilder, vector: ir.Value, dtype: int) -> ir.Value:
    """Emits the nearest values of a float dtype, as a vector of ELEMENTS[dtype]."""
    count = vector.type.count

    def natively(kind: ir.Type) -> ir.Value:
        return builder.bitcast(builder.fptrunc(vector, ir.VectorType(kind, count)), ir.VectorType(I16, count))

    if dtype == FLOAT32:
        return vector
    if dtype == FLOAT16 and FLOAT16_CONVERSIONS:
        return natively(ir.HalfType())
    by_bits = partial(_rounded_by_bits, builder, vector, dtype)
    if dtype == BFLOAT16 and BFLOAT16_DOT:  # that CPU's conversion would make zeros of subnormal numbers
        lanes = call(builder, f"llvm.is.fpclass.v{count}f32", ir.VectorType(I1, count), vector, I32(SUBNORMAL))
        has_any = call(builder, f"llvm.vector.reduce.or.v{count}i1", I1, lanes)
        return switch(builder, has_any, [partial(natively, BF16), by_bits])
    return by_bits()


def _rounded_by_bits(builder: ir.IRBuilder, vector: ir.Value, dtype: int) -> ir.Value:
    floats, words, shorts = (ir.VectorType(each, vector.type.count) for each in (F32, I32, I16))
    bits = builder.bitcast(vector, words)
    if dtype == BFLOAT16:
        nearest = _drop_bits(builder, bits, 16)
    else:
        sign = builder.and_(bits, constant(words, 1 << 31))
        size = builder.bitcast(builder.xor(bits, sign), floats)
        normal = _drop_bits(builder, builder.sub(builder.xor(bits, sign), constant(words, EXPONENT_GAP << 23)), 13)
        subnormal = builder.bitcast(builder.fadd(size, constant(floats, 0.5)), words)  # its low bits count 2⁻²⁴
        nearest = builder.select(builder.fcmp_ordered("<", size, constant(floats, 2.0**-14)), subnormal, normal)
        nearest = builder.select(
            builder.fcmp_ordered("<", size, constant(floats, 2.0**16)), nearest, constant(words, 0x7C00)
        )
        nearest = builder.or_(nearest, builder.lshr(sign, constant(words, 16)))
    nan = builder.fcmp_unordered("uno", vector, vector)  # rounding its bits could give a number
    return builder.trunc(builder.select(nan, constant(words, 0x7FFF), nearest), shorts)


def _drop_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Emits bits/2^count, to the nearest integer, with ties going to the even one."""
    shift, under_half = constant(bits.type, count), constant(bits.type, (1 << count - 1) - 1)
    odd = builder.and_(builder.lshr(bits, shift), constant(bits.type, 1))
    return builder.lshr(builder.add(builder.add(bits, under_half), odd), shift)
