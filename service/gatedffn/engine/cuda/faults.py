"""Telling a GPU that is full from one that is lost."""

import torch

from gatedffn.engine.accuracy import summary

# Only torch's allocator raises OutOfMemoryError. Loading a kernel, or starting cuBLAS on a thread, takes memory too.
OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)


def sticky_error(device: torch.device) -> str | None:
    """After a sticky error every call on the CUDA context fails, and only a new process recovers."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            return summary(error)
    return None
