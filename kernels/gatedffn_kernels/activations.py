"""The table of activations, and the names that they go by."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

import torch
from torch import Tensor

from gatedffn_kernels import formulas as f
from gatedffn_kernels.errors import InputError, UnknownNameError

Formula = Callable[[Tensor, Tensor], Tensor]

PARAMETERS = ("alpha", "beta")
NO_PARAMETER = torch.zeros((), dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class Parameter:
    name: str
    default: float | None  # None: the caller must give it
    gradient: Formula | None = None  # only a parameter that models learn has one
    per_channel: bool = False


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    formula: str
    value: Formula
    derivative: Formula
    gated_name: str | None = None
    parameter: Parameter | None = None
    aliases: tuple[str, ...] = ()  # as Hugging Face configs spell it

    def bind(self, channels: int, alpha: Tensor | float | None, beta: Tensor | float | None) -> Tensor:
        """The formulas' `p`, in float64: one value, or one for each of the last axis's `channels`."""
        given = {name: value for name, value in zip(PARAMETERS, (alpha, beta), strict=True) if value is not None}
        wanted = self.parameter
        for name in given:
            if wanted is None or name != wanted.name:
                raise InputError(f"{name} was given, but {self.name} takes {wanted.name if wanted else 'no parameter'}")
        if wanted is None:
            return NO_PARAMETER
        value = given.get(wanted.name, wanted.default)
        if value is None:
            raise InputError(f"{self.name} needs {wanted.name}: one value, or one per entry of the last axis")
        p = torch.as_tensor(value, dtype=torch.float64).detach()
        if p.shape not in ((), (1,)) and not (wanted.per_channel and p.shape == (channels,)):
            allowed = f"one value or {channels}" if wanted.per_channel else "one value"
            raise InputError(f"{wanted.name} has shape {list(p.shape)}, but {self.name} takes {allowed}")
        if not p.is_meta and not (
            p.abs().le(f.LARGEST_FLOAT32).all() if p.ndim else abs(float(p)) <= f.LARGEST_FLOAT32
        ):
            raise InputError(f"{wanted.name} holds NaN or a number too large, but must be finite in float32")
        return p


ACTIVATIONS = (
    Activation("relu", "max(0, x)", f.relu, f.relu_dx, "reglu"),
    Activation("relu2", "max(0, x)²", f.relu2, f.relu2_dx, aliases=("squared_relu", "relu_squared")),
    Activation(
        "leaky_relu",
        "x if x > 0, else αx",
        f.leaky_relu,
        f.leaky_relu_dx,
        parameter=Parameter("alpha", 0.01),
        aliases=("leakyrelu",),
    ),
    Activation(
        "prelu",
        "x if x > 0, else αx, with α learned",
        f.leaky_relu,
        f.leaky_relu_dx,
        parameter=Parameter("alpha", None, f.leaky_relu_dp, per_channel=True),
    ),
    Activation("sigmoid", "σ(x) = 1/(1 + e⁻ˣ)", f.sigmoid, f.sigmoid_dx, "glu"),
    Activation("tanh", "(eˣ − e⁻ˣ)/(eˣ + e⁻ˣ)", f.tanh, f.tanh_dx),
    Activation("gelu", "x·Φ(x)", f.gelu, f.gelu_dx, "geglu", aliases=("gelu_python",)),
    Activation(
        "gelu_tanh",
        "½x(1 + tanh(√(2/π)(x + 0.044715x³)))",
        f.gelu_tanh,
        f.gelu_tanh_dx,
        "geglu_tanh",
        aliases=("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    ),
    Activation("silu", "x·σ(x)", f.silu, f.silu_dx, "swiglu"),
    Activation("swish", "x·σ(βx)", f.swish, f.swish_dx, parameter=Parameter("beta", 1.0, f.swish_dp)),
    Activation("mish", "x·tanh(ln(1 + eˣ))", f.mish, f.mish_dx),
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
