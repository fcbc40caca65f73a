"""Putting remote modules in place of a model's own, so that nothing which the model did is silently lost."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import torch
from torch import nn

from gatedffn.errors import OffloadError
from gatedffn.loader.architecture import Architecture
from gatedffn.remote.ffns import FFN
from gatedffn.remote.modules import OnServer, RemoteExperts, RemoteFFN, RemoteLlama4Experts
from gatedffn.remote.placement import Share

HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def check_replaceable(model: nn.Module, architecture: Architecture, ffn: FFN) -> None:
    module = model.get_submodule(ffn.name)
    parameters = inspect.signature(type(module).forward).parameters.values()
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    takes_routes = ffn.spec.experts and not ffn.spec.routing_on_input
    is_called_plainly = len(list(parameters)) == 4 if takes_routes else required[2:] in ([], ["residual"])
    if not is_called_plainly or not all(architecture.locate(f"{ffn.name}.{name}") for name in module.state_dict()):
        raise OffloadError(
            f"{ffn.name} is a {type(module).__name__}, which does more than one FFN, and only FFNs that are "
            "submodules of their own can be replaced; call client.ffn from the model's code"
        )
    for name, inner in module.named_modules(prefix=ffn.name):
        if inner is not module and (inner._forward_hooks or inner._forward_pre_hooks):
            raise OffloadError(
                f"{name} has a hook, which could not fire once {ffn.name} runs on a server; remove the hook, put it "
                "on the whole FFN, or leave this FFN off the server"
            )


def swap(model: nn.Module, placed: Sequence[tuple[FFN, list[Share]]]) -> None:
    for ffn, shares in placed:
        local = model.get_submodule(ffn.name)
        remote = _remote(ffn, shares, local).train(local.training)
        for name in HOOKS:  # the same dicts, so that the hooks' handles can still remove them
            setattr(remote, name, getattr(local, name))
        for name, _ in local.named_children():
            remote.add_module(name, OnServer())
        remote.register_load_state_dict_pre_hook(_refuse_weights)  # type: ignore[no-untyped-call]
        model.set_submodule(ffn.name, remote)
    for name, each in model.named_modules():
        prefix = name and f"{name}."
        if hasattr(each, "save_pretrained") and any(ffn.name.startswith(prefix) for ffn, _ in placed):
            vars(each)["save_pretrained"] = _refuse_to_save
            if any(ffn.spec.experts for ffn, _ in placed):
                vars(each)["load_adapter"] = partial(_load_adapter, each)


def _remote(ffn: FFN, shares: list[Share], local: nn.Module) -> nn.Module:
    if ffn.spec.experts:
        return (RemoteLlama4Experts if ffn.spec.routing_on_input else RemoteExperts)(shares)
    # A T5 in float16 keeps its down projections in float32, since their outputs would overflow.
    dtypes = {parameter.dtype for parameter in local.parameters()}
    widest = reduce(torch.promote_types, dtypes) if len(dtypes) > 1 else None
    return RemoteFFN(shares[0], widest)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise OffloadError("this model's FFNs are on a server, so a checkpoint of it would lack their weights")


def _load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stacked experts have no layers for `OnServer` to stand for, and transformers would only warn."""
    report = type(model).load_adapter(model, *args, **kwargs)
    if name := next((name for name in report.unexpected_keys if ".experts." in name), None):
        raise OffloadError(
            f"the adapter's {name} cannot be applied, as those experts are on a server; delete the adapter"
        )
    return report


def _refuse_weights(_: nn.Module, state: Mapping[str, Any], prefix: str, *__: Any) -> None:
    """With `strict=False`, `load_state_dict` would silently drop an offloaded FFN's weights."""
    if name := next((name for name in state if name.startswith(prefix)), None):
        raise OffloadError(f"{name} cannot be loaded, as that FFN's weights are on a server")
