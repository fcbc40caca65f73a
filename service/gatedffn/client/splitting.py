"""Sending rows in several requests when one would be too large.

The limits on a body, on memory and on arithmetic all give 413, and so does a proxy's own. Halving finds the tightest.
"""

import math
from collections.abc import Callable

import numpy as np

from gatedffn.client.retries import Call
from gatedffn.codecs import Array
from gatedffn.errors import InvalidError, TooLargeError

Tensors = dict[str, Array]


class Splitter:
    def __init__(self) -> None:
        self._most_rows: dict[tuple[str | None, np.dtype], int] = {}  # the size that worked after a 413

    def compute(self, send: Callable[[Tensors], Call[Tensors]], rows: Tensors, kind: str | None) -> Call[Tensors]:
        """`send(rows)`, whose tensors all have the leading axes of `x`. The size that fits a `kind` is remembered."""
        if (x := rows.get("x")) is None:
            raise InvalidError("x is missing")
        leading, key = x.shape[:-1], (kind, x.dtype)
        count = math.prod(leading)
        size = self._most_rows.get(key, count)
        if count <= size:
            try:
                return (yield from send(rows))
            except TooLargeError as error:
                size = _halved(count, error)

        for name, tensor in rows.items():
            if tensor.shape[:-1] != leading:
                raise InvalidError(f"{name} has shape {list(tensor.shape)}, but x has {list(x.shape)}")
        flat = {name: tensor.reshape(count, tensor.shape[-1]) for name, tensor in rows.items()}
        outputs: Tensors = {}
        start = 0
        while start < count:
            try:
                part = yield from send({name: tensor[start : start + size] for name, tensor in flat.items()})
            except TooLargeError as error:
                size = _halved(size, error)
                continue
            outputs = outputs or {name: np.empty((count, each.shape[1]), each.dtype) for name, each in part.items()}
            for name, tensor in part.items():
                outputs[name][start : start + size] = tensor
            start += size
        if kind:
            self._most_rows[key] = size
        return {name: tensor.reshape(*leading, -1) for name, tensor in outputs.items()}


def _halved(rows: int, error: TooLargeError) -> int:
    if rows <= 1:
        raise error
    return (rows + 1) // 2
