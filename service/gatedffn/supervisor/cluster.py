"""The engines, the modules that they hold, and the workers that must be told of both."""

import asyncio
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from gatedffn import messages, metrics
from gatedffn.errors import SetupError
from gatedffn.ipc import Channel, GoneError, socket_pair
from gatedffn.messages import ModuleSpec, Status
from gatedffn.settings import Settings
from gatedffn.supervisor import children
from gatedffn.supervisor.children import Child, describe_exit
from gatedffn.supervisor.placement import place
from gatedffn.supervisor.store import Store
from gatedffn.supervisor.usage import follow_usage

log = logging.getLogger(__name__)

LATE_SECONDS = 0.4  # past the drain's end, for a worker that is stuck
UPDATE_SECONDS = 60  # longer than any batch, which a worker's reply may wait for


class Cluster:
    """The one true list of modules. Each worker has a copy, which `publish` keeps up to date."""

    def __init__(self, settings: Settings, most_workers: int) -> None:
        self.settings = settings
        self.table = metrics.Table.create(most_workers)
        self.status = Status()
        self.modules: dict[str, ModuleSpec] = {}
        self.engines: list[Child] = []
        self._children: list[Child] = []
        self._workers: set[Channel] = set()
        self._module_ids = itertools.count()
        self._store = Store(settings.store, self) if settings.store else None
        self._background: set[asyncio.Future[Any]] = set()

    async def open(self) -> None:
        """Starts the engines. Only an engine can tell what `auto` and `all` mean, so one goes first."""
        self._spawn(follow_usage(self.table.supervisor, lambda: [each.process.pid for each in self._children]))
        devices, warning = found = await self._start_engine().call(messages.Open())
        await asyncio.gather(*[self._start_engine().call(messages.Open(found)) for _ in devices[1:]])
        if warning:
            log.warning("%s", warning)
        await self.publish(devices=tuple(devices), warnings=(warning,) if warning else ())

    async def load(self) -> None:
        """Returns once every module is resident and warm."""
        channels = [engine.channel for engine in self.engines]
        listings, free_bytes = zip(
            *await asyncio.gather(*(each.call(messages.Find()) for each in channels)), strict=True
        )
        found = listings[0]
        if any(listing != found for listing in listings):
            raise SetupError("a source changed while the engines were reading it; start again")
        placed = place(found, self.status.devices, free_bytes)
        log.info("Loading on %s; a first start also compiles the kernels", ", ".join(self.status.devices))
        backends = await asyncio.gather(*(each.call(messages.WarmUp()) for each in channels))
        # tqdm, as the hub's downloads have bars of that kind; `disable=None` shows it on a terminal alone
        with tqdm(total=len(found), desc="Loading", unit="module", leave=False, disable=None) as progress:

            async def load(name: str) -> ModuleSpec:
                module = await channels[placed[name]].call(messages.Load(next(self._module_ids), name))
                progress.update()
                return module

            loaded = await asyncio.gather(*(load(each.name) for each in found))
        await self.publish({module.name: module for module in loaded}, backend=",".join(dict.fromkeys(backends)))
        if self._store:
            experts = {f"{each.name}.{number}" for each in loaded for number in each.spec.expert_ids or ()}
            await self._store.load(reserved={*placed, *experts})
            self._spawn(self._store.follow(self.settings.store_poll_seconds))

    async def load_file(self, name: str, path: Path) -> ModuleSpec:
        """Onto the engine that holds least. The caller must `publish` the module, or `unload` it."""
        held = [0] * len(self.engines)
        for module in self.modules.values():
            held[module.engine] += module.nbytes if module.name != name else 0
        channel, load = self.engines[held.index(min(held))].channel, messages.Load(next(self._module_ids), name, path)
        try:
            return await channel.call(load)
        except asyncio.CancelledError:
            channel.notify(messages.Unload(load.id))
            raise

    def unload(self, module: ModuleSpec) -> None:
        self.engines[module.engine].channel.notify(messages.Unload(module.id))

    async def publish(self, modules: dict[str, ModuleSpec | None] | None = None, **status: Any) -> None:
        """Changes modules and the status on every worker, and then unloads the modules that were replaced."""
        modules = modules or {}
        replaced = [self.modules[name] for name in modules if name in self.modules]
        for name, module in modules.items():
            if module:
                self.modules[name] = module
            else:
                self.modules.pop(name, None)
        self.status = replace(self.status, **status)
        await self._call_workers(messages.Update(self.status, modules), UPDATE_SECONDS)
        for module in replaced:
            self.unload(module)

    async def drain(self) -> None:
        """Returns once no worker has an open request, or the time for that is up."""
        self.status = replace(self.status, draining=True)
        await self._call_workers(messages.Drain(), self.settings.drain_seconds + LATE_SECONDS)

    async def _call_workers(self, message: messages.Update | messages.Drain, seconds: float) -> None:
        """A worker that has not replied in time is dropped, since it may be serving what it should not."""
        replies = {worker.call(message): worker for worker in self._workers}
        if replies:
            await asyncio.wait(replies, timeout=seconds)
        for reply, worker in replies.items():
            if not reply.done():
                reply.cancel()
                worker.close()
            elif not isinstance(reply.exception(), GoneError):  # a dead worker's replacement is told afresh
                reply.result()

    def start_child(self, command: list[str], index: int) -> Child:
        child = Child(command, self.settings, index, self.table, self.handle)
        self._children = [child, *(each for each in self._children if each.process.returncode is None)]
        return child

    async def add_worker(self, channel: Channel) -> None:
        """Returns once the worker can take requests. `channel` must pass its messages to `handle`."""
        for engine in self.engines:
            _link(channel, engine.channel)
        self._workers = {channel, *(each for each in self._workers if not each.is_closed)}
        await channel.call(messages.Update(self.status, dict(self.modules)))

    def handle(self, message: object) -> Any:
        """A message from a worker or an engine."""
        match message, self._store:
            case messages.DeviceFailed(reason), _:
                return self._spawn(self.publish(failure=reason))
            case messages.CheckName(name), Store() as store:
                return store.check_name(name)
            case messages.Put(name, draft, deadline), Store() as store:
                return store.put(name, draft, deadline)
            case messages.Delete(name), Store() as store:
                return store.delete(name)
        raise TypeError(f"unexpected message: {message}")

    async def watch_engines(self) -> NoReturn:
        """Raises when an engine dies. Its modules have gone with it, so the server cannot go on."""
        waits = {asyncio.create_task(engine.channel.wait_closed()): engine for engine in self.engines}
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        engine = waits[done.pop()]
        reason = f"engine {self.engines.index(engine)} {describe_exit(await engine.stop())}"
        await self.publish(failure=reason)
        raise SetupError(reason)

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*(engine.stop() for engine in self.engines))
        self.table.close()

    def _start_engine(self) -> Channel:
        if len(self.engines) == metrics.ENGINES:
            raise SetupError(f"--device names more than {metrics.ENGINES} devices")
        engine = self.start_child(children.ENGINE_COMMAND, len(self.engines))
        self.engines.append(engine)
        for worker in self._workers:
            _link(worker, engine.channel)
        return engine.channel

    def _spawn(self, work: Any) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)


def _link(*channels: Channel) -> None:
    for channel, end in zip(channels, socket_pair(), strict=True):
        channel.notify(messages.JobSocket(), end)
