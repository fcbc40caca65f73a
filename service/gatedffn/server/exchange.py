"""One request, from its headers to the last byte of its response: what it holds, and what it waits for."""

import asyncio
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from starlette.types import Message, Receive, Scope, Send

from gatedffn import metrics
from gatedffn.codecs import SHORT_BYTES, Array, Buffer, text, to_bytes
from gatedffn.errors import APIError, DeadlineError, HungUpError, error_for
from gatedffn.jobs import Cancel, RowsJob, TensorsJob
from gatedffn.server.link import EngineLink
from gatedffn.server.worker import Worker

T = TypeVar("T")
Headers = list[tuple[bytes, bytes]]

JSON_HEADER = (b"content-type", text.MEDIA_TYPE.encode())

OVERHEAD_BYTES = 16 << 10  # the connection, the task and their objects
PROGRESS_BYTES = 64 << 10  # a body that brings less than this in --stall-seconds has stalled
SEND_BYTES = 256 << 10
LONG_WORK_BYTES = 4 << 20  # of JSON, or as much other work: enough to hold up the event loop


RawResponse = tuple[int, Headers, Sequence[Buffer]]  # the status, the headers, and the body in pieces


class Exchange:
    """Most requests change few of these attributes, so their first values are the class's."""

    status = 0  # of the response, once that has begun
    request_id = b""
    held = 0
    converted_bytes = 0  # of the body's tensors that were copied to another dtype, and still take memory
    deadline = math.inf
    stalls_at = math.inf  # finite while it waits for the body
    queue_seconds = compute_seconds = 0.0
    abandoned: APIError | None = None
    _owed = 0  # bytes of the body that must arrive by `stalls_at`
    _is_computing = False
    _timer: asyncio.TimerHandle | None = None
    _watcher: asyncio.Task[None] | None = None
    _unfinished: asyncio.Future[Any] | None = None  # a job or a thread that was left, but still uses the memory

    def __init__(self, worker: Worker, scope: Scope, receive: Receive, send: Send) -> None:
        self.worker = worker
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.began = monotonic()
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self._receive = receive
        self._send = send
        self._blocks: list[tuple[int, int]] = []

    # Memory

    def hold(self, nbytes: int) -> None:
        """Makes `nbytes` this request's charge against the server's memory budget."""
        charge = nbytes and nbytes + OVERHEAD_BYTES
        self.worker.budget.change(self.held, charge)
        self.held = charge

    def allocate(self, nbytes: int) -> int:
        """An offset in shared memory, which is this request's until it ends. It must have been charged."""
        self._blocks.append(block := self.worker.arena.allocate(nbytes))
        return block[0]

    def share(self, array: Array) -> int:
        """The array's offset in shared memory, to which it is copied unless it came there as the body."""
        arena, nbytes = self.worker.arena, array.nbytes
        if nbytes < SHORT_BYTES or (offset := arena.find(array)) is None:
            offset = self.allocate(nbytes)
            arena.memory[offset : offset + nbytes] = to_bytes(array)
        return offset

    def release(self, _: object = None) -> None:
        """Gives everything back, as soon as nothing can touch it any more."""
        if self._timer:
            self._timer.cancel()
        if self._unfinished and not self._unfinished.done():
            self._unfinished.add_done_callback(self.release)
            return
        worker = self.worker
        worker.budget.give_back(self.held)
        worker.arena.free(self._blocks)

    # Waiting

    async def receive(self, pace: int = 0) -> tuple[bytes, bool]:
        """More of the body, and whether yet more follows. It must bring `pace` bytes in each --stall-seconds."""
        if self._owed <= 0:
            self._owed = max(pace, PROGRESS_BYTES)
            self.stalls_at = monotonic() + self.worker.settings.stall_seconds
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise HungUpError("the client hung up")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        self._owed -= len(chunk)
        if self._owed <= 0 or not more:
            self.stalls_at = math.inf
        return chunk, more

    async def compute(self, link: EngineLink, job: RowsJob | TensorsJob, rows: int = 0) -> None:
        """Returns once the engine has written the job's outputs."""
        row, submitted = self.worker.row, monotonic()
        row[metrics.PENDING_ROWS] += rows
        self._is_computing = True
        try:
            result = await link.submit(job, rows)
        except asyncio.CancelledError:
            if job.id in link.waiting:
                self._unfinished = link.submit(Cancel(job.id))
            raise
        finally:
            row[metrics.PENDING_ROWS] -= rows
            self._is_computing = False
            if self._watcher:
                self._watcher.cancel()
        if result.status != 200:
            raise RuntimeError(result.detail) if result.status == 500 else error_for(result.status)(result.detail)
        self.compute_seconds = result.compute_seconds
        self.queue_seconds = max(0.0, result.ended - submitted - result.compute_seconds)
        metrics.QUEUE_SECONDS.observe(row, self.queue_seconds)

    async def run(self, work_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Long work goes to a thread. The codecs hold the GIL, but a thread lets others in between their steps."""
        return await self.in_thread(function, *arguments) if work_bytes > LONG_WORK_BYTES else function(*arguments)

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """A thread cannot be stopped. If the request is abandoned it gets its error, but its memory stays held."""
        self._owed, self.stalls_at = 0, math.inf
        work = self.worker.threads.submit(function, *arguments)
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            self._unfinished = asyncio.gather(asyncio.wrap_future(work), return_exceptions=True)
            raise

    # Giving up

    def set_deadline(self, milliseconds: float) -> None:
        """Counted from the request's headers. Of two deadlines, the earlier holds."""
        if (deadline := self.began + milliseconds / 1e3) < self.deadline:
            late = DeadlineError(f"the deadline of {milliseconds:g} ms passed before the response was ready")
            if deadline <= monotonic():
                raise late
            self.drop_deadline()
            self.deadline = deadline
            self._timer = asyncio.get_running_loop().call_later(deadline - monotonic(), self.abandon, late)

    def drop_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()

    def abandon(self, reason: APIError) -> None:
        """Interrupts whatever the request is waiting for, unless its response has begun."""
        if not (self.abandoned or self.status):
            self.abandoned = reason
            self.task.cancel()

    def watch_for_hang_up(self) -> None:
        async def watch() -> None:
            await self._receive()  # once the body is read, the only message left is the disconnection
            self.abandon(HungUpError("the client hung up"))

        if self._is_computing and not self._watcher:
            self._watcher = asyncio.create_task(watch())

    # Responding

    async def send(self, message: Message) -> None:
        """ASGI's `send`, for the routes that FastAPI handles."""
        if message["type"] == "http.response.start":
            message = self._start(message["status"], list(message.get("headers", ())))
        await self._send(message)

    async def respond(self, status: int, headers: Headers, pieces: Sequence[Buffer]) -> None:
        """The pieces are copied as they go: a socket may keep what it is given for longer than the request lasts."""
        send, length = self._send, sum(map(len, pieces))
        headers.append((b"content-length", b"%d" % length))
        await send(self._start(status, headers))
        if length <= SEND_BYTES:
            await send({"type": "http.response.body", "body": b"".join(pieces)})
            return
        for piece in pieces:
            for start in range(0, len(piece), SEND_BYTES):
                chunk = bytes(piece[start : start + SEND_BYTES])
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    def _start(self, status: int, headers: Headers) -> Message:
        self.status = status
        timing = b"queue;dur=%.3f, compute;dur=%.3f" % (1e3 * self.queue_seconds, 1e3 * self.compute_seconds)
        headers += (b"x-request-id", self.request_id), (b"server-timing", timing)
        return {"type": "http.response.start", "status": status, "headers": headers}
