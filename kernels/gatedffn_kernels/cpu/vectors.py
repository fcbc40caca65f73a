"""Vectors of PANEL float32 values, and the formulas traced into instructions on them.

LLVM splits such a vector over the CPU's registers. Compiled code adds and multiplies them, or calls `traced` functions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gatedffn_kernels import formulas
from gatedffn_kernels.activations import ACTIVATIONS, Formula
from gatedffn_kernels.cpu.compiler import intrinsic
from gatedffn_kernels.cpu.instructions import F32, I32, broadcast, call, constant, shuffle, switch
from gatedffn_kernels.cpu.machine import PANEL

FLOATS, WORDS = ir.VectorType(F32, PANEL), ir.VectorType(I32, PANEL)

# Compiled code knows a formula by its place in one of these.
VALUES = tuple(dict.fromkeys(each.value for each in ACTIVATIONS))
FORMULAS = (*VALUES, *dict.fromkeys(each.derivative for each in ACTIVATIONS))

ROUNDER = 1.5 * 2**23 + 127  # adding this rounds to an integer, and leaves it in the low bits as a biased exponent


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands in for a tensor in a formula, and emits an instruction for each operation."""

    builder: ir.IRBuilder
    value: ir.Value

    def operand(self, other: "Traced | float") -> ir.Value:
        return other.value if isinstance(other, Traced) else constant(FLOATS, other)

    def _arithmetic(self, instruction: str, other: "Traced | float", order: int = 1) -> "Traced":
        operands = (self.value, self.operand(other))[::order]
        return Traced(self.builder, getattr(self.builder, instruction)(*operands, flags=("contract",)))

    def _compare(self, relation: str, other: "Traced | float") -> "Traced":
        return Traced(self.builder, self.builder.fcmp_ordered(relation, self.value, self.operand(other)))

    def __neg__(self) -> "Traced":
        return Traced(self.builder, self.builder.fneg(self.value))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul")
    __sub__, __rsub__ = partialmethod(_arithmetic, "fsub"), partialmethod(_arithmetic, "fsub", order=-1)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "fdiv"), partialmethod(_arithmetic, "fdiv", order=-1)
    __lt__, __le__ = partialmethod(_compare, "<"), partialmethod(_compare, "<=")
    __gt__, __ge__ = partialmethod(_compare, ">"), partialmethod(_compare, ">=")
    __eq__ = partialmethod(_compare, "==")  # type: ignore[assignment]


def where(condition: Traced, yes: Traced | float, no: Traced | float) -> Traced:
    builder = condition.builder
    return Traced(builder, builder.select(condition.value, condition.operand(yes), condition.operand(no)))


def absolute(x: Traced) -> Traced:
    return Traced(x.builder, call(x.builder, f"llvm.fabs.v{PANEL}f32", FLOATS, x.value))


def exp(x: Traced) -> Traced:
    """eˣ = 2ⁿ·eʳ with |r| ≤ ln(2)/2, within 5e-7 relative on a CPU with FMA. It is 0 below −87.7 and ∞ above 88.3."""
    builder = x.builder
    x = where(x < -88.0, -88.0, x)
    x = where(x > 89.0, 89.0, x)
    rounded = x * math.log2(math.e) + ROUNDER
    n = rounded - ROUNDER
    r = x - n * math.log(2)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded.value, WORDS), constant(WORDS, 23)), FLOATS)
    series = 1.0 + r * (1.0 + r * (0.49999232 + r * (0.16667114 + r * (0.04189012 + r * 0.00831253))))
    return series * Traced(builder, power)


class VectorType(types.Type):  # type: ignore[misc]
    """What compiled code calls such a vector."""


VECTOR = VectorType("vector")
register_model(VectorType)(partial(models.PrimitiveModel, be_type=FLOATS))


def _define_operator(operation: Callable[[Any, Any], Any]) -> None:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return operation(*(Traced(builder, each) for each in arguments)).value

    type_callable(operation)(lambda context: lambda left, right: VECTOR if left == right == VECTOR else None)
    lower_builtin(operation, VECTOR, VECTOR)(emit)


_define_operator(operator.add)
_define_operator(operator.mul)


def _vectors(context: Any, builder: ir.IRBuilder, values: ir.Value, kinds: Any) -> list[Traced]:
    """From a tuple of vectors, and of numbers to stand in every lane."""

    def vector(value: ir.Value, kind: Any) -> ir.Value:
        return value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32), PANEL)

    return [Traced(builder, each) for each in map(vector, cgutils.unpack_tuple(builder, values), kinds)]


def traced(function: Callable[..., Traced]) -> Callable[..., Any]:
    """`function` for compiled code, which may pass it vectors, or numbers to stand in every lane."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return function(*_vectors(context, builder, arguments[0], signature.args[0])).value

    return intrinsic(lambda typer, *kinds: (VECTOR(types.StarArgTuple.from_types(kinds)), emit))


def traced_over(table: Sequence[Formula], formula: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`apply(index, *operands)` for compiled code: formula(table[index], *operands), or just table[index](*operands).

    Choosing at run time saves compiling each apart.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        rebound = formulas.rebind({"absolute": absolute, "exp": exp, "where": where})

        def chosen(x: Traced, p: Traced) -> Traced:
            def trace(each: Formula) -> ir.Value:
                return rebound[each.__name__](x, p).value

            return Traced(builder, switch(builder, arguments[0], [partial(trace, each) for each in table]))

        function = partial(rebound[formula.__name__], chosen) if formula else chosen
        return function(*_vectors(context, builder, arguments[1], signature.args[1])).value

    return intrinsic(lambda typer, index, *kinds: (VECTOR(types.int64, types.StarArgTuple.from_types(kinds)), emit))


def reducer(combine: Callable[[Traced, Traced], Traced]) -> Callable[[Any], float]:
    """For compiled code: all of a vector's lanes combined into one number, by halves."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        value = arguments[0]
        for step in range(1, PANEL.bit_length()):
            other = shuffle(builder, value, value, (lane ^ PANEL >> step for lane in range(PANEL)))
            value = combine(Traced(builder, value), Traced(builder, other)).value
        return builder.extract_element(value, I32(0))

    return intrinsic(lambda typer, vector: (types.float32(VECTOR), emit))


def first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Emits a mask of the first `count` lanes."""
    counts = broadcast(builder, builder.trunc(count, I32), PANEL)
    return builder.icmp_signed("<", WORDS(list(range(PANEL))), counts)


filled = traced(lambda value: value)
largest = reducer(lambda left, right: where(left > right, left, right))
lane_sum = reducer(operator.add)
