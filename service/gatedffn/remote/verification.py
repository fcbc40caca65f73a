"""Checking that a submodule computes what its weights and its config say. A digest cannot see patched code."""

import inspect

import torch
from torch import Tensor, nn

from gatedffn.errors import OffloadError
from gatedffn.remote.ffns import FFN
from gatedffn_kernels import reference
from gatedffn_kernels.tolerances import tolerance

SCALES = 2 * (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # one for each row, to reach the activation's curve and any clamp
ROUTING_WEIGHT = 0.5  # with 1, code that ignores or renormalises the routing weights would pass


@torch.no_grad()
def check_maths(module: nn.Module, ffn: FFN) -> None:
    """Compares it with float64 on seeded rows.

    A dense FFN, or a mixture's first expert, gets a row of each scale. Every expert then gets one row, which shows
    whether the code treats it differently.
    """
    spec, first = ffn.spec, next(ffn.parts())
    dtype, device = min((each.dtype for each in module.parameters()), key=lambda each: each.itemsize), first.device
    scales, generator = (*SCALES, *[1.0] * len(spec.expert_ids)), torch.Generator().manual_seed(0)
    x = torch.randn(len(scales), spec.d_model, generator=generator, dtype=torch.float32, device="cpu")
    x = (x * x.new_tensor(scales)[:, None]).to(device, dtype)
    modes = {each: each.training for each in module.modules()}
    try:
        with torch.autocast(device.type, enabled=False):
            y = _forward(module.eval(), ffn, x)
    finally:
        for each, training in modes.items():
            each.training = training
    exact, _ = reference.ffn(first, x[: len(SCALES)])
    if spec.experts:
        rows = zip(ffn.parts(), x[len(SCALES) :, None], strict=True)
        exact = torch.cat([exact, *(reference.ffn(expert, row)[0] for expert, row in rows)])
    if not isinstance(y, Tensor) or y.numel() != exact.numel() or _differs(y, exact, dtype):
        raise OffloadError(
            f"{ffn.name} does not compute the {spec.variant} FFN that its config describes, as a server would; "
            "undo any change to its code or its activation"
        )


def _forward(module: nn.Module, ffn: FFN, x: Tensor) -> object:
    """Through `forward`, so that the caller's hooks do not see these rows."""
    if experts := ffn.spec.experts:
        ids = torch.tensor([*[0] * len(SCALES), *range(experts)], device=x.device)
        if not ffn.spec.routing_on_input:
            return module.forward(x, ids[:, None], x.new_full((len(x), 1), ROUTING_WEIGHT)) / ROUTING_WEIGHT
        slots = torch.arange(len(x), device=x.device).clamp(max=len(SCALES))
        copies = x.new_zeros(experts, len(SCALES) + 1, x.shape[1]).index_put((ids, slots), x)
        return module.forward(copies.flatten(0, 1)).unflatten(0, (experts, -1))[ids, slots]
    if "residual" in inspect.signature(type(module).forward).parameters:
        return module.forward(x[None], torch.zeros_like(x[None]))
    return module.forward(x[None])


def _differs(y: Tensor, exact: Tensor, dtype: torch.dtype) -> bool:
    """Whether the error is more than rounding to `dtype` explains. Rows that overflow it are skipped."""
    is_exact = dtype != torch.float32 or torch.get_float32_matmul_precision() == "highest"
    allowed = tolerance(
        torch.float32 if dtype == torch.float64 else dtype if is_exact else torch.bfloat16, exact.device
    )
    errors = (y.to(exact).view_as(exact) - exact).norm(dim=1)
    norms = exact.abs().clamp(min=torch.finfo(dtype).smallest_normal).norm(dim=1)  # below that, errors are absolute
    by_scale = (errors / norms)[: len(SCALES)]
    by_expert = errors[len(SCALES) :].nan_to_num(0, 0).norm() / norms[len(SCALES) :].norm()  # NaN for a dense FFN
    return bool(by_scale[by_scale.isfinite()].mean() > allowed or by_expert > allowed)
