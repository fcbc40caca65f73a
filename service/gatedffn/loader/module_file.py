"""A module file: one block as safetensors, with its activation in the metadata."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.architecture import check_no_clamp
from gatedffn.loader.lazy import LazyWeights
from gatedffn.loader.metadata import FORMAT_VERSION
from gatedffn.loader.tensor_file import TensorFile, meta_tensor
from gatedffn_kernels import InputError, Weights
from gatedffn_kernels.activations import PARAMETERS


def read_module_file(path: Path, name: str, activation: str | None = None) -> LazyWeights:
    """`activation` is for a file that names none. The block's `load` raises if the file has changed since."""
    file = TensorFile.open(path)
    version = file.metadata.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise SetupError(
            f"{path} has format_version {quote(version)}, but this gatedffn reads version {FORMAT_VERSION}; upgrade it"
        )
    check_no_clamp(file.metadata, str(path))
    variant = file.metadata.get("activation", activation)
    if variant is None:
        raise SetupError(f'{path} does not name its activation; put "activation" in its metadata, or give --activation')
    weights = partial(_weights, file, variant)
    return LazyWeights(name, weights(lambda key: meta_tensor(key, file.entries[key])), partial(weights, file.read))


def _weights(file: TensorFile, variant: str, read: Callable[[str], Tensor]) -> Weights:
    tensors = {name: read(name) for name in file.entries}
    try:
        alpha, beta = (_parameter(name, file.metadata.get(name), tensors.pop(name, None)) for name in PARAMETERS)
        return Weights.named(tensors, variant, alpha, beta)
    except InputError as error:
        raise SetupError(f"{file.path}: {error}") from None


def _parameter(name: str, text: str | None, tensor: Tensor | None) -> Tensor | None:
    if text is None:
        return tensor
    if tensor is not None:
        raise InputError(f"{name} is both a tensor and in the metadata; give one")
    try:
        return torch.tensor(msgspec.json.decode(text, type=float | list[float]), dtype=torch.float64)
    except msgspec.DecodeError:
        raise InputError(
            f"{name} in the metadata is {quote(text)}, but must be a JSON number or a list of them"
        ) from None
