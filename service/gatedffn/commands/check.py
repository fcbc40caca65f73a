"""`gatedffn check`: a model's blocks on this device, against float64, against torch and against the hardware."""

from collections.abc import Iterator, Sequence
from functools import partial

import psutil
import torch

from gatedffn.commands.measure import Stopwatch, TorchFFN, stopwatch
from gatedffn.engine.accuracy import REQUEST_DTYPES, Reference
from gatedffn.engine.device import Device
from gatedffn.engine.module import Module
from gatedffn.loader.lazy import LazyWeights
from gatedffn_kernels import FusedFFN, Weights
from gatedffn_kernels.arrays import to_tensor

BUSY_PERCENT = 20
ROWS = (1, 16, 256, 4096)
LINE = "{:>9} {:>5} {:>12} {:>8} {:>11} {:>11} {:>8} {:>9}  {}"
HEADER = LINE.format("dtype", "rows", "error", "allowed", "µs", "torch µs", "speed-up", "of limit", "")
LEGEND = """error: the worst row against float64, as the server computes it. torch: eager, in the rows' dtype.
limit: the longer of a copy of the weights' size and the arithmetic at a large matrix product's rate."""


def check(blocks: Sequence[LazyWeights], engine: Device) -> bool:
    """Prints a table for the first block of each shape. True if each is accurate and served in the fastest way."""
    alike: dict[object, list[LazyWeights]] = {}
    for block in blocks:
        alike.setdefault(block.shapes.spec, []).append(block)
    if engine.backend == "triton":
        engine.warm_up()  # which checks the activation kernels
    watch, passed = stopwatch(engine.torch), True
    device = torch.cuda.get_device_name(engine.torch) if engine.torch.type == "cuda" else "the CPU"
    print(f"On {device}, with torch {torch.__version__}.")
    if (busy := psutil.cpu_percent(interval=0.2)) > BUSY_PERCENT:
        print(f"Other work keeps the CPUs {busy:.0f}% busy, so the times below are not to be trusted.")
    for first, *others in alike.values():
        engine.check_room(first)
        module = engine.load(first.name, weights := first.load())
        print(f"\n{_title(first.name, module, len(others))}\n{HEADER.rstrip()}")
        for line, is_right in _lines(module, engine.prepare(weights), watch, engine.max_rows):
            print(line.rstrip(), flush=True)
            passed &= is_right
        if module.fallback:
            print(f"Fallen back: {module.fallback}")
            passed = False
    print(f"\n{LEGEND}\n{'Passed.' if passed else 'FAILED.'}")
    return passed


def _title(name: str, module: Module, others: int) -> str:
    name = f"{name} (and {others} of its shape)" if others else name
    return f"{name}: {module.spec}, backend {module.backend}"


def _lines(module: Module, weights: Weights, watch: Stopwatch, max_rows: int) -> Iterator[tuple[str, bool]]:
    probe, ours = Reference(weights), FusedFFN(weights, backend=module.backend)
    read_seconds = watch.copy_seconds(module.nbytes)
    for dtype in REQUEST_DTYPES:
        allowed = probe.tolerance(dtype)
        torch_dtype = to_tensor(probe.inputs(dtype, 1)[0]).dtype
        theirs, peak_flops = TorchFFN(weights, torch_dtype), watch.peak_flops(torch_dtype)
        for rows in (each for each in ROWS if each <= max_rows):
            (x,) = probe.inputs(dtype, rows)
            error = probe.error(module.runner(module.usual_signature(dtype.name)).compute(x)[0])
            is_right = error is None or error <= allowed
            on_device = to_tensor(x).to(watch.device)
            seconds = watch.graphed_seconds(partial(ours, on_device))
            torch_seconds = watch.seconds(partial(theirs, on_device))
            limit = max(read_seconds, rows * module.spec.flops_per_row / peak_flops)
            accuracy = "out of range" if error is None else f"{error:.1e}", f"{allowed:.0e}"
            times = f"{seconds * 1e6:,.1f}", f"{torch_seconds * 1e6:,.1f}"
            ratios = f"{torch_seconds / seconds:.2f}×", f"{limit / seconds:.0%}"
            yield LINE.format(str(dtype), rows, *accuracy, *times, *ratios, "" if is_right else "WRONG"), is_right
