"""The Python clients. They import torch only if they are handed a torch tensor."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar, cast

from gatedffn.client import blocking, nonblocking
from gatedffn.client.methods import Async, Blocking, Info
from gatedffn.client.retries import Call

__all__ = ["AsyncClient", "Client", "Info"]

T = TypeVar("T")


class Client(Blocking):
    """A client of one gatedffn server, which threads may share.

    `api_key` defaults to GATEDFFN_API_KEY. A request that meets 429, 502, 503 or a broken connection is sent again, up
    to `retries` times and for at most `timeout` seconds, which is also the longest wait for a response.
    """

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 300, retries: int = 8) -> None:
        super().__init__(url, api_key, timeout, retries)
        self._pool = blocking.Pool(self.address, timeout)

    def start(self, call: Call[T]) -> Callable[[], T]:
        """Sends the call's first request, and returns a function that waits for its result, so calls can overlap."""
        return partial(self._finish, call, self._pool.send(next(call)))

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: Call[T]) -> T:
        return self.start(call)()

    def _finish(self, call: Call[T], sent: blocking.Connection | OSError) -> T:
        while True:
            try:
                request = call.send(self._pool.receive(sent))
            except StopIteration as done:
                return cast(T, done.value)
            if request.pause:
                time.sleep(request.pause)
            sent = self._pool.send(request)


class AsyncClient(Async):
    """`Client` for asyncio: it has the same arguments and methods, and each method is awaited. Tasks may share it."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 300, retries: int = 8) -> None:
        super().__init__(url, api_key, timeout, retries)
        self._thread = threading.local()

    async def close(self) -> None:
        self._pool().close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Call[T]) -> T:
        pool, request = self._pool(), next(call)
        while True:
            try:
                request = call.send(await pool.exchange(request))
            except StopIteration as done:
                return cast(T, done.value)
            await asyncio.sleep(request.pause)

    def _pool(self) -> nonblocking.Pool:
        """A connection belongs to one event loop, and each thread may run a loop of its own."""
        pool: nonblocking.Pool | None = getattr(self._thread, "pool", None)
        if pool is None or pool.loop is not asyncio.get_running_loop():
            pool = self._thread.pool = nonblocking.Pool(self.address, self._policy.timeout)
        return pool
