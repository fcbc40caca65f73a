"""Times the contenders of one layer in turns, and tabulates them beside the memory's read rate."""

import statistics
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.cpu_peers.in_torch import grouped_mm, ours
from benchmarks.cpu_peers.kt import kt_kernel
from benchmarks.cpu_peers.layer import Contender, Layer
from benchmarks.cpu_peers.llama_cpp import fits, llama_cpp
from benchmarks.cpu_peers.ort import onnx_runtime
from benchmarks.timing import ROUNDS, settle, table
from gatedffn_kernels import reference

FLOAT32_ROWS = "int4:float32"
CLASSES = {  # our formats, llama.cpp's and kt-kernel's
    "16 bits": (("bfloat16",), ("BF16",), ("bfloat16",)),
    "8 bits": (("int8", "fp8"), ("Q8_0",), ("fp8",)),
    "4 bits": (("int4", "mxfp4", "nvfp4"), ("Q4_0", "Q4_K", "MXFP4"), ("int4", "mxfp4")),
    "4 bits, float32 rows": ((FLOAT32_ROWS,), (), ()),
}
FORMATS = [each for formats, *_ in CLASSES.values() for each in formats]
BASELINE = "our bfloat16"
CHECKED_ROWS = 3
PEER_ERROR = 0.05  # more than any rounding of the rows explains, so the peer was called wrongly
TURN_SECONDS = 0.04
TOO_SLOW = 2.5  # a peer this many times slower than the best peer gets no more turns
READ_SHAPE = (1 << 15, 1 << 12)  # float32: 512 MiB


class Result(NamedTuple):
    seconds: float
    error: float

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:,.{2 if self.seconds < 0.01 else 1}f} ({self.error:.0e})"


def compare(layer: Layer, formats: Sequence[str], row_counts: Sequence[int], peers: Sequence[str]) -> Iterator[str]:
    """One table for each class of formats."""
    baseline = ours(layer, "bfloat16")
    for title, (own, llama_kinds, kt_formats) in CLASSES.items():
        own = [each for each in own if each in formats and (layer.is_dense or each != FLOAT32_ROWS)]
        if not own:
            continue
        builders = {f"llama.cpp {each}": partial(llama_cpp, layer, each) for each in llama_kinds if fits(layer, each)}
        builders |= {f"kt-kernel {each}": partial(kt_kernel, layer, each) for each in kt_formats}
        if own == ["bfloat16"] and not layer.is_dense:
            builders["grouped_mm"] = partial(grouped_mm, layer)
        if own == [FLOAT32_ROWS]:
            builders["ONNX Runtime"] = partial(onnx_runtime, layer)
        theirs = {name: build() for name, build in builders.items() if name.lower().startswith(tuple(peers))}
        mine = {each: baseline if each == "bfloat16" else ours(layer, each.partition(":")[0]) for each in own}
        extra = {} if own == ["bfloat16"] else {BASELINE: baseline}
        dtype = torch.float32 if own == [FLOAT32_ROWS] else torch.bfloat16
        lines = list(_lines(layer, mine, theirs, extra, row_counts, dtype))
        yield f"### {str(layer).capitalize()}: {title}\n\n{table(lines[0], (each.values() for each in lines))}"


def _lines(
    layer: Layer,
    mine: dict[str, Contender],
    theirs: dict[str, Contender],
    extra: dict[str, Contender],
    row_counts: Sequence[int],
    dtype: torch.dtype,
) -> Iterator[dict[str, str]]:
    everyone, (ids, weights) = mine | extra | theirs, layer.routes(CHECKED_ROWS)[0]
    exact = {
        name: reference.experts(each.weights, layer.rows(CHECKED_ROWS), layer.originals[ids], weights)
        for name, each in everyone.items()
    }
    for rows in row_counts:
        x, routes = layer.rows(rows).to(dtype), layer.routes(rows)
        results, rate = _race(everyone, x, routes, {name: each[:rows] for name, each in exact.items()}, list(theirs))
        for name, result in results.items():
            if not result.error <= (PEER_ERROR if name in theirs else reference.tolerance(dtype, "cpu")):
                raise RuntimeError(f"{name} is off by {result.error:.1e} on {rows} rows of {layer}")
        touched = statistics.mean(len(ids.unique()) for ids, _ in routes)
        for name, contender in mine.items():
            seconds, nbytes = results[name].seconds, touched * contender.weights.expert(0).nbytes
            line = {"rows": str(rows), "format": name.partition(":")[0], "ours": str(results[name])}
            line |= {peer: str(results[peer]) for peer in theirs}
            if theirs:
                line["over the best peer"] = f"{min(results[peer].seconds for peer in theirs) / seconds:.2f}×"
            if extra:
                line[f"over {BASELINE}"] = f"{results[BASELINE].seconds / seconds:.2f}×"
            yield line | {"of the read rate": f"{nbytes / seconds / rate:.0%} of {rate / 1e9:.0f} GB/s"}


def _race(
    contenders: dict[str, Contender],
    x: Tensor,
    routes: list[tuple[Tensor, Tensor]],
    exact: dict[str, Tensor],
    peers: list[str],
) -> tuple[dict[str, Result], float]:
    """Each contender's median in its best turn, and the best read rate between the turns."""
    calls = {name: each.bind(x) for name, each in contenders.items()}
    errors, best, rate = {}, dict.fromkeys(calls, float("inf")), 0.0
    for turn in range(ROUNDS):
        for name, call in calls.items():
            if turn and name in peers and best[name] > TOO_SLOW * min(best[each] for each in peers):
                continue
            settle()
            times, end = [], time.perf_counter() + TURN_SECONDS
            for route in cycle(routes):
                start = time.perf_counter()
                y = call(*route)
                times.append(time.perf_counter() - start)
                if name not in errors:
                    errors[name] = reference.row_error(y[:CHECKED_ROWS], exact[name])
                if time.perf_counter() > end:
                    break
            best[name] = min(best[name], statistics.median(times) * contenders[name].credit)
        settle()
        rate = max(rate, _read_rate())
    return {name: Result(best[name], errors[name]) for name in calls}, rate


def _read_rate() -> float:
    """Bytes a second on all the threads: the better of a sum, and a product that reads several rows at once."""
    memory, times = _memory(), []
    for read in (memory.sum, partial(torch.mv, memory, memory[0])):
        start = time.perf_counter()
        read()
        times.append(time.perf_counter() - start)
    return memory.nbytes / min(times)


@cache
def _memory() -> Tensor:
    return torch.from_numpy(np.ones(READ_SHAPE, np.float32))  # NumPy asks for huge pages
