"""Seeded rows with their float64 outputs, to judge a module by: at load, in `gatedffn check` and in benchmarks."""

from itertools import product

import numpy as np
import torch

from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from gatedffn.errors import SetupError
from gatedffn.jobs import SLOT
from gatedffn_kernels import ACTIVATIONS, Weights, backends, reference
from gatedffn_kernels.arrays import dtype_name, to_tensor
from gatedffn_kernels.tolerances import tolerance

REQUEST_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
DISTINCT_ROWS = 13  # a batch repeats them; with a prime, a row that lands in the wrong place of a tile shows
LEAST_VARIATION = 0.1  # of the outputs' size, from row to row; with less, they hardly depend on the products


class Reference:
    def __init__(self, weights: Weights, top_k: int = 0) -> None:
        """A mixture's rows each go to `top_k` experts, one of which is skipped in one row."""
        self._device = weights.device
        random = np.random.default_rng(0)
        x = random.standard_normal((DISTINCT_ROWS, weights.spec.d_model))
        self._x = {dtype: x.astype(dtype) for dtype in REQUEST_DTYPES}
        self._routing: list[Array] = []
        every = torch.cat([to_tensor(each).double() for each in self._x.values()]).to(self._device)
        y, hidden = reference.ffn(weights.expert(0) if top_k else weights, every)
        if top_k:
            slots = random.integers(len(weights.expert_ids), size=(DISTINCT_ROWS, top_k), dtype=SLOT)
            slots[1, 1:2] = -1
            self._routing = [slots, random.uniform(0.5, 1.5, slots.shape).astype(FLOAT32) / top_k]
            by_id = np.array([*weights.expert_ids, -1])[slots], self._routing[1]
            repeated = (to_tensor(each).repeat(len(REQUEST_DTYPES), 1).to(self._device) for each in by_id)
            y = reference.experts(weights, every, *repeated)
        self._y, self._hidden = (
            dict(zip(REQUEST_DTYPES, torch.split(each.cpu(), DISTINCT_ROWS), strict=True)) for each in (y, hidden)
        )

    def inputs(self, dtype: DType, rows: int) -> list[Array]:
        """x, and for a mixture its slots and expert weights."""
        return [each[np.arange(rows) % DISTINCT_ROWS] for each in (self._x[dtype], *self._routing)]

    def tolerance(self, dtype: DType) -> float:
        return tolerance(dtype.name, self._device)

    def is_in_range(self, dtype: DType) -> bool:
        info = torch.finfo(to_tensor(self._x[dtype]).dtype)
        exact = self._y[dtype], self._hidden[dtype]
        return all(each.abs().max() < info.max / 2 and each.square().mean().sqrt() > info.tiny for each in exact)

    def is_telling(self, dtype: DType) -> bool:
        """Whether a right output shows that the kernels are right, as it does not if the weights are zeros."""
        y = self._y[dtype]
        return self.is_in_range(dtype) and bool((y - y.mean(dim=0)).norm() > LEAST_VARIATION * y.norm())

    def error(self, y: Array) -> float | None:
        """The worst row's relative error in the output for `inputs`; None if the module leaves that dtype's range.

        A row that happens to cancel is measured against the size of a usual one.
        """
        if not self.is_in_range(y.dtype):
            return None
        got, exact = to_tensor(y), self._y[y.dtype]
        sizes = exact.norm(dim=1)
        which = torch.arange(len(got)) % DISTINCT_ROWS
        got, exact = got.to(self._device), exact.to(self._device)[which]
        return float(((got - exact).norm(dim=1).cpu() / sizes.clamp(min=sizes.mean())[which]).max())

    def verify(self, y: Array) -> None:
        error = self.error(y)
        if error is not None and not error <= self.tolerance(y.dtype):
            raise SetupError(f"{len(y)} rows of {y.dtype} are off by more than {self.tolerance(y.dtype):g}")


def verify_activations(device: torch.device) -> None:
    """Runs every Triton activation and derivative kernel once, on more than one program's share of points."""
    for activation, dtype in product(ACTIVATIONS, (torch.float32, torch.bfloat16, torch.float16)):
        x = torch.linspace(-4, 4, 2100).to(dtype)
        p, wide = torch.tensor(0.5, dtype=torch.float64), x.double().requires_grad_()
        value = reference.ACTIVATIONS[activation.name](wide, p)
        (slope,) = torch.autograd.grad(value.sum(), wide)
        for formula, exact in ((activation.value, value.detach()), (activation.derivative, slope)):
            got = backends.load("triton").elementwise(formula, x.to(device), p, [x.to(device)]).cpu()
            if not torch.allclose(got.double(), exact * x, rtol=max(5e-5, torch.finfo(dtype).eps), atol=1e-5):
                raise SetupError(f"the kernel {formula.__name__} is wrong in {dtype_name(dtype)}")


def summary(error: Exception) -> str:
    """One line, for `/health`."""
    first, *_ = str(error).strip().splitlines() or [""]
    return first if isinstance(error, SetupError) else f"{type(error).__name__}: {first[:200]}"
