"""Checking that a submodule computes what its weights and its config say. A digest cannot see patched code."""

import inspect

import torch
from torch import Tensor, nn

from gatedffn.errors import OffloadError
from gatedffn.remote.ffns import FFN
from gatedffn_kernels import reference
from gatedffn_kernels.tolerances import tolerance

SCALES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # of the rows, to reach the activation's nonlinear part and any clamp
ROWS_PER_SCALE = 2


@torch.no_grad()
def check_maths(module: nn.Module, ffn: FFN) -> None:
    """On seeded rows, against float64. A mixture's experts share their code, so the first stands for all."""
    weights = next(ffn.parts())
    dtype, device = min((each.dtype for each in module.parameters()), key=lambda each: each.itemsize), weights.device
    shape = len(SCALES), ROWS_PER_SCALE, ffn.spec.d_model
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    x = (x * x.new_tensor(SCALES)[:, None, None]).flatten(0, 1).to(device, dtype)
    modes = {each: each.training for each in module.modules()}
    try:
        with torch.autocast(device.type, enabled=False):
            y = _forward(module.eval(), ffn, x)
    finally:
        for each, training in modes.items():
            each.training = training
    exact, _ = reference.ffn(weights, x)
    if isinstance(y, Tensor) and y.numel() == exact.numel():
        errors = (y.to(exact).view_as(exact) - exact).norm(dim=1) / exact.norm(dim=1)
        is_exact = dtype != torch.float32 or torch.get_float32_matmul_precision() == "highest"
        # Rows that overflow the dtype, or whose exact result is zero, say nothing.
        allowed = tolerance(torch.float32 if dtype == torch.float64 else dtype if is_exact else torch.bfloat16, device)
        if not errors[errors.isfinite()].mean() > allowed:
            return
    raise OffloadError(
        f"{ffn.name} does not compute the {ffn.spec.variant} FFN that its config describes, as a server would; "
        "undo any change to its code or its activation"
    )


def _forward(module: nn.Module, ffn: FFN, x: Tensor) -> object:
    """Through `forward`, so that the caller's hooks do not see these rows."""
    if (experts := ffn.spec.experts) and ffn.spec.routing_on_input:
        return module.forward(x.repeat(experts, 1))[: len(x)]
    if experts:
        return module.forward(x, x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1))
    if "residual" in inspect.signature(type(module).forward).parameters:
        return module.forward(x[None], torch.zeros_like(x[None]))
    return module.forward(x[None])
