"""From the SOURCE arguments of a command to the blocks that they name."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from gatedffn.errors import SetupError, quote, suggest
from gatedffn.loader.checkpoint import Checkpoint
from gatedffn.loader.folders import CONFIG, Folder, HubFolder
from gatedffn.loader.lazy import LazyWeights, Listing
from gatedffn.loader.locations import RANDOM, split_alias
from gatedffn.loader.module_file import read_module_file
from gatedffn.loader.synthetic import random_module
from gatedffn.loader.tensor_file import TensorFile
from gatedffn_kernels import InputError
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.spec import TENSOR_NAMES

HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors))(?:@(\S+))?", re.ASCII)


def find_modules(sources: Sequence[str], only: Sequence[str] = (), activation: str | None = None) -> list[LazyWeights]:
    """The blocks whose names match a glob in `only`, or all. Configs and headers are read, but no weights."""
    chosen: Listing = {}
    origins: dict[str, str] = {}
    names: list[str] = []
    for source in sources:
        prefix, location = split_alias(source)
        listing = _list(location, activation)
        for own_name in sorted(listing, key=_natural):
            names.append(name := prefix + own_name)
            if only and not any(fnmatchcase(name, glob) for glob in only):
                continue
            if name in chosen:
                raise SetupError(
                    f"two modules are named {name}, from {origins[name]} and from {source}; "
                    "tell them apart with ALIAS=SOURCE"
                )
            chosen[name], origins[name] = listing[own_name], source
    for glob in only:
        if names and not any(fnmatchcase(name, glob) for name in chosen):
            raise SetupError(
                f"--only {quote(glob)} matches no module; it must match a whole name, such as {names[0]} or {names[-1]}"
            )
    blocks = [replace(open_block(), name=name) for name, open_block in chosen.items()]
    for block in blocks:
        _check_activation(block, activation)
    return blocks


def _list(location: str, activation: str | None) -> Listing:
    if location.startswith(RANDOM):
        block = random_module(location)
        return {block.name: lambda: block}
    if not location:
        raise SetupError("a SOURCE is empty; give a model id, a folder, a .safetensors file or random:…")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long or may not be read
        return Checkpoint(Folder(path)).listing()
    if os.path.lexists(path):
        return _list_file(path, activation)
    if match := HUB_ID.fullmatch(location):
        return Checkpoint(HubFolder(match[1], match[2])).listing()
    if "://" in location:
        raise SetupError(f"{quote(location, 200)} is a URL; give a model's id, such as google/flan-t5-small, or a path")
    siblings = Folder(path.parent).names if os.path.isdir(path.parent) else ()  # noqa: PTH112
    raise SetupError(f"there is no such file or folder as {quote(location, 200)}{suggest(path.name, siblings)}")


def _list_file(path: Path, activation: str | None) -> Listing:
    if path.suffix == ".json":
        raise SetupError(f"{path} holds no weights; give its folder, {path.parent}")
    tensors = TensorFile.open(path).entries
    if any(name in TENSOR_NAMES for name in tensors):
        return {path.stem: lambda: read_module_file(path, path.stem, activation)}
    folder = Folder(path.parent)
    if CONFIG not in folder.names:
        raise SetupError(
            f"{path} is not a module file, which holds w_up and w_down (or up_proj.weight and down_proj.weight); "
            f"if it is a model's checkpoint, put the model's {CONFIG} beside it"
        )
    return Checkpoint(folder, path.name).listing()


def _check_activation(block: LazyWeights, activation: str | None) -> None:
    """--activation supplies what a module file leaves out. It never overrides what a source says."""
    if activation is None:
        return
    try:
        function, gated = find_variant(activation)
    except InputError as error:
        raise SetupError(f"--activation: {error}") from None
    spec = block.shapes.spec
    if function.name != spec.activation or (gated and not spec.gated):
        raise SetupError(
            f"--activation is {activation}, but the source of {block.name} says that it is {spec.variant}; "
            "leave the flag out, as it is only for module files that name no activation"
        )


def _natural(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in name.split(".")]
