"""The engine threads: each reads the workers' jobs, takes a batch, runs it and sends the results.

The thread that runs a batch is the one that read it, so a lone request pays for no hand-off. The jobs that gather in
the sockets meanwhile make the next batch. On a GPU, another thread reads on during a batch of large jobs.
"""

import logging
import mmap
import os
import select
import threading
import traceback
from time import monotonic

from gatedffn import jobs, metrics
from gatedffn.engine import tasks
from gatedffn.engine.batcher import Batch, Batcher
from gatedffn.engine.device import Device
from gatedffn.engine.module import Module
from gatedffn.engine.runner import LONG_COPY_BYTES, Runner
from gatedffn.errors import APIError, InvalidError
from gatedffn.ipc import FramedSocket
from gatedffn.jobs import Cancel, Result, RowsJob, TensorsJob
from gatedffn_kernels import InputError

log = logging.getLogger(__name__)

# A core that has slept is slow to wake, and its caches are cold. So while a lone client's requests follow each other
# this closely, the engine polls for the next.
POLL_SECONDS = 0.001


class WorkerLink:
    """To one worker. Its shared memory stays mapped for as long as a batch refers to it, even if the worker is dead."""

    memory: memoryview

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.socket = descriptor, FramedSocket(descriptor)
        self.open: dict[int, Work] = {}  # by the job's id


class Work:
    """A job in the engine. The rows of a `Task` are its steps."""

    __slots__ = ("done", "failure", "id", "link", "offsets", "rows", "run", "seconds", "taken")

    def __init__(self, link: WorkerLink, number: int, run: Runner | tasks.Task, rows: int, offsets: list[int]) -> None:
        self.link, self.id, self.run, self.rows, self.offsets = link, number, run, rows, offsets
        self.taken = self.done = 0
        self.seconds = 0.0  # of its earlier slices
        self.failure: tuple[int, str] | None = None


