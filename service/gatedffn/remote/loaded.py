"""`offload`: moving the FFNs of a model that is already loaded."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gatedffn.client import Client
from gatedffn.errors import OffloadError, SetupError
from gatedffn.loader.architecture import Architecture
from gatedffn.remote.checkpoints import open_checkpoint
from gatedffn.remote.ffns import FFN, ModelTensors, Position, architecture_of, as_offload_error, list_ffns
from gatedffn.remote.modules import Remote
from gatedffn.remote.placement import ByPosition, as_clients, find_candidates, holders, place
from gatedffn.remote.swap import check_replaceable, swap
from gatedffn.remote.verification import check_maths
from gatedffn_kernels import Weights

Model = TypeVar("Model", bound=nn.Module)


@as_offload_error()
def offload(
    model: Model,
    client: Client | Sequence[Client],
    *,
    partial: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Replaces a transformers model's FFNs and experts with calls to the servers that hold the same weights.

    If an FFN differs from the servers' or cannot be replaced, it raises `OffloadError` and changes nothing. FFNs that
    no server holds stay local if `partial`, which is the default for one client, and are an error for a list.

    Weights that were rounded as they were loaded are compared through the model's `checkpoint`, a folder or an id in
    the hub's cache, which defaults to `model.name_or_path`.
    """
    clients, inner = as_clients(client), _transformers_model(model)
    architecture, tensors = architecture_of(inner.config), ModelTensors(inner)
    is_offloaded = any(isinstance(each, Remote) for each in inner.modules())
    if is_offloaded and not any(map(architecture.locate, tensors.names)):
        raise OffloadError("every FFN of this model is offloaded already")
    ffns = list_ffns(architecture, tensors, f"this {type(inner).__name__}")
    candidates = find_candidates(clients, architecture, ffns)
    for position, ffn in ffns.items():
        if candidates[position]:
            check_replaceable(inner, architecture, ffn)

    held = {position: holders(ffn, candidates[position]) for position, ffn in ffns.items()}
    if unmatched := {position: each for position, each in candidates.items() if each and not held[position]}:
        held |= _held_before_rounding(str(checkpoint or inner.name_or_path), architecture, ffns, unmatched)
    try:
        shares = place(ffns, candidates, held, isinstance(client, Client) if partial is None else partial)
    except OffloadError as error:
        if unmatched and checkpoint is None:
            error.add_note(
                "If the model's weights were only rounded, give the folder that they came from as checkpoint=."
            )
        raise
    for position in shares:
        check_maths(inner.get_submodule(ffns[position].name), ffns[position])
    swap(inner, [(ffns[position], each) for position, each in shares.items()])
    return model


def _transformers_model(model: nn.Module) -> Any:
    """The model itself, or the one that PEFT, torch.compile or the caller has wrapped."""
    for each in model.modules():
        if hasattr(vars(each).get("config"), "model_type") and "name_or_path" in vars(each):
            return each
    raise OffloadError(f"this {type(model).__name__} is not a transformers model, and does not hold one")


def _held_before_rounding(
    source: str, architecture: Architecture, ffns: Mapping[Position, FFN], candidates: ByPosition
) -> ByPosition:
    """The servers that hold the checkpoint's FFN, where the model's is exactly that FFN in a narrower dtype.

    No tolerance could tell rounding from a small edit. A checkpoint that is stored quantised is matched here too.
    """
    revisions = [served.info["revision"] for each in candidates.values() for served in each]
    for revision in dict.fromkeys(revisions) if source else ():
        with suppress(SetupError, OSError):  # the hub's library raises OSError for what is not in its cache
            tensors = open_checkpoint(source, revision=revision, local_files_only=True).tensors
            stored = list_ffns(architecture, tensors, source)
            held = {
                position: found
                for position, each in candidates.items()
                if position in stored
                and (found := holders(stored[position], each))
                and all(map(_is_rounded, ffns[position].parts(), stored[position].parts()))
            }
            if held:
                return held
    return {}


def _is_rounded(loaded: Weights, stored: Weights) -> bool:
    return all(
        _is_cast(ours.weight, theirs.dequantize(torch.float64 if stored.has_float64 else torch.float32))
        and (ours.bias is None or theirs.bias is None or _is_cast(ours.bias, theirs.bias))
        for ours, theirs in zip(loaded.projections, stored.projections, strict=True)
    )


def _is_cast(loaded: Tensor, stored: Tensor) -> bool:
    """A tensor may have been widened again after it was rounded."""
    dtypes = dict.fromkeys((loaded.dtype, torch.bfloat16, torch.float16))
    return any(loaded.cpu().equal(stored.to(dtype).to(loaded.dtype)) for dtype in dtypes)
