"""A block's weights made into something that answers NumPy rows, on any back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from gatedffn.codecs import Array
from gatedffn.engine.accuracy import REQUEST_DTYPES
from gatedffn.engine.cuda import Ring, StagedRunner
from gatedffn_kernels import FusedFFN, Weights, backends, eager
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.backends import BackendName, Kernel
from gatedffn_kernels.spec import Spec

if TYPE_CHECKING:
    from gatedffn_kernels import cpu

Runner = Callable[[list[Array], bool], tuple[Array, ...]]
"""(blocks of rows of one dtype, hidden) → (y,) or (y, hidden), with a row for each row of the blocks."""

POSTED = "the posted FFN"
INLINE_FLOPS = 50_000_000  # about 150 µs of one core
TURN_FLOPS = 3_000_000_000  # about 10 ms of one core
# Reading the weights takes about as long as the arithmetic for this many rows.
CACHED_READ_ROWS, UNCACHED_READ_ROWS = 4, 16
NARROWEST = 64  # a narrower layer costs the kernel as much as one this wide


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    spec: Spec
    nbytes: int
    backend: BackendName
    run: Runner
    inline_rows: int = 0  # the most rows that may run on the event loop
    turn_rows: int = 0  # and the most while the kernel takes the loop's core in any case
    fallback: str | None = None  # why it is not served in the fastest way


def resident_module(
    name: str, weights: Weights, backend: BackendName, ring: Ring | None, fallback: str | None = None
) -> Module:
    """Packed and compiled. On a GPU its batches go through the ring."""
    ffn = FusedFFN(weights, backend=backend)
    kernel, spec = ffn.kernel, ffn.spec
    if ffn.backend == "cpu":
        return _on_cpu(name, spec, cast("cpu.FFN", kernel))
    run: Runner = partial(_run_unstaged, kernel, weights.device)
    if ring and ring.holds_a_row(spec):
        run = StagedRunner(ring, kernel, spec)
    for dtype in REQUEST_DTYPES:
        run([np.zeros((1, spec.d_model), dtype)], False)
    return Module(name, spec, kernel.nbytes, ffn.backend, run, fallback=fallback)


def posted_module(weights: Weights, backend: BackendName, device: torch.device) -> Module:
    """Weights that serve one request are not worth packing, nor on a GPU worth compiling for."""
    if backend == "cpu":
        from gatedffn_kernels import cpu

        return _on_cpu(POSTED, weights.spec, cpu.FFN(weights, packed=False))

    def run(parts: list[Array], hidden: bool) -> tuple[Array, ...]:
        nonlocal weights
        weights = weights.to(device)
        return _run_unstaged(eager.FFN(weights, backends.load(backend).elementwise), device, parts, hidden)

    return Module(POSTED, weights.spec, weights.nbytes, "torch", run)


def _on_cpu(name: str, spec: Spec, kernel: "cpu.FFN") -> Module:
    """Posted weights are packed as they are read, which is too slow for a turn on the event loop."""
    d_model, d_ff, d_out = (max(NARROWEST, each) for each in (spec.d_model, spec.d_ff, spec.d_out))
    flops = replace(spec, d_model=d_model, d_ff=d_ff, d_out=d_out).flops_per_row
    return Module(
        name,
        spec,
        kernel.nbytes,
        "cpu",
        lambda parts, hidden: kernel.run(_join(parts), hidden),
        inline_rows=INLINE_FLOPS // flops - CACHED_READ_ROWS,
        turn_rows=0 if name == POSTED else TURN_FLOPS // flops - UNCACHED_READ_ROWS,
    )


def _run_unstaged(kernel: Kernel, device: torch.device, parts: list[Array], hidden: bool) -> tuple[Array, ...]:
    return tuple(map(to_array, kernel(to_tensor(_join(parts)).to(device), hidden)))


def _join(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
