"""A module that a source holds, known by name and shape before any weight is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gatedffn.errors import SetupError
from gatedffn_kernels import Weights


@dataclass(frozen=True)
class LazyWeights:
    name: str
    shapes: Weights  # on torch's meta device
    load: Callable[[], Weights]  # reads this module alone, into host memory that no file backs
    revision: str | None = None  # the commit, if it is from the hub

    def served_shapes(self, quantize: str | None) -> Weights:
        return self.shapes.quantized(quantize) if quantize else self.shapes


@dataclass(frozen=True)
class LazyMixture:
    experts: int  # how many the layer has
    open: Callable[[Sequence[int]], LazyWeights]  # takes the ids of the experts to load, in ascending order


class MissingLayerError(SetupError):
    """The config has this module, but the files have none of its tensors."""


# A source's modules by name. Opening one may cost a request to the hub, so only those that are wanted get opened.
Listing = dict[str, Callable[[], LazyWeights] | LazyMixture]
