"""A folder of module files that the server follows, and that `PUT` and `DELETE` change."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from gatedffn import drafts
from gatedffn.errors import ConflictError, DeadlineError, GatedFFNError, InvalidError, NotFoundError, SetupError, quote
from gatedffn.loader.stamps import Stamp, Watch
from gatedffn.messages import ModuleSpec

if TYPE_CHECKING:
    from gatedffn.supervisor.cluster import Cluster

log = logging.getLogger(__name__)

T = TypeVar("T")

SUFFIX = ".safetensors"
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")
SETTLING_POLL_SECONDS = 0.2

Version = Stamp | None  # None for a file that is listed but cannot be read: it is damaged, not deleted


class Store:
    """Files load outside the lock, so a folder full of new ones delays a `PUT` by one load at most."""

    def __init__(self, folder: Path, cluster: "Cluster") -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--store {folder} cannot be a folder: {error.strerror}") from None
        self._folder, self._cluster = folder, cluster
        self._reserved: Collection[str] = ()  # the names that came from the command line
        self._versions: dict[str, Version] = {}  # of each file, when it was last read
        self._damaged: set[str] = set()
        self._watches: dict[str, Watch] = {}
        self._lock = asyncio.Lock()  # over changes to a file together with its module

    async def load(self, reserved: Collection[str]) -> None:
        """Returns once each file that is there now has stopped changing, and has been read."""
        self._reserved = reserved
        if waiting := await self._sync():
            log.info("Waiting for %r in the store to stop changing", min(waiting) + SUFFIX)
        while waiting:
            await asyncio.sleep(SETTLING_POLL_SECONDS)
            waiting &= await self._sync()

    async def follow(self, poll_seconds: float) -> NoReturn:
        """Network volumes send no events, so it polls."""
        changing: set[str] = set()
        while True:
            await asyncio.sleep(min(poll_seconds, SETTLING_POLL_SECONDS) if changing else poll_seconds)
            try:
                changing = await self._sync()
            except OSError as error:
                log.error("the store cannot be read, so its modules stay as they are: %s", error)

    def check_name(self, name: str) -> None:
        if name in self._reserved:
            raise ConflictError(f"{quote(name)} came from the command line, so the store cannot change it")
        if not NAME.fullmatch(name) and name not in self._versions:
            raise InvalidError(
                f"the name is {quote(name)}, but must be up to 200 letters, digits, '_', '-' and '.', "
                "and not begin with '-' or '.'"
            )

    async def put(self, name: str, draft: Path, deadline: float | None) -> tuple[ModuleSpec, bool]:
        """Loads the draft, makes it the durable file for `name`, and only then serves it."""
        module = None
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()) as timeout:
                module = await self._cluster.load_file(name, draft)
                await _write(_flush, draft)
                async with self._lock:
                    timeout.reschedule(None)  # from here on, the outcome stands
                    is_new = name not in self._cluster.modules
                    version = await _write(_replace, draft, self._path(name))
                    stored, module = module, None
                    await self._serve(name, stored, version)
        except TimeoutError:
            raise DeadlineError("the deadline passed before the module was stored") from None
        except SetupError as error:
            detail = str(error).replace(str(draft), "the body").replace("--activation", "?activation=")
            raise InvalidError(detail) from None
        finally:
            if module:
                self._cluster.unload(module)
        log.info("Stored %r", name)
        return stored, is_new

    async def delete(self, name: str) -> None:
        self.check_name(name)
        async with self._lock:
            existed = await _write(_remove, self._path(name))
            await self._forget(name)
        if not existed:
            raise NotFoundError(f"the store has no module named {quote(name)}")
        log.info("Removed %r", name)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{SUFFIX}"

    async def _sync(self) -> set[str]:
        """Loads the files that are new or changed, and unloads those that have gone. Returns those still changing."""
        async with self._lock:
            found, changing = await asyncio.to_thread(self._scan)
            for name in self._versions.keys() - found.keys() - changing:
                await self._forget(name)
        for name, version in sorted(found.items()):
            is_due = self._versions.get(name, False) != version or name in self._damaged  # the cause may have passed
            if is_due and not await self._reload(name, version):
                changing.add(name)
        return changing

    def _scan(self) -> tuple[dict[str, Version], set[str]]:
        drafts.remove_abandoned(self._folder)
        paths = [path for path in self._folder.iterdir() if path.suffix == SUFFIX and not path.name.startswith(".")]
        self._watches = {path.stem: self._watches.get(path.stem) or Watch(path) for path in paths}
        found: dict[str, Version] = {}
        for name, watch in self._watches.items():
            try:
                if stamp := watch.settled():
                    found[name] = stamp
            except OSError:
                found[name] = None
        return found, self._watches.keys() - found.keys()

    async def _reload(self, name: str, version: Version) -> bool:
        """False if the file changed meanwhile. A file that cannot be loaded leaves its module as it was."""
        module, failure = None, None
        try:
            if not name.isprintable():
                raise SetupError("its name is not printable UTF-8")
            if name in self._reserved:
                raise SetupError("a module from the command line has its name")
            module = await self._cluster.load_file(name, self._path(name))
        except GatedFFNError as error:
            failure = error
        async with self._lock:
            is_current = await asyncio.to_thread(_version, self._path(name)) == version
            if module and is_current:
                await self._serve(name, module, version)
            elif module:
                self._cluster.unload(module)
            elif is_current and (name not in self._damaged or self._versions[name] != version):
                log.error("%r in the store cannot be served: %s", name + SUFFIX, failure)
                self._versions[name] = version
                self._damaged.add(name)
                await self._cluster.publish(damaged_files=len(self._damaged))
        return is_current

    async def _serve(self, name: str, module: ModuleSpec, version: Version) -> None:
        self._versions[name] = version
        self._damaged.discard(name)
        await self._cluster.publish({name: module}, damaged_files=len(self._damaged))

    async def _forget(self, name: str) -> None:
        self._versions.pop(name, None)
        self._damaged.discard(name)
        await self._cluster.publish({} if name in self._reserved else {name: None}, damaged_files=len(self._damaged))


async def _write(change: Callable[..., T], *paths: Path) -> T:
    with drafts.storage_errors():
        return await asyncio.to_thread(change, *paths)


def _version(path: Path) -> Version:
    try:
        return Stamp.of(path)
    except OSError:
        return None


def _replace(draft: Path, path: Path) -> Version:
    """The file's stamp, which the rename changes; None if another replica has replaced it again already."""
    inode = draft.stat().st_ino
    draft.replace(path)
    version = _version(path)
    _flush(path.parent)
    return version if version and version.inode == inode else None


def _remove(path: Path) -> bool:
    existed = path.exists()
    path.unlink(missing_ok=True)
    _flush(path.parent)
    return existed


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
