"""Tries each tile config of this GPU against its neighbours, round after round, and keeps what is faster."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import torch
from triton.compiler import CompiledKernel

from benchmarks.gpu.layers import Layer
from benchmarks.timing import table
from gatedffn.commands.measure import Stopwatch, stopwatch
from gatedffn_kernels.gpu import FFN, Experts, dense, experts, launch, tiles
from gatedffn_kernels.gpu.dense_kernels import project
from gatedffn_kernels.gpu.experts_kernels import project_experts
from gatedffn_kernels.gpu.tiles import Gpu, Tile, gpu_of

NOISE = 1.02  # a tile is replaced only by one that is faster by more than this factor
# The format of the weights and the dtype of the rows that each product is timed on.
OPERANDS = {
    "direct": ("bfloat16", torch.bfloat16),
    "8bit": ("fp8", torch.bfloat16),
    "4bit": ("mxfp4", torch.bfloat16),
    "pieces": ("bfloat16", torch.float32),
    "wide": ("float32", torch.float32),
}

Cell = tuple[Layer, int]  # with a row count


def neighbours(tile: Tile) -> Iterator[Tile]:
    """Changes of one field, or of two that go together."""
    is_dense = tile.projection in ("up", "down")
    changes = [{"stages": tile.stages + 1}, {"occupancy": tile.occupancy + 1}]
    changes += [{"tma": each} for each in range(2 + is_dense) if tile.arch >= 90 and each != tile.tma]
    changes += [{"block_n": n, "warps": w} for n, w in ((64, 4), (128, 8), (256, 8)) if n != tile.block_n]
    if tile.stages > 2:
        changes.append({"stages": tile.stages - 1})
    if tile.occupancy > 1:
        changes.append({"occupancy": tile.occupancy - 1})
    if tile.block_k < 256:
        changes.append({"block_k": 2 * tile.block_k})
    if tile.block_k > 32:
        changes.append({"block_k": tile.block_k // 2, "stages": tile.stages + 2})
    if is_dense:
        changes.append({"persistent": 1 - tile.persistent})
    if is_dense and tile.product == "direct":
        changes.append({"cublas": 1 - tile.cublas})
    return (tile._replace(**change) for change in changes)


def tune(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int], seconds: float, path: Path) -> str:
    deadline, watch, gpu = time.monotonic() + seconds, stopwatch(device), gpu_of(device)
    if device.type == "cuda":  # an unlisted GPU starts from borrowed tiles, and gets lines of its own
        major, minor = torch.cuda.get_device_capability(device)
        gpu = replace(gpu, tiles=tuple(tile._replace(arch=10 * major + minor) for tile in gpu.tiles))
    layers = [Layer(size, device, *operands) for size in sizes for operands in OPERANDS.values()]
    cells, lines, unsettled = [(layer, rows) for layer in layers for rows in row_counts], [], set(gpu.tiles)

    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as compilers:
        while unsettled and time.monotonic() < deadline:
            users = {tile: its for tile, its in _users(gpu, cells).items() if tile in unsettled}
            compiling = {tile: _start_compiling(compilers, tile, its) for tile, its in users.items()}
            unsettled = set()
            for tile, its_cells in users.items():
                if time.monotonic() > deadline:
                    break
                for each in compiling[tile]:
                    each.result()
                timed = {each: _seconds(_with(gpu, tile, each), its_cells, watch, each) for each in neighbours(tile)}
                best, before = min(timed, key=timed.get), _seconds(gpu, its_cells, watch, tile)
                if timed[best] * NOISE < before:
                    gpu = _with(gpu, tile, best)
                    unsettled.add(best)
                    lines.append((_line(tile), _line(best), f"{before / timed[best]:.2f}×"))
        compilers.shutdown(cancel_futures=True)
    _write(gpu.tiles, path)
    gpu_of.cache_clear()
    return table(("tile", "tuned", "gain"), lines)


def compile_tile(tile: Tile, layer: Layer) -> None:
    """Into Triton's cache on disk, on a small layer of the same kind. A failure shows again when it is timed."""
    mixture = f"x{layer.experts}x1" if layer.experts else ""
    small = Layer(f"256x256{mixture}", layer.device, layer.format, layer.dtype)
    inputs, tile = small.inputs(2), tile._replace(cublas=0)
    other = gpu_of(layer.device).choose(tile.product, tile.projection, 1, 1, 1)[0]
    up, down = (tile, other) if tile.projection.endswith("up") else (other, tile)
    with suppress(Exception), launch.on(layer.device):
        if layer.experts:
            experts.Plan(small.packed, layer.dtype, up, down)(*inputs, warmup=True)
        else:
            for splits in (1, 2):
                plan = dense.Plan(small.packed, layer.dtype, 1, up, down, splits)
                plan.project_down(plan.project_up(*inputs, warmup=True), warmup=True)


def _start_compiling(compilers: ProcessPoolExecutor, tile: Tile, cells: Sequence[Cell]) -> list:
    """The interpreter compiles nothing."""
    kinds = {} if launch.INTERPRETED else {layer.experts: replace(layer, _expected={}) for layer, _ in cells}
    return [
        compilers.submit(compile_tile, each, layer) for each in (tile, *neighbours(tile)) for layer in kinds.values()
    ]


def _users(gpu: Gpu, cells: Sequence[Cell]) -> dict[Tile, list[Cell]]:
    """The cells that each tile is chosen for."""
    users = defaultdict(list)
    for layer, rows in cells:
        if layer.experts:
            kernel = Experts(layer.packed, gpu)
            chosen = kernel.choose(kernel.row_class(rows * layer.picks), layer.dtype)
        else:
            chosen = FFN(layer.packed, gpu).choose(tiles.row_class(rows), layer.dtype)
        for tile in chosen[:2]:
            users[tile].append((layer, rows))
    return users


def _with(gpu: Gpu, old: Tile, new: Tile) -> Gpu:
    return replace(gpu, tiles=tuple(new if each == old else each for each in gpu.tiles))


def _seconds(gpu: Gpu, cells: Sequence[Cell], watch: Stopwatch, tried: Tile) -> float:
    """The geometric mean over the cells; infinite if the tile is too large for the GPU, wrong, or spills."""
    known = set(_loaded_kernels())
    try:
        seconds = [layer.seconds(layer.kernel(gpu), rows, watch.graphed_seconds) for layer, rows in cells]
        if any(kernel.n_spills for kernel in _loaded_kernels() if kernel not in known):
            raise RuntimeError("it spills registers")
    except Exception as error:
        print(f"{_line(tried)}: {error!r:.200}", file=sys.stderr)
        return torch.inf
    return geometric_mean(seconds)


def _loaded_kernels() -> list[CompiledKernel]:
    """Triton counts a kernel's spills as it loads it. The interpreter has no kernels."""
    caches = [] if launch.INTERPRETED else [*project.device_caches.values(), *project_experts.device_caches.values()]
    return [kernel for cache, *_ in caches for kernel in cache.values() if hasattr(kernel, "n_spills")]


def _line(tile: Tile) -> str:
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in tile)


def _write(tuned: Sequence[Tile], path: Path) -> None:
    header, *lines = tiles.TABLE.read_text().splitlines()
    lines = [*(line for line in lines if not line.startswith(f"{tuned[0].arch},")), *map(_line, tuned)]
    path.write_text("\n".join([header, *sorted(lines, key=lambda line: int(line.split(",")[0])), ""]))
