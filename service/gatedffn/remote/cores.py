"""Sharing this machine's cores with a server.

After each parallel operation, torch's OpenMP threads spin for milliseconds, on cores that a local server needs next.
GOMP_SPINCOUNT would stop that, but it is read as torch is imported, and spinning does speed up the model's own work.
So the threads are put to sleep for the length of each call to such a server.
"""

import ctypes
import ipaddress
import os
from collections.abc import Callable
from typing import TypeVar

import torch

from gatedffn.client import Client, Info

T = TypeVar("T")

RUNTIME = ctypes.CDLL(torch._C.__file__)  # a library's handle also finds the symbols of those that it links
PROCESS = os.getpid()  # OpenMP's threads do not survive a fork
Lock = ctypes.c_int64 * 32  # room for a pthread_rwlock_t


def with_idle_threads_asleep(call: Callable[[], T]) -> T:
    """Makes the call inside a parallel region, whose other threads wait for a lock that this thread holds."""
    if os.getpid() != PROCESS:
        return call()
    lock, level = Lock(), RUNTIME.omp_get_level()
    RUNTIME.pthread_rwlock_init(lock, None)
    RUNTIME.pthread_rwlock_wrlock(lock)
    try:
        RUNTIME.GOMP_parallel_start(RUNTIME.pthread_rwlock_rdlock, lock, torch.get_num_threads())
        return call()
    finally:
        try:
            RUNTIME.pthread_rwlock_unlock(lock)
        finally:  # Ctrl-C may have come after any of these steps
            if RUNTIME.omp_get_level() > level:
                RUNTIME.GOMP_parallel_end()


def shares_cores(client: Client, module: Info) -> bool:
    """Whether the module runs on this machine's CPU."""
    host = client.address.host
    try:
        is_here = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
    return is_here and module["device"] == "cpu"
