"""Which version of a file is on disk, and whether it has stopped changing.

A file that is preallocated or overwritten in place has its full size and a valid header long before its weights are
all there, and safetensors has no checksum. Only time tells that the writer is done.
"""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
STALLED_WRITER_SECONDS = 60.0  # for a file that a process still has open for writing


class Stamp(NamedTuple):
    """Differs once a file has been written to or replaced. `cp -p` restores the mtime, but nothing sets the ctime."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Watch:
    """Tracks one path between polls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: Stamp | None = None
        self._changed_at = 0.0  # by time.monotonic

    def settled(self) -> Stamp | None:
        """The file's stamp, or None if it may still be being written. Raises OSError if it cannot be read."""
        stamp, now = Stamp.of(self.path), time.monotonic()
        if stamp != self._stamp:
            # A network volume has a clock of its own, so the ctime is trusted only for what came before the first poll.
            age = time.time() - stamp.ctime_ns / 1e9 if self._stamp is None else 0
            self._stamp, self._changed_at = stamp, now - max(age, 0)
        quiet = now - self._changed_at
        if quiet < QUIET_SECONDS or (quiet < STALLED_WRITER_SECONDS and _has_writer(self.path)):
            return None
        return stamp


def wait_until_settled(paths: Iterable[Path]) -> bool:
    """Returns once none of the files is changing, and says whether that took a wait."""
    watches, waited = [Watch(path) for path in paths], False
    while changing := [watch.path for watch in watches if _is_changing(watch)]:
        if not waited:
            log.info("Waiting for %s to stop changing", max(changing))
        waited = True
        time.sleep(0.1)
    return waited


def _is_changing(watch: Watch) -> bool:
    try:
        return watch.settled() is None
    except OSError:  # which whoever reads the file will report
        return False


def _has_writer(path: Path) -> bool:
    """Linux refuses a read lease on a file that is open for writing. Where it grants no leases, nothing is known."""
    if sys.platform != "linux" or not path.is_file() or _is_on_network(path):
        return False
    import fcntl  # which Windows lacks

    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a writer's arrival would send SIGIO, which kills
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)  # which ends the lease
    return False


def _is_on_network(path: Path) -> bool:
    """NFS and SMB refuse a lease that their server has not delegated, with the same error as for a writer."""
    real = path.resolve()
    mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((mounts[str(each)] for each in (real, *real.parents) if str(each) in mounts), "")
    return kind.startswith(("nfs", "cifs", "smb"))
