"""Slots of pinned memory, each with a stream of its own.

A batch holds one slot from the moment its rows are written until its outputs have been read. Its copy in, its kernels
and its copy out are in order on that slot's stream, so they need no events, and they overlap those of the other slots.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import torch

SLOT_BYTES = 64 << 20  # for a batch's inputs and outputs together
ALIGNMENT = 256


class Slot:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._default_stream = torch.cuda.default_stream(device)
        with torch.cuda.device(device):
            self._memory = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy().data

    def buffers(self, rows: int, row_bytes: Sequence[int]) -> list[memoryview]:
        """One for each tensor. The same arguments give the same addresses, which graphs rely on."""
        buffers, offset = [], 0
        for size in row_bytes:
            buffers.append(self._memory[offset : offset + rows * size])
            offset += rows * size + -rows * size % ALIGNMENT
        return buffers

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
        self._slot_bytes = slot_bytes
        self._turnstile = threading.Lock()  # keeps busy engine threads from overtaking `take_all` for ever
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for slot in self.slots:
            self._free.put(slot)

    def most_rows(self, row_bytes: Sequence[int]) -> int:
        return (self._slot_bytes - len(row_bytes) * ALIGNMENT) // sum(row_bytes)

    def wait_for_weights(self) -> None:
        """They are packed on the loading thread's stream, which the slots' streams do not wait for."""
        torch.cuda.current_stream(self.device).synchronize()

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
