"""Sending an activation, or an FFN with posted weights, to whichever engine is least busy."""

import math
from typing import Any

import numpy as np

from gatedffn.codecs import FLOAT_NAMES, Array, DType, binary
from gatedffn.jobs import TensorRef, TensorsJob
from gatedffn.server.exchange import Exchange
from gatedffn.server.rows import response_bytes


async def compute_task(
    exchange: Exchange,
    function: str,
    options: dict[str, Any],
    inputs: dict[str, Array],
    outputs: dict[str, tuple[int, ...]],
    *,
    is_binary: bool,
    is_ffn: bool = False,
    working_bytes: int = 0,
) -> dict[str, Array]:
    """Outputs of these shapes, in x's dtype. `working_bytes` is what the engine needs beyond one step's scratch."""
    dtype: DType = inputs["x"].dtype
    for name, shape in outputs.items():
        binary.check_shape(name, shape)
    sizes = {name: math.prod(shape) for name, shape in outputs.items()}
    input_bytes = exchange.converted_bytes + sum(each.nbytes for each in inputs.values())
    exchange.hold(input_bytes + working_bytes + response_bytes(sum(sizes.values()), dtype, is_binary))

    given = {
        name: TensorRef(FLOAT_NAMES[each.dtype], each.shape, exchange.share(each)) for name, each in inputs.items()
    }
    wanted = {
        name: TensorRef(FLOAT_NAMES[dtype], shape, exchange.allocate(sizes[name] * dtype.itemsize))
        for name, shape in outputs.items()
    }
    link, memory = exchange.worker.least_busy_link(), exchange.worker.arena.memory
    await exchange.compute(link, TensorsJob(next(link.ids), function, is_ffn, options, given, wanted))
    return {name: np.ndarray(each.shape, dtype, memory, each.offset) for name, each in wanted.items()}
