"""A checkpoint's tensors, gathered into modules."""

import re
from functools import partial
from typing import NoReturn

from gatedffn.errors import SetupError, quote
from gatedffn.loader.architecture import Architecture, Place
from gatedffn.loader.assembly import StoredBlock, TensorSource
from gatedffn.loader.config import Config
from gatedffn.loader.folders import CONFIG, Folder
from gatedffn.loader.lazy import LazyMixture, Listing, MissingLayerError
from gatedffn.loader.tensors import Tensors

# What torch.compile, DDP, FSDP and activation checkpointing add to the names of the tensors that they wrap, and
# the extra `language_model.` that some releases of transformers add as they save Qwen3.5.
WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module"
    r"|language_model(?=\.language_model\.))\."
)


def list_checkpoint(folder: Folder, filename: str | None = None) -> Listing:
    if "adapter_config.json" in folder.names:
        raise SetupError(
            f"{folder.label} holds a PEFT adapter, which is not applied; merge it into its model with "
            "merge_and_unload(), and save that in a new folder"
        )
    if CONFIG not in folder.names:
        for_files = "" if folder.revision else "; for module files, give each file, or use --store"
        advice = folder.location_hint() or for_files
        raise SetupError(f"{folder.label} has no {CONFIG}, which says what a model's tensors compute{advice}")
    config = Config.read(folder.fetch(CONFIG), f"{CONFIG} of {folder.label}")
    return list_modules(Architecture(config), Tensors(folder, config, filename), folder.label)


def list_modules(architecture: Architecture, tensors: TensorSource, label: str) -> Listing:
    """Every module that the config has. One whose tensors are absent or wrong raises only when it is opened."""
    groups = _group(architecture, tensors, label)
    listing: Listing = {}
    for place, names in groups.items():
        if place.name in listing:
            raise SetupError(f"{label} holds {place.name} twice, in two layouts; save the model again")
        stored = StoredBlock(label, architecture, place, tensors, names)
        listing[place.name] = LazyMixture(stored.experts, stored.open) if place.block.routed else stored.open
    for place in architecture.missing(groups):
        refuse = partial(_refuse_missing, label, place.name)
        listing[place.name] = LazyMixture(architecture.experts(place) or 1, refuse) if place.block.routed else refuse
    return listing


def _group(architecture: Architecture, tensors: TensorSource, label: str) -> dict[Place, dict[str, str]]:
    """Each block's tensors: their stored names, by what follows the block's prefix."""
    groups: dict[Place, dict[str, str]] = {}
    for stored in tensors.names:
        plain = WRAPPERS.sub("", stored)
        if place := architecture.locate(plain):
            other = groups.setdefault(place, {}).setdefault(plain[len(place.prefix) + 1 :], stored)
            if other != stored:
                both = " and ".join(quote(name, 200) for name in sorted((other, stored)))
                raise SetupError(f"{label} holds one tensor under two names, {both}; save the model again")
    if not groups:
        raise SetupError(
            f"{label} has no FFN tensors named as a {architecture.model_type} model's are, such as "
            f"{architecture.example}; check that the config belongs to these weights"
        )
    return groups


def _refuse_missing(label: str, name: str, *_: object) -> NoReturn:
    raise MissingLayerError(f"{label} has no tensors for {name}")
