"""Each quantised format beside our own bfloat16, on dense layers and mixtures."""

from collections.abc import Iterator, Sequence

import torch

from benchmarks.gpu.layers import Layer
from benchmarks.timing import microseconds, table
from gatedffn.commands.measure import Stopwatch, stopwatch
from gatedffn_kernels.spec import QUANTIZED_FORMATS


def report(device: torch.device, sizes: Sequence[str], row_counts: Sequence[int]) -> str:
    watch = stopwatch(device)
    lines = [line for size in sizes for line in _measure(size, row_counts, watch)]
    return (
        "SwiGLU with bfloat16 rows, replayed as CUDA graphs. In brackets is the speed over bfloat16 weights.\n\n"
        + table(("layer", "rows", "bfloat16", *QUANTIZED_FORMATS), lines)
    )


def _measure(size: str, row_counts: Sequence[int], watch: Stopwatch) -> Iterator[tuple[object, ...]]:
    columns = [_column(Layer(size, watch.device, each), row_counts, watch) for each in ("bfloat16", *QUANTIZED_FORMATS)]
    for rows, plain, *others in zip(row_counts, *columns, strict=True):
        yield size, rows, microseconds(plain), *(f"{microseconds(each)} ({plain / each:.2f}×)" for each in others)


def _column(layer: Layer, row_counts: Sequence[int], watch: Stopwatch) -> list[float]:
    kernel = layer.kernel()
    return [layer.seconds(kernel, rows, watch.graphed_seconds) for rows in row_counts]
