"""What --device means on this machine."""

import os
import re
import warnings
from pathlib import Path

import torch

from gatedffn.engine.cuda import sticky_error
from gatedffn.errors import SetupError, quote

DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # on Linux, and under WSL


def find_devices(text: str, backend: str = "auto") -> tuple[list[str], str | None]:
    """The devices' full names, and a warning if `auto` had to pass over a GPU."""
    if text == "auto":
        reason = _why_no_gpu() if backend != "cpu" else "--backend is cpu"
        if reason is None:
            return ["cuda:0"], None
        is_hidden = backend == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        has_gpu = not is_hidden and any(path.exists() for path in DRIVER_FILES)
        return ["cpu"], f"this machine has a GPU, but the CPU serves instead, as {reason}" if has_gpu else None
    if text == "all":
        if reason := _why_no_gpu():
            raise SetupError(f"--device all takes every GPU, but {reason}; try --device cpu")
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())], None
    return [_full_name(name.strip()) for name in text.split(",")], None


def _full_name(name: str) -> str:
    if name == "cpu":
        return name
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if match is None:
        raise SetupError(f"--device has {quote(name)}, but must be auto, all, or a list of cpu, cuda and cuda:N")
    index, found = int(match[1] or 0), torch.cuda.device_count()
    if index >= found:
        reason = f"torch sees {found} CUDA devices" if found else _why_no_gpu()
        raise SetupError(f"there is no {name}: {reason}; try --device cpu")
    return f"cuda:{index}"


def _why_no_gpu() -> str | None:
    """torch tells of an old driver only in a warning, and of a GPU that it has no code for only when that runs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            cause = sticky_error(torch.device("cuda:0"))
            return cause and f"torch {torch.__version__} cannot run on it ({cause})"
    if caught:
        return f"torch {torch.__version__} cannot use CUDA ({str(caught[0].message).partition(' Please ')[0][:200]})"
    return (
        f"torch {torch.__version__} {'finds no GPU or no driver' if torch.version.cuda else 'was built without CUDA'}"
    )
