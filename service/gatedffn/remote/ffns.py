"""A model's FFNs, read from its submodules or from its checkpoint by the loader that the server uses."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from gatedffn.errors import OffloadError, SetupError
from gatedffn.loader.architecture import Architecture
from gatedffn.loader.assembly import TensorSource
from gatedffn.loader.checkpoint import list_modules
from gatedffn.loader.config import Config
from gatedffn.loader.digest import digest, mixture_digest
from gatedffn.loader.families.blocks import Block
from gatedffn.loader.lazy import LazyMixture, LazyWeights, MissingLayerError
from gatedffn.loader.tensors import Reader
from gatedffn_kernels import Weights
from gatedffn_kernels.spec import Spec

Position = tuple[Block, int]  # a block and a layer, which are the same however a checkpoint spells their names

EXPERTS_AT_ONCE = 4


@dataclass(frozen=True)
class FFN:
    """A dense FFN or a whole mixture, whose weights are read only for as long as they are needed."""

    name: str
    spec: Spec
    listed: Callable[[], LazyWeights] | LazyMixture

    def load(self, expert_ids: Sequence[int] = ()) -> Weights:
        return (self.listed.open(expert_ids) if isinstance(self.listed, LazyMixture) else self.listed()).load()

    def parts(self) -> Iterator[Weights]:
        """The dense FFN, or each expert in turn."""
        ids = self.spec.expert_ids
        if not ids:
            yield self.load()
        for start in range(0, len(ids), EXPERTS_AT_ONCE):
            some = self.load(ids[start : start + EXPERTS_AT_ONCE])
            yield from map(some.expert, range(len(some.expert_ids)))

    def digest(self, expert_ids: Sequence[int] | None) -> str:
        """The digest that a served module has if it holds this FFN, or these of its experts."""
        if not expert_ids:
            return self._digests[0]
        return mixture_digest(self.spec, {each: self._digests[each] for each in expert_ids})

    @cached_property
    def _digests(self) -> list[str]:
        return list(map(digest, self.parts()))


class ModelTensors:
    """A live model's parameters, as the loader reads a checkpoint's."""

    extra_biases = False

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state: dict[str, Tensor] = model.state_dict()
        self.names = self._state.keys()
        self.meta = Reader(type(model).__name__, lambda name, ids: _select(self._state[name].to("meta"), ids))
        self.data = Reader(type(model).__name__, lambda name, ids: _select(self._read(name), ids))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._state[name].shape

    def signature(self, name: str) -> Hashable:
        return self._state[name].shape, self._state[name].dtype

    def _read(self, name: str) -> Tensor:
        """A parameter that `device_map` has put elsewhere is on the meta device until accelerate fetches it."""
        if not self._state[name].is_meta:
            return self._state[name]
        path, _, leaf = name.rpartition(".")
        owner = self._model.get_submodule(path)
        if not hasattr(owner, "_hf_hook"):
            raise OffloadError(f"{name} is on the meta device; to leave FFNs unloaded, use remote.from_pretrained")
        from accelerate.utils import align_module_device

        with align_module_device(owner, "cpu"):
            return owner.get_parameter(leaf).detach()


def architecture_of(config: Any) -> Architecture:
    return Architecture(Config(f"this {type(config).__name__}", config.to_dict()))


def position_of(architecture: Architecture, name: str) -> Position | None:
    """None unless the name is that of one of the architecture's FFNs."""
    place = architecture.locate(f"{name}.weight")
    return (place.block, place.layer) if place and place.name == name else None


def list_ffns(architecture: Architecture, tensors: TensorSource, label: str) -> dict[Position, FFN]:
    """The FFNs whose tensors are present, in the order of the layers."""
    ffns: dict[Position, FFN] = {}
    for name, listed in list_modules(architecture, tensors, label).items():
        with suppress(MissingLayerError):
            whole = listed.open(range(listed.experts)) if isinstance(listed, LazyMixture) else listed()
            position = position_of(architecture, name)
            if position is None or position in ffns:
                raise OffloadError(f"{label} has more than one FFN in the place of {name}")
            ffns[position] = FFN(name, whole.shapes.spec, listed)
    return dict(sorted(ffns.items(), key=lambda item: (item[0][1], item[1].name)))


@contextmanager
def as_offload_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise OffloadError(str(error)) from None


def _select(stacked: Tensor, experts: Sequence[int] | None) -> Tensor:
    return stacked if experts is None else stacked[list(experts)]
