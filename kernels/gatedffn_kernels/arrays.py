"""NumPy arrays and torch tensors as views of each other, bfloat16 and float8 included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gatedffn_kernels.errors import InputError

Array = NDArray[Any]

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

# torch and NumPy do not convert these, so they cross as integers of the same size.
_FOREIGN: dict[torch.dtype, np.dtype[Any]] = {
    torch.bfloat16: BFLOAT16,
    torch.float8_e4m3fn: np.dtype(ml_dtypes.float8_e4m3fn),
    torch.float8_e8m0fnu: np.dtype(ml_dtypes.float8_e8m0fnu),
}
_FOREIGN_ARRAYS = {theirs: ours for ours, theirs in _FOREIGN.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain(name: str, tensor: Tensor) -> Tensor:
    """Detached, and with its values in its own memory, where compiled code reads them. A DTensor, for one, has none."""
    if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = type(tensor).__name__ if tensor.layout == torch.strided else f"{tensor.layout} tensor"
        raise InputError(f"{name} is a {kind}, but must be an ordinary dense tensor")
    return tensor.detach().resolve_neg()


def to_tensor(array: Array) -> Tensor:
    """torch has no read-only tensors, so a read-only array is copied."""
    if not array.flags.writeable:
        array = array.copy()
    if dtype := _FOREIGN_ARRAYS.get(array.dtype):
        return torch.from_numpy(array.view(np.int16 if dtype.itemsize == 2 else np.uint8)).view(dtype)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> Array:
    """A tensor on another device is copied to the host."""
    if (dtype := _FOREIGN.get(tensor.dtype)) is not None:
        return tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.uint8).numpy(force=True).view(dtype)
    return tensor.numpy(force=True)
