"""Fused feed-forward blocks and their activations, on a CPU or a GPU."""

from gatedffn_kernels.activations import ACTIVATIONS, Activation
from gatedffn_kernels.elementwise import activate, gradients
from gatedffn_kernels.errors import InputError, UnknownNameError
from gatedffn_kernels.ffn import FusedFFN
from gatedffn_kernels.weights import Weights

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "FusedFFN",
    "InputError",
    "UnknownNameError",
    "Weights",
    "activate",
    "gradients",
]
