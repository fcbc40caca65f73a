"""What one HTTP process knows and holds: the server's state as the supervisor tells it, and its open requests."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any, NoReturn

from gatedffn import messages, metrics
from gatedffn.errors import StalledError, UnavailableError
from gatedffn.ipc import Channel
from gatedffn.server.arena import LEAST_IDLE_BYTES, Arena
from gatedffn.server.budget import Budget
from gatedffn.server.catalog import Catalog
from gatedffn.server.link import EngineLink
from gatedffn.settings import Settings, read_api_key

if TYPE_CHECKING:
    from gatedffn.server.exchange import Exchange

SWEEP_SECONDS = 0.1
TRIM_SWEEPS = 50
IDLE_SHARE = 1 / 4  # of --max-memory: what all workers together may keep of freed shared memory


class Worker:
    """Made on the event loop that will serve it. `connected` takes each client's socket that the supervisor sends."""

    def __init__(
        self,
        settings: Settings,
        index: int,
        channel: int,
        table: metrics.Table,
        connected: Callable[[int], None] = os.close,
    ) -> None:
        self.settings = settings
        self.api_key = read_api_key()
        self.status = messages.Status()
        self.not_ready_reason = self.status.not_ready_reason
        self.catalog = Catalog({})
        self.table, self.row = table, table.worker(index)
        self.budget = Budget(settings.max_memory, table, index)
        self.arena = Arena(settings.max_memory)
        self.links: list[EngineLink] = []  # one for each engine
        self.open: set[Exchange] = set()
        self.threads = ThreadPoolExecutor(thread_name_prefix="codec")
        self.supervisor = Channel(channel, self._handle)
        self._connected = connected
        self._sweeping = asyncio.create_task(self._sweep())

    def check_ready(self) -> None:
        if self.not_ready_reason:
            raise UnavailableError(self.not_ready_reason)

    def least_busy_link(self) -> EngineLink:
        return min(self.links, key=lambda link: len(link.waiting))

    def close(self) -> None:
        self.not_ready_reason = "the server has stopped"
        self._sweeping.cancel()
        self.threads.shutdown(wait=False)
        for link in self.links:
            link.close()
        self.supervisor.close()
        self.arena.close()

    def _handle(self, message: object, *descriptors: int) -> Any:
        match message:
            case messages.Connection():
                for descriptor in descriptors:  # none if this process is out of files
                    self._connected(descriptor)
            case messages.JobSocket():
                self.links.append(EngineLink(descriptors[0], self.arena.descriptor))
            case messages.Update(status, changes):
                return self._update(status, changes)
            case messages.Drain():
                self._set_status(replace(self.status, draining=True))
                return self._drain()
        return None

    def _update(self, status: messages.Status, changes: dict[str, messages.ModuleSpec | None]) -> Any:
        old = self.catalog.modules
        self._set_status(status)
        self.arena.most_idle_bytes = max(LEAST_IDLE_BYTES, int(IDLE_SHARE * self.budget.limit / max(1, status.workers)))
        if changes:
            self.catalog = self.catalog.updated(changes)
        barriers = [self.links[old[name].engine].barrier() for name in changes if name in old]
        return _all_done(barriers)

    def _set_status(self, status: messages.Status) -> None:
        self.status, self.not_ready_reason = status, status.not_ready_reason

    async def _drain(self) -> None:
        ends = monotonic() + self.settings.drain_seconds
        while self.open and monotonic() < ends:
            await asyncio.sleep(0.01)
        for exchange in self.open:
            exchange.abandon(UnavailableError("the server stopped before this request was done"))

    async def _sweep(self) -> NoReturn:
        """Most requests are gone between two sweeps, and so never pay for a timer or a watching task."""
        swept, clock, count = monotonic(), thread_time(), 0
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now, busy = monotonic(), thread_time() - clock
            self.row[metrics.WORKER_BUSY_SECONDS] += busy
            self.row[metrics.WORKER_LOAD] = busy / (now - swept)
            swept, clock, count = now, clock + busy, count + 1
            for exchange in self.open:
                if now > exchange.stalls_at:
                    seconds = self.settings.stall_seconds
                    exchange.abandon(StalledError(f"the body all but stood still for {seconds:g} s"))
                else:
                    exchange.watch_for_hang_up()
            if count % TRIM_SWEEPS == 0 and self.arena.idle_bytes:
                self.arena.trim()


async def _all_done(futures: list[asyncio.Future[Any]]) -> None:
    await asyncio.gather(*futures)
