"""A checkpoint's tensors, shown as if none were quantised."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import Folder
from gatedffn.loader.quantized.methods import ACTIVATION_PARTS, METHODS, find_method
from gatedffn.loader.quantized.parts import Parts
from gatedffn.loader.shards import Shards
from gatedffn_kernels import InputError
from gatedffn_kernels.arrays import FLOATS, dtype_name
from gatedffn_kernels.formats import Projection

CODES = ("weight", "weight_packed", "qweight", "blocks")  # the parts that hold a weight's own numbers


@dataclass(frozen=True)
class Reader:
    """`experts` picks from the first axis of a stacked tensor, and the rest of it is not read."""

    label: str
    read: Callable[[str, Sequence[int] | None], Tensor]
    # Takes the arguments of `projection`, and gives None for a weight that is not quantised.
    quantized: Callable[[str, bool, Sequence[int] | None], Projection | None] = lambda *_: None

    def tensor(self, name: str, experts: Sequence[int] | None = None) -> Tensor:
        return self.read(name, experts)

    def projection(self, name: str, in_out: bool = False, experts: Sequence[int] | None = None) -> Projection:
        """`in_out` says that the tensor is stored [in, out] when it is not quantised."""
        try:
            if projection := self.quantized(name, in_out, experts):
                return projection
            weight = self.read(name, experts)
            if weight.dtype not in FLOATS:
                raise InputError(f"it is {dtype_name(weight.dtype)}, and the config has no quantization_config for it")
            return Projection(weight if in_out or weight.ndim < 2 else weight.mT)
        except InputError as error:
            raise SetupError(f"{self.label}: {quote(name, 200)} cannot be served: {error}") from None


class Tensors:
    def __init__(self, folder: Folder, config: Config, filename: str | None = None) -> None:
        self._quantization = find_method(folder, config)
        self._shards = shards = Shards(folder, config, filename)
        method = self._quantization[0] if self._quantization else None
        self._parts = _group(shards.files, method.parts) if method else {}
        hidden = {name for parts in self._parts.values() for name in parts.values()}
        self.names = (shards.files.keys() - hidden) | self._parts.keys()
        if method:
            self.names -= {name for name, _, weight in _find(self.names, ACTIVATION_PARTS) if weight in self.names}
        self.extra_biases = method is METHODS["gptq"]  # AutoGPTQ gives one to each layer, whether the model has or not
        self.meta = Reader(folder.label, shards.meta, partial(self._projection, True))
        self.data = Reader(folder.label, shards.read, partial(self._projection, False))

    @cached_property
    def quantized(self) -> set[str]:
        """The names of the weights that are stored quantised. This reads the header of every shard that has one."""
        codes = {name: self._shards.meta(parts[self._codes(name)]) for name, parts in self._parts.items()}
        return {name for name, tensor in codes.items() if tensor.dtype not in FLOATS}

    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored. The last two sizes of a quantised weight are those of its packed codes."""
        part = self._codes(name)
        shape = self._shards.entry(self._stored(name)[part]).shape
        return shape[:-1] if part == "blocks" else shape

    def signature(self, name: str) -> Hashable:
        """Equal for tensors that are stored alike."""
        return tuple((part, self._shards.entry(each)) for part, each in sorted(self._stored(name).items()))

    def _stored(self, name: str) -> dict[str, str]:
        return self._parts.get(name, {"weight": name})

    def _codes(self, name: str) -> str:
        return next(part for part in CODES if part in self._stored(name))

    def _projection(self, meta: bool, name: str, in_out: bool, experts: Sequence[int] | None) -> Projection | None:
        """None if the weight is not quantised. Stacked experts are converted one at a time."""
        stored, part = self._stored(name), self._codes(name)
        codes = self._shards.meta(stored[part])
        if codes.dtype in FLOATS and len(stored) > 1:
            raise InputError(f"it is {dtype_name(codes.dtype)}, yet has scales; give a checkpoint that is compressed")
        if self._quantization is None or (part == "weight" and codes.dtype in FLOATS):
            return None
        convert = partial(self._convert, meta, name, in_out and part == "weight")
        if len(self.shape(name)) != 3:
            return convert(None)
        ids = range(len(codes)) if experts is None else experts
        if meta:
            return convert((ids[0], len(codes))).map(lambda tensor: tensor.new_empty(len(ids), *tensor.shape))
        return Projection.stack((convert((each, len(codes))) for each in ids), len(ids))

    def _convert(self, meta: bool, name: str, transposed: bool, expert: tuple[int, int] | None) -> Projection:
        """`expert` is an id, and the number of experts in the stack."""
        assert self._quantization
        method, settings = self._quantization
        tensors = {part: self._part(meta, each, expert) for part, each in self._stored(name).items()}
        if transposed:
            tensors = {part: each.mT if each.ndim == 2 else each for part, each in tensors.items()}
        parts = Parts(name.removesuffix(".weight"), tensors)
        projection = method.layout(parts, settings)
        if parts.left:
            raise InputError(f"its {min(parts.left)} is left over, and ignoring it could give wrong weights")
        return projection

    def _part(self, meta: bool, name: str, expert: tuple[int, int] | None) -> Tensor:
        # A packed weight's exact width is in a tensor, which is read unless that would download a whole shard.
        is_width = name.endswith(".weight_shape") and self._shards.folder.revision is None
        read = self._shards.meta if meta and not is_width else self._shards.read
        shape = self._shards.entry(name).shape
        if expert is None or math.prod(shape) == 1:
            return read(name, None)
        if shape[0] != expert[1]:
            raise InputError(f"{name} has shape {list(shape)}, but there are {expert[1]} experts")
        return read(name, [expert[0]])[0]


def _group(names: Collection[str], endings: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The stored names of each quantised weight's parts, by the name that the weight would have if it were not."""
    groups: dict[str, dict[str, str]] = {}
    for name, ending, weight in _find(names, endings):
        groups.setdefault(weight, {"weight": weight} if weight in names else {}).setdefault(endings[ending], name)
    return {weight: parts for weight, parts in groups.items() if not parts.keys().isdisjoint(CODES)}


def _find(names: Collection[str], endings: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Each name that has one of the endings, that ending, and the plain name of the weight that it goes with."""
    longest_first = tuple(sorted(endings, key=len, reverse=True))
    for name in names:
        if name.endswith(longest_first):
            ending = next(each for each in longest_first if name.endswith(each))
            yield name, ending, name.removesuffix(ending) + (".weight" if ending.startswith(".") else "")
