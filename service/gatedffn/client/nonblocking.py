"""Connections on an asyncio event loop, for `AsyncClient` and the load tester."""

import asyncio
import select
import time
from collections.abc import Iterable
from typing import cast

from gatedffn.client.http import (
    CONNECT_SECONDS,
    KEEP_ALIVE_SECONDS,
    Address,
    ConnectError,
    Request,
    Response,
    ResponseParser,
)
from gatedffn.codecs import Buffer

MOST_IN_FLIGHT = 256  # each request takes a file descriptor


class Connection(asyncio.Protocol):
    """Carries one request at a time."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = ResponseParser()
        self._outcome: Response | OSError | None = None
        self._wakeup: asyncio.Future[None] | None = None
        self._is_writable = True
        self._events = select.poll()
        self._usable_until = 0.0

    async def exchange(self, chunks: Iterable[Buffer], timeout: float | None = None) -> Response:
        """Sends a request and returns its response. `timeout` bounds each wait for the server."""
        try:
            for chunk in chunks:
                if self._outcome or self._transport.is_closing():  # refused early, or dropped
                    self._transport.abort()
                    break
                self._transport.write(chunk)
                while not (self._is_writable or self._outcome):
                    await self._wait(timeout)
            while not self._outcome:
                await self._wait(timeout)
            outcome, self._outcome = self._outcome, None
            if isinstance(outcome, OSError):
                raise outcome
        except BaseException:  # cancellation too: the response would go to the next request
            self._transport.abort()
            raise
        if not self._parser.keep_alive or self._transport.get_write_buffer_size():
            self._transport.abort()
        self._usable_until = time.monotonic() + KEEP_ALIVE_SECONDS
        return outcome

    def is_usable(self) -> bool:
        """An idle socket with something to read has been closed, though the event loop may not have seen that yet."""
        is_closed = self._outcome or self._transport.is_closing() or self._events.poll(0)
        return not is_closed and time.monotonic() < self._usable_until

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._events.register(transport.get_extra_info("socket"), select.POLLIN)

    def data_received(self, data: bytes) -> None:
        try:
            self._outcome = self._outcome or self._parser.feed(data)
        except ConnectionError as error:
            self._outcome = error
        if self._outcome:
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._wake()

    async def _wait(self, timeout: float | None) -> None:
        self._wakeup = asyncio.Future()
        async with asyncio.timeout(timeout):
            await self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


class Pool:
    """As many connections to one server as there are requests in flight, on the running event loop."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._address, self._timeout = address, timeout
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(MOST_IN_FLIGHT)

    async def exchange(self, request: Request) -> Response | OSError:
        """A failure is returned, not raised, so that the retry policy sees it."""
        try:
            async with self._slots:
                connection = await self.take()
                response = await connection.exchange(self._address.format(request), self._timeout)
        except OSError as error:
            return error
        self.give_back(connection)
        return response

    async def take(self) -> Connection:
        while self._idle:
            if (connection := self._idle.pop()).is_usable():
                return connection
            connection.close()
        address = self._address
        try:
            async with asyncio.timeout(min(self._timeout, CONNECT_SECONDS)):
                _, connection = await self.loop.create_connection(
                    Connection, address.host, address.port, ssl=address.tls
                )
        except OSError as error:
            raise ConnectError.of(error) from error
        return connection

    def give_back(self, connection: Connection) -> None:
        self._idle.append(connection)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
