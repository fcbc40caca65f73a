"""Sharing this machine's cores with a server.

After each parallel operation, torch's OpenMP threads spin for milliseconds, on cores that a local server needs next.
GOMP_SPINCOUNT would stop that, but it is read as torch is imported. GNU's runtime also cuts the spinning to
microseconds while it has more threads than cores, so a team of sleeping threads is kept while a model calls the server.
"""

import ctypes
import ipaddress
import os
import threading
import time

import torch

from gatedffn.client import Client, Info

LINGER_SECONDS = 0.25  # after the last call; other torch code in this process then spins as usual


class SleepingTeam:
    def __init__(self) -> None:
        self._until = 0.0
        self._owner = threading.Thread()

    def keep(self) -> None:
        self._until = time.monotonic() + LINGER_SECONDS
        if not self._owner.is_alive():
            self._owner = owner = threading.Thread(target=self._sleep, name="gatedffn-sleeping-team", daemon=True)
            owner.start()

    def _sleep(self) -> None:
        """A thread's team lives until that thread ends."""
        openmp = ctypes.CDLL(torch._C.__file__)  # a library's handle also finds the symbols of those that it links
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
        while (seconds := self._until - time.monotonic()) > 0:
            time.sleep(seconds)


TEAM = SleepingTeam()  # one for the process, as the runtime is


def shares_cores(client: Client, module: Info) -> bool:
    """Whether the module runs on this machine's CPU."""
    host = client.address.host
    try:
        is_here = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
    return is_here and module["device"] == "cpu"
