"""The table of tile configs, and the rule that picks from it. Nothing is tuned while serving."""

import csv
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from gatedffn_kernels.gpu.packing import ALIGNMENT, BYTE_SCALES, Packed

TABLE = Path(__file__).with_name("tiles.csv")
SMALLEST_ARCH = 89  # its 99 KiB of shared memory is the least of any supported GPU, so its tiles fit an unknown one

# Each kind of product, with the least depth that repays the partial sums of split-K.
PRODUCTS = {
    "direct": 1024,  # both operands have one 16-bit dtype
    "8bit": 256,  # the weights are decoded to the rows' 16-bit dtype
    "4bit": 256,
    "pieces": 128,  # the rows are cut into bfloat16 pieces
    "wide": 128,  # the weights are cut too
}
PROJECTIONS = ("up", "down", "experts_up", "experts_down")
MOST_SPLITS = 16
# Batches are planned by their row count rounded up to one of these, so the plans are few and known in advance.
ROW_CLASSES = tuple(1 << power for power in range(4, 14))


class Tile(NamedTuple):
    arch: int
    product: str
    projection: str
    min_programs: float  # it is chosen only if it can make this many programs for each multiprocessor
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: int  # the operands that load through descriptors, from sm_90 on: 1 for the weights, 2 for the rows as well
    persistent: int  # 1: one program for each multiprocessor, which takes tile after tile
    occupancy: int  # programs that are to share a multiprocessor: it bounds their registers, and split-K aims for it
    cublas: int  # 1: cuBLAS is faster for a projection that would get this tile

    @property
    def in_pieces(self) -> bool:
        return self.product in ("pieces", "wide")

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.block_m) * -(-columns // self.block_n)


@dataclass(frozen=True)
class Gpu:
    tiles: tuple[Tile, ...]  # for each product and projection, from the smallest up
    processors: int

    def choose(self, product: str, projection: str, rows: int, columns: int, depth: int) -> tuple[Tile, int]:
        """The last tile that the rows fill and that keeps the GPU busy, and the number of its splits."""
        tile, *larger = (each for each in self.tiles if (each.product, each.projection) == (product, projection))
        most_splits = max(1, min(MOST_SPLITS, depth // PRODUCTS[product])) if projection == "down" else 1
        if depth > ALIGNMENT:  # a toy layer is not worth compiling more for
            for each in larger:
                programs = each.programs(rows, columns) * most_splits
                if rows >= each.block_m and programs >= each.min_programs * self.processors:
                    tile = each
        return tile, max(1, min(most_splits, tile.occupancy * self.processors // tile.programs(rows, columns)))


def row_class(rows: float) -> int:
    return ROW_CLASSES[bisect_left(ROW_CLASSES, rows, hi=len(ROW_CLASSES) - 1)]


def product_of(x: torch.dtype, packed: Packed) -> str:
    format = packed.format
    if format.encoding == "float":
        if packed.weight.dtype == x != torch.float32:
            return "direct"
        return "pieces" if packed.weight.dtype == torch.bfloat16 else "wide"
    if x != torch.float32:
        return f"{32 // format.per_word}bit"
    fits_bfloat16 = not format.scales or (format.encoding == "fp4" and format.scales in BYTE_SCALES.values())
    return "pieces" if fits_bfloat16 else "wide"


def read_table() -> list[Tile]:
    """A line may name several products and projections."""
    with TABLE.open(newline="") as file:
        _, *lines = csv.reader(file)
    return [
        Tile(int(arch), product, projection, float(min_programs), *map(int, rest))
        for arch, products, projections, min_programs, *rest in lines
        for product in products.split()
        for projection in projections.split()
    ]


def tiles_for(arch: int) -> tuple[Tile, ...]:
    """`arch` is a compute capability, as in 90 for 9.0."""
    table = read_table()
    listed = arch if any(tile.arch == arch for tile in table) else SMALLEST_ARCH
    return tuple(tile for tile in table if tile.arch == listed)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(tiles_for(90), processors=4)  # the interpreter: so few that small layers reach every path
    properties = torch.cuda.get_device_properties(device)
    return Gpu(tiles_for(10 * properties.major + properties.minor), properties.multi_processor_count)
