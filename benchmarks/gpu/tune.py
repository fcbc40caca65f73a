"""Tries each tile of this GPU's table against its neighbours, and keeps what is faster. Run it again to go further."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from triton.compiler import CompiledKernel

from benchmarks.layers import Layer
from benchmarks.timing import table
from gatedffn.codecs import BFLOAT16, FLOAT32
from gatedffn.commands.measure import stopwatch
from gatedffn.engine.accuracy import Probe, summary
from gatedffn_kernels import Weights
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.gpu import FFN, launch, tiles
from gatedffn_kernels.gpu.matmul import project
from gatedffn_kernels.gpu.tiles import Gpu, Tile, gpu_of

NOISE = 1.02  # a tile gives way only to one that is faster by more than this factor


class Trial:
    """One layer with the dtypes of one product."""

    def __init__(self, layer: Layer, product: str, device: torch.device) -> None:
        tensors = {name: each.float() if product == "wide" else each for name, each in layer.tensors.items()}
        weights = Weights.named(tensors, "swiglu").to(device)
        self.weights = weights.quantized() if product == "int8" else weights
        self.dtype = BFLOAT16 if product in ("direct", "int8") else FLOAT32
        self.probe = Probe(self.weights)

    def rows_that_use(self, tile: Tile, gpu: Gpu, row_counts: Sequence[int]) -> list[int]:
        ffn = FFN(self.weights, gpu)
        packed = ffn.up if tile.step == "up" else ffn.down
        shape = (packed.columns, packed.depth)
        return [rows for rows in row_counts if gpu.choose(tile.product, tile.step, rows, *shape)[0] == tile]

    def calls(self, gpu: Gpu, row_counts: Sequence[int]) -> list[partial]:
        """One for each row count, each checked against float64."""
        ffn, device = FFN(self.weights, gpu), self.weights.device
        calls = [partial(ffn, to_tensor(self.probe.rows(self.dtype, rows)).to(device), False) for rows in row_counts]
        for call in calls:
            self.probe.verify(to_array(call()[0]))
        return calls


def neighbours(tile: Tile) -> Iterator[dict[str, int]]:
    """Changes of one field, or of two that go together."""
    if tile.arch >= 90:
        yield {"tma": 1 - tile.tma}
    yield {"stages": tile.stages + 1}
    if tile.stages > 2:
        yield {"stages": tile.stages - 1}
    if tile.depth < 256:
        yield {"depth": 2 * tile.depth}
    if tile.depth > 32:
        yield {"depth": tile.depth // 2, "stages": tile.stages + 2}
    yield {"columns": 128, "warps": 8} if tile.columns == 64 else {"columns": 64, "warps": 4}
    yield {"persistent": 1 - tile.persistent}
    if tile.product == "direct":  # last, so that cuBLAS is set against the best tile
        yield {"cublas": 1 - tile.cublas}


def tune(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int], seconds: float, path: Path) -> str:
    deadline, watch, gpu = time.monotonic() + seconds, stopwatch(device), gpu_of(device)
    if device.type == "cuda":  # an unlisted GPU starts from borrowed tiles, and gets lines of its own
        major, minor = torch.cuda.get_device_capability(device)
        gpu = replace(gpu, tiles=tuple(replace(tile, arch=10 * major + minor) for tile in gpu.tiles))
    layers, products = list(map(Layer.seeded, sizes)), {tile.product for tile in gpu.tiles}
    trials = {product: [Trial(each, product, device) for each in layers] for product in products}

    def time_on(candidate: Gpu, cells: dict[Trial, list[int]]) -> float:
        calls = (call for trial, rows in cells.items() for call in trial.calls(candidate, rows))
        return geometric_mean(map(watch.graphed_seconds, calls))

    lines = []
    for first in gpu.tiles:
        cells = {each: rows for each in trials[first.product] if (rows := each.rows_that_use(first, gpu, row_counts))}
        if not cells or time.monotonic() > deadline:
            lines.append((_line(first), "not tried", ""))
            continue
        tile = first
        before = best = time_on(gpu, cells)
        for change in neighbours(first):
            if time.monotonic() > deadline:
                break
            changed = replace(tile, **change)
            candidate = replace(gpu, tiles=tuple(changed if each == tile else each for each in gpu.tiles))
            try:
                known = set(_loaded_kernels())
                found = time_on(candidate, cells)
                if any(kernel.n_spills for kernel in _loaded_kernels() if kernel not in known):
                    raise RuntimeError("it spills registers")
            except Exception as error:  # too large for the GPU, or wrong
                print(f"{_line(changed)}: {summary(error)}", file=sys.stderr)
                continue
            if found * NOISE < best:
                tile, gpu, best = changed, candidate, found
        lines.append((_line(first), _line(tile), f"{before / best:.2f}×"))
    _write(gpu.tiles, path)
    gpu_of.cache_clear()
    return table(("tile", "tuned", "gain"), lines)


def _loaded_kernels() -> list[CompiledKernel]:
    """Triton counts a kernel's spills as it loads it. The interpreter has no kernels."""
    caches = [] if launch.INTERPRETED else project.device_caches.values()
    return [kernel for cache, *_ in caches for kernel in cache.values() if hasattr(kernel, "n_spills")]


def _line(tile: Tile) -> str:
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in astuple(tile))


def _write(tuned: Sequence[Tile], path: Path) -> None:
    header, *lines = tiles.TABLE.read_text().splitlines()
    lines = [*(line for line in lines if not line.startswith(f"{tuned[0].arch},")), *map(_line, tuned)]
    path.write_text("\n".join([header, *sorted(lines, key=lambda line: int(line.split(",")[0])), ""]))
