"""Batching with no timer: whenever the device is free, it takes what waits.

Work with one key waits in one queue and shares batches. The queues take turns, a batch each. Work that is larger than a
batch goes a slice at a time, and to the back of its queue after each slice, so it starves nobody.
"""

from collections import deque
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class Sliceable(Protocol):
    rows: int  # lowering it to `taken` drops the rows that still wait
    taken: int


W = TypeVar("W", bound=Sliceable)
Batch = list[tuple[W, int, int]]  # each piece of work, with its first row and the row after its last


class Batcher(Generic[W]):
    def __init__(self) -> None:
        self._queues: dict[Hashable, tuple[int, deque[W]]] = {}  # in the order of their turns

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, key: Hashable, max_rows: int, work: W) -> None:
        """`max_rows` bounds a batch, and is the same for all work with this key."""
        if key not in self._queues:
            self._queues[key] = max_rows, deque()
        self._queues[key][1].append(work)

    def take(self) -> Batch[W]:
        """The next batch, which is empty only if nothing waits."""
        batch: Batch[W] = []
        while self._queues and not batch:
            key = next(iter(self._queues))
            room, queue = entry = self._queues.pop(key)
            while queue and (not batch or queue[0].rows - queue[0].taken <= room):
                work = queue.popleft()
                start = work.taken
                work.taken = stop = min(work.rows, start + room)
                if stop > start:
                    batch.append((work, start, stop))
                    room -= stop - start
                if stop < work.rows:
                    queue.append(work)
            if queue:
                self._queues[key] = entry
        return batch
