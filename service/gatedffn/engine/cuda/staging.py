"""Slots of pinned memory, each with a stream of its own.

A batch holds one slot from the moment its rows are written until its answer has been read. Its copy in, its kernels and
its copy out are in order on that slot's stream, so they need no events, and they overlap those of the other slots.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import torch

from gatedffn.codecs import FLOAT32, Array, DType
from gatedffn_kernels.arrays import to_tensor
from gatedffn_kernels.backends import Kernel
from gatedffn_kernels.spec import Spec

SLOT_BYTES = 64 << 20  # for a batch's rows and its answer together
ALIGNMENT = 256
MOST_ARRAYS = 3  # x, y and hidden


class Slot:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._default_stream = torch.cuda.default_stream(device)
        with torch.cuda.device(device):
            self._memory = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()

    def arrays(self, dtype: DType, rows: int, widths: Sequence[int]) -> list[Array]:
        """An array [rows, width] for each width. The same arguments give the same addresses, which graphs rely on."""
        arrays, offset = [], 0
        for width in widths:
            arrays.append(np.ndarray((rows, width), dtype, self._memory, offset))
            offset += arrays[-1].nbytes + -arrays[-1].nbytes % ALIGNMENT
        return arrays

    def enqueue(self, kernel: Kernel, x: Array, *outputs: Array) -> None:
        """Copy in, compute and copy out, on the current stream and without waiting. All are from `arrays`."""
        pinned = to_tensor(x)
        on_device = torch.empty(pinned.shape, dtype=pinned.dtype, device=self.device).copy_(pinned, non_blocking=True)
        for output, result in zip(outputs, kernel(on_device, len(outputs) > 1), strict=True):
            to_tensor(output).copy_(result, non_blocking=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What the block enqueues is done when it ends, even by an error, so the memory is never reused too early.

        It leaves the thread on this device's default stream. torch's own contexts would take as long as a small batch.
        """
        torch.cuda.set_stream(self.stream)  # which selects the device too
        try:
            yield
        finally:
            torch.cuda.set_stream(self._default_stream)
            self.stream.synchronize()


class Ring:
    def __init__(self, device: torch.device, slots: int, slot_bytes: int = SLOT_BYTES) -> None:
        self.device = device
        self.slots = [Slot(device, slot_bytes) for _ in range(slots)]
        self._room = slot_bytes - MOST_ARRAYS * ALIGNMENT
        self._turnstile = threading.Lock()  # keeps busy lanes from overtaking `take_all` for ever
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for slot in self.slots:
            self._free.put(slot)

    def most_rows(self, dtype: DType, widths: Sequence[int]) -> int:
        return self._room // (sum(widths) * dtype.itemsize)

    def holds_a_row(self, spec: Spec) -> bool:
        return self.most_rows(FLOAT32, (spec.d_model, spec.d_out, spec.d_ff)) > 0

    @contextmanager
    def take(self) -> Iterator[Slot]:
        with self._turnstile:
            slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)

    @contextmanager
    def take_all(self) -> Iterator[None]:
        with self._turnstile:
            taken = [self._free.get() for _ in self.slots]
        try:
            yield
        finally:
            for slot in taken:
                self._free.put(slot)
