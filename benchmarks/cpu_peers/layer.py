"""A seeded SwiGLU layer, its rows and routes, and what a contender is."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gatedffn_kernels import Weights

DISTINCT = 3  # experts; the rest are copies of them, which take as long to read but not to quantise
COPIES = 6  # of a dense layer; calls take turns among them, so that none stays in the cache
ROUTES = 60  # calls before a route repeats

Call = Callable[[Tensor, Tensor], Tensor]  # int64 ids and float32 weights [rows, k] → y


class Contender(NamedTuple):
    weights: Weights  # the distinct experts as it holds them, to judge its error by
    bind: Callable[[Tensor], Call]  # to x, outside the timing
    credit: float = 1.0  # multiplies its times, if it cannot use every core


@dataclass(frozen=True)
class Layer:
    """A dense layer is a mixture of its copies, with every row of a call routed to one of them at a weight of 1."""

    d_model: int
    d_ff: int
    experts: int
    top_k: int
    is_dense: bool
    _formats: dict[str, Weights] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"(\d+)x(\d+)(?:x(\d+)/(\d+))?", text)):
            raise ValueError(text)
        d_model, d_ff, experts, top_k = match.groups()
        return cls(int(d_model), int(d_ff), int(experts or COPIES), int(top_k or 1), is_dense=not experts)

    def __str__(self) -> str:
        size = f"{self.d_model}×{self.d_ff}"
        return f"dense {size}" if self.is_dense else f"{self.experts} experts of {size}, top {self.top_k}"

    @cached_property
    def originals(self) -> Tensor:
        """For each expert, the distinct one that it is a copy of."""
        return torch.arange(self.experts) % (1 if self.is_dense else DISTINCT)

    def weights(self, format: str = "bfloat16") -> Weights:
        """The distinct experts."""
        if format not in self._formats:
            self._formats[format] = self._seeded() if format == "bfloat16" else self.weights().quantized(format)
        return self._formats[format]

    def rows(self, count: int) -> Tensor:
        """bfloat16. As with `routes`, a smaller count gives the first rows of a larger one."""
        return torch.stack([torch.randn(self.d_model, generator=_seed(row)) for row in range(count)]).bfloat16()

    def routes(self, count: int) -> list[tuple[Tensor, Tensor]]:
        if self.is_dense:
            return [(torch.full((count, 1), copy), torch.ones(count, 1)) for copy in range(COPIES)]
        scores = (torch.rand(count, self.experts, generator=_seed(call)).topk(self.top_k) for call in range(ROUTES))
        return [(ids, weights.softmax(dim=-1)) for weights, ids in scores]

    def _seeded(self) -> Weights:
        wide, narrow, count = (self.d_ff, self.d_model), (self.d_model, self.d_ff), int(self.originals.max()) + 1
        tensors = {
            f"{role}_proj.weight": torch.randn(count, *shape, generator=_seed(seed)).div_(shape[1] ** 0.5).bfloat16()
            for seed, (role, shape) in enumerate({"gate": wide, "up": wide, "down": narrow}.items(), 1000)
        }
        return Weights.named(tensors, "swiglu", stacked=True)


def _seed(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
