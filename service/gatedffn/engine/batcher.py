"""Batching with no timer: whenever the device is free, it takes what waits.

Jobs with one key wait in one queue and share batches. The queues take turns, a batch each. A job larger than a batch
goes a slice at a time, and to the back of its queue after each slice, so it starves nobody.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatedffn.engine.cores import Cores
from gatedffn.metrics import Metrics

REST_SECONDS = 0.1
TURN_SECONDS = 0.005  # after this long at batches, the event loop leaves the rest to a lane

Outputs = tuple[Any, ...]
Run = Callable[[list[NDArray[Any]]], Outputs]


@dataclass(slots=True, eq=False)
class Job:
    """`run` takes blocks of rows and gives outputs that have a row for each row of them all, in order."""

    run: Run
    x: NDArray[Any]  # [rows ≥ 1, …]
    key: Hashable = None  # None: shares its batches with nobody
    inline_rows: int = 0  # a batch this small is quicker to run on the event loop than to hand to a thread
    turn_rows: int = 0  # and one this small runs there while the loop and the kernel take turns: see `Cores`

    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    future: asyncio.Future[Outputs] = field(init=False)
    submitted: float = field(init=False)
    rows_taken: int = 0
    rows_done: int = 0
    gathered: Outputs = ()  # the outputs of a job that goes in slices

    @classmethod
    def whole(cls, function: Callable[[], object], is_quick: bool) -> "Job":
        """Work that is not cut by rows. It counts as one, and its one output is what `function` returns."""
        return cls(lambda _: (function(),), np.empty((1, 0)), inline_rows=int(is_quick))


Batch = list[tuple[Job, int, int]]  # each job, with its first row and the row after its last


class Batcher:
    """`lanes` threads run the batches, and call `rest` when work stops. Everything else happens on the event loop."""

    def __init__(
        self,
        lanes: int,
        max_rows: int,
        metrics: Metrics,
        rest: Callable[[], None] = lambda: None,
        cores: Cores | None = None,  # if the device takes the event loop's core too
    ) -> None:
        self.max_rows = max_rows
        self.rows = 0  # waiting
        self._lanes = lanes
        self._metrics = metrics
        self._rest = rest
        self._cores = cores
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # over the queues, `rows` and `_awake`
        self._queues: dict[Hashable, deque[Job]] = {}  # in the order of their turns
        self._awake = 0
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._dispatch_due = False
        self._busy_until = 0.0
        for number in range(lanes):
            threading.Thread(target=self._lane, name=f"lane-{number}", daemon=True).start()

    async def compute(self, job: Job) -> Outputs:
        """The job's outputs. If the caller is cancelled, rows that still wait are dropped."""
        job.future = self._loop.create_future()
        job.submitted = perf_counter()
        with self._lock:
            self._queues.setdefault(job.key, deque()).append(job)
            self.rows += len(job.x)
            is_quick = self.rows <= job.inline_rows
            takes_turn = self.rows <= job.turn_rows and self._cores and not self._cores.overlap
            if not (is_quick or takes_turn) or self.rows > self.max_rows or self._awake:
                self._wake_a_lane()
            elif not self._dispatch_due:
                self._dispatch_due = True
                self._loop.call_soon(self._dispatch)  # by then, every request that arrived with this one has joined it
        try:
            return await job.future
        finally:
            if job.rows_taken < len(job.x):
                self._drop(job)

    def _wake_a_lane(self) -> None:
        if self._awake < self._lanes:
            self._awake += 1
            self._alarm.put(None)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        ends = perf_counter() + TURN_SECONDS
        while True:
            with self._lock:
                if self._queues and perf_counter() > ends:
                    self._wake_a_lane()
                batch = [] if self._awake else self._take()
            if not batch:
                return
            self._deliver(batch, *self._run(batch), inline=True)

    def _lane(self) -> None:
        with suppress(RuntimeError):  # from an event loop that has closed
            while True:
                try:
                    self._alarm.get(timeout=REST_SECONDS)
                except Empty:
                    self._rest()
                    self._alarm.get()
                while self._run_next():
                    pass

    def _run_next(self) -> bool:
        with self._lock:
            batch = self._take()
            if not batch:
                self._awake -= 1
                return False
        if self._cores:
            self._cores.claim(is_short=sum([stop - start for _, start, stop in batch]) <= batch[0][0].turn_rows)
        self._loop.call_soon_threadsafe(self._deliver, batch, *self._run(batch))
        return True

    def _take(self) -> Batch:
        if not self._queues:
            return []
        key = next(iter(self._queues))
        queue = self._queues.pop(key)
        batch: Batch = []
        room = self.max_rows
        while queue and (not batch or (key is not None and len(queue[0].x) - queue[0].rows_taken <= room)):
            job = queue.popleft()
            start = job.rows_taken
            job.rows_taken = stop = min(len(job.x), start + room)
            batch.append((job, start, stop))
            room -= stop - start
            if stop < len(job.x):
                queue.append(job)
        if queue:
            self._queues[key] = queue
        self.rows -= self.max_rows - room
        return batch

    def _drop(self, job: Job) -> None:
        with self._lock:
            if waiting := len(job.x) - job.rows_taken:
                self.rows -= waiting
                self._queues[job.key].remove(job)
                if not self._queues[job.key]:
                    del self._queues[job.key]

    def _run(self, batch: Batch) -> tuple[list[Outputs] | Exception, float, float]:
        """Each job's outputs or the batch's failure, and the times at which it began and ended."""
        began = perf_counter()
        try:
            outputs = batch[0][0].run([job.x[start:stop] for job, start, stop in batch])
            return self._split(batch, outputs), began, perf_counter()
        except Exception as error:
            return error, began, perf_counter()

    def _split(self, batch: Batch, outputs: Outputs) -> list[Outputs]:
        shares, offset = [], 0
        for job, start, stop in batch:
            rows = stop - start
            share = outputs if len(batch) == 1 else tuple([each[offset : offset + rows] for each in outputs])
            offset += rows
            shares.append(share if rows == len(job.x) else self._gather(job, start, share))
        return shares

    def _gather(self, job: Job, start: int, share: Outputs) -> Outputs:
        with self._lock:
            job.gathered = job.gathered or tuple(np.empty((len(job.x), *each.shape[1:]), each.dtype) for each in share)
        for whole, part in zip(job.gathered, share, strict=True):
            whole[start : start + len(part)] = part
        return job.gathered

    def _deliver(
        self, batch: Batch, result: list[Outputs] | Exception, began: float, ended: float, inline: bool = False
    ) -> None:
        metrics, rows = self._metrics, 0
        for position, (job, start, stop) in enumerate(batch):
            rows += stop - start
            job.rows_done += stop - start
            job.compute_seconds += ended - began
            if job.future.done():
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            elif job.rows_done == len(job.x):
                job.queue_seconds = max(0.0, ended - job.submitted - job.compute_seconds)
                metrics.queue_seconds.observe(job.queue_seconds)
                job.future.set_result(result[position])
        metrics.compute_seconds.observe(ended - began)
        metrics.busy_seconds += max(0.0, ended - max(began, self._busy_until))  # lanes overlap
        self._busy_until = max(ended, self._busy_until)
        if self._cores:
            self._cores.observe(began, ended, inline, crowded=len(batch) > 1 or self.rows > 0)
        if batch[0][0].key is not None:
            metrics.batch_rows.observe(rows)
            metrics.batch_requests.observe(len(batch))
