"""`from_pretrained`: loading a model without the FFNs that servers hold."""

import copy
import os
import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from gatedffn.client import Client
from gatedffn.errors import OffloadError
from gatedffn.loader.architecture import Architecture
from gatedffn.remote.checkpoints import GENERATION_CONFIG, HUB_OPTIONS, Checkpoint, open_checkpoint
from gatedffn.remote.ffns import FFN, ModelTensors, Position, architecture_of, as_offload_error, list_ffns
from gatedffn.remote.placement import Share, as_clients, find_candidates, holders, place
from gatedffn.remote.swap import check_replaceable, swap

NOT_CONFIG = ("dtype", "torch_dtype", "quantization_config")  # arguments that a config would take as its own
OTHER_WEIGHTS = ("state_dict", "gguf_file", "key_mapping")  # arguments that would change the FFNs' weights


@as_offload_error()
def from_pretrained(
    source: str | os.PathLike[str],
    client: Client | Sequence[Client],
    *,
    model_class: Any = None,
    partial: bool = False,
    **kwargs: Any,
) -> Any:
    """The transformers model at `source`, a folder or an id on the hub, with its FFNs and experts on the servers.

    Their weights are read once, a few at a time, to check the servers' digests, and are never kept. An FFN that no
    server holds raises `OffloadError`, or is loaded if `partial`. `model_class` defaults to the class that saved the
    checkpoint. Other arguments go to its `from_pretrained`.
    """
    import transformers

    clients, source = as_clients(client), os.fspath(source)
    if given := [name for name in OTHER_WEIGHTS if kwargs.pop(name, None) is not None]:
        raise OffloadError(
            f"{given[0]} cannot be applied to FFNs on a server; save the model, and serve and load that checkpoint"
        )
    hub_options = {name: kwargs.pop(name) for name in (*HUB_OPTIONS, "subfolder") if name in kwargs}
    checkpoint = open_checkpoint(source, variant=kwargs.get("variant"), **hub_options)
    config = copy.deepcopy(kwargs.pop("config", None)) or checkpoint.folder
    if not isinstance(config, transformers.PreTrainedConfig):
        own = {name: kwargs.pop(name) for name in NOT_CONFIG if name in kwargs}
        if kwargs.get("trust_remote_code") and "auto_map" in transformers.PreTrainedConfig.get_config_dict(config)[0]:
            raise OffloadError(
                f"from_pretrained cannot check the FFNs in the code of {source}; leave out trust_remote_code to use "
                "transformers' own code, or load the model yourself and call offload"
            )
        config, kwargs = transformers.AutoConfig.from_pretrained(config, return_unused_kwargs=True, **kwargs)
        kwargs |= own
    kind = _model_class(config, model_class)

    architecture = architecture_of(config)
    with torch.device("meta"):
        skeleton = kind(config)
    ffns = list_ffns(architecture, ModelTensors(skeleton), f"a {kind.__name__}")
    for ffn in ffns.values():
        check_replaceable(skeleton, architecture, ffn)
    stored = list_ffns(architecture, checkpoint.tensors, source)
    if missing := [ffn.name for position, ffn in ffns.items() if position not in stored]:
        raise OffloadError(f"{source} has no tensors for {missing[0]}, which its config has")
    candidates = find_candidates(clients, architecture, ffns)
    held = {position: holders(stored[position], each) for position, each in candidates.items()}
    shares = place(ffns, candidates, held, partial)

    ignored = set(skeleton._keys_to_ignore_on_load_unexpected or ())  # patterns of tensors that the model does not use
    remote = {rf"^{re.escape(each[position].name)}\." for position in shares for each in (ffns, stored)}
    loader = _without_ffns(kind, [(ffns[position], each) for position, each in shares.items()], ignored | remote)
    if checkpoint.tensors.quantized:
        names = [name for name in checkpoint.tensors.names if _is_local(name, architecture, shares, ignored)]
        kwargs |= _dequantized(checkpoint, config, architecture, names, kwargs)
    path = None if "state_dict" in kwargs else checkpoint.folder
    loaded = loader.from_pretrained(path, config=config, **{"use_safetensors": True} | kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model._keys_to_ignore_on_load_unexpected = ignored
    model.name_or_path = model.config.name_or_path = source
    return loaded


def _model_class(config: Any, given: Any) -> Any:
    """The concrete class for `given`, which may be an auto class. By default it is the class that the config names."""
    import transformers

    if given is None:
        given = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    if issubclass(given, transformers.PreTrainedModel):
        return given
    with torch.device("meta"):
        return type(given.from_config(config))


def _without_ffns(kind: Any, placed: Sequence[tuple[FFN, list[Share]]], skipped: set[str]) -> Any:
    """A class whose `from_pretrained` builds a `kind` with remote FFNs, and so has nowhere to load their weights."""

    def build(_: type, *args: Any, **kwargs: Any) -> Any:
        model = kind(*args, **kwargs)
        for name, parameter in model.named_parameters():  # as transformers would load them: `swap` reads the dtypes
            if parameter.dtype == torch.float16 and set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
                parameter.data = parameter.data.float()
        swap(model, placed)
        model._keys_to_ignore_on_load_unexpected = skipped
        return model

    return type(kind.__name__, (kind,), {"__new__": build, "__module__": kind.__module__})


def _is_local(tensor: str, architecture: Architecture, remote: Container[Position], ignored: set[str]) -> bool:
    place = architecture.locate(tensor)
    return not (place and (place.block, place.layer) in remote) and not any(re.search(each, tensor) for each in ignored)


def _dequantized(
    checkpoint: Checkpoint, config: Any, architecture: Architecture, names: list[str], given: dict[str, Any]
) -> dict[str, Any]:
    """Arguments that hand transformers plain tensors. It reads most quantised layouts only with other libraries."""
    from transformers import GenerationConfig

    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    asked = given.get("dtype") or given.get("torch_dtype") or "auto"
    dtype = (config.dtype or torch.bfloat16) if asked == "auto" else asked
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    tensors = checkpoint.tensors

    def read(name: str) -> Tensor:
        if name not in tensors.quantized:
            return tensors.data.tensor(name)
        place, is_stacked = architecture.locate(name), len(tensors.shape(name)) == 3
        layouts = [each for each in place.block.layouts if each.stacked == is_stacked] if place else []
        in_out = bool(layouts and layouts[0].in_out)
        weight = tensors.data.projection(name, in_out).dequantize(dtype)
        return (weight if in_out else weight.mT).contiguous()

    has_own = (checkpoint.folder / GENERATION_CONFIG).exists()
    own = GenerationConfig.from_pretrained(checkpoint.folder) if has_own else GenerationConfig.from_model_config(config)
    state_dict = {name: read(name) for name in names}
    return {"state_dict": state_dict, "dtype": dtype, "generation_config": given.get("generation_config") or own}
