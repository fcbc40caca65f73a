"""One tile of a matrix product: up to TILE_ROWS rows of x by one panel of weights, summed in registers.

A tile decodes the weights in registers, exactly. It sums each group of inputs from zero, and then adds that sum, times
the group's scale, to the sums in memory. Where many rows share a quantised block, `expand` decodes the block once into
the cache instead. A sum has the same terms in the same order either way, and whatever the tile's height.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain

from llvmlite import binding, ir
from numba.core import cgutils

from gatedffn_kernels.cpu.codes import FLOAT_STEP, QUANTIZED_STEP, REGISTER, SHORTS, WORDS, Code, Format, Method
from gatedffn_kernels.cpu.compiler import emit_routines, routine
from gatedffn_kernels.cpu.instructions import (
    BF16,
    F32,
    I32,
    I64,
    broadcast,
    by_registers,
    call,
    offset,
    opaque,
    prefetch,
)
from gatedffn_kernels.cpu.machine import INT16_DOT, INTEGER_BYTES, LANES, LINE, PANEL, TILE_REGISTERS

X_SCALE_BYTES = 4  # before each group of int16 x
SCALES_AHEAD = 1024  # bytes

COLUMNS = range(0, PANEL, LANES)  # where each of a panel's registers starts

binding.initialize_native_asmparser()  # for the one instruction that is written in assembly


@cache
def tiles(format: Format, method: Method) -> int:
    """The table of `_define_tile`'s routines: for 1, 2, … rows by one panel, and then by two."""
    most = {1: format.code.tile_rows, 2: format.code.paired_rows}
    shapes = [(rows + 1, panels) for panels in most for rows in range(most[panels])]
    definers = [partial(_define_tile, format, method, *shape) for shape in shapes]
    return emit_routines(f"tiles_{format.name}_{method.name}", definers)


@cache
def expander(format: Format, method: Method) -> int:
    """The table of `_define_expand`'s one routine."""
    return emit_routines(f"expand_{format.name}_{method.name}", [partial(_define_expand, format, method)])


