"""A worker process: uvicorn, on the connections that the supervisor hands it."""

import asyncio
import gc
import logging
import os
import resource
import socket
from contextlib import suppress
from operator import attrgetter
from typing import NoReturn, cast

import uvicorn
import uvloop

from gatedffn import allocator, metrics
from gatedffn.messages import Start
from gatedffn.server.app import App
from gatedffn.server.protocol import Protocol
from gatedffn.server.worker import Worker

log = logging.getLogger("gatedffn.server")

LAST_WORDS_SECONDS = 1  # once the supervisor has gone, for the last responses to leave
SPARE_FILES = 96  # for everything but connections
COLLECT_AFTER = 20_000  # new objects; at Python's 700, a few dozen open requests would start a collection
TICKS_PER_CHECK = 5


class Server(uvicorn.Server):
    def __init__(self, start: Start) -> None:
        app = App()
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=LAST_WORDS_SECONDS,
            )
        )
        self.config.load()
        table = metrics.Table(start.table)
        app.worker = self.worker = Worker(start.settings, start.index, start.channel, table, self._connected)
        self._connecting: set[asyncio.Task[None]] = set()
        self._has_warned = False

    @property
    def connections(self) -> set[Protocol]:
        return cast(set[Protocol], self.server_state.connections)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, until it returns True."""
        await super().on_tick(counter)
        if counter % TICKS_PER_CHECK == 0:
            settings = self.worker.settings
            for connection in list(self.connections):
                connection.close_if_silent(settings.keep_alive_seconds, settings.stall_seconds)
        return self.worker.supervisor.is_closed

    def _connected(self, descriptor: int) -> None:
        self._make_room()
        self._connecting.add(task := asyncio.create_task(self._serve_socket(socket.socket(fileno=descriptor))))
        task.add_done_callback(self._connecting.discard)

    async def _serve_socket(self, connection: socket.socket) -> None:
        protocol = Protocol(self.config, self.server_state, {})
        protocol.row = self.worker.row
        with suppress(OSError):  # the client has gone already
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection)

    def _make_room(self) -> None:
        """At the limit on open files, the connection that has been silent longest gives way, idle ones first."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self.connections) + len(self._connecting) >= most - SPARE_FILES and self.connections:
            if not self._has_warned:
                log.warning("the limit of %d open files is reached, so idle connections are being closed", most)
                self._has_warned = True
            oldest = min(
                [each for each in self.connections if each.is_idle] or self.connections, key=attrgetter("active_at")
            )
            self.connections.discard(oldest)
            oldest.transport.abort()


async def serve(start: Start) -> NoReturn:
    server = Server(start)
    gc.freeze()  # so that no collection under load walks everything that was imported
    gc.set_threshold(COLLECT_AFTER)
    allocator.reuse_buffers()
    await server.serve(sockets=[])
    logging.shutdown()
    os._exit(0)  # Python would wait for the codecs' threads


if __name__ == "__main__":
    uvloop.run(serve(Start.receive()))
