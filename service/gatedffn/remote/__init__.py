"""Running a transformers model's FFN blocks on a server."""

import copy
import inspect
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor, nn

from gatedffn.client import Client, Info
from gatedffn.errors import GatedFFNError
from gatedffn_kernels import reference
from gatedffn_kernels.inference import forward_only

Model = TypeVar("Model", bound=nn.Module)

PROBE_SCALES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # one row each, so that some row meets the activation's bend
INT8_TOLERANCE = 0.1
OWN_SUBMODULE = "offload replaces only FFNs that are submodules of their own, with x as their one argument"


class OffloadError(GatedFFNError):
    """The server's modules cannot stand in for the model's FFNs. The model is as it was."""


class RemoteFFN(nn.Module):
    """A resident module of a server, in place of a local FFN."""

    def __init__(self, client: Client, module: str, dtype: torch.dtype | None = None) -> None:
        """x is cast to `dtype`, if that is given."""
        super().__init__()
        self.client, self.module, self.dtype = client, module, dtype

    def forward(self, x: Tensor) -> Tensor:
        return forward_only(self._call, x.to(self.dtype or x.dtype), f"{self.module}, an offloaded FFN,")

    def _call(self, x: Tensor) -> Tensor:
        return self.client.ffn(x, module=self.module).to(x)

    def extra_repr(self) -> str:
        return self.module


def offload(model: Model, client: Client) -> Model:
    """Replaces each of the model's FFNs that the server holds with a call to it, and lets go of its weights.

    Every block is first compared with the server's on a probe input. If one differs, nothing is replaced.
    """
    if not isinstance(client, Client):
        raise TypeError(f"offload takes a gatedffn.client.Client, not a {type(client).__name__}")
    modules = client.modules()
    agreeing, refusals = [], []
    for pairs in _pair_by_alias(model, modules).values():
        try:
            errors = [_probe(name, model.get_submodule(name), served, client) for name, served in pairs.items()]
        except OffloadError as refusal:
            refusals.append(str(refusal))
        else:
            agreeing.append((max(errors), pairs))
    if not agreeing:
        raise OffloadError("\n".join(dict.fromkeys(refusals)) or _nothing_in_common(model, modules))
    _, pairs = min(agreeing, key=lambda each: (each[0], -len(each[1])))  # the closest copy, and then the fullest
    for name, served in pairs.items():
        # A T5 in float16 keeps its down projections in float32, since their outputs would overflow.
        dtypes = {parameter.dtype for parameter in model.get_submodule(name).parameters()}
        widest = reduce(torch.promote_types, dtypes) if len(dtypes) > 1 else None
        model.set_submodule(name, RemoteFFN(client, served["name"], widest))
    return model


def _pair_by_alias(model: nn.Module, modules: list[Info]) -> dict[tuple[str, ...], dict[str, Info]]:
    """For each model on the server, its modules by the names of the submodules that they would replace.

    A served name is an alias, if any, then the submodule's name, give or take the wrappers that a head adds.
    """
    wrappers = {"model", getattr(model, "base_model_prefix", "")}
    local = {
        tuple(part for part in name.split(".") if part not in wrappers): name
        for name, submodule in model.named_modules()
        if any(part.isdigit() for part in name.split(".")) and not isinstance(submodule, RemoteFFN)
    }
    paired: dict[tuple[str, ...], dict[str, Info]] = {}
    for served in modules:
        parts = served["name"].split(".")
        for start in range(len(parts)):
            tail = tuple(part for part in parts[start:] if part not in wrappers)
            if tail not in local and tail[-2:-1] == ("experts",):  # transformers stacks them in one submodule
                tail = tail[:-1]
            if tail in local:
                paired.setdefault(tuple(parts[:start]), {})[local[tail]] = served
                break
    return paired


def _probe(name: str, block: nn.Module, served: Info, client: Client) -> float:
    """The worst row's error, rounded up to float32's own. Raises if rounding does not account for it."""
    compound = any(word in child for child, _ in block.named_children() for word in ("attn", "attention", "experts"))
    if compound or len(inspect.signature(block.forward).parameters) != 1:
        raise OffloadError(
            f"{name} is a {type(block).__name__}, which does more than one FFN: {OWN_SUBMODULE}; "
            "leave it out with --only, or call client.ffn from the model's code"
        )
    differs = f"{name} is not the server's {served['name']}"
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, len(PROBE_SCALES), served["d_model"], generator=generator, dtype=torch.float32, device="cpu")
    x *= x.new_tensor(PROBE_SCALES)[:, None]
    try:
        with torch.no_grad():
            expected = copy.deepcopy(block).to("cpu", torch.float32).eval()(x)
    except RuntimeError as error:
        raise OffloadError(f"{differs}: it fails on {served['d_model']} columns ({error})") from error
    y = client.ffn(x, module=served["name"])
    if not isinstance(expected, Tensor) or expected.shape != y.shape:
        raise OffloadError(f"{differs}: their outputs have different shapes")

    floor = 2 * reference.tolerance(torch.float32, torch.device(served["device"]))  # both sides round
    row_error, allowed = reference.row_error(y, expected.double()), max(floor, _rounding(block, served["dtype"]))
    if not row_error <= allowed:
        raise OffloadError(
            f"{differs}: on a probe input they differ by {row_error:.1e}, and rounding explains {allowed:.0e}; "
            "serve the checkpoint and the revision that this model was loaded from"
        )
    return max(row_error, floor)


def _rounding(block: nn.Module, served_dtype: str) -> float:
    """The error that comes of one side's having rounded the weights: by --quantize, or by loading in 16 bits."""
    if served_dtype == "int8":
        return INT8_TOLERANCE
    narrowed = {each.dtype for each in block.parameters() if each.itemsize == 2} - {getattr(torch, served_dtype)}
    return max((reference.tolerance(dtype, torch.device("cpu")) for dtype in narrowed), default=0.0)


def _nothing_in_common(model: nn.Module, modules: list[Info]) -> str:
    if any(isinstance(each, RemoteFFN) for each in model.modules()):
        return "this model is already offloaded, and the server holds none of the blocks that it has left"
    held = f"modules such as {modules[0]['name']}" if modules else "no modules"
    return (
        f"the server holds {held}, and none is named after a local submodule of this {type(model).__name__}; "
        f"serve the model's own checkpoint ({OWN_SUBMODULE})"
    )
