"""LLVM types, and the few patterns of instructions that llvmlite's builder lacks."""

from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir
from numba.core import cgutils

from gatedffn_kernels.cpu.machine import INTEGER_BYTES, LINE


class _BFloat16(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
BF16, F32, POINTER = _BFloat16(), ir.FloatType(), ir.PointerType()


def constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(returns, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def switch(builder: ir.IRBuilder, index: ir.Value, cases: Sequence[Callable[[], ir.Value]]) -> ir.Value:
    """Emits every case. The one at `index` runs, and gives the result if the cases have one."""
    blocks, end = [builder.append_basic_block() for _ in cases], builder.append_basic_block()
    jump = builder.switch(index, blocks[0])
    results = []
    for number, (block, case) in enumerate(zip(blocks, cases, strict=True)):
        jump.add_case(number, block)
        builder.position_at_end(block)
        results.append((case(), builder.block))
        builder.branch(end)
    builder.position_at_end(end)
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return merged


def offset(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value | int, size: ir.Value | int = 1) -> ir.Value:
    """Emits pointer + index·size, in bytes."""
    nbytes = builder.mul(*(I64(each) if isinstance(each, int) else each for each in (index, size)))
    return builder.gep(pointer, [nbytes], source_etype=I8)


def reserve(builder: ir.IRBuilder, nbytes: int) -> ir.Value:
    """Emits uninitialised room on the stack, at the start of a cache line."""
    with builder.goto_entry_block():
        slot = builder.alloca(I8, nbytes)
    slot.align, slot.type = LINE, POINTER
    return slot


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Emits a vector of the chosen lanes, those of `second` being numbered after those of `first`."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(chosen)), chosen))


def broadcast(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, single, single, [0] * count)


def by_registers(builder: ir.IRBuilder, name: str, element: ir.IntType, *operands: ir.Value) -> ir.Value:
    """Emits an x86 integer instruction that gives a vector of `element`, on each half if it is too narrow for all."""
    kind, count = operands[0].type, operands[0].type.count
    if count * kind.element.width == 8 * INTEGER_BYTES:
        return call(builder, name, ir.VectorType(element, 8 * INTEGER_BYTES // element.width), *operands)
    low, high = (
        by_registers(builder, name, element, *(shuffle(builder, each, each, lanes) for each in operands))
        for lanes in (range(count // 2), range(count // 2, count))
    )
    return shuffle(builder, low, high, range(2 * low.type.count))


def opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits the same pointer or x86 vector, but so that LLVM cannot tell, and can neither reuse nor reorder work."""
    constraint = "=v,0" if isinstance(value.type, ir.VectorType) else "=r,0"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", constraint, [value], side_effect=True)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Never faults, wherever it points. On Zen 5 the hint for L1 streams half as fast again as the one for L2."""
    for_reading, into_l1, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l1, data)
