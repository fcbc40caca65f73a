"""A module file: one FFN as safetensors, with its activation and clamps in the metadata."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from gatedffn.errors import InvalidError, SetupError, quote
from gatedffn.loader.lazy import LazyWeights
from gatedffn.loader.metadata import FORMAT_VERSION, MODULE_KEYS, check_keys
from gatedffn.loader.tensor_file import TensorFile
from gatedffn_kernels import InputError, Weights
from gatedffn_kernels.activations import PARAMETERS
from gatedffn_kernels.spec import ClampMode, Clamps


def read_module_file(path: Path, name: str, activation: str | None = None) -> LazyWeights:
    """`activation` is for a file that names none. The module's `load` raises if the file has changed since."""
    file = TensorFile.open(path)
    version = file.metadata.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise SetupError(
            f"{path} has format_version {quote(version)}, but this gatedffn reads version {FORMAT_VERSION}; upgrade it"
        )
    try:
        check_keys(file.metadata, MODULE_KEYS)
    except InvalidError as error:
        raise SetupError(f"{path}: {error}") from None
    variant = file.metadata.get("activation", activation)
    if variant is None:
        raise SetupError(f'{path} does not name its activation; put "activation" in its metadata, or give --activation')
    weights = partial(_weights, file, variant)
    return LazyWeights(name, weights(lambda key: file.entries[key].meta(key)), partial(weights, file.read))


def _weights(file: TensorFile, variant: str, read: Callable[[str], Tensor]) -> Weights:
    tensors, metadata = {name: read(name) for name in file.entries}, file.metadata
    try:
        alpha, beta = (_parameter(metadata, name, tensors.pop(name, None)) for name in PARAMETERS)
        limit, up_offset = (_decode(metadata, name, float, "a JSON number") for name in ("limit", "up_offset"))
        clamps = Clamps.of(limit, cast(ClampMode | None, metadata.get("clamp")), up_offset)
        return Weights.named(tensors, variant, alpha, beta, clamps)
    except InputError as error:
        raise SetupError(f"{file.path}: {error}") from None


def _parameter(metadata: Mapping[str, str], name: str, tensor: Tensor | None) -> Tensor | None:
    if name not in metadata:
        return tensor
    if tensor is not None:
        raise InputError(f"{name} is both a tensor and in the metadata; give one")
    value = _decode(metadata, name, float | list[float], "a JSON number or a list of them")
    return torch.tensor(value, dtype=torch.float64)


def _decode(metadata: Mapping[str, str], name: str, kind: Any, description: str) -> Any:
    try:
        return msgspec.json.decode(metadata[name], type=kind) if name in metadata else None
    except msgspec.DecodeError:
        raise InputError(f"{name} in the metadata is {quote(metadata[name])}, but must be {description}") from None
