"""Rows through an FFN, whichever protocol brought them: checked against the limits, queued, and shaped again."""

import numpy as np

from gatedffn.api.exchange import Exchange
from gatedffn.batcher import Job, Outputs
from gatedffn.codecs import Array, DType, text
from gatedffn.engine import Module
from gatedffn.errors import InvalidError, TooLargeError
from gatedffn_kernels.weights import Outline


async def compute_resident(exchange: Exchange, module: Module, x: Array, hidden: bool, is_binary: bool) -> Outputs:
    guard = exchange.service.engine.guard
    rows = as_rows(x, module.outline, module.name)
    job = Job(lambda parts: guard(module.run, parts, hidden), rows, (module, x.dtype, hidden), module.inline_rows)
    return await compute_rows(exchange, job, x.shape, module.outline, hidden, is_binary)


def as_rows(x: Array, outline: Outline, owner: str) -> Array:
    """[…, d_model] → [rows, d_model]. JSON's empty list is zero rows."""
    if x.shape[-1:] != (outline.d_model,) and x.shape != (0,):
        came = f"has {x.shape[-1]} columns" if x.ndim else "is one number"
        raise InvalidError(f"x {came}, but {owner} takes {outline.d_model}")
    return x if x.ndim == 2 else x.reshape(-1, outline.d_model)


async def compute_rows(
    exchange: Exchange,
    job: Job,
    shape: tuple[int, ...],
    outline: Outline,
    hidden: bool,
    is_binary: bool,
    other_bytes: int = 0,
) -> Outputs:
    """y, and `hidden` if it is asked for, with the leading axes of `shape`."""
    rows, limit = len(job.x), exchange.service.settings.max_flops
    if rows * outline.flops_per_row > limit:
        raise TooLargeError(
            f"{rows} rows take {rows * outline.flops_per_row:.3g} operations, but --max-flops is {limit:.3g}; "
            f"send at most {int(limit // outline.flops_per_row)} at a time"
        )
    widths = (outline.d_out, outline.d_ff) if hidden else (outline.d_out,)
    exchange.hold(job.x.nbytes + other_bytes + answer_bytes(rows * sum(widths), job.x.dtype, is_binary))
    outputs = await exchange.compute(job) if rows else tuple(np.empty((0, width), job.x.dtype) for width in widths)
    if len(shape) == 2 or shape == (0,):
        return outputs
    return tuple([each.reshape(*shape[:-1], each.shape[1]) for each in outputs])


def answer_bytes(elements: int, dtype: DType, is_binary: bool) -> int:
    return elements * (dtype.itemsize if is_binary else dtype.itemsize + text.ENCODING_BYTES)
