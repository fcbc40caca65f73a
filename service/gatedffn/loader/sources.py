"""From the SOURCE arguments of a command to the modules that they name."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from gatedffn.errors import SetupError, quote, suggest
from gatedffn.loader.checkpoint import list_checkpoint
from gatedffn.loader.folders import CONFIG, INDEX_FILE, Folder, file_names
from gatedffn.loader.lazy import LazyMixture, LazyWeights, Listing, MissingLayerError
from gatedffn.loader.locations import RANDOM, split_alias
from gatedffn.loader.module_file import read_module_file
from gatedffn.loader.stamps import wait_until_settled
from gatedffn.loader.synthetic import list_random
from gatedffn.loader.tensor_file import TensorFile
from gatedffn_kernels import InputError
from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.spec import TENSOR_NAMES

WORD = r"\w[\w.-]*(?<!\.safetensors)(?<!\.json)"
HUB_ID = re.compile(
    rf"(?P<repo>(?:{WORD}/)?{WORD})(?P<subfolder>(?:/{WORD})*)"
    r"(?:/(?P<file>\w[\w.-]*\.(?:safetensors|json))|/)?(?:@(?P<revision>\w[\w./+-]*))?",
    re.ASCII,
)


def find_modules(sources: Sequence[str], only: Sequence[str] = (), activation: str | None = None) -> list[LazyWeights]:
    """The modules whose names match a glob in `only`, or all. Configs and headers are read, but no weights."""
    chosen: dict[str, tuple[Callable[[], LazyWeights], str, str | None]] = {}
    names: list[str] = []
    unmatched = dict.fromkeys(only)

    def is_wanted(name: str) -> bool:
        globs = [glob for glob in only if fnmatchcase(name, glob)]
        for glob in globs:
            unmatched.pop(glob, None)
        return bool(globs) or not only

    for source in sources:
        prefix, location = split_alias(source)
        listing, revision = _list(location, activation)
        for own_name in sorted(listing, key=_natural):
            names.append(name := prefix + own_name)
            if (opener := _choose(name, listing[own_name], is_wanted)) is None:
                continue
            if name in chosen:
                raise SetupError(
                    f"two modules are named {name}, from {chosen[name][1]} and from {source}; "
                    "tell them apart with ALIAS=SOURCE"
                )
            chosen[name] = opener, source, revision
    if names and unmatched:
        raise SetupError(
            f"--only {quote(next(iter(unmatched)))} matches no module; "
            f"it must match a whole name, such as {names[0]} or {names[-1]}"
        )

    modules, missing = [], []
    for name, (opener, source, revision) in chosen.items():
        try:
            modules.append(replace(opener(), name=name, revision=revision))
        except MissingLayerError:
            missing.append((source, name))
    if missing:
        raise _missing_layers(missing)
    for module in modules:
        _check_activation(module, activation)
    return modules


def _choose(
    name: str, listed: Callable[[], LazyWeights] | LazyMixture, is_wanted: Callable[[str], bool]
) -> Callable[[], LazyWeights] | None:
    """What opens the part of a module that is wanted. An expert is wanted by its own name, or by its mixture's."""
    whole = is_wanted(name)
    if not isinstance(listed, LazyMixture):
        return listed if whole else None
    ids = [each for each in range(listed.experts) if is_wanted(f"{name}.{each}") or whole]
    return partial(listed.open, ids) if ids else None


def _missing_layers(missing: list[tuple[str, str]]) -> SetupError:
    source = missing[0][0]
    names = [name for origin, name in missing if origin == source]
    listed = ", ".join(names if len(names) <= 8 else [*names[:6], f"{len(names) - 7} more", names[-1]])
    return SetupError(
        f"{source} has no tensors for {listed}, which its config has; "
        "copy or download the rest, or choose the layers that are there with --only"
    )


def _list(location: str, activation: str | None) -> tuple[Listing, str | None]:
    """The modules at a location, and their commit if they are from the hub."""
    if location.startswith(RANDOM):
        return list_random(location), None
    if not location:
        raise SetupError("a SOURCE is empty; give a model id, a folder, a .safetensors file or random:…")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long or may not be read
        return list_checkpoint(Folder.settled(path)), None
    if os.path.lexists(path):
        return _list_file(path, activation), None
    if (match := HUB_ID.fullmatch(location)) and not _is_mistyped_path(match):
        from gatedffn.loader.hub import HubFolder  # here, so that other sources do not wait for huggingface_hub

        folder = HubFolder(match["repo"], match["subfolder"].lstrip("/"), match["revision"])
        return list_checkpoint(folder, match["file"]), folder.revision
    if "://" in location:
        raise SetupError(f"{quote(location, 200)} is a URL; give a model's id, such as google/flan-t5-small, or a path")
    siblings = file_names(path.parent) if os.path.isdir(path.parent) else ()  # noqa: PTH112
    raise SetupError(f"there is no such file or folder as {quote(location, 200)}{suggest(path.name, siblings)}")


def _is_mistyped_path(match: re.Match[str]) -> bool:
    """What is more than a model's id is on the hub only if it has an owner, who is not a folder here."""
    owner, slash, _ = match["repo"].partition("/")
    return bool(match["subfolder"] or match["file"]) and (not slash or os.path.lexists(owner))


def _list_file(path: Path, activation: str | None) -> Listing:
    if path.suffix != ".json":
        wait_until_settled([path])
        if any(name in TENSOR_NAMES for name in TensorFile.open(path).entries):
            return {path.stem: partial(read_module_file, path, path.stem, activation)}
    elif not INDEX_FILE.fullmatch(path.name):
        raise SetupError(f"{path} holds no weights; give its folder, {path.parent}")
    if CONFIG not in file_names(path.parent):
        raise SetupError(
            f"{path} is not a module file, which holds w_up and w_down (or up_proj.weight and down_proj.weight); "
            f"if it is a model's checkpoint, put the model's {CONFIG} beside it"
        )
    return list_checkpoint(Folder.settled(path.parent), path.name)


def _check_activation(module: LazyWeights, activation: str | None) -> None:
    """--activation supplies what a module file leaves out. It never overrides what a source says."""
    if activation is None:
        return
    try:
        function, gated = find_variant(activation)
    except InputError as error:
        raise SetupError(f"--activation: {error}") from None
    spec = module.shapes.spec
    if function.name != spec.activation or (gated and not spec.gated):
        raise SetupError(
            f"--activation is {activation}, but the source of {module.name} says that it is {spec.variant}; "
            "leave the flag out, as it is only for module files that name no activation"
        )


def _natural(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in name.split(".")]
