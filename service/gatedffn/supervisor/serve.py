"""The life of a server process: listen, load, serve, drain, exit."""

import ctypes
import gc
import logging
import os
import socket
import sys
import threading
from types import FrameType
from typing import NoReturn

import uvicorn
import uvloop

from gatedffn import allocator, logs
from gatedffn.errors import GatedFFNError, SetupError
from gatedffn.server.app import App
from gatedffn.server.protocol import Protocol
from gatedffn.server.service import Service
from gatedffn.settings import Settings, read_api_key

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that the proxy is the one to close an idle connection
SWITCH_SECONDS = 2e-5  # how long a lane waits for the GIL; at Python's 5 ms, it and the event loop merely take turns
LAST_WORDS_SECONDS = 1  # after the drain, for the last answers to leave


class Server(uvicorn.Server):
    """uvicorn stops listening as soon as it is signalled. This goes on answering probes until the drain is over."""

    def __init__(self, app: App) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Protocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=LAST_WORDS_SECONDS,
            )
        )
        self.service = app.service
        self.gate = app.gate

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit = self.service.draining  # on a second signal
        self.service.draining = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, until it returns True."""
        self.gate.sweep()
        return await super().on_tick(counter) or (self.service.draining and self.gate.is_drained())


def serve(settings: Settings) -> NoReturn:
    logs.configure(settings.log_format)
    with _listen(settings.host, settings.port) as listener:
        status = uvloop.run(_serve(settings, listener))
    # A thread may be deep in a download or a kernel. Python would wait for it, or tear down what it stands on.
    logging.shutdown()
    os._exit(status)


async def _serve(settings: Settings, listener: socket.socket) -> int:
    service = Service(settings, read_api_key())
    server = Server(App(service))
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    failed = threading.Event()

    def load() -> None:
        try:
            service.load()
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, GatedFFNError))
            failed.set()
            server.should_exit = True
            return
        _tune_for_serving()
        service.loaded = True
        engine = service.engine
        log.info(
            "Ready at %s (modules: %d, device: %s, back end: %s)",
            url,
            len(service.registry),
            engine.device,
            engine.backend,
        )
        service.follow_store()

    loader = threading.Thread(target=load, name="loader", daemon=True)
    loader.start()
    await server.serve([listener])
    if not service.loaded and not failed.is_set():
        _interrupt(loader)
    return int(failed.is_set())


def _tune_for_serving() -> None:
    gc.freeze()  # so that no collection under load walks everything that was imported
    allocator.reuse_buffers()
    sys.setswitchinterval(SWITCH_SECONDS)


def _interrupt(thread: threading.Thread) -> None:
    """Raise SystemExit in it, so that a download removes its partial file."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    thread.join(LAST_WORDS_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise SetupError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
