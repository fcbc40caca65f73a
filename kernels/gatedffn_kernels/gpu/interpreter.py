"""What Triton's interpreter (3.6 to 3.8) needs in order to compute as a GPU does.

It holds bfloat16 as uint16, and then computes with those bits as integers, or truncates where a GPU rounds.
It keeps its state in globals, so two threads cannot use it at once. And it repeats work that tests can do without.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from gatedffn_kernels.arrays import BFLOAT16

_ONE_AT_A_TIME = RLock()


@contextmanager
def interpreting() -> Iterator[None]:
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        yield


def patch() -> None:
    _round_bfloat16()
    _replace_builtins_once()
    builder = interpreter.interpreter_builder  # its checks for overflow would be computed, and then ignored
    builder.options = replace(builder.options, sanitize_overflow=False)


def _replace_builtins_once() -> None:
    """Once for each module in a launch. At every call of a function, it takes much of the interpreter's time."""
    run, modules = InterpretedFunction.run, set[str]()

    def fresh_run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        modules.clear()
        return run(kernel, *arguments, **options)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        if function.fn.__module__ not in modules:
            modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    InterpretedFunction.run, InterpretedFunction.__call__ = fresh_run, call


def _round_bfloat16() -> None:
    cast, binary_op, dot, patch_tensor = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.binary_op,
        InterpreterBuilder.create_dot,
        interpreter._patch_lang_tensor,
    )

    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle(value.data.view(BFLOAT16).astype(np.float32), tl.float32)

    def rounding_cast(builder: Any, value: Any, target: Any) -> Any:
        if target.scalar != tl.bfloat16:
            return cast(builder, widen(value), target)
        return TensorHandle(value.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)

    def patch_index(tensor: Any, scope: Any) -> None:
        """3.6 takes `int` of a one-element array for a loop's bound, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def rounding_op(builder: Any, a: Any, b: Any, operation: Any) -> Any:
        result = binary_op(builder, widen(a), widen(b), operation)
        return rounding_cast(builder, result, a.dtype) if a.dtype.scalar == tl.bfloat16 else result

    InterpreterBuilder.cast_impl = rounding_cast
    InterpreterBuilder.binary_op = rounding_op
    InterpreterBuilder.get_bf16 = lambda _, value: TensorHandle(
        np.array([value], BFLOAT16).view(np.uint16), tl.bfloat16
    )
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widen(a), widen(b), *rest)
    interpreter._patch_lang_tensor = patch_index
