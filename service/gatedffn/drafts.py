"""Uploads on their way into the store: hidden files in its folder, which no replica serves.

A draft is locked from before its first byte until it is renamed or removed. The lock ends with its process, so a draft
that has bytes but no lock was left by a crash. Some network volumes keep locks to one host, so a draft's name says
which kernel holds its lock.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from gatedffn.errors import StorageError

PREFIX = ".upload-"
ABANDONED_SECONDS = 3600  # where the lock cannot tell


@contextmanager
def new_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    path = folder / f"{_own_prefix()}{secrets.token_hex(8)}"
    with storage_errors(), path.open("xb") as file:
        try:
            with suppress(OSError):  # a volume that has no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield path, file
        finally:
            path.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{PREFIX}*"):
        with suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            if time.time() - status.st_mtime < ABANDONED_SECONDS:
                if not (status.st_size and path.name.startswith(_own_prefix())):
                    continue
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises while the upload goes on
            path.unlink()


@cache
def _own_prefix() -> str:
    return f"{PREFIX}{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}-"


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the store cannot be written: {error.strerror}") from error
