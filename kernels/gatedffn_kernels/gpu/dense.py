"""A dense FFN as two projections, each a launch of our kernel or a cuBLAS product."""

from functools import cache

import torch
from torch import Tensor

from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.dense_kernels import activate_product, add_splits, project
from gatedffn_kernels.gpu.packing import Packed, PackedWeights, padded, trimmed
from gatedffn_kernels.gpu.projector import Epilogue, Projector, descriptor, hidden_dtype
from gatedffn_kernels.gpu.tiles import ROW_CLASSES, Gpu, Tile, gpu_of, product_of, row_class
from gatedffn_kernels.weights import Weights

ADD_BLOCK = 512
ACTIVATE_BLOCK = 1024


class FFN:
    """Neither synchronises nor copies from the host, so a call can be captured in a CUDA graph."""

    def __init__(self, weights: Weights | PackedWeights, gpu: Gpu | None = None) -> None:
        self.weights = PackedWeights.of(weights) if isinstance(weights, Weights) else weights
        self.gpu = gpu or gpu_of(self.weights.parameter.device)
        self.nbytes = self.weights.nbytes
        self._plans: dict[torch.dtype, dict[int, Plan]] = {}  # for each of ROW_CLASSES

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        with launch.on(x.device):
            plans = self._plans.get(x.dtype) or self._prepare(x.dtype)
            plan, spec = plans[row_class(x.shape[0])], self.weights.spec
            h = plan.project_up(launch.aligned(padded(x)))
            y = trimmed(plan.project_down(h), spec.d_out)
            return (y, trimmed(h, spec.d_ff).to(x.dtype)) if hidden else (y,)

    def choose(self, rows: int, dtype: torch.dtype) -> tuple[Tile, Tile, int]:
        """The tiles of the up and the down projection, and the splits of the latter."""
        up, down = (
            self.gpu.choose(product_of(dtype, packed), name, rows, packed.columns, packed.depth)
            for name, packed in (("up", self.weights.up), ("down", self.weights.down))
        )
        return up[0], *down

    def _prepare(self, dtype: torch.dtype) -> dict[int, "Plan"]:
        """A dtype's first call compiles for every row count, so that no later call has to.

        cuBLAS's projections really run, on one row, because it cannot start up inside a caller's capture.
        """
        choices = {rows: self.choose(rows, dtype) for rows in ROW_CLASSES}
        plans = {each: Plan(self.weights, dtype, self.gpu.processors, *each) for each in choices.values()}
        x = self.weights.parameter.new_empty(1, self.weights.up.depth, dtype=dtype)

        def dry_runs() -> None:
            for plan in plans.values():
                plan.project_down(plan.project_up(x, warmup=True), warmup=True)

        launch.compile_together(dry_runs)
        self._plans[dtype] = {rows: plans[each] for rows, each in choices.items()}
        return self._plans[dtype]


class Plan:
    """The launches for rows of one dtype, with one choice of tiles."""

    def __init__(
        self, weights: PackedWeights, dtype: torch.dtype, processors: int, up: Tile, down: Tile, splits: int
    ) -> None:
        self.weights, self.dtype, self.processors, self.splits = weights, dtype, processors, splits
        self.hidden_dtype = hidden_dtype(dtype, down)
        self.epilogue = Epilogue.of(weights.spec, weights.parameter)
        self.up = _projector(weights.up, up, self.epilogue)
        self.down = _projector(weights.down, down, Epilogue())

    def project_up(self, x: Tensor, warmup: bool = False) -> Tensor:
        """Padded x → padded f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)"""
        rows, width, packed = x.shape[0], self.weights.down.depth, self.weights.up
        h = x.new_empty((rows, width), dtype=self.hidden_dtype)
        if self.up:
            self._project(self.up, h, x, packed, 1, warmup)
        else:
            parameter, activation, clamps = self.epilogue
            arguments = (h, _cublas(x, packed), parameter, width, activation, clamps, ACTIVATE_BLOCK)
            activate_product.run(*arguments, grid=(rows, -(-width // ACTIVATE_BLOCK)), warmup=warmup)
        return self.weights.clear_padding(h)

    def project_down(self, h: Tensor, warmup: bool = False) -> Tensor:
        """Padded h → padded h·w_down + b_down"""
        packed = self.weights.down
        if not self.down:
            return _cublas(h, packed)
        y = h.new_empty((h.shape[0], packed.columns), dtype=self.dtype)
        if self.splits == 1:
            self._project(self.down, y, h, packed, 1, warmup)
        else:
            partial = h.new_empty((self.splits, *y.shape), dtype=torch.float32)
            self._project(self.down, partial, h, packed, self.splits, warmup)
            add = _adder(self.dtype, y.device, self.down.arch)
            add((-(-y.numel() // ADD_BLOCK), 1), y, partial, y.numel(), self.splits, warmup=warmup)
        return y

    def _project(self, projector: Projector, out: Tensor, x: Tensor, packed: Packed, splits: int, warmup: bool) -> None:
        tile, rows = projector.tile, x.shape[0]
        if packed.order is not None:
            x = x.index_select(1, packed.order)
        programs = tile.programs(rows, packed.columns)
        grid = (min(programs, self.processors) if tile.persistent else programs, splits)
        operand = descriptor(x, tile.block_m, tile.block_k) if tile.tma == 2 else x
        projector(grid, out, operand, rows, warmup=warmup)


def _projector(packed: Packed, tile: Tile, epilogue: Epilogue) -> Projector | None:
    """None stands for cuBLAS, which never gets a projection with a bias, as it would round that to 16 bits."""
    return None if tile.cublas and packed.bias is None else Projector(project, packed, tile, epilogue)


@cache
def _adder(dtype: torch.dtype, device: torch.device, arch: int) -> launch.Variant:
    """One for each dtype and device, as each has its own compiled code."""
    return launch.Variant(add_splits, ADD_BLOCK, arch, launch_pdl=arch >= 90)


def _cublas(x: Tensor, packed: Packed) -> Tensor:
    return torch.mm(x, packed.weight.T, out=x.new_empty(len(x), packed.columns))  # `out` keeps autocast away
