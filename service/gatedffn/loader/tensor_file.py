"""Reading chosen tensors of a safetensors file into ordinary memory.

Nothing is mapped: mapped pages count as resident, and touching one after the file was cut kills the process.
"""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from gatedffn.codecs.binary import Entry, parse_entries
from gatedffn.errors import SetupError, UndecodableError, quote

FORMAT_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CONVERT = (
    "load it with transformers and call save_pretrained(folder), or write a state_dict with safetensors.torch.save_file"
)
IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull` in its repository",
    b"PK\x03\x04": f"is a zip archive, as torch.save writes, and pickles are never loaded; {CONVERT}",
    b"\x80\x02\x8a\x0a": f"is a pickle, and pickles are never loaded; {CONVERT}",
    b"GGUF": "is a GGUF file; give the safetensors checkpoint that it was made from",
}


def meta_tensor(name: str, entry: Entry) -> Tensor:
    """A tensor of the entry's shape and dtype on torch's meta device."""
    if entry.dtype not in DTYPES:
        raise SetupError(
            f"{quote(name)} is {quote(entry.dtype)}, but weights must be {', '.join(DTYPES)}; if they are "
            "quantised, give the original weights, and add --quantize int8 to halve their memory"
        )
    dtype, (begin, end) = DTYPES[entry.dtype], entry.data_offsets
    if len(entry.shape) > 3 or 0 in entry.shape or math.prod(entry.shape) * dtype.itemsize != end - begin:
        raise SetupError(
            f"{quote(name)} cannot be a weight: it has shape {list(entry.shape[:8])} in {end - begin} bytes"
        )
    return torch.empty(entry.shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class TensorFile:
    """One version of a file. Once it has been replaced or written to, `read` raises."""

    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    header: bytes
    stamp: tuple[int, ...]

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        with _reading(path) as file:
            status = os.fstat(file.fileno())
            stamp, size = file_version(status), status.st_size
            header = _read_header(file, path, size)
        try:
            entries, metadata = parse_entries(header[8:])
        except UndecodableError as error:
            raise SetupError(f"{path} is damaged: {error}; save or download it again") from None
        _check_extent(path, entries, len(header), size)
        return cls(path, entries, metadata, header, stamp)

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The tensor, or just `tensor[index]`."""
        entry = self.entries[name]
        whole = meta_tensor(name, entry)
        tensor = torch.empty_like(whole if index is None else whole[index], device="cpu")
        with _reading(self.path) as file:
            # Timestamps are coarse and inodes get reused, so the header is compared too.
            same = file.read(len(self.header)) == self.header
            file.seek(len(self.header) + entry.data_offsets[0] + (index or 0) * tensor.nbytes)
            count = file.readinto(tensor.view(-1).view(torch.uint8).numpy())  # type: ignore[attr-defined]
            if not same or count != tensor.nbytes or file_version(os.fstat(file.fileno())) != self.stamp:
                raise SetupError(f"{self.path} changed while it was being loaded; try again once it is complete")
        return tensor


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            raise SetupError(f"{path} is not a regular file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """Changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_header(file: BinaryIO, path: Path, size: int) -> bytes:
    """Eight bytes that give a length, then that many of JSON."""
    start = file.read(32)
    length = int.from_bytes(start[:8], "little")
    if len(start) > 8 and (length > FORMAT_HEADER_BYTES or start[8:9] != b"{"):
        known = (why for magic, why in IMPOSTORS.items() if start.startswith(magic))
        raise SetupError(f"{path} {next(known, 'is not a safetensors file')}")
    if len(start) <= 8 or size < 8 + length:
        raise SetupError(f"{path} is cut short: its {size} bytes end inside the header; copy or download it again")
    file.seek(0)
    return file.read(8 + length)


def _check_extent(path: Path, entries: dict[str, Entry], data_start: int, size: int) -> None:
    """The format has the tensors fill the rest of the file, with no gap or overlap."""
    filled = 0
    for begin, end in sorted(entry.data_offsets for entry in entries.values()):
        if begin != filled or end < begin:
            raise SetupError(f"{path} is damaged: its tensors overlap or leave gaps; save or download it again")
        filled = end
    if size != data_start + filled:
        state = "cut short" if size < data_start + filled else "damaged"
        raise SetupError(
            f"{path} is {state}: it has {size} bytes, but its header says {data_start + filled}; "
            "copy or download it again"
        )
