"""The weight formats as the CPU kernels read them: how each kind of code lies in a word, and how it is decoded.

Every format is packed into 32-bit words, each with consecutive inputs of one column. A register holds LANES columns.
CODES has the `Code` of each format. The loops are the same for all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import ClassVar

import torch
from llvmlite import ir

from gatedffn_kernels.cpu.dtypes import BFLOAT16, FLOAT16, widened
from gatedffn_kernels.cpu.instructions import (
    F32,
    I8,
    I16,
    I32,
    by_registers,
    call,
    constant,
    offset,
    opaque,
    reserve,
    shuffle,
)
from gatedffn_kernels.cpu.machine import (
    BFLOAT16_DOT,
    BYTE_PERMUTES,
    INTEGER_BYTES,
    LANES,
    PAIRS_PANELS,
    PANEL,
    TILE_ROWS,
)
from gatedffn_kernels.formats import FP4_VALUES, INT4_ZERO

REGISTER, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

# Inputs in one turn of the innermost loop. Depths and groups are multiples of these.
FLOAT_STEP, QUANTIZED_STEP = 4 if PAIRS_PANELS else 2, 16
WIDE = LANES == 16  # AVX-512
E4M3_UNIT = 256.0  # from float16's exponent bias to e4m3's


class Method(IntEnum):
    """How the microkernel multiplies. Sums are float32, or int32 within a group."""

    FMA = 0  # float32 by float32
    BFLOAT16 = 1  # pairs of bfloat16, by AVX-512's dot product
    INT16 = 2  # pairs of int16, with x rounded as `rows.quantize` describes

    @property
    def x_bytes(self) -> int:
        return 4 if self == Method.FMA else 2


BFLOAT16_METHOD = Method.BFLOAT16 if BFLOAT16_DOT else Method.FMA
INTEGER_METHOD = Method.INT16 if INTEGER_BYTES else Method.FMA


class Code:
    """Emits the instructions for one kind of code. `at` points to a register of words, and `zero` is WORDS or None."""

    bits: ClassVar[int]
    unit: ClassVar[float] = 1.0  # the weight that a decoded 1 stands for, before its scales
    shift: ClassVar[int] = 0  # how much less a decoded integer is than its stored code, and so than its zero point
    fast_method: ClassVar[Method] = Method.FMA  # for bfloat16 rows
    is_float: ClassVar[bool] = False  # it has no scales, and is as quick to read as its expanded form
    tile_rows: ClassVar[int] = TILE_ROWS  # the most that leave enough registers for decoding
    paired_rows: ClassVar[int] = 2 * PAIRS_PANELS  # the most that gain by taking two panels at once
    # With more rows, expanding a block pays: for FMA, and for pairs. Wide tiles hide their decoding for longer.
    direct_rows: ClassVar[tuple[int, int]] = (36, 36) if WIDE else (8, 6)

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def arrange(self, words: ir.Value) -> ir.Value:
        """The register as it is packed, from words with the first input lowest. By default, each input in one run."""
        count = 32 // self.bits
        codes = self.builder.bitcast(words, ir.VectorType(ir.IntType(self.bits), count * LANES))
        order = (lane * count + k for k in range(count) for lane in range(LANES))
        return self.builder.bitcast(shuffle(self.builder, codes, codes, order), WORDS)

    def begin(self, codes: ir.Value) -> None:
        """Before a loop over a panel's `floats`. The loop then asks for each register of one step, in order."""

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        """A REGISTER for each input, exactly."""
        raise NotImplementedError

    def pairs(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        """WORDS for each two inputs, exactly, in `fast_method`'s type."""
        raise NotImplementedError

    def _runs(self, at: ir.Value, count: int) -> Iterator[ir.Value]:
        """The register in vectors of `count` codes."""
        kind, nbytes = ir.VectorType(ir.IntType(self.bits), count), count * self.bits // 8
        for start in range(0, 4 * LANES, nbytes):
            yield self.builder.load(offset(self.builder, at, start), typ=kind, align=1)


class Float32(Code):
    bits, is_float = 32, True

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        yield self.builder.load(at, typ=REGISTER)


class Float16(Code):
    bits, is_float = 16, True

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        return (widened(self.builder, each, FLOAT16) for each in self._runs(at, LANES))


class Halves(Code):
    """Two 16-bit values in a word, as the dot products take them."""

    bits, is_float = 16, True

    def arrange(self, words: ir.Value) -> ir.Value:
        return words

    def pairs(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        yield self.builder.load(at, typ=WORDS)


class BFloat16(Halves):
    fast_method = BFLOAT16_METHOD

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        builder = self.builder
        yield builder.bitcast(builder.shl(builder.load(at, typ=WORDS), constant(WORDS, 16)), REGISTER)
        again = builder.load(opaque(builder, at), typ=WORDS)  # no register is free to hold the words meanwhile
        yield builder.bitcast(builder.and_(again, constant(WORDS, 0xFFFF0000)), REGISTER)


class Fp8(Code):
    """For float32, a few bit operations make float16 of it, and the CPU converts that.

    The conversion is twice as fast from memory as from a register, but only once the store has landed. So the float16
    goes through the stack, one step ahead of its use.
    """

    bits, unit, fast_method = 8, E4M3_UNIT, BFLOAT16_METHOD if BYTE_PERMUTES else Method.FMA
    tile_rows, direct_rows = (6, (18, 12)) if WIDE else (5, (18, 10))
    STEP_BYTES = QUANTIZED_STEP * PANEL

    def begin(self, codes: ir.Value) -> None:
        self._halves = opaque(self.builder, reserve(self.builder, 2 * self.STEP_BYTES))
        self._starts = iter(range(0, self.STEP_BYTES, 4 * LANES))
        for start in range(0, self.STEP_BYTES, 4 * LANES):
            self._stage(offset(self.builder, codes, start), start)

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        builder, start = self.builder, next(self._starts)
        for k in range(4):
            halves = builder.load(offset(builder, self._halves, start + k * LANES, 2), typ=ir.VectorType(I16, LANES))
            if k == 3:
                self._stage(offset(builder, at, self.STEP_BYTES), start)
            yield widened(builder, halves, FLOAT16)

    def pairs(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        """bfloat16 from two tables of the 128 magnitudes: of their low bytes, and of their high ones."""
        builder, codes = self.builder, self.builder.load(at, typ=BYTES)
        magnitudes = torch.arange(128, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).bfloat16() / self.unit
        tables = magnitudes.view(torch.uint8).view(2, 64, 2).permute(2, 0, 1).tolist()
        pick = partial(call, builder, "llvm.x86.avx512.vpermi2var.qi.512", BYTES)  # (bytes, indices, 64 more bytes)
        low, high = (pick(BYTES(first), codes, BYTES(second)) for first, second in tables)
        high = builder.or_(high, builder.and_(codes, constant(BYTES, 0x80)))
        for even in (0, 2):
            order = [k * LANES + lane + half for lane in range(LANES) for k in (even, even + 1) for half in (0, 64)]
            indices = opaque(builder, BYTES(order))  # or LLVM would take twenty shuffles for it
            yield builder.bitcast(pick(low, indices, high), WORDS)

    def _stage(self, at: ir.Value, start: int) -> None:
        for index, codes in enumerate(self._runs(at, 2 * LANES)):
            place = offset(self.builder, self._halves, start + 2 * LANES * index, 2)
            self.builder.store(_e4m3_as_float16(self.builder, codes), place)


class Integers(Code):
    """Codes that decode to small signed integers."""

    fast_method = INTEGER_METHOD

    def integers(self, at: ir.Value, kind: ir.VectorType) -> Iterator[ir.Value]:
        """WORDS for each input, or SHORTS for each two."""
        raise NotImplementedError

    def floats(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        for each in self.integers(at, WORDS):
            yield self.builder.sitofp(each if zero is None else self.builder.sub(each, zero), REGISTER)

    def pairs(self, at: ir.Value, zero: ir.Value | None) -> Iterator[ir.Value]:
        builder = self.builder
        if zero is not None:
            halves = builder.bitcast(zero, SHORTS)
            zero = shuffle(builder, halves, halves, (lane & ~1 for lane in range(2 * LANES)))
        for each in self.integers(at, SHORTS):
            yield builder.bitcast(each if zero is None else builder.sub(each, zero), WORDS)


class Int8(Integers):
    bits, direct_rows = 8, (36, 36 if WIDE else 6)

    def integers(self, at: ir.Value, kind: ir.VectorType) -> Iterator[ir.Value]:
        by_column = [k * LANES + lane for lane in range(LANES) for k in range(kind.count // LANES)]
        for codes in self._runs(at, kind.count):
            yield self.builder.sext(shuffle(self.builder, codes, codes, by_column), kind)


class Nibbles(Integers):
    """The even inputs lie in the low half of a word and the odd ones in the high, so that one shift finds a pair."""

    bits, tile_rows, paired_rows = 4, 4, int(PAIRS_PANELS)

    def arrange(self, words: ir.Value) -> ir.Value:
        builder = self.builder
        for distance, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):  # swaps the masked bits with those above them
            differ = builder.xor(words, builder.lshr(words, constant(WORDS, distance)))
            differ = builder.and_(differ, constant(WORDS, mask))
            words = builder.xor(words, builder.or_(differ, builder.shl(differ, constant(WORDS, distance))))
        return words

    def integers(self, at: ir.Value, kind: ir.VectorType) -> Iterator[ir.Value]:
        builder, width = self.builder, kind.element.width
        for vector, first, bits in self.fields(builder.load(at, typ=WORDS)):
            for start in range(first, width, 16):
                top = builder.shl(builder.bitcast(vector, kind), constant(kind, width - start - bits))
                yield builder.ashr(top, constant(kind, width - bits))

    def fields(self, words: ir.Value) -> list[tuple[ir.Value, int, int]]:
        """For each of the four even inputs: a vector, and the first bit and width of its signed value in each word."""
        raise NotImplementedError


class Int4(Nibbles):
    shift = INT4_ZERO

    def arrange(self, words: ir.Value) -> ir.Value:
        return self.builder.xor(super().arrange(words), constant(WORDS, 0x88888888))  # to two's complement

    def fields(self, words: ir.Value) -> list[tuple[ir.Value, int, int]]:
        return [(words, first, 4) for first in range(0, 16, 4)]


class Fp4(Nibbles):
    unit = 0.5

    def fields(self, words: ir.Value) -> list[tuple[ir.Value, int, int]]:
        low, high = (self._look_up(self.builder.lshr(words, constant(WORDS, first))) for first in (0, 4))
        return [(low, 0, 8), (high, 0, 8), (low, 8, 8), (high, 8, 8)]

    def _look_up(self, words: ir.Value) -> ir.Value:
        """Twice the value of each byte's low nibble."""
        builder, doubled = self.builder, [int(2 * each) for each in FP4_VALUES]
        codes = builder.and_(builder.bitcast(words, BYTES), constant(BYTES, 15))
        if INTEGER_BYTES:
            name = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[INTEGER_BYTES]
            return by_registers(builder, name, I8, BYTES(doubled * (BYTES.count // 16)), codes)
        size = builder.and_(codes, constant(BYTES, 7))
        value = size
        for code in range(5, 8):  # up to 4, a code is its own doubled value
            is_code = builder.icmp_unsigned("==", size, constant(BYTES, code))
            value = builder.select(is_code, constant(BYTES, doubled[code]), value)
        return builder.select(builder.icmp_unsigned("==", size, codes), value, builder.sub(BYTES(None), value))


CODES: dict[str, type[Code]] = {
    "float32": Float32,
    "float16": Float16,
    "bfloat16": BFloat16,
    "int8": Int8,
    "fp8": Fp8,
    "int4": Int4,
    "mxfp4": Fp4,
    "nvfp4": Fp4,
}


def _e4m3_as_float16(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """The bits of the values over E4M3_UNIT, subnormal ones included. Packing deals with NaN."""
    shorts = ir.VectorType(I16, codes.type.count)
    return builder.and_(builder.shl(builder.sext(codes, shorts), constant(shorts, 7)), constant(shorts, 0xBFFF))


def _e8m0_as_float32(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    powers = builder.shl(builder.zext(codes, WORDS), constant(WORDS, 23))
    subnormal = constant(WORDS, 1 << 22)  # 2⁻¹²⁷
    return builder.bitcast(call(builder, f"llvm.umax.v{LANES}i32", WORDS, powers, subnormal), REGISTER)


SCALES: dict[torch.dtype, Callable[[ir.IRBuilder, ir.Value], ir.Value]] = {
    torch.float32: lambda builder, bits: builder.bitcast(bits, REGISTER),
    torch.float16: lambda builder, bits: widened(builder, bits, FLOAT16),
    torch.bfloat16: lambda builder, bits: widened(builder, bits, BFLOAT16),
    torch.float8_e4m3fn: lambda builder, bits: widened(builder, _e4m3_as_float16(builder, bits), FLOAT16),
    torch.float8_e8m0fnu: _e8m0_as_float32,
}


@dataclass(frozen=True)
class Format:
    """What a set of microkernels is compiled for. Each group of a panel has PANEL scales, then PANEL zero points."""

    code: type[Code]
    scale: torch.dtype | None = None
    has_zeros: bool = False

    @property
    def name(self) -> str:
        return f"{self.code.__name__}_{self.scale}_{self.has_zeros}".replace("torch.", "")

    @property
    def unit(self) -> float:
        """What a sum of decoded codes times decoded scales must be multiplied by."""
        return self.code.unit * (E4M3_UNIT if self.scale == torch.float8_e4m3fn else 1)

    @property
    def input_bytes(self) -> int:
        """Of one input's codes in a panel."""
        return PANEL * self.code.bits // 8

    @property
    def scale_bytes(self) -> int:
        """Of one group's scales and zero points in a panel."""
        return PANEL * (self.scale.itemsize + self.has_zeros) if self.scale else 0

    def expanded(self, method: Method) -> "Format":
        """With codes that `method` takes as they are, and float32 scales."""
        return Format(Float32 if method == Method.FMA else Halves, self.scale and torch.float32)

    def load_scale(self, builder: ir.IRBuilder, at: ir.Value, column: int) -> ir.Value | None:
        if self.scale is None:
            return None
        size = self.scale.itemsize
        bits = builder.load(offset(builder, at, column, size), typ=ir.VectorType(ir.IntType(8 * size), LANES), align=1)
        return SCALES[self.scale](builder, bits)

    def load_zero(self, builder: ir.IRBuilder, at: ir.Value, column: int) -> ir.Value | None:
        if not self.has_zeros:
            return None
        stored = offset(builder, at, self.scale_bytes - PANEL + column)
        zero = builder.sext(builder.load(stored, typ=ir.VectorType(I8, LANES), align=1), WORDS)
        return builder.sub(zero, constant(WORDS, self.code.shift))
