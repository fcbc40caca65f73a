"""One request with a body, from its headers to the last byte of its answer: what it holds, and what it waits for."""

import asyncio
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from starlette.types import Receive, Scope, Send

from gatedffn.codecs import Buffer, text
from gatedffn.engine.batcher import Job, Outputs
from gatedffn.errors import APIError, DeadlineError, OverloadedError, TooLargeError
from gatedffn.server.protocol import receive_at_once, send_at_once
from gatedffn.server.service import Service
from gatedffn.settings import format_size

T = TypeVar("T")

JSON_HEADER = (b"content-type", text.MEDIA_TYPE.encode())

OVERHEAD_BYTES = 16 << 10  # the connection, the task and their objects
SMALL_SHARE = 1 / 256  # of the budget: a request up to this may use the reserve, so large ones cannot lock it out
RESERVE_SHARE = 1 / 16
PROGRESS_BYTES = 64 << 10  # a body that brings less than this in --stall-seconds has stalled
SEND_BYTES = 256 << 10
LONG_WORK_BYTES = 4 << 20  # of JSON, or as much other work: enough to hold up the event loop


class HungUpError(APIError):
    """Nobody is left to read this; it is for the metrics and the log."""

    status, code = 499, "hung_up"


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    pieces: Sequence[Buffer]


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.began = perf_counter()
        self.queue_seconds = self.compute_seconds = 0.0
        self.held = 0
        self.stalls_at = math.inf  # finite while it waits on the client
        self.computing = False
        self.watcher: asyncio.Task[None] | None = None
        self.abandoned: APIError | None = None
        self._receive = receive
        self._send = send
        self._task = asyncio.current_task()
        self._deadlines: tuple[asyncio.TimerHandle, ...] = ()
        self._in_thread = False
        self._owed = 0  # bytes of the body that must arrive by `stalls_at`

    def hold(self, nbytes: int) -> None:
        """Make `nbytes` this request's charge against the server's memory budget."""
        service, nbytes = self.service, nbytes + OVERHEAD_BYTES
        budget, total = service.settings.max_memory, service.held_bytes - self.held + nbytes
        ceiling = budget if nbytes <= SMALL_SHARE * budget else int(budget * (1 - RESERVE_SHARE))
        if total > ceiling and nbytes > self.held:
            if nbytes > ceiling:
                raise TooLargeError(
                    f"this request needs {format_size(nbytes)} of memory, but --max-memory is {format_size(budget)}, "
                    f"of which one may take {format_size(ceiling)}; split it"
                )
            raise OverloadedError(f"open requests hold the server's {format_size(budget)} of memory; try again shortly")
        service.held_bytes, self.held = total, nbytes

    def release(self) -> None:
        self.service.held_bytes -= self.held
        self.held = 0

    async def receive(self, pace: int = 0) -> tuple[bytes | bytearray, bool]:
        """More of the body, and whether yet more follows. It must bring `pace` bytes in each --stall-seconds."""
        if (rest := receive_at_once(self._receive)) is not None:
            self.stalls_at = math.inf
            return rest, False
        if self._owed <= 0:
            self._owed = max(pace, PROGRESS_BYTES)
            self._expect_progress()
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise HungUpError("the client hung up")
        chunk, more = message["body"], message["more_body"]
        self._owed -= len(chunk)
        if self._owed <= 0 or not more:
            self.stalls_at = math.inf
        return chunk, more

    async def compute(self, job: Job) -> Outputs:
        self.computing = True
        try:
            return await self.service.batcher.compute(job)
        finally:
            self.computing = False
            self.queue_seconds, self.compute_seconds = job.queue_seconds, job.compute_seconds
            if self.watcher:
                self.watcher.cancel()

    async def run(self, work_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Long work goes to a thread. The codecs hold the GIL, but a thread lets others in between their steps."""
        return await self.in_thread(function, *arguments) if work_bytes > LONG_WORK_BYTES else function(*arguments)

    async def in_thread(self, function: Callable[..., T], *arguments: Any, commits: bool = False) -> T:
        """A thread cannot be stopped, so the request and its charge outlast it even if it is abandoned meanwhile.

        If the function `commits` a change, its outcome then stands.
        """
        self._in_thread, self._owed, self.stalls_at = True, 0, math.inf
        try:
            result = await asyncio.to_thread(function, *arguments)
        finally:
            self._in_thread = False
        if self.abandoned and not commits:
            raise self.abandoned
        return result

    async def send(self, answer: Answer) -> None:
        """uvicorn drains its buffer before each message, so a large answer stays charged until it has gone."""
        for deadline in self._deadlines:
            deadline.cancel()
        self.abandoned = None
        send, length = self._send, sum(map(len, answer.pieces))
        answer.headers.append((b"content-length", b"%d" % length))
        if answer.status == 200 and length <= PROGRESS_BYTES and send_at_once(send, answer.headers, answer.pieces):
            return
        self._expect_progress()
        await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
        for piece in answer.pieces:
            for start in range(0, len(piece), SEND_BYTES):
                chunk = bytes(piece[start : start + SEND_BYTES])  # a view would let a stalled socket hold the whole
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                self._expect_progress()
        await send({"type": "http.response.body", "body": b""})

    def set_deadline(self, milliseconds: float) -> None:
        """Counted from the request's headers."""
        late = DeadlineError(f"the deadline of {milliseconds:g} ms passed before the answer was ready")
        remaining = self.began + milliseconds / 1e3 - perf_counter()
        if remaining <= 0:
            raise late
        self._deadlines += (asyncio.get_running_loop().call_later(remaining, self.abandon, late),)

    def abandon(self, reason: APIError) -> None:
        """Interrupt whatever the request is waiting for."""
        if self.abandoned is None:
            self.abandoned = reason
            if self._task and not self._in_thread:
                self._task.cancel()

    async def watch_for_hang_up(self) -> None:
        await self._receive()  # once the body is read, the only message left is the disconnection
        self.abandon(HungUpError("the client hung up"))

    def _expect_progress(self) -> None:
        self.stalls_at = perf_counter() + self.service.settings.stall_seconds
