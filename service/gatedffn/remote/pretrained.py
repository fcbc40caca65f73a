"""`from_pretrained`: loading a model without the FFNs that servers hold."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatedffn.client import Client
from gatedffn.errors import OffloadError
from gatedffn.loader.architecture import Architecture
from gatedffn.remote.checkpoints import HUB_OPTIONS, Checkpoint, open_checkpoint
from gatedffn.remote.ffns import FFN, ModelTensors, Position, architecture_of, as_offload_error, list_ffns
from gatedffn.remote.placement import Share, as_clients, find_candidates, holders, place
from gatedffn.remote.swap import check_replaceable, swap

NOT_CONFIG = ("dtype", "torch_dtype", "quantization_config", "config")  # arguments that a config would take as its own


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
    hub_options = {name: kwargs.pop(name) for name in (*HUB_OPTIONS, "subfolder") if name in kwargs}
    checkpoint = open_checkpoint(source, variant=kwargs.get("variant"), **hub_options)
    config = kwargs.pop("config", None) or checkpoint.folder
    if not isinstance(config, transformers.PreTrainedConfig):
        own = {name: kwargs.pop(name) for name in NOT_CONFIG if name in kwargs}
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

    remote_names = [each[position].name for position in shares for each in (ffns, stored)]
    loader = _without_ffns(kind, [(ffns[position], each) for position, each in shares.items()], remote_names)
    if checkpoint.tensors.quantized:
        loaded = _load_dequantized(loader, checkpoint, config, _local_names(checkpoint, architecture, shares), kwargs)
    else:
        loaded = loader.from_pretrained(checkpoint.folder, config=config, **{"use_safetensors": True} | kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = source
    return loaded


def _model_class(config: Any, given: Any) -> Any:
    """A concrete class, from that which saved the config, or from a class or an auto class."""
    import transformers

    if given is None:
        given = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    if issubclass(given, transformers.PreTrainedModel):
        return given
    with torch.device("meta"):
        return type(given.from_config(config))


def _without_ffns(kind: Any, placed: Sequence[tuple[FFN, list[Share]]], names: Sequence[str]) -> Any:
    """A class whose `from_pretrained` builds a `kind` with remote FFNs, and so has nowhere to load their weights."""

    def build(_: type, *args: Any, **kwargs: Any) -> Any:
        model = kind(*args, **kwargs)
        for name, parameter in model.named_parameters():  # as transformers would load them: `swap` reads the dtypes
            if parameter.dtype == torch.float16 and set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
                parameter.data = parameter.data.float()
        swap(model, placed)
        unloaded = {re.escape(f"{name}.") for name in names}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *unloaded}
        return model

    return type(kind.__name__, (kind,), {"__new__": build, "__module__": kind.__module__})


def _local_names(checkpoint: Checkpoint, architecture: Architecture, shares: dict[Position, list[Share]]) -> list[str]:
    places = {name: architecture.locate(name) for name in checkpoint.tensors.names}
    return [name for name, each in places.items() if each is None or (each.block, each.layer) not in shares]


def _load_dequantized(
    loader: Any, checkpoint: Checkpoint, config: Any, names: list[str], kwargs: dict[str, Any]
) -> Any:
    """transformers reads most quantised layouts only with another library and a GPU, so it is handed plain tensors."""
    import transformers

    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    asked = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    dtype = config.dtype or torch.bfloat16 if asked == "auto" else asked
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype

    def read(name: str) -> Tensor:
        tensors = checkpoint.tensors
        if name in tensors.quantized:
            return tensors.data.projection(name).dequantize(dtype).mT.contiguous()
        return tensors.data.tensor(name)

    if (checkpoint.folder / "generation_config.json").exists():
        kwargs.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(checkpoint.folder))
    else:
        kwargs.setdefault("generation_config", transformers.GenerationConfig.from_model_config(config))
    return loader.from_pretrained(
        None, config=config, state_dict={name: read(name) for name in names}, dtype=dtype, **kwargs
    )
