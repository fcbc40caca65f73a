"""From a caller's arguments to a request's target and tensors, and from a response back to the caller's types."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import numpy as np

from gatedffn.codecs import Array, binary
from gatedffn.errors import InvalidError


def path(collection: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"a name in {collection} must be a string, not a {type(name).__name__}; check the arguments' order"
        )
    return f"{collection}/{quote(name, safe='')}"


@lru_cache(maxsize=4096, typed=True)  # encoding a query takes a third of a small call's CPU time
def target(path: str, **options: object) -> str:
    """The path, and as its query the options that are not None."""
    query = urlencode({name: value for name, value in options.items() if value is not None})
    return f"{path}?{query}" if query else path


def arrays(tensors: Mapping[str, Any], **more: Any) -> dict[str, Array]:
    """The tensors that are not None, as arrays."""
    if not isinstance(tensors, dict | Mapping):
        raise TypeError(f"weights are tensors by name, not a {type(tensors).__name__}")
    found = {name: _as_array(name, value) for name, value in tensors.items() if value is not None}
    for name, value in more.items():
        if value is not None:
            if name in found:
                raise InvalidError(f"{name} is given twice: as an argument, and among the weights")
            found[name] = _as_array(name, value)
    return found


def like(x: Any, outputs: dict[str, Array]) -> dict[str, Any]:
    """The outputs as torch tensors on x's device, if x is a torch tensor."""
    if not _is_tensor(x):
        return outputs
    from gatedffn_kernels.arrays import to_tensor

    return {name: to_tensor(array).to(x.device) for name, array in outputs.items()}


def _as_array(name: str, value: Any) -> Array:
    if _is_tensor(value):
        from gatedffn_kernels.arrays import to_array

        value = to_array(value)
    array = np.asarray(value)
    if array.dtype not in binary.CODES:
        raise InvalidError(f"{name} has dtype {array.dtype}, but must be floats or integers in native byte order")
    return array


def _is_tensor(value: object) -> bool:
    """Without importing torch: a caller that has a tensor has already imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
