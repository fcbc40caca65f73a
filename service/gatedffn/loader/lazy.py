"""A module that a source holds, known by name and shape before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass

from gatedffn_kernels import Weights


@dataclass(frozen=True)
class LazyWeights:
    name: str
    shapes: Weights  # on torch's meta device
    load: Callable[[], Weights]  # reads this block alone, into host memory that no file backs

    def served_shapes(self, quantize: str | None) -> Weights:
        return self.shapes.quantized() if quantize else self.shapes


# A source's blocks by name. Opening one may cost a request to the hub, so only those that are wanted get opened.
Listing = dict[str, Callable[[], LazyWeights]]
