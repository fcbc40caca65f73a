"""Reading chosen tensors of a safetensors file into ordinary memory.

Nothing is mapped: mapped pages count as resident, and touching one after the file was cut kills the process.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.stamps import Stamp

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
CONVERT = (
    "load it with transformers and call save_pretrained(folder), or write a state_dict with safetensors.torch.save_file"
)
OTHER_FILES = {  # by their first bytes
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` in its repository",
    b"PK\x03\x04": f"is a zip archive, as torch.save writes, and pickles are never loaded; {CONVERT}",
    b"\x80\x02\x8a\x0a": f"is a pickle, and pickles are never loaded; {CONVERT}",
    b"GGUF": "is a GGUF file; give the safetensors checkpoint that it was made from",
    b"\x93NUMPY": "is a NumPy file; write the weights with safetensors.numpy.save_file",
}


class Entry(NamedTuple):
    """A tensor as a file's header describes it."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # every dtype's name gives its width, but BOOL's
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def meta(self, name: str, indices: Sequence[int] | None = None) -> Tensor:
        """The tensor, or `tensor[indices]`, on torch's meta device."""
        if self.dtype not in DTYPES:
            raise SetupError(f"{quote(name, 200)} is {self.dtype}, a dtype that no weight format of gatedffn has")
        if 0 in self.shape:
            raise SetupError(f"{quote(name, 200)} cannot be a weight: it has shape {list(self.shape[:8])}")
        shape = self.shape if indices is None else (len(indices), *self.shape[1:])
        return torch.empty(shape, dtype=DTYPES[self.dtype], device="meta")


@dataclass(frozen=True)
class TensorFile:
    """One version of a file. Once it has been replaced or written to, `read` raises."""

    path: Path
    stamp: Stamp
    metadata: dict[str, str]
    entries: dict[str, Entry]
    offsets: dict[str, int]  # in bytes, from the start of the file

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        with _reading(path):
            stamp = Stamp.of(path)
            if not path.is_file():  # opening a pipe would block
                raise SetupError(f"{path} is not a regular file")
            with path.open("rb") as raw:
                start = raw.read(32)
            try:
                with safe_open(path, "pt", backend="pread") as file:
                    slices = {name: file.get_slice(name) for name in file.offset_keys()}
                    entries = {name: Entry(each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
                    metadata = file.metadata() or {}
            except SafetensorError as error:
                raise SetupError(f"{path} {_diagnose(start, error)}") from None
        # The library has checked that the tensors fill the rest of the file, with no gap or overlap.
        offsets, end = {}, stamp.size
        for name in reversed(entries):
            offsets[name] = end = end - entries[name].nbytes
        return cls(path, stamp, metadata, entries, offsets)

    def read(self, name: str, indices: Sequence[int] | None = None) -> Tensor:
        """The tensor, or just `tensor[indices]`.

        The library's own `pread` reads a whole tensor to give a slice of it, and holds the GIL meanwhile, which would
        stop an engine that loads a module while it serves others.
        """
        meta = self.entries[name].meta(name, indices)
        indices = (0,) if indices is None else indices
        pieces = np.empty((len(indices), meta.nbytes // len(indices)), np.uint8)  # NumPy asks for huge pages
        with _reading(self.path), self.path.open("rb") as file:
            count = 0
            for index, piece in zip(indices, pieces, strict=True):
                file.seek(self.offsets[name] + index * len(piece))
                count += file.readinto(piece.data)
            if count != meta.nbytes or Stamp.of(self.path) != self.stamp:
                raise SetupError(f"{self.path} changed while it was being loaded; try again once it is complete")
        return torch.from_numpy(pieces).view(meta.dtype).view(meta.shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror or error}") from None


def _diagnose(start: bytes, error: SafetensorError) -> str:
    """Why the library refused a file that begins with these bytes. A header is a length of 8 bytes, then JSON."""
    for magic, what in OTHER_FILES.items():
        if start.startswith(magic):
            return what
    if start[8:9] not in (b"{", b""):
        return "is not a safetensors file"
    return f"is cut short or damaged ({str(error).partition(': ')[2][:200]}); copy or download it again"