class Dispatcher:
    def __init__(self, table: metrics.Table, index: int) -> None:
        self.modules: dict[int, Module] = {}  # by id
        self._row, self._worker_loads = table.engine(index), table.of_workers(metrics.WORKER_LOAD)
        self._links: dict[int, WorkerLink] = {}
        self._batcher: Batcher[Work] = Batcher()
        self._epoll = select.epoll()
        self._reading = threading.Lock()  # held by the one thread that waits for jobs
        self._lock = threading.Lock()  # over the batcher, the links and the metrics
        self._busy_until = self._poll_until = 0.0

    def start(self, device: Device) -> None:
        self._device = device
        for number in range(device.engine_threads):
            threading.Thread(target=self._serve, name=f"engine-{number}", daemon=True).start()

    def connect(self, descriptor: int) -> None:
        with self._lock:
            self._links[descriptor] = WorkerLink(descriptor)
        self._epoll.register(descriptor, select.EPOLLIN)

    def _serve(self) -> None:
        try:
            while True:
                with self._reading:
                    while not _can_overlap(batch := self._next_batch()):
                        self._run(batch)
                        del batch  # or an idle thread would keep its weights and memory
                self._run(batch)
                del batch
        except BaseException:
            log.critical("an engine thread failed", exc_info=True)
            os._exit(1)

    def _next_batch(self) -> Batch[Work]:
        while True:
            timeout = 0 if self._batcher or monotonic() < self._poll_until else -1
            if not (events := self._epoll.poll(timeout, len(self._links) or 1)) and not self._batcher:
                os.sched_yield()
                continue
            with self._lock:
                for descriptor, mask in events:
                    self._attend(self._links[descriptor], mask)
                if batch := self._batcher.take():
                    if isinstance(batch[0][0].run, Runner):
                        self._row[metrics.STARTED_ROWS] += sum([stop - start for _, start, stop in batch])
                    return batch

    def _attend(self, link: WorkerLink, mask: int) -> None:
        if mask & select.EPOLLOUT and link.socket.flush():
            self._epoll.modify(link.descriptor, select.EPOLLIN)
        try:
            frames = link.socket.receive()
        except EOFError:
            self._epoll.unregister(link.descriptor)
            self._links.pop(link.descriptor).socket.close()
            for work in list(link.open.values()):
                self._cancel(link, work.id)
            return
        for payload, descriptors in frames:
            for descriptor in descriptors:
                link.memory = memoryview(mmap.mmap(descriptor, 0))
                os.close(descriptor)
            for job in jobs.decode_jobs(payload):
                try:
                    self._accept(link, job)
                except Exception as error:
                    self._send(link, Result([job.id], 0, 0, *_describe(error)))

    def _accept(self, link: WorkerLink, job: RowsJob | TensorsJob | Cancel) -> None:
        if type(job) is RowsJob:
            runner = self.modules[job.module].runner(job.signature)
            link.open[job.id] = work = Work(link, job.id, runner, job.rows, job.offsets)
            self._batcher.add(runner, runner.max_rows, work)
        elif type(job) is TensorsJob:
            task = tasks.plan(job, link.memory, self._device)
            link.open[job.id] = work = Work(link, job.id, task, len(task.steps), [])
            self._batcher.add(tasks.Task, 1, work)  # they take one turn between them
        else:
            self._cancel(link, job.id)

    def _cancel(self, link: WorkerLink, number: int) -> None:
        """If a slice of the job is running, its result waits for that."""
        if work := link.open.get(number):
            work.rows = work.taken
            if work.done < work.taken:
                return
            self._close(work)
        self._send(link, Result([number]))

    def _run(self, batch: Batch[Work]) -> None:
        run, began, failure = batch[0][0].run, monotonic(), None
        rows = sum([stop - start for _, start, stop in batch])
        try:
            if isinstance(run, Runner):
                parts = [
                    [
                        work.link.memory[(offset := work.offsets[tensor]) + start * size : offset + stop * size]
                        for work, start, stop in batch
                    ]
                    for tensor, size in enumerate(run.row_bytes)
                ]
                # Workers can use their cores during a batch only if other requests are on their way.
                load = sum(self._worker_loads) if len(batch) > 1 or self._batcher else 0
                run(rows, parts, self._device.kernel_threads(rows * run.flops_per_row, load))
            else:
                run.run(run.steps[batch[0][1]])
        except Exception as error:
            failure = _describe(self._device.diagnose(error))
        with self._lock:
            self._finish(batch, rows, began, failure)

    def _finish(self, batch: Batch[Work], rows: int, began: float, failure: tuple[int, str] | None) -> None:
        row, ended = self._row, monotonic()
        seconds = ended - began
        metrics.COMPUTE_SECONDS.observe(row, seconds)
        row[metrics.ENGINE_BUSY_SECONDS] += ended - max(began, self._busy_until)  # threads overlap
        is_lone = len(batch) == 1 and rows == batch[0][0].rows and began - self._busy_until < POLL_SECONDS
        self._busy_until, self._poll_until = ended, ended + is_lone * POLL_SECONDS
        if is_resident := isinstance(batch[0][0].run, Runner):
            metrics.BATCH_ROWS.observe(row, rows)
            metrics.BATCH_REQUESTS.observe(row, len(batch))
        whole: dict[WorkerLink, list[int]] = {}  # the jobs that this batch began and ended, which share a result
        for work, start, stop in batch:
            if is_resident and stop - start == work.rows and not failure:
                whole.setdefault(work.link, []).append(work.id)
                del work.link.open[work.id]
                row[metrics.STARTED_ROWS] -= work.rows
                continue
            work.done += stop - start
            work.seconds += seconds
            if failure:
                work.failure, work.rows = failure, work.taken
            if work.done == work.rows:
                self._close(work)
                self._send(work.link, Result([work.id], work.seconds, ended, *work.failure or ()))
        for link, ids in whole.items():
            self._send(link, Result(ids, seconds, ended))

    def _close(self, work: Work) -> None:
        del work.link.open[work.id]
        if isinstance(work.run, Runner):
            self._row[metrics.STARTED_ROWS] -= work.taken

    def _send(self, link: WorkerLink, result: Result) -> None:
        """Never waits, so a worker that has stopped reading holds up no other."""
        if not link.socket.send(jobs.encode(result)):
            self._epoll.modify(link.descriptor, select.EPOLLIN | select.EPOLLOUT)


def _can_overlap(batch: Batch[Work]) -> bool:
    """Whether its copies run without the GIL. With small jobs, several threads would only take turns at it."""
    work, start, stop = batch[0]
    return not isinstance(work.run, Runner) or (stop - start) * work.run.row_bytes[0] >= LONG_COPY_BYTES


def _describe(error: Exception) -> tuple[int, str]:
    """A status and a detail. The worker logs that of a 500 under the request's id, and does not pass it on."""
    if isinstance(error, InputError):
        return InvalidError.status, str(error)
    if isinstance(error, APIError):
        return error.status, error.detail
    return APIError.status, "the engine failed:\n" + "".join(traceback.format_exception(error))
