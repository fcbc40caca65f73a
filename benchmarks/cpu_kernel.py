"""The fused CPU kernel beside torch, oneDNN, ONNX Runtime and OpenVINO, on SwiGLU layers.

    python -m benchmarks kernel

That installs the peers in .venv-peers. Then, to run a part:

    .venv-peers/bin/python -m benchmarks.cpu_kernel [--tables float32 posted] [--layers 576x1536] [--rows 1 13]
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from benchmarks import kernel_peers
from benchmarks.kernel_peers import Matrices
from benchmarks.layers import Layer
from benchmarks.timing import check_output, microseconds, race, table
from gatedffn_kernels import FusedFFN, Weights, cpu, reference
from gatedffn_kernels.cpu import machine, matrices

LAYERS = ("576x1536", "896x4864", "2048x8192")
ROWS = (1, 3, 13, 64, 512)
CHECKED_ROWS = 16


def float32_requests(layers: Sequence[str], row_counts: Sequence[int]) -> str:
    peak, narrow_lines, wide_lines = fma_peak(), [], []
    for layer in layers:
        narrow, wide = _matrices(layer, torch.bfloat16), _matrices(layer, torch.float32)
        weights, peers = _weights(narrow), kernel_peers.peers(narrow, torch.float32)
        ours = {"narrow": FusedFFN(weights), "wide": FusedFFN(_weights(wide))}
        for x in _inputs(weights, row_counts, torch.float32):
            calls = {name: partial(ffn, x) for name, ffn in ours.items()} | {name: p(x) for name, p in peers.items()}
            times = _checked_race(calls, weights, x)
            narrow_time, wide_time = times.pop("narrow"), times.pop("wide")
            flops = len(x) * weights.spec.flops_per_row
            narrow_lines.append(_line(layer, x, narrow_time, times) | {"of peak": f"{flops / narrow_time / peak:.0%}"})
            times.pop(kernel_peers.NARROW_PEER, None)
            wide_lines.append(_line(layer, x, wide_time, times) | {"of peak": f"{flops / wide_time / peak:.0%}"})
    return "\n\n".join(
        [
            f"The measured FMA peak is {peak / 1e9:.0f} GFLOP/s, with {32 * machine.LANES}-bit vectors.",
            _section("float32 requests, bfloat16 weights", narrow_lines),
            _section("float32 requests, float32 weights", wide_lines),
        ]
    )


def bfloat16_requests(layers: Sequence[str], row_counts: Sequence[int]) -> str:
    lines = []
    for layer in layers:
        stored = _matrices(layer, torch.bfloat16)
        weights, peers = _weights(stored), kernel_peers.peers(stored, torch.bfloat16)
        ffn = FusedFFN(weights)
        for x in _inputs(weights, row_counts, torch.bfloat16):
            times = _checked_race({"ours": partial(ffn, x)} | {name: p(x) for name, p in peers.items()}, weights, x)
            lines.append(_line(layer, x, times.pop("ours"), times))
    return _section("bfloat16 requests, bfloat16 weights", lines)


def posted_weights(layers: Sequence[str], row_counts: Sequence[int]) -> str:
    """Weights that are used once, so nothing is packed or widened ahead of the call."""

    def ours(weights: Weights, x: Tensor) -> Tensor:
        return cpu.FFN(weights, packed=False)(x, False)[0]

    def theirs(stored: Matrices, x: Tensor) -> Any:
        return kernel_peers.eager(tuple(each.to(x.dtype) for each in stored))(x)()

    lines = []
    for layer in layers[:2]:
        for w_dtype, x_dtype in (("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")):
            stored = _matrices(layer, getattr(torch, w_dtype))
            weights = _weights(stored)
            for x in _inputs(weights, row_counts[::2], getattr(torch, x_dtype)):
                calls = {"ours": partial(ours, weights, x), "torch": partial(theirs, stored, x)}
                times = _checked_race(calls, weights, x)
                lines.append({"weights": w_dtype, "x": x_dtype} | _line(layer, x, times.pop("ours"), times))
    return _section("Posted weights", lines)


TABLES = {"float32": float32_requests, "bfloat16": bfloat16_requests, "posted": posted_weights}


def run(tables: Sequence[str] = tuple(TABLES), layers: Sequence[str] = LAYERS, rows: Sequence[int] = ROWS) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in kernel_peers.VERSIONS.items())
    legend = (
        f"Times are µs per call on {torch.get_num_threads()} threads, and a speed-up is the best peer's time ÷ ours. "
        f"{versions}, numba {numba.__version__}."
    )
    with torch.inference_mode():
        return "\n\n".join([legend, *(TABLES[name](layers, rows) for name in tables)])


def fma_peak() -> float:
    """FLOP/s of multiply-adds that never leave the registers, on all the threads."""
    steps, threads = 1 << 21, torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:

        def burn() -> None:
            list(pool.map(partial(_multiply_adds, steps), np.zeros((threads, 7, machine.PANEL), np.float32)))

        fastest = min(race({"burn": burn})["burn"] for _ in range(10))  # a low peak would inflate our share of it
    return threads * steps * 6 * 2 * machine.PANEL / fastest


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _multiply_adds(steps: int, memory: Any) -> None:
    m = matrices.Matrix(matrices.address_of(memory), memory.strides[0], machine.PANEL, matrices.FLOAT32)
    a, b, c = matrices.load(m, 0, 0), matrices.load(m, 1, 0), matrices.load(m, 2, 0)
    d, e, f = matrices.load(m, 3, 0), matrices.load(m, 4, 0), matrices.load(m, 5, 0)
    k = matrices.load(m, 6, 0)
    for _ in range(steps):
        a, b, c, d, e, f = a * k + k, b * k + k, c * k + k, d * k + k, e * k + k, f * k + k
    matrices.store(m, 0, 0, a + b + c + d + e + f)


def _matrices(layer: str, dtype: torch.dtype) -> Matrices:
    """The same values in either dtype."""
    return tuple(each.T.contiguous().to(dtype) for each in Layer.seeded(layer).tensors.values())


def _weights(stored: Matrices) -> Weights:
    names = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
    return Weights.named(dict(zip(names, stored, strict=True)), "swiglu")


def _inputs(weights: Weights, row_counts: Sequence[int], dtype: torch.dtype) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(1)
    return (torch.randn(rows, weights.spec.d_model, generator=generator).to(dtype) for rows in row_counts)


def _checked_race(calls: Mapping[str, Callable[[], Any]], weights: Weights, x: Tensor) -> dict[str, float]:
    expected = reference.ffn(weights, x[-CHECKED_ROWS:])[0]
    for name, call in calls.items():
        check_output(name, torch.as_tensor(call())[-CHECKED_ROWS:], expected, x.dtype)
    return race(calls, seconds=0.1)


def _line(layer: str, x: Tensor, ours: float, peers: Mapping[str, float]) -> dict[str, str]:
    line = {"layer": layer, "rows": str(len(x)), "ours": microseconds(ours)}
    for library in dict.fromkeys(name.partition(":")[0] for name in peers):
        line[library] = microseconds(min(time for name, time in peers.items() if name.startswith(library)))
    return line | {"speed-up": f"{min(peers.values()) / ours:.2f}×"}


def _section(title: str, lines: Sequence[Mapping[str, str]]) -> str:
    return f"### {title}\n\n{table(lines[0], (line.values() for line in lines))}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=tuple(TABLES))
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="D_MODELxD_FF")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    print(run(**vars(parser.parse_args())))
