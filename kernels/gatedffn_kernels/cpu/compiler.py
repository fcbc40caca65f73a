"""numba's options, the ways into and between compiled code, and a cache on disk that follows the sources."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from inspect import getfile
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils

from gatedffn_kernels import activations, formats, formulas
from gatedffn_kernels.cpu.instructions import I64, POINTER
from gatedffn_kernels.cpu.machine import FEATURES

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def inlined(function: Function) -> Function:
    """A helper of compiled code. numba would otherwise optimise it again for each level of callers."""
    return cast(Function, numba.njit(function, inline="always", **OPTIONS))


def intrinsic(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A function of compiled code. `define` takes its arguments' types, and gives its signature and an IR emitter."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(define))


def record_type(record: type[Any]) -> Any:
    """numba's type for a NamedTuple of integers and other such tuples."""
    fields = [numba.int64 if each is int else record_type(each) for each in get_type_hints(record).values()]
    return numba.types.BaseTuple.from_types(fields, record)


@cache
def record_dtype(record: type[Any]) -> np.dtype[Any]:
    """NumPy's dtype for such a record, as `reader` finds it in memory."""
    fields = get_type_hints(record).items()
    return np.dtype([(name, np.int64 if each is int else record_dtype(each)) for name, each in fields])


def reader(record: type[Any]) -> Callable[[int], Any]:
    """For compiled code: the record at an address. numba takes far longer to convert a record that is an argument."""
    kind = record_type(record)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.load(builder.inttoptr(arguments[0], POINTER), typ=context.get_value_type(kind))

    return intrinsic(lambda typer, address: (kind(numba.int64), emit))


@intrinsic
def on_stack(typer: Any, record: Any) -> tuple[Any, Any]:
    """The address of a copy of a record, for a `reader`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), I64)

    return numba.int64(record), emit


def routine(module: ir.Module, pointers: int, integers: int) -> tuple[ir.IRBuilder, list[ir.Value], list[ir.Value]]:
    """Starts a function for `invoke` to call. Gives its builder and its two kinds of argument."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * (pointers + integers))
    function = ir.Function(module, kind, module.get_unique_name("routine"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    return builder, [builder.inttoptr(each, POINTER) for each in function.args[:pointers]], function.args[pointers:]


def emit_routines(name: str, definers: Sequence[Callable[[ir.Module], ir.Function]]) -> int:
    """The address of a table of the routines that `definers` emit. `name` must tell them from all others in the cache.

    Calling them by address lets the loops be compiled once, and a weight format only when it is served.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        addresses = ir.Constant.literal_array([each(builder.module).ptrtoint(I64) for each in definers])
        return builder.ptrtoint(cgutils.global_constant(builder, "routines", addresses), I64)

    scope = {**globals(), "_define": intrinsic(lambda typer: (numba.int64(), emit))}
    return cast(int, compile_entry(FunctionType(_table.__code__, scope, name))())


def _table() -> Any:
    """`emit_routines` copies this function, and gives each copy its own `_define`."""
    return _define()  # type: ignore[name-defined]  # noqa: F821


@intrinsic
def invoke(typer: Any, *kinds: Any) -> tuple[Any, Any]:
    """Calls the routine at the first argument with the rest."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        address, *values = cgutils.unpack_tuple(builder, arguments[0])
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return numba.none(numba.types.StarArgTuple.from_types([numba.int64] * len(kinds))), emit


def compile_entry(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function` for these numba types alone, called with no dispatch, so that no call can compile anything."""
    return cast(Callable[..., Any], _compile(function, arguments, OPTIONS).entry_point)


def compile_routine(function: Callable[..., None]) -> int:
    """The address of a function of integers, for `invoke`. numba is far slower to inline a large one."""
    options = OPTIONS | {"no_cfunc_wrapper": False}
    result = _compile(function, (numba.int64,) * function.__code__.co_argcount, options)
    return cast(int, result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compiles it, or loads it from the cache.

    numba checks a cached function against its own file only, and processes that add different entries to one index
    can mix them up. So the name carries a digest of all that the code depends on, and each index holds one entry.
    """
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{_DIGEST}"
    dispatcher = numba.njit(named, **options)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher.enable_caching()
    with suppress(OSError):  # the cache's disk is full; the next line then finds the code in memory
        dispatcher.compile(arguments)
    dispatcher.compile(arguments)
    return dispatcher.overloads[arguments]


def _digest() -> str:
    sources = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *(Path(getfile(each)) for each in (activations, formats, formulas)),
    ]
    target = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    text = repr(([path.read_bytes() for path in sources], target, FEATURES, numba.__version__))
    return sha256(text.encode()).hexdigest()[:16]


_DIGEST = _digest()  # of the sources as they were imported; an upgrade may replace them while a server runs
