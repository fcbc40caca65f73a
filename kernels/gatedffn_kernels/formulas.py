"""Every activation and derivative, and the product of gate and up, written once for all back ends.

A formula is straight-line arithmetic on `x` and the activation's parameter `p` (α or β, if it has one) over five
primitives: `absolute`, `exp`, `expm1`, `erfc` and `where`. As imported, they are torch's. `rebind` gives the same
functions over another back end's primitives, to trace into LLVM vectors or to compile with Triton.

The textbook forms cancel or overflow in float32. These keep their relative accuracy in the tails, reach their limits
at ±∞ and keep NaN.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, absolute, erfc, exp, expm1, where

from gatedffn_kernels.activations import LARGEST_FLOAT32, Formula

INFINITY = float("inf")
SQRT_HALF = 0.7071067811865476
NORMAL_PEAK = 0.3989422804014327  # 1/√(2π)
GELU_SLOPE = 1.5957691216057308  # 2√(2/π)
GELU_CUBIC = 0.044715
MISH_LINEAR = 21.0  # from here up, mish(x) is x and its slope is 1, to within float64's rounding


def at_most(x: Tensor, bound: float) -> Tensor:
    return where(x > bound, bound, x)


def clip(x: Tensor, bound: float) -> Tensor:
    return where(x < -bound, -bound, at_most(x, bound))


def times(x: Tensor, factor: Tensor) -> Tensor:
    """x·factor, but zero rather than NaN where the factor has vanished and x is infinite."""
    return where(factor == 0.0, clip(x, 1.0), x) * factor


def damped(x: Tensor, factor: Tensor) -> Tensor:
    """`times` in fewer steps, for a factor that vanishes only as x falls."""
    return where(x < -LARGEST_FLOAT32, -LARGEST_FLOAT32, x) * factor


def relu(x: Tensor, p: Tensor) -> Tensor:
    return where(x <= 0.0, 0.0, x)


def relu_dx(x: Tensor, p: Tensor) -> Tensor:
    return where(x > 0.0, 1.0, relu(x, p))


def relu2(x: Tensor, p: Tensor) -> Tensor:
    positive = relu(x, p)
    return positive * positive


def relu2_dx(x: Tensor, p: Tensor) -> Tensor:
    return 2.0 * relu(x, p)


def leaky_relu(x: Tensor, p: Tensor) -> Tensor:
    return where(x > 0.0, x, times(x, p))


def leaky_relu_dx(x: Tensor, p: Tensor) -> Tensor:
    return where(x <= 0.0, p, relu_dx(x, p))


def leaky_relu_dp(x: Tensor, p: Tensor) -> Tensor:
    return where(x > 0.0, 0.0, x)


def sigmoid(x: Tensor, p: Tensor) -> Tensor:
    e = exp(-absolute(x))
    return where(x >= 0.0, 1.0, e) / (1.0 + e)


def sigmoid_dx(x: Tensor, p: Tensor) -> Tensor:
    e = exp(-absolute(x))
    return e / ((1.0 + e) * (1.0 + e))


def tanh(x: Tensor, p: Tensor) -> Tensor:
    m = expm1(-2.0 * absolute(x))
    return where(x < 0.0, m, -m) / (2.0 + m)


def tanh_dx(x: Tensor, p: Tensor) -> Tensor:
    return 4.0 * sigmoid_dx(2.0 * x, p)


def gelu(x: Tensor, p: Tensor) -> Tensor:
    return damped(x, 0.5 * erfc(-SQRT_HALF * x))


def gelu_dx(x: Tensor, p: Tensor) -> Tensor:
    return 0.5 * erfc(-SQRT_HALF * x) + times(x, NORMAL_PEAK * exp(-0.5 * x * x))


def gelu_tanh_logit(x: Tensor) -> Tensor:
    """Twice the argument u of the tanh, since ½(1 + tanh u) = σ(2u)."""
    return GELU_SLOPE * x * (1.0 + GELU_CUBIC * x * x)


def gelu_tanh(x: Tensor, p: Tensor) -> Tensor:
    return damped(x, sigmoid(gelu_tanh_logit(x), p))


def gelu_tanh_dx(x: Tensor, p: Tensor) -> Tensor:
    z = gelu_tanh_logit(x)
    return sigmoid(z, p) + times(GELU_SLOPE * x * (1.0 + 3.0 * GELU_CUBIC * x * x), sigmoid_dx(z, p))


def silu(x: Tensor, p: Tensor) -> Tensor:
    return damped(x, sigmoid(x, p))


def silu_dx(x: Tensor, p: Tensor) -> Tensor:
    return sigmoid(x, p) + times(x, sigmoid_dx(x, p))


def swish(x: Tensor, p: Tensor) -> Tensor:
    return times(x, sigmoid(times(x, p), p))


def swish_dx(x: Tensor, p: Tensor) -> Tensor:
    return silu_dx(times(x, p), p)


def swish_dp(x: Tensor, p: Tensor) -> Tensor:
    return times(x * x, sigmoid_dx(times(x, p), p))


def mish(x: Tensor, p: Tensor) -> Tensor:
    e = exp(x)
    n = e * (e + 2.0)  # tanh(ln(1 + e)) = n/(n + 2)
    return where(x > MISH_LINEAR, x, times(x, n / (n + 2.0)))  # a GPU's n/n need not be exactly 1


def mish_dx(x: Tensor, p: Tensor) -> Tensor:
    e = exp(x)
    n = e * (e + 2.0)
    return where(x > MISH_LINEAR, 1.0, (n + times(x, 4.0 * e * (e + 1.0) / (n + 2.0))) / (n + 2.0))


def gated(
    f: Formula,
    gate: Tensor,
    up: Tensor,
    p: Tensor,
    gate_max: float,
    activation_max: float,
    up_max: float,
    up_offset: float,
) -> Tensor:
    """f(gate) ⊙ up, with the four numbers of `Clamps.bounds`. A bound of ∞ does nothing."""
    return at_most(f(at_most(gate, gate_max), p), activation_max) * (clip(up, up_max) + up_offset)


def gated_hidden(
    f: Formula,
    gate: Tensor,
    up: Tensor,
    p: Tensor,
    gate_max: float,
    activation_max: float,
    up_max: float,
    up_offset: float,
) -> Tensor:
    """A gated FFN's hidden values, from the sums of its gate and up projections."""
    product = gated(f, gate, up, p, gate_max, activation_max, up_max, up_offset)
    return unless_overflowed(up, unless_overflowed(gate, product))


