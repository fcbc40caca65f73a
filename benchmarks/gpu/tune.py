"""Tries each tile of this GPU's table against its neighbours, and keeps what is faster. Run it again to go further."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from triton.compiler import CompiledKernel

from benchmarks.layers import Layer
from benchmarks.timing import table
from gatedffn.codecs import BFLOAT16, FLOAT32
from gatedffn.measure import stopwatch
from gatedffn.probe import Probe, summary
from gatedffn_kernels import Weights
from gatedffn_kernels.arrays import to_array, to_tensor
from gatedffn_kernels.gpu import FFN, launch
from gatedffn_kernels.gpu.matmul import project
from gatedffn_kernels.gpu.tiles import Gpu, Tile, gpu_of, read_table

NOISE = 1.02  # a tile gives way only to one that is faster by more than this factor


class Trial:
    """One layer with the dtypes of one product."""

    def __init__(self, weights: Weights, product: str) -> None:
        self.product = product
        self.weights = weights.quantized() if product == "int8" else weights
        self.dtype = FLOAT32 if product == "pieces" else BFLOAT16
        self.probe = Probe(self.weights)

    def rows_that_use(self, tile: Tile, gpu: Gpu, row_counts: Sequence[int]) -> list[int]:
        ffn = FFN(self.weights, gpu)
        steps = ((ffn.up.weight.shape, False), (ffn.down.weight.shape, True))
        return [
            rows
            for rows in row_counts
            if any(gpu.choose(self.product, rows, *shape, may_split)[0] == tile for shape, may_split in steps)
        ]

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
        yield {"tma": not tile.tma}
    yield {"stages": tile.stages + 1}
    if tile.stages > 2:
        yield {"stages": tile.stages - 1}
    if tile.depth < 256:
        yield {"depth": 2 * tile.depth}
    if tile.depth > 32:
        yield {"depth": tile.depth // 2, "stages": tile.stages + 2}
    yield {"columns": 128, "warps": 8} if tile.columns == 64 else {"columns": 64, "warps": 4}
    yield {"persistent": not tile.persistent}
    if tile.product == "direct":  # last, so that cuBLAS is set against the best tile
        yield {"cublas_up": not tile.cublas_up}
        yield {"cublas_down": not tile.cublas_down}


def tune(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int], seconds: float, path: Path) -> str:
    deadline, watch, gpu = time.monotonic() + seconds, stopwatch(device), gpu_of(device)
    if device.type == "cuda":  # an unlisted GPU starts from borrowed tiles, and gets lines of its own
        major, minor = torch.cuda.get_device_capability(device)
        gpu = replace(gpu, tiles=tuple(replace(tile, arch=10 * major + minor) for tile in gpu.tiles))
    layers = [Weights.named(Layer.seeded(size).tensors, "swiglu").to(device) for size in sizes]
    trials = {product: [Trial(each, product) for each in layers] for product in {tile.product for tile in gpu.tiles}}
    # Of the dtypes that share a tile, float32 weights need the most shared memory.
    widest = Trial(Weights.named({name: torch.eye(64) for name in ("w_up", "w_down")}, "relu").to(device), "pieces")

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
                if changed.product == "pieces":
                    widest.calls(replace(gpu, tiles=(changed,)), [1])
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
    return ",".join(str(int(value) if isinstance(value, bool) else value) for value in astuple(tile))


def _write(tuned: Sequence[Tile], path: Path) -> None:
    tiles = sorted([*(tile for tile in read_table() if tile.arch != tuned[0].arch), *tuned], key=lambda tile: tile.arch)
    path.write_text("\n".join([",".join(field.name for field in fields(Tile)), *map(_line, tiles), ""]))
