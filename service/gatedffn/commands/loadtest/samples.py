"""The requests of a load test, each with the response that it got while the server was idle."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gatedffn.client import Client, Info
from gatedffn.client.arguments import target
from gatedffn.client.http import Request
from gatedffn.codecs import FLOAT64, FLOATS, Array, binary, text
from gatedffn.commands.loadtest.plan import Plan
from gatedffn.errors import APIError, SetupError
from gatedffn_kernels.tolerances import tolerance

# Samples are gathered until one of these is reached.
MOST_SAMPLES = 2048
MOST_SECONDS = 2
MOST_BYTES = 256 << 20
FEWEST_PER_MODULE = 2  # with one sample, a response sent to the wrong request would look right

MOST_ELEMENTS = 1 << 27
USUAL_TOP_K = 8


@dataclass(frozen=True, slots=True)
class Sample:
    message: bytes  # the whole request, ready to send
    idle_body: bytearray
    idle_y: Array
    is_binary: bool
    tolerance: float

    def accepts(self, body: bytearray) -> bool:
        """Whether each row is within the tolerance of the idle server's."""
        if body == self.idle_body:
            return True
        y = _read_y(body, self.is_binary)
        if y is None or (y.shape, y.dtype) != (self.idle_y.shape, self.idle_y.dtype):
            return False
        with np.errstate(all="ignore"):
            expected = self.idle_y.astype(FLOAT64)
            error = y.astype(FLOAT64) - expected
            return bool((np.vecdot(error, error) <= self.tolerance**2 * np.vecdot(expected, expected)).all())


def gather(client: Client, plan: Plan, modules: Sequence[Info]) -> list[list[Sample]]:
    """Rounds of requests with distinct random rows, one for each module in turn. This warms the server up too."""
    most_rows = MOST_ELEMENTS // sum(module["d_model"] for module in modules)
    if plan.rows > most_rows:
        raise SetupError(f"--rows is {plan.rows}, but the most for this test is {most_rows}")
    random, ends_at = np.random.default_rng(0), time.monotonic() + min(MOST_SECONDS, plan.seconds)
    rounds: list[list[Sample]] = []
    held_bytes = 0
    while len(rounds) < FEWEST_PER_MODULE or (
        (len(rounds) + 1) * len(modules) <= MOST_SAMPLES and held_bytes < MOST_BYTES and time.monotonic() < ends_at
    ):
        rounds.append([_sample(client, plan, module, random) for module in modules])
        held_bytes += sum(len(each.message) + len(each.idle_body) + each.idle_y.nbytes for each in rounds[-1])
    return rounds


def top_k(plan: Plan, module: Info) -> int | None:
    """How many experts a row goes to; None for a dense module."""
    if not (experts := module.get("experts")):
        return None
    if plan.top_k and plan.top_k > experts:
        raise SetupError(f"--top-k is {plan.top_k}, but {module['name']} has {experts} experts")
    return int(plan.top_k or module["top_k"] or min(USUAL_TOP_K, experts))


def _sample(client: Client, plan: Plan, module: Info, random: np.random.Generator) -> Sample:
    x = random.standard_normal((plan.rows, module["d_model"]), np.float32).astype(FLOATS[plan.dtype], copy=False)
    k, is_binary = top_k(plan, module), plan.encoding == "binary"
    tensors = {"x": x} | (_routes(module, plan.rows, k, random) if k else {})
    to = target("/ffn", module=module["name"], dtype=plan.dtype)
    if is_binary:
        request = Request("POST", to, binary.encode(tensors))
    else:
        fields = {name: text.writable(name, tensor) for name, tensor in tensors.items()}
        request = Request("POST", to, [text.encode(fields)], text.MEDIA_TYPE)
    body = client.fetch(request)
    y = _read_y(body, is_binary)
    if y is None or y.shape != (plan.rows, module["d_out"]) or not np.isfinite(y).all():
        raise APIError(f"the idle server's response is not {plan.rows} × {module['d_out']} finite numbers")
    # A row's bits may depend on its batch, and two right responses may err in opposite directions.
    allowed = 2 * tolerance(plan.dtype, module["device"])
    return Sample(b"".join(client.address.format(request)), body, y, is_binary, allowed)


def _routes(mixture: Info, rows: int, k: int, random: np.random.Generator) -> dict[str, Array]:
    """Experts drawn evenly from the whole layer. A slot whose expert is on another server is skipped."""
    ids = np.ascontiguousarray(random.random((rows, mixture["experts"]), np.float32).argsort()[:, :k], np.int32)
    ids[~np.isin(ids, mixture["expert_ids"])] = -1
    return {"expert_ids": ids, "expert_weights": random.dirichlet(np.ones(k), rows).astype(np.float32)}


def _read_y(body: bytearray, is_binary: bool) -> Array | None:
    try:
        return (binary.decode(body)[0] if is_binary else text.decode(body, ("y", "shape"))).get("y")
    except APIError:
        return None
