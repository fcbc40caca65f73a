"""A projection kernel bound to its weights, tile config and epilogue: what dense FFNs and mixtures launch alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gatedffn_kernels.activations import find_variant
from gatedffn_kernels.gpu import launch
from gatedffn_kernels.gpu.formulas import jitted
from gatedffn_kernels.gpu.packing import Packed
from gatedffn_kernels.gpu.tiles import Tile
from gatedffn_kernels.spec import Spec

REGISTERS = 65536  # of a multiprocessor


class Epilogue(NamedTuple):
    """With the defaults, it is a down projection's."""

    parameter: Tensor | None = None
    activation: Any = None
    clamps: tuple[float, ...] | None = None  # None if there is no gate

    @classmethod
    def of(cls, spec: Spec, parameter: Tensor) -> "Epilogue":
        """An up projection's."""
        activation = jitted(find_variant(spec.activation)[0].value)
        return cls(parameter, activation, spec.clamps.bounds if spec.gated else None)


class Projector:
    """For operands of one set of dtypes. The kernel's first parameters are left to the caller."""

    def __init__(self, kernel: Any, packed: Packed, tile: Tile, epilogue: Epilogue, *constants: object) -> None:
        self.tile = tile
        self.arch = 0 if launch.INTERPRETED else tile.arch
        weight = packed.weight.flatten(0, -2)
        self._arguments = (
            descriptor(weight, tile.block_n, tile.block_k // packed.format.per_word) if tile.tma else weight,
            *(packed.scales, packed.zeros, packed.scale, packed.bias, epilogue.parameter, packed.columns, packed.depth),
        )
        # Without the fields that only choose a tile, two configs of one shape share their compiled code.
        shape = tile._replace(arch=self.arch, projection="", min_programs=0, occupancy=0, cublas=0)
        registers = REGISTERS // (32 * tile.warps * tile.occupancy)
        self._variant = launch.Variant(
            kernel,
            *(epilogue.activation, epilogue.clamps, packed.format, shape, *constants),
            launch_pdl=self.arch >= 90,  # it may start before the kernel ahead of it has ended
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=min(255, registers // 8 * 8),  # left alone, ptxas spills to fit in more programs
        )

    def __call__(self, grid: tuple[int, int], *arguments: object, warmup: bool) -> None:
        self._variant(grid, *arguments, *self._arguments, warmup=warmup)


def descriptor(matrix: Tensor, height: int, width: int) -> TensorDescriptor:
    """torch lets a contiguous matrix of one row have any stride, and TMA does not, so the stride is not torch's."""
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], [height, width])


def hidden_dtype(x: torch.dtype, down: Tile) -> torch.dtype:
    """16 bits only if the down projection needs them."""
    return torch.float32 if down.in_pieces else x
