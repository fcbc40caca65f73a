"""Rows through an FFN, whichever protocol brought them: checked against the limits, queued, and shaped again."""

import numpy as np

from gatedffn.codecs import Array, DType, binary, text
from gatedffn.engine.batcher import Job, Outputs
from gatedffn.engine.module import Module
from gatedffn.errors import InvalidError, TooLargeError
from gatedffn.server.exchange import Exchange


async def compute_rows(
    exchange: Exchange, module: Module, x: Array, hidden: bool, is_binary: bool, posted_bytes: int = 0
) -> Outputs:
    """x […, d_model] → y, and `hidden` if it is asked for. `posted_bytes` is the memory for posted weights."""
    service, spec, shape = exchange.service, module.spec, x.shape
    if shape[-1:] != (spec.d_model,) and shape != (0,):  # JSON's empty list is zero rows
        came = f"has {shape[-1]} columns" if shape else "is one number"
        raise InvalidError(f"x {came}, but {module.name} takes {spec.d_model}")
    if len(shape) != 2:
        x = x.reshape(-1, spec.d_model)
    rows, limit = len(x), service.settings.max_flops
    if rows * spec.flops_per_row > limit:
        raise TooLargeError(
            f"{rows} rows take {rows * spec.flops_per_row:.3g} operations, but --max-flops is {limit:.3g}; "
            f"send at most {int(limit // spec.flops_per_row)} at a time"
        )
    widths = (spec.d_out, spec.d_ff) if hidden else (spec.d_out,)
    exchange.hold(x.nbytes + posted_bytes + answer_bytes(rows * sum(widths), x.dtype, is_binary))

    if rows:
        key = None if posted_bytes else (module, x.dtype, hidden)
        engine = service.engine
        inline_rows = engine.inline_rows(module, hidden)
        job = Job(lambda parts: engine.guard(module.run, parts, hidden), x, key, inline_rows, module.turn_rows)
        outputs = await exchange.compute(job)
    else:
        binary.check_shape("y", (*shape[:-1], max(widths)))
        outputs = tuple(np.empty((0, width), x.dtype) for width in widths)
    if len(shape) == 2 or shape == (0,):
        return outputs
    return tuple([each.reshape(*shape[:-1], each.shape[1]) for each in outputs])


def answer_bytes(elements: int, dtype: DType, is_binary: bool) -> int:
    return elements * (dtype.itemsize if is_binary else dtype.itemsize + text.ENCODING_BYTES)
