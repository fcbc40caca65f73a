"""One block as two steps, each a launch of the projection kernel or a cuBLAS product."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.formulas import jitted
from gatedffn_kernels.gpu.matmul import activate_product, add_splits, project
from gatedffn_kernels.gpu.packing import Packed, padded
from gatedffn_kernels.gpu.tiles import Gpu, Tile, gpu_of, product_of
from gatedffn_kernels.weights import Weights

# Batches are planned by their row count rounded up to one of these, so the plans are few and known in advance.
ROW_CLASSES = tuple(2**power for power in range(4, 14))
ADD_BLOCK = 512
ACTIVATE_BLOCK = 1024
REGISTERS = 65536  # of a multiprocessor


@dataclass(frozen=True)
class Plan:
    up: Tile | None  # None: cuBLAS
    down: Tile | None
    splits: int  # of the down projection's depth


def unsupported(weights: Weights) -> str | None:
    if weights.experts or weights.clamps:
        return "it has no kernel for mixtures or clamps"
    plain = all(each.groups is None and each.order is None for each in weights.projections)
    if not plain or weights.spec.format not in ("float32", "bfloat16", "float16", "int8"):
        return f"it has no kernel for {weights.spec.format}"
    return None


class FFN:
    """Neither synchronises nor copies from the host, so a call can be captured in a CUDA graph."""

    def __init__(self, weights: Weights, gpu: Gpu | None = None) -> None:
        self.spec, self.dtype = weights.spec, weights.up.weight.dtype
        self.gpu = gpu or gpu_of(weights.device)
        self.up = Packed.of(*filter(None, (weights.gate, weights.up)))
        self.down = Packed.of(weights.down)
        self.parameter = padded(weights.parameter.float().expand(self.spec.d_ff)).contiguous()
        self.nbytes = self.up.nbytes + self.down.nbytes + self.parameter.nbytes
        self._activation = jitted(weights.activation.value)
        self._arch = 0 if launch.INTERPRETED else self.gpu.tiles[0].arch  # an unlisted GPU counts as its tiles' does
        self._plans: dict[torch.dtype, list[Plan]] = {}  # for each of ROW_CLASSES
        self._variants: dict[tuple[Tile, bool, torch.dtype, torch.dtype], launch.Variant] = {}

    def __call__(self, x: Tensor, hidden: bool) -> tuple[Tensor, ...]:
        with launch.on(x.device):
            plans = self._plans.get(x.dtype) or self._prepare(x.dtype)
            plan = plans[bisect_left(ROW_CLASSES, x.shape[0], hi=len(plans) - 1)]
            h = self.project_up(launch.aligned(padded(x)), plan)
            y = _trimmed(self.project_down(h, plan, x.dtype), self.spec.d_out)
            return (y, _trimmed(h, self.spec.d_ff).to(x.dtype)) if hidden else (y,)

    def plan(self, rows: int, dtype: torch.dtype) -> Plan:
        """A step with a bias is never cuBLAS's, which would round the bias to 16 bits."""
        product = product_of(dtype, self.dtype)
        up, _ = self.gpu.choose(product, "up", rows, self.up.columns, self.up.depth)
        down, splits = self.gpu.choose(product, "down", rows, self.down.columns, self.down.depth)
        return Plan(
            None if up.cublas and self.up.bias is None else up,
            None if down.cublas and self.down.bias is None else down,
            splits,
        )

    def project_up(self, x: Tensor, plan: Plan, warmup: bool = False) -> Tensor:
        """Padded x → padded f(x·w_gate + b_gate) ⊙ (x·w_up + b_up)"""
        rows, width = x.shape[0], self.down.depth
        is_wide = plan.up and plan.up.in_pieces  # 16 bits only if the next product needs them
        h = x.new_empty((rows, width), dtype=torch.float32 if is_wide else x.dtype)
        if plan.up is None:
            arguments = (h, _cublas(x, self.up), self.parameter, width, self._activation, self.spec.gated)
            activate_product.run(*arguments, ACTIVATE_BLOCK, grid=(rows, -(-width // ACTIVATE_BLOCK)), warmup=warmup)
        else:
            self._project(h, x, self.up, plan.up, 1, warmup)
        return h

    def project_down(self, h: Tensor, plan: Plan, dtype: torch.dtype, warmup: bool = False) -> Tensor:
        """Padded h → padded h·w_down + b_down"""
        if plan.down is None:
            return _cublas(h, self.down)
        y = h.new_empty((h.shape[0], self.down.columns), dtype=dtype)
        if plan.splits == 1:
            self._project(y, h, self.down, plan.down, 1, warmup)
        else:
            partial = h.new_empty((plan.splits, *y.shape), dtype=torch.float32)
            self._project(partial, h, self.down, plan.down, plan.splits, warmup)
            add = _adder(dtype, y.device, self._arch)
            add((-(-y.numel() // ADD_BLOCK), 1), y, partial, y.numel(), plan.splits, warmup=warmup)
        return y

    def _prepare(self, dtype: torch.dtype) -> list[Plan]:
        """A dtype's first call compiles for every row count, so that no later call has to.

        cuBLAS's steps really run, on one row, because it cannot start up inside a caller's capture.
        """
        plans = [self.plan(rows, dtype) for rows in ROW_CLASSES]
        x = self.up.weight.new_empty(1, self.up.depth, dtype=dtype)

        def dry_runs() -> None:
            for plan in set(plans):
                self.project_down(self.project_up(x, plan, warmup=True), plan, dtype, warmup=True)

        launch.compile_together(dry_runs)
        self._plans[dtype] = plans
        return plans

    def _project(self, out: Tensor, x: Tensor, packed: Packed, tile: Tile, splits: int, warmup: bool) -> None:
        activated, rows = packed is self.up, x.shape[0]
        key = (tile, activated, x.dtype, out.dtype)
        variant = self._variants.get(key) or self._variants.setdefault(key, self._variant(tile, activated))
        programs = tile.count(rows, packed.columns)
        variant(
            (min(programs, self.gpu.processors) if tile.persistent else programs, splits),
            out,
            _operand(x, tile.rows, tile.depth, tile),
            _operand(packed.weight, tile.columns, tile.depth // packed.per_element, tile),
            packed.scale,
            packed.bias,
            self.parameter if activated else None,
            rows,
            packed.columns,
            packed.depth,
            warmup=warmup,
        )

    def _variant(self, tile: Tile, activated: bool) -> launch.Variant:
        epilogue = (self._activation, self.spec.gated) if activated else (None, False)
        return launch.Variant(
            project,
            *epilogue,
            tile.in_pieces,
            *(tile.rows, tile.columns, tile.depth, bool(tile.tma), bool(tile.persistent)),
            self._arch,
            launch_pdl=self._arch >= 90,  # it may start before the kernel ahead of it has ended
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=min(255, REGISTERS // (32 * tile.warps)),  # left alone, ptxas spills to fit in more programs
        )


@cache
def _adder(dtype: torch.dtype, device: torch.device, arch: int) -> launch.Variant:
    """One for each dtype and device, as each has its own compiled code."""
    return launch.Variant(add_splits, ADD_BLOCK, arch, launch_pdl=arch >= 90)


def _operand(matrix: Tensor, height: int, width: int, tile: Tile) -> Tensor | TensorDescriptor:
    """torch lets a contiguous matrix of one row have any stride, and TMA does not, so the stride is not torch's."""
    if not tile.tma:
        return matrix
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], [height, width])


def _cublas(x: Tensor, packed: Packed) -> Tensor:
    return torch.mm(x, packed.weight.T, out=x.new_empty(len(x), packed.columns))  # `out` keeps autocast away


def _trimmed(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[1] == width else tensor[:, :width].contiguous()