def _define_tile(format: Format, method: Method, rows: int, panels: int, module: ir.Module) -> ir.Function:
    """sums [panels, rows, PANEL] += x [rows, depth]·panel [depth, PANEL], for one panel or two.

    Its pointers are x, sums, and each panel's codes and scales. Meanwhile it prefetches `rate` bytes for each input,
    starting `ahead` bytes after each panel's codes.
    """
    builder, pointers, (x_stride, depth, group, ahead, rate) = routine(module, pointers=6, integers=5)
    x, sums, *starts = pointers
    decoders = [_decoder(builder, format, method, each) for each in starts[0 : 2 * panels : 2]]
    step = FLOAT_STEP // panels if format.code.is_float else QUANTIZED_STEP
    lines = max(1, step * format.input_bytes // LINE)
    pace = builder.udiv(builder.add(builder.mul(rate, I64(step)), I64(lines - 1)), I64(lines))  # between prefetches

    x_at = _Cursor(builder, x)
    codes, scales = ([_Cursor(builder, each) for each in starts[part : 2 * panels : 2]] for part in (0, 1))
    fetches = [_Cursor(builder, offset(builder, each, ahead)) for each in starts[0 : 2 * panels : 2]]
    kind = WORDS if method == Method.INT16 else REGISTER
    totals = [[cgutils.alloca_once(builder, kind) for _ in range(panels * TILE_REGISTERS)] for _ in range(rows)]

    def load_x(at: ir.Value, row: int, index: int) -> ir.Value:
        value = builder.load(offset(builder, offset(builder, at, row, x_stride), index, 4), typ=F32, align=2)
        return broadcast(builder, value, LANES)

    with _groups(builder, depth, group) as length:
        x_scale_at = x_at.take(X_SCALE_BYTES) if method == Method.INT16 else None
        scales_at = [_take_scales(builder, format, each) for each in scales]
        zeros = [[format.load_zero(builder, at, column) for column in COLUMNS] for at in scales_at]
        for total in chain(*totals):
            builder.store(kind(None), total)

        with _steps(builder, length, step):
            at = x_at.take(step * method.x_bytes)
            for fetch in fetches * lines:
                prefetch(builder, fetch.take(pace))
            decoded = [
                _decode(code, method, cursor.take(step * format.input_bytes), step, panel_zeros)
                for code, cursor, panel_zeros in zip(decoders, codes, zeros, strict=True)
            ]
            for index, panel_rows in enumerate(zip(*decoded, strict=True)):
                for row in range(rows):
                    value = load_x(at, row, index)
                    for total, weight in zip(totals[row], chain(*panel_rows), strict=True):
                        builder.store(_multiply_add(builder, method, value, weight, builder.load(total)), total)

        sums_at = opaque(builder, sums)  # or LLVM would keep the sums in registers, and spill them
        group_scales = [format.load_scale(builder, at, column) for at in scales_at for column in COLUMNS]
        for row in range(rows):
            x_scale = None if x_scale_at is None else load_x(x_scale_at, row, 0)
            for index, (total, scale) in enumerate(zip(totals[row], group_scales, strict=True)):
                panel, register = divmod(index, TILE_REGISTERS)
                place = offset(builder, sums_at, (panel * rows + row) * PANEL + register * LANES, 4)
                _add_group(builder, place, builder.load(total), [scale, x_scale])
    builder.ret_void()
    return builder.function


def _define_expand(format: Format, method: Method, module: ir.Module) -> ir.Function:
    """Writes `depth` inputs of a panel in `format.expanded(method)`."""
    builder, pointers, (depth, group) = routine(module, pointers=4, integers=2)
    codes, scales, new_codes, new_scales = (_Cursor(builder, each) for each in pointers)
    code = _decoder(builder, format, method, pointers[0])
    with _groups(builder, depth, group) as length:
        scales_at = _take_scales(builder, format, scales)
        zeros = [format.load_zero(builder, scales_at, column) for column in COLUMNS]
        for column in COLUMNS if format.scale else ():
            builder.store(format.load_scale(builder, scales_at, column), new_scales.take(4 * LANES))
        with _steps(builder, length, QUANTIZED_STEP):
            at = codes.take(QUANTIZED_STEP * format.input_bytes)
            for weights in _decode(code, method, at, QUANTIZED_STEP, zeros):
                for weight in weights:
                    builder.store(weight, new_codes.take(4 * LANES))
    builder.ret_void()
    return builder.function


class _Cursor:
    """A pointer that moves through memory as the emitted code runs."""

    def __init__(self, builder: ir.IRBuilder, start: ir.Value) -> None:
        self._builder, self._slot = builder, cgutils.alloca_once_value(builder, start)

    def take(self, nbytes: ir.Value | int) -> ir.Value:
        """Emits the pointer to the next `nbytes`, and moves past them."""
        at = self._builder.load(self._slot)
        self._builder.store(offset(self._builder, at, nbytes), self._slot)
        return at


@contextmanager
def _steps(builder: ir.IRBuilder, count: ir.Value, step: ir.Value | int) -> Iterator[ir.Value]:
    """Emits a loop that counts down from a positive `count`, and gives what is left of it."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    left = builder.phi(I64)
    left.add_incoming(count, before)
    yield left
    rest = builder.sub(left, I64(step) if isinstance(step, int) else step)
    left.add_incoming(rest, builder.block)
    builder.cbranch(builder.icmp_signed(">", rest, I64(0)), body, after)
    builder.position_at_end(after)


@contextmanager
def _groups(builder: ir.IRBuilder, depth: ir.Value, group: ir.Value) -> Iterator[ir.Value]:
    """Emits a loop over the groups, and gives each one's length. The last may be short."""
    with _steps(builder, depth, group) as left:
        yield call(builder, "llvm.smin.i64", I64, left, group)


def _take_scales(builder: ir.IRBuilder, format: Format, scales: _Cursor) -> ir.Value:
    at = scales.take(format.scale_bytes)
    for line in range(0, format.scale_bytes, LINE):
        prefetch(builder, offset(builder, at, SCALES_AHEAD + line))
    return at


def _decoder(builder: ir.IRBuilder, format: Format, method: Method, codes: ir.Value) -> Code:
    code = format.code(builder)
    if method == Method.FMA:
        code.begin(codes)
    return code


def _decode(
    code: Code, method: Method, at: ir.Value, inputs: int, zeros: Sequence[ir.Value | None]
) -> Iterator[tuple[ir.Value, ...]]:
    """The registers of one row of a panel after another, or of one pair of rows, each emitted when it is asked for."""
    decode = code.floats if method == Method.FMA else code.pairs
    for word in range(inputs * code.bits // 32):
        places = (offset(code.builder, at, word * PANEL + column, 4) for column in COLUMNS)
        yield from zip(*map(decode, places, zeros), strict=True)


def _multiply_add(builder: ir.IRBuilder, method: Method, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """On x86 it stays where it is emitted. LLVM would put it off, or add in trees, until the registers ran out."""
    if method == Method.BFLOAT16:
        operands = [builder.bitcast(each, ir.VectorType(BF16, 2 * LANES)) for each in (x, weights)]
        total = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", REGISTER, total, *operands)
    elif method == Method.INT16 and INT16_DOT:  # LLVM would split the intrinsic in two for Intel's CPUs
        kind, operands = ir.FunctionType(WORDS, [WORDS] * 3), [builder.bitcast(x, WORDS), weights, total]
        total = builder.asm(kind, "vpdpwssd $2, $1, $0", "=v,v,v,0", operands, side_effect=False)
    elif method == Method.INT16:
        name = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}[INTEGER_BYTES]
        operands = [builder.bitcast(each, SHORTS) for each in (x, weights)]
        total = builder.add(total, by_registers(builder, name, I32, *operands))
    else:
        total = call(builder, f"llvm.fmuladd.v{LANES}f32", REGISTER, x, weights, total)
    return opaque(builder, total) if INTEGER_BYTES == 4 * LANES else total


def _add_group(builder: ir.IRBuilder, place: ir.Value, total: ir.Value, scales: Sequence[ir.Value | None]) -> None:
    """Emits *place += total·scales. Those that are None are left out."""
    factors = [each for each in scales if each is not None]
    total = builder.sitofp(total, REGISTER) if total.type == WORDS else total
    before = builder.load(place, typ=REGISTER)
    if len(factors) == 2:
        total = builder.fmul(total, factors.pop(0))
    if factors:
        builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", REGISTER, total, *factors, before), place)
    else:
        builder.store(builder.fadd(total, before), place)
