"""Rows through a resident module, whichever protocol brought them: checked, sent to its engine, and shaped again."""

import numpy as np

from gatedffn.codecs import FLOAT_NAMES, Array, DType, binary, text
from gatedffn.errors import InvalidError, TooLargeError, WrongWeightsError, quote
from gatedffn.jobs import RowsJob, Signature
from gatedffn.messages import ModuleSpec
from gatedffn.server.exchange import Exchange
from gatedffn.server.experts import read_routing
from gatedffn_kernels.spec import Spec


async def compute_rows(
    exchange: Exchange, module: ModuleSpec, x: Array, routing: dict[str, Array], hidden: bool, is_binary: bool
) -> list[Array]:
    """x […, d_model] → y, and `hidden` if it is asked for. `routing` has any `expert_ids` and `expert_weights`.

    Nothing is awaited until the job is on its way, so the module cannot be unloaded in between.
    """
    spec, inputs, top_k = module.spec, [x], 0
    leading, rows = count_rows(x, spec, module.name)
    if routing or spec.experts:
        inputs += read_routing(exchange, module, leading, routing, hidden)
        top_k = inputs[1].shape[1]
    check_flops(exchange, rows, spec.flops_per_row * (top_k or 1))
    widths, dtype = (spec.d_out, spec.d_ff) if hidden else (spec.d_out,), x.dtype
    exchange.hold(x.nbytes + 8 * rows * top_k + response_bytes(rows * sum(widths), dtype, is_binary))
    if not rows:
        binary.check_shape("y", (*leading, max(widths)))
        return [np.empty((*leading, width), dtype) for width in widths]

    link, memory = exchange.worker.links[module.engine], exchange.worker.arena.memory
    outputs = [exchange.allocate(rows * width * dtype.itemsize) for width in widths]
    signature = Signature(FLOAT_NAMES[dtype], hidden, top_k, module.expert)
    job = RowsJob(next(link.ids), module.id, signature, rows, [*map(exchange.share, inputs), *outputs])
    await exchange.compute(link, job, rows)
    return [np.ndarray((*leading, width), dtype, memory, at) for width, at in zip(widths, outputs, strict=True)]


def count_rows(x: Array, spec: Spec, name: str) -> tuple[tuple[int, ...], int]:
    """x's leading shape, and how many rows that makes."""
    shape = x.shape
    if shape == (0,):  # JSON's empty list is zero rows
        return shape, 0
    if shape[-1:] != (spec.d_model,):
        came = f"has {shape[-1]} columns" if shape else "is one number"
        raise InvalidError(f"x {came}, but {name} takes {spec.d_model}")
    return shape[:-1], x.size // spec.d_model


def check_flops(exchange: Exchange, rows: int, flops_per_row: int) -> None:
    limit = exchange.worker.settings.max_flops
    if rows * flops_per_row > limit:
        raise TooLargeError(
            f"{rows} rows take {rows * flops_per_row:.3g} operations, but --max-flops is {limit:.3g}; "
            f"send at most {int(limit // flops_per_row)} at a time"
        )


def check_digest(module: ModuleSpec, digest: str | None) -> None:
    if digest is not None and digest != module.digest:
        raise WrongWeightsError(
            f"{module.name} has the digest {module.digest}, but the request expects {quote(digest)}; "
            "the server holds other weights than the caller means"
        )


def response_bytes(elements: int, dtype: DType, is_binary: bool) -> int:
    return elements * (dtype.itemsize if is_binary else dtype.itemsize + text.ENCODING_BYTES)
