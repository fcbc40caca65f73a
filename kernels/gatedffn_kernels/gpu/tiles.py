"""The tile table, and the rule that picks from it. Nothing is tuned while serving."""

import csv
from ast import literal_eval
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from gatedffn_kernels.gpu.packing import ALIGNMENT

TABLE = Path(__file__).with_name("tiles.csv")
SMALLEST_ARCH = 89  # its 99 KiB of shared memory is the least of any supported GPU, so its tiles fit an unknown one

# direct: both operands share a 16-bit dtype. int8: int8 weights and 16-bit rows.
# pieces: the rows are cut into bfloat16 pieces. wide: the weights are cut too.
Product = Literal["direct", "int8", "pieces", "wide"]
Step = Literal["up", "down"]

SPLIT_DEPTH = {"direct": 1024, "int8": 256, "pieces": 128, "wide": 128}  # the least that repays a split's partial sums
MOST_SPLITS = 16


@dataclass(frozen=True)
class Tile:
    arch: int
    product: str
    step: str
    least: float  # it is chosen only if it can make this many programs for each multiprocessor
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: int  # 1: loads go through descriptors, on sm_90 and later
    persistent: int  # 1: one program for each multiprocessor, which takes tile after tile
    cublas: int  # 1: cuBLAS is faster for a step that would get this tile

    @property
    def in_pieces(self) -> bool:
        return self.product in ("pieces", "wide")

    def count(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


@dataclass(frozen=True)
class Gpu:
    tiles: tuple[Tile, ...]  # for each product and step a ladder, from the smallest up
    processors: int

    def choose(self, product: Product, step: Step, rows: int, columns: int, depth: int) -> tuple[Tile, int]:
        """The last tile that the rows fill and that keeps the GPU busy, and how often to split the depth."""
        tile, *larger = (each for each in self.tiles if (each.product, each.step) == (product, step))
        most_splits = max(1, min(MOST_SPLITS, depth // SPLIT_DEPTH[product])) if step == "down" else 1
        if depth > ALIGNMENT:  # a toy layer is not worth compiling more for
            for each in larger:
                if rows >= each.rows and each.count(rows, columns) * most_splits >= each.least * self.processors:
                    tile = each
        return tile, max(1, min(most_splits, self.processors // tile.count(rows, columns)))


def product_of(x: torch.dtype, weight: torch.dtype) -> Product:
    if x != torch.float32 and weight in (x, torch.int8):
        return "int8" if weight == torch.int8 else "direct"
    return "pieces" if weight in (torch.bfloat16, torch.int8) else "wide"


def read_table() -> list[Tile]:
    """A line may name several products and steps."""
    with TABLE.open(newline="") as file:
        _, *lines = csv.reader(file)
    return [
        Tile(int(arch), product, step, float(least), *map(literal_eval, rest))
        for arch, products, steps, least, *rest in lines
        for product in products.split()
        for step in steps.split()
    ]


def tiles_for(arch: int) -> tuple[Tile, ...]:
    """`arch` is a compute capability, as in 90 for 9.0."""
    table = read_table()
    listed = arch if any(tile.arch == arch for tile in table) else SMALLEST_ARCH
    return tuple(tile for tile in table if tile.arch == listed)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(tiles_for(90), processors=4)  # the interpreter: so few that small blocks reach every path
    properties = torch.cuda.get_device_properties(device)
    return Gpu(tiles_for(10 * properties.major + properties.minor), properties.multi_processor_count)
