"""The shared formulas as Triton functions."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from gatedffn_kernels.formulas import rebind
from gatedffn_kernels.gpu.launch import INTERPRETED


# The interpreter replaces the members of `tl` as a kernel starts, so these must look them up when they are called.
@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


_JITTED = rebind(
    {"absolute": absolute, "exp": exp, "where": where, "Tensor": tl.tensor, "Formula": tl.constexpr, "tl": tl},
    function=triton.jit,
    constant=float if INTERPRETED else tl.constexpr,  # the interpreter cannot take constexpr × tensor
)


def jitted(formula: Callable[..., object]) -> Any:
    return _JITTED[formula.__name__]
