"""An activation or derivative times up to two factors, in one pass over memory."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gatedffn_kernels.activations import ACTIVATIONS, Formula
from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.formulas import jitted
from gatedffn_kernels.parameters import NO_PARAMETER

BLOCK = 2048
WARPS = 8  # so that a thread moves 16 bytes of a 16-bit tensor at once


def elementwise(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor]) -> Tensor:
    with launch.on(x.device):
        return _launch(formula, x, p, factors)


def warm_up(device: torch.device) -> None:
    """Compiles every kernel that `elementwise` can need: one for each formula and dtype."""

    def dry_runs() -> None:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x = torch.empty(1, dtype=dtype, device=device)
            for activation in ACTIVATIONS:
                for formula in (activation.value, activation.derivative):
                    _launch(formula, x, NO_PARAMETER, (), warmup=True)

    with launch.on(device):
        launch.compile_together(dry_runs)


def _launch(formula: Formula, x: Tensor, p: Tensor, factors: Sequence[Tensor], warmup: bool = False) -> Tensor:
    y = torch.empty_like(x)
    x, first, second, *_ = *map(launch.aligned, (x, *factors)), y, y  # y stands in for a factor that is never read
    variant, nothing = _variant(formula, x.dtype, x.device)
    if p.is_cpu and p.numel() == 1:  # a copy to the GPU would take longer than the launch, and could not be captured
        parameter = (p.item(), nothing, 0)
    else:
        parameter = (0.0, p.to(x.device, torch.float32).contiguous(), p.numel())
    variant((-(-x.numel() // BLOCK), 1), y, x, first, second, *parameter, x.numel(), len(factors), warmup=warmup)
    return y


@cache
def _variant(formula: Formula, dtype: torch.dtype, device: torch.device) -> tuple[launch.Variant, Tensor]:
    """The kernel, and something to stand in for its `p`."""
    nothing = torch.empty(1, dtype=torch.float32, device=device)
    return launch.Variant(pointwise, jitted(formula), BLOCK, num_warps=WARPS), nothing


@triton.jit(do_not_specialize=["p", "size", "factors", "channels"], do_not_specialize_on_alignment=["p"])
def pointwise(
    y: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    scalar: tl.float32,  # the parameter, if `channels` is 0
    p: tl.tensor,  # [channels]
    channels: tl.int64,
    size: tl.int64,
    factors: tl.int32,
    FORMULA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    parameter = tl.broadcast_to(tl.load(p, channels > 0, scalar), at.shape)
    if channels > 1:
        parameter = tl.load(p + at % channels)
    # A mask of unknown alignment forbids vector loads, so only the last block has one.
    if start + BLOCK <= size:
        _block(y, x, first, second, parameter, at, None, factors, FORMULA)
    else:
        _block(y, x, first, second, parameter, at, at < size, factors, FORMULA)


@triton.jit
def _block(
    y: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    parameter: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    factors: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    value = FORMULA(tl.load(x + at, mask).to(tl.float32), parameter)
    if factors > 0:
        value *= tl.load(first + at, mask).to(tl.float32)
    if factors > 1:
        value *= tl.load(second + at, mask).to(tl.float32)
    tl.store(y + at, value.to(y.dtype.element_ty), mask)
