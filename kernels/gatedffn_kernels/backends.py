"""What a back end provides, and which one serves a device and dtype."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, Protocol, cast

import torch
from torch import Tensor

from gatedffn_kernels.activations import Formula
from gatedffn_kernels.errors import InputError
from gatedffn_kernels.weights import Weights

BackendName = Literal["triton", "cpu", "torch"]
BackendChoice = Literal["auto", "triton", "cpu", "torch"]

PACKAGES = {"triton": "gpu", "cpu": "cpu", "torch": "eager"}
CPU = torch.device("cpu")
OLDEST_GPU = (8, 0)  # the first compute capability with bfloat16 tensor cores


class Kernel(Protocol):
    """One dense FFN's weights, laid out as its back end wants them."""

    nbytes: int

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        """Contiguous x [rows ≥ 1, d_model] → (y,) or (y, hidden), contiguous and in x's dtype."""


class ExpertsKernel(Protocol):
    """One mixture's weights, laid out as its back end wants them."""

    nbytes: int

    def __call__(self, x: Tensor, slots: Tensor, expert_weights: Tensor) -> Tensor:
        """x [rows ≥ 1, d_model], int32 slots and float32 expert_weights [rows, k ≥ 1] → y [rows, d_out] in x's dtype.

        All are contiguous, and expert_weights are float64 if x is. A slot indexes the experts that are held, and may
        repeat in a row. A slot of −1 adds nothing, whatever its weight. The weight multiplies the expert's output, bias
        included; or else its input, if the mixture has `routing_on_input`.
        """

    def expert(self, slot: int) -> Kernel:
        """One expert as a dense FFN, on the same copy of the weights."""


class Backend(Protocol):
    """A module, imported only when it is chosen."""

    FFN: Callable[[Weights], Kernel]
    Experts: Callable[[Weights], ExpertsKernel]

    def unsupported(self, weights: Weights) -> str | None:
        """Why this back end has no kernel for these weights, which may be on the meta device; None if it has one."""

    def elementwise(self, formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """formula(x, p) times up to two factors, rounded once.

        x and the factors are contiguous, not empty, and share a shape, dtype and device. p is float64, on any device:
        one value, or one for each entry of x's last axis.
        """


def choose(choice: BackendChoice, device: torch.device, dtype: torch.dtype = torch.float32) -> BackendName:
    """The fused kernels accumulate in float32, so float64 is torch's whatever was asked for."""
    if device == CPU and choice in ("auto", "cpu") and dtype != torch.float64:
        return "cpu"  # the usual case first, since even `device.type` takes as long as 10³ elements
    if choice != "auto" and choice not in PACKAGES:
        raise InputError(f"backend is {choice!r}, but must be auto, {', '.join(PACKAGES)}")
    if choice == "torch" or dtype == torch.float64:
        return "torch"
    fused: BackendName = choice if choice != "auto" else "cpu" if device.type == "cpu" else "triton"
    reason = _cannot_run(fused, device)
    if reason and choice != "auto":
        raise InputError(f"the {choice} back end cannot run on {device}: {reason}")
    return "torch" if reason else fused


def choose_for(choice: BackendChoice, weights: Weights, device: torch.device) -> tuple[BackendName, str | None]:
    """The back end for these weights; and the reason, if it is torch because the fused one has no kernel for them."""
    name = choose(choice, device, torch.float64 if weights.has_float64 else torch.float32)
    reason = load(name).unsupported(weights)
    return ("torch" if reason else name), reason


@cache
def load(name: BackendName) -> Backend:
    return cast(Backend, import_module(f"gatedffn_kernels.{PACKAGES[name]}"))


def _cannot_run(name: BackendName, device: torch.device) -> str | None:
    if name == "cpu":
        return None if device.type == "cpu" else "it is for CPUs"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda" or torch.version.hip:
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "it needs CUDA, or TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return "it needs compute capability 8.0 (Ampere) or later"
    return None
