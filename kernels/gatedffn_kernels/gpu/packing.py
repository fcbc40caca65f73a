"""Weights laid out for the projection kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels.weights import Projection

ALIGNMENT = 64  # widths are padded with zeros to a multiple of this, so that loads can be wide and asynchronous
WEAVE = 8  # a thread of a tensor-core product holds outputs 8 apart, so it gets a gate together with its up


@dataclass(frozen=True)
class Packed:
    weight: Tensor  # [columns, depth], in the stored dtype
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
        return cls(
            _weave([each.weight.T for each in projections]),
            _weave(scales) if scales else None,
            _weave([bias.float() for bias in biases]) if has_bias else None,
        )

    @property
    def columns(self) -> int:
        return self.weight.shape[0]

    @property
    def depth(self) -> int:
        return self.weight.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.weight, self.scale, self.bias) if each is not None)


def padded(tensor: Tensor) -> Tensor:
    """The last axis made up to a multiple of ALIGNMENT."""
    missing = -tensor.shape[-1] % ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


def _weave(tensors: Sequence[Tensor]) -> Tensor:
    padding = [amount for size in reversed(tensors[0].shape) for amount in (0, -size % ALIGNMENT)]
    runs = [torch.unflatten(F.pad(each, padding), 0, (-1, WEAVE)) for each in tensors]
    return torch.stack(runs, dim=1).flatten(0, 2).contiguous()
