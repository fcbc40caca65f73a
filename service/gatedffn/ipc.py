"""Messages between the server's processes, over socket pairs. A closed socket means that the other side has died."""

import asyncio
import inspect
import itertools
import logging
import os
import pickle
import socket
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from gatedffn.errors import APIError, GatedFFNError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

FRAME = struct.Struct("<IB")  # the payload's length, and how many file descriptors go with it
READ_BYTES = 64 << 10
ANCILLARY_BYTES = socket.CMSG_SPACE(64)
READS_PER_TURN = 32  # a read stops at each file descriptor, so a burst of connections needs many


class FramedSocket:
    """Whole payloads over a stream socket, with any file descriptors that go with them. No method blocks."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.socket.set_inheritable(False)
        self._unsent: deque[tuple[bytes | memoryview, Sequence[int]]] = deque()
        self._partial = bytearray()
        self._descriptors = array("i")

    def send(self, payload: bytes, descriptors: Sequence[int] = ()) -> bool:
        """Takes over the descriptors. If it returns False, call `flush` when the socket is writable."""
        self._unsent.append((FRAME.pack(len(payload), len(descriptors)) + payload, descriptors))
        return self.flush()

    def flush(self) -> bool:
        while self._unsent:
            data, descriptors = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
            try:
                sent = self.socket.sendmsg([data], rights)
            except BlockingIOError:
                return False
            except OSError:  # the other side has gone, which `receive` reports
                sent = len(data)
            for descriptor in descriptors:
                os.close(descriptor)
            if sent < len(data):
                self._unsent[0] = memoryview(data)[sent:], ()
            else:
                self._unsent.popleft()
        return True

    def receive(self) -> list[tuple[bytearray, Sequence[int]]]:
        """The payloads that one read completes. Raises EOFError once the other side has gone."""
        try:
            data, ancillary, _, _ = self.socket.recvmsg(READ_BYTES, ANCILLARY_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        for _, _, descriptors in ancillary:
            self._descriptors.frombytes(descriptors)
        partial = self._partial
        frames: list[tuple[bytearray, Sequence[int]]] = []
        partial += data
        while len(partial) >= FRAME.size:
            length, count = FRAME.unpack_from(partial)
            if len(partial) < (end := FRAME.size + length):
                break
            frames.append((partial[FRAME.size : end], self._descriptors[:count]))
            del partial[:end], self._descriptors[:count]
        return frames

    def close(self) -> None:
        self.socket.close()
        self.flush()  # which closes the descriptors that were never sent


class AsyncSocket:
    """A `FramedSocket` on the running event loop. It calls `received(payload, descriptors)` for each frame."""

    def __init__(self, descriptor: int, received: Callable[[bytearray, Sequence[int]], None], reads: int = 1) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed = self._loop.create_future()
        self._descriptor, self._socket = descriptor, FramedSocket(descriptor)
        self._received, self._reads = received, reads
        self._loop.add_reader(descriptor, self._read)

    def send(self, payload: bytes, descriptors: Sequence[int] = ()) -> None:
        if not self._socket.send(payload, descriptors):
            self._loop.add_writer(self._descriptor, self._write)

    def close(self) -> None:
        if not self.closed.done():
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._socket.close()
            self.closed.set_result(None)

    def _write(self) -> None:
        if self._socket.flush():
            self._loop.remove_writer(self._descriptor)

    def _read(self) -> None:
        try:
            for _ in range(self._reads):
                if not (frames := self._socket.receive()):
                    return
                for payload, descriptors in frames:
                    self._received(payload, descriptors)
        except EOFError:
            self.close()


class Rpc(Generic[T]):
    """A message whose reply is a T."""


class GoneError(UnavailableError):
    """The process that was called has ended."""


class Channel:
    """Calls both ways between the supervisor and one of its children, which trust each other as one program.

    `handle(message, *descriptors)` is called in the order of arrival. It returns the reply, or an awaitable of it.
    """

    def __init__(self, descriptor: int, handle: Callable[..., Any]) -> None:
        self._handle = handle
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._replying: set[asyncio.Task[None]] = set()
        self._socket = AsyncSocket(descriptor, self._received, READS_PER_TURN)
        self._socket.closed.add_done_callback(self._fail_waiting)

    @property
    def is_closed(self) -> bool:
        return self._socket.closed.done()

    def notify(self, message: object, *descriptors: int) -> None:
        """Takes over the descriptors, and asks for no reply."""
        self._socket.send(pickle.dumps((0, message)), descriptors)

    def call(self, message: Rpc[T]) -> asyncio.Future[T]:
        """Sends at once. The future gives the reply, or raises what the other side raised."""
        reply: asyncio.Future[T] = asyncio.Future()
        self._waiting[number := next(self._numbers)] = reply
        self._socket.send(pickle.dumps((number, message)))
        if self.is_closed:
            self._fail_waiting(None)
        return reply

    async def wait_closed(self) -> None:
        await asyncio.shield(self._socket.closed)

    def close(self) -> None:
        self._socket.close()

    def _received(self, payload: bytearray, descriptors: Sequence[int]) -> None:
        number, content = pickle.loads(payload)  # a reply has the negative of its call's number
        if number == 0:
            self._handle(content, *descriptors)
        elif number > 0:
            try:
                outcome = self._handle(content)
            except Exception as error:
                outcome = error
            self._replying.add(task := asyncio.create_task(self._reply(number, outcome)))
            task.add_done_callback(self._replying.discard)
        elif not (reply := self._waiting.pop(-number)).cancelled():
            (reply.set_exception if isinstance(content, Exception) else reply.set_result)(content)

    async def _reply(self, number: int, outcome: Any) -> None:
        try:
            outcome = await outcome if inspect.isawaitable(outcome) else outcome
        except Exception as error:
            outcome = error
        if isinstance(outcome, Exception) and not isinstance(outcome, GatedFFNError):
            log.error("%s", outcome, exc_info=outcome)
            outcome = APIError("the server failed; its log has the cause")
        self._socket.send(pickle.dumps((-number, outcome)))

    def _fail_waiting(self, _: object) -> None:
        while self._waiting:
            if not (reply := self._waiting.popitem()[1]).done():
                reply.set_exception(GoneError("the server is stopping"))


def socket_pair() -> tuple[int, int]:
    first, second = socket.socketpair()
    return first.detach(), second.detach()


def shared_memory(name: str, nbytes: int) -> int:
    """A file that takes memory only where it is written, is outside /dev/shm's limit, and goes with its last user."""
    descriptor = os.memfd_create(f"gatedffn-{name}")
    os.ftruncate(descriptor, nbytes)
    return descriptor
