"""Where kernels run, and compiling them ahead of their first launch."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from gatedffn_kernels.gpu import interpreter

    interpreter.mend()


@contextmanager
def _current(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # gives a new thread the context that Triton needs to make a descriptor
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
