"""An activation's α or β as the tensor `p` that its formulas take."""

import torch
from torch import Tensor

from gatedffn_kernels.activations import Activation
from gatedffn_kernels.arrays import plain

NO_PARAMETER = torch.zeros((), dtype=torch.float64, device="cpu")


def bind(activation: Activation, channels: int, alpha: Tensor | float | None, beta: Tensor | float | None) -> Tensor:
    """In float64: one value, or one for each of the last axis's `channels`."""
    p = activation.check_parameter(channels, _widened("alpha", alpha), _widened("beta", beta))
    return NO_PARAMETER if p is None else torch.as_tensor(p, dtype=torch.float64)


def _widened(name: str, value: Tensor | float | None) -> Tensor | float | None:
    if value is None or isinstance(value, float):
        return value
    return plain(name, torch.as_tensor(value, dtype=torch.float64))
