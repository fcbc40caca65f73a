"""The HTTP workers: keeping them alive, and handing them connections.

The supervisor accepts every connection. Workers that shared the listening socket would get very uneven shares, and
SO_REUSEPORT would let a second server take the port unnoticed.
"""

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from gatedffn import machine, messages, metrics
from gatedffn.errors import SetupError
from gatedffn.ipc import GoneError
from gatedffn.supervisor import children
from gatedffn.supervisor.children import Child, describe_exit
from gatedffn.supervisor.cluster import Cluster

log = logging.getLogger(__name__)

MOST_BY_DEFAULT = 16
GPU_ENGINE_CORES = 3
CORES_PER_CPU_WORKER = 8  # on a CPU, nearly all the work is the kernel's
RETRY_SECONDS = 0.1


def default_workers(gpus: int) -> int:
    cores = machine.cpu_count()
    wanted = cores - GPU_ENGINE_CORES * gpus if gpus else cores // CORES_PER_CPU_WORKER
    return min(max(wanted, 2), cores, MOST_BY_DEFAULT)


@dataclass(eq=False)
class WorkerProcess:
    child: Child
    row: metrics.Row
    handed: int = 0  # connections

    def open_connections(self) -> float:
        return self.handed - self.row[metrics.CLOSED_CONNECTIONS]


class Workers:
    def __init__(self, cluster: Cluster, listener: socket.socket) -> None:
        self._cluster = cluster
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._running: dict[int, WorkerProcess] = {}  # by index
        self._ready: list[WorkerProcess] = []  # the one that has waited longest for a connection is first
        self._changed = asyncio.Event()

    async def keep_alive(self, index: int) -> NoReturn:
        """Runs worker `index`, and replaces it whenever it dies."""
        cluster = self._cluster
        while True:
            worker = self._running[index] = WorkerProcess(
                cluster.start_child(children.WORKER_COMMAND, index), cluster.table.worker(index)
            )
            with suppress(GoneError):
                await cluster.add_worker(worker.child.channel)
                self._ready.append(worker)
                self._review()
                await worker.child.channel.wait_closed()
            if has_served := worker in self._ready:
                self._ready.remove(worker)
                self._review()
            status = await worker.child.stop()
            for column in metrics.WORKER_GAUGES:
                worker.row[column] = 0
            if status >= 0 and not has_served:
                raise SetupError(f"worker {index} {describe_exit(status)} as it started")
            log.error("worker %d %s; starting another", index, describe_exit(status))
            cluster.table.supervisor[metrics.WORKER_RESTARTS] += 1

    async def wait_until_ready(self, count: int) -> None:
        while len(self._ready) < count:
            self._changed.clear()
            await self._changed.wait()

    async def stop(self) -> None:
        self._ready.clear()
        self._review()
        await asyncio.gather(*(worker.child.stop() for worker in self._running.values()))

    def _review(self) -> None:
        """While no worker is ready, connections wait in the listener's backlog."""
        self._changed.set()
        if self._ready:
            self._loop.add_reader(self._listener.fileno(), self._accept)
        else:
            self._loop.remove_reader(self._listener.fileno())

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.error("cannot accept a connection: %s", error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(RETRY_SECONDS, self._review)
            return
        worker = min(self._ready, key=WorkerProcess.open_connections)
        self._ready.remove(worker)
        self._ready.append(worker)
        worker.handed += 1
        worker.child.channel.notify(messages.Connection(), connection.detach())
