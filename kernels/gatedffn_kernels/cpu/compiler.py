"""numba's options, and a cache on disk that cannot go stale."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast, get_type_hints

import numba
from numba import extending

from gatedffn_kernels import activations, formulas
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


def compile_entry(function: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """`function` for these numba types alone, called with no dispatch, so that no call can compile anything.

    numba checks a cached function against its own file only, and processes that add different entries to one index can
    mix them up. So the name carries a digest of all that the code depends on, and each index holds one entry.
    """
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{_digest()}"
    dispatcher = numba.njit(named, **OPTIONS)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher.enable_caching()
    with suppress(OSError):  # the cache's disk is full; the next line then finds the code in memory
        dispatcher.compile(arguments)
    return cast(Callable[..., None], dispatcher.compile(arguments))


def _digest() -> str:
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(activations.__file__), Path(formulas.__file__)]
    target = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    text = repr(([path.read_bytes() for path in sources], target, FEATURES, numba.__version__))
    return sha256(text.encode()).hexdigest()[:16]
