"""A worker's line to one engine."""

import asyncio
import itertools
import os
from collections.abc import Sequence

from gatedffn import jobs
from gatedffn.errors import UnavailableError
from gatedffn.ipc import AsyncSocket
from gatedffn.jobs import Cancel, Result, RowsJob, TensorsJob

URGENT_ROWS = 32  # enough for the engine to start on while the worker decodes the next request


class EngineLink:
    """The small jobs of one turn of the event loop go in one message."""

    def __init__(self, descriptor: int, arena_descriptor: int) -> None:
        self.ids = itertools.count()
        self.waiting: dict[int, asyncio.Future[Result]] = {}
        self._loop = asyncio.get_running_loop()
        self._unsent: list[RowsJob | TensorsJob | Cancel] = []
        self._socket = AsyncSocket(descriptor, self._received)
        self._socket.closed.add_done_callback(self._fail_waiting)
        self._socket.send(jobs.encode([]), [os.dup(arena_descriptor)])

    def submit(self, job: RowsJob | TensorsJob | Cancel, rows: int = 0) -> asyncio.Future[Result]:
        self.waiting[job.id] = result = self._loop.create_future()
        self._unsent.append(job)
        if rows >= URGENT_ROWS:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)
        return result

    def barrier(self) -> asyncio.Future[Result]:
        """Done once the engine has read every job that was submitted before."""
        return self.submit(Cancel(next(self.ids)))

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        if self._unsent:
            self._socket.send(jobs.encode(self._unsent))
            self._unsent.clear()
        if self._socket.closed.done():
            self._fail_waiting()

    def _received(self, payload: bytearray, _: Sequence[int]) -> None:
        self._finish(jobs.decode_result(payload))

    def _fail_waiting(self, _: object = None) -> None:
        self._finish(Result(list(self.waiting), status=UnavailableError.status, detail="the engine has ended"))

    def _finish(self, result: Result) -> None:
        for number in result.ids:
            future = self.waiting.pop(number, None)  # a job that ends as it is cancelled has two results
            if future and not future.done():
                future.set_result(result)
