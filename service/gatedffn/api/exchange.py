"""One request with a body, from its headers to the last byte of its answer."""

import asyncio
import math
import zlib
from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import NamedTuple

from pydantic import ByteSize
from starlette.types import Receive, Scope, Send

from gatedffn.batcher import Job, Outputs
from gatedffn.codecs import Buffer
from gatedffn.errors import APIError, DeadlineError, OverloadedError, TooLargeError, UndecodableError, quote
from gatedffn.service import Service

OVERHEAD_BYTES = 16 << 10  # the connection, the task and their objects
PROGRESS_BYTES = 64 << 10  # a body that brings less than this in --stall-seconds has stalled
SEND_BYTES = 1 << 20
INFLATE_BYTES = 16 << 20


class HungUpError(APIError):
    """Nobody is left to read this; it is for the metrics and the log."""

    status, code = 499, "hung_up"


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    pieces: Sequence[Buffer]


class Exchange:
    __slots__ = (
        "_receive",
        "_send",
        "abandoned",
        "began",
        "compute_seconds",
        "computing",
        "deadlines",
        "headers",
        "held",
        "queue_seconds",
        "scope",
        "service",
        "stalls_at",
        "task",
        "watcher",
    )

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self._send = send
        self.task = asyncio.current_task()
        self.began = perf_counter()
        self.queue_seconds = self.compute_seconds = 0.0
        self.held = 0
        self.stalls_at = math.inf  # finite while it waits on the client
        self.computing = False
        self.watcher: asyncio.Task[None] | None = None
        self.deadlines: tuple[asyncio.TimerHandle, ...] = ()
        self.abandoned: APIError | None = None

    def hold(self, nbytes: int) -> None:
        """Make `nbytes` this request's charge against the server's memory budget."""
        service, nbytes = self.service, nbytes + OVERHEAD_BYTES
        budget, total = service.settings.max_memory, service.held_bytes - self.held + nbytes
        if total > budget:
            if nbytes > budget:
                raise TooLargeError(
                    f"this request needs {_size(nbytes)} of memory, but --max-memory is {_size(budget)}; split it"
                )
            raise OverloadedError(f"open requests hold the server's {_size(budget)} of memory; try again shortly")
        service.held_bytes, self.held = total, nbytes

    def release(self) -> None:
        self.service.held_bytes -= self.held
        self.held = 0

    async def read(self, limit: int, flag: str, growth: int) -> bytes | bytearray:
        """The whole body. `growth` times its size is charged before it is buffered, to leave room for what follows."""
        self.hold(growth * self._declared_length(limit, flag))
        body: bytes | bytearray
        body, more = await self._next_chunk()
        if more or len(body) > limit:
            body = bytearray(body)
            while True:
                _check_length(len(body), limit, flag)
                if growth * len(body) > self.held:
                    self.hold(growth * len(body))
                if not more:
                    break
                chunk, more = await self._next_chunk()
                body += chunk
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        return body if encoding == b"identity" else await self._inflate(body, encoding, limit, flag)

    async def stream(self, limit: int, flag: str) -> AsyncIterator[bytes]:
        self._declared_length(limit, flag)
        length, more = 0, True
        while more:
            chunk, more = await self._next_chunk()
            length += len(chunk)
            _check_length(length, limit, flag)
            yield chunk

    async def compute(self, job: Job) -> Outputs:
        self.computing = True
        try:
            return await self.service.batcher.compute(job)
        finally:
            self.computing = False
            self.queue_seconds, self.compute_seconds = job.queue_seconds, job.compute_seconds
            if self.watcher:
                self.watcher.cancel()

    async def send(self, answer: Answer) -> None:
        """uvicorn drains its buffer before each message, so a large answer stays charged until it has gone."""
        for deadline in self.deadlines:
            deadline.cancel()
        self.abandoned = None
        send, length = self._send, sum(map(len, answer.pieces))
        answer.headers.append((b"content-length", b"%d" % length))
        self._expect_progress()
        await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
        if length <= PROGRESS_BYTES:
            await send({"type": "http.response.body", "body": b"".join(answer.pieces)})
            return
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
        self.deadlines += (asyncio.get_running_loop().call_later(remaining, self.abandon, late),)

    def abandon(self, reason: APIError) -> None:
        """Interrupt whatever the request is waiting for."""
        if self.abandoned is None and self.task:
            self.abandoned = reason
            self.task.cancel()

    async def watch_for_hang_up(self) -> None:
        await self._receive()  # once the body is read, the only message left is the disconnection
        self.abandon(HungUpError("the client hung up"))

    def _declared_length(self, limit: int, flag: str) -> int:
        length = int(self.headers.get(b"content-length", 0))
        _check_length(length, limit, flag)
        return length

    def _expect_progress(self) -> None:
        self.stalls_at = perf_counter() + self.service.settings.stall_seconds

    async def _next_chunk(self) -> tuple[bytes, bool]:
        """At least PROGRESS_BYTES of the body, or the rest of it; and whether more follows."""
        self._expect_progress()
        chunk, more = b"", True
        while more and len(chunk) < PROGRESS_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise HungUpError("the client hung up")
            chunk, more = chunk + message["body"], message["more_body"]
        self.stalls_at = math.inf
        return chunk, more

    async def _inflate(self, packed: bytes | bytearray, encoding: bytes, limit: int, flag: str) -> bytearray:
        if encoding not in (b"gzip", b"deflate"):
            raise UndecodableError(
                f"Content-Encoding is {quote(encoding.decode('latin-1'))}, but must be gzip or deflate"
            )
        inflater, body, rest = zlib.decompressobj(32 + zlib.MAX_WBITS), bytearray(), packed  # 32: either header
        try:
            while not inflater.eof:
                self.hold(3 * len(packed) + len(body) + min(INFLATE_BYTES, limit))
                chunk = await asyncio.to_thread(inflater.decompress, rest, min(INFLATE_BYTES, limit) + 1)
                if inflater.unused_data or not (chunk or inflater.eof):
                    raise zlib.error("it is cut, or has bytes left over")
                body += chunk
                rest = inflater.unconsumed_tail
                _check_length(len(body), limit, flag)
        except zlib.error as error:
            raise UndecodableError(f"the body is not {encoding.decode()}: {error}") from None
        return body


def _check_length(length: int, limit: int, flag: str) -> None:
    if length > limit:
        raise TooLargeError(f"the body has at least {length} bytes, but {flag} is {limit} ({_size(limit)})")


def _size(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable()
