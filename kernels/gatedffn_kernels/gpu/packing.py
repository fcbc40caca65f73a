"""Weights laid out for the projection kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.formats import Projection

ALIGNMENT = 64  # widths are padded with zeros to a multiple of this, so that loads can be wide and asynchronous
WEAVE = 8  # a thread of a tensor-core product holds outputs 8 apart, so it gets a gate together with its up


@dataclass(frozen=True)
class Packed:
    weight: Tensor  # [columns, depth] in the stored dtype, or int8 in words [columns, depth / 4]
    scale: Tensor | None  # [columns] float32
    bias: Tensor | None  # [columns] float32

    @classmethod
    def of(cls, *projections: Projection) -> "Packed":
        """One projection, or the gate and up with their columns alternating in runs of WEAVE."""
        scales = [each.scale for each in projections if each.scale is not None]
        biases = [
            each.weight.new_zeros(each.weight.shape[1]) if each.bias is None else each.bias for each in projections
        ]
        has_bias = any(each.bias is not None for each in projections)
        weight = _weave([each.weight.T for each in projections])
        return cls(
            _in_words(weight) if scales else weight,
            _weave(scales) if scales else None,
            _weave([bias.float() for bias in biases]) if has_bias else None,
        )

    @property
    def columns(self) -> int:
        return self.weight.shape[0]

    @property
    def depth(self) -> int:
        return self.weight.shape[1] * self.per_element

    @property
    def per_element(self) -> int:
        """The weights in each element of `weight`."""
        return 1 if self.scale is None else 4

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.weight, self.scale, self.bias) if each is not None)


def padded(tensor: Tensor) -> Tensor:
    """The last axis made up to a multiple of ALIGNMENT."""
    missing = -tensor.shape[-1] % ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


def _in_words(weight: Tensor) -> Tensor:
    """An int32 holds the four int8 that one thread multiplies, from depths k, k + WEAVE, k + 1 and k + 1 + WEAVE."""
    return torch.unflatten(weight, 1, (-1, 2, WEAVE)).mT.flatten(1).view(torch.int32)


def _weave(tensors: Sequence[Tensor]) -> Tensor:
    padding = [amount for size in reversed(tensors[0].shape) for amount in (0, -size % ALIGNMENT)]
    runs = [torch.unflatten(F.pad(each, padding), 0, (-1, WEAVE)) for each in tensors]
    return torch.stack(runs, dim=1).flatten(0, 2).contiguous()
