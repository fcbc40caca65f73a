"""`gatedffn check`: a model's modules on this device, against float64, against torch and against the hardware."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import psutil
import torch
from torch import Tensor

from gatedffn.commands.measure import Stopwatch, TorchExperts, TorchFFN, stopwatch
from gatedffn.engine.accuracy import REQUEST_DTYPES, Reference
from gatedffn.engine.device import Device
from gatedffn.engine.module import Module
from gatedffn.loader.lazy import LazyWeights
from gatedffn_kernels import Spec, Weights
from gatedffn_kernels.arrays import to_tensor

BUSY_PERCENT = 20
ROWS = (1, 16, 256, 4096)
LINE = "{:>9} {:>5} {:>12} {:>8} {:>11} {:>11} {:>8} {:>9}  {}"
HEADER = LINE.format("dtype", "rows", "error", "allowed", "µs", "torch µs", "speed-up", "of limit", "")
LEGEND = """error: the worst row against float64 on the same weights, as the server computes it.
torch: eager, with the weights in the rows' dtype; for a mixture, a loop over the experts.
limit: the longer of a copy of the weights that the rows use, and the arithmetic at a large matrix product's rate."""


def check(modules: Sequence[LazyWeights], device: Device) -> bool:
    """Prints a table for the first module of each spec. True if each is accurate and served in the fastest way."""
    alike: dict[Spec, list[LazyWeights]] = {}
    for each in modules:
        alike.setdefault(each.shapes.spec, []).append(each)
    if device.backend == "triton":
        device.warm_up()  # which verifies the activation kernels
    watch, passed = stopwatch(device.torch), True
    hardware = torch.cuda.get_device_name(device.torch) if device.torch.type == "cuda" else "the CPU"
    print(f"On {hardware}, with torch {torch.__version__}.")
    if (busy := psutil.cpu_percent(interval=0.2)) > BUSY_PERCENT:
        print(f"Other work keeps the CPUs {busy:.0f}% busy, so the times below are not to be trusted.")
    for first, *others in alike.values():
        passed &= _check_module(first, len(others), device, watch)
    print(f"\n{LEGEND}\n{'Passed.' if passed else 'FAILED.'}")
    return passed


def _check_module(lazy: LazyWeights, others: int, device: Device, watch: Stopwatch) -> bool:
    device.check_room(lazy)
    weights = device.prepare(lazy.load())
    module = device.load(lazy.name, weights)
    name = f"{lazy.name} (and {others} of its shape)" if others else lazy.name
    top_k = module.usual_signature("float32").top_k
    print(f"\n{name}: {module.spec}{f', top {top_k}' if top_k else ''}, backend {module.backend}\n{HEADER.rstrip()}")
    passed = True
    for line, is_right in _lines(module, weights, top_k, watch):
        print(line.rstrip(), flush=True)
        passed &= is_right
    if module.fallback:
        print(f"Fallen back: {module.fallback}")
    return passed and not module.fallback


def _lines(module: Module, weights: Weights, top_k: int, watch: Stopwatch) -> Iterator[tuple[str, bool]]:
    reference = Reference(weights, top_k)
    for dtype in REQUEST_DTYPES:
        runner, allowed = module.runner(module.usual_signature(dtype.name)), reference.tolerance(dtype)
        torch_dtype = getattr(torch, dtype.name)
        theirs = (TorchExperts if top_k else TorchFFN)(weights, torch_dtype)
        peak_flops = watch.peak_flops(torch_dtype)
        for rows in (each for each in ROWS if each <= runner.max_rows):
            inputs = reference.inputs(dtype, rows)
            error = reference.error(runner.compute(*inputs)[0])
            is_right = error is None or error <= allowed
            seconds, torch_seconds, nbytes = _time(module, theirs, to_tensor(inputs[0]).to(watch.device), top_k, watch)
            flops = rows * max(1, top_k) * module.spec.flops_per_row
            limit = max(watch.copy_seconds(nbytes), flops / peak_flops)
            accuracy = "out of range" if error is None else f"{error:.1e}", f"{allowed:.0e}"
            times = f"{seconds * 1e6:,.1f}", f"{torch_seconds * 1e6:,.1f}"
            ratios = f"{torch_seconds / seconds:.2f}×", f"{limit / seconds:.0%}"
            yield LINE.format(dtype.name, rows, *accuracy, *times, *ratios, "" if is_right else "WRONG"), is_right


def _time(
    module: Module, theirs: Callable[..., Tensor], x: Tensor, top_k: int, watch: Stopwatch
) -> tuple[float, float, int]:
    """Our seconds and torch's, and the bytes of weights that the call reads."""
    if not top_k:
        ours = watch.graphed_seconds(partial(module.kernel, x, False))
        return ours, watch.seconds(partial(theirs, x)), module.nbytes
    held = torch.tensor(module.spec.expert_ids, device=x.device)
    slots = torch.randint(len(held), (len(x), top_k), generator=torch.Generator().manual_seed(0)).to(x.device)
    routing = torch.full(slots.shape, 1 / top_k, device=x.device)
    timer = watch.seconds if module.backend == "torch" else watch.graphed_seconds  # torch's loop cannot be captured
    ours = timer(partial(module.kernel, x, slots.int(), routing))
    return (
        ours,
        watch.seconds(partial(theirs, x, held[slots], routing)),
        module.nbytes * len(torch.unique(slots)) // len(held),
    )
