"""Requests a second through the whole server, beside batched eager torch behind the same workers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product

import httpx
import torch

from benchmarks import processes, wrk
from benchmarks.layers import Layer
from benchmarks.timing import check_output, table

SERVERS = {"ours": (None, "triton"), "eager torch": ("eager", "torch")}  # the patch, and the back end
CELLS = ((1, 1), (1, 64), (1, 512), (128, 64))  # rows and clients
HEADER = ("layer", "rows", "clients", "server", "requests/s", "p99 ms", "failed", "engine busy", "workers busy")
WRK_THREADS = 3
BUSY_SECONDS = ("engine_busy_seconds_total", "worker_busy_seconds_total")


def report(device: torch.device, sizes: Sequence[str], seconds: int) -> str:
    lines = [line for size in dict.fromkeys((sizes[0], sizes[-1])) for line in _measure(device, size, seconds)]
    method = (
        "Binary bfloat16 requests from wrk, on the same machine, to the default number of workers. "
        "The engine counts as busy while it has a batch, copies included."
    )
    return f"{method}\n\n{table(HEADER, lines)}"


def _measure(device: torch.device, size: str, seconds: int) -> Iterator[tuple[object, ...]]:
    layer = Layer.seeded(size)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        arguments = (layer.save(folder), "--device", device, "--backend")
        servers = {
            name: running.enter_context(processes.launch_gatedffn(*arguments, backend, patch=patch))
            for name, (patch, backend) in SERVERS.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        for (rows, clients), (name, server) in product(CELLS, servers.items()):
            x = layer.rows(rows).bfloat16()
            request = wrk.safetensors_request("/ffn/swiglu", {"x": x})
            options = {"headers": request.headers, "content": request.body, "timeout": 60, "trust_env": False}
            response = httpx.post(server.url + request.paths[0], **options).raise_for_status()
            check_output(name, request.read(response)[:2], layer.exact(x[:2])[0], x.dtype)
            before = server.metrics()
            rate = wrk.measure(server, request, clients, seconds, threads=min(clients, WRK_THREADS))
            after = server.metrics()
            engine, workers = ((after[key] - before[key]) / seconds for key in BUSY_SECONDS)
            figures = f"{rate.per_second:,.0f}", f"{rate.p99_seconds * 1e3:.2f}", rate.failures
            yield (
                size,
                rows,
                clients,
                name,
                *figures,
                f"{min(1, engine):.0%}",
                f"{workers:.1f} of {after['workers']:.0f}",
            )
