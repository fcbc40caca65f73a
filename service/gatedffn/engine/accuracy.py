"""Seeded rows with their float64 answers, to judge a module by: at load, in `gatedffn check` and in benchmarks."""

from itertools import product

import numpy as np
import torch

from gatedffn.codecs import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from gatedffn.errors import SetupError
from gatedffn_kernels import ACTIVATIONS, Weights, backends, reference
from gatedffn_kernels.arrays import dtype_name, to_tensor

REQUEST_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
DISTINCT_ROWS = 13  # a batch repeats them; with a prime, a row that lands in the wrong place of a tile shows


class Probe:
    def __init__(self, weights: Weights) -> None:
        self._device = weights.device
        x = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, weights.spec.d_model))
        self._x = {dtype: x.astype(dtype) for dtype in REQUEST_DTYPES}
        every = torch.cat([to_tensor(each).double() for each in self._x.values()])
        y, hidden = (torch.split(each.cpu(), DISTINCT_ROWS) for each in reference.ffn(weights, every.to(self._device)))
        self._y = dict(zip(REQUEST_DTYPES, y, strict=True))
        self._hidden = dict(zip(REQUEST_DTYPES, hidden, strict=True))

    def rows(self, dtype: DType, count: int) -> Array:
        return self._x[dtype][np.arange(count) % DISTINCT_ROWS]

    def tolerance(self, dtype: DType) -> float:
        return reference.tolerance(to_tensor(self._x[dtype]).dtype, self._device)

    def error(self, y: Array) -> float | None:
        """The worst row's relative error in an answer to `rows`; None if the block leaves that dtype's range on them.

        A row that happens to cancel is measured against the size of a usual one.
        """
        got, exact = to_tensor(y), self._y[y.dtype]
        info = torch.finfo(got.dtype)
        for each in (exact, self._hidden[y.dtype]):
            if not (each.abs().max() < info.max / 2 and each.square().mean().sqrt() > info.tiny):
                return None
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
