"""A mixture of experts as four launches: sort the picks by expert, the two grouped projections, and the sum."""

import torch
import triton
from torch import Tensor

from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.dense import FFN
from gatedffn_kernels.gpu.experts_kernels import add_picks, project_experts, sort_pairs
from gatedffn_kernels.gpu.packing import Packed, PackedWeights, padded, trimmed
from gatedffn_kernels.gpu.projector import Epilogue, Projector, hidden_dtype
from gatedffn_kernels.gpu.tiles import ROW_CLASSES, Gpu, Tile, gpu_of, product_of, row_class
from gatedffn_kernels.weights import Weights

SORT_BLOCK, SORT_WARPS = 2048, 16
ADD_BLOCK = 1024
HEADROOM = 1.5  # a tile is chosen for this many times an expert's mean rows, so that few experts need a second one


class Experts:
    """The host never reads the routing, so a call can be captured in a CUDA graph and replayed with other slots."""

    def __init__(self, weights: Weights | PackedWeights, gpu: Gpu | None = None) -> None:
        self.weights = PackedWeights.of(weights) if isinstance(weights, Weights) else weights
        self.gpu = gpu or gpu_of(self.weights.parameter.device)
        self.nbytes = self.weights.nbytes
        self._plans: dict[torch.dtype, dict[int, Plan]] = {}  # for each of ROW_CLASSES
        self._experts: dict[int, FFN] = {}

    def __call__(self, x: Tensor, slots: Tensor, expert_weights: Tensor) -> Tensor:
        with launch.on(x.device):
            plan = (self._plans.get(x.dtype) or self._prepare(x.dtype))[self.row_class(slots.numel())]
            return trimmed(plan(launch.aligned(padded(x)), slots, expert_weights), self.weights.spec.d_out)

    def expert(self, slot: int) -> FFN:
        return self._experts.get(slot) or self._experts.setdefault(slot, FFN(self.weights.expert(slot), self.gpu))

    def row_class(self, pairs: int) -> int:
        """Of the rows that an expert may expect."""
        return row_class(HEADROOM * pairs / (self.weights.spec.experts or 1))

    def choose(self, rows: int, dtype: torch.dtype) -> tuple[Tile, Tile]:
        """The tiles of the up and the down projection, for this many rows in each expert."""
        up, down = (
            self.gpu.choose(product_of(dtype, packed), name, rows, packed.columns, packed.depth)[0]
            for name, packed in (("experts_up", self.weights.up), ("experts_down", self.weights.down))
        )
        return up, down

    def _prepare(self, dtype: torch.dtype) -> dict[int, "Plan"]:
        """A dtype's first call compiles for every number of rows and picks, so that no later call has to."""
        choices = {rows: self.choose(rows, dtype) for rows in ROW_CLASSES}
        plans = {each: Plan(self.weights, dtype, *each) for each in choices.values()}
        x = self.weights.parameter.new_empty(2, self.weights.up.depth, dtype=dtype)
        slots, routing = x.new_zeros(2, 1, dtype=torch.int32), x.new_empty(2, 1, dtype=torch.float32)

        def dry_runs() -> None:
            for plan in plans.values():
                plan(x, slots, routing, warmup=True)

        launch.compile_together(dry_runs)
        self._plans[dtype] = {rows: plans[each] for rows, each in choices.items()}
        return self._plans[dtype]


class Plan:
    """The launches for rows of one dtype, with one choice of tiles."""

    def __init__(self, weights: PackedWeights, dtype: torch.dtype, up: Tile, down: Tile) -> None:
        self.weights, self.held = weights, len(weights.spec.expert_ids)
        self.hidden_dtype = hidden_dtype(dtype, down)
        experts = triton.next_power_of_2(self.held)
        self.up = Projector(project_experts, weights.up, up, Epilogue.of(weights.spec, weights.parameter), experts)
        self.down = Projector(project_experts, weights.down, down, Epilogue(), experts)
        arch = self.up.arch
        self._sort = launch.Variant(sort_pairs, SORT_BLOCK, arch, launch_pdl=arch >= 90, num_warps=SORT_WARPS)
        self._add = launch.Variant(add_picks, ADD_BLOCK, arch, launch_pdl=arch >= 90)

    def __call__(self, x: Tensor, slots: Tensor, routing: Tensor, warmup: bool = False) -> Tensor:
        """Padded x → padded y"""
        (rows, picks), pairs, up, down = slots.shape, slots.numel(), self.weights.up, self.weights.down
        lists = slots.new_empty(self.held, 1 + pairs)
        if rows > 1:  # a lone row has no other to share an expert with
            self._sort((self.held, 1), lists, slots, pairs, warmup=warmup)

        before, after = (routing, None) if self.weights.spec.routing_on_input else (None, routing)
        h = x.new_empty((pairs, down.depth), dtype=self.hidden_dtype)
        self._project(self.up, h, x, up, lists, slots, before, warmup)
        partial = h.new_empty((pairs, down.columns))
        self._project(self.down, partial, self.weights.clear_padding(h), down, lists, slots, after, warmup)
        y = x.new_empty((rows, down.columns))
        self._add((rows, -(-down.columns // ADD_BLOCK)), y, partial, slots, picks, down.columns, warmup=warmup)
        return y

    def _project(
        self,
        projector: Projector,
        out: Tensor,
        x: Tensor,  # by row or by pair
        packed: Packed,
        lists: Tensor,
        slots: Tensor,
        routing: Tensor | None,
        warmup: bool,
    ) -> None:
        tile, pairs = projector.tile, slots.numel()
        if packed.order is not None:  # each expert has its own, so each pair needs its own copy of the row
            x = x.repeat_interleave(pairs // len(x), dim=0).gather(1, packed.order[slots.flatten()])
        held = self.held if len(slots) > 1 else 0
        tiles_m = (pairs + min(pairs, held) * (tile.block_m - 1)) // tile.block_m if held else pairs
        grid = (tiles_m * -(-packed.columns // tile.block_n), 1)
        projector(grid, out, x, pairs // len(x), lists, slots, routing, pairs, held, tiles_m, warmup=warmup)
