"""A folder of module files that the registry follows, and that `PUT` and `DELETE` change."""

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gatedffn.engine.device import Engine
from gatedffn.engine.module import Module
from gatedffn.errors import ConflictError, InvalidError, SetupError, StorageError, TooLargeError, quote
from gatedffn.loader.module_file import read_module_file
from gatedffn.loader.stamps import Stamp
from gatedffn.server.registry import Registry

log = logging.getLogger(__name__)

SUFFIX = ".safetensors"
DRAFT_PREFIX = ".upload-"
ABANDONED_SECONDS = 3600  # a younger draft may be another replica's upload
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")

Version = tuple[int, ...] | None


class Store:
    """Its methods block, and may be called from any thread."""

    def __init__(self, folder: Path, engine: Engine, registry: Registry, activation: str | None) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--store {folder} cannot be a folder: {error.strerror}") from None
        self.folder = folder
        self.activation = activation  # for files that name none
        self.reserved: Collection[str] = ()  # the names that came from the command line
        self.damaged: set[str] = set()
        self._engine = engine
        self._registry = registry
        self._versions: dict[str, Version] = {}  # of each file, when it was last read
        self._lock = threading.Lock()
        self._loading = threading.Lock()  # so that two loads cannot both count on the same free memory

    def sync(self) -> None:
        """Load the files that are new or changed, and unload those that have gone."""
        with self._lock:
            found = dict(self._scan())
            for name in self._versions.keys() - found.keys():
                self._forget(name)
            for name, version in sorted(found.items()):
                if self._versions.get(name) != version or name in self.damaged:  # the cause may have passed
                    self._reload(name, version)

    def check_name(self, name: str) -> None:
        if name in self.reserved:
            raise ConflictError(f"{quote(name)} came from the command line, so the store cannot change it")
        if not NAME.fullmatch(name) and name not in self._versions:
            raise InvalidError(
                f"the name is {quote(name)}, but must be up to 200 letters, digits, '_', '-' and '.', "
                "and not begin with '-' or '.'"
            )

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A path in the folder that no replica will serve, to write and then `commit`."""
        path = self.folder / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        with _storage_errors():
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)

    def commit(self, name: str, draft: Path) -> Module:
        """Load the draft, make it the durable file for `name`, and only then serve it."""
        try:
            module = self._load(name, draft)
        except SetupError as error:
            raise InvalidError(
                str(error).replace(str(draft), "the body").replace("--activation", "?activation=")
            ) from None
        _flush(draft)
        with self._lock:
            draft.replace(self._path(name))
            _flush(self.folder)
            self._serve(module, Stamp.of(self._path(name)))
        log.info("Stored %r", name)
        return module

    def delete(self, name: str) -> bool:
        """Whether there was such a file."""
        with self._lock, _storage_errors():
            existed = self._path(name).exists()
            self._path(name).unlink(missing_ok=True)
            _flush(self.folder)
            self._forget(name)
        if existed:
            log.info("Removed %r", name)
        return existed

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def _scan(self) -> Iterator[tuple[str, Version]]:
        for path in self.folder.iterdir():
            version = None  # a file that is listed but cannot be read is damaged, not deleted
            with suppress(OSError):
                status = path.stat()
                version = Stamp.of(path)
                if path.name.startswith(DRAFT_PREFIX) and time.time() - status.st_mtime > ABANDONED_SECONDS:
                    path.unlink()
            if path.suffix == SUFFIX and not path.name.startswith("."):
                yield path.stem, version

    def _load(self, name: str, path: Path) -> Module:
        block = read_module_file(path, name, self.activation)
        with self._loading:
            try:
                self._engine.check_room([block])
            except SetupError as error:
                raise TooLargeError(str(error)) from None
            return self._engine.guard(self._engine.load, block)

    def _reload(self, name: str, version: Version) -> None:
        """A file that cannot be loaded, perhaps because it is still being copied, leaves its module as it was."""
        try:
            if name in self.reserved:
                raise SetupError("a module from the command line has its name")
            if not name.isprintable():
                raise SetupError("its name is not printable UTF-8")
            self._serve(self._load(name, self._path(name)), version)
        except Exception as error:
            if name not in self.damaged or self._versions[name] != version:
                log.error("%r in the store cannot be served: %s", name + SUFFIX, error)
            self._versions[name] = version
            self.damaged.add(name)

    def _serve(self, module: Module, version: Version) -> None:
        self._registry.put(module)
        self._versions[module.name] = version
        self.damaged.discard(module.name)

    def _forget(self, name: str) -> None:
        if name not in self.reserved:
            self._registry.remove(name)
        self._versions.pop(name, None)
        self.damaged.discard(name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the store cannot be written: {error.strerror}") from error