def plain_hidden(f: Formula, up: Tensor, p: Tensor) -> Tensor:
    """An ungated FFN's hidden values, from the sums of its up projection."""
    return unless_overflowed(up, f(up, p))


def unless_overflowed(x: Tensor, activated: Tensor) -> Tensor:
    """A sum x that overflowed may have any true value, which a clamp or an activation's limit would hide."""
    return where(absolute(x) == INFINITY, x, activated)


def erfc_float32(x: Tensor) -> Tensor:
    """erfc(z) = e^(−z²)·t·P(t) with t = 1/(1 + z/2); P is a least-squares fit, within 6e-8 relative up to z = 10.2."""
    t = 1.0 / (1.0 + 0.5 * absolute(x))
    high = -0.0337246134 + t * (0.289005094 + t * (-0.497271856 + t * (0.289665938 - t * 0.0601549399)))
    tail = exp(-x * x) * t * (0.28208213 + t * (0.282458039 + t * (0.242447362 + t * (0.205492797 + t * high))))
    return where(x < 0.0, 2.0 - tail, tail)


def expm1_float32(x: Tensor) -> Tensor:
    """Taylor's series near 0, where eˣ − 1 cancels."""
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return where(absolute(x) < 0.25, series, exp(x) - 1.0)


def rebind(
    primitives: Mapping[str, Any],
    function: Callable[[Any], Any] = lambda formula: formula,
    constant: Callable[[float], Any] = float,
) -> dict[str, Any]:
    """Every formula by name, over a float32 back end's `absolute`, `exp` and `where`.

    `function` and `constant` wrap each formula and each named constant, for a compiler that needs it.
    """
    scope = {**globals(), **primitives}
    for name, value in globals().items():
        if isinstance(value, float):
            scope[name] = constant(value)
        elif isinstance(value, FunctionType) and value.__module__ == __name__ and value is not rebind:
            scope[name] = function(FunctionType(value.__code__, scope, name))
    scope.update(erfc=scope["erfc_float32"], expm1=scope["expm1_float32"])
    return scope
