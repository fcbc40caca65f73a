"""What the server's own processes cost, with a stand-in for the device that only waits as long as an H100 takes.

python -m benchmarks.costs
"""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

import httpx
import torch

from benchmarks import wrk
from benchmarks.processes import Server, cpu_seconds, gatedffn, launch
from benchmarks.serving.contenders import US, request_for
from benchmarks.timing import table

CLIENTS, SECONDS, REPEATS = 64, 2, 3
WIDE, SMALL = 2048, 576  # a row of the first is 8 KiB

Line = tuple[str, str]


def run() -> str:
    lines = [*_worker_beside_echo(), *_small_requests()]
    return f"Under wrk, with {CLIENTS} clients.\n\n{table(('what', 'measured'), lines)}"


def _stand_in(width: int, workers: int) -> AbstractContextManager[Server]:
    return gatedffn(f"random:swiglu:{width}x16", "--workers", workers, "--device=cpu", patch="stand-in")


def _worker_beside_echo() -> Iterator[Line]:
    with _stand_in(WIDE, 1) as ours, launch([sys.executable, "-m", "benchmarks.echo"], "/") as echo:
        echo.wait_until_ready()
        for size, rows in (("8 KiB", 1), ("1 MiB", 128)):
            request = request_for(US, "binary", torch.randn(rows, WIDE))
            runs = [(_cost(ours, "server", request), _cost(echo, None, request)) for _ in range(REPEATS)]
            worker, bare = map(min, zip(*runs, strict=True))
            measured = f"{worker * 1e6:.0f} µs, beside {bare * 1e6:.0f} for a bare ASGI echo: {worker / bare:.2f}×"
            yield f"a worker's CPU for a request and a response of {size}", measured


def _small_requests() -> Iterator[Line]:
    x = torch.randn(1, SMALL)
    with _stand_in(SMALL, 1) as one, _stand_in(SMALL, 2) as two:
        engine = min(_cost(two, "engine", request_for(US, "binary", x)) for _ in range(REPEATS))
        yield "an engine's CPU for a one-row request, less its kernel", f"{engine * 1e6:.1f} µs"
        entries = {name: (server, request_for(US, "JSON", x)) for name, server in (("1", one), ("2", two))}
        slow, fast = (each.per_second for each in wrk.compete("workers", entries, CLIENTS, SECONDS, REPEATS).values())
        yield "one-row JSON requests/s, 2 workers beside 1", f"{fast:,.0f} beside {slow:,.0f}: {fast / slow:.2f}×"
        private = max(each.memory_full_info().uss for each in two.children("server"))
        yield "a worker's private memory, after that", f"{private / 2**20:.0f} MiB"
        yield "from killing the only worker to the next response", f"{_replacement_seconds(one):.2f} s"


def _cost(server: Server, kind: str | None, request: wrk.Request) -> float:
    """CPU seconds for each request, in the processes of this kind."""
    processes = server.children(kind) if kind else [server.process]
    before = cpu_seconds(processes)
    rate = wrk.measure(server, request, CLIENTS, SECONDS)
    return (cpu_seconds(processes) - before) / (rate.per_second * SECONDS)


def _replacement_seconds(server: Server) -> float:
    (worker,), began = server.children("server"), time.perf_counter()
    worker.kill()
    worker.wait()
    httpx.get(f"{server.url}/health", trust_env=False, timeout=60).raise_for_status()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(run())
