"""What the server's processes take, together, for `/metrics`."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import psutil

from gatedffn import metrics

SAMPLE_SECONDS = 1


async def follow_usage(row: metrics.Row, children: Callable[[], Iterable[int]]) -> NoReturn:
    """`children` gives the ids of the workers and engines. One that has died keeps its share of the CPU time."""
    own = psutil.Process()
    row[metrics.START_TIME] = own.create_time()
    cpu_seconds: dict[int, float] = {}
    while True:
        sums = dict.fromkeys((metrics.RESIDENT_BYTES, metrics.VIRTUAL_BYTES, metrics.OPEN_FILES, metrics.MAX_FILES), 0)
        for pid in (own.pid, *children()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                cpu_seconds[pid] = max(cpu_seconds.get(pid, 0), sum(process.cpu_times()[:2]))
                usage = *process.memory_info()[:2], process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)[0]
                sums = {column: total + each for (column, total), each in zip(sums.items(), usage, strict=True)}
        for column, total in (*sums.items(), (metrics.CPU_SECONDS, sum(cpu_seconds.values()))):
            row[column] = total
        await asyncio.sleep(SAMPLE_SECONDS)
