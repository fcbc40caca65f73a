"""The table of activations, and the names that they go by."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from gatedffn_kernels.errors import InputError, UnknownNameError

if TYPE_CHECKING:
    from torch import Tensor

Formula = Callable[["Tensor", "Tensor"], "Tensor"]

PARAMETERS = ("alpha", "beta")
SOFTMAX_FORMULA = "exp(xᵢ)/Σⱼ exp(xⱼ) along axis"
LARGEST_FLOAT32 = 3.4028234663852886e38


@dataclass(frozen=True)
class Parameter:
    name: str
    default: float | None  # None: the caller must give it
    learned: bool = False  # models train it, so it has a gradient
    per_channel: bool = False


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    formula: str
    gated_name: str | None = None
    parameter: Parameter | None = None
    aliases: tuple[str, ...] = ()  # as Hugging Face configs spell it
    function: str | None = None  # its name in `formulas`, where that is not `name`

    @cached_property
    def value(self) -> Formula:
        return self._find("")

    @cached_property
    def derivative(self) -> Formula:
        return self._find("_dx")

    @cached_property
    def parameter_derivative(self) -> Formula:
        """Only a learned parameter has one."""
        return self._find("_dp")

    def check_parameter(self, channels: int, alpha: Any = None, beta: Any = None) -> Any:
        """The parameter as it was given, or its default; None if this activation has no parameter.

        It is a number, or a float32 or float64 array or tensor: one value, or one for each of the `channels`.
        """
        given = {name: value for name, value in zip(PARAMETERS, (alpha, beta), strict=True) if value is not None}
        wanted = self.parameter
        for name in given:
            if wanted is None or name != wanted.name:
                raise InputError(f"{name} was given, but {self.name} takes {wanted.name if wanted else 'no parameter'}")
        if wanted is None:
            return None
        p = given.get(wanted.name, wanted.default)
        if p is None:
            raise InputError(f"{self.name} needs {wanted.name}: one value, or one per entry of the last axis")
        shape = getattr(p, "shape", ())
        if shape not in ((), (1,)) and not (wanted.per_channel and shape == (channels,)):
            allowed = f"one value or {channels}" if wanted.per_channel else "one value"
            raise InputError(f"{wanted.name} has shape {list(shape)}, but {self.name} takes {allowed}")
        if getattr(p, "is_meta", False):
            return p
        if not ((abs(p) <= LARGEST_FLOAT32).all() if shape else abs(float(p)) <= LARGEST_FLOAT32):
            raise InputError(f"{wanted.name} holds NaN or a number too large, but must be finite in float32")
        return p

    def _find(self, suffix: str) -> Formula:
        """The formulas are imported late, because they need torch."""
        return cast(Formula, getattr(import_module("gatedffn_kernels.formulas"), (self.function or self.name) + suffix))


ACTIVATIONS = (
    Activation("relu", "max(0, x)", "reglu"),
    Activation("relu2", "max(0, x)²", aliases=("squared_relu", "relu_squared")),
    Activation("leaky_relu", "x if x > 0, else αx", parameter=Parameter("alpha", 0.01), aliases=("leakyrelu",)),
    Activation(
        "prelu",
        "x if x > 0, else αx, with α learned",
        parameter=Parameter("alpha", None, learned=True, per_channel=True),
        function="leaky_relu",
    ),
    Activation("sigmoid", "σ(x) = 1/(1 + e⁻ˣ)", "glu"),
    Activation("tanh", "(eˣ − e⁻ˣ)/(eˣ + e⁻ˣ)"),
    Activation("gelu", "x·Φ(x)", "geglu", aliases=("gelu_python",)),
    Activation(
        "gelu_tanh",
        "½x(1 + tanh(√(2/π)(x + 0.044715x³)))",
        "geglu_tanh",
        aliases=("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    ),
    Activation("silu", "x·σ(x)", "swiglu"),
    Activation("swish", "x·σ(βx)", parameter=Parameter("beta", 1.0, learned=True)),
    Activation("mish", "x·tanh(ln(1 + eˣ))"),
)

VARIANTS = {name: (each, False) for each in ACTIVATIONS for name in (each.name, *each.aliases)} | {
    each.gated_name: (each, True) for each in ACTIVATIONS if each.gated_name
}


def normalise(name: str) -> str:
    return name.lower().replace("-", "_")


def find_variant(name: str) -> tuple[Activation, bool]:
    """The activation that `name` means, and whether it is a gated name such as `swiglu`."""
    key = normalise(name)
    if key in VARIANTS:
        return VARIANTS[key]
    if key == "softmax":
        raise UnknownNameError("softmax is not elementwise, so it is not an FFN activation")
    close = get_close_matches(key[:40], [*VARIANTS, "softmax"]) or [each.name for each in ACTIVATIONS]
    raise UnknownNameError(f"no activation is named {name[:40]!r}; try {', '.join(close)}")
