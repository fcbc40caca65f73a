"""Timing a call on a device, plain torch to time it beside, and what the hardware allows."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedffn_kernels import Weights, reference
from gatedffn_kernels.formats import Projection

Call = Callable[[], object]

FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
SECONDS = 0.05  # spent on each timing
FEWEST_RUNS = 3
CPU_PRODUCT, GPU_PRODUCT = 1024, 8192  # the side of a square product that runs at the full rate
TORCH_EXPERTS_BYTES = 1 << 30


class TorchFFN:
    """A dense FFN as a model would run it: `nn.Linear`'s layout and torch's own activation, all in one dtype."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        def linear(each: Projection) -> tuple[Tensor, Tensor | None]:
            return each.dequantize(dtype).T.contiguous(), None if each.bias is None else each.bias.to(dtype)

        self.gate = linear(weights.gate) if weights.gate else None
        self.up, self.down = linear(weights.up), linear(weights.down)
        self.spec, self.parameter = weights.spec, weights.parameter.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, *self.gate) if self.gate else None, F.linear(x, *self.up)
        hidden = reference.activate(self.spec.activation, gate, up, self.parameter, self.spec.clamps)
        return F.linear(hidden, *self.down)


class TorchExperts:
    """A mixture as a loop over `TorchFFN`s, for timing.

    A quantised layer might not fit in memory once dequantised, so past a fixed size some experts stand in for others.
    """

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self.spec = weights.spec
        room = max(1, TORCH_EXPERTS_BYTES // (self.spec.flops_per_row // 2 * dtype.itemsize))
        self.experts = [TorchFFN(weights.expert(slot), dtype) for slot in range(min(room, len(self.spec.expert_ids)))]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return reference.mix(
            self.spec, lambda slot, rows: self.experts[slot % len(self.experts)](rows), x, ids, weights
        )


class Stopwatch:
    """Times calls on a CPU, with its caches warm."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def seconds(self, call: Call) -> float:
        """The median of as many runs as fit a short time."""
        call()
        end = time.perf_counter() + SECONDS
        runs: list[float] = []
        while len(runs) < FEWEST_RUNS or time.perf_counter() < end:
            runs.append(self._once(call))
        return statistics.median(runs)

    def graphed_seconds(self, call: Call) -> float:
        """With the cost of launching taken away, where there is one."""
        return self.seconds(call)

    def copy_seconds(self, nbytes: int) -> float:
        """Of a copy that moves this many bytes, counting both the reads and the writes."""
        source = torch.ones(max(1, nbytes // 8), device=self.device)
        target = torch.empty_like(source)
        return self.graphed_seconds(lambda: target.copy_(source))

    def peak_flops(self, dtype: torch.dtype) -> float:
        """The best rate of a large matrix product that is accurate enough for rows of this dtype."""
        a = torch.randn(CPU_PRODUCT, CPU_PRODUCT)
        operands = [a]
        if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            operands.append(a.to_mkldnn())  # on some CPUs oneDNN is twice as fast as torch's BLAS
        if dtype == torch.bfloat16:
            operands.append(a.to(dtype))
        return max(map(self._product_flops, operands))

    def _product_flops(self, a: Tensor) -> float:
        return 2 * a.size(0) ** 3 / self.seconds(lambda: F.linear(a, a))

    def _once(self, call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


class GpuStopwatch(Stopwatch):
    """Each run starts on an idle GPU whose L2 cache holds nothing of use."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._flush = torch.zeros(FLUSH_BYTES // 4, device=device)
        self._capture_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def graphed_seconds(self, call: Call) -> float:
        with torch.cuda.device(self.device):
            call()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._capture_stream):
                call()
        return self.seconds(graph.replay)

    def peak_flops(self, dtype: torch.dtype) -> float:
        """cuBLAS's rate in bfloat16, which our products in every dtype are made of."""
        a = torch.randn(GPU_PRODUCT, GPU_PRODUCT)  # zeros would draw less power, and run faster
        return self._product_flops(a.to(self.device, torch.bfloat16))

    def _once(self, call: Call) -> float:
        with torch.cuda.device(self.device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            self._flush.sum()  # a write would leave dirty lines for the call to evict
            torch.cuda.synchronize()
            start.record()
            call()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3


def stopwatch(device: torch.device) -> Stopwatch:
    return GpuStopwatch(device) if device.type == "cuda" else Stopwatch(device)
