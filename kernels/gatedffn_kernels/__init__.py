"""Fused feed-forward networks, mixtures of them and their activations, on a CPU or a GPU.

Importing this package, `errors`, `activations`, `spec` or `tolerances` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gatedffn_kernels.activations import ACTIVATIONS, Activation
from gatedffn_kernels.errors import InputError, UnknownNameError
from gatedffn_kernels.spec import Clamps, Spec

if TYPE_CHECKING:
    from gatedffn_kernels.elementwise import activate, gradients
    from gatedffn_kernels.fused import FusedExperts, FusedFFN
    from gatedffn_kernels.weights import Weights

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Clamps",
    "FusedExperts",
    "FusedFFN",
    "InputError",
    "Spec",
    "UnknownNameError",
    "Weights",
    "activate",
    "gradients",
]

_NEEDS_TORCH = {
    "FusedExperts": "fused",
    "FusedFFN": "fused",
    "Weights": "weights",
    "activate": "elementwise",
    "gradients": "elementwise",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _NEEDS_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(import_module(f"{__name__}.{_NEEDS_TORCH[name]}"), name)
        return found
