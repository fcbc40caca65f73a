"""The tile table, and the rule that picks from it. Nothing is tuned while serving."""

import csv
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
from triton import cdiv

TABLE = Path(__file__).with_name("tiles.csv")
SMALLEST_ARCH = 89  # its 99 KiB of shared memory is the least of any supported GPU, so its tiles fit an unknown one

BUSY_ENOUGH = 0.7  # the share of the multiprocessors that a launch must occupy to be worth a larger tile
SPLIT_DEPTH = 512  # the least depth that repays a split's partial sums
MOST_SPLITS = 8

# direct: both operands share a 16-bit dtype. int8: int8 weights and 16-bit rows. pieces: every other pair.
Product = Literal["direct", "int8", "pieces"]


@dataclass(frozen=True)
class Tile:
    arch: int
    product: str
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool  # loads go through descriptors, on sm_90 and later
    persistent: bool  # one program for each multiprocessor, which takes tile after tile
    cublas_up: bool  # cuBLAS and an activation kernel are faster for a first step that would get this tile
    cublas_down: bool  # cuBLAS is faster for a down projection that would get it

    def count(self, rows: int, columns: int) -> int:
        return int(cdiv(rows, self.rows) * cdiv(columns, self.columns))


@dataclass(frozen=True)
class Gpu:
    tiles: tuple[Tile, ...]  # for each product, from the smallest up
    processors: int

    def choose(self, product: Product, rows: int, columns: int, depth: int, may_split: bool) -> tuple[Tile, int]:
        """The largest tile that the rows call for and that keeps the GPU busy, and how often to split the depth."""
        ladder = [tile for tile in self.tiles if tile.product == product]
        most_splits = max(1, min(MOST_SPLITS, depth // SPLIT_DEPTH)) if may_split else 1
        tile = ladder[0]
        for smaller, larger in pairwise(ladder):
            if rows > smaller.rows and larger.count(rows, columns) * most_splits >= BUSY_ENOUGH * self.processors:
                tile = larger
        return tile, max(1, min(most_splits, self.processors // tile.count(rows, columns)))


def product_of(x: torch.dtype, weight: torch.dtype) -> Product:
    if x == torch.float32 or weight not in (x, torch.int8):
        return "pieces"
    return "int8" if weight == torch.int8 else "direct"


def read_table() -> list[Tile]:
    with TABLE.open(newline="") as file:
        _, *lines = csv.reader(file)
    return [
        Tile(int(arch), product, int(rows), int(columns), int(depth), int(warps), int(stages), *map("1".__eq__, flags))
        for arch, product, rows, columns, depth, warps, stages, *flags in lines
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
