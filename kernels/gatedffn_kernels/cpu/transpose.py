"""The routines that pack one slab of a panel, LANES words deep, from weights that are contiguous along either axis."""

from functools import cache, partial

from llvmlite import ir
from numba.core import cgutils

from gatedffn_kernels.cpu.codes import WORDS, Code, Format
from gatedffn_kernels.cpu.compiler import emit_routines, routine
from gatedffn_kernels.cpu.instructions import I64, constant, offset, prefetch, shuffle
from gatedffn_kernels.cpu.machine import LANES, PANEL, TILE_REGISTERS

READ_AHEAD = 128  # bytes


@cache
def slab_packers(format: Format) -> int:
    """The table of `_from_columns` and `_from_rows`. Each takes a source, a target and the source's other stride."""
    code = format.code
    return emit_routines(f"pack_{code.__name__}", [partial(each, code) for each in (_from_columns, _from_rows)])


def _from_columns(kind: type[Code], module: ir.Module) -> ir.Function:
    """Transposes squares of words, by interleaving the first half of n vectors with the second, log₂ n times."""
    builder, (source, target), (stride,) = routine(module, pointers=2, integers=1)
    code, half = kind(builder), LANES // 2
    with cgutils.for_range(builder, I64(TILE_REGISTERS)) as register:
        corner = offset(builder, source, builder.mul(register.index, I64(LANES)), stride)
        vectors = [_read(builder, offset(builder, corner, column, stride), WORDS) for column in range(LANES)]
        for _ in range(LANES.bit_length() - 1):
            vectors = [
                shuffle(builder, *pair, [lane + side for lane in lanes for side in (0, LANES)])
                for pair in zip(vectors[:half], vectors[half:], strict=True)
                for lanes in (range(half), range(half, LANES))
            ]
        square = offset(builder, target, register.index, 4 * LANES)
        for word, vector in enumerate(vectors):
            builder.store(code.arrange(vector), offset(builder, square, word, 4 * PANEL))
    builder.ret_void()
    return builder.function


def _from_rows(kind: type[Code], module: ir.Module) -> ir.Function:
    """Joins as many rows as fill a word."""
    builder, (source, target), (stride,) = routine(module, pointers=2, integers=1)
    code, bits = kind(builder), max(8, kind.bits)
    elements, count = ir.VectorType(ir.IntType(bits), LANES), 32 // bits
    with cgutils.for_range(builder, I64(LANES)) as word:
        first = offset(builder, source, builder.mul(word.index, I64(count)), stride)
        for column in range(0, PANEL, LANES):
            words = WORDS(None)
            for row in range(count):
                part = _read(builder, offset(builder, offset(builder, first, row, stride), column, bits // 8), elements)
                words = builder.or_(words, builder.shl(builder.zext(part, WORDS), constant(WORDS, row * bits)))
            builder.store(
                code.arrange(words), offset(builder, offset(builder, target, word.index, 4 * PANEL), column, 4)
            )
    builder.ret_void()
    return builder.function


def _read(builder: ir.IRBuilder, at: ir.Value, kind: ir.VectorType) -> ir.Value:
    prefetch(builder, offset(builder, at, READ_AHEAD))  # there are too many streams for the CPU to follow by itself
    return builder.load(at, typ=kind, align=1)
