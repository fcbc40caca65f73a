"""An engine process. Its main thread answers the supervisor, one thread loads, and the engine threads compute."""

import asyncio
import ctypes
import gc
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

from gatedffn import allocator, loader, machine, messages, metrics
from gatedffn.engine.device import Device
from gatedffn.engine.discovery import find_devices
from gatedffn.engine.dispatcher import Dispatcher
from gatedffn.errors import UnavailableError
from gatedffn.ipc import Channel
from gatedffn.loader.digest import digest
from gatedffn.loader.lazy import LazyWeights
from gatedffn.loader.module_file import read_module_file
from gatedffn.messages import Found, ModuleSpec, Opened, Start

SAMPLE_SECONDS = 1
LAST_WORDS_SECONDS = 1  # for a download that is interrupted to remove its partial file


class Engine:
    _device: Device
    _is_loading = False

    def __init__(self, start: Start) -> None:
        table = metrics.Table(start.table)
        self._settings, self._index, self._row = start.settings, start.index, table.engine(start.index)
        self._loop = asyncio.get_running_loop()
        self._dispatcher = Dispatcher(table, start.index)
        self._loader = ThreadPoolExecutor(1, "loader")  # so that two loads cannot both count on the same free memory
        self._loader_thread = self._loader.submit(threading.current_thread).result()
        self._unwanted: set[int] = set()  # modules that were unloaded before their load had ended
        self._sources: dict[str, LazyWeights] = {}
        self._supervisor = Channel(start.channel, self._handle)

    async def run(self) -> NoReturn:
        """Until the supervisor stops it, or dies."""
        while not self._supervisor.is_closed:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._supervisor.wait_closed(), SAMPLE_SECONDS)
            self._sample()
        if self._is_loading:
            thread = ctypes.c_ulong(self._loader_thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            self._loader.shutdown(wait=False, cancel_futures=True)
            self._loader_thread.join(LAST_WORDS_SECONDS)
        logging.shutdown()
        os._exit(0)  # a thread may be deep in a kernel: Python would wait for it, or tear down what it stands on

    def _handle(self, message: object, *descriptors: int) -> Any:
        match message:
            case messages.JobSocket():
                return self._dispatcher.connect(*descriptors)
            case messages.Open(found):
                return self._on_loader(self._open, found)
            case messages.Find():
                return self._on_loader(self._find)
            case messages.WarmUp():
                return self._on_loader(self._warm_up)
            case messages.Load():
                return self._on_loader(self._load, message)
            case messages.Unload(number):
                return self._unload(number)
        raise TypeError(f"unexpected message: {message}")

    def _on_loader(self, function: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        def run() -> Any:
            self._is_loading = True
            try:
                return function(*arguments)
            finally:
                self._is_loading = False

        return self._loop.run_in_executor(self._loader, run)

    def _open(self, found: Opened | None) -> Opened:
        settings = self._settings
        names, warning = found or find_devices(settings.device, settings.backend)
        shared_cores = max(1, machine.cpu_count() // len(names)) if len(names) > 1 else None
        self._device = Device(
            names[self._index],
            settings.backend,
            settings.threads or shared_cores,
            settings.quantize,
            settings.max_batch_rows,
            lambda reason: self._loop.call_soon_threadsafe(self._supervisor.notify, messages.DeviceFailed(reason)),
        )
        self._dispatcher.start(self._device)
        return Opened(names, warning)

    def _find(self) -> tuple[list[Found], int]:
        settings = self._settings
        if settings.sources or settings.store:
            listed = loader.find_modules(settings.sources or (), settings.only or (), settings.activation)
        else:
            listed = loader.demo_modules()
        self._sources = {each.name: each for each in listed}
        found = [Found(each.name, each.served_shapes(settings.quantize).nbytes, each.revision) for each in listed]
        return found, self._device.free_bytes()

    def _warm_up(self) -> str:
        self._device.warm_up()
        self._device.tidy()
        gc.freeze()  # so that no collection under load walks everything that was imported
        allocator.reuse_buffers()
        return self._device.backend

    def _load(self, load: messages.Load) -> ModuleSpec:
        if load.id in self._unwanted:
            raise UnavailableError("the load was cancelled")
        device = self._device
        try:
            if load.path:
                device.check_room(lazy := read_module_file(load.path, load.name, self._settings.activation))
            else:
                lazy = self._sources.pop(load.name)
            with device.loading(load.name):
                weights = lazy.load()
                weights_digest = digest(weights)
                weights = device.prepare(weights)  # which frees the stored ones before packing
            module = self._dispatcher.modules[load.id] = device.load(load.name, weights)
            del weights
        finally:
            device.tidy()
            self._sample()
        return ModuleSpec(
            id=load.id,
            engine=self._index,
            name=load.name,
            spec=module.spec,
            nbytes=module.nbytes,
            device=str(device.torch),
            backend=module.backend,
            digest=weights_digest,
            revision=lazy.revision,
            fallback=module.fallback,
        )

    def _unload(self, number: int) -> None:
        """Jobs that were accepted keep their module. If its load has not ended, it is dropped after that."""

        def drop() -> None:
            self._dispatcher.modules.pop(number, None)
            self._unwanted.discard(number)
            self._device.tidy()

        self._unwanted.add(number)
        self._dispatcher.modules.pop(number, None)
        self._loader.submit(drop)

    def _sample(self) -> None:
        if hasattr(self, "_device"):
            self._row[metrics.DEVICE_BYTES] = self._device.used_bytes()


async def main(start: Start) -> NoReturn:
    await Engine(start).run()


if __name__ == "__main__":
    asyncio.run(main(Start.receive()))
