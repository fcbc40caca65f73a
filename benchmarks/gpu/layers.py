"""Seeded SwiGLU layers on the device, dense or mixtures, with inputs and their float64 results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from gatedffn_kernels import Weights, reference
from gatedffn_kernels.gpu import FFN, Experts
from gatedffn_kernels.gpu.packing import PackedWeights
from gatedffn_kernels.gpu.tiles import Gpu
from gatedffn_kernels.spec import FLOAT_FORMATS
from gatedffn_kernels.tolerances import tolerance

CHECKED_ROWS = 24  # spread over the batch


@dataclass(eq=False)
class Layer:
    size: str  # as in 576x1536; or for a mixture of 128 experts with 8 picks for each row, 2048x768x128x8
    device: torch.device
    format: str = "bfloat16"
    dtype: torch.dtype = torch.bfloat16  # of the rows
    _expected: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.d_model, self.d_ff, self.experts, self.picks = (*map(int, self.size.split("x")), 0, 0)[:4]

    @cached_property
    def weights(self) -> Weights:
        seed, first = torch.Generator(self.device).manual_seed(0), [self.experts] if self.experts else []
        dtype = getattr(torch, self.format if self.format in FLOAT_FORMATS else "bfloat16")
        up, down = (self.d_ff, self.d_model), (self.d_model, self.d_ff)
        tensors = {
            f"{role}_proj.weight": torch.randn(*first, *shape, generator=seed, dtype=dtype, device=self.device)
            / shape[1] ** 0.5
            for role, shape in {"gate": up, "up": up, "down": down}.items()
        }
        weights = Weights.named(tensors, "swiglu", stacked=bool(self.experts))
        return weights if self.format in FLOAT_FORMATS else weights.quantized(self.format)

    @cached_property
    def packed(self) -> PackedWeights:
        return PackedWeights.of(self.weights)

    def kernel(self, gpu: Gpu | None = None) -> Callable[..., Tensor]:
        """Our kernel, as a function from `inputs` to y."""
        if self.experts:
            return Experts(self.packed, gpu)
        ffn = FFN(self.packed, gpu)
        return lambda x: ffn(x, False)[0]

    def inputs(self, rows: int) -> tuple[Tensor, ...]:
        """x; and for a mixture, distinct experts drawn uniformly, with their routing weights."""
        seed = torch.Generator(self.device).manual_seed(rows)
        x = torch.randn(rows, self.d_model, generator=seed, dtype=self.dtype, device=self.device)
        if not self.experts:
            return (x,)
        scores, ids = torch.rand(rows, self.experts, generator=seed, device=self.device).topk(self.picks)
        return x, ids.int(), scores.softmax(dim=1)

    def seconds(self, kernel: Callable[..., Tensor], rows: int, time: Callable[[Callable], float]) -> float:
        """What `time` gives for a call, once its result has been checked."""
        call = partial(kernel, *self.inputs(rows))
        self.verify(call())
        return time(call)

    def verify(self, y: Tensor) -> None:
        """Raises unless y is the result for `inputs(len(y))`."""
        rows = len(y)
        some = torch.linspace(0, rows - 1, min(rows, CHECKED_ROWS), device=self.device).long()
        if rows not in self._expected:
            inputs = [each[some] for each in self.inputs(rows)]
            exact = (
                reference.experts(self.weights, *inputs) if self.experts else reference.ffn(self.weights, *inputs)[0]
            )
            self._expected[rows] = exact
        if not (error := reference.row_error(y[some], self._expected[rows])) <= tolerance(y.dtype, y.device):
            raise ArithmeticError(f"{rows} rows of {self.size} in {self.format} are off by {error:.1e}")
