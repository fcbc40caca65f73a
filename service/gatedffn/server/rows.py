"""Rows through a resident module, whichever protocol brought them: checked, sent to its engine, and shaped again."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gatedffn.codecs import FLOAT32, FLOAT_NAMES, Array, DType, binary, text
from gatedffn.errors import InvalidError, TooLargeError, WrongWeightsError, quote
from gatedffn.jobs import SLOT, RowsJob, Signature
from gatedffn.messages import ModuleSpec
from gatedffn.server.exchange import Exchange
from gatedffn.server.experts import read_routing
from gatedffn_kernels.spec import Spec


class Plan(NamedTuple):
    signature: Signature
    rows: int
    charge: int
    outputs: list[tuple[str, tuple[int, ...], int]]  # the name, shape and bytes of each


async def compute_rows(
    exchange: Exchange, module: ModuleSpec, x: Array, routing: dict[str, Array], hidden: bool, is_binary: bool
) -> dict[str, Array]:
    """x […, d_model] → y, and `hidden` if it is asked for. `routing` has any `expert_ids` and `expert_weights`.

    Nothing is awaited until the job is on its way, so the module cannot be unloaded in between.
    """
    worker, dtype, inputs, top_k = exchange.worker, x.dtype, [x], 0
    if routing or module.spec.experts:
        inputs += read_routing(exchange, module, count_rows(x.shape, module.spec, module.name)[0], routing, hidden)
        top_k = inputs[1].shape[1]
    signature, rows, charge, outputs = _plan(
        module, x.shape, dtype, top_k, hidden, is_binary, worker.settings.max_flops
    )
    exchange.hold(charge + exchange.converted_bytes)
    offsets, results = list(map(exchange.share, inputs)), {}
    for name, shape, nbytes in outputs:
        offsets.append(offset := exchange.allocate(nbytes))
        results[name] = np.ndarray(shape, dtype, worker.arena.memory, offset)
    if rows:
        link = worker.links[module.engine]
        await exchange.compute(link, RowsJob(next(link.ids), module.id, signature, rows, offsets), rows)
    return results


@lru_cache(maxsize=4096)  # a client sends the same few shapes again and again
def _plan(
    module: ModuleSpec,
    shape: tuple[int, ...],
    dtype: DType,
    top_k: int,
    hidden: bool,
    is_binary: bool,
    max_flops: float,
) -> Plan:
    spec = module.spec
    leading, rows = count_rows(shape, spec, module.name)
    check_flops(rows, spec.flops_per_row * (top_k or 1), max_flops)
    widths = output_widths(spec, hidden)
    binary.check_shape("y", (*leading, max(widths.values())))
    input_bytes = rows * (spec.d_model * dtype.itemsize + top_k * (SLOT.itemsize + FLOAT32.itemsize))
    return Plan(
        Signature(FLOAT_NAMES[dtype], hidden, top_k, module.expert),
        rows,
        input_bytes + response_bytes(rows * sum(widths.values()), dtype, is_binary),
        [(name, (*leading, width), rows * width * dtype.itemsize) for name, width in widths.items()],
    )


def count_rows(shape: tuple[int, ...], spec: Spec, name: str) -> tuple[tuple[int, ...], int]:
    """The leading shape of an x of this shape, and how many rows that makes."""
    if shape == (0,):  # JSON's empty list is zero rows
        return shape, 0
    if shape[-1:] != (spec.d_model,):
        came = f"has {shape[-1]} columns" if shape else "is one number"
        raise InvalidError(f"x {came}, but {name} takes {spec.d_model}")
    return shape[:-1], math.prod(shape[:-1])


def output_widths(spec: Spec, hidden: bool) -> dict[str, int]:
    return {"y": spec.d_out, "hidden": spec.d_ff} if hidden else {"y": spec.d_out}


def check_flops(rows: int, flops_per_row: int, limit: float) -> None:
    if rows * flops_per_row > limit:
        raise TooLargeError(
            f"{rows} rows take {rows * flops_per_row:.3g} operations, but --max-flops is {limit:.3g}; "
            f"send at most {int(limit // flops_per_row)} at a time"
        )


def check_digest(module: ModuleSpec, digest: str) -> None:
    if digest != module.digest:
        raise WrongWeightsError(
            f"{module.name} has the digest {module.digest}, but the request expects {quote(digest)}; "
            "the server holds other weights than the caller means"
        )


def response_bytes(elements: int, dtype: DType, is_binary: bool) -> int:
    return elements * (dtype.itemsize if is_binary else dtype.itemsize + text.ENCODING_BYTES)
