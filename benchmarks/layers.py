"""A seeded SwiGLU layer in bfloat16, as a module file that every contender loads."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.processes import Server, gatedffn
from gatedffn_kernels import Weights, reference


class Layer(NamedTuple):
    tensors: dict[str, Tensor]  # [in, out]

    @classmethod
    def seeded(cls, size: str) -> Self:
        """`size` is like 576x1536."""
        d_model, d_ff = map(int, size.split("x"))
        shapes = {"w_gate": (d_model, d_ff), "w_up": (d_model, d_ff), "w_down": (d_ff, d_model)}
        seed = torch.Generator().manual_seed(0)
        return cls({name: (torch.randn(s, generator=seed) / s[0] ** 0.5).bfloat16() for name, s in shapes.items()})

    def save(self, folder: str) -> Path:
        """The module is named `layer`."""
        path = Path(folder, "layer.safetensors")
        safetensors.torch.save_file(self.tensors, path, {"activation": "swiglu"})
        return path

    @contextmanager
    def served(self) -> Iterator[Server]:
        """By gatedffn on its defaults."""
        with tempfile.TemporaryDirectory() as folder, gatedffn(self.save(folder)) as server:
            yield server

    def rows(self, count: int) -> Tensor:
        return torch.randn(count, len(self.tensors["w_up"]), generator=torch.Generator().manual_seed(count))

    def exact(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y and hidden, in float64."""
        return reference.ffn(Weights.named(self.tensors, "swiglu"), x)
