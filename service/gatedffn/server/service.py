"""The parts of one running server, and the state that they share."""

import logging
import time

import psutil
import torch
from tqdm import tqdm

from gatedffn import loader as sources
from gatedffn.engine.batcher import Batcher
from gatedffn.engine.device import Engine
from gatedffn.errors import SetupError, UnavailableError
from gatedffn.loader.lazy import LazyWeights
from gatedffn.metrics import Metrics
from gatedffn.server.registry import Registry
from gatedffn.settings import Settings
from gatedffn.supervisor.store import Store

log = logging.getLogger(__name__)


class Service:
    """Made on the event loop that will serve it."""

    def __init__(self, settings: Settings, api_key: bytes | None) -> None:
        has_user_weights = settings.store or not all(map(sources.is_synthetic, settings.sources or ()))
        if has_user_weights and not (settings.is_loopback or api_key or settings.allow_anonymous):
            raise SetupError(
                f"whoever can call a module can work out its weights, so --host {settings.host} needs "
                "GATEDFFN_API_KEY, or --allow-anonymous"
            )
        self.settings = settings
        self.api_key = api_key
        self.engine = Engine(
            settings.device, settings.backend, settings.threads, settings.quantize, settings.max_batch_rows
        )
        self.registry = Registry()
        self.store = Store(settings.store, self.engine, self.registry, settings.activation) if settings.store else None
        self.metrics = Metrics()
        engine = self.engine
        self.batcher = Batcher(engine.lanes, engine.max_rows, self.metrics, engine.rest, engine.cores)
        self.loaded = False
        self.draining = False
        self.held_bytes = 0  # by open requests, out of settings.max_memory
        self._add_gauges()

    def load(self) -> None:
        """Blocks until every module is resident and warm."""
        blocks = self._find_blocks()
        self.engine.check_room(blocks)
        log.info("Loading on %s; a first start also compiles the kernels", self.engine.device)
        self.engine.warm_up()
        # tqdm, as the hub's downloads have bars of that kind; `disable=None` shows it on a terminal alone
        for block in tqdm(blocks, "Loading", unit="module", leave=False, disable=None):
            self.registry.put(self.engine.load(block))
        if self.store:
            self.store.reserved = {block.name for block in blocks}
            self.store.sync()

    def follow_store(self) -> None:
        """Never returns if there is a store. Network volumes send no events, so it polls."""
        while self.store:
            time.sleep(self.settings.store_poll_seconds)
            try:
                self.store.sync()
            except OSError as error:
                log.error("the store cannot be read, so its modules stay as they are: %s", error)

    @property
    def obstacle(self) -> str | None:
        """Why no request can be served now."""
        if self.draining:
            return "the server is draining"
        return self.engine.failure if self.loaded else "the server is loading"

    def check_ready(self) -> None:
        if obstacle := self.obstacle:
            raise UnavailableError(obstacle)

    def fallbacks(self) -> list[str]:
        return [module.fallback for module in self.registry.modules() if module.fallback]

    def damaged_files(self) -> int:
        return len(self.store.damaged) if self.store else 0

    def _find_blocks(self) -> list[LazyWeights]:
        settings = self.settings
        if settings.sources or settings.store:
            return sources.find_modules(settings.sources or (), settings.only or (), settings.activation)
        return sources.demo_modules()

    def _device_bytes(self) -> int:
        device = self.engine.device
        return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)

    def _add_gauges(self) -> None:
        gauge, modules = self.metrics.gauge, self.registry.modules
        gauge("ready", "1 while requests are served.", lambda: self.obstacle is None)
        gauge("modules", "Resident modules.", lambda: len(self.registry))
        gauge("module_bytes", "Memory of the resident weights.", lambda: sum(module.nbytes for module in modules()))
        gauge("fallback_modules", "Modules whose fastest kernel failed its check.", lambda: len(self.fallbacks()))
        gauge("store_damaged_files", "Files in the store that cannot be served.", self.damaged_files)
        gauge("device_memory_bytes", "Memory that this process holds on its device.", self._device_bytes)
        gauge("queue_rows", "Rows that wait for the device.", lambda: self.batcher.rows)
        gauge("held_bytes", "Memory charged to open requests.", lambda: self.held_bytes)
        gauge("held_bytes_limit", "The most that may be charged: --max-memory.", lambda: self.settings.max_memory)
