"""Where kernels run, and compiling them ahead of their first launch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from gatedffn_kernels.gpu import interpreter

    interpreter.mend()


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    return interpreter.interpreting() if INTERPRETED else torch.cuda.device(device.index)


def compile_together(dry_runs: Callable[[], None]) -> None:
    """Compiles, side by side, the kernels that `dry_runs` launches with `warmup=True`."""

    def compile_all() -> None:
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            dry_runs()

    copy_context().run(compile_all)  # after an error Triton leaves its mode set, in a context variable


def aligned(tensor: Tensor) -> Tensor:
    """Triton would compile a second, slower kernel for a pointer that is not a multiple of 16."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
