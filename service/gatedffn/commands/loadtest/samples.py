"""The requests of a load test, each with the answer that it got while the server was idle."""

import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import numpy as np

from gatedffn.client.connection import Connection
from gatedffn.codecs import FLOAT64, FLOATS, Array, binary, text
from gatedffn.commands.loadtest.plan import Plan
from gatedffn.commands.loadtest.wire import frame
from gatedffn.errors import APIError, SetupError

# Samples are gathered until one of these is reached.
MOST_SAMPLES = 2048
MOST_SECONDS = 2
MOST_BYTES = 256 << 20
FEWEST_SAMPLES = 2  # or one request's answer could pass for another's

MOST_ELEMENTS = 1 << 27
ROW_ERROR = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}  # what the server promises, against float64
GPU_FLOAT32_ROW_ERROR = 1e-4


@dataclass(frozen=True, slots=True)
class Sample:
    message: bytes
    idle_body: bytes
    idle_y: Array
    is_binary: bool
    tolerance: float

    def accepts(self, body: bytes) -> bool:
        """Whether each row is as near to the idle server's as two right answers must be."""
        if body == self.idle_body:
            return True
        y = _read_y(body, self.is_binary)
        if y is None or (y.shape, y.dtype) != (self.idle_y.shape, self.idle_y.dtype):
            return False
        with np.errstate(all="ignore"):
            expected = self.idle_y.astype(FLOAT64)
            error = y.astype(FLOAT64) - expected
            return bool((np.vecdot(error, error) <= self.tolerance**2 * np.vecdot(expected, expected)).all())


def tolerance_for(dtype: str, device: str) -> float:
    """A row's bits may depend on its batch, and two right answers may err in opposite directions."""
    return 2 * (GPU_FLOAT32_ROW_ERROR if dtype == "float32" and device != "cpu" else ROW_ERROR[dtype])


def gather(connection: Connection, plan: Plan, module: dict[str, Any]) -> list[Sample]:
    """Requests of distinct random rows, sent one at a time. This warms the server up too."""
    if plan.rows * module["d_model"] > MOST_ELEMENTS:
        raise SetupError(f"--rows is {plan.rows}, but the most for this module is {MOST_ELEMENTS // module['d_model']}")
    target = "/ffn?" + urlencode({"module": module["name"], "dtype": plan.dtype})
    is_binary, tolerance = plan.encoding == "binary", tolerance_for(plan.dtype, module["device"])
    random, ends_at = np.random.default_rng(0), time.monotonic() + min(MOST_SECONDS, plan.seconds)
    samples: list[Sample] = []
    held = 0
    while len(samples) < FEWEST_SAMPLES or (
        len(samples) < MOST_SAMPLES and held < MOST_BYTES and time.monotonic() < ends_at
    ):
        x = random.standard_normal((plan.rows, module["d_model"]), np.float32).astype(FLOATS[plan.dtype], copy=False)
        body = b"".join(binary.encode({"x": x})) if is_binary else text.encode({"x": text.writable("x", x)})
        answer = bytes(connection.request("POST", target, [body]))
        y = _read_y(answer, is_binary)
        if y is None or y.shape != (plan.rows, module["d_out"]) or not np.isfinite(y).all():
            raise APIError(f"the idle server's answer is not {plan.rows} × {module['d_out']} finite numbers")
        samples.append(Sample(frame(connection, target, body), answer, y, is_binary, tolerance))
        held += len(body) + len(answer) + y.nbytes
    return samples


def _read_y(body: bytes, is_binary: bool) -> Array | None:
    try:
        return (binary.decode(body)[0] if is_binary else text.decode(body, ("y", "shape"))).get("y")
    except APIError:
        return None
