"""The life of `gatedffn serve`: listen, start the workers and engines, load, serve, drain, exit."""

import asyncio
import logging
import os
import resource
import socket
from typing import NoReturn

import uvloop

from gatedffn import logs
from gatedffn.errors import GatedFFNError, SetupError
from gatedffn.ipc import GoneError
from gatedffn.settings import Settings, is_loopback, read_api_key
from gatedffn.supervisor.children import STOP_SIGNALS
from gatedffn.supervisor.cluster import Cluster
from gatedffn.supervisor.workers import MOST_BY_DEFAULT, Workers, default_workers

log = logging.getLogger(__name__)

BACKLOG = 4096


def serve(settings: Settings) -> None:
    logs.configure(settings.log_format)
    is_guarded = read_api_key() or settings.allow_anonymous or is_loopback(settings.host)
    if settings.has_user_weights and not is_guarded:
        raise SetupError(
            f"whoever can call a module can work out its weights, so --host {settings.host} needs "
            "GATEDFFN_API_KEY, or --allow-anonymous"
        )
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each connection is a file
    with _listen(settings.host, settings.port) as listener:
        uvloop.run(_supervise(settings, listener))


async def _supervise(settings: Settings, listener: socket.socket) -> NoReturn:
    cluster = Cluster(settings, settings.workers or MOST_BY_DEFAULT)
    workers, status = Workers(cluster, listener), 0
    signalled = _catch_signals()
    serving = asyncio.create_task(_serve(cluster, workers, listener))
    await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
    if not serving.done():
        draining = asyncio.create_task(cluster.drain())
        await asyncio.wait([serving, draining], return_when=asyncio.FIRST_COMPLETED)
    if serving.done() and (error := serving.exception()):
        error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        log.error("%s", error, exc_info=None if isinstance(error, GatedFFNError) else error)
        status = 1
    serving.cancel()
    await asyncio.wait([serving])
    await asyncio.gather(workers.stop(), cluster.close())
    _exit(status)


async def _serve(cluster: Cluster, workers: Workers, listener: socket.socket) -> None:
    """Ends only by an error. The first worker starts at once, to respond to health probes while the engines load."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(workers.keep_alive(0))
        try:
            await cluster.open()
            count = cluster.settings.workers or default_workers(sum(each != "cpu" for each in cluster.status.devices))
            for index in range(1, count):
                tasks.create_task(workers.keep_alive(index))
            await cluster.load()
        except GoneError:
            await cluster.watch_engines()  # which says how the engine died
        await workers.wait_until_ready(count)
        await cluster.publish(loaded=True, workers=count)
        host, port = listener.getsockname()[:2]
        log.info(
            "Ready at http://%s:%d (modules: %d, device: %s, back end: %s, workers: %d)",
            *(f"[{host}]" if ":" in host else host, port, len(cluster.modules)),
            *(",".join(cluster.status.devices), cluster.status.backend, count),
        )
        await cluster.watch_engines()


def _catch_signals() -> asyncio.Future[None]:
    """The first SIGTERM or SIGINT. A second ends the process at once, and the children follow."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[None] = loop.create_future()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, lambda: _exit(0) if first.done() else first.set_result(None))
    return first


def _exit(status: int) -> NoReturn:
    """Python would wait for a thread that is stuck on the store's volume."""
    logging.shutdown()
    os._exit(status)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number and number > 0 else "no such address"
        raise SetupError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
    listener.setblocking(False)
    return listener
