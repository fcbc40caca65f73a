"""Where kernels run, and compiling them ahead of their first launch."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from gatedffn_kernels.gpu import interpreter

    interpreter.patch()


class Variant:
    """A kernel with its constants, for arguments of one set of dtypes. The constants are its last parameters.

    Launches after the first skip Triton's search for the compiled code, which takes longer than a small layer does.
    """

    def __init__(self, kernel: Any, *constants: object, **options: object) -> None:
        self._kernel, self._constants, self._options = kernel, constants, options
        self._compiled: Any = None  # the interpreter has none

    def __call__(self, grid: tuple[int, int], *arguments: object, warmup: bool) -> None:
        if self._compiled is None:
            compiled = self._kernel.run(*arguments, *self._constants, grid=grid, warmup=warmup, **self._options)
            self._compiled = None if warmup else compiled
        elif not warmup:
            self._compiled[(*grid, 1)](*arguments, *self._constants)


@contextmanager
def _current(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    with torch.cuda.device(device.index):
        torch.cuda.set_device(device.index)  # gives a new thread the context that Triton needs to make a descriptor
        yield


def on(device: torch.device) -> AbstractContextManager[None]:
    return interpreter.interpreting() if INTERPRETED else _current(device)


def compile_together(dry_runs: Callable[[], None]) -> None:
    """Compiles, side by side, the kernels that `dry_runs` launches with `warmup=True`."""

    def compile_all() -> None:
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            dry_runs()

    copy_context().run(compile_all)  # after an error Triton leaves its mode set, in a context variable


def aligned(tensor: Tensor) -> Tensor:
    """Triton would compile a second, slower kernel for a pointer that is not a multiple of 16."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
