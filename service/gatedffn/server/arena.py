"""A worker's shared memory, in which its jobs' tensors lie. Every engine maps it."""

import mmap
import os

import numpy as np

from gatedffn.codecs import Array
from gatedffn.errors import OverloadedError
from gatedffn.ipc import shared_memory

SMALLEST_ORDER = mmap.PAGESIZE.bit_length() - 1
SLACK = 4  # address space for each byte of the budget, as sizes are rounded up and free blocks lie apart
LEAST_IDLE_BYTES = 32 << 20

Block = tuple[int, int]  # its offset and its order


class Arena:
    """A buddy allocator: a block of order n has 2ⁿ bytes. Only pages that have been written take memory.

    A freed block keeps its pages, as fresh ones cost more than the copy into them, until `trim` gives them back.
    """

    def __init__(self, budget: int) -> None:
        self._top = max(SLACK * budget - 1, mmap.PAGESIZE).bit_length()
        self.descriptor = shared_memory("tensors", 1 << self._top)
        self._map = mmap.mmap(self.descriptor, 0)
        self.memory = memoryview(self._map)
        self.idle_bytes = 0  # in freed blocks that still have their pages
        self.most_idle_bytes = LEAST_IDLE_BYTES
        self._address = np.frombuffer(self._map, np.uint8).ctypes.data
        self._free: list[list[int]] = [*([] for _ in range(self._top)), [0]]  # offsets, by order

    def allocate(self, nbytes: int) -> Block:
        order = (nbytes - 1 | mmap.PAGESIZE - 1).bit_length() if nbytes else SMALLEST_ORDER
        if order > self._top or not self._free[order]:
            self._split(order)
        self.idle_bytes = self.idle_bytes - (1 << order) if self.idle_bytes >> order else 0
        return self._free[order].pop(), order

    def free(self, blocks: list[Block]) -> None:
        for offset, order in blocks:
            self._free[order].append(offset)
            self.idle_bytes += 1 << order
        if self.idle_bytes > self.most_idle_bytes:
            self.trim()

    def find(self, array: Array) -> int | None:
        """The array's offset, if it lies here already."""
        offset: int = array.ctypes.data - self._address
        return offset if array.flags.c_contiguous and 0 <= offset < len(self.memory) else None

    def trim(self) -> None:
        """Joins free blocks with their free buddies, and gives their pages back."""
        for order, offsets in enumerate(self._free):
            size, free = 1 << order, set(offsets)
            offsets[:] = sorted((each for each in free if each ^ size not in free), reverse=True)
            for offset in free.difference(offsets):
                if not offset & size:
                    self._free[order + 1].append(offset)
            for offset in offsets:
                self._map.madvise(mmap.MADV_REMOVE, offset, size)
        self.idle_bytes = 0

    def close(self) -> None:
        os.close(self.descriptor)

    def _split(self, order: int) -> None:
        """Makes a free block of this order out of a larger one."""
        if not any(self._free[order:]):
            self.trim()
        larger = next((each for each in range(order, self._top + 1) if self._free[each]), None)
        if larger is None:
            raise OverloadedError("open requests hold the server's shared memory; try again shortly")
        for each in range(larger, order, -1):
            offset = self._free[each].pop()
            self._free[each - 1] += offset + (1 << each - 1), offset
