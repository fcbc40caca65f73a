"""Checking several contenders, timing them fairly in one process, and printing the result."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from gatedffn_kernels import reference

ROUNDS = 3
BATCH_SECONDS = 1e-3  # of calls between two readings of the clock
SETTLE_SECONDS = 0.004


def check_output(name: str, y: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> None:
    """Raises unless y is as close to the float64 result as gatedffn promises for rows of `dtype` on a CPU."""
    if not (error := reference.row_error(y.reshape(expected.shape), expected)) <= reference.tolerance(dtype, "cpu"):
        raise RuntimeError(f"{name} is off by {error:.1e}")


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 0.15) -> dict[str, float]:
    """Each contender's seconds per call: the median of its best round, after running for about `seconds` in all.

    They take turns, so that noise on the machine affects them all alike.
    """
    rounds = [{name: _median(call, seconds / ROUNDS) for name, call in contenders.items()} for _ in range(ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in contenders}


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """In Markdown."""
    names = list(header)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (names, ["---"] * len(names), *rows))


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _median(call: Callable[[], object], seconds: float) -> float:
    settle()
    batch = max(1, int(BATCH_SECONDS / min(_time(call, 1) for _ in range(2))))
    end = time.perf_counter() + seconds
    times = [_time(call, batch)]
    while time.perf_counter() < end:
        times.append(_time(call, batch))
    return statistics.median(times)


def _time(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def settle() -> None:
    """Waits, for up to a second, until the last contender's idle threads have stopped spinning."""
    for _ in range(int(1 / SETTLE_SECONDS)):
        used = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - used < SETTLE_SECONDS / 10:
            return
