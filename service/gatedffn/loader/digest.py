"""A module's digest: a hash of its weights' values and of the maths that it does with them.

It does not depend on strides, on the device or on a cast that loses nothing, so a client can compute it from a model in
memory. XXH3 keeps up with a disk. It guards against mistakes, and is no defence against someone who forges weights.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from xxhash import xxh3_128

from gatedffn.codecs import raw
from gatedffn_kernels import Weights
from gatedffn_kernels.arrays import to_array
from gatedffn_kernels.formats import Projection
from gatedffn_kernels.spec import Spec

CHUNK_ELEMENTS = 1 << 18  # what is transposed or cast at once stays in the cache
NARROW_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def digest(weights: Weights) -> str:
    if weights.experts is not None:
        return mixture_digest(weights.spec, expert_digests(weights))
    spec = weights.spec
    maths = (spec.activation, spec.gated, spec.clamps.bounds, weights.parameter.flatten().tolist())
    hasher = xxh3_128(repr(maths).encode())
    for projection in weights.projections:
        for piece in _pieces(projection):
            hasher.update(piece)
    return hasher.hexdigest()


def expert_digests(mixture: Weights) -> dict[int, str]:
    """The digest of each loaded expert as a dense module, by its id."""
    return {expert_id: digest(mixture.expert(slot)) for slot, expert_id in enumerate(mixture.expert_ids)}


def mixture_digest(spec: Spec, experts: Mapping[int, str]) -> str:
    """The digest of a module that holds these of a layer's experts."""
    return xxh3_128(repr((spec.experts, spec.routing_on_input, sorted(experts.items()))).encode()).hexdigest()


def _pieces(projection: Projection) -> Iterator[bytes | memoryview]:
    groups = projection.groups
    yield repr((projection.encoding, projection.shape, groups and (groups.size, groups.width))).encode()
    tensors = {
        "weight": projection.weight,
        "bias": projection.bias,
        "scale": projection.scale,
        "order": projection.order,
    }
    if groups:
        tensors |= {"scales": groups.scales, "zeros": groups.zeros}
    for name, tensor in tensors.items():
        if tensor is not None:
            rows = tensor.detach().mT if tensor.ndim == 2 else tensor.detach()[None]  # [out, in], as most files have it
            for chunk in map(_narrowed, torch.split(rows, max(1, CHUNK_ELEMENTS // rows.shape[1]))):
                yield f"{name} {chunk.dtype}".encode()
                # A strided chunk is first gathered in its own order: transposing it in the cache is five times as fast.
                yield raw(to_array(chunk if chunk.is_contiguous() else chunk.clone()))


def _narrowed(rows: Tensor) -> Tensor:
    """Floats in the first dtype that holds them exactly. Their first row rules out most dtypes cheaply."""
    if rows.is_floating_point() and rows.itemsize > 1:
        for dtype in NARROW_FLOATS:
            if rows.dtype == dtype or all(each.to(dtype).to(each.dtype).equal(each) for each in (rows[0], rows)):
                return rows.to(dtype)
    return rows
