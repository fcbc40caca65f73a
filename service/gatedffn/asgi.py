"""The server under another ASGI server, or a test client: the calling process is both supervisor and sole worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gatedffn.errors import SetupError
from gatedffn.ipc import Channel, socket_pair
from gatedffn.server.app import App
from gatedffn.server.worker import Worker
from gatedffn.settings import Settings
from gatedffn.supervisor.cluster import Cluster

log = logging.getLogger(__name__)


def standalone_app(settings: Settings) -> App:
    @asynccontextmanager
    async def lifespan(app: App) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            cluster, (ours, theirs) = Cluster(settings, most_workers=1), socket_pair()
            stack.push_async_callback(cluster.close)
            stack.callback((channel := Channel(ours, cluster.handle)).close)
            app.worker = Worker(settings, 0, theirs, cluster.table)
            stack.callback(app.worker.close)
            await cluster.add_worker(channel)
            await cluster.open()
            await cluster.load()
            await cluster.publish(loaded=True, workers=1)
            stack.callback(asyncio.create_task(_watch(cluster)).cancel)
            yield

    return App(lifespan)


async def _watch(cluster: Cluster) -> None:
    """An app cannot end its server, so a dead engine fails the liveness probe instead."""
    try:
        await cluster.watch_engines()
    except SetupError as error:
        log.critical("%s", error)
