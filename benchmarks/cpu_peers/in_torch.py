"""The contenders that are called as torch is: ours, and `grouped_mm`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpu_peers.layer import Contender, Layer
from gatedffn_kernels import FusedExperts, FusedFFN, Weights
from gatedffn_kernels.formats import Projection
from gatedffn_kernels.spec import ROLES


def ours(layer: Layer, format: str) -> Contender:
    weights = layer.weights(format)
    if layer.is_dense:
        copies = [FusedFFN(weights.expert(0)) for _ in range(layer.experts)]
        return Contender(weights, lambda x: lambda ids, _: copies[ids[0, 0]](x))
    experts = FusedExperts(_all_experts(layer, weights))
    return Contender(weights, lambda x: partial(experts, x))


def grouped_mm(layer: Layer) -> Contender:
    """As transformers calls it: the pairs of a row and an expert are sorted by expert."""
    gate, up, down = (each.weight for each in _all_experts(layer, layer.weights()).projections)

    def call(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort()
        ends = torch.bincount(ids.flatten(), minlength=layer.experts).cumsum(0, dtype=torch.int32)
        rows = x[order // layer.top_k]
        hidden = F.silu(F.grouped_mm(rows, gate, offs=ends)) * F.grouped_mm(rows, up, offs=ends)
        pairs = F.grouped_mm(hidden, down, offs=ends)[order.argsort()]
        return (pairs.view(*ids.shape, -1) * weights[..., None]).sum(dim=1)

    return Contender(layer.weights(), lambda x: partial(call, x))


def _all_experts(layer: Layer, distinct: Weights) -> Weights:
    experts = [distinct.expert(each).projections for each in layer.originals.tolist()]
    stacked = (Projection.stack(each, layer.experts) for each in zip(*experts, strict=True))
    return Weights.of(dict(zip(ROLES, stacked, strict=True)), "swiglu")
